//! Reads and decodes PNG, JPEG, WebP and GIF files.

use std::{fmt, io::Cursor, path::Path, sync::Arc};

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, metadata::Orientation};
use sha2::{Digest, Sha256};

use super::Pixels;
use crate::{Error, checkpoint::read_bytes, text::image_marker};

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// An error in reading an image, or in giving it to a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    /// The file is of another kind.
    #[error("this is not a PNG, JPEG, WebP or GIF file")]
    Foreign,
    /// The file is a photo in the format that phones prefer.
    #[error("this is a HEIC or AVIF file; save it as JPEG or PNG")]
    Heif,
    /// The file cannot be decoded.
    #[error("the file is damaged or cut off ({0})")]
    Damaged(String),
    /// Its header states more than [`Image::MAX_PIXELS`], or a side above [`Image::MAX_SIDE`].
    #[error(
        "the image is too large; it may have {} pixels, such as 8192 by 8192, and {} on a side",
        Image::MAX_PIXELS,
        Image::MAX_SIDE
    )]
    TooLarge,
    /// The model's tower takes no such shape.
    #[error("the image is more than {0} times as long as it is wide")]
    TooNarrow(usize),
    /// A prompt has more than [`Image::MAX_PER_PROMPT`].
    #[error("a prompt may have at most {} images", Image::MAX_PER_PROMPT)]
    TooMany,
    /// The model cannot take images, for this reason.
    #[error("{0}")]
    Unseen(String),
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::Limits(_) => ImageError::TooLarge,
            other => ImageError::Damaged(other.to_string().trim_end().to_owned()),
        }
    }
}

/// A PNG, JPEG, WebP or GIF file, of which only the header has been read. A clone shares the bytes.
#[derive(Clone)]
pub struct Image {
    name: Arc<str>,
    bytes: Arc<[u8]>,
    format: ImageFormat,
    digest: [u8; 32],
    /// The width and the height, once it is upright.
    size: [usize; 2],
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Image").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Image) -> bool {
        self.digest == other.digest
    }
}

impl Image {
    /// The most pixels of an image.
    pub const MAX_PIXELS: u64 = 8192 * 8192;
    /// The most pixels on a side, as in JPEG. Resizing widens an image at its full height.
    pub const MAX_SIDE: u32 = 65_535;
    /// The most images of a prompt.
    pub const MAX_PER_PROMPT: usize = 100;

    /// Reads a file.
    pub fn open(path: &Path) -> Result<Image, Error> {
        Image::new(&path.display().to_string(), read_bytes(path)?)
    }

    /// Takes a file's bytes. Errors call it by this `name`.
    pub fn new(name: &str, bytes: Vec<u8>) -> Result<Image, Error> {
        let (format, size) = read_header(&bytes).map_err(|problem| Error::Image { name: name.to_owned(), problem })?;
        Ok(Image { name: name.into(), digest: Sha256::digest(&bytes).into(), bytes: bytes.into(), format, size })
    }

    /// The file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What errors call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text that stands for it in a turn of a [`Conversation`](crate::text::Conversation) that has it.
    pub fn marker(&self) -> String {
        image_marker(&self.digest)
    }

    pub(crate) fn digest(&self) -> [u8; 32] {
        self.digest
    }

    pub(crate) fn size(&self) -> [usize; 2] {
        self.size
    }

    pub(crate) fn error(&self, problem: ImageError) -> Error {
        Error::Image { name: self.name.to_string(), problem }
    }

    /// Its first frame, upright, and on white where it is transparent.
    #[doc(hidden)]
    pub fn decode(&self) -> Result<Pixels, Error> {
        let decode = || {
            let mut decoder = ImageReader::with_format(Cursor::new(&*self.bytes), self.format).into_decoder()?;
            let orientation = orientation_of(&mut decoder);
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            Ok::<_, ImageError>(image)
        };
        let image = decode().map_err(|problem| self.error(problem))?;
        let bytes =
            if image.color().has_alpha() { on_white(&image.into_rgba8()) } else { image.into_rgb8().into_raw() };
        Ok(Pixels { size: self.size, bytes })
    }
}

/// Viewers show a photo whose EXIF data are damaged as it is stored.
fn orientation_of(decoder: &mut impl ImageDecoder) -> Orientation {
    decoder.orientation().unwrap_or(Orientation::NoTransforms)
}

fn read_header(bytes: &[u8]) -> Result<(ImageFormat, [usize; 2]), ImageError> {
    let Some(format) = image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format)) else {
        let is_heif = [b"ftyphei", b"ftypmif", b"ftypavi"].iter().any(|brand| bytes.get(4..11) == Some(*brand));
        return Err(if is_heif { ImageError::Heif } else { ImageError::Foreign });
    };
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > Image::MAX_PIXELS || width.max(height) > Image::MAX_SIDE {
        return Err(ImageError::TooLarge);
    }
    if width == 0 || height == 0 {
        return Err(ImageError::Damaged("it has no pixels".into()));
    }
    let is_complete = match format {
        ImageFormat::Jpeg => jpeg_ends(bytes),
        ImageFormat::WebP => webp_ends(bytes),
        _ => true,
    };
    if !is_complete {
        return Err(ImageError::Damaged("it ends too soon".into()));
    }
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let is_on_its_side = matches!(orientation_of(&mut decoder), Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok((format, if is_on_its_side { [height, width] } else { [width, height] }.map(|side| side as usize)))
}

/// Whether a JPEG file has its end marker. The decoder would paint what is missing grey, and say nothing.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const END: u8 = 0xd9;
    let mut rest = bytes;
    while let Some(start) = rest.iter().position(|&byte| byte == 0xff) {
        rest = match rest[start + 1..] {
            [END, ..] => return true,
            // A segment is passed over by its length, since it may hold a thumbnail with an end of its own.
            [0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                rest.get(start + 2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            _ => &rest[start + 1..],
        };
    }
    false
}

/// Whether a WebP file is as long as it says. Its orientation comes last.
fn webp_ends(bytes: &[u8]) -> bool {
    bytes[4..].split_first_chunk().is_some_and(|(length, rest)| u32::from_le_bytes(*length) as usize <= rest.len())
}

fn on_white(rgba: &[u8]) -> Vec<u8> {
    let blend = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
    rgba.as_chunks()
        .0
        .iter()
        .flat_map(|&[red, green, blue, alpha]| [red, green, blue].map(|value| blend(value, alpha)))
        .collect()
}
