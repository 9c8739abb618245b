//! Tests the disk tier: it gives the same bits as RAM, keeps the budget, and reads no more than it must.

use std::{fs, path::Path};

use offload::{
    Checkpoint, DeviceOptions, KvFormat, Machine, Model, Phase, PlanOptions,
    engine::{DiskStats, Engine, Input, Logits},
    internals::{
        models::Network,
        placement::{DeviceId, Limits, Link, Program, Role, Tier, UPLOADER_BYTES, plan},
    },
};
use offload_backends::gpu::Api;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    gpu::rig::{GpuFit, GpuRig, short_batches},
    support::rig::{LogitBits, logits},
    support::{
        command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
        fixtures::{EXACT, FIXTURES, Fixture, ReferenceLogits, cpu, limits, load, path},
    },
};

const LAYERS: usize = 6;
const EXPERTS: usize = 16;
const WIDTH: usize = 64;
const EXPERT_BYTES: u64 = (3 * 4 * WIDTH * WIDTH) as u64;

/// A model with random weights whose matrices are larger than a sector, which the fixtures' are not. Its layers change
/// the hidden state little, as trained ones do.
fn model(is_routed: bool) -> TempDir {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let config = json!({
        "model_type": if is_routed { "mixtral" } else { "llama" }, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2, "max_position_embeddings": 256, "vocab_size": WIDTH, "tie_word_embeddings": true,
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut shapes = vec![("embed_tokens".to_owned(), vec![WIDTH; 2], 1.0), ("norm".to_owned(), vec![WIDTH], 1.0)];
    for layer in 0..LAYERS {
        let mut add =
            |name: String, shape: &[usize], size| shapes.push((format!("layers.{layer}.{name}"), shape.to_vec(), size));
        ["input", "post_attention"].into_iter().for_each(|norm| add(format!("{norm}_layernorm"), &[WIDTH], 1.0));
        ["q", "k", "v", "o"].into_iter().for_each(|part| add(format!("self_attn.{part}_proj"), &[WIDTH; 2], 0.1));
        if is_routed {
            add("block_sparse_moe.gate".into(), &[EXPERTS, WIDTH], 1.0);
            (0..3 * EXPERTS)
                .for_each(|n| add(format!("block_sparse_moe.experts.{}.w{}", n / 3, n % 3 + 1), &[WIDTH; 2], 0.1));
        } else {
            ["gate", "up", "down"].into_iter().for_each(|part| add(format!("mlp.{part}_proj"), &[WIDTH; 2], 0.1));
        }
    }
    let mut rng = fastrand::Rng::with_seed(0);
    let pool: Vec<f32> = (0..4 * WIDTH * WIDTH).map(|_| 2.0 * rng.f32() - 1.0).collect();
    let pools = [pool.iter().map(|value| 0.1 * value).collect(), pool];
    let tensors = shapes.into_iter().map(|(name, shape, size): (_, _, f32)| {
        let values = &pools[usize::from(size == 1.0)][rng.usize(..3 * WIDTH * WIDTH)..][..shape.iter().product()];
        let view = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape, bytemuck::cast_slice(values));
        (format!("model.{name}.weight"), view.unwrap())
    });
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}

fn network(folder: &TempDir) -> Network {
    Network::build(&Checkpoint::open(folder.path()).unwrap()).unwrap()
}

/// A budget of RAM that lacks this share of the weights.
fn short_of(share: f64, program: &Program, limits: &Limits) -> DeviceOptions {
    let memory = plan(program, Machine::detect(&cpu()).unwrap().hardware(), limits).unwrap().footprint(DeviceId::HOST);
    DeviceOptions { ram: Some(memory.total_bytes() - (share * memory.weight_bytes as f64) as u64), ..cpu() }
}

fn tokens(count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count).map(|_| rng.u32(..WIDTH as u32)).collect()
}

fn both_phases(engine: &mut Engine, tokens: &[u32]) -> [LogitBits; 2] {
    [logits(engine, tokens, Phase::Prefill, 23), logits(engine, tokens, Phase::Decode, 1)]
}

