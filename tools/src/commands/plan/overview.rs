//! The overview of a plan that both the terminal and the web page show.

use std::collections::BTreeSet;

use offload::{
    Advice, Change, Model,
    internals::placement::{BatchLoad, Label, Plan, RateOrigin, Tier},
};

use super::layers::{self, LayerLocation};
use crate::{notes, output::size};

/// The parts of a budget, in the order of [`BudgetUse::parts`].
pub const USES: [&str; 5] = ["weights", "KV", "cache", "scratch", "free"];

/// How one device's memory budget is divided between the [`USES`].
pub struct BudgetUse {
    pub label: Label,
    pub device: String,
    pub parts: [u64; 5],
}

impl BudgetUse {
    pub fn bytes(&self) -> u64 {
        self.parts.iter().sum()
    }

    pub fn summary(&self) -> String {
        format!("{} of {}", size(self.bytes() - self.parts[4]), size(self.bytes()))
    }
}

/// A plan's memory use, map of layers, predicted speeds and advice, ready to be rendered.
pub struct PlanOverview {
    pub name: String,
    pub subtitle: String,
    pub budgets: Vec<BudgetUse>,
    /// For each role, its location in each layer that has it.
    pub layers: Vec<(&'static str, Vec<Option<LayerLocation>>)>,
    pub notes: Vec<String>,
    /// What the speeds are for, and what they rest on.
    pub basis: String,
    /// The phase, its tokens per second, and its bottleneck.
    pub speeds: [(&'static str, f64, String); 2],
    /// For several machines, how the first would do by itself.
    pub alone: Option<String>,
    pub advice: Vec<String>,
}

impl PlanOverview {
    pub fn new(name: String, model: &Model, plan: &Plan, depth: usize, advice: &[Advice]) -> PlanOverview {
        let (family, parameters, limits) =
            (model.network().family, abbreviated(model.network().program.parameters()), plan.limits());
        let devices =
            plan.machines().into_iter().flat_map(|plan| plan.hardware().local_ids().map(move |id| (plan, id)));
        let budgets = devices.map(|(plan, id)| {
            let (device, memory) = (&plan.hardware()[id], plan.footprint(id));
            let free = plan.allowance_bytes(id).saturating_sub(memory.total_bytes());
            let parts = [memory.weight_bytes, memory.kv_bytes, memory.expert_cache_bytes, memory.scratch_bytes, free];
            BudgetUse { label: plan.hardware().label(id), device: device.name.clone(), parts }
        });
        let (predicted, [prefill, decode]) = (plan.predict(depth), BatchLoad::predicted(limits, depth));
        let speed = |name, rate, load| {
            let slowest = plan.bottleneck(&load);
            (name, rate, format!("{}, {} ({:.0}%)", slowest.device, slowest.work, 100.0 * slowest.share))
        };
        PlanOverview {
            name,
            subtitle: format!("{family}, {parameters} parameters, context {}, {} KV", limits.context, limits.kv_format),
            budgets: budgets.collect(),
            layers: layers::locations(plan),
            notes: [
                notes::ranks::description(plan, depth),
                plan.machines().into_iter().flat_map(notes::gpu::description).collect(),
                notes::ranks::of_each(plan, notes::npu::description),
                notes::ranks::of_each(plan, |plan| notes::disk::description(plan, depth)),
                notes::drafter::description(plan, depth),
            ]
            .concat(),
            basis: format!("predicted at depth {depth}, from {} rates", origin(plan).name()),
            speeds: [
                speed("prompt", predicted.prefill_tokens_per_s, prefill),
                speed("answer", predicted.decode_tokens_per_s, decode),
            ],
            alone: None,
            advice: advice.iter().map(in_words).collect(),
        }
    }

    /// The locations that the map of layers shows.
    pub fn legend(&self) -> BTreeSet<LayerLocation> {
        let locations = self.layers.iter().flat_map(|(_, locations)| locations).flatten().copied();
        locations.filter(|location| !matches!(location, LayerLocation::Rank(_))).collect()
    }
}

/// The roughest origin of the rates of the devices in use.
fn origin(plan: &Plan) -> RateOrigin {
    let used = plan.devices().filter(|id| plan.homes().contains(id)).map(|id| plan.hardware()[id].rates.origin);
    used.min_by_key(|&origin| origin as u8).unwrap_or_default()
}

fn abbreviated(count: u64) -> String {
    let unit = [(1e9, "billion"), (1e6, "million")].into_iter().find(|(unit, _)| count as f64 >= *unit);
    unit.map_or(count.to_string(), |(unit, name)| format!("{:.2} {name}", count as f64 / unit))
}

/// What to type, or to buy.
pub fn action(change: Change) -> String {
    match change {
        Change::Kv(format) => format!("--kv {format}"),
        Change::Context(tokens) => format!("--context {tokens}"),
        Change::Quantize(quantization) => format!("--quantize {quantization}"),
        Change::Budget(tier, bytes) => format!("{} of {}", size(bytes), if tier == Tier::Gpu { "VRAM" } else { "RAM" }),
        Change::NoPins => "no --place".into(),
    }
}

fn in_words(advice: &Advice) -> String {
    let gains = [("answers", advice.decode_gain), ("prompts", advice.prefill_gain)].map(|(what, gain)| match gain {
        1.0.. => Some(format!("{what} {:.1}x as fast", 1.0 + gain)),
        0.01.. => Some(format!("{what} {:.0}% faster", 100.0 * gain)),
        ..-0.01 => Some(format!("{what} {:.0}% slower", -100.0 * gain)),
        _ => None,
    });
    let freed = if advice.freed_bytes > 0 { format!(" frees {}", size(advice.freed_bytes)) } else { String::new() };
    format!("{}{freed}: {}", action(advice.change), gains.into_iter().flatten().collect::<Vec<_>>().join(", "))
}
