//! Locks the pages of the experts that a GPU caches, so that it can copy them straight from their files' mappings.

use std::{ops::Range, sync::Arc};

use offload_placement::{DeviceId, Plan};

use crate::{
    MappedFile, Weights,
    gpu::{counters::Counted, pieces::expert_pieces},
};

/// Matrices that are nearer than this are locked together, with the norms and the router between them.
const GAP_BYTES: usize = 1 << 20;
/// Only whole pages are locked, since a page that two cards' experts share could be locked only once.
/// Other processors than x86 may have pages of up to 64 KiB.
const PAGE_BYTES: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };

/// Returns whether the driver locked them all. Whatever it refuses is staged instead.
pub(in crate::gpu) fn lock_experts(card: &mut Counted, (plan, gpu): (&Plan, DeviceId), weights: &Weights) -> bool {
    let mut ranges: Vec<(&Arc<MappedFile>, Range<usize>)> = Vec::new();
    for gated in plan.cached_blocks(gpu) {
        for expert in 0..plan.program()[gated.gate].matrices {
            let pieces = expert_pieces((plan.program(), weights), gated, expert);
            ranges.extend(pieces.map(|piece| (piece.file, piece.range)));
        }
    }
    ranges.sort_by_key(|(file, range)| (Arc::as_ptr(file), range.start));
    ranges.dedup_by(|(file, next), (kept_file, kept)| {
        let is_near = Arc::ptr_eq(file, kept_file) && next.start <= kept.end + GAP_BYTES;
        kept.end = if is_near { kept.end.max(next.end) } else { kept.end };
        is_near
    });
    let mut refused_bytes = 0;
    for (file, range) in ranges {
        let pages = range.start.next_multiple_of(PAGE_BYTES)..range.end / PAGE_BYTES * PAGE_BYTES;
        if !pages.is_empty() && card.device.lock(file, pages.clone()).is_err() {
            refused_bytes += pages.len();
        }
    }
    card.counters.unlockable_bytes.add(refused_bytes);
    refused_bytes == 0
}
