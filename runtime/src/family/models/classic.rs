//! Llama, and the families that differ from it only in a few switches.

use offload_kernels::Pairing;

use super::Result;
use crate::{
    checkpoint::llama2c,
    family::{
        from_config::Fields,
        from_gguf::Keys,
        names::{GATE_UP, Layout, Way, plain, way},
        rope::Scaling,
        spec::{Block, Experts, FeedForward, Heads, Mixer},
        table::Family,
    },
};

pub const LLAMA: Family = Family {
    names: &["llama"],
    architecture: Some("llama"),
    gguf_mark: None,
    from_config: |config, index| from_config(config, index, PLAIN),
    // llama.cpp's converter reorders the query and key rows of all but Qwen.
    from_gguf: |keys, index| from_gguf(keys, index, Pairing::Neighbours, false),
    reads: &[],
    safetensors_ways: &[],
    gguf_ways: &[],
    attention_modules: &["self_attn"],
    blocks_per_layer: 1,
    multipliers: false,
    default_eps: 1e-6,
    default_theta: 1e4,
    default_scaling: Scaling::None,
};
pub const LLAMA2C: Family = Family {
    names: &[llama2c::MODEL_TYPE],
    architecture: None,
    from_config: |config, index| from_config(config, index, Switches { pairing: Pairing::Neighbours, ..PLAIN }),
    default_eps: 1e-5,
    ..LLAMA
};
pub const MISTRAL: Family = Family {
    names: &["mistral"],
    from_config: |config, index| {
        from_config(
            config,
            index,
            Switches { biases: Biases::None, windows: Windows::All(Some(DEFAULT_WINDOW)), ..PLAIN },
        )
    },
    ..LLAMA
};
pub const MIXTRAL: Family = Family {
    names: &["mixtral"],
    gguf_mark: Some("ffn_gate_inp.weight"),
    from_config: |config, index| {
        from_config(config, index, Switches { biases: Biases::None, windows: Windows::All(None), ..ROUTED })
    },
    safetensors_ways: SPARSE_BLOCK,
    default_eps: 1e-5,
    default_theta: 1e6,
    ..LLAMA
};
pub const GRANITE: Family = Family {
    names: &["granite"],
    architecture: Some("granite"),
    from_gguf: |keys, index| {
        // Granite's files turn RoPE off with this key.
        keys.insist("rope.scaling.finetuned", 1.0)?;
        from_gguf(keys, index, Pairing::Neighbours, false)
    },
    multipliers: true,
    ..LLAMA
};
pub const GRANITE_MOE: Family = Family {
    names: &["granitemoe"],
    architecture: Some("granitemoe"),
    from_config: |config, index| from_config(config, index, ROUTED),
    safetensors_ways: SPARSE_BLOCK,
    ..GRANITE
};
pub const QWEN2: Family = Family {
    names: &["qwen2"],
    architecture: Some("qwen2"),
    from_config: |config, index| {
        from_config(config, index, Switches { biases: Biases::Inputs, head_norms: false, ..QWEN })
    },
    from_gguf: |keys, index| from_gguf(keys, index, Pairing::Halves, false),
    ..LLAMA
};
pub const QWEN3: Family = Family {
    names: &["qwen3"],
    architecture: Some("qwen3"),
    from_config: |config, index| from_config(config, index, Switches { head_dim: Some(128), ..QWEN }),
    from_gguf: |keys, index| from_gguf(keys, index, Pairing::Halves, true),
    ..LLAMA
};
pub const QWEN3_MOE: Family = Family {
    names: &["qwen3_moe"],
    architecture: Some("qwen3moe"),
    from_config: |config, index| {
        from_config(config, index, Switches { windows: Windows::AllIfAsked, routed: Routed::Interleaved, ..QWEN })
    },
    ..QWEN3
};

/// Mixtral's and Granite's published names, then those that transformers 5 can save.
const SPARSE_BLOCK: &[Way] = &[
    plain(&["ffn_gate_inp"], "block_sparse_moe.gate.weight"),
    way(&["ffn_gate_exps"], "block_sparse_moe.experts.{expert}.w1.weight", Layout::Apart),
    way(&["ffn_up_exps"], "block_sparse_moe.experts.{expert}.w3.weight", Layout::Apart),
    way(&["ffn_down_exps"], "block_sparse_moe.experts.{expert}.w2.weight", Layout::Apart),
    plain(&["ffn_gate_inp"], "block_sparse_moe.router.layer.weight"),
    plain(GATE_UP, "block_sparse_moe.input_linear.weight"),
    plain(&["ffn_down_exps"], "block_sparse_moe.output_linear.weight"),
    plain(&["ffn_gate_inp"], "block_sparse_moe.router.weight"),
    plain(GATE_UP, "block_sparse_moe.experts.gate_up_proj"),
    plain(&["ffn_down_exps"], "block_sparse_moe.experts.down_proj"),
];

