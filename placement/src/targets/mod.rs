//! What is particular to each kind of device. The search and the lowering know devices only through [`Target`].

pub(crate) mod cpu;
pub(crate) mod gpu;
pub(crate) mod npu;
mod wire;

use crate::{BatchLoad, DeviceId, Node, NodeId, Plan, PlanError, Program, Residence, Tier};

/// What the planner knows of a kind of device: the nodes that it supports, their memory and their time.
pub(crate) trait Target {
    /// Says why it cannot run `node`, if so.
    fn supports(&self, program: &Program, node: &Node) -> Result<(), PlanError>;

    /// What a plan takes of its memory. Its backend allocates from the same functions.
    fn footprint(&self, plan: &Plan, device: DeviceId) -> Footprint;

    /// Says why a footprint that is within the budget still cannot be allocated, if so.
    fn check_buffers(&self, _plan: &Plan, _device: DeviceId, _footprint: &Footprint) -> Result<(), PlanError> {
        Ok(())
    }

    /// How long it takes over a node.
    fn seconds(&self, plan: &Plan, device: DeviceId, node: NodeId, load: &BatchLoad) -> f64 {
        plan.work(node, device, load).seconds(&plan.hardware, device)
    }

    /// How it keeps a share of a node's experts, if it can.
    fn residence(&self) -> Option<Residence>;

    /// Whether it runs whole units. Otherwise it takes single nodes off the host, which runs those between.
    fn runs_units(&self) -> bool {
        true
    }
}

impl Tier {
    pub(crate) fn target(self) -> &'static dyn Target {
        match self {
            Tier::Cpu | Tier::Disk => &cpu::CpuTarget,
            Tier::Gpu => &gpu::GpuTarget,
            Tier::Npu => &npu::NpuTarget,
            Tier::Wire => &wire::WireTarget,
        }
    }
}

/// The bytes that a plan takes of one device's memory, by use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Tensors that live there.
    pub weight_bytes: u64,
    /// Copies of experts that live on a slower tier, and the slots that layers from disk pass through.
    /// A GPU's cache also borrows whatever the KV cache and the scratch are not using.
    pub expert_cache_bytes: u64,
    /// The KV cache when full, and recurrent states.
    pub kv_bytes: u64,
    /// Intermediate values and the kernels' working space. The host's includes the GPUs' staging.
    pub scratch_bytes: u64,
    /// On a GPU, the largest part of these that cannot be cut between buffers.
    largest_buffer_bytes: u64,
}

impl Footprint {
    /// All uses together.
    pub fn total_bytes(&self) -> u64 {
        self.kv_bytes.saturating_add(self.weight_bytes + self.expert_cache_bytes + self.scratch_bytes)
    }
}
