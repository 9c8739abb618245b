//! Progress reports for slow work: converting weights, loading them, and prefill.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// A kind of slow work whose progress is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Weights are given other formats. It is counted in bytes.
    Converting,
    /// Weights go to their devices. It is counted in bytes.
    Loading,
    /// Prefill. It is counted in tokens.
    Reading,
}

impl Task {
    /// The word shown to users.
    pub fn name(self) -> &'static str {
        match self {
            Task::Converting => "converting",
            Task::Loading => "loading",
            Task::Reading => "reading",
        }
    }
}

/// One progress report. In the last report of each task, `done` and `total` are zero.
#[derive(Clone, Copy, Debug)]
pub struct TaskProgress {
    /// What is being done.
    pub task: Task,
    /// How much of it is done.
    pub done: u64,
    /// How much there is.
    pub total: u64,
    /// Since it began.
    pub elapsed: Duration,
}

impl TaskProgress {
    /// The time left at the speed so far, once anything is done.
    pub fn time_left(&self) -> Option<Duration> {
        (self.done > 0).then(|| self.elapsed.mul_f64(self.total.saturating_sub(self.done) as f64 / self.done as f64))
    }
}

/// A callback for progress reports, which may be called on any thread. The default ignores them.
#[derive(Clone, Default)]
pub struct Observer(Option<Arc<dyn Fn(TaskProgress) + Send + Sync>>);

impl fmt::Debug for Observer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Observer").finish_non_exhaustive()
    }
}

impl Observer {
    /// An observer that passes each report to `callback`.
    pub fn new(callback: impl Fn(TaskProgress) + Send + Sync + 'static) -> Observer {
        Observer(Some(Arc::new(callback)))
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn begin(&self, task: Task) -> ProgressReporter {
        ProgressReporter { observer: self.clone(), task, start: Instant::now(), has_reported: AtomicBool::new(false) }
    }
}

/// Reports on one task, which ends when this is dropped.
pub(crate) struct ProgressReporter {
    observer: Observer,
    task: Task,
    start: Instant,
    has_reported: AtomicBool,
}

impl ProgressReporter {
    pub fn report(&self, done: u64, total: u64) {
        let progress = TaskProgress { task: self.task, done: done.min(total), total, elapsed: self.start.elapsed() };
        self.has_reported.store(true, Relaxed);
        if let Some(callback) = &self.observer.0 {
            callback(progress);
        }
    }
}

impl Drop for ProgressReporter {
    fn drop(&mut self) {
        if self.has_reported.load(Relaxed) {
            self.report(0, 0);
        }
    }
}
