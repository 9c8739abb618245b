//! The wgpu implementation of a GPU, for Vulkan, Metal and Direct3D 12.

mod adapters;
mod command_list;
mod context;
mod device;
#[allow(unsafe_code)]
mod mapped;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod pipelines;
mod queue;
mod time_slices;
mod uploader;

pub use adapters::{adapters, open};
