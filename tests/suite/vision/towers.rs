//! From the same pixels, every tower and its text model give transformers' logits.

use std::sync::Arc;

use half::{bf16, f16};
use offload::{
    Checkpoint, DeviceOptions, KvFormat, Machine, Model, Phase, PlanOptions,
    engine::{Engine, EngineError, Input, Logits, SequenceId},
    internals::ImageEncoder,
    placement::{DeviceId, Tier},
};
use offload_backends::{ImageSpan, PatchGrid, gpu::Api};
use safetensors::{Dtype, tensor::TensorView};
use tempfile::TempDir;

use super::{MODELS, PICTURES, ReferenceTensors, difference, image, open, path};
use crate::{
    gpu::{
        apis::{self, on_both_apis},
        rig::asking_for,
    },
    support::fixtures::{EXACT, ReferenceLogits, copy, cpu},
};

/// The prompt's last tokens are run as generated ones, whose positions must go on from the images'.
const GENERATED: usize = 5;

/// A text model's engine, and the encoder of its vision tower.
struct VisionEngine {
    engine: Engine,
    encoder: ImageEncoder,
    machine: Machine,
}

fn load(model: &Model, devices: &DeviceOptions, options: PlanOptions) -> VisionEngine {
    let (machine, options) =
        (Machine::detect(devices).unwrap(), PlanOptions { context: Some(512), logit_rows: Some(512), ..options });
    let engine = model.load(&machine, &options).unwrap();
    let plan = model.plan_tower(engine.plan(), machine.hardware(), &options).unwrap();
    VisionEngine { encoder: ImageEncoder::new(Arc::clone(model.tower().unwrap()), plan), engine, machine }
}

impl VisionEngine {
    /// A new sequence that is to have the reference's images, and its tokens.
    fn begin(&mut self, model: &Model, stored: &ReferenceTensors) -> (SequenceId, Vec<u32>) {
        let (tower, is_image) = (model.tower().unwrap(), stored.values::<i32>("is_image"));
        let starts = (1..is_image.len()).filter(|&index| is_image[index] > is_image[index - 1]);
        let cell = tower.preprocessing.patch * tower.preprocessing.group;
        let spans = Vec::from_iter(starts.zip(stored.parts()).map(|(start, part)| ImageSpan {
            start,
            grid: PatchGrid { rows: part.size[1] / cell, columns: part.size[0] / cell, group: 1 },
            values: Some(self.encoder.encode_pixels(&self.machine, &part).unwrap()),
        }));
        let sequence = self.engine.create_sequence();
        self.engine.set_images(sequence, &spans).unwrap();
        (sequence, with_fillers(model, stored))
    }

    fn distance(&mut self, model: &Model, stored: &ReferenceTensors) -> f32 {
        let (sequence, tokens) = self.begin(model, stored);
        let (mut logits, (prompt, generated)) = (Vec::new(), tokens.split_at(tokens.len() - GENERATED));
        for (tokens, phase) in [(prompt, Phase::Prefill), (generated, Phase::Decode)] {
            let input = Input { sequence, tokens, phase, logits: Logits::All };
            self.engine.step(&[input], |row| logits.extend(row.values)).unwrap();
        }
        ReferenceLogits { tokens, logits: stored.values("logits") }.distance(&logits)
    }
}

/// The reference's tokens. transformers gives Gemma's image rows the padding token, which is the first, only inside.
pub(super) fn with_fillers(model: &Model, stored: &ReferenceTensors) -> Vec<u32> {
    let is_padded = model.tower().unwrap().markup.filler == "<pad>";
    let tokens = stored.values::<u32>("tokens").into_iter().zip(stored.values::<i32>("is_image"));
    tokens.map(|(token, is_image)| if is_padded && is_image == 1 { 0 } else { token }).collect()
}

/// Batches are short enough to cut every image that may be cut.
fn exact() -> PlanOptions {
    PlanOptions { kv_format: KvFormat::F32, batch_rows: Some(29), ..PlanOptions::default() }
}

fn check_both_containers(devices: &DeviceOptions, tier: Tier) {
    for name in MODELS {
        for file in [name.to_owned(), format!("{name}-F32.gguf")] {
            let model = open(&file);
            let mut loaded = load(&model, devices, exact());
            let plan = loaded.encoder.plan();
            let is_attention = |index: &usize| !plan.program().nodes()[*index].caches.is_empty();
            let homes =
                (0..plan.homes().len()).filter(is_attention).map(|index| plan.hardware()[plan.homes()[index]].tier);
            assert_eq!(homes.max_by_key(|&home| home != tier), Some(tier), "{file}");
            let distance = loaded.distance(&model, &ReferenceTensors::of_model(name));
            assert!(distance < EXACT, "{file} is off by {distance}");
        }
    }
}

#[test]
fn every_tower_matches_on_the_cpu() {
    check_both_containers(&cpu(), Tier::Cpu);
}

fn every_tower_matches_on_a_gpu(api: Api) -> Option<()> {
    apis::adapter(api)?;
    check_both_containers(&asking_for(api), Tier::Gpu);
    Some(())
}

/// With an f16 cache, CUDA's attention is another kernel.
fn an_image_is_seen_whole_from_an_f16_cache(api: Api) -> Option<()> {
    apis::adapter(api)?;
    let model = open("gemma4-large");
    let distance = load(&model, &asking_for(api), PlanOptions::default())
        .distance(&model, &ReferenceTensors::of_model("gemma4-large"));
    assert!(distance < 1e-2, "{distance}");
    Some(())
}

