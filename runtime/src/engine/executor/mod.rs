//! The executor: one dataflow loop over any number of devices and batches in flight.
//!
//! The loop starts every job that can start, finishes one, and goes round again. It always runs on the calling thread.
//! What differs between jobs is only who does their work, which [`Executor::runner_of`] decides.

mod dataflow;
mod driver;
mod timed;
mod worker;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crossbeam::sync::Parker;
use offload_backends::{Backend, BackendError, Frame, Job, RemoteSegment, gpu::ExpertRates};
use offload_kernels::Phase;
use offload_placement::{DeviceId, GraphId, Plan};

use self::{
    dataflow::{Dataflow, SegmentTask, find_overlaps},
    driver::{DeviceDriver, JobRunner},
    timed::FinishedJob,
    worker::stay_awake,
};
use super::{EngineError, Record};

/// While a worker runs, the calling thread asks this often whether other ranks have done. Each time takes a core from it.
const NAP: Duration = Duration::from_millis(5);

/// Runs batches through a plan's segments, on all its devices.
pub(super) struct Executor {
    plan: Arc<Plan>,
    /// By device.
    drivers: Vec<DeviceDriver>,
    dataflow: Dataflow,
    /// Jobs hold their frame until they are finished. Between batches, the executor is its only holder.
    frames: Vec<Arc<Frame>>,
    /// By frame.
    records: Vec<Vec<Record>>,
    /// By segment.
    overlaps: Vec<bool>,
    wire: Option<DeviceId>,
    /// The graph and the phase of the batches in flight.
    graph: GraphId,
    phase: Phase,
    /// Where the calling thread sleeps until a worker ends a job.
    parker: Parker,
}

