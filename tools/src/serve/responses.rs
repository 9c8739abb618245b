//! `/v1/responses`, without stored state.

use offload::{
    FinishReason, Generation,
    text::{Part, PartKind, Turn},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure,
    exchange::{Ask, Exchange, Input, Moment, Protocol, Writer},
    fields::{self, Settings, Tools, string},
};

#[derive(Deserialize)]
pub struct Body {
    input: Value,
    #[serde(default)]
    instructions: Value,
    #[serde(default)]
    text: Value,
    #[serde(default)]
    reasoning: Value,
    previous_response_id: Option<Value>,
    conversation: Option<Value>,
    background: Option<bool>,
    #[serde(flatten)]
    tools: Tools,
    #[serde(flatten)]
    settings: Settings,
}

fn stateless() -> Failure {
    Failure::invalid("nothing is stored here, so send the whole conversation as input, and wait for the answer")
}

fn push(turns: &mut Vec<Turn>, item: &Value) -> Result<(), Failure> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => fields::push_message(turns, item)?,
        "reasoning" => fields::said(turns).thinking.push_str(&fields::text(&item["content"])?),
        "function_call" => fields::said(turns).calls.push(fields::call(string(item, "call_id")?, item)?),
        "function_call_output" => {
            turns.push(Turn::Result { call_id: string(item, "call_id")?, text: fields::text(&item["output"])? });
        }
        "item_reference" => return Err(stateless()),
        // The traces of built-in tools.
        _ => {}
    }
    Ok(())
}

impl Protocol for Body {
    type Writer = Responder;

    fn translate(mut self) -> Result<(Ask, Responder), Failure> {
        if self.previous_response_id.is_some() || self.conversation.is_some() || self.background == Some(true) {
            return Err(stateless());
        }
        let mut turns = Vec::from_iter(fields::system(&self.instructions)?);
        match &self.input {
            Value::String(text) => turns.push(Turn::User(text.clone())),
            Value::Array(items) => items.iter().try_for_each(|item| push(&mut turns, item))?,
            _ => return Err(Failure::invalid("input must be a string or a list of items")),
        }
        let conversation =
            self.tools.conversation(turns, &mut self.settings, &self.text["format"], &self.reasoning["effort"])?;
        let Tools { tools, tool_choice, parallel_tool_calls } = self.tools;
        let asked = json!({
            "instructions": self.instructions,
            "tools": tools.unwrap_or_default(),
            "tool_choice": if tool_choice.is_null() { json!("auto") } else { tool_choice },
            "parallel_tool_calls": parallel_tool_calls.unwrap_or(true),
            "store": false,
        });
        Ok((self.settings.ask(Input::Conversation(conversation.into()))?, Responder { asked, events: 0 }))
    }
}

pub struct Responder {
    /// The fields of the request that a response repeats.
    asked: Value,
    events: usize,
}

fn content(Part { kind, text }: &Part) -> Value {
    match kind {
        PartKind::Thinking => json!({ "type": "reasoning_text", "text": text }),
        _ => json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }),
    }
}

