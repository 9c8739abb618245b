//! Tests DeepSeek V4 and GLM-5.3-Flash, whose hyper-connections mix several residual streams.

use std::fs;

use offload::{
    Model, PlanOptions,
    internals::{
        checkpoint::gguf::GgufValue,
        placement::{Hardware, Op, Rows},
    },
};
use offload_kernels::Scoring;
use serde_json::json;

use super::mutations::{assert_caught, in_each_op, in_each_rope, use_plain_silu_in_experts};
use crate::support::{
    checkpoints::{assert_open_fails, assert_same_model},
    command::assert_mentions,
    containers::{GgufTensor, edited_gguf, rename_tensors},
    fixtures::{self, Fixture, copy, edit_json},
    json::{open_config, planned_parameters, read_json},
};

const TABLE: &str = "blk.0.ffn_gate_tid2eid.weight";

#[test]
fn wrong_sinkhorn_rounds_swiglu_limits_or_position_biases_are_caught() {
    let mistakes: [fn(&mut Op); 3] = [
        |op| {
            if let Op::HyperConnection { shape, .. } = op {
                shape.rounds = shape.rounds.min(1);
            }
        },
        use_plain_silu_in_experts,
        |op| {
            if let Op::Compress { position_bias, .. } = op {
                *position_bias = None;
            }
        },
    ];
    for name in ["deepseek_v4", "glm5_next"] {
        for mistake in mistakes {
            assert_caught(name, in_each_op(mistake));
        }
    }
}

#[test]
fn wrong_router_scores_or_rope_in_v4_are_caught() {
    let sigmoid = |op: &mut Op| {
        if let Op::Route { routing, .. } = op {
            routing.scoring = Scoring::Sigmoid;
        }
    };
    assert_caught("deepseek_v4", in_each_op(sigmoid));
    assert_caught("deepseek_v4", in_each_rope(|rope| rope.lag = 0));
    assert_caught("deepseek_v4", in_each_rope(|rope| rope.frequencies.iter_mut().for_each(|it| *it = it.abs())));
}

#[test]
fn the_token_to_expert_table_must_name_distinct_experts_that_exist() {
    for experts in [[0, 1, 6], [0, 1, -1], [2, 1, 2]] {
        let file = edited_gguf("deepseek_v4.gguf", |gguf| {
            gguf.tensors.get_mut(TABLE).unwrap().bytes[7 * 12..][..12]
                .copy_from_slice(bytemuck::bytes_of::<[i32; 3]>(&experts))
        });
        let machine = offload::Machine::detect(&fixtures::cpu()).unwrap();
        let loaded = Model::open(file.path()).and_then(|model| model.load(&machine, &PlanOptions::default()));
        assert_mentions(&loaded.err().unwrap().to_string(), &[TABLE, "3 different experts of 6", "token 7"]);
    }
    let floats = edited_gguf("deepseek_v4.gguf", |gguf| {
        gguf.tensors.insert(TABLE.into(), GgufTensor::floats(&[101, 3], &[0.0; 303]));
    });
    assert_open_fails(floats.path(), &[TABLE, "integers"]);
}

#[test]
fn v4_may_state_a_multi_token_layer_that_it_lacks_and_hold_biases_for_images() {
    let file = edited_gguf("deepseek_v4.gguf", |gguf| {
        gguf.set("deepseek4.nextn_predict_layers", GgufValue::Integer(1));
        gguf.tensors.insert("blk.0.exp_probs_b_vl.bias".into(), GgufTensor::floats(&[6], &[1.0; 6]));
        gguf.tensors.get_mut("blk.1.attn_output_a.weight").unwrap().shape = vec![2, 10, 32];
    });
    assert_same_model(file.path(), "deepseek_v4.gguf");

    let folder = copy("deepseek_v4");
    rename_tensors(folder.path(), |name| match name {
        "layers.1.ffn.gate.bias" => {
            [name, "layers.1.ffn.gate.bias_vl", "layers.0.ffn.gate.bias", "mtp.0.ffn.gate.bias"]
                .map(String::from)
                .into()
        }
        _ => vec![name.into()],
    });
    assert_same_model(folder.path(), "deepseek_v4");
}

