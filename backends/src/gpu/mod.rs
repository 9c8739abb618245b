//! The GPU tier: one backend over a thin device trait, which CUDA and wgpu implement.

mod backend;
mod cache;
mod cache_copies;
mod card;
mod compiler;
mod counters;
mod cuda;
mod device;
#[allow(unsafe_code)]
mod handle;
#[allow(unsafe_code)]
mod nvml;
mod pieces;
mod reads;
mod routing;
mod self_check;
mod shortlists;
mod speeds;
mod storage;
mod streaming;
mod tables;
mod uploads;
mod wgpu;

pub use backend::GpuBackend;
pub use cache::ExpertRates;
pub use card::Card;
pub use counters::{Counter, GpuCounters};
pub use device::{Adapter, AdapterKind, Api, GpuCommand, GpuDevice, Recording, Staging, Submission, Uploader};
pub use handle::Gpu;
pub use speeds::Speeds;
