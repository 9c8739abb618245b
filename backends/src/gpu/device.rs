//! The traits that each GPU API implements, and the handles and commands that they take.
//!
//! Each API's module also has `adapters() -> Result<Vec<Adapter>, String>`, whose error says why the API is absent,
//! and `open(&Adapter) -> Result<Box<dyn Device>, BackendError>`. Nothing here panics on a device's failure:
//! exhausted memory is [`BackendError::OutOfMemory`], and all else, a lost device included, [`BackendError::Failed`].

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use offload_kernels::gpu::{Kernel, Slice};

use super::Speeds;
use crate::{BackendError, MappedFile};

/// A GPU programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Api {
    /// NVIDIA's driver.
    Cuda,
    /// Vulkan, Metal or Direct3D 12.
    Wgpu,
}

impl fmt::Display for Api {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Api::Cuda => "cuda",
            Api::Wgpu => "wgpu",
        })
    }
}

/// The kind of device behind an adapter, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdapterKind {
    /// A card with its own memory.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A program on the CPU: a software driver or a simulator.
    Software,
}

/// A GPU as one API lists it, before it is opened.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// The API that lists it.
    pub api: Api,
    /// Its place in that list.
    pub index: usize,
    /// The name shown to users.
    pub name: String,
    /// What it is.
    pub kind: AdapterKind,
    /// Its memory, if the API tells.
    pub total_bytes: Option<u64>,
    /// Where it is on the bus, as in `0000:01:00.0`, if the API tells.
    pub pci_address: Option<String>,
    /// Why the kernels cannot run on it, if so.
    pub unusable: Option<String>,
}

/// The handle of a staging buffer: host memory, pinned or mapped, that the device can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staging(pub usize);

/// The handle of recorded commands, such as a CUDA graph, that can be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recording(pub usize);

/// The handle of a submission, to wait for it. Later submissions have larger numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Submission(pub u64);

/// A kernel launch or a copy in a submission. Offsets into staging are multiples of 256.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, clippy::large_enum_variant, reason = "the fields are plain, and most commands are kernels")]
pub enum GpuCommand {
    /// Runs a kernel.
    Run(Kernel),
    /// Fills `to` from an inbound staging buffer.
    Receive { from: Staging, offset: usize, to: Slice },
    /// Copies all of `from` into an outbound staging buffer.
    Send { from: Slice, to: Staging, offset: usize },
}

/// An open GPU with one queue, whose submissions run in order. Calls may come from any thread, one at a time.
///
/// It checks no address. [`Gpu::into_device`](super::Gpu::into_device) says what its callers must promise.
pub trait GpuDevice: Send {
    /// The largest buffer that can be allocated and given to a kernel whole.
    fn max_buffer_bytes(&self) -> usize;

    /// The memory that no program is using now, if the API tells.
    fn free_bytes(&self) -> Option<u64>;

    /// A new buffer, whole, with any contents. `bytes` is a positive multiple of four.
    fn allocate(&mut self, bytes: usize) -> Result<Slice, BackendError>;

    /// Staging for [`GpuCommand::Receive`].
    fn allocate_inbound(&mut self, bytes: usize) -> Result<Staging, BackendError>;

    /// Staging for [`GpuCommand::Send`].
    fn allocate_outbound(&mut self, bytes: usize) -> Result<Staging, BackendError>;

    /// Writes whole words to a part of inbound staging that no unfinished submission reads. They stay until overwritten.
    fn write(&mut self, to: Staging, offset: usize, bytes: &[u8]) -> Result<(), BackendError>;

    /// Reads whole words of outbound staging, once every submission that sends to it has been waited for.
    fn read(&mut self, from: Staging, offset: usize, bytes: &mut [u8]) -> Result<(), BackendError>;

    /// Tells it its measured speeds. An API that must keep its submissions short predicts their time from these.
    fn set_speeds(&mut self, _speeds: Speeds) {}

    /// Tells it, for the same prediction, that no row of the next submissions sees more than so many positions.
    fn set_depth(&mut self, _positions: usize) {}

    /// Starts commands that run only once, and does not wait.
    fn submit(&mut self, commands: &[GpuCommand]) -> Result<Submission, BackendError>;

    /// Does all the work that repeated runs of these commands can share. Nothing runs yet.
    fn record(&mut self, commands: &[GpuCommand]) -> Result<Recording, BackendError>;

    /// Starts a recording, and does not wait. It allocates nothing on the device.
    fn replay(&mut self, recording: Recording) -> Result<Submission, BackendError>;

    /// Returns when that submission and all before it have ended. It fails if any of them did not run.
    fn wait(&mut self, submission: Submission) -> Result<(), BackendError>;

    /// How long after the submission before it this one ended, by the device's clock, if the API tells.
    /// It must have been waited for.
    fn duration(&mut self, _submission: Submission) -> Option<Duration> {
        None
    }

    /// Whether [`GpuDevice::lock`] may succeed.
    fn locks_files(&self) -> bool {
        false
    }

    /// Locks whole pages of a file until `clear`. Uploaders then copy them without staging.
    /// A refusal leaves the device as it was.
    fn lock(&mut self, _file: &Arc<MappedFile>, _range: Range<usize>) -> Result<(), BackendError> {
        Err(BackendError::Failed("this API locks no pages".into()))
    }

    /// Whether these bytes lie within one range that is locked.
    fn is_locked(&self, _bytes: &[u8]) -> bool {
        false
    }

    /// Queues a copy of locked bytes to the start of `to`, as a part of the next submission.
    fn fetch(&mut self, _to: Slice, _bytes: &[u8]) -> Result<(), BackendError> {
        Err(BackendError::Failed("this API locks no pages".into()))
    }

    /// Likewise, a copy that fills `to` from the start of inbound staging.
    fn fetch_staged(&mut self, _to: Slice, _from: Staging) -> Result<(), BackendError> {
        Err(BackendError::Failed("this API locks no pages".into()))
    }

    /// Whether what an uploader copies waits for the submissions before it.
    fn uploads_share_queue(&self) -> bool {
        false
    }

    /// A way to upload beside the queue, for another thread. There may be several.
    fn uploader(&mut self) -> Result<Box<dyn Uploader>, BackendError>;

    /// Waits for the queue, then frees every buffer, staging buffer and recording. No uploader may be in use.
    fn clear(&mut self) -> Result<(), BackendError>;
}

/// Moves weights to any of its device's buffers, holding up the queue as little as the API allows.
///
/// The caller keeps the two apart: from `write` until `flush` returns, no submission touches the bytes written.
pub trait Uploader: Send {
    /// Starts to copy `bytes`, of any length and alignment, to the start of `to`. The rest of the last word is lost.
    /// However long `bytes` is, it has at most [`UPLOADER_BYTES`](offload_placement::UPLOADER_BYTES) of staging.
    fn write(&mut self, to: Slice, bytes: &[u8]) -> Result<(), BackendError>;

    /// Returns when all that was written has arrived.
    fn flush(&mut self) -> Result<(), BackendError>;
}
