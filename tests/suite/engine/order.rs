//! Tests the order and the overlap of the executor's jobs, with mock devices that wait for one another.

use std::thread;

use offload::engine::{Engine, EngineError, Input, Logits};
use offload_backends::BackendError;
use offload_kernels::{PAGE_TOKENS, Phase};
use offload_placement::{CacheId, KvPool, Limits, Op, Plan, Port, Program};
use proptest::prelude::*;

use super::mocks::{BackendCall, CallEvent, MockKind, MockMachine};
use crate::{
    ops::{case::GraphCase, naive::uniform},
    support::{
        rig::{CpuRig, logits},
        seeded::seeded,
    },
};

const KINDS: [MockKind; 2] = [MockKind::Queued, MockKind::Blocking];
const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];
const VOCABULARY: usize = 8;

/// A graph of an embedding, an addition for each pair of earlier nodes, and a last node that keeps the rows for logits.
/// Each batch has one row.
fn sums(pairs: &[[usize; 2]]) -> CpuRig {
    let mut case = GraphCase::new();
    let mut values = vec![case.input(VOCABULARY, |rng| uniform(VOCABULARY, rng)).0];
    for pair in pairs {
        values.push(case.push(Op::Add { scale: 0.5 }, &pair.map(|node| values[node])));
    }
    let wanted = case.push(Op::KeepWanted, &[values[pairs.len()]]);
    case.program.add_output(Port::Logits, wanted);
    CpuRig::of_case(&case, Limits { batch_rows: 1, ..Limits::new(64) })
}

/// A model of this many nodes, each of which needs the one before.
fn chain(nodes: usize) -> CpuRig {
    sums(&Vec::from_iter((0..nodes - 2).map(|node| [node; 2])))
}

/// A layer whose experts are split: nodes 1 and 2 both need node 0, and node 3 joins them.
fn fork_and_join() -> CpuRig {
    sums(&[[0, 0], [0, 0], [1, 2]])
}

fn step(engine: &mut Engine, phase: Phase, tokens: usize) -> Result<(), EngineError> {
    let input = Input { sequence: engine.create_sequence(), tokens: &vec![1; tokens], phase, logits: Logits::All };
    engine.step(&[input], |_| {})
}

fn is_on_this_thread(event: &CallEvent) -> bool {
    event.thread == thread::current().id()
}

#[test]
fn a_plan_on_the_host_alone_involves_no_other_thread() {
    for phase in PHASES {
        let mocks = MockMachine { rig: &chain(3), kinds: &KINDS, homes: &[0; 3], depth: 3 };
        let (mut engine, log) = mocks.engine(|_, _| Ok(()));
        step(&mut engine, phase, 5).unwrap();
        assert_eq!(log.events().iter().filter(|event| is_on_this_thread(event)).count(), 3 * 5);
    }
}

#[test]
fn decode_queues_gpu_work_first_then_runs_the_host_and_waits_last() {
    use BackendCall::{Finish, Start};
    let mocks = MockMachine { rig: &fork_and_join(), kinds: &[MockKind::Queued], homes: &[1, 0, 1, 1, 1], depth: 2 };
    let (mut engine, log) = mocks.engine(|_, _| Ok(()));
    step(&mut engine, Phase::Decode, 2).unwrap();

    let events = log.events();
    let calls = events.iter().filter(|event| event.call != BackendCall::End).map(|event| (event.call, event.segment));
    let token = [(Start, 0), (Start, 2), (Finish, 0), (Start, 1), (Finish, 1), (Start, 3), (Finish, 2), (Finish, 3)];
    assert_eq!(Vec::from_iter(calls), token.repeat(2));
    assert!(events.iter().all(is_on_this_thread));
}

#[test]
fn decode_stays_on_the_calling_thread_for_any_number_of_devices() {
    for (devices, kind) in (1..=4).flat_map(|devices| KINDS.map(|kind| (devices, kind))) {
        let homes = Vec::from_iter((1..=devices).flat_map(|device| [device, 0, device]));
        let mocks =
            MockMachine { rig: &chain(homes.len()), kinds: &vec![kind; devices], homes: &homes, depth: devices };
        let (mut engine, log) = mocks.engine(|_, _| Ok(()));
        step(&mut engine, Phase::Decode, 2).unwrap();
        assert_eq!(log.events().iter().filter(|event| is_on_this_thread(event)).count(), 3 * 2 * homes.len());
    }
}

#[test]
fn decode_uses_the_worker_of_a_blocking_device_only_for_segments_that_overlap() {
    let mocks = MockMachine { rig: &fork_and_join(), kinds: &[MockKind::Blocking], homes: &[1, 0, 1, 1, 1], depth: 2 };
    let (mut engine, log) = mocks.engine(|log, event| match (event.call, event.segment) {
        (BackendCall::Finish, 1) => log.wait_until(|other| (other.call, other.segment) == (BackendCall::Finish, 2)),
        (BackendCall::Finish, 2) => log.wait_until(|other| (other.call, other.segment) == (BackendCall::Finish, 1)),
        _ => Ok(()),
    });
    step(&mut engine, Phase::Decode, 1).unwrap();
    assert!(log.events().iter().all(|event| is_on_this_thread(event) == (event.segment != 2)));
}

