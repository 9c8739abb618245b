//! Products for AVX2 without VNNI, where the general loops leave too much speed unused.
//!
//! There bytes multiply into 16-bit sums, which must be widened before they overflow. How that is done decides the
//! speed, and it differs from format to format. So these kernels are written in the instructions themselves.

mod eight_rows;
mod k_blocks;
pub(crate) mod k_panel;
pub(crate) mod k_stream;
pub(crate) mod shifted;
pub(crate) mod words;

use super::simd::Avx2;

type S = Avx2<false>;
