//! Tests DeepSeek V3.2 and GLM-5, whose indexer chooses the tokens for sparse attention.

use offload::internals::{checkpoint::gguf::GgufValue, placement::Op};
use offload_kernels::{Pairing, Sparse, Visible};
use serde_json::json;

use super::mutations::{assert_caught, in_each_op, in_each_rope};
use crate::support::{
    checkpoints::{assert_open_fails, assert_same_model, network_at},
    containers::edited_gguf,
    json::{copy_with_config, planned_parameters},
};

#[test]
fn dense_attention_or_one_more_indexed_token_is_caught() {
    for name in ["deepseek_v32", "glm_moe_dsa.gguf"] {
        for budget in [12, 128] {
            let edit = |op: &mut Op| match op {
                Op::Index(indexer) => indexer.keep = budget,
                Op::SparseAttention { shape: Sparse { visible: Visible::Chosen { keep, .. }, .. }, .. } => {
                    *keep = budget
                }
                _ => {}
            };
            assert_caught(name, in_each_op(edit));
        }
    }
}

#[test]
fn the_wrong_rope_pairing_in_the_indexer_is_caught() {
    assert_caught("deepseek_v32", in_each_rope(|rope| rope.pairing = Pairing::Neighbours));
}

#[test]
fn shared_indexers_may_be_stated_in_any_of_transformers_ways() {
    for settings in [
        json!({ "indexer_types": null, "index_topk_pattern": "FSF" }),
        json!({ "indexer_types": null, "index_topk_pattern": ["full", "shared", "full"] }),
        json!({ "indexer_types": null, "index_topk_freq": 2, "index_skip_topk_offset": 1 }),
    ] {
        let folder = copy_with_config("glm_moe_dsa", &settings);
        assert_same_model(folder.path(), "glm_moe_dsa");
    }
}

#[test]
fn a_layer_that_shares_may_store_an_indexer_of_its_own() {
    let folder = copy_with_config("glm_moe_dsa", &json!({ "indexer_types": ["full", "shared", "shared"] }));
    let program = network_at(folder.path()).program;
    assert_eq!(program.nodes().iter().filter(|node| matches!(node.op, Op::Index(_))).count(), 1);
}

#[test]
fn an_indexer_that_cannot_run_is_refused() {
    for (settings, cause) in [
        (json!({ "indexer_types": ["shared", "full", "full"] }), "first layer has no indexer"),
        (json!({ "indexer_types": null, "index_topk_pattern": "FS" }), "no F or S for layer 2"),
        (json!({ "index_topk": 0 }), "budget is 0"),
        (json!({ "index_topk": 1 << 20 }), "indexer's budget"),
        (json!({ "indexer_rope_interleave": false }), "indexer_rope_interleave"),
    ] {
        let folder = copy_with_config("glm_moe_dsa", &settings);
        assert_open_fails(folder.path(), &[cause]);
    }
    let file = edited_gguf("deepseek_v32.gguf", |gguf| {
        gguf.set("deepseek32.attention.indexer.head_count", GgufValue::Integer(0))
    });
    assert_open_fails(file.path(), &["indexer's head count"]);
}

/// The sizes and the counts are those of transformers' classes, with the routers' selection biases.
#[test]
fn deepseek_v32_and_glm_5_plan_with_transformers_parameter_counts() {
    let deepseek = json!({
        "model_type": "deepseek_v32", "vocab_size": 129280, "max_position_embeddings": 163840,
        "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
        "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "num_nextn_predict_layers": 1,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
        "quantization_config": { "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128] },
    });
    let glm = |period: usize| {
        json!({
            "model_type": "glm_moe_dsa", "vocab_size": 154880, "max_position_embeddings": 202752,
            "num_hidden_layers": 78, "hidden_size": 6144, "intermediate_size": 12288, "moe_intermediate_size": 2048,
            "num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512,
            "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
            "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
            "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
            "index_topk_freq": period, "index_skip_topk_offset": 3,
        })
    };
    for (config, parameters) in [(deepseek, 671_877_944_064), (glm(1), 743_911_218_432), (glm(4), 743_377_019_904)] {
        assert_eq!(planned_parameters(&config), parameters);
    }
}
