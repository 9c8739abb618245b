//! DeepSeek V4: hyper-connections, attention to a sliding window and to compressed groups of positions, and hash
//! routing (experts by token id) in the first layers.

use offload_kernels::{Attention, Compressed, Compression, Rope, Sparse, SparseValues, Visible};

use super::{
    deepseek_v32::{INDEX_BUDGET, INDEX_HEAD_DIM, INDEX_HEADS},
    *,
};
use crate::{
    checkpoint::limits::{MAX_HEADS, MAX_WIDTH},
    models::tensors::TensorRequest,
};

pub const V4: Family = Family {
    names: &["deepseek_v4"],
    architecture: Some("deepseek4"),
    forward,
    head: Some(DraftHead {
        prefixes: &["mtp.0."],
        // GGUF has no place for it in a layer, so a head's own file has it in place of the model's.
        exceptions: &[plain(HEAD_MIXER, "output_hc_{part}.weight")],
        ..DraftHead::new(head)
    }),
    defaults: || {
        json!({
            "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
            "compress_rope_theta": 160000, "compress_rate_csa": 4, "compress_rate_hca": 128,
            "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
            "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
            "num_hash_layers": 3, "routed_scaling_factor": 1.5, "n_shared_experts": 1, "swiglu_limit": 10,
        })
    },
    aliases: &[
        INDEX_HEADS,
        INDEX_HEAD_DIM,
        INDEX_BUDGET,
        ("sliding_window", &["{arch}.attention.sliding_window"]),
        ("o_groups", &["{arch}.attention.output_group_count"]),
        ("o_lora_rank", &["{arch}.attention.output_lora_rank"]),
        ("compress_ratios", &["{arch}.attention.compress_ratios"]),
        ("compress_rope_theta", &["{arch}.attention.compress_rope_freq_base"]),
        ("num_hash_layers", &["{arch}.hash_layer_count"]),
    ],
    safetensors: SAFETENSORS,
    gguf: &[
        laid_out(&["attn_output_a"], "attn_output_a.weight", TensorLayout::Joined),
        laid_out(&[TABLE], "ffn_gate_tid2eid.weight", TensorLayout::ExpertNumbers),
    ],
    attention_modules: &["attn", "self_attn"],
    ..llama::LLAMA
};

/// The table of each token's experts.
const TABLE: &str = "ffn_gate_tid2eid";
/// The stems of a compressor's values, gates, position bias and norm.
const COMPRESSOR: [&str; 4] =
    ["attn_compressor_kv", "attn_compressor_gate", "attn_compressor_ape", "attn_compressor_norm"];
const INDEX_COMPRESSOR: [&str; 4] =
    ["indexer_compressor_kv", "indexer_compressor_gate", "indexer_compressor_ape", "indexer_compressor_norm"];

/// The compressed groups of positions that a layer attends to beside its window. Indexed groups also overlap.
#[derive(Clone, Copy)]
struct CompressedGroups {
    ratio: usize,
    are_indexed: bool,
}

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.allow_only("num_key_value_heads", 1)?;
    settings.allow_only("scoring_func", "sqrtsoftplus")?;
    settings.allow_only("{arch}.expert_gating_func", 4)?;
    settings.allow_only("norm_topk_prob", true)?;
    // The last is the width of what a multi-token head would read.
    settings.ignore(&["n_shared_experts", "partial_rotary_factor", "{arch}.embedding_length_out"]);
    // A model may have no layer with an indexer.
    for (_, keys) in [INDEX_HEADS, INDEX_HEAD_DIM, INDEX_BUDGET] {
        settings.ignore(keys);
    }
    let streams = ResidualStreams::sinkhorn(model)?;

    let mut x = streams.start(model, model.embed(1.0)?);
    for layer in model.layers() {
        x = streams.attention(&layer, x, |x| attention(&layer, groups(&layer)?, x))?;
        x = streams.feed_forward(&layer, x, |x| mixture(&layer, x))?;
    }
    streams.head(model, x)
}

/// The multi-token head, whose layer attends only to the sliding window.
fn head(layer: &Builder) -> Result<ValueId> {
    let streams = ResidualStreams::sinkhorn(layer)?;
    let x =
        layer.head_streams(streams.count, |features| layer.head_norm(Some("nextn.hnorm"), layer.width, features))?;
    let x = streams.attention(layer, x, |x| attention(layer, None, x))?;
    streams.head_output(layer, streams.feed_forward(layer, x, |x| mixture(layer, x))?)
}

