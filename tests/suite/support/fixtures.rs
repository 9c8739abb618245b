//! The small models that `tools/scripts/make_fixtures.py` writes, and their logits from transformers.

use std::{
    fs,
    path::{Path, PathBuf},
};

use offload::{
    Checkpoint, DeviceOptions, KvFormat, Machine, Phase,
    engine::{Engine, Input, Logits},
    internals::{
        models::Network,
        placement::{Limits, plan},
    },
};
use safetensors::SafeTensors;
use tempfile::TempDir;

/// The bar where the arithmetic is in `f32`, as a share of the range of the logits.
pub const EXACT: f32 = 1e-4;
/// Kernels may round the activations to the weights' eight significant bits.
const BF16: f32 = 2e-2;
/// The reference is not rounded. Rounding weights and activations to 8 bits moves transformers itself by 3.6e-2.
const Q8_0: f32 = 4e-2;
/// The reference has the same weights, but products with a block format round their inputs to 8 bits.
const BLOCKS: f32 = 2e-2;

#[derive(Clone, Copy, Debug)]
pub struct Fixture {
    /// A folder or a file in `tests/fixtures`.
    pub name: &'static str,
    /// The folder that transformers ran.
    source: &'static str,
    /// The largest error allowed, as a share of the range of the logits.
    pub bar: f32,
}

const fn folder(name: &'static str) -> Fixture {
    twin(name, name)
}

const fn twin(name: &'static str, source: &'static str) -> Fixture {
    Fixture { name, source, bar: EXACT }
}

pub const FIXTURES: &[Fixture] = &[
    folder("llama"),
    twin("llama.gguf", "llama"),
    Fixture { bar: Q8_0, ..twin("llama-q8_0.gguf", "llama") },
    folder("llama-linear"),
    twin("llama-linear.gguf", "llama-linear"),
    Fixture { bar: BF16, ..folder("llama-bf16") },
    Fixture { bar: BF16, ..twin("llama-bf16.gguf", "llama-bf16") },
    folder("mistral"),
    folder("mixtral"),
    twin("mixtral-00001-of-00002.gguf", "mixtral"),
    folder("granite"),
    twin("granite.gguf", "granite"),
    folder("granitemoe"),
    twin("granitemoe.gguf", "granitemoe"),
    folder("qwen2-window"),
    folder("qwen2-yarn"),
    twin("qwen2-yarn.gguf", "qwen2-yarn"),
    folder("qwen3"),
    twin("qwen3.gguf", "qwen3"),
    folder("qwen3-f16"),
    folder("qwen3_moe"),
    twin("qwen3_moe.gguf", "qwen3_moe"),
    folder("qwen3_moe-mixed"),
    folder("qwen3_5"),
    twin("qwen3_5.gguf", "qwen3_5"),
    folder("qwen3_5_moe"),
    twin("qwen3_5_moe.gguf", "qwen3_5_moe"),
    folder("deepseek_v2"),
    twin("deepseek_v2.gguf", "deepseek_v2"),
    folder("deepseek_v3"),
    twin("deepseek_v3.gguf", "deepseek_v3"),
    folder("deepseek_v32"),
    twin("deepseek_v32.gguf", "deepseek_v32"),
    folder("deepseek_v32-fp8"),
    folder("glm_moe_dsa"),
    twin("glm_moe_dsa.gguf", "glm_moe_dsa"),
    folder("deepseek_v4"),
    twin("deepseek_v4.gguf", "deepseek_v4"),
    folder("deepseek_v4-saved"),
    Fixture { bar: BLOCKS, ..folder("deepseek_v4-fp4") },
    // The converter rounds its FP8 matrices to Q8_0.
    Fixture { bar: Q8_0, ..twin("deepseek_v4-fp4.gguf", "deepseek_v4-fp4") },
    folder("glm5_next"),
    twin("glm5_next.gguf", "glm5_next"),
    folder("glm5_next-fp8"),
    folder("longcat_flash"),
    folder("longcat_flash-fp8"),
    folder("ling"),
    twin("ling.gguf", "ling"),
    folder("ling-unbounded"),
    folder("gpt_oss"),
    twin("gpt_oss.gguf", "gpt_oss"),
    Fixture { bar: BLOCKS, ..folder("gpt_oss-mxfp4") },
    Fixture { bar: BLOCKS, ..twin("gpt_oss-mxfp4.gguf", "gpt_oss-mxfp4") },
    Fixture { bar: BLOCKS, ..twin("bonsai-q1_0.gguf", "bonsai-q1_0") },
    Fixture { bar: BLOCKS, ..twin("bonsai-q2_0.gguf", "bonsai-q2_0") },
    twin("llama2c.bin", "llama2c"),
    folder("granite4"),
    twin("granite4.gguf", "granite4"),
    folder("gemma3"),
    twin("gemma3.gguf", "gemma3"),
    folder("gemma3-vision"),
    folder("gemma4"),
    twin("gemma4.gguf", "gemma4"),
    folder("gemma4-moe"),
    twin("gemma4-moe.gguf", "gemma4-moe"),
    folder("gemma4_unified"),
    twin("gemma4_unified.gguf", "gemma4_unified"),
    folder("qwen3_next"),
    twin("qwen3_next.gguf", "qwen3_next"),
    folder("qwen3_next-fp8"),
    folder("glm4_moe"),
    twin("glm4_moe.gguf", "glm4_moe"),
    folder("glm4_moe-air"),
    twin("glm4_moe-air.gguf", "glm4_moe-air"),
    folder("glm4_moe-fp8"),
    folder("glm4_moe-fp8-block"),
    folder("glm4_moe_lite-fp8"),
    folder("glm4_moe_lite"),
    twin("glm4_moe_lite.gguf", "glm4_moe_lite"),
    folder("minimax_m2"),
    twin("minimax_m2.gguf", "minimax_m2"),
    folder("qwen3_vl"),
    twin("qwen3_vl.gguf", "qwen3_vl"),
    folder("qwen3_vl_moe"),
    twin("qwen3_vl_moe.gguf", "qwen3_vl_moe"),
    folder("qwen3_vl_moe-fp8"),
    folder("step3p5"),
    twin("step3p5.gguf", "step3p5"),
    folder("step3p7"),
    folder("mistral3"),
    twin("mistral3.gguf", "mistral3"),
    folder("ministral3"),
    twin("ministral3.gguf", "ministral3"),
    folder("devstral2"),
    twin("devstral2.gguf", "devstral2"),
    folder("mistral4"),
    twin("mistral4.gguf", "mistral4"),
    folder("mistral4-fp8"),
    folder("mimo_v2_flash"),
    folder("mimo_v2_flash-fp8"),
    folder("mimo_v2-fp8"),
    twin("mimo_v2-fp8.gguf", "mimo_v2-fp8"),
    Fixture { bar: BLOCKS, ..folder("mimo_v2-mxfp4") },
    Fixture { bar: BLOCKS, ..twin("mimo_v2-mxfp4.gguf", "mimo_v2-mxfp4") },
    folder("laguna"),
    twin("laguna.gguf", "laguna"),
    folder("laguna-m"),
    twin("laguna-m.gguf", "laguna-m"),
    folder("granite4-moe"),
    twin("granite4-moe.gguf", "granite4-moe"),
    folder("granite4-h"),
    twin("granite4-h.gguf", "granite4-h"),
    folder("granite4-h-moe"),
    twin("granite4-h-moe.gguf", "granite4-h-moe"),
    folder("nemotron_h"),
    twin("nemotron_h.gguf", "nemotron_h"),
    folder("nemotron3"),
    twin("nemotron3.gguf", "nemotron3"),
    folder("nemotron3-latent"),
    twin("nemotron3-latent.gguf", "nemotron3-latent"),
    folder("nemotron3-listed"),
    folder("qwen4_exp"),
    twin("qwen4_exp.gguf", "qwen4_exp"),
    folder("qwen4_exp-fp8"),
    twin("qwen4_exp-fp8.gguf", "qwen4_exp-fp8"),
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
    let mut fields: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fs::write(path, serde_json::to_vec(&fields).unwrap()).unwrap();
}

