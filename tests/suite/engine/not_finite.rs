//! Tests that NaN weights, or an overflow of the KV cache, give an error on every device and never wrong tokens.

use std::fs;

use offload::{
    DeviceOptions, Error, Event, KvFormat, Machine, Model, Phase, PlanOptions, Prompt,
    engine::{EngineError, Input, Logits, check_logits},
    quantize::Quantization,
};
use offload_backends::gpu::Api;
use serde_json::json;
use tempfile::TempDir;

use crate::{
    gpu::{
        apis::{self, on_both_apis},
        rig::asking_for,
    },
    support::{
        command::{assert_refused, json_of, offload},
        containers::edit_tensor,
        fixtures::{Fixture, copy, cpu},
        reference_chat::{chat_arguments, reference_chat},
        test_model::{TestModel, answer, greedy},
    },
};

on_both_apis!(a_gpu_lets_nan_reach_the_logits);

const BAD_TOKEN: u32 = 7;

/// The same function as `llama`, but with `larger` of its first attention block scaled up, and `smaller` down.
fn rescaled(larger: &str, smaller: &str) -> TempDir {
    let folder = copy("llama");
    for (matrix, factor) in [(larger, 1e5), (smaller, 1e-5)] {
        let name = format!("model.layers.0.self_attn.{matrix}_proj.weight");
        edit_tensor(folder.path(), &name, |weights| weights.iter_mut().for_each(|weight| *weight *= factor));
    }
    folder
}

/// A fixture with one NaN in this row of a matrix.
fn with_nan(fixture: &str, tensor: &str, row: usize) -> TempDir {
    let folder = copy(fixture);
    let width = Fixture::named(fixture).network().program.tensors()[0].columns;
    edit_tensor(folder.path(), tensor, |weights| weights[row * width + 3] = f32::NAN);
    folder
}

fn with_bad_token(fixture: &str) -> TempDir {
    with_nan(fixture, "model.embed_tokens.weight", BAD_TOKEN as usize)
}

/// Fails unless the last logits are refused in both phases, some tokens after the bad one.
fn assert_noticed(model: &Model, machine: &Machine, kv_format: KvFormat, what: &str) {
    let options = PlanOptions { context: Some(64), kv_format, ..PlanOptions::default() };
    let mut engine = model.load(machine, &options).unwrap();
    for phase in [Phase::Prefill, Phase::Decode] {
        let (sequence, mut checked) = (engine.create_sequence(), Ok(()));
        let input = Input { sequence, tokens: &[20, BAD_TOKEN, 21, 22, 23, 24], phase, logits: Logits::Last };
        engine.step(&[input], |row| checked = check_logits(row.values, kv_format)).unwrap();
        assert_eq!(checked, Err(EngineError::NotFinite(kv_format)), "{what}, {kv_format}, {phase:?}");
        engine.release(sequence).unwrap();
    }
}

fn nan_reaches_the_logits(devices: &DeviceOptions) {
    let machine = Machine::detect(devices).unwrap();
    let open = |folder: &TempDir| Model::open(folder.path()).unwrap();
    for (what, folder) in [
        ("large values", rescaled("v", "o")),
        ("large keys", rescaled("k", "q")),
        ("latent attention", with_bad_token("deepseek_v2")),
        ("a gate", with_nan("llama", "model.layers.1.mlp.gate_proj.weight", 0)),
        ("a router", with_nan("qwen3_moe", "model.layers.0.mlp.gate.weight", 0)),
    ] {
        assert_noticed(&open(&folder), &machine, KvFormat::F16, what);
    }
    let folder = with_bad_token("llama");
    for kv_format in KvFormat::ALL {
        assert_noticed(&open(&folder), &machine, kv_format, "an embedding");
    }
}

fn nan_passes_through_eight_bits(devices: &DeviceOptions) {
    let machine = Machine::detect(devices).unwrap();
    // Vectors are not quantized, so this NaN has to pass through eight-bit activations.
    let folder = with_nan("llama", "model.layers.0.input_layernorm.weight", 0);
    for quantization in [Quantization::Q8_0, Quantization::W8] {
        let mut model = Model::open(folder.path()).unwrap();
        model.quantize(quantization).unwrap();
        assert_noticed(&model, &machine, KvFormat::F16, &format!("a norm before {quantization}"));
    }
}

#[test]
fn the_cpu_lets_nan_reach_the_logits() {
    nan_reaches_the_logits(&cpu());
}

#[test]
fn the_cpu_lets_nan_through_its_eight_bit_activations() {
    nan_passes_through_eight_bits(&cpu());
}

fn a_gpu_lets_nan_reach_the_logits(api: Api) -> Option<()> {
    let adapter = apis::adapter(api)?;
    let devices = DeviceOptions { gpus: vec![adapter.id().parse().unwrap()], ..asking_for(api) };
    nan_reaches_the_logits(&devices);
    nan_passes_through_eight_bits(&devices);
    Some(())
}

#[test]
fn an_f16_kv_overflow_is_reported_and_kv_f32_gives_the_tokens_of_transformers() {
    let folder = rescaled("v", "o");

    let run = |flags: &str| {
        let mut command = offload("run", folder.path(), &format!("--gpu off --temperature 0 -n 24 {flags}"));
        command.args(chat_arguments());
        command
    };
    assert_refused(&mut run(""), 1, &["NaN", "f16 KV cache", "--kv f32"]);
    assert_eq!(json_of(&mut run("--kv f32"))["token_ids"], reference_chat()["token_ids"]);
}

#[test]
fn eval_gives_neither_a_perplexity_nor_logits_that_are_nan() {
    let folder = with_bad_token("llama");
    let [tokens, logits] = ["tokens.json", "logits.npy"].map(|name| folder.path().join(name));
    fs::write(&tokens, json!([20, BAD_TOKEN, 21, 22]).to_string()).unwrap();
    let mut eval = offload("eval", folder.path(), "--gpu off --kv f32 --tokens");
    assert_refused(eval.arg(&tokens).arg("--logits").arg(&logits), 1, &["NaN", "weights are damaged"]);
    assert!(!logits.exists());
}

#[test]
fn an_answer_that_meets_nan_fails_alone_and_is_not_cached() {
    let folder = with_bad_token("mistral");
    let mut generator = TestModel { parallel: 2, ..TestModel::new(folder.path().to_str().unwrap()) }.load();
    let (good, bad) = (Prompt::from_tokens(vec![20, 21, 22]), Prompt::from_tokens(vec![20, 21, BAD_TOKEN, 22]));
    let expected = answer(&mut TestModel::new("mistral").load(), &good, &greedy(1)).token_ids;
    let [spoiled, _] = [&bad, &good].map(|prompt| generator.submit(prompt.clone(), &greedy(1)).unwrap());
    let mut ended = 0;
    let on_event = |id, event: Event<'_>| {
        let Event::Ended(outcome) = event else { return };
        ended += 1;
        if id == spoiled {
            assert!(matches!(outcome, Err(Error::Engine(EngineError::NotFinite(_)))), "{outcome:?}");
        } else {
            assert_eq!(outcome.unwrap().token_ids, expected);
        }
    };
    generator.step(on_event).unwrap();
    assert_eq!(ended, 2);
    assert_eq!(answer(&mut generator, &good, &greedy(1)).token_ids, expected);
}
