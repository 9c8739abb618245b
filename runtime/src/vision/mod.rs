//! Image input: decoding, preprocessing, and planning and running the vision tower.
//!
//! A tower is a program of its own, since all of an image's patches share one batch. It loads with the first image.

mod bf16;
mod encoder;
mod file;
mod intake;
mod markup;
mod pixels;
mod sizing;
mod tower;

pub use encoder::Encoder;
pub use file::{Image, ImageError};
pub use intake::{Intake, MOST_PATCH_SIDE, PixelOrder, Positions};
pub use markup::Markup;
pub use pixels::Pixels;
pub use sizing::{Layout, Sizing};
pub use tower::{Tower, VisionOptions};
