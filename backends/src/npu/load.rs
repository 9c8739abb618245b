//! Copies a plan's matrices to the NPU, and gives back the memory that they came from.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use offload_placement::{NpuNode, NpuShape, NpuStack, Plan, TensorId};
use rayon::prelude::*;

use super::{
    DynamicW4Linear, Npu, NpuError, W4LinearConfig,
    input::PackedInput,
    linear::stored_rows,
    matrix::{NpuMatrix, StoredRows},
};
use crate::{MappedFile, Weights};

/// The matrices of one [`NpuStack`] on the NPU, and the linears that multiply by them.
pub(super) struct LoadedStack {
    /// One for each expert, or else one. These only lend their weights.
    pub matrices: Vec<DynamicW4Linear>,
    /// What runs them: one for each core where a core takes whole experts, or else one for all cores.
    pub runners: Vec<DynamicW4Linear>,
    pub rotated: bool,
}

/// Copies the matrices of a plan's nodes to the NPU.
pub(super) struct MatrixLoader<'a> {
    npu: &'a Npu,
    plan: &'a Plan,
    weights: &'a Weights,
    /// How many times `weights` refers to each file, by the file's address.
    references: HashMap<usize, usize>,
    /// How many nodes read each tensor.
    readers: Vec<usize>,
    /// Where each core's runners pack their rows.
    inputs: [Arc<Mutex<PackedInput>>; NpuShape::CORES],
}

impl<'a> MatrixLoader<'a> {
    /// Borrows the weights exclusively, since it empties those that were converted in memory.
    pub fn new(npu: &'a Npu, plan: &'a Plan, weights: &'a mut Weights) -> Self {
        let mut references = HashMap::new();
        for extent in weights.0.iter().flatten() {
            *references.entry(address(&extent.file)).or_default() += 1;
        }
        let mut readers = vec![0; plan.program().tensors().len()];
        for tensor in plan.program().nodes().iter().flat_map(|node| node.op.tensors()) {
            readers[tensor.0] += 1;
        }
        MatrixLoader { npu, plan, weights, references, readers, inputs: Default::default() }
    }

    pub fn node(&self, node: &NpuNode, domain: usize) -> Result<Vec<LoadedStack>, NpuError> {
        let _one_allocation = self.npu.reserve(domain, node.bytes())?;
        let matrices = node.stacks.iter().map(|stack| self.matrices(node, stack, domain));
        let matrices = matrices.collect::<Result<Vec<_>, _>>()?;
        for &tensor in node.stacks.iter().flat_map(|stack| &stack.tensors) {
            self.release(node, tensor);
        }

        // A feed-forward block passes its rows on one run at a time.
        let rows = if node.stacks.len() > 1 { node.rows.min(NpuShape::RUN_ROWS) } else { node.rows };
        let mut stacks = Vec::new();
        for (matrices, stack) in matrices.into_iter().zip(&node.stacks) {
            for matrix in &matrices {
                matrix.prepare_lending(node.cores())?;
            }
            let mut runners = Vec::new();
            for core in 0..NpuShape::CORES / node.cores() {
                let mut runner = matrices[0].with_input(&self.inputs[core]);
                if node.expert_per_core {
                    runner.set_single_core(core)?;
                }
                runner.prepare_batch(rows, true)?;
                runners.push(runner);
            }
            let rotated = self.plan.program()[stack.tensors[0]].format.is_rotated();
            stacks.push(LoadedStack { runners, matrices, rotated });
        }
        Ok(stacks)
    }

    fn matrices(&self, node: &NpuNode, stack: &NpuStack, domain: usize) -> Result<Vec<DynamicW4Linear>, NpuError> {
        let program = self.plan.program();
        let k = program[stack.tensors[0]].columns;
        let n = stack.tensors.iter().map(|&tensor| program[tensor].rows).sum();
        let codes = (0..node.matrices).into_par_iter().map(|index| {
            let rows =
                stack.tensors.iter().flat_map(|&tensor| stored_rows(self.weights.matrix(program, tensor, index)));
            StoredRows::new(stack.shape.bits, k, 1, rows.collect())
        });
        let codes: Vec<StoredRows<'_>> = codes.collect();
        // Experts share contexts, so all are cut as the worst one needs.
        let splits = StoredRows::safe_splits(&codes, 1);
        let matrices = codes.par_iter().map(|codes| NpuMatrix::upload(self.npu, codes, splits, domain));
        matrices.map(|matrix| Ok(DynamicW4Linear::of(matrix?, W4LinearConfig::new(k, n)))).collect()
    }

    /// Frees the RAM of an uploaded tensor. Converted weights cannot be read again, so they go only if unshared.
    fn release(&self, node: &NpuNode, tensor: TensorId) {
        // The host's half of a shared block reads other experts.
        let is_read_elsewhere = self.readers[tensor.0] > 1 + usize::from(self.plan.npu().share_of(tensor).is_some());
        let bytes = self.plan.program()[tensor].matrix_bytes() as usize;
        let extents = &self.weights.0[tensor.0][..node.matrices];
        // Only whole pages go, so neighbours go together.
        for run in extents.chunk_by(|a, b| Arc::ptr_eq(&a.file, &b.file) && a.offset + bytes == b.offset) {
            let (file, start) = (&run[0].file, run[0].offset);
            let is_ours_alone = Arc::strong_count(file) == self.references[&address(file)];
            if file.is_on_disk() || is_ours_alone && !is_read_elsewhere {
                // SAFETY: the file is on disk, or can be reached only through the weights, which are borrowed alone.
                unsafe { file.release(start..start + run.len() * bytes) };
            }
        }
    }
}

fn address(file: &Arc<MappedFile>) -> usize {
    Arc::as_ptr(file).addr()
}
