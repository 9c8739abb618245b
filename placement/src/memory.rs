//! What a plan takes of each device's memory. Backends allocate from the same functions.

use crate::{CpuWorkspace, DeviceId, Op, Plan, Tier};

/// Bytes of one device, by use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// Tensors that live there.
    pub weight_bytes: u64,
    /// The KV cache when full.
    pub kv_bytes: u64,
    /// Intermediate values and the kernels' working space.
    pub scratch_bytes: u64,
}

impl Memory {
    pub(crate) fn of(plan: &Plan, device: DeviceId) -> Memory {
        let page_bytes = plan.nodes_on(device).map(|(_, node)| match node.op {
            Op::Attention { shape, .. } => shape.kv_shape(plan.limits.kv_format).page_bytes() as u64,
            _ => 0,
        });
        let schedule = &plan.schedule;
        let mailboxes = if device == DeviceId::HOST { schedule.mailbox_bytes.iter().sum() } else { 0 };
        let workspace = match plan.hardware[device].tier {
            Tier::Cpu => CpuWorkspace::of(plan, device).bytes(),
            Tier::Gpu => 0,
        };
        Memory {
            weight_bytes: plan.tensors_on(device).iter().map(|&tensor| plan.graph[tensor].bytes()).sum(),
            kv_bytes: page_bytes.sum::<u64>().saturating_mul(plan.limits.kv_pages() as u64),
            scratch_bytes: (schedule.lanes * (schedule.arenas[device.0].bytes + mailboxes) + workspace) as u64,
        }
    }

    /// All uses together.
    pub fn total_bytes(&self) -> u64 {
        self.kv_bytes.saturating_add(self.weight_bytes + self.scratch_bytes)
    }
}
