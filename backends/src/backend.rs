//! The `Backend` trait that every device implements, with its jobs, errors and statistics.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use offload_kernels::Phase;
use offload_placement::CacheId;
use serde::{Deserialize, Serialize};

use crate::{Frame, gpu::ExpertRates, npu::W4RunTimings};

/// A device's failure. The executor adds the name of the device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// Memory that the plan counted on could not be had.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// Any other failure.
    #[error("{0}")]
    Failed(String),
}

impl BackendError {
    /// The system refused a thread.
    pub fn no_thread(cause: std::io::Error) -> BackendError {
        BackendError::Failed(format!("a thread could not be started: {cause}"))
    }
}

/// A unit of work for a device: one segment of the plan, for one batch.
#[derive(Clone)]
pub struct Job {
    /// An index into the plan's segments.
    pub segment: usize,
    /// The batch and its mailboxes. A backend lets go of it when the job is finished.
    pub frame: Arc<Frame>,
}

/// The handle of a job that has been started, and has yet to be finished.
#[must_use]
pub struct Ticket {
    /// The job.
    pub job: Job,
}

/// A device's counters for one finished segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SegmentStats {
    /// Bytes of weights and KV cache that it read.
    pub bytes_read: u64,
    /// The part of those that came over the bus first.
    pub streamed_bytes: u64,
    /// Experts of a later block that it started on their way over the bus.
    pub prefetched_bytes: u64,
    /// Experts that generated rows chose, in blocks that it has a cache for.
    pub expert_choices: u64,
    /// Those that the cache held.
    pub cache_hits: u64,
    /// The stages of the NPU's time.
    pub npu: W4RunTimings,
    /// What the disk did since the host's last segment.
    pub disk: DiskStats,
}

/// The disk tier's counters: reads, waits and cache hits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskStats {
    /// All that was read.
    pub bytes_read: u64,
    /// The part that was multiplied at once: no wrong guess, and no padding to whole sectors.
    pub useful_bytes: u64,
    /// The time with a read in flight.
    pub busy: Duration,
    /// The time that the processor waited for reads.
    pub stalled: Duration,
    /// Experts on disk that generated rows chose.
    pub choices: u64,
    /// Those that RAM held without a read, early or late.
    pub hits: u64,
    /// Of the others, those that were read early on a guess.
    pub guessed: u64,
}

impl std::ops::AddAssign for DiskStats {
    fn add_assign(&mut self, other: Self) {
        self.bytes_read += other.bytes_read;
        self.useful_bytes += other.useful_bytes;
        self.busy += other.busy;
        self.stalled += other.stalled;
        self.choices += other.choices;
        self.hits += other.hits;
        self.guessed += other.guessed;
    }
}

impl std::ops::AddAssign for SegmentStats {
    fn add_assign(&mut self, other: Self) {
        self.bytes_read += other.bytes_read;
        self.streamed_bytes += other.streamed_bytes;
        self.prefetched_bytes += other.prefetched_bytes;
        self.expert_choices += other.expert_choices;
        self.cache_hits += other.cache_hits;
        self.npu += other.npu;
        self.disk += other.disk;
    }
}

/// One page of a KV cache, or one slot of a recurrent state.
#[derive(Clone, Copy, Debug)]
pub struct CacheItem {
    /// The cache.
    pub cache: CacheId,
    /// The page or the slot.
    pub index: usize,
    /// Its size.
    pub bytes: usize,
}

impl CacheItem {
    /// Where it lies in a cache whose items follow each other.
    pub(crate) fn range(&self) -> Range<usize> {
        self.index * self.bytes..(self.index + 1) * self.bytes
    }
}

/// A segment that another rank ran as a part of a job.
#[derive(Clone, Debug)]
pub struct RemoteSegment {
    /// The rank.
    pub rank: usize,
    /// An index into the segments of that rank's plan.
    pub segment: usize,
    /// When it ran, by this rank's clock.
    pub time: Range<Instant>,
    /// What its device reported.
    pub stats: SegmentStats,
}

/// The timings of a job that ran on other ranks.
#[derive(Clone, Debug)]
pub struct RemoteWork {
    /// The time that no rank held the job, as one stretch that ends with its return.
    pub on_wire: Range<Instant>,
    /// What the ranks ran.
    pub segments: Vec<RemoteSegment>,
}

/// One device, loaded with its part of a plan.
///
/// A device does its jobs in the order in which they are started, and they are finished in that order too. So a job may
/// be started as soon as all that it needs from other devices is in the mailboxes. A batch's segments arrive in order,
/// and each cache sees batches in order. Batches in different frames interleave. Calls come from one thread at a time.
///
/// An attention node first applies the batch's page copies to its cache. A delta attention node reads and writes
/// the state slots that the batch's runs name. The engine builds forks and saved states from these two alone.
pub trait Backend: Send {
    /// Whether a started job of this phase goes on by itself. If not, the thread that finishes it does the work.
    fn has_queue(&self, _phase: Phase) -> bool {
        false
    }

    /// Hands a job over, without waiting for it or for any before it.
    fn start(&mut self, job: Job) -> Result<Ticket, BackendError> {
        Ok(Ticket { job })
    }

    /// Whether [`Backend::finish`] would return at once. Only the wire is asked, since it has no thread to wait on.
    fn has_ended(&self) -> bool {
        false
    }

    /// Returns when the job has ended, and what it sends is in the mailboxes.
    fn finish(&mut self, ticket: Ticket) -> Result<SegmentStats, BackendError>;

    /// How long after the one before it the job that was finished last ended, if the device has a clock.
    fn last_duration(&mut self) -> Option<Duration> {
        None
    }

    /// What other ranks did for the job that was finished last, if it went to any.
    fn take_remote_work(&mut self) -> Option<RemoteWork> {
        None
    }

    /// Appends each of these items to `bytes`, in the device's own layout. No job may be under way.
    fn read_caches(&mut self, _items: &[CacheItem], _bytes: &mut Vec<u8>) -> Result<(), BackendError> {
        Err(BackendError::Failed("its caches cannot be read out".into()))
    }

    /// Fills these items from `bytes`, as [`Backend::read_caches`] wrote them.
    ///
    /// In each pool, no page from `pages` on is in use.
    fn write_caches(&mut self, _items: &[CacheItem], _bytes: &[u8], _pages: [usize; 2]) -> Result<(), BackendError> {
        Err(BackendError::Failed("its caches cannot be filled".into()))
    }

    /// How often its expert cache saw each expert used, for a later run to start from.
    fn expert_rates(&self) -> ExpertRates {
        ExpertRates::new()
    }
}
