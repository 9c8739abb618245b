//! A thread that runs one device's jobs, so that the calling thread need not wait for them.

use std::{
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crossbeam::{
    channel::{Receiver, Sender, bounded},
    sync::Unparker,
};
use offload_backends::{BackendError, Job};
use offload_kernels::Phase;

use super::timed::{FinishedJob, TimedBackend};

/// Waking a thread can take longer than a generated token's segment, so a wait for one stays awake this long.
const AWAKE: Duration = Duration::from_micros(200);

/// Returns when `is_over` says so, or when it is time to sleep instead.
pub(super) fn stay_awake(is_over: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_over() && start.elapsed() < AWAKE {
        thread::yield_now();
    }
}

/// The result of a job on a worker thread.
type Outcome = Result<FinishedJob, BackendError>;

/// A device's worker thread, with the channels for its jobs and their results.
pub(super) struct DeviceWorker {
    /// Closing this stops the thread.
    jobs: Option<Sender<Job>>,
    /// The far end of `jobs`, to empty it.
    waiting: Receiver<Job>,
    outcomes: Receiver<Outcome>,
    thread: Option<JoinHandle<()>>,
}

impl DeviceWorker {
    /// `room` is the most jobs that may be started and not yet finished. `caller` is woken as each ends.
    pub fn spawn(
        name: String,
        backend: Arc<Mutex<TimedBackend>>,
        room: usize,
        caller: Unparker,
    ) -> Result<Self, BackendError> {
        let (jobs, waiting) = bounded(room);
        let (report, outcomes) = bounded(room);
        let inbox = waiting.clone();
        let thread = thread::Builder::new().name(name).spawn(move || serve(&backend, &inbox, &report, &caller));
        let thread = thread.map_err(BackendError::no_thread)?;
        Ok(DeviceWorker { jobs: Some(jobs), waiting, outcomes, thread: Some(thread) })
    }

    pub fn start(&self, job: Job) {
        let jobs = self.jobs.as_ref().expect("the channel is closed only on drop");
        jobs.send(job).expect("`waiting` keeps the channel open");
    }

    /// Whether [`DeviceWorker::finish`] would return at once.
    pub fn has_outcome(&self) -> bool {
        !self.outcomes.is_empty()
    }

    /// Waits for the oldest job.
    pub fn finish(&self) -> Outcome {
        self.outcomes.recv().expect("the thread reports every job up to the first that fails")
    }
}

fn serve(backend: &Mutex<TimedBackend>, jobs: &Receiver<Job>, report: &Sender<Outcome>, caller: &Unparker) {
    for job in jobs {
        let phase = job.frame.batch.phase;
        let outcome = run(&mut super::lock(backend), job);
        let has_failed = outcome.is_err();
        report.send(outcome).expect("the channel outlives this thread");
        caller.unpark();
        if has_failed {
            return;
        }
        if phase == Phase::Decode {
            stay_awake(|| !jobs.is_empty());
        }
    }
}

fn run(backend: &mut TimedBackend, job: Job) -> Outcome {
    let started = backend.start(job)?;
    backend.finish(started)
}

impl Drop for DeviceWorker {
    fn drop(&mut self) {
        self.jobs = None;
        self.waiting.try_iter().for_each(drop);
        if let Some(thread) = self.thread.take() {
            // The backend's panics were caught and reported when they happened.
            let _ = thread.join();
        }
    }
}
