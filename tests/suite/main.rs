//! The one integration test binary.
mod allocation;
mod cpu_kernels;
mod engine;
mod executor;
mod rig;
mod seeded;
