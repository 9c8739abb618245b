//! OpenAI's `/v1/responses`, without stored state.

use offload::{FinishReason, Generation, text::Turn};
use serde_json::{Value, json};

use super::response_items::{item_events, merged, output_item};
use crate::server::{
    Failure,
    handler::Protocol,
    reply::{Reply, ReplyStep, ReplyWriter},
    request::{
        ChatHistory, Field, MessageContent, ParsedRequest, RequestBody,
        conversation::{self, ProtocolRules},
    },
};

const RULES: ProtocolRules = ProtocolRules {
    input: "input",
    tool_types: &["custom", "namespace", "tool_search"],
    continues: false,
    thinks: None,
};
const STATELESS: &str = "is not supported: nothing is stored here, so send the whole conversation as input";
/// Several events of a stream have copies of the repeated fields, which are made on the thread that all streams share.
const MOST_REPEATED_VALUES: usize = 50_000;

/// The [`Protocol`] of `/v1/responses`.
pub struct Responses {
    /// The fields of the request that a response repeats.
    asked: Value,
    events: usize,
}

impl Protocol for Responses {
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure> {
        for stored in [body.get("previous_response_id"), body.get("conversation")] {
            if stored.is_given() && stored.value != "" {
                return Err(stored.wrong(STATELESS));
            }
        }
        let background = body.get("background");
        if background.boolean()? == Some(true) {
            return Err(background.wrong("is not supported: nothing is stored here, so wait for the answer"));
        }
        let parsed = conversation::read(body, &RULES, read_input)?;
        let asked = json!({
            "instructions": repeated(&body.get("instructions"), Value::Null),
            "tools": repeated(&body.get("tools"), json!([])),
            "tool_choice": repeated(&body.get("tool_choice"), json!("auto")),
            "parallel_tool_calls": repeated(&body.get("parallel_tool_calls"), json!(true)),
            "store": false,
        });
        Ok((parsed, Responses { asked, events: 0 }))
    }
}

/// A field for the response to repeat, or `default` if it is absent or too large.
fn repeated(field: &Field<'_>, default: Value) -> Value {
    if field.is_given() && count_values(field.value) <= MOST_REPEATED_VALUES { field.value.clone() } else { default }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}

fn read_input(history: &mut ChatHistory, input: &Field<'_>) -> Result<(), Failure> {
    match input.value {
        Value::String(text) => history.turns.push(Turn::User(text.clone())),
        Value::Array(_) => input.items()?.try_for_each(|item| read_item(history, &item))?,
        _ => return Err(input.wrong("must be a string or a list of items")),
    }
    Ok(())
}

fn read_item(history: &mut ChatHistory, item: &Field<'_>) -> Result<(), Failure> {
    let call_id = item.get("call_id");
    match item.get("type").string()?.unwrap_or("message") {
        "message" => history.message(item),
        "reasoning" => read_reasoning(history, item),
        "function_call" => history.call(&call_id, item),
        "custom_tool_call" => history.custom_call(&call_id, item),
        "tool_search_call" => history.search_call(&call_id, item),
        "function_call_output" | "custom_tool_call_output" => {
            history.result(&call_id, MessageContent::text_of(&item.get("output"))?)
        }
        "tool_search_output" => {
            let found = history.tools.load(&item.get("tools"))?;
            history.result(&call_id, found)
        }
        "additional_tools" => history.tools.list(&item.get("tools")),
        "item_reference" => Err(item.wrong(STATELESS)),
        // The client sends it again in every request, so a refusal would end the conversation.
        _ => {
            item.leave_out("a built-in tool's item, or one of an unknown type");
            Ok(())
        }
    }
}

/// Another provider's thinking comes only as a summary, or encrypted.
fn read_reasoning(history: &mut ChatHistory, item: &Field<'_>) -> Result<(), Failure> {
    for text in [item.get("content"), item.get("summary")] {
        if text.is_given() && *text.value != json!([]) {
            return history.thinking(&text);
        }
    }
    if item.get("encrypted_content").is_given() {
        item.leave_out("encrypted thinking");
    }
    Ok(())
}

impl Responses {
    fn response(&self, reply: &Reply, status: &str) -> Value {
        let response = json!({
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": status,
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        merged(response, self.asked.clone())
    }

    fn ended(&self, reply: &Reply, answer: &Generation) -> Value {
        let is_cut = answer.finish_reason == FinishReason::Length;
        let output: Vec<Value> = (0..reply.items.len()).map(|index| output_item(reply, index, true)).collect();
        let usage = json!({
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": { "cached_tokens": answer.savings.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": answer.token_ids.len(),
            "output_tokens_details": { "reasoning_tokens": answer.thinking_tokens },
            "total_tokens": reply.prompt_tokens + answer.token_ids.len(),
        });
        let details = is_cut.then(|| json!({ "reason": "max_output_tokens" }));
        let response = self.response(reply, if is_cut { "incomplete" } else { "completed" });
        merged(response, json!({ "output": output, "usage": usage, "incomplete_details": details }))
    }
}

impl ReplyWriter for Responses {
    const NAMES_EVENTS: bool = true;
    const STREAMS_OVERFLOW: bool = true;

    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure> {
        let (reply, answer) = &answers[0];
        Ok(self.ended(reply, answer))
    }

    fn events(&mut self, reply: &Reply, step: ReplyStep<'_>) -> Vec<Value> {
        let event = |response: Value| {
            let kind = format!("response.{}", response["status"].as_str().unwrap_or_default());
            json!({ "type": kind, "response": response })
        };
        let working = || event(self.response(reply, "in_progress"));
        let mut events = match step {
            ReplyStep::Start => vec![merged(working(), json!({ "type": "response.created" })), working()],
            ReplyStep::KeepAlive => vec![working()],
            ReplyStep::Open(index) | ReplyStep::Text(index, _) | ReplyStep::Close(index) => {
                item_events(reply, index, &step)
            }
            ReplyStep::End(answer) => vec![event(self.ended(reply, answer))],
            ReplyStep::Done => Vec::new(),
            ReplyStep::Failure(failure) => {
                let error = json!({ "error": { "code": failure.response_code(), "message": failure.message() } });
                vec![event(merged(self.response(reply, "failed"), error))]
            }
        };
        for event in &mut events {
            event["sequence_number"] = self.events.into();
            self.events += 1;
        }
        events
    }
}
