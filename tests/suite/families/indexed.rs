//! What is particular to DeepSeek V3.2 and GLM-5: the indexer.

use offload::{
    Model, PlanOptions,
    internals::{checkpoint::gguf::Value, placement::Op},
};
use offload_kernels::{Pairing, Sparse, Visible};
use offload_placement::Hardware;
use serde_json::json;

use super::{
    assert_caught, in_each_op, in_each_rope,
    layouts::{assert_same, edited, network},
};
use crate::{
    files::containers::assert_refused,
    support::fixtures::{copy, edit_json},
};

#[test]
fn dense_attention_in_the_indexers_place_shows_and_so_does_one_token_more() {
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
fn deepseeks_indexer_pairs_other_values_than_its_attention() {
    assert_caught("deepseek_v32", in_each_rope(|rope| rope.pairing = Pairing::Neighbours));
}

#[test]
fn shared_indexers_may_be_stated_in_any_of_transformers_ways() {
    for settings in [
        json!({ "indexer_types": null, "index_topk_pattern": "FSF" }),
        json!({ "indexer_types": null, "index_topk_pattern": ["full", "shared", "full"] }),
        json!({ "indexer_types": null, "index_topk_freq": 2, "index_skip_topk_offset": 1 }),
    ] {
        let folder = copy("glm_moe_dsa");
        edit_json(&folder.path().join("config.json"), &settings);
        assert_same(folder.path(), "glm_moe_dsa");
    }
}

#[test]
fn a_layer_that_shares_may_store_an_indexer_of_its_own() {
    let folder = copy("glm_moe_dsa");
    edit_json(&folder.path().join("config.json"), &json!({ "indexer_types": ["full", "shared", "shared"] }));
    let program = network(folder.path()).program;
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
        let folder = copy("glm_moe_dsa");
        edit_json(&folder.path().join("config.json"), &settings);
        assert_refused(folder.path(), &[cause]);
    }
    let file =
        edited("deepseek_v32.gguf", |gguf| gguf.set("deepseek32.attention.indexer.head_count", Value::Integer(0)));
    assert_refused(file.path(), &["indexer's head count"]);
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
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        let hardware = Hardware::preset("rtx3090x2-64g").unwrap();
        let plan = Model::open(file.path()).unwrap().plan(&hardware, &PlanOptions::default()).unwrap();
        assert_eq!(plan.program().parameters(), parameters);
    }
}
