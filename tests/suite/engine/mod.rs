//! Tests the engine, its executor, and the text generation that is built on them.

#[allow(unsafe_code)]
mod allocation;
pub mod disk;
mod disk_cache;
mod drafts;
pub mod executor;
pub mod generation;
mod mocks;
mod not_finite;
mod order;
mod ports;
mod progress;
mod steps;
#[cfg(target_os = "linux")]
mod tables;
