//! Qwen3.5 and 3.6: gated DeltaNet, with gated attention in every few layers.

use super::*;

pub const DENSE: Family = Family {
    names: &["qwen3_5", "qwen3_5_text"],
    architecture: Some("qwen35"),
    forward,
    head: Some(DraftHead { prefixes: HEAD_PREFIXES, ..DraftHead::new(|layer| head(layer, add_feed_forward)) }),
    defaults: || json!({ "head_dim": 256, "full_attention_interval": 4, "partial_rotary_factor": 0.25 }),
    safetensors: SAFETENSORS,
    gguf: GGUF,
    ..llama::LLAMA
};
pub const MIXTURE: Family =
    Family { names: &["qwen3_5_moe", "qwen3_5_moe_text"], architecture: Some("qwen35moe"), ..DENSE };

/// The usual sections of multimodal RoPE.
pub const SECTIONS: [usize; 3] = [11, 11, 10];

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    let rotation = read_shared_settings(settings)?.with_sections(SECTIONS)?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        // llama.cpp's converter reorders the value heads.
        x = layer.add(x, mixer(&layer, &rotation, settings.is_gguf(), layer.attention_norm(x)?)?);
        x = add_feed_forward(&layer, x)?;
    }
    model.head(x, 1.0)
}

/// The multi-token head, whose layer always has full attention.
pub fn head(layer: &Builder, add_feed_forward: fn(&Builder, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let rotation = read_shared_settings(layer.settings)?;
    let x = layer.head_input()?;
    let attended = gated_attention(layer, &rotation, layer.attention_norm(x)?, |heads, qkv| layer.attend(heads, qkv))?;
    layer.head_output(add_feed_forward(layer, layer.add(x, attended))?)
}

fn add_feed_forward(layer: &Builder, x: ValueId) -> Result<ValueId> {
    if layer.settings.family.name() == "qwen3_5_moe" {
        add_mixture(layer, true, x)
    } else {
        Ok(layer.add(x, layer.swiglu(layer.ffn_norm(x)?)?))
    }
}

/// Checks the settings that Qwen3-Next and Qwen4 have too, and returns the rotation.
pub fn read_shared_settings<'a>(settings: &ModelSettings<'a>) -> Result<Rotation<'a>> {
    settings.allow_only("attn_output_gate", true)?;
    settings.allow_only("linear_conv_kernel_dim", Delta::TAPS)?;
    // A model may lack the kinds of layer that read these.
    settings.ignore(&["partial_rotary_factor", "shared_expert_intermediate_size"]);
    Rotation::read(settings, Pairing::Halves)
}

/// The layer's kind of attention. `tiled` is as in [`Delta`].
pub fn mixer(layer: &Builder, rotation: &Rotation, tiled: bool, x: ValueId) -> Result<ValueId> {
    if layer.is_recurrent("full_attention_interval")? {
        delta_net(layer, tiled, true, x)
    } else {
        gated_attention(layer, rotation, x, |heads, qkv| layer.attend(heads, qkv))
    }
}

pub fn delta_net(layer: &Builder, tiled: bool, silu_gate: bool, x: ValueId) -> Result<ValueId> {
    let settings = layer.settings;
    let heads: usize = settings.require("linear_num_value_heads")?;
    let all_values: Option<usize> = settings.get("{arch}.ssm.inner_size")?;
    let shape = Delta {
        heads,
        key_heads: settings.require("linear_num_key_heads")?,
        key_dim: settings.require("linear_key_head_dim")?,
        value_dim: all_values
            .map_or_else(|| settings.require("linear_value_head_dim"), |all| Ok(all / heads.max(1)))?,
        tiled,
        channel_decay: false,
        decay_floor: None,
        silu_gate,
        is_mamba: false,
    };
    layer.delta_attention(shape, x)
}

