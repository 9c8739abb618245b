//! The weight formats: GGUF's tensor types and offload's own, with their block sizes.

pub mod encode;
pub mod rotation;
mod weight;

use std::fmt;

pub use weight::Weight;

macro_rules! formats {
    ($($name:ident = $gguf_id:literal, $weights:literal weights in $bytes:literal bytes;)*) => {
        /// A weight format, such as F16 or Q4_K. Rows are runs of blocks, laid out as GGUF defines them.
        ///
        /// The `W` formats are offload's own. A row is an `f32` scale and then signed codes; of two nibbles, the low
        /// one comes first. `W4` and `W8` hold rows after the [`rotation`](crate::rotation), the plain ones as they are.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Format {
            $(#[doc = concat!($weights, " weights in ", $bytes, " bytes.")] $name,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Format] = &[$(Format::$name),*];

            /// The name that GGUF and users know it by.
            pub const fn name(self) -> &'static str {
                match self { $(Format::$name => stringify!($name),)* }
            }

            /// Its tensor type in a GGUF file.
            pub const fn gguf_id(self) -> u32 {
                match self { $(Format::$name => $gguf_id,)* }
            }

            /// Weights per block: a power of two.
            pub const fn block_weights(self) -> usize {
                match self { $(Format::$name => $weights,)* }
            }

            /// Bytes per block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$name => $bytes,)* }
            }
        }
    };
}

formats! {
    F32 = 0, 1 weights in 4 bytes;
    F16 = 1, 1 weights in 2 bytes;
    BF16 = 30, 1 weights in 2 bytes;
    Q8_0 = 8, 32 weights in 34 bytes;
    Q4_0 = 2, 32 weights in 18 bytes;
    Q4_1 = 3, 32 weights in 20 bytes;
    Q5_0 = 6, 32 weights in 22 bytes;
    Q5_1 = 7, 32 weights in 24 bytes;
    Q2_K = 10, 256 weights in 84 bytes;
    Q3_K = 11, 256 weights in 110 bytes;
    Q4_K = 12, 256 weights in 144 bytes;
    Q5_K = 13, 256 weights in 176 bytes;
    Q6_K = 14, 256 weights in 210 bytes;
    IQ4_NL = 20, 32 weights in 18 bytes;
    IQ4_XS = 23, 256 weights in 136 bytes;
    IQ1_S = 19, 256 weights in 50 bytes;
    IQ1_M = 29, 256 weights in 56 bytes;
    IQ2_XXS = 16, 256 weights in 66 bytes;
    IQ2_XS = 17, 256 weights in 74 bytes;
    IQ2_S = 22, 256 weights in 82 bytes;
    IQ3_XXS = 18, 256 weights in 98 bytes;
    IQ3_S = 21, 256 weights in 110 bytes;
    Q1_0 = 41, 128 weights in 18 bytes;
    Q2_0 = 42, 64 weights in 18 bytes;
    TQ1_0 = 34, 256 weights in 54 bytes;
    TQ2_0 = 35, 256 weights in 66 bytes;
    MXFP4 = 39, 32 weights in 17 bytes;
    NVFP4 = 40, 64 weights in 36 bytes;
    F8_E4M3 = 43, 1 weights in 1 bytes;
    W4 = 1004, 32 weights in 16 bytes;
    W8 = 1008, 32 weights in 32 bytes;
    W4Plain = 1104, 32 weights in 16 bytes;
    W8Plain = 1108, 32 weights in 32 bytes;
}

impl Format {
    /// What the sixteen codes of IQ4_NL and IQ4_XS stand for, as ggml defines them.
    pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// Twice what the sixteen codes of MXFP4 and NVFP4 stand for.
    pub const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
    /// The size of the scale that starts a row of a `W` format.
    pub const ROW_SCALE_BYTES: usize = size_of::<f32>();

    /// The format with this GGUF tensor type.
    pub fn from_gguf_id(id: u32) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.gguf_id() == id)
    }

    /// Whether weights are scaled integers, which multiply 8-bit activations.
    pub const fn is_integer(self) -> bool {
        self.block_weights() > 1
    }

    /// Whether one scale starts each row. An input row then has one scale too, and sums are exact integers.
    pub const fn has_row_scale(self) -> bool {
        matches!(self, Format::W4 | Format::W8 | Format::W4Plain | Format::W8Plain)
    }

    /// Whether weights are integers with a scale for every few.
    pub const fn has_groups(self) -> bool {
        self.is_integer() && !self.has_row_scale()
    }

    /// Whether rows are stored rotated, so that inputs must be rotated too.
    pub const fn is_rotated(self) -> bool {
        matches!(self, Format::W4 | Format::W8)
    }

    /// The size of a row of `columns` weights, which must be whole blocks.
    #[inline]
    pub const fn row_bytes(self, columns: usize) -> usize {
        let blocks = (columns >> self.block_weights().trailing_zeros()).saturating_mul(self.block_bytes());
        blocks.saturating_add(if self.has_row_scale() { Format::ROW_SCALE_BYTES } else { 0 })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
