//! Timing records, one per segment that ran, and their totals for each device beside the cost model's predictions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use offload_backends::{DiskStats, SegmentStats};
use offload_kernels::Phase;
use offload_placement::{BatchLoad, DeviceId, Label, Plan, Tier};

/// The measured time of one segment of one batch.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// The machine that it ran on: 0, unless there are several.
    pub rank: usize,
    /// Where it ran there.
    pub device: DeviceId,
    /// The number of its batch, counted from the engine's first.
    pub batch: usize,
    /// Its index in that machine's plan.
    pub segment: usize,
    /// The phase and the size of its batch.
    pub load: BatchLoad,
    /// When its device took it up.
    pub start: Instant,
    /// When its results were ready.
    pub end: Instant,
    /// What the device reported.
    pub stats: SegmentStats,
}

impl Record {
    /// How long the cost model expects it to take. The wire's record has only the time that no rank held its job.
    pub fn predicted_s(&self, plan: &Plan) -> f64 {
        let plan = plan.of_rank(self.rank);
        let segment = &plan.schedule().segments[self.segment];
        match plan.hardware()[self.device].tier {
            Tier::Wire => plan.crossing_seconds(segment, &self.load),
            _ => plan.segment_seconds(segment, &self.load),
        }
    }

    /// How long the cost model expects it to keep the disk busy.
    pub fn predicted_disk_s(&self, plan: &Plan) -> f64 {
        let plan = plan.of_rank(self.rank);
        plan.disk_seconds(&plan.schedule().segments[self.segment], &self.load)
    }
}

/// A device's total times in one phase, prefill or decode.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PhaseTotals {
    /// Time in its segments.
    pub busy_s: f64,
    /// The rest of the time in steps. A step with rows of both phases is divided as its work was.
    pub wait_s: f64,
    /// What the cost model expected of `busy_s`.
    pub predicted_s: f64,
    /// Weights and KV cache. For the wire, all that has crossed it.
    pub bytes_read: u64,
}

/// A device's total times and statistics, summed over its records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TierTotals {
    /// The device's tier.
    pub tier: Tier,
    /// The tier, with the device's number if there are several.
    pub label: Label,
    /// Whether the device is a software driver or a simulator.
    pub software: bool,
    /// Time in its segments.
    pub busy_s: f64,
    /// The rest of the time in steps.
    pub wait_s: f64,
    /// What the cost model expected of `busy_s`.
    pub predicted_s: f64,
    /// What the device reported.
    pub stats: SegmentStats,
    /// The same for prompt rows, and for generated ones.
    pub phases: [PhaseTotals; 2],
}

impl TierTotals {
    fn new(label: Label, software: bool) -> Self {
        let (stats, phases) = Default::default();
        TierTotals { tier: label.tier, label, software, busy_s: 0.0, wait_s: 0.0, predicted_s: 0.0, stats, phases }
    }

    fn add(&mut self, phase: Phase, busy: Duration, predicted_s: f64, stats: SegmentStats) {
        let part = &mut self.phases[phase as usize];
        part.busy_s += busy.as_secs_f64();
        part.wait_s -= busy.as_secs_f64();
        part.predicted_s += predicted_s;
        part.bytes_read += stats.bytes_read;
        self.busy_s += busy.as_secs_f64();
        self.wait_s -= busy.as_secs_f64();
        self.predicted_s += predicted_s;
        self.stats += stats;
    }
}

/// An engine's total times for each device, and its records if they are kept.
#[derive(Clone, Debug)]
pub struct Timings {
    plan: Arc<Plan>,
    tiers: Vec<TierTotals>,
    /// By rank, where its devices begin among those.
    first_tiers: Vec<usize>,
    records: Option<Vec<Record>>,
    /// The time of the current step's records, by phase.
    in_step: [f64; 2],
}

impl Timings {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
        let (mut tiers, mut first_tiers) = (Vec::new(), vec![0; plan.hardware().peers().len() + 1]);
        for machine in plan.machines() {
            let hardware = machine.hardware();
            first_tiers[if tiers.is_empty() { 0 } else { hardware.rank() }] = tiers.len();
            tiers.extend(hardware.ids().map(|id| TierTotals::new(hardware.label(id), hardware[id].software)));
            tiers.extend(machine.disk().is_used().then(|| TierTotals::new(hardware.disk_label(), false)));
        }
        Timings { tiers, first_tiers, records: None, in_step: [0.0; 2], plan }
    }

    pub(super) fn reset_totals(&mut self) {
        for totals in &mut self.tiers {
            *totals = TierTotals::new(totals.label, totals.software);
        }
    }

    /// The totals of each of the plan's devices, and then the disk's if it is used. Other ranks' follow likewise.
    pub fn tiers(&self) -> &[TierTotals] {
        &self.tiers
    }

    /// The indices in [`Timings::tiers`] of a record's device, and of its machine's disk if that is used.
    pub fn tiers_of(&self, record: &Record) -> (usize, Option<usize>) {
        let (first, machine) = (self.first_tiers[record.rank], self.plan.of_rank(record.rank));
        (first + record.device.0, machine.disk().is_used().then(|| first + machine.devices().count()))
    }

    /// The records since [`Engine::keep_records`](super::Engine::keep_records).
    pub fn records(&self) -> &[Record] {
        self.records.as_deref().unwrap_or_default()
    }

    pub(super) fn keep_records(&mut self) {
        self.records.get_or_insert_default();
    }

    pub(super) fn add_records(&mut self, records: &[Record]) {
        for record in records {
            self.add_to_device(record);
            self.add_to_disk(record);
        }
        if let Some(kept) = &mut self.records {
            kept.extend(records);
        }
    }

    fn add_to_device(&mut self, record: &Record) {
        let (phase, busy) = (record.load.phase, record.end - record.start);
        let stats = SegmentStats { disk: DiskStats::default(), ..record.stats };
        self.in_step[phase as usize] += busy.as_secs_f64();
        let (device, _) = self.tiers_of(record);
        self.tiers[device].add(phase, busy, record.predicted_s(&self.plan), stats);
    }

    fn add_to_disk(&mut self, record: &Record) {
        let (_, Some(index)) = self.tiers_of(record) else { return };
        let disk = record.stats.disk;
        let stats = SegmentStats {
            bytes_read: disk.bytes_read,
            expert_choices: disk.choices,
            cache_hits: disk.hits,
            disk,
            ..SegmentStats::default()
        };
        self.tiers[index].add(record.load.phase, disk.busy, record.predicted_disk_s(&self.plan), stats);
    }

    /// Counts a whole step as waiting; its records take their own time back out. Unless it is of one known
    /// `phase`, they also divide it between the two.
    pub(super) fn add_step(&mut self, seconds: f64, phase: Option<Phase>) {
        if let Some(phase) = phase {
            self.in_step[phase as usize] += seconds;
        }
        let [prefill, decode] = std::mem::take(&mut self.in_step);
        let prefill_s = if prefill > 0.0 { seconds * prefill / (prefill + decode) } else { 0.0 };
        let decode_s = if decode > 0.0 { seconds - prefill_s } else { 0.0 };
        for totals in &mut self.tiers {
            totals.wait_s += seconds;
            totals.phases[Phase::Prefill as usize].wait_s += prefill_s;
            totals.phases[Phase::Decode as usize].wait_s += decode_s;
        }
    }
}