fn a_tower_gets_only_the_vram_that_is_left_unless_it_is_pinned(api: Api) -> Option<()> {
    apis::adapter(api)?;
    let (model, card) = (open("gemma4-large"), DeviceId(1));
    let mut hardware = Machine::detect(&asking_for(api)).unwrap().hardware().clone();
    let options = PlanOptions { context: Some(512), ..exact() };
    let blind = Model::open(path("gemma4-large")).unwrap();
    // A smaller budget also leaves room for fewer saved states, so it shrinks twice.
    for _ in 0..2 {
        hardware.memory_mut(card).budget_bytes = blind.plan(&hardware, &options).unwrap().footprint(card).total_bytes();
    }
    let plan = model.plan(&hardware, &options).unwrap();
    assert_eq!(plan.hardware().memory(card).budget_bytes, hardware.memory(card).budget_bytes);
    assert!(!model.plan_tower(&plan, &hardware, &options).unwrap().homes().contains(&card));
    hardware.memory_mut(card).budget_bytes *= 100;
    let for_text = PlanOptions { pins: vec!["*attn*=gpu".parse().unwrap()], ..options };
    let plan = model.plan(&hardware, &for_text).unwrap();
    assert_eq!(plan.hardware().memory(card).budget_bytes, hardware.memory(card).budget_bytes);

    let pinned = PlanOptions { pins: vec!["v.*=gpu".parse().unwrap(), "blk.*=cpu".parse().unwrap()], ..exact() };
    let mut loaded = load(&model, &asking_for(api), pinned);
    assert!(loaded.encoder.plan().homes().contains(&card));
    assert!(loaded.distance(&model, &ReferenceTensors::of_model("gemma4-large")) < EXACT);
    Some(())
}

on_both_apis!(
    every_tower_matches_on_a_gpu,
    an_image_is_seen_whole_from_an_f16_cache,
    a_tower_gets_only_the_vram_that_is_left_unless_it_is_pinned,
);

#[test]
fn resizing_and_tiling_give_transformers_pixels() {
    for name in MODELS {
        let encoder = load(&open(name), &cpu(), exact()).encoder;
        let (ours, theirs) = (
            PICTURES.map(|it| encoder.parts_of(&image(it)).unwrap()).concat(),
            ReferenceTensors::of_model(name).parts(),
        );
        assert_eq!(ours.len(), theirs.len(), "{name}");
        let largest = ours.iter().zip(&theirs).map(|(ours, theirs)| difference(ours, theirs)).max().unwrap();
        assert!(largest <= 2, "{name} is off by {largest}");
    }
}

#[test]
fn a_step_may_not_end_inside_an_image_that_is_seen_whole() {
    let model = open("gemma4-large");
    let mut loaded = load(&model, &cpu(), exact());
    let (sequence, tokens) = loaded.begin(&model, &ReferenceTensors::of_model("gemma4-large"));
    let input = Input { sequence, tokens: &tokens[..30], phase: Phase::Prefill, logits: Logits::Last };
    assert!(matches!(loaded.engine.step(&[input], |_| {}), Err(EngineError::Image(_))));
    assert_eq!(loaded.engine.sequence_len(sequence), Ok(0));
}

#[test]
fn an_f16_tower_runs_in_bf16_only_where_that_changes_no_weight() {
    let stored = ReferenceTensors::of_model("smolvlm");
    let largest_difference = |round: fn(f32) -> f32| {
        let [in_f32, in_f16] = [Dtype::F32, Dtype::F16].map(|dtype| {
            let folder = with_tower_in(dtype, round);
            let model = Model::with_vision(Checkpoint::open(folder.path()).unwrap(), &Default::default()).unwrap();
            let VisionEngine { mut encoder, machine, .. } = load(&model, &cpu(), exact());
            encoder.encode_pixels(&machine, &stored.parts()[0]).unwrap().to_vec()
        });
        ReferenceLogits { tokens: Vec::new(), logits: in_f32 }.distance(&in_f16)
    };
    assert!(largest_difference(|weight| f16::from_f32(weight).to_f32()) < EXACT);
    // Its activations are then rounded, as a BF16 model's are.
    assert!(largest_difference(|weight| f16::from_f32(bf16::from_f32(weight).to_f32()).to_f32()) < 2e-2);
}

/// SmolVLM's fixture, with the matrices of its tower rounded and stored in this type.
fn with_tower_in(dtype: Dtype, round: fn(f32) -> f32) -> TempDir {
    let (folder, original) = (copy("vision/smolvlm"), ReferenceTensors::read("smolvlm/model.safetensors"));
    let tensors = Vec::from_iter(original.0.iter().map(|(name, (shape, bytes))| {
        let weights = original.values::<f32>(name).into_iter().map(round);
        let (dtype, bytes) = match dtype {
            _ if !name.contains("vision_model") || shape.len() == 1 => (Dtype::F32, bytes.clone()),
            Dtype::F16 => (dtype, weights.flat_map(|weight| f16::from_f32(weight).to_le_bytes()).collect()),
            _ => (dtype, weights.flat_map(f32::to_le_bytes).collect()),
        };
        (name, dtype, shape, bytes)
    }));
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.to_vec(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}
