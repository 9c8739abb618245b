//! Converts a vision tower's F16 weights back to their original BF16, which some processors multiply faster.

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use offload_backends::{Extent, Weights};
use offload_kernels::Format;
use offload_placement::{Program, Tensor, TensorId};
use rayon::prelude::*;

use crate::{Error, quantize::in_memory};

/// Values that are converted together.
const RUN: usize = 32;

/// Converts each matrix in F16 that loses nothing by it. Returns the program with their new formats.
pub(super) fn restore(program: &Program, weights: &mut Weights) -> Result<Program, Error> {
    let mut matrices = Vec::from_iter(program.nodes().iter().flat_map(|node| node.op.matrices()));
    matrices
        .retain(|&id| program[id].format == Format::F16 && program[id].matrix_parameters().is_multiple_of(RUN as u64));
    matrices.dedup();
    let convert = |&id: &TensorId| exact_copy(&program[id], weights.matrix(program, id, 0).bytes());
    let copies: Vec<_> = matrices.par_iter().map(convert).collect::<Result<_, _>>()?;
    let mut restored = program.clone();
    for (id, copy) in matrices.into_iter().zip(copies) {
        if let Some(extents) = copy {
            weights.0[id.0] = extents;
            restored.set_format(id, Format::BF16, None);
        }
    }
    Ok(restored)
}

fn exact_copy(tensor: &Tensor, stored: &[u8]) -> Result<Option<Vec<Extent>>, Error> {
    let mut lost_bits = 0;
    let extents = in_memory(tensor, |out| {
        for (stored, out) in stored.chunks_exact(RUN * size_of::<f16>()).zip(cast_slice_mut::<_, [bf16; RUN]>(out)) {
            let mut floats = [0.0; RUN];
            pod_read_unaligned::<[f16; RUN]>(stored).convert_to_f32_slice(&mut floats);
            lost_bits = floats.iter().fold(lost_bits, |lost, float| lost | float.to_bits() as u16);
            *out = floats.map(|float| bf16::from_bits((float.to_bits() >> 16) as u16));
        }
    })?;
    Ok((lost_bits == 0).then_some(extents))
}
