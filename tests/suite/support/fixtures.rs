//! The small random models that `tools/scripts/make_fixtures.py` writes, and their reference logits from transformers.

use std::{
    fs,
    path::{Path, PathBuf},
};

use offload::{
    DeviceOptions, KvFormat, Machine, Phase,
    engine::{Engine, Input, Logits},
    internals::{
        models::Network,
        placement::{Limits, plan},
    },
};
use safetensors::SafeTensors;
use tempfile::TempDir;

use super::{
    checkpoints::network_at,
    json::{config_file, merged, read_json},
};

/// The tolerance for arithmetic in `f32`, as a share of the range of the logits.
pub const EXACT: f32 = 1e-4;
/// Kernels may round the activations to the weights' eight significant bits.
const BF16: f32 = 2e-2;
/// The reference is not rounded. Rounding weights and activations to 8 bits moves transformers itself by 3.6e-2.
const Q8_0: f32 = 4e-2;
/// The reference has the same weights, but products with a block format round their inputs to 8 bits.
const BLOCKS: f32 = 2e-2;

/// A small random model in `tests/fixtures`, with the tolerance of its logits.
#[derive(Clone, Copy, Debug)]
pub struct Fixture {
    /// A folder or a file in `tests/fixtures`.
    pub name: &'static str,
    /// The safetensors folder from which transformers computed the reference logits.
    source: &'static str,
    /// The largest error allowed, as a share of the range of the logits.
    pub bar: f32,
}

/// A safetensors folder, as transformers ran it.
const fn folder(name: &'static str) -> Fixture {
    converted(name, name)
}

/// A file that was converted from the folder `source`.
const fn converted(name: &'static str, source: &'static str) -> Fixture {
    Fixture { name, source, bar: EXACT }
}

