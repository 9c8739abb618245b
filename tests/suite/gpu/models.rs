//! Tests every small model on a GPU, whole or split with the CPU, against transformers' logits.

use std::ops::Range;

use cuda_sim::CardModel;
use offload::{
    KvFormat, Phase,
    engine::{Engine, Input, Logits, SequenceId},
    internals::{
        models::Network,
        placement::{DeviceId, Limits, Op},
    },
};
use offload_backends::gpu::Api;
use offload_kernels::Format;

use crate::{
    gpu::apis::on_both_apis,
    gpu::rig::{GPU, GpuFit, GpuRig, ROOMY, has_ngrams, short_batches},
    support::fixtures::{EXACT, FIXTURES, Fixture, ReferenceLogits, limits},
};

on_both_apis!(
    every_model_matches_when_resident,
    every_model_matches_with_almost_no_vram,
    every_mixture_matches_with_a_small_cache,
    every_mixture_matches_with_streamed_prompts,
    every_mixture_matches_with_a_pool,
    every_budget_holds_and_matches,
    rounded_kv_caches_stay_close,
    forks_truncations_and_mixed_steps_match,
    recurrent_states_fork_and_go_back,
    layers_that_share_a_cache_match_on_the_wanted_rows_alone,
    rows_that_all_choose_the_same_experts_match,
);

/// The tolerance for tensor cores, which round a prompt's activations to F16. This is two steps of such a number.
const F16_TENSOR_CORES: f32 = 1e-3;

/// Models whose routers so favour two experts that a prompt's misses are worth streaming only from a far slower host.
const SKEWED: [&str; 3] = ["glm4_moe-fp8", "glm4_moe-fp8-block", "glm4_moe_lite-fp8"];

pub fn has_experts(network: &Network) -> bool {
    network.program.nodes().iter().any(|node| matches!(node.op, Op::Experts(_)))
}

/// As `Fixture::check_engine`, but most generated tokens go eight at a time, which a software GPU does far sooner.
fn check_model(engine: &mut Engine, fixture: &Fixture) {
    let reference = fixture.reference();
    let (most, last) = reference.tokens.split_at(reference.tokens.len() - 8);
    let (sequence, mut generated) = (engine.create_sequence(), Vec::new());
    for tokens in most.chunks(8).chain(last.chunks(1)) {
        let input = Input { sequence, tokens, phase: Phase::Decode, logits: Logits::All };
        engine.step(&[input], |row| generated.extend_from_slice(row.values)).unwrap();
    }
    engine.release(sequence).unwrap();
    let distances = [generated, reference.run(engine, Phase::Prefill)].map(|logits| reference.distance(&logits));
    assert!(distances.iter().all(|&distance| distance <= fixture.bar), "{} is off by {distances:?}", fixture.name);
}

/// Every file runs resident on one card.
/// A model's folder and its GGUF differ in no kernel beyond that, so they share the splits.
fn fixtures_for(split: GpuFit, cards: usize) -> impl Iterator<Item = Fixture> {
    let models = FIXTURES.chunk_by(|folder, file| file.name.strip_suffix(".gguf") == Some(folder.name));
    let taken = models.flat_map(move |files| match split {
        GpuFit::Resident if cards == 1 => files,
        GpuFit::Streamed | GpuFit::Pooled => &files[files.len() - 1..],
        GpuFit::Resident | GpuFit::Cached | GpuFit::AlmostNone => &files[..1],
    });
    taken.copied()
}

