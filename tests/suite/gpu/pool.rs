//! Tests the VRAM that the expert cache shares with the KV cache and with prefill, and the uploads of experts.

use std::{fs, sync::Arc, sync::mpsc, thread, time::Duration, time::Instant};

use cuda_sim::{CardFault, CardModel};
use offload::{
    DeviceOptions, Machine, Phase,
    engine::{Engine, Input, Logits},
    internals::placement::{
        CachePool, DeviceId, Limits, NodeId, Op, Plan, PoolDemand, Region, TimeCorrections, slot_bytes,
    },
};
use offload_backends::{
    Backend, Job,
    cpu::CpuBackend,
    gpu::{Api, GpuBackend, GpuCounters},
};

use crate::{
    engine::executor::HookedBackend,
    gpu::{
        apis::on_both_apis,
        models::check_step,
        rig::{GPU, GpuFit, GpuRig, ROOMY, asking_for, short_batches},
    },
    support::{
        fixtures::{Fixture, ReferenceLogits, limits},
        rig::CpuRig,
    },
};

on_both_apis!(
    every_kind_of_cache_and_batch_takes_its_room_from_the_experts,
    the_cache_has_the_room_until_the_context_needs_it_and_gets_it_back,
    a_pool_that_is_cut_between_buffers_matches,
    the_next_blocks_experts_cross_early_and_none_crosses_twice,
    short_prompts_give_back_the_room_of_a_long_one,
);

fn pool_of(plan: &Plan) -> CachePool {
    CachePool::of(plan, GPU, plan.hardware().memory(GPU).max_buffer_bytes as usize).unwrap()
}

/// Generates some of the reference's tokens afresh. Returns the cache's hits and the choices.
fn generate(engine: &mut Engine, reference: &ReferenceLogits, tokens: usize) -> [u64; 2] {
    let sequence = engine.create_sequence();
    engine.reset_timings();
    for position in 0..tokens {
        check_step(engine, reference, &[(sequence, position..position + 1, Phase::Decode)]);
    }
    engine.release(sequence).unwrap();
    let stats = engine.timings().tiers()[GPU.0].stats;
    [stats.cache_hits, stats.expert_choices]
}

/// Keys and values, windows, latents, indexers and recurrent states; then batches that grow, and experts that come back.
fn every_kind_of_cache_and_batch_takes_its_room_from_the_experts(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    let mut lenders = 0;
    for name in ["qwen3_moe-mixed", "gpt_oss", "glm_moe_dsa", "qwen4_exp", "nemotron3"] {
        let (network, reference) = (Fixture::named(name).network(), Fixture::named(name).reference());
        let mut engine = rig.engine(&network, &Limits { sequences: 4, batch_rows: 32, ..limits() }, GpuFit::Pooled);
        let pool = pool_of(engine.plan());
        let lent =
            pool.slots_left_by(&PoolDemand::LEAST) - pool.slots_left_by(&PoolDemand::of_full_context(engine.plan()));
        // Slots lie in every cache whose last seven pages have room for one.
        let smallest = pool.slots.iter().map(|slot| slot.span.bytes).min().unwrap();
        let mut paged = pool.regions.iter().filter(|(region, _)| matches!(region, Region::Keys(_) | Region::Values(_)));
        assert_eq!(lent > 0, paged.any(|(_, span)| span.bytes / 8 * 7 >= smallest), "{name}");
        lenders += usize::from(lent > 0);
        // Other sequences take the first six pages, so that this one's lie where the experts were.
        let others = [(); 6].map(|()| (engine.create_sequence(), 0..1, Phase::Decode));
        check_step(&mut engine, &reference, &others);
        let sequence = engine.create_sequence();
        let steps = [(0..1, Phase::Decode), (1..13, Phase::Prefill), (13..62, Phase::Prefill), (62..66, Phase::Decode)];
        for (run, phase) in steps {
            check_step(&mut engine, &reference, &[(sequence, run, phase)]);
        }
        rig.settle();
        check_step(&mut engine, &reference, &[(sequence, 66..67, Phase::Decode)]);
    }
    assert!(lenders >= 2);
    Some(())
}

