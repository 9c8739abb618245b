//! Images, on the models and files that `tools/scripts/make_vision_fixtures.py` writes.

mod command;
mod files;
mod plans;
mod prompts;
mod towers;

use std::{collections::BTreeMap, fs, io::Cursor, path::PathBuf};

use offload::{Checkpoint, Image, Model, VisionOptions, internals::Pixels};
use safetensors::SafeTensors;

use crate::support::fixtures;

const MODELS: [&str; 6] = ["qwen3_vl", "qwen3_5_moe", "qwen4_exp", "gemma4-small", "gemma4-large", "smolvlm"];
const PICTURES: [&str; 2] = ["wide.png", "tall.png"];

pub fn path(name: &str) -> PathBuf {
    fixtures::path("vision").join(name)
}

fn image(name: &str) -> Image {
    Image::open(&path(name)).unwrap()
}

fn open(name: &str) -> Model {
    let options = VisionOptions { is_required: true, ..VisionOptions::default() };
    Model::with_vision(Checkpoint::open(&path(name)).unwrap(), &options).unwrap()
}

/// A PNG file of one shade of grey.
pub fn plain_png([width, height]: [u32; 2], shade: u8) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image::GrayImage::from_pixel(width, height, [shade].into()).write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

/// The tensors of a file from transformers, each with its shape.
struct ReferenceTensors(BTreeMap<String, (Vec<usize>, Vec<u8>)>);

impl ReferenceTensors {
    fn read(name: &str) -> ReferenceTensors {
        let bytes = fs::read(path(name)).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        ReferenceTensors(
            tensors.map(|(name, tensor)| (name, (tensor.shape().to_vec(), tensor.data().to_vec()))).collect(),
        )
    }

    fn of_model(model: &str) -> ReferenceTensors {
        ReferenceTensors::read(&format!("{model}.logits.safetensors"))
    }

    fn values<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.0[name].1)
    }

    fn pixels(&self, name: &str) -> Option<Pixels> {
        self.0.get(name).map(|(shape, bytes)| Pixels { size: [shape[1], shape[0]], bytes: bytes.clone() })
    }

    /// The parts of both pictures, as the image processor has resized them.
    fn parts(&self) -> Vec<Pixels> {
        (0..).map_while(|index| self.pixels(&format!("part{index}"))).collect()
    }
}

/// The largest difference of two pictures of one size.
fn difference(ours: &Pixels, theirs: &Pixels) -> u8 {
    assert_eq!(ours.size, theirs.size);
    ours.bytes.iter().zip(&theirs.bytes).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}
