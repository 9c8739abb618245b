//! Lowering: turns a placement into a plan, and checks its budgets. Every plan is made here.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::order::{PlacedNode, overlapped};
use crate::{
    DeviceId, DiskLayout, ExpertCache, GraphId, Hardware, Limits, Node, NodeId, NpuLayout, Op, Plan, PlanError,
    Program, Schedule, Tier, WindowPool,
};

/// Whether a device holds a fixed set of a node's experts, or caches them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Residence {
    /// It holds the first experts permanently, as an NPU does.
    Held,
    /// It keeps copies of those that are used most, as a GPU does.
    Cached,
}

/// The part of a node's experts that a GPU or an NPU takes over from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertShare {
    /// Which device.
    pub device: DeviceId,
    /// How many experts it has room for at all times: some, but not all.
    pub experts: usize,
    /// How it keeps them.
    pub residence: Residence,
}

/// The search's decisions: each node's device, what is cached, and what stays on disk. A plan follows from them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The device of each node.
    pub homes: Vec<DeviceId>,
    /// The nodes of experts whose home is the host, and of which another device has a share.
    pub shares: BTreeMap<NodeId, ExpertShare>,
    /// The host's nodes whose tables or matrices are read from disk as they are needed.
    pub on_disk: BTreeSet<NodeId>,
    /// For each GPU that streams the experts which its cache lacks, [`ExpertCache::ring_slots`].
    pub ring_slots: BTreeMap<DeviceId, usize>,
    /// See [`ExpertCache::borrows`].
    pub caches_borrow: bool,
    /// Overrides [`Limits::batch_rows`].
    pub batch_rows: Option<usize>,
    /// The least number of batches in flight, so that each device of a pipeline has one to work on.
    pub pipeline_depth: usize,
}

impl Placement {
    /// A placement with each node wholly on its device, and nothing on disk.
    pub fn new(homes: Vec<DeviceId>) -> Placement {
        Placement { homes, ..Placement::default() }
    }

    /// Whether no other device has taken a node, or any share of it.
    pub(crate) fn is_left_to_host(&self, id: NodeId) -> bool {
        self.homes[id.0] == DeviceId::HOST && !self.shares.contains_key(&id)
    }

    /// Fails unless every device can run its nodes.
    pub(crate) fn check(&self, program: &Program, hardware: &Hardware) -> Result<(), PlanError> {
        assert_eq!(self.homes.len(), program.nodes().len(), "every node needs a home");
        let mut cache_homes = vec![None; program.caches().len()];
        for (node, &home) in program.nodes().iter().zip(&self.homes) {
            hardware[home].tier.target().supports(program, node)?;
            for cache in &node.caches {
                assert_eq!(*cache_homes[cache.0].get_or_insert(home), home, "the nodes of a cache need one home");
            }
        }
        for (&id, share) in &self.shares {
            let target = hardware[share.device].tier.target();
            target.supports(program, &program[id])?;
            let is_part = matches!(program[id].op, Op::Experts(gated) if share.experts < program[gated.gate].matrices);
            assert!(is_part && share.experts > 0 && self.homes[id.0] == DeviceId::HOST, "{share:?} is no share");
            assert_eq!(target.residence(), Some(share.residence));
        }
        Ok(())
    }
}

/// The plan that follows from `placement`, if every device can run its nodes within its budget.
///
/// # Panics
/// If the placement is not one of this program on this hardware.
pub fn lower(
    program: &Program,
    hardware: &Hardware,
    limits: &Limits,
    placement: &Placement,
) -> Result<Plan, PlanError> {
    placement.check(program, hardware)?;
    Plan::unchecked(program, hardware, limits, placement).finish()
}

