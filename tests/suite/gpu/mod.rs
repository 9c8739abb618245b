//! Tests the GPU tier, on the CUDA simulator and on wgpu.

pub mod apis;
#[allow(unsafe_code)]
mod cuda_simulator;
mod decode;
mod device;
mod failures;
pub mod models;
mod picking;
mod pool;
mod reads;
pub mod rig;
mod several;
