//! What a plan takes of each device's memory. Backends allocate from the same functions.

use std::collections::BTreeMap;

use crate::{CpuWorkspace, DeviceId, Plan, Region, Tier, gpu_regions};

/// Bytes of one device, by use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// Tensors that live there.
    pub weight_bytes: u64,
    /// Copies of experts that live on a slower tier, and the slots that layers from disk pass through.
    pub expert_cache_bytes: u64,
    /// The KV cache when full, and recurrent states.
    pub kv_bytes: u64,
    /// Intermediate values and the kernels' working space.
    pub scratch_bytes: u64,
}

impl Memory {
    pub(crate) fn of(plan: &Plan, device: DeviceId) -> Memory {
        match plan.hardware[device].tier {
            Tier::Cpu | Tier::Disk => Memory::of_cpu(plan, device),
            Tier::Gpu => Memory::of_regions(&gpu_regions(plan, device)),
            Tier::Npu => plan.npu.memory(plan, device),
        }
    }

    fn of_cpu(plan: &Plan, device: DeviceId) -> Memory {
        let caches = plan.nodes_on(device).map(|(_, node)| plan.cache_bytes(&node.op) as u64);
        let schedule = &plan.schedule;
        let mailboxes = if device == DeviceId::HOST { schedule.mailbox_bytes.iter().sum() } else { 0 };
        let workspace = CpuWorkspace::of(plan, device).bytes();
        Memory {
            weight_bytes: plan.tensors_on(device).iter().map(|&tensor| plan.bytes_on(device, tensor)).sum(),
            expert_cache_bytes: if device == DeviceId::HOST { plan.disk.cache_bytes() } else { 0 },
            kv_bytes: caches.fold(0, u64::saturating_add),
            scratch_bytes: (schedule.lanes * (schedule.arenas[device.0].bytes + mailboxes) + workspace) as u64,
        }
    }

    pub(crate) fn of_regions(regions: &BTreeMap<Region, usize>) -> Memory {
        let mut memory = Memory::default();
        for (region, &bytes) in regions {
            let sum = match region {
                Region::Matrix(_) | Region::Vector(_) | Region::Stack(_) => &mut memory.weight_bytes,
                Region::Slots(_) => &mut memory.expert_cache_bytes,
                Region::Keys(_) | Region::Values(_) | Region::States(_) => &mut memory.kv_bytes,
                _ => &mut memory.scratch_bytes,
            };
            *sum = sum.saturating_add(bytes as u64);
        }
        memory
    }

    /// All uses together.
    pub fn total_bytes(&self) -> u64 {
        self.kv_bytes.saturating_add(self.weight_bytes + self.expert_cache_bytes + self.scratch_bytes)
    }
}
