//! The device trait over wgpu: Vulkan, Metal and Direct3D 12.

mod adapters;
mod context;
mod device;
mod mapped;
mod memory;
mod program;
mod uploader;

pub use adapters::{adapters, open};