#[test]
fn prefill_pipelines_a_different_batch_on_every_card() {
    for (cards, kind) in (1..=4).flat_map(|cards| KINDS.map(|kind| (cards, kind))) {
        // The host is the first stage, and has the newest batch.
        let homes = Vec::from_iter(0..=cards);
        let mocks = MockMachine { rig: &chain(cards + 1), kinds: &vec![kind; cards], homes: &homes, depth: cards + 1 };
        for oldest in [0, 3] {
            let batch_of = move |device: usize| oldest + cards - device;
            let (mut engine, log) = mocks.engine(move |log, event| {
                if event.call == BackendCall::Finish && event.batch == batch_of(event.device) {
                    (0..=cards).try_for_each(|device| log.wait_for(BackendCall::Finish, device, batch_of(device)))?;
                }
                Ok(())
            });
            step(&mut engine, Phase::Prefill, 10).unwrap();
            let indices = |call| Vec::from_iter((0..=cards).map(|device| log.index_of(call, device, batch_of(device))));
            let (began, ended) = (indices(BackendCall::Finish), indices(BackendCall::End));
            assert!(began.iter().max() < ended.iter().min(), "{cards} cards, {kind:?}: {began:?} and {ended:?}");
        }
    }
}

/// The last of three stages is held in batch 1 until both others have ended batch 3, which is submitted meanwhile.
#[test]
fn neither_a_long_segment_of_the_host_nor_a_slow_card_leaves_the_others_idle() {
    for (homes, kind) in [[1, 2, 0], [0, 1, 2], [2, 0, 1]].into_iter().flat_map(|homes| KINDS.map(|kind| (homes, kind)))
    {
        let mocks = MockMachine { rig: &chain(3), kinds: &[kind; 2], homes: &homes, depth: 3 };
        let (mut engine, log) = mocks.engine(move |log, event| {
            if (event.call, event.device, event.batch) == (BackendCall::Finish, homes[2], 1) {
                log.wait_for(BackendCall::End, homes[1], 3)?;
            }
            Ok(())
        });
        step(&mut engine, Phase::Prefill, 6).unwrap();
        assert!(
            log.index_of(BackendCall::End, homes[1], 3) < log.index_of(BackendCall::End, homes[2], 1),
            "{homes:?}, {kind:?}"
        );
    }
}

#[test]
fn prefill_on_one_card_queues_the_next_batch_ahead() {
    let mocks = MockMachine { rig: &chain(2), kinds: &[MockKind::Queued], homes: &[1, 1], depth: 2 };
    let (mut engine, log) = mocks.engine(|_, _| Ok(()));
    step(&mut engine, Phase::Prefill, 3).unwrap();
    let events = log.events();
    let calls = events.iter().filter(|event| event.call != BackendCall::End).map(|event| (event.call, event.batch));
    let [start, finish] = [BackendCall::Start, BackendCall::Finish];
    assert_eq!(Vec::from_iter(calls), [(start, 0), (start, 1), (finish, 0), (start, 2), (finish, 1), (finish, 2)]);
}

#[test]
fn a_failure_anywhere_ends_the_step_and_names_the_device() {
    let (rig, homes) = (sums(&[[0, 0], [0, 0], [1, 2], [3, 3]]), [1, 0, 1, 2, 3, 3]);
    for (kind, phase) in KINDS.into_iter().flat_map(|kind| PHASES.map(|phase| (kind, phase))) {
        let mocks = MockMachine { rig: &rig, kinds: &[kind; 3], homes: &homes, depth: 3 };
        let failures = [
            (BackendCall::Start, 0, false),
            (BackendCall::Start, 4, true),
            (BackendCall::Finish, 1, true),
            (BackendCall::End, 5, false),
        ];
        for (segment, (call, batch, panics)) in (0..5).flat_map(|segment| failures.map(|failure| (segment, failure))) {
            let (mut engine, _) = mocks.engine(move |_, event| {
                if (event.call, event.batch, event.segment) != (call, batch, segment) {
                    return Ok(());
                }
                assert!(!panics, "on purpose");
                Err(BackendError::Failed("on purpose".into()))
            });
            let error = step(&mut engine, phase, 6).unwrap_err();
            let (device, cause) = (homes[segment], if panics { "its backend panicked" } else { "on purpose" });
            assert_eq!(error.to_string(), format!("the cpu:{device} tier (worker {device}) failed: {cause}"));
            assert_eq!(step(&mut engine, phase, 1), Err(error));
        }
    }
}

/// The same model, but every layer writes and reads the first one's cache. Its logits then show any change of order.
fn with_one_cache(model: &Program) -> Program {
    let mut program = Program::default();
    for tensor in model.tensors() {
        program.add_tensor(tensor.clone());
    }
    for rope in model.ropes() {
        program.add_rope(rope.clone());
    }
    let shared = program.add_cache(model[CacheId(0)]);
    for node in model.nodes() {
        program.push_with(node.op.clone(), &node.inputs, vec![shared; node.caches.len()]);
    }
    program.add_output(Port::Logits, model.logits());
    program
}