fn item(exchange: &Exchange, index: usize, is_done: bool) -> Value {
    let (part, id) = (&exchange.parts[index], |prefix| exchange.part_id(prefix, index));
    let (status, content) = if is_done { ("completed", json!([content(part)])) } else { ("in_progress", json!([])) };
    match &part.kind {
        PartKind::Thinking => {
            json!({ "type": "reasoning", "id": id("rs"), "status": status, "summary": [], "content": content })
        }
        PartKind::Text => {
            json!({ "type": "message", "id": id("msg"), "status": status, "role": "assistant", "content": content })
        }
        PartKind::Call(name) => json!({
            "type": "function_call",
            "id": id("fc"),
            "status": status,
            "call_id": id("call"),
            "name": name,
            "arguments": part.text,
        }),
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

/// The events of one part. `moment` is `Open`, `Text` or `Close`.
fn part_events(exchange: &Exchange, index: usize, moment: &Moment<'_>) -> Vec<Value> {
    let (part, item) = (&exchange.parts[index], |is_done| item(exchange, index, is_done));
    let (name, prefix, key) = match part.kind {
        PartKind::Thinking => ("reasoning_text", "rs", "text"),
        PartKind::Text => ("output_text", "msg", "text"),
        PartKind::Call(_) => ("function_call_arguments", "fc", "arguments"),
    };
    let of_item =
        |step, item| json!({ "type": format!("response.output_item.{step}"), "output_index": index, "item": item });
    let within = |name: &str, step: &str, fields| {
        let (kind, id) = (format!("response.{name}.{step}"), exchange.part_id(prefix, index));
        let event = json!({ "type": kind, "item_id": id, "output_index": index, "content_index": 0, "logprobs": [] });
        merged(event, fields)
    };
    let of_content = |step| (key == "text").then(|| within("content_part", step, json!({ "part": content(part) })));
    let events = match moment {
        Moment::Open(_) => [Some(of_item("added", item(false))), of_content("added"), None],
        Moment::Text(_, text) => [Some(within(name, "delta", json!({ "delta": text }))), None, None],
        _ => {
            let done = merged(json!({ key: part.text }), json!({ "name": item(false)["name"] }));
            [Some(within(name, "done", done)), of_content("done"), Some(of_item("done", item(true)))]
        }
    };
    events.into_iter().flatten().collect()
}

impl Responder {
    fn response(&self, exchange: &Exchange, status: &str) -> Value {
        let response = json!({
            "id": format!("resp_{}", exchange.id),
            "object": "response",
            "created_at": exchange.created,
            "model": exchange.model,
            "status": status,
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        merged(response, self.asked.clone())
    }
}

impl Writer for Responder {
    const NAMES_EVENTS: bool = true;

    fn whole(&self, exchange: &Exchange, answer: &Generation) -> Value {
        let is_cut = answer.finish_reason == FinishReason::Length;
        let mut output: Vec<Value> = (0..exchange.parts.len()).map(|index| item(exchange, index, true)).collect();
        if let Some(last) = output.last_mut().filter(|_| is_cut) {
            last["status"] = "incomplete".into();
        }
        let usage = json!({
            "input_tokens": exchange.prompt_tokens,
            "input_tokens_details": { "cached_tokens": answer.savings.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": answer.token_ids.len(),
            "output_tokens_details": { "reasoning_tokens": answer.thinking_tokens },
            "total_tokens": exchange.prompt_tokens + answer.token_ids.len(),
        });
        let details = is_cut.then(|| json!({ "reason": "max_output_tokens" }));
        let response = self.response(exchange, if is_cut { "incomplete" } else { "completed" });
        merged(response, json!({ "output": output, "usage": usage, "incomplete_details": details }))
    }

    fn events(&mut self, exchange: &Exchange, moment: Moment<'_>) -> Vec<Value> {
        let event = |response: Value| {
            let kind = format!("response.{}", response["status"].as_str().unwrap_or_default());
            json!({ "type": kind, "response": response })
        };
        let working = || event(self.response(exchange, "in_progress"));
        let mut events = match moment {
            Moment::Start => vec![merged(working(), json!({ "type": "response.created" })), working()],
            Moment::Pulse => vec![working()],
            Moment::Open(part) | Moment::Text(part, _) | Moment::Close(part) => part_events(exchange, part, &moment),
            Moment::End(answer) => vec![event(self.whole(exchange, answer))],
            Moment::Failure(failure) => {
                let error = json!({ "error": { "code": "server_error", "message": failure.message } });
                vec![event(merged(self.response(exchange, "failed"), error))]
            }
        };
        for event in &mut events {
            event["sequence_number"] = self.events.into();
            self.events += 1;
        }
        events
    }
}
