//! Renders a plan as JSON, for `offload plan --json` and the server's `/plan`.

use offload::{
    Advice, Model,
    internals::placement::{BatchLoad, Bottleneck, Plan, Prediction},
};
use serde_json::{Value, json};

use super::{overview, placed};
use crate::notes;

pub fn speeds(predicted: Prediction) -> Value {
    json!({
        "prefill_tokens_per_s": predicted.prefill_tokens_per_s,
        "decode_tokens_per_s": predicted.decode_tokens_per_s,
    })
}

pub fn tiers(plan: &Plan) -> Value {
    plan.machines().into_iter().flat_map(tiers_of_machine).collect()
}

fn tiers_of_machine(plan: &Plan) -> impl Iterator<Item = Value> {
    let tiers = plan.hardware().local_ids().map(|id| {
        let (device, memory) = (&plan.hardware()[id], plan.footprint(id));
        json!({
            "tier": device.tier,
            "label": plan.hardware().label(id).to_string(),
            "rank": plan.hardware().rank(),
            "device": device.name,
            "software": device.software,
            "rates": device.rates.origin,
            "budget_bytes": plan.hardware().memory(id).budget_bytes,
            "used_bytes": memory.total_bytes(),
            "weight_bytes": memory.weight_bytes,
            "expert_cache_bytes": memory.expert_cache_bytes,
            "kv_bytes": memory.kv_bytes,
            "scratch_bytes": memory.scratch_bytes,
            "cached_expert_share": notes::gpu::cached_share(plan, [id]),
            "assumed_hit_rate": notes::gpu::assumed_hit_rate(plan, [id]),
        })
    });
    tiers.chain(notes::disk::json(plan))
}

/// The plan of a vision tower, if there is one.
pub fn tower(plan: Option<&Plan>) -> Value {
    plan.map(|plan| json!({ "most_tokens": plan.limits().logit_rows, "tiers": tiers(plan) })).into()
}

pub fn bottlenecks(plan: &Plan, depth: usize) -> Value {
    let [prefill, decode] = BatchLoad::predicted(plan.limits(), depth).map(|load| {
        let Bottleneck { device, work, share } = plan.bottleneck(&load);
        json!({ "tier": device.tier, "label": device.to_string(), "work": work, "share": share })
    });
    json!({ "prefill": prefill, "decode": decode })
}

pub fn advice(advice: &Advice) -> Value {
    json!({
        "change": overview::action(advice.change),
        "freed_bytes": advice.freed_bytes,
        "prefill_gain": advice.prefill_gain,
        "decode_gain": advice.decode_gain,
    })
}

pub fn to_json(model: &Model, plan: &Plan, predicted: Prediction) -> Value {
    let tensors = placed(plan).map(|(tensor, device)| {
        json!({
            "name": tensor.name,
            "role": tensor.role.name(),
            "tier": device.tier,
            "label": device.to_string(),
            "format": tensor.format.name(),
            "bytes": tensor.bytes(),
        })
    });
    let wire = plan.hardware().wire().map(|wire| plan.hardware().link(wire));
    json!({
        "family": model.network().family,
        "parameters": model.network().program.parameters(),
        "context": plan.limits().context,
        "batch_rows": plan.limits().batch_rows,
        "cached_expert_share": notes::gpu::cached_share(plan, plan.devices()),
        "assumed_hit_rate": notes::gpu::assumed_hit_rate(plan, plan.devices()),
        "streams_experts": plan.devices().any(|id| plan.expert_cache(id).ring_slots > 0),
        "split": plan.split().map(|split| split.kind().to_string()),
        "wire": wire.map(|link| json!({ "latency_s": link.latency_s, "bytes_per_s": link.bytes_per_s })),
        "tensors": tensors.collect::<Value>(),
        "tiers": tiers(plan),
        "predicted": speeds(predicted),
    })
}
