//! Lays out the NPU's memory: its matrices, the IOMMU domain of each, and the scratch buffers.

use std::{collections::BTreeMap, ops::Range};

use crate::{
    DeviceId, Footprint, Node, NodeId, NpuBits, NpuShape, Op, Placement, Plan, PlanError, Program, TensorId, Tier,
};

/// An expert up to this size goes to one core whole, since cutting it in three would cost more runs than it saves.
const SMALL_EXPERT_BYTES: usize = 4 << 20;

/// Tensors that read one input, stacked so that one run multiplies them all.
#[derive(Clone, Debug)]
pub struct NpuStack {
    /// In the order of their outputs.
    pub tensors: Vec<TensorId>,
    /// Of each matrix.
    pub shape: NpuShape,
}

impl NpuStack {
    /// The matrices of a node, if the NPU can run it: a linear's projections, or gate with up and then down.
    pub fn of(program: &Program, op: &Op) -> Option<Vec<NpuStack>> {
        let stack = |tensors: Vec<TensorId>| {
            let first = &program[tensors[0]];
            let alike =
                tensors.iter().all(|&id| program[id].format == first.format && program[id].scale_tile.is_none());
            let bits = NpuBits::of(first.format).filter(|_| alike && first.columns <= NpuShape::MAX_K)?;
            let shape = NpuShape::new(bits, first.columns, tensors.iter().map(|&id| program[id].rows).sum());
            Some(NpuStack { tensors, shape })
        };
        match op {
            Op::Linear { .. } => Some(vec![stack(op.matrices())?]),
            Op::Ffn(gated) | Op::Experts(gated) => {
                Some(vec![stack(gated.first_tensors().collect())?, stack(vec![gated.down])?])
            }
            _ => None,
        }
    }
}

/// A node that runs on the NPU, with the shapes of its matrices.
#[derive(Clone, Debug)]
pub struct NpuNode {
    /// The node.
    pub id: NodeId,
    /// Its matrices.
    pub stacks: Vec<NpuStack>,
    /// How many of each stack it has: one for each expert held, or else one.
    pub matrices: usize,
    /// Whether each core takes whole experts. Otherwise the cores share every matrix.
    pub expert_per_core: bool,
    /// The most rows in a batch.
    pub rows: usize,
}

impl NpuNode {
    fn new(plan: &Plan, id: NodeId, shares: &BTreeMap<TensorId, usize>) -> Option<NpuNode> {
        let (program, node) = (&plan.program, &plan.program[id]);
        let stacks = NpuStack::of(program, &node.op)?;
        let first = stacks[0].tensors[0];
        let small = stacks.iter().map(|stack| stack.shape.bytes()).sum::<usize>() <= SMALL_EXPERT_BYTES;
        Some(NpuNode {
            id,
            matrices: shares.get(&first).copied().unwrap_or(program[first].matrices),
            expert_per_core: small && matches!(node.op, Op::Experts(_)),
            rows: plan.limits.max_rows(program[node.outputs[0]].rows),
            stacks,
        })
    }

    /// How many cores share each matrix.
    pub fn cores(&self) -> usize {
        if self.expert_per_core { 1 } else { NpuShape::CORES }
    }

    /// The size of the one allocation that holds its matrices.
    pub fn bytes(&self) -> usize {
        self.matrices * self.stacks.iter().map(|stack| stack.shape.bytes()).sum::<usize>()
    }
}

/// The host's buffers for the NPU's work: the most that any one node needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NpuWorkspace {
    /// A node's input in eight bits.
    pub input_bytes: usize,
    /// A linear's stacked outputs, or each choice's output.
    pub result_bytes: usize,
    /// For each core, the gated activations of one run. Gate and up take a float each, and the product a byte.
    pub hidden_values: usize,
    /// For each core, the longest row that is quantized.
    pub row_values: usize,
}

impl NpuWorkspace {
    fn include(&mut self, program: &Program, node: &Node, on_npu: &NpuNode) {
        let raise = |size: &mut usize, needed: usize| *size = needed.max(*size);
        let (rows, width) = (on_npu.rows, program[node.inputs[0]].width);
        raise(&mut self.input_bytes, rows * width);
        raise(&mut self.row_values, width);
        match node.op {
            Op::Experts(_) => raise(&mut self.result_bytes, 4 * rows * program.experts_used(node) * width),
            Op::Ffn(_) => {}
            _ => raise(&mut self.result_bytes, 4 * rows * on_npu.stacks[0].shape.n),
        }
        if let Op::Ffn(gated) | Op::Experts(gated) = node.op {
            raise(&mut self.hidden_values, rows.min(NpuShape::RUN_ROWS) * program[gated.gate].rows);
        }
    }

    fn bytes(&self) -> usize {
        // Each core also has a packed copy of its input.
        let packed = 2 * self.input_bytes.max(self.hidden_values);
        self.input_bytes + self.result_bytes + NpuShape::CORES * (9 * self.hidden_values + 4 * self.row_values + packed)
    }
}

