//! Replaces the image markers in a rendered chat template with the model's image tokens.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
};

use offload_backends::ImageSpan;
use sha2::{Digest, Sha256};

use super::prompt_images::{ImagePart, PromptImages};
use crate::{
    Error, Image, ImageError,
    text::{Tokenizer, split_at_marker},
    vision::VisionTower,
};

/// So many images are remembered to be sound. A conversation sends its own again with every turn.
const REMEMBERED: usize = 1024;

/// Tokenizes prompts that have images, for one vision tower.
pub(super) struct ImagePrompter {
    tower: Arc<VisionTower>,
    /// The token of an image's rows.
    filler: u32,
    /// The digests of the latest images that have been decoded.
    sound: Mutex<VecDeque<[u8; 32]>>,
}

impl ImagePrompter {
    pub fn new(tower: Arc<VisionTower>, tokenizer: &Tokenizer) -> Result<ImagePrompter, Error> {
        let name = tower.markup.filler;
        match tokenizer.encode_bare(name)?[..] {
            [filler] => Ok(ImagePrompter { tower, filler, sound: Mutex::default() }),
            _ => Err(Error::UnusedTower(format!("the tokenizer has no token `{name}`"))),
        }
    }

    /// The tokens of a template's output, with the markers of `images` made into those images.
    pub fn lay_out(
        &self,
        mut text: &str,
        images: &[Image],
        encode: impl Fn(&str) -> Result<Vec<u32>, Error>,
    ) -> Result<(Vec<u32>, PromptImages), Error> {
        let VisionTower { preprocessing, markup, identity, .. } = &*self.tower;
        let markers = Vec::from_iter(images.iter().map(Image::marker));
        let (mut tokens, mut shown) = (Vec::new(), PromptImages::default());
        // The text since the last image, which is encoded in one piece.
        let mut pending = String::new();
        let mut count = 0;
        while let Some([before, marker, after]) = split_at_marker(text) {
            text = after;
            let Some(image) = markers.iter().position(|own| own == marker).map(|index| &images[index]) else {
                pending.extend([before, marker]);
                continue;
            };
            count += 1;
            if count > Image::MAX_PER_PROMPT {
                return Err(image.error(ImageError::TooMany));
            }
            pending += before.strip_suffix(markup.placeholder).unwrap_or(before);
            let layout = preprocessing.layout(image.size()).map_err(|problem| image.error(problem))?;
            for (part, opening) in markup.before_parts(layout).into_iter().enumerate() {
                tokens.extend(encode(&(std::mem::take(&mut pending) + &opening))?);
                let span = ImageSpan { start: tokens.len(), grid: preprocessing.tokens(layout.part), values: None };
                tokens.resize(span.positions().end, self.filler);
                let digest =
                    Sha256::new().chain_update(identity).chain_update(image.digest()).chain_update(part.to_le_bytes());
                shown.push(span, ImagePart { image: image.clone(), part, digest: digest.finalize().into() });
            }
            pending += markup.close;
        }
        tokens.extend(encode(&(pending + text))?);
        Ok((tokens, shown))
    }

    /// Decodes each image that is new, to find any damage now. The lock keeps that to one image's memory.
    pub fn check(&self, shown: &PromptImages) -> Result<(), Error> {
        for image in shown.images() {
            let mut sound = self.sound.lock().unwrap_or_else(PoisonError::into_inner);
            if !sound.contains(&image.digest()) {
                image.decode()?;
                sound.truncate(REMEMBERED);
                sound.push_front(image.digest());
            }
        }
        Ok(())
    }
}
