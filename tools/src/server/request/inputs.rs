//! Reads a list of prompts and the number of answers to each, within limits.

use offload::Prompt;
use serde::Deserialize;
use serde_json::Value;

use super::{Field, ParsedRequest, PromptInput, RequestBody};
use crate::server::Failure;

/// As in OpenAI's API.
const MOST_COPIES: usize = 128;
const MOST_ANSWERS: usize = 2048;
/// Of tokens that are echoed, and of the log-probabilities of those. Each takes some hundred bytes on its way.
const MOST_ECHOED_VALUES: usize = 1_000_000;

/// A string or a list of token ids, or a list of either.
pub fn texts_or_tokens(field: &Field<'_>) -> Result<Vec<PromptInput>, Failure> {
    let values = match field.value.as_array().map(Vec::as_slice) {
        Some(list @ [first, ..]) if !first.is_number() => list,
        _ => std::slice::from_ref(field.value),
    };
    if values.len() > MOST_ANSWERS {
        return Err(field.wrong(&format!("may have at most {MOST_ANSWERS} items")));
    }
    let input = |value: &Value| match value {
        Value::String(text) => Some(PromptInput::Text(text.clone())),
        _ => Vec::deserialize(value).ok().map(PromptInput::Tokens),
    };
    let inputs: Option<_> = values.iter().map(input).collect();
    inputs.ok_or_else(|| field.wrong("must be a string or a list of token ids, or a list of those"))
}

/// How many answers each of so many prompts gets.
pub fn copies(body: &RequestBody, prompts: usize) -> Result<usize, Failure> {
    let most = MOST_COPIES.min(MOST_ANSWERS / prompts);
    Ok(body.first(&["n", "n_cmpl"]).count(1..=most)?.unwrap_or(1))
}

pub(super) fn check_echo(parsed: &ParsedRequest, prompts: &[Prompt]) -> Result<(), Failure> {
    let tokens: usize = prompts.iter().map(|prompt| prompt.token_ids.len()).sum();
    if parsed.echoes && tokens * parsed.copies * (1 + parsed.request.logprobs.unwrap_or(0)) > MOST_ECHOED_VALUES {
        let problem =
            format!("may return at most {MOST_ECHOED_VALUES} tokens and log-probabilities; send fewer prompts");
        return Err(Failure::of_field("echo", &problem));
    }
    Ok(())
}
