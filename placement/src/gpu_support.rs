//! Which nodes a GPU can run.

use offload_kernels::gpu::{MAX_EXPERTS, multiplies};

use crate::{Graph, Node, PlanError, Role, Tensor};

impl Tensor {
    /// Whether no GPU multiplies its format.
    pub fn is_cpu_only(&self) -> bool {
        !multiplies(self.format)
    }
}

/// Says why the GPU kernels cannot run `node`, if so.
pub(crate) fn gpu_runs(graph: &Graph, node: &Node) -> Result<(), PlanError> {
    node.op.tensors().into_iter().map(|tensor| &graph[tensor]).try_for_each(|tensor| {
        let choices = if tensor.role == Role::Router { tensor.rows } else { tensor.matrices };
        if tensor.is_cpu_only() {
            Err(PlanError::CpuOnlyFormat { tensor: tensor.name.clone(), format: tensor.format })
        } else if choices > MAX_EXPERTS {
            Err(PlanError::TooManyExperts(choices))
        } else {
            Ok(())
        }
    })
}
