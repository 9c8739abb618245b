//! Where each thread starts to read the weights of a generated token's next product.
//!
//! A thread that waits, for the others or for a serial step, fetches those weights meanwhile.

use std::ops::Range;

use offload_kernels::{Weight, cpu::STRIP_ROWS};
use offload_placement::{DeviceId, NodeId, Op, Plan};

use super::{
    feed_forward::{piece_rows, piece_strips},
    linear::{MOST_TOGETHER, locate},
    sharing::Sharing,
    team::first_piece,
};
use crate::disk::HostWeights;

/// The addresses of the two runs of weights that a thread reads first. They are only fetched, never read.
pub(super) type FirstReads = [Range<usize>; 2];

/// The most of each run that is fetched. More gained nothing on Zen 5, and few waits last that long.
const MOST_BYTES: usize = 128 << 10;

/// For each thread and each node, what it reads first in the next node on `device` that multiplies.
pub(super) fn first_reads(plan: &Plan, device: DeviceId, files: &HostWeights, threads: usize) -> Vec<Vec<FirstReads>> {
    let nodes: Vec<NodeId> = plan.nodes_on(device).map(|(id, _)| id).collect();
    let of_thread = |thread: usize| {
        let (mut reads, mut next) = (vec![FirstReads::default(); plan.program().nodes().len()], FirstReads::default());
        for &id in nodes.iter().rev() {
            reads[id.0] = next.clone();
            if plan.disk().block_of.contains_key(&id) {
                next = FirstReads::default();
            } else if let Some(own) = first_reads_of(plan, id, files, [thread, threads]) {
                next = own;
            }
        }
        reads
    };
    (0..threads).map(of_thread).collect()
}

/// `None` for a node that multiplies nothing.
fn first_reads_of(plan: &Plan, id: NodeId, files: &HostWeights, [thread, threads]: [usize; 2]) -> Option<FirstReads> {
    let matrix = |tensor| files.matrix(plan.program(), tensor, 0);
    let weights: Vec<Weight<'_>> = match &plan.program()[id].op {
        Op::Linear { projections, .. } => {
            projections.iter().take(MOST_TOGETHER).map(|each| matrix(each.weight)).collect()
        }
        Op::Route { router, .. } => vec![matrix(*router)],
        Op::Ffn(gated) => {
            let pieces = plan.program()[gated.up].rows.div_ceil(piece_rows(*gated));
            let strips = piece_strips(*gated, first_piece(pieces, thread, threads));
            return Some(strips.map(|(tensor, strip)| addresses(matrix(tensor), strip * STRIP_ROWS)));
        }
        // Which experts are read is not known in time.
        Op::Experts(_) | Op::HeadLinear { .. } => return Some(FirstReads::default()),
        _ => return None,
    };
    let sharing = Sharing::new(threads, 1, weights.iter().map(Weight::rows).sum());
    let counts = weights.iter().map(|weight| sharing.pieces(weight.rows()));
    let mut reads = FirstReads::default();
    if let Some((index, piece)) = locate(counts.clone(), first_piece(counts.sum(), thread, threads)) {
        for (run, strip) in reads.iter_mut().zip(sharing.strips(piece, weights[index].rows())) {
            *run = addresses(weights[index], strip.start);
        }
    }
    Some(reads)
}

fn addresses(weight: Weight<'_>, first_row: usize) -> Range<usize> {
    let bytes = weight.slice(first_row.min(weight.rows())..weight.rows()).bytes();
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len().min(MOST_BYTES)
}
