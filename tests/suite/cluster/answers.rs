//! Tests that a model split between machines, by layers or by experts, answers as it does on one.

use offload::{
    DeviceOptions, Error, KvFormat, Machine, Model, Phase, PlanOptions, Prompt, Speculation,
    engine::{Engine, Input, Logits},
    placement::{PlanError, SplitKind, Tier},
};
use offload_backends::gpu::Api;

use super::ranks::{ThreadCluster, single_threaded};
use crate::{
    engine::generation::{answer_batched, assert_batched_tokens, random_prompt, repetitive, tokens_alone},
    gpu::{
        apis::{adapter, on_both_apis},
        rig::asking_for,
    },
    support::{
        fixtures::{FIXTURES, Fixture, path},
        rig::logits,
        test_model::{TestModel, greedy},
    },
};

on_both_apis!(each_rank_has_its_own_gpu);

/// Models with experts, recurrent states, a sliding window, shared KV caches, n-grams and compressors.
const STATEFUL_FIXTURES: [&str; 7] =
    ["granitemoe", "qwen3_5", "granite4-h", "gpt_oss", "gemma4", "qwen4_exp", "deepseek_v4"];

fn open(name: &str) -> Model {
    Model::open(path(name)).unwrap()
}

/// Batches that do not divide a reference's tokens, and an exact KV cache.
fn options(split: SplitKind) -> PlanOptions {
    let (context, batch_rows, logit_rows) = (Some(256), Some(23), Some(23));
    PlanOptions { context, batch_rows, logit_rows, kv_format: KvFormat::F32, split: Some(split), ..Default::default() }
}

/// `None` if the model cannot be split in this way.
fn load(name: &str, ranks: &ThreadCluster, options: &PlanOptions) -> Option<Engine> {
    match open(name).load(&ranks.machine(), options) {
        Err(Error::Plan(PlanError::NoSplit(_))) => None,
        loaded => Some(loaded.unwrap_or_else(|error| panic!("{name}: {error}"))),
    }
}

/// The fixtures without their GGUF copies, since a split depends only on the graph.
fn families() -> impl Iterator<Item = &'static Fixture> {
    FIXTURES.iter().filter(|fixture| !fixture.name.ends_with(".gguf") || fixture.name.contains("mxfp4"))
}

#[test]
fn a_layer_split_is_bit_identical_to_one_machine_for_every_family() {
    for (index, fixture) in families().enumerate() {
        let (name, options) = (fixture.name, options(SplitKind::Layers));
        let ranks = ThreadCluster::start((0..1 + index % 2).map(|_| open(name)));
        let Some(mut split) = load(name, &ranks, &options) else {
            assert!(open(name).network().program.nodes().iter().all(|node| node.unit.layer < Some(1)), "{name}");
            continue;
        };
        let mut whole = open(name).load(&Machine::detect(&single_threaded()).unwrap(), &options).unwrap();
        assert!(split.plan().stages() > 1);
        let tokens = fixture.reference().tokens;
        for (phase, tokens, chunk) in [(Phase::Prefill, &tokens[..], 128), (Phase::Decode, &tokens[..6], 2)] {
            assert!(logits(&mut split, tokens, phase, chunk) == logits(&mut whole, tokens, phase, chunk), "{name}");
        }
        ranks.end();
    }
}

#[test]
fn an_expert_split_matches_transformers_for_every_mixture() {
    let mut mixtures = 0;
    for (index, fixture) in families().enumerate() {
        let mut options = options(SplitKind::Experts);
        let model = open(fixture.name);
        // Experts that are made at load cannot be on disk.
        if index % 3 == 0 && fixture.name.contains("moe") && !fixture.name.contains('-') {
            options.pins.push("*_exps.weight=disk".parse().unwrap());
        }
        if model.network().program.tensors().iter().all(|tensor| !tensor.name.contains("_exps")) {
            continue;
        }
        let ranks = ThreadCluster::start((0..1 + index % 2).map(|_| open(fixture.name)));
        let mut engine = load(fixture.name, &ranks, &options).unwrap();
        fixture.check_last_rows(&mut engine);
        let mut elsewhere = engine.timings().tiers().iter().filter(|totals| totals.label.rank > Some(0));
        assert!(elsewhere.any(|totals| totals.stats.bytes_read > 0), "{}", fixture.name);
        ranks.end();
        if STATEFUL_FIXTURES.contains(&fixture.name) {
            let ranks = ThreadCluster::start([open(fixture.name)]);
            fixture.check_engine(&mut load(fixture.name, &ranks, &options).unwrap());
        }
        mixtures += 1;
    }
    assert!(mixtures > 40, "{mixtures}");
}

