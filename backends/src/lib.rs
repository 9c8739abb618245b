//! The devices that run a plan's segments.
//!
//! A backend takes weights as files and offsets. It knows nothing of model families or text.

mod backend;
mod batch;
pub mod cpu;
mod descriptors;
pub mod disk;
mod frame;
pub mod gpu;
mod images;
pub mod npu;
#[allow(unsafe_code)]
mod sparse_file;
#[allow(unsafe_code)]
mod weights;

pub use backend::{Backend, BackendError, CacheItem, DiskStats, Job, RemoteSegment, RemoteWork, SegmentStats, Ticket};
pub use batch::{Batch, BatchPages, Row, StepDemand};
pub use descriptors::raise_descriptor_limit;
pub use frame::{Frame, Mailboxes};
pub use images::{ImageSpan, PatchGrid};
pub use sparse_file::extend_sparsely;
pub use weights::{Extent, FileChanged, MappedFile, WeightFiles, Weights};
