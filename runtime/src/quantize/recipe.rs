//! Chooses each tensor's quantized format from its shape and role, and converts its rows.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use offload_backends::{Extent, MappedFile, Weights};
use offload_kernels::{Format, Weight, encode::Encoding};
use offload_placement::{Op, Program, Role, Tensor, TensorId};
use rayon::prelude::*;

use super::{EMBEDDING_PROJECTION, Quantization, QuantizeError};

/// About this many weights are one thread's piece of work.
const PIECE_WEIGHTS: usize = 1 << 19;

/// The format that quantization gives to each tensor of a program.
#[derive(Clone, Debug)]
pub(crate) struct QuantizationRecipe {
    /// The program before quantization.
    original: Program,
    /// The graph's tensors afterwards.
    pub tensors: Vec<Tensor>,
    /// None for a tensor that stays as it is.
    encodings: Vec<Option<Encoding>>,
    /// Warnings for the user.
    pub notes: Vec<String>,
}

/// The tensors that may have any format: those that are only multiplied, or looked up.
pub(crate) fn matrices(program: &Program) -> BTreeSet<TensorId> {
    let of_nodes = program.nodes().iter().map(|node| match &node.op {
        Op::Embed { table: matrix, .. } | Op::HeadLinear { weight: matrix, .. } => vec![*matrix],
        op => op.matrices(),
    });
    // A lone row is a gate, which is as small and as delicate as a router.
    let is_worth_it =
        |ids: &Vec<TensorId>| ids.iter().any(|&id| program[id].rows > 1 && program[id].role != Role::Router);
    of_nodes.filter(is_worth_it).flatten().collect()
}

fn encoding_of(quantization: Quantization, Tensor { name, role, format, .. }: &Tensor) -> Option<Encoding> {
    let is_vocabulary = matches!(role, Role::Embedding | Role::Output) || name == EMBEDDING_PROJECTION;
    match quantization {
        Quantization::W4 if is_vocabulary || *role == Role::Attention => Some(Encoding::W8),
        Quantization::W4 => Some(Encoding::W4),
        Quantization::W8 => Some(Encoding::W8),
        // These were trained in four bits: Q8_0 would only double them, and Q4_0 round them again.
        Quantization::Q8_0 | Quantization::Q4_0 if *format == Format::MXFP4 => None,
        Quantization::Q4_0 if !is_vocabulary => Some(Encoding::Q4_0),
        Quantization::Q8_0 | Quantization::Q4_0 => Some(Encoding::Q8_0),
        Quantization::Unary(planes) => (!is_vocabulary).then_some(Encoding::Unary(planes)),
        Quantization::Planned(_) => None,
    }
}

impl QuantizationRecipe {
    pub fn new(program: &Program, quantization: Quantization) -> Result<QuantizationRecipe, QuantizeError> {
        quantization.check_convertible()?;
        let (mut encodings, mut uneven, mut requantized) =
            (vec![None; program.tensors().len()], Vec::new(), Vec::new());
        for id in matrices(program) {
            let tensor = &program[id];
            match encoding_of(quantization, tensor) {
                Some(encoding) if !encoding.takes(tensor.columns) => uneven.push(tensor),
                Some(encoding) if encoding.format() != tensor.format || matches!(encoding, Encoding::Unary(_)) => {
                    if tensor.format.is_integer() {
                        requantized.push(tensor);
                    }
                    encodings[id.0] = Some(encoding);
                }
                _ => {}
            }
        }
        let mut tensors = program.tensors().to_vec();
        for (tensor, encoding) in tensors.iter_mut().zip(&mut encodings) {
            // A converted file has no place for scales that lie beside a matrix.
            if tensor.scale_tile.is_some() {
                encoding.get_or_insert(Encoding::F32);
            }
            tensor.scale_tile = None;
            tensor.format = encoding.map_or(tensor.format, Encoding::format);
        }

        let uneven = uneven.first().map(|Tensor { name, columns, .. }| {
            format!(
                "{} of the tensors stay in a wider format, since 32 does not divide their rows: `{name}` has {columns}",
                uneven.len()
            )
        });
        let requantized = requantized.first().map(|Tensor { name, format, .. }| {
            format!(
                "{} of the tensors are quantized already (`{name}` is {format}); starting from floats loses less",
                requantized.len()
            )
        });
        Ok(QuantizationRecipe {
            original: program.clone(),
            tensors,
            encodings,
            notes: uneven.into_iter().chain(requantized).collect(),
        })
    }

