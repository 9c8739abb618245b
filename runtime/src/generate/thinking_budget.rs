//! Ends a model's thinking when it has used up its budget of tokens.

use super::transcript::Transcript;
use crate::text::{ReplyFormat, ReplyParser, StopStrings, TextError, TextStream, Tokenizer};

/// Counts an answer's thinking tokens, and forces the closing tag when there are enough.
pub(super) struct ThinkingBudget {
    /// Its own, since the answer's may not take thinking apart.
    transcript: Transcript,
    most_tokens: usize,
    closing: Vec<u32>,
    /// How many of those have been forced.
    forced: usize,
}

impl ThinkingBudget {
    /// `None` for a model that does not think.
    pub fn new(tokenizer: &Tokenizer, format: &ReplyFormat, most_tokens: usize) -> Result<Option<Self>, TextError> {
        let Some(mark) = format.end_of_thinking() else { return Ok(None) };
        let (stream, parser) = (TextStream::new(tokenizer, &[])?, ReplyParser::new(format.clone()));
        let transcript = Transcript::new(stream, Some(parser), None, StopStrings::default());
        Ok(Some(ThinkingBudget { transcript, most_tokens, closing: tokenizer.encode_bare(mark)?, forced: 0 }))
    }

    /// The token that must come next, if one must.
    pub fn next_token(&mut self) -> Option<u32> {
        let is_spent = self.transcript.is_thinking() && self.transcript.thinking_tokens >= self.most_tokens;
        let token = self.closing.get(self.forced).copied().filter(|_| is_spent || self.forced > 0)?;
        self.forced = (self.forced + 1) % self.closing.len();
        Some(token)
    }

    /// Follows each token of the answer, forced or not.
    pub fn push(&mut self, token: u32) {
        self.transcript.push(token);
    }
}
