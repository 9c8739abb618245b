//! Copies KV pages and recurrent states between a GPU and the host, through a small staging buffer.

use offload_kernels::gpu::{SLICE_ALIGNMENT, Slice};
use offload_placement::{Plan, Region};

use super::{GpuCommand, Staging, counters::CountingDevice, storage::GpuStorage};
use crate::{BackendError, CacheItem};

const STAGING_BYTES: usize = 2 << 20;

/// The staging buffers for those copies, each allocated at first use.
#[derive(Default)]
pub(super) struct CacheCopies {
    inbound: Option<Staging>,
    outbound: Option<Staging>,
}

/// Where an item lies: a state, or a page's keys and then any values.
fn slices_of(plan: &Plan, storage: &GpuStorage, item: &CacheItem) -> Vec<Slice> {
    let regions = match plan.program()[item.cache].kv_shape(plan.limits().kv_format) {
        None => vec![(Region::States(item.cache), item.bytes)],
        Some(shape) => {
            let key_bytes = shape.heads * shape.plane_bytes();
            vec![(Region::Keys(item.cache), key_bytes), (Region::Values(item.cache), item.bytes - key_bytes)]
        }
    };
    let slice = |(region, bytes): (Region, usize)| {
        let all = storage[region];
        assert!((item.index + 1) * bytes <= all.bytes, "the cache has the item");
        // Unlike a kernel's buffer, a copy may start at any word.
        Slice { offset: all.offset + item.index * bytes, bytes, ..all }
    };
    regions.into_iter().filter(|&(_, bytes)| bytes > 0).map(slice).collect()
}

/// The items' slices in order, as submissions that each fit the staging. Each slice comes with its offset there.
fn submissions(plan: &Plan, storage: &GpuStorage, items: &[CacheItem]) -> Vec<Vec<(usize, Slice)>> {
    let (mut submissions, mut used) = (Vec::<Vec<_>>::new(), STAGING_BYTES);
    for whole in items.iter().flat_map(|item| slices_of(plan, storage, item)) {
        for start in (0..whole.bytes).step_by(STAGING_BYTES) {
            let piece = Slice { offset: whole.offset + start, bytes: STAGING_BYTES.min(whole.bytes - start), ..whole };
            if used + piece.bytes > STAGING_BYTES {
                submissions.push(Vec::new());
                used = 0;
            }
            submissions.last_mut().expect("one has begun").push((used, piece));
            used += piece.bytes.next_multiple_of(SLICE_ALIGNMENT);
        }
    }
    submissions
}

impl CacheCopies {
    pub fn read(
        &mut self,
        card: &mut CountingDevice,
        (plan, storage): (&Plan, &GpuStorage),
        items: &[CacheItem],
        bytes: &mut Vec<u8>,
    ) -> Result<(), BackendError> {
        let to = self.outbound.map_or_else(|| card.device.allocate_outbound(STAGING_BYTES), Ok)?;
        self.outbound = Some(to);
        for pieces in submissions(plan, storage, items) {
            card.run(&Vec::from_iter(pieces.iter().map(|&(offset, from)| GpuCommand::Send { from, to, offset })))?;
            for (offset, piece) in pieces {
                let start = bytes.len();
                bytes.resize(start + piece.bytes, 0);
                card.device.read(to, offset, &mut bytes[start..])?;
            }
        }
        Ok(())
    }

    pub fn write(
        &mut self,
        card: &mut CountingDevice,
        (plan, storage): (&Plan, &GpuStorage),
        items: &[CacheItem],
        mut bytes: &[u8],
    ) -> Result<(), BackendError> {
        let from = self.inbound.map_or_else(|| card.device.allocate_inbound(STAGING_BYTES), Ok)?;
        self.inbound = Some(from);
        for pieces in submissions(plan, storage, items) {
            for &(offset, piece) in &pieces {
                card.device.write(from, offset, bytes.split_off(..piece.bytes).expect("every item has its bytes"))?;
            }
            card.run(&Vec::from_iter(pieces.iter().map(|&(offset, to)| GpuCommand::Receive { from, offset, to })))?;
        }
        Ok(())
    }
}
