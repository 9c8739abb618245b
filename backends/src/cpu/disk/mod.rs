//! The disk tier: matrices that stay in their files until a node needs them.
//!
//! An item is one expert or one dense layer. It is read whole into a slot, and stays there until a slot is needed and no
//! other item has been used less. The thread that runs a segment decides everything; the readers only read.

mod guesses;
mod pool;
mod readers;
mod resident;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Instant};

use bytemuck::cast_slice;
use memmap2::MmapRaw;
use offload_kernels::{Choice, Phase};
use offload_placement::{Disk, NodeId, Op, Plan};
pub use readers::disk_bytes_per_s;
pub(crate) use readers::read_directly;
pub(super) use resident::HostWeights;
pub use resident::evict_from_page_cache;

use self::{
    guesses::Guesses,
    pool::Pool,
    readers::{READ_BYTES, Readers, Source, Span},
    resident::Places,
};
use super::{feed_forward, groups::Group, memory::reserve, nodes::SegmentRun};
use crate::{BackendError, Batch, DiskStats, Weights};

/// A batch counts as at most this many tokens, so a prompt hints at what its answer will need and flushes nothing.
const MOST_TOKENS_COUNTED: usize = 16;

/// One matrix of an item.
struct Part {
    tensor: usize,
    matrix: usize,
    /// Its `to` counts from the start of a slot.
    span: Span,
}

/// The slots, and the reads that fill them.
struct Store {
    readers: Readers,
    places: Arc<Places>,
    pools: Vec<Pool>,
    /// For each pool and item.
    parts: Vec<Vec<Vec<Part>>>,
    stats: DiskStats,
}

impl Store {
    /// Takes in what has arrived and starts what there is room for, the reads of pool `first` before the others.
    fn pump(&mut self, first: usize) -> Result<(), BackendError> {
        for index in (first..self.pools.len()).chain(0..first) {
            self.pools[index].collect(&self.readers)?;
            while let Some([item, place, ticket]) = self.pools[index].next_fetch() {
                let spans = self.parts[index][item].iter().map(|Part { tensor, matrix, span }| {
                    self.places.set(*tensor, *matrix, place + span.to + span.bytes.start % Disk::SECTOR);
                    Span { to: place + span.to, ..span.clone() }
                });
                // SAFETY: the slot's last item is not held, so no node reads it, and none reads this one before it arrives.
                unsafe { self.readers.start(ticket, spans) };
            }
        }
        Ok(())
    }

    /// Sleeps until `count_ready` finds something in the pool, and returns its count.
    fn wait(&mut self, pool: usize, mut count_ready: impl FnMut(&Pool) -> usize) -> Result<usize, BackendError> {
        loop {
            let endings = self.readers.endings();
            self.pump(pool)?;
            let ready = count_ready(&self.pools[pool]);
            if ready > 0 {
                return Ok(ready);
            }
            let start = Instant::now();
            self.readers.wait_past(endings);
            self.stats.stalled += start.elapsed();
        }
    }

    fn release(&mut self, pool: usize, item: usize) {
        if self.pools[pool].release(item) {
            self.stats.useful_bytes +=
                self.parts[pool][item].iter().map(|part| part.span.bytes.len() as u64).sum::<u64>();
        }
    }
}

/// The host's part of a plan that is on disk.
pub(super) struct DiskTier {
    store: Store,
    /// The items of each of the plan's blocks, in its pool.
    items: Vec<Range<usize>>,
    guesses: Guesses,
    /// How many rows of the batch chose each expert of the block at hand.
    tallies: Vec<u32>,
    /// The experts that are being multiplied.
    in_use: Vec<usize>,
    /// The dense layer that is in use.
    layer: Option<usize>,
    /// KV pages that have been written to, and so are no longer lent.
    touched_pages: usize,
}

