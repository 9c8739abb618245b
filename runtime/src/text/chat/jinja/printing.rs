//! Prints template values as Python's `str` and `repr` do.

use std::fmt::{self, Write};

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};

use super::limits::{charge, check_bytes};
use super::{failure, python::is_generator};
use crate::text::tokenizer::BREAK;

/// Printing a value is charged as this many copies of its text.
const PRINTING_COPIES: u64 = 4;

/// Python's `str`.
pub fn printed(state: &State, value: Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value),
        ValueKind::Undefined => Ok("".into()),
        _ => written(state, |out| represent(out, &value)),
    }
}

/// The text that `write` produces, charged to the template's fuel.
pub fn written(state: &State, write: impl FnOnce(&mut CappedString) -> Result<(), Error>) -> Result<Value, Error> {
    let mut out = CappedString::default();
    let outcome = write(&mut out);
    (0..PRINTING_COPIES).try_for_each(|_| charge(state, out.0.len()))?;
    outcome.map(|()| out.0.into())
}

/// A string whose writes fail once it exceeds the size limit.
#[derive(Default)]
pub struct CappedString(String);

impl Write for CappedString {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        check_bytes(self.0.len()).map_err(|_| fmt::Error)
    }
}

/// Python's `repr`.
fn represent(out: &mut CappedString, value: &Value) -> Result<(), Error> {
    let [open, close] = match value.kind() {
        ValueKind::String => return Ok(quote(out, value.as_str().unwrap_or_default())?),
        ValueKind::Number if !value.is_integer() => return Ok(write_float(out, value.clone().try_into()?)?),
        ValueKind::Undefined => return Ok(out.write_str("Undefined")?),
        _ if is_generator(value) => return Err(failure("a generator has no text")),
        ValueKind::Map => ["{", "}"],
        _ if value.downcast_object_ref::<Tuple>().is_some() => ["(", if value.len() == Some(1) { ",)" } else { ")" }],
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        ValueKind::Plain => return Err(failure("a function has no text")),
        _ => return Ok(write!(out, "{value}")?),
    };
    out.write_str(open)?;
    for (index, item) in value.try_iter()?.enumerate() {
        out.write_str(if index == 0 { "" } else { ", " })?;
        represent(out, &item)?;
        if value.kind() == ValueKind::Map {
            out.write_str(": ")?;
            represent(out, &value.get_item(&item)?)?;
        }
    }
    Ok(out.write_str(close)?)
}

fn quote(out: &mut impl Write, text: &str) -> fmt::Result {
    let mark = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.write_char(mark)?;
    for letter in text.chars() {
        match (letter, u32::from(letter)) {
            _ if letter == mark => write!(out, "\\{mark}"),
            ('\\' | '\n' | '\r' | '\t', _) => write!(out, "{}", letter.escape_default()),
            _ if is_printable(letter) || BREAK.contains(letter) => out.write_char(letter),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}"),
            (_, code @ ..0x10000) => write!(out, "\\u{code:04x}"),
            (_, code) => write!(out, "\\U{code:08x}"),
        }?;
    }
    out.write_char(mark)
}

/// Rust escapes the same characters as Python, and at the start of a text the combining ones too.
fn is_printable(letter: char) -> bool {
    if letter.is_ascii() { !letter.is_ascii_control() } else { format!(" {letter}").escape_debug().count() == 2 }
}

/// Rust and Python turn to exponents at the same sizes, but Python's have a sign and two digits.
pub fn write_float(out: &mut impl Write, number: f64) -> fmt::Result {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
        None => out.write_str(&text),
    }
}

/// As Python's markupsafe escapes it for HTML.
pub fn write_escaped(out: &mut impl Write, text: &str) -> fmt::Result {
    text.chars().try_for_each(|letter| match letter {
        '&' => out.write_str("&amp;"),
        '<' => out.write_str("&lt;"),
        '>' => out.write_str("&gt;"),
        '\'' | '"' => write!(out, "&#{};", u32::from(letter)),
        _ => out.write_char(letter),
    })
}
