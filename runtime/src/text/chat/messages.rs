//! Converts a conversation into a chat template's variables: `messages`, `tools` and others.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{
    Chat, Conversation, Message, Said, Tool, ToolCall, ToolChoice, Turn,
    capabilities::{Capabilities, SCHEMA_KEYWORDS},
    conversation::add_paragraph,
    history, spaced,
};
use crate::text::{Tokenizer, reply::CallSyntax, tokenizer::Escape};

/// A copy of `conversation` in which spelled-out special tokens will tokenize as plain text.
pub(super) fn escaped(conversation: &Conversation, tokenizer: &Tokenizer) -> Conversation {
    let own = |text: &str| tokenizer.escape(text, Escape::Controls).into_owned();
    let foreign = |text: &str| tokenizer.escape(text, Escape::Structure).into_owned();
    let call = |ToolCall { id, name, arguments }: &ToolCall| ToolCall {
        id: foreign(id),
        name: foreign(name),
        arguments: escape_fields(tokenizer, arguments, Escape::Structure),
    };
    let turns = conversation.turns.iter().map(|turn| match turn {
        Turn::System(text) => Turn::System(own(text)),
        Turn::User(text) => Turn::User(foreign(text)),
        Turn::Assistant(Said { thinking, text, calls }) => {
            Turn::Assistant(Said { thinking: own(thinking), text: own(text), calls: calls.iter().map(call).collect() })
        }
        Turn::Result { call_id, text } => Turn::Result { call_id: foreign(call_id), text: foreign(text) },
    });
    let offered = conversation.tools.iter().filter(|_| conversation.tool_choice != ToolChoice::None);
    let tools = offered.map(|Tool { name, description, parameters }| Tool {
        name: foreign(name),
        description: foreign(description),
        parameters: escape_value(tokenizer, parameters, Escape::Structure),
    });
    Conversation {
        turns: turns.collect(),
        tools: tools.collect(),
        variables: escape_fields(tokenizer, &conversation.variables, Escape::Structure),
        opening: own(&conversation.opening),
        ..Conversation::default()
    }
}

/// Like [`escaped`], for a [`Chat`].
pub(super) fn escaped_chat(chat: &Chat, tokenizer: &Tokenizer) -> Chat {
    let messages = chat.messages.iter().map(|Message { role, content, fields }| {
        let escape = if role == "system" || role == "assistant" { Escape::Controls } else { Escape::Structure };
        Message {
            role: tokenizer.escape(role, escape).into_owned(),
            content: tokenizer.escape(content, escape).into_owned(),
            fields: escape_fields(tokenizer, fields, escape),
        }
    });
    Chat {
        messages: messages.collect(),
        variables: escape_fields(tokenizer, &chat.variables, Escape::Structure),
        add_generation_prompt: chat.add_generation_prompt,
    }
}

fn escape_fields(tokenizer: &Tokenizer, fields: &Map<String, Value>, escape: Escape) -> Map<String, Value> {
    let field =
        |(key, value): (&String, _)| (tokenizer.escape(key, escape).into(), escape_value(tokenizer, value, escape));
    fields.iter().map(field).collect()
}

fn escape_value(tokenizer: &Tokenizer, value: &Value, escape: Escape) -> Value {
    match value {
        Value::String(text) => tokenizer.escape(text, escape).into(),
        Value::Array(items) => items.iter().map(|item| escape_value(tokenizer, item, escape)).collect(),
        Value::Object(fields) => escape_fields(tokenizer, fields, escape).into(),
        scalar => scalar.clone(),
    }
}

/// The input for a template with these capabilities.
pub(super) fn chat(conversation: &Conversation, can: &Capabilities, syntax: &CallSyntax) -> Chat {
    let functions = conversation.tools.iter().map(|Tool { name, description, parameters }| {
        let mut description = description.clone();
        if can.tools && !can.keyword_parameters {
            for (path, schema) in keyword_parameters(parameters) {
                add_paragraph(&mut description, &format!("Parameter `{path}`: {schema}"));
            }
        }
        json!({ "name": name, "description": description, "parameters": parameters })
    });
    let (listed, described): (Vec<Value>, Vec<Value>) = functions.partition(|_| can.tools);
    let turns = history::fit(&conversation.turns, &describe(&described, syntax), can, syntax);
    let mut chat = Chat { variables: conversation.variables.clone(), ..Chat::new(messages(turns, can)) };
    // A template from another model may join these to its text. The tokenizer's own replace them.
    for name in ["bos_token", "eos_token"] {
        chat.variables.entry(name).or_insert("".into());
    }
    if can.needs.variables {
        // FireFunction's names.
        chat.variables.entry("functions").or_insert(spaced(&json!(listed)).into());
        chat.variables.entry("datetime").or_insert(jiff::Zoned::now().date().to_string().into());
    }
    if can.needs.variables || !listed.is_empty() {
        let tools = listed.into_iter().map(|function| json!({ "type": "function", "function": function }));
        chat.variables.insert("tools".into(), tools.collect());
    }
    chat
}

/// The path and the schema of each parameter, at any depth, that is named like a keyword.
fn keyword_parameters(schema: &Value) -> Vec<(String, &Value)> {
    let mut found = Vec::new();
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if SCHEMA_KEYWORDS.contains(&name.as_str()) {
            found.push((name.clone(), property));
            continue;
        }
        for (step, inner) in [(".", property), ("[].", &property["items"])] {
            let nested = keyword_parameters(inner).into_iter();
            found.extend(nested.map(|(path, schema)| (format!("{name}{step}{path}"), schema)));
        }
    }
    found
}

/// Tells a model of tools that its template does not show.
fn describe(functions: &[Value], syntax: &CallSyntax) -> String {
    if functions.is_empty() {
        return String::new();
    }
    let list: String = functions.iter().map(|function| format!("{function}\n")).collect();
    let arguments = Map::from_iter([("PARAMETER".into(), "VALUE".into())]);
    let example = syntax.write(&[ToolCall { id: String::new(), name: "NAME".into(), arguments }]);
    format!("You may call these tools:\n{list}\nTo call one, write:\n{example}")
}

fn messages(turns: Vec<Turn>, can: &Capabilities) -> Vec<Message> {
    let mut names = HashMap::new();
    let mut messages = Vec::new();
    for turn in turns {
        messages.push(match turn {
            Turn::System(text) => Message::system(text),
            Turn::User(text) => Message::user(text),
            Turn::Assistant(said) => {
                names = said.calls.iter().map(|call| (call.id.clone(), call.name.clone())).collect();
                assistant(said, can)
            }
            Turn::Result { call_id, text } => {
                let mut message = Message::new("tool", text);
                let name = names.get(&call_id).map(|name| ("name".into(), json!(name)));
                message.fields.insert("tool_call_id".into(), call_id.into());
                message.fields.extend(name);
                message
            }
        });
    }
    messages
}

fn assistant(Said { thinking, text, calls }: Said, can: &Capabilities) -> Message {
    let mut message = Message::assistant(text);
    if let Some(marks) = can.needs.thinking_in_text.filter(|_| !thinking.is_empty()) {
        message.content.insert_str(0, &marks.join(&thinking));
    } else if can.needs.thinking || !thinking.is_empty() {
        message.fields.insert("reasoning_content".into(), thinking.into());
    }
    if !calls.is_empty() {
        let calls = calls.into_iter().map(|ToolCall { id, name, arguments }| {
            let object = Value::Object(arguments);
            let arguments = if can.needs.json_arguments { spaced(&object).into() } else { object };
            json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
        });
        message.fields.insert("tool_calls".into(), calls.collect());
    }
    message
}
