//! The one integration test binary.

#[allow(unsafe_code)]
mod allocation;
#[cfg(unix)]
mod changed_files;
mod cli;
#[allow(unsafe_code)]
mod cpu_kernels;
#[allow(unsafe_code)]
mod cuda_simulator;
mod disk;
mod engine;
mod executor;
mod families;
mod files;
mod fuzzed;
mod generation;
mod gpu_decode;
mod gpu_device;
mod gpu_failures;
mod gpu_models;
mod gpu_plans;
mod gpu_rig;
mod gpus;
mod histories;
mod hub;
mod hub_server;
mod limits;
mod not_finite;
mod npu;
mod ops;
mod planner;
mod quantize;
mod replies;
mod rig;
mod schemas;
mod seeded;
mod server;
mod stops;
mod support;
mod talker;
mod text;
mod text_sampling;
