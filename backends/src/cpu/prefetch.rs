//! Finds, for decode, the weights that each thread reads first in the next matmul.
//!
//! A thread that waits, for the others or for a serial step, fetches those weights meanwhile.

use std::ops::Range;

use offload_kernels::{Weight, cpu::STRIP_ROWS};
use offload_placement::{DeviceId, NodeId, Op, Plan};

use super::{
    feed_forward::{piece_rows, piece_strips},
    linear::{MAX_FUSED_MATRICES, find_in_lists},
    matmul_split::MatmulSplit,
    team::first_piece,
};
use crate::disk::HostWeights;

/// The addresses of the two runs of weights that a thread reads first. They are only prefetched, never dereferenced.
pub(super) type PrefetchRanges = [Range<usize>; 2];

/// The most of each run that is fetched. More gained nothing on Zen 5, and few waits last that long.
const MAX_PREFETCH_BYTES: usize = 128 << 10;

/// For each thread and each node, what it reads first in the next node on `device` that multiplies.
pub(super) fn prefetch_ranges(
    plan: &Plan,
    device: DeviceId,
    files: &HostWeights,
    threads: usize,
) -> Vec<Vec<PrefetchRanges>> {
    let nodes: Vec<NodeId> = plan.nodes_on(device).map(|(id, _)| id).collect();
    let of_thread = |thread: usize| {
        let mut reads = vec![PrefetchRanges::default(); plan.program().nodes().len()];
        let mut next = PrefetchRanges::default();
        for &id in nodes.iter().rev() {
            reads[id.0] = next.clone();
            if plan.disk().block_of.contains_key(&id) {
                next = PrefetchRanges::default();
            } else if let Some(own) = first_ranges_of(plan, id, files, [thread, threads]) {
                next = own;
            }
        }
        reads
    };
    (0..threads).map(of_thread).collect()
}

/// What a thread reads first in one node, or `None` if the node multiplies nothing.
fn first_ranges_of(
    plan: &Plan,
    id: NodeId,
    files: &HostWeights,
    [thread, threads]: [usize; 2],
) -> Option<PrefetchRanges> {
    let matrix = |tensor| files.matrix(plan.program(), tensor, 0);
    let weights: Vec<Weight<'_>> = match &plan.program()[id].op {
        Op::Linear { projections, .. } => {
            projections.iter().take(MAX_FUSED_MATRICES).map(|each| matrix(each.weight)).collect()
        }
        Op::Route { router, .. } => vec![matrix(*router)],
        Op::Ffn(gated) => {
            let pieces = plan.program()[gated.up].rows.div_ceil(piece_rows(*gated));
            let strips = piece_strips(*gated, first_piece(pieces, thread, threads));
            return Some(strips.map(|(tensor, strip)| addresses(matrix(tensor), strip * STRIP_ROWS)));
        }
        // Which experts are read is not known in time.
        Op::Experts(_) | Op::HeadLinear { .. } => return Some(PrefetchRanges::default()),
        _ => return None,
    };
    let split = MatmulSplit::new(threads, 1, weights.iter().map(Weight::rows).sum());
    let counts = weights.iter().map(|weight| split.pieces(weight.rows()));
    let mut reads = PrefetchRanges::default();
    if let Some((index, piece)) = find_in_lists(counts.clone(), first_piece(counts.sum(), thread, threads)) {
        for (run, strip) in reads.iter_mut().zip(split.strips(piece, weights[index].rows())) {
            *run = addresses(weights[index], strip.start);
        }
    }
    Some(reads)
}

fn addresses(weight: Weight<'_>, first_row: usize) -> Range<usize> {
    let bytes = weight.slice(first_row.min(weight.rows())..weight.rows()).bytes();
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len().min(MAX_PREFETCH_BYTES)
}
