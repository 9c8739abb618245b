//! Mock devices that compute on the CPU, record each call in a shared log, and wait or fail where a test says.

use std::{
    sync::{Arc, Condvar, Mutex},
    thread::{self, ThreadId},
    time::Duration,
};

use offload::engine::Engine;
use offload_backends::{Backend, BackendError, Job, SegmentStats, Ticket, cpu::CpuBackend};
use offload_kernels::Phase;
use offload_placement::{DeviceId, Placement};

use crate::support::rig::CpuRig;

/// Only a test that is failing ever waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Whether a mock device has a queue, as a GPU does, or blocks its caller, as the CPU does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MockKind {
    Queued,
    Blocking,
}

/// A point in a job's life on a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendCall {
    /// `Backend::start` is called.
    Start,
    /// `Backend::finish` is called.
    Finish,
    /// `Backend::finish` returns.
    End,
}

/// One entry of the log: which device reached which call, for which job and on which thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallEvent {
    pub call: BackendCall,
    pub device: usize,
    /// Batches are told apart by their first position, so a test has one sequence and full batches.
    pub batch: usize,
    pub segment: usize,
    pub thread: ThreadId,
}

/// The calls of all mock devices, in the order that they happened.
#[derive(Default)]
pub struct CallLog {
    events: Mutex<Vec<CallEvent>>,
    grown: Condvar,
}

impl CallLog {
    pub fn events(&self) -> Vec<CallEvent> {
        self.events.lock().unwrap().clone()
    }

    /// Where in the log `device` made this call for `batch`.
    pub fn index_of(&self, call: BackendCall, device: usize, batch: usize) -> usize {
        let is_wanted = |event: &CallEvent| (event.call, event.device, event.batch) == (call, device, batch);
        self.events().iter().position(is_wanted).expect("the call was made")
    }

    /// Returns once there is such an event.
    pub fn wait_until(&self, is_awaited: impl Fn(&CallEvent) -> bool) -> Result<(), BackendError> {
        let events = self.events.lock().unwrap();
        let waited = self.grown.wait_timeout_while(events, TIMEOUT, |events| !events.iter().any(&is_awaited));
        let (events, wait) = waited.unwrap();
        if wait.timed_out() {
            return Err(BackendError::Failed(format!("it waited in vain after {events:#?}")));
        }
        Ok(())
    }

    /// Returns once `device` has made such a call for `batch`.
    pub fn wait_for(&self, call: BackendCall, device: usize, batch: usize) -> Result<(), BackendError> {
        self.wait_until(|event| (event.call, event.device, event.batch) == (call, device, batch))
    }
}

/// A test's callback, which runs after each event is logged and may wait or fail.
type CallHook = Arc<dyn Fn(&CallLog, CallEvent) -> Result<(), BackendError> + Send + Sync>;

/// A CPU backend that logs each call and then runs the hook.
struct MockBackend {
    cpu: CpuBackend,
    device: usize,
    kind: MockKind,
    batch_rows: usize,
    log: Arc<CallLog>,
    hook: CallHook,
}

impl MockBackend {
    fn record(&self, call: BackendCall, job: &Job) -> Result<(), BackendError> {
        let batch = job.frame.batch.rows[0].position as usize / self.batch_rows;
        let event =
            CallEvent { call, device: self.device, batch, segment: job.segment, thread: thread::current().id() };
        self.log.events.lock().unwrap().push(event);
        self.log.grown.notify_all();
        (self.hook)(&self.log, event)
    }
}

impl Backend for MockBackend {
    fn has_queue(&self, _: Phase) -> bool {
        self.kind == MockKind::Queued
    }

    fn start(&mut self, job: Job) -> Result<Ticket, BackendError> {
        self.record(BackendCall::Start, &job)?;
        self.cpu.start(job)
    }

    fn finish(&mut self, ticket: Ticket) -> Result<SegmentStats, BackendError> {
        let job = ticket.job.clone();
        self.record(BackendCall::Finish, &job)?;
        let stats = self.cpu.finish(ticket)?;
        self.record(BackendCall::End, &job)?;
        Ok(stats)
    }
}

/// A machine of mock devices: the host, and a device of each of `kinds`.
pub struct MockMachine<'a> {
    pub rig: &'a CpuRig,
    pub kinds: &'a [MockKind],
    /// The device of each node.
    pub homes: &'a [usize],
    /// The least number of batches in flight.
    pub depth: usize,
}

impl MockMachine<'_> {
    pub fn engine(
        &self,
        hook: impl Fn(&CallLog, CallEvent) -> Result<(), BackendError> + Send + Sync + 'static,
    ) -> (Engine, Arc<CallLog>) {
        let (log, hook): (_, CallHook) = (Arc::<CallLog>::default(), Arc::new(hook));
        let homes = self.homes.iter().copied().map(DeviceId).collect();
        let placement = Placement { pipeline_depth: self.depth, ..Placement::new(homes) };
        let engine = self.rig.engine_for(1 + self.kinds.len(), &placement, |device, cpu| {
            let kind = if device == 0 { MockKind::Blocking } else { self.kinds[device - 1] };
            let batch_rows = self.rig.limits.batch_rows;
            Box::new(MockBackend { cpu, device, kind, batch_rows, log: Arc::clone(&log), hook: Arc::clone(&hook) })
        });
        (engine, log)
    }
}
