//! LongCat-Flash. A layer is two blocks of latent attention and a dense network, with experts that bypass the second.

use super::*;

pub const FLASH: Family = Family {
    names: &["longcat_flash", "LongcatFlashForCausalLM"],
    architecture: None,
    forward,
    defaults: || json!({ "rms_norm_eps": 1e-5, "rope_theta": 1e7 }),
    aliases: &[
        ("num_hidden_layers", &["num_layers"]),
        ("intermediate_size", &["ffn_hidden_size"]),
        ("num_local_experts", &["n_routed_experts"]),
        ("num_experts_per_tok", &["moe_topk"]),
    ],
    safetensors: &[
        plain(&["attn_norm"], "input_layernorm.{block}.weight"),
        plain(&["ffn_norm"], "post_attention_layernorm.{block}.weight"),
        plain(DENSE, "mlps.{block}.{part}_proj.weight"),
        plain(&["ffn_gate_inp"], "mlp.router.classifier.weight"),
        plain(&["exp_probs_b"], "mlp.router.e_score_correction_bias"),
    ],
    attention_modules: &["self_attn.{block}"],
    blocks_per_layer: 2,
    ..llama::LLAMA
};

fn forward(model: &Builder) -> Result<ValueId> {
    let settings = model.settings;
    settings.allow_only("mla_scale_q_lora", true)?;
    settings.allow_only("mla_scale_kv_lora", true)?;
    settings.allow_only("zero_expert_type", "identity")?;
    settings.allow_only("router_bias", false)?;
    settings.allow_only("norm_topk_prob", false)?;
    settings.require::<usize>("q_lora_rank")?;
    let rotation = Rotation::read(settings, Pairing::Neighbours)?;
    let mut experts =
        Experts { selection_bias: true, ..Experts::read(&model.layer(0), "expert_ffn_hidden_size", false)? };
    experts.routing.identities = settings.require("zero_expert_num")?;
    experts.routing.experts = experts.routing.experts.saturating_add(experts.routing.identities);
    experts.routing.scale = settings.require("routed_scaling_factor")?;

    let mut x = model.embed(1.0)?;
    for index in (0..model.layer_count).step_by(2) {
        let (first, second) = (model.layer(index), model.layer(index + 1));
        x = first.add(x, first.latent_attention(LatentKind::Rescaled, &rotation, first.attention_norm(x)?)?);
        let normed = first.ffn_norm(x)?;
        let shortcut = if experts.routing.identities > 0 {
            let [choices, unchanged] = first.push(first.router(&experts)?, &[normed]);
            vec![unchanged, first.chosen_experts(&experts, normed, choices)?]
        } else {
            vec![first.experts(&experts, normed)?]
        };
        x = first.add(x, first.swiglu(normed)?);

        x = second.add(x, second.latent_attention(LatentKind::Rescaled, &rotation, second.attention_norm(x)?)?);
        x = second.add(x, second.swiglu(second.ffn_norm(x)?)?);
        for term in shortcut {
            x = second.add(x, term);
        }
    }
    model.head(x, 1.0)
}
