//! The one integration test binary.

mod allocation;
mod cli;
mod cpu_kernels;
mod cuda_simulator;
mod engine;
mod executor;
mod families;
mod files;
mod gpu_device;
mod gpus;
mod rig;
mod seeded;
mod support;
