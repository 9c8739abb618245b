//! Counters of a GPU's submissions, allocations and traffic, whatever its API.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use offload_kernels::gpu::Slice;

use super::{GpuCommand, GpuDevice, Recording, Submission};
use crate::BackendError;

/// An atomic count that only grows.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Its value now.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub(crate) fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Release);
    }
}

/// The running totals of one GPU.
#[derive(Debug, Default)]
pub struct GpuCounters {
    /// Submissions to the queue, recorded or not.
    pub submissions: Counter,
    /// Recordings made.
    pub captures: Counter,
    /// Buffers allocated on the device.
    pub allocations: Counter,
    /// Their sizes.
    pub allocated_bytes: Counter,
    /// About how much of their weights loads have uploaded.
    pub loaded_bytes: Counter,
    /// Values and tables that went to the device.
    pub received_bytes: Counter,
    /// Values that came from the device.
    pub sent_bytes: Counter,
    /// Experts streamed for prompts, wrong guesses included.
    pub streamed_bytes: Counter,
    /// Experts that generated tokens missed, and that crossed the bus for them.
    pub fetched_bytes: Counter,
    /// Pages of mapped files that the driver refused to lock.
    pub unlockable_bytes: Counter,
    /// Experts that the cache has asked for.
    pub refills_started: Counter,
    /// Those that have arrived, or were given up with their engine. Each is used from the next step that starts.
    pub refills_ended: Counter,
    /// Their sizes.
    pub refill_bytes: Counter,
}

/// A recording, and the bytes that each run of it receives and sends.
#[derive(Clone, Copy)]
pub(super) struct CountedRecording(Recording, [usize; 2]);

/// A device whose allocations and submissions are added to its [`GpuCounters`].
pub(super) struct CountingDevice {
    pub device: Box<dyn GpuDevice>,
    pub counters: Arc<GpuCounters>,
}

/// The bytes that the device receives, and those that it sends.
fn traffic(commands: &[GpuCommand]) -> [usize; 2] {
    let (mut received, mut sent) = (0, 0);
    for command in commands {
        match command {
            GpuCommand::Run(_) => {}
            GpuCommand::Receive { to, .. } => received += to.bytes,
            GpuCommand::Send { from, .. } => sent += from.bytes,
        }
    }
    [received, sent]
}

impl CountingDevice {
    fn count_submission(&self, [received, sent]: [usize; 2]) {
        self.counters.submissions.add(1);
        self.counters.received_bytes.add(received);
        self.counters.sent_bytes.add(sent);
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Slice, BackendError> {
        let buffer = self.device.allocate(bytes)?;
        self.counters.allocations.add(1);
        self.counters.allocated_bytes.add(bytes);
        Ok(buffer)
    }

    pub fn submit(&mut self, commands: &[GpuCommand]) -> Result<Submission, BackendError> {
        self.count_submission(traffic(commands));
        self.device.submit(commands)
    }

    /// Submits and waits.
    pub fn run(&mut self, commands: &[GpuCommand]) -> Result<(), BackendError> {
        let submission = self.submit(commands)?;
        self.device.wait(submission)
    }

    pub fn record(&mut self, commands: &[GpuCommand]) -> Result<CountedRecording, BackendError> {
        self.counters.captures.add(1);
        Ok(CountedRecording(self.device.record(commands)?, traffic(commands)))
    }

    pub fn replay(
        &mut self,
        CountedRecording(recording, traffic): CountedRecording,
    ) -> Result<Submission, BackendError> {
        self.count_submission(traffic);
        self.device.replay(recording)
    }
}
