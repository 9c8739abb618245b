//! The GPU kernels, each defined once and implemented twice: in CUDA C and in WGSL.
//!
//! A [`Kernel`] says what is computed and where its operands lie. How many launches that takes, and their
//! geometry, is left to each API. These rules hold for all of them:
//!
//! - Values are dense rows of `f32`; tables are `u32`.
//! - Weights lie exactly as in their file. So a row of a matrix may start on any byte.
//! - Every number in a kernel is fixed when it is recorded. What changes from token to token is in a table.
//! - A slice that a kernel writes overlaps none of its other slices, but may share their buffer. Only weights,
//!   biases and norm weights are sure to lie in buffers that no kernel writes.
//! - Scratch and outputs hold anything beforehand, NaN included. So do the unwritten places of a KV cache.
//! - A row's result depends on its phase and its own inputs, never on the other rows, apart from rounding.

mod codebooks;
mod contract;
mod matrix;
mod memory;
pub mod wgsl;

pub use codebooks::{codebook_offset, codebooks, codebooks_bytes};
pub use contract::*;
pub use matrix::{InputQuantization, Matrix, stored_bytes};
pub use memory::{
    ABSENT, Buffer, MAX_EXPERTS, QUANTIZED_GROUP, SLICE_ALIGNMENT, Slice, attention_splits, delta_scratch_bytes,
    groups_bytes, latent_partials_bytes, partials_bytes, quantized_bytes,
};

/// The CUDA kernels for Turing: gzipped PTX modules, each after a line `//// NAME`.
pub static PTX_SM_75: &[u8] = include_bytes!("cuda/ptx/sm_75.ptx.gz");
/// Likewise, for Ampere and everything later.
pub static PTX_SM_80: &[u8] = include_bytes!("cuda/ptx/sm_80.ptx.gz");
