//! Gemma's notation for arguments: JSON with bare keys, and with strings that stand unescaped between two quote tokens.
//! An example is `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

use serde_json::{Deserializer, Number, Value};

use super::{
    arguments::{escaped, typed},
    find_mark,
};

pub(super) const QUOTE: &str = "<|\"|>";
pub(super) const CALL_END: &str = "<tool_call|>";

/// Whether a key reads the same without quotes.
pub(super) fn needs_no_quotes(key: &str) -> bool {
    let is_plain = |letter: char| !":,{}[]<\"'".contains(letter);
    !key.is_empty() && key.trim() == key && key.chars().all(is_plain)
}

/// An object's fields in the order in which the model is shown them.
pub(super) fn sort_fields<T>(fields: &mut [(&str, T)]) {
    fields.sort_by_cached_key(|(key, _)| key.to_lowercase());
}

/// `value` as the model would write it.
pub(super) fn written(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{QUOTE}{text}{QUOTE}"),
        Value::Array(items) => format!("[{}]", items.iter().map(written).collect::<Vec<_>>().join(",")),
        Value::Object(object) => {
            let mut fields: Vec<_> = object.iter().map(|(key, value)| (key.as_str(), value)).collect();
            sort_fields(&mut fields);
            let fields = fields.into_iter().map(|(key, value)| {
                let quote = if needs_no_quotes(key) { "" } else { QUOTE };
                format!("{quote}{key}{quote}:{}", written(value))
            });
            format!("{{{}}}", fields.collect::<Vec<_>>().join(","))
        }
        scalar => scalar.to_string(),
    }
}

/// What the translator expects next.
#[derive(Clone, Copy, Default, PartialEq)]
enum Expected {
    /// The first key or item of an object or a list, or its end.
    #[default]
    FirstItem,
    NextItem,
    /// The colon after a key that stood in quotes.
    Colon,
    Value,
}

/// A string whose closing quote has not arrived.
#[derive(Clone, Copy)]
struct OpenString {
    is_key: bool,
    /// Whether the quote token opened it. Then only that token closes it, and not the same characters as text.
    needs_token: bool,
}

/// Rewrites an object as JSON while it arrives. It forgives what models get wrong: JSON's quotes, Python's constants,
/// and commas or brackets that are missing. Whatever it is given, the result is valid.
#[derive(Default)]
pub(super) struct BareKeyTranslator {
    /// What closes each open object and list.
    closers: Vec<char>,
    expected: Expected,
    string: Option<OpenString>,
    has_begun: bool,
}

impl BareKeyTranslator {
    pub fn is_complete(&self) -> bool {
        self.has_begun && self.closers.is_empty()
    }

    /// Adds to `json` what is decided at the start of `text`, and returns the length of that. The first text starts
    /// with the object's brace.
    pub fn read(&mut self, text: &str, has_ended: bool, json: &mut String) -> usize {
        let mut length = 0;
        while !self.is_complete() && length < text.len() {
            let Some(step) = self.step(&text[length..], has_ended, json) else { break };
            length += step;
        }
        length
    }

    /// Takes the quote token, after all text before it has been read.
    pub fn quote_token(&mut self, json: &mut String) {
        if self.string.is_some() { self.close_string(json) } else { self.open_string(true, json) }
    }

    /// Closes all that is open.
    pub fn close(&mut self, json: &mut String) {
        if self.string.is_some() {
            self.close_string(json);
        }
        while !self.closers.is_empty() {
            self.close_bracket(json);
        }
    }

