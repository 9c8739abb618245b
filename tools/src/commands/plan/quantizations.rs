//! Plans a repository's quantizations before any download: whether each fits, and how fast it would run.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use offload::{
    Machine,
    placement::{Plan, Prediction, Tier},
};
use serde_json::{Value, json};

use super::placed;
use crate::{
    flags::PlacementFlags,
    output::{self, clipped, size, wrapped},
};

/// Below this, a forecast would take about as long as the download.
const LARGE_DOWNLOAD_BYTES: u64 = 1 << 30;

/// One quantization of a repository, with its size and its plan.
pub struct QuantizationPlan {
    pub tag: String,
    pub bytes: u64,
    pub plan: Result<Plan>,
}

/// Each tier's share of the weights.
fn tier_shares(plan: &Plan) -> String {
    let mut bytes = BTreeMap::<Tier, u64>::new();
    for (tensor, device) in placed(plan) {
        *bytes.entry(device.tier).or_default() += tensor.bytes();
    }
    let all = bytes.values().sum::<u64>() as f64;
    let shares = bytes.iter().map(|(tier, &bytes)| format!("{tier} {:.0}%", 100.0 * bytes as f64 / all));
    shares.collect::<Vec<_>>().join(", ")
}

pub fn table(quantizations: &[QuantizationPlan], depth: usize) -> String {
    let rows = quantizations.iter().map(|QuantizationPlan { tag, bytes, plan }| {
        let [fit, context, prompt, answer] = plan.as_ref().map_or(["no plan", "", "", ""].map(str::to_owned), |plan| {
            let Prediction { prefill_tokens_per_s: prompt, decode_tokens_per_s: answer } = plan.predict(depth);
            [tier_shares(plan), plan.limits().context.to_string(), format!("{prompt:.0}"), format!("{answer:.1}")]
        });
        [clipped(tag, 16), fit, size(*bytes), context, prompt, answer]
    });
    let mut text = output::table(["tag", "weights on", "size", "context", "prompt", "answer"], 2, rows);
    text += &format!("\nspeeds are in tok/s, predicted at depth {depth}");
    for QuantizationPlan { tag, plan, .. } in quantizations {
        if let Err(error) = plan {
            text += &format!("\n{}", wrapped(&format!("{tag}: {error}")));
        }
    }
    text
}

pub fn json(quantizations: &[QuantizationPlan], depth: usize) -> Value {
    let each = quantizations.iter().map(|QuantizationPlan { tag, bytes, plan }| {
        json!({
            "tag": tag,
            "bytes": bytes,
            "context": plan.as_ref().ok().map(|plan| plan.limits().context),
            "tiers": plan.as_ref().ok().map(super::json::tiers),
            "predicted": plan.as_ref().ok().map(|plan| super::json::speeds(plan.predict(depth))),
            "error": plan.as_ref().err().map(ToString::to_string),
        })
    });
    each.collect()
}

/// Predicts a model's placement and speed before a large download, while the user can still call it off.
pub fn forecast(name: &Path, placement: &PlacementFlags) {
    // The download itself reports a hub that fails.
    let Ok(bytes @ LARGE_DOWNLOAD_BYTES..) = offload::download_bytes(name) else { return };
    let plan = || -> Result<Plan> {
        let (model, _) = placement.model(offload::outline(name)?, None, None)?;
        let mut machine = Machine::detect(&placement.devices.options())?;
        placement.probe(&mut machine, &model)?;
        Ok(model.plan(machine.hardware(), &placement.options())?)
    };
    let outlook = match plan() {
        Ok(plan) => {
            let Prediction { prefill_tokens_per_s: prompt, decode_tokens_per_s: answer } = plan.predict(0);
            format!("Weights on {}; predicted: prompt {prompt:.0} tok/s, answer {answer:.1} tok/s.", tier_shares(&plan))
        }
        Err(error) => format!("It may not run: {error}"),
    };
    output::tell(wrapped(&format!("{} to download. {outlook} Ctrl-C stops it, and it resumes later.", size(bytes))));
}