pub const FIXTURES: &[Fixture] = &[
    folder("llama"),
    converted("llama.gguf", "llama"),
    Fixture { bar: Q8_0, ..converted("llama-q8_0.gguf", "llama") },
    folder("llama-linear"),
    converted("llama-linear.gguf", "llama-linear"),
    Fixture { bar: BF16, ..folder("llama-bf16") },
    Fixture { bar: BF16, ..converted("llama-bf16.gguf", "llama-bf16") },
    folder("mistral"),
    folder("mixtral"),
    converted("mixtral-00001-of-00002.gguf", "mixtral"),
    folder("granite"),
    converted("granite.gguf", "granite"),
    folder("granitemoe"),
    converted("granitemoe.gguf", "granitemoe"),
    folder("qwen2-window"),
    folder("qwen2-yarn"),
    converted("qwen2-yarn.gguf", "qwen2-yarn"),
    folder("qwen3"),
    converted("qwen3.gguf", "qwen3"),
    folder("qwen3-f16"),
    folder("qwen3_moe"),
    converted("qwen3_moe.gguf", "qwen3_moe"),
    folder("qwen3_moe-mixed"),
    folder("qwen3_5"),
    converted("qwen3_5.gguf", "qwen3_5"),
    folder("qwen3_5_moe"),
    converted("qwen3_5_moe.gguf", "qwen3_5_moe"),
    folder("deepseek_v2"),
    converted("deepseek_v2.gguf", "deepseek_v2"),
    folder("deepseek_v3"),
    converted("deepseek_v3.gguf", "deepseek_v3"),
    folder("deepseek_v32"),
    converted("deepseek_v32.gguf", "deepseek_v32"),
    folder("deepseek_v32-fp8"),
    folder("glm_moe_dsa"),
    converted("glm_moe_dsa.gguf", "glm_moe_dsa"),
    folder("deepseek_v4"),
    converted("deepseek_v4.gguf", "deepseek_v4"),
    folder("deepseek_v4-saved"),
    Fixture { bar: BLOCKS, ..folder("deepseek_v4-fp4") },
    // The converter rounds its FP8 matrices to Q8_0.
    Fixture { bar: Q8_0, ..converted("deepseek_v4-fp4.gguf", "deepseek_v4-fp4") },
    folder("glm5_next"),
    converted("glm5_next.gguf", "glm5_next"),
    folder("glm5_next-fp8"),
    folder("longcat_flash"),
    folder("longcat_flash-fp8"),
    folder("ling"),
    converted("ling.gguf", "ling"),
    folder("ling-unbounded"),
    folder("gpt_oss"),
    converted("gpt_oss.gguf", "gpt_oss"),
    Fixture { bar: BLOCKS, ..folder("gpt_oss-mxfp4") },
    Fixture { bar: BLOCKS, ..converted("gpt_oss-mxfp4.gguf", "gpt_oss-mxfp4") },
    Fixture { bar: BLOCKS, ..converted("bonsai-q1_0.gguf", "bonsai-q1_0") },
    Fixture { bar: BLOCKS, ..converted("bonsai-q2_0.gguf", "bonsai-q2_0") },
    converted("llama2c.bin", "llama2c"),
    folder("granite4"),
    converted("granite4.gguf", "granite4"),
    folder("gemma3"),
    converted("gemma3.gguf", "gemma3"),
    folder("gemma3-vision"),
    folder("gemma4"),
    converted("gemma4.gguf", "gemma4"),
    folder("gemma4-moe"),
    converted("gemma4-moe.gguf", "gemma4-moe"),
    folder("gemma4_unified"),
    converted("gemma4_unified.gguf", "gemma4_unified"),
    folder("qwen3_next"),
    converted("qwen3_next.gguf", "qwen3_next"),
    folder("qwen3_next-fp8"),
    folder("glm4_moe"),
    converted("glm4_moe.gguf", "glm4_moe"),
    folder("glm4_moe-air"),
    converted("glm4_moe-air.gguf", "glm4_moe-air"),
    folder("glm4_moe-fp8"),
    folder("glm4_moe-fp8-block"),
    folder("glm4_moe_lite-fp8"),
    folder("glm4_moe_lite"),
    converted("glm4_moe_lite.gguf", "glm4_moe_lite"),
    folder("minimax_m2"),
    converted("minimax_m2.gguf", "minimax_m2"),
    folder("qwen3_vl"),
    converted("qwen3_vl.gguf", "qwen3_vl"),
    folder("qwen3_vl_moe"),
    converted("qwen3_vl_moe.gguf", "qwen3_vl_moe"),
    folder("qwen3_vl_moe-fp8"),
    folder("step3p5"),
    converted("step3p5.gguf", "step3p5"),
    folder("step3p7"),
    folder("mistral3"),
    converted("mistral3.gguf", "mistral3"),
    folder("ministral3"),
    converted("ministral3.gguf", "ministral3"),
    folder("devstral2"),
    converted("devstral2.gguf", "devstral2"),
    folder("mistral4"),
    converted("mistral4.gguf", "mistral4"),
    folder("mistral4-fp8"),
    folder("mimo_v2_flash"),
    folder("mimo_v2_flash-fp8"),
    folder("mimo_v2-fp8"),
    converted("mimo_v2-fp8.gguf", "mimo_v2-fp8"),
    Fixture { bar: BLOCKS, ..folder("mimo_v2-mxfp4") },
    Fixture { bar: BLOCKS, ..converted("mimo_v2-mxfp4.gguf", "mimo_v2-mxfp4") },
    folder("laguna"),
    converted("laguna.gguf", "laguna"),
    folder("laguna-m"),
    converted("laguna-m.gguf", "laguna-m"),
    folder("granite4-moe"),
    converted("granite4-moe.gguf", "granite4-moe"),
    folder("granite4-h"),
    converted("granite4-h.gguf", "granite4-h"),
    folder("granite4-h-moe"),
    converted("granite4-h-moe.gguf", "granite4-h-moe"),
    folder("nemotron_h"),
    converted("nemotron_h.gguf", "nemotron_h"),
    folder("nemotron3"),
    converted("nemotron3.gguf", "nemotron3"),
    folder("nemotron3-latent"),
    converted("nemotron3-latent.gguf", "nemotron3-latent"),
    folder("nemotron3-listed"),
    folder("qwen4_exp"),
    converted("qwen4_exp.gguf", "qwen4_exp"),
    folder("qwen4_exp-fp8"),
    converted("qwen4_exp-fp8.gguf", "qwen4_exp-fp8"),
    folder("qwen4_moe"),
    folder("qwen4"),
];

/// The path of something in `tests/fixtures`, whether Cargo runs the tests or they run from the repository's root.
pub fn path(name: &str) -> PathBuf {
    Path::new(if Path::new("fixtures").is_dir() { "fixtures" } else { "tests/fixtures" }).join(name)
}

/// A temporary folder with a copy of the fixture file `name`, or of the files of the fixture folder `name`.
pub fn copy(name: &str) -> TempDir {
    let (source, copy) = (path(name), tempfile::Builder::new().prefix("a model ").tempdir().unwrap());
    let listed = fs::read_dir(&source).map(|entries| entries.map(|entry| entry.unwrap().path()).collect());
    for file in listed.unwrap_or(vec![source]) {
        fs::copy(&file, copy.path().join(file.file_name().unwrap())).unwrap();
    }
    copy
}

/// Sets the keys of `changes` in a JSON file.
pub fn edit_json(path: &Path, changes: &serde_json::Value) {
    let edited = merged(read_json(path), changes.clone());
    fs::write(path, edited.to_string()).unwrap();
}

