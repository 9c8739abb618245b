//! Where each container keeps each of a graph's tensors.
//!
//! Graphs use GGUF's names. In `blk.3.attn_q.bias` the `{stem}` is `attn_q` and the `{kind}` is `bias`.

/// One way of storing a tensor.
#[derive(Clone, Copy, Debug)]
pub(super) enum Stored {
    /// By itself, with any experts stacked.
    Whole(&'static str),
    /// With its outputs among those of its siblings: Q, K and V, or gate and up.
    Fused(&'static str),
    /// One tensor for each expert.
    Apart(&'static str),
}

use Stored::{Apart, Fused, Whole};

pub(super) struct Names {
    /// What stands before the number in the names of a layer's tensors.
    pub layer_prefix: &'static str,
    /// How every tensor may be stored, apart from what its entry says.
    pub any: Option<Stored>,
    /// For each stem, the ways that its tensors may be stored, less the layer's prefix.
    pub tensors: &'static [(&'static str, &'static [Stored])],
    /// The end of the names of stored tensors that the graph's RoPE already accounts for.
    pub rope_suffix: &'static str,
}

pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

pub(super) static GGUF: Names = Names {
    layer_prefix: "blk.",
    any: Some(Whole("{stem}.{kind}")),
    tensors: &[
        ("attn_q", &[Fused("attn_qkv.{kind}")]),
        ("attn_k", &[Fused("attn_qkv.{kind}")]),
        ("attn_v", &[Fused("attn_qkv.{kind}")]),
        ("ffn_gate_exps", &[Fused("ffn_gate_up_exps.weight"), Apart("ffn_gate.{expert}.weight")]),
        ("ffn_up_exps", &[Fused("ffn_gate_up_exps.weight"), Apart("ffn_up.{expert}.weight")]),
        ("ffn_down_exps", &[Apart("ffn_down.{expert}.weight")]),
    ],
    rope_suffix: ROPE_DIVISORS,
};

pub(super) static SAFETENSORS: Names = Names {
    layer_prefix: "model.layers.",
    any: None,
    tensors: &[
        ("token_embd", &[Whole("model.embed_tokens.weight")]),
        ("output_norm", &[Whole("model.norm.weight")]),
        ("output", &[Whole("lm_head.weight")]),
        ("attn_norm", &[Whole("input_layernorm.weight")]),
        ("attn_q", &[Whole("self_attn.q_proj.{kind}")]),
        ("attn_k", &[Whole("self_attn.k_proj.{kind}")]),
        ("attn_v", &[Whole("self_attn.v_proj.{kind}")]),
        ("attn_q_norm", &[Whole("self_attn.q_norm.weight")]),
        ("attn_k_norm", &[Whole("self_attn.k_norm.weight")]),
        ("attn_output", &[Whole("self_attn.o_proj.{kind}")]),
        ("ffn_norm", &[Whole("post_attention_layernorm.weight")]),
        ("ffn_gate", &[Whole("mlp.gate_proj.weight")]),
        ("ffn_up", &[Whole("mlp.up_proj.weight")]),
        ("ffn_down", &[Whole("mlp.down_proj.weight")]),
        // Qwen's, Mixtral's and Granite's published names, then those that transformers 5 can save.
        (
            "ffn_gate_inp",
            &[
                Whole("mlp.gate.weight"),
                Whole("block_sparse_moe.gate.weight"),
                Whole("block_sparse_moe.router.layer.weight"),
                Whole("block_sparse_moe.router.weight"),
            ],
        ),
        (
            "ffn_gate_exps",
            &[
                Apart("mlp.experts.{expert}.gate_proj.weight"),
                Apart("block_sparse_moe.experts.{expert}.w1.weight"),
                Fused("block_sparse_moe.input_linear.weight"),
                Fused("mlp.experts.gate_up_proj"),
                Fused("block_sparse_moe.experts.gate_up_proj"),
            ],
        ),
        (
            "ffn_up_exps",
            &[
                Apart("mlp.experts.{expert}.up_proj.weight"),
                Apart("block_sparse_moe.experts.{expert}.w3.weight"),
                Fused("block_sparse_moe.input_linear.weight"),
                Fused("mlp.experts.gate_up_proj"),
                Fused("block_sparse_moe.experts.gate_up_proj"),
            ],
        ),
        (
            "ffn_down_exps",
            &[
                Apart("mlp.experts.{expert}.down_proj.weight"),
                Apart("block_sparse_moe.experts.{expert}.w2.weight"),
                Whole("block_sparse_moe.output_linear.weight"),
                Whole("mlp.experts.down_proj"),
                Whole("block_sparse_moe.experts.down_proj"),
            ],
        ),
    ],
    rope_suffix: "rotary_emb.inv_freq",
};
