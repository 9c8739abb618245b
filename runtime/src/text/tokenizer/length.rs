//! Counts the tokens of long texts a piece at a time, since tokenizing takes up to 50 times a text's size in memory.

use super::{TextError, Tokenizer};

/// Up to here, a text is tokenized whole.
const LONG_BYTES: usize = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;

/// A cut between pieces may add a few tokens.
fn pieces(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
        (!piece.is_empty()).then_some(piece)
    })
}

impl Tokenizer {
    /// The tokens of an escaped text. For a long one the number may be slightly high.
    pub(crate) fn count(&self, text: &str) -> Result<usize, TextError> {
        let count = |text| self.encode_escaped(text).map(|tokens| tokens.len());
        if text.len() <= LONG_BYTES { count(text) } else { pieces(text).map(count).sum() }
    }

    /// Refuses long texts as soon as it is plain that they overflow `context`. Those that pass may still do so.
    pub(crate) fn refuse_overflow(&self, texts: &[&str], context: usize) -> Result<(), TextError> {
        let bytes: usize = texts.iter().map(|text| text.len()).sum();
        if bytes <= LONG_BYTES {
            return Ok(());
        }
        let with_margin = context.saturating_add(context / 16);
        let (mut tokens, mut read) = (0, 0);
        for piece in texts.iter().flat_map(|text| pieces(text)) {
            tokens += self.count(piece)?;
            read += piece.len();
            if tokens > with_margin {
                return Err(TextError::TooLong(format!(
                    "the first {read} of its {bytes} bytes have {tokens} tokens, but the context holds {context}"
                )));
            }
        }
        Ok(())
    }
}
