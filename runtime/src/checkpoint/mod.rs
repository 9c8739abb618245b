//! Reads model files in place: GGUF files and Hugging Face folders.

mod error;
mod file;
pub mod gguf;
mod tensors;

pub use error::{CheckpointError, Problem};
pub use file::read_text;
pub use tensors::{StoredTensor, StoredTensors};