impl DiskTier {
    /// Reserves the slots, and reads all the host's other weights into memory.
    pub fn load(plan: &Plan, weights: &Weights) -> Result<(DiskTier, HostWeights), BackendError> {
        let (graph, mut pools, mut bytes, mut tickets) = (&plan.graph, Vec::new(), 0, 0);
        for &sizes in &plan.disk.pools {
            pools.push(Pool::new(sizes, bytes, tickets));
            (bytes, tickets) = (bytes + sizes.slots_with(1.0) * sizes.slot_bytes, tickets + sizes.slots_with(1.0));
        }
        let (mut sources, mut numbers, mut items) = (Vec::new(), HashMap::new(), Vec::new());
        let mut parts: Vec<Vec<Vec<Part>>> = pools.iter().map(|_| Vec::new()).collect();
        for block in &plan.disk.blocks {
            let parts = &mut parts[block.pool];
            items.push(parts.len()..parts.len() + block.items(graph));
            for matrix in 0..block.items(graph) {
                let (mut item, mut to) = (Vec::new(), 0);
                for &tensor in &block.tensors {
                    let extent = &weights.0[tensor.0][matrix];
                    let source = *numbers.entry(Arc::as_ptr(&extent.file)).or_insert(sources.len());
                    if source == sources.len() {
                        sources.push(Source::open(&extent.file)?);
                    }
                    let bytes = extent.offset..extent.offset + graph[tensor].matrix_bytes() as usize;
                    item.push(Part { tensor: tensor.0, matrix, span: Span { source, bytes, to } });
                    to += Disk::room_for(graph, tensor);
                }
                parts.push(item);
            }
        }
        let reads_of = |item: &Vec<Part>| item.iter().map(|part| part.span.bytes.len().div_ceil(READ_BYTES)).sum();
        let reads =
            pools.iter().zip(&parts).map(|(pool, items)| pool.window * items.iter().map(reads_of).fold(0, usize::max));

        let memory = Arc::new(MmapRaw::from(reserve(bytes)?));
        // A direct read pins its memory page by page. Where there are no huge pages it is only slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let readers = Readers::new(sources, Arc::clone(&memory), tickets, reads.sum())?;
        let places = Arc::new(Places::new(plan, memory));
        let host = HostWeights::beside_disk(plan, weights, Arc::clone(&places))?;
        let experts = items.iter().map(Range::len).max().unwrap_or(0);
        let tier = DiskTier {
            store: Store { readers, places, pools, parts, stats: DiskStats::default() },
            items,
            guesses: Guesses::new(plan)?,
            tallies: vec![0; experts],
            in_use: Vec::with_capacity(experts),
            layer: None,
            touched_pages: 0,
        };
        Ok((tier, host))
    }

    /// Gives back the borrowed slots whose memory the KV cache needs for `batch`.
    pub fn make_room(&mut self, plan: &Plan, batch: &Batch) -> Result<(), BackendError> {
        let pages = batch[offload_placement::Pool::Context].table.iter().max().map_or(0, |&page| page as usize + 1);
        self.touched_pages = self.touched_pages.max(pages);
        let unused = 1.0 - self.touched_pages as f64 / plan.limits.kv_pages() as f64;
        let Store { readers, places, pools, .. } = &mut self.store;
        for pool in pools.iter_mut().filter(|pool| pool.policy.slots() > pool.sizes.slots_with(unused)) {
            let memory = pool.shrink(readers, pool.sizes.slots_with(unused))?;
            // SAFETY: no item is in these slots or on its way there, and none will be.
            unsafe { places.discard(memory) };
        }
        Ok(())
    }

    /// Runs a node of one of the plan's blocks. Returns the bytes of weights that it multiplied.
    pub fn run(
        &mut self,
        plan: &Plan,
        block: usize,
        id: NodeId,
        run: &mut SegmentRun<'_>,
    ) -> Result<u64, BackendError> {
        let node = &plan.graph[id];
        match node.op {
            _ if run.batch.count(plan.graph[node.outputs[0]].rows) == 0 => Ok(0),
            Op::Experts(_) => self.run_experts(plan, block, id, run),
            _ => self.run_in_layer(plan, block, id, run),
        }
    }

    fn run_in_layer(
        &mut self,
        plan: &Plan,
        block: usize,
        id: NodeId,
        run: &mut SegmentRun<'_>,
    ) -> Result<u64, BackendError> {
        let (store, pool, item) = (&mut self.store, plan.disk.blocks[block].pool, self.items[block].start);
        if self.layer.replace(block) != Some(block) {
            let sizes = store.pools[pool].sizes;
            let following = (1..=sizes.slots).map(|ahead| (item + ahead) % sizes.items);
            store.pools[pool].expect(&store.readers, [item].into_iter(), following);
            store.wait(pool, |pool| pool.policy.slot(item).is_some().into())?;
        }
        let bytes = run.run(&plan.graph[id], None);
        if plan.disk.blocks[block].nodes.last() == Some(&id) {
            self.layer = None;
            store.release(pool, item);
            store.pump(pool)?;
        }
        Ok(bytes)
    }