    /// Gives `program` the formats that its tensors will have. It may lack the last ones, which are a drafter's.
    pub fn apply_to(&self, program: &mut Program) {
        for (index, tensor) in self.tensors.iter().enumerate().take(program.tensors().len()) {
            program.set_format(TensorId(index), tensor.format, tensor.scale_tile);
        }
    }

    pub(super) fn is_for(&self, program: &Program) -> bool {
        self.original.tensors() == program.tensors()
    }

    /// The runs of rows into which a matrix of `tensor` is cut for the threads.
    pub(super) fn pieces(&self, tensor: TensorId) -> impl IndexedParallelIterator<Item = Range<usize>> + use<> {
        let rows = self.tensors[tensor.0].rows;
        let step = self.piece_rows(tensor);
        (0..rows).into_par_iter().step_by(step).map(move |first| first..rows.min(first + step))
    }

    fn piece_rows(&self, tensor: TensorId) -> usize {
        PIECE_WEIGHTS.div_ceil(self.tensors[tensor.0].columns)
    }

    pub(super) fn row_bytes(&self, tensor: TensorId) -> usize {
        self.tensors[tensor.0].format.row_bytes(self.tensors[tensor.0].columns)
    }

    pub(super) fn source<'a>(&self, weights: &'a Weights, tensor: TensorId, matrix: usize) -> Weight<'a> {
        weights.matrix(&self.original, tensor, matrix)
    }

    /// Converts rows of `source`, a matrix of `tensor`, into `out`, starting at row `first`.
    pub(super) fn convert(
        &self,
        tensor: TensorId,
        source: Weight<'_>,
        first: usize,
        out: &mut [u8],
    ) -> Result<(), QuantizeError> {
        let Some(encoding) = self.encodings[tensor.0] else {
            out.copy_from_slice(&source.bytes()[first * source.row_bytes()..][..out.len()]);
            return Ok(());
        };
        encoding.encode(source, first, out).map_err(|_| QuantizeError::NotFinite(self.tensors[tensor.0].name.clone()))
    }

    /// Lets the original's pages of a matrix leave RAM.
    pub(super) fn release(&self, weights: &Weights, tensor: TensorId, matrix: usize) {
        let Extent { file, offset, .. } = &weights.0[tensor.0][matrix];
        file.unmap(*offset..offset + self.original[tensor].matrix_bytes() as usize);
    }

    pub fn converts(&self, tensor: TensorId) -> bool {
        self.encodings[tensor.0].is_some()
    }

    /// Converts one tensor of the original `weights` into memory.
    pub fn convert_in_memory(&self, weights: &Weights, id: TensorId) -> Result<Vec<Extent>, QuantizeError> {
        let (tensor, mut outcome) = (&self.tensors[id.0], Ok(()));
        let extents = in_memory(tensor, |bytes| {
            outcome = bytes.par_chunks_mut(tensor.matrix_bytes() as usize).enumerate().try_for_each(|(matrix, out)| {
                let source = self.source(weights, id, matrix);
                let pieces = self.pieces(id).zip(out.par_chunks_mut(self.piece_rows(id) * self.row_bytes(id)));
                pieces.try_for_each(|(rows, out)| self.convert(id, source, rows.start, out))?;
                self.release(weights, id, matrix);
                Ok(())
            });
        });
        outcome.and(extents)
    }
}

/// The matrices of `tensor`, one after the other in memory that `fill` writes.
pub(crate) fn in_memory(tensor: &Tensor, fill: impl FnOnce(&mut [u8])) -> Result<Vec<Extent>, QuantizeError> {
    let file =
        MappedFile::in_memory(tensor.name.as_ref(), tensor.bytes() as usize, fill).map_err(QuantizeError::Memory)?;
    let file = Arc::new(file);
    let matrix_bytes = tensor.matrix_bytes() as usize;
    let extent = |matrix| Extent::new(&file, matrix * matrix_bytes);
    Ok((0..tensor.matrices).map(extent).collect())
}
