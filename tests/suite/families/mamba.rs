//! Tests the Mamba-2 hybrids Nemotron and Granite 4: their published sizes, and the settings that are refused.

use offload::internals::{
    checkpoint::gguf,
    placement::{Op, Rows},
};
use serde_json::{Value, json};

use super::mutations::{assert_caught, in_each_op, in_each_rope};
use crate::support::{
    checkpoints::{assert_open_fails, network_at},
    containers::edited_gguf,
    fixtures::Fixture,
    json::{copy_with_config, merged, planned_parameters},
};

/// Nemotron 3 Nano and Super.
fn nemotrons() -> [Value; 2] {
    let nano = json!({
        "model_type": "nemotron_h", "vocab_size": 131072, "max_position_embeddings": 262144, "hidden_size": 2688,
        "num_hidden_layers": 52, "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": null,
        "rope_theta": 10000, "partial_rotary_factor": 1.0, "layer_norm_epsilon": 1e-5, "expand": 2,
        "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
        "mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "mlp_bias": false, "use_conv_bias": true,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 3712, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5,
    });
    let layers = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME";
    let larger = json!({
        "hidden_size": 4096, "num_hidden_layers": 88, "hybrid_override_pattern": layers, "mamba_num_heads": 128,
        "n_routed_experts": 512, "num_experts_per_tok": 22, "moe_intermediate_size": 2688, "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376, "routed_scaling_factor": 5.0,
        "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E",
    });
    [nano.clone(), merged(nano, larger)]
}

/// Granite 4.0 H Micro, H Tiny and H Small. The sizes of the first and the last are from memory.
fn granites() -> [Value; 3] {
    let layers: Vec<_> = (0..40).map(|layer| if layer % 10 == 5 { "attention" } else { "mamba" }).collect();
    let sizes = [
        (2048, [32, 8], [0, 0], [8192, 8192]),
        (1536, [12, 4], [64, 6], [512, 1024]),
        (4096, [32, 8], [72, 10], [768, 1536]),
    ];
    sizes.map(|(width, [heads, kv_heads], [experts, used], [expert_width, shared_width])| {
        json!({
            "model_type": "granitemoehybrid", "vocab_size": 100352, "max_position_embeddings": 131072,
            "hidden_size": width, "num_hidden_layers": 40, "layer_types": layers, "tie_word_embeddings": true,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "position_embedding_type": "nope",
            "num_local_experts": experts, "num_experts_per_tok": used,
            "intermediate_size": expert_width, "shared_intermediate_size": shared_width,
            "mamba_n_heads": width / 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1,
        })
    })
}

/// The counts are those of the published files' tensors, less Super's multi-token head.
#[test]
fn nemotrons_and_granites_plan_with_their_published_parameter_counts() {
    let ([nano, nemotron_super], [micro, tiny, small]) = (nemotrons(), granites());
    for (config, parameters) in [
        (nano, 31_577_940_288),
        (nemotron_super, 120_668_707_840),
        (micro, 3_191_396_096),
        (tiny, 6_939_037_248),
        (small, 32_207_337_984),
    ] {
        assert_eq!(planned_parameters(&config), parameters);
    }
}

#[test]
fn an_added_rope_or_a_wrong_decay_rate_is_caught() {
    let other_rates = |op: &mut Op| {
        if let Op::DeltaAttention { weights, .. } = op {
            weights.rates = weights.decay_bias;
        }
    };
    for name in ["nemotron3", "granite4-h.gguf"] {
        assert_caught(name, in_each_rope(|rope| rope.frequencies.fill(1.0)));
        assert_caught(name, in_each_op(other_rates));
    }
}

#[test]
fn a_key_turns_rope_off_in_any_granite_file() {
    let file =
        edited_gguf("granite4.gguf", |gguf| gguf.set("granite.rope.scaling.finetuned", gguf::GgufValue::Bool(false)));
    assert_eq!(network_at(file.path()).program.ropes()[0].frequencies, [0.0]);
}

#[test]
fn the_layers_after_the_last_mixer_run_only_for_rows_with_logits() {
    let program = Fixture::named("nemotron3").network().program;
    let experts = program.nodes().iter().filter(|node| matches!(node.op, Op::Experts(_)));
    let rows: Vec<Rows> = experts.map(|node| program[node.outputs[0]].rows).collect();
    assert_eq!(rows, [Rows::All, Rows::Wanted]);
}

#[test]
fn unsupported_settings_and_impossible_sizes_are_refused() {
    for (fixture, changes, cause) in [
        ("nemotron3", json!({ "mlp_hidden_act": "silu" }), "`mlp_hidden_act`"),
        ("nemotron3", json!({ "mlp_bias": true }), "`mlp_bias`"),
        ("nemotron3", json!({ "use_bias": true }), "`use_bias`"),
        ("nemotron3", json!({ "conv_kernel": 3 }), "`conv_kernel`"),
        ("nemotron3", json!({ "sliding_window": 8 }), "`sliding_window`"),
        ("nemotron3", json!({ "time_step_limit": [0.0, 0.1] }), "`time_step_limit`"),
        ("nemotron3", json!({ "hybrid_override_pattern": "MEM" }), "lists 3 layers"),
        ("nemotron3", json!({ "hybrid_override_pattern": "MEMXE" }), "layer type `X`"),
        ("nemotron3", json!({ "hybrid_override_pattern": "EEEEE" }), "no layer has"),
        ("nemotron3", json!({ "n_groups": 3 }), "cannot share 3"),
        ("nemotron3", json!({ "n_groups": 0 }), "count is 0"),
        ("nemotron3", json!({ "ssm_state_size": 512 }), "states of 512"),
        ("granite4-h", json!({ "mamba_conv_bias": false }), "`mamba_conv_bias`"),
        ("granite4-h", json!({ "mamba_n_heads": 0 }), "head"),
        ("granite4-h", json!({ "layer_types": ["mamba", "conv", "mamba"] }), "layer type `conv`"),
    ] {
        let folder = copy_with_config(fixture, &changes);
        assert_open_fails(folder.path(), &[cause]);
    }
}
