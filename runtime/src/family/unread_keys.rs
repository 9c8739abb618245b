//! What becomes of a GGUF key under the architecture's name that the family has not read.
//!
//! It is refused, unless it is listed here. So a key that a later converter adds cannot change a model in silence.

/// Keys that change nothing in a text model's logits. One that ends in a dot stands for all that start so.
const HARMLESS: &[&str] = &[
    // The tensors show these too, and one that is missing, left over or of another shape is an error.
    "vocab_size",
    "feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "full_attention_interval",
    "attention.recurrent_layers",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    // These only qualify a setting or a kind of layer, and are read where that is in use.
    "expert_group_used_count",
    "attention.temperature_length",
    "rope.scale_linear",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "kda.gate_lower_bound",
    "kda.head_dim",
    "kda.safe_gate",
    // These concern images.
    "deepstack_mapping",
    "rope.section_order",
    "vision.",
    // llama.cpp passes over these too.
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "tensor_data_layout",
    "use_parallel_residual",
];

/// Settings with the values that turn them off. llama.cpp often takes zero for "not set".
const OFF: &[(&str, &[f32])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("classifier_free_guidance", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("leading_dense_block_count", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("pooling_type", &[0.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
];

/// Whether a model is the same without `key`. `number` is its value, if that is a number or a flag.
pub(super) fn changes_nothing(key: &str, number: Option<f32>, has_experts: bool) -> bool {
    let covers = |listed: &&str| key == *listed || (listed.ends_with('.') && key.starts_with(listed));
    let is_off = |(listed, off): &(&str, &[f32])| key == *listed && number.is_some_and(|number| off.contains(&number));
    // A dense model of a family of mixtures, such as Granite 4.0 Micro, still states them.
    let concerns_absent_experts = !has_experts && key.starts_with("expert_");
    HARMLESS.iter().any(covers) || OFF.iter().any(is_off) || concerns_absent_experts
}
