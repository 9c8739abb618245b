//! Image input: decoding, preprocessing, and planning and running the vision tower.
//!
//! A tower is a program of its own, since all of an image's patches share one batch. It loads with the first image.

mod bf16;
mod encoder;
mod file;
mod markup;
mod pixels;
mod planning;
mod preprocessing;
mod sizing;
mod tower;

pub use encoder::ImageEncoder;
pub use file::{Image, ImageError};
pub use markup::ImageMarkup;
pub use pixels::Pixels;
pub use preprocessing::{MAX_PATCH_SIDE, PixelOrder, PositionEmbedding, Preprocessing};
pub use sizing::{ImageLayout, ResizeRule};
pub use tower::{VisionOptions, VisionTower};
