//! What sets each family apart. The defaults are those of transformers' configuration classes.

use offload_kernels::Pairing;

use crate::checkpoint::Problem;

/// Which attention projections have a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Biases {
    None,
    /// Query, key and value.
    Inputs,
    /// All four, if `attention_bias` says so.
    Optional,
}

/// Which layers attend through a sliding window, when `layer_types` does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Windows {
    None,
    /// All, unless `sliding_window` is null. This is its default.
    All(Option<usize>),
    /// All, if `use_sliding_window` says so.
    AllIfAsked,
    /// Those from `max_window_layers` on, if `use_sliding_window` says so.
    LateIfAsked,
}

/// Which layers have routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Experts {
    None,
    /// All. They are `intermediate_size` wide, and the chosen weights add up to one.
    Everywhere,
    /// As `decoder_sparse_step` and `mlp_only_layers` say. They are `moe_intermediate_size` wide.
    Interleaved,
}

#[derive(Debug)]
pub(super) struct Family {
    /// `model_type` in `config.json`.
    pub model_type: &'static str,
    /// `general.architecture` in GGUF, which files Mistral and Mixtral under llama.
    pub architecture: &'static str,
    /// llama.cpp's converter reorders the query and key rows of some families.
    pub gguf_pairing: Pairing,
    pub biases: Biases,
    pub windows: Windows,
    pub experts: Experts,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    /// Whether embeddings, scores, residuals and logits have multipliers.
    pub multipliers: bool,
    pub default_eps: f32,
    pub default_theta: f64,
    /// If not the width over the number of heads.
    pub default_head_dim: Option<usize>,
}

pub(super) const DEFAULT_WINDOW: usize = 4096;

const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "llama",
    gguf_pairing: Pairing::Neighbours,
    biases: Biases::Optional,
    windows: Windows::None,
    experts: Experts::None,
    head_norms: false,
    multipliers: false,
    default_eps: 1e-6,
    default_theta: 1e4,
    default_head_dim: None,
};
const GRANITE: Family = Family { model_type: "granite", architecture: "granite", multipliers: true, ..LLAMA };
const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "qwen3",
    gguf_pairing: Pairing::Halves,
    windows: Windows::LateIfAsked,
    head_norms: true,
    default_head_dim: Some(128),
    ..LLAMA
};

static FAMILIES: [Family; 8] = [
    LLAMA,
    Family { model_type: "mistral", biases: Biases::None, windows: Windows::All(Some(DEFAULT_WINDOW)), ..LLAMA },
    Family {
        model_type: "mixtral",
        biases: Biases::None,
        windows: Windows::All(None),
        experts: Experts::Everywhere,
        default_eps: 1e-5,
        default_theta: 1e6,
        ..LLAMA
    },
    GRANITE,
    Family { model_type: "granitemoe", architecture: "granitemoe", experts: Experts::Everywhere, ..GRANITE },
    Family {
        model_type: "qwen2",
        architecture: "qwen2",
        biases: Biases::Inputs,
        head_norms: false,
        default_head_dim: None,
        ..QWEN3
    },
    QWEN3,
    Family {
        model_type: "qwen3_moe",
        architecture: "qwen3moe",
        windows: Windows::AllIfAsked,
        experts: Experts::Interleaved,
        default_head_dim: None,
        ..QWEN3
    },
];

impl Family {
    pub fn with_model_type(name: &str) -> Result<&'static Family, Problem> {
        FAMILIES.iter().find(|family| family.model_type == name).ok_or_else(|| unknown(name))
    }

    /// The family of a GGUF file, which has routed experts or not.
    pub fn with_architecture(name: &str, routed: bool) -> Result<&'static Family, Problem> {
        let named = FAMILIES.iter().filter(|family| family.architecture == name);
        named.min_by_key(|family| (family.experts != Experts::None) != routed).ok_or_else(|| unknown(name))
    }
}

fn unknown(name: &str) -> Problem {
    Problem::UnknownFamily {
        name: name.to_owned(),
        known: FAMILIES.each_ref().map(|family| family.model_type).join(", "),
    }
}
