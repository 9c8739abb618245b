//! Timing records, one per segment that ran, and their totals.

use std::time::Instant;

use offload_backends::SegmentStats;
use offload_kernels::Phase;
use offload_placement::{DeviceId, Plan, Tier};

/// One segment of one batch.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Where it ran.
    pub device: DeviceId,
    /// Its index in the plan.
    pub segment: usize,
    /// Its batch's phase.
    pub phase: Phase,
    /// When its worker took it up.
    pub start: Instant,
    /// When its results were ready.
    pub end: Instant,
    /// What the cost model expected.
    pub predicted_s: f64,
    /// What the device reported.
    pub stats: SegmentStats,
}

/// The sums of one device's records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TierTotals {
    /// The device's tier.
    pub tier: Tier,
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
}

/// Where an engine's time has gone.
#[derive(Clone, Debug)]
pub struct Timings {
    tiers: Vec<TierTotals>,
    records: Option<Vec<Record>>,
}

impl Timings {
    pub(super) fn new(plan: &Plan) -> Self {
        let totals = plan.hardware.devices.iter().map(|device| TierTotals {
            tier: device.tier,
            software: device.software,
            busy_s: 0.0,
            wait_s: 0.0,
            predicted_s: 0.0,
            stats: SegmentStats::default(),
        });
        Timings { tiers: totals.collect(), records: None }
    }

    /// The totals of each of the plan's devices.
    pub fn tiers(&self) -> &[TierTotals] {
        &self.tiers
    }

    /// The records since [`Engine::keep_records`](super::Engine::keep_records).
    pub fn records(&self) -> &[Record] {
        self.records.as_deref().unwrap_or_default()
    }

    pub(super) fn keep_records(&mut self) {
        self.records.get_or_insert_default();
    }

    pub(super) fn add_record(&mut self, record: Record) {
        let (totals, seconds) = (&mut self.tiers[record.device.0], (record.end - record.start).as_secs_f64());
        totals.busy_s += seconds;
        totals.wait_s -= seconds;
        totals.predicted_s += record.predicted_s;
        totals.stats += record.stats;
        if let Some(records) = &mut self.records {
            records.push(record);
        }
    }

    /// Counts a whole step as waiting; its records take their own time back out.
    pub(super) fn add_step(&mut self, seconds: f64) {
        self.tiers.iter_mut().for_each(|totals| totals.wait_s += seconds);
    }
}