impl Plan {
    /// A plan whose budgets are not checked yet, and whose disk cache has its minimum size. A search measures many.
    pub(crate) fn unchecked(model: &Program, hardware: &Hardware, limits: &Limits, placement: &Placement) -> Plan {
        let most_rows = hardware.find(Tier::Gpu.into()).map_or(usize::MAX, |_| Limits::MAX_GPU_BATCH_ROWS);
        let batch_rows = placement.batch_rows.unwrap_or(limits.batch_rows).min(most_rows);
        let limits = Limits { batch_rows, ..limits.clone() };

        let (mut program, mut homes, mut origins) = (model.without_nodes(), Vec::new(), Vec::new());
        for (index, graph) in model.graphs().iter().enumerate() {
            let mut placed = Vec::with_capacity(graph.nodes.len());
            for origin in graph.nodes.clone().map(NodeId) {
                let whole = PlacedNode { node: model[origin].clone(), home: placement.homes[origin.0], origin };
                match placement.shares.get(&origin) {
                    Some(share) => placed.extend(split(&mut program, &whole, share)),
                    None => placed.push(whole),
                }
            }
            let ordered = overlapped(placed, &program);
            homes.extend(ordered.iter().map(|each| each.home));
            origins.extend(ordered.iter().map(|each| each.origin));
            program.set_nodes(GraphId(index), ordered.into_iter().map(|each| each.node));
        }

        let mut plan = Plan {
            schedule: Schedule::new(&program, &homes, hardware.devices().len(), &limits, placement.pipeline_depth),
            expert_caches: hardware.ids().map(|device| ExpertCache::of(model, placement, device)).collect(),
            borrowable: vec![Default::default(); hardware.devices().len()],
            npu: NpuLayout::default(),
            disk: DiskLayout::default(),
            windows: WindowPool::of(&program, &limits),
            hardware: hardware.clone(),
            remote: None,
            program,
            limits,
            homes,
            origins,
        };
        plan.npu = NpuLayout::of(&plan, model, placement);
        plan.disk = DiskLayout::of(&plan, &placement.on_disk);
        plan
    }

    /// Gives the disk's cache what RAM is left, and checks every budget.
    pub(crate) fn finish(mut self) -> Result<Plan, PlanError> {
        if self.disk.has_blocks() {
            for cache in &mut self.expert_caches {
                if self.disk.tensors().any(|tensor| cache.slots.contains_key(&tensor)) {
                    // The GPU would stream them past the cache in RAM, through the page cache.
                    cache.ring_slots = 0;
                }
            }
            self.fill_disk_cache();
        }
        for device in self.devices() {
            self.spare_bytes(device)?;
        }
        Ok(self)
    }
}

/// Cuts a node of experts into two that run side by side: the share's, and the host's for the others.
fn split(program: &mut Program, whole: &PlacedNode, share: &ExpertShare) -> [PlacedNode; 4] {
    let (&Op::Experts(gated), &[x, choices]) = (&whole.node.op, &whole.node.inputs[..]) else {
        unreachable!("only experts are shared")
    };
    let [claimed, left, of_share, of_host] = [choices, choices, x, x].map(|like| program.add_value(program[like]));
    let place = |op, inputs: &[_], outputs: &[_], home| {
        let node = Node { op, inputs: inputs.to_vec(), outputs: outputs.to_vec(), caches: Vec::new(), ..whole.node };
        PlacedNode { node, home, origin: whole.origin }
    };
    let on_share = place(Op::Experts(gated), &[x, claimed], &[of_share], share.device);
    let on_host = place(Op::Experts(gated), &[x, left], &[of_host], DeviceId::HOST);
    // Only its device knows what a cache holds. The claimer's half comes second, so that the other can start at once.
    let (claimer, [first, second]) = match share.residence {
        Residence::Cached => (share.device, [on_host, on_share]),
        Residence::Held => (DeviceId::HOST, [on_share, on_host]),
    };
    let claim = place(Op::Claim(gated), &[choices], &[claimed, left], claimer);
    let sum = place(Op::Add { scale: 1.0 }, &[of_share, of_host], &whole.node.outputs, claimer);
    [claim, first, second, sum]
}