fn the_cache_has_the_room_until_the_context_needs_it_and_gets_it_back(api: Api) -> Option<()> {
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("qwen3_moe"));
    let (network, reference) = (fixture.network(), fixture.reference());
    let limits = Limits { sequences: 4, batch_rows: 8, ..limits() };
    let plan = rig.plan(&network, &limits, GpuFit::Pooled);
    let (pool, experts) = (pool_of(&plan), 16);
    let full = pool.slots_left_by(&PoolDemand::of_full_context(&plan));
    assert!(pool.slots_left_by(&PoolDemand::LEAST) >= experts && full < experts, "{full} of {}", pool.slots.len());
    let is_all_hits = |[hits, choices]: [u64; 2]| hits == choices;
    let mut engine = rig.load(&network, plan.clone());
    assert!(is_all_hits(generate(&mut engine, &reference, 8)));

    // Each sequence takes a page, and the last one is that of the tokens that are counted.
    let others: Vec<_> = (1..plan.limits().kv_pages()).map(|_| engine.create_sequence()).collect();
    let runs = |run: std::ops::Range<usize>| Vec::from_iter(others.iter().map(|&it| (it, run.clone(), Phase::Decode)));
    check_step(&mut engine, &reference, &runs(0..1));
    assert!(!is_all_hits(generate(&mut engine, &reference, 8)));
    check_step(&mut engine, &reference, &runs(1..2));

    others.iter().for_each(|&sequence| engine.release(sequence).unwrap());
    rig.settle();
    generate(&mut engine, &reference, 1);
    rig.settle();
    assert!(is_all_hits(generate(&mut engine, &reference, 8)));
    Some(())
}

fn a_pool_that_is_cut_between_buffers_matches(api: Api) -> Option<()> {
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("qwen3_moe"));
    let (network, reference, limits) = (fixture.network(), fixture.reference(), short_batches());
    let mut hardware = rig.hardware(&[ROOMY], true);
    let whole = pool_of(&rig.plan(&network, &limits, GpuFit::Pooled)).banks[0] as u64;
    hardware.memory_mut(GPU).max_buffer_bytes = whole / 3;
    let plan = rig.plan_with_cache_on(&network.program, &hardware, &limits, GpuFit::Pooled);
    let banks = pool_of(&plan).banks;
    assert!(banks.len() >= 3 && banks.iter().all(|&bytes| bytes as u64 <= whole / 3), "{banks:?}");
    let mut engine = rig.load(&network, plan);
    let sequence = engine.create_sequence();
    check_step(&mut engine, &reference, &[(sequence, 0..63, Phase::Prefill)]);
    check_step(&mut engine, &reference, &[(sequence, 63..66, Phase::Decode)]);
    Some(())
}

fn the_next_blocks_experts_cross_early_and_none_crosses_twice(api: Api) -> Option<()> {
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("qwen3_moe"));
    let (network, reference) = (fixture.network(), fixture.reference());
    let mut engine = rig.engine(&network, &limits(), GpuFit::Streamed);
    let bytes_in = || rig.cards[0].as_ref().map(|card| card.counters().bytes_in as u64);
    let (sequence, before) = (engine.create_sequence(), bytes_in());
    engine.keep_records();
    check_step(&mut engine, &reference, &[(sequence, 0..50, Phase::Prefill)]);

    let (plan, blocks) = (engine.plan(), engine.plan().cached_blocks(GPU));
    let record_of = |op: Op| {
        let has_it =
            |segment: usize| plan.schedule().segments[segment].nodes.iter().any(|&id| plan.program()[id].op == op);
        *engine.timings().records().iter().find(|record| record.device == GPU && has_it(record.segment)).unwrap()
    };
    let first = record_of(Op::Experts(blocks[0]));
    let nodes = &plan.schedule().segments[first.segment].nodes;
    assert!(nodes.iter().all(|&id| plan.program()[id].unit.layer == Some(0)));
    assert!(first.stats.prefetched_bytes > 0, "{first:?}");

    // Fifty rows choose every expert, so no guess is wrong: what crossed is what was multiplied, each once.
    let (expert, counters) = (slot_bytes(plan.program(), blocks[0]) as u64, rig.machine.gpu_counters(GPU));
    let absent =
        blocks.iter().map(|gated| plan.program()[gated.gate].matrices).sum::<usize>() - pool_of(plan).slots.len();
    let streamed = engine.timings().tiers()[GPU.0].stats.streamed_bytes;
    assert!(streamed > 3 * expert && streamed <= absent as u64 * expert, "{streamed} bytes");
    assert_eq!([counters.streamed_bytes.get(), counters.refill_bytes.get()], [streamed, 0]);
    if let Some((before, after)) = before.zip(bytes_in()) {
        assert_eq!(after - before, streamed);
    }
    Some(())
}

