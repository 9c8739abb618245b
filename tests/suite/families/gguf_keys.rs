//! Tests that no GGUF key is ignored by accident: each changes the graph, is refused, or is documented as harmless.

use std::fs;

use offload::{
    Checkpoint,
    internals::{
        checkpoint::gguf::{Gguf, GgufValue},
        models::Network,
        placement::Program,
    },
};

use crate::support::{
    checkpoints::{assert_open_fails, assert_same_model, network_at},
    containers::edited_gguf,
    fixtures::{self, Fixture},
};

/// One file of each architecture, and of each kind of model within one.
const FILES: &[&str] = &[
    "llama.gguf",
    "llama-linear.gguf",
    "granite.gguf",
    "granite4.gguf",
    "granitemoe.gguf",
    "granite4-h-moe.gguf",
    "nemotron_h.gguf",
    "nemotron3-latent.gguf",
    "qwen2-yarn.gguf",
    "qwen3.gguf",
    "qwen3_moe.gguf",
    "qwen3_5.gguf",
    "qwen3_5_moe.gguf",
    "deepseek_v2.gguf",
    "deepseek_v3.gguf",
    "deepseek_v32.gguf",
    "glm_moe_dsa.gguf",
    "ling.gguf",
    "gpt_oss.gguf",
    "gemma3.gguf",
    "gemma4.gguf",
    "gemma4-moe.gguf",
    "qwen3_next.gguf",
    "qwen3_vl.gguf",
    "qwen3_vl_moe.gguf",
    "glm4_moe.gguf",
    "minimax_m2.gguf",
    "step3p5.gguf",
    "ministral3.gguf",
    "mistral4.gguf",
    "laguna.gguf",
];

/// What llama.cpp's converter writes or its loader reads for any of these architectures, and one key that it lacks.
const KEYS: &str = "
    attention.causal attention.head_count attention.head_count_kv attention.key_length attention.key_length_mla
    attention.key_length_swa attention.kv_lora_rank attention.layer_norm_epsilon attention.layer_norm_rms_epsilon
    attention.q_lora_rank attention.recurrent_layers attention.rope_pattern attention.scale attention.sliding_window
    attention.sliding_window_pattern attention.temperature_length attention.temperature_scale attention.value_length
    attention.value_length_mla attention.value_length_swa block_count classifier.activation classifier.output_labels
    classifier.pooling_type classifier_free_guidance context_length decision.labels decision.type deepstack_mapping
    embedding_length embedding_length_out embedding_scale expert_count expert_feed_forward_length expert_gating_func
    expert_group_count expert_group_used_count expert_shared_count expert_shared_feed_forward_length expert_used_count
    expert_weights_norm expert_weights_scale feed_forward_length full_attention_interval kda.gate_lower_bound
    kda.head_dim kda.safe_gate leading_dense_block_count logit_scale nextn_predict_layers pooling_type residual_scale
    rope.dimension_count rope.dimension_count_swa rope.dimension_sections rope.freq_base rope.freq_base_swa
    rope.scale_linear rope.scaling.alpha rope.scaling.attn_factor rope.scaling.factor rope.scaling.finetuned
    rope.scaling.original_context_length rope.scaling.type rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast
    rope.scaling.yarn_beta_slow rope.scaling.yarn_ext_factor rope.scaling.yarn_log_multiplier
    rope.scaling.yarn_truncate rope.section_order ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size
    ssm.time_step_rank swiglu_clamp_exp swiglu_clamp_shexp vocab_size decision.temperature.a norm_before_fc
    norm_before_residual target_hidden_size target_layers attention.shared_kv_layers embedding_length_per_layer_input
    final_logit_softcapping moe_every_n_layers n_deepstack_layers not_invented_yet";

fn full_key(fixture: &str, key: &str) -> String {
    let metadata = Gguf::open(&fixtures::path(fixture)).unwrap().metadata;
    format!("{}.{key}", metadata.require::<&str>("general.architecture").unwrap())
}

fn with_key(fixture: &str, key: &str, value: GgufValue<'_>) -> tempfile::NamedTempFile {
    edited_gguf(fixture, |gguf| gguf.set(&full_key(fixture, key), value))
}

/// The graph and the trained context, unless the file is refused.
fn outcome(file: &std::path::Path) -> Option<(Program, usize)> {
    let (network, _) = Network::outline(&Checkpoint::open(file).unwrap()).ok()?;
    Some((network.program, network.trained_context))
}

