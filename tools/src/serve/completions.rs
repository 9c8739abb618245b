//! `/v1/completions`, and the envelope that it shares with chat completions.

use offload::Generation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure,
    exchange::{Ask, Exchange, Input, Moment, Protocol, Writer, ends_in_calls},
    fields::Settings,
};

/// What the API gives a completion that names no limit. A model that is not chatting may never end by itself.
const DEFAULT_TOKENS: usize = 16;

#[derive(Deserialize)]
pub struct Body {
    prompt: Value,
    echo: Option<bool>,
    suffix: Option<String>,
    #[serde(default)]
    stream_options: Value,
    #[serde(flatten)]
    settings: Settings,
}

impl Protocol for Body {
    type Writer = Completion;

    fn translate(mut self) -> Result<(Ask, Completion), Failure> {
        if self.echo == Some(true) || self.suffix.is_some_and(|suffix| !suffix.is_empty()) {
            return Err(Failure::invalid("echo and suffix are not supported"));
        }
        let prompt = match self.prompt.as_array().map(Vec::as_slice) {
            Some([only]) if !only.is_number() => only,
            _ => &self.prompt,
        };
        let input = prompt.as_str().map(|text| Input::Text(text.into()));
        let input = input.or_else(|| Vec::deserialize(prompt).ok().map(Input::Tokens));
        let input = input.ok_or_else(|| Failure::invalid("prompt must be one string, or one list of token ids"))?;
        self.settings.max_tokens.get_or_insert(DEFAULT_TOKENS);
        let envelope = Envelope::new("cmpl", ["text_completion"; 2], &self.stream_options);
        Ok((self.settings.ask(input)?, Completion(envelope)))
    }
}

/// What surrounds a choice.
pub struct Envelope {
    prefix: &'static str,
    /// What a whole answer is called, and a chunk.
    objects: [&'static str; 2],
    streams_usage: bool,
}

fn usage(exchange: &Exchange, answer: &Generation) -> Value {
    json!({
        "prompt_tokens": exchange.prompt_tokens,
        "completion_tokens": answer.token_ids.len(),
        "total_tokens": exchange.prompt_tokens + answer.token_ids.len(),
        "prompt_tokens_details": { "cached_tokens": answer.savings.cached_tokens },
    })
}

/// A choice with `content` under `key`, and a reason if the answer has ended.
fn choices(key: &str, content: Value, answer: Option<&Generation>) -> Value {
    let reason = answer.map(|answer| if ends_in_calls(answer) { "tool_calls" } else { answer.finish_reason.name() });
    json!([{ "index": 0, key: content, "logprobs": null, "finish_reason": reason }])
}

impl Envelope {
    pub fn new(prefix: &'static str, objects: [&'static str; 2], stream_options: &Value) -> Self {
        Envelope { prefix, objects, streams_usage: stream_options["include_usage"] == true }
    }

    fn wrap(&self, exchange: &Exchange, object: &str, choices: Value, usage: Option<Value>) -> Value {
        let Exchange { id, created, model, .. } = exchange;
        let id = format!("{}-{id}", self.prefix);
        let mut wrapped = json!({ "id": id, "object": object, "created": created, "model": model, "choices": choices });
        if usage.is_some() || self.streams_usage {
            wrapped["usage"] = usage.into();
        }
        wrapped
    }

    pub fn whole(&self, exchange: &Exchange, key: &str, content: Value, answer: &Generation) -> Value {
        self.wrap(exchange, self.objects[0], choices(key, content, Some(answer)), Some(usage(exchange, answer)))
    }

    /// The chunks for a moment that has `content` to show.
    pub fn chunks(&self, exchange: &Exchange, key: &str, content: Value, moment: &Moment<'_>) -> Vec<Value> {
        let chunk = |choices, usage| self.wrap(exchange, self.objects[1], choices, usage);
        match *moment {
            Moment::Failure(failure) => vec![failure.for_openai()],
            Moment::End(answer) => {
                let counts = self.streams_usage.then(|| chunk(json!([]), Some(usage(exchange, answer))));
                [chunk(choices(key, content, Some(answer)), None)].into_iter().chain(counts).collect()
            }
            _ => vec![chunk(choices(key, content, None), None)],
        }
    }
}

pub struct Completion(Envelope);

impl Writer for Completion {
    const NAMES_EVENTS: bool = false;

    fn whole(&self, exchange: &Exchange, answer: &Generation) -> Value {
        self.0.whole(exchange, "text", json!(answer.text), answer)
    }

    fn events(&mut self, exchange: &Exchange, moment: Moment<'_>) -> Vec<Value> {
        let text = match moment {
            Moment::Start | Moment::Open(_) | Moment::Close(_) => return Vec::new(),
            Moment::Text(_, text) => text,
            Moment::Pulse | Moment::End(_) | Moment::Failure(_) => "",
        };
        self.0.chunks(exchange, "text", text.into(), &moment)
    }
}
