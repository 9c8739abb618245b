//! The disk tier: matrices that stay in their files until a node needs them.
//!
//! An item is one expert or one dense layer. It is read whole into a slot, and stays there until a slot is needed and no
//! other item has been used less. The thread that runs a segment decides everything; the readers only read.

#[allow(unsafe_code)]
mod burst;
mod guesses;
mod pool;
#[allow(unsafe_code)]
mod readers;
#[allow(unsafe_code)]
mod release;
#[allow(unsafe_code)]
mod resident;
#[allow(unsafe_code)]
mod source;
#[allow(unsafe_code)]
mod store;
#[allow(unsafe_code)]
mod tables;

use std::{ops::Range, sync::Arc};

use bytemuck::cast_slice;
use offload_kernels::{Choice, Phase};
use offload_placement::{NodeId, Op, Plan};
pub(crate) use resident::HostWeights;
pub use resident::evict_from_page_cache;
pub use source::disk_bytes_per_s;
pub(crate) use source::read_directly;
pub(crate) use tables::DiskTables;

use self::{guesses::Guesses, store::Store};
use crate::{
    BackendError, DiskStats, Weights,
    cpu::{feed_forward, groups::Group, nodes::SegmentRun},
};

/// A batch counts as at most this many tokens, so a prompt hints at what its answer will need and flushes nothing.
const MOST_TOKENS_COUNTED: usize = 16;

/// The host's part of a plan that is on disk.
pub(crate) struct DiskTier {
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
        let (store, items) = Store::new(plan, weights)?;
        let host = HostWeights::beside_disk(plan, weights, Arc::clone(&store.places))?;
        let experts = items.iter().map(Range::len).max().unwrap_or(0);
        let tier = DiskTier {
            store,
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
    pub fn make_room(&mut self, plan: &Plan, pages: usize) -> Result<(), BackendError> {
        self.touched_pages = self.touched_pages.max(pages);
        let unused = 1.0 - self.touched_pages as f64 / plan.limits().kv_pages() as f64;
        self.store.shrink(unused)
    }

    /// Runs a node of one of the plan's blocks. Returns the bytes of weights that it multiplied.
    pub fn run(
        &mut self,
        plan: &Plan,
        block: usize,
        id: NodeId,
        run: &mut SegmentRun<'_>,
    ) -> Result<u64, BackendError> {
        let node = &plan.program()[id];
        match node.op {
            _ if run.batch.count(plan.program()[node.outputs[0]].rows) == 0 => Ok(0),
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
        let (store, pool, item) = (&mut self.store, plan.disk().blocks[block].pool, self.items[block].start);
        if self.layer.replace(block) != Some(block) {
            let sizes = store.pools[pool].sizes;
            let following = (1..=sizes.slots).map(|ahead| (item + ahead) % sizes.items);
            store.pools[pool].expect(&store.readers, [item].into_iter(), following);
            store.wait(pool, |pool| pool.policy.slot(item).is_some().into())?;
        }
        let bytes = run.run(&plan.program()[id], [None, None]);
        if plan.disk().blocks[block].nodes.last() == Some(&id) {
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
        let (node, pool, first) = (&plan.program()[id], plan.disk().blocks[block].pool, self.items[block].start);
        let Op::Experts(gated) = node.op else { unreachable!("the caller has looked") };
        let SegmentRun { workers, space, values, batch, .. } = run;
        let inputs @ [x, choices] = [0, 1].map(|index| values.input(node.inputs[index]));
        self.count(plan, block, cast_slice(choices.values), x.rows(), batch.phase);
        self.guesses.make(plan, block, &self.tallies, workers, x, batch);

        let DiskTier { store, items, guesses, tallies, in_use, .. } = self;
        let needed = (0..items[block].len()).filter(|&expert| tallies[expert] > 0).map(|expert| first + expert);
        let guessed = guesses.experts().iter().map(|&expert| items[block + 1].start + expert);
        let next_pool = plan.disk().blocks.get(block + 1).map_or(pool, |next| next.pool);
        store.pools[pool].expect(&store.readers, needed, guessed.clone().filter(|_| next_pool == pool));
        if next_pool != pool && !guesses.experts().is_empty() {
            store.pools[next_pool].expect(&store.readers, [].into_iter(), guessed);
        }

        // Those that are there go first. A pass takes half the window, so that the disk has the other half to fill.
        let (mut outcome, most) = (Ok(()), (store.pools[pool].window / 2).max(plan.program().experts_used(node)));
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
        let (pool, tokens) = (&mut pools[plan.disk().blocks[block].pool], rows.min(MOST_TOKENS_COUNTED) as f32);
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
