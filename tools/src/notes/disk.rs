//! Describes which weights a plan leaves on disk.

use offload::placement::{DeviceId, Plan, Tier};
use serde_json::{Value, json};

use crate::output::size;

fn bytes(plan: &Plan) -> Option<u64> {
    plan.disk().is_used().then(|| plan.disk().tensors().map(|tensor| plan.program()[tensor].bytes()).sum())
}

fn table_bytes(plan: &Plan) -> u64 {
    plan.disk().tables.iter().map(|table| plan.program()[table.lookup.table].bytes()).sum()
}

/// What becomes of the lookup tables on disk.
fn lookups(plan: &Plan) -> String {
    let rows: usize = plan.disk().tables.iter().map(|table| table.lookup.reads).sum();
    format!("{} of lookup tables stay on disk; a token reads {rows} of their rows", size(table_bytes(plan)))
}

fn layers(plan: &Plan) -> usize {
    plan.disk().blocks.iter().filter(|block| !block.is_routed(plan.program())).count()
}

/// How much of the weights on disk has to be read over and over.
fn rereading(plan: &Plan, depth: usize) -> String {
    let caches = if plan.devices().all(|id| plan.expert_cache(id).slots.is_empty()) { "RAM" } else { "VRAM and RAM" };
    match plan.uncached_disk_bytes(depth) {
        0 => format!("{caches} can cache them all, so the disk is idle once the caches are warm"),
        uncached => format!("{caches} can cache all but {}, so the disk is read throughout", size(uncached)),
    }
}

/// Lines for `plan`, with `depth` tokens in the context.
pub fn description(plan: &Plan, depth: usize) -> Vec<String> {
    let Some(bytes) = bytes(plan) else { return Vec::new() };
    let rate = plan.hardware().link(DeviceId::HOST).bytes_per_s / 1e9;
    let mut lines = vec![format!("disk: {} of weights, taken to be read at {rate:.1} GB/s", size(bytes))];
    if !plan.disk().tables.is_empty() {
        lines.push(lookups(plan));
    }
    if let Some(share) = plan.disk().cached_share(plan.program()) {
        lines.push(format!("RAM caches {:.0}% of its experts while the context is empty", 100.0 * share));
        if let Some(hit_rate) = plan.assumed_hit_rate(DeviceId::HOST) {
            lines.push(format!("the prediction assumes a hit rate of {:.0}% in RAM for answers", 100.0 * hit_rate));
        }
        lines.push(rereading(plan, depth));
    }
    if layers(plan) > 0 {
        lines.push(format!("{} layers are read for every token", layers(plan)));
    }
    lines
}

/// Why a model is slower than its user may expect, unless they asked for it.
pub fn remark(plan: &Plan, depth: usize) -> Option<String> {
    let bytes = bytes(plan).filter(|_| plan.limits().pins.iter().all(|pin| pin.device.tier != Tier::Disk))?;
    Some(match plan.disk().cached_share(plan.program()) {
        Some(_) => format!("RAM is short, so {} of weights stay on disk; {}", size(bytes), rereading(plan, depth)),
        None if !plan.disk().has_blocks() => format!("RAM is short, so {}", lookups(plan)),
        None => {
            format!(
                "RAM is short, so {} of weights are read from disk for every token",
                size(bytes - table_bytes(plan))
            )
        }
    })
}

/// The disk's entry among a plan's tiers.
pub fn json(plan: &Plan) -> Option<Value> {
    let bytes = bytes(plan)?;
    Some(json!({
        "tier": Tier::Disk.name(),
        "label": plan.hardware().disk_label().to_string(),
        "rank": plan.hardware().rank(),
        "budget_bytes": null,
        "used_bytes": bytes,
        "weight_bytes": bytes,
        "kv_bytes": 0,
        "cached_expert_share": plan.disk().cached_share(plan.program()),
        "assumed_hit_rate": plan.assumed_hit_rate(DeviceId::HOST),
        "uncached_bytes": plan.uncached_disk_bytes(0),
        "table_bytes": table_bytes(plan),
        "streamed_layers": layers(plan),
    }))
}
