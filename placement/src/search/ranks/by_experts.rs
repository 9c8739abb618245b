//! Proposes a split by experts, in which each rank gets a shard of every layer's experts.

use offload_kernels::Phase;

use super::{ClusterSearch, least_sufficient};
use crate::{BatchLoad, DeviceId, ExpertShard, NodeId, RankSplit};

/// Batches in flight: one for rank 0, and one for the others.
pub(super) const FRAMES: usize = 2;
/// The most that a shard holds beyond its share. That evens out nearly every token between two ranks.
const MOST_OVERLAP: f64 = 0.3;
/// A rank without room still gets this share, and reads it from disk.
const LEAST_SHARE: f64 = 0.01;
/// A usual position in a prompt of several batches.
const LONG_PROMPT_POSITION: f64 = 1024.0;

impl ClusterSearch<'_> {
    /// The split over the first `count` ranks, if the model has as many experts in a layer.
    pub(super) fn by_experts(&self, count: usize) -> Option<RankSplit> {
        let rooms = self.rooms_for_experts(count)?;
        let ranks = &self.capacities[..count];
        let shares_at =
            |level: f64| ranks.iter().zip(&rooms).map(move |(rank, room)| room.min(level * rank.decode_speed));
        // Where the experts do not fit, this gives each rank its room, and all have the same share on disk.
        let level = least_sufficient(1e-9, 1e9, |level| shares_at(level).sum::<f64>() >= 1.0);
        let total: f64 = shares_at(level).sum();

        let (mut shards, mut start) = (Vec::new(), 0.0);
        for (index, share) in shares_at(level).map(|share| share / total).enumerate() {
            let is_last = index + 1 == count;
            let neighbours = if index == 0 || is_last { 1.0 } else { 2.0 };
            let margin = (rooms[index] - share).clamp(0.0, MOST_OVERLAP.min(share)) / neighbours;
            let end = if is_last { 1.0 } else { start + share };
            let held = f64::max(start - margin, 0.0)..f64::min(end + margin, 1.0);
            shards.push(ExpertShard { rank: ranks[index].rank, held, share, overlapped_share: share });
            start = end;
        }
        self.set_overlapped_shares(&mut shards);
        Some(RankSplit::Experts(shards))
    }

    /// The share of the experts that each of the first `count` ranks has room for.
    fn rooms_for_experts(&self, count: usize) -> Option<Vec<f64>> {
        let (program, nodes) = (self.program, Vec::from_iter(self.program.shardable(count)));
        let fewest = nodes.iter().map(|(_, gated)| program[gated.gate].matrices).min()?;
        let tensors = nodes.iter().flat_map(|&(id, _)| program[id].op.tensors());
        let expert_bytes: f64 = tensors.map(|tensor| program[tensor].bytes() as f64).sum();
        let row_bytes = self.limits.value_bytes(program[program[nodes[0].0].outputs[0]]) as f64;
        let footprint = self.bare.footprint(DeviceId::HOST);
        // Each shard's result lies in a mailbox and in the arena.
        let in_flight = FRAMES as f64 * (self.frame_bytes() + 2.0 * count as f64 * row_bytes);
        let other_bytes = footprint.weight_bytes as f64 + footprint.kv_bytes as f64 - expert_bytes + in_flight;
        let rooms = self.capacities[..count].iter().map(|rank| {
            let room_bytes = rank.room_bytes - if rank.rank == 0 { other_bytes } else { 0.0 };
            // A shard is rounded to whole experts.
            (room_bytes / expert_bytes - 1.0 / fewest as f64).max(LEAST_SHARE)
        });
        Some(rooms.collect())
    }

    /// Balances all the work of a prefill batch over the ranks, as far as the experts in each shard allow.
    fn set_overlapped_shares(&self, shards: &mut [ExpertShard]) {
        let load = BatchLoad {
            phase: Phase::Prefill,
            rows: self.limits.batch_rows,
            wanted: 1,
            position: LONG_PROMPT_POSITION,
        };
        let seconds = |id: NodeId| self.bare.node_seconds(id, DeviceId::HOST, &load);
        let experts_s: f64 = self.program.shardable(shards.len()).map(|(id, _)| seconds(id)).sum();
        let all_s = self.bare.batch_seconds(&load);
        let speeds: Vec<f64> = self.capacities[..shards.len()].iter().map(|rank| rank.prefill_speed).collect();
        let others: f64 = speeds[1..].iter().sum();
        let of_others = (all_s * others / (1.0 + others) / experts_s).min(1.0);

        let mut start: f64 = 0.0;
        for index in 0..shards.len() {
            let wanted = 1.0 - of_others * speeds[index + 1..].iter().sum::<f64>() / others;
            let least = shards.get(index + 1).map_or(1.0, |next| next.held.start);
            let end = wanted.min(shards[index].held.end).max(least).max(start);
            shards[index].overlapped_share = end - start;
            start = end;
        }
    }
}
