//! The devices that run a plan's segments.
//!
//! A backend takes weights as files and offsets. It knows nothing of model families or text.

mod backend;
mod batch;
pub mod cpu;
pub mod gpu;
mod weights;

pub use backend::{Backend, BackendError, Job, Mailboxes, SegmentStats};
pub use batch::{Batch, Row};
pub use weights::{Extent, MappedFile, Weights};
