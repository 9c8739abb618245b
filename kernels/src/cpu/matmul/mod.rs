//! Matrix multiplication: generic kernels, faster ones in `avx2` and `vbmi`, and the `table` that chooses among them.

#[allow(unsafe_code)]
mod activations;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
#[allow(unsafe_code)]
pub(super) mod encoding;
mod few_rows;
#[allow(unsafe_code)]
mod float_stream;
mod fp8_stream;
#[allow(unsafe_code)]
mod gemm;
#[allow(unsafe_code)]
pub(super) mod gemv;
mod multiply;
#[allow(unsafe_code)]
mod nibble_tables;
#[allow(unsafe_code)]
mod row_scaled;
#[allow(unsafe_code)]
mod self_check;
mod table;
#[allow(unsafe_code)]
mod vbmi;

pub use activations::Activations;
pub use encoding::{GROUP, quantize_row};
pub use multiply::{Panel, STRIP_ROWS, Strip, WeightStrip, multiply};
pub use self_check::agrees_with_plain;
pub use table::MatmulKernel;
