//! Views of each tier's timing totals.

use offload::{
    engine::{DiskStats, TierTotals},
    placement::Tier,
};
use serde_json::{Value, json};

use crate::output;

fn hit_rate(totals: &TierTotals) -> Option<f64> {
    let stats = totals.stats;
    (stats.expert_choices > 0).then(|| stats.cache_hits as f64 / stats.expert_choices as f64)
}

/// The NPU's milliseconds, by stage.
fn stages(totals: &TierTotals) -> Option<[(&'static str, f64); 5]> {
    let npu = totals.stats.npu;
    (totals.tier == Tier::Npu).then_some([
        ("quantize_pack_ms", npu.quantize_pack_ms),
        ("input_sync_ms", npu.input_sync_ms),
        ("npu_ms", npu.npu_ms),
        ("gather_ms", npu.gather_ms),
        ("total_ms", npu.total_ms),
    ])
}

fn disk(totals: &TierTotals) -> Option<DiskStats> {
    (totals.tier == Tier::Disk).then_some(totals.stats.disk)
}

/// The share of the misses that were read early.
fn guessed_rate(totals: &TierTotals) -> Option<f64> {
    disk(totals)
        .filter(|disk| disk.choices > disk.hits)
        .map(|disk| disk.guessed as f64 / (disk.choices - disk.hits) as f64)
}

fn cache_name(totals: &TierTotals) -> &'static str {
    if totals.tier == Tier::Disk { "RAM cache" } else { "expert cache" }
}

fn label(totals: &TierTotals) -> String {
    format!("{}{}", totals.tier, if totals.software { " (software)" } else { "" })
}

pub fn json(tiers: &[TierTotals]) -> Value {
    let each = tiers.iter().map(|totals| {
        json!({
            "tier": totals.tier.name(),
            "busy_s": totals.busy_s,
            "wait_s": totals.wait_s,
            "predicted_s": totals.predicted_s,
            "bytes_read": totals.stats.bytes_read,
            "bytes_streamed": totals.stats.streamed_bytes,
            "cache_hit_rate": hit_rate(totals),
            "software": totals.software,
            "useful_bytes": disk(totals).map(|disk| disk.useful_bytes),
            "guessed_rate": guessed_rate(totals),
            "stalled_s": disk(totals).map(|disk| disk.stalled.as_secs_f64()),
            "stages": stages(totals).map(Value::from_iter),
        })
    });
    each.collect()
}

/// How long each tier was busy, to end a line with.
pub fn summary(tiers: &[TierTotals]) -> String {
    let busy = tiers.iter().map(|totals| format!("{} {:.2} s", label(totals), totals.busy_s));
    let hits = tiers
        .iter()
        .filter_map(|totals| Some(format!("{} {:.0}% hits", cache_name(totals), 100.0 * hit_rate(totals)?)));
    busy.chain(hits).collect::<Vec<_>>().join(", ")
}

pub fn table(tiers: &[TierTotals]) -> String {
    let rows = tiers.iter().map(|totals| {
        let [busy, waiting, predicted] =
            [totals.busy_s, totals.wait_s, totals.predicted_s].map(|time| format!("{time:.3} s"));
        let bytes = totals.stats.bytes_read;
        let rate = output::size((bytes as f64 / totals.busy_s) as u64) + "/s";
        [label(totals), busy, waiting, predicted, output::size(bytes), rate]
    });
    let mut text = output::table(["tier", "busy", "waiting", "predicted", "read", "while busy"], 1, rows);
    for totals in tiers {
        text.extend(
            hit_rate(totals)
                .map(|rate| format!("\nthe {} served {:.1}% of the choices", cache_name(totals), 100.0 * rate)),
        );
        if let Some(stages) = stages(totals) {
            text += &format!("\nnpu stages: {}", stages.map(|(name, ms)| format!("{name} {ms:.1}")).join(", "));
        }
        text.extend(guessed_rate(totals).map(|rate| format!("\n{:.1}% of the others were read early", 100.0 * rate)));
        if let Some(DiskStats { useful_bytes, stalled, .. }) = disk(totals) {
            let (useful, stalled) = (output::size(useful_bytes), stalled.as_secs_f64());
            text += &format!("\n{useful} from disk were useful, and the cpu waited {stalled:.3} s for them");
        }
        if totals.stats.streamed_bytes > 0 {
            text += &format!("\n{} of experts were streamed", output::size(totals.stats.streamed_bytes));
        }
    }
    text
}
