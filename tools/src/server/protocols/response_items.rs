//! The output items of `/v1/responses`, and the events that stream them.

use serde_json::{Map, Value, json};

use crate::server::{
    reply::{Reply, ReplyItem, ReplyItemKind, ReplyStep},
    request::ToolKind,
};

/// The type, id prefix, events and key that the protocol has for one kind of item.
struct ItemNames {
    kind: &'static str,
    id_prefix: &'static str,
    /// What the events of its text are named after, if it has any.
    events: Option<&'static str>,
    /// The key of its text.
    key: &'static str,
}

fn names(item: &ReplyItem) -> ItemNames {
    let (kind, id_prefix, events, key) = match &item.kind {
        ReplyItemKind::Thinking => ("reasoning", "rs", Some("reasoning_text"), "text"),
        ReplyItemKind::Text => ("message", "msg", Some("output_text"), "text"),
        ReplyItemKind::Call(client_tool) => match client_tool.kind {
            ToolKind::Function => ("function_call", "fc", Some("function_call_arguments"), "arguments"),
            ToolKind::Custom => ("custom_tool_call", "ctc", Some("custom_tool_call_input"), "input"),
            ToolKind::Search => ("tool_search_call", "tsc", None, "arguments"),
        },
    };
    ItemNames { kind, id_prefix, events, key }
}

pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

/// The one part of an item's content. A call has none.
fn content_part(ReplyItem { kind, text, .. }: &ReplyItem) -> Option<Value> {
    match kind {
        ReplyItemKind::Thinking => Some(json!({ "type": "reasoning_text", "text": text })),
        ReplyItemKind::Text => Some(json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] })),
        ReplyItemKind::Call(_) => None,
    }
}

pub fn output_item(reply: &Reply, index: usize, is_done: bool) -> Value {
    let item = &reply.items[index];
    let names = names(item);
    let status = match (is_done, item.is_cut) {
        (false, _) => "in_progress",
        (true, false) => "completed",
        (true, true) => "incomplete",
    };
    let content = Vec::from_iter(content_part(item).filter(|_| is_done));
    let call_id = reply.item_id("call", index);
    let fields = match &item.kind {
        ReplyItemKind::Thinking => json!({ "summary": [], "content": content }),
        ReplyItemKind::Text => json!({ "role": "assistant", "content": content }),
        ReplyItemKind::Call(client_tool) if client_tool.kind == ToolKind::Search => {
            let arguments: Map<String, Value> = serde_json::from_str(&item.text).unwrap_or_default();
            json!({ "call_id": call_id, "execution": "client", names.key: arguments })
        }
        ReplyItemKind::Call(client_tool) => {
            let mut call = json!({ "call_id": call_id, "name": client_tool.name, names.key: item.text });
            if let Some(namespace) = &client_tool.namespace {
                call["namespace"] = json!(namespace);
            }
            call
        }
    };
    merged(json!({ "type": names.kind, "id": reply.item_id(names.id_prefix, index), "status": status }), fields)
}

/// `step` is `Open`, `Text` or `Close`.
pub fn item_events(reply: &Reply, index: usize, step: &ReplyStep<'_>) -> Vec<Value> {
    let item = &reply.items[index];
    let names = names(item);
    let of_item = |stage: &str, is_done| {
        let item = output_item(reply, index, is_done);
        Some(json!({ "type": format!("response.output_item.{stage}"), "output_index": index, "item": item }))
    };
    let within = |name: &str, stage: &str, fields| {
        let (kind, id) = (format!("response.{name}.{stage}"), reply.item_id(names.id_prefix, index));
        let event = json!({ "type": kind, "item_id": id, "output_index": index, "content_index": 0, "logprobs": [] });
        merged(event, fields)
    };
    let of_content = |stage| Some(within("content_part", stage, json!({ "part": content_part(item)? })));
    let of_text = |stage, fields| Some(within(names.events?, stage, fields));
    let events = match step {
        ReplyStep::Open(_) => vec![of_item("added", false), of_content("added")],
        ReplyStep::Text(_, text) => vec![of_text("delta", json!({ "delta": text }))],
        _ => {
            let mut whole = json!({ names.key: item.text });
            if let ReplyItemKind::Call(client_tool) = &item.kind {
                whole["name"] = json!(client_tool.name);
            }
            vec![of_text("done", whole), of_content("done"), of_item("done", true)]
        }
    };
    events.into_iter().flatten().collect()
}
