//! The nodes that choose each row's experts, and those that divide the choices between ranks, or the NPU and the CPU.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use offload_kernels::{
    ExpertChoice, Phase,
    cpu::{route, route_to_named},
};
use offload_placement::{ExpertShard, GatedFfn, Node, Op};

use super::{
    linear::{LinearOutput, project},
    memory::SharedTable,
    nodes::{SegmentRun, fill_rows},
};
use crate::Batch;

/// Reading an expert takes about as long as multiplying so many rows by it.
const READ_IN_ROWS: usize = 6;

impl SegmentRun<'_> {
    /// Runs a router. Returns the bytes of weights read.
    pub(super) fn route(&mut self, node: &Node, rows: usize) -> u64 {
        let Op::Route { router, logit_scale, bias, selection_bias, expert_scales, routing } = node.op else {
            unreachable!("the node is a router")
        };
        let Self { workers, space, values, .. } = self;
        let (isa, x) = (workers.isa, values.input(node.inputs[0]));
        let [bias, selection_bias, expert_scales] =
            [bias, selection_bias, expert_scales].map(|vector| vector.map(|vector| workers.vector(vector)));

        let encoded = workers.encode(x, &mut space.input, [router].into_iter());
        let logits = SharedTable::new(cast_slice_mut(&mut space.partial), rows, routing.experts);
        let target =
            LinearOutput { weight: workers.matrix(router, 0), scale: logit_scale, bias, out: logits, first: 0 };
        let bytes = project(workers, &encoded, rows, [target]);

        let named = node.inputs.get(1).map(|&value| values.input(value));
        let identities = node.outputs.get(1).map(|&value| values.output(value));
        fill_rows(workers, values.output(node.outputs[0]), rows, |row, out| {
            let choices: &mut [ExpertChoice] = cast_slice_mut(out);
            // SAFETY: each row goes to one thread.
            let (logits, identities) = unsafe { (logits.row(row), identities.map(|table| table.row(row))) };
            match named {
                Some(named) => route_to_named(isa, routing, logits, named.row(row), expert_scales, choices),
                None => route(isa, routing, logits, selection_bias, expert_scales, choices),
            }
            if let Some(identities) = identities {
                let chosen = choices.iter().filter(|choice| choice.expert == ExpertChoice::ELSEWHERE);
                let weight: f32 = chosen.map(|choice| choice.weight).sum();
                for (out, x) in identities.iter_mut().zip(x.row(row)) {
                    *out = weight * x;
                }
            }
        });
        bytes
    }

    /// Gives each rank the choices within its range of experts, numbered from the first expert that it holds.
    pub(super) fn split_between_ranks(&mut self, node: &Node, experts: usize, shards: &[ExpertShard], rows: usize) {
        let Self { workers, values, batch, .. } = self;
        let choices = values.input(node.inputs[0]);
        let all = (0..rows).flat_map(|row| cast_slice::<_, ExpertChoice>(choices.row(row)));
        let ranges = expert_ranges(shards, experts, all, batch);
        for ((shard, range), &output) in shards.iter().zip(ranges).zip(&node.outputs) {
            let first_held = shard.experts(experts).start as u32;
            fill_rows(workers, values.output(output), rows, |row, out| {
                out.copy_from_slice(choices.row(row));
                for choice in cast_slice_mut::<_, ExpertChoice>(out) {
                    let is_own = range.contains(&(choice.expert as usize));
                    choice.expert = if is_own { choice.expert - first_held } else { ExpertChoice::ELSEWHERE };
                }
            });
        }
    }

    /// Gives the first output the choices of experts that the NPU holds, and the second all others.
    pub(super) fn split_with_npu(&mut self, node: &Node, gated: GatedFfn, rows: usize) {
        let Self { workers, values, npu, .. } = self;
        let held = npu.share_of(gated.gate).expect("the host claims only for the NPU") as u32;
        let choices = values.input(node.inputs[0]);
        for (&output, is_for_npu) in node.outputs.iter().zip([true, false]) {
            fill_rows(workers, values.output(output), rows, |row, out| {
                out.copy_from_slice(choices.row(row));
                for choice in cast_slice_mut::<_, ExpertChoice>(out) {
                    if (choice.expert < held) != is_for_npu {
                        choice.expert = ExpertChoice::ELSEWHERE;
                    }
                }
            });
        }
    }
}

/// The range of experts that each rank runs for this batch, such that its work is nearest to its share.
fn expert_ranges<'a>(
    shards: &[ExpertShard],
    experts: usize,
    choices: impl Iterator<Item = &'a ExpertChoice>,
    batch: &Batch,
) -> Vec<Range<usize>> {
    let mut rows = vec![0; experts];
    for choice in choices.filter(|choice| choice.expert != ExpertChoice::ELSEWHERE) {
        rows[choice.expert as usize] += 1;
    }
    let mut work_before = vec![0];
    for (expert, &rows) in rows.iter().enumerate() {
        work_before.push(work_before[expert] + rows + READ_IN_ROWS * rows.min(1));
    }
    let is_overlapped = batch.phase == Phase::Prefill && batch.outlook.prompt_rows > batch.rows.len() * 3 / 2;

    let (mut ranges, mut start, mut due) = (Vec::new(), 0, 0.0);
    for (shard, next) in shards.iter().zip(&shards[1..]) {
        due += work_before[experts] as f64 * if is_overlapped { shard.overlapped_share } else { shard.share };
        let miss = |&end: &usize| (work_before[end] as f64 - due).abs();
        let held_by_both = next.experts(experts).start..=shard.experts(experts).end;
        let end = held_by_both.min_by(|a, b| miss(a).total_cmp(&miss(b))).expect("shards leave no gap").max(start);
        ranges.push(start..end);
        start = end;
    }
    ranges.push(start..experts);
    ranges
}
