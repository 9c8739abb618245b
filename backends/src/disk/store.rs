//! The memory of the disk tier's slots, and the reads that fill it.

use std::{ops::Range, sync::Arc, time::Instant};

use memmap2::MmapRaw;
use offload_placement::{DiskLayout, Plan};

use super::{
    direct_file::{DirectFiles, READ_BYTES},
    host_weights::SlotAddresses,
    readers::{FileRange, ReaderPool},
    slot_cache::SlotCache,
};
use crate::{BackendError, DiskStats, Weights, cpu::memory::reserve};

/// One matrix of an expert or of a dense layer, and where it is in its file.
struct ItemMatrix {
    tensor: usize,
    matrix: usize,
    /// Its `to` counts from the start of a slot.
    range: FileRange,
}

/// Every pool's cache, with the readers that they share.
pub(super) struct SlotStore {
    pub readers: ReaderPool,
    pub addresses: Arc<SlotAddresses>,
    pub pools: Vec<SlotCache>,
    /// For each pool and item.
    matrices: Vec<Vec<Vec<ItemMatrix>>>,
    pub stats: DiskStats,
}

impl SlotStore {
    /// Also returns the items of each of the plan's blocks, in its pool.
    pub fn new(plan: &Plan, weights: &Weights) -> Result<(SlotStore, Vec<Range<usize>>), BackendError> {
        let (program, mut pools) = (plan.program(), Vec::new());
        let (mut bytes, mut tags) = (0, 0);
        for &sizes in &plan.disk().pools {
            pools.push(SlotCache::new(sizes, bytes, tags));
            let slots = sizes.slots_with(1.0);
            bytes += slots * sizes.slot_bytes;
            tags += slots;
        }
        let (mut files, mut items) = (DirectFiles::default(), Vec::new());
        let mut matrices: Vec<Vec<Vec<ItemMatrix>>> = pools.iter().map(|_| Vec::new()).collect();
        for block in &plan.disk().blocks {
            let matrices = &mut matrices[block.pool];
            items.push(matrices.len()..matrices.len() + block.items(program));
            for matrix in 0..block.items(program) {
                let (mut item, mut to) = (Vec::new(), 0);
                for &tensor in &block.tensors {
                    let extent = &weights.0[tensor.0][matrix];
                    let file = files.index_of(&extent.file)?;
                    let bytes = extent.offset..extent.offset + program[tensor].matrix_bytes() as usize;
                    item.push(ItemMatrix { tensor: tensor.0, matrix, range: FileRange { file, bytes, to } });
                    to += DiskLayout::room_for(program, tensor);
                }
                matrices.push(item);
            }
        }
        let reads_of =
            |item: &Vec<ItemMatrix>| item.iter().map(|matrix| matrix.range.bytes.len().div_ceil(READ_BYTES)).sum();
        let reads = pools
            .iter()
            .zip(&matrices)
            .map(|(pool, items)| pool.max_fetches * items.iter().map(reads_of).fold(0, usize::max));

        let memory = Arc::new(MmapRaw::from(reserve(bytes)?));
        // A direct read pins its memory page by page. Where there are no huge pages it is only slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let readers = ReaderPool::for_slots(files, Arc::clone(&memory), [tags, reads.sum()])?;
        let addresses = Arc::new(SlotAddresses::new(plan, memory));
        Ok((SlotStore { readers, addresses, pools, matrices, stats: DiskStats::default() }, items))
    }

    /// Gives back the borrowed slots beyond those for a share of the KV cache `unused`.
    pub fn shrink(&mut self, unused: f64) -> Result<(), BackendError> {
        let SlotStore { readers, addresses, pools, .. } = self;
        for pool in pools.iter_mut().filter(|pool| pool.policy.slots() > pool.sizes.slots_with(unused)) {
            let memory = pool.shrink(readers, pool.sizes.slots_with(unused))?;
            // SAFETY: no item is in these slots or on its way there, and none will be.
            unsafe { addresses.discard(memory) };
        }
        Ok(())
    }

    /// Takes in what has arrived and starts what there is room for, the reads of pool `first` before the others.
    pub fn advance(&mut self, first: usize) -> Result<(), BackendError> {
        for index in (first..self.pools.len()).chain(0..first) {
            self.pools[index].collect(&self.readers)?;
            while let Some([item, slot_offset, tag]) = self.pools[index].next_fetch() {
                let ranges = self.matrices[index][item].iter().map(|ItemMatrix { tensor, matrix, range }| {
                    self.addresses.set(
                        *tensor,
                        *matrix,
                        slot_offset + range.to + range.bytes.start % DiskLayout::SECTOR,
                    );
                    FileRange { to: slot_offset + range.to, ..range.clone() }
                });
                // SAFETY: no node reads the slot's last item, which is not pinned, or this one before it arrives.
                unsafe { self.readers.start(tag, ranges) };
            }
        }
        Ok(())
    }

    /// Sleeps until `count_ready` finds something in the pool, and returns its count.
    pub fn wait(
        &mut self,
        pool: usize,
        mut count_ready: impl FnMut(&SlotCache) -> usize,
    ) -> Result<usize, BackendError> {
        loop {
            let ended_tags = self.readers.ended_tags();
            self.advance(pool)?;
            let ready = count_ready(&self.pools[pool]);
            if ready > 0 {
                return Ok(ready);
            }
            let start = Instant::now();
            self.readers.wait_for_more_than(ended_tags);
            self.stats.stalled += start.elapsed();
        }
    }

    pub fn release(&mut self, pool: usize, item: usize) {
        if self.pools[pool].release(item) {
            self.stats.useful_bytes +=
                self.matrices[pool][item].iter().map(|matrix| matrix.range.bytes.len() as u64).sum::<u64>();
        }
    }
}