fn each_rank_has_its_own_gpu(api: Api) -> Option<()> {
    adapter(api)?;
    let cases = [("qwen3_5_moe", SplitKind::Layers), ("gemma4", SplitKind::Layers), ("gpt_oss", SplitKind::Experts)];
    for (name, split) in cases {
        let devices = move || adapter(api).map(|_| DeviceOptions { threads: Some(1), ..asking_for(api) }).unwrap();
        let ranks = ThreadCluster::start_on([open(name)], devices);
        let mut engine = load(name, &ranks, &options(split)).unwrap();
        Fixture::named(name).check_last_rows(&mut engine);
        let cards = engine.timings().tiers().iter().filter(|totals| totals.tier == Tier::Gpu && totals.busy_s > 0.0);
        assert_eq!(cards.count(), 2, "{name}");
        ranks.end();
    }
    Some(())
}

#[test]
fn a_layer_split_gives_the_same_tokens_batched_and_from_the_prefix_cache() {
    let plain = STATEFUL_FIXTURES.map(|model| (model, None, Speculation::Auto));
    let drafted = [
        ("qwen3_5_moe-mtp", None, Speculation::Fixed(2)),
        ("gemma4-mtp", Some("gemma4-mtp-assistant"), Speculation::Fixed(2)),
        ("deepseek_v4-mtp", None, Speculation::Auto),
        ("granitemoe", Some("qwen3_5"), Speculation::Fixed(1)),
    ];
    for (index, (model, draft, speculation)) in plain.into_iter().chain(drafted).enumerate() {
        let prompts: Vec<Prompt> = (0..5).map(|seed| random_prompt(20 + 31 * seed, seed as u64 / 2)).collect();
        let request = repetitive(40, 0.7);
        let expected = tokens_alone(model, &prompts, &request);
        // A cache of one short context cannot hold them all, so requests must wait and be preempted.
        let (context, sequences) = if index % 2 == 0 { (1024, None) } else { (320, Some(1)) };
        let split = Some(SplitKind::Layers);
        let test_model =
            TestModel { draft, speculation, parallel: 5, context, sequences, split, ..TestModel::new(model) };
        let ranks = ThreadCluster::start([test_model.open()]);
        let mut generator = TestModel { devices: ranks.devices.clone(), ..test_model }.load();
        assert_batched_tokens(&mut generator, &prompts, &request, &expected, model);
        ranks.end();
    }
}

#[test]
fn a_layer_split_pipelines_two_groups_of_requests() {
    let test_model = TestModel { parallel: 8, split: Some(SplitKind::Layers), ..TestModel::new("granitemoe") };
    let ranks = ThreadCluster::start([test_model.open()]);
    let mut generator = TestModel { devices: ranks.devices.clone(), ..test_model }.load();
    generator.keep_records();
    answer_batched(&mut generator, &Vec::from_iter((0..8).map(|seed| random_prompt(9, seed))), &greedy(30));
    let rows =
        generator.engine().timings().records().iter().filter(|it| it.rank == 1 && it.load.phase == Phase::Decode);
    let in_halves = rows.filter(|record| record.load.rows == 4).count();
    assert!(in_halves > 30, "{in_halves}");
    ranks.end();
}

#[test]
fn a_layer_split_sends_one_hidden_state_per_token_between_stages() {
    let ranks = ThreadCluster::start([open("granitemoe"), open("granitemoe")]);
    let mut engine = load("granitemoe", &ranks, &options(SplitKind::Layers)).unwrap();
    let (program, cuts) = (engine.plan().program(), engine.plan().stages() as u64 - 1);
    let (row_bytes, sequence) = (4 * program[program.nodes()[0].outputs[0]].width as u64, engine.create_sequence());
    engine.step(&[Input { sequence, tokens: &[7], phase: Phase::Decode, logits: Logits::Last }], |_| {}).unwrap();
    let wire = engine.timings().tiers().iter().find(|totals| totals.tier == Tier::Wire).unwrap();
    // Each message also describes its batch, and the timings of the ranks before.
    let description_bytes = wire.stats.bytes_read - cuts * row_bytes;
    assert!(description_bytes < 90 * cuts * cuts + 60, "{description_bytes}");
    ranks.end();
}
