//! OpenAI's custom tools, which take plain text. Models are shown a function with one string parameter instead.

use serde_json::{Value, json};

use super::json;

/// The parameter's name.
pub const KEY: &str = "input";

pub fn parameters() -> Value {
    let input = json!({ "type": "string", "description": "The tool's whole input, as plain text" });
    json!({ "type": "object", "properties": { KEY: input }, "required": [KEY] })
}

/// Takes the text out of a call's arguments while they arrive.
#[derive(Default)]
pub struct CustomInput {
    arguments: String,
    /// How far the arguments have been decoded, once the string has begun.
    decoded: Option<usize>,
}

impl CustomInput {
    /// The text that more of the arguments adds.
    pub fn push(&mut self, more: &str) -> String {
        self.arguments.push_str(more);
        let Some(start) = self.decoded.or_else(|| self.start_of_string()) else { return String::new() };
        let (mut rest, mut text) = (&self.arguments[start..], String::new());
        loop {
            let (plain, marked) = rest.split_at(rest.find(['"', '\\']).unwrap_or(rest.len()));
            text.push_str(plain);
            rest = marked;
            if !rest.starts_with('\\') || json::is_unfinished_escape(rest.as_bytes()) {
                break;
            }
            let (character, length) = unescape(rest);
            text.push(character);
            rest = &rest[length..];
        }
        self.decoded = Some(self.arguments.len() - rest.len());
        text
    }

    /// The rest of the text. That is all of it if the model wrote the arguments in another way.
    pub fn finish(self) -> String {
        if self.decoded.is_some() {
            return String::new();
        }
        let parsed: Value = serde_json::from_str(&self.arguments).unwrap_or_default();
        let only = parsed.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.values().next());
        only.unwrap_or(&parsed[KEY]).as_str().map_or(self.arguments, str::to_owned)
    }

    fn start_of_string(&self) -> Option<usize> {
        let mut rest = &*self.arguments;
        for token in ["{", &format!("\"{KEY}\""), ":", "\""] {
            rest = rest.trim_start().strip_prefix(token)?;
        }
        Some(self.arguments.len() - rest.len())
    }
}

/// The character of the escape that `text` starts with, and its length. A backslash that starts none stands for itself.
fn unescape(text: &str) -> (char, usize) {
    let length = json::escape_length(text.as_bytes());
    let parsed = text.get(..length).and_then(|escape| json::parse(format!("\"{escape}\"").into(), &mut 0).ok());
    match parsed.and_then(|string| string.as_str()?.chars().next()) {
        Some(character) => (character, length),
        None => ('\\', 1),
    }
}
