//! The parameters of each operation, the same for every device.

use bytemuck::{Pod, Zeroable};

use crate::{KvFormat, KvShape};

/// Where a row comes from. This picks its kernels, so its result never depends on its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// A prompt row: there are many, and arithmetic limits the speed.
    Prefill,
    /// A generated row: there are few, and memory limits the speed.
    Decode,
}

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `(i, i + head_dim / 2)`, as in Hugging Face checkpoints.
    Halves,
    /// `(2i, 2i + 1)`, as in GGUF files whose Q and K rows were permuted.
    Neighbours,
}

/// Rotary position embedding, with any scaling already applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Which values rotate together.
    pub pairing: Pairing,
    /// Radians per position, for each of a head's `head_dim / 2` pairs.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine; YaRN's attention factor.
    pub magnitude: f32,
}

impl Rope {
    /// Writes each pair's scaled cosine at `position`, then each pair's scaled sine.
    pub fn angles(&self, position: u32, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (*cosine, *sine) = (cos * self.magnitude, sin * self.magnitude);
        }
    }
}

/// Causal attention with grouped queries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values per head; even, and at most [`Attention::MAX_HEAD_DIM`].
    pub head_dim: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// How many positions a row sees, its own included, if not all.
    pub window: Option<usize>,
}

impl Attention {
    /// The largest head that the kernels take.
    pub const MAX_HEAD_DIM: usize = 256;

    /// The shape of this block's cache.
    pub fn kv_shape(&self, format: KvFormat) -> KvShape {
        KvShape { format, heads: self.kv_heads, head_dim: self.head_dim }
    }

    /// The first position that a row at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// A softmax over all experts, of which the most probable are used. Ties go to the lower index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    /// Experts to choose from.
    pub experts: usize,
    /// Experts chosen per row.
    pub used: usize,
    /// Whether the chosen weights are rescaled to add up to one.
    pub normalize: bool,
}

/// One expert chosen for one row. A row of routing holds `used` of these, most probable first.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    /// The expert's index, or [`Choice::ELSEWHERE`].
    pub expert: u32,
    /// Multiplies the expert's output.
    pub weight: f32,
}

impl Choice {
    /// Stands for an expert that another device runs.
    pub const ELSEWHERE: u32 = u32::MAX;
}
