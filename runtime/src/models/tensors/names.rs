//! The tensor name mappings that families share: how GGUF and safetensors name and lay out a program's tensors.
//!
//! Programs use GGUF's names. In `blk.3.attn_q.bias` the `{stem}` is `attn_q` and the `{kind}` is `bias`.

/// How a stored tensor holds the program's tensors. Only the first five are read wholly in place.
#[derive(Clone, Copy, Debug)]
pub enum TensorLayout {
    /// Fused matrices are concatenated by outputs, and any experts are stacked.
    Plain,
    /// One stored tensor for each `{expert}`.
    PerExpert,
    /// One stored tensor for each shard of a table, whose scale is requested separately.
    TableShards,
    /// A stack, which may have the shape of one tall matrix.
    Joined,
    /// A convolution's kernel, whose dimensions after the first make one row.
    Flattened,
    /// Latent attention's matrices of keys and then values, head by head. Programs take the keys transposed.
    LatentHeads,
    /// Fused matrices are interleaved in equal groups of outputs. The named setting is the number of groups.
    Grouped(&'static str),
    /// Like `Plain`, but FP8 may be cut into tensor-parallel shards, each with a share of every matrix and its own
    /// scales.
    Fp8Shards,
    /// Stacks that are transposed, unless they have the shape of `Plain`.
    MaybeTransposed,
    /// A vector to whose values this function is applied.
    Mapped(fn(f32) -> f32),
    /// Vectors whose values are interleaved.
    Interleaved,
    /// Transposed stacks whose outputs are interleaved.
    Transposed,
    /// Stacks whose outputs are interleaved, as MXFP4 codes in `NAME_blocks` and their exponents in `NAME_scales`.
    Mxfp4Blocks,
    /// Integer expert ids, all different within a row. Programs take them in F32.
    ExpertNumbers,
}

/// A stored tensor's name and layout, and the program's tensors that it holds.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapping {
    /// The tensors that it holds, in order.
    pub stems: &'static [&'static str],
    /// The stored name, less the layer's prefix. With `{part}` in it, each of the stems has a tensor of its own.
    pub pattern: &'static str,
    pub layout: TensorLayout,
}

impl TensorMapping {
    /// Sinks and position biases count as weights, whatever they are called.
    pub fn holds_bias(&self) -> bool {
        self.pattern.ends_with("bias") && self.stems != ["attn_sinks"] && !self.pattern.ends_with("position_bias")
    }
}

pub const fn laid_out(stems: &'static [&'static str], pattern: &'static str, layout: TensorLayout) -> TensorMapping {
    TensorMapping { stems, pattern, layout }
}

pub const fn plain(stems: &'static [&'static str], pattern: &'static str) -> TensorMapping {
    laid_out(stems, pattern, TensorLayout::Plain)
}

/// How a file format, GGUF or safetensors, names tensors.
pub struct TensorNaming {
    /// What stands before the number in the names of a layer's tensors.
    pub layer_prefix: &'static str,
    /// The default pattern, for a tensor that no mapping lists.
    pub any: Option<&'static str>,
    /// Those that several families share. A family's own come first, and replace those of the same pattern.
    pub mappings: &'static [TensorMapping],
    /// What follows a matrix's module in the name of its scales.
    pub scales: &'static [&'static str],
    /// The ends of the names of tensors that change nothing: RoPE's tables, and scales for rounding activations.
    pub unneeded: &'static [&'static str],
}

