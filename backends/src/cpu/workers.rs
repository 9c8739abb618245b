//! The resources of every CPU operation: the threads, their scratch memory, the shared buffers and the weights.

use bytemuck::Zeroable;
use memmap2::MmapMut;
use offload_kernels::{
    Phase, Weight,
    cpu::{Activations, DeltaScratch, Isa, Panel, Query, Strip},
};
use offload_placement::{Program, Rates, TensorId};

use super::{
    angles::RopeAngles,
    groups::ChoicesByExpert,
    memory::{InputRows, block},
    team::Team,
};
use crate::disk::HostWeights;

/// Rows of activations that share one unpacking of a strip. They should stay in the second-level cache.
pub(super) const BLOCK_ROWS: usize = Rates::BLOCK_ROWS;
/// The most queries that share one pass over a KV page.
pub(super) const MAX_QUERIES: usize = 64;
/// Rows in a piece of an operation that does little per row.
const LIGHT_ROWS: usize = 8;

/// A thread's buffer for a page of latents as floats, or rows of one head. It should fit the second-level cache.
pub(super) type ScratchBuffer = [Strip; 2048];

/// One thread's scratch memory.
#[derive(Zeroable)]
pub(super) struct ThreadScratch {
    pub panel: Panel,
    pub strips: [[Strip; BLOCK_ROWS]; 2],
    pub queries: [Query; MAX_QUERIES],
    pub buffer: ScratchBuffer,
    pub delta: DeltaScratch,
}

/// The buffers that all threads share within a node. [`CpuWorkspace`](offload_placement::CpuWorkspace) sizes them.
pub(crate) struct SharedBuffers {
    /// A matmul's encoded input.
    pub(super) input: MmapMut,
    /// A feed-forward block's encoded hidden rows.
    pub(super) hidden: MmapMut,
    /// Results that a later step of the node combines: of each expert, or of each part of an attention.
    pub(super) partial: MmapMut,
    pub(super) angles: RopeAngles,
    pub(super) groups: ChoicesByExpert,
}

/// The weights of the nodes that run here.
pub(crate) struct CpuWeights {
    pub files: HostWeights,
    /// Norm weights and biases as floats, by tensor. Other tensors have none.
    pub vectors: Vec<Vec<f32>>,
}

/// The threads, with the instruction set, the phase and the weights that they work with.
pub(crate) struct Workers<'a> {
    pub(super) team: &'a mut Team<ThreadScratch>,
    pub isa: Isa,
    pub phase: Phase,
    pub program: &'a Program,
    pub tensors: &'a CpuWeights,
    /// `0, 1, 2, …`, for naming consecutive rows.
    pub row_indices: &'a [u32],
}

impl<'a> Workers<'a> {
    pub fn matrix(&self, tensor: TensorId, index: usize) -> Weight<'a> {
        self.tensors.files.matrix(self.program, tensor, index)
    }

    pub fn vector(&self, tensor: TensorId) -> &'a [f32] {
        &self.tensors.vectors[tensor.0]
    }

    /// Calls `work` once for each row.
    pub fn for_rows(&mut self, rows: usize, work: impl Fn(usize) + Sync) {
        self.team.run(rows.div_ceil(LIGHT_ROWS), |piece, _| block(piece, LIGHT_ROWS, rows).for_each(&work));
    }

    /// Lays out `rows` input rows in `buffer` for the matrices `readers`, which are equally wide.
    pub fn activations<'b>(
        &self,
        buffer: &'b mut [u8],
        rows: usize,
        readers: impl Iterator<Item = TensorId> + Clone,
    ) -> Activations<'b> {
        let columns = readers.clone().next().map_or(0, |reader| self.program[reader].columns);
        let formats = readers.map(|reader| self.program[reader].format);
        Activations::new(buffer, self.isa, self.phase, [rows, columns], formats)
    }

    /// Encodes `x` once for all its `readers`.
    pub fn encode<'b>(
        &mut self,
        x: InputRows<'_>,
        buffer: &'b mut [u8],
        readers: impl Iterator<Item = TensorId> + Clone,
    ) -> Activations<'b> {
        let encoded = self.activations(buffer, x.rows(), readers);
        // SAFETY: each row goes to one thread, and nothing multiplies meanwhile.
        self.for_rows(x.rows(), |row| unsafe { encoded.write(row, x.row(row)) });
        encoded
    }
}
