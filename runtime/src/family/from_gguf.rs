//! Reads a GGUF header. What it does not state, such as biases, shows in which tensors there are.

use offload_kernels::{Format, Routing};

use super::{
    names::ROPE_DIVISORS,
    rope::{Rotation, Scaling, Yarn},
    spec::{self, Layer, Multipliers, Spec},
    table::{Experts, Family},
};
use crate::checkpoint::{
    CheckpointError, Problem, StoredTensors,
    gguf::{FromValue, Metadata, Value},
};

type Result<T> = std::result::Result<T, CheckpointError>;

/// Settings that no graph has, each with the one value, if any, that turns it off.
const REFUSED: &[(&str, Option<f32>)] = &[
    ("attention.causal", Some(1.0)),
    ("attention.sliding_window_pattern", None),
    ("attention.rope_pattern", None),
    ("attention.clamp_kqv", Some(0.0)),
    ("attention.max_alibi_bias", Some(0.0)),
    ("attn_logit_softcapping", Some(0.0)),
    ("final_logit_softcapping", Some(0.0)),
    ("expert_gating_func", Some(1.0)),
    ("expert_shared_count", Some(0.0)),
    ("expert_shared_feed_forward_length", Some(0.0)),
    ("expert_weights_scale", Some(1.0)),
    ("pooling_type", Some(0.0)),
    ("rope.dimension_sections", None),
    ("rope.scaling.attn_factor", Some(1.0)),
    ("rope.scaling.yarn_ext_factor", Some(1.0)),
    ("rope.scaling.yarn_log_multiplier", Some(0.0)),
];

/// The keys under the architecture's name.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.full(key))
    }

    /// A size that may be listed for each layer.
    fn size(&self, key: &str) -> Result<Option<usize>> {
        let Some(Value::Array(_)) = self.metadata.value(&self.full(key)) else { return self.get(key) };
        let mut sizes: Vec<usize> = self.require(key)?;
        sizes.dedup();
        match sizes[..] {
            [size] => Ok(Some(size)),
            _ => Err(self.unsupported(format!("a `{}` that differs between layers", self.full(key)))),
        }
    }

    fn required_size(&self, key: &str) -> Result<usize> {
        self.size(key)?.map_or_else(|| self.require(key), Ok)
    }

    /// A number that llama.cpp takes as unset when it is zero.
    fn nonzero(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.get(key)?.filter(|&number| number != 0.0))
    }

    fn unsupported(&self, what: String) -> CheckpointError {
        Problem::Unsupported(what).at(self.metadata.path())
    }
}

