//! The vision tower of Qwen3-VL, Qwen3.5 and Flash-Next. Qwen3-VL's also outputs some middle layers (DeepStack).

use super::*;

pub const TOWER: TowerFamily = TowerFamily {
    family: Family {
        names: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4", "qwen4_moe"],
        defaults: || {
            json!({
                "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
                "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
                "{arch}.vision.spatial_merge_size": 2,
            })
        },
        safetensors: SAFETENSORS,
        ..COMMON
    },
    projector_type: "qwen3vl_merger",
    text_families: &[],
    layer_prefix: "{root}visual.blocks.",
    forward,
    markup: ImageMarkup {
        placeholder: "<|vision_start|><|image_pad|><|vision_end|>",
        open: "<|vision_start|>",
        filler: "<|image_pad|>",
        close: "<|vision_end|>",
    },
};

/// The default least and most tokens of an image. As in llama.cpp, the most holds even if the files allow more.
const TOKENS: [usize; 2] = [8, 4096];
/// The norms' epsilon. It is fixed here, since the converter writes the text model's in its place.
const EPS: f32 = 1e-6;

fn forward(model: &Builder, processor: &Config, text_width: usize) -> Result<(ValueId, Preprocessing)> {
    let settings = model.settings;
    let patch = model.patch_side()?;
    settings.allow_only("hidden_act", "gelu_pytorch_tanh")?;
    settings.allow_only("temporal_patch_size", 2)?;
    let group: usize = settings.require("spatial_merge_size")?;
    let side = match settings.get::<usize>("num_position_embeddings")? {
        Some(positions) => positions.isqrt(),
        None => settings.require::<usize>("image_size")? / patch,
    };
    let heads = model.patch_heads(None)?;
    let deep_layers = deep_layers(model)?;
    let rope = axial_rope(1e4, heads.shape.head_dim / 2, &[Axis::Row, Axis::Column]);

    // A still image is two equal frames. GGUF has a matrix for each.
    let (stems, frames) =
        if settings.is_gguf() { (&["patch_embd", "patch_embd_1"][..], 1) } else { (&["patch_embd"][..], 2) };
    let mut x = model.embed_patches(stems, 3 * frames * patch * patch, true)?;
    let mut deep_outputs = Vec::new();
    for mut layer in model.layers() {
        layer.eps = EPS;
        x = layer.vit_layer(&heads, Some(rope.clone()), DENSE, x)?;
        if deep_layers.contains(&layer.index()) {
            deep_outputs.push((layer.index(), x));
        }
    }

    model.enter(UnitKind::Head);
    let merge = |owner: &Builder, [first, second]: [&'static str; 2], joined: ValueId| {
        let hidden = owner.affine(first, model.width_of(joined), true, joined)?;
        owner.affine(second, text_width, true, model.node(Op::Gelu, &[hidden]))
    };
    let mut rows = merge(model, ["mm.0", "mm.2"], model.join_patches(group, model.layer_norm("post_ln", EPS, x)?)?)?;
    for (index, (layer, output)) in deep_outputs.into_iter().enumerate() {
        // GGUF numbers these by their layers.
        let merger = model.layer(if settings.is_gguf() { layer } else { index });
        let normed = merger.layer_norm("deepstack.norm", EPS, model.join_patches(group, output)?)?;
        let features = merge(&merger, ["deepstack.fc1", "deepstack.fc2"], normed)?;
        rows = model.join([rows, features]);
    }

    let preprocessing = Preprocessing {
        patch,
        group,
        sizing: sizing(settings, processor, (patch * group).pow(2))?,
        normalization: normalization(settings, processor)?,
        order: PixelOrder::Planes { frames },
        positions: PositionEmbedding::Square { table: model.position_tables(1, side.saturating_mul(side))?, side },
    };
    Ok((rows, preprocessing))
}

/// The layers whose output the text model's first layers get too.
fn deep_layers(model: &Builder) -> Result<Vec<usize>> {
    let settings = model.settings;
    if let Some(flags) = settings.get::<Vec<bool>>("{arch}.vision.is_deepstack_layers")? {
        return Ok((0..flags.len()).filter(|&layer| flags[layer]).collect());
    }
    Ok(settings.get("deepstack_visual_indexes")?.unwrap_or_default())
}

fn sizing(settings: &ModelSettings, processor: &Config, token_pixels: usize) -> Result<ResizeRule> {
    let bound = |name: &str, edge: &str| -> Result<Option<usize>> {
        let stated = settings.get(&format!("{{arch}}.vision.image_{name}"))?.or(processor.get(name)?);
        Ok(stated.or(size_in(processor, "size", edge)?))
    };
    let [least, most] = TOKENS.map(|tokens| tokens * token_pixels);
    Ok(ResizeRule::Between {
        least_pixels: bound("min_pixels", "shortest_edge")?.unwrap_or(least),
        most_pixels: bound("max_pixels", "longest_edge")?.unwrap_or(most).min(most),
    })
}

const SAFETENSORS: &[TensorMapping] = &[
    laid_out(&["patch_embd"], "{root}visual.patch_embed.proj.weight", TensorLayout::Flattened),
    plain(&["patch_embd"], "{root}visual.patch_embed.proj.bias"),
    plain(&["position_embd"], "{root}visual.pos_embed.weight"),
    plain(&["ln1"], "norm1.{kind}"),
    plain(QKV, "attn.qkv.{kind}"),
    plain(&["attn_out"], "attn.proj.{kind}"),
    plain(&["ln2"], "norm2.{kind}"),
    plain(&["ffn_up"], "mlp.linear_fc1.{kind}"),
    plain(&["ffn_down"], "mlp.linear_fc2.{kind}"),
    plain(&["post_ln"], "{root}visual.merger.norm.{kind}"),
    plain(&["mm.0"], "{root}visual.merger.linear_fc1.{kind}"),
    plain(&["mm.2"], "{root}visual.merger.linear_fc2.{kind}"),
    plain(&["deepstack.norm"], "{root}visual.deepstack_merger_list.{number}.norm.{kind}"),
    plain(&["deepstack.fc1"], "{root}visual.deepstack_merger_list.{number}.linear_fc1.{kind}"),
    plain(&["deepstack.fc2"], "{root}visual.deepstack_merger_list.{number}.linear_fc2.{kind}"),
];
