//! Tests that fixture models, quantized at load, give the CPU's logits on the NPU.

use std::{fs, path::Path};

use offload::{DrafterChoice, Machine, Model, Phase, PlanOptions, internals::placement::Role, quantize::Quantization};
use rknn_sim::SimulatedNpu;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::json;

use super::{assert_left_clean, tier::with_npu};
use crate::support::{fixtures, heads, rig::logits};

/// Fails unless the NPU gives the CPU's bits. Returns how many blocks of experts it ran.
fn check(simulator: &SimulatedNpu, folder: &Path) -> usize {
    let mut model = Model::open(folder).unwrap();
    model.quantize(Quantization::W4).unwrap();
    let options = PlanOptions { context: Some(64), ..PlanOptions::default() };
    let [mut host, mut engine] = [fixtures::cpu(), with_npu(simulator)]
        .map(|devices| model.load(&Machine::detect(&devices).unwrap(), &options).unwrap());
    for (phase, chunk) in [(Phase::Prefill, 6), (Phase::Decode, 1)] {
        let tokens = [3, 1, 4, 15, 9, 26];
        assert!(logits(&mut engine, &tokens, phase, chunk) == logits(&mut host, &tokens, phase, chunk), "{folder:?}");
    }
    let plan = engine.plan();
    assert!(plan.npu().nodes().count() > 2, "{folder:?}");
    plan.npu().nodes().filter(|node| plan.program()[node.stacks[0].tensors[0]].role == Role::Expert).count()
}

#[test]
fn families_with_other_attention_match_the_cpu_with_linears_on_the_npu() {
    let simulator = SimulatedNpu::new();
    let names = ["deepseek_v3", "deepseek_v4-fp4", "glm5_next", "longcat_flash", "qwen3_5_moe", "gpt_oss-mxfp4"];
    for name in names {
        check(&simulator, &fixtures::path(name));
    }
    assert_left_clean(&simulator);
}

#[test]
fn gemma_runs_with_its_experts_on_the_npu() {
    let simulator = SimulatedNpu::new();
    let expert_blocks = ["gemma3", "gemma4", "gemma4-moe"].map(|name| check(&simulator, &fixtures::path(name)));
    assert_eq!(expert_blocks, [0, 0, 2]);
    assert_left_clean(&simulator);
}

#[test]
fn experts_without_a_gate_run_on_the_npu() {
    let simulator = SimulatedNpu::new();
    assert_eq!(check(&simulator, &fixtures::path("nemotron3")), 2);
    assert_left_clean(&simulator);
}

/// The head shares the output matrix with its model.
#[test]
fn an_mtp_head_on_the_npu_is_bit_identical_to_the_cpu() {
    let (simulator, mut model) = (SimulatedNpu::new(), heads::open("glm4_moe-mtp", false));
    model.quantize(Quantization::W4).unwrap();
    let options = PlanOptions { context: Some(64), drafter: DrafterChoice::On, ..PlanOptions::default() };
    let [on_cpu, on_npu] = [fixtures::cpu(), with_npu(&simulator)].map(|devices| {
        let mut engine = model.load(&Machine::detect(&devices).unwrap(), &options).unwrap();
        let sequence = engine.create_sequence();
        let [_, head] = heads::first_drafts(&mut engine, (sequence, Phase::Prefill), &[3, 1, 4, 15, 9, 26], None);
        (head.logits, engine.plan().npu().nodes().count())
    });
    assert!(on_cpu.0 == on_npu.0 && on_npu.1 > 2);
    assert_left_clean(&simulator);
}

/// The fixture's experts are 8 wide, which is too narrow for `w4`, so each gets its weights four times over.
#[test]
fn lings_experts_run_on_the_npu() {
    let (simulator, folder) = (SimulatedNpu::new(), fixtures::copy("ling"));
    let (file, config) = (folder.path().join("model.safetensors"), folder.path().join("config.json"));
    let bytes = fs::read(&file).unwrap();
    let widened = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, tensor)| {
        let run = if name.contains("down_proj") { 8 * size_of::<f32>() } else { tensor.data().len() };
        match name.contains("experts.") {
            true => (name, vec![32, 32], tensor.data().chunks(run).flat_map(|run| run.repeat(4)).collect()),
            false => (name, tensor.shape().to_vec(), tensor.data().to_vec()),
        }
    });
    let widened: Vec<(_, _, Vec<u8>)> = widened.collect();
    let views =
        widened.iter().map(|(name, shape, data)| (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()));
    fs::write(&file, safetensors::serialize(views, None).unwrap()).unwrap();
    fixtures::edit_json(&config, &json!({ "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32 }));

    let routed_layers = widened.iter().filter(|(name, ..)| name.ends_with("experts.0.up_proj.weight")).count();
    assert!(routed_layers > 0 && check(&simulator, folder.path()) == routed_layers);
    assert_left_clean(&simulator);
}
