//! MiniMax M2: queries and keys are normed as a whole, not by head, and experts are chosen by biased sigmoids.

use super::*;

pub const M2: Family = Family {
    names: &["minimax_m2"],
    architecture: Some("minimax-m2"),
    forward,
    defaults: || json!({ "head_dim": 128, "rope_theta": 5e6 }),
    aliases: &[("num_nextn_predict_layers", &["num_mtp_modules"])],
    safetensors: &[
        plain(&["exp_probs_b"], "block_sparse_moe.e_score_correction_bias"),
        plain(&["exp_probs_b"], "mlp.e_score_correction_bias"),
    ],
    tensors_like: Some(&llama::MIXTRAL),
    ..llama::LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.allow_only("use_qk_norm", true)?;
    settings.allow_only("qk_norm_type", "per_layer")?;
    settings.allow_only("use_routing_bias", true)?;
    settings.allow_only("scoring_func", "sigmoid")?;
    settings.allow_only("{arch}.expert_gating_func", 2)?;
    settings.allow_only("sliding_window", Value::Null)?;
    let rotation = Rotation::read(settings, Pairing::Halves)?;

    let mut x = model.embed(1.0)?;
    for layer in model.layers() {
        let heads = Heads::partly_rotated(&layer, &rotation)?;
        let [q, k, v] = layer.project(heads.qkv(), false, layer.attention_norm(x)?)?;
        let attended = layer.attend(&heads, [layer.norm("attn_q_norm", q)?, layer.norm("attn_k_norm", k)?, v])?;
        x = layer.add(x, layer.attention_output(false, attended)?);

        let experts = Experts::read(&layer, "intermediate_size", true)?.by_biased_sigmoid();
        x = layer.add(x, layer.experts(&experts, layer.ffn_norm(x)?)?);
    }
    model.head(x, 1.0)
}
