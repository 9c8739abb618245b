//! Describes what a plan does with the GPUs and their expert caches.

use std::collections::BTreeSet;

use offload::{
    Machine,
    internals::placement::{CachePool, DeviceId, Plan, PoolDemand, Tier},
};

use crate::output::{self, size};

fn cards(plan: &Plan) -> impl Iterator<Item = DeviceId> + Clone {
    plan.hardware().of_tier(Tier::Gpu)
}

/// Says why a device is left out, since the run would otherwise just be slow.
pub fn tell_rejected(machine: &Machine) {
    machine.notes().iter().for_each(output::note);
    for gpu in machine.rejected_gpus() {
        output::note(format_args!(
            "{} ({}) is unused: {}",
            gpu.name,
            gpu.detail,
            gpu.unused_because.unwrap_or_default()
        ));
    }
}

/// Says where a load could not lock what its plan meant to.
pub fn tell_refused_locks(machine: &Machine) {
    machine.refused_locks().iter().for_each(output::note);
}

/// The experts in the blocks that a device caches.
fn cacheable_experts(plan: &Plan, id: DeviceId) -> usize {
    plan.expert_cache(id).slots.keys().map(|&gate| plan.program()[gate].matrices).sum()
}

/// How many of them it has room for.
fn cached_experts(plan: &Plan, id: DeviceId, demand: PoolDemand) -> usize {
    let pool =
        CachePool::of(plan, id, usize::try_from(plan.hardware().memory(id).max_buffer_bytes).unwrap_or(usize::MAX));
    pool.map_or(0, |pool| pool.slots_left_by(&demand)).min(cacheable_experts(plan, id))
}

/// The share of the experts in the blocks that these devices cache which they have room for, at depth 0.
pub fn cached_share(plan: &Plan, devices: impl IntoIterator<Item = DeviceId>) -> Option<f64> {
    let (mut slots, mut experts) = (0, 0);
    for id in devices {
        slots += cached_experts(plan, id, PoolDemand::LEAST);
        experts += cacheable_experts(plan, id);
    }
    (experts > 0).then(|| slots as f64 / experts as f64)
}

/// The share of an answer's choices that these devices' expert caches are taken to serve, as the mean of their blocks.
pub fn assumed_hit_rate(plan: &Plan, devices: impl IntoIterator<Item = DeviceId>) -> Option<f64> {
    let (mut served, mut blocks) = (0.0, 0.0);
    for id in devices {
        let own_blocks = plan.expert_cache(id).slots.len() as f64;
        served += own_blocks * plan.assumed_hit_rate(id).unwrap_or(0.0);
        blocks += own_blocks;
    }
    (blocks > 0.0).then(|| served / blocks)
}

/// Which layers one of several cards works on.
fn layers_on(plan: &Plan, id: DeviceId) -> String {
    let layers: BTreeSet<usize> = plan.nodes_on(id).filter_map(|(_, node)| node.unit.layer).collect();
    match layers.first().zip(layers.last()) {
        Some((first, last)) if first == last => format!("it works on layer {first}"),
        Some((first, last)) if last - first < layers.len() => format!("it works on layers {first} to {last}"),
        Some((first, last)) => format!("it works on {} of the layers from {first} to {last}", layers.len()),
        None if plan.homes().contains(&id) => "it works on no layer".into(),
        None => "it is unused, and holds no memory".into(),
    }
}

/// One card, its expert cache, and whether prompts are streamed to it.
fn card_description(plan: &Plan, id: DeviceId) -> Vec<String> {
    let (device, label, cache) = (&plan.hardware()[id], plan.hardware().label(id), plan.expert_cache(id));
    let caveat = if device.software { ", software, so its speeds are nominal" } else { "" };
    let mut lines = vec![format!("{label}: {}{caveat}", device.name)];
    if label.index.is_some() {
        lines.push(layers_on(plan, id));
    }
    if let Some((share, hit_rate)) = cached_share(plan, [id]).zip(plan.assumed_hit_rate(id)) {
        let (slots, blocks) = (cached_experts(plan, id, PoolDemand::LEAST), cache.slots.len());
        lines.push(format!("it caches {slots} experts, {:.0}% of those in {blocks} blocks", 100.0 * share));
        let fewer = cached_experts(plan, id, PoolDemand::of_full_context(plan));
        if fewer < slots {
            lines.push(format!("the KV cache takes their room as it grows, which leaves {fewer} in a full context"));
        }
        lines.push(format!(
            "the prediction assumes a cache hit rate of {:.0}% for answers at depth 0",
            100.0 * hit_rate
        ));
        if plan.locks_experts(id) {
            lines.push("it locks the experts in RAM if it may, and copies some of each token's misses".into());
        }
    }
    if cache.ring_slots > 0 {
        lines.push(format!("it streams more experts for prompts, in batches of {} tokens", plan.limits().batch_rows));
    } else if plan.disk().tensors().any(|tensor| cache.slots.contains_key(&tensor)) {
        lines.push("it streams no experts for prompts, since that needs all of them in RAM".into());
    }
    lines
}

/// Lines for `plan` about every card.
pub fn description(plan: &Plan) -> Vec<String> {
    cards(plan).flat_map(|id| card_description(plan, id)).collect()
}

/// Why attention is not all on GPUs, unless the user placed tensors.
pub fn attention_left_out(plan: &Plan) -> Option<String> {
    let (hardware, limits) = (plan.hardware(), plan.limits());
    let count = |device| plan.nodes_on(device).filter(|(_, node)| !node.caches.is_empty()).count();
    let (placed, left) = (cards(plan).map(count).sum::<usize>(), count(DeviceId::HOST));
    if cards(plan).count() == 0 || left == 0 || !limits.pins.is_empty() {
        return None;
    }
    let (subject, budgets) =
        if cards(plan).count() == 1 { ("the GPU runs", "its budget") } else { ("the GPUs run", "their budgets") };
    let finding = format!("{subject} {placed} of {} attention blocks", placed + left);
    let is_required = cards(plan).any(|id| hardware[id].required);
    let slower = if placed == 0 && !is_required { ": none fits, or is faster there" } else { "" };
    let sizes: Vec<String> = cards(plan).map(|id| size(hardware.memory(id).budget_bytes)).collect();
    let shares_ram = cards(plan).any(|id| hardware.memory(id).shares_ram);
    let in_ram = if shares_ram { " and what RAM has to spare" } else { "" };
    Some(format!(
        "{finding} within {budgets} of {}{in_ram}{slower}. \
         Each needs {} of KV cache for a context of {}; a smaller --context or --kv takes less",
        sizes.join(" and "),
        size(plan.footprint(DeviceId::HOST).kv_bytes / left as u64),
        limits.context
    ))
}
