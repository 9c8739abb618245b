//! The matmul kernels for quantized weights on AVX-512 with VBMI: Zen 4, Ice Lake and their successors.
//!
//! There one step takes any bytes from two vectors. So each lane can be given a whole group of 32 weights, whose
//! products add up in that lane and are scaled once, and a codebook can be looked up in registers.
//!
//! A format says how to unpack one group, and need not know where its lane came from. For generated rows, a vector
//! holds sixteen groups of one row of weights, which keeps the reads sequential. For prompts it holds one group of
//! sixteen rows, which needs no sums across lanes.

mod codebooks;
mod fields;
mod formats;
pub(crate) mod panel;
mod read_order;
pub(crate) mod record;
pub(crate) mod stream;
mod tile;

/// An array with `$value` for each `$index`. Unlike a loop or a closure, it is certain to be unrolled and inlined.
macro_rules! array {
    ($index:ident in 0..2 => $value:expr) => { array!($index in [0, 1] => $value) };
    ($index:ident in 0..4 => $value:expr) => { array!($index in [0, 1, 2, 3] => $value) };
    ($index:ident in 0..8 => $value:expr) => { array!($index in [0, 1, 2, 3, 4, 5, 6, 7] => $value) };
    ($index:ident in [$($each:literal),*] => $value:expr) => { [$({ let $index: usize = $each; $value }),*] };
}
use array;
