//! The arithmetic on the CPU. Each function is one thread's piece of an operation.
//!
//! A format says how to unpack a block, an instruction set supplies a few vector primitives, and
//! each loop is written once over both.

mod activations;
mod attention;
mod delta;
mod dequantize;
mod encoding;
mod few_rows;
mod float_gemm;
mod float_tile;
mod gemv;
mod integer_gemm;
mod isa;
mod kv_pages;
mod multiply;
mod routing;
mod row_scaled;
mod rowwise;
mod self_check;
mod simd;
mod tables;
mod unpack;

pub use activations::Activations;
pub use attention::{Query, attend, attend_latent};
pub use delta::{DeltaHead, DeltaRow, STATE_COLUMNS};
pub use dequantize::dequantize;
pub use encoding::{GROUP, quantize_row};
pub use isa::{Isa, IsaLevel};
pub use kv_pages::KvPages;
pub use multiply::{Panel, STRIP_ROWS, Strip, StripOf, multiply};
pub use routing::route;
pub use rowwise::{add_scaled, apply_gate, apply_sigmoid_gates, rms_norm, rotate};
pub use self_check::agrees_with_plain;
