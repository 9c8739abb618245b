//! Reads the content blocks of a message or of a tool's result into text, with markers for images.

use std::{iter, mem};

use serde_json::Value;

use super::{Field, images};
use crate::server::Failure;

/// A system block that starts with this differs in every request, and would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

/// The text and attachments of the content blocks that have been read so far.
#[derive(Default)]
pub struct MessageContent {
    texts: Vec<String>,
    /// Whether the last of them ends in an image's marker. No line break goes beside one.
    ends_in_image: bool,
    pub attachments: Attachments,
}

/// The blocks of a message that are not text.
#[derive(Default)]
pub struct Attachments {
    /// The markers of the images that were read.
    pub image_markers: Vec<String>,
    /// The error for the first block that cannot be shown.
    pub refusal: Option<Failure>,
}

impl MessageContent {
    /// The text of a string or of a list of blocks.
    pub fn text_of(content: &Field<'_>) -> Result<String, Failure> {
        let mut all = MessageContent::default();
        all.extend(content)?;
        Ok(all.take().unwrap_or_default())
    }

    /// Adds a string or a list of blocks.
    pub fn extend(&mut self, content: &Field<'_>) -> Result<(), Failure> {
        blocks(content)?.try_for_each(|block| self.push(&block))
    }

    /// A block that cannot be shown leaves a note for the model, and one for the log.
    pub fn push(&mut self, block: &Field<'_>) -> Result<(), Failure> {
        if let Some(text) = block.value.as_str() {
            self.push_text(text);
            return Ok(());
        }
        let source = block.get("source");
        match (block.get("type").required_string()?, source.kind()) {
            ("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text", _) => {
                self.push_text(block.get("text").required_string()?);
            }
            ("refusal", _) => self.extend(&block.get("refusal"))?,
            ("tool_reference", _) => self.extend(&block.get("tool_name"))?,
            ("search_result", _) => {
                for part in [block.get("title"), source, block.get("content")] {
                    self.extend(&part)?;
                }
            }
            ("document", "text" | "content") => {
                for part in [block.get("title"), block.get("context"), source.get("data"), source.get("content")] {
                    self.extend(&part)?;
                }
            }
            ("image" | "image_url" | "input_image", _) => self.push_image(block),
            _ => {
                self.leave_out(block, "an attachment", "it is neither text nor an image");
                self.push_text("[An attachment was left out: this model cannot read it.]");
            }
        }
        Ok(())
    }

    fn push_text(&mut self, text: &str) {
        match self.texts.last_mut() {
            Some(last) if self.ends_in_image => last.push_str(text),
            _ => self.texts.push(text.to_owned()),
        }
        self.ends_in_image = false;
    }

    pub fn push_image(&mut self, block: &Field<'_>) {
        match block.add_image() {
            Ok(marker) => {
                let before = self.texts.pop().unwrap_or_default();
                self.texts.push(before + &marker);
                self.ends_in_image = true;
                self.attachments.image_markers.push(marker);
            }
            Err(reason) => {
                self.leave_out(block, &format!("an image: {reason}"), &reason);
                self.push_text(&images::note(&reason));
            }
        }
    }

    fn leave_out(&mut self, block: &Field<'_>, what: &str, reason: &str) {
        block.leave_out(what);
        self.attachments.refusal.get_or_insert_with(|| block.wrong(&format!("cannot be shown: {reason}")));
    }

    /// Takes out the billing header's line, wherever it begins a block.
    pub fn drop_billing_header(&mut self) {
        self.texts.retain_mut(|text| {
            if !text.starts_with(BILLING_HEADER) {
                return true;
            }
            *text = text.split_once('\n').unwrap_or_default().1.to_owned();
            !text.is_empty()
        });
    }

    /// The text of the blocks since the last call, if there were any.
    pub fn take(&mut self) -> Option<String> {
        let texts = mem::take(&mut self.texts);
        (!texts.is_empty()).then(|| texts.join("\n"))
    }
}

/// The blocks of a content. A string is one.
pub fn blocks<'a>(content: &Field<'a>) -> Result<Box<dyn Iterator<Item = Field<'a>> + 'a>, Failure> {
    match content.value {
        Value::String(_) => Ok(Box::new(iter::once(content.clone()))),
        Value::Null | Value::Array(_) => Ok(Box::new(content.items()?)),
        _ => Err(content.wrong("must be a string or a list of blocks")),
    }
}