/// What the disk does while `tokens` go through in steps of `chunk`.
fn stats_of(engine: &mut Engine, tokens: &[u32], phase: Phase, chunk: usize) -> DiskStats {
    engine.reset_timings();
    logits(engine, tokens, phase, chunk);
    engine.timings().tiers().iter().find(|totals| totals.tier == Tier::Disk).unwrap().stats.disk
}

/// Pins the tensors that match to disk, and leaves each pool so many slots.
pub fn on_disk(glob: &str, network: &Network, limits: Limits, slots: usize) -> Engine {
    let (machine, limits) =
        (Machine::detect(&cpu()).unwrap(), Limits { pins: vec![format!("{glob}=disk").parse().unwrap()], ..limits });
    let plan = plan(&network.program, machine.hardware(), &limits).unwrap().with_disk_slots(slots.try_into().unwrap());
    machine.load(plan, network.weights.as_ref().unwrap()).unwrap()
}

#[test]
fn every_family_gives_the_same_bits_from_disk_however_few_the_slots() {
    for (fixture, slots) in FIXTURES.iter().zip([1, 2, 5].into_iter().cycle()) {
        let (network, tokens) = (fixture.network(), &fixture.reference().tokens[..26]);
        let mut tensors = network.program.tensors().iter().zip(&network.weights.as_ref().unwrap().0);
        // Matrices that are rewritten at load are in no file.
        if tensors.any(|(tensor, extents)| {
            tensor.rows > 1
                && !tensor.name.contains("_b.")
                && !tensor.name.contains("tid2eid")
                && !extents[0].file.is_on_disk()
        }) {
            continue;
        }
        let mut engine = on_disk("*", &network, limits(), slots);
        assert!(
            both_phases(&mut engine, tokens) == both_phases(&mut load(&network, &cpu(), &limits()), tokens),
            "{}",
            fixture.name
        );
        assert!(
            stats_of(&mut engine, &tokens[..2], Phase::Decode, 1).useful_bytes > 0 || slots > 1,
            "{}",
            fixture.name
        );
    }
}

#[test]
fn a_model_that_does_not_fit_gives_the_same_bits_while_its_context_fills() {
    for is_routed in [true, false] {
        let folder = model(is_routed);
        let (network, tokens) = (network(&folder), tokens(128));
        let mut engine = load(&network, &short_of(0.4, &network.program, &limits()), &limits());
        let (disk, program) = (engine.plan().disk(), engine.plan().program());
        assert_eq!(disk.tensors().all(|tensor| program[tensor].role == Role::Expert), is_routed);
        assert_eq!(disk.pools[0].borrowed_slots > 0, is_routed);
        assert!(both_phases(&mut engine, &tokens) == both_phases(&mut load(&network, &cpu(), &limits()), &tokens));
    }
}

#[test]
fn a_dense_model_reads_each_of_its_layers_on_disk_once_for_a_token() {
    let folder = model(false);
    let network = network(&folder);
    let mut engine = load(&network, &short_of(0.1, &network.program, &limits()), &limits());
    let (disk, program) = (engine.plan().disk(), engine.plan().program());
    assert!((3..LAYERS).contains(&disk.blocks.len()) && disk.blocks.iter().all(|block| block.tensors.len() == 7));
    let bytes: u64 = disk.tensors().map(|tensor| program[tensor].bytes()).sum();
    assert_eq!(stats_of(&mut engine, &tokens(10), Phase::Decode, 1).useful_bytes, 10 * bytes);
}

#[test]
fn a_prompt_reads_each_expert_once_and_leaves_those_of_the_answer() {
    let folder = model(true);
    let mut engine = on_disk("*_exps.*", &network(&folder), limits(), 40);
    let stats = stats_of(&mut engine, &[7; 40], Phase::Decode, 1);
    assert_eq!(stats.choices, 40 * 2 * LAYERS as u64);
    assert_eq!(stats.useful_bytes, (stats.choices - stats.hits) * EXPERT_BYTES);

    let stats = stats_of(&mut engine, &tokens(50), Phase::Prefill, 50);
    let all = (LAYERS * EXPERTS) as u64;
    assert!((all / 2 * EXPERT_BYTES..all * EXPERT_BYTES).contains(&stats.useful_bytes), "{stats:?}");
    let stats = stats_of(&mut engine, &[7; 10], Phase::Decode, 1);
    assert_eq!((stats.hits, stats.useful_bytes), (stats.choices, 0));
}

