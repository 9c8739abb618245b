//! `/v1/chat/completions`.

use offload::{
    Generation,
    text::{Part, PartKind, Turn},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure,
    completions::Envelope,
    exchange::{Ask, Exchange, Input, Moment, Protocol, Writer},
    fields::{self, Settings, Tools, string},
};

#[derive(Deserialize)]
pub struct Body {
    messages: Vec<Value>,
    #[serde(default)]
    response_format: Value,
    #[serde(default)]
    reasoning_effort: Value,
    #[serde(default)]
    stream_options: Value,
    #[serde(flatten)]
    tools: Tools,
    #[serde(flatten)]
    settings: Settings,
}

fn push(turns: &mut Vec<Turn>, message: &Value) -> Result<(), Failure> {
    if message["role"] == "tool" {
        turns
            .push(Turn::Result { call_id: string(message, "tool_call_id")?, text: fields::text(&message["content"])? });
        return Ok(());
    }
    fields::push_message(turns, message)?;
    if message["role"] == "assistant" {
        let said = fields::said(turns);
        said.thinking.extend(message["reasoning_content"].as_str().or(message["reasoning"].as_str()));
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            said.calls.push(fields::call(string(call, "id")?, &call["function"])?);
        }
    }
    Ok(())
}

impl Protocol for Body {
    type Writer = ChatCompletion;

    fn translate(mut self) -> Result<(Ask, ChatCompletion), Failure> {
        let mut turns = Vec::new();
        self.messages.iter().try_for_each(|message| push(&mut turns, message))?;
        let conversation =
            self.tools.conversation(turns, &mut self.settings, &self.response_format, &self.reasoning_effort)?;
        let envelope = Envelope::new("chatcmpl", ["chat.completion", "chat.completion.chunk"], &self.stream_options);
        Ok((self.settings.ask(Input::Conversation(conversation.into()))?, ChatCompletion(envelope)))
    }
}

pub struct ChatCompletion(Envelope);

fn call(exchange: &Exchange, part: usize) -> Option<Value> {
    let Part { kind: PartKind::Call(name), text } = &exchange.parts[part] else { return None };
    let function = json!({ "name": name, "arguments": text });
    Some(json!({ "id": exchange.part_id("call", part), "type": "function", "function": function }))
}

impl Writer for ChatCompletion {
    const NAMES_EVENTS: bool = false;

    fn whole(&self, exchange: &Exchange, answer: &Generation) -> Value {
        let calls: Vec<Value> = (0..exchange.parts.len()).filter_map(|part| call(exchange, part)).collect();
        let content = Some(&answer.text).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if let Some(thinking) = Some(answer.thinking()).filter(|thinking| !thinking.is_empty()) {
            message["reasoning_content"] = thinking.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        self.0.whole(exchange, "message", message, answer)
    }

    fn events(&mut self, exchange: &Exchange, moment: Moment<'_>) -> Vec<Value> {
        let of_call = |part: usize, mut call: Value| {
            let earlier = exchange.parts[..part].iter().filter(|part| matches!(part.kind, PartKind::Call(_)));
            call["index"] = earlier.count().into();
            json!({ "tool_calls": [call] })
        };
        let delta = match moment {
            Moment::Start => Some(json!({ "role": "assistant", "content": "" })),
            Moment::Open(part) => call(exchange, part).map(|call| of_call(part, call)),
            Moment::Text(part, text) => Some(match exchange.parts[part].kind {
                PartKind::Thinking => json!({ "reasoning_content": text }),
                PartKind::Text => json!({ "content": text }),
                PartKind::Call(_) => of_call(part, json!({ "function": { "arguments": text } })),
            }),
            Moment::Close(_) => None,
            Moment::Pulse | Moment::End(_) | Moment::Failure(_) => Some(json!({})),
        };
        delta.map_or_else(Vec::new, |delta| self.0.chunks(exchange, "delta", delta, &moment))
    }
}
