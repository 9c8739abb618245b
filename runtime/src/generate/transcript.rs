//! An answer's tokens as text, in parts, and how much of that has been handed out.

use super::Piece;
use crate::text::{Parser, Part, PartKind, TextStream, append};

pub(super) struct Transcript {
    stream: TextStream,
    parser: Option<Parser>,
    parts: Vec<Part>,
    /// How many parts have been begun, and how much of the last of them was handed out.
    told: (usize, usize),
    pub thinking_tokens: usize,
}

fn add(parser: &mut Option<Parser>, parts: &mut Vec<Part>, text: &str) {
    match parser {
        Some(parser) => parser.push(text, parts),
        None => append(parts, PartKind::Text, text),
    }
}

impl Transcript {
    pub fn new(stream: TextStream, parser: Option<Parser>) -> Self {
        Transcript { stream, parser, parts: Vec::new(), told: (0, 0), thinking_tokens: 0 }
    }

    /// Returns whether the text has come to its end.
    pub fn push(&mut self, token: u32) -> bool {
        let Transcript { stream, parser, parts, .. } = self;
        match parser.as_ref().and_then(|parser| parser.spelling(token)) {
            Some(mark) => [stream.finish(), mark].into_iter().for_each(|text| add(parser, parts, text)),
            None => add(parser, parts, stream.push(token)),
        }
        self.thinking_tokens += usize::from(parser.as_ref().is_some_and(Parser::is_thinking));
        stream.stopped() || parser.as_ref().is_some_and(Parser::is_done)
    }

    /// Adds what was held back.
    pub fn finish(&mut self, is_whole: bool) {
        add(&mut self.parser, &mut self.parts, self.stream.finish());
        if let Some(parser) = &mut self.parser {
            parser.finish(is_whole && !self.stream.stopped(), &mut self.parts);
        }
    }

    /// Hands out what is new.
    pub fn tell(&mut self, mut on_piece: impl FnMut(Piece<'_>)) {
        let (begun, length) = self.told;
        for (part, Part { kind, text }) in self.parts.iter().enumerate().skip(begun.saturating_sub(1)) {
            let new = if part < begun { &text[length..] } else { text };
            if part >= begun || !new.is_empty() {
                on_piece(Piece { part, kind, text: new });
            }
            self.told = (part + 1, text.len());
        }
    }

    /// The parts, and the stop string that ended them.
    pub fn into_parts(self) -> (Vec<Part>, Option<String>) {
        (self.parts, self.stream.stop().map(str::to_owned))
    }
}
