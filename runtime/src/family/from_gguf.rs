//! Reads a GGUF header. What it does not state, such as biases, shows in which tensors there are.

use offload_kernels::{Attention, Format, Routing};

use super::{
    names::ROPE_DIVISORS,
    rope::{Rotation, Scaling, Yarn},
    spec::{self, Experts, FeedForward, Ffn, Heads, Multipliers, Spec},
    table::Family,
};
use crate::checkpoint::{
    CheckpointError, Problem, StoredTensors,
    gguf::{FromValue, Metadata, Value},
    limits::{MAX_LIST_ITEMS, at_most},
};

type Result<T> = std::result::Result<T, CheckpointError>;

/// Settings that only a family that reads them has, each with the one value, if any, that turns it off.
const REFUSED: &[(&str, Option<f32>)] = &[
    ("attention.causal", Some(1.0)),
    ("attention.sliding_window_pattern", None),
    ("attention.rope_pattern", None),
    ("attention.clamp_kqv", Some(0.0)),
    ("attention.max_alibi_bias", Some(0.0)),
    ("attention.temperature_scale", Some(0.0)),
    ("attn_logit_softcapping", Some(0.0)),
    ("final_logit_softcapping", Some(0.0)),
    ("expert_gating_func", Some(1.0)),
    ("expert_group_count", Some(1.0)),
    ("expert_shared_count", Some(0.0)),
    ("expert_shared_feed_forward_length", Some(0.0)),
    ("expert_weights_scale", Some(1.0)),
    ("pooling_type", Some(0.0)),
    ("rope.dimension_sections", None),
    ("rope.scaling.attn_factor", Some(1.0)),
    ("rope.scaling.yarn_ext_factor", Some(1.0)),
    ("rope.scaling.yarn_log_multiplier", Some(0.0)),
    ("swiglu_clamp_exp", None),
    ("swiglu_clamp_shexp", None),
];
/// Bonsai 2's weights are rotated in a way that these keys describe.
const ROTATED_PREFIX: &str = "prism.hadamard.";

/// The keys under the architecture's name, with the readings that families share.
pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
    tensors: &'a StoredTensors,
    family: &'static Family,
}

impl<'a> Keys<'a> {
    fn full(&self, key: &str) -> String {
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

    /// A number that may be listed for each layer.
    pub fn of_layer(&self, key: &str, index: usize) -> Result<Option<f32>> {
        self.list::<f32>(key)?.map_or_else(|| self.get(key), |numbers| Ok(numbers.get(index).copied()))
    }

    /// Refuses any stated value but `only`.
    pub fn insist(&self, key: &str, only: Option<f32>) -> Result<()> {
        let number = match self.metadata.value(&self.full(key)) {
            None => return Ok(()),
            Some(Value::Bool(flag)) => Some(f32::from(flag)),
            Some(value) => f32::from_value(value),
        };
        if only.is_some() && number == only {
            return Ok(());
        }
        let value = number.map(|number| format!(" = {number}")).unwrap_or_default();
        Err(self.unsupported(format!("the setting `{}`{value}", self.full(key))))
    }

    /// Whether a layer has a tensor.
    pub fn has(&self, index: usize, name: &str) -> bool {
        self.tensors.contains_key(&format!("blk.{index}.{name}"))
    }

    /// Plain attention.
    pub fn heads(&self, index: usize) -> Result<Heads> {
        let (width, heads): (usize, _) =
            (self.require("embedding_length")?, self.required_size("attention.head_count")?);
        let head_dim = self.get("attention.key_length")?.unwrap_or(width / heads.max(1));
        self.refuse(["attention.value_length", "rope.dimension_count"].map(|key| (key, Some(head_dim as f32))))?;
        Ok(Heads {
            window: self.get("attention.sliding_window")?.filter(|&size| size > 0),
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
        let routing = Routing::softmax(self.require("expert_count")?, self.require("expert_used_count")?, normalize);
        Ok(Experts::new(own_width.map_or_else(|| self.required_size("feed_forward_length"), Ok)?, routing))
    }

    /// Architectures state its width in different ways, so that is taken from its matrix.
    pub fn shared_expert(&self, index: usize) -> Option<Ffn> {
        Some(Ffn::silu(*self.tensors.get(&format!("blk.{index}.ffn_gate_shexp.weight"))?.shape.first()?))
    }

    /// Insists on each of `settings` that the family does not read.
    fn refuse(&self, settings: impl IntoIterator<Item = (&'static str, Option<f32>)>) -> Result<()> {
        let mut foreign = settings.into_iter().filter(|(key, _)| !self.family.reads.contains(key));
        foreign.try_for_each(|(key, off)| self.insist(key, off))
    }
}

pub(super) fn read(metadata: &Metadata, tensors: &StoredTensors) -> Result<Spec> {
    let here = |problem: Problem| problem.at(metadata.path());
    let architecture = metadata.require("general.architecture")?;
    let has = |ending: &str| tensors.keys().any(|name| name.ends_with(ending));
    let family = Family::with_architecture(architecture, has).map_err(here)?;
    let keys = Keys { metadata, architecture, tensors, family };
    // Granite's files turn RoPE off with this key.
    let has_rope = family.multipliers.then_some(("rope.scaling.finetuned", Some(1.0)));
    keys.refuse(REFUSED.iter().copied().chain(has_rope))?;
    if let Some(key) = metadata.keys().find(|key| key.starts_with(ROTATED_PREFIX)) {
        return Err(keys.unsupported(format!("a model with rotated weights (`{key}`)")));
    }

    let draft_layers = keys.get("nextn_predict_layers")?.unwrap_or(0);
    let count = keys.require::<usize>("block_count")?.saturating_sub(draft_layers);
    spec::check_layers(count).map_err(here)?;
    let embedding = tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first());
    let context = keys.require("context_length")?;
    Ok(Spec {
        family,
        vocabulary: *embedding.ok_or_else(|| here(Problem::Invalid("tensor `token_embd.weight` is missing".into())))?,
        width: keys.require("embedding_length")?,
        context,
        eps: keys.require("attention.layer_norm_rms_epsilon")?,
        rotation: Rotation {
            theta: keys.get::<f32>("rope.freq_base")?.unwrap_or(1e4).into(),
            scaling: scaling(&keys, context)?,
            divisors: divisors(tensors).map_err(here)?,
        },
        blocks: (0..count).map(|index| (family.from_gguf)(&keys, index)).collect::<Result<_>>()?,
        draft_layers,
        tied: true,
        multipliers: Multipliers {
            embedding: keys.nonzero("embedding_scale")?.unwrap_or(1.0),
            scores: keys.nonzero("attention.scale")?,
            residual: keys.nonzero("residual_scale")?.unwrap_or(1.0),
            logits: 1.0 / keys.nonzero("logit_scale")?.unwrap_or(1.0),
        },
    })
}

fn scaling(keys: &Keys<'_>, context: usize) -> Result<Scaling> {
    let number = |key| Ok(keys.nonzero(key)?.map(f64::from));
    let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).unwrap_or(1.0);
    // DeepSeek's files hold a tenth of the strength. They imply that the rotated values get no factor of their own.
    let score_strength = number("rope.scaling.yarn_log_multiplier")?.map(|tenth| 10.0 * tenth);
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
            attention_factor: number("rope.scaling.yarn_attn_factor")?.or(score_strength.map(|_| 1.0)),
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
