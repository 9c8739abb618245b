//! The worker thread, which owns the generators. It steps them in turn, and takes commands in between.

mod model_worker;

use std::{
    collections::BTreeMap,
    sync::mpsc::{Receiver, Sender},
};

use offload::{Error, Generation, Generator, Prompt, Request, TokenLogprob, text::PartKind};
use tokio::sync::mpsc::UnboundedSender;

use self::model_worker::ModelWorker;
use super::{Failure, handler::Admission, models::ModelRegistry};
use crate::output;

/// A message to the worker thread.
pub enum WorkerCommand {
    Answer(Box<GenerationJob>),
    /// A model has been loaded.
    Add(usize, Box<Generator>),
    /// A model has no more requests, and its generator is to be handed back.
    Remove(usize, Sender<Generator>),
}

/// A tokenized request, which asks for `copies` answers to each of its prompts.
pub struct GenerationJob {
    pub prompts: Vec<Prompt>,
    pub copies: usize,
    pub request: Request,
    /// Each update has the index of its answer. It closes when the client has gone.
    pub updates: UnboundedSender<(usize, AnswerUpdate)>,
    /// Once a prompt has been taken, only its grammar can still fail through the client's fault.
    pub grammar_field: &'static str,
    pub admission: Admission,
}

/// A message from the worker thread about one answer: more of its text, or its end.
pub enum AnswerUpdate {
    /// `logprobs` are those that are new.
    Piece {
        part: usize,
        kind: PartKind,
        text: String,
        logprobs: Vec<TokenLogprob>,
    },
    Ended(Result<Box<Generation>, Failure>),
}

/// Works until every sender of commands has gone, or the device of an only model fails.
pub fn work(commands: Receiver<WorkerCommand>, models: &ModelRegistry, parallel: usize) -> Result<(), Error> {
    let mut workers: BTreeMap<usize, ModelWorker> = BTreeMap::new();
    loop {
        let is_idle = workers.values().all(ModelWorker::is_idle);
        let Ok(awaited) = is_idle.then(|| commands.recv()).transpose() else { return Ok(()) };
        for command in awaited.into_iter().chain(commands.try_iter()) {
            match command {
                WorkerCommand::Answer(job) => match workers.get_mut(&job.admission.lease.model) {
                    Some(worker) => worker.add(*job),
                    None => _ = job.updates.send((0, AnswerUpdate::Ended(Err(Failure::unavailable())))),
                },
                WorkerCommand::Add(model, generator) => {
                    workers.insert(model, ModelWorker::new(models, model, *generator, parallel));
                }
                WorkerCommand::Remove(model, back) => {
                    if let Some(worker) = workers.remove(&model) {
                        let _ = back.send(worker.generator);
                    }
                }
            }
        }
        let mut failures = Vec::new();
        for (&model, worker) in workers.iter_mut().filter(|(_, worker)| !worker.is_idle()) {
            if let Err(error) = worker.step() {
                failures.push((model, error));
            }
        }
        for (model, error) in failures {
            models.mark_failed(model);
            if let Some(worker) = workers.remove(&model) {
                worker.fail(&Failure::from(&error));
            }
            if models.names.len() == 1 {
                return Err(error);
            }
            output::tell(format_args!("error: {} has stopped: {error}", models.names[model]));
        }
    }
}
