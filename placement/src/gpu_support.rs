//! Which nodes the GPU kernels can run.

use offload_kernels::{Activation, Routing};

use crate::{Graph, Node, Op};

/// Whether a GPU has kernels for `node`. The planner keeps any other on the host.
pub fn gpu_runs(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Embed { .. } | Op::Norm(_) | Op::Linear { .. } | Op::Claim(_) | Op::Add { .. } | Op::KeepWanted => true,
        Op::Attention { shape, rope, sinks, .. } => sinks.is_none() && graph[rope].width() == shape.head_dim,
        Op::Ffn(gated) | Op::Experts(gated) => gated.biases.is_none() && gated.activation == Activation::SILU,
        Op::Route { bias, selection_bias, routing, .. } => {
            bias.or(selection_bias).is_none()
                && routing == Routing::softmax(routing.experts, routing.used, routing.normalize)
        }
        Op::Split { .. }
        | Op::Gate
        | Op::HeadLinear { .. }
        | Op::LatentAttention { .. }
        | Op::DeltaAttention { .. } => false,
    }
}
