//! Tests Gemma 3 and 4: shared KV caches, per-layer embeddings, scales, and the settings that are refused.

use offload::internals::{
    checkpoint::gguf::GgufValue,
    placement::{Limits, Op, Rows},
};
use offload_kernels::Pairing;
use serde_json::json;

use super::mutations::{assert_caught, in_each_op, in_each_rope, use_plain_silu_in_ffn};
use crate::support::{
    checkpoints::{assert_open_fails, assert_same_logits, assert_same_model, network_at},
    containers::{GgufTensor, edited_gguf, rename_tensors},
    fixtures::{self, Fixture, copy, edit_json},
    json::copy_with_config,
};

#[test]
fn a_wrong_activation_soft_cap_scale_or_rope_is_caught() {
    type Mistake = fn(&mut Op);
    let mistakes: [(&str, Mistake); 5] = [
        ("gemma3", use_plain_silu_in_ffn),
        ("gemma3", |op| {
            if let Op::SoftCap(cap) = op {
                *cap *= 1.1;
            }
        }),
        ("gemma4", |op| {
            if let Op::Columns(columns) = op {
                *columns = 0..columns.len();
            }
        }),
        ("gemma4-moe", |op| {
            if let Op::Route { expert_scales, .. } = op {
                *expert_scales = None;
            }
        }),
        ("gemma4-moe", |op| {
            if let Op::Route { logit_scale, .. } = op {
                *logit_scale *= 1.2;
            }
        }),
    ];
    for (name, mistake) in mistakes {
        assert_caught(name, in_each_op(mistake));
    }

    // Only the layers without a sliding window have RoPE frequencies of zero.
    let wrong_pairing = in_each_rope(|rope| {
        if rope.frequencies.contains(&0.0) {
            rope.pairing = Pairing::Neighbours;
        }
    });
    for name in ["gemma4", "gemma4-moe.gguf"] {
        assert_caught(name, &wrong_pairing);
    }
}

#[test]
fn layers_that_share_a_kv_cache_add_none_and_run_only_for_rows_with_logits() {
    let program = Fixture::named("gemma4").network().program;
    assert_eq!(program.caches().len(), 3);
    let attention = program.nodes().iter().filter(|node| matches!(node.op, Op::Attention { .. }));
    assert_eq!(Vec::from_iter(attention.map(|node| node.caches[0].0)), [0, 1, 2, 1, 2]);
    let mut sharing = program.nodes().iter().filter(|node| node.unit.layer >= Some(3));
    assert!(sharing.all(|node| program[node.outputs[0]].rows == Rows::Wanted));
}

#[test]
fn skipping_kv_sharing_layers_in_prefill_leaves_the_last_logits_unchanged() {
    let (fixture, limits) = (Fixture::named("gemma4"), Limits { sequences: 2, ..fixtures::limits() });
    fixture.check_last_rows(&mut fixtures::load(&fixture.network(), &fixtures::cpu(), &limits));
}

/// 27B's `query_pre_attn_scalar` is its hidden size over its heads, and not the size of a head.
#[test]
fn a_gguf_of_62_layers_has_the_scale_of_gemma_3_27b() {
    for (layers, scalar) in [(61, 8.0_f32), (62, 16.0)] {
        let file = edited_gguf("gemma3.gguf", |gguf| {
            gguf.set("gemma3.block_count", GgufValue::Integer(layers));
            gguf.set("gemma3.attention.head_count", GgufValue::Integer(2));
            for (stem, shape) in [("attn_q", [16, 32]), ("attn_output", [32, 16])] {
                gguf.tensors.insert(format!("blk.0.{stem}.weight"), GgufTensor::floats(&shape, &[0.0; 512]));
            }
            for (name, tensor) in gguf.tensors.clone().into_iter().filter(|(name, _)| name.starts_with("blk.0.")) {
                let copies = (1..layers).map(|layer| (name.replace(".0.", &format!(".{layer}.")), tensor.clone()));
                gguf.tensors.extend(copies);
            }
        });
        let program = network_at(file.path()).program;
        let is_scaled =
            |op: &Op| matches!(op, Op::Attention { shape, .. } if (shape.scale.powi(-2) - scalar).abs() < 1e-4);
        assert_eq!(program.nodes().iter().filter(|node| is_scaled(&node.op)).count(), layers as usize);
    }
}