/// The nodes that a plan puts on the NPU, by IOMMU domain, and their scratch.
#[derive(Clone, Debug, Default)]
pub struct NpuLayout {
    /// The nodes of each IOMMU domain. Only one domain is active at a time, so they fill in the graph's order.
    pub domains: Vec<Vec<NpuNode>>,
    /// The host's buffers.
    pub workspace: NpuWorkspace,
    /// For each matrix of a block that is shared with the host, how many experts are here.
    shares: BTreeMap<TensorId, usize>,
    /// What the cores' buffers for inputs and outputs take of each domain.
    buffer_bytes: u64,
    domain_bytes: u64,
}

impl NpuLayout {
    /// Lays out the nodes whose home is the NPU, which must be able to run them.
    pub(crate) fn of(plan: &Plan, model: &Program, placement: &Placement) -> NpuLayout {
        let Some(device) = plan.npu_device() else { return NpuLayout::default() };
        let mut shares = BTreeMap::new();
        for (&node, share) in placement.shares.iter().filter(|(_, share)| share.device == device) {
            shares.extend(model[node].op.matrices().into_iter().map(|tensor| (tensor, share.experts)));
        }
        let nodes = plan.nodes_on(device).map(|(id, _)| NpuNode::new(plan, id, &shares).expect("the NPU can run it"));
        let nodes: Vec<NpuNode> = nodes.collect();
        let domain_bytes = plan.hardware.memory(device).max_buffer_bytes;
        let mut layout = NpuLayout { domain_bytes, shares, ..NpuLayout::default() };
        let mut largest = [0; 2];
        for node in &nodes {
            layout.workspace.include(&plan.program, &plan.program[node.id], node);
            for buffers in node.stacks.iter().map(|stack| stack.shape.largest_buffers(node.rows, node.cores())) {
                largest = [largest[0].max(buffers[0]), largest[1].max(buffers[1])];
            }
        }
        // The smaller powers of two add up to less than the largest.
        layout.buffer_bytes = (NpuShape::CORES * 2 * (largest[0] + largest[1])) as u64;
        let mut room = 0;
        for node in nodes {
            if node.bytes() as u64 > room {
                layout.domains.push(Vec::new());
                room = domain_bytes.saturating_sub(layout.buffer_bytes);
            }
            room = room.saturating_sub(node.bytes() as u64);
            layout.domains.last_mut().expect("there is no room without a domain").push(node);
        }
        layout
    }

    /// How many experts the NPU holds, the first ones, if `tensor` is a matrix of a block that it shares with the host.
    pub fn share_of(&self, tensor: TensorId) -> Option<usize> {
        self.shares.get(&tensor).copied()
    }

    /// Its nodes, in order.
    pub fn nodes(&self) -> impl Iterator<Item = &NpuNode> {
        self.domains.iter().flatten()
    }

    pub(crate) fn node(&self, id: NodeId) -> Option<&NpuNode> {
        self.domains.iter().find_map(|nodes| Some(&nodes[nodes.binary_search_by_key(&id, |node| node.id).ok()?]))
    }

    pub(crate) fn footprint(&self, plan: &Plan, device: DeviceId) -> Footprint {
        let matrices = self.nodes().flat_map(|node| node.stacks.iter().map(|stack| (node.matrices, stack.shape)));
        let others = self.nodes().flat_map(|node| plan.program[node.id].op.tensors()).map(|id| &plan.program[id]);
        let biases = others.filter(|tensor| NpuBits::of(tensor.format).is_none()).map(|bias| 4 * bias.columns);
        let arenas = plan.schedule.batches_in_flight * plan.schedule.arenas[device.0].bytes;
        // The sums of K's parts take as much as the largest outputs, and so less than a domain's buffers.
        let buffers = self.buffer_bytes * (2 * self.domains.len() as u64 + 1) / 2;
        let weight_bytes: usize = matrices.map(|(count, shape)| count * shape.resident_bytes()).chain(biases).sum();
        Footprint {
            weight_bytes: weight_bytes as u64,
            scratch_bytes: buffers + (arenas + self.workspace.bytes()) as u64,
            ..Footprint::default()
        }
    }

    pub(crate) fn check(&self) -> Result<(), PlanError> {
        let fits = |node: &NpuNode| node.bytes() as u64 + self.buffer_bytes <= self.domain_bytes;
        if self.domains.len() <= NpuShape::DOMAINS && self.nodes().all(fits) {
            return Ok(());
        }
        Err(PlanError::NpuDomains { domain_bytes: self.domain_bytes })
    }
}

impl Plan {
    /// The NPU, if the plan may use one.
    pub fn npu_device(&self) -> Option<DeviceId> {
        self.hardware.find(Tier::Npu.into())
    }

    /// The matrices of `tensor` that `device` has, given that it has any.
    pub fn matrices_on(&self, device: DeviceId, tensor: TensorId) -> Range<usize> {
        match self.npu.share_of(tensor) {
            Some(held) if device == DeviceId::HOST => held..self.program[tensor].matrices,
            held => 0..held.unwrap_or(self.program[tensor].matrices),
        }
    }

    /// The stored size of [`Plan::matrices_on`].
    pub fn bytes_on(&self, device: DeviceId, tensor: TensorId) -> u64 {
        self.program[tensor].bytes() / self.program[tensor].matrices as u64
            * self.matrices_on(device, tensor).len() as u64
    }
}
