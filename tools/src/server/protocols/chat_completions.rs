//! OpenAI's `/v1/chat/completions`.

use offload::Generation;
use serde_json::{Value, json};

use super::{
    envelope::{Envelope, EnvelopeNames},
    logprobs::{LogprobsFormat, MOST_TOP_LOGPROBS},
};
use crate::server::{
    Failure,
    handler::Protocol,
    reply::{Reply, ReplyItem, ReplyItemKind, ReplyStep, ReplyWriter},
    request::{
        self, ClientTool, ParsedRequest, RequestBody, ToolKind,
        conversation::{self, ProtocolRules},
    },
};

const RULES: ProtocolRules =
    ProtocolRules { input: "messages", tool_types: &["custom"], continues: false, thinks: None };
const NAMES: EnvelopeNames = EnvelopeNames {
    id_prefix: "chatcmpl",
    whole: ["chat.completion", "message"],
    chunk: ["chat.completion.chunk", "delta"],
    logprobs: LogprobsFormat::Chat,
};

/// The [`Protocol`] of `/v1/chat/completions`.
pub struct ChatCompletions(Envelope);

impl Protocol for ChatCompletions {
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure> {
        let mut parsed = ParsedRequest {
            copies: request::copies(body, 1)?,
            ..conversation::read(body, &RULES, conversation::messages)?
        };
        let likeliest = body.get("top_logprobs").count(0..=MOST_TOP_LOGPROBS)?.unwrap_or(0);
        let has_logprobs = body.get("logprobs").boolean()? == Some(true) || likeliest > 0;
        parsed.request.logprobs = has_logprobs.then_some(likeliest);
        Ok((parsed, ChatCompletions(Envelope::new(body, &NAMES, has_logprobs)?)))
    }
}

/// A call's type, which is also the key of its fields, and the key of its text among those.
fn keys(client_tool: &ClientTool) -> (&'static str, &'static str) {
    if client_tool.kind == ToolKind::Custom { ("custom", "input") } else { ("function", "arguments") }
}

fn call(reply: &Reply, index: usize) -> Option<Value> {
    let ReplyItem { kind: ReplyItemKind::Call(client_tool), text, .. } = &reply.items[index] else { return None };
    let (kind, key) = keys(client_tool);
    Some(json!({ "id": reply.item_id("call", index), "type": kind, kind: { "name": client_tool.name, key: text } }))
}

fn message(reply: &Reply, answer: &Generation) -> Value {
    let calls: Vec<Value> = (0..reply.items.len()).filter_map(|index| call(reply, index)).collect();
    let content = Some(&answer.text).filter(|text| !text.is_empty() || calls.is_empty());
    let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
    if let Some(thinking) = Some(answer.thinking()).filter(|thinking| !thinking.is_empty()) {
        message["reasoning_content"] = thinking.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

impl ReplyWriter for ChatCompletions {
    const SAYS_DONE: bool = true;

    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure> {
        Ok(self.0.whole(answers, message))
    }

    fn events(&mut self, reply: &Reply, step: ReplyStep<'_>) -> Vec<Value> {
        let of_call = |index: usize, mut call: Value| {
            call["index"] = reply.items[..index].iter().filter(|item| item.is_call()).count().into();
            json!({ "tool_calls": [call] })
        };
        let delta = match step {
            ReplyStep::Start => Some(json!({ "role": "assistant", "content": "" })),
            ReplyStep::Open(index) => call(reply, index).map(|call| of_call(index, call)),
            ReplyStep::Text(index, text) => Some(match &reply.items[index].kind {
                ReplyItemKind::Thinking => json!({ "reasoning_content": text }),
                ReplyItemKind::Text => json!({ "content": text }),
                ReplyItemKind::Call(client_tool) => {
                    let (kind, key) = keys(client_tool);
                    of_call(index, json!({ kind: { key: text } }))
                }
            }),
            ReplyStep::Close(_) | ReplyStep::Done | ReplyStep::Failure(_) => None,
            ReplyStep::KeepAlive | ReplyStep::End(_) => Some(json!({})),
        };
        self.0.chunks(reply, delta, &step)
    }
}