/// By default, transformers undoes only some of its own renaming.
#[test]
fn v4_may_have_half_of_transformers_names() {
    let folder = copy("deepseek_v4");
    rename_tensors(folder.path(), |name| {
        let name = name.replace("embed.", "embed_tokens.").replace("hc_head_", "hc_head.hc_");
        vec![if name == "head.weight" { name } else { format!("model.{}", name.replace("kv_norm", "norm")) }]
    });
    assert_same_model(folder.path(), "deepseek_v4");
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    for (fixture, changes, cause) in [
        ("deepseek_v4", json!({ "scoring_func": "sigmoid" }), "`scoring_func`"),
        ("deepseek_v4", json!({ "hc_mult": 9 }), "residual streams of 9"),
        ("deepseek_v4", json!({ "hc_sinkhorn_iters": 0 }), "hc_sinkhorn_iters is 0"),
        ("deepseek_v4", json!({ "compress_ratios": [0, 4] }), "compress_ratios"),
        ("deepseek_v4", json!({ "o_groups": 3 }), "4 heads cannot share 3"),
        ("glm5_next", json!({ "index_kpool_always_select_tail": false }), "`index_kpool_always_select_tail`"),
        ("glm5_next", json!({ "index_topk": 21 }), "21 tokens in pools of 4"),
        ("glm5_next", json!({ "qk_rope_head_dim": 8 }), "`qk_rope_head_dim`"),
    ] {
        let folder = copy(fixture);
        let path = folder.path().join("config.json");
        let config = read_json(&path);
        fs::write(&path, config.get("text_config").unwrap_or(&config).to_string()).unwrap();
        edit_json(&path, &changes);
        assert_open_fails(folder.path(), &[cause]);
    }
}

#[test]
fn after_the_last_attention_only_rows_with_logits_have_residual_streams() {
    for name in ["deepseek_v4", "glm5_next"] {
        let program = Fixture::named(name).network().program;
        let sums = program.nodes().iter().filter(|node| node.op == Op::AddToStreams);
        let rows: Vec<Rows> = sums.map(|node| program[node.outputs[0]].rows).collect();
        assert_eq!(rows, [Rows::All, Rows::All, Rows::All, Rows::All, Rows::Wanted, Rows::Wanted]);
    }
}

/// The sizes are the defaults of transformers' classes. V4's ratios and YaRN, and GLM's pools, are as other projects
/// quote the published files.
fn published() -> [serde_json::Value; 2] {
    let ratios = [&[0, 0], &[4, 128].repeat(20)[..], &[4, 0]].concat();
    let v4 = json!({
        "model_type": "deepseek_v4", "vocab_size": 129280, "max_position_embeddings": 1048576, "hidden_size": 4096,
        "num_hidden_layers": 43, "num_nextn_predict_layers": 1, "num_attention_heads": 64, "qk_rope_head_dim": 64,
        "compress_ratios": ratios, "rope_theta": 10000, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "num_experts_per_tok": 6, "topk_method": "noaux_tc", "expert_dtype": "fp4",
        "rope_scaling": { "type": "yarn", "factor": 16, "original_max_position_embeddings": 65536 },
        "quantization_config": { "quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0" },
    });
    let glm = json!({
        "vocab_size": 154880, "max_position_embeddings": 1048576, "hidden_size": 4096, "num_hidden_layers": 45,
        "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
        "index_kpool": 4, "intermediate_size": 12288, "moe_intermediate_size": 2048, "n_routed_experts": 288,
        "num_experts_per_tok": 8, "quantization_config": { "quant_method": "fp8", "weight_block_size": [128, 128] },
    });
    [v4, json!({ "model_type": "glm5_next", "text_config": glm })]
}

/// The counts are of what transformers stores for the text models. GLM's published 320B includes its multi-token layer.
#[test]
fn v4_and_glm_plan_with_transformers_parameter_counts() {
    for (config, parameters) in published().iter().zip([284_334_567_511, 313_326_811_966]) {
        assert_eq!(planned_parameters(config), parameters);
    }
}

#[test]
fn residual_streams_are_transferred_only_between_cards_and_to_the_head() {
    let mut hardware = Hardware::preset("rtx3090x2-64g").unwrap();
    hardware.memory_mut(offload::placement::DeviceId::HOST).budget_bytes = 1 << 40;
    for config in published() {
        let plan = open_config(&config).plan(&hardware, &PlanOptions::default()).unwrap();
        let received = plan.schedule().segments.iter().flat_map(|segment| &segment.receives);
        let wide = received.filter(|transfer| plan.program()[transfer.value].width == 4 * 4096).count();
        assert!(wide <= 2, "{wide} crossings in {}", config["model_type"]);
    }
}
