//! The arithmetic on the CPU. Each function is one thread's piece of an operation.
//!
//! A format says how to unpack a block, an instruction set supplies a few vector primitives, and
//! each loop is written once over both. `avx2` and `vbmi` have faster loops of their own, and `table` chooses among them all.

#[allow(unsafe_code)]
mod activations;
#[allow(unsafe_code)]
mod attention;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
mod delta;
mod dequantize;
#[allow(unsafe_code)]
mod encoding;
mod few_rows;
#[allow(unsafe_code)]
mod float_tile;
#[allow(unsafe_code)]
mod gemm;
#[allow(unsafe_code)]
mod gemv;
mod isa;
#[allow(unsafe_code)]
mod kv_pages;
pub mod limits;
mod multiply;
#[allow(unsafe_code)]
mod nibble_tables;
#[allow(unsafe_code)]
mod prefetch;
mod routing;
#[allow(unsafe_code)]
mod row_scaled;
mod rowwise;
#[allow(unsafe_code)]
mod self_check;
#[allow(unsafe_code)]
mod simd;
mod table;
#[allow(unsafe_code)]
mod unpack;
#[allow(unsafe_code)]
mod vbmi;

pub use activations::Activations;
pub use attention::{Query, attend, attend_latent, attend_rounded};
pub use delta::{DeltaHead, DeltaRow, STATE_COLUMNS};
pub use dequantize::dequantize;
pub use encoding::{GROUP, quantize_row};
pub use isa::{Isa, IsaLevel};
pub use kv_pages::KvPages;
pub use multiply::{Panel, STRIP_ROWS, Strip, StripOf, multiply};
pub use prefetch::prefetch;
pub use routing::route;
pub use rowwise::{add_scaled, apply_gate, apply_sigmoid_gates, mix, rms_norm, rotate, scaled_sum};
pub use self_check::agrees_with_plain;
pub use table::Kernel;
