//! A simulated RK3588 NPU. It exports the matmul symbols of `librknnrt.so` (SDK 2.3.2), so the product's own loading
//! and calling code is what gets tested. Tests reach it through [`SimulatedNpu`]; a program, through `--npu
//! librknn_sim.so`. Nothing about it says how fast an NPU would be.
//!
//! It shares no code with the product, and takes the least forgiving course wherever the vendor leaves a doubt:
//!
//! - The CPU and the NPU each see a copy of a buffer, which only a sync brings together. New memory holds rubbish.
//! - Sums of 4-bit products saturate at 16 bits, silently.
//! - Sizes must be whole tiles, with M up to 512 and K up to 8192. A view must start on a page.
//! - A context with several shapes must be described by the largest.
//! - A and C must be bound anew for each run, and B after each change of shape.
//! - A context takes one core and stays on the thread that made it. Its buffers must be freed before it.
//! - A domain holds 2 GiB. Work in one domain fails while another is busy.
//! - Each allocation and each context holds real file descriptors.
//! - What it does not model, such as float types and row-major layouts, it refuses.
//!
//! `RKNN_SIM_FAULT` injects a [`NpuFault`] into a whole program.

pub mod abi;
#[allow(unsafe_code)]
mod control;
#[allow(unsafe_code)]
mod exports;
#[allow(unsafe_code)]
mod memory;
mod npu;
#[allow(unsafe_code)]
mod product;

pub use control::{NpuCounters, NpuFault, SimulatedNpu};
