//! Tests decode on a GPU: its submissions and traffic, the expert cache, and the overlap with the CPU.

use std::{sync::Arc, sync::mpsc, time::Duration};

use cuda_sim::{CardFault, CardModel};
use offload::{
    Phase,
    engine::Engine,
    internals::placement::{DeviceId, Limits, Op},
};
use offload_backends::{
    Backend,
    cpu::CpuBackend,
    gpu::{Api, GpuBackend},
};

use crate::{
    engine::executor::{HookedBackend, rendezvous_hook, tiers_overlap},
    gpu::apis::{self, on_both_apis},
    gpu::models::check_step,
    gpu::rig::{GPU, GpuFit, GpuRig, ROOMY},
    support::fixtures::{Fixture, ReferenceLogits, limits},
    support::rig::CpuRig,
};

on_both_apis!(
    a_token_replays_recordings_and_moves_only_vectors,
    a_token_of_every_family_is_as_cheap,
    the_cache_learns_the_experts_in_use,
    hits_run_on_the_gpu_while_misses_run_on_the_cpu,
    the_dense_path_runs_on_the_gpu_while_shortcut_experts_run_on_the_cpu,
    one_chunk_is_on_the_gpu_while_the_last_is_on_the_cpu,
);

/// The model of these tests, and sizes from its `config.json`.
const MODEL: &str = "qwen3_moe";
const LAYERS: u64 = 2;
const HIDDEN: u64 = 32;
const HEAD: u64 = 16;
const EXPERTS: u64 = 8;
const USED: u64 = 3;
const VOCABULARY: u64 = 101;

fn start(rig: &GpuRig, split: GpuFit) -> (Engine, ReferenceLogits) {
    let fixture = Fixture::named(MODEL);
    (rig.engine(&fixture.network(), &limits(), split), fixture.reference())
}

fn a_token_replays_recordings_and_moves_only_vectors(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    let counters = rig.machine.gpu_counters(GPU);
    // In words: the row, that it wants logits, two pages, and its rotation.
    let tables = 4 + 1 + 2 + HEAD;
    // Each block has a padded slot table, and sends its choices, of two words each, and again those that missed.
    let (slots, routing) = (EXPERTS.next_multiple_of(64), 2 * 2 * USED);
    let split = [2 * LAYERS, tables + HIDDEN + LAYERS * (HIDDEN + slots), VOCABULARY + LAYERS * (HIDDEN + routing)];
    let cases = [
        (GpuFit::Resident, [1, tables, VOCABULARY]),
        (GpuFit::Cached, split),
        (GpuFit::Streamed, split),
        (GpuFit::AlmostNone, split),
    ];
    for (split, [submissions, words_in, words_out]) in cases {
        let (mut engine, reference) = start(&rig, split);
        let sequence = engine.create_sequence();
        check_step(&mut engine, &reference, &[(sequence, 0..55, Phase::Prefill)]);
        rig.settle();
        let driver = || rig.cards[0].as_ref().map(|card| card.counters());
        let now = || {
            let moved = [&counters.submissions, &counters.received_bytes, &counters.sent_bytes, &counters.refill_bytes];
            (moved.map(|counter| counter.get()), [&counters.captures, &counters.allocations].map(|made| made.get()))
        };
        // From the very first token, and on into a new page.
        for position in 55..70 {
            let ((before, made), driver_before) = (now(), driver());
            check_step(&mut engine, &reference, &[(sequence, position..position + 1, Phase::Decode)]);
            rig.settle();
            let [submitted, received, sent, refilled] = std::array::from_fn(|index| now().0[index] - before[index]);
            assert!((1..=submissions).contains(&submitted), "{split:?}: {submitted} submissions");
            assert!(received <= 4 * words_in && sent <= 4 * words_out, "{split:?}: {received} bytes in, {sent} out");
            assert_eq!(now().1, made, "{split:?}");

            // The driver saw the same.
            if let Some((before, after)) = driver_before.zip(driver()) {
                assert!((after.bytes_in - before.bytes_in) as u64 <= refilled, "{split:?}");
                let graph_launches = before.graph_launches + submitted as usize;
                let expected =
                    cuda_sim::CardCounters { graph_launches, calls: after.calls, bytes_in: after.bytes_in, ..before };
                assert_eq!(after, expected, "{split:?}");
            }
        }
    }
    Some(())
}

