//! The slots' memory: where each item's matrices lie in their files, and when they may be read into it.

use std::{ops::Range, sync::Arc, time::Instant};

use memmap2::MmapRaw;
use offload_placement::{Disk, Plan};

use super::{
    pool::Pool,
    readers::{Readers, Span},
    resident::Places,
    source::{READ_BYTES, Sources},
};
use crate::{BackendError, DiskStats, Weights, cpu::memory::reserve};

/// One matrix of an item.
struct Part {
    tensor: usize,
    matrix: usize,
    /// Its `to` counts from the start of a slot.
    span: Span,
}

/// The slots, and the reads that fill them.
pub(super) struct Store {
    pub readers: Readers,
    pub places: Arc<Places>,
    pub pools: Vec<Pool>,
    /// For each pool and item.
    parts: Vec<Vec<Vec<Part>>>,
    pub stats: DiskStats,
}

impl Store {
    /// Also returns the items of each of the plan's blocks, in its pool.
    pub fn new(plan: &Plan, weights: &Weights) -> Result<(Store, Vec<Range<usize>>), BackendError> {
        let (program, mut pools, mut bytes, mut tickets) = (plan.program(), Vec::new(), 0, 0);
        for &sizes in &plan.disk().pools {
            pools.push(Pool::new(sizes, bytes, tickets));
            (bytes, tickets) = (bytes + sizes.slots_with(1.0) * sizes.slot_bytes, tickets + sizes.slots_with(1.0));
        }
        let (mut sources, mut items) = (Sources::default(), Vec::new());
        let mut parts: Vec<Vec<Vec<Part>>> = pools.iter().map(|_| Vec::new()).collect();
        for block in &plan.disk().blocks {
            let parts = &mut parts[block.pool];
            items.push(parts.len()..parts.len() + block.items(program));
            for matrix in 0..block.items(program) {
                let (mut item, mut to) = (Vec::new(), 0);
                for &tensor in &block.tensors {
                    let extent = &weights.0[tensor.0][matrix];
                    let source = sources.number_of(&extent.file)?;
                    let bytes = extent.offset..extent.offset + program[tensor].matrix_bytes() as usize;
                    item.push(Part { tensor: tensor.0, matrix, span: Span { source, bytes, to } });
                    to += Disk::room_for(program, tensor);
                }
                parts.push(item);
            }
        }
        let reads_of = |item: &Vec<Part>| item.iter().map(|part| part.span.bytes.len().div_ceil(READ_BYTES)).sum();
        let reads =
            pools.iter().zip(&parts).map(|(pool, items)| pool.window * items.iter().map(reads_of).fold(0, usize::max));

        let memory = Arc::new(MmapRaw::from(reserve(bytes)?));
        // A direct read pins its memory page by page. Where there are no huge pages it is only slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let readers = Readers::of_slots(sources, Arc::clone(&memory), [tickets, reads.sum()])?;
        let places = Arc::new(Places::new(plan, memory));
        Ok((Store { readers, places, pools, parts, stats: DiskStats::default() }, items))
    }

    /// Gives back the borrowed slots beyond those for a share of the KV cache `unused`.
    pub fn shrink(&mut self, unused: f64) -> Result<(), BackendError> {
        let Store { readers, places, pools, .. } = self;
        for pool in pools.iter_mut().filter(|pool| pool.policy.slots() > pool.sizes.slots_with(unused)) {
            let memory = pool.shrink(readers, pool.sizes.slots_with(unused))?;
            // SAFETY: no item is in these slots or on its way there, and none will be.
            unsafe { places.discard(memory) };
        }
        Ok(())
    }

    /// Takes in what has arrived and starts what there is room for, the reads of pool `first` before the others.
    pub fn pump(&mut self, first: usize) -> Result<(), BackendError> {
        for index in (first..self.pools.len()).chain(0..first) {
            self.pools[index].collect(&self.readers)?;
            while let Some([item, place, ticket]) = self.pools[index].next_fetch() {
                let spans = self.parts[index][item].iter().map(|Part { tensor, matrix, span }| {
                    self.places.set(*tensor, *matrix, place + span.to + span.bytes.start % Disk::SECTOR);
                    Span { to: place + span.to, ..span.clone() }
                });
                // SAFETY: the slot's last item is not held, so no node reads it, and none reads this one before it arrives.
                unsafe { self.readers.start(ticket, spans) };
            }
        }
        Ok(())
    }

    /// Sleeps until `count_ready` finds something in the pool, and returns its count.
    pub fn wait(&mut self, pool: usize, mut count_ready: impl FnMut(&Pool) -> usize) -> Result<usize, BackendError> {
        loop {
            let endings = self.readers.endings();
            self.pump(pool)?;
            let ready = count_ready(&self.pools[pool]);
            if ready > 0 {
                return Ok(ready);
            }
            let start = Instant::now();
            self.readers.wait_past(endings);
            self.stats.stalled += start.elapsed();
        }
    }

    pub fn release(&mut self, pool: usize, item: usize) {
        if self.pools[pool].release(item) {
            self.stats.useful_bytes +=
                self.parts[pool][item].iter().map(|part| part.span.bytes.len() as u64).sum::<u64>();
        }
    }
}
