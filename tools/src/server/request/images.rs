//! The images in a request. They come as inline data only, and no URL or path in a request is ever opened.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use offload::{
    Error, Image, ImageError, Prompter,
    text::{Conversation, Turn},
};

use super::Field;
use crate::output;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const NOT_INLINE: &str = "the server takes images only as base64 data, and never fetches a URL or opens a path";

/// The images that have been read from a request so far.
#[derive(Clone, Default)]
pub struct RequestImages {
    pub read: Vec<Image>,
    /// The path of the first one past [`Image::MAX_PER_PROMPT`]. From there on, none is read.
    pub excess: Option<String>,
}

/// What the model reads in place of an image.
pub fn note(reason: &str) -> String {
    format!("[An image was left out: {reason}.]")
}

/// The file in a block of any protocol, or in a bare string.
fn file_in(block: &Field<'_>) -> Result<Vec<u8>, &'static str> {
    let url = block.get("image_url").get("url").or(block.get("image_url"));
    let text = block.get("source").get("data").or(url).or(block.clone());
    let text = text.value.as_str().ok_or(NOT_INLINE)?;
    let (data, failure) = match text.strip_prefix("data:") {
        Some(rest) => (rest.split_once(";base64,").ok_or(NOT_INLINE)?.1, "its data are not base64"),
        None => (text, NOT_INLINE),
    };
    // Some encoders break their lines.
    BASE64.decode(data.split_ascii_whitespace().collect::<String>()).map_err(|_| failure)
}

impl RequestImages {
    /// Returns the marker of the block's image, or else why it cannot be shown.
    pub fn add(&mut self, block: &Field<'_>) -> Result<String, String> {
        if self.read.len() == Image::MAX_PER_PROMPT {
            self.excess.get_or_insert_with(|| block.path.clone());
            return Err(ImageError::TooMany.to_string());
        }
        let image = Image::new(&block.path, file_in(block)?).map_err(|error| match error {
            Error::Image { problem, .. } => problem.to_string(),
            other => other.to_string(),
        })?;
        let marker = image.marker();
        // An error should name the latest place of an image that has several.
        self.read.insert(0, image);
        Ok(marker)
    }
}

/// The checks on a request's images that must wait until its model is known.
#[derive(Default)]
pub struct ImageChecks {
    /// See [`RequestImages::excess`].
    pub excess: Option<String>,
    /// The images that may not be left out. See [`super::ChatHistory::take_required_attachments`].
    pub required_markers: Vec<String>,
}

impl ImageChecks {
    /// Calls `encode` on the conversation. An image that the model cannot be shown is left out, unless required.
    pub fn encode<T>(
        &self,
        conversation: &mut Conversation,
        prompter: &Prompter,
        encode: fn(&Prompter, &Conversation) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let is_optional = |image: &Image| !self.required_markers.contains(&image.marker());
        if prompter.why_no_images().is_some() {
            for image in conversation.images.clone().into_iter().filter(is_optional) {
                leave_out(conversation, &image, "this model reads only text");
            }
        } else if let Some(path) = &self.excess {
            return Err(Error::Image { name: path.clone(), problem: ImageError::TooMany });
        }
        loop {
            let outcome = encode(prompter, conversation);
            let Err(Error::Image { name, problem }) = &outcome else { return outcome };
            let at_fault = conversation.images.iter().find(|image| image.name() == name).cloned();
            let Some(image) = at_fault.filter(is_optional) else { return outcome };
            leave_out(conversation, &image, &problem.to_string());
        }
    }
}

/// Puts a note for the model in an image's place, and logs that.
fn leave_out(conversation: &mut Conversation, image: &Image, reason: &str) {
    let marker = image.marker();
    let replace = |text: &mut String| *text = text.replace(&marker, &note(reason));
    for turn in &mut conversation.turns {
        match turn {
            Turn::System(text) | Turn::User(text) | Turn::Result { text, .. } => replace(text),
            Turn::Assistant(said) => [&mut said.text, &mut said.thinking].into_iter().for_each(replace),
        }
    }
    conversation.images.retain(|other| other != image);
    output::note(format_args!("left out of a request: `{}` (an image: {reason})", image.name()));
}
