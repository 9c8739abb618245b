//! The one integration test binary.

mod allocation;
mod cli;
mod cpu_kernels;
mod engine;
mod executor;
mod families;
mod files;
mod rig;
mod seeded;
mod support;