pub fn check_every_model(rig: &GpuRig, split: GpuFit) {
    let cuda_cards = rig.gpus().filter(|&gpu| rig.machine.hardware()[gpu].name.contains("(cuda:")).count();
    // How a model is divided does not depend on the interfaces, so the three kinds of pair take the models in turns.
    let (first, stride) = if rig.cards.len() > 1 { (cuda_cards, 3) } else { (0, 1) };
    let allocations = || Vec::from_iter(rig.gpus().map(|gpu| rig.machine.gpu_counters(gpu).allocations.get()));
    for mut fixture in fixtures_for(split, rig.cards.len()).skip(first).step_by(stride) {
        let (network, name) = (fixture.network(), fixture.name);
        let cached = matches!(split, GpuFit::Cached | GpuFit::Streamed | GpuFit::Pooled);
        // Cards divide whole layers between them.
        let has_one_layer = network.program.nodes().iter().all(|node| node.unit.layer <= Some(0));
        if cached && !has_experts(&network) || rig.cards.len() > 1 && has_one_layer {
            continue;
        }
        if cuda_cards > 0 && network.program.tensors().iter().any(|tensor| tensor.format == Format::F16) {
            fixture.bar = fixture.bar.max(F16_TENSOR_CORES);
        }
        let limits = if cached || rig.cards.len() > 1 { short_batches() } else { limits() };
        let mut plan = rig.plan(&network, &limits, split);
        // Of several cards, one may have only a block that is skewed.
        if split == GpuFit::Streamed && (SKEWED.contains(&name) || rig.cards.len() > 1) {
            let mut hardware = plan.hardware().clone();
            hardware[DeviceId::HOST].float_ops_per_s /= 100.0;
            hardware[DeviceId::HOST].integer_ops_per_s /= 100.0;
            plan = plan.with_rates_of(&hardware);
        }
        let mut engine = rig.load(&network, plan);
        let at_load = allocations();
        check_model(&mut engine, &fixture);
        assert_eq!(allocations(), at_load, "{name}");

        if split == GpuFit::Pooled {
            // Whether anything is left to the host depends on the sizes of the model's experts.
            assert!(engine.timings().tiers()[GPU.0].stats.cache_hits > 0, "{name}");
            continue;
        }
        // Each device did the part that the split means it to.
        let stats = |device: DeviceId| engine.timings().tiers()[device.0].stats;
        assert_eq!(
            stats(DeviceId::HOST).bytes_read > 0,
            split != GpuFit::Resident || has_ngrams(&network.program),
            "{name}"
        );
        let has_cache = |gpu| !engine.plan().expert_cache(gpu).slots.is_empty();
        assert_eq!(rig.gpus().any(has_cache), cached, "{name}");
        for gpu in rig.gpus() {
            let stats = stats(gpu);
            assert!(stats.bytes_read > 0, "{name}");
            assert_eq!((1..stats.expert_choices).contains(&stats.cache_hits), has_cache(gpu), "{name}: {stats:?}");
            assert_eq!(stats.streamed_bytes > 0, has_cache(gpu) && split == GpuFit::Streamed, "{name}");
        }
    }
}

fn every_model_matches_when_resident(api: Api) -> Option<()> {
    GpuRig::new(api).map(|rig| check_every_model(&rig, GpuFit::Resident))
}

fn every_model_matches_with_almost_no_vram(api: Api) -> Option<()> {
    GpuRig::new(api).map(|rig| check_every_model(&rig, GpuFit::AlmostNone))
}

fn every_mixture_matches_with_a_small_cache(api: Api) -> Option<()> {
    GpuRig::new(api).map(|rig| check_every_model(&rig, GpuFit::Cached))
}

fn every_mixture_matches_with_streamed_prompts(api: Api) -> Option<()> {
    GpuRig::new(api).map(|rig| check_every_model(&rig, GpuFit::Streamed))
}

fn every_mixture_matches_with_a_pool(api: Api) -> Option<()> {
    GpuRig::new(api).map(|rig| check_every_model(&rig, GpuFit::Pooled))
}

/// The models have dense blocks, experts and shortcuts, so these budgets cut them in every kind of place.
fn every_budget_holds_and_matches(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    check_every_budget(&rig, Fixture::named("qwen3_moe-mixed"), 10);
    check_every_budget(&rig, Fixture::named("longcat_flash"), 8);
    Some(())
}

