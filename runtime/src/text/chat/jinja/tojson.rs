//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, State, Value};

use super::printing::{write_float, written};
use super::{failure, python::is_generator, strings::indentation};
use crate::text::tokenizer::BREAK;

/// The options of `json.dumps`.
struct JsonStyle {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: (String, String),
}

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<Value, Error> {
    let mut style = JsonStyle::new(options.get::<Option<Value>>("indent")?.map(indentation).transpose()?);
    if let Some(Serde(separators)) = options.get("separators")? {
        style.separators = separators;
    }
    style.ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true);
    style.sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;
    written(state, |out| style.write(out, value, 0))
}

/// JSON on one line, spaced as Python writes it and as models are trained on it.
pub fn spaced(json: &serde_json::Value) -> String {
    let mut text = String::new();
    JsonStyle::new(None).write(&mut text, &Value::from(Serde(json)), 0).expect("it is JSON");
    text
}

impl JsonStyle {
    fn new(indent: Option<String>) -> Self {
        let separators = (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned());
        JsonStyle { ensure_ascii: false, sort_keys: false, indent, separators }
    }

    fn write(&self, out: &mut impl Write, value: &Value, depth: usize) -> Result<(), Error> {
        let [open, close] = match value.kind() {
            ValueKind::None => return Ok(out.write_str("null")?),
            ValueKind::Bool => return Ok(write!(out, "{}", value.is_true())?),
            ValueKind::Number if value.is_integer() => return Ok(write!(out, "{value}")?),
            ValueKind::Number => return Ok(write_float(out, value.clone().try_into()?)?),
            ValueKind::String => return self.write_string(out, value.as_str().unwrap_or_default()),
            _ if is_generator(value) => return Err(failure("a generator cannot be written as JSON")),
            ValueKind::Map => ['{', '}'],
            ValueKind::Seq | ValueKind::Iterable => ['[', ']'],
            kind => return Err(failure(format!("a value that is {kind} cannot be written as JSON"))),
        };
        let is_map = open == '{';
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sort_keys {
            items.sort();
        }
        out.write_char(open)?;
        for (index, item) in items.iter().enumerate() {
            out.write_str(if index == 0 { "" } else { &self.separators.0 })?;
            self.new_line(out, depth + 1)?;
            if is_map {
                self.write_key(out, item)?;
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(out, depth)?;
        }
        Ok(out.write_char(close)?)
    }

    fn new_line(&self, out: &mut impl Write, depth: usize) -> std::fmt::Result {
        let Some(indent) = &self.indent else { return Ok(()) };
        out.write_char('\n')?;
        (0..depth).try_for_each(|_| out.write_str(indent))
    }

    /// A key that is a number, a truth value or none is quoted.
    fn write_key(&self, out: &mut impl Write, key: &Value) -> Result<(), Error> {
        if key.as_object().is_some() {
            return Err(failure(format!("a key that is a {} cannot be written as JSON", key.kind())));
        }
        let mark = if key.kind() == ValueKind::String { "" } else { "\"" };
        out.write_str(mark)?;
        self.write(out, key, 0)?;
        Ok(write!(out, "{mark}{}", self.separators.1)?)
    }

    fn write_string(&self, out: &mut impl Write, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(failure)?;
        if !self.ensure_ascii {
            return Ok(out.write_str(&quoted)?);
        }
        Ok(quoted.chars().try_for_each(|letter| match letter {
            _ if letter < '\x7f' || BREAK.contains(letter) => out.write_char(letter),
            _ => letter.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}")),
        })?)
    }
}
