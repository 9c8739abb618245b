//! Handles expert cache misses in decode: copies some of the missing experts to the GPU, while the CPU computes the
//! rest.
//!
//! The segment that multiplies the hits is held back until the claim has ended. The chosen misses are then copied to
//! slots of little use on the same queue, and moved from the host's choices to the GPU's.

use std::{sync::Arc, time::Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use offload_kernels::ExpertChoice;
use offload_placement::{DeviceId, GatedFfn, Node, Op, Plan, Region, Segment};

use super::{CachedExperts, real_experts};
use crate::{
    BackendError, Job, Weights,
    gpu::{Staging, counters::CountingDevice, pieces::expert_pieces, routing::expert_bytes, storage::GpuStorage},
};

/// A block with more misses than this fetches none. It has so many rows that the CPU shares each read between them.
const MOST_MISSES: usize = 32;
/// The first so many tokens explore other numbers of fetches than the best known, and after that one in so many.
const TRIAL_TOKENS: usize = 16;
/// How far one measurement moves an estimate.
const LEARNING_RATE: f64 = 0.1;

/// The measured times of blocks with one number of misses, from which the best number to fetch is found.
#[derive(Clone)]
struct FetchTimes {
    /// For each number of fetches, the seconds per byte of an expert until both sides had ended.
    seconds: Vec<Option<f64>>,
    best: usize,
    count: usize,
}

impl FetchTimes {
    fn new(misses: usize, share: f64) -> FetchTimes {
        FetchTimes { seconds: vec![None; misses + 1], best: (share * misses as f64).round() as usize, count: 0 }
    }

    /// The best number, one more and one fewer, in turn.
    fn next_to_try(&self) -> usize {
        [self.best, self.best + 1, self.best.saturating_sub(1)][self.count % 3].min(self.seconds.len() - 1)
    }

    fn learn(&mut self, fetches: usize, seconds: f64) {
        let estimate = self.seconds[fetches].get_or_insert(seconds);
        // A preempted thread says nothing about the share, so a slow sample counts for little.
        let capped = seconds.min(2.0 * *estimate);
        *estimate = (*estimate + LEARNING_RATE * (capped - *estimate)).min(2.0 * seconds);
        let known = self.seconds.iter().enumerate().filter_map(|(fetches, seconds)| Some((fetches, (*seconds)?)));
        self.best = known.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(self.best, |(fetches, _)| fetches);
        self.count += 1;
    }
}

/// A block whose hits and fetches are under way, and are being timed.
struct PendingFetch {
    start: Instant,
    misses: usize,
    fetches: usize,
    expert_bytes: u64,
}

/// Decides how many of a generated token's missing experts to copy to the GPU, and copies them.
pub(in crate::gpu) struct MissFetcher {
    weights: Weights,
    /// For the choices that the GPU takes.
    staging: Staging,
    /// Room to make those in.
    taken: Vec<ExpertChoice>,
    /// Room to list a block's misses.
    missing: Vec<usize>,
    /// By number of misses.
    trials: Vec<FetchTimes>,
    /// A software device's times mean nothing, so it keeps the cost model's share.
    is_timed: bool,
    tokens: usize,
    is_trying: bool,
    is_active: bool,
    pending: Option<PendingFetch>,
}

impl MissFetcher {
    /// For batches of up to `rows`.
    pub fn new(
        card: &mut CountingDevice,
        (plan, gpu): (&Plan, DeviceId),
        weights: &Weights,
        rows: usize,
    ) -> Result<Self, BackendError> {
        let claims = plan.nodes_on(gpu).filter(|(_, node)| matches!(node.op, Op::Claim(_)));
        let words = claims.map(|(_, node)| plan.program()[node.inputs[0]].width).fold(1, usize::max);
        let share = plan.fetched_share(plan.cached_blocks(gpu)[0], gpu);
        Ok(MissFetcher {
            weights: weights.clone(),
            staging: card.device.allocate_inbound(4 * rows * words)?,
            taken: Vec::with_capacity(rows * words / 2),
            missing: Vec::with_capacity(rows * words / 2),
            trials: (0..=MOST_MISSES).map(|misses| FetchTimes::new(misses, share)).collect(),
            is_timed: !plan.hardware()[gpu].software,
            tokens: 0,
            is_trying: false,
            is_active: false,
            pending: None,
        })
    }

    /// Holding a segment back has a cost, so it is done only while fetching pays, or is being tried.
    /// Only the text graph's batches count as tokens, and try.
    pub fn start_batch(&mut self, is_text: bool) {
        let is_due = self.tokens < TRIAL_TOKENS || self.tokens.is_multiple_of(TRIAL_TOKENS);
        self.is_trying = self.is_timed && is_text && is_due;
        let pays = |trials: &FetchTimes| trials.best > 0 && (trials.count > 0 || !self.is_timed);
        self.is_active = self.is_trying || self.trials.iter().any(pays);
        self.tokens += usize::from(is_text);
    }

    /// The claim that a segment ends with, if the segment after it must wait for its fetches.
    pub fn awaited_claim<'a>(&self, plan: &'a Plan, segment: &Segment) -> Option<(&'a Node, GatedFfn)> {
        let node = &plan.program()[*segment.nodes.last()?];
        if let (Op::Claim(gated), true) = (&node.op, self.is_active) { Some((node, *gated)) } else { None }
    }

    /// Acts on the `choices` of a claim that has ended, with nothing queued after it. Returns the experts fetched.
    pub fn fetch(
        &mut self,
        (job, claim, gated): (&Job, &Node, GatedFfn),
        choices: &[ExpertChoice],
        (card, storage): (&mut CountingDevice, &GpuStorage),
        cache: &mut CachedExperts,
    ) -> Result<usize, BackendError> {
        let start = Instant::now();
        let missing = &mut self.missing;
        missing.clear();
        missing.extend(real_experts(choices).filter(|&expert| !cache.holds(gated, expert)));
        // The likeliest are the best to have in the cache afterwards.
        missing.sort_unstable_by(|&a, &b| cache.rate(gated, b).total_cmp(&cache.rate(gated, a)).then(a.cmp(&b)));
        missing.dedup();
        let misses = missing.len();
        let Some(trials) = self.trials.get(misses).filter(|_| misses > 0) else { return Ok(0) };
        let wanted = if self.is_trying { trials.next_to_try() } else { trials.best };
        let mut fetches = 0;
        for &expert in &self.missing {
            if fetches == wanted {
                break;
            }
            let was_queued = self.copy((gated, expert), choices, card, cache)?;
            fetches += usize::from(was_queued);
        }
        if fetches > 0 {
            self.move_choices((job, claim, gated), choices, (card, storage), cache)?;
        }
        let expert_bytes = expert_bytes(cache.plan.program(), gated);
        card.counters.fetched_bytes.add(fetches * expert_bytes as usize);
        self.pending = self.is_timed.then_some(PendingFetch { start, misses, fetches, expert_bytes });
        Ok(fetches)
    }

    /// Queues the copy of one expert, if its pages are locked and a slot is at hand.
    fn copy(
        &self,
        (gated, number): (GatedFfn, usize),
        choices: &[ExpertChoice],
        card: &mut CountingDevice,
        cache: &mut CachedExperts,
    ) -> Result<bool, BackendError> {
        let plan = Arc::clone(&cache.plan);
        let pieces = || expert_pieces((plan.program(), &self.weights), gated, number);
        if !pieces().all(|piece| card.device.is_locked(piece.bytes())) {
            return Ok(false);
        }
        let expert = cache.expert(gated, number);
        let is_idle = |other: super::ExpertId| {
            other.block != expert.block || real_experts(choices).all(|chosen| chosen != other.number)
        };
        let Some(refill) = cache.policy.admit(expert, is_idle) else { return Ok(false) };
        cache.update_table(refill.evicted.into_iter().chain([expert]));
        for piece in pieces() {
            card.device.fetch(cache.slice(refill.slot).part(piece.offset, piece.range.len()), piece.bytes())?;
        }
        Ok(true)
    }

    /// Divides the choices again, by what the cache holds now.
    fn move_choices(
        &mut self,
        (job, claim, gated): (&Job, &Node, GatedFfn),
        choices: &[ExpertChoice],
        (card, storage): (&mut CountingDevice, &GpuStorage),
        cache: &CachedExperts,
    ) -> Result<(), BackendError> {
        let sends = &cache.plan.schedule().segments[job.segment].sends;
        let to_host = sends.iter().find(|it| it.value == claim.outputs[1]).expect("the host runs the misses");
        let mut mailbox = job.frame.mailboxes.write(to_host.mailbox);
        choices.clone_into(&mut self.taken);
        let left: &mut [ExpertChoice] = cast_slice_mut(&mut mailbox[..2 * choices.len()]);
        for (taken, left) in
            self.taken.iter_mut().zip(left).filter(|(taken, _)| taken.expert != ExpertChoice::ELSEWHERE)
        {
            let loser = if cache.holds(gated, taken.expert as usize) { left } else { taken };
            loser.expert = ExpertChoice::ELSEWHERE;
        }
        card.device.write(self.staging, 0, cast_slice(&self.taken))?;
        cache.stage_tables(card, storage)?;
        let to = storage.value(job.frame.index, claim.outputs[0], size_of_val(choices));
        card.device.fetch_staged(to, self.staging)?;
        card.device.fetch_staged(storage[Region::SlotTables], storage.tables[&Region::SlotTables])
    }

    /// A segment has ended. The caller finishes the host's experts before the GPU's, so after a claim both have.
    pub fn segment_ended(&mut self) {
        if let Some(PendingFetch { start, misses, fetches, expert_bytes }) = self.pending.take() {
            self.trials[misses].learn(fetches, start.elapsed().as_secs_f64() / expert_bytes as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trials_find_the_share_that_ends_both_sides_together_from_any_start_and_despite_stalls() {
        for (fetch_s, expected) in [(1.0, 4), (3.0, 2), (20.0, 0)] {
            for share in [0.0, 0.5, 1.0] {
                let mut trials = FetchTimes::new(8, share);
                for turn in 0..200 {
                    let fetches = trials.next_to_try();
                    let stall = if turn % 20 == 0 { 1000.0 } else { 0.0 };
                    trials.learn(fetches, stall + (fetches as f64 * fetch_s).max((8 - fetches) as f64));
                }
                assert_eq!(trials.best, expected, "from {share}");
            }
        }
    }
}
