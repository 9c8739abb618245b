//! Gemma 4's vision tower: layers like its text model's, RoPE along both axes, and average pooling of the patches.
//!
//! E2B's and E4B's clamp what goes into each matrix and what comes out.

use super::*;
use crate::checkpoint::limits::MAX_WIDTH;

pub const TOWER: TowerFamily = TowerFamily {
    family: Family {
        names: &["gemma4"],
        defaults: || {
            json!({
                "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
                "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16, "position_embedding_size": 10_240,
                "scale_factor": 3, "{arch}.vision.projector.scale_factor": 3,
            })
        },
        safetensors: SAFETENSORS,
        ..COMMON
    },
    projector_type: "gemma4v",
    text_families: &[],
    layer_prefix: "{root}vision_tower.encoder.layers.",
    forward,
    // The per-layer embeddings of an image's rows are those of the filler.
    markup: ImageMarkup { placeholder: "<|image|>", open: "<|image>", filler: "<pad>", close: "<image|>" },
};

const USUAL_TOKENS: usize = 280;
const USUAL_THETA: f32 = 100.0;

fn forward(model: &Builder, processor: &Config, text_width: usize) -> Result<(ValueId, Preprocessing)> {
    let settings = model.settings;
    let patch = model.patch_side()?;
    settings.allow_only("hidden_act", "gelu_pytorch_tanh")?;
    let group = settings.require("scale_factor")?;
    let heads = model.patch_heads(Some(1.0))?;
    let theta = settings.rope_section()?.get("rope_theta")?.unwrap_or(USUAL_THETA);

    let mut x = model.embed_patches(&["patch_embd"], 3 * patch * patch, false)?;
    for layer in model.layers() {
        layer.enter(UnitKind::Attention);
        let attended = attention(&layer, &heads, theta, layer.norm("ln1", x)?)?;
        x = layer.add(x, layer.norm("attn_post_norm", attended)?);
        layer.enter(UnitKind::FeedForward);
        x = layer.add(x, layer.norm("ffn_post_norm", feed_forward(&layer, layer.norm("ln2", x)?)?)?);
    }
    model.enter(UnitKind::Head);
    let rows = model.affine("mm.input_projection", text_width, false, pool(model, group, x)?)?;

    let stored_positions =
        settings.gguf_tensor("v.position_embd.weight").and_then(|tables| tables.shape.get(1).copied());
    let positions = stored_positions.map_or_else(|| settings.require("position_embedding_size"), Ok)?;
    let preprocessing = Preprocessing {
        patch,
        group,
        sizing: ResizeRule::Filling { tokens: processor.get("max_soft_tokens")?.unwrap_or(USUAL_TOKENS) },
        normalization: [[0.5; 3]; 2],
        order: if settings.is_gguf() { PixelOrder::Planes { frames: 1 } } else { PixelOrder::Interleaved },
        positions: PositionEmbedding::Axes { tables: model.position_tables(2, positions)?, length: positions },
    };
    Ok((rows, preprocessing))
}

fn clamped_linear(layer: &Builder, (stem, outputs): (&'static str, usize), x: ValueId) -> Result<ValueId> {
    let product = layer.affine(stem, outputs, false, layer.clamp(stem, ["input_min", "input_max"], x)?)?;
    layer.clamp(stem, ["output_min", "output_max"], product)
}

fn attention(layer: &Builder, heads: &PatchHeads, theta: f32, x: ValueId) -> Result<ValueId> {
    let width = heads.shape.head_dim;
    let normed = |part, norm: Option<&'static str>| -> Result<ValueId> {
        let weight = norm.map(|stem| layer.norm_weights(stem, width)).transpose()?.map(|norm| norm.weight);
        Ok(layer.node(Op::HeadNorm { width, weight, eps: layer.eps }, &[clamped_linear(layer, part, x)?]))
    };
    let rotated = |x: ValueId| {
        let across = layer.rotate(axial_rope(theta, width / 2, &[Axis::Column]), [width, 0], x)?;
        layer.rotate(axial_rope(theta, width / 2, &[Axis::Row]), [width, width / 2], across)
    };
    let [q, k, v] = heads.qkv();
    let qkv = [rotated(normed(q, Some("attn_q_norm"))?)?, rotated(normed(k, Some("attn_k_norm"))?)?, normed(v, None)?];
    clamped_linear(layer, ("attn_out", layer.width), layer.attend_patches(heads, None, qkv))
}

fn feed_forward(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let width = layer.size("intermediate_size")?;
    if layer.settings.gguf_tensor("v.blk.0.ffn_up.input_min").is_none()
        && !layer.settings.flag("use_clipped_linears")?
    {
        return layer.dense(Ffn { width, activation: Activation::GELU }, x);
    }
    within("feed-forward size", width, MAX_WIDTH)?;
    let gate_and_up = [clamped_linear(layer, ("ffn_gate", width), x)?, clamped_linear(layer, ("ffn_up", width), x)?];
    clamped_linear(layer, ("ffn_down", layer.width), layer.node(Op::Activate(Activation::GELU), &gate_and_up))
}

/// The mean of each square of patches times the root of their width, standardized if the tower does that, and normed.
fn pool(model: &Builder, group: usize, x: ValueId) -> Result<ValueId> {
    let width = model.width;
    let joined = model.join_patches(group, x)?;
    let patches = (0..group * group).map(|index| model.chunk(index, width, joined));
    let sum = patches.reduce(|sum, patch| model.add(sum, patch)).expect("a square has patches");
    let factor = (width as f32).sqrt() / (group * group) as f32;
    let normed = |eps: f32, x: ValueId| model.node(Op::HeadNorm { width, weight: None, eps }, &[x]);
    if model.settings.gguf_tensor("v.std_bias").is_none() && !model.settings.flag("standardize")? {
        // The norm takes the factor out again, but for its epsilon.
        return Ok(normed(model.eps / factor.powi(2), sum));
    }
    let mean = model.bind(model.vector("std_bias", Role::Norm, width).bias())?;
    let scales = model.bind(model.vector("std_scale", Role::Norm, width))?;
    Ok(normed(model.eps, model.node(Op::Standardize { factor, mean, scales }, &[sum])))
}

const SAFETENSORS: &[TensorMapping] = &[
    plain(&["patch_embd"], "{root}vision_tower.patch_embedder.input_proj.weight"),
    plain(&["position_embd"], "{root}vision_tower.patch_embedder.position_embedding_table"),
    plain(&["ln1"], "input_layernorm.weight"),
    plain(QKV, "self_attn.{part}_proj.linear.weight"),
    plain(&["attn_out"], "self_attn.o_proj.linear.weight"),
    plain(&["attn_post_norm"], "post_attention_layernorm.weight"),
    plain(&["ln2"], "pre_feedforward_layernorm.weight"),
    plain(DENSE, "mlp.{part}_proj.linear.weight"),
    plain(&["ffn_post_norm"], "post_feedforward_layernorm.weight"),
    plain(&["std_bias"], "{root}vision_tower.std_bias"),
    plain(&["std_scale"], "{root}vision_tower.std_scale"),
    plain(&["mm.input_projection"], "{root}embed_vision.embedding_projection.weight"),
];
