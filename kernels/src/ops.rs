//! The parameters of RoPE, attention and activation functions, which are the same for every device.

use crate::{KvFormat, KvShape};

/// Whether a row is prefilled or decoded. This picks its kernels, so its result never depends on its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Phase {
    /// A prompt row: there are many, and arithmetic limits the speed.
    Prefill,
    /// A generated row: there are few, and memory limits the speed.
    Decode,
}

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `(i, i + width / 2)`, as in Hugging Face checkpoints.
    Halves,
    /// `(2i, 2i + 1)`, as in GGUF files whose Q and K rows were permuted.
    Neighbours,
}

/// Rotary position embedding, with any scaling already applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Which values rotate together.
    pub pairing: Pairing,
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine; YaRN's attention factor.
    pub magnitude: f32,
    /// Subtracted from each row's position, stopping at zero. It may be negative.
    pub lag: i32,
    /// For multimodal RoPE, the coordinate that rotates each pair. If this is empty, images count as text does.
    pub axes: Vec<Axis>,
}

/// One of a row's three coordinates in multimodal RoPE. Text has the same number in all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// The same for a whole image.
    Time,
    /// Down an image.
    Row,
    /// Across it.
    Column,
}

impl Rope {
    /// How many values it rotates: the first of each head, which may have more.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// `position` less the lag.
    pub fn lagged(&self, position: u32) -> u32 {
        position.saturating_sub_signed(self.lag)
    }

    /// Writes each pair's scaled cosine at these coordinates, then each pair's scaled sine.
    pub fn angles(&self, coordinates: [u32; 3], out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let axis = self.axes.get(pair).copied().unwrap_or(Axis::Time);
            let (sin, cos) = (coordinates[axis as usize] as f32 * frequency).sin_cos();
            (cosines[pair], sines[pair]) = (cos * self.magnitude, sin * self.magnitude);
        }
    }
}

/// A factor that grows with the position, so that attention stays sharp in a long context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PositionScale {
    /// How fast it grows.
    pub beta: f32,
    /// How many positions share a factor; not zero.
    pub period: u32,
}

impl PositionScale {
    /// `1 + beta * ln(1 + floor(position / period))`.
    pub fn at(self, position: u32) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in a head of the queries or the keys; even, and at most [`Attention::MAX_HEAD_DIM`].
    pub head_dim: usize,
    /// Values in a head of the values or the result; even, and at most `head_dim`.
    pub value_dim: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// How many positions a row sees, its own included, if not all.
    pub window: Option<usize>,
    /// Whether a row sees no later ones. If not, a row of an image also sees that image's later rows.
    pub is_causal: bool,
}

impl Attention {
    /// The largest head that the kernels take.
    pub const MAX_HEAD_DIM: usize = 512;

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        let head_fits = (2..=Attention::MAX_HEAD_DIM).contains(&self.head_dim) && self.head_dim.is_multiple_of(2);
        let value_fits = (2..=self.head_dim).contains(&self.value_dim) && self.value_dim.is_multiple_of(2);
        head_fits && value_fits && self.heads > 0 && self.heads.is_multiple_of(self.kv_heads) && self.window != Some(0)
    }

    /// The shape of this block's cache.
    pub fn kv_shape(&self, format: KvFormat) -> KvShape {
        KvShape { format, heads: self.kv_heads, head_dim: self.head_dim, value_dim: self.value_dim, ratio: 1 }
    }

    /// The first position that a row at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// The shape of multi-head latent attention (MLA): all heads share one cached vector per position.
///
/// A key is a latent followed by a rotated part, and its value is the latent alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    /// Query heads.
    pub heads: usize,
    /// Values in a latent, at most [`Latent::MAX_RANK`].
    pub rank: usize,
    /// Values in the rotated part; even, and at most [`Latent::MAX_ROTARY`].
    pub rotary: usize,
    /// Multiplies each score.
    pub scale: f32,
}

impl Latent {
    /// The largest latent that the kernels take.
    pub const MAX_RANK: usize = 512;
    /// The largest rotated part that the kernels take.
    pub const MAX_ROTARY: usize = 64;

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        let rotary_fits = (2..=Latent::MAX_ROTARY).contains(&self.rotary) && self.rotary.is_multiple_of(2);
        self.heads > 0 && (1..=Latent::MAX_RANK).contains(&self.rank) && rotary_fits
    }

    /// The shape of this block's cache.
    pub fn kv_shape(&self, format: KvFormat) -> KvShape {
        KvShape::entries(format, 1, self.rank + self.rotary, 1)
    }
}

/// The gated activation function of a feed-forward block, such as SwiGLU or GeGLU.
///
/// With `g = min(gate, gate_limit)`, it is
/// `min(g * sigmoid(sharpness * g + cubic * g³), limit) * (up_scale * clamp(up, -limit, limit) + up_offset)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    /// Multiplies the gate in the sigmoid's argument.
    pub sharpness: f32,
    /// Multiplies the gate's cube there.
    pub cubic: f32,
    /// Caps the gate before the sigmoid.
    pub gate_limit: f32,
    /// Caps the gate after the sigmoid, and the magnitude of `up`.
    pub limit: f32,
    /// Multiplies `up`.
    pub up_scale: f32,
    /// Added to `up`.
    pub up_offset: f32,
}

impl Activation {
    /// `silu(gate) * up`.
    pub const SILU: Activation =
        Activation { sharpness: 1.0, cubic: 0.0, gate_limit: f32::MAX, limit: f32::MAX, up_scale: 1.0, up_offset: 0.0 };

    /// `gelu(gate) * up`, in the form `g / 2 * (1 + tanh(u))` with `u = sqrt(2 / π) * (g + 0.044715 * g³)`.
    pub const GELU: Activation = {
        // `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
        let sharpness = std::f64::consts::SQRT_2 * std::f64::consts::FRAC_2_SQRT_PI;
        Activation { sharpness: sharpness as f32, cubic: (0.044715 * sharpness) as f32, ..Activation::SILU }
    };

    /// `gelu(gate)` alone, in the same form.
    pub const PLAIN_GELU: Activation = Activation { up_scale: 0.0, up_offset: 1.0, ..Activation::GELU };

    /// `max(gate, 0) * up`. So sharp a sigmoid is a step for any gate beyond ±1e-13.
    pub const RELU: Activation = Activation { sharpness: 1e15, ..Activation::SILU };
}