#[test]
fn the_next_router_names_most_of_what_is_read_before_it_is_needed() {
    let folder = model(true);
    let stats = stats_of(&mut on_disk("*_exps.*", &network(&folder), limits(), 8), &tokens(40), Phase::Decode, 1);
    // Chance would name an eighth, and the first layer has no guesses.
    let needed = stats.useful_bytes / EXPERT_BYTES;
    assert!(2 * stats.guessed > needed, "{} of {needed}", stats.guessed);
}

#[test]
fn a_file_that_shrinks_ends_the_run_with_its_name() {
    let folder = model(true);
    let mut engine = on_disk("*_exps.*", &network(&folder), limits(), 4);
    logits(&mut engine, &[1], Phase::Decode, 1);
    fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap().set_len(100).unwrap();
    let input = Input { sequence: engine.create_sequence(), tokens: &[2], phase: Phase::Decode, logits: Logits::Last };
    let error = engine.step(&[input], |_| panic!("there are no logits")).unwrap_err();
    assert_mentions(&error.to_string(), &["model.safetensors", "shrunk to 100 bytes"]);
}

#[test]
fn vram_ram_and_disk_serve_one_run() {
    for api in [Api::Cuda, Api::Wgpu] {
        let Some(rig) = GpuRig::new(api) else { continue };
        let folder = model(true);
        let (network, limits, tokens) = (network(&folder), short_batches(), tokens(16));
        let mut hardware = rig.plan(&Fixture::named("qwen3").network(), &limits, GpuFit::Resident).hardware().clone();
        let whole: u64 = network.program.tensors().iter().map(|tensor| tensor.bytes()).sum();
        (hardware.memory_mut(DeviceId::HOST).budget_bytes, hardware.memory_mut(DeviceId(1)).budget_bytes) =
            (whole / 3 + UPLOADER_BYTES as u64, whole / 2);
        let plan = plan(&network.program, &hardware, &limits).unwrap();
        assert!(!plan.expert_cache(DeviceId(1)).slots.is_empty() && plan.disk().blocks[0].lookahead.is_some());

        let mut engine = rig.load(&network, plan);
        let [ours, exact] = [&mut engine, &mut load(&network, &cpu(), &limits)]
            .map(|engine| both_phases(engine, &tokens).concat().concat());
        let [ours, exact] = [ours, exact].map(bytemuck::cast_vec::<u32, f32>);
        let distance = ReferenceLogits { tokens: Vec::new(), logits: exact }.distance(&ours);
        assert!(distance <= EXACT, "{distance}");
        let [_, gpu, disk] = engine.timings().tiers() else { panic!("there are three tiers") };
        assert!(gpu.stats.cache_hits > 0 && disk.stats.cache_hits > 0 && disk.stats.disk.useful_bytes > 0);
    }
}

#[test]
fn the_plan_of_a_large_model_fills_the_budget_and_is_as_fast_as_the_disk() {
    let file = crate::support::fixtures::large_mixture_config(48);
    let command = |flags: &str| offload("plan", file.path(), &format!("--gpu off -t 8 {flags}"));
    let plan = json_of(&mut command("--ram 16G"));
    let is_spilled = |tensor: &Value| tensor["role"] == "expert" || tensor["role"] == "embedding";
    let is_in_place = |tensor: &Value| tensor["tier"] == if is_spilled(tensor) { "disk" } else { "cpu" };
    assert!(plan["tensors"].as_array().unwrap().iter().all(is_in_place));
    assert!((15_800_000_000..16_000_000_000).contains(&plan["tiers"][0]["used_bytes"].as_u64().unwrap()));
    assert_eq!(plan["tiers"][1]["used_bytes"], (48 * 128 * 3 * 768 + 151936) * 2048 * 2_u64);
    assert_eq!((&plan["context"], &plan["batch_rows"]), (&json!(32768), &json!(2048)));
    // A token has 3.6 GB of experts, of which RAM has room for a fifth and serves less than half.
    let disk_bytes = Link::USUAL_DISK.bytes_per_s / plan["predicted"]["decode_tokens_per_s"].as_f64().unwrap();
    assert!((1.8e9..2.9e9).contains(&disk_bytes), "{disk_bytes}");

    let (stdout, stderr) = expect_exit(0, command("--ram 16G").output().unwrap());
    assert_mentions(&(stdout + &stderr), &["disk: 54.6 GiB", "RAM caches", "RAM is short"]);
    assert_eq!(json_of(&mut command("--ram 128G"))["tiers"].as_array().unwrap().len(), 1);
    assert_refused(&mut command("--ram 16G --place *_exps.*=cpu"), 1, &["budget"]);
    assert_refused(&mut command("--place *gate_exps*=cpu --place *up_exps*=disk"), 1, &["need the same tier"]);
    assert_refused(&mut command("--place output.weight=disk"), 1, &["cannot be on disk"]);
    assert_refused(&mut command("--ram 500M"), 1, &["budget"]);
}

