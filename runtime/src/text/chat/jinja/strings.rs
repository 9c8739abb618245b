//! Python's string methods and Jinja's string filters, where minijinja's differ or have no bound.

use std::{collections::HashSet, fmt::Write};

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value, filters};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::limits::{VALUE_BYTES, bytes_of, charge, check_bytes};
use super::printing::{printed, write_escaped, written};
use super::{failure, python::iterable};

const LINE_ENDS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

pub fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return unknown_method_callback(state, value, name, arguments) };
    match name {
        "strip" | "lstrip" | "rstrip" => from_args(arguments).map(|(letters,)| strip(text, name, letters)),
        "removeprefix" => from_args(arguments).map(|(end,): (&str,)| text.strip_prefix(end).unwrap_or(text).into()),
        "removesuffix" => from_args(arguments).map(|(end,): (&str,)| text.strip_suffix(end).unwrap_or(text).into()),
        "join" => from_args(arguments).and_then(|(items,)| join(state, items, Some(text))),
        "title" => from_args(arguments).map(|()| title(text).into()),
        "split" | "rsplit" => {
            let (separator, cuts): (_, Option<i64>) = from_args(arguments)?;
            let most =
                cuts.and_then(|cuts| usize::try_from(cuts).ok()).map_or(usize::MAX, |cuts| cuts.saturating_add(1));
            split(text, separator, most, name == "rsplit")
        }
        "splitlines" => from_args(arguments)
            .and_then(|(ends,): (Option<bool>,)| list(lines(text, ends == Some(true))).map(Value::from)),
        "format" => {
            // minijinja pays for the text only once it is made.
            charge(state, formatted_bytes(text, arguments)?)?;
            unknown_method_callback(state, value, name, arguments)
        }
        _ => unknown_method_callback(state, value, name, arguments),
    }
}

fn list<'a>(pieces: impl Iterator<Item = &'a str>) -> Result<Vec<Value>, Error> {
    pieces.enumerate().map(|(index, piece)| check_bytes(index * VALUE_BYTES).map(|()| piece.into())).collect()
}

/// Python's `split` and `rsplit`, into at most `most` pieces. Without a separator, it splits at runs of white space.
fn split(text: &str, separator: Option<&str>, most: usize, is_from_end: bool) -> Result<Value, Error> {
    let mut pieces = match (separator, is_from_end) {
        (Some(""), _) => return Err(failure("a separator must not be empty")),
        (Some(separator), false) => list(text.splitn(most, separator))?,
        (Some(separator), true) => list(text.rsplitn(most, separator))?,
        (None, _) => {
            let mut rest = text;
            list((1..=most).map_while(|count| {
                rest = if is_from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let cut = if is_from_end {
                    rest.rsplit_once(is_space).map(|(a, b)| (b, a))
                } else {
                    rest.split_once(is_space)
                };
                let word;
                (word, rest) = cut.filter(|_| count < most).unwrap_or((rest, ""));
                (!word.is_empty()).then_some(word)
            }))?
        }
    };
    if is_from_end {
        pieces.reverse();
    }
    Ok(pieces.into())
}

/// A word is a run of letters that have a case.
fn title(text: &str) -> String {
    let words = text.split_inclusive(|letter: char| !letter.is_lowercase() && !letter.is_uppercase());
    let parts = words.map(|word| word.split_at(word.ceil_char_boundary(1)));
    parts.map(|(first, rest)| first.to_uppercase() + &rest.to_lowercase()).collect()
}

fn largest(values: &[Value]) -> Result<usize, Error> {
    values.iter().try_fold(0, |most, each| bytes_of(each).map(|bytes| bytes.max(most)))
}

/// minijinja pays ahead for the widths of the fields, and not for an argument that many of them show.
pub fn format(state: &mut State, text: Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let values = Rest(arguments.to_vec()).into_values();
    check_bytes(text.as_str().map_or(0, |text| text.matches('%').count()).saturating_mul(largest(&values)?))?;
    filters::format(state, &text, arguments)
}

/// A bound on what the fields of a format come to: each may show the largest argument, at any width that it names.
fn formatted_bytes(format: &str, arguments: &[Value]) -> Result<usize, Error> {
    let largest = largest(arguments)?;
    let fields = format.split('{').skip(1).map(|rest| {
        let style = rest.split('}').next().and_then(|field| field.split_once(':')).unwrap_or_default().1;
        let numbers = style.split(|letter: char| !letter.is_ascii_digit()).filter(|digits| !digits.is_empty());
        numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(largest, usize::saturating_add)
    });
    Ok(fields.fold(0, usize::saturating_add))
}

/// Python also counts ASCII's four separators.
fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

fn strip(text: &str, method: &str, letters: Option<&str>) -> Value {
    let letters: Option<HashSet<char>> = letters.map(|letters| letters.chars().collect());
    let goes = |letter| letters.as_ref().map_or_else(|| is_space(letter), |letters| letters.contains(&letter));
    match method {
        "lstrip" => text.trim_start_matches(goes).into(),
        "rstrip" => text.trim_end_matches(goes).into(),
        _ => text.trim_matches(goes).into(),
    }
}

pub fn join(state: &State, items: Value, separator: Option<&str>) -> Result<Value, Error> {
    let mut joined = String::new();
    for (index, item) in iterable(items)?.try_iter()?.enumerate() {
        let item = printed(state, item)?;
        joined.extend([separator.filter(|_| index > 0).unwrap_or_default(), item.as_str().unwrap_or_default()]);
        check_bytes(joined.len())?;
    }
    Ok(joined.into())
}

pub fn escape(state: &State, value: Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value);
    }
    let text = printed(state, value)?;
    let escaped = written(state, |out| Ok(write_escaped(out, text.as_str().unwrap_or_default())?))?;
    Ok(Value::from_safe_string(escaped.to_string()))
}

pub fn trim(state: &State, value: Value, letters: Option<&str>) -> Result<Value, Error> {
    Ok(strip(printed(state, value)?.as_str().unwrap_or_default(), "strip", letters))
}

fn lines(mut rest: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let length = rest.find(LINE_ENDS).unwrap_or(rest.len());
        let end = if rest[length..].starts_with("\r\n") { length + 2 } else { rest.ceil_char_boundary(length + 1) };
        let line = (!rest.is_empty()).then(|| &rest[..if keeps_ends { end } else { length }]);
        rest = &rest[end..];
        line
    })
}

/// What a width, or a string in its place, indents by.
pub fn indentation(width: Value) -> Result<String, Error> {
    if width.kind() == ValueKind::String {
        return Ok(width.to_string());
    }
    let width = usize::try_from(width)?;
    check_bytes(width).map(|()| " ".repeat(width))
}

pub fn indent(
    state: &State,
    text: &str,
    width: Option<Value>,
    first: Option<bool>,
    named: Kwargs,
) -> Result<Value, Error> {
    let width = width.or(named.get("width")?).unwrap_or(4.into());
    let (first, blank) =
        (first.or(named.get("first")?) == Some(true), named.get::<Option<bool>>("blank")? == Some(true));
    named.assert_all_used()?;
    let indentation = indentation(width)?;
    let text = format!("{text}\n");
    written(state, |out| {
        for (index, line) in lines(&text, false).enumerate() {
            let (start, is_indented) = if index == 0 { ("", first) } else { ("\n", blank || !line.is_empty()) };
            write!(out, "{start}{}{line}", if is_indented { &*indentation } else { "" })?;
        }
        Ok(())
    })
}
