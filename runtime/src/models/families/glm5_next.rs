//! GLM-5.3-Flash: hyper-connections around Kimi delta attention, and in every few layers latent attention to the
//! groups of tokens that an indexer chooses. Nothing is rotated.

use offload_kernels::Compression;

use super::{
    deepseek_v4::{ATTENTION_MIXER, FEED_FORWARD_MIXER, clamped},
    deepseek_v32::{INDEX_BUDGET, INDEX_HEAD_DIM, INDEX_HEADS, KEY_EPS, shares_selection, skip_indexer},
    *,
};

pub const FLASH: Family = Family {
    names: &["glm5_next", "glm5_next_text"],
    architecture: Some("glm5-next"),
    forward,
    head: Some(DraftHead::new(head)),
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "index_kpool": 16,
            "linear_num_heads": 64, "linear_head_dim": 128, "linear_lower_bound": -5, "first_k_dense_replace": 3,
            "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_shared_experts": 1, "swiglu_limit": 10,
        })
    },
    aliases: &[
        INDEX_HEADS,
        INDEX_HEAD_DIM,
        INDEX_BUDGET,
        ("index_kpool", &["{arch}.attention.indexer.kpool"]),
        ("index_kpool_always_select_tail", &["{arch}.attention.indexer.kpool_select_tail"]),
        ("linear_num_heads", &["{arch}.attention.head_count"]),
        ("linear_head_dim", &["{arch}.kda.head_dim"]),
        ("linear_lower_bound", &["{arch}.kda.gate_lower_bound"]),
        ("linear_conv_kernel_dim", &["{arch}.ssm.conv_kernel"]),
    ],
    safetensors: SAFETENSORS,
    gguf: &[laid_out(&["ssm_a"], "ssm_a", TensorLayout::Mapped(|rate| -rate))],
    tensors_like: Some(&deepseek_v32::V32),
    ..llama::LLAMA
};

const POOL_GATES: &str = "indexer_compressor_gate";
const POOL_BIAS: &str = "indexer_compressor_ape";

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    for always_on in ["mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"] {
        settings.allow_only(always_on, true)?;
    }
    settings.ignore(&["n_shared_experts"]);
    let streams = ResidualStreams::sinkhorn(model)?;

    let mut x = streams.start(model, model.embed(1.0)?);
    let mut latest = None;
    for layer in model.layers() {
        x = if is_recurrent(&layer)? {
            streams.attention(&layer, x, |x| kimi_delta_attention(&layer, x))?
        } else {
            streams.attention(&layer, x, |x| indexed_attention(&layer, shares_selection(&layer)?, &mut latest, x))?
        };
        x = streams.feed_forward(&layer, x, |x| feed_forward(&layer, x))?;
    }
    model.head(streams.mean(model, x), 1.0)
}

/// The multi-token head, which has a single residual stream.
fn head(layer: &Builder) -> Result<ValueId> {
    let x = layer.head_input()?;
    let x = layer.add(x, indexed_attention(layer, false, &mut None, layer.attention_norm(x)?)?);
    layer.head_output(layer.add(x, feed_forward(layer, layer.ffn_norm(x)?)?))
}

fn is_recurrent(layer: &Builder) -> Result<bool> {
    match layer.settings.item::<String>("layer_types", layer.index())?.as_deref() {
        Some("linear_attention") => Ok(true),
        Some("deepseek_sparse_attention" | "indexed_attention" | "full_attention") => Ok(false),
        Some(other) => Err(Problem::Unsupported(format!("the layer type `{other}`"))),
        None => Ok(layer.has_in_gguf("ssm_a").unwrap_or(!layer.ends_group(4))),
    }
}

/// Kimi delta attention, with low-rank projections for the decays and the gates.
fn kimi_delta_attention(layer: &Builder, x: ValueId) -> Result<ValueId> {
    // The published model has a section for these.
    let settings = layer.settings;
    let section = layer.settings.section(&["linear_attn_config"])?;
    settings.allow_only("linear_conv_kernel_dim", Delta::TAPS)?;
    section.allow_only("short_conv_kernel_size", Delta::TAPS)?;
    let heads = section.get("num_heads")?.unwrap_or(layer.size("linear_num_heads")?);
    let dim = section.get("head_dim")?.filter(|_| !settings.is_gguf()).unwrap_or(layer.size("linear_head_dim")?);
    let decay_floor = section.get("gate_lower_bound")?.or(settings.nullable("linear_lower_bound")?);
    let shape = ling::kimi_shape(heads, dim, decay_floor);
    check_delta(shape)?;
    let width = heads * dim;
    let parts = [
        ("attn_q", width),
        ("attn_k", width),
        ("attn_v", width),
        ("ssm_f_a", dim),
        ("ssm_beta", heads),
        ("ssm_g_a", dim),
    ];
    let [q, k, v, decay, beta, gate] = layer.project(parts, false, x)?;
    let decay = layer.linear("ssm_f_b", Role::Attention, width, decay)?;
    let gate = layer.linear("ssm_g_b", Role::Attention, width, gate)?;
    layer.attend_by_delta_rule(shape, [q, k, v, decay, beta, gate])
}

