//! Fills the NPU with what a plan leaves on the host: dense matrices first, then an equal share of each block's experts.

use std::collections::BTreeMap;

use crate::{
    Bits, DeviceId, Graph, Hardware, Limits, Node, NodeId, NpuStack, Op, Plan, PlanError, Tier, ValueId,
    search::{dealt, fastest, largest, without_npu},
};

/// Places `graph` on hardware that has an NPU.
pub(crate) fn plan(
    graph: &Graph,
    hardware: &Hardware,
    limits: &Limits,
    pinned: &[Option<DeviceId>],
    npu: DeviceId,
) -> Result<Plan, PlanError> {
    let pinned = runnable_pins(graph, limits, pinned, npu)?;
    // The plan with a GPU, if any, given all but the NPU's kind of nodes that are `kept` from it.
    let base = |kept: fn(&Op) -> bool| {
        let off_gpu = graph.nodes.iter().zip(&pinned).map(|(node, &pin)| {
            let is_kept = pin.is_none() && kept(&node.op) && NpuStack::of(graph, &node.op).is_some();
            if pin == Some(npu) || is_kept { Some(DeviceId::HOST) } else { pin }
        });
        without_npu(graph, hardware, limits, &off_gpu.collect::<Vec<_>>())
    };
    let pins = graph.nodes.iter().zip(&pinned).filter_map(|(node, &pin)| Some((node.outputs[0], pin?))).collect();
    let mut plans = Filling::new(&base(|op| matches!(op, Op::Experts(_)))?, &pins, npu).stages();
    if !hardware[npu].required && hardware.devices.iter().any(|device| device.tier == Tier::Gpu) {
        // The GPU may be the better place for experts, or the worse for dense matrices.
        let others = [base(|_| false), base(|_| true)];
        plans.extend(others.iter().flatten().flat_map(|base| Filling::new(base, &pins, npu).stages()));
    }
    let checked: Vec<_> = plans.into_iter().map(Plan::checked).collect();
    let mut possible = checked.iter().flatten().cloned();
    let best = if hardware[npu].required { possible.next_back() } else { fastest(possible) };
    // The first stage has only what is pinned, so its error is the one to report.
    best.map_or_else(|| checked[0].clone(), Ok)
}

/// Pins to the NPU pass over norms, routers and the like, so that a whole layer can be named.
fn runnable_pins(
    graph: &Graph,
    limits: &Limits,
    pinned: &[Option<DeviceId>],
    npu: DeviceId,
) -> Result<Vec<Option<DeviceId>>, PlanError> {
    let multiplies = |node: &Node| matches!(node.op, Op::Linear { .. } | Op::Ffn(_) | Op::Experts(_));
    for pin in limits.pins.iter().filter(|pin| pin.tier == Tier::Npu) {
        let mut tensors = graph.nodes.iter().filter(|node| multiplies(node)).flat_map(|node| node.op.tensors());
        if !tensors.any(|tensor| pin.pattern.is_match(&graph[tensor].name)) {
            return Err(PlanError::NothingForNpu(pin.pattern.glob().to_string()));
        }
    }
    let pins = graph.nodes.iter().zip(pinned).map(|(node, &pin)| {
        if pin != Some(npu) || NpuStack::of(graph, &node.op).is_some() {
            return Ok(pin);
        }
        let mut tensors = node.op.tensors().into_iter().map(|tensor| &graph[tensor]);
        let Some(first) = tensors.next().filter(|_| multiplies(node)) else { return Ok(None) };
        let unlike = tensors.find(|other| Bits::of(first.format).is_some() && other.format != first.format);
        let tensor = unlike.unwrap_or(first);
        Err(PlanError::NotForNpu(tensor.name.clone(), tensor.format))
    });
    pins.collect()
}

/// How many matrices of each node go to the NPU.
type Taken = BTreeMap<NodeId, usize>;

struct Filling<'a> {
    base: &'a Plan,
    npu: DeviceId,
    pinned: Taken,
    /// The nodes that are free to move, with their numbers of matrices.
    dense: Vec<(NodeId, usize)>,
    experts: Vec<(NodeId, usize)>,
    /// Whether RAM holds the whole model. If not, experts stay on the host, which need not keep them all.
    roomy: bool,
}

