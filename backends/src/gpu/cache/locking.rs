//! Locks the pages of the experts that a GPU caches, so that it can copy them straight from their files' mappings.

use std::{ops::Range, sync::Arc};

use offload_placement::{DeviceId, Plan};

use crate::{MappedFile, Weights, gpu::Device};

/// Matrices that are nearer than this are locked together, with the norms and the router between them.
const GAP_BYTES: usize = 1 << 20;
/// Only whole pages are locked, since a page that two cards' experts share could be locked only once.
const PAGE_BYTES: usize = 4096;

/// Returns the bytes that were locked. Whatever the driver refuses is staged instead.
pub(in crate::gpu) fn lock_experts(
    device: &mut dyn Device,
    (plan, gpu): (&Plan, DeviceId),
    weights: &Weights,
) -> usize {
    let mut ranges: Vec<(&Arc<MappedFile>, Range<usize>)> = Vec::new();
    for tensor in plan.cached_blocks(gpu).iter().flat_map(|gated| gated.tensors()) {
        for (index, extent) in weights.0[tensor.0].iter().enumerate() {
            let matrix = weights.matrix(plan.program(), tensor, index);
            ranges.push((&extent.file, extent.offset..extent.offset + matrix.bytes().len()));
            if let Some(((file, offset), scales)) = extent.scales.as_ref().zip(matrix.scale_bytes()) {
                ranges.push((file, *offset..offset + scales.len()));
            }
        }
    }
    ranges.sort_by_key(|(file, range)| (Arc::as_ptr(file), range.start));
    ranges.dedup_by(|(file, next), (kept_file, kept)| {
        let is_near = Arc::ptr_eq(file, kept_file) && next.start <= kept.end + GAP_BYTES;
        kept.end = if is_near { kept.end.max(next.end) } else { kept.end };
        is_near
    });
    let mut locked = 0;
    for (file, range) in ranges {
        let pages = range.start.next_multiple_of(PAGE_BYTES)..range.end / PAGE_BYTES * PAGE_BYTES;
        if !pages.is_empty() && device.lock(file, pages.clone()).is_ok() {
            locked += pages.len();
        }
    }
    locked
}
