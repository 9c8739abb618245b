//! Rank 0's backend for the nodes that other ranks run.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use offload_backends::{Backend, BackendError, Job, RemoteSegment, RemoteWork, SegmentStats, Ticket};
use offload_placement::{GraphId, Plan, Port, RankSplit, Transfer, ValueId};

use super::{
    Cluster, ClusterError,
    fingerprint::ModelFingerprint,
    mesh::Mesh,
    message::{Assignment, RankMessage, RankTiming},
};
use crate::{
    Model,
    engine::remote::{read_values, write_values},
};

/// A backend that sends a segment's inputs to other ranks, and receives its outputs from them.
pub(crate) struct WireBackend {
    plan: Arc<Plan>,
    mesh: Arc<Mesh>,
    /// See [`RankSplit::routes`].
    routes: Vec<Vec<usize>>,
    /// When each unfinished job left.
    departures: VecDeque<Instant>,
    last_work: Option<RemoteWork>,
}

impl From<ClusterError> for BackendError {
    fn from(error: ClusterError) -> Self {
        BackendError::Failed(error.to_string())
    }
}

impl Cluster {
    /// Has the other ranks begin to load their parts of `plan`.
    pub(crate) fn assign(&self, model: &Model, plan: &Plan) {
        let Some(split) = plan.split() else { return };
        let fingerprint = ModelFingerprint::of(model, model.program_of(plan));
        for part in plan.parts() {
            let assignment = Assignment {
                model: fingerprint.clone(),
                has_drafter: plan.program().draft_kind().is_some(),
                split: split.clone(),
                limits: part.plan.limits().clone(),
                placement: part.placement.clone(),
            };
            self.mesh.send(part.plan.hardware().rank(), &RankMessage::Assignment(Box::new(assignment)), &[]);
        }
    }

    /// Waits until they have.
    pub(crate) fn wait_until_loaded(&self, plan: &Plan) -> Result<(), ClusterError> {
        for rank in plan.split().map(RankSplit::other_ranks).unwrap_or_default() {
            let RankMessage::Ready = self.mesh.receive(rank)?.message else { return Err(self.mesh.unexpected(rank)) };
        }
        Ok(())
    }
}

impl WireBackend {
    pub fn new(cluster: &Cluster, plan: Arc<Plan>) -> Self {
        let (mesh, routes) = (Arc::clone(&cluster.mesh), plan.split().map(RankSplit::routes).unwrap_or_default());
        WireBackend { plan, mesh, routes, departures: VecDeque::new(), last_work: None }
    }

    fn graph_of(&self, job: &Job) -> GraphId {
        self.plan.remote_graph(&self.plan.schedule().segments[job.segment]).expect("the segment is on the wire")
    }
}

fn last_rank(route: &[usize]) -> usize {
    route[route.len() - 1]
}

/// Those of a segment's `transfers` that another rank has as these `ports`, in their order.
fn transfers_for(ports: &[(Port, ValueId)], transfers: &[Transfer]) -> Vec<Transfer> {
    let find = |value| transfers.iter().find(|transfer| transfer.value == value).expect("the value crosses the wire");
    ports.iter().map(|&(_, value)| *find(value)).collect()
}

impl Backend for WireBackend {
    fn has_queue(&self, _: offload_kernels::Phase) -> bool {
        true
    }

    fn start(&mut self, job: Job) -> Result<Ticket, BackendError> {
        let (graph, segment) = (self.graph_of(&job), &self.plan.schedule().segments[job.segment]);
        let message = RankMessage::Job { graph, batch: Box::new(job.frame.batch.clone()), timings: Vec::new() };
        self.departures.push_back(Instant::now());
        for route in &self.routes {
            let inputs = transfers_for(&self.plan.of_rank(route[0]).program()[graph].inputs, &segment.receives);
            read_values(&self.plan, &job.frame, &inputs, |values| self.mesh.send(route[0], &message, values));
        }
        Ok(Ticket { job })
    }

    fn has_ended(&self) -> bool {
        self.mesh.has_messages(self.routes.iter().map(|route| last_rank(route)))
    }

    fn finish(&mut self, Ticket { job }: Ticket) -> Result<SegmentStats, BackendError> {
        let (graph, segment) = (self.graph_of(&job), &self.plan.schedule().segments[job.segment]);
        let departure = self.departures.pop_front().expect("the job was started");
        let mut work = RemoteWork { on_wire: departure..departure, segments: Vec::new() };
        let mut bytes = 0;
        for rank in self.routes.iter().map(|route| last_rank(route)) {
            let arrival = self.mesh.receive(rank)?;
            let outputs = transfers_for(&self.plan.of_rank(rank).program()[graph].outputs, &segment.sends);
            let RankMessage::Done(timings) = &arrival.message else { return Err(self.mesh.unexpected(rank).into()) };
            let fits = write_values(&self.plan, &job.frame, &outputs, arrival.values());
            if !fits {
                return Err(self.mesh.unexpected(rank).into());
            }
            bytes += arrival.bytes.len() + timings.iter().map(|timing| timing.arrived_bytes).sum::<usize>();
            add_route(&mut work, timings, departure, arrival.time);
        }
        self.last_work = Some(work);
        Ok(SegmentStats { bytes_read: bytes as u64, ..SegmentStats::default() })
    }

    fn take_remote_work(&mut self) -> Option<RemoteWork> {
        self.last_work.take()
    }
}

/// Puts a route's timings on this rank's clock, with the time that no rank held the job divided evenly between its hops.
/// The wire's time is that of the route that came back last.
fn add_route(work: &mut RemoteWork, timings: &[RankTiming], departure: Instant, arrival: Instant) {
    let held = timings.iter().map(|timing| timing.held).sum();
    let on_wire = arrival.saturating_duration_since(departure).saturating_sub(held);
    let (hop, mut now) = (on_wire / (timings.len() as u32 + 1), departure);
    for RankTiming { rank, held, segments, .. } in timings {
        now += hop;
        for (segment, time, stats) in segments {
            let time = now + time.start..now + time.end;
            work.segments.push(RemoteSegment { rank: *rank, segment: *segment, time, stats: *stats });
        }
        now += *held;
    }
    let end = now + hop;
    if end > work.on_wire.end {
        work.on_wire = end - on_wire..end;
    }
}
