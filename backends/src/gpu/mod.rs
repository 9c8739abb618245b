//! The GPU tier: one backend over a thin device trait, which CUDA and wgpu implement.

pub mod cuda;
mod device;
pub mod wgpu;

pub use device::{Adapter, Api, Command, Device, Kind, Recording, Staging, Ticket, Uploader};