    /// Reads one piece of `text` and returns its length, or `None` if it takes more text to tell.
    fn step(&mut self, text: &str, has_ended: bool, json: &mut String) -> Option<usize> {
        if let Some(string) = self.string {
            return self.string_text(string, text, has_ended, json);
        }
        let may_become = |mark: &str| mark.len() > text.len() && mark.starts_with(text);
        if !has_ended && (may_become(QUOTE) || may_become(CALL_END)) {
            return None;
        }
        let first = text.chars().next()?;
        match first {
            _ if text.starts_with(QUOTE) => {
                self.open_string(false, json);
                return Some(QUOTE.len());
            }
            _ if text.starts_with(CALL_END) => {
                self.close(json);
                return Some(0);
            }
            _ if first == ',' || first.is_whitespace() => {}
            ':' if self.expected == Expected::Colon => self.expected = Expected::Value,
            '}' | ']' => self.close_bracket(json),
            '{' | '[' if !self.expects_key() => self.open_bracket(first, json),
            '"' => return self.json_string(text, has_ended, json),
            _ => return self.word(text, has_ended, json),
        }
        Some(first.len_utf8())
    }

    fn string_text(&mut self, string: OpenString, text: &str, has_ended: bool, json: &mut String) -> Option<usize> {
        let end = (!string.needs_token).then_some(QUOTE);
        let (length, quote) = find_mark(text, end.into_iter(), has_ended);
        json.push_str(&escaped(&text[..length]));
        if quote.is_none() {
            return (length > 0).then_some(length);
        }
        self.close_string(json);
        Some(length + QUOTE.len())
    }

    fn json_string(&mut self, text: &str, has_ended: bool, json: &mut String) -> Option<usize> {
        let mut strings = Deserializer::from_str(text).into_iter::<String>();
        match strings.next()? {
            Ok(string) => {
                self.open_string(false, json);
                json.push_str(&escaped(&string));
                self.close_string(json);
                Some(strings.byte_offset())
            }
            Err(error) if error.is_eof() && !has_ended => None,
            Err(_) => self.word(text, has_ended, json),
        }
    }

    /// A bare key with its colon, or a value that is neither quoted nor in brackets.
    fn word(&mut self, text: &str, has_ended: bool, json: &mut String) -> Option<usize> {
        let is_key = self.expects_key();
        let ends: &[&str] = if is_key { &[":", "}", QUOTE, CALL_END] } else { &[",", "}", "]", QUOTE, CALL_END] };
        let (length, end) = find_mark(text, ends.iter().copied(), has_ended);
        if end.is_none() && !has_ended {
            return None;
        }
        let word = text[..length].trim_end();
        let word_in_quotes = word.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
        self.begin_item(json);
        if is_key {
            json.extend(["\"", &escaped(word_in_quotes.unwrap_or(word)), "\": "]);
            self.expected = Expected::Colon;
            return Some(length);
        }
        match word_in_quotes {
            Some(string) => json.push_str(&Value::from(string).to_string()),
            // A number keeps all its digits.
            None if serde_json::from_str::<Number>(word).is_ok() => json.push_str(word),
            None => json.push_str(&typed(word, &[]).to_string()),
        }
        self.expected = Expected::NextItem;
        Some(length)
    }

    fn expects_key(&self) -> bool {
        self.closers.last() == Some(&'}') && matches!(self.expected, Expected::FirstItem | Expected::NextItem)
    }

    fn begin_item(&self, json: &mut String) {
        if self.expected == Expected::NextItem {
            json.push_str(", ");
        }
    }

    fn open_string(&mut self, needs_token: bool, json: &mut String) {
        self.string = Some(OpenString { is_key: self.expects_key(), needs_token });
        self.begin_item(json);
        json.push('"');
    }

    fn close_string(&mut self, json: &mut String) {
        let is_key = self.string.take().is_some_and(|string| string.is_key);
        json.push_str(if is_key { "\": " } else { "\"" });
        self.expected = if is_key { Expected::Colon } else { Expected::NextItem };
    }

    fn open_bracket(&mut self, bracket: char, json: &mut String) {
        self.begin_item(json);
        json.push(bracket);
        self.closers.push(if bracket == '{' { '}' } else { ']' });
        self.expected = Expected::FirstItem;
        self.has_begun = true;
    }

    fn close_bracket(&mut self, json: &mut String) {
        if matches!(self.expected, Expected::Colon | Expected::Value) {
            json.push_str("null");
        }
        json.extend(self.closers.pop());
        self.expected = Expected::NextItem;
    }
}
