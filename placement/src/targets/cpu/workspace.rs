//! Sizes the scratch buffers that the CPU's operations share.

use offload_kernels::{
    Attention, Latent, Rope, Sparse,
    cpu::{Activations, STRIP_ROWS},
};

use crate::{DeviceId, GatedFfn, Op, Plan, TensorId};

/// The size of each of the CPU's scratch buffers: the most that any one node needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuWorkspace {
    /// A node's input, encoded for its weights.
    pub input_bytes: usize,
    /// What a feed-forward block passes to its last matrix, encoded.
    pub hidden_bytes: usize,
    /// Results yet to be combined: experts' outputs, a router's logits, an indexer's scores, or parts of attention.
    pub partial_bytes: usize,
    /// The cosines and sines of each row's position, for each rotation in turn.
    pub angle_bytes: usize,
}

impl CpuWorkspace {
    /// The most parts into which a generated row's attention is cut, to share it between threads.
    pub const ATTENTION_PARTS: usize = 16;
    /// How many generated rows attend at once.
    pub const ATTENTION_ROWS: usize = 8;

    /// How many rows an indexer scores at once.
    pub const INDEX_ROWS: usize = 16;
    /// Up to this width, the heads of an [`Op::HeadLinear`] are encoded in each thread's own memory.
    pub const NARROW_HEAD: usize = Attention::MAX_HEAD_DIM;

    /// What the nodes on `device` need.
    pub fn of(plan: &Plan, device: DeviceId) -> Self {
        let program = &plan.program;
        let encoded = |tensors: &[TensorId]| {
            Activations::row_bytes(program[tensors[0]].columns, tensors.iter().map(|&tensor| program[tensor].format))
        };
        let mut most = CpuWorkspace::default();
        let raise = |size: &mut usize, needed: usize| *size = needed.max(*size);
        for (_, node) in plan.nodes_on(device) {
            let rows = plan.limits.max_rows(program[node.outputs[0]].rows);
            match &node.op {
                Op::Linear { projections, .. } => {
                    let weights: Vec<_> = projections.iter().map(|projection| projection.weight).collect();
                    raise(&mut most.input_bytes, rows * encoded(&weights));
                }
                &Op::HeadLinear { weight, .. } if program[weight].columns > Self::NARROW_HEAD => {
                    raise(&mut most.input_bytes, rows * encoded(&[weight]));
                }
                Op::Route { router, routing, .. } => {
                    raise(&mut most.input_bytes, rows * encoded(&[*router]));
                    raise(&mut most.partial_bytes, 4 * rows * routing.experts);
                }
                &Op::Ffn(GatedFfn { gate, up, down, .. }) | &Op::Experts(GatedFfn { gate, up, down, .. }) => {
                    let routed = matches!(node.op, Op::Experts(_));
                    let choices = rows * if routed { program.experts_used(node) } else { 1 };
                    raise(&mut most.input_bytes, rows * encoded(&[gate, up]));
                    raise(&mut most.hidden_bytes, choices * encoded(&[down]));
                    if routed {
                        raise(&mut most.partial_bytes, 4 * choices * program[down].rows.next_multiple_of(STRIP_ROWS));
                    }
                }
                &Op::Attention { shape: Attention { heads, .. }, .. }
                | &Op::LatentAttention { shape: Latent { heads, .. }, .. }
                | &Op::SparseAttention { shape: Sparse { heads, .. }, .. } => {
                    // Each part holds a result and the logarithm of its weight.
                    let part = program[node.outputs[0]].width + heads;
                    raise(&mut most.partial_bytes, 4 * Self::ATTENTION_ROWS * Self::ATTENTION_PARTS * part);
                }
                Op::Index(shape) => {
                    // Each row's scores, and as much again to sort them in.
                    let groups = plan.limits.most_groups(shape.ratio);
                    raise(&mut most.partial_bytes, 4 * Self::INDEX_ROWS * 2 * groups);
                }
                // The others work in each thread's own memory.
                _ => {}
            }
            if matches!(node.op, Op::Attention { .. } | Op::LatentAttention { .. } | Op::Rotate { .. }) {
                most.angle_bytes = 4 * plan.limits.batch_rows * program.ropes().iter().map(Rope::width).sum::<usize>();
            }
        }
        most
    }

    /// All buffers together.
    pub fn bytes(&self) -> usize {
        self.input_bytes + self.hidden_bytes + self.partial_bytes + self.angle_bytes
    }
}
