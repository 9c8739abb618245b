//! Parses and constrains a model's reply: its thinking, its text and its tool calls.

mod arguments;
mod bare_keys;
mod grammar;
mod parser;
mod syntax;

use std::sync::Arc;

pub(crate) use grammar::{Constraint, GrammarCompiler};
pub(crate) use parser::ReplyParser;
pub(super) use syntax::{CallIds, CallSyntax};
use syntax::{DSML_TOKEN, thinking_of};

use super::{Tokenizer, Tool};

/// The kind of a reply's part: thinking, text or a tool call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PartKind {
    /// The model's thinking.
    Thinking,
    /// Text for the user.
    Text,
    /// A call of the tool with this name. The part's text is its arguments, a JSON object.
    Call(String),
}

/// A part of a reply: a run of thinking or of text, or one tool call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// What it holds.
    pub kind: PartKind,
    /// Its text.
    pub text: String,
}

/// The markers of thinking and of tool calls in one model's replies.
#[derive(Debug)]
pub(super) struct ReplyMarks {
    pub syntax: &'static CallSyntax,
    pub thinking: Option<[&'static str; 2]>,
    /// The control tokens among them. They have no text, so they are spelled out for the parser.
    controls: Vec<(u32, &'static str)>,
}

impl ReplyMarks {
    pub fn new(template: &str, syntax: &'static CallSyntax, tokenizer: &Tokenizer) -> Self {
        let thinking = thinking_of(template);
        let strings = syntax.strings().into_iter().chain(thinking.into_iter().flatten());
        let tags = strings.flat_map(|text| {
            let starts = text.match_indices(['<', '[']).map(|(start, _)| &text[start..]);
            starts.filter_map(|rest| Some(&rest[..=rest.find(['>', ']'])?])).chain(text.matches(DSML_TOKEN))
        });
        let controls = tags.filter_map(|tag| match tokenizer.encode_bare(tag).as_deref() {
            Ok(&[token]) if tokenizer.bytes_of(token).is_empty() => Some((token, tag)),
            _ => None,
        });
        ReplyMarks { syntax, thinking, controls: controls.collect() }
    }

    fn spelling(&self, token: u32) -> Option<&'static str> {
        self.controls.iter().find(|(control, _)| *control == token).map(|(_, spelling)| *spelling)
    }

    /// The state in which a reply to `prompt` starts.
    pub fn start_after(&self, prompt: &[u32], tokenizer: &Tokenizer) -> ReplyStart {
        let Some([open, close]) = self.thinking else { return ReplyStart::Fresh };
        let last = prompt[prompt.len().saturating_sub(open.len() + 4)..].iter();
        let bytes = last.flat_map(|&token| self.spelling(token).map_or(tokenizer.bytes_of(token), str::as_bytes));
        let end: Vec<u8> = bytes.copied().collect();
        if end.trim_ascii_end().ends_with(open.as_bytes()) {
            ReplyStart::InThinking
        } else if end.ends_with(close.as_bytes()) {
            ReplyStart::AfterThinking
        } else {
            ReplyStart::Fresh
        }
    }
}

/// Whether a reply starts inside, after or before any thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplyStart {
    Fresh,
    /// The prompt has opened the thinking.
    InThinking,
    /// The prompt has closed it, and left the white space after that to the model.
    AfterThinking,
}

/// What is needed to parse one reply: the model's markers, and the tools that it may call.
#[derive(Clone, Debug)]
pub struct ReplyFormat {
    pub(super) marks: Arc<ReplyMarks>,
    /// The tools that may be called. Without any, what looks like a call is text.
    pub(super) tools: Vec<Tool>,
    pub(super) start: ReplyStart,
    pub(super) has_one_call: bool,
}

impl ReplyFormat {
    /// The parts of a reply whose text, with control tokens spelled out, arrives in these pieces.
    pub fn parse<'a>(&self, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
        let (mut parser, mut parts) = (ReplyParser::new(self.clone()), Vec::new());
        for piece in pieces {
            parser.push(piece, &mut parts);
        }
        parser.finish(true, &mut parts);
        parts
    }

    /// Where the answer begins in the start of a reply, once that is known: after any thinking and its marks.
    pub(crate) fn answer_start(&self, reply: &str) -> Option<usize> {
        let Some([open, close]) = self.marks.thinking else { return Some(0) };
        let opening = reply.trim_start();
        if self.start != ReplyStart::InThinking && !opening.starts_with(open) {
            return (!open.starts_with(opening)).then_some(0);
        }
        let answer = reply.split_once(close)?.1.trim_start();
        (!answer.is_empty()).then_some(reply.len() - answer.len())
    }

    /// The mark that ends thinking, if the model thinks.
    pub(crate) fn end_of_thinking(&self) -> Option<&'static str> {
        self.marks.thinking.map(|[_, close]| close)
    }

    /// Whether thinking is marked by control tokens, so that plain text would run it into the answer.
    pub fn hides_marks(&self) -> bool {
        self.marks.thinking.is_some_and(|[_, close]| self.marks.controls.iter().any(|(_, tag)| *tag == close))
    }
}

/// Adds `text` to the last part if that is of this kind, and to a new part otherwise.
pub(crate) fn append(parts: &mut Vec<Part>, kind: PartKind, text: &str) {
    match parts.last_mut() {
        Some(last) if last.kind == kind => last.text.push_str(text),
        _ if text.is_empty() => {}
        _ => parts.push(Part { kind, text: text.to_owned() }),
    }
}

/// The length of the text before the first of `marks`, and that mark. It is `None` if only its start has arrived.
fn find_mark(
    text: &str,
    marks: impl Iterator<Item = &'static str> + Clone,
    has_ended: bool,
) -> (usize, Option<&'static str>) {
    for (start, _) in text.char_indices() {
        let rest = &text[start..];
        if !has_ended && marks.clone().any(|mark| mark.len() > rest.len() && mark.starts_with(rest)) {
            return (start, None);
        }
        if let Some(mark) = marks.clone().filter(|mark| rest.starts_with(mark)).max_by_key(|mark| mark.len()) {
            return (start, Some(mark));
        }
    }
    (text.len(), None)
}