impl<'a> Filling<'a> {
    /// `pins` has each pinned node by its first output, which the planner's added nodes leave as it is.
    fn new(base: &'a Plan, pins: &BTreeMap<ValueId, DeviceId>, npu: DeviceId) -> Self {
        let mut filling =
            Filling { base, npu, pinned: Taken::new(), dense: Vec::new(), experts: Vec::new(), roomy: false };
        for (id, node) in base.nodes_on(DeviceId::HOST) {
            let Some(stacks) = NpuStack::of(&base.graph, &node.op) else { continue };
            let matrices = base.graph[stacks[0].tensors[0]].matrices;
            match (pins.get(&node.outputs[0]), &node.op) {
                (Some(&pin), _) => filling.pinned.extend((pin == npu).then_some((id, matrices))),
                (None, &Op::Experts(gated)) if base.cache.slots_of(gated).is_some() => {}
                (None, Op::Experts(_)) => filling.experts.push((id, matrices)),
                (None, _) => filling.dense.push((id, matrices)),
            }
        }
        filling.roomy = fits_in_ram(&filling.plan(&Taken::new()));
        filling
    }

    /// Plans from the emptiest NPU to the fullest. None has been checked.
    fn stages(&self) -> Vec<Plan> {
        let dense = self.with_dense();
        let (experts, both) = (self.with_experts(&self.pinned), self.with_experts(&dense));
        [&self.pinned, &experts, &dense, &both].map(|taken| self.plan(taken)).into()
    }

    fn excess(&self, taken: &Taken) -> f64 {
        let plan = self.plan(taken);
        if self.roomy && !fits_in_ram(&plan) { f64::INFINITY } else { plan.excess(self.npu) }
    }

    fn with_dense(&self) -> Taken {
        let with = |count: usize| self.pinned.clone().into_iter().chain(self.dense[..count].iter().copied()).collect();
        with(largest(self.dense.len(), |count| self.excess(&with(count))))
    }

    fn with_experts(&self, taken: &Taken) -> Taken {
        let blocks = if self.roomy { &self.experts[..] } else { &[] };
        let with = |total: usize| {
            let shares = blocks
                .iter()
                .enumerate()
                .map(|(index, &(id, experts))| (id, experts.min(dealt(total, index, blocks.len()))));
            taken.clone().into_iter().chain(shares.filter(|&(_, share)| share > 0)).collect()
        };
        let most = blocks.len() * blocks.iter().map(|&(_, experts)| experts).max().unwrap_or(0);
        with(largest(most, |total| self.excess(&with(total))))
    }

    /// Moves the nodes taken, and cuts each block that is taken in part into two halves that run side by side.
    fn plan(&self, taken: &Taken) -> Plan {
        let Plan { graph, homes, hardware, limits, cache, .. } = self.base;
        let (mut values, mut shared) = (graph.values.clone(), BTreeMap::new());
        let (mut placed, mut sums) = (Vec::with_capacity(graph.nodes.len()), Vec::<Node>::new());
        for (index, (node, &home)) in graph.nodes.iter().zip(homes).enumerate() {
            // A sum waits for its first reader, so that the work before that overlaps too.
            placed.extend(sums.extract_if(.., |sum| node.inputs.contains(&sum.outputs[0])).map(|sum| (sum, home)));
            match (taken.get(&NodeId(index)), &node.op, &node.inputs[..]) {
                (Some(&held), &Op::Experts(gated), &[x, choices]) if held < graph[gated.gate].matrices => {
                    let [claimed, left, on_npu, on_host] = [choices, choices, x, x].map(|like| {
                        values.push(graph[like]);
                        ValueId(values.len() - 1)
                    });
                    let half =
                        |choices, out| Node { op: node.op.clone(), inputs: vec![x, choices], outputs: vec![out] };
                    let claim = Node { op: Op::Claim(gated), inputs: vec![choices], outputs: vec![claimed, left] };
                    placed.push((claim, DeviceId::HOST));
                    placed.extend([(half(claimed, on_npu), self.npu), (half(left, on_host), DeviceId::HOST)]);
                    sums.push(Node { op: Op::Add { scale: 1.0 }, inputs: vec![on_npu, on_host], ..node.clone() });
                    shared.extend(gated.tensors().map(|tensor| (tensor, held)));
                }
                (moved, ..) => placed.push((node.clone(), if moved.is_some() { self.npu } else { home })),
            }
        }
        placed.extend(sums.into_iter().map(|sum| (sum, DeviceId::HOST)));
        let (nodes, homes) = placed.into_iter().unzip();
        let graph = Graph { tensors: graph.tensors.clone(), values, nodes, ropes: graph.ropes.clone() };
        Plan::unchecked(graph, hardware.clone(), limits.clone(), homes, cache.clone()).with_npu_shares(shared)
    }
}

fn fits_in_ram(plan: &Plan) -> bool {
    plan.memory(DeviceId::HOST).total_bytes() <= plan.allowance_bytes(DeviceId::HOST)
}