/// The second layer is held back before its first kernel, and its experts arrive all the same.
#[test]
fn copies_for_the_next_layer_reach_the_card_before_that_layer_starts() {
    let Some(rig) = GpuRig::simulated(CardModel::default()) else { return };
    let (host, counters) = (CpuRig::new("qwen3_moe"), Arc::<GpuCounters>::default());
    let plan = Arc::new(rig.plan(&host.network, &limits(), GpuFit::Streamed));
    let is_of_second_layer = |&id: &NodeId| plan.program()[id].unit.layer == Some(1);
    let second = plan.schedule().segments.iter().position(|it| it.nodes.iter().any(is_of_second_layer)).unwrap();
    let ((tell, reached), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let hold = move |job: &Job| {
        if job.segment == second {
            tell.send(()).unwrap();
            released.recv().unwrap_err();
        }
        Ok(())
    };
    let (weights, card) = (host.network.weights.as_ref().unwrap(), Api::Cuda.adapters().unwrap()[0].open().unwrap());
    let cpu = CpuBackend::load(&host.processor, Arc::clone(&plan), DeviceId::HOST, weights).unwrap();
    let gpu =
        GpuBackend::load(card, Arc::clone(&counters), (Arc::clone(&plan), GPU), (weights, &Default::default()), 1);
    let backends: Vec<Box<dyn Backend>> = vec![Box::new(cpu), Box::new(HookedBackend(gpu.unwrap(), hold))];
    let (mut engine, at_load) = (Engine::new(plan, backends).unwrap(), rig.card().counters().bytes_in);
    engine.keep_records();

    let (sequence, reference) = (engine.create_sequence(), Fixture::named("qwen3_moe").reference());
    let arrived = || (rig.card().counters().bytes_in - at_load) as u64;
    let early = thread::scope(|scope| {
        scope.spawn(|| check_step(&mut engine, &reference, &[(sequence, 0..16, Phase::Prefill)]));
        let deadline = Instant::now() + Duration::from_secs(60);
        let is_held = reached.recv_timeout(Duration::from_secs(60)).is_ok();
        while arrived() < counters.streamed_bytes.get() && Instant::now() < deadline {
            thread::yield_now();
        }
        let early = is_held.then(arrived);
        drop(release);
        early
    });
    let records = engine.timings().records().iter().filter(|record| record.segment < second);
    let first_layer: u64 = records.map(|record| record.stats.streamed_bytes).sum();
    assert!(first_layer > 0 && early > Some(first_layer), "{early:?} bytes, {first_layer} of them for the first layer");
}

/// A server may have a few rows of some prompt in every step.
fn short_prompts_give_back_the_room_of_a_long_one(api: Api) -> Option<()> {
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("qwen3_moe"));
    let (network, reference) = (fixture.network(), fixture.reference());
    let (mut hardware, usual) = (rig.hardware(&[ROOMY], true), rig.plan(&network, &limits(), GpuFit::Streamed));
    let times = usual.expert_times(usual.cached_blocks(GPU)[0], GPU, TimeCorrections::NONE);
    hardware.link_mut(GPU).bytes_per_s *= times.bus_s / (4.0 * times.host_row_s);
    hardware[GPU].software = true;
    let plan = rig.plan_with_cache_on(&network.program, &hardware, &limits(), GpuFit::Streamed);
    assert_eq!([1, 50].map(|rows| plan.streams(GPU, rows, TimeCorrections::NONE)), [false, true]);
    let (mut engine, counters) = (rig.load(&network, plan), rig.machine.gpu_counters(GPU));
    let sequence = engine.create_sequence();
    check_step(&mut engine, &reference, &[(sequence, 0..50, Phase::Prefill)]);
    assert_eq!(counters.refills_started.get(), 0);
    check_step(&mut engine, &reference, &[(sequence, 50..51, Phase::Prefill)]);
    assert!(counters.refills_started.get() > 0);
    Some(())
}