#[test]
fn a_key_that_changes_nothing_is_listed_as_harmless() {
    let docs = fs::read_to_string(fixtures::path("../../docs/reference/models.md")).unwrap();
    let (_, listed) = docs.split_once("### Harmless keys").unwrap();
    let listed = listed.split("\n#").next().unwrap();
    let is_listed = |key: &str| listed.contains(&format!("`{key}`"));
    for &fixture in FILES {
        let usual = outcome(&fixtures::path(fixture)).unwrap();
        let is_dense = usual.0.tensors().iter().all(|tensor| !tensor.name.contains("_exps"));
        let lacks_rope = usual.0.ropes().iter().all(|rope| rope.frequencies == [0.0]);
        for key in KEYS.split_whitespace() {
            let does_nothing = |value| outcome(with_key(fixture, key, value).path()).as_ref() == Some(&usual);
            let is_passed_over = [GgufValue::Integer(7), GgufValue::Integer(11)].into_iter().all(does_nothing);
            let is_harmless =
                is_listed(key) || (is_dense && key.starts_with("expert_")) || (lacks_rope && key.starts_with("rope."));
            assert!(!is_passed_over || is_harmless, "{key} of {fixture}");
        }
    }
}

#[test]
fn a_yarn_attn_factor_below_one_is_not_the_magnitude() {
    // DeepSeek-R1-0528-Qwen3-8B's value. Its factor is 4, as here, for which transformers gives 1.139.
    let file = with_key("qwen2-yarn.gguf", "rope.scaling.yarn_attn_factor", GgufValue::Float(0.878_248_856_286_941_9));
    let network = network_at(file.path());
    assert!((network.program.ropes()[0].magnitude - 1.138_629).abs() < 1e-6);
    Fixture::named("qwen2-yarn.gguf").check_engine(&mut fixtures::load(
        &network,
        &fixtures::cpu(),
        &fixtures::limits(),
    ));
}

#[test]
fn keys_that_llama_cpp_ignores_or_treats_as_unset_change_nothing() {
    for (fixture, key, value) in [
        ("qwen2-yarn.gguf", "attention.sliding_window", GgufValue::Integer(8)),
        ("qwen2-yarn.gguf", "use_parallel_residual", GgufValue::Bool(true)),
        ("qwen3.gguf", "vision.block_count", GgufValue::Integer(27)),
        ("qwen3_moe.gguf", "expert_group_count", GgufValue::Integer(0)),
        ("qwen3_moe.gguf", "expert_weights_scale", GgufValue::Float(0.0)),
        ("gpt_oss.gguf", "attention.sliding_window_pattern", GgufValue::Integer(2)),
    ] {
        assert_same_model(with_key(fixture, key, value).path(), fixture);
    }
}

#[test]
fn keys_that_would_change_the_arithmetic_in_llama_cpp_are_refused_by_name() {
    for (fixture, key, value) in [
        ("gpt_oss.gguf", "rope.freq_base_swa", GgufValue::Float(10.0)),
        ("gpt_oss.gguf", "attention.sliding_window_pattern", GgufValue::Integer(3)),
        ("gpt_oss.gguf", "attention.key_length_swa", GgufValue::Integer(4)),
        ("llama.gguf", "embedding_scale", GgufValue::Float(3.0)),
        ("qwen2-yarn.gguf", "rope.scaling.attn_factor", GgufValue::Float(0.5)),
        ("qwen2-yarn.gguf", "rope.scaling.yarn_log_multiplier", GgufValue::Float(1.0)),
        ("qwen3.gguf", "classifier_free_guidance", GgufValue::Bool(true)),
        ("qwen3_moe.gguf", "expert_group_count", GgufValue::Integer(2)),
        ("deepseek_v3.gguf", "attention.temperature_scale", GgufValue::Float(0.1)),
        ("ministral3.gguf", "rope.scaling.yarn_log_multiplier", GgufValue::Float(0.5)),
        ("laguna.gguf", "attention.sliding_window_pattern", GgufValue::Integer(2)),
    ] {
        assert_open_fails(with_key(fixture, key, value).path(), &[&full_key(fixture, key), "not supported"]);
    }
    let adapter = edited_gguf("llama.gguf", |gguf| gguf.set("general.type", GgufValue::String(b"adapter")));
    assert_open_fails(adapter.path(), &["not a model", "`adapter`"]);
}