#[test]
fn keys_and_values_that_are_stored_for_a_sharing_layer_are_skipped() {
    let folder = copy("gemma4");
    rename_tensors(folder.path(), |name| {
        let is_kv = ["k_proj", "v_proj", "k_norm"].iter().any(|kind| name.contains(&format!(".1.self_attn.{kind}")));
        [name.to_owned()].into_iter().chain(is_kv.then(|| name.replace(".1.", ".3."))).collect()
    });
    assert_same_model(folder.path(), "gemma4");

    let file = edited_gguf("gemma4.gguf", |gguf| {
        for stem in ["attn_k", "attn_v", "attn_k_norm"] {
            gguf.tensors.insert(format!("blk.3.{stem}.weight"), gguf.tensors[&format!("blk.1.{stem}.weight")].clone());
        }
    });
    assert_same_model(file.path(), "gemma4.gguf");
}

/// In GGUF the experts' scales have the name that an FP8 matrix's scale would have.
#[test]
fn the_experts_scales_apply_once_to_matrices_in_fp8() {
    const NAME: &str = "blk.0.ffn_down_exps.weight";
    let shape = [4, 32, 32];
    // The codes of 0.5, -1 and 0.25.
    let weights = [(0x30, 0.5), (0xb8, -1.0), (0x28, 0.25)].into_iter().cycle().take(shape.iter().product());
    let (bytes, values): (Vec<u8>, Vec<f32>) = weights.unzip();

    let tensors = [GgufTensor::floats(&shape, &values), GgufTensor { shape: shape.into(), kind: 43, bytes }];
    let [floats, fp8] =
        tensors.map(|tensor| edited_gguf("gemma4-moe.gguf", |gguf| drop(gguf.tensors.insert(NAME.into(), tensor))));
    assert_same_logits("gemma4-moe", floats.path(), fp8.path());
}

#[test]
fn a_missing_ffn_norm_does_not_fall_back_to_the_name_that_llama_uses() {
    let folder = copy("gemma3");
    rename_tensors(folder.path(), |name| Vec::from_iter((!name.contains("2.pre_feed")).then(|| name.to_owned())));
    assert_open_fails(folder.path(), &["layers.2.pre_feedforward_layernorm.weight` is missing"]);
    let file = edited_gguf("gemma3.gguf", |gguf| drop(gguf.tensors.remove("blk.2.ffn_norm.weight")));
    assert_open_fails(file.path(), &["`blk.2.ffn_norm.weight` is missing"]);
}

#[test]
fn settings_that_gemma_lacks_are_refused_by_name() {
    for (fixture, changes, cause) in [
        ("gemma3", json!({ "use_bidirectional_attention": true }), "`use_bidirectional_attention`"),
        ("gemma3", json!({ "attn_logit_softcapping": 50.0 }), "`attn_logit_softcapping`"),
        ("gemma3", json!({ "final_logit_softcapping": -1.0 }), "`final_logit_softcapping`"),
        ("gemma3", json!({ "hidden_activation": "relu" }), "`hidden_activation`"),
        ("gemma3", json!({ "query_pre_attn_scalar": 0 }), "`query_pre_attn_scalar`"),
        ("gemma3", json!({ "partial_rotary_factor": 0.5 }), "`partial_rotary_factor`"),
        (
            "gemma4-moe",
            json!({ "rope_parameters": { "full_attention": { "rope_type": "Proportional", "partial_rotary_factor": 0.25 } } }),
            "the RoPE type `Proportional`",
        ),
        ("gemma4-moe", json!({ "use_bidirectional_attention": "all" }), "`use_bidirectional_attention`"),
        ("gemma4-moe", json!({ "num_kv_shared_layers": 1 }), "layer 1 has no earlier cache"),
        ("gemma4-moe", json!({ "num_kv_shared_layers": 9 }), "layer 0 has no earlier cache"),
        ("gemma4-moe", json!({ "per_layer_config": { "1": { "sliding_window": 4 } } }), "`sliding_window`"),
        ("gemma4-moe", json!({ "hidden_size_per_layer_input": 4 }), "`vocab_size_per_layer_input`"),
    ] {
        let folder = copy_with_config(fixture, &changes);
        assert_open_fails(folder.path(), &[cause]);
    }
    let file = edited_gguf("gemma4.gguf", |gguf| gguf.set("gemma4.rope.dimension_count_swa", GgufValue::Integer(4)));
    assert_open_fails(file.path(), &["`gemma4.rope.dimension_count_swa` = 4"]);
}

#[test]
fn a_layer_cannot_share_a_cache_of_another_shape() {
    let folder = copy("gemma4-moe");
    let config = folder.path().join("config.json");
    let changes = json!({
        "layer_types": ["full_attention", "full_attention"], "num_kv_shared_layers": 1,
        "per_layer_config": { "1": { "head_dim": 16 } },
    });
    edit_json(&config, &changes);
    assert_open_fails(&config, &["layer 1", "other heads"]);
}