/// `latest` is the choice of the last layer that has an indexer, which this one takes if it `shares`.
fn indexed_attention(
    layer: &Builder,
    shares: bool,
    latest: &mut Option<IndexerSelection>,
    x: ValueId,
) -> Result<ValueId> {
    let block = layer.latent_block(LatentKind::WithModelEpsilon, None, x)?;
    if shares {
        skip_indexer(layer);
        layer.skip(POOL_GATES);
        layer.skip(POOL_BIAS);
    } else {
        let query_latent = block.query_latent.ok_or_else(|| layer.settings.missing("q_lora_rank"))?;
        *latest = Some(select(layer, query_latent, x)?);
    }
    let selection = latest.ok_or_else(|| Problem::Invalid("the first attention layer has no indexer".into()))?;
    block.attend_to(selection, None)
}

/// The keys of each few tokens are pooled into one.
fn select(layer: &Builder, query_latent: ValueId, x: ValueId) -> Result<IndexerSelection> {
    let [heads, head_dim] = [layer.size("index_n_heads")?, layer.size("index_head_dim")?];
    let ratio = layer.size("index_kpool")?;
    let indexer = layer.indexer_within([heads, head_dim], ratio, layer.size("index_topk")?)?;

    let q = layer.linear("indexer.attn_q_b", Role::Attention, heads * head_dim, query_latent)?;
    let parts = [("indexer.attn_k", head_dim), (POOL_GATES, head_dim), ("indexer.proj", heads)];
    let [k, gates, weights] = layer.project(parts, false, x)?;
    let k = layer.layer_norm("indexer.k_norm", KEY_EPS, k)?;
    let pooling = Compression { ratio, width: head_dim, gated: true, overlaps: false };
    Ok(layer.select(indexer, &[q, layer.compress(pooling, Some(POOL_BIAS), &[k, gates])?, weights]))
}

fn feed_forward(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let [routed_activation, activation] = clamped(layer)?;
    if deepseek::is_dense(layer)? {
        return layer.dense(Ffn { activation, ..Ffn::silu(layer.size("intermediate_size")?) }, x);
    }
    let mut experts = deepseek::experts(layer, true)?;
    experts.ffn.activation = routed_activation;
    let routed = layer.experts(&experts, x)?;
    let shared = deepseek::shared_experts(layer, &experts, activation, x)?;
    Ok(shared.map_or(routed, |shared| layer.add(shared, routed)))
}

/// The published names, then those that transformers can save.
const SAFETENSORS: &[TensorMapping] = &[
    plain(ATTENTION_MIXER, "hc_attn_{part}"),
    plain(FEED_FORWARD_MIXER, "hc_ffn_{part}"),
    plain(CONVOLUTIONS, "self_attn.{part}_conv1d.weight"),
    plain(&["ssm_f_a"], "self_attn.f_a_proj.weight"),
    plain(&["ssm_f_b"], "self_attn.f_b_proj.weight"),
    plain(&["ssm_g_a"], "self_attn.g_a_proj.weight"),
    plain(&["ssm_g_b"], "self_attn.g_b_proj.weight"),
    plain(&["ssm_beta"], "self_attn.b_proj.weight"),
    plain(&["ssm_dt"], "self_attn.dt_bias"),
    laid_out(&["ssm_a"], "self_attn.A_log", TensorLayout::Mapped(f32::exp)),
    plain(&["ssm_norm"], "self_attn.o_norm.weight"),
    plain(&[POOL_GATES], "self_attn.indexer.index_kpool_compress_gate"),
    plain(&[POOL_BIAS], "self_attn.indexer.index_kpool_compress_ape"),
    plain(ATTENTION_MIXER, "attn_hc.{part}"),
    plain(FEED_FORWARD_MIXER, "ffn_hc.{part}"),
    plain(CONVOLUTIONS, "self_attn.conv1d.weight"),
    plain(&["ssm_f_a"], "self_attn.forget_gate.f_a_proj.weight"),
    plain(&["ssm_f_b"], "self_attn.forget_gate.f_b_proj.weight"),
    plain(&["ssm_dt"], "self_attn.forget_gate.dt_bias"),
    laid_out(&["ssm_a"], "self_attn.forget_gate.A_log", TensorLayout::Mapped(f32::exp)),
];