/// One vector is the key and the value of all heads. It is rotated, so the result is rotated back.
fn attention(layer: &Builder, groups: Option<CompressedGroups>, x: ValueId) -> Result<ValueId> {
    let heads = layer.size("num_attention_heads")?;
    let head_dim = layer.size("head_dim")?;
    let rank = layer.size("q_lora_rank")?;
    within("head count", heads, MAX_HEADS)?;
    within("head size", head_dim, Attention::MAX_HEAD_DIM)?;
    within("q_lora_rank", rank, MAX_WIDTH)?;
    let size = layer.size("sliding_window")?;
    within("sliding window", size, MAX_WIDTH)?;
    let rope = rope(layer.settings, head_dim, groups.is_some())?;

    let [query_latent, kv] = layer.project([("attn_q_a", rank), ("attn_kv", head_dim)], false, x)?;
    let query_latent = layer.norm("attn_q_a_norm", query_latent)?;
    let q = layer.linear("attn_q_b", Role::Attention, heads * head_dim, query_latent)?;
    let q = layer.head_norm(None, head_dim, q)?;
    let kv = layer.norm("attn_kv_a_norm", kv)?;
    let mut inputs = vec![rotate_ends(layer, &rope, head_dim, q)?, rotate_ends(layer, &rope, head_dim, kv)?];

    let mut compressed = None;
    if let Some(groups) = groups {
        inputs.push(compress(layer, COMPRESSOR, groups, &rope, head_dim, x)?);
        let selection = groups.are_indexed.then(|| select(layer, groups, &rope, query_latent, x)).transpose()?;
        inputs.extend(selection.map(|selection| selection.groups));
        compressed = Some(Compressed { ratio: groups.ratio, keep: selection.map(|selection| selection.indexer.keep) });
    }
    let values = SparseValues::Latent(head_dim);
    let visible = Visible::Window { size, compressed };
    let shape = Sparse { heads, kv_heads: 1, key_dim: head_dim, values, scale: (head_dim as f32).powf(-0.5), visible };
    let attended = layer.attend_sparsely(shape, true, &inputs)?;

    let backwards = Rope { frequencies: rope.frequencies.iter().map(|frequency| -frequency).collect(), ..rope };
    output(layer, rotate_ends(layer, &backwards, head_dim, attended)?)
}

fn rotate_ends(layer: &Builder, rope: &Rope, head_dim: usize, x: ValueId) -> Result<ValueId> {
    layer.rotate(rope.clone(), [head_dim, head_dim.saturating_sub(rope.width())], x)
}

