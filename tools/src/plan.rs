//! `offload plan`: where every tensor would go, and how fast that should be.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use clap::Args;
use offload::{
    Model,
    hub::Want,
    placement::{Plan, Prediction, Tensor, Tier},
};
use serde_json::{Value, json};

use crate::{
    disk_notes,
    flags::{ModelFlags, PlacementFlags},
    gpu_notes, npu_notes,
    output::{self, size},
};

#[derive(Args)]
#[command(mut_arg("model", |model| model.help("A hub id, a folder, a GGUF file or a bare config.json")))]
pub struct ShowPlan {
    #[command(flatten)]
    model: ModelFlags,
    /// Predict with this many tokens already in the context
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: PlacementFlags,
}

impl ShowPlan {
    pub fn execute(&self) -> Result<()> {
        let model = self.model.open(Want::SmallFiles, &self.placement)?;
        let plan = model.plan(self.placement.devices.detect()?.hardware(), &self.placement.options())?;
        self.placement.remark_on_context(&model, &plan);
        let (depth, context) = (self.depth, plan.limits.context);
        anyhow::ensure!(depth <= context, "a depth of {depth} does not fit the context of {context}; raise --context");
        let predicted = plan.predict(depth);
        if self.json {
            return output::print(to_json(&model, &plan, predicted));
        }

        let (family, parameters) = (model.network().family, abbreviated(plan.graph.parameters()));
        let kv_format = plan.limits.kv_format;
        output::print(format_args!("{family}, {parameters} parameters, context {context}, {kv_format} KV cache\n"))?;
        output::print(if self.tensors { tensor_table(&plan) } else { role_table(&plan) })?;
        output::print(format_args!("\n{}\n", memory_table(&plan)))?;
        gpu_notes::description(&plan)
            .into_iter()
            .chain(npu_notes::description(&plan))
            .chain(disk_notes::description(&plan))
            .try_for_each(output::print)?;
        output::print(format_args!(
            "predicted at depth {depth}: prompt {:.1} tok/s, answer {:.1} tok/s",
            predicted.prefill_tokens_per_s, predicted.decode_tokens_per_s
        ))
    }
}

fn abbreviated(count: u64) -> String {
    let unit = [(1e9, "billion"), (1e6, "million")].into_iter().find(|(unit, _)| count as f64 >= *unit);
    unit.map_or(count.to_string(), |(unit, name)| format!("{:.2} {name}", count as f64 / unit))
}

/// In the graph's order. A tensor that two tiers hold is listed for each, with the experts that it has.
fn placed(plan: &Plan) -> impl Iterator<Item = (Tensor, Tier)> {
    let homes = plan.devices().flat_map(|device| plan.tensors_on(device).into_iter().map(move |id| (id, device)));
    let held = homes.map(|(id, device)| (id, plan.hardware[device].tier, plan.matrices_on(device, id).len()));
    let on_disk = plan.disk.tensors().map(|id| (id, Tier::Disk, plan.graph[id].matrices));
    let sorted = held.chain(on_disk).collect::<BTreeSet<_>>().into_iter();
    sorted.map(|(id, tier, matrices)| (Tensor { matrices, ..plan.graph[id].clone() }, tier))
}

fn tensor_table(plan: &Plan) -> String {
    let rows = placed(plan).map(|(tensor, tier)| {
        let sides = [tensor.matrices, tensor.rows].into_iter().filter(|&side| side > 1).chain([tensor.columns]);
        let shape = sides.map(|side| side.to_string()).collect::<Vec<_>>().join("x");
        let role = tensor.role.name().to_owned();
        [tensor.name.clone(), role, tier.to_string(), tensor.format.to_string(), shape, size(tensor.bytes())]
    });
    output::table(["tensor", "role", "tier", "format", "shape", "size"], 4, rows)
}

fn role_table(plan: &Plan) -> String {
    let mut groups: BTreeMap<_, Vec<Tensor>> = BTreeMap::new();
    for (tensor, tier) in placed(plan) {
        groups.entry((tensor.role, tier)).or_default().push(tensor);
    }
    let rows = groups.into_iter().map(|((role, tier), tensors)| {
        let formats = Vec::from_iter(tensors.iter().map(|tensor| tensor.format.name()).collect::<BTreeSet<_>>());
        let bytes = tensors.iter().map(|tensor| tensor.bytes()).sum();
        [role.name().to_owned(), tier.to_string(), formats.join(" "), tensors.len().to_string(), size(bytes)]
    });
    output::table(["role", "tier", "formats", "tensors", "size"], 3, rows)
}

fn memory_table(plan: &Plan) -> String {
    let rows = plan.devices().map(|id| {
        let (device, memory) = (&plan.hardware[id], plan.memory(id));
        let [weights, kv, scratch] = [memory.weight_bytes, memory.kv_bytes, memory.scratch_bytes].map(size);
        let [cache, used] = [memory.expert_cache_bytes, memory.total_bytes()].map(size);
        [device.tier.to_string(), weights, cache, kv, scratch, used, size(device.budget_bytes)]
    });
    output::table(["tier", "weights", "expert cache", "KV cache", "scratch", "used", "budget"], 1, rows)
}

pub fn to_json(model: &Model, plan: &Plan, predicted: Prediction) -> Value {
    let tensors = placed(plan).map(|(tensor, tier)| {
        json!({
            "name": tensor.name,
            "role": tensor.role.name(),
            "tier": tier.name(),
            "format": tensor.format.name(),
            "bytes": tensor.bytes(),
        })
    });
    let tiers = plan.devices().map(|id| {
        let (device, memory) = (&plan.hardware[id], plan.memory(id));
        json!({
            "tier": device.tier.name(),
            "device": device.name,
            "software": device.software,
            "budget_bytes": device.budget_bytes,
            "used_bytes": memory.total_bytes(),
            "weight_bytes": memory.weight_bytes,
            "expert_cache_bytes": memory.expert_cache_bytes,
            "kv_bytes": memory.kv_bytes,
            "scratch_bytes": memory.scratch_bytes,
        })
    });
    json!({
        "family": model.network().family,
        "parameters": plan.graph.parameters(),
        "context": plan.limits.context,
        "batch_rows": plan.limits.batch_rows,
        "cached_expert_share": gpu_notes::cached_share(plan),
        "streams_experts": plan.cache.wave_bytes > 0,
        "tensors": tensors.collect::<Value>(),
        "tiers": tiers.chain(disk_notes::json(plan)).collect::<Value>(),
        "predicted": {
            "prefill_tokens_per_s": predicted.prefill_tokens_per_s,
            "decode_tokens_per_s": predicted.decode_tokens_per_s,
        },
    })
}
