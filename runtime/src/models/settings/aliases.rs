//! The aliases of transformers' setting names: other `config.json` keys, and GGUF keys.

/// A table of transformers' names and their aliases. `{arch}` stands for a GGUF file's architecture.
pub type Aliases = &'static [(&'static str, &'static [&'static str])];

/// The aliases that all families share.
pub const USUAL: Aliases = &[
    ("hidden_size", &["{arch}.embedding_length"]),
    ("num_hidden_layers", &["{arch}.block_count"]),
    ("num_nextn_predict_layers", &["num_mtp_layers", "mtp_num_hidden_layers", "{arch}.nextn_predict_layers"]),
    ("max_position_embeddings", &["model_max_length", "{arch}.context_length"]),
    ("rms_norm_eps", &["{arch}.attention.layer_norm_rms_epsilon"]),
    ("num_attention_heads", &["{arch}.attention.head_count"]),
    ("num_key_value_heads", &["{arch}.attention.head_count_kv"]),
    ("head_dim", &["{arch}.attention.key_length"]),
    ("rotary_dim", &["{arch}.rope.dimension_count"]),
    ("q_lora_rank", &["{arch}.attention.q_lora_rank"]),
    ("kv_lora_rank", &["{arch}.attention.kv_lora_rank"]),
    ("qk_rope_head_dim", &["{arch}.rope.dimension_count"]),
    // Files with a whole `kv_b` state a head's sizes under the usual keys.
    ("qk_head_dim", &["{arch}.attention.key_length_mla", "{arch}.attention.key_length"]),
    ("v_head_dim", &["{arch}.attention.value_length_mla", "{arch}.attention.value_length"]),
    ("mamba_n_heads", &["{arch}.ssm.time_step_rank"]),
    ("mamba_n_groups", &["{arch}.ssm.group_count"]),
    ("mamba_d_state", &["{arch}.ssm.state_size"]),
    ("mamba_d_conv", &["{arch}.ssm.conv_kernel"]),
    ("linear_conv_kernel_dim", &["{arch}.ssm.conv_kernel"]),
    ("linear_num_key_heads", &["{arch}.ssm.group_count"]),
    ("linear_num_value_heads", &["{arch}.ssm.time_step_rank"]),
    ("linear_key_head_dim", &["{arch}.ssm.state_size"]),
    ("intermediate_size", &["{arch}.feed_forward_length"]),
    ("moe_intermediate_size", &["{arch}.feed_forward_length"]),
    ("first_k_dense_replace", &["{arch}.leading_dense_block_count"]),
    ("num_local_experts", &["num_experts", "n_routed_experts", "{arch}.expert_count"]),
    ("num_experts_per_tok", &["num_experts_per_token", "{arch}.expert_used_count"]),
    ("n_shared_experts", &["num_shared_experts"]),
    ("n_group", &["num_expert_group", "{arch}.expert_group_count"]),
    ("topk_group", &["{arch}.expert_group_used_count"]),
    ("norm_topk_prob", &["moe_renormalize", "{arch}.expert_weights_norm"]),
    ("routed_scaling_factor", &["{arch}.expert_weights_scale"]),
    ("hc_mult", &["{arch}.hyper_connection.count"]),
    ("hc_sinkhorn_iters", &["{arch}.hyper_connection.sinkhorn_iterations"]),
    ("hc_eps", &["{arch}.hyper_connection.epsilon"]),
    ("rope_theta", &["{arch}.rope.freq_base"]),
    // These are in RoPE's section.
    ("rope_type", &["type", "{arch}.rope.scaling.type"]),
    ("original_max_position_embeddings", &["{arch}.rope.scaling.original_context_length"]),
    ("beta_fast", &["{arch}.rope.scaling.yarn_beta_fast"]),
    ("beta_slow", &["{arch}.rope.scaling.yarn_beta_slow"]),
    ("truncate", &["{arch}.rope.scaling.yarn_truncate"]),
];
