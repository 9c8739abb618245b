//! Wraps a backend to time its jobs, and to turn its panics into errors.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use offload_backends::{Backend, BackendError, Job, RemoteWork, SegmentStats, Ticket, gpu::ExpertRates};

/// A job that has been started.
pub(super) struct StartedJob {
    ticket: Ticket,
    /// When it joined the device's queue. `None` if the work begins only when it is finished.
    queued_at: Option<Instant>,
}

/// A finished job's times and statistics.
pub(super) struct FinishedJob {
    pub start: Instant,
    pub end: Instant,
    pub stats: SegmentStats,
    pub remote: Option<RemoteWork>,
}

/// A backend whose jobs are timed, and whose panics become errors.
pub(super) struct TimedBackend {
    backend: Box<dyn Backend>,
    /// When the last job ended.
    idle_since: Instant,
}

impl TimedBackend {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        TimedBackend { backend, idle_since: Instant::now() }
    }

    pub fn expert_rates(&self) -> ExpertRates {
        self.backend.expert_rates()
    }

    /// Any other call, between jobs.
    pub fn call<T>(
        &mut self,
        call: impl FnOnce(&mut dyn Backend) -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        caught(|| call(self.backend.as_mut()))
    }

    pub fn has_ended(&self) -> bool {
        self.backend.has_ended()
    }

    pub fn start(&mut self, job: Job) -> Result<StartedJob, BackendError> {
        let queued_at = self.backend.has_queue(job.frame.batch.phase).then(Instant::now);
        let ticket = caught(|| self.backend.start(job))?;
        Ok(StartedJob { ticket, queued_at })
    }

    pub fn finish(&mut self, StartedJob { ticket, queued_at }: StartedJob) -> Result<FinishedJob, BackendError> {
        let mut start = queued_at.unwrap_or_else(Instant::now);
        let stats = caught(|| self.backend.finish(ticket))?;
        let mut end = Instant::now();
        if start < self.idle_since {
            // It waited in the queue, and may have ended long before anyone looked.
            start = self.idle_since;
            if let Some(duration) = self.backend.last_duration() {
                end = end.min(start + duration);
            }
        }
        self.idle_since = end;
        Ok(FinishedJob { start, end, stats, remote: self.backend.take_remote_work() })
    }
}

fn caught<T>(call: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    outcome.unwrap_or_else(|_| Err(BackendError::Failed("its backend panicked".into())))
}
