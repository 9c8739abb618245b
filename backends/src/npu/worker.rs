//! The threads that call Rockchip's library.
//!
//! A context is not known to survive a change of thread, so each stays on one.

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

/// Locks a mutex even if it is poisoned: a panic leaves nothing here half-changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A place that hands one value at a time to another thread. A channel would allocate when a thread first sleeps on it.
struct Handoff<T>(Mutex<Option<T>>, Condvar);

impl<T> Default for Handoff<T> {
    fn default() -> Self {
        Handoff(Mutex::new(None), Condvar::new())
    }
}

impl<T> Handoff<T> {
    fn put(&self, value: T) {
        *lock(&self.0) = Some(value);
        self.1.notify_one();
    }

    fn take(&self) -> T {
        let start = Instant::now();
        while lock(&self.0).is_none() && start.elapsed() < AWAKE {
            thread::yield_now();
        }
        let filled = self.1.wait_while(lock(&self.0), |value| value.is_none());
        filled.unwrap_or_else(PoisonError::into_inner).take().expect("the wait ends with a value")
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, NpuError> {
    let thread = thread::Builder::new().name(format!("offload-npu-{name}")).spawn(body);
    thread.map_err(|error| NpuError::System(format!("a thread could not be started: {error}")))
}

type BorrowedTask<'a> = &'a (dyn Fn() + Sync);

/// The link between an [`NpuThread`] and its callers: a task goes one way, and word of its end comes back.
#[derive(Default)]
struct TaskChannel {
    /// Held by one caller at a time.
    caller: Mutex<()>,
    /// `None` stops the thread.
    task: Handoff<Option<BorrowedTask<'static>>>,
    end: Handoff<()>,
}

/// A thread that runs borrowed closures, one at a time.
pub(super) struct NpuThread {
    channel: Arc<TaskChannel>,
    thread: Option<JoinHandle<()>>,
}

impl NpuThread {
    pub fn new(name: &str) -> Result<NpuThread, NpuError> {
        let channel = Arc::<TaskChannel>::default();
        let served = Arc::clone(&channel);
        let thread = spawn(name, move || {
            while let Some(task) = served.task.take() {
                // A task that panics leaves no result, which its caller notices.
                let _ = catch_unwind(AssertUnwindSafe(task));
                served.end.put(());
            }
        })?;
        Ok(NpuThread { channel, thread: Some(thread) })
    }

    pub fn is_current(&self) -> bool {
        self.thread.as_ref().is_some_and(|handle| handle.thread().id() == thread::current().id())
    }

    /// Runs `work` on this thread.
    pub fn run<R: Send>(&self, work: impl Fn() -> R + Sync) -> R {
        let [result] = NpuThread::run_each([Some(self)], |_| work());
        result.expect("the worker was given")
    }

    /// Runs `work` on each worker given, side by side, with its index. A worker may only give itself.
    pub fn run_each<R: Send, const N: usize>(
        workers: [Option<&NpuThread>; N],
        work: impl Fn(usize) -> R + Sync,
    ) -> [Option<R>; N] {
        if workers.iter().flatten().all(|worker| worker.is_current()) {
            return array::from_fn(|index| workers[index].map(|_| work(index)));
        }
        let results: [Mutex<Option<R>>; N] = array::from_fn(|_| Mutex::new(None));
        let (work, slots) = (&work, &results);
        let tasks: [_; N] = array::from_fn(|index| move || *lock(&slots[index]) = Some(work(index)));
        let _locks = workers.map(|worker| worker.map(|worker| lock(&worker.channel.caller)));
        for (worker, task) in workers.iter().zip(&tasks) {
            // SAFETY: nothing below returns or unwinds before every task has ended.
            let task = unsafe { std::mem::transmute::<BorrowedTask<'_>, BorrowedTask<'static>>(task) };
            if let Some(worker) = worker {
                worker.channel.task.put(Some(task));
            }
        }
        for worker in workers.iter().flatten() {
            worker.channel.end.take();
        }
        array::from_fn(|index| workers[index].map(|_| lock(&results[index]).take().expect("an NPU thread panicked")))
    }
}

impl Drop for NpuThread {
    fn drop(&mut self) {
        self.channel.task.put(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
