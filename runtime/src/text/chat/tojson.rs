//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, Value};
use serde_json::Value as Json;

use super::jinja::failure;
use crate::text::tokenizer::BREAK;

const MAX_INDENT: usize = 256;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

pub(super) fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(usize::try_from(width)?.min(MAX_INDENT))),
        None => None,
    };
    let (item_separator, key_separator) = match options.get::<Option<Serde<_>>>("separators")? {
        Some(Serde(separators)) => separators,
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let mut json = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(Style { ensure_ascii, indent, item_separator, key_separator }.write(&json, 0))
}

impl Style {
    fn write(&self, json: &Json, depth: usize) -> String {
        let (open, close, items): (_, _, Vec<String>) = match json {
            Json::Array(items) => ('[', ']', items.iter().map(|item| self.write(item, depth + 1)).collect()),
            Json::Object(fields) => {
                let field =
                    |(key, value): (&String, _)| self.string(key) + &self.key_separator + &self.write(value, depth + 1);
                ('{', '}', fields.iter().map(field).collect())
            }
            Json::String(text) => return self.string(text),
            _ => return json.as_f64().filter(|_| json.is_f64()).map_or_else(|| json.to_string(), python_float),
        };
        let new_line = |depth| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let separator = self.item_separator.clone() + &new_line(depth + 1);
        format!("{open}{}{}{}{close}", new_line(depth + 1), items.join(&separator), new_line(depth))
    }

    fn string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |letter: char| match letter {
            _ if letter < '\x7f' || BREAK.contains(letter) => letter.to_string(),
            _ => letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        };
        quoted.chars().map(escape).collect()
    }
}

/// Rust and Python turn to exponents at the same sizes, but Python's have a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