#[test]
fn locked_experts_are_copied_directly_and_a_tokens_misses_go_both_ways() {
    for (name, is_refused) in [("qwen3_moe", false), ("longcat_flash", false), ("qwen3_moe", true)] {
        let Some(rig) = GpuRig::simulated(CardModel { locks_files: true, ..CardModel::default() }) else { return };
        if is_refused {
            rig.card().inject(CardFault::LocksRefused);
        }
        let (network, reference) = (Fixture::named(name).network(), Fixture::named(name).reference());
        let mut engine = rig.engine(&network, &limits(), GpuFit::Streamed);
        assert_eq!(engine.plan().locks_experts(GPU), !is_refused);
        assert_eq!(rig.machine.refused_locks().len(), usize::from(is_refused));
        let (sequence, at_load) = (engine.create_sequence(), rig.card().counters().direct_bytes_in);
        check_step(&mut engine, &reference, &[(sequence, 0..30, Phase::Prefill)]);
        assert_eq!(rig.card().counters().direct_bytes_in > at_load, !is_refused, "{name}");

        engine.reset_timings();
        for run in (30..40).map(|position| position..position + 1).chain([40..43, 43..51, 51..60]) {
            check_step(&mut engine, &reference, &[(sequence, run, Phase::Decode)]);
        }
        let [host, gpu] = [DeviceId::HOST, GPU].map(|id| engine.timings().tiers()[id.0].stats);
        assert_eq!(gpu.streamed_bytes, rig.machine.gpu_counters(GPU).fetched_bytes.get());
        assert!((gpu.streamed_bytes > 0) != is_refused && host.bytes_read > 0, "{name}: {gpu:?}");
        drop(engine);
        assert_eq!(rig.card().counters().registered_bytes, 0);
    }
}

/// The plan takes the bus for useless and the host for slow. What is measured depends on the machine; the results do not.
#[test]
fn a_card_that_is_timed_tries_the_bus_whatever_the_estimates_say() {
    let Some(rig) = GpuRig::simulated(CardModel { locks_files: true, ..CardModel::default() }) else { return };
    let (network, reference) = (Fixture::named("qwen3_moe").network(), Fixture::named("qwen3_moe").reference());
    let mut hardware = rig.hardware(&[ROOMY], true);
    (hardware[GPU].software, hardware.link_mut(GPU).bytes_per_s) = (false, 1e-3);
    let plan = rig.plan_with_cache_on(&network.program, &hardware, &short_batches(), GpuFit::Streamed);
    let (mut engine, counters) = (rig.load(&network, plan), rig.machine.gpu_counters(GPU));
    let sequence = engine.create_sequence();
    check_step(&mut engine, &reference, &[(sequence, 0..44, Phase::Prefill)]);
    for position in 44..60 {
        check_step(&mut engine, &reference, &[(sequence, position..position + 1, Phase::Decode)]);
    }
    assert!(counters.streamed_bytes.get() > 0 && counters.fetched_bytes.get() > 0, "{counters:?}");
}

#[test]
fn a_second_run_starts_warm_unless_its_counts_are_gone_damaged_or_foreign() {
    let Some(mut rig) = GpuRig::simulated(CardModel::default()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let options = DeviceOptions { profiles: Some(folder.path().to_owned()), ..asking_for(Api::Cuda) };
    rig.machine = Machine::detect(&options).unwrap();
    let (network, reference) = (Fixture::named("qwen3_moe").network(), Fixture::named("qwen3_moe").reference());
    let first_token = || generate(&mut rig.engine(&network, &limits(), GpuFit::Cached), &reference, 1);
    let cold = first_token();
    assert!(cold[0] < cold[1]);
    assert_eq!(first_token(), [cold[1]; 2]);

    let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let kept: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(kept.as_object().unwrap().keys()), ["offload_experts", "model", "blocks"]);
    let with = |key: &str, value: serde_json::Value| {
        let mut changed = kept.clone();
        changed[key] = value;
        changed.to_string()
    };
    let short = kept["blocks"].as_object().unwrap().keys().map(|name| (name.clone(), [1, 2, 3])).collect();
    let texts = [kept.to_string()[..40].to_owned(), with("offload_experts", 99.into()), with("model", "other".into())];
    for text in texts.into_iter().chain([with("blocks", short)]) {
        fs::write(&path, &text).unwrap();
        assert_eq!(first_token(), cold, "{text}");
    }
    fs::remove_file(&path).unwrap();
    let mut engine = rig.engine(&network, &limits(), GpuFit::Cached);
    let sequence = engine.create_sequence();
    engine.step(&[Input { sequence, tokens: &[5], phase: Phase::Decode, logits: Logits::Last }], |_| {}).unwrap();
    engine.discard_expert_rates();
    drop(engine);
    assert!(!path.exists());
}
