//! Describes what a plan does with the NPU.

use offload::internals::placement::{DeviceId, NpuStack, Op, Plan};

use crate::output::size;

/// The device, its share of the experts, and what it takes of RAM.
pub fn description(plan: &Plan) -> Vec<String> {
    let Some(id) = plan.npu_device() else { return Vec::new() };
    let (device, domains) = (&plan.hardware()[id], plan.npu().domains.len());
    let label = if device.software { ", simulated; the speeds are those predicted for a board" } else { "" };
    let mut lines = vec![format!("npu: {}{label}", device.name)];
    if domains > 0 {
        let used = [id, DeviceId::HOST].map(|device| plan.footprint(device).total_bytes());
        lines.push(format!(
            "its memory is RAM, in {domains} IOMMU domain{}: with the cpu tier it uses {} of {}",
            if domains == 1 { "" } else { "s" },
            size(used[0] + used[1]),
            size(plan.hardware().memory(DeviceId::HOST).budget_bytes)
        ));
    }
    let gates = plan.npu().nodes().map(|node| node.stacks[0].tensors[0]);
    let shares = gates.filter_map(|gate| Some((plan.npu().share_of(gate)?, plan.program()[gate].matrices)));
    if let Some((held, all)) = shares.reduce(|sum, share| (sum.0 + share.0, sum.1 + share.1)) {
        lines.push(format!(
            "it holds {held} of {all} experts in the blocks that it shares; the CPU runs the rest beside it"
        ));
    }
    lines
}

/// Why an NPU that works is given nothing.
pub fn idle_because(plan: &Plan) -> Option<String> {
    let id = plan.npu_device().filter(|_| plan.npu().domains.is_empty())?;
    let can_run = |op: &Op| NpuStack::of(plan.program(), op).is_some();
    let why = if !plan.local_nodes().any(|node| can_run(&node.op)) {
        "it multiplies only w4 and w8, and the model has neither; use --quantize w4, or `offload quantize`".into()
    } else if !plan.nodes_on(DeviceId::HOST).any(|(_, node)| can_run(&node.op)) {
        "the GPU has all that it could run".into()
    } else {
        let pinned = if plan.limits().pins.is_empty() { "" } else { ", or --place keeps it out" };
        let slower = if plan.hardware()[id].required { "" } else { ", or the CPU is predicted to be faster" };
        format!("its budget of {} has no room{pinned}{slower}", size(plan.hardware().memory(id).budget_bytes))
    };
    Some(format!("the NPU is idle: {why}"))
}
