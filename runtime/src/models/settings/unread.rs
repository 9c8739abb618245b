//! Refuses the settings that the family has not read, if they could change the model's output.
//!
//! A GGUF key under the architecture's name is refused unless it is listed as harmless, so a key that a later converter
//! adds cannot change a model in silence. A `config.json` holds whatever its authors' tools left there, and
//! transformers ignores what a family does not know. So there, the keys that are known to change the arithmetic are
//! refused.

use super::*;

/// Keys of `config.json` that are refused unless they are null, false or 0.
const REFUSED: &[&str] = &[
    "quantization",
    "mlp_bias",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "n_shared_experts",
    "use_bidirectional_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "dual_chunk_attention_config",
];
const REFUSED_IN_ROPE: &[&str] = &["full_attention", "sliding_attention", "mrope_section", "llama_4_scaling_beta"];

/// GGUF keys that change nothing in a text model's logits. One that ends in a dot stands for all that start so.
const HARMLESS: &[&str] = &[
    // The tensors show these too, and one that is missing, left over or of another shape is an error.
    "vocab_size",
    "feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "full_attention_interval",
    "attention.recurrent_layers",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    // These only qualify a setting or a kind of layer, and are read where that is in use.
    "expert_group_used_count",
    "attention.temperature_length",
    "rope.scale_linear",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "kda.gate_lower_bound",
    "kda.head_dim",
    "kda.safe_gate",
    // These concern images.
    "deepstack_mapping",
    "n_deepstack_layers",
    "rope.section_order",
    "vision.",
    // llama.cpp ignores these too.
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "tensor_data_layout",
    "use_parallel_residual",
];

/// GGUF keys with the values that turn them off. llama.cpp often takes zero for "not set".
const OFF: &[(&str, &[f64])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("classifier_free_guidance", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("leading_dense_block_count", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("moe_every_n_layers", &[1.0]),
    // The fifth kind has a classifier after the model.
    ("pooling_type", &[0.0, 1.0, 2.0, 3.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
];

impl ModelSettings<'_> {
    /// Refuses the first setting that nothing has read, and that could change the model.
    pub fn refuse_unread(&self, has_experts: bool) -> Result<()> {
        let Some((architecture, _)) = self.gguf else { return self.refuse_in_config() };
        for (key, value) in self.stated.fields().iter().filter(|(key, _)| self.is_unread(key)) {
            let name = &key[architecture.len() + 1..];
            let covers = |listed: &&str| name == *listed || (listed.ends_with('.') && name.starts_with(listed));
            // A dense model of a family of mixtures, such as Granite 4.0 Micro, still states them.
            let is_harmless = HARMLESS.iter().any(covers) || (!has_experts && name.starts_with("expert_"));
            let mut off = OFF.iter().filter(|(listed, _)| name == *listed).flat_map(|(_, off)| *off);
            if !is_harmless && !off.any(|&off| same(value, &off.into())) {
                return Err(refusal(key, value));
            }
        }
        Ok(())
    }

    fn refuse_in_config(&self) -> Result<()> {
        let rope = self.rope_section()?;
        for (section, keys, what) in [(self, REFUSED, "setting"), (&rope, REFUSED_IN_ROPE, "RoPE setting")] {
            for key in keys.iter().filter(|key| self.is_unread(key)) {
                if section.get(key)?.is_some_and(|value| !same(&value, &0.into())) {
                    return Err(Problem::Unsupported(format!("the {what} `{key}`")));
                }
            }
        }
        let partial = "partial_rotary_factor";
        let is_unread = self.is_unread(partial);
        if let Some(share) = rope.get(partial)?.or(self.get(partial)?).filter(|&share: &f64| is_unread && share != 1.0)
        {
            return Err(Problem::Unsupported(format!("a `{partial}` of {share}")));
        }
        self.allow_only("is_causal", true)?;
        match self.stated.get("hidden_act")?.filter(|_| self.is_unread("hidden_act")) {
            None | Some("silu" | "swish") => Ok(()),
            Some(other) => Err(Problem::Unsupported(format!("the activation `{other}`"))),
        }
    }

    fn is_unread(&self, key: &str) -> bool {
        !self.read.borrow().contains(key)
    }
}

/// Whether two values are equal, as Python sees it: a flag is a number.
pub fn same(first: &Value, second: &Value) -> bool {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    first == second || number(first).is_some_and(|first| Some(first) == number(second))
}

pub fn refusal(key: &str, value: &Value) -> Problem {
    let shown = if value.is_array() { String::new() } else { format!(" = {value}") };
    Problem::Unsupported(format!("the setting `{key}`{shown}"))
}
