//! Proposes splits by layers, in which each rank is one stage of a pipeline.

use std::collections::BTreeSet;

use super::{ClusterSearch, RankCapacity, SAME_SPEED, least_sufficient};
use crate::{BatchLoad, DeviceId, GraphId, NodeId, PipelineStage, Program, RankSplit, UnitKind};

/// A `pace` so high that its rank takes all that it has room for.
const FAR_AHEAD: f64 = 1e6;

/// The nodes between two places where the model can be cut.
struct StageBlock {
    end: usize,
    /// Weights and caches.
    bytes: f64,
    /// The time of a prefill batch on rank 0's CPU.
    prefill_s: f64,
    /// The time of a decoded token there.
    decode_s: f64,
}

/// The nodes at which a stage may begin: each starts a layer or the head, with no shared cache and no output before it.
fn cuts(program: &Program) -> Vec<usize> {
    let (nodes, text) = (program.nodes(), &program[GraphId::TEXT]);
    let mut last_user = vec![0; program.caches().len()];
    for (index, node) in nodes.iter().enumerate() {
        for cache in &node.caches {
            last_user[cache.0] = index;
        }
    }
    let (mut cuts, mut deepest, mut caches_end) = (Vec::new(), None, 0);
    for (index, node) in program.nodes_of(GraphId::TEXT).iter().enumerate() {
        let depth = if node.unit.kind == UnitKind::Head { Some(usize::MAX) } else { node.unit.layer };
        if deepest.is_some() && depth > deepest && index >= caches_end {
            cuts.push(index);
        }
        if text.outputs.iter().any(|(_, value)| node.outputs.contains(value)) {
            break;
        }
        deepest = deepest.max(depth);
        caches_end = node.caches.iter().map(|cache| last_user[cache.0] + 1).fold(caches_end, usize::max);
    }
    cuts
}

impl ClusterSearch<'_> {
    /// The program, cut wherever a stage may begin. The last block has the head, and any drafter.
    fn blocks(&self) -> Vec<StageBlock> {
        let (program, loads) = (self.program, BatchLoad::predicted(self.limits, self.limits.context / 8));
        let (mut blocks, mut start) = (Vec::new(), 0);
        for end in cuts(program).into_iter().chain([program.nodes().len()]) {
            let nodes = &program.nodes()[start..end];
            let tensors: BTreeSet<_> = nodes.iter().flat_map(|node| node.op.tensors()).collect();
            let caches: BTreeSet<_> = nodes.iter().flat_map(|node| &node.caches).collect();
            let weight_bytes: f64 = tensors.into_iter().map(|tensor| program[tensor].bytes() as f64).sum();
            let cache_bytes: f64 = caches.into_iter().map(|&cache| self.bare.cache_bytes(cache) as f64).sum();
            let of_text = (start..end.min(program[GraphId::TEXT].nodes.end)).map(NodeId);
            let [prefill_s, decode_s] =
                loads.map(|load| of_text.clone().map(|id| self.bare.node_seconds(id, DeviceId::HOST, &load)).sum());
            blocks.push(StageBlock { end, bytes: weight_bytes + cache_bytes, prefill_s, decode_s });
            start = end;
        }
        blocks
    }

    /// The splits over the first `count` ranks that even out prompts, answers, cards' memory or all memory, and the
    /// one that fills the fastest rank.
    pub(super) fn by_layers(&self, count: usize) -> Vec<RankSplit> {
        let blocks = self.blocks();
        let mut ranks = self.capacities[..count.min(blocks.len())].to_vec();
        if ranks.len() < 2 {
            return Vec::new();
        }
        ranks[0].room_bytes -= ranks.len() as f64 * self.frame_bytes();
        ranks.rotate_left(1);
        let fastest = ranks.iter().map(|rank| rank.read_bytes_per_s).fold(0.0, f64::max);
        let is_fastest = |rank: &RankCapacity| SAME_SPEED * rank.read_bytes_per_s >= fastest;
        let ways = [
            even_out(&blocks, &ranks, |block| block.prefill_s, |rank| rank.prefill_speed, true),
            even_out(&blocks, &ranks, |block| block.decode_s, |rank| rank.decode_speed, true),
            even_out(&blocks, &ranks, |block| block.bytes, |rank| if is_fastest(rank) { FAR_AHEAD } else { 1.0 }, true),
            even_out(&blocks, &ranks, |block| block.bytes, |rank| rank.card_bytes.max(1.0), true),
            even_out(&blocks, &ranks, |block| block.bytes, |rank| rank.room_bytes.max(1.0), false),
        ];
        let mut splits = Vec::new();
        for split in ways.into_iter().flatten().map(RankSplit::Layers) {
            if !splits.contains(&split) {
                splits.push(split);
            }
        }
        splits
    }
}

/// The stages that minimise the largest `work` over `pace` of any rank. Each rank gets a block or more. Rank 0 comes
/// last and is not listed. `None` if it `keeps_to_room` and the blocks do not fit.
fn even_out(
    blocks: &[StageBlock],
    ranks: &[RankCapacity],
    work: impl Fn(&StageBlock) -> f64,
    pace: impl Fn(&RankCapacity) -> f64,
    keeps_to_room: bool,
) -> Option<Vec<PipelineStage>> {
    let within = |limit: f64| {
        let suits = |rank: &RankCapacity, run: &[StageBlock]| {
            let has_room = !keeps_to_room || run.iter().map(|block| block.bytes).sum::<f64>() <= rank.room_bytes;
            run.len() == 1 || has_room && run.iter().map(&work).sum::<f64>() <= limit * pace(rank)
        };
        let (last, others) = ranks.split_last()?;
        let (mut stages, mut rest) = (Vec::new(), blocks);
        for (index, rank) in others.iter().enumerate() {
            let most = rest.len() - (others.len() - index);
            let taken = (1..=most).take_while(|&count| suits(rank, &rest[..count])).count();
            stages.push(PipelineStage { rank: rank.rank, end: rest[taken - 1].end });
            rest = &rest[taken..];
        }
        suits(last, rest).then_some(stages)
    };
    let all = 2.0 * blocks.iter().map(&work).sum::<f64>() / ranks.iter().map(&pace).fold(f64::MAX, f64::min);
    within(least_sufficient(all * 1e-20, all, |limit| within(limit).is_some()))
}