/// What `{part}` stands for: the one of these words that is in the stem.
pub const PARTS: &[&str] = &["q", "k", "v", "gate", "up", "down", "kv", "fn", "base", "scale"];
pub const DENSE: &[&str; 3] = &["ffn_gate", "ffn_up", "ffn_down"];
pub const SHARED: &[&str; 3] = &["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"];
pub const ROUTED: &[&str; 3] = &["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
pub const HEAD_NORMS: &[&str] = &["attn_q_norm", "attn_k_norm"];
pub const QKV: &[&str] = &["attn_q", "attn_k", "attn_v"];
pub const QKV_GATE: &[&str] = &["attn_q", "attn_k", "attn_v", "attn_gate"];
pub const BETA_ALPHA: &[&str] = &["ssm_beta", "ssm_alpha"];
pub const GATE_UP: &[&str] = &["ffn_gate_exps", "ffn_up_exps"];
pub const KEYS_VALUES: &[&str] = &["attn_k_b", "attn_v_b"];
pub const CONVOLUTIONS: &[&str] = &["ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"];
/// Mamba-2's z, x, B, C and time step.
pub const MAMBA_INPUTS: &[&str] = &["ssm_in_z", "ssm_in_x", "ssm_in_b", "ssm_in_c", "ssm_in_dt"];
pub const MAMBA_CONVOLUTIONS: &[&str] = &["ssm_conv1d_x", "ssm_conv1d_b", "ssm_conv1d_c"];
pub const MAMBA_IN_GGUF: &[TensorMapping] = &[
    plain(MAMBA_INPUTS, "ssm_in.weight"),
    plain(MAMBA_CONVOLUTIONS, "ssm_conv1d.weight"),
    laid_out(&["ssm_a"], "ssm_a", TensorLayout::Mapped(|negated| -negated)),
    plain(&["ssm_d"], "ssm_d"),
    plain(&["attn_output"], "ssm_out.weight"),
];
/// For a zero-centered norm, whose weights are stored minus one.
pub const PLUS_ONE: TensorLayout = TensorLayout::Mapped(|weight| weight + 1.0);
/// The stem of a multi-token head's embedding norm. Its presence shows that there is such a head.
pub const HEAD_EMBEDDING_NORM: &str = "nextn.enorm";
/// The stem of a multi-token head's final norm.
pub const HEAD_NORM: &str = "nextn.shared_head_norm";
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// What `{root}` may stand for: a text model alone, inside a multimodal one, or without a prefix.
pub const ROOTS: [&str; 6] =
    ["model.", "model.language_model.", "model.text_model.", "language_model.model.", "backbone.", ""];

pub static GGUF: TensorNaming = TensorNaming {
    layer_prefix: "blk.",
    any: Some("{stem}.{kind}"),
    mappings: &[
        plain(QKV, "attn_qkv.{kind}"),
        laid_out(KEYS_VALUES, "attn_kv_b.weight", TensorLayout::LatentHeads),
        plain(&["ssm_a"], "ssm_a"),
        plain(&["ffn_norm"], "post_attention_norm.weight"),
        plain(GATE_UP, "ffn_gate_up_exps.{kind}"),
        laid_out(ROUTED, "ffn_{part}.{expert}.{kind}", TensorLayout::PerExpert),
    ],
    scales: &[".scale"],
    unneeded: &[ROPE_DIVISORS, ".input_scale"],
};

pub static SAFETENSORS: TensorNaming = TensorNaming {
    layer_prefix: "{root}layers.",
    any: None,
    mappings: &[
        plain(&["token_embd"], "{root}embed_tokens.weight"),
        plain(&["output_norm"], "{root}norm.weight"),
        plain(&["output"], "lm_head.weight"),
        plain(&["output"], "language_model.lm_head.weight"),
        plain(&["attn_norm"], "input_layernorm.weight"),
        plain(QKV, "{attention}.{part}_proj.{kind}"),
        plain(HEAD_NORMS, "{attention}.{part}_norm.weight"),
        plain(&["attn_q_a"], "{attention}.q_a_proj.{kind}"),
        plain(&["attn_q_a_norm"], "{attention}.q_a_layernorm.weight"),
        plain(&["attn_q_b"], "{attention}.q_b_proj.weight"),
        plain(&["attn_kv_a_mqa"], "{attention}.kv_a_proj_with_mqa.{kind}"),
        plain(&["attn_kv_a_norm"], "{attention}.kv_a_layernorm.weight"),
        laid_out(KEYS_VALUES, "{attention}.kv_b_proj.weight", TensorLayout::LatentHeads),
        plain(&["attn_output"], "{attention}.o_proj.{kind}"),
        plain(MAMBA_INPUTS, "{attention}.in_proj.weight"),
        plain(MAMBA_CONVOLUTIONS, "{attention}.conv1d.weight"),
        plain(&["ssm_conv1d"], "{attention}.conv1d.bias"),
        plain(&["ssm_dt"], "{attention}.dt_bias"),
        laid_out(&["ssm_a"], "{attention}.A_log", TensorLayout::Mapped(f32::exp)),
        plain(&["ssm_d"], "{attention}.D"),
        plain(&["ssm_norm"], "{attention}.norm.weight"),
        plain(&["attn_output"], "{attention}.out_proj.weight"),
        plain(&["ffn_norm"], "post_attention_layernorm.weight"),
        plain(DENSE, "mlp.{part}_proj.weight"),
        plain(SHARED, "mlp.shared_experts.{part}_proj.weight"),
        plain(&["ffn_gate_inp"], "mlp.gate.weight"),
        plain(&["exp_probs_b"], "mlp.gate.e_score_correction_bias"),
        laid_out(ROUTED, "mlp.experts.{expert}.{part}_proj.weight", TensorLayout::PerExpert),
        plain(GATE_UP, "mlp.experts.gate_up_proj"),
        plain(&["ffn_down_exps"], "mlp.experts.down_proj"),
        plain(&[HEAD_EMBEDDING_NORM], "enorm.weight"),
        plain(&["nextn.hnorm"], "hnorm.weight"),
        plain(&["nextn.eh_proj"], "eh_proj.weight"),
        plain(&[HEAD_NORM], "shared_head.norm.weight"),
        plain(&[HEAD_NORM], "final_layernorm.weight"),
    ],
    scales: &[".weight_scale_inv", ".weight_scale", "_scale_inv", ".scale"],
    unneeded: &["rotary_emb.inv_freq", ".input_scale", ".activation_scale", "_proj_activation_scale"],
};
