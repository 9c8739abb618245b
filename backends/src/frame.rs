//! The host's buffers for one batch in flight: its rows, and the mailboxes that carry values between devices.

use std::{
    sync::{
        PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use offload_placement::{Plan, Schedule};

use crate::Batch;

/// The host's buffers for one batch in flight. A plan has a fixed number of frames, which batches take in turn.
pub struct Frame {
    /// Which frame this is. Each device has a copy of its arena and its tables under the same index.
    pub index: usize,
    /// The rows.
    pub batch: Batch,
    /// The values on their way between devices.
    pub mailboxes: Mailboxes,
    /// By segment, in nanoseconds.
    durations: Vec<AtomicU64>,
}

impl Frame {
    /// A frame with an empty batch.
    pub fn new(plan: &Plan, index: usize) -> Frame {
        let durations = plan.schedule().segments.iter().map(|_| AtomicU64::new(0)).collect();
        Frame { index, batch: Batch::new(plan.limits()), mailboxes: Mailboxes::new(plan.schedule()), durations }
    }

    /// Tells the segments that wait for this one how long it took.
    pub fn set_duration(&self, segment: usize, duration: Duration) {
        self.durations[segment].store(duration.as_nanos() as u64, Ordering::Relaxed);
    }

    /// How long a segment took when it last ran in this frame.
    pub fn duration(&self, segment: usize) -> Duration {
        Duration::from_nanos(self.durations[segment].load(Ordering::Relaxed))
    }
}

/// The host buffers in which one frame's values cross between devices, as dense rows.
///
/// The schedule keeps writers and readers apart, so the locks are never contended.
pub struct Mailboxes(Vec<RwLock<Vec<f32>>>);

impl Mailboxes {
    /// Their memory is touched only on use.
    fn new(schedule: &Schedule) -> Self {
        Mailboxes(schedule.mailbox_bytes.iter().map(|bytes| RwLock::new(vec![0.0; bytes / 4])).collect())
    }

    /// A mailbox, to receive from.
    pub fn read(&self, mailbox: usize) -> RwLockReadGuard<'_, Vec<f32>> {
        self.0[mailbox].read().unwrap_or_else(PoisonError::into_inner)
    }

    /// A mailbox, to send to.
    pub fn write(&self, mailbox: usize) -> RwLockWriteGuard<'_, Vec<f32>> {
        self.0[mailbox].write().unwrap_or_else(PoisonError::into_inner)
    }
}
