//! The table of vision towers. Each file has a forward pass from patches to image embeddings, and its preprocessing.

mod gemma4;
mod qwen;
mod smolvlm;

use offload_kernels::Axis;
use offload_placement::UnitKind;

use super::*;
use crate::{
    models::blocks::{PatchHeads, axial_rope},
    vision::{ImageMarkup, PixelOrder, PositionEmbedding, Preprocessing, ResizeRule},
};

static TOWERS: [&TowerFamily; 3] = [&qwen::TOWER, &gemma4::TOWER, &smolvlm::TOWER];

/// A tower's forward pass. It takes the image processor's settings and the text model's hidden size.
type Forward = fn(&Builder, &Config, usize) -> Result<(ValueId, Preprocessing)>;

/// A vision tower's architecture: its names, its forward pass, and the tokens around an image in a prompt.
pub struct TowerFamily {
    /// Its settings and tensors. The names are those of the whole models.
    pub family: Family,
    /// Its `clip.projector_type` in an `mmproj` file.
    projector_type: &'static str,
    /// The families of the text models that it goes with, beside those of its own names.
    text_families: &'static [&'static str],
    /// The prefix of the layer number in its safetensors names.
    pub layer_prefix: &'static str,
    pub forward: Forward,
    pub markup: ImageMarkup,
}

const SPELLINGS: Aliases = &[
    ("hidden_size", &["{arch}.vision.embedding_length"]),
    ("intermediate_size", &["{arch}.vision.feed_forward_length"]),
    ("num_hidden_layers", &["num_hidden_layers", "depth", "{arch}.vision.block_count"]),
    ("num_attention_heads", &["num_attention_heads", "num_heads", "{arch}.vision.attention.head_count"]),
    ("rms_norm_eps", &["rms_norm_eps", "layer_norm_eps", "{arch}.vision.attention.layer_norm_epsilon"]),
    ("hidden_act", &["hidden_act", "hidden_activation"]),
    ("patch_size", &["{arch}.vision.patch_size"]),
    ("image_size", &["{arch}.vision.image_size"]),
    ("spatial_merge_size", &["{arch}.vision.spatial_merge_size"]),
    ("scale_factor", &["scale_factor", "pooling_kernel_size", "{arch}.vision.projector.scale_factor"]),
];

const GGUF: &[TensorMapping] = &[
    laid_out(&["patch_embd"], "v.patch_embd.weight", TensorLayout::Flattened),
    laid_out(&["patch_embd_1"], "v.patch_embd.weight.1", TensorLayout::Flattened),
    plain(&["patch_embd"], "v.patch_embd.bias"),
    plain(&["position_embd"], "v.position_embd.weight"),
    plain(&["post_ln"], "v.post_ln.{kind}"),
    plain(&["deepstack.norm"], "v.deepstack.{number}.norm.{kind}"),
    plain(&["deepstack.fc1"], "v.deepstack.{number}.fc1.{kind}"),
    plain(&["deepstack.fc2"], "v.deepstack.{number}.fc2.{kind}"),
    plain(&["std_bias"], "v.std_bias"),
    plain(&["std_scale"], "v.std_scale"),
];

const COMMON: Family = Family { aliases: SPELLINGS, gguf: GGUF, ..llama::LLAMA };

impl TowerFamily {
    /// The tower of a model of this `model_type`, or of an `mmproj` file of this projector type.
    pub fn named(name: &str) -> Result<&'static TowerFamily> {
        let found = TOWERS.into_iter().find(|tower| tower.projector_type == name || tower.family.names.contains(&name));
        found.ok_or_else(|| Problem::Unsupported(format!("the vision tower `{name}`")))
    }

    /// Refuses a text model that it was not made for.
    pub fn check_text_model(&self, text: &Family) -> Result<()> {
        if self.family.names.contains(&text.name()) || self.text_families.contains(&text.name()) {
            return Ok(());
        }
        Err(Problem::Invalid(format!("a `{}` tower does not go with a `{}` model", self.projector_type, text.name())))
    }
}

/// Each channel's mean and deviation, from the `mmproj` file or else from the image processor.
fn normalization(settings: &ModelSettings, processor: &Config) -> Result<[[f32; 3]; 2]> {
    let read = |name: &str| -> Result<[f32; 3]> {
        Ok(settings.get(&format!("{{arch}}.vision.{name}"))?.or(processor.get(name)?).unwrap_or([0.5; 3]))
    };
    Ok([read("image_mean")?, read("image_std")?])
}

/// One of the numbers in a section of the image processor's settings.
fn size_in(processor: &Config, section: &str, name: &str) -> Result<Option<usize>> {
    Ok(processor.section(section)?.map(|section| section.get(name)).transpose()?.flatten())
}