/// Fails unless the calls kept every promise of the trait `Backend`.
fn check_order(plan: &Plan, events: &[CallEvent]) {
    let (segments, frames) = (&plan.schedule().segments, plan.schedule().batches_in_flight);
    let caches_of = |segment: usize| segments[segment].nodes.iter().flat_map(|&node| &plan.program()[node].caches);
    for (index, event) in events.iter().enumerate().filter(|(_, event)| event.call == BackendCall::Start) {
        let has_had = |call: BackendCall, batch: usize, segment: usize| {
            events[..index].iter().any(|other| (other.call, other.batch, other.segment) == (call, batch, segment))
        };
        for &earlier in &segments[event.segment].after {
            let call = if segments[earlier].device.0 == event.device { BackendCall::Start } else { BackendCall::End };
            assert!(has_had(call, event.batch, earlier), "{event:?} came before segment {earlier}");
        }
        for other in 0..segments.len() {
            let shares_a_cache = caches_of(other).any(|cache| caches_of(event.segment).any(|own| own == cache));
            assert!(
                event.batch == 0 || !shares_a_cache || has_had(BackendCall::Start, event.batch - 1, other),
                "{event:?}"
            );
            assert!(
                event.batch < frames || has_had(BackendCall::End, event.batch - frames, other),
                "{event:?} had no frame"
            );
        }
    }
    for device in plan.devices() {
        let jobs = |call: BackendCall| {
            let own = events.iter().filter(|event| (event.call, event.device) == (call, device.0));
            Vec::from_iter(own.map(|event| (event.batch, event.segment)))
        };
        assert_eq!(jobs(BackendCall::Start), jobs(BackendCall::End));
    }
}

/// A random device for each node, with all nodes that use one cache on the same device.
fn random_homes(program: &Program, devices: usize, rng: &mut fastrand::Rng) -> Vec<usize> {
    let cache_homes = Vec::from_iter(program.caches().iter().map(|_| rng.usize(..devices)));
    let mut home = 0;
    let homes = program.nodes().iter().map(|node| {
        if let Some(cache) = node.caches.first() {
            home = cache_homes[cache.0];
        } else if rng.usize(..3) == 0 {
            home = rng.usize(..devices);
        }
        home
    });
    homes.collect()
}

/// A new batch may be given sliding-window pages that batches in flight still read, in layers that share a KV cache.
#[test]
fn sliding_window_pages_are_reused_safely_with_many_batches_in_flight() {
    let mut rig = CpuRig::new("gemma4");
    rig.limits = Limits { batch_rows: PAGE_TOKENS, saved_states: 0, logit_rows: PAGE_TOKENS, ..Limits::new(4096) };
    let program = &rig.network.program;
    assert!(program.nodes().iter().flat_map(|node| &node.caches).count() > program.caches().len());
    let tokens = rig.tokens(20 * PAGE_TOKENS, 0);
    let expected = logits(&mut rig.engine(), &tokens, Phase::Prefill, tokens.len());

    let homes = random_homes(program, 3, &mut fastrand::Rng::with_seed(0));
    let (mut engine, log) = MockMachine { rig: &rig, kinds: &KINDS, homes: &homes, depth: 16 }.engine(|_, _| Ok(()));
    assert!(engine.plan().pages(KvPool::Window) < engine.plan().schedule().batches_in_flight);
    assert!(logits(&mut engine, &tokens, Phase::Prefill, tokens.len()) == expected);
    check_order(engine.plan(), &log.events());
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_split_and_depth_keeps_the_order_and_gives_the_logits_of_the_host_alone(
        kinds in prop::collection::vec(prop::sample::select(&KINDS[..]), 0..=4),
        (fixture, shares_a_cache) in prop::sample::select(&[("granitemoe", true), ("ling", false), ("gpt_oss", false)][..]),
        phase in prop::sample::select(&[Phase::Prefill, Phase::Prefill, Phase::Decode][..]),
        depth in 1..=5usize,
        batch_rows in 3..10usize,
        seed: u64,
    ) {
        let mut rig = CpuRig::new(fixture);
        rig.limits.batch_rows = batch_rows;
        if shares_a_cache {
            rig.network.program = with_one_cache(&rig.network.program);
        }
        let tokens = rig.tokens(7 * batch_rows, seed);
        let expected = logits(&mut rig.engine(), &tokens, phase, tokens.len());

        let homes = random_homes(&rig.network.program, 1 + kinds.len(), &mut fastrand::Rng::with_seed(seed));
        let (mut engine, log) = MockMachine { rig: &rig, kinds: &kinds, homes: &homes, depth }.engine(|_, _| Ok(()));
        prop_assert!(logits(&mut engine, &tokens, phase, tokens.len()) == expected);
        check_order(engine.plan(), &log.events());
    }
}
