//! The NPU tier: `w4` and `w8` matrices on the RK3588, through Rockchip's `librknnrt.so`.
//!
//! [`DynamicW4Linear`] is one matrix on an [`Npu`], for use on its own. [`NpuBackend`] runs a plan's nodes with it.

mod backend;
mod core;
mod device;
mod error;
mod gather;
mod input;
mod linear;
mod load;
mod matrix;
mod memory;
mod nodes;
mod process;
mod rknn;
mod timings;
mod worker;

pub use backend::NpuBackend;
pub use device::{Npu, Versions};
pub use error::NpuError;
pub use linear::{DynamicW4Linear, W4LinearConfig};
pub use timings::W4RunTimings;
