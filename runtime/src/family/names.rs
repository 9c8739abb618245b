//! Where each container keeps each of a graph's tensors.
//!
//! Graphs use GGUF's names. In `blk.3.attn_q.bias` the `{stem}` is `attn_q` and the `{kind}` is `bias`.

/// How a stored tensor holds the graph's tensors. Only the first three are read wholly in place.
#[derive(Clone, Copy, Debug)]
pub(super) enum Layout {
    /// One's outputs after the other's, with any experts stacked.
    Plain,
    /// One stored tensor for each `{expert}`.
    Apart,
    /// Latent attention's matrices of keys and then values, head by head. Graphs take the keys transposed.
    Heads,
    /// A vector, of which graphs take this function.
    Mapped(fn(f32) -> f32),
    /// Vectors, whose values take turns.
    Alternating,
    /// Transposed stacks, whose outputs take turns.
    Transposed,
    /// Stacks whose outputs take turns, as MXFP4 codes in `NAME_blocks` and their exponents in `NAME_scales`.
    Packed,
}

/// One way of storing tensors.
#[derive(Clone, Copy, Debug)]
pub(super) struct Way {
    /// The tensors that it holds, in order.
    pub stems: &'static [&'static str],
    /// The stored name, less the layer's prefix.
    pub pattern: &'static str,
    pub layout: Layout,
}

pub(super) const fn way(stems: &'static [&'static str], pattern: &'static str, layout: Layout) -> Way {
    Way { stems, pattern, layout }
}

pub(super) const fn plain(stems: &'static [&'static str], pattern: &'static str) -> Way {
    way(stems, pattern, Layout::Plain)
}

pub(super) struct Container {
    /// What stands before the number in the names of a layer's tensors.
    pub layer_prefix: &'static str,
    /// How any tensor may be stored, apart from what `ways` says.
    pub any: Option<&'static str>,
    /// Those that several families share. A family's own come first.
    pub ways: &'static [Way],
    /// What follows a matrix's module in the name of its scales.
    pub scales: &'static [&'static str],
    /// The ends of the names of tensors that change nothing: RoPE's tables, and scales for rounding activations.
    pub unneeded: &'static [&'static str],
}

pub(super) const QKV: &[&str] = &["attn_q", "attn_k", "attn_v"];
pub(super) const GATE_UP: &[&str] = &["ffn_gate_exps", "ffn_up_exps"];
pub(super) const KEYS_VALUES: &[&str] = &["attn_k_b", "attn_v_b"];
pub(super) const CONVOLUTIONS: &[&str] = &["ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"];
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// What `{root}` may stand for: a text model alone, or inside a multimodal one.
pub(super) const ROOTS: [&str; 3] = ["model.", "model.language_model.", "language_model.model."];

pub(super) static GGUF: Container = Container {
    layer_prefix: "blk.",
    any: Some("{stem}.{kind}"),
    ways: &[
        plain(QKV, "attn_qkv.{kind}"),
        way(KEYS_VALUES, "attn_kv_b.weight", Layout::Heads),
        plain(&["ssm_a"], "ssm_a"),
        plain(&["ffn_norm"], "post_attention_norm.weight"),
        plain(GATE_UP, "ffn_gate_up_exps.{kind}"),
        way(&["ffn_gate_exps"], "ffn_gate.{expert}.{kind}", Layout::Apart),
        way(&["ffn_up_exps"], "ffn_up.{expert}.{kind}", Layout::Apart),
        way(&["ffn_down_exps"], "ffn_down.{expert}.{kind}", Layout::Apart),
    ],
    scales: &[".scale"],
    unneeded: &[ROPE_DIVISORS, ".input_scale"],
};

pub(super) static SAFETENSORS: Container = Container {
    layer_prefix: "{root}layers.",
    any: None,
    ways: &[
        plain(&["token_embd"], "{root}embed_tokens.weight"),
        plain(&["output_norm"], "{root}norm.weight"),
        plain(&["output"], "lm_head.weight"),
        plain(&["output"], "language_model.lm_head.weight"),
        plain(&["attn_norm"], "input_layernorm.weight"),
        plain(&["attn_q"], "{attention}.q_proj.{kind}"),
        plain(&["attn_k"], "{attention}.k_proj.{kind}"),
        plain(&["attn_v"], "{attention}.v_proj.{kind}"),
        plain(&["attn_q_norm"], "{attention}.q_norm.weight"),
        plain(&["attn_k_norm"], "{attention}.k_norm.weight"),
        plain(&["attn_q_a"], "{attention}.q_a_proj.{kind}"),
        plain(&["attn_q_a_norm"], "{attention}.q_a_layernorm.weight"),
        plain(&["attn_q_b"], "{attention}.q_b_proj.weight"),
        plain(&["attn_kv_a_mqa"], "{attention}.kv_a_proj_with_mqa.{kind}"),
        plain(&["attn_kv_a_norm"], "{attention}.kv_a_layernorm.weight"),
        way(KEYS_VALUES, "{attention}.kv_b_proj.weight", Layout::Heads),
        plain(&["attn_output"], "{attention}.o_proj.{kind}"),
        plain(&["ffn_norm"], "post_attention_layernorm.weight"),
        plain(&["ffn_gate"], "mlp.gate_proj.weight"),
        plain(&["ffn_up"], "mlp.up_proj.weight"),
        plain(&["ffn_down"], "mlp.down_proj.weight"),
        plain(&["ffn_gate_shexp"], "mlp.shared_experts.gate_proj.weight"),
        plain(&["ffn_up_shexp"], "mlp.shared_experts.up_proj.weight"),
        plain(&["ffn_down_shexp"], "mlp.shared_experts.down_proj.weight"),
        plain(&["ffn_gate_inp"], "mlp.gate.weight"),
        plain(&["exp_probs_b"], "mlp.gate.e_score_correction_bias"),
        way(&["ffn_gate_exps"], "mlp.experts.{expert}.gate_proj.weight", Layout::Apart),
        way(&["ffn_up_exps"], "mlp.experts.{expert}.up_proj.weight", Layout::Apart),
        way(&["ffn_down_exps"], "mlp.experts.{expert}.down_proj.weight", Layout::Apart),
        plain(GATE_UP, "mlp.experts.gate_up_proj"),
        plain(&["ffn_down_exps"], "mlp.experts.down_proj"),
    ],
    scales: &[".weight_scale_inv", ".weight_scale", "_scale_inv"],
    unneeded: &["rotary_emb.inv_freq", ".input_scale", ".activation_scale"],
};
