//! Detokenizes an answer for streaming: it splits the text into parts, and holds back what may begin a stop string.

use super::{Piece, TokenLogprob};
use crate::text::{Part, PartKind, ReplyFormat, ReplyParser, StopStrings, TextStream, append};

/// A byte position in one of an answer's parts.
#[derive(Clone, Copy, Default)]
struct TextPosition {
    part: usize,
    byte: usize,
}

/// An answer's text so far, in parts, and how much of it has been streamed.
pub(super) struct Transcript {
    stream: TextStream,
    parser: Option<ReplyParser>,
    /// For a reply that is not taken apart, until its answer has begun: how to tell where that is.
    inline_thinking: Option<ReplyFormat>,
    stops: StopStrings,
    parts: Vec<Part>,
    /// No stop string starts before this.
    settled: TextPosition,
    /// The end of what has been streamed.
    streamed: Option<TextPosition>,
    stop: Option<String>,
    pub thinking_tokens: usize,
}

impl Transcript {
    /// `stops` end the answer's text. They mean nothing in thinking or in a call.
    pub fn new(
        stream: TextStream,
        parser: Option<ReplyParser>,
        inline_thinking: Option<ReplyFormat>,
        stops: StopStrings,
    ) -> Self {
        Transcript {
            inline_thinking: inline_thinking.filter(|_| parser.is_none() && !stops.is_empty()),
            parts: Vec::new(),
            settled: TextPosition::default(),
            streamed: None,
            stop: None,
            thinking_tokens: 0,
            stream,
            parser,
            stops,
        }
    }

    pub fn push(&mut self, token: u32) {
        let Transcript { stream, parser, parts, .. } = self;
        match parser {
            Some(parser) => match parser.spelling(token) {
                Some(spelling) => parser.push_control(spelling, parts),
                None => parser.push(stream.push(token), parts),
            },
            None => append(parts, PartKind::Text, stream.push(token)),
        }
        self.thinking_tokens += usize::from(self.is_thinking());
        self.take_stopping_space();
        self.settle();
    }

    pub fn is_thinking(&self) -> bool {
        self.parser.as_ref().is_some_and(ReplyParser::is_thinking)
    }

    /// Whether a stop string, or the last call that may be made, has ended the text.
    pub fn has_ended(&self) -> bool {
        self.stop.is_some() || self.parser.as_ref().is_some_and(ReplyParser::is_done)
    }

    /// Adds what was held back.
    pub fn finish(&mut self, is_whole: bool) {
        if let (Some(parser), None) = (&mut self.parser, &self.stop) {
            parser.finish(is_whole, &mut self.parts);
            self.settle();
        }
        self.settled = self.end();
    }

    /// Passes on the text that has not been streamed yet.
    pub fn stream_new(&mut self, logprobs: &[TokenLogprob], mut on_piece: impl FnMut(Piece<'_>)) {
        let first = self.streamed.map_or(0, |streamed| streamed.part);
        for (part, Part { kind, text }) in self.parts.iter().enumerate().skip(first) {
            let start = self.streamed.filter(|streamed| streamed.part == part).map(|streamed| streamed.byte);
            let end = if part == self.settled.part { self.settled.byte } else { text.len() };
            let new = &text[start.unwrap_or(0)..end];
            let begins_call = start.is_none() && matches!(kind, PartKind::Call(_));
            if begins_call || !new.is_empty() {
                on_piece(Piece { part, kind, text: new, logprobs });
                self.streamed = Some(TextPosition { part, byte: end });
            }
        }
    }

    /// The parts, and the stop string that ended them.
    pub fn into_parts(mut self) -> (Vec<Part>, Option<String>) {
        self.cut(self.settled);
        (self.parts, self.stop)
    }

    fn end(&self) -> TextPosition {
        TextPosition {
            part: self.parts.len().saturating_sub(1),
            byte: self.parts.last().map_or(0, |last| last.text.len()),
        }
    }

    fn cut(&mut self, place: TextPosition) {
        self.parts.truncate(place.part + 1);
        if let Some(part) = self.parts.get_mut(place.part) {
            part.text.truncate(place.byte);
        }
        self.parts.pop_if(|last| last.kind == PartKind::Text && last.text.is_empty());
        self.settled = self.end();
    }

    /// The parser holds white space back in case a mark follows, but a stop string that ends in it cannot wait.
    fn take_stopping_space(&mut self) {
        let Some(parser) = self.parser.as_ref().filter(|_| !self.stops.is_empty()) else { return };
        let space = parser.held_space();
        let text = self.parts.get(self.settled.part).filter(|part| part.kind == PartKind::Text);
        let unsettled = text.map_or("", |part| &part.text[self.settled.byte..]);
        if !space.is_empty() && self.stops.find(&[unsettled, space].concat()).is_some() {
            append(&mut self.parts, PartKind::Text, space);
        }
    }

    /// Searches the new text for a stop string, and ends the parts before it.
    fn settle(&mut self) {
        if let (Some(format), Some(reply)) = (&self.inline_thinking, self.parts.first()) {
            let Some(start) = format.answer_start(&reply.text) else {
                self.settled = self.end();
                return;
            };
            self.settled.byte = self.settled.byte.max(start);
            self.inline_thinking = None;
        }
        for part in self.settled.part..self.parts.len() {
            let Part { kind, text } = &self.parts[part];
            let from = if part == self.settled.part { self.settled.byte } else { 0 };
            if *kind != PartKind::Text {
                self.settled = TextPosition { part, byte: text.len() };
            } else if let Some((start, stop)) = self.stops.find(&text[from..]) {
                self.stop = Some(stop.to_owned());
                return self.cut(TextPosition { part, byte: from + start });
            } else {
                self.settled = TextPosition { part, byte: from + self.stops.settled(&text[from..]) };
            }
        }
    }
}
