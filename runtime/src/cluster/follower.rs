//! The main loop of a rank other than 0: it reports its hardware, loads its part of the model, and runs jobs.

use std::{collections::VecDeque, convert::Infallible, time::Instant};

use offload_placement::{GraphId, Transfer};

use super::{
    Cluster, ClusterError,
    fingerprint::ModelFingerprint,
    mesh::ReceivedMessage,
    message::{Assignment, RankMessage, RankTiming},
};
use crate::{
    Error, Machine, Model,
    engine::{
        Engine,
        remote::{read_values, write_values},
    },
    files::StoredHardware,
};

/// A job that this rank's engine has started and not yet finished.
struct RunningJob {
    graph: GraphId,
    arrival: Instant,
    arrived_bytes: usize,
    timings: Vec<RankTiming>,
}

/// The ranks before and after this one on its route.
#[derive(Clone, Copy)]
struct Neighbours {
    previous: usize,
    next: usize,
}

impl Cluster {
    /// On a rank other than 0, works for rank 0 until that leaves. Without a model, it can only be planned for.
    pub fn follow(&self, machine: &Machine, model: Option<&Model>) -> Result<(), Error> {
        match self.work(machine, model) {
            Err(Error::Cluster(ClusterError::Ended)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn work(&self, machine: &Machine, model: Option<&Model>) -> Result<Infallible, Error> {
        let report = serde_json::json!(StoredHardware::new(machine.hardware())).to_string();
        self.mesh.send(0, &RankMessage::Hardware(report), &[]);
        let (assignment, model) = loop {
            match (self.mesh.receive(0)?.message, model) {
                (RankMessage::Ping, _) => self.mesh.send(0, &RankMessage::Ping, &[]),
                (RankMessage::Assignment(assignment), Some(model)) => break (assignment, model),
                _ => return Err(self.mesh.unexpected(0).into()),
            }
        };
        let mut engine = load(machine, model, &assignment)?;
        self.mesh.send(0, &RankMessage::Ready, &[]);
        let route = assignment.split.routes().into_iter().find(|route| route.contains(&self.rank()));
        let ring = [&[0][..], &route.expect("it has a part"), &[0]].concat();
        let around = ring.windows(3).find(|around| around[1] == self.rank()).expect("it is on its route");
        self.run_jobs(&mut engine, Neighbours { previous: around[0], next: around[2] })
    }

    fn run_jobs(&self, engine: &mut Engine, Neighbours { previous, next }: Neighbours) -> Result<Infallible, Error> {
        let (mut running, mut waiting) = (VecDeque::new(), None);
        loop {
            if waiting.is_none() && (running.is_empty() || self.mesh.has_messages([previous].into_iter())) {
                waiting = Some(self.mesh.receive(previous)?);
            }
            let has_room = |arrival: &mut ReceivedMessage| match &arrival.message {
                RankMessage::Job { graph, batch, .. } => engine.has_room_for(*graph, batch.phase),
                _ => true,
            };
            match waiting.take_if(has_room) {
                Some(arrival) => running.push_back(self.take_job(engine, arrival, previous)?),
                None => self.pass_on(engine, running.pop_front().expect("an idle engine has room"), next)?,
            }
        }
    }

    fn take_job(&self, engine: &mut Engine, mut arrival: ReceivedMessage, from: usize) -> Result<RunningJob, Error> {
        let RankMessage::Job { graph, batch, timings } = std::mem::replace(&mut arrival.message, RankMessage::Ready)
        else {
            return Err(self.mesh.unexpected(from).into());
        };
        let mut fits = false;
        engine.submit_batch(graph, *batch, |plan, frame| {
            fits = write_values(plan, frame, &transfers(&plan.schedule().passes[graph.0].inputs), arrival.values());
        })?;
        let running = RunningJob { graph, arrival: arrival.time, arrived_bytes: arrival.bytes.len(), timings };
        if fits { Ok(running) } else { Err(self.mesh.unexpected(from).into()) }
    }

    /// Finishes the oldest job, and sends it on.
    fn pass_on(&self, engine: &mut Engine, job: RunningJob, next: usize) -> Result<(), Error> {
        let RunningJob { graph, arrival, arrived_bytes, mut timings } = job;
        let (plan, frame, records) = engine.collect_batch()?;
        let segments = records.iter().map(|it| (it.segment, it.start - arrival..it.end - arrival, it.stats)).collect();
        timings.push(RankTiming { rank: self.rank(), held: arrival.elapsed(), arrived_bytes, segments });
        let message = match next {
            0 => RankMessage::Done(timings),
            _ => RankMessage::Job { graph, batch: Box::new(frame.batch.clone()), timings },
        };
        let outputs = transfers(&plan.schedule().passes[graph.0].outputs);
        read_values(plan, frame, &outputs, |values| self.mesh.send(next, &message, values));
        Ok(())
    }
}

fn transfers<Port>(ports: &[(Port, Transfer)]) -> Vec<Transfer> {
    ports.iter().map(|(_, transfer)| *transfer).collect()
}

fn load(machine: &Machine, model: &Model, assignment: &Assignment) -> Result<Engine, Error> {
    let Assignment { model: fingerprint, has_drafter, split, limits, placement } = assignment;
    let program = if *has_drafter { model.whole_program() } else { &model.network().program };
    if !fingerprint.matches(&ModelFingerprint::of(model, program)) {
        return Err(ClusterError::OtherModel.into());
    }
    model.load_plan(machine, split.lower(program, machine.hardware(), limits, placement)?)
}
