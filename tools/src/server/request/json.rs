//! Parses JSON as clients write it, within limits on the count and nesting of its values.

use serde_json::Value;

use crate::server::Failure;

/// serde_json refuses more, in words that do not name the cause.
const MOST_DEPTH: usize = 127;
/// A value of two bytes takes a hundred once it is parsed. This leaves room for a prompt of a million token ids.
pub const MOST_VALUES: usize = 2_000_000;
/// The length of `\ud83d`.
const UNICODE_ESCAPE: usize = 6;

/// Adds the count of its values to `values`, which may not pass [`MOST_VALUES`].
pub fn parse(mut json: Vec<u8>, values: &mut usize) -> Result<Value, Failure> {
    if json.starts_with(b"\xff\xfe") || json.starts_with(b"\xfe\xff") {
        return Err(Failure::invalid("the request is UTF-16; send it as UTF-8"));
    }
    check_shape(&json, values)?;
    replace_lone_surrogates(&mut json);
    // `curl -d @FILE` sends a file as it was saved.
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json);
    serde_json::from_slice(json).map_err(|error| Failure::invalid(format!("the request is not JSON in UTF-8: {error}")))
}

/// Refuses JSON with too many values, or too deep, before anything is allocated for it.
fn check_shape(json: &[u8], values: &mut usize) -> Result<(), Failure> {
    let (mut depth, mut in_string, mut bytes) = (0usize, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => continue,
            b'[' | b'{' => {
                depth += 1;
                *values += 1;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => *values += 1,
            _ => continue,
        }
        if depth > MOST_DEPTH {
            return Err(Failure::invalid(format!("the request is nested more than {MOST_DEPTH} deep")));
        }
        if *values > MOST_VALUES {
            return Err(Failure::invalid(format!("the request has more than {MOST_VALUES} JSON values")));
        }
    }
    Ok(())
}

/// The UTF-16 code unit of the `\u` escape that `json` starts with.
fn code_unit(json: &[u8]) -> Option<u16> {
    let digits = json.get(..UNICODE_ESCAPE)?.strip_prefix(b"\\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// The length of the escape that `json` starts with, both halves of a surrogate pair included. It may pass the end.
pub fn escape_length(json: &[u8]) -> usize {
    let next = json.get(UNICODE_ESCAPE..).and_then(code_unit);
    match (code_unit(json), next) {
        (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 2 * UNICODE_ESCAPE,
        _ if json.starts_with(b"\\u") => UNICODE_ESCAPE,
        _ => 2,
    }
}

/// Whether more bytes could change what the escape that `json` starts with stands for.
pub fn is_unfinished_escape(json: &[u8]) -> bool {
    let may_go_on = json.iter().skip(UNICODE_ESCAPE).zip(b"\\u").all(|(byte, expected)| byte == expected);
    let may_be_pair = matches!(code_unit(json), Some(0xd800..0xdc00)) && may_go_on;
    json.len() < if may_be_pair { 2 * UNICODE_ESCAPE } else { escape_length(json) }
}

/// JavaScript leaves half of a surrogate pair behind when it cuts a string inside an emoji.
fn replace_lone_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while at < json.len() {
        let rest = &mut json[at..];
        let length = if rest[0] == b'\\' { escape_length(rest) } else { 1 };
        if length == UNICODE_ESCAPE && matches!(code_unit(rest), Some(0xd800..0xe000)) {
            rest[..length].copy_from_slice(b"\\ufffd");
        }
        at += length;
    }
}