impl Executor {
    /// Takes a backend for each of the plan's devices.
    pub fn new(plan: Arc<Plan>, backends: Vec<Box<dyn Backend>>) -> Result<Self, EngineError> {
        assert_eq!(backends.len(), plan.devices().count(), "every device needs a backend");
        let (segments, frames) = (&plan.schedule().segments, plan.schedule().batches_in_flight);
        let parker = Parker::new();
        let mut drivers = Vec::new();
        for (device, backend) in plan.devices().zip(backends) {
            let own = segments.iter().filter(|segment| segment.device == device).count();
            let mut driver = DeviceDriver::new(backend, own * frames);
            // A device that runs everything has nothing to work beside.
            if 0 < own && own < segments.len() && plan.hardware().wire() != Some(device) {
                let name = format!("offload-{}", plan.hardware().label(device));
                let spawned = driver.spawn_worker(name, parker.unparker().clone());
                spawned.map_err(|cause| EngineError::of_device(plan.hardware(), device, cause))?;
            }
            drivers.push(driver);
        }
        Ok(Executor {
            drivers,
            dataflow: Dataflow::new(Arc::clone(&plan)),
            frames: (0..frames).map(|index| Arc::new(Frame::new(&plan, index))).collect(),
            records: (0..frames).map(|_| Vec::with_capacity(segments.len())).collect(),
            overlaps: find_overlaps(&plan),
            wire: plan.hardware().wire(),
            graph: GraphId::TEXT,
            phase: Phase::Prefill,
            parker,
            plan,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.dataflow.in_flight.is_empty()
    }

    /// How often the devices' expert caches have seen each expert chosen. The executor must be idle.
    pub fn expert_rates(&self) -> ExpertRates {
        self.drivers.iter().flat_map(DeviceDriver::expert_rates).collect()
    }

    /// Calls a device's backend, while no batch is in flight.
    pub fn call(
        &self,
        device: DeviceId,
        call: impl FnOnce(&mut dyn Backend) -> Result<(), BackendError>,
    ) -> Result<(), EngineError> {
        assert!(self.is_idle(), "a batch is in flight");
        self.drivers[device.0].call(call).map_err(|cause| EngineError::of_device(self.plan.hardware(), device, cause))
    }

    /// Whether such a batch can be submitted now.
    ///
    /// A batch of generated rows is in flight alone. It should not queue behind a prompt's long segments, and a GPU's expert
    /// cache changes only between batches. Only while they are on other ranks can several follow each other.
    pub fn has_room_for(&self, graph: GraphId, phase: Phase) -> bool {
        let can_overlap = phase == Phase::Prefill || self.plan.stages() > 1 && graph == GraphId::TEXT;
        let is_more = (graph, phase) == (self.graph, self.phase) && can_overlap;
        self.is_idle() || is_more && self.dataflow.in_flight.len() < self.frames.len()
    }

    /// Puts a batch in flight, whose rows and input ports `fill` writes.
    pub fn submit(&mut self, graph: GraphId, phase: Phase, fill: impl FnOnce(&mut Frame)) -> Result<(), EngineError> {
        assert!(self.has_room_for(graph, phase), "the batch must wait");
        let index = self.dataflow.open(graph);
        let frame = Arc::get_mut(&mut self.frames[index]).expect("a backend keeps no job that it has finished");
        frame.batch.reset(phase);
        fill(frame);
        self.records[index].clear();
        (self.graph, self.phase) = (graph, phase);
        self.start_ready_tasks()
    }

    /// Runs until the oldest batch has ended. Returns its frame, and a record of each of its segments.
    ///
    /// Later batches go on meanwhile. After an error, the executor can only be dropped.
    pub fn collect(&mut self) -> Result<(&Frame, &[Record]), EngineError> {
        assert!(!self.is_idle(), "no batch is in flight");
        // Generated rows may have waited for the batch that was collected last.
        self.start_ready_tasks()?;
        loop {
            if let Some(frame) = self.dataflow.close_oldest() {
                return Ok((&self.frames[frame], &self.records[frame]));
            }
            match self.next_to_finish() {
                Some(device) => {
                    self.finish_oldest_task(device)?;
                    self.start_ready_tasks()?;
                }
                None => self.wait_for_an_outcome(),
            }
        }
    }

    /// A prompt's segments are long, and whichever ends first must be followed up at once. So they all go to workers,
    /// the host's too, and the calling thread stays free to hand them out.
    ///
    /// A generated token's segments take no longer than waking a thread. So the calling thread queues them, or runs
    /// them itself, unless it would then hold up another device.
    fn runner_of(&self, device: DeviceId, segment: usize) -> JobRunner {
        let driver = &self.drivers[device.0];
        if self.wire == Some(device) {
            JobRunner::Ranks
        } else if driver.has_worker() && self.phase == Phase::Prefill {
            JobRunner::Worker
        } else if driver.has_queue(self.phase) {
            JobRunner::Queue
        } else if device != DeviceId::HOST && self.overlaps[segment] {
            JobRunner::Worker
        } else {
            JobRunner::Caller
        }
    }

    /// One pass is enough: a start frees only tasks of the same device, in the same batch or a later one.
    fn start_ready_tasks(&mut self) -> Result<(), EngineError> {
        for batch in self.dataflow.in_flight.clone() {
            let must_wait = self.phase == Phase::Decode && batch != self.dataflow.in_flight.start;
            let wire = self.wire;
            for device in self.plan.devices().filter(|&device| !must_wait || wire == Some(device)) {
                while let Some(task) = self.dataflow.ready(batch, device) {
                    let runner = self.runner_of(device, task.segment);
                    if !self.drivers[device.0].accepts(runner) {
                        break;
                    }
                    self.start_task(device, task, runner)?;
                }
            }
        }
        Ok(())
    }

    fn start_task(&mut self, device: DeviceId, task: SegmentTask, runner: JobRunner) -> Result<(), EngineError> {
        let frame = Arc::clone(&self.frames[self.dataflow.frame_of(task.batch)]);
        let started = self.drivers[device.0].start(task, Job { segment: task.segment, frame }, runner);
        started.map_err(|cause| EngineError::of_device(self.plan.hardware(), device, cause))?;
        self.dataflow.mark_started(task);
        Ok(())
    }

    /// The device whose oldest job is best finished next. `None` if a worker or other ranks must be waited for.
    fn next_to_finish(&self) -> Option<DeviceId> {
        let busy = self.plan.devices().filter_map(|device| Some((self.drivers[device.0].oldest()?, device)));
        if let Some((_, device)) = busy.clone().find(|(_, device)| self.drivers[device.0].has_outcome()) {
            return Some(device);
        }
        // Queues and workers go on by themselves, so they are waited for only when there is nothing else to do.
        let is_only_busy_device = busy.clone().count() == 1;
        let most_urgent = busy.min_by_key(|&((task, runner), _)| (runner != JobRunner::Caller, task));
        let ((_, runner), device) = most_urgent.expect("a batch in flight has a job under way");
        match runner {
            JobRunner::Caller | JobRunner::Queue => Some(device),
            JobRunner::Ranks => is_only_busy_device.then_some(device),
            JobRunner::Worker => None,
        }
    }

    fn finish_oldest_task(&mut self, device: DeviceId) -> Result<(), EngineError> {
        let finished = self.drivers[device.0].finish();
        let (task, FinishedJob { start, end, stats, remote }) =
            finished.map_err(|cause| EngineError::of_device(self.plan.hardware(), device, cause))?;
        self.dataflow.mark_finished(task);
        let frame = self.dataflow.frame_of(task.batch);
        let (SegmentTask { batch, segment }, load) = (task, self.frames[frame].batch.load());
        self.frames[frame].set_duration(segment, end - start);
        let record = Record { rank: 0, device, batch, segment, load, start, end, stats };
        let Some(remote) = remote else {
            self.records[frame].push(record);
            return Ok(());
        };
        self.records[frame].push(Record { start: remote.on_wire.start, end: remote.on_wire.end, ..record });
        for RemoteSegment { rank, segment, time, stats } in remote.segments {
            let device = self.plan.of_rank(rank).schedule().segments[segment].device;
            self.records[frame].push(Record {
                rank,
                device,
                segment,
                start: time.start,
                end: time.end,
                stats,
                ..record
            });
        }
        Ok(())
    }

    /// May return early, so the caller looks again.
    fn wait_for_an_outcome(&self) {
        let has_outcome = || self.drivers.iter().any(DeviceDriver::has_outcome);
        if self.phase == Phase::Decode {
            stay_awake(has_outcome);
        }
        if has_outcome() {
            return;
        }
        if self.drivers.iter().any(DeviceDriver::awaits_ranks) {
            self.parker.park_timeout(NAP);
        } else {
            self.parker.park();
        }
    }
}

/// A backend's panics are caught inside its lock, so poison means nothing here.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