/// Each query head is followed by gates for that head's output.
pub fn gated_attention(
    layer: &Builder,
    rotation: &Rotation,
    x: ValueId,
    attend: impl FnOnce(&Heads, [ValueId; 3]) -> Result<ValueId>,
) -> Result<ValueId> {
    let heads = Heads { head_norms: true, ..Heads::partly_rotated(layer, rotation)? };
    let [(q, queries), k, v] = heads.qkv();
    let [q_and_gates, k, v] = layer.project([(q, 2 * queries), k, v], heads.input_biases, x)?;
    let [q, gates] = layer.push(Op::Split { parts: heads.heads, first: heads.head_dim }, &[q_and_gates]);
    let attended = attend(&heads, [q, k, v])?;
    layer.attention_output(heads.output_bias, layer.node(Op::Gate, &[attended, gates]))
}

/// Adds the gated shared expert and the routed experts to `x`.
pub fn add_mixture(layer: &Builder, normalize: bool, x: ValueId) -> Result<ValueId> {
    let normed = layer.ffn_norm(x)?;
    let routed = layer.experts(&Experts::read(layer, "moe_intermediate_size", normalize)?, normed)?;
    let x = layer.add(x, gated_shared_expert(layer, normed)?);
    Ok(layer.add(x, routed))
}

pub fn gated_shared_expert(layer: &Builder, x: ValueId) -> Result<ValueId> {
    let width = layer.shared_width("shared_expert_intermediate_size")?;
    let shared = layer.shared_expert(Ffn::silu(width), x)?;
    Ok(layer.node(Op::Gate, &[shared, layer.linear("ffn_gate_inp_shexp", Role::Router, 1, x)?]))
}

pub const HEAD_PREFIXES: &[&str] = &["mtp.layers.0.", "mtp.", "model.mtp.layers.0.", "model.mtp."];

/// All norms but DeltaNet's are zero-centered: their weights are stored minus one.
const SAFETENSORS: &[TensorMapping] = &[
    laid_out(&["output_norm"], "{root}norm.weight", PLUS_ONE),
    laid_out(&["attn_norm"], "input_layernorm.weight", PLUS_ONE),
    laid_out(&["ffn_norm"], "post_attention_layernorm.weight", PLUS_ONE),
    laid_out(HEAD_NORMS, "self_attn.{part}_norm.weight", PLUS_ONE),
    plain(QKV, "linear_attn.in_proj_qkv.weight"),
    plain(&["attn_gate"], "linear_attn.in_proj_z.weight"),
    plain(&["ssm_alpha"], "linear_attn.in_proj_a.weight"),
    plain(&["ssm_beta"], "linear_attn.in_proj_b.weight"),
    plain(CONVOLUTIONS, "linear_attn.conv1d.weight"),
    plain(&["ssm_dt"], "linear_attn.dt_bias"),
    laid_out(&["ssm_a"], "linear_attn.A_log", TensorLayout::Mapped(f32::exp)),
    plain(&["ssm_norm"], "linear_attn.norm.weight"),
    plain(&["attn_output"], "linear_attn.out_proj.weight"),
    plain(&["ffn_gate_inp_shexp"], "mlp.shared_expert_gate.weight"),
    plain(SHARED, "mlp.shared_expert.{part}_proj.weight"),
    laid_out(&[HEAD_EMBEDDING_NORM], "pre_fc_norm_embedding.weight", PLUS_ONE),
    laid_out(&["nextn.hnorm"], "pre_fc_norm_hidden.weight", PLUS_ONE),
    plain(&["nextn.eh_proj"], "fc.weight"),
    laid_out(&[HEAD_NORM], "norm.weight", PLUS_ONE),
];
const GGUF: &[TensorMapping] = &[
    plain(QKV_GATE, "attn_qkv_gate.weight"),
    plain(BETA_ALPHA, "ssm_beta_alpha.weight"),
    plain(CONVOLUTIONS, "ssm_conv1d.weight"),
    laid_out(&["ssm_a"], "ssm_a", TensorLayout::Mapped(|negated| -negated)),
    plain(&["attn_output"], "ssm_out.weight"),
];
