//! Reads a GGUF header. What it does not state, such as biases, shows in which tensors there are.

use std::{cell::RefCell, collections::BTreeSet};

use offload_kernels::{Attention, Format, Routing};

use super::{
    names::ROPE_DIVISORS,
    rope::{Rotation, Scaling, Yarn},
    spec::{self, Experts, FeedForward, Ffn, Heads, Multipliers, Spec},
    table::Family,
    unread_keys,
};
use crate::checkpoint::{
    CheckpointError, Problem, StoredTensors,
    gguf::{FromValue, Metadata, Value},
    limits::{MAX_LIST_ITEMS, at_most},
};

type Result<T> = std::result::Result<T, CheckpointError>;

/// Bonsai 2's weights are rotated in a way that these keys describe.
const ROTATED_PREFIX: &str = "prism.hadamard.";
const SECTIONS: &str = "rope.dimension_sections";
pub(super) const SCORE_STRENGTH: &str = "rope.scaling.yarn_log_multiplier";

/// The keys under the architecture's name, with the readings that families share.
pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
    tensors: &'a StoredTensors,
    family: &'static Family,
    /// The keys that have been asked for.
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Keys<'a> {
    /// A key's whole name. Asking for it counts as reading the key.
    fn full(&self, key: &str) -> String {
        self.read.borrow_mut().insert(key.to_owned());
        format!("{}.{key}", self.architecture)
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.full(key))
    }

    /// The items under `key`, if it is a list. Every layer reads them anew.
    fn list<T: FromValue<'a>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        let Some(Value::Array(array)) = self.metadata.value(&self.full(key)) else { return Ok(None) };
        at_most(&format!("`{}` list's length", self.full(key)), array.iter().len(), MAX_LIST_ITEMS)
            .map_err(|problem| problem.at(self.metadata.path()))?;
        self.get(key)
    }

    /// A size that may be listed for each layer.
    fn size(&self, key: &str) -> Result<Option<usize>> {
        let Some(mut sizes) = self.list::<usize>(key)? else { return self.get(key) };
        sizes.dedup();
        match sizes[..] {
            [size] => Ok(Some(size)),
            _ => Err(self.unsupported(format!("a `{}` that differs between layers", self.full(key)))),
        }
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.size(key)?.map_or_else(|| self.require(key), Ok)
    }

    /// A number that llama.cpp takes as unset when it is zero.
    pub fn nonzero(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.get(key)?.filter(|&number| number != 0.0))
    }

    pub fn unsupported(&self, what: String) -> CheckpointError {
        Problem::Unsupported(what).at(self.metadata.path())
    }

    /// A number that may be one of a list, such as one for each layer.
    pub fn item(&self, key: &str, index: usize) -> Result<Option<f32>> {
        self.list::<f32>(key)?.map_or_else(|| self.get(key), |numbers| Ok(numbers.get(index).copied()))
    }

    /// The value of `key`, if it is a number or a flag.
    fn number(&self, key: &str) -> Option<f32> {
        match self.metadata.value(&self.full(key))? {
            Value::Bool(flag) => Some(f32::from(flag)),
            value => f32::from_value(value),
        }
    }

    fn refusal(&self, key: &str) -> CheckpointError {
        let value = self.number(key).map(|number| format!(" = {number}")).unwrap_or_default();
        self.unsupported(format!("the setting `{}`{value}", self.full(key)))
    }

    /// Refuses any stated value but `only`.
    pub fn insist(&self, key: &str, only: f32) -> Result<()> {
        let is_stated = self.metadata.value(&self.full(key)).is_some();
        if is_stated && self.number(key) != Some(only) { Err(self.refusal(key)) } else { Ok(()) }
    }

    /// Whether a layer has a tensor.
    pub fn has(&self, index: usize, name: &str) -> bool {
        self.tensors.contains_key(&format!("blk.{index}.{name}"))
    }

    /// Plain attention.
    pub fn heads(&self, index: usize) -> Result<Heads> {
        let heads = self.partly_rotated_heads(index)?;
        self.insist("rope.dimension_count", heads.head_dim as f32)?;
        Ok(heads)
    }

    /// The same, where RoPE may turn only the start of each head.
    pub fn partly_rotated_heads(&self, index: usize) -> Result<Heads> {
        let (width, heads): (usize, _) =
            (self.require("embedding_length")?, self.required_size("attention.head_count")?);
        let head_dim = self.get("attention.key_length")?.unwrap_or(width / heads.max(1));
        self.insist("attention.value_length", head_dim as f32)?;
        Ok(Heads {
            rotary: self.get("rope.dimension_count")?.unwrap_or(head_dim),
            input_biases: self.has(index, "attn_q.bias") || self.has(index, "attn_qkv.bias"),
            output_bias: self.has(index, "attn_output.bias"),
            ..Heads::new(heads, self.size("attention.head_count_kv")?.unwrap_or(heads), head_dim)
        })
    }

    pub fn dense(&self) -> Result<FeedForward> {
        Ok(FeedForward::Dense(Ffn::silu(self.required_size("feed_forward_length")?)))
    }

    pub fn experts(&self, normalize: bool) -> Result<Experts> {
        let own_width = self.size("expert_feed_forward_length")?.filter(|&width| width > 0);
        let routing =
            Routing::softmax(self.require("expert_count")?, self.required_size("expert_used_count")?, normalize);
        Ok(Experts::new(own_width.map_or_else(|| self.required_size("feed_forward_length"), Ok)?, routing))
    }

    /// Architectures state its width in different ways, so that is taken from its matrix.
    pub fn shared_expert(&self, index: usize) -> Option<Ffn> {
        Some(Ffn::silu(*self.tensors.get(&format!("blk.{index}.ffn_gate_shexp.weight"))?.shape.first()?))
    }

    /// Refuses the first key that nothing has read, and that could change the model.
    fn refuse_unread(&self, has_experts: bool) -> Result<()> {
        let own = self.metadata.keys().filter_map(|key| key.strip_prefix(self.architecture)?.strip_prefix('.'));
        for key in own {
            let is_read = self.read.borrow().contains(key);
            if !is_read && !unread_keys::changes_nothing(key, self.number(key), has_experts) {
                return Err(self.refusal(key));
            }
        }
        Ok(())
    }
}