/// Neither a latent cache nor a recurrent state crosses the bus, and shared experts add no submission.
fn a_token_of_every_family_is_as_cheap(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    let counters = rig.machine.gpu_counters(GPU);
    for name in ["deepseek_v3", "longcat_flash", "ling", "qwen3_5_moe", "gpt_oss"] {
        let (network, reference) = (Fixture::named(name).network(), Fixture::named(name).reference());
        let program = &network.program;
        let layers = program.nodes().iter().filter(|node| !node.caches.is_empty()).count() as u64;
        // In words. The tables of a row take under 32, and a block's slot table 64.
        // Only its routers know how many of LongCat's choices have weights to read, so they tell.
        let choices = if name == "longcat_flash" { LAYERS * 2 * USED } else { 0 };
        let resident = [1, 32, VOCABULARY + choices];
        let split = [2 * layers, 32 + HIDDEN + layers * (HIDDEN + 64), VOCABULARY + layers * (HIDDEN + 4 * USED)];
        for (split, most) in [(GpuFit::Resident, resident), (GpuFit::Cached, split)] {
            let mut engine = rig.engine(&network, &limits(), split);
            let sequence = engine.create_sequence();
            let moved =
                || [counters.submissions.get(), counters.received_bytes.get() / 4, counters.sent_bytes.get() / 4];
            let made = || [&counters.captures, &counters.allocations].map(|made| made.get());
            for position in 0..3 {
                let before = (moved(), made());
                check_step(&mut engine, &reference, &[(sequence, position..position + 1, Phase::Decode)]);
                let cost: [u64; 3] = std::array::from_fn(|index| moved()[index] - before.0[index]);
                assert!(
                    cost.iter().zip(most).all(|(cost, most)| (1..=most).contains(cost)),
                    "{name}, {split:?}: {cost:?}"
                );
                assert_eq!(made(), before.1, "{name}, {split:?}");
            }
        }
    }
    Some(())
}

/// Generates the reference's first token afresh, which always chooses the same experts. Returns the cache's hits.
fn repeat_first_token(engine: &mut Engine, reference: &ReferenceLogits) -> u64 {
    let hits = |engine: &Engine| engine.timings().tiers()[GPU.0].stats.cache_hits;
    let (sequence, before) = (engine.create_sequence(), hits(engine));
    check_step(engine, reference, &[(sequence, 0..1, Phase::Decode)]);
    engine.release(sequence).unwrap();
    hits(engine) - before
}

fn the_cache_learns_the_experts_in_use(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    let (mut engine, reference) = start(&rig, GpuFit::Cached);
    let hits = [(); 8].map(|()| {
        rig.settle();
        repeat_first_token(&mut engine, &reference)
    });
    assert!(hits[0] < LAYERS * USED && hits[7] == LAYERS * USED, "{hits:?}");
    // Each expert that was missing came once.
    assert_eq!(rig.machine.gpu_counters(GPU).refills_started.get(), LAYERS * USED - hits[0]);
    Some(())
}

#[test]
fn tokens_go_on_while_a_refill_is_stuck() {
    let Some(rig) = GpuRig::simulated(CardModel::default()) else { return };
    let (mut engine, reference) = start(&rig, GpuFit::Cached);
    let (counters, (report, reports)) = (rig.machine.gpu_counters(GPU), mpsc::channel());
    rig.card().inject(CardFault::CopiesStall(true));
    let (hits, refills) = std::thread::scope(|scope| {
        let (engine, reference) = (&mut engine, &reference);
        scope.spawn(move || report.send([(); 8].map(|()| repeat_first_token(engine, reference))));
        let hits = reports.recv_timeout(Duration::from_secs(60));
        let refills = [&counters.refills_started, &counters.refills_ended].map(|counter| counter.get());
        rig.card().inject(CardFault::CopiesStall(false));
        (hits.expect("no token waits for a refill"), refills)
    });
    assert!(hits == [hits[0]; 8] && refills[0] > 0 && refills[1] == 0, "{hits:?}, {refills:?}");
    rig.settle();
    assert_eq!(repeat_first_token(&mut engine, &reference), LAYERS * USED);
}

