//! Tests the mixture-of-experts families Qwen3-Next, Qwen3-VL, GLM, MiniMax M2, Step and Laguna.

use offload::{
    Checkpoint, Model,
    internals::{
        checkpoint::gguf::GgufValue,
        models::Network,
        placement::{Op, Role},
    },
};
use offload_kernels::{Format, Rope};
use serde_json::json;

use super::mutations::{
    assert_caught, in_each_op, in_each_rope, lengthen_window, use_plain_silu_in_experts, use_plain_silu_in_ffn,
};
use crate::support::{
    checkpoints::{assert_open_fails, assert_same_model, network_at},
    containers::{GgufTensor, edited_gguf},
    fixtures::{self, Fixture},
    json::copy_with_config,
};

#[test]
fn wrong_selection_biases_swiglu_limits_windows_or_partial_rope_are_caught() {
    let unbiased = |op: &mut Op| {
        if let Op::Route { selection_bias, .. } = op {
            *selection_bias = None;
        }
    };
    for name in ["glm4_moe", "glm4_moe_lite", "minimax_m2", "step3p5", "laguna"] {
        assert_caught(name, in_each_op(unbiased));
    }
    for name in ["qwen3_next", "glm4_moe", "minimax_m2", "step3p5", "laguna"] {
        assert_caught(name, in_each_rope(|rope| rope.frequencies.truncate(rope.frequencies.len() - 1)));
    }
    for mistake in [use_plain_silu_in_experts, use_plain_silu_in_ffn, lengthen_window] {
        assert_caught("step3p5", in_each_op(mistake));
    }
}

#[test]
fn wrong_gates_windows_or_yarn_magnitudes_in_laguna_are_caught() {
    let sigmoid_gates = |op: &mut Op| {
        if *op == Op::SoftplusGate {
            *op = Op::Gate;
        }
    };

    for name in ["laguna", "laguna-m"] {
        assert_caught(name, in_each_op(sigmoid_gates));
    }
    assert_caught("laguna.gguf", in_each_op(lengthen_window));
    // What YaRN gives a factor of 8 when none is stated.
    assert_caught("laguna-m.gguf", in_each_rope(|rope| rope.magnitude = 1.208));
}

#[test]
fn an_older_qwen3_next_gguf_has_its_projections_in_ssm_in() {
    let original = Checkpoint::open(&fixtures::path("qwen3_next")).unwrap().tensors.unwrap();
    let whole = &original["model.layers.0.linear_attn.in_proj_qkvz.weight"];
    let bytes = whole.start.file.bytes()[whole.start.offset..][..4 * whole.shape[0] * whole.shape[1]].into();
    let file = edited_gguf("qwen3_next.gguf", |gguf| {
        for stem in ["attn_qkv", "attn_gate"] {
            gguf.tensors.remove(&format!("blk.0.{stem}.weight")).unwrap();
        }
        gguf.tensors.insert("blk.0.ssm_in.weight".into(), GgufTensor { shape: whole.shape.clone(), kind: 0, bytes });
    });
    assert_same_model(file.path(), "qwen3_next.gguf");
}

#[test]
fn matrices_that_are_rearranged_stay_in_fp8() {
    for (fixture, name) in [("qwen3_next-fp8", "blk.0.attn_v.weight"), ("qwen3_vl_moe-fp8", "blk.0.ffn_up_exps.weight")]
    {
        let program = Fixture::named(fixture).network().program;
        assert_eq!(program.tensors().iter().find(|tensor| tensor.name == name).unwrap().format, Format::F8_E4M3);
    }
}

#[test]
fn qwen3_vl_experts_are_read_in_place_if_they_are_not_transposed() {
    let [text, vision] = ["qwen3_moe", "qwen3_vl_moe"].map(|family| {
        let folder = copy_with_config("qwen3_moe-mixed", &json!({ "model_type": family, "norm_topk_prob": true }));
        let (network, rewrites) = Network::outline(&Checkpoint::open(folder.path()).unwrap()).unwrap();
        assert!(rewrites.is_empty());
        let offsets = network.weights.unwrap().0.into_iter().flatten().map(|extent| extent.offset);
        let program = network.program;
        // Only the rotation's axes differ, which are for images.
        let ropes = Vec::from_iter(program.ropes().iter().map(|rope| Rope { axes: Vec::new(), ..rope.clone() }));
        let graph = (program.nodes().to_vec(), program.values().to_vec(), program.logits());
        (program.tensors().to_vec(), program.caches().to_vec(), ropes, graph, Vec::from_iter(offsets))
    });
    assert!(text == vision);
}

#[test]
fn a_stored_multi_token_layer_is_skipped() {
    for (name, extra) in [
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("glm4_moe.gguf", "blk.2.nextn.eh_proj.weight"),
        ("glm4_moe_lite", "model.layers.2.eh_proj.weight"),
        ("glm4_moe_lite.gguf", "blk.2.nextn.eh_proj.weight"),
    ] {
        assert!(Checkpoint::open(&fixtures::path(name)).unwrap().tensors.unwrap().contains_key(extra), "{name}");
        let program = network_at(&fixtures::path(name)).program;
        assert_eq!(program.tensors().iter().filter(|tensor| tensor.role == Role::Expert).count(), 3, "{name}");
    }
}

#[test]
fn settings_that_these_families_lack_are_refused() {
    for (fixture, key, value) in [
        ("minimax_m2", "qk_norm_type", json!("per_head")),
        ("minimax_m2", "scoring_func", json!("softmax")),
        ("minimax_m2", "shared_intermediate_size", json!(8)),
        ("glm4_moe", "scoring_func", json!("softmax")),
        ("qwen3_vl_moe", "norm_topk_prob", json!(false)),
        ("step3p5", "zero_centered", json!(false)),
        ("step3p5", "moe_router_activation", json!("softmax")),
        ("step3p5", "use_rope_layers", json!([true, false, true])),
        ("step3p5", "yarn_only_types", json!(["sliding_attention"])),
        ("step3p5", "moe_layers_enum", json!("1-2")),
        ("laguna", "moe_router_logit_softcapping", json!(30.0)),
        ("laguna", "moe_apply_router_weight_on_input", json!(true)),
        ("laguna", "gating", json!(false)),
    ] {
        let folder = copy_with_config(fixture, &json!({ key: value }));
        assert_open_fails(folder.path(), &[key]);
    }
}

#[test]
fn a_refused_family_gets_one_line_that_points_to_the_docs() {
    let ending = |name: &str| format!("the model family `{name}` is not supported; see docs/reference/models.md");
    for name in ["falcon_h1", "minimax_m3_vl"] {
        let folder = copy_with_config("mistral", &json!({ "model_type": name }));
        assert!(Model::open(folder.path()).unwrap_err().to_string().ends_with(&ending(name)));
    }
    for name in ["falcon-h1", "rwkv7"] {
        let file =
            edited_gguf("llama.gguf", |gguf| gguf.set("general.architecture", GgufValue::String(name.as_bytes())));
        assert!(Model::open(file.path()).unwrap_err().to_string().ends_with(&ending(name)));
    }
}
