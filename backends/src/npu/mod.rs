//! The NPU tier: `w4` and `w8` matrices on the RK3588, through Rockchip's `librknnrt.so`.
//!
//! [`DynamicW4Linear`] is one matrix on an [`Npu`], for use on its own. [`NpuBackend`] runs a plan's nodes with it.

mod backend;
#[allow(unsafe_code)]
mod core;
mod device;
mod error;
#[allow(unsafe_code)]
mod gather;
mod input;
mod linear;
#[allow(unsafe_code)]
mod load;
mod matrix;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod nodes;
#[allow(unsafe_code)]
mod process;
#[allow(unsafe_code)]
mod rknn;
mod timings;
#[allow(unsafe_code)]
mod worker;

pub use backend::NpuBackend;
pub use device::{Npu, Versions};
pub use error::NpuError;
pub use linear::{DynamicW4Linear, W4LinearConfig};
pub use timings::W4RunTimings;
