//! The streaming parser of replies. The parts are the same however the text is cut into pieces.

use serde_json::{Deserializer, Value};

use super::{
    Part, PartKind, ReplyFormat, ReplyStart, append,
    arguments::{ObjectEnd, escaped, is_string, typed, types},
    bare_keys::{BareKeyTranslator, QUOTE},
    find_mark,
    syntax::{ArgumentTags, CallBody, CallSyntax},
};

/// Each scan reads all pending text. From this length on, the next scan waits until the text has grown by a share,
/// which keeps the time linear.
const LONG_PENDING_BYTES: usize = 1024;
const GROWTH_DIVISOR: usize = 32;

/// Where in a reply the parser is.
#[derive(Clone, Copy)]
enum ParserState {
    Text,
    Thinking,
    /// A call began inside thinking. If the thinking is closed after it, it was only a thought.
    CallInThinking,
    /// After a trigger of this length, until the tool's name is known.
    AfterTrigger(usize),
    Json(ObjectEnd),
    /// After the arguments inside `{"name": ...}`.
    ObjectRest,
    Key(ArgumentTags),
    Value(ArgumentTags),
    /// In arguments that the translator reads.
    BareKeys,
    AfterCall,
    /// The last call is complete.
    Done,
}

/// The result of parsing the start of a tool call, after its trigger.
enum CallHeader {
    Unfinished,
    NoCall,
    /// A tool's name, and the length of the text before its arguments.
    Name(String, usize),
    /// A tool's name and arguments, and the length of their text.
    Whole(String, Value, usize),
}

/// Splits a reply into thinking, text and tool calls as its text arrives.
pub(crate) struct ReplyParser {
    format: ReplyFormat,
    syntax: &'static CallSyntax,
    state: ParserState,
    /// Text that cannot be classified until more arrives.
    pending: String,
    /// The length of `pending` at which it is scanned again.
    next_scan: usize,
    /// Whether a mark came last, so that white space belongs to it.
    follows_mark: bool,
    /// The tagged argument that is being read.
    key: String,
    /// Whether its tag says that it is a string, in a notation that tells.
    is_string: Option<bool>,
    translator: BareKeyTranslator,
    has_ended: bool,
}

fn arguments_of(parts: &mut [Part]) -> &mut String {
    &mut parts.last_mut().expect("a call has begun").text
}

impl ReplyParser {
    pub fn new(format: ReplyFormat) -> Self {
        let syntax = format.marks.syntax;
        ReplyParser {
            state: if format.start == ReplyStart::InThinking { ParserState::Thinking } else { ParserState::Text },
            // The prompt has written the start of the first message.
            pending: syntax.channels.map_or("", |[start, _]| start).to_owned(),
            follows_mark: format.start != ReplyStart::Fresh,
            next_scan: 0,
            key: String::new(),
            is_string: None,
            translator: BareKeyTranslator::default(),
            has_ended: false,
            syntax,
            format,
        }
    }

