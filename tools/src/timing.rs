//! Formats each device's timings as a table, a summary line or JSON.

use offload::{
    engine::{DiskStats, PhaseTotals, TierTotals},
    placement::Tier,
};
use serde_json::{Value, json};

use crate::output;

/// In the order of [`TierTotals::phases`].
pub const PHASES: [&str; 2] = ["prefill", "decode"];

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

/// The share of the RAM cache's misses that were prefetched.
fn guessed_rate(totals: &TierTotals) -> Option<f64> {
    disk(totals)
        .filter(|disk| disk.choices > disk.hits)
        .map(|disk| disk.guessed as f64 / (disk.choices - disk.hits) as f64)
}

fn cache_name(totals: &TierTotals) -> String {
    let cache = if totals.tier == Tier::Disk { "RAM cache" } else { "expert cache" };
    format!("{cache}{}", which_device(totals, "of"))
}

/// Words that name the device, where its tier has several.
fn which_device(totals: &TierTotals, preposition: &str) -> String {
    let number = totals.label.index.or(totals.label.rank);
    number.map_or(String::new(), |_| format!(" {preposition} {}", totals.label))
}

fn label(totals: &TierTotals) -> String {
    format!("{}{}", totals.label, if totals.software { " (software)" } else { "" })
}

pub fn json(tiers: &[TierTotals]) -> Value {
    let each = tiers.iter().map(|totals| {
        let phases = PHASES.into_iter().zip(totals.phases).map(|(name, part)| {
            let PhaseTotals { busy_s, wait_s, predicted_s, bytes_read } = part;
            (name, json!({ "busy_s": busy_s, "wait_s": wait_s, "predicted_s": predicted_s, "bytes_read": bytes_read }))
        });
        json!({
            "tier": totals.tier.name(),
            "label": totals.label.to_string(),
            "rank": totals.label.rank.unwrap_or(0),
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
            "phases": Value::from_iter(phases),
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

/// How much of a wall-clock time the rows of [`table`] account for.
pub fn against_the_clock(tiers: &[TierTotals], wall_s: f64) -> String {
    let steps_s = tiers[0].busy_s + tiers[0].wait_s;
    format!(
        "busy and waiting make {steps_s:.3} s on each tier: {:.1}% of {wall_s:.3} s by the clock",
        100.0 * steps_s / wall_s
    )
}

pub fn table(tiers: &[TierTotals]) -> String {
    let ran = (0..PHASES.len()).filter(|&phase| tiers.iter().any(|totals| totals.phases[phase].busy_s > 0.0));
    let rows = ran.flat_map(|phase| tiers.iter().map(move |totals| (phase, totals))).map(|(phase, totals)| {
        let PhaseTotals { busy_s, wait_s, predicted_s, bytes_read } = totals.phases[phase];
        let [busy, waiting, predicted] = [busy_s, wait_s.max(0.0), predicted_s].map(|time| format!("{time:.3} s"));
        let rate = output::size((bytes_read as f64 / busy_s) as u64) + "/s";
        [PHASES[phase].to_owned(), label(totals), busy, predicted, waiting, output::size(bytes_read), rate]
    });
    let mut text = output::table(["phase", "tier", "busy", "predicted", "waiting", "read", "bandwidth"], 2, rows);
    for totals in tiers {
        if let Some(rate) = hit_rate(totals) {
            text += &format!("\nthe {} served {:.1}% of the choices", cache_name(totals), 100.0 * rate);
        }
        if let Some(stages) = stages(totals) {
            let line = format!("npu stages: {}", stages.map(|(name, ms)| format!("{name} {ms:.1}")).join(", "));
            text += &format!("\n{}", output::wrapped(&line));
        }
        if let Some(rate) = guessed_rate(totals) {
            text += &format!("\n{:.1}% of the others were read early", 100.0 * rate);
        }
        if let Some(DiskStats { useful_bytes, stalled, .. }) = disk(totals) {
            let (useful, stalled) = (output::size(useful_bytes), stalled.as_secs_f64());
            text +=
                &format!("\n{useful} from {} were useful, and the cpu waited {stalled:.3} s for them", totals.label);
        }
        if totals.stats.streamed_bytes > 0 {
            let streamed = output::size(totals.stats.streamed_bytes);
            text += &format!("\n{streamed} of experts were streamed{}", which_device(totals, "to"));
        }
    }
    text
}