pub(super) fn read(metadata: &Metadata, tensors: &StoredTensors) -> Result<Spec> {
    let here = |problem: Problem| problem.at(metadata.path());
    if let Some(kind @ ("adapter" | "imatrix" | "mmproj")) = metadata.get("general.type")? {
        return Err(here(Problem::Invalid(format!("this is not a model: its `general.type` is `{kind}`"))));
    }
    let architecture = metadata.require("general.architecture")?;
    let has = |ending: &str| tensors.keys().any(|name| name.ends_with(ending));
    let family = Family::with_architecture(architecture, has).map_err(here)?;
    let keys = Keys { metadata, architecture, tensors, family, read: RefCell::default() };
    if let Some(key) = metadata.keys().find(|key| key.starts_with(ROTATED_PREFIX)) {
        return Err(keys.unsupported(format!("a model with rotated weights (`{key}`)")));
    }

    let draft_layers = keys.get("nextn_predict_layers")?.unwrap_or(0);
    let count = keys.require::<usize>("block_count")?.saturating_sub(draft_layers);
    spec::check_layers(count).map_err(here)?;
    let embedding = tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first());
    let context = keys.require("context_length")?;
    let spec = Spec {
        family,
        vocabulary: *embedding.ok_or_else(|| here(Problem::Invalid("tensor `token_embd.weight` is missing".into())))?,
        width: keys.require("embedding_length")?,
        context,
        eps: keys.require("attention.layer_norm_rms_epsilon")?,
        rotation: rotation(&keys, context)?,
        blocks: (0..count).map(|index| (family.from_gguf)(&keys, index)).collect::<Result<_>>()?,
        draft_layers,
        tied: true,
        multipliers: if family.multipliers { multipliers(&keys)? } else { Multipliers::NONE },
    };
    keys.refuse_unread(spec.blocks.iter().any(|block| !matches!(block.feed_forward, FeedForward::Dense(_))))?;
    Ok(spec)
}

