//! The CPU as a target of the planner, with the disk beneath it. It runs every node.

mod disk;
mod disk_layout;
mod workspace;

pub use disk::{DiskBlock, DiskLayout, DiskTable, RouterLookahead, SlotPool};
pub use workspace::CpuWorkspace;

use super::Target;
use crate::{DeviceId, Footprint, GraphId, Node, Plan, PlanError, Port, Program, Residence, Tier};

/// The [`Target`] of the host's CPU.
pub(super) struct CpuTarget;

impl Target for CpuTarget {
    fn supports(&self, _: &Program, _: &Node) -> Result<(), PlanError> {
        Ok(())
    }

    fn footprint(&self, plan: &Plan, device: DeviceId) -> Footprint {
        let (schedule, is_host) = (&plan.schedule, device == DeviceId::HOST);
        let mailboxes = if is_host { schedule.mailbox_bytes.iter().sum() } else { 0 };
        let table_rows = if is_host { plan.disk.tables.iter().map(|table| table.batch_bytes).sum() } else { 0 };
        // A step's features are kept until a head has read them.
        let features = schedule.output(GraphId::TEXT, Port::Features).filter(|_| is_host);
        let kept = features.map_or(0, |features| schedule.mailbox_bytes[features.mailbox]);
        let batches = schedule.batches_in_flight * (schedule.arenas[device.0].bytes + mailboxes + table_rows + kept);
        let cards = plan.hardware.of_tier(Tier::Gpu).filter(|card| is_host && plan.homes.contains(card));
        let staging: usize = cards.map(|card| plan.staging_bytes(card)).sum();
        let caches = plan.caches_on(device).into_iter().map(|cache| plan.cache_bytes(cache) as u64);
        Footprint {
            weight_bytes: plan.tensors_on(device).iter().map(|&tensor| plan.bytes_on(device, tensor)).sum(),
            expert_cache_bytes: if is_host { plan.disk.cache_bytes() } else { 0 },
            kv_bytes: caches.fold(0, u64::saturating_add),
            scratch_bytes: (batches + staging + CpuWorkspace::of(plan, device).bytes()) as u64,
            ..Footprint::default()
        }
    }

    fn residence(&self) -> Option<Residence> {
        None
    }
}
