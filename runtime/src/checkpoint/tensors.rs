//! The tensors of a checkpoint, under the names that they have in its files.

use std::collections::BTreeMap;

use offload_backends::Extent;
use offload_kernels::Format;

use super::{
    Problem,
    limits::{MAX_DIMENSIONS, MAX_NAME_BYTES, MAX_TENSORS, at_most},
};

/// A tensor in a checkpoint's file. If its format is known, it lies within the file and its rows are whole blocks.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    /// How it is stored, or the name of a type that no kernel reads.
    pub format: Result<Format, String>,
    /// Where it starts.
    pub start: Extent,
}

/// All tensors of a checkpoint, by name.
pub type StoredTensors = BTreeMap<String, StoredTensor>;

pub(super) fn insert(tensors: &mut StoredTensors, name: &str, tensor: StoredTensor) -> Result<(), Problem> {
    at_most("tensor count", tensors.len() + 1, MAX_TENSORS)?;
    at_most("name length", name.len(), MAX_NAME_BYTES)?;
    at_most("dimension count", tensor.shape.len(), MAX_DIMENSIONS)?;
    match tensors.insert(name.to_owned(), tensor) {
        Some(_) => Err(Problem::Invalid(format!("tensor `{name}` is stored twice"))),
        None => Ok(()),
    }
}

impl StoredTensor {
    /// Whether the tensor of this `name` is a setting, whose values go into the graph: RoPE's factors, or the
    /// integers of an n-gram hash.
    pub(crate) fn is_setting(&self, name: &str) -> bool {
        let is_hash_constant = name.contains(".ple_embedding.") && self.format.is_err();
        (name.starts_with("rope_") || is_hash_constant) && self.shape.len() == 1
    }
}