pub(super) fn spec(metadata: &Metadata, tensors: &StoredTensors) -> Result<Spec> {
    let here = |problem: Problem| problem.at(metadata.path());
    let keys = Keys { metadata, architecture: metadata.require("general.architecture")? };
    let experts = keys.get("expert_count")?.unwrap_or(0);
    let family = Family::with_architecture(keys.architecture, experts > 0).map_err(here)?;

    let draft_layers = keys.get("nextn_predict_layers")?.unwrap_or(0);
    let count = keys.require::<usize>("block_count")?.saturating_sub(draft_layers);
    spec::check_layers(count).map_err(here)?;
    let (width, heads): (usize, usize) =
        (keys.require("embedding_length")?, keys.required_size("attention.head_count")?);
    let head_dim = keys.get("attention.key_length")?.unwrap_or(width / heads.max(1));
    refuse_unsupported(&keys, family, head_dim)?;

    let has = |name: &str| tensors.contains_key(name);
    let layer = |index: usize| {
        let routed = experts > 0 && has(&format!("blk.{index}.ffn_gate_inp.weight"));
        let own_width = if routed && family.experts == Experts::Interleaved {
            keys.size("expert_feed_forward_length")?
        } else {
            None
        };
        let normalize = keys.get("expert_weights_norm")?.unwrap_or(true);
        Ok(Layer {
            window: keys.get("attention.sliding_window")?.filter(|&size| size > 0),
            ffn_width: own_width.map_or_else(|| keys.required_size("feed_forward_length"), Ok)?,
            routing: if routed {
                Some(Routing::softmax(experts, keys.require("expert_used_count")?, normalize))
            } else {
                None
            },
        })
    };
    let embedding = tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first());
    let context = keys.require("context_length")?;
    Ok(Spec {
        family,
        vocabulary: *embedding.ok_or_else(|| here(Problem::Invalid("tensor `token_embd.weight` is missing".into())))?,
        width,
        context,
        heads,
        kv_heads: keys.size("attention.head_count_kv")?.unwrap_or(heads),
        head_dim,
        eps: keys.require("attention.layer_norm_rms_epsilon")?,
        rotation: Rotation {
            theta: keys.get::<f32>("rope.freq_base")?.unwrap_or(1e4).into(),
            scaling: scaling(&keys, context)?,
            divisors: divisors(tensors, head_dim).map_err(here)?,
        },
        pairing: family.gguf_pairing,
        layers: (0..count).map(layer).collect::<Result<_>>()?,
        draft_layers,
        input_biases: has("blk.0.attn_q.bias") || has("blk.0.attn_qkv.bias"),
        output_bias: has("blk.0.attn_output.bias"),
        tied: true,
        multipliers: Multipliers {
            embedding: keys.nonzero("embedding_scale")?.unwrap_or(1.0),
            scores: keys.nonzero("attention.scale")?,
            residual: keys.nonzero("residual_scale")?.unwrap_or(1.0),
            logits: 1.0 / keys.nonzero("logit_scale")?.unwrap_or(1.0),
        },
    })
}

fn refuse_unsupported(keys: &Keys<'_>, family: &Family, head_dim: usize) -> Result<()> {
    // Granite's files turn RoPE off with this key.
    let has_rope = family.multipliers.then_some(("rope.scaling.finetuned", Some(1.0)));
    let whole_heads = ["attention.value_length", "rope.dimension_count"].map(|key| (key, Some(head_dim as f32)));
    for (key, off) in REFUSED.iter().copied().chain(has_rope).chain(whole_heads) {
        let number = match keys.metadata.value(&keys.full(key)) {
            None => continue,
            Some(Value::Bool(flag)) => Some(f32::from(flag)),
            Some(value) => f32::from_value(value),
        };
        if off.is_none() || number != off {
            let value = number.map(|number| format!(" = {number}")).unwrap_or_default();
            return Err(keys.unsupported(format!("the setting `{}`{value}", keys.full(key))));
        }
    }
    Ok(())
}

fn scaling(keys: &Keys<'_>, context: usize) -> Result<Scaling> {
    let number = |key| Ok(keys.nonzero(key)?.map(f64::from));
    let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).unwrap_or(1.0);
    Ok(match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" => Scaling::None,
        "linear" => Scaling::Linear { factor },
        "yarn" => Scaling::Yarn(Yarn {
            factor,
            original_context: number("rope.scaling.original_context_length")?.unwrap_or(context as f64),
            beta_fast: number("rope.scaling.yarn_beta_fast")?,
            beta_slow: number("rope.scaling.yarn_beta_slow")?,
            truncate: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true),
            attention_factor: number("rope.scaling.yarn_attn_factor")?,
        }),
        other => return Err(keys.unsupported(format!("the RoPE type `{other}`"))),
    })
}

fn divisors(tensors: &StoredTensors, head_dim: usize) -> std::result::Result<Vec<f32>, Problem> {
    let Some(tensor) = tensors.get(ROPE_DIVISORS) else { return Ok(Vec::new()) };
    let pairs = head_dim / 2;
    if tensor.format != Ok(Format::F32) || tensor.shape != [pairs] {
        return Err(Problem::Invalid(format!("tensor `{ROPE_DIVISORS}` is not {pairs} F32 values")));
    }
    let (values, _) = tensor.start.file.bytes()[tensor.start.offset..].as_chunks();
    Ok(values[..pairs].iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}
