//! The weights as the CPU reads them: from their mapped files, or with a disk tier from copies in RAM and from slots.
//!
//! With a disk tier, memory is short. The system would drop mapped pages to read ahead in the experts, and a mapped
//! file that shrank would kill the process without a word. So what stays is copied, and the page cache is left empty.

use std::{
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use memmap2::MmapRaw;
use offload_kernels::Weight;
use offload_placement::{DeviceId, Plan, Program, TensorId};
use rayon::prelude::*;

use super::release;
use crate::{BackendError, Extent, MappedFile, Weights};

/// The slots' memory, and where in it each matrix on disk was last read to.
pub(super) struct SlotAddresses {
    memory: Arc<MmapRaw>,
    /// By tensor and matrix. Empty for a tensor that is not on disk.
    offsets: Vec<Vec<AtomicUsize>>,
}

impl SlotAddresses {
    pub fn new(plan: &Plan, memory: Arc<MmapRaw>) -> SlotAddresses {
        let mut offsets: Vec<Vec<AtomicUsize>> = plan.program().tensors().iter().map(|_| Vec::new()).collect();
        for tensor in plan.disk().tensors() {
            offsets[tensor.0].resize_with(plan.program()[tensor].matrices, Default::default);
        }
        SlotAddresses { memory, offsets }
    }

    /// The CPU's threads synchronise at the start of their next operation, so the store can be relaxed.
    pub fn set(&self, tensor: usize, matrix: usize, offset: usize) {
        self.offsets[tensor][matrix].store(offset, Ordering::Relaxed);
    }

    /// Gives memory back to the system.
    ///
    /// # Safety
    /// Nothing may use it, now or later.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // SAFETY: the caller vouches for it.
        unsafe { release::release(&self.memory, range) };
    }
}

/// Finds each matrix that the host's nodes multiply.
pub(crate) struct HostWeights {
    weights: Weights,
    addresses: Option<Arc<SlotAddresses>>,
}

impl HostWeights {
    pub fn in_place(weights: &Weights) -> HostWeights {
        HostWeights { weights: weights.clone(), addresses: None }
    }

    pub(super) fn copied_to_ram(
        plan: &Plan,
        weights: &Weights,
        addresses: Arc<SlotAddresses>,
    ) -> Result<HostWeights, BackendError> {
        let (mut weights, resident) = (weights.clone(), plan.tensors_on(DeviceId::HOST));
        weights.0.par_iter_mut().enumerate().try_for_each(|(index, extents)| {
            let (tensor, is_resident) = (&plan.program().tensors()[index], resident.contains(&TensorId(index)));
            if is_resident || !addresses.offsets[index].is_empty() {
                let scales = extents.iter_mut().filter_map(|extent| extent.scales.as_mut());
                let count = tensor
                    .scale_tile
                    .map_or(0, |tile| tensor.rows.div_ceil(tile[0]) * tensor.columns.div_ceil(tile[1]));
                copy_to_memory(scales.map(|(file, offset)| (file, offset)).collect(), size_of::<f32>() * count)?;
            }
            let held = &mut extents[plan.matrices_on(DeviceId::HOST, TensorId(index))];
            let held = held.iter_mut().filter(|_| is_resident).map(|Extent { file, offset, .. }| (file, offset));
            copy_to_memory(held.collect(), tensor.matrix_bytes() as usize)
        })?;
        Ok(HostWeights { weights, addresses: Some(addresses) })
    }

    /// One matrix of `tensor`. One on disk must have arrived, and stay pinned for as long as it is used.
    pub fn matrix(&self, program: &Program, tensor: TensorId, index: usize) -> Weight<'_> {
        let addresses = self.addresses.as_deref();
        let slot = addresses.and_then(|all| Some((&all.memory, all.offsets[tensor.0].get(index)?)));
        let Some((memory, offset)) = slot else { return self.weights.matrix(program, tensor, index) };
        let (offset, length) = (offset.load(Ordering::Relaxed), program[tensor].matrix_bytes() as usize);
        assert!(offset + length <= memory.len());
        // SAFETY: the bytes are within the memory, and the disk tier starts no read into the slot of a pinned item.
        let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr().add(offset), length) };
        self.weights.matrix_in(program, tensor, index, bytes)
    }
}

/// Moves runs of `length` bytes out of their files, and points each of `starts` to its copy.
fn copy_to_memory(mut starts: Vec<(&mut Arc<MappedFile>, &mut usize)>, length: usize) -> Result<(), BackendError> {
    starts.retain(|(file, _)| file.is_on_disk());
    if starts.is_empty() {
        return Ok(());
    }
    let copy = MappedFile::in_memory(Path::new("resident weights"), starts.len() * length, |bytes| {
        for ((file, offset), to) in starts.iter().zip(bytes.chunks_mut(length)) {
            to.copy_from_slice(&file.bytes()[**offset..][..length]);
            file.evict(**offset..**offset + length);
        }
    });
    let copy = Arc::new(copy.map_err(|error| BackendError::OutOfMemory(error.to_string()))?);
    for (index, (file, offset)) in starts.into_iter().enumerate() {
        (*file, *offset) = (Arc::clone(&copy), index * length);
    }
    Ok(())
}

/// Empties the page cache of a model's files. For a plan with a disk tier, once every device has loaded.
pub fn evict_from_page_cache(weights: &Weights) {
    let mut files: Vec<&Arc<MappedFile>> = weights.0.iter().flatten().map(|extent| &extent.file).collect();
    files.sort_by_key(|file| Arc::as_ptr(file));
    files.dedup_by_key(|file| Arc::as_ptr(file));
    files.into_iter().for_each(|file| file.evict(0..file.bytes().len()));
}
