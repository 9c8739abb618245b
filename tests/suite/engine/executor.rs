//! Tests the executor on split plans, with several CPU devices standing in for accelerators.

use std::{
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

use offload::engine::Record;
use offload_backends::{Backend, BackendError, Job, SegmentStats, Ticket};
use offload_kernels::Phase;
use offload_placement::{DeviceId, Node, Op};
use proptest::prelude::*;

use crate::support::{
    rig::{CpuRig, logits},
    seeded::seeded,
};

/// A backend that calls a hook before it finishes each job.
pub struct HookedBackend<B, H>(pub B, pub H);

impl<B: Backend, H: FnMut(&Job) -> Result<(), BackendError> + Send> Backend for HookedBackend<B, H> {
    fn has_queue(&self, phase: Phase) -> bool {
        self.0.has_queue(phase)
    }

    fn start(&mut self, job: Job) -> Result<Ticket, BackendError> {
        self.0.start(job)
    }

    fn finish(&mut self, ticket: Ticket) -> Result<SegmentStats, BackendError> {
        self.1(&ticket.job)?;
        self.0.finish(ticket)
    }
}

/// A hook that makes segment 1 of batch 0 and segment 0 of batch 1 wait for each other, so a step ends only if they
/// overlap.
pub fn rendezvous_hook() -> impl FnMut(&Job) -> Result<(), BackendError> + Clone + Send {
    let meeting = Arc::new((Mutex::new(0), Condvar::new()));
    move |job| {
        if let (0, 1) | (1, 0) = (job.frame.index, job.segment) {
            let (arrivals, arrived) = &*meeting;
            *arrivals.lock().unwrap() += 1;
            arrived.notify_all();
            let wait =
                arrived.wait_timeout_while(arrivals.lock().unwrap(), Duration::from_secs(60), |count| *count < 2);
            assert!(!wait.unwrap().1.timed_out(), "the other worker never started");
        }
        Ok(())
    }
}

/// Whether devices 0 and 1 were ever busy at the same time.
pub fn tiers_overlap(records: &[Record]) -> bool {
    let on = |device| records.iter().filter(move |record| record.device == DeviceId(device));
    on(0).any(|host| on(1).any(|other| host.start < other.end && other.start < host.end))
}

/// A placement with the experts on device 1 and all else on device 0.
pub fn experts_apart(node: &Node) -> usize {
    matches!(node.op, Op::Experts(_)).into()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_split_gives_the_logits_of_one_worker(workers in 2..=3usize, batch_rows in 1..40usize, seed: u64) {
        let (mut rig, mut rng) = (CpuRig::new("qwen3_moe-mixed"), fastrand::Rng::with_seed(seed));
        let tokens = rig.tokens(70, seed);
        let expected = logits(&mut rig.engine(), &tokens, Phase::Prefill, 70);
        rig.limits.batch_rows = batch_rows;
        let mut engine = rig.engine_on(workers, |_| rng.usize(..workers), |_, backend| Box::new(backend));
        prop_assert!(logits(&mut engine, &tokens, Phase::Prefill, 45) == expected);
    }
}

#[test]
fn one_worker_runs_a_step_as_one_segment() {
    let rig = CpuRig::new("granitemoe");
    let mut engine = rig.engine();
    engine.keep_records();
    logits(&mut engine, &rig.tokens(3, 0), Phase::Decode, 1);
    let (records, totals) = (engine.timings().records(), engine.timings().tiers()[0]);
    assert_eq!(records.iter().map(|record| record.segment).collect::<Vec<_>>(), [0; 3]);
    let busy: f64 = records.iter().map(|record| (record.end - record.start).as_secs_f64()).sum();
    assert!((totals.busy_s - busy).abs() < 1e-9 && totals.wait_s >= 0.0 && totals.predicted_s > 0.0);
}

#[test]
fn a_token_reads_only_the_experts_that_it_chooses() {
    let rig = CpuRig::new("granitemoe");
    let mut engine = rig.engine_on(2, experts_apart, |_, backend| Box::new(backend));
    logits(&mut engine, &[1], Phase::Decode, 1);
    // Two layers, two experts each, three matrices of 42 by 19 floats.
    assert_eq!(engine.timings().tiers()[1].stats.bytes_read, 2 * 2 * 3 * 42 * 19 * 4);
}

#[test]
fn attention_overlaps_the_experts_of_the_previous_batch() {
    let mut rig = CpuRig::new("granitemoe");
    rig.limits.batch_rows = 8;
    let meet = rendezvous_hook();
    let mut engine = rig.engine_on(2, experts_apart, |_, backend| Box::new(HookedBackend(backend, meet.clone())));
    engine.keep_records();
    logits(&mut engine, &rig.tokens(16, 0), Phase::Prefill, 16);
    assert!(tiers_overlap(engine.timings().records()));
}
