//! A graph with a home for every node.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    DeviceId, Disk, ExpertCache, Graph, Hardware, Limits, Memory, Node, NodeId, NpuLayout, Op, PlanError, Region,
    Schedule, TensorId, Tier, gpu_regions, gpu_support::gpu_runs, pools::longest_window,
};

/// Where everything lives and runs. A plan moves tensors and never changes them.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The model's graph, with any nodes that the planner added. Tensors keep their ids.
    pub graph: Graph,
    /// The devices that it was made for.
    pub hardware: Hardware,
    /// The sizes that it provides for.
    pub limits: Limits,
    /// The device of each node.
    pub homes: Vec<DeviceId>,
    /// The segments, and the layout of their values.
    pub schedule: Schedule,
    /// The GPU's room for experts that live on the host.
    pub cache: ExpertCache,
    /// What the NPU holds.
    pub npu: NpuLayout,
    /// What the host reads from disk as it needs it.
    pub disk: Disk,
    /// The graph's longest sliding window.
    pub window: Option<usize>,
}

impl Plan {
    /// The plan that runs each node where `homes` says, if every budget holds.
    pub fn with_homes(
        graph: Graph,
        hardware: Hardware,
        limits: Limits,
        homes: Vec<DeviceId>,
    ) -> Result<Plan, PlanError> {
        Plan::unchecked(graph, hardware, limits, homes, ExpertCache::default()).checked()
    }

    pub(crate) fn unchecked(
        graph: Graph,
        hardware: Hardware,
        mut limits: Limits,
        homes: Vec<DeviceId>,
        cache: ExpertCache,
    ) -> Plan {
        assert_eq!(homes.len(), graph.nodes.len(), "every node needs a home");
        if hardware.device(Tier::Gpu).is_some() {
            limits.batch_rows = limits.batch_rows.min(Limits::MAX_GPU_BATCH_ROWS);
        }
        let schedule = Schedule::new(&graph, &homes, hardware.devices.len(), &limits);
        let (npu, disk, window) = (NpuLayout::default(), Disk::default(), longest_window(&graph));
        Plan { graph, hardware, limits, homes, schedule, cache, npu, disk, window }.with_npu_shares(BTreeMap::new())
    }

    pub(crate) fn checked(self) -> Result<Plan, PlanError> {
        let plan = self.spilled();
        plan.devices().try_for_each(|id| plan.check(id).map(drop)).map(|()| plan)
    }

    /// The bytes by which a device's part exceeds its allowance. Infinite if it is refused for another reason.
    pub(crate) fn excess(&self, id: DeviceId) -> f64 {
        match self.check(id) {
            Ok(spare_bytes) => -(spare_bytes as f64),
            Err(PlanError::OverBudget { needed, budget_bytes, .. }) => (needed.total_bytes() - budget_bytes) as f64,
            Err(_) => f64::INFINITY,
        }
    }

    /// The bytes that a device has to spare, if it can hold its part.
    pub(crate) fn check(&self, id: DeviceId) -> Result<u64, PlanError> {
        let (device, budget_bytes) = (&self.hardware[id], self.allowance_bytes(id));
        let regions = (device.tier == Tier::Gpu).then(|| gpu_regions(self, id));
        let needed = regions.as_ref().map_or_else(|| self.memory(id), Memory::of_regions);
        let over_budget = PlanError::OverBudget { tier: device.tier, needed, budget_bytes };
        let spare_bytes = budget_bytes.checked_sub(needed.total_bytes()).ok_or(over_budget)?;
        if device.tier == Tier::Npu {
            self.npu.check()?;
        }
        if let Some((regions, link)) = regions.zip(device.link) {
            for (region, bytes) in regions {
                if bytes as u64 > link.max_buffer_bytes && !matches!(region, Region::Matrix(_)) {
                    return Err(PlanError::OversizedBuffer { bytes: bytes as u64, limit_bytes: link.max_buffer_bytes });
                }
            }
            self.nodes_on(id).try_for_each(|(_, node)| gpu_runs(&self.graph, node))?;
        }
        Ok(spare_bytes)
    }

    /// Every device, used or not.
    pub fn devices(&self) -> impl DoubleEndedIterator<Item = DeviceId> + use<> {
        (0..self.hardware.devices.len()).map(DeviceId)
    }

    /// The nodes that run on `device`, in order.
    pub fn nodes_on(&self, device: DeviceId) -> impl Iterator<Item = (NodeId, &Node)> {
        let nodes = self.graph.nodes.iter().enumerate();
        nodes.filter(move |(index, _)| self.homes[*index] == device).map(|(index, node)| (NodeId(index), node))
    }

    /// The tensors that `device` holds, whole or shared with the NPU. A tied embedding is listed once.
    pub fn tensors_on(&self, device: DeviceId) -> BTreeSet<TensorId> {
        let cached = |op: &Op| matches!(*op, Op::Experts(gated) if self.cache.slots_of(gated).is_some());
        let holders = self.nodes_on(device).filter(|(_, node)| device == DeviceId::HOST || !cached(&node.op));
        let mut tensors: BTreeSet<TensorId> = holders.flat_map(|(_, node)| node.op.tensors()).collect();
        if device == DeviceId::HOST {
            tensors.extend(self.disk.lookahead_tensors(&self.graph));
            self.disk.tensors().for_each(|tensor| _ = tensors.remove(&tensor));
        }
        tensors
    }

    /// What the plan takes of a device's memory.
    pub fn memory(&self, device: DeviceId) -> Memory {
        Memory::of(self, device)
    }

    /// What a device's own part may take. The memory of the NPU and of an integrated GPU comes out of the host's.
    pub fn allowance_bytes(&self, device: DeviceId) -> u64 {
        let in_ram = self.devices().filter(|&other| device == DeviceId::HOST && self.hardware[other].borrows_ram());
        in_ram
            .map(|other| self.memory(other).total_bytes())
            .fold(self.hardware[device].budget_bytes, u64::saturating_sub)
    }
}