    fn run_experts(
        &mut self,
        plan: &Plan,
        block: usize,
        id: NodeId,
        run: &mut SegmentRun<'_>,
    ) -> Result<u64, BackendError> {
        let (node, pool, first) = (&plan.graph[id], plan.disk.blocks[block].pool, self.items[block].start);
        let Op::Experts(gated) = node.op else { unreachable!("the caller has looked") };
        let SegmentRun { workers, space, values, batch, .. } = run;
        let inputs @ [x, choices] = [0, 1].map(|index| values.input(node.inputs[index]));
        self.count(plan, block, cast_slice(choices.values), x.rows(), batch.phase);
        self.guesses.make(plan, block, &self.tallies, workers, x, batch);

        let DiskTier { store, items, guesses, tallies, in_use, .. } = self;
        let needed = (0..items[block].len()).filter(|&expert| tallies[expert] > 0).map(|expert| first + expert);
        let guessed = guesses.experts().iter().map(|&expert| items[block + 1].start + expert);
        let next_pool = plan.disk.blocks.get(block + 1).map_or(pool, |next| next.pool);
        store.pools[pool].expect(&store.readers, needed, guessed.clone().filter(|_| next_pool == pool));
        if next_pool != pool && !guesses.experts().is_empty() {
            store.pools[next_pool].expect(&store.readers, [].into_iter(), guessed);
        }

        // Those that are there go first. A pass takes half the window, so that the disk has the other half to fill.
        let (mut outcome, most) = (Ok(()), (store.pools[pool].window / 2).max(plan.graph.experts_used(node)));
        let out = values.output(node.outputs[0]);
        let bytes = feed_forward::routed(workers, space, gated, inputs, out, |groups: &mut [Group]| {
            in_use.drain(..).for_each(|expert| store.release(pool, first + expert));
            let ready = store.wait(pool, |pool| {
                let there = (0..items[block].len()).filter(|&expert| tallies[expert] > 0);
                in_use.extend(there.filter(|&expert| pool.policy.slot(first + expert).is_some()).take(most));
                in_use.iter().for_each(|&expert| tallies[expert] = 0);
                let mut count = 0;
                for index in 0..groups.len() {
                    if tallies[groups[index].expert] == 0 {
                        groups.swap(count, index);
                        count += 1;
                    }
                }
                count
            });
            ready.map_err(|error| outcome = Err(error)).ok()
        });
        in_use.drain(..).for_each(|expert| store.release(pool, first + expert));
        outcome.and_then(|()| store.pump(pool)).map(|()| bytes)
    }

    /// Tallies a block's choices, for the passes, the cache's policy and the report.
    fn count(&mut self, plan: &Plan, block: usize, choices: &[Choice], rows: usize, phase: Phase) {
        let (Store { pools, stats, .. }, items) = (&mut self.store, self.items[block].clone());
        let (pool, tokens) = (&mut pools[plan.disk.blocks[block].pool], rows.min(MOST_TOKENS_COUNTED) as f32);
        self.tallies.fill(0);
        let here = choices.iter().filter(|choice| choice.expert != Choice::ELSEWHERE);
        here.for_each(|choice| self.tallies[choice.expert as usize] += 1);
        if items.start == 0 {
            pool.policy.age(tokens);
        }
        for (item, &tally) in items.zip(&self.tallies).filter(|(_, tally)| **tally > 0) {
            pool.policy.count(item, tally as f32 * tokens / rows as f32);
            if phase == Phase::Decode {
                stats.choices += u64::from(tally);
                if pool.policy.has_slot(item) {
                    *if pool.is_fetched(item) { &mut stats.guessed } else { &mut stats.hits } += u64::from(tally);
                }
            }
        }
    }

    /// What has happened since the last call.
    pub fn take_stats(&mut self) -> DiskStats {
        let (bytes_read, busy) = self.store.readers.take_totals();
        DiskStats { bytes_read, busy, ..std::mem::take(&mut self.store.stats) }
    }
}
