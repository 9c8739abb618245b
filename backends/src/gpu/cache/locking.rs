//! Page-locks the mapped weights of the experts that a GPU caches, so that it can copy them without a staging buffer.

use std::{ops::Range, sync::Arc};

use offload_placement::{DeviceId, Plan};

use crate::{
    MappedFile, Weights,
    gpu::{counters::CountingDevice, pieces::expert_pieces},
};

/// Matrices that are nearer than this are locked together, with the norms and the router between them.
const GAP_BYTES: usize = 1 << 20;
/// Only whole pages are locked, since a page that two cards' experts share could be locked only once.
/// Other processors than x86 may have pages of up to 64 KiB.
const PAGE_BYTES: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };

/// Returns whether the driver locked them all. Whatever it refuses is staged instead.
pub(in crate::gpu) fn lock_experts(
    card: &mut CountingDevice,
    (plan, gpu): (&Plan, DeviceId),
    weights: &Weights,
) -> bool {
    let mut ranges: Vec<(&Arc<MappedFile>, Range<usize>)> = Vec::new();
    for gated in plan.cached_blocks(gpu) {
        for expert in 0..plan.program()[gated.gate].matrices {
            let pieces = expert_pieces((plan.program(), weights), gated, expert);
            ranges.extend(pieces.map(|piece| (piece.file, piece.range)));
        }
    }
    ranges.sort_by_key(|(file, range)| (Arc::as_ptr(file), range.start));
    let mut merged: Vec<(&Arc<MappedFile>, Range<usize>)> = Vec::new();
    for (file, range) in ranges {
        match merged.last_mut() {
            Some((last_file, last)) if Arc::ptr_eq(file, last_file) && range.start <= last.end + GAP_BYTES => {
                last.end = last.end.max(range.end);
            }
            _ => merged.push((file, range)),
        }
    }
    let mut refused_bytes = 0;
    for (file, range) in merged {
        let pages = range.start.next_multiple_of(PAGE_BYTES)..range.end / PAGE_BYTES * PAGE_BYTES;
        if pages.is_empty() {
            continue;
        }
        let locked = card.device.lock(file, pages.clone());
        if locked.is_err() {
            refused_bytes += pages.len();
        }
    }
    card.counters.unlockable_bytes.add(refused_bytes);
    refused_bytes == 0
}
