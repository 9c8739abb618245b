//! Tracks the dependencies between the segments of the batches in flight, to tell which can start. It runs nothing.

use std::{ops::Range, sync::Arc};

use offload_placement::{DeviceId, GraphId, Plan};

/// One segment of one batch. The order is that in which a single device would run them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentTask {
    /// Batches are numbered as they are submitted.
    pub batch: usize,
    pub segment: usize,
}

/// Whether a task has started, or finished.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TaskState {
    Waiting,
    Started,
    Finished,
}

/// The state of each segment of one batch.
#[derive(Clone)]
struct BatchProgress {
    /// By segment.
    states: Vec<TaskState>,
    /// For each device, its first segment that is waiting.
    next: Vec<Option<usize>>,
    unfinished: usize,
}

/// The state of every batch in flight.
pub(super) struct Dataflow {
    plan: Arc<Plan>,
    /// By frame.
    progress: Vec<BatchProgress>,
    /// For each segment, its device's next in the same graph.
    successors: Vec<Option<usize>>,
    /// The numbers of the batches in flight.
    pub in_flight: Range<usize>,
    /// The last batch that found no other in flight.
    first_of_run: usize,
}

impl Dataflow {
    pub fn new(plan: Arc<Plan>) -> Self {
        let (schedule, devices) = (plan.schedule(), plan.devices().count());
        let segments = &schedule.segments;
        let mut successors = vec![None; segments.len()];
        for (index, segment) in segments.iter().enumerate() {
            let own = segment.after.iter().filter(|&&earlier| segments[earlier].device == segment.device);
            if let Some(&previous) = own.max() {
                successors[previous] = Some(index);
            }
        }
        let idle = BatchProgress {
            states: vec![TaskState::Finished; segments.len()],
            next: vec![None; devices],
            unfinished: 0,
        };
        Dataflow {
            progress: vec![idle; schedule.batches_in_flight],
            successors,
            in_flight: 0..0,
            first_of_run: 0,
            plan,
        }
    }

    /// Batches take the frames in turn. One that is in flight alone takes the first, which is then in cache.
    pub fn frame_of(&self, batch: usize) -> usize {
        (batch - self.first_of_run) % self.progress.len()
    }

    fn progress(&self, batch: usize) -> &BatchProgress {
        &self.progress[self.frame_of(batch)]
    }

    /// Puts another batch in flight, beside any of the same graph. Returns its frame.
    pub fn open(&mut self, graph: GraphId) -> usize {
        if self.in_flight.is_empty() {
            self.first_of_run = self.in_flight.end;
        }
        let frame = self.frame_of(self.in_flight.end);
        let (schedule, progress) = (self.plan.schedule(), &mut self.progress[frame]);
        let segments = schedule.passes[graph.0].segments.clone();
        progress.unfinished = segments.len();
        for index in segments {
            progress.states[index] = TaskState::Waiting;
            if schedule.segments[index].is_first {
                progress.next[schedule.segments[index].device.0] = Some(index);
            }
        }
        self.in_flight.end += 1;
        frame
    }

    /// The next task of `device` in a batch, if it can start.
    pub fn ready(&self, batch: usize, device: DeviceId) -> Option<SegmentTask> {
        let segments = &self.plan.schedule().segments;
        let segment = self.progress(batch).next[device.0]?;
        // A device keeps its jobs in order, so one may be queued behind another that it needs.
        let has_passed = |batch: usize, earlier: usize| {
            let needed = if segments[earlier].device == device { TaskState::Started } else { TaskState::Finished };
            self.progress(batch).states[earlier] >= needed
        };
        let has_inputs = segments[segment].after.iter().all(|&earlier| has_passed(batch, earlier));
        let has_caches = batch == self.in_flight.start || has_passed(batch - 1, segments[segment].after_previous);
        (has_inputs && has_caches).then_some(SegmentTask { batch, segment })
    }

    pub fn mark_started(&mut self, SegmentTask { batch, segment }: SegmentTask) {
        let (frame, device) = (self.frame_of(batch), self.plan.schedule().segments[segment].device);
        self.progress[frame].states[segment] = TaskState::Started;
        self.progress[frame].next[device.0] = self.successors[segment];
    }

    pub fn mark_finished(&mut self, SegmentTask { batch, segment }: SegmentTask) {
        let frame = self.frame_of(batch);
        self.progress[frame].states[segment] = TaskState::Finished;
        self.progress[frame].unfinished -= 1;
    }

    /// Takes the oldest batch out of flight, if it has ended, and returns its frame.
    pub fn close_oldest(&mut self) -> Option<usize> {
        let oldest = self.in_flight.start;
        if self.progress(oldest).unfinished > 0 {
            return None;
        }
        self.in_flight.start += 1;
        Some(self.frame_of(oldest))
    }
}

/// For each segment, whether another device has one of the same batch that could run at the same time.
pub(super) fn find_overlaps(plan: &Plan) -> Vec<bool> {
    let schedule = plan.schedule();
    let mut overlaps = vec![false; schedule.segments.len()];
    for pass in &schedule.passes {
        for later in pass.segments.clone() {
            // It waits for none of the segments between the last that it names and itself.
            let last_awaited = schedule.segments[later].after.iter().max();
            let beside = last_awaited.map_or(pass.segments.start, |last| last + 1)..later;
            if !beside.is_empty() {
                overlaps[beside.start..=later].fill(true);
            }
        }
    }
    overlaps
}