/// Tokens, and the logits that transformers gives after each.
pub struct Reference {
    pub tokens: Vec<u32>,
    pub logits: Vec<f32>,
}

impl Reference {
    /// The largest difference from the reference, as a share of the range of its logits.
    pub fn distance(&self, logits: &[f32]) -> f32 {
        assert_eq!(logits.len(), self.logits.len());
        let largest = |values: &mut dyn Iterator<Item = f32>| values.max_by(f32::total_cmp).unwrap();
        let range = largest(&mut self.logits.iter().copied()) + largest(&mut self.logits.iter().map(|logit| -logit));
        largest(&mut logits.iter().zip(&self.logits).map(|(ours, theirs)| (ours - theirs).abs())) / range
    }

    /// The engine's logits for the tokens: in one step as a prompt, or a step for each as if generated.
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
        Network::build(&Checkpoint::open(&path(self.name)).unwrap()).unwrap()
    }

    pub fn reference(&self) -> Reference {
        let bytes = fs::read(path(&format!("{}.logits.safetensors", self.source))).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [tokens, logits] = ["tokens", "logits"].map(|name| file.tensor(name).unwrap().data());
        Reference { tokens: bytemuck::pod_collect_to_vec(tokens), logits: bytemuck::pod_collect_to_vec(logits) }
    }

    /// Fails unless `engine`, loaded with this model, matches transformers in both phases.
    pub fn check_engine(&self, engine: &mut Engine) {
        let reference = self.reference();
        for phase in [Phase::Prefill, Phase::Decode] {
            let distance = reference.distance(&reference.run(engine, phase));
            assert!(distance <= self.bar, "{} in {phase:?} is off by {distance} of the range", self.name);
        }
    }

    /// The same for two prompts in one step, which want only their last rows' logits. A whole batch then wants none.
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
        let expected = Reference { tokens: Vec::new(), logits: lengths.map(|length| rows[length - 1]).concat() };
        let distance = expected.distance(&logits);
        assert!(distance <= self.bar, "{} is off by {distance} of the range", self.name);
    }

    /// Fails unless this model matches transformers on the devices that `devices` chooses.
    pub fn check(&self, devices: &DeviceOptions) {
        self.check_engine(&mut load(&self.network(), devices, &limits()));
    }
}

/// Room for a reference's tokens, in batches that do not divide them, with an exact KV cache.
pub fn limits() -> Limits {
    Limits { kv_format: KvFormat::F32, batch_rows: 50, logit_rows: 50, ..Limits::new(128) }
}

/// The CPU alone.
pub fn cpu() -> DeviceOptions {
    DeviceOptions { gpu: "off".parse().unwrap(), threads: Some(2), ..DeviceOptions::default() }
}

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
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file
}
