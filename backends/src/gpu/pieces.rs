//! The layout of an expert's matrices, in their files and in a slot of the expert cache.

use std::{iter::once, ops::Range, sync::Arc};

use offload_kernels::gpu::stored_bytes;
use offload_placement::{GatedFfn, Program, TensorId};

use crate::{MappedFile, Weights};

/// One of an expert's matrices, or the scales that lie apart from one.
pub(super) struct ExpertPiece<'a> {
    /// The matrix's tensor, unless these are its scales.
    pub tensor: Option<TensorId>,
    pub file: &'a Arc<MappedFile>,
    pub range: Range<usize>,
    /// Its place in a slot.
    pub offset: usize,
}

impl<'a> ExpertPiece<'a> {
    pub fn bytes(&self) -> &'a [u8] {
        &self.file.bytes()[self.range.clone()]
    }
}

/// Each matrix of an expert, with its place in a slot.
pub(super) fn slot_layout(program: &Program, gated: GatedFfn) -> impl Iterator<Item = (TensorId, usize)> {
    gated.tensors().scan(0, |end, tensor| {
        let offset = *end;
        *end += program[tensor].gpu_bytes(program[tensor].rows);
        Some((tensor, offset))
    })
}

pub(super) fn expert_pieces<'a>(
    (program, weights): (&'a Program, &'a Weights),
    gated: GatedFfn,
    expert: usize,
) -> impl Iterator<Item = ExpertPiece<'a>> {
    slot_layout(program, gated).flat_map(move |(tensor, offset)| {
        let (shape, extent) = (&program[tensor], &weights.0[tensor.0][expert]);
        let matrix = weights.matrix(program, tensor, expert);
        let scales = extent.scales.as_ref().zip(matrix.scale_bytes()).map(|((file, start), scales)| ExpertPiece {
            tensor: None,
            file,
            range: *start..start + scales.len(),
            offset: offset + stored_bytes(shape.format, [shape.rows, shape.columns], None),
        });
        let range = extent.offset..extent.offset + matrix.bytes().len();
        once(ExpertPiece { tensor: Some(tensor), file: &extent.file, range, offset }).chain(scales)
    })
}
