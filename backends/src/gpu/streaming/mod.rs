//! Expert streaming in prefill: uploads the uncached experts that have the most rows, while the CPU runs the others.
//!
//! Each batch in flight has a ring of slots. A block's likeliest experts are prefetched as the block before leaves it,
//! so their uploads overlap attention. Once the routing is known more follow, and each launch takes all that have
//! arrived.

mod balance;
mod bus_clock;
mod ring;

use std::{collections::VecDeque, mem::take, time::Instant};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use offload_kernels::{
    ExpertChoice,
    gpu::{ABSENT, SLICE_ALIGNMENT, Slice},
};
use offload_placement::{
    DeviceId, ExpertTimes, GatedFfn, GpuBacklog, Limits, Node, NodeId, Op, Plan, Region, STREAM_TABLES, Segment,
};

use self::{
    balance::LoadBalancer,
    bus_clock::BusClock,
    ring::{Ring, RingSlot},
};
use super::{
    GpuCommand, Submission,
    cache::{CachedExperts, real_experts},
    compiler::Compiler,
    counters::CountingDevice,
    routing::expert_bytes,
    storage::GpuStorage,
    uploads::{FinishedUpload, Upload, Uploads},
};
use crate::{BackendError, Job, SegmentStats};

/// A *wave* is the experts that one launch waits for. This much hides a launch's cost, and keeps every upload thread
/// busy.
const WAVE_BYTES: usize = 48 << 20;

/// How one block's experts were divided between the GPU and the CPU.
#[derive(Default)]
struct ExpertSplit {
    /// Those that are streamed.
    streamed: usize,
    /// The GPU's predicted time for its products.
    card_s: f64,
    /// The host's segment, with its predicted time.
    on_host: Option<(usize, f64)>,
}

/// The state of expert streaming that lasts from one segment to the next: the rings, the uploads and the estimates.
pub(super) struct StreamingState {
    /// Each is tagged with its slot, counted over all rings.
    uploads: Uploads,
    /// By frame.
    rings: Vec<Ring>,
    /// By frame, for its last claim.
    splits: Vec<ExpertSplit>,
    balance: LoadBalancer,
    /// The experts that a launch waits for.
    wave: usize,
    /// By tag, the size of the last copy.
    copy_bytes: Vec<u64>,
    bus_clock: BusClock,
}

impl StreamingState {
    /// `uploads` must have room for every slot of every ring.
    pub fn new(uploads: Uploads, plan: &Plan, gpu: DeviceId) -> StreamingState {
        let (cache, frames) = (plan.expert_cache(gpu), 0..plan.schedule().batches_in_flight);
        StreamingState {
            uploads,
            rings: frames.clone().map(|_| Ring::new(cache.ring_slots)).collect(),
            splits: frames.clone().map(|_| ExpertSplit::default()).collect(),
            balance: LoadBalancer::new(!plan.hardware()[gpu].software),
            // One wave is multiplied, one finishes its copies, and one starts.
            wave: (WAVE_BYTES / cache.slot_bytes).min(cache.ring_slots / 3).max(1),
            copy_bytes: vec![0; frames.len() * cache.ring_slots],
            bus_clock: BusClock::new(Instant::now()),
        }
    }

    /// Counts a step whose batches have so many rows.
    pub fn start_step(&mut self, plan: &Plan, rows: usize) {
        if is_long(plan, rows) {
            self.balance.start_step();
        }
    }

    /// Whether such a step is worth the rings' room.
    pub fn pays(&self, plan: &Plan, gpu: DeviceId, rows: usize) -> bool {
        (is_long(plan, rows) && self.balance.is_trial_due()) || plan.streams(gpu, rows, self.balance.corrections)
    }

    fn arrived(&mut self, FinishedUpload { tag, span }: FinishedUpload) {
        self.bus_clock.count(span, self.copy_bytes[tag]);
        let slots = self.rings[0].slots.len();
        self.rings[tag / slots].arrived(tag % slots);
    }

    fn take_arrivals(&mut self) -> Result<(), BackendError> {
        while let Some(arrival) = self.uploads.poll()? {
            self.arrived(arrival);
        }
        Ok(())
    }
}

fn is_long(plan: &Plan, rows: usize) -> bool {
    rows >= Limits::USUAL_BATCH_ROWS.min(plan.limits().batch_rows)
}

