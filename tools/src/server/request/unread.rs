//! Checks a request's fields that nothing has read. Those known to change the answer are refused, and those known
//! not to are passed over. The rest are logged, since agents add fields with every release.

use serde_json::{Value, json};

use super::RequestBody;
use crate::server::Failure;

/// Fields that have no bearing on the answer.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // Accounts and billing.
    "user", "metadata", "client_metadata", "safety_identifier", "service_tier", "inference_geo", "speed", "store",
    // Caching and speed.
    "cache_control", "cache_prompt", "cache_salt", "id_slot", "n_cache_reuse", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention",
    // Settings of features that are refused when they are turned on.
    "adaptive_decay", "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers",
    "dynatemp_exponent", "grammar_lazy", "grammar_triggers", "mirostat_eta", "mirostat_tau", "xtc_threshold",
    // All of the thinking is returned.
    "reasoning.summary", "reasoning.generate_summary", "thinking.display",
    // Every field of an answer is returned.
    "response_fields",
    // Padding of events.
    "stream_options", "stream_options.include_obfuscation",
];

/// Fields of the protocols and of other servers that change the answer unless they are false, 0 or empty.
#[rustfmt::skip]
const UNSUPPORTED: &[&str] = &[
    // Constraints.
    "allowed_token_ids", "bad_words", "banned_strings", "ebnf", "format", "grammar", "grammar_string", "guided_choice",
    "guided_grammar", "guided_json", "guided_regex", "json_schema", "regex", "structural_tag", "structured_outputs",
    // Samplers.
    "dry_multiplier", "dynatemp_range", "epsilon_cutoff", "eta_cutoff", "logits_processors", "mirostat",
    "mirostat_mode", "no_repeat_ngram_size", "penalty_alpha", "samplers", "smoothing_factor", "top_a",
    "use_beam_search", "xtc_probability",
    // Where the answer ends, and what comes with it.
    "audio", "echo", "include_stop_str_in_output", "min_new_tokens", "min_tokens", "n_indent", "n_probs",
    "stop_token_ids", "top_logprobs",
    // The model and the prompt.
    "chat_template", "continue_final_message", "documents", "image_data", "images", "instructions", "lora",
    "lora_path", "prompt_embeds", "suffix", "system", "truncate_prompt_tokens",
    // Tools.
    "functions", "mcp_servers", "tools",
];

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}

/// Whether honouring the field would change the answer, if that is known.
fn changes_answer(path: &str, value: &Value) -> Option<bool> {
    let number = value.as_f64();
    Some(match path {
        "n" | "n_cmpl" | "best_of" | "typical_p" | "typ_p" | "tfs_z" | "length_penalty" => number != Some(1.0),
        "min_keep" => number.is_none_or(|count| count > 1.0),
        "top_n_sigma" | "t_max_predict_ms" => number.is_none_or(|number| number > 0.0),
        "adaptive_target" | "reasoning_budget_tokens" | "thinking_budget_tokens" => number.is_none_or(|n| n >= 0.0),
        // Here 0 asks for those of the chosen tokens.
        "logprobs" | "prompt_logprobs" => value != false,
        "include" => value.as_array().is_none_or(|list| list.contains(&json!("message.output_text.logprobs"))),
        "add_generation_prompt" | "add_special_tokens" | "skip_special_tokens" => value != true,
        "function_call" => value != "none" && value != "auto",
        "modalities" => *value != json!(["text"]),
        "reasoning_format" => value != "auto" && value != "deepseek",
        "response_format" => value["type"] != "text",
        // A prompt that the provider has stored.
        "prompt" if value.is_object() => true,
        _ if UNSUPPORTED.contains(&path) => !is_off(value),
        _ if HARMLESS.contains(&path) => false,
        _ => return None,
    })
}

/// Whether a key is fit for the log, which must not have the user's text.
fn is_name(path: &str) -> bool {
    path.len() <= 48 && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte))
}

pub fn check(body: &RequestBody) -> Result<(), Failure> {
    for field in body.unread()? {
        match changes_answer(&field.path, field.value) {
            Some(true) => return Err(field.wrong("is not supported here, and would change the answer")),
            Some(false) => {}
            None if is_name(&field.path) => field.leave_out("not supported"),
            None => body.leave_out("an unknown field".into()),
        }
    }
    Ok(())
}
