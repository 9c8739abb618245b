//! The plan: a program with a device for every node, checked against the hardware's budgets.

mod error;
mod limits;
mod lower;
mod order;
mod pools;
mod remote;
mod split;

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

pub use error::PlanError;
pub use limits::{Limits, Pin};
pub use lower::{ExpertShare, Placement, Residence, lower};
pub use pools::{KvPool, WindowPool};
pub use remote::RankPlan;
pub(crate) use remote::RemotePlans;
pub(crate) use split::RankedProgram;
pub use split::{PipelineStage, RankSplit, SplitKind};

use crate::{
    DeviceId, DiskLayout, ExpertCache, Footprint, Hardware, Node, NodeId, NpuLayout, Op, Program, Schedule, TensorId,
    targets::{Target, gpu::BorrowableBytes},
};

/// Where each of a model's tensors lives and each of its nodes runs. A plan moves tensors and never changes them.
///
/// Backends rely on it for memory safety, so only [`lower`] and [`plan`](crate::plan) make one, and both check it.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) program: Program,
    pub(crate) hardware: Hardware,
    pub(crate) limits: Limits,
    pub(crate) homes: Vec<DeviceId>,
    /// For each node, the one in the model's own program that it does the work of.
    pub(crate) origins: Vec<NodeId>,
    pub(crate) schedule: Schedule,
    /// By device.
    pub(crate) expert_caches: Vec<ExpertCache>,
    /// By device. Few of a search's plans are ever timed, so these are found on demand.
    pub(crate) borrowable: Vec<OnceLock<BorrowableBytes>>,
    pub(crate) npu: NpuLayout,
    pub(crate) disk: DiskLayout,
    pub(crate) windows: Option<WindowPool>,
    /// The plans of the other ranks, which run the nodes on the wire.
    pub(crate) remote: Option<Arc<RemotePlans>>,
}

impl Plan {
    /// The model's program, with any nodes that the planner added. Tensors and caches keep their ids.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The machine that it was made for.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The limits that it was made for.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The device of each node.
    pub fn homes(&self) -> &[DeviceId] {
        &self.homes
    }

    /// The segments, and the layout of their values.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// A GPU's room for experts that live on the host. It is empty for any other device.
    pub fn expert_cache(&self, device: DeviceId) -> &ExpertCache {
        &self.expert_caches[device.0]
    }

    /// The layout of the NPU's memory.
    pub fn npu(&self) -> &NpuLayout {
        &self.npu
    }

    /// What the host reads from disk as it needs it.
    pub fn disk(&self) -> &DiskLayout {
        &self.disk
    }

    /// The same plan for a machine that differs only in its devices' names and rates, which predictions then use.
    ///
    /// # Panics
    /// If the machine has other kinds of devices.
    pub fn with_rates_of(mut self, hardware: &Hardware) -> Plan {
        for id in self.devices() {
            assert_eq!(self.hardware[id].tier, hardware[id].tier);
            self.hardware[id] = hardware[id].clone();
            *self.hardware.link_mut(id) = *hardware.link(id);
        }
        self
    }

    /// Every device, used or not.
    pub fn devices(&self) -> impl DoubleEndedIterator<Item = DeviceId> + Clone + use<> {
        self.hardware.ids()
    }

    /// The nodes that run on `device`, in order.
    pub fn nodes_on(&self, device: DeviceId) -> impl Iterator<Item = (NodeId, &Node)> {
        let nodes = self.program.nodes().iter().enumerate();
        nodes.filter(move |(index, _)| self.homes[*index] == device).map(|(index, node)| (NodeId(index), node))
    }

    /// The tensors that `device` holds, whole or shared with the NPU. A tied embedding is listed once.
    pub fn tensors_on(&self, device: DeviceId) -> BTreeSet<TensorId> {
        let is_cached =
            |op: &Op| matches!(*op, Op::Experts(gated) if self.expert_cache(device).slots_of(gated).is_some());
        let holders = self.nodes_on(device).filter(|(_, node)| !is_cached(&node.op));
        let mut tensors: BTreeSet<TensorId> = holders.flat_map(|(_, node)| node.op.tensors()).collect();
        if device == DeviceId::HOST {
            tensors.extend(self.disk.lookahead_tensors(&self.program));
            for tensor in self.disk.tensors() {
                tensors.remove(&tensor);
            }
        }
        tensors
    }

    pub(crate) fn target(&self, device: DeviceId) -> &'static dyn Target {
        self.hardware[device].tier.target()
    }

    /// What the plan takes of a device's memory.
    pub fn footprint(&self, device: DeviceId) -> Footprint {
        self.target(device).footprint(self, device)
    }

    /// A device's budget. The host's is less what an NPU or an integrated GPU takes of RAM.
    pub fn allowance_bytes(&self, device: DeviceId) -> u64 {
        let in_ram = self.devices().filter(|&other| device == DeviceId::HOST && self.hardware.memory(other).shares_ram);
        let taken = in_ram.map(|other| self.footprint(other).total_bytes());
        taken.fold(self.hardware.memory(device).budget_bytes, u64::saturating_sub)
    }

    /// What it takes of a device's budget. The host's includes the memories that are part of RAM.
    pub fn taken_bytes(&self, device: DeviceId) -> u64 {
        let taken_by_others = self.hardware.memory(device).budget_bytes - self.allowance_bytes(device);
        self.footprint(device).total_bytes() + taken_by_others
    }

    /// The bytes that a device has to spare, if it can hold its part.
    pub(crate) fn spare_bytes(&self, id: DeviceId) -> Result<u64, PlanError> {
        let (needed, budget_bytes) = (self.footprint(id), self.allowance_bytes(id));
        let Some(spare_bytes) = budget_bytes.checked_sub(needed.total_bytes()) else {
            return Err(PlanError::OverBudget { device: self.hardware.label(id), needed, budget_bytes });
        };
        self.target(id).check_buffers(self, id, &needed)?;
        Ok(spare_bytes)
    }

    /// The bytes by which a device's part exceeds its allowance. Infinite if it is refused for another reason.
    pub(crate) fn excess(&self, id: DeviceId) -> f64 {
        match self.spare_bytes(id) {
            Ok(spare_bytes) => -(spare_bytes as f64),
            Err(PlanError::OverBudget { needed, budget_bytes, .. }) => (needed.total_bytes() - budget_bytes) as f64,
            Err(_) => f64::INFINITY,
        }
    }
}
