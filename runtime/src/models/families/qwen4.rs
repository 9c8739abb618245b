//! Qwen4 and its preview, Qwen3.8-Flash-Next: the blocks of Qwen3.5 on several residual streams, with an indexer in
//! front of attention, and an embedding of n-grams.

use offload_kernels::{Compression, Rope, Sparse, SparseValues};

use super::*;
use crate::models::blocks::NgramEmbedding;

pub const FLASH_NEXT: Family = Family {
    names: &["qwen4_exp", "qwen4_exp_text"],
    architecture: Some("qwen4exp"),
    forward,
    head: Some(DraftHead { prefixes: qwen3_5::HEAD_PREFIXES, ..DraftHead::new(head) }),
    defaults: || defaults(json!({})),
    aliases: &[
        ("hc_count", &["{arch}.hyper_connection.count"]),
        ("hc_lowrank", &["{arch}.hyper_connection.low_rank"]),
        ("indexer_n_heads", &["{arch}.attention.indexer.head_count"]),
        ("indexer_head_dim", &["{arch}.attention.indexer.key_length"]),
        ("indexer_budget", &["{arch}.attention.indexer.top_k"]),
        ("indexer_compress_ratio", &["{arch}.attention.compress_ratios"]),
        ("ngram_size", &["{arch}.ple.ngram_size"]),
        ("heads_per_ngram", &["{arch}.ple.heads_per_ngram"]),
        ("ple_conv_kernel_size", &["{arch}.ple.conv_kernel"]),
        ("eos_token_id", &["{arch}.ple.eos_token_id"]),
    ],
    safetensors: SAFETENSORS,
    gguf: GGUF,
    tensors_like: Some(&qwen3_5::MIXTURE),
    ..llama::LLAMA
};
pub const MIXTURE: Family = Family {
    names: &["qwen4_moe", "qwen4_moe_text"],
    architecture: None,
    defaults: || defaults(json!({ "indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048 })),
    ..FLASH_NEXT
};
pub const DENSE: Family = Family {
    names: &["qwen4", "qwen4_text"],
    defaults: || defaults(json!({ "indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 2048 })),
    ..MIXTURE
};

/// Positions in a block of the indexer, as published.
const USUAL_RATIO: usize = 4;

fn defaults(own: Value) -> Value {
    let mut all = json!({
        "head_dim": 256, "full_attention_interval": 4, "hc_count": 4, "hc_lowrank": 320,
        "indexer_compress_ratio": USUAL_RATIO, "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": 512,
        "seed": 1234,
    });
    for (key, value) in own.as_object().into_iter().flatten() {
        all[key] = value.clone();
    }
    all
}

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.ignore(&["{arch}.ple.image_token_id"]);
    let rotation = qwen3_5::read_shared_settings(settings)?.with_sections(qwen3_5::SECTIONS)?;
    let ngrams = if is_dense(settings) { Vec::new() } else { NgramEmbedding::read(model)? };
    let streams = ResidualStreams::low_rank(model)?;

    let mut x = streams.start(model, model.embed(1.0)?);
    for layer in model.layers() {
        if let Some(ngrams) = ngrams.iter().find(|ngrams| ngrams.layer == layer.index()) {
            x = ngrams.add_to(&layer, x)?;
        }
        x = streams.attention(&layer, x, |x| mixer(&layer, &rotation, x))?;
        x = streams.feed_forward(&layer, x, |x| feed_forward(&layer, x))?;
    }
    streams.head(model, x)
}

/// The multi-token head, whose layer has attention and no n-gram embedding.
fn head(layer: &Builder) -> Result<ValueId> {
    let rotation = qwen3_5::read_shared_settings(layer.settings)?;
    let streams = ResidualStreams::low_rank(layer)?;
    let x = layer.head_streams(streams.count, |features| streams.norm(layer, "nextn.hnorm", features))?;
    let x = streams.attention(layer, x, |x| attention(layer, &rotation, x))?;
    streams.head_output(layer, streams.feed_forward(layer, x, |x| feed_forward(layer, x))?)
}

fn is_dense(settings: &ModelSettings) -> bool {
    settings.family.name() == DENSE.name()
}

fn attention(layer: &Builder, rotation: &Rotation, x: ValueId) -> Result<ValueId> {
    qwen3_5::gated_attention(layer, rotation, x, |heads, qkv| sparse_attention(layer, heads, qkv, x))
}

fn mixer(layer: &Builder, rotation: &Rotation, x: ValueId) -> Result<ValueId> {
    let settings = layer.settings;
    let is_indexed = settings.item::<String>("layer_types", layer.index())?.is_some_and(|it| it == "indexed_attention");
    if !is_indexed && layer.is_recurrent("full_attention_interval")? {
        // llama.cpp's converter reorders the value heads.
        qwen3_5::delta_net(layer, settings.is_gguf(), has_silu_gate(settings)?, x)
    } else {
        attention(layer, rotation, x)
    }
}

/// GGUF has no key for DeltaNet's output gate. As in llama.cpp, it is the sigmoid.
fn has_silu_gate(settings: &ModelSettings) -> Result<bool> {
    match settings.get::<String>("output_gate_type")?.as_deref() {
        None => Ok(!settings.is_gguf()),
        Some("silu") => Ok(true),
        Some("sigmoid") => Ok(false),
        Some(other) => Err(Problem::Unsupported(format!("the output gate `{other}`"))),
    }
}

/// Each row attends to the blocks that the indexer chooses from `x`, and to its own unfinished one.
fn sparse_attention(layer: &Builder, heads: &Heads, [q, k, v]: [ValueId; 3], x: ValueId) -> Result<ValueId> {
    within("rotary size", heads.rotary, heads.head_dim)?;
    let rope = heads.rotation.rope(heads.rotary)?;
    let q = norm_and_rotate(layer, "attn_q_norm", heads.head_dim, rope.clone(), q)?;
    let k = norm_and_rotate(layer, "attn_k_norm", heads.head_dim, rope.clone(), k)?;
    let blocks = choose_blocks(layer, rope, x)?;
    let shape = Sparse {
        heads: heads.heads,
        kv_heads: heads.kv_heads,
        key_dim: heads.head_dim,
        values: SparseValues::Separate,
        scale: heads.scale,
        visible: blocks.positions(),
    };
    layer.attend_sparsely(shape, false, &[q, k, v, blocks.groups])
}

/// A block's key is the mean of its rows' keys, rotated by the first row's position.
fn choose_blocks(layer: &Builder, rope: Rope, x: ValueId) -> Result<IndexerSelection> {
    let settings = layer.settings;
    settings.allow_only("indexer_kv_heads", 1)?;
    let [heads, head_dim] = [settings.require("indexer_n_heads")?, settings.require("indexer_head_dim")?];
    // The converter writes zeros where transformers has renamed the layers' type.
    let ratio = match layer.size("indexer_compress_ratio")? {
        0 if settings.is_gguf() => USUAL_RATIO,
        ratio => ratio,
    };
    let indexer = layer.indexer_within([heads, head_dim], ratio, settings.require("indexer_budget")?)?;

    let [q, k] = layer.project([("indexer.q_proj", heads * head_dim), ("indexer.k_proj", head_dim)], false, x)?;
    let q = norm_and_rotate(layer, "indexer.q_norm", head_dim, rope.clone(), q)?;
    let k = layer.compress(Compression { ratio, width: head_dim, gated: false, overlaps: false }, None, &[k])?;
    let k = norm_and_rotate(layer, "indexer.k_norm", head_dim, Rope { lag: ratio as i32 - 1, ..rope }, k)?;
    Ok(layer.select(indexer, &[q, k]))
}

fn norm_and_rotate(layer: &Builder, norm: &'static str, head_dim: usize, rope: Rope, x: ValueId) -> Result<ValueId> {
    layer.rotate(rope, [head_dim, 0], layer.head_norm(Some(norm), head_dim, x)?)
}

fn feed_forward(layer: &Builder, x: ValueId) -> Result<ValueId> {
    if is_dense(layer.settings) {
        return layer.swiglu(x);
    }
    let normalize = layer.settings.get("norm_topk_prob")?.unwrap_or(true);
    let routed = layer.experts(&Experts::read(layer, "moe_intermediate_size", normalize)?, x)?;
    Ok(layer.add(qwen3_5::gated_shared_expert(layer, x)?, routed))
}

const SAFETENSORS: &[TensorMapping] = &[
    laid_out(&["hc_attn_norm"], "attn_hyper_connection.hc_norm.weight", PLUS_ONE),
    plain(&["hc_attn_down", "hc_attn_up"], "attn_hyper_connection.input_mix_weight_{part}.weight"),
    plain(&["hc_attn_inject"], "attn_hyper_connection.block_inject_weight.weight"),
    laid_out(&["hc_ffn_norm"], "mlp_hyper_connection.hc_norm.weight", PLUS_ONE),
    plain(&["hc_ffn_down", "hc_ffn_up"], "mlp_hyper_connection.input_mix_weight_{part}.weight"),
    plain(&["hc_ffn_inject"], "mlp_hyper_connection.block_inject_weight.weight"),
    laid_out(&["output_hc_norm"], "{root}hyper_connection_mixer.hc_norm.weight", PLUS_ONE),
    plain(&["output_hc_down", "output_hc_up"], "{root}hyper_connection_mixer.input_mix_weight_{part}.weight"),
    plain(&["nextn.e_proj"], "fc_embedding.weight"),
    plain(&["nextn.h_proj"], "fc_hidden.weight"),
    laid_out(&["nextn.hc_head_norm"], "hyper_connection_mixer.hc_norm.weight", PLUS_ONE),
    plain(&["nextn.hc_head_down", "nextn.hc_head_up"], "hyper_connection_mixer.input_mix_weight_{part}.weight"),
    plain(&["indexer.q_proj", "indexer.k_proj"], "self_attn.indexer.index_qk_proj.weight"),
    laid_out(&["indexer.q_norm"], "self_attn.indexer.q_layernorm.weight", PLUS_ONE),
    laid_out(&["indexer.k_norm"], "self_attn.indexer.k_layernorm.weight", PLUS_ONE),
    laid_out(&["ngram_shards"], "ple.ple_embedding.ngram_embedding.shard_{expert}.weight", TensorLayout::TableShards),
    laid_out(&["ngram_table"], "ple.ple_embedding.ngram_embedding.weight", TensorLayout::TableShards),
    laid_out(&["ngram_scale"], "ple.ple_embedding.ngram_embedding.weight_scale", TensorLayout::Mapped(|scale| scale)),
    plain(&["ngram_multipliers"], "ple.ple_embedding.layer_multipliers"),
    plain(&["ngram_offsets"], "ple.ple_embedding.ngram_heads_offsets"),
    plain(&["ngram_sizes"], "ple.ple_embedding.ngram_heads_vocab_sizes"),
    plain(&["ple_key"], "ple.key_proj.weight"),
    plain(&["ple_value"], "ple.value_proj.weight"),
    laid_out(&["ple_norm_query"], "ple.norm_query.weight", PLUS_ONE),
    laid_out(&["ple_norm_key"], "ple.norm_key.weight", PLUS_ONE),
    laid_out(&["ple_norm_conv"], "ple.norm_conv.weight", PLUS_ONE),
    laid_out(&["ple_taps"], "ple.conv1d.weight", TensorLayout::Transposed),
];
const GGUF: &[TensorMapping] = &[
    plain(&["hc_attn_down", "hc_attn_inject"], "hc_attn_down_inject.weight"),
    plain(&["hc_ffn_down", "hc_ffn_inject"], "hc_ffn_down_inject.weight"),
    laid_out(&["ngram_table"], "per_layer_token_embd.weight", TensorLayout::TableShards),
    plain(&["ngram_scale"], "per_layer_token_embd.scale"),
    laid_out(&["ple_taps"], "ple_conv1d.weight", TensorLayout::Transposed),
];