/// Tokens, and the logits that transformers gives after each.
pub struct ReferenceLogits {
    pub tokens: Vec<u32>,
    pub logits: Vec<f32>,
}

impl ReferenceLogits {
    /// The largest difference from the reference, as a share of the range of its logits.
    pub fn distance(&self, logits: &[f32]) -> f32 {
        assert_eq!(logits.len(), self.logits.len());
        let highest = self.logits.iter().copied().max_by(f32::total_cmp).unwrap();
        let lowest = self.logits.iter().copied().min_by(f32::total_cmp).unwrap();
        let differences = logits.iter().zip(&self.logits).map(|(ours, theirs)| (ours - theirs).abs());
        differences.max_by(f32::total_cmp).unwrap() / (highest - lowest)
    }

    /// The engine's logits for the tokens: in one step for prefill, or a step for each token for decode.
    pub fn run(&self, engine: &mut Engine, phase: Phase) -> Vec<f32> {
        let (sequence, mut logits) = (engine.create_sequence(), Vec::new());
        for tokens in self.tokens.chunks(if phase == Phase::Decode { 1 } else { self.tokens.len() }) {
            let input = Input { sequence, tokens, phase, logits: Logits::All };
            engine.step(&[input], |row| logits.extend_from_slice(row.values)).unwrap();
        }
        engine.release(sequence).unwrap();
        logits
    }
}

impl Fixture {
    pub fn named(name: &str) -> Fixture {
        *FIXTURES.iter().find(|fixture| fixture.name == name).unwrap()
    }

    pub fn network(&self) -> Network {
        network_at(&path(self.name))
    }

    pub fn reference(&self) -> ReferenceLogits {
        let bytes = fs::read(path(&format!("{}.logits.safetensors", self.source))).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [tokens, logits] = ["tokens", "logits"].map(|name| file.tensor(name).unwrap().data());
        ReferenceLogits { tokens: bytemuck::pod_collect_to_vec(tokens), logits: bytemuck::pod_collect_to_vec(logits) }
    }

    /// Fails unless `engine`, loaded with this model, matches transformers in both phases.
    pub fn check_engine(&self, engine: &mut Engine) {
        let reference = self.reference();
        for phase in [Phase::Prefill, Phase::Decode] {
            let distance = reference.distance(&reference.run(engine, phase));
            assert!(distance <= self.bar, "{} in {phase:?} is off by {distance} of the range", self.name);
        }
    }

    /// Fails unless two prompts in one step match transformers at their last tokens. Some batches then need no logits.
    pub fn check_last_rows(&self, engine: &mut Engine) {
        let (reference, lengths) = (self.reference(), [77, 21]);
        let inputs = lengths.map(|length| Input {
            sequence: engine.create_sequence(),
            tokens: &reference.tokens[..length],
            phase: Phase::Prefill,
            logits: Logits::Last,
        });
        let mut logits = Vec::new();
        engine.step(&inputs, |row| logits.extend_from_slice(row.values)).unwrap();
        let rows: Vec<&[f32]> = reference.logits.chunks(engine.vocabulary()).collect();
        let expected = ReferenceLogits { tokens: Vec::new(), logits: lengths.map(|length| rows[length - 1]).concat() };
        let distance = expected.distance(&logits);
        assert!(distance <= self.bar, "{} is off by {distance} of the range", self.name);
    }

    /// Fails unless this model matches transformers on the devices that `devices` chooses.
    pub fn check(&self, devices: &DeviceOptions) {
        self.check_engine(&mut load(&self.network(), devices, &limits()));
    }
}

/// Limits with room for a reference's tokens, batches that do not divide them, and a KV cache in `f32`.
pub fn limits() -> Limits {
    Limits { kv_format: KvFormat::F32, batch_rows: 50, logit_rows: 50, ..Limits::new(128) }
}

/// Device options for the CPU alone, with two threads.
pub fn cpu() -> DeviceOptions {
    DeviceOptions { gpu: "off".parse().unwrap(), threads: Some(2), ..DeviceOptions::default() }
}

/// Plans and loads a model on the devices that `devices` chooses.
pub fn load(network: &Network, devices: &DeviceOptions, limits: &Limits) -> Engine {
    let machine = Machine::detect(devices).unwrap();
    let plan = plan(&network.program, machine.hardware(), limits).unwrap();
    machine.load(plan, network.weights.as_ref().unwrap()).unwrap()
}

/// A bare `config.json` with Qwen3-30B-A3B's widths.
pub fn large_mixture_config(layers: usize) -> tempfile::NamedTempFile {
    let config = serde_json::json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": layers,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "intermediate_size": 6144,
        "num_experts_per_tok": 8, "max_position_embeddings": 40960, "vocab_size": 151936, "torch_dtype": "bfloat16",
    });
    config_file(&config)
}
