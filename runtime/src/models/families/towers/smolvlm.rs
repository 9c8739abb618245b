//! SmolVLM's vision tower: SigLIP on square tiles, then a pixel shuffle and a linear projector.

use super::*;

pub const TOWER: TowerFamily = TowerFamily {
    family: Family {
        names: &["idefics3", "smolvlm"],
        defaults: || {
            json!({
                "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
                "image_size": 224, "patch_size": 32, "scale_factor": 2,
            })
        },
        safetensors: SAFETENSORS,
        ..COMMON
    },
    projector_type: "idefics3",
    text_families: &["llama"],
    layer_prefix: "{root}vision_model.encoder.layers.",
    forward,
    markup: ImageMarkup {
        placeholder: "<image>",
        open: "<fake_token_around_image><global-img>",
        filler: "<image>",
        close: "<fake_token_around_image>",
    },
};

/// The tiles along an image's longer side, where the files do not say.
const USUAL_TILES: usize = 4;

fn forward(model: &Builder, processor: &Config, text_width: usize) -> Result<(ValueId, Preprocessing)> {
    let settings = model.settings;
    let patch = model.patch_side()?;
    settings.allow_only("hidden_act", "gelu_pytorch_tanh")?;
    let tile: usize = settings.require("image_size")?;
    let group: usize = settings.require("scale_factor")?;
    let heads = model.patch_heads(None)?;
    let side = tile / patch;
    // Early `mmproj` files have each of these two under the other's name.
    let down = settings.gguf_tensor("v.blk.0.ffn_down.weight");
    let is_swapped = down.is_some_and(|down| down.shape.first() != Some(&model.width));
    let stems = if is_swapped { &["ffn_gate", "ffn_down", "ffn_up"] } else { DENSE };

    let mut x = model.embed_patches(&["patch_embd"], 3 * patch * patch, true)?;
    for layer in model.layers() {
        x = layer.vit_layer(&heads, None, stems, x)?;
    }
    model.enter(UnitKind::Head);
    let joined = model.join_patches(group, model.layer_norm("post_ln", model.eps, x)?)?;
    let rows = model.affine("mm.model.fc", text_width, false, joined)?;

    let longest = settings.get("{arch}.vision.preproc_image_size")?.or(size_in(processor, "size", "longest_edge")?);
    let is_split = processor.get("do_image_splitting")? != Some(false);
    let preprocessing = Preprocessing {
        patch,
        group,
        sizing: ResizeRule::Tiles {
            tile,
            longest: if is_split { longest.unwrap_or(tile.saturating_mul(USUAL_TILES)) } else { tile },
        },
        normalization: normalization(settings, processor)?,
        order: PixelOrder::Planes { frames: 1 },
        positions: PositionEmbedding::Square { table: model.position_tables(1, side.saturating_mul(side))?, side },
    };
    Ok((rows, preprocessing))
}

const SAFETENSORS: &[TensorMapping] = &[
    laid_out(&["patch_embd"], "{root}vision_model.embeddings.patch_embedding.weight", TensorLayout::Flattened),
    plain(&["patch_embd"], "{root}vision_model.embeddings.patch_embedding.bias"),
    plain(&["position_embd"], "{root}vision_model.embeddings.position_embedding.weight"),
    plain(&["ln1"], "layer_norm1.{kind}"),
    plain(&["attn_out"], "self_attn.out_proj.{kind}"),
    plain(&["ln2"], "layer_norm2.{kind}"),
    plain(&["ffn_up"], "mlp.fc1.{kind}"),
    plain(&["ffn_down"], "mlp.fc2.{kind}"),
    plain(&["post_ln"], "{root}vision_model.post_layernorm.{kind}"),
    plain(&["mm.model.fc"], "{root}connector.modality_projection.proj.weight"),
];
