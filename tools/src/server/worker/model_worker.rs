//! Feeds requests to one model's generator, which batches them, and sends each its updates.

use std::collections::{BTreeMap, HashMap};

use offload::{AnswerId, Error, Event, Generation, Generator, Piece};

use super::{AnswerUpdate, GenerationJob};
use crate::{
    output,
    server::{Failure, models::ModelRegistry},
    show_answer,
};

/// A loaded model's generator, and the requests that it works on.
pub struct ModelWorker<'a> {
    pub generator: Generator,
    tracker: RequestTracker<'a>,
    /// A request has at most so many answers under way, so that others can come between.
    parallel: usize,
}

/// Maps the generator's answers back to their requests.
struct RequestTracker<'a> {
    models: &'a ModelRegistry,
    model: usize,
    /// By their numbers, which rise.
    requests: BTreeMap<u64, ActiveRequest>,
    answers: HashMap<AnswerId, ActiveAnswer>,
}

/// A request, with how many of its answers have been submitted and have ended.
struct ActiveRequest {
    job: GenerationJob,
    submitted: usize,
    ended: usize,
}

/// The request that an answer belongs to, and how much of it has been sent.
#[derive(Clone, Copy)]
struct ActiveAnswer {
    request: u64,
    /// The answer's index in it.
    index: usize,
    sent_logprobs: usize,
}

impl ActiveRequest {
    fn has_more(&self) -> bool {
        self.submitted < self.job.prompts.len() * self.job.copies && !self.job.updates.is_closed()
    }
}

impl<'a> ModelWorker<'a> {
    pub fn new(models: &'a ModelRegistry, model: usize, generator: Generator, parallel: usize) -> Self {
        let tracker = RequestTracker { models, model, requests: BTreeMap::new(), answers: HashMap::new() };
        let worker = ModelWorker { generator, tracker, parallel };
        worker.publish_stats();
        worker
    }

    pub fn is_idle(&self) -> bool {
        self.tracker.requests.is_empty()
    }

    pub fn add(&mut self, job: GenerationJob) {
        let number = self.tracker.requests.last_key_value().map_or(0, |(last, _)| last + 1);
        self.tracker.requests.insert(number, ActiveRequest { job, submitted: 0, ended: 0 });
        // One whose client has already gone is counted too.
        self.submit_next(number);
    }

    fn submit_next(&mut self, request: u64) {
        let ActiveRequest { job, submitted, .. } = self.tracker.requests.get_mut(&request).expect("it is under way");
        let owner = ActiveAnswer { request, index: *submitted, sent_logprobs: 0 };
        *submitted += 1;
        let (prompt, copy) = (&job.prompts[owner.index / job.copies], owner.index % job.copies);
        let mut settings = job.request.clone();
        settings.sampling.seed = settings.sampling.seed.map(|seed| seed.wrapping_add(copy as u64));
        match self.generator.submit(prompt.clone(), &settings) {
            Ok(id) => _ = self.tracker.answers.insert(id, owner),
            Err(error) => self.tracker.end(owner, Err(error)),
        }
    }

    /// An error means that a device has failed.
    pub fn step(&mut self) -> Result<(), Error> {
        let parallel = self.parallel;
        let has_room = move |it: &ActiveRequest| it.has_more() && it.submitted - it.ended < parallel;
        while let Some((&request, _)) = self.tracker.requests.iter().find(|(_, active)| has_room(active)) {
            self.submit_next(request);
        }
        let RequestTracker { requests, answers, .. } = &mut self.tracker;
        let abandoned = answers.extract_if(|_, owner| requests[&owner.request].job.updates.is_closed());
        for (id, owner) in Vec::from_iter(abandoned) {
            self.tracker.end(owner, self.generator.cancel(id).expect("it has not ended"));
        }
        // Its client may have gone between two of its answers.
        self.tracker.requests.retain(|_, active| active.ended < active.submitted || active.has_more());
        self.generator.step(|id, event| match event {
            Event::Piece(piece) => self.tracker.forward(id, piece),
            Event::Ended(outcome) => {
                let owner = self.tracker.answers.remove(&id).expect("each answer has a request");
                self.tracker.end(owner, outcome);
            }
        })?;
        self.publish_stats();
        Ok(())
    }

    fn publish_stats(&self) {
        self.tracker.models.update_stats(self.tracker.model, |stats| {
            [stats.running, stats.waiting] = self.generator.under_way();
            self.generator.engine().timings().tiers().clone_into(&mut stats.tiers);
        });
    }

    /// Ends every request.
    pub fn fail(self, failure: &Failure) {
        self.tracker.models.update_stats(self.tracker.model, |stats| [stats.running, stats.waiting] = [0, 0]);
        for ActiveRequest { job, .. } in self.tracker.requests.into_values() {
            let _ = job.updates.send((0, AnswerUpdate::Ended(Err(failure.clone()))));
        }
    }
}

impl RequestTracker<'_> {
    fn forward(&mut self, id: AnswerId, piece: Piece<'_>) {
        let owner = self.answers.get_mut(&id).expect("each answer has a request");
        let logprobs = piece.logprobs[owner.sent_logprobs..].to_vec();
        owner.sent_logprobs = piece.logprobs.len();
        let update =
            AnswerUpdate::Piece { part: piece.part, kind: piece.kind.clone(), text: piece.text.to_owned(), logprobs };
        let _ = self.requests[&owner.request].job.updates.send((owner.index, update));
    }

    fn end(&mut self, ActiveAnswer { request, index, .. }: ActiveAnswer, outcome: Result<Generation, Error>) {
        let active = self.requests.get_mut(&request).expect("it is under way");
        active.ended += 1;
        let (job, is_last) = (&active.job, active.ended == active.submitted && !active.has_more());
        let (updates, prompt_tokens) = (job.updates.clone(), job.prompts[index / job.copies].token_ids.len());
        let outcome = outcome.map(Box::new).map_err(|error| Failure::from(error).blaming(job.grammar_field));
        if let Ok(answer) = &outcome {
            self.models.update_stats(self.model, |stats| stats.add(prompt_tokens, answer));
        }
        if is_last {
            let answers = active.ended;
            // The client may send its next request at once, so its place in the queue is freed first.
            self.requests.remove(&request);
            if let Ok(last) = &outcome {
                self.log(answers, prompt_tokens, last, updates.is_closed());
            }
        }
        let _ = updates.send((index, AnswerUpdate::Ended(outcome)));
    }

    fn log(&self, answers: usize, prompt_tokens: usize, last: &Generation, is_cancelled: bool) {
        self.models.update_stats(self.model, |stats| {
            let count = if is_cancelled { &mut stats.cancelled } else { &mut stats.answered };
            *count += 1;
        });
        let name =
            if self.models.names.len() > 1 { format!("{}: ", self.models.names[self.model]) } else { String::new() };
        let which = if answers > 1 { format!("the last of {answers} answers: ") } else { String::new() };
        let ending = if is_cancelled { "cancelled" } else { last.finish_reason.name() };
        output::tell(format_args!("{name}{which}{}; {ending}", show_answer::speeds(prompt_tokens, last)));
    }
}
