//! The one integration test binary.

mod allocation;
mod cli;
mod cpu_kernels;
mod cuda_simulator;
mod disk;
mod engine;
mod executor;
mod families;
mod files;
mod gpu_decode;
mod gpu_device;
mod gpu_failures;
mod gpu_models;
mod gpu_plans;
mod gpu_rig;
mod gpus;
mod hub;
mod hub_server;
mod npu;
mod ops;
mod quantize;
mod rig;
mod seeded;
mod support;
mod text;
mod text_sampling;
