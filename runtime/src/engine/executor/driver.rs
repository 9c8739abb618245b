//! Starts and finishes one device's jobs for the executor: from the calling thread, or through the device's worker.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use crossbeam::sync::Unparker;
use offload_backends::{Backend, BackendError, Job, gpu::ExpertRates};
use offload_kernels::Phase;

use super::{
    dataflow::SegmentTask,
    lock,
    timed::{FinishedJob, StartedJob, TimedBackend},
    worker::DeviceWorker,
};

/// The thread or the device that does the work of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobRunner {
    /// The device itself, once the calling thread has queued it.
    Queue,
    /// The calling thread, as it finishes the job.
    Caller,
    /// The device's worker thread.
    Worker,
    /// Other ranks. Nothing wakes the calling thread when they have done, so it keeps asking.
    Ranks,
}

/// One device's backend, its worker thread if it has one, and its unfinished jobs.
pub(super) struct DeviceDriver {
    /// Only one thread at a time has jobs of the device, so this lock is never contended.
    backend: Arc<Mutex<TimedBackend>>,
    /// By phase.
    has_queue: [bool; 2],
    worker: Option<DeviceWorker>,
    /// Who has the unfinished jobs.
    runner: JobRunner,
    /// The oldest first. The worker keeps the tickets of its own.
    unfinished: VecDeque<(SegmentTask, Option<StartedJob>)>,
    room: usize,
}

impl DeviceDriver {
    /// `room` is the most jobs that may be started and not yet finished.
    pub fn new(backend: Box<dyn Backend>, room: usize) -> Self {
        DeviceDriver {
            has_queue: [Phase::Prefill, Phase::Decode].map(|phase| backend.has_queue(phase)),
            backend: Arc::new(Mutex::new(TimedBackend::new(backend))),
            worker: None,
            runner: JobRunner::Caller,
            unfinished: VecDeque::with_capacity(room),
            room,
        }
    }

    pub fn spawn_worker(&mut self, name: String, caller: Unparker) -> Result<(), BackendError> {
        self.worker = Some(DeviceWorker::spawn(name, Arc::clone(&self.backend), self.room, caller)?);
        Ok(())
    }

    pub fn expert_rates(&self) -> ExpertRates {
        lock(&self.backend).expert_rates()
    }

    pub fn call<T>(&self, call: impl FnOnce(&mut dyn Backend) -> Result<T, BackendError>) -> Result<T, BackendError> {
        lock(&self.backend).call(call)
    }

    pub fn has_worker(&self) -> bool {
        self.worker.is_some()
    }

    pub fn has_queue(&self, phase: Phase) -> bool {
        self.has_queue[phase as usize]
    }

    /// The device changes hands only while it is idle, which keeps its jobs in order.
    pub fn accepts(&self, runner: JobRunner) -> bool {
        self.unfinished.is_empty() || self.runner == runner
    }

    /// The task that [`DeviceDriver::finish`] would finish, and who has it.
    pub fn oldest(&self) -> Option<(SegmentTask, JobRunner)> {
        self.unfinished.front().map(|&(task, _)| (task, self.runner))
    }

    pub fn awaits_ranks(&self) -> bool {
        self.runner == JobRunner::Ranks && !self.unfinished.is_empty()
    }

    /// Whether the worker or other ranks have ended a job that is yet to be finished.
    pub fn has_outcome(&self) -> bool {
        self.worker.as_ref().is_some_and(DeviceWorker::has_outcome)
            || self.awaits_ranks() && lock(&self.backend).has_ended()
    }

    pub fn start(&mut self, task: SegmentTask, job: Job, runner: JobRunner) -> Result<(), BackendError> {
        let started = if runner == JobRunner::Worker {
            self.worker().start(job);
            None
        } else {
            Some(lock(&self.backend).start(job)?)
        };
        self.runner = runner;
        self.unfinished.push_back((task, started));
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(SegmentTask, FinishedJob), BackendError> {
        let (task, started) = self.unfinished.pop_front().expect("only a busy device is asked to finish");
        let ended = match started {
            Some(started) => lock(&self.backend).finish(started)?,
            None => self.worker().finish()?,
        };
        Ok((task, ended))
    }

    fn worker(&self) -> &DeviceWorker {
        self.worker.as_ref().expect("a job goes only to a worker that exists")
    }
}