#[test]
fn the_report_shows_the_disk_and_quantizing_at_load_points_to_a_file() {
    let folder = model(true);
    let bench =
        |model: &Path, flags: &str| offload("bench", model, &format!("--gpu off -p 8 -n 8 -r 1 --ram 1300KB {flags}"));
    let disk = &json_of(&mut bench(folder.path(), ""))["decode_tiers"][1];
    assert!(disk["tier"] == "disk" && disk["cache_hit_rate"].is_f64() && disk["stalled_s"].is_f64());
    assert!(disk["useful_bytes"].as_u64() > Some(0) && disk["bytes_read"].as_u64() > Some(0));
    assert_mentions(
        &expect_exit(0, bench(folder.path(), "--report").output().unwrap()).1,
        &["RAM cache served", "useful", "waited"],
    );

    assert_refused(&mut bench(folder.path(), "--quantize w8"), 1, &["offload quantize"]);
    let out = folder.path().join("w8.offload");
    json_of(offload("quantize", folder.path(), "--type w8").arg(&out));
    assert_eq!(json_of(&mut bench(&out, ""))["decode_tiers"][1]["tier"], "disk");
    // Rows of w8 are finished between two products, pass by pass.
    let network = Network::build(&Checkpoint::open(&out).unwrap()).unwrap();
    let [ours, exact] = [on_disk("*", &network, limits(), 3), load(&network, &cpu(), &limits())]
        .map(|mut engine| both_phases(&mut engine, &tokens(30)));
    assert!(ours == exact);
}

/// All layers of this model take their experts from tables.
#[test]
fn experts_that_a_table_names_are_read_ahead() {
    let fixture = Fixture::named("deepseek_v4-saved");
    let (network, tokens) = (fixture.network(), fixture.reference().tokens);
    let mut engine = on_disk("*_exps*", &network, limits(), 6);
    assert!(engine.plan().disk().blocks[0].lookahead.unwrap().table.is_some());
    assert!(stats_of(&mut engine, &tokens, Phase::Decode, 1).guessed > 0);
    fixture.check_engine(&mut engine);
}

/// Only their scales are made at load.
#[test]
fn fp8_with_scales_of_another_type_runs_from_disk() {
    for name in ["mistral4-fp8", "glm4_moe-fp8"] {
        let (fixture, machine) = (Fixture::named(name), Machine::detect(&cpu()).unwrap());
        let pins = vec!["*_exps*=disk".parse().unwrap()];
        let options = PlanOptions { pins, kv_format: KvFormat::F32, ..PlanOptions::default() };
        let mut engine = Model::open(path(name)).unwrap().load(&machine, &options).unwrap();
        assert!(engine.plan().disk().has_blocks());
        fixture.check_engine(&mut engine);
    }
}

#[test]
fn a_plan_from_a_configuration_says_that_rewritten_experts_cannot_be_on_disk() {
    let mut command =
        offload("plan", path("deepseek_v4-fp4/config.json"), "--hardware laptop-16g --place *_exps*=disk");
    assert_mentions(&expect_exit(0, command.output().unwrap()).1, &["runs only from a GGUF file", "offload quantize"]);
}