/// A vector for each group, rotated as the group's first position.
fn compress(
    layer: &Builder,
    [values, gates, bias, norm]: [&'static str; 4],
    groups: CompressedGroups,
    rope: &Rope,
    width: usize,
    x: ValueId,
) -> Result<ValueId> {
    let shape = Compression { ratio: groups.ratio, width, gated: true, overlaps: groups.are_indexed };
    let inputs = layer.project([(values, shape.input_width()), (gates, shape.input_width())], false, x)?;
    let compressed = layer.norm(norm, layer.compress(shape, Some(bias), &inputs)?)?;
    rotate_ends(layer, &Rope { lag: groups.ratio as i32 - 1, ..rope.clone() }, width, compressed)
}

fn select(
    layer: &Builder,
    groups: CompressedGroups,
    rope: &Rope,
    query_latent: ValueId,
    x: ValueId,
) -> Result<IndexerSelection> {
    let [heads, head_dim] = [layer.size("index_n_heads")?, layer.size("index_head_dim")?];
    let indexer = layer.indexer([heads, head_dim], groups.ratio, layer.size("index_topk")?)?;
    let q = layer.linear("indexer.attn_q_b", Role::Attention, heads * head_dim, query_latent)?;
    let k = compress(layer, INDEX_COMPRESSOR, groups, rope, head_dim, x)?;
    let weights = layer.linear("indexer.proj", Role::Attention, heads, x)?;
    Ok(layer.select(indexer, &[rotate_ends(layer, rope, head_dim, q)?, k, weights]))
}

/// The grouped output projection: a matrix for each group of heads, and then one for all.
fn output(layer: &Builder, attended: ValueId) -> Result<ValueId> {
    let runs = layer.size("o_groups")?;
    let rank = layer.size("o_lora_rank")?;
    let width = layer.width_of(attended);
    shared_evenly(layer.size("num_attention_heads")?, "output", runs)?;
    within("size of the output's groups", runs.saturating_mul(rank), MAX_WIDTH)?;
    let stack =
        TensorRequest { matrices: runs, ..layer.matrix("attn_output_a", Role::Attention, [rank, width / runs]) };
    let op = Op::HeadLinear { weight: layer.bind(stack)?, scale: 1.0 };
    layer.linear("attn_output_b", Role::Attention, layer.width, layer.node(op, &[layer.end_attention(attended)]))
}

/// DeepSeek lists each layer's ratio, and transformers its kind.
fn groups(layer: &Builder) -> Result<Option<CompressedGroups>> {
    let (settings, index) = (layer.settings, layer.index());
    let Some(kind) = settings.item::<String>("layer_types", index)? else {
        let ratio = layer.size("compress_ratios")?;
        return Ok((ratio > 0).then_some(CompressedGroups { ratio, are_indexed: ratio == 4 }));
    };
    let (usual, are_indexed) = match &*kind {
        "sliding_attention" => return Ok(None),
        "compressed_sparse_attention" => ("compress_rate_csa", true),
        "heavily_compressed_attention" => ("compress_rate_hca", false),
        other => return Err(Problem::Unsupported(format!("the layer type `{other}`"))),
    };
    let ratio = settings.section(&["compress_rates"])?.get(&kind)?.unwrap_or(settings.require(usual)?);
    Ok(Some(CompressedGroups { ratio, are_indexed }))
}

/// Only layers with compressed groups have RoPE scaling, and they have a base of their own.
fn rope(settings: &ModelSettings, head_dim: usize, has_groups: bool) -> Result<Rope> {
    let scaling = settings.rope_section()?;
    let kind = if has_groups { "compress" } else { "main" };
    let pairing = Pairing::Neighbours;
    let partial = "partial_rotary_factor";
    let width = |share: f64| (head_dim as f64 * share) as usize;
    let table = |rotation: Rotation, width: usize| {
        even_within("rotary size", width, head_dim)?;
        rotation.rope(width)
    };
    // transformers saves a section for each kind.
    if scaling.get::<Value>(kind)?.is_some() {
        let section = scaling.section(&[kind])?;
        let share = section.get(partial)?.unwrap_or(1.0);
        return table(Rotation::in_section(settings, section, pairing)?, width(share));
    }
    let rotary = settings.get(partial)?.map(width).or(settings.get("qk_rope_head_dim")?).unwrap_or(head_dim / 8);
    let magnitude = scaling.get("attention_factor")?.filter(|_| has_groups).unwrap_or(1.0);
    let plain = Rotation::in_section(settings, scaling, pairing)?;
    let theta = settings.require("compress_rope_theta")?;
    let rotation = if has_groups { Rotation { theta, ..plain } } else { Rotation { kind: "default".into(), ..plain } };
    Ok(Rope { magnitude, ..table(rotation, rotary)? })
}

fn mixture(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let table_layers: usize = layer.settings.require("num_hash_layers")?;
    let has_table = layer.is_listed_as("mlp_layer_types", ["moe", "hash_moe"])?.unwrap_or(layer.index() < table_layers);
    let [routed_activation, shared_activation] = clamped(layer)?;
    let mut experts = Experts { selection_bias: !has_table, ..Experts::read(layer, "moe_intermediate_size", true)? };
    experts.routing.scoring = Scoring::SqrtSoftplus;
    experts.routing.scale = layer.settings.require("routed_scaling_factor")?;
    experts.ffn.activation = routed_activation;

    let router = layer.router(&experts)?;
    let mut inputs = vec![x];
    // Only the rows of images use these.
    layer.skip("exp_probs_b_vl");
    if has_table {
        layer.skip("exp_probs_b");
        let table = layer.bind(layer.matrix(TABLE, Role::Router, [layer.vocabulary, experts.routing.used]))?;
        inputs.push(layer.node(Op::Embed { table, scale: 1.0 }, &[]));
    }
    let routed = layer.chosen_experts(&experts, x, layer.node(router, &inputs))?;
    let shared = deepseek::shared_experts(layer, &experts, shared_activation, x)?;
    Ok(shared.map_or(routed, |shared| layer.add(shared, routed)))
}

/// SwiGLU with a limit on both its inputs: for routed experts, and for the other networks. Zero means none.
pub fn clamped(layer: &Builder) -> Result<[Activation; 2]> {
    let limit = |name| layer.settings.item::<f32>(name, layer.index());
    let routed = limit("swiglu_limit")?.or(limit("{arch}.swiglu_clamp_exp")?);
    let others = limit("{arch}.swiglu_clamp_shexp")?.or(routed);
    let limits = [routed, others].map(|limit| limit.filter(|&limit| limit != 0.0).unwrap_or(f32::MAX));
    Ok(limits.map(|limit| Activation { gate_limit: limit, limit, ..Activation::SILU }))
}

/// DeepSeek's names, then those of transformers.
const SAFETENSORS: &[TensorMapping] = &[
    plain(&["token_embd"], "{root}embed.weight"),
    plain(&["output"], "head.weight"),
    plain(&["output_hc_fn", "output_hc_base", "output_hc_scale"], "{root}hc_head_{part}"),
    plain(ATTENTION_MIXER, "hc_attn_{part}"),
    plain(FEED_FORWARD_MIXER, "hc_ffn_{part}"),
    plain(&["attn_norm"], "attn_norm.weight"),
    plain(&["attn_q_a"], "attn.wq_a.weight"),
    plain(&["attn_q_a_norm"], "attn.q_norm.weight"),
    plain(&["attn_q_b"], "attn.wq_b.weight"),
    plain(&["attn_kv"], "attn.wkv.weight"),
    plain(&["attn_kv_a_norm"], "{attention}.kv_norm.weight"),
    plain(&["attn_sinks"], "attn.attn_sink"),
    laid_out(&["attn_output_a"], "attn.wo_a.weight", TensorLayout::Joined),
    plain(&["attn_output_b"], "attn.wo_b.weight"),
    plain(&["attn_compressor_kv", "attn_compressor_gate"], "attn.compressor.w{part}.weight"),
    plain(&["attn_compressor_ape"], "attn.compressor.ape"),
    plain(&["attn_compressor_norm"], "attn.compressor.norm.weight"),
    plain(&["indexer_compressor_kv", "indexer_compressor_gate"], "attn.indexer.compressor.w{part}.weight"),
    plain(&["indexer_compressor_ape"], "attn.indexer.compressor.ape"),
    plain(&["indexer_compressor_norm"], "attn.indexer.compressor.norm.weight"),
    plain(&["indexer.attn_q_b"], "attn.indexer.wq_b.weight"),
    plain(&["indexer.proj"], "attn.indexer.weights_proj.weight"),
    plain(&["ffn_norm"], "ffn_norm.weight"),
    plain(&["ffn_gate_inp"], "ffn.gate.weight"),
    plain(&["exp_probs_b"], "ffn.gate.{kind}"),
    plain(&["exp_probs_b_vl"], "ffn.gate.bias_vl"),
    laid_out(&[TABLE], "ffn.gate.tid2eid", TensorLayout::ExpertNumbers),
    laid_out(&["ffn_gate_exps"], "ffn.experts.{expert}.w1.weight", TensorLayout::PerExpert),
    laid_out(&["ffn_up_exps"], "ffn.experts.{expert}.w3.weight", TensorLayout::PerExpert),
    laid_out(&["ffn_down_exps"], "ffn.experts.{expert}.w2.weight", TensorLayout::PerExpert),
    plain(&["ffn_gate_shexp"], "ffn.shared_experts.w1.weight"),
    plain(&["ffn_up_shexp"], "ffn.shared_experts.w3.weight"),
    plain(&["ffn_down_shexp"], "ffn.shared_experts.w2.weight"),
    plain(&["nextn.e_proj"], "e_proj.weight"),
    plain(&["nextn.h_proj"], "h_proj.weight"),
    plain(HEAD_MIXER, "hc_head_{part}"),
    plain(&[HEAD_NORM], "norm.weight"),
    plain(&["output_hc_fn", "output_hc_base", "output_hc_scale"], "{root}hc_head.hc_{part}"),
    plain(ATTENTION_MIXER, "attn_hc.{part}"),
    plain(FEED_FORWARD_MIXER, "ffn_hc.{part}"),
    plain(&["attn_q_a_norm"], "self_attn.q_a_norm.weight"),
    plain(&["attn_kv"], "self_attn.kv_proj.weight"),
    plain(&["attn_kv_a_norm"], "attn.norm.weight"),
    plain(&["attn_sinks"], "self_attn.sinks"),
    laid_out(&["attn_output_a"], "self_attn.o_a_proj.weight", TensorLayout::Joined),
    plain(&["attn_output_b"], "self_attn.o_b_proj.weight"),
    plain(&["attn_compressor_kv", "attn_compressor_gate"], "self_attn.compressor.{part}_proj.weight"),
    plain(&["attn_compressor_ape"], "self_attn.compressor.position_bias"),
    plain(&["attn_compressor_norm"], "self_attn.compressor.kv_norm.weight"),
    plain(&["indexer_compressor_kv", "indexer_compressor_gate"], "self_attn.compressor.indexer.{part}_proj.weight"),
    plain(&["indexer_compressor_ape"], "self_attn.compressor.indexer.position_bias"),
    plain(&["indexer_compressor_norm"], "self_attn.compressor.indexer.kv_norm.weight"),
    plain(&["indexer.attn_q_b"], "self_attn.compressor.indexer.q_b_proj.weight"),
    plain(&["indexer.proj"], "self_attn.compressor.indexer.scorer.weights_proj.weight"),
    laid_out(&[TABLE], "mlp.gate.tid2eid", TensorLayout::ExpertNumbers),
];

pub const ATTENTION_MIXER: &[&str] = &["hc_attn_fn", "hc_attn_base", "hc_attn_scale"];
pub const FEED_FORWARD_MIXER: &[&str] = &["hc_ffn_fn", "hc_ffn_base", "hc_ffn_scale"];
const HEAD_MIXER: &[&str] = &["nextn.hc_head_fn", "nextn.hc_head_base", "nextn.hc_head_scale"];
