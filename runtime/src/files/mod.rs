//! The files that offload writes: plans, profiles and caches, and atomic writes for all of them.

mod cache_folder;
mod draft;
mod expert_rates;
mod saved_devices;
mod saved_plan;
pub mod stored;
mod stored_hardware;
mod temporary;

pub(crate) use cache_folder::CacheFileKey;
pub use cache_folder::CacheFolder;
pub use draft::{Draft, FileError};
pub(crate) use expert_rates::ExpertRatesFile;
pub(crate) use stored_hardware::StoredHardware;
pub(crate) use temporary::TemporaryPath;
pub use temporary::abandon_writes;