fn check_every_budget(rig: &GpuRig, fixture: Fixture, least_plans: usize) {
    let (network, reference) = (fixture.network(), fixture.reference());
    let limits = Limits { batch_rows: 7, ..limits() };
    let whole = rig.plan(&network, &limits, GpuFit::Resident).footprint(GPU).total_bytes();
    let mut seen = Vec::new();
    for step in 0..=60 {
        let plan = rig.plan_within(&network, &limits, whole * step / 60, true);
        let shape = (plan.homes().to_vec(), plan.expert_cache(GPU).slots.len(), plan.expert_cache(GPU).ring_slots);
        if !seen.contains(&shape) {
            seen.push(shape);
            let mut engine = rig.load(&network, plan);
            let sequence = engine.create_sequence();
            check_step(&mut engine, &reference, &[(sequence, 0..18, Phase::Prefill)]);
            check_step(&mut engine, &reference, &[(sequence, 18..19, Phase::Decode)]);
        }
    }
    assert!(seen.len() >= least_plans, "only {} different plans", seen.len());
}

fn rounded_kv_caches_stay_close(api: Api) -> Option<()> {
    let (rig, mut fixture) = (GpuRig::new(api)?, Fixture::named("qwen3"));
    // The CPU's bars for these formats.
    for (kv_format, bar) in [(KvFormat::F16, 2e-3), (KvFormat::Q8, 3e-2)] {
        let limits = Limits { kv_format, ..limits() };
        fixture.bar = bar;
        check_model(&mut rig.engine(&fixture.network(), &limits, GpuFit::Resident), &fixture);
    }
    Some(())
}

#[test]
fn the_oldest_supported_card_matches_without_bf16_tensor_cores() {
    let Some(rig) = GpuRig::simulated(CardModel { capability: 75, ..CardModel::default() }) else { return };
    let fixture = Fixture::named("llama-bf16");
    check_model(&mut rig.engine(&fixture.network(), &limits(), GpuFit::Resident), &fixture);
}

#[test]
fn kernels_start_early_from_hopper_on() {
    for capability in [89, 90] {
        let Some(rig) = GpuRig::simulated(CardModel { capability, ..CardModel::default() }) else { return };
        let fixture = Fixture::named("llama-bf16");
        check_model(&mut rig.engine(&fixture.network(), &limits(), GpuFit::Resident), &fixture);
        assert_eq!(rig.card().counters().early_launches > 0, capability == 90);
    }
}

/// Appends runs of the reference's tokens to sequences in one step, and fails unless each gives the reference's logits.
#[track_caller]
pub fn check_step(engine: &mut Engine, reference: &ReferenceLogits, runs: &[(SequenceId, Range<usize>, Phase)]) {
    let input = |(sequence, run, phase): &(_, Range<usize>, _)| Input {
        sequence: *sequence,
        tokens: &reference.tokens[run.clone()],
        phase: *phase,
        logits: Logits::All,
    };
    let (inputs, mut logits): (Vec<_>, _) = (runs.iter().map(input).collect(), Vec::new());
    engine.step(&inputs, |row| logits.extend_from_slice(row.values)).unwrap();
    let rows: Vec<&[f32]> = reference.logits.chunks(engine.vocabulary()).collect();
    let expected = runs.iter().flat_map(|(_, run, _)| rows[run.clone()].concat()).collect();
    let distance = ReferenceLogits { tokens: Vec::new(), logits: expected }.distance(&logits);
    assert!(distance <= EXACT, "{runs:?} is off by {distance} of the range");
}

