//! The special tokens around an image in a prompt.

use super::ImageLayout;

/// The special tokens that a family puts around and inside an image in a prompt.
#[derive(Clone, Copy, Debug)]
pub struct ImageMarkup {
    /// What the chat template writes for an image.
    pub placeholder: &'static str,
    /// What comes before the rows of the whole image.
    pub open: &'static str,
    /// The token at each position that holds an image embedding.
    pub filler: &'static str,
    /// What comes last.
    pub close: &'static str,
}

impl ImageMarkup {
    /// The text before each part of an image.
    pub fn before_parts(&self, ImageLayout { tiles: [across, down], .. }: ImageLayout) -> Vec<String> {
        let mut texts = Vec::new();
        for row in 1..=down {
            for column in 1..=across {
                let line_end = if column == 1 && row > 1 { "\n" } else { "" };
                texts.push(format!("{line_end}{}<row_{row}_col_{column}>", self.close));
            }
        }
        let last_line_end = if texts.is_empty() { "" } else { "\n\n" };
        texts.push(format!("{last_line_end}{}", self.open));
        texts
    }
}
