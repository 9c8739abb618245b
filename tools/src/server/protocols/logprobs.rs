//! Writes log-probabilities in OpenAI's two formats.

use offload::{TokenLogprob, text::Tokenizer};
use serde_json::{Map, Value, json};

use crate::server::reply::Reply;

/// The most tokens that may be listed beside each, as in OpenAI's API.
pub const MOST_TOP_LOGPROBS: usize = 20;

/// The shape of `logprobs` in a choice.
#[derive(Clone, Copy)]
pub enum LogprobsFormat {
    /// An object for each token.
    Chat,
    /// A list for each property.
    Completion,
}

/// How much of an answer's log-probabilities has been written.
#[derive(Default)]
pub struct LogprobsCursor {
    tokens: usize,
    characters: usize,
}

/// A token's text. One that is not valid UTF-8 reads `bytes:\xNN`, as in OpenAI's API.
fn text_of(tokenizer: &Tokenizer, token: u32) -> String {
    let bytes = tokenizer.spelling(token);
    let escaped = || bytes.iter().fold("bytes:".to_owned(), |text, byte| text + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped(), str::to_owned)
}

impl LogprobsCursor {
    pub fn is_behind(&self, reply: &Reply) -> bool {
        self.tokens < reply.logprobs.len()
    }

    /// Those that have not been written yet.
    pub fn take(&mut self, reply: &Reply, layout: LogprobsFormat) -> Value {
        let (tokenizer, fresh) = (reply.prompter.tokenizer(), &reply.logprobs[self.tokens..]);
        self.tokens = reply.logprobs.len();
        match layout {
            LogprobsFormat::Chat => {
                json!({ "content": Value::from_iter(fresh.iter().map(|it| for_chat(tokenizer, it))), "refusal": null })
            }
            LogprobsFormat::Completion => Value::from_iter([
                ("tokens", Value::from_iter(fresh.iter().map(|it| text_of(tokenizer, it.token)))),
                ("token_logprobs", fresh.iter().map(|it| it.logprob).collect()),
                ("top_logprobs", fresh.iter().map(|it| by_text(tokenizer, it)).collect()),
                ("text_offset", fresh.iter().map(|it| self.advance(tokenizer.spelling(it.token))).collect()),
            ]),
        }
    }

    /// Moves past these bytes, and returns their offset in characters.
    fn advance(&mut self, bytes: &[u8]) -> usize {
        let begins_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        let before = self.characters;
        self.characters += bytes.iter().filter(begins_character).count();
        before
    }
}

fn for_chat(tokenizer: &Tokenizer, scored: &TokenLogprob) -> Value {
    let describe = |token: u32, logprob: Option<f32>| {
        let (text, bytes) = (text_of(tokenizer, token), tokenizer.spelling(token));
        json!({ "token": text, "logprob": logprob, "bytes": bytes })
    };
    let mut described = describe(scored.token, scored.logprob);
    described["top_logprobs"] =
        scored.likeliest.iter().map(|&(token, logprob)| describe(token, Some(logprob))).collect();
    described
}

/// The likeliest tokens and the chosen one. Of two with the same text, the likelier stands.
fn by_text(tokenizer: &Tokenizer, scored: &TokenLogprob) -> Option<Map<String, Value>> {
    let mut listed = Map::new();
    for &(token, logprob) in scored.likeliest.iter().chain([&(scored.token, scored.logprob?)]) {
        listed.entry(text_of(tokenizer, token)).or_insert(logprob.into());
    }
    Some(listed)
}