const DEFAULT_WINDOW: usize = 4096;

/// Which attention projections have a bias.
#[derive(PartialEq)]
enum Biases {
    None,
    /// Query, key and value.
    Inputs,
    /// All four, if `attention_bias` says so.
    Optional,
}

/// Which layers attend through a sliding window, when `layer_types` does not say.
#[derive(PartialEq)]
enum Windows {
    None,
    /// All, unless `sliding_window` is null. This is its default.
    All(Option<usize>),
    /// All, if `use_sliding_window` says so.
    AllIfAsked,
    /// Those from `max_window_layers` on, if `use_sliding_window` says so.
    LateIfAsked,
}

/// Which layers have routed experts.
enum Routed {
    None,
    /// All. They are `intermediate_size` wide, and the chosen weights add up to one.
    Everywhere,
    /// As `decoder_sparse_step` and `mlp_only_layers` say. They are `moe_intermediate_size` wide.
    Interleaved,
}

struct Switches {
    pairing: Pairing,
    biases: Biases,
    windows: Windows,
    routed: Routed,
    head_norms: bool,
    /// The default, if not the width over the number of heads.
    head_dim: Option<usize>,
}

const PLAIN: Switches = Switches {
    pairing: Pairing::Halves,
    biases: Biases::Optional,
    windows: Windows::None,
    routed: Routed::None,
    head_norms: false,
    head_dim: None,
};
const ROUTED: Switches = Switches { routed: Routed::Everywhere, ..PLAIN };
const QWEN: Switches = Switches { windows: Windows::LateIfAsked, head_norms: true, ..PLAIN };

fn from_config(config: &Fields<'_>, index: usize, switches: Switches) -> Result<Block> {
    let stated = config.heads(switches.head_dim)?;
    let output_bias = stated.output_bias && switches.biases == Biases::Optional;
    let heads = Heads {
        pairing: switches.pairing,
        window: window(config, index, switches.windows)?,
        input_biases: output_bias || switches.biases == Biases::Inputs,
        output_bias,
        head_norms: switches.head_norms,
        ..stated
    };
    let feed_forward = match switches.routed {
        Routed::None => config.dense()?,
        Routed::Everywhere => {
            FeedForward::Routed(Experts::new(config.require("intermediate_size")?, config.routing(true)?))
        }
        Routed::Interleaved => {
            let routing = config.routing(config.get("norm_topk_prob")?.unwrap_or(false))?;
            let on_step = (index + 1).is_multiple_of(config.get("decoder_sparse_step")?.unwrap_or(1));
            let is_dense = config.get::<Vec<usize>>("mlp_only_layers")?.is_some_and(|dense| dense.contains(&index));
            if routing.experts > 0 && on_step && !is_dense {
                FeedForward::Routed(Experts::new(config.require("moe_intermediate_size")?, routing))
            } else {
                config.dense()?
            }
        }
    };
    Ok(Block { mixer: Mixer::Heads(heads), feed_forward })
}

fn window(config: &Fields<'_>, index: usize, windows: Windows) -> Result<Option<usize>> {
    let size = match windows {
        Windows::All(default) => config.window_or(default)?,
        Windows::AllIfAsked | Windows::LateIfAsked if config.get("use_sliding_window")? == Some(true) => {
            config.window_or(Some(DEFAULT_WINDOW))?
        }
        _ => None,
    };
    let first = if windows == Windows::LateIfAsked { config.get("max_window_layers")?.unwrap_or(28) } else { 0 };
    config.window_of(index, size, index >= first)
}

fn from_gguf(keys: &Keys<'_>, index: usize, pairing: Pairing, head_norms: bool) -> Result<Block> {
    let heads = Heads { pairing, head_norms, ..keys.heads(index)? };
    let feed_forward =
        if keys.has(index, "ffn_gate_inp.weight") { FeedForward::Routed(keys.experts(true)?) } else { keys.dense()? };
    Ok(Block { mixer: Mixer::Heads(heads), feed_forward })
}