    /// The text to push for a control token that is one of the model's marks.
    pub fn spelling(&self, token: u32) -> Option<&'static str> {
        self.format.marks.spelling(token)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, ParserState::Thinking | ParserState::CallInThinking)
    }

    /// The white space at the end of the answer's text so far, which is not passed on yet.
    pub fn held_space(&self) -> &str {
        let is_answer = matches!(self.state, ParserState::Text) && !self.follows_mark;
        if is_answer { &self.pending[..self.pending.len() - self.pending.trim_start().len()] } else { "" }
    }

    /// Whether nothing more may follow.
    pub fn is_done(&self) -> bool {
        matches!(self.state, ParserState::Done)
    }

    pub fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        self.pending.push_str(text);
        if self.pending.len() >= self.next_scan {
            self.scan("", parts);
        }
    }

    /// Adds the [`spelling`](Self::spelling) of a control token.
    pub fn push_control(&mut self, spelling: &str, parts: &mut Vec<Part>) {
        if spelling == QUOTE {
            self.scan("", parts);
        }
        if spelling != QUOTE || !matches!(self.state, ParserState::BareKeys) {
            return self.push(spelling, parts);
        }
        let arguments = arguments_of(parts);
        let length = self.translator.read(&self.pending, true, arguments);
        self.pending.drain(..length);
        if !self.translator.is_complete() {
            self.translator.quote_token(arguments);
        }
    }

    /// Appends `text`, and moves all that is then unambiguous into `parts`.
    fn scan(&mut self, text: &str, parts: &mut Vec<Part>) {
        self.pending.push_str(text);
        while let Some(state) = self.advance(parts) {
            self.state = state;
        }
        let length = self.pending.len();
        self.next_scan = if length < LONG_PENDING_BYTES { 0 } else { length + length / GROWTH_DIVISOR };
    }

    /// Settles what is pending. The arguments of a reply that was cut short stay unfinished, so that nobody acts on
    /// them.
    pub fn finish(&mut self, is_whole: bool, parts: &mut Vec<Part>) {
        self.scan("", parts);
        if !is_whole && matches!(self.state, ParserState::CallInThinking) {
            return append(parts, PartKind::Thinking, &self.pending);
        }
        self.has_ended = true;
        self.scan("", parts);
        if is_whole && let ParserState::Value(tags) = self.state {
            self.scan(tags.value[1], parts);
        }
        if is_whole && let ParserState::Key(tags) = self.state {
            self.pending.clear();
            self.scan(tags.end, parts);
        }
        if is_whole && matches!(self.state, ParserState::BareKeys) {
            self.translator.close(arguments_of(parts));
        }
    }

    /// The next state, or `None` if it takes more text to tell.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<ParserState> {
        match self.state {
            ParserState::Text => self.text(parts),
            ParserState::Thinking => self.thinking(parts),
            ParserState::CallInThinking => match self.pending.find(self.format.marks.thinking?[1]) {
                Some(end) => {
                    append(parts, PartKind::Thinking, self.pending[..end].trim_end());
                    self.pending.drain(..end);
                    Some(ParserState::Thinking)
                }
                None => self.has_ended.then_some(ParserState::Text),
            },
            ParserState::AfterTrigger(trigger) => self.header(trigger, parts),
            ParserState::Json(mut object) => {
                let end = object.find(&self.pending);
                arguments_of(parts).extend(self.pending.drain(..end.unwrap_or(self.pending.len())));
                self.state = ParserState::Json(object);
                let is_nested = matches!(self.syntax.body, CallBody::Object { .. });
                end.map(|_| if is_nested { ParserState::ObjectRest } else { ParserState::AfterCall })
            }
            ParserState::ObjectRest => {
                let next = self.pending.trim_start().chars().next()?;
                if matches!(next, ',' | '}') {
                    self.pending.drain(..=self.pending.find('}')?);
                }
                Some(ParserState::AfterCall)
            }
            ParserState::Key(tags) => self.key(tags, parts),
            ParserState::Value(tags) => self.value(tags, parts),
            ParserState::BareKeys => {
                let length = self.translator.read(&self.pending, self.has_ended, arguments_of(parts));
                self.pending.drain(..length);
                self.translator.is_complete().then_some(ParserState::AfterCall)
            }
            ParserState::AfterCall if self.format.has_one_call => Some(ParserState::Done),
            ParserState::AfterCall => self.after_call(),
            ParserState::Done => None,
        }
    }

    fn triggers(&self) -> &'static [&'static str] {
        if self.format.tools.is_empty() { &[] } else { self.syntax.triggers }
    }

    /// Passes on the text before the first of `marks`, and leaves that mark and the white space before it pending.
    fn pass_until(
        &mut self,
        marks: impl Iterator<Item = &'static str> + Clone,
        kind: PartKind,
        parts: &mut Vec<Part>,
    ) -> Option<&'static str> {
        if self.follows_mark {
            self.skip_space();
        }
        let (length, mark) = find_mark(&self.pending, marks, self.has_ended);
        let is_last = self.has_ended && mark.is_none();
        let shown = if is_last { length } else { self.pending[..length].trim_end().len() };
        append(parts, kind, &self.pending[..shown]);
        self.follows_mark &= shown == 0;
        self.pending.drain(..shown);
        mark
    }

    fn skip_space(&mut self) {
        self.pending.drain(..self.pending.len() - self.pending.trim_start().len());
    }

    fn skip_mark(&mut self, mark: &str) {
        self.skip_space();
        self.pending.drain(..mark.len());
        self.follows_mark = true;
    }

    fn text(&mut self, parts: &mut Vec<Part>) -> Option<ParserState> {
        let may_think = self.syntax.thinks_anywhere || parts.is_empty();
        let think = self.format.marks.thinking.map(|[open, _]| open).filter(|_| may_think);
        let marks = self.triggers().iter().chain(self.syntax.ignored).copied().chain(think);
        let mark = self.pass_until(marks, PartKind::Text, parts)?;
        if self.triggers().contains(&mark) {
            return Some(ParserState::AfterTrigger(self.pending.len() - self.pending.trim_start().len() + mark.len()));
        }
        if Some(mark) == think && !self.syntax.thinks_anywhere && !parts.is_empty() {
            return Some(ParserState::Text);
        }
        self.skip_mark(mark);
        Some(if Some(mark) == think { ParserState::Thinking } else { ParserState::Text })
    }

    fn thinking(&mut self, parts: &mut Vec<Part>) -> Option<ParserState> {
        let [_, close] = self.format.marks.thinking?;
        let marks = self.triggers().iter().chain(self.syntax.ignored).copied().chain([close]);
        if self.pass_until(marks, PartKind::Thinking, parts)? != close {
            return Some(ParserState::CallInThinking);
        }
        self.skip_mark(close);
        Some(ParserState::Text)
    }

    fn header(&mut self, trigger: usize, parts: &mut Vec<Part>) -> Option<ParserState> {
        let (header, arguments) = match self.syntax.body {
            CallBody::Object { .. } => (self.object_header(trigger), ParserState::Json(ObjectEnd::default())),
            CallBody::Named([before, _]) => {
                (self.named_header(trigger, before, true), ParserState::Json(ObjectEnd::default()))
            }
            CallBody::Tagged([before, _], tags) => (self.named_header(trigger, before, false), ParserState::Key(tags)),
            CallBody::BareKeys(before) => (self.named_header(trigger, before, true), ParserState::BareKeys),
        };
        let (name, text, length, state) = match header {
            CallHeader::Unfinished if !self.has_ended => return None,
            CallHeader::Unfinished | CallHeader::NoCall => {
                append(parts, PartKind::Text, &self.pending[..trigger]);
                self.pending.drain(..trigger);
                self.follows_mark &= trigger == 0;
                return Some(ParserState::Text);
            }
            CallHeader::Name(name, length) => (name, String::new(), length, arguments),
            CallHeader::Whole(name, Value::String(text), length) => (name, text, length, ParserState::AfterCall),
            CallHeader::Whole(name, Value::Null, length) => (name, "{}".into(), length, ParserState::AfterCall),
            CallHeader::Whole(name, value, length) => (name, value.to_string(), length, ParserState::AfterCall),
        };
        parts.push(Part { kind: PartKind::Call(name), text });
        self.pending.drain(..length);
        self.translator = BareKeyTranslator::default();
        Some(state)
    }

    fn is_tool(&self, name: &str) -> bool {
        self.format.tools.iter().any(|tool| tool.name == name)
    }

    fn object_header(&self, trigger: usize) -> CallHeader {
        // Where the object is its own trigger, only a tool's name tells a call from an answer in JSON.
        let is_bare = self.pending[..trigger].contains('{');
        let rest = self.pending[if is_bare { 0 } else { trigger }..].trim_start().trim_start_matches('[').trim_start();
        let start = self.pending.len() - rest.len();
        let name =
            |call: &Value| call["name"].as_str().filter(|name| !is_bare || self.is_tool(name)).map(str::to_owned);
        let arguments = |call: &Value| call.get("arguments").or(call.get("parameters")).cloned();
        if !rest.starts_with('{') {
            return if rest.is_empty() { CallHeader::Unfinished } else { CallHeader::NoCall };
        }
        // With the name first, the arguments can be passed on as they come.
        if let Some((inner, _)) = rest.match_indices('{').nth(1)
            && let Ok(call) = serde_json::from_str::<Value>(&format!("{}{{}}}}", &rest[..inner]))
            && let (Some(name), Some(Value::Object(_))) = (name(&call), arguments(&call))
        {
            return CallHeader::Name(name, start + inner);
        }
        let mut values = Deserializer::from_str(rest).into_iter::<Value>();
        match values.next() {
            Some(Ok(call)) => name(&call).map_or(CallHeader::NoCall, |name| {
                CallHeader::Whole(name, arguments(&call).unwrap_or_default(), start + values.byte_offset())
            }),
            Some(Err(error)) if error.is_eof() => CallHeader::Unfinished,
            _ => CallHeader::NoCall,
        }
    }

    fn named_header(&self, trigger: usize, before: &str, is_json: bool) -> CallHeader {
        let rest = self.pending[trigger..].trim_start();
        if before.starts_with(rest) {
            return CallHeader::Unfinished;
        }
        let is_marked = !before.is_empty() && (rest.starts_with(before) || self.pending[..trigger].ends_with(before));
        let rest = rest.strip_prefix(before).unwrap_or(rest);
        let Some(end) = self.name_length(rest) else { return CallHeader::Unfinished };
        let (name, start) = (&rest[..end], self.pending.len() - rest.len());
        if name.is_empty() || !(is_json || is_marked || self.is_tool(name)) {
            return CallHeader::NoCall;
        }
        let arguments = if is_json { rest.find('{') } else { Some(end) };
        arguments.map_or(CallHeader::Unfinished, |arguments| CallHeader::Name(name.to_owned(), start + arguments))
    }

    /// The length of the name that starts `text`, once that is known. Only a tool's own name may have other signs.
    fn name_length(&self, text: &str) -> Option<usize> {
        let names = self.format.tools.iter().map(|tool| &*tool.name);
        if !self.has_ended && names.clone().any(|name| name.starts_with(text)) {
            return None;
        }
        let known = names.filter(|name| text.starts_with(name)).map(str::len).max().unwrap_or(0);
        let rest = text[known..].find(|letter: char| !letter.is_alphanumeric() && !"_-.".contains(letter))?;
        Some(known + rest)
    }

    /// The types that the argument being read may have: as its tag says, or else as its tool allows.
    fn types(&self, parts: &[Part]) -> Vec<&str> {
        if let Some(is_string) = self.is_string {
            return Vec::from_iter(is_string.then_some("string"));
        }
        let Some(Part { kind: PartKind::Call(name), .. }) = parts.last() else { return Vec::new() };
        let tool = self.format.tools.iter().find(|tool| tool.name == *name);
        tool.map_or(Vec::new(), |tool| types(&tool.parameters["properties"][&self.key], &tool.parameters))
    }

    fn key(&mut self, tags: ArgumentTags, parts: &mut [Part]) -> Option<ParserState> {
        let end = tags.end.trim();
        let (start, mark) = find_mark(&self.pending, [tags.key[0], end].into_iter(), self.has_ended);
        let mark = mark?;
        let rest = &self.pending[start + mark.len()..];
        let is_first = arguments_of(parts).is_empty();
        if mark == end {
            arguments_of(parts).push_str(if is_first { "{}" } else { "}" });
            self.pending.drain(..start + end.len());
            return Some(ParserState::AfterCall);
        }
        let (key, value) = rest.split_once(tags.value[0].trim_end())?;
        let padding = &tags.value[0][tags.value[0].trim_end().len()..];
        if value.len() < padding.len() {
            return None;
        }
        let value_start = self.pending.len() - value.strip_prefix(padding).unwrap_or(value).len();
        let declared = tags.kinds.zip(key.rsplit_once(tags.key[1]));
        self.is_string = declared.map(|([string, _], (_, kind))| kind == string);
        let key = declared.map_or(key, |(_, (key, _))| key);
        self.key = key.trim().trim_end_matches(tags.key[1].trim()).to_owned();
        self.pending.drain(..value_start);
        let quote = if is_string(&self.types(parts)) { "\"" } else { "" };
        arguments_of(parts).extend([if is_first { "{\"" } else { ", \"" }, &escaped(&self.key), "\": ", quote]);
        Some(ParserState::Value(tags))
    }

    fn value(&mut self, tags: ArgumentTags, parts: &mut [Part]) -> Option<ParserState> {
        let ends = [tags.value[1].trim_end(), tags.value[1].trim()];
        let (length, end) = find_mark(&self.pending, ends.into_iter(), self.has_ended);
        let types = self.types(parts);
        let text = match is_string(&types) {
            true => escaped(&self.pending[..length]) + end.map_or("", |_| "\""),
            false => end.map(|_| typed(&self.pending[..length], &types).to_string())?,
        };
        arguments_of(parts).push_str(&text);
        self.pending.drain(..length + end.map_or(0, str::len));
        end.map(|_| ParserState::Key(tags))
    }

    fn after_call(&mut self) -> Option<ParserState> {
        self.skip_space();
        self.follows_mark = true;
        let CallSyntax { close, section, separator, result, body, .. } = self.syntax;
        // Calls in MiniMax's notation and in DSML follow one another without a trigger or a separator.
        let next_call = if let CallBody::Tagged([before, _], _) = *body { before } else { "" };
        let marks =
            [close, section[1], separator, next_call].map(str::trim).into_iter().filter(|mark| !mark.is_empty());
        match find_mark(&self.pending, marks.chain(*result), self.has_ended) {
            (0, None) => None,
            // The model would go on to make up the result.
            (0, mark) if mark == *result => Some(ParserState::Done),
            (0, Some(mark)) if mark == next_call => Some(ParserState::AfterTrigger(mark.len())),
            (0, Some(mark)) => {
                self.skip_mark(mark);
                Some(if mark == separator.trim() { ParserState::AfterTrigger(0) } else { ParserState::AfterCall })
            }
            _ => Some(ParserState::Text),
        }
    }
}
