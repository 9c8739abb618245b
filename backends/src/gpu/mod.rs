//! The GPU tier: one backend over a thin device trait, which CUDA and wgpu implement.

mod backend;
mod card;
mod compiler;
mod counters;
pub mod cuda;
mod device;
mod expert_cache;
mod storage;
mod streaming;
mod trial;
mod uploads;
pub mod wgpu;

pub use backend::GpuBackend;
pub use card::Card;
pub use counters::{Counter, Counters};
pub use device::{Adapter, Api, Command, Device, Kind, Recording, Staging, Ticket, Uploader};
pub use trial::Speeds;