fn multipliers(keys: &Keys<'_>) -> Result<Multipliers> {
    Ok(Multipliers {
        embedding: keys.nonzero("embedding_scale")?.unwrap_or(1.0),
        scores: keys.nonzero("attention.scale")?,
        residual: keys.nonzero("residual_scale")?.unwrap_or(1.0),
        logits: 1.0 / keys.nonzero("logit_scale")?.unwrap_or(1.0),
    })
}

fn rotation(keys: &Keys<'_>, context: usize) -> Result<Rotation> {
    let theta: f32 = keys.get("rope.freq_base")?.unwrap_or(1e4);
    // Layers with a window get the same rotation as the others.
    keys.insist("rope.freq_base_swa", theta)?;
    // Text has the same position in the first three sections of multimodal RoPE, and none in the fourth.
    if keys.item(SECTIONS, 3)?.is_some_and(|pairs| pairs != 0.0) {
        return Err(keys.refusal(SECTIONS));
    }
    let divisors = divisors(keys.tensors).map_err(|problem| problem.at(keys.metadata.path()))?;
    Ok(Rotation { theta: theta.into(), scaling: scaling(keys, context)?, divisors })
}

fn scaling(keys: &Keys<'_>, context: usize) -> Result<Scaling> {
    let number = |key| Ok(keys.nonzero(key)?.map(f64::from));
    let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).unwrap_or(1.0);
    // DeepSeek's files hold a tenth of the strength. They imply that the rotated values get no factor of their own.
    let tenth = if keys.family.reads.contains(&SCORE_STRENGTH) { number(SCORE_STRENGTH)? } else { None };
    let score_strength = tenth.map(|tenth| 10.0 * tenth);
    // The converter fills this from `attention_factor`, which is the magnitude, or else from vLLM's `attn_factor`, which
    // transformers and llama.cpp ignore. A magnitude makes up for the stretch, so it is above one; the other is not.
    let magnitude = number("rope.scaling.yarn_attn_factor")?.filter(|&given| given > 1.0);
    // Older files leave this out, even where it is off.
    let truncates = !matches!(keys.family.default_scaling, Scaling::Yarn(Yarn { truncate: false, .. }));
    Ok(match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" => Scaling::None,
        "linear" => Scaling::Linear { factor },
        "yarn" => Scaling::Yarn(Yarn {
            factor,
            original_context: number("rope.scaling.original_context_length")?.unwrap_or(context as f64),
            beta_fast: number("rope.scaling.yarn_beta_fast")?,
            beta_slow: number("rope.scaling.yarn_beta_slow")?,
            truncate: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(truncates),
            attention_factor: magnitude.or(score_strength.map(|_| 1.0)),
            score_strength,
        }),
        other => return Err(keys.unsupported(format!("the RoPE type `{other}`"))),
    })
}

fn divisors(tensors: &StoredTensors) -> std::result::Result<Vec<f32>, Problem> {
    let Some(tensor) = tensors.get(ROPE_DIVISORS) else { return Ok(Vec::new()) };
    let (Ok(Format::F32), &[pairs]) = (&tensor.format, &tensor.shape[..]) else {
        return Err(Problem::Invalid(format!("tensor `{ROPE_DIVISORS}` is not a vector in F32")));
    };
    at_most("RoPE factor count", pairs, Attention::MAX_HEAD_DIM)?;
    let (values, _) = tensor.start.file.bytes()[tensor.start.offset..].as_chunks();
    Ok(values[..pairs].iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}