/// Runs one segment of a prompt, and streams the experts of its blocks.
pub(super) struct Streaming<'a> {
    pub plan: &'a Plan,
    pub storage: &'a GpuStorage,
    pub card: &'a mut CountingDevice,
    pub cache: &'a CachedExperts,
    pub streams: &'a mut StreamingState,
    pub job: &'a Job,
    pub stats: SegmentStats,
}

impl<'a> Streaming<'a> {
    /// Compiles the segment's nodes, and runs them as far as streaming needs. Returns what was streamed.
    pub fn nodes(mut self, compiler: &mut Compiler<'_>) -> Result<SegmentStats, BackendError> {
        let (plan, segment, mut start) = (self.plan, self.segment(), 0);
        if segment.is_first {
            self.streams.splits[self.job.frame.index] = ExpertSplit::default();
            self.prefetch_after(segment.nodes[0], compiler);
            self.start_copies(None);
        }
        for (index, &id) in segment.nodes.iter().enumerate() {
            let node = &plan.program()[id];
            let (Op::Claim(gated) | Op::Experts(gated)) = node.op else { continue };
            let cached = plan.expert_cache(segment.device).slots_of(gated).is_some();
            if !cached || compiler.rows(node.outputs[0]) == 0 {
                continue;
            }
            compiler.nodes(&segment.nodes[start..index]);
            start = index + 1;
            if matches!(node.op, Op::Claim(_)) {
                self.claim(compiler, node, gated)?;
            } else {
                self.prefetch_after(id, compiler);
                self.experts(compiler, node, gated)?;
            }
        }
        compiler.nodes(&segment.nodes[start..]);
        Ok(self.stats)
    }

