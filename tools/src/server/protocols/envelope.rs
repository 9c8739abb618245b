//! The JSON that completions and chat completions share: ids, `choices` and `usage`.

use std::collections::HashMap;

use offload::Generation;
use serde_json::{Value, json};

use super::logprobs::{LogprobsCursor, LogprobsFormat};
use crate::server::{
    Failure,
    reply::{Reply, ReplyStep},
    request::RequestBody,
};

/// The keys and values in which the two protocols differ.
pub struct EnvelopeNames {
    pub id_prefix: &'static str,
    /// The `object` of a whole answer, and the key of a choice's content in it.
    pub whole: [&'static str; 2],
    /// The same for a chunk.
    pub chunk: [&'static str; 2],
    pub logprobs: LogprobsFormat,
}

/// Wraps a protocol's content in a whole reply, or in the chunks of a stream.
pub struct Envelope {
    names: &'static EnvelopeNames,
    has_logprobs: bool,
    streams_usage: bool,
    /// Of the answers that a stream has ended.
    usage: Usage,
    /// How far the log-probabilities of each answer have been streamed.
    cursors: HashMap<usize, LogprobsCursor>,
}

/// The token counts of `usage`.
#[derive(Clone, Copy, Default)]
struct Usage {
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

impl Usage {
    fn add(&mut self, reply: &Reply, answer: &Generation) {
        self.completion_tokens += answer.token_ids.len();
        if !reply.repeats_prompt {
            self.prompt_tokens += reply.prompt_tokens;
            self.cached_tokens += answer.savings.cached_tokens;
        }
    }

    fn json(self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
        })
    }
}

/// A choice with `content` under `key`, and a reason if the answer has ended.
fn choice(reply: &Reply, key: &str, content: Value, logprobs: Option<Value>, answer: Option<&Generation>) -> Value {
    let reason =
        answer.map(|answer| if reply.ends_in_calls(answer) { "tool_calls" } else { answer.finish_reason.name() });
    let fields = [
        ("index", reply.index.into()),
        (key, content),
        ("logprobs", logprobs.into()),
        ("finish_reason", reason.into()),
    ];
    Value::from_iter(fields)
}

impl Envelope {
    pub fn new(body: &RequestBody, names: &'static EnvelopeNames, has_logprobs: bool) -> Result<Self, Failure> {
        let streams_usage = body.get("stream_options.include_usage").boolean()? == Some(true);
        Ok(Envelope { names, has_logprobs, streams_usage, usage: Usage::default(), cursors: HashMap::new() })
    }

    fn wrap(&self, reply: &Reply, object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let Reply { id, created, model, .. } = reply;
        let id = format!("{}-{id}", self.names.id_prefix);
        let mut wrapped = json!({ "id": id, "object": object, "created": created, "model": model });
        wrapped["choices"] = choices.into();
        if usage.is_some() || self.streams_usage {
            wrapped["usage"] = usage.map(Usage::json).into();
        }
        wrapped
    }

    pub fn whole(&self, answers: &[(Reply, Generation)], content: fn(&Reply, &Generation) -> Value) -> Value {
        let ([object, key], mut usage, mut choices) = (self.names.whole, Usage::default(), Vec::new());
        for (reply, answer) in answers {
            usage.add(reply, answer);
            let logprobs = self.has_logprobs.then(|| LogprobsCursor::default().take(reply, self.names.logprobs));
            choices.push(choice(reply, key, content(reply, answer), logprobs, Some(answer)));
        }
        self.wrap(&answers[0].0, object, choices, Some(usage))
    }

    /// The chunks for a step of the stream, which may have `content` to show.
    pub fn chunks(&mut self, reply: &Reply, content: Option<Value>, step: &ReplyStep<'_>) -> Vec<Value> {
        let [object, key] = self.names.chunk;
        let answer = match *step {
            ReplyStep::Failure(failure) => return vec![failure.for_openai()],
            ReplyStep::Done if self.streams_usage => {
                return vec![self.wrap(reply, object, Vec::new(), Some(self.usage))];
            }
            ReplyStep::End(answer) => Some(answer),
            _ => None,
        };
        if let Some(answer) = answer {
            self.usage.add(reply, answer);
        }
        let Some(content) = content else { return Vec::new() };
        let cursor = self.cursors.entry(reply.index).or_default();
        let logprobs = cursor.is_behind(reply).then(|| cursor.take(reply, self.names.logprobs));
        vec![self.wrap(reply, object, vec![choice(reply, key, content, logprobs, answer)], None)]
    }
}
