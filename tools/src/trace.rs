//! Writes timing records in the Chrome trace format, which Perfetto opens.

use std::{ops::Range, path::PathBuf, time::Instant};

use anyhow::Result;
use clap::Args;
use offload::{
    Draft, Phase,
    engine::{Engine, Record, Timings},
    internals::placement::{Plan, Segment},
};
use serde_json::{Value, json};

/// `--trace`.
#[derive(Args)]
pub struct TraceFlag {
    /// Write a trace that Perfetto opens, with a track for each device
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl TraceFlag {
    /// Begins the file for [`write`], if one was asked for.
    pub fn draft(&self) -> Result<Option<Draft>> {
        let begin = |path| Draft::create(path, br#"{"generator": "offload trace""#);
        Ok(self.trace.as_deref().map(begin).transpose()?)
    }
}

/// The roles and the layers of a segment's matrices, as in `attention 3-4`.
fn label(plan: &Plan, segment: &Segment) -> String {
    let program = plan.program();
    let (mut roles, mut layers) = (Vec::new(), Vec::new());
    for node in segment.nodes.iter().map(|&id| &program[id]) {
        for matrix in node.op.tensors().into_iter().filter(|&id| program[id].rows > 1) {
            roles.push(program[matrix].role);
            layers.extend(node.unit.layer);
        }
    }
    roles.dedup();
    let what = match roles[..] {
        [] => "sums",
        [role] => role.name(),
        _ => "layers",
    };
    match layers.iter().min().zip(layers.iter().max()) {
        Some((first, last)) if first < last => format!("{what} {first}-{last}"),
        Some((only, _)) => format!("{what} {only}"),
        None => what.to_owned(),
    }
}

/// A track for each of [`Timings::tiers`].
fn track_names(plan: &Plan) -> Vec<String> {
    let mut names = Vec::new();
    for machine in plan.machines() {
        let hardware = machine.hardware();
        names.extend(hardware.ids().map(|id| format!("{}: {}", hardware.label(id), hardware[id].name)));
        names.extend(machine.disk().is_used().then(|| hardware.disk_label().to_string()));
    }
    names
}

/// One bar on one track of the trace.
struct TraceSlice {
    track: usize,
    time: Range<Instant>,
    predicted_s: f64,
    bytes_read: u64,
}

/// The device's part of a record, and the disk's if it read anything.
fn slices(plan: &Plan, timings: &Timings, record: &Record) -> impl Iterator<Item = TraceSlice> {
    let (Record { start, end, stats, .. }, (device, disk)) = (*record, timings.tiers_of(record));
    let on_device = TraceSlice {
        track: device,
        time: start..end,
        predicted_s: record.predicted_s(plan),
        bytes_read: stats.bytes_read,
    };
    let on_disk = disk.filter(|_| stats.disk.bytes_read > 0).map(|track| TraceSlice {
        track,
        time: start..end.min(start + stats.disk.busy),
        predicted_s: record.predicted_disk_s(plan),
        bytes_read: stats.disk.bytes_read,
    });
    [on_device].into_iter().chain(on_disk)
}

fn naming_event(kind: &str, track: usize, name: &str) -> Value {
    json!({ "ph": "M", "name": kind, "pid": 1, "tid": track + 1, "args": { "name": name } })
}

/// Writes the records that `engine` has kept, with a track for each device and one for the disk.
pub fn write(draft: Option<Draft>, engine: &Engine) -> Result<()> {
    let Some(draft) = draft else { return Ok(()) };
    let plan = engine.plan();
    let tracks = track_names(plan);
    let mut events = vec![naming_event("process_name", 0, "offload")];
    events.extend(tracks.iter().enumerate().map(|(track, name)| naming_event("thread_name", track, name)));

    let labels_of = |plan: &Plan| Vec::from_iter(plan.schedule().segments.iter().map(|segment| label(plan, segment)));
    let labels = Vec::from_iter((0..=plan.hardware().peers().len()).map(|rank| labels_of(plan.of_rank(rank))));
    let mut records: Vec<&Record> = engine.timings().records().iter().collect();
    records.sort_by_key(|record| record.start);
    // In whole nanoseconds. A viewer drops a slice that starts before the last one on its track has ended.
    let mut track_ends = vec![0; tracks.len()];
    for record in &records {
        let phase = if record.load.phase == Phase::Prefill { "prompt" } else { "answer" };
        for TraceSlice { track, time, predicted_s, bytes_read } in slices(plan, engine.timings(), record) {
            let start = (time.start - records[0].start).as_nanos().max(track_ends[track]);
            let end = (time.end - records[0].start).as_nanos().max(start);
            track_ends[track] = end;
            events.push(json!({
                "ph": "X", "pid": 1, "tid": track + 1, "cat": phase,
                "name": format!("{phase}: {}", labels[record.rank][record.segment]),
                "ts": start as f64 / 1e3, "dur": (end - start) as f64 / 1e3,
                "args": { "batch": record.batch, "predicted_us": 1e6 * predicted_s, "bytes_read": bytes_read },
            }));
        }
    }
    let trace = json!({ "generator": "offload trace", "traceEvents": Value::from(events) });
    Ok(draft.finish_with(&format!("{trace}\n"))?)
}
