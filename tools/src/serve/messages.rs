//! Anthropic's `/v1/messages`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::Uri,
    response::{IntoResponse, Response},
};
use offload::{
    FinishReason, Generation,
    text::{Part, PartKind, Turn},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure, Server,
    exchange::{Ask, Exchange, Input, Moment, Protocol, Writer, ends_in_calls},
    fields::{self, Settings, Tools, string},
};

#[derive(Deserialize)]
pub struct Body {
    messages: Vec<Value>,
    #[serde(default)]
    system: Value,
    #[serde(default)]
    thinking: Value,
    #[serde(default)]
    output_config: Value,
    #[serde(flatten)]
    tools: Tools,
    #[serde(flatten)]
    settings: Settings,
}

fn push(turns: &mut Vec<Turn>, message: &Value) -> Result<(), Failure> {
    let Some(blocks) = message["content"].as_array() else { return fields::push_message(turns, message) };
    let mut plain = Vec::new();
    for block in blocks {
        match block["type"].as_str().unwrap_or_default() {
            "thinking" => fields::said(turns).thinking.push_str(&string(block, "thinking")?),
            "tool_use" => fields::said(turns).calls.push(fields::call(string(block, "id")?, block)?),
            "tool_result" => {
                let label = if block["is_error"] == true { "Error: " } else { "" };
                let text = format!("{label}{}", fields::text(&block["content"])?);
                turns.push(Turn::Result { call_id: string(block, "tool_use_id")?, text });
            }
            // Sealed thinking, and the traces of built-in tools.
            "redacted_thinking" | "server_tool_use" => {}
            kind if kind.ends_with("_tool_result") => {}
            _ => plain.push(block),
        }
    }
    if plain.is_empty() {
        Ok(())
    } else {
        fields::push_message(turns, &json!({ "role": message["role"], "content": plain }))
    }
}

impl Protocol for Body {
    type Writer = Messenger;

    fn translate(mut self) -> Result<(Ask, Messenger), Failure> {
        let mut turns = Vec::new();
        self.messages.iter().try_for_each(|message| push(&mut turns, message))?;
        let opening = turns.pop_if(|turn| matches!(turn, Turn::Assistant(said) if said.calls.is_empty()));
        let mut conversation =
            self.tools.conversation(turns, &mut self.settings, &self.output_config["format"], &Value::Null)?;
        conversation.turns.splice(..0, fields::system(&self.system)?);
        if let Some(Turn::Assistant(said)) = opening {
            conversation.opening = said.text;
            conversation.set_thinking(false);
        } else if let Some(kind) = self.thinking["type"].as_str() {
            conversation.set_thinking(kind != "disabled");
        }
        Ok((self.settings.ask(Input::Conversation(conversation.into()))?, Messenger))
    }
}

pub async fn count_tokens(State(server): State<Arc<Server>>, uri: Uri, request: Request) -> Response {
    let counted = server.prepare::<Body, _>(request, |server, ask, _| {
        let Input::Conversation(conversation) = ask.input else { unreachable!("messages are a conversation") };
        Ok(server.prompter.dialect()?.encode(&conversation).map_err(offload::Error::from)?.len())
    });
    match counted.await {
        Ok((tokens, _)) => Json(json!({ "input_tokens": tokens })).into_response(),
        Err(failure) => failure.at(&uri),
    }
}

pub struct Messenger;

fn block(exchange: &Exchange, index: usize) -> Value {
    let Part { kind, text } = &exchange.parts[index];
    match kind {
        PartKind::Thinking => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        PartKind::Text => json!({ "type": "text", "text": text }),
        PartKind::Call(name) => {
            let (id, input) = (exchange.part_id("toolu", index), fields::arguments(&json!(text)));
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
        }
    }
}

/// The message as far as it has come. Here `input_tokens` leaves out those that were cached.
fn message(exchange: &Exchange, answer: Option<&Generation>) -> Value {
    let reason = answer.map(|answer| match answer.finish_reason {
        FinishReason::Length => "max_tokens",
        FinishReason::Stop if ends_in_calls(answer) => "tool_use",
        FinishReason::Stop if answer.stop.is_some() => "stop_sequence",
        FinishReason::Stop => "end_turn",
    });
    let cached = answer.map_or(0, |answer| answer.savings.cached_tokens);
    json!({
        "id": format!("msg_{}", exchange.id),
        "type": "message",
        "role": "assistant",
        "model": exchange.model,
        "content": (0..exchange.parts.len()).map(|index| block(exchange, index)).collect::<Value>(),
        "stop_reason": reason,
        "stop_sequence": answer.and_then(|answer| answer.stop.as_ref()),
        "usage": {
            "input_tokens": exchange.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": answer.map_or(0, |answer| answer.token_ids.len()),
        },
    })
}

impl Writer for Messenger {
    const NAMES_EVENTS: bool = true;

    fn whole(&self, exchange: &Exchange, answer: &Generation) -> Value {
        message(exchange, Some(answer))
    }

    fn events(&mut self, exchange: &Exchange, moment: Moment<'_>) -> Vec<Value> {
        vec![match moment {
            Moment::Start => json!({ "type": "message_start", "message": message(exchange, None) }),
            Moment::Pulse => json!({ "type": "ping" }),
            Moment::Open(index) => {
                json!({ "type": "content_block_start", "index": index, "content_block": block(exchange, index) })
            }
            Moment::Text(index, text) => {
                let delta = match exchange.parts[index].kind {
                    PartKind::Thinking => json!({ "type": "thinking_delta", "thinking": text }),
                    PartKind::Text => json!({ "type": "text_delta", "text": text }),
                    PartKind::Call(_) => json!({ "type": "input_json_delta", "partial_json": text }),
                };
                json!({ "type": "content_block_delta", "index": index, "delta": delta })
            }
            Moment::Close(index) => json!({ "type": "content_block_stop", "index": index }),
            Moment::End(answer) => {
                let whole = message(exchange, Some(answer));
                let delta = json!({ "stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"] });
                let ending = json!({ "type": "message_delta", "delta": delta, "usage": whole["usage"] });
                return vec![ending, json!({ "type": "message_stop" })];
            }
            Moment::Failure(failure) => failure.for_anthropic(),
        }]
    }
}
