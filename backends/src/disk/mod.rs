//! The disk tier: an LFU cache in RAM of weights that stay in their files until a node needs them.
//!
//! An item is one expert or one dense layer. It is read whole into a slot, and stays there until a slot is needed and no
//! other item has been used less. The thread that runs a segment decides everything; the readers only read.

#[allow(unsafe_code)]
mod aio;
#[allow(unsafe_code)]
mod direct_file;
#[allow(unsafe_code)]
mod host_weights;
mod lfu;
mod predictor;
#[allow(unsafe_code)]
mod readers;
#[allow(unsafe_code)]
mod release;
mod slot_cache;
#[allow(unsafe_code)]
mod store;
#[allow(unsafe_code)]
mod tables;

use std::{ops::Range, sync::Arc};

use bytemuck::cast_slice;
pub use direct_file::disk_bytes_per_s;
pub(crate) use direct_file::read_directly;
pub(crate) use host_weights::HostWeights;
pub use host_weights::evict_from_page_cache;
use offload_kernels::{ExpertChoice, Phase};
use offload_placement::{NodeId, Op, Plan};
pub(crate) use tables::DiskTables;

use self::{predictor::ExpertPredictor, store::SlotStore};
use crate::{
    BackendError, DiskStats, Weights,
    cpu::{feed_forward, groups::ExpertRows, nodes::SegmentRun},
};

/// A batch counts as at most this many tokens, so a prompt hints at what its answer will need and flushes nothing.
const MOST_TOKENS_COUNTED: usize = 16;

/// Runs the host's nodes whose weights are on disk, and prefetches the weights of the next.
pub(crate) struct DiskTier {
    store: SlotStore,
    /// The items of each of the plan's blocks, in its pool.
    items: Vec<Range<usize>>,
    predictor: ExpertPredictor,
    /// How many rows of the batch chose each expert of the block at hand.
    choice_counts: Vec<u32>,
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
        let (store, items) = SlotStore::new(plan, weights)?;
        let host = HostWeights::copied_to_ram(plan, weights, Arc::clone(&store.addresses))?;
        let experts = items.iter().map(Range::len).max().unwrap_or(0);
        let tier = DiskTier {
            store,
            items,
            predictor: ExpertPredictor::new(plan)?,
            choice_counts: vec![0; experts],
            in_use: Vec::with_capacity(experts),
            layer: None,
            touched_pages: 0,
        };
        Ok((tier, host))
    }

    /// Gives back the borrowed slots whose memory the KV cache needs for so many `pages`.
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
            _ => self.run_dense(plan, block, id, run),
        }
    }

    fn run_dense(
        &mut self,
        plan: &Plan,
        block: usize,
        id: NodeId,
        run: &mut SegmentRun<'_>,
    ) -> Result<u64, BackendError> {
        let (store, pool, item) = (&mut self.store, plan.disk().blocks[block].pool, self.items[block].start);
        if self.layer != Some(block) {
            self.layer = Some(block);
            let sizes = store.pools[pool].sizes;
            let following = (1..=sizes.slots).map(|ahead| (item + ahead) % sizes.items);
            store.pools[pool].set_wanted(&store.readers, [item].into_iter(), following);
            store.wait(pool, |pool| pool.policy.slot(item).is_some().into())?;
        }
        let bytes = run.run(&plan.program()[id], [None, None]);
        if plan.disk().blocks[block].nodes.last() == Some(&id) {
            self.layer = None;
            store.release(pool, item);
            store.advance(pool)?;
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
        self.count_choices(plan, block, cast_slice(choices.values), x.rows(), batch.phase);
        self.predictor.predict(plan, block, &self.choice_counts, workers, x, batch);

        let DiskTier { store, items, predictor, choice_counts, in_use, .. } = self;
        let needed = (0..items[block].len()).filter(|&expert| choice_counts[expert] > 0).map(|expert| first + expert);
        let guessed = predictor.experts().iter().map(|&expert| items[block + 1].start + expert);
        let next_pool = plan.disk().blocks.get(block + 1).map_or(pool, |next| next.pool);
        store.pools[pool].set_wanted(&store.readers, needed, guessed.clone().filter(|_| next_pool == pool));
        if next_pool != pool && !predictor.experts().is_empty() {
            store.pools[next_pool].set_wanted(&store.readers, [].into_iter(), guessed);
        }

        // Cached experts go first. A pass takes half the reads in flight, so that the disk has the other half to fill.
        let most = (store.pools[pool].max_fetches / 2).max(plan.program().experts_used(node));
        let mut outcome = Ok(());
        let out = values.output(node.outputs[0]);
        let bytes = feed_forward::routed(workers, space, gated, inputs, out, |groups: &mut [ExpertRows]| {
            in_use.drain(..).for_each(|expert| store.release(pool, first + expert));
            let ready = store.wait(pool, |pool| {
                let pending = (0..items[block].len()).filter(|&expert| choice_counts[expert] > 0);
                in_use.extend(pending.filter(|&expert| pool.policy.slot(first + expert).is_some()).take(most));
                in_use.iter().for_each(|&expert| choice_counts[expert] = 0);
                // The groups of those experts move to the front.
                let mut ready = 0;
                for index in 0..groups.len() {
                    if choice_counts[groups[index].expert] == 0 {
                        groups.swap(ready, index);
                        ready += 1;
                    }
                }
                ready
            });
            match ready {
                Ok(ready) => Some(ready),
                Err(error) => {
                    outcome = Err(error);
                    None
                }
            }
        });
        in_use.drain(..).for_each(|expert| store.release(pool, first + expert));
        outcome?;
        store.advance(pool)?;
        Ok(bytes)
    }

    /// Counts a block's choices, for the passes, the cache's policy and the report.
    fn count_choices(&mut self, plan: &Plan, block: usize, choices: &[ExpertChoice], rows: usize, phase: Phase) {
        let (SlotStore { pools, stats, .. }, items) = (&mut self.store, self.items[block].clone());
        let (pool, tokens) = (&mut pools[plan.disk().blocks[block].pool], rows.min(MOST_TOKENS_COUNTED) as f32);
        self.choice_counts.fill(0);
        let here = choices.iter().filter(|choice| choice.expert != ExpertChoice::ELSEWHERE);
        here.for_each(|choice| self.choice_counts[choice.expert as usize] += 1);
        if items.start == 0 {
            pool.policy.age(tokens);
        }
        for (item, &count) in items.zip(&self.choice_counts).filter(|(_, count)| **count > 0) {
            pool.policy.count(item, count as f32 * tokens / rows as f32);
            if phase == Phase::Decode {
                stats.choices += u64::from(count);
                if pool.policy.has_slot(item) {
                    let total = if pool.is_fetched(item) { &mut stats.guessed } else { &mut stats.hits };
                    *total += u64::from(count);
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
