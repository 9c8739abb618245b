//! The GPU backend: it loads a device's part of a plan, and queues its segments.

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
    sync::Arc,
    time::Duration,
};

use bytemuck::{cast_slice, cast_slice_mut};
use offload_kernels::Phase;
use offload_placement::{CachePool, DeviceId, GraphId, MAX_UPLOAD_THREADS, Plan, PoolDemand, Transfer};

use super::{
    Gpu, GpuCounters, Submission,
    cache::{CachedExperts, ExpertRates, MissFetcher, lock_experts},
    cache_copies::CacheCopies,
    compiler::{Compiler, SegmentShape},
    counters::{CountedRecording, CountingDevice},
    reads::ReadCounter,
    routing::{ChoiceReader, expert_bytes},
    shortlists::ShortlistReader,
    storage::{GpuStorage, buffer_limit},
    streaming::{Streaming, StreamingState},
    tables::{BatchTables, write_constants},
    uploads::Uploads,
};
use crate::{Backend, BackendError, Batch, CacheItem, Job, SegmentStats, StepDemand, Ticket, Weights};

/// Decode batches of up to this many rows are recorded. In longer ones the launches hardly count.
const RECORDED_ROWS: usize = 8;

/// A job on the device's queue.
struct QueuedJob {
    shape: SegmentShape,
    /// None if it had no rows to work on.
    submission: Option<Submission>,
    /// Its statistics, except those that depend on its routers' choices.
    stats: SegmentStats,
}

/// A segment's commands for one shape, ready to replay.
struct RecordedSegment {
    /// None if there are no commands.
    recorded: Option<CountedRecording>,
    reads: ReadCounter,
}

/// The device's memory as batches of each length see it, from the shortest to the longest.
struct StorageByRows(Vec<GpuStorage>);

impl StorageByRows {
    fn of(&self, rows: usize) -> &GpuStorage {
        &self.0[self.0.partition_point(|storage| storage.rows < rows)]
    }
}

/// A GPU with its weights loaded, which runs the plan's segments for that device.
pub struct GpuBackend {
    // Threads that upload end before the device's memory is freed.
    cache: Option<CachedExperts>,
    streams: Option<StreamingState>,
    fetching: Option<MissFetcher>,
    card: CountingDevice,
    plan: Arc<Plan>,
    storages: StorageByRows,
    tables: BatchTables,
    choices: ChoiceReader,
    shortlists: ShortlistReader,
    cache_copies: CacheCopies,
    replays: HashMap<SegmentShape, RecordedSegment>,
    queued: VecDeque<QueuedJob>,
    /// Jobs that wait for the fetches of the last one that is queued.
    held: VecDeque<Job>,
    last_submission: Option<Submission>,
    /// Batches whose first segment has been queued, and whose last has not been finished.
    open_batches: usize,
}

