//! Anthropic's `/v1/messages`.

use offload::{FinishReason, Generation};
use serde_json::{Map, Value, json};

use crate::server::{
    Failure,
    handler::Protocol,
    reply::{Reply, ReplyItem, ReplyItemKind, ReplyStep, ReplyWriter},
    request::{
        ParsedRequest, RequestBody,
        conversation::{self, ProtocolRules},
    },
};

const RULES: ProtocolRules = ProtocolRules { input: "messages", tool_types: &[], continues: true, thinks: Some(false) };

/// The [`Protocol`] of `/v1/messages`.
pub struct Messages;

impl Protocol for Messages {
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure> {
        Ok((conversation::read(body, &RULES, conversation::messages)?, Messages))
    }
}

fn block(reply: &Reply, index: usize) -> Value {
    let ReplyItem { kind, text, .. } = &reply.items[index];
    match kind {
        ReplyItemKind::Thinking => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        ReplyItemKind::Text => json!({ "type": "text", "text": text }),
        ReplyItemKind::Call(client_tool) => {
            // Arguments that were cut short are no object, and the stop reason says why.
            let input: Map<String, Value> = serde_json::from_str(text).unwrap_or_default();
            json!({ "type": "tool_use", "id": reply.item_id("toolu", index), "name": client_tool.name, "input": input })
        }
    }
}

/// The message as far as it has come. Here `input_tokens` leaves out those that were cached.
fn message(reply: &Reply, answer: Option<&Generation>) -> Value {
    let reason = answer.map(|answer| match answer.finish_reason {
        FinishReason::Length => "max_tokens",
        FinishReason::Stop if reply.ends_in_calls(answer) => "tool_use",
        FinishReason::Stop if answer.stop.is_some() => "stop_sequence",
        FinishReason::Stop => "end_turn",
    });
    let cached = answer.map_or(0, |answer| answer.savings.cached_tokens);
    json!({
        "id": format!("msg_{}", reply.id),
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": (0..reply.items.len()).map(|index| block(reply, index)).collect::<Value>(),
        "stop_reason": reason,
        "stop_sequence": answer.and_then(|answer| answer.stop.as_ref()),
        "usage": {
            "input_tokens": reply.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": answer.map_or(0, |answer| answer.token_ids.len()),
        },
    })
}

impl ReplyWriter for Messages {
    const NAMES_EVENTS: bool = true;

    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure> {
        let (reply, answer) = &answers[0];
        Ok(message(reply, Some(answer)))
    }

    fn events(&mut self, reply: &Reply, step: ReplyStep<'_>) -> Vec<Value> {
        vec![match step {
            ReplyStep::Start => json!({ "type": "message_start", "message": message(reply, None) }),
            ReplyStep::KeepAlive => json!({ "type": "ping" }),
            ReplyStep::Open(index) => {
                json!({ "type": "content_block_start", "index": index, "content_block": block(reply, index) })
            }
            ReplyStep::Text(index, text) => {
                let delta = match reply.items[index].kind {
                    ReplyItemKind::Thinking => json!({ "type": "thinking_delta", "thinking": text }),
                    ReplyItemKind::Text => json!({ "type": "text_delta", "text": text }),
                    ReplyItemKind::Call(_) => json!({ "type": "input_json_delta", "partial_json": text }),
                };
                json!({ "type": "content_block_delta", "index": index, "delta": delta })
            }
            ReplyStep::Close(index) => json!({ "type": "content_block_stop", "index": index }),
            ReplyStep::End(answer) => {
                let whole = message(reply, Some(answer));
                let delta = json!({ "stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"] });
                let ending = json!({ "type": "message_delta", "delta": delta, "usage": whole["usage"] });
                return vec![ending, json!({ "type": "message_stop" })];
            }
            ReplyStep::Done => return Vec::new(),
            ReplyStep::Failure(failure) => failure.for_anthropic(),
        }]
    }
}
