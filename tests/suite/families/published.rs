//! Tests that the `config.json` of published models gives their published parameter counts.

use offload::{PlanOptions, internals::placement::Op};
use serde_json::{Value, json};

use crate::{
    gpu::rig::GPU,
    planner::machines::cpu_and_gpu,
    support::json::{merged, open_config, planned_parameters},
};

fn longcat_flash() -> Value {
    json!({
        "architectures": ["LongcatFlashForCausalLM"], "vocab_size": 131072, "max_position_embeddings": 131072,
        "num_layers": 28, "hidden_size": 6144, "ffn_hidden_size": 12288, "expert_ffn_hidden_size": 2048,
        "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 512, "zero_expert_num": 256, "moe_topk": 12, "routed_scaling_factor": 6.0,
    })
}

#[test]
fn parameter_counts_are_the_published_ones() {
    let deepseek_v3 = json!({
        "model_type": "deepseek_v3", "vocab_size": 129280, "max_position_embeddings": 163840,
        "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
        "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    });
    let gpt_oss_120b = json!({
        "model_type": "gpt_oss", "vocab_size": 201088, "max_position_embeddings": 131072,
        "num_hidden_layers": 36, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "num_local_experts": 128, "num_experts_per_tok": 4,
    });
    for (config, billions) in [(longcat_flash(), "560.7"), (deepseek_v3, "671.0"), (gpt_oss_120b, "116.8")] {
        assert_eq!(format!("{:.1}", open_config(&config).network().program.parameters() as f64 / 1e9), billions);
    }
}

/// The counts are transformers' for the text models, with Gemma 4's scalar of each layer.
#[test]
fn gemmas_plan_with_transformers_parameter_counts() {
    let gemma3_1b = json!({
        "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912,
        "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512,
    });
    let gemma3_27b = json!({
        "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504, "sliding_window": 1024,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168,
        "rope_scaling": { "rope_type": "linear", "factor": 8.0 },
    });
    let kinds = (1..=35).map(|layer| if layer % 5 == 0 { "full_attention" } else { "sliding_attention" });
    let e2b = json!({
        "num_hidden_layers": 35, "hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1,
        "num_kv_shared_layers": 20, "use_double_wide_mlp": true, "layer_types": Vec::from_iter(kinds),
    });
    let e4b = json!({
        "num_hidden_layers": 42, "hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2,
        "num_kv_shared_layers": 18,
    });
    let a4b = json!({
        "hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": true,
        "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    });
    let gemma4_31b = json!({
        "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504, "hidden_size_per_layer_input": 0,
        "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": true,
        "sliding_window": 1024,
    });
    for (family, text_config, parameters) in [
        ("gemma3", gemma3_1b, 999_885_952),
        ("gemma3", gemma3_27b, 27_009_346_304),
        ("gemma4", e2b, 4_628_569_379),
        ("gemma4", e4b, 7_463_013_418),
        ("gemma4", a4b, 25_233_141_790),
        ("gemma4", gemma4_31b, 30_697_345_340),
    ] {
        let config = json!({ "model_type": family, "text_config": text_config });
        assert_eq!(planned_parameters(&config), parameters);
    }
}

/// Keys that most published files have, and that change nothing.
fn with_usual_keys(config: Value) -> Value {
    let usual = json!({
        "attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02, "use_cache": true,
        "tie_word_embeddings": false, "torch_dtype": "bfloat16", "transformers_version": "4.57.0",
    });
    merged(usual, config)
}

fn qwen3_next_80b() -> Value {
    json!({
        "model_type": "qwen3_next", "vocab_size": 151936, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6,
        "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 5120, "full_attention_interval": 4,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
        "rope_theta": 1e7, "rope_scaling": null, "partial_rotary_factor": 0.25, "use_sliding_window": false,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128,
        "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512, "norm_topk_prob": true,
        "shared_expert_intermediate_size": 512, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "output_router_logits": false, "router_aux_loss_coef": 0.001,
    })
}

/// GLM-4.5-Air, GLM-4.5 to 4.7, and GLM-4.7-Flash.
fn glms() -> [Value; 3] {
    let shared = json!({
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "rope_scaling": null, "num_nextn_predict_layers": 1,
        "n_group": 1, "topk_group": 1, "n_shared_experts": 1, "norm_topk_prob": true, "first_k_dense_replace": 1,
    });
    let air = json!({
        "model_type": "glm4_moe", "vocab_size": 151552, "max_position_embeddings": 131072,
        "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944, "moe_intermediate_size": 1408,
        "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": true,
        "partial_rotary_factor": 0.5, "use_qk_norm": false,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "routed_scaling_factor": 1.0,
    });
    let larger = json!({
        "num_hidden_layers": 92, "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536,
        "use_qk_norm": true, "n_routed_experts": 160, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
    });
    let flash = json!({
        "model_type": "glm4_moe_lite", "vocab_size": 154880, "max_position_embeddings": 202752,
        "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536,
        "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "attention_bias": false,
        "partial_rotary_factor": 1.0, "topk_method": "noaux_tc",
        "n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
    });
    [air.clone(), merged(air, larger), flash].map(|own| merged(shared.clone(), own))
}

fn minimax_m2() -> Value {
    let quantization = json!({
        "quant_method": "fp8", "fmt": "float8_e4m3fn", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
        "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
    });
    json!({
        "model_type": "minimax_m2", "vocab_size": 200064, "max_position_embeddings": 196608, "rms_norm_eps": 1e-6,
        "num_hidden_layers": 62, "hidden_size": 3072, "intermediate_size": 1536, "mlp_intermediate_size": 8192,
        "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "attn_type_list": vec![1; 62],
        "rope_theta": 5e6, "rotary_dim": 64, "sliding_window": null, "use_qk_norm": true, "qk_norm_type": "per_layer",
        "num_local_experts": 256, "num_experts_per_tok": 8, "scoring_func": "sigmoid", "use_routing_bias": true,
        "shared_intermediate_size": 0, "use_mtp": true, "num_mtp_modules": 3, "mtp_transformer_layers": 1,
        "quantization_config": quantization,
    })
}

/// Qwen3-VL-8B and 30B-A3B.
fn qwen3_vls() -> [Value; 2] {
    let shared = json!({
        "vocab_size": 151936, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "attention_bias": false,
        "num_attention_heads": 32, "head_dim": 128, "rope_theta": 5e6,
        "rope_scaling": { "rope_type": "default", "mrope_interleaved": true, "mrope_section": [24, 20, 20] },
    });
    let dense = json!({
        "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8,
    });
    let mixture = json!({
        "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
        "decoder_sparse_step": 1, "mlp_only_layers": [],
    });
    [("qwen3_vl", dense), ("qwen3_vl_moe", mixture)].map(|(family, own)| {
        json!({ "model_type": family, "text_config": merged(shared.clone(), own), "vision_config": { "depth": 27 } })
    })
}

/// Its lists go on through three multi-token layers.
fn step_3_5() -> Value {
    let by_kind = |full: Value, sliding: Value| {
        Vec::from_iter((0..48).map(|layer| if layer % 4 == 0 { full.clone() } else { sliding.clone() }))
    };
    let limits = |limit: f32| Vec::from_iter((0..48).map(|layer| if matches!(layer, 43 | 44) { limit } else { 0.0 }));
    let attention = json!({
        "att_impl_type": "GQA", "num_attention_heads": 64, "num_attention_groups": 8, "head_dim": 128,
        "attention_other_setting": {
            "attention_type": "sliding_attention", "num_attention_heads": 96, "num_attention_groups": 8, "head_dim": 128,
        },
        "layer_types": by_kind(json!("full_attention"), json!("sliding_attention")), "sliding_window": 512,
        "rope_theta": by_kind(json!(5e6), json!(1e4)), "partial_rotary_factors": by_kind(json!(0.5), json!(1.0)),
        "rope_scaling": {
            "rope_type": "llama3", "factor": 2.0, "original_max_position_embeddings": 131072,
            "low_freq_factor": 1.0, "high_freq_factor": 32.0,
        },
        "yarn_only_types": ["full_attention"], "use_rope_layers": [],
        "use_qk_norm": true, "use_head_wise_attn_gate": true, "sink": false,
    });
    let others = json!({
        "model_type": "step3p5", "vocab_size": 128896, "max_position_embeddings": 262144, "zero_centered": true,
        "num_hidden_layers": 45, "num_nextn_predict_layers": 3, "hidden_size": 4096, "intermediate_size": 11264,
        "use_moe": true, "moe_layers_enum": Vec::from_iter((3..45).map(|layer| layer.to_string())).join(","),
        "moe_num_experts": 288, "moe_top_k": 8, "moe_intermediate_size": 1280, "share_expert_dim": 1280,
        "moe_layer_offset": 0, "moe_every_n_layer": 1, "moe_router_activation": "sigmoid", "need_fp32_gate": true,
        "moe_router_scaling_factor": 3.0, "use_moe_router_bias": true, "norm_expert_weight": true,
        "swiglu_limits": limits(7.0), "swiglu_limits_shared": limits(16.0),
    });
    merged(attention, others)
}

/// The counts are transformers' for the text models, with their selection biases and without multi-token layers.
#[test]
fn mixtures_plan_with_transformers_parameter_counts() {
    let ([glm_air, glm, glm_flash], [qwen3_vl_8b, qwen3_vl_30b]) = (glms(), qwen3_vls());
    for (config, parameters) in [
        (qwen3_next_80b(), 79_674_391_296),
        (glm_air, 106_852_251_264),
        (glm, 352_797_829_024),
        (glm_flash, 29_943_393_920),
        (minimax_m2(), 228_689_764_864),
        (qwen3_vl_8b, 8_190_735_360),
        (qwen3_vl_30b, 30_532_122_624),
        (step_3_5(), 196_956_130_368),
        (json!({ "model_type": "step3p7", "text_config": step_3_5() }), 196_956_130_368),
    ] {
        assert_eq!(planned_parameters(&with_usual_keys(config)), parameters);
    }
}

/// Mistral Small 3.1, Ministral 3 3B and 8B, Devstral Small 2, Devstral 2 and Mistral Small 4.
fn mistrals() -> [Value; 6] {
    let yarn = |theta: f64, factor: f64, original: usize| {
        json!({
            "rope_type": "yarn", "type": "yarn", "rope_theta": theta, "factor": factor,
            "original_max_position_embeddings": original, "beta_fast": 32.0, "beta_slow": 1.0,
            "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        })
    };
    let fp8 = json!({
        "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null, "dequantize": false,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    });
    let small = json!({
        "model_type": "mistral", "vocab_size": 131072, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 32768, "sliding_window": null,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    });
    let ministral = |own: Value| {
        merged(merged(small.clone(), json!({ "model_type": "ministral3", "max_position_embeddings": 262144 })), own)
    };
    let ministral_3b = ministral(json!({
        "num_hidden_layers": 26, "hidden_size": 3072, "intermediate_size": 9216, "tie_word_embeddings": true,
        "rope_parameters": yarn(1e6, 16.0, 16384),
    }));
    let ministral_8b = ministral(json!({
        "num_hidden_layers": 34, "hidden_size": 4096, "intermediate_size": 14336,
        "rope_parameters": yarn(1e6, 16.0, 16384),
    }));
    let devstral_small =
        ministral(json!({ "max_position_embeddings": 393216, "rope_parameters": yarn(1e8, 48.0, 8192) }));
    let devstral = ministral(json!({
        "num_hidden_layers": 88, "hidden_size": 12288, "intermediate_size": 28672, "num_attention_heads": 96,
        "rope_parameters": merged(yarn(1e6, 64.0, 4096), json!({ "mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0 })),
        "quantization_config": fp8,
    }));
    let small_4 = json!({
        "model_type": "mistral4", "vocab_size": 131072, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-6,
        "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 2048,
        "num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": 1024, "kv_lora_rank": 256,
        "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 128, "qk_head_dim": 128,
        "n_routed_experts": 128, "num_experts_per_tok": 4, "n_shared_experts": 1, "first_k_dense_replace": 0,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0, "mlp_bias": false,
        "rope_interleave": true, "rope_parameters": yarn(1e4, 128.0, 8192), "sliding_window": null,
    });
    let wrapped = |text: Value| json!({ "model_type": "mistral3", "text_config": text, "dtype": "bfloat16" });
    let in_fp8 = |text: Value| merged(wrapped(text), json!({ "quantization_config": fp8 }));
    let small = wrapped(merged(small, json!({ "rope_theta": 1e9 })));
    [small, in_fp8(ministral_3b), in_fp8(ministral_8b), in_fp8(devstral_small), devstral, in_fp8(small_4)]
}

/// Laguna XS.2, S and M.1.
fn lagunas() -> [Value; 3] {
    let yarn = |factor: f64, original: usize, beta_fast: f64, attention_factor: f64| {
        json!({
            "rope_type": "yarn", "rope_theta": 5e5, "factor": factor, "original_max_position_embeddings": original,
            "beta_fast": beta_fast, "beta_slow": 1.0, "attention_factor": attention_factor, "partial_rotary_factor": 0.5,
        })
    };
    let feed_forwards = |layers: usize, dense: usize| [vec!["dense"; dense], vec!["sparse"; layers - dense]].concat();
    let windowed = |layers: usize, heads: usize, yarn: Value| {
        let kinds = ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"];
        let sliding = json!({ "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0 });
        json!({
            "num_hidden_layers": layers, "mlp_layer_types": feed_forwards(layers, 1), "sliding_window": 512,
            "layer_types": kinds.repeat(layers / 4), "gating": "per-head", "mlp_only_layers": [0],
            "num_attention_heads": 48, "num_attention_heads_per_layer": ([48, heads, heads, heads].repeat(layers / 4)),
            "rope_parameters": { "full_attention": yarn, "sliding_attention": sliding },
        })
    };
    let xs = windowed(40, 64, yarn(64.0, 4096, 64.0, 1.4158883083359672));
    let s = windowed(48, 72, yarn(128.0, 8192, 32.0, 1.4852030263919618));
    let s = merged(s, json!({ "max_position_embeddings": 1048576 }));
    let whole_heads = merged(yarn(32.0, 4096, 64.0, 1.0), json!({ "partial_rotary_factor": 1.0 }));
    let m = json!({
        "num_hidden_layers": 70, "mlp_layer_types": feed_forwards(70, 3), "sliding_window": 0,
        "num_attention_heads": 64, "gating": "per-element", "moe_routed_scaling_factor": 1.0,
        "rope_parameters": { "full_attention": whole_heads },
    });
    let models = [(xs, 2048, 512, 8), (s, 3072, 1024, 10), (m, 4096, 1024, 16)];
    models.map(|(layers, width, expert_width, used)| {
        let others = json!({
            "model_type": "laguna", "vocab_size": 100352, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6,
            "hidden_size": width, "intermediate_size": 4 * width, "num_key_value_heads": 8, "head_dim": 128,
            "moe_intermediate_size": expert_width, "shared_expert_intermediate_size": expert_width,
            "num_experts": 256, "num_experts_per_tok": used, "norm_topk_prob": true, "moe_routed_scaling_factor": 2.5,
            "moe_apply_router_weight_on_input": false, "moe_router_logit_softcapping": 0.0, "attention_bias": false,
        });
        with_usual_keys(merged(others, layers))
    })
}

/// The counts are transformers' for the text models.
#[test]
fn mistrals_and_lagunas_plan_with_transformers_parameter_counts() {
    let ([small, ministral_3b, ministral_8b, devstral_small, devstral, small_4], [xs, s, m]) = (mistrals(), lagunas());
    for (config, parameters) in [
        (small, 23_572_403_200),
        (ministral_3b, 3_429_006_336),
        (ministral_8b, 8_489_553_920),
        (devstral_small, 23_572_403_200),
        (devstral, 125_025_988_608),
        (small_4, 118_972_826_624),
        (xs, 33_442_617_088),
        (s, 117_561_977_600),
        (m, 225_795_725_568),
    ] {
        assert_eq!(planned_parameters(&config), parameters);
    }
}

#[test]
fn longcat_caches_576_values_for_each_token_in_each_of_56_blocks() {
    let model = open_config(&longcat_flash());
    let caches = model.network().program.caches().iter().filter_map(|cache| cache.kv_shape(offload::KvFormat::F16));
    let values: Vec<_> = caches.map(|cache| cache.page_bytes() / offload_kernels::PAGE_TOKENS / 2).collect();
    assert_eq!(values, [576; 56]);
}

#[test]
fn all_attention_of_longcat_fits_a_card_of_24_gb() {
    let mut hardware = cpu_and_gpu(24_000_000_000);
    hardware.memory_mut(offload::placement::DeviceId::HOST).budget_bytes = 2 << 40;
    let plan = open_config(&longcat_flash()).plan(&hardware, &PlanOptions::default()).unwrap();
    assert_eq!(plan.nodes_on(GPU).filter(|(_, node)| matches!(node.op, Op::LatentAttention { .. })).count(), 56);
}