impl GpuBackend {
    /// Allocates all that the nodes on `id` need, uploads their weights with the help of some of the host's
    /// `threads`, and records a decode step. An expert cache starts with the experts that `rates` favours.
    pub fn load(
        Gpu(device): Gpu,
        counters: Arc<GpuCounters>,
        (plan, id): (Arc<Plan>, DeviceId),
        (weights, rates): (&Weights, &ExpertRates),
        threads: usize,
    ) -> Result<Self, BackendError> {
        let mut card = CountingDevice { device, counters };
        let pool = CachePool::of(&plan, id, buffer_limit(&card, &plan, id));
        let storage = GpuStorage::allocate(&mut card, &plan, id, pool.as_ref())?;
        let storages = StorageByRows(match &pool {
            Some(pool) => pool.workspaces.iter().map(|workspace| storage.within(workspace)).collect(),
            None => vec![storage.clone()],
        });
        let fetching = plan.locks_experts(id).then(|| MissFetcher::new(&mut card, (&plan, id), weights, RECORDED_ROWS));
        let fetching = fetching.transpose()?;

        let (model, mut weight_uploads) = ((&plan, &Arc::new(weights.clone())), storage.uploads(&plan));
        let mut cache = pool.map(|pool| CachedExperts::new(&mut card, model, (pool, &storage), rates)).transpose()?;
        weight_uploads.extend(cache.iter_mut().flat_map(CachedExperts::first_uploads));
        let ring_slots = plan.schedule().batches_in_flight * plan.expert_cache(id).ring_slots;
        let (upload_threads, room) = (threads.min(MAX_UPLOAD_THREADS), weight_uploads.len().max(ring_slots));
        let mut uploads = Uploads::new(card.device.as_mut(), model, [upload_threads, room], || {})?;
        // Locking comes last, since it could use up the pinned memory that the staging needs.
        let is_refused = plan.locks_experts(id) && !lock_experts(&mut card, (&plan, id), weights);
        let plan = if is_refused { Arc::new(Plan::clone(&plan).without_locking(id)) } else { plan };
        let footprint = plan.footprint(id);
        let mean_bytes = (footprint.weight_bytes + footprint.expert_cache_bytes) as usize / weight_uploads.len().max(1);
        for upload in weight_uploads {
            uploads.start(0, upload);
        }
        write_constants(&mut card, &storage)?;
        while uploads.wait()?.is_some() {
            card.counters.loaded_bytes.add(mean_bytes);
        }

        let segments = &plan.schedule().segments;
        let own: Vec<usize> = (0..segments.len()).filter(|&index| segments[index].device == id).collect();
        let runs = usize::from(storage.is_recurrent());
        let mut backend = GpuBackend {
            cache,
            streams: (ring_slots > 0).then(|| StreamingState::new(uploads, &plan, id)),
            fetching: fetching.filter(|_| !is_refused),
            card,
            plan: Arc::clone(&plan),
            storages,
            tables: BatchTables::new(&plan),
            choices: ChoiceReader::new(&plan),
            shortlists: ShortlistReader::new(&plan),
            cache_copies: CacheCopies::default(),
            replays: HashMap::new(),
            queued: VecDeque::with_capacity(own.len()),
            held: VecDeque::new(),
            last_submission: None,
            open_batches: 0,
        };
        // A decode batch is in flight alone, so it always has the first frame.
        for segment in own {
            let whole =
                SegmentShape { segment, frame: 0, phase: Phase::Decode, rows: 1, wanted: 1, runs, shortlisted: None };
            backend.record(whole)?;
            if let Some(logits) = plan.shortlisted(&segments[segment]) {
                backend.record(SegmentShape { shortlisted: Some(logits.value), ..whole })?;
            }
        }
        Ok(backend)
    }

