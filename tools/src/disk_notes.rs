//! What the commands say of the disk tier.

use offload::placement::{DeviceId, Plan, Tier};
use serde_json::{Value, json};

use crate::output::size;

fn bytes(plan: &Plan) -> Option<u64> {
    plan.disk.is_used().then(|| plan.disk.tensors().map(|tensor| plan.graph[tensor].bytes()).sum())
}

fn layers(plan: &Plan) -> usize {
    plan.disk.blocks.iter().filter(|block| !block.is_routed(&plan.graph)).count()
}

/// Lines for `plan`.
pub fn description(plan: &Plan) -> Vec<String> {
    let rate = plan.hardware[DeviceId::HOST].rates.disk_bytes_per_s / 1e9;
    let whole =
        bytes(plan).map(|bytes| format!("disk: {} of weights, taken to be read at {rate:.1} GB/s", size(bytes)));
    let experts = plan.disk.cached_share(&plan.graph);
    let experts =
        experts.map(|share| format!("RAM caches {:.0}% of its experts while the context is empty", 100.0 * share));
    let layers = (layers(plan) > 0).then(|| format!("{} layers are read for every token", layers(plan)));
    [whole, experts, layers].into_iter().flatten().collect()
}

/// Why a model is slower than its user may expect, unless they asked for it.
pub fn remark(plan: &Plan) -> Option<String> {
    let bytes = bytes(plan).filter(|_| plan.limits.pins.iter().all(|pin| pin.tier != Tier::Disk))?;
    Some(format!("RAM is short, so {} of weights are read from disk as needed", size(bytes)))
}

/// The disk's entry among a plan's tiers.
pub fn json(plan: &Plan) -> Option<Value> {
    let bytes = bytes(plan)?;
    Some(json!({
        "tier": Tier::Disk.name(),
        "budget_bytes": null,
        "used_bytes": bytes,
        "weight_bytes": bytes,
        "kv_bytes": 0,
        "cached_expert_share": plan.disk.cached_share(&plan.graph),
        "streamed_layers": layers(plan),
    }))
}
