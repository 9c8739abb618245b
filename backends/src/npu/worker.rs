//! Threads that run borrowed closures. A context is not known to survive a change of thread, so each stays on one.

use std::{
    array,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::NpuError;

/// Waking a thread takes three times as long as a small run, so a wait stays awake this long, yielding.
const AWAKE: Duration = Duration::from_micros(200);

/// Nothing here is left half-changed by a panic.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hands one value at a time to another thread. A channel would allocate when a thread first sleeps on it.
pub(super) struct Slot<T>(Mutex<Option<T>>, Condvar);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Slot(Mutex::new(None), Condvar::new())
    }
}

impl<T> Slot<T> {
    pub fn put(&self, value: T) {
        *lock(&self.0) = Some(value);
        self.1.notify_one();
    }

    pub fn take(&self) -> T {
        let start = Instant::now();
        while lock(&self.0).is_none() && start.elapsed() < AWAKE {
            thread::yield_now();
        }
        let filled = self.1.wait_while(lock(&self.0), |value| value.is_none());
        filled.unwrap_or_else(PoisonError::into_inner).take().expect("the wait ends with a value")
    }
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, NpuError> {
    let thread = thread::Builder::new().name(format!("offload-npu-{name}")).spawn(body);
    thread.map_err(|error| NpuError::System(format!("a thread could not be started: {error}")))
}

type Task<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Line {
    /// Held by one caller at a time.
    turn: Mutex<()>,
    /// `None` stops the thread.
    task: Slot<Option<Task<'static>>>,
    end: Slot<()>,
}

pub(super) struct Worker {
    line: Arc<Line>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn new(name: &str) -> Result<Worker, NpuError> {
        let line = Arc::<Line>::default();
        let served = Arc::clone(&line);
        let thread = spawn(name, move || {
            while let Some(task) = served.task.take() {
                // A task that panics leaves no result, which its caller notices.
                let _ = catch_unwind(AssertUnwindSafe(task));
                served.end.put(());
            }
        })?;
        Ok(Worker { line, thread: Some(thread) })
    }

    pub fn is_current(&self) -> bool {
        self.thread.as_ref().is_some_and(|handle| handle.thread().id() == thread::current().id())
    }

    /// Runs `work` on this thread.
    pub fn run<R: Send>(&self, work: impl Fn() -> R + Sync) -> R {
        let [result] = Worker::run_each([Some(self)], |_| work());
        result.expect("the worker was given")
    }

    /// Runs `work` on each worker given, side by side, with its index. A worker may only give itself.
    pub fn run_each<R: Send, const N: usize>(
        workers: [Option<&Worker>; N],
        work: impl Fn(usize) -> R + Sync,
    ) -> [Option<R>; N] {
        if workers.iter().flatten().all(|worker| worker.is_current()) {
            return array::from_fn(|index| workers[index].map(|_| work(index)));
        }
        let results: [Mutex<Option<R>>; N] = array::from_fn(|_| Mutex::new(None));
        let (work, slots) = (&work, &results);
        let tasks: [_; N] = array::from_fn(|index| move || *lock(&slots[index]) = Some(work(index)));
        let _turns = workers.map(|worker| worker.map(|worker| lock(&worker.line.turn)));
        for (worker, task) in workers.iter().zip(&tasks) {
            // SAFETY: nothing below returns or unwinds before every task has ended.
            let task = unsafe { std::mem::transmute::<Task<'_>, Task<'static>>(task) };
            worker.inspect(|worker| worker.line.task.put(Some(task)));
        }
        workers.iter().flatten().for_each(|worker| worker.line.end.take());
        array::from_fn(|index| workers[index].map(|_| lock(&results[index]).take().expect("an NPU thread panicked")))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.line.task.put(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