    fn segment(&self) -> &'a Segment {
        &self.plan.schedule().segments[self.job.segment]
    }

    fn ring(&mut self) -> &mut Ring {
        &mut self.streams.rings[self.job.frame.index]
    }

    fn times(&self, gated: GatedFfn) -> ExpertTimes {
        self.plan.expert_times(gated, self.storage.device, self.streams.balance.corrections)
    }

    /// Of the experts with these `rows`, those that the GPU should take beyond what it `has`, and the rows of the rest.
    fn divide(&self, gated: GatedFfn, rows: &[f64], has: impl Fn(usize) -> bool, bus_s: f64) -> (Vec<usize>, Vec<f64>) {
        let chosen = (0..rows.len()).filter(|&expert| rows[expert] > 0.0);
        let (held, mut missing): (Vec<usize>, Vec<usize>) = chosen.partition(|&expert| has(expert));
        missing.sort_by(|&a, &b| rows[b].total_cmp(&rows[a]));
        let (times, mut busy) = (self.times(gated), missing.iter().map(|&expert| rows[expert]).collect::<Vec<_>>());
        let card_s = held.iter().map(|&expert| rows[expert] * times.card_row_s).sum();
        let best = times.experts_to_stream(&busy, GpuBacklog { bus_s, card_s });
        missing.truncate(self.streams.balance.with_trials(best, missing.len(), self.streams.wave));
        busy.drain(..missing.len());
        (missing, busy)
    }

    /// Queues the experts that the next block of this graph will probably stream.
    fn prefetch_after(&mut self, id: NodeId, compiler: &Compiler<'_>) {
        let (program, homes) = (self.plan.program(), self.plan.homes());
        let graph = program.graphs().iter().find(|graph| graph.nodes.contains(&id.0)).expect("a node is in a graph");
        let own = (id.0 + 1..graph.nodes.end).filter(|&index| homes[index] == self.storage.device);
        let next = own.map(|index| &program[NodeId(index)]).find(|node| matches!(node.op, Op::Claim(_)));
        let Some(Node { op: Op::Claim(gated), inputs, .. }) = next else { return };
        let (gated, experts) = (*gated, program[gated.gate].matrices);
        let (batch_rows, used) = (compiler.rows(inputs[0]) as f64, (program[inputs[0]].width / 2) as f64);
        let rates: Vec<f64> = (0..experts).map(|expert| self.cache.rate(gated, expert)).collect();
        let is_known = rates.iter().any(|&rate| rate > 0.0);
        let expected = |rate: f64| batch_rows * if is_known { rate } else { used / experts as f64 };
        let rows: Vec<f64> = rates.into_iter().map(expected).collect();
        let (mut guesses, _) = self.divide(gated, &rows, |expert| self.cache.holds(gated, expert), 0.0);
        guesses.retain(|&expert| rows[expert] >= ExpertTimes::SURE_ROWS);
        self.ring().waiting.extend(guesses.into_iter().map(|expert| (gated, expert)));
    }

    /// Starts the waiting experts that have a slot. Any but those of the `current` block are ahead of their routing.
    fn start_copies(&mut self, current: Option<GatedFfn>) {
        let (frame, cache) = (self.job.frame.index, self.plan.expert_cache(self.storage.device));
        while let Some((slot, gated, expert)) = self.ring().admit() {
            let to = self.storage[Region::Ring(frame)].part(slot * cache.slot_bytes, cache.slot_bytes);
            let (tag, bytes) = (frame * cache.ring_slots + slot, expert_bytes(self.plan.program(), gated));
            self.streams.uploads.start(tag, Upload::Expert { gated, expert, to });
            self.streams.copy_bytes[tag] = bytes;
            self.card.counters.streamed_bytes.add(bytes as usize);
            self.stats.prefetched_bytes += if current == Some(gated) { 0 } else { bytes };
        }
    }

    /// Brings one of the stream tables to the device. No unfinished submission may be receiving that one.
    fn set_table(&mut self, compiler: &mut Compiler<'_>, index: usize, table: &[u32]) -> Result<Slice, BackendError> {
        let (from, offset) = (self.storage.tables[&Region::StreamTables], index * self.storage.table_stride);
        let to = self.storage[Region::StreamTables].part(offset, size_of_val(table));
        self.card.device.write(from, offset, cast_slice(table))?;
        compiler.commands.push(GpuCommand::Receive { from, offset, to });
        Ok(to)
    }

    /// Runs what has been compiled, which is no part of any block's experts.
    fn run_other_work(&mut self, compiler: &mut Compiler<'_>) -> Result<(), BackendError> {
        self.streams.take_arrivals()?;
        self.card.run(&take(&mut compiler.commands))?;
        if self.card.device.uploads_share_queue() {
            self.streams.bus_clock.discard_unfinished(Instant::now());
        }
        Ok(())
    }

    /// Corrects the estimates by the host's part of the last block, and by the copies that have ended.
    fn learn(&mut self, gated: GatedFfn) {
        let (bytes, bus_s) = (expert_bytes(self.plan.program(), gated), self.times(gated).bus_s);
        let StreamingState { splits, balance, wave, bus_clock, .. } = &mut *self.streams;
        if let Some((segment, predicted_s)) = splits[self.job.frame.index].on_host.take() {
            balance.learn_host(self.job.frame.duration(segment).as_secs_f64(), predicted_s);
        }
        // Fewer than a wave would not have kept every thread busy.
        if let Some((busy, copied)) = bus_clock.read(*wave as u64 * bytes) {
            balance.learn_bus(busy.as_secs_f64(), copied as f64 / bytes as f64 * bus_s);
        }
    }

    /// The host's segment that does nothing but run what a claim leaves.
    fn host_segment(&self, claim: &Node) -> Option<usize> {
        let later = self.plan.schedule().segments.iter().enumerate().skip(self.job.segment);
        let mut readers = later.filter(|(_, it)| it.receives.iter().any(|transfer| transfer.value == claim.outputs[1]));
        readers.next().filter(|(_, segment)| segment.nodes.len() == 1).map(|(index, _)| index)
    }

    fn claim(&mut self, compiler: &mut Compiler<'_>, node: &Node, gated: GatedFfn) -> Result<(), BackendError> {
        let (program, frame, cache) = (self.plan.program(), self.job.frame.index, self.cache);
        compiler.send_choices(node);
        self.run_other_work(compiler)?;
        let mut choices =
            vec![ExpertChoice::zeroed(); compiler.rows(node.inputs[0]) * program[node.inputs[0]].width / 2];
        let staging = self.storage.ports[frame].routing.expect("a plan with claims has this staging");
        self.card.device.read(staging, 0, cast_slice_mut(&mut choices))?;
        let mut rows = vec![0.0_f64; program[gated.gate].matrices];
        for expert in real_experts(&choices) {
            rows[expert] += 1.0;
        }

        self.streams.take_arrivals()?;
        self.learn(gated);
        let (times, guessed) = (self.times(gated), self.ring().keep_useful_prefetches(&rows));
        let mut table: Vec<u32> = (0..rows.len()).map(|it| if cache.holds(gated, it) { 0 } else { ABSENT }).collect();
        guessed.iter().for_each(|&expert| table[expert] = 0);
        let bus_s = self.streams.uploads.unreported() as f64 * times.bus_s;
        let (more, left) = self.divide(gated, &rows, |expert| table[expert] != ABSENT, bus_s);
        more.iter().for_each(|&expert| table[expert] = 0);
        let host_s = times.host_seconds(&left, more.len());
        self.streams.splits[frame] = ExpertSplit {
            streamed: guessed.len() + more.len(),
            card_s: (rows.iter().sum::<f64>() - left.iter().sum::<f64>()) * times.card_row_s,
            on_host: self.host_segment(node).filter(|_| !left.is_empty()).map(|segment| (segment, host_s)),
        };
        self.streams.balance.count_block(left.len());
        self.ring().waiting.extend(more.into_iter().map(|expert| (gated, expert)));
        self.start_copies(Some(gated));
        let table = self.set_table(compiler, 0, &table)?;
        compiler.claim(node, table);
        Ok(())
    }

    /// Multiplies the experts in these slots, with the stream table of that `index`.
    fn launch(
        &mut self,
        compiler: &mut Compiler<'_>,
        (node, gated): (&Node, GatedFfn),
        ready: &[(usize, usize)],
        index: usize,
    ) -> Result<Submission, BackendError> {
        let slot_bytes = self.plan.expert_cache(self.storage.device).slot_bytes;
        let mut table = vec![ABSENT; self.plan.program()[gated.gate].matrices];
        ready.iter().for_each(|&(slot, expert)| table[expert] = (slot * slot_bytes / SLICE_ALIGNMENT) as u32);
        let table = self.set_table(compiler, index, &table)?;
        compiler.scattered_experts(node, gated, self.storage[Region::Ring(self.job.frame.index)], table);
        let submission = self.card.submit(&take(&mut compiler.commands))?;
        ready.iter().for_each(|&(slot, _)| self.ring().slots[slot] = RingSlot::Running(submission));
        Ok(submission)
    }

    /// Returns when the block's products have ended, and its slots have gone to the next block's prefetches.
    fn experts(&mut self, compiler: &mut Compiler<'_>, node: &Node, gated: GatedFfn) -> Result<(), BackendError> {
        let ExpertSplit { streamed, card_s, .. } = self.streams.splits[self.job.frame.index];
        self.stats.streamed_bytes += streamed as u64 * expert_bytes(self.plan.program(), gated);
        if !compiler.commands.is_empty() {
            // The block is timed without them.
            self.run_other_work(compiler)?;
        }
        let (start, mut last_arrival) = (Instant::now(), Instant::now());
        compiler.held_experts(node, gated);
        let mut running = VecDeque::from([self.card.submit(&take(&mut compiler.commands))?]);
        let (mut unlaunched, mut launches, tables) = (streamed, 0, STREAM_TABLES - 1);
        loop {
            self.streams.take_arrivals()?;
            self.start_copies(Some(gated));
            let (ready, is_uploading) = (self.ring().ready(gated), self.ring().is_uploading(gated));
            let is_due = ready.len() >= self.streams.wave || (!ready.is_empty() && !is_uploading);
            // The bus would run dry if the experts that wait for a slot were not given one soon.
            let needs_slots = !self.ring().waiting.is_empty() && self.streams.uploads.unreported() <= self.streams.wave;
            if is_due && running.len() < tables {
                running.push_back(self.launch(compiler, (node, gated), &ready, 1 + launches % tables)?);
                unlaunched -= ready.len();
                launches += 1;
            } else if !running.is_empty() && (is_due || needs_slots || !is_uploading) {
                let oldest = running.pop_front().expect("a launch is running");
                self.card.device.wait(oldest)?;
                self.ring().release(oldest);
            } else if is_uploading {
                let arrival = self.streams.uploads.wait()?.expect("an upload is under way");
                self.streams.arrived(arrival);
                last_arrival = Instant::now();
            } else {
                break;
            }
        }
        assert_eq!(unlaunched, 0, "every expert that was claimed is multiplied");
        self.streams.balance.learn_card([start, last_arrival].map(|since| since.elapsed().as_secs_f64()), card_s);
        compiler.mix(node);
        Ok(())
    }
}