fn forks_truncations_and_mixed_steps_match(api: Api) -> Option<()> {
    use Phase::{Decode, Prefill};
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("qwen3_moe"));
    let (network, reference) = (fixture.network(), fixture.reference());
    for split in [GpuFit::Resident, GpuFit::Streamed, GpuFit::Pooled, GpuFit::AlmostNone] {
        let engine = &mut rig.engine(&network, &Limits { sequences: 4, ..limits() }, split);
        let parent = engine.create_sequence();
        check_step(engine, &reference, &[(parent, 0..70, Prefill)]);

        // Two forks write other tokens over the parent's, in mid-page and from a page's edge, and take them back.
        let [mid_page, at_edge] = [(66, Decode), (64, Prefill)].map(|(kept, phase)| {
            let sequence = engine.fork(parent).unwrap();
            engine.truncate(sequence, kept).unwrap();
            engine.step(&[Input { sequence, tokens: &[9, 8, 7], phase, logits: Logits::None }], |_| {}).unwrap();
            engine.truncate(sequence, kept).unwrap();
            sequence
        });
        let (early, fresh) = (engine.fork(parent).unwrap(), engine.create_sequence());
        engine.truncate(early, 20).unwrap();
        let mixed = [
            (parent, 70..71, Decode),
            (mid_page, 66..67, Decode),
            (early, 20..57, Prefill),
            (fresh, 0..30, Prefill),
            (at_edge, 64..75, Decode),
        ];
        check_step(engine, &reference, &mixed);
        check_step(engine, &reference, &[(fresh, 30..31, Decode), (early, 57..59, Decode), (parent, 71..72, Decode)]);
        check_step(engine, &reference, &[(mid_page, 67..80, Prefill), (parent, 72..80, Prefill)]);
    }
    Some(())
}

fn layers_that_share_a_cache_match_on_the_wanted_rows_alone(api: Api) -> Option<()> {
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("gemma4"));
    for split in [GpuFit::Resident, GpuFit::AlmostNone] {
        fixture.check_last_rows(&mut rig.engine(&fixture.network(), &Limits { sequences: 2, ..limits() }, split));
    }
    Some(())
}

fn recurrent_states_fork_and_go_back(api: Api) -> Option<()> {
    use Phase::{Decode, Prefill};
    let rig = GpuRig::new(api)?;
    let cases = [
        ("qwen3_5", GpuFit::Resident),
        ("ling", GpuFit::Streamed),
        ("nemotron3", GpuFit::Cached),
        ("ling", GpuFit::Pooled),
    ];
    for (name, split) in cases {
        let (fixture, limits) = (Fixture::named(name), Limits { sequences: 4, batch_rows: 17, ..limits() });
        let (engine, reference) = (&mut rig.engine(&fixture.network(), &limits, split), &fixture.reference());
        let parent = engine.create_sequence();
        check_step(engine, reference, &[(parent, 0..40, Prefill)]);
        engine.save_state(parent).unwrap();
        check_step(engine, reference, &[(parent, 40..46, Decode)]);

        // A fork takes other tokens into its state, and then goes back to the one that was saved.
        let (strayed, fresh) = (engine.fork(parent).unwrap(), engine.create_sequence());
        let input = Input { sequence: strayed, tokens: &[9, 8, 7], phase: Decode, logits: Logits::None };
        engine.step(&[input], |_| {}).unwrap();
        assert_eq!(engine.truncate(strayed, 44), Ok(40));
        check_step(engine, reference, &[(parent, 46..47, Decode), (strayed, 40..65, Prefill), (fresh, 0..2, Prefill)]);
        // Two runs of one batch read the same slot. The next batch has as many rows, in one run.
        let twin = engine.fork(parent).unwrap();
        check_step(engine, reference, &[(twin, 47..48, Decode), (parent, 47..48, Decode), (fresh, 2..3, Decode)]);
        check_step(engine, reference, &[(twin, 48..51, Decode)]);
        assert_eq!(engine.truncate(parent, 47), Ok(40));
        check_step(engine, reference, &[(parent, 40..42, Decode), (strayed, 65..66, Decode)]);
    }
    Some(())
}

/// Launches are sized for rows that spread over the experts. Here each expert that is chosen gets all of them.
fn rows_that_all_choose_the_same_experts_match(api: Api) -> Option<()> {
    const ROWS: usize = 300;
    let (rig, fixture) = (GpuRig::new(api)?, Fixture::named("qwen3_moe"));
    let limits = Limits { sequences: ROWS, context: 1, batch_rows: ROWS, logit_rows: ROWS, ..limits() };
    let network = fixture.network();
    let mut engine = rig.load(&network, rig.plan_within(&network, &limits, ROOMY, false));
    let runs = [(); ROWS].map(|()| (engine.create_sequence(), 0..1, Phase::Prefill));
    check_step(&mut engine, &fixture.reference(), &runs);
    Some(())
}
