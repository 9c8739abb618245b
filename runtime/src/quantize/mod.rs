//! Quantizes a model's weights: in memory as it loads, or into a file.
//!
//! Both work on the graph's tensors, so they know no family, and both write the same bytes.

mod file_type;
mod predict;
mod recipe;
mod save;

use std::{fmt, io, str::FromStr};

use bytesize::ByteSize;
pub use file_type::FileType;
pub use offload_kernels::encode::Planes;
pub(crate) use predict::predict_formats;
pub(crate) use recipe::{QuantizationRecipe, in_memory, matrices};
pub use save::{Saved, Step, save};

/// Gemma 4 makes a part of every layer's embedding with this matrix, so its errors reach all layers.
const EMBEDDING_PROJECTION: &str = "per_layer_model_proj.weight";

/// The target format of a model's matrices. Routers, norms and biases are never quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// 4 bits with a scale per row in feed-forward blocks and experts, and `w8` elsewhere.
    W4,
    /// 8 bits with a scale per row.
    W8,
    /// GGUF's Q8_0.
    Q8_0,
    /// GGUF's Q4_0, with the embedding and the head in Q8_0.
    Q4_0,
    /// A sign and this many planes of magnitude, within [`Planes::COUNTS`]. The embedding and the head stay.
    Unary(u8),
    /// One of llama.cpp's mixes. A model in it can be planned, but neither run nor saved.
    Planned(FileType),
}

impl Quantization {
    /// Fails unless offload can convert weights to it.
    pub fn check_convertible(self) -> Result<(), QuantizeError> {
        match self {
            Quantization::Planned(file_type) => Err(QuantizeError::OnlyPlanned(file_type)),
            Quantization::Unary(planes) if !Planes::COUNTS.contains(&planes) => {
                Err(QuantizeError::Type(self.to_string()))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Quantization::W4 => formatter.write_str("w4"),
            Quantization::W8 => formatter.write_str("w8"),
            Quantization::Q8_0 => formatter.write_str("q8_0"),
            Quantization::Q4_0 => formatter.write_str("q4_0"),
            Quantization::Unary(planes) => write!(formatter, "unary:{planes}"),
            Quantization::Planned(file_type) => formatter.write_str(&file_type.name().to_ascii_lowercase()),
        }
    }
}

impl FromStr for Quantization {
    type Err = QuantizeError;

    fn from_str(text: &str) -> Result<Self, QuantizeError> {
        let fixed = [Quantization::W4, Quantization::W8, Quantization::Q8_0, Quantization::Q4_0];
        let mut all = fixed.into_iter().chain(Planes::COUNTS.map(Quantization::Unary));
        let own = all.find(|each| each.to_string().eq_ignore_ascii_case(text));
        let planned = FileType::named(text).map(Quantization::Planned);
        own.or(planned).ok_or_else(|| QuantizeError::Type(text.to_owned()))
    }
}

/// An error in quantizing a model.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum QuantizeError {
    #[error(
        "`{0}` is not one of w4, w8, q8_0, q4_0 and unary:PLANES, with 1 to 127 planes; `plan` also takes the types of GGUF files: {types}",
        types = Vec::from_iter(FileType::ALL.iter().map(|&each| Quantization::Planned(each).to_string())).join(", ")
    )]
    Type(String),
    #[error(
        "offload can plan for {name} but cannot convert to it; use a GGUF file of that type, as in `org/name-GGUF:{name}` or from llama.cpp's llama-quantize, or convert to q4_0, q8_0, w4 or w8",
        name = .0.name()
    )]
    OnlyPlanned(FileType),
    #[error("tensor `{0}` has a weight that is not a number, or is too large to quantize")]
    NotFinite(String),
    #[error("a model can be quantized once, before any planes are set")]
    AlreadyChanged,
    #[error("the planes for `{tensor}` were refused: {problem}")]
    Planes { tensor: String, problem: &'static str },
    #[error(
        "weights that are converted at load must stay in RAM, but of these {}, the budget of {} or --place leaves some on disk",
        ByteSize(*bytes), ByteSize(*budget_bytes)
    )]
    TooLargeForRam { bytes: u64, budget_bytes: u64 },
    #[error("the memory for the converted weights could not be had: {0}")]
    Memory(io::Error),
    #[error("the output is the model itself; name another file")]
    OntoItself,
    #[error("a model is not written in order, so the output cannot be a pipe or a device; name a file")]
    NotAFile,
}
