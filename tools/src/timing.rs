//! Views of each tier's timing totals.

use offload::engine::TierTotals;
use serde_json::{Value, json};

use crate::output;

pub fn json(tiers: &[TierTotals]) -> Value {
    let each = tiers.iter().map(|totals| {
        json!({
            "tier": totals.tier.name(),
            "busy_s": totals.busy_s,
            "wait_s": totals.wait_s,
            "predicted_s": totals.predicted_s,
            "bytes_read": totals.stats.bytes_read,
        })
    });
    each.collect()
}

/// How long each tier was busy, to end a line with.
pub fn summary(tiers: &[TierTotals]) -> String {
    tiers.iter().map(|totals| format!("{} {:.2} s", totals.tier, totals.busy_s)).collect::<Vec<_>>().join(", ")
}

pub fn table(tiers: &[TierTotals]) -> String {
    let rows = tiers.iter().map(|totals| {
        let [busy, waiting, predicted] =
            [totals.busy_s, totals.wait_s, totals.predicted_s].map(|time| format!("{time:.3} s"));
        let bytes = totals.stats.bytes_read;
        let rate = output::size((bytes as f64 / totals.busy_s) as u64) + "/s";
        [totals.tier.to_string(), busy, waiting, predicted, output::size(bytes), rate]
    });
    output::table(["tier", "busy", "waiting", "predicted", "read", "while busy"], 1, rows)
}