    /// The plan that it was given, unless the driver has refused to lock the experts.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    fn record(&mut self, shape: SegmentShape) -> Result<(), BackendError> {
        let mut compiler = Compiler::new(&self.plan, self.storages.of(shape.rows), shape, [&[]; 2]);
        compiler.nodes(&self.plan.schedule().segments[shape.segment].nodes);
        let reads = take(&mut compiler.reads);
        let commands = compiler.finish();
        let recorded = if commands.is_empty() { None } else { Some(self.card.record(&commands)?) };
        self.replays.insert(shape, RecordedSegment { recorded, reads });
        Ok(())
    }

    /// How much of the expert cache's pool the rest of a batch's step needs for KV pages, scratch and streaming.
    fn demand(&self, batch: &Batch) -> PoolDemand {
        let (plan, StepDemand { pages, rows, prompt_rows }) = (&self.plan, batch.outlook);
        let (batch_rows, frames) = (plan.limits().batch_rows, plan.schedule().batches_in_flight);
        let storage = self.storages.of(rows.min(batch_rows));
        let is_worth_streaming = |streams: &StreamingState| {
            prompt_rows > 0 && streams.pays(plan, storage.device, prompt_rows.min(batch_rows))
        };
        let first_rows = if batch.phase == Phase::Prefill { batch.rows.len() } else { batch_rows };
        let batches = 1 + prompt_rows.saturating_sub(first_rows).div_ceil(batch_rows);
        PoolDemand {
            pages,
            rows: storage.rows,
            rings: if self.streams.as_ref().is_some_and(is_worth_streaming) { batches.min(frames) } else { 0 },
        }
    }

    /// Lets the expert cache make room for the rest of a batch's step. No batch may be under way.
    ///
    /// The small steps of other graphs come between those of the text, so they neither give room back nor refill it.
    fn update_cache(&mut self, batch: &Batch, is_text: bool) -> Result<(), BackendError> {
        if let Some(streams) = self.streams.as_mut().filter(|_| is_text && batch.phase == Phase::Prefill) {
            streams.start_step(&self.plan, batch.outlook.prompt_rows);
        }
        let needed = self.demand(batch);
        let Some(cache) = &mut self.cache else { return Ok(()) };
        if is_text {
            cache.lend(needed)?;
            cache.refill();
        } else {
            cache.lend(cache.demand().together_with(needed))?;
        }
        cache.stage_tables(&mut self.card, self.storages.of(1))
    }

    /// What copies missed experts to the GPU, if this batch may use it.
    fn fetching_for(&mut self, batch: &Batch) -> Option<&mut MissFetcher> {
        self.fetching.as_mut().filter(|_| is_short_decode(batch))
    }

    /// Copies what the job receives to staging, and submits its commands.
    fn enqueue(&mut self, job: &Job) -> Result<(), BackendError> {
        let (plan, frame) = (Arc::clone(&self.plan), &*job.frame);
        let segment = &plan.schedule().segments[job.segment];
        if segment.is_first && self.open_batches == 0 {
            let is_text = plan.schedule().passes[GraphId::TEXT.0].segments.contains(&job.segment);
            self.update_cache(&frame.batch, is_text)?;
            if let Some(fetching) = self.fetching_for(&frame.batch) {
                fetching.start_batch(is_text);
            }
        }
        let storage = self.storages.of(frame.batch.rows.len());
        if segment.is_first {
            self.open_batches += 1;
            self.tables.stage(frame, (&plan, storage), self.card.device.as_mut())?;
        }
        for (Transfer { mailbox, .. }, words) in nonempty_transfers(&self.plan, &segment.receives, &frame.batch) {
            let staging = storage.ports[frame.index].inbound[&mailbox];
            self.card.device.write(staging, 0, cast_slice(&frame.mailboxes.read(mailbox)[..words]))?;
        }
        let (shape, batch) = (SegmentShape::of(job, &plan, storage), &frame.batch);
        // A row of an image may also see the rows after it.
        let last_position = batch.rows.iter().map(|row| row.position as usize).max().unwrap_or(0);
        self.card.device.set_depth(last_position + batch.rows.len());
        let copies_pages = batch.paging.iter().any(|paging| !paging.copies.is_empty());
        let is_recorded = is_short_decode(batch) && !copies_pages;
        let queued = if is_recorded { self.replay(shape, batch)? } else { self.submit(shape, job)? };
        self.queued.push_back(queued);
        Ok(())
    }

    fn replay(&mut self, shape: SegmentShape, batch: &Batch) -> Result<QueuedJob, BackendError> {
        if !self.replays.contains_key(&shape) {
            self.record(shape)?;
        }
        let RecordedSegment { recorded, reads } = &self.replays[&shape];
        let submission = recorded.map(|recorded| self.card.replay(recorded)).transpose()?;
        Ok(QueuedJob {
            shape,
            submission,
            stats: SegmentStats { bytes_read: reads.bytes(batch), ..Default::default() },
        })
    }

    /// Compiles commands that run only once.
    fn submit(&mut self, shape: SegmentShape, job: &Job) -> Result<QueuedJob, BackendError> {
        let (plan, storage, card) = (&*self.plan, self.storages.of(shape.rows), &mut self.card);
        let batch = &job.frame.batch;
        let page_copies = batch.paging.each_ref().map(|paging| &paging.copies[..]);
        let mut compiler = Compiler::new(plan, storage, shape, page_copies);
        let mut stats = SegmentStats::default();
        let cache = self.cache.as_ref().filter(|cache| shape.frame < cache.demand().rings);
        if let (Phase::Prefill, Some(cache), Some(streams)) = (shape.phase, cache, &mut self.streams) {
            stats = Streaming { plan, storage, card, cache, streams, job, stats }.nodes(&mut compiler)?;
        } else {
            compiler.nodes(&plan.schedule().segments[shape.segment].nodes);
        }
        stats.bytes_read = compiler.reads.bytes(batch) + stats.streamed_bytes;
        let commands = compiler.finish();
        let submission = if commands.is_empty() { None } else { Some(card.submit(&commands)?) };
        Ok(QueuedJob { shape, submission, stats })
    }

    /// Whether a job must wait until the cache misses of the one before it are divided between GPU and CPU.
    fn must_hold(&mut self, job: &Job) -> bool {
        let (plan, last) = (Arc::clone(&self.plan), self.queued.back().map(|queued| queued.shape.segment));
        let fetching = self.fetching_for(&job.frame.batch).zip(last);
        fetching.is_some_and(|(it, last)| it.awaited_claim(&plan, &plan.schedule().segments[last]).is_some())
    }

    /// After a job for which others were held, fetches some of its misses and queues those. Returns the bytes fetched.
    fn release_held(&mut self, job: &Job) -> Result<u64, BackendError> {
        let (plan, batch, mut bytes) = (&*self.plan, &job.frame.batch, 0);
        if let (Some(fetching), Some(cache)) = (&mut self.fetching, &mut self.cache)
            && let Some((claim, gated)) = fetching.awaited_claim(plan, &plan.schedule().segments[job.segment])
        {
            let routing = plan.program()[claim.inputs[0]];
            let choices = self.choices.last_read(batch.count(routing.rows) * routing.width / 2);
            let device = (&mut self.card, self.storages.of(batch.rows.len()));
            let fetches = fetching.fetch((job, claim, gated), choices, device, cache)?;
            bytes = fetches as u64 * expert_bytes(plan.program(), gated);
        }
        for _ in 0..self.held.len() {
            let oldest = self.held.pop_front().expect("each turn takes one of those that were held");
            self.queue_or_hold(oldest)?;
        }
        Ok(bytes)
    }

    fn queue_or_hold(&mut self, job: Job) -> Result<(), BackendError> {
        if !self.must_hold(&job) {
            return self.enqueue(&job);
        }
        self.held.push_back(job);
        Ok(())
    }
}

