//! Tracks the images of a prompt: their positions, their keys in the prefix caches, and their embeddings once encoded.

use std::sync::Arc;

use offload_backends::ImageSpan;

use crate::{Error, Image, engine::span_cut_at};

/// Set in the key of each row of an image, and in no token.
const IMAGE_BIT: u32 = 1 << 31;

/// The image, or the tile of one, that a span of a prompt shows.
#[derive(Clone, Debug)]
pub(crate) struct ImagePart {
    pub image: Image,
    pub part: usize,
    /// Of the tower, the image and the part together.
    pub digest: [u8; 32],
}

/// The spans of a prompt that hold images, and what each shows.
#[derive(Clone, Debug, Default)]
pub(crate) struct PromptImages {
    pub spans: Vec<ImageSpan>,
    /// For each span.
    parts: Vec<ImagePart>,
}

/// `length`, or less if `keys` have an image there. A few of its keys are too little to tell it from every other.
pub(super) fn before_any_image(keys: &[u32], length: usize) -> usize {
    let is_image = |key: &u32| key & IMAGE_BIT != 0;
    if !keys.get(length).is_some_and(is_image) {
        return length;
    }
    length - keys[..length].iter().rev().take_while(|key| is_image(key)).count()
}

impl PromptImages {
    pub fn push(&mut self, span: ImageSpan, part: ImagePart) {
        self.spans.push(span);
        self.parts.push(part);
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.parts.iter().map(|part| &part.image)
    }

    /// What caches know `tokens` by, if that is not the tokens themselves: each image's rows spell its digest.
    pub fn keys(&self, tokens: &[u32]) -> Option<Vec<u32>> {
        self.spans.first()?;
        let mut keys = tokens.to_vec();
        for (span, part) in self.spans.iter().zip(&self.parts) {
            let words = part.digest.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) | IMAGE_BIT);
            keys[span.positions()].iter_mut().zip(words.cycle()).for_each(|(key, word)| *key = word);
        }
        Some(keys)
    }

    /// The first span that a sequence of this length has yet to read, and that has no rows.
    fn next_unencoded(&self, held: usize) -> Option<usize> {
        self.spans.iter().position(|span| span.positions().end > held && span.values.is_none())
    }

    /// How far a sequence of this length can read.
    pub fn readable_end(&self, held: usize) -> usize {
        self.next_unencoded(held).map_or(usize::MAX, |index| self.spans[index].start.max(held))
    }

    /// `length`, or the end of the span that it would cut.
    pub fn after_any_span(&self, length: usize) -> usize {
        span_cut_at(&self.spans, length).map_or(length, |span| span.end)
    }

    /// Lets go of the rows that a sequence of this length has read. Returns whether there were any.
    pub fn forget_read(&mut self, held: usize) -> bool {
        let mut had_rows = false;
        for span in self.spans.iter_mut().filter(|span| span.positions().end <= held) {
            had_rows |= span.values.is_some();
            span.values = None;
        }
        had_rows
    }

    /// Gives the next span its rows.
    pub fn encode_next(&mut self, held: usize, encode: &mut Encode<'_>) -> Result<(), Error> {
        if let Some(index) = self.next_unencoded(held) {
            let ImagePart { image, part, .. } = &self.parts[index];
            self.spans[index].values = Some(encode(image, *part)?);
        }
        Ok(())
    }
}

/// Runs the vision tower on one part of an image, and returns its embeddings.
pub(super) type Encode<'a> = dyn FnMut(&Image, usize) -> Result<Arc<[f32]>, Error> + 'a;
