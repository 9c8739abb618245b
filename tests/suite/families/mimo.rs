//! Tests MiMo V2: its published size, the size of its KV cache, and its fused QKV matrices in FP8.

use offload::{PlanOptions, internals::placement::Hardware};
use offload_kernels::{Format, KvFormat, PAGE_TOKENS};
use serde_json::json;

use crate::support::{fixtures::Fixture, json::open_config};

/// The settings are the defaults of transformers' class, which are V2-Flash's. The count is its own, with the routers'
/// selection biases.
#[test]
fn flash_plans_with_transformers_parameter_count_and_caches_no_padding() {
    let config = json!({
        "model_type": "mimo_v2_flash", "vocab_size": 152576, "max_position_embeddings": 131072,
        "num_hidden_layers": 48, "hidden_size": 4096, "intermediate_size": 16384, "moe_intermediate_size": 2048,
        "num_attention_heads": 64, "num_key_value_heads": 4, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "sliding_window": 128, "sliding_window_size": 128,
    });
    let plan = open_config(&config).plan(&Hardware::preset("rtx3090x2-64g").unwrap(), &PlanOptions::default()).unwrap();
    assert_eq!(plan.program().parameters(), 308_778_768_832 + 47 * 256);

    let count = |window: Option<usize>, kv_heads: usize| {
        let caches = plan.program().caches().iter().filter(|cache| cache.window() == window);
        let shapes = caches.filter_map(|cache| cache.kv_shape(KvFormat::F16));
        shapes.filter(|shape| shape.page_bytes() == 2 * PAGE_TOKENS * kv_heads * (192 + 128)).count()
    };
    assert_eq!([count(None, 4), count(Some(129), 8)], [9, 39]);
}

#[test]
fn fused_qkv_shards_stay_in_fp8() {
    let program = Fixture::named("mimo_v2-fp8").network().program;
    let is_fused =
        |name: &str| ["attn_q.weight", "attn_k.weight", "attn_v.weight"].iter().any(|end| name.ends_with(end));
    let formats = program.tensors().iter().filter(|tensor| is_fused(&tensor.name)).map(|tensor| tensor.format);
    assert_eq!(Vec::from_iter(formats), [Format::F8_E4M3; 6]);
}