/// One thread queues the hits, then runs the misses, and only then waits. So no race decides this.
fn hits_run_on_the_gpu_while_misses_run_on_the_cpu(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    let (mut engine, reference) = start(&rig, GpuFit::Cached);
    engine.keep_records();
    let sequence = engine.create_sequence();
    for position in 0..8 {
        check_step(&mut engine, &reference, &[(sequence, position..position + 1, Phase::Decode)]);
    }
    assert!(tiers_overlap(engine.timings().records()), "{:#?}", engine.timings().records());
    Some(())
}

/// With a cache or without, each layer's experts run beside both dense networks and the attention between them.
fn the_dense_path_runs_on_the_gpu_while_shortcut_experts_run_on_the_cpu(api: Api) -> Option<()> {
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("longcat_flash"));
    let (network, reference) = (fixture.network(), fixture.reference());
    let pinned = Limits { pins: vec!["*_exps.weight=cpu".parse().unwrap()], ..limits() };
    for plan in [rig.plan_within(&network, &pinned, ROOMY, false), rig.plan(&network, &limits(), GpuFit::Cached)] {
        let mut engine = rig.load(&network, plan);
        engine.keep_records();
        let sequence = engine.create_sequence();
        for position in 0..8 {
            check_step(&mut engine, &reference, &[(sequence, position..position + 1, Phase::Decode)]);
        }
        let (plan, records) = (engine.plan(), engine.timings().records());
        let count = |segment: usize, counts: fn(&Op) -> bool| {
            plan.schedule().segments[segment].nodes.iter().filter(|&&id| counts(&plan.program()[id].op)).count()
        };
        let shortcuts = (0..plan.schedule().segments.len()).filter(|&segment| {
            plan.schedule().segments[segment].device == DeviceId::HOST
                && count(segment, |op| matches!(op, Op::Experts(_))) > 0
        });
        assert_eq!(shortcuts.clone().count() as u64, LAYERS);
        for shortcut in shortcuts {
            let dense = shortcut + 1;
            assert_eq!(
                [count(dense, |op| matches!(op, Op::Ffn(_))), count(dense, |op| !op.caches().is_empty())],
                [2, 1]
            );
            let both = records.iter().filter(|record| [shortcut, dense].contains(&record.segment));
            assert!(tiers_overlap(&Vec::from_iter(both.copied())), "{records:#?}");
        }
    }
    Some(())
}

fn one_chunk_is_on_the_gpu_while_the_last_is_on_the_cpu(api: Api) -> Option<()> {
    let (rig, host) = (GpuRig::new(api)?, CpuRig::new("granitemoe"));
    let plan = Arc::new(rig.plan(&host.network, &Limits { batch_rows: 8, ..limits() }, GpuFit::Cached));
    assert_eq!([0, 1].map(|segment| plan.schedule().segments[segment].device), [GPU, DeviceId::HOST]);
    let (weights, meet) = (host.network.weights.as_ref().unwrap(), rendezvous_hook());
    let cpu = CpuBackend::load(&host.processor, Arc::clone(&plan), DeviceId::HOST, weights).unwrap();
    let gpu =
        GpuBackend::load(apis::open(api)?, Arc::default(), (Arc::clone(&plan), GPU), (weights, &Default::default()), 1)
            .unwrap();
    let backends: Vec<Box<dyn Backend>> =
        vec![Box::new(HookedBackend(cpu, meet.clone())), Box::new(HookedBackend(gpu, meet))];
    let mut engine = Engine::new(plan, backends).unwrap();
    engine.keep_records();
    let sequence = engine.create_sequence();
    check_step(&mut engine, &Fixture::named("granitemoe").reference(), &[(sequence, 0..16, Phase::Prefill)]);
    assert!(tiers_overlap(engine.timings().records()));
    Some(())
}