/// Whether its commands are worth recording.
fn is_short_decode(batch: &Batch) -> bool {
    batch.phase == Phase::Decode && batch.rows.len() <= RECORDED_ROWS
}

/// The transfers that carry anything, each with its number of words.
fn nonempty_transfers(plan: &Plan, transfers: &[Transfer], batch: &Batch) -> impl Iterator<Item = (Transfer, usize)> {
    let sized = transfers.iter().map(|transfer| {
        let value = plan.program()[transfer.value];
        (*transfer, value.width * batch.count(value.rows))
    });
    sized.filter(|&(_, words)| words > 0)
}

impl Backend for GpuBackend {
    /// A prompt that streams experts waits for its routing and its uploads in the middle of a segment.
    fn has_queue(&self, phase: Phase) -> bool {
        phase == Phase::Decode || self.streams.is_none()
    }

    fn start(&mut self, job: Job) -> Result<Ticket, BackendError> {
        if self.has_queue(job.frame.batch.phase) {
            self.queue_or_hold(job.clone())?;
        }
        Ok(Ticket { job })
    }

    fn finish(&mut self, Ticket { job }: Ticket) -> Result<SegmentStats, BackendError> {
        let frame = &*job.frame;
        if !self.has_queue(frame.batch.phase) {
            self.enqueue(&job)?;
        }
        let storage = self.storages.of(frame.batch.rows.len());
        let oldest =
            self.queued.pop_front().filter(|queued| queued.shape == SegmentShape::of(&job, &self.plan, storage));
        let QueuedJob { shape, submission, mut stats } =
            oldest.expect("jobs are finished in the order of their starts");
        let (device, segment) = (self.card.device.as_mut(), &self.plan.schedule().segments[job.segment]);
        self.last_submission = submission;
        if let Some(submission) = submission {
            device.wait(submission)?;
        }
        if let Some(fetching) = &mut self.fetching {
            fetching.segment_ended();
        }
        for (transfer, words) in nonempty_transfers(&self.plan, &segment.sends, &frame.batch) {
            let staging = storage.ports[frame.index].outbound[&transfer.mailbox];
            if shape.shortlisted == Some(transfer.value) {
                self.shortlists.deliver((&self.plan, frame), transfer, (device, staging))?;
            } else {
                device.read(staging, 0, cast_slice_mut(&mut frame.mailboxes.write(transfer.mailbox)[..words]))?;
            }
        }
        self.open_batches -= usize::from(segment.is_last);
        stats += self.choices.observe(&job, (&self.plan, storage), device, self.cache.as_mut())?;
        if self.queued.is_empty() && !self.held.is_empty() {
            let fetched_bytes = self.release_held(&job)?;
            stats += SegmentStats { bytes_read: fetched_bytes, streamed_bytes: fetched_bytes, ..Default::default() };
        }
        Ok(stats)
    }

    fn read_caches(&mut self, items: &[CacheItem], bytes: &mut Vec<u8>) -> Result<(), BackendError> {
        self.cache_copies.read(&mut self.card, (&self.plan, self.storages.of(1)), items, bytes)
    }

    fn write_caches(&mut self, items: &[CacheItem], bytes: &[u8], pages: [usize; 2]) -> Result<(), BackendError> {
        if let Some(cache) = &mut self.cache {
            cache.lend(cache.demand().together_with(PoolDemand { pages, ..PoolDemand::LEAST }))?;
        }
        self.cache_copies.write(&mut self.card, (&self.plan, self.storages.of(1)), items, bytes)
    }

    fn last_duration(&mut self) -> Option<Duration> {
        self.card.device.duration(self.last_submission?)
    }

    fn expert_rates(&self) -> ExpertRates {
        self.cache.as_ref().map(CachedExperts::rates).unwrap_or_default()
    }
}
