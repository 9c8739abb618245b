//! Text generation: a loaded model with its tokenizer, which works on one answer or on several at once.

mod answer;
mod capacity;
mod disk_cache;
mod drafting;
mod extra_outputs;
mod image_prompter;
mod micro_batches;
mod pacing;
mod prefix_cache;
mod prompt_images;
mod prompter;
mod request;
mod running;
mod sampler_chain;
mod scheduler;
mod thinking_budget;
mod transcript;

use std::{num::NonZeroUsize, ops::ControlFlow, panic, sync::Arc, thread, time::Instant};

pub use prompter::Prompter;
pub use request::{AnswerId, Event, FinishReason, Generation, Piece, Prompt, Request, Savings, Timing, TokenLogprob};

use crate::{
    CacheFolder, ClusterError, DeviceOptions, DrafterChoice, Error, Machine, Model, PlanOptions, Task, TextOptions,
    TextSource,
    engine::Engine,
    placement::{Hardware, Plan},
    progress::ProgressReporter,
    text::{Chat, PartKind},
    vision::ImageEncoder,
};
use answer::Answer;
use disk_cache::DiskCache;
use scheduler::Scheduler;

/// The setting of speculative decoding, which drafts from repeats in the text and with the model's drafter. The answer
/// is the same with or without it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speculation {
    /// As many as the cost model expects to pay.
    #[default]
    Auto,
    /// This many wherever there is a guess and room in the step, whatever they cost. The clock has no say in it.
    Fixed(usize),
    /// None.
    Off,
}

impl Speculation {
    /// What a plan for it does with the model's drafter.
    pub fn drafter_choice(self) -> DrafterChoice {
        match self {
            Speculation::Auto => DrafterChoice::Auto,
            Speculation::Fixed(1..) => DrafterChoice::On,
            Speculation::Fixed(0) | Speculation::Off => DrafterChoice::Off,
        }
    }
}

/// The settings for loading a [`Generator`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Which devices to use, and how much of them.
    pub devices: DeviceOptions,
    /// What the plan must provide for. Its `drafter` follows from `speculation`.
    pub plan: PlanOptions,
    /// Stand-ins for the model's tokenizer and template.
    pub text: TextOptions,
    /// Whether to use speculative decoding.
    pub speculation: Speculation,
    /// For a server: how many answers to work on at once, up to [`Options::MAX_PARALLEL`].
    /// The default context is then as long as fits, up to 131,072.
    pub parallel: Option<NonZeroUsize>,
    /// The folder in which prompts' KV caches are kept for later runs.
    pub cache: Option<CacheFolder>,
}

impl Options {
    /// The most answers in one step.
    pub const MAX_PARALLEL: usize = 64;

    fn most_answers(&self) -> Option<usize> {
        self.parallel.map(|count| count.get().min(Options::MAX_PARALLEL))
    }

    /// What [`Generator::load`] plans `model` with, on this hardware.
    pub fn plan_options(&self, model: &Model, hardware: &Hardware) -> Result<PlanOptions, Error> {
        let plan = PlanOptions { drafter: self.speculation.drafter_choice(), ..self.plan.clone() };
        match self.most_answers() {
            Some(count) => capacity::for_serving(model, hardware, &plan, count),
            None => Ok(plan),
        }
    }
}

/// A loaded model that generates text. It caches prefixes, for prompts that begin the same way.
///
/// [`Generator::generate`] gives one answer. For several at once, [`Generator::submit`] each and call
/// [`Generator::step`] until it is idle.
pub struct Generator {
    machine: Machine,
    scheduler: Scheduler,
    prompter: Arc<Prompter>,
    /// If the model has a vision tower, and room for it.
    encoder: Option<ImageEncoder>,
    /// Reports the progress of prefill, while there is any.
    reading: Option<ProgressReporter>,
    submitted: u64,
    load_s: f64,
}

impl Generator {
    /// Finds the devices, plans the model and loads it. The tokenizer loads meanwhile.
    pub fn load(model: &Model, options: &Options) -> Result<Generator, Error> {
        let start = Instant::now();
        let source = TextSource::new(model.checkpoint(), &options.text);
        let load = || {
            let machine = Machine::detect(&options.devices)?;
            if options.cache.is_some() && machine.hardware().wire().is_some() {
                return Err(ClusterError::CacheFolder.into());
            }
            let engine = model.load(&machine, &options.plan_options(model, machine.hardware())?)?;
            Ok::<_, Error>((engine, machine))
        };
        let read_tokenizer = || {
            let tokenizer = source.tokenizer()?;
            model.check_draft_tokenizer(&tokenizer).map(|()| tokenizer)
        };
        let (loaded, tokenizer) = thread::scope(|scope| {
            let tokenizer = thread::Builder::new().spawn_scoped(scope, read_tokenizer).map_err(Error::Thread)?;
            Ok::<_, Error>((load(), tokenizer.join().unwrap_or_else(|payload| panic::resume_unwind(payload))))
        })?;
        let (engine, machine) = loaded?;
        let (tower, encoder) = match model.plan_tower(engine.plan(), machine.hardware(), &options.plan) {
            Ok(plan) => {
                let tower = model.tower()?;
                (Ok(Arc::clone(tower)), Some(ImageEncoder::new(Arc::clone(tower), plan)))
            }
            Err(error) => (Err(error), None),
        };
        let prompter = Arc::new(Prompter::new(source, tokenizer?, engine.plan(), tower)?);
        let disk = options.cache.clone().map(|folder| DiskCache::new(folder, model, &machine, &engine));
        let scheduler = Scheduler::new(engine, options.most_answers().unwrap_or(1), options.speculation, disk);
        Ok(Generator {
            machine,
            scheduler,
            prompter,
            encoder,
            reading: None,
            submitted: 0,
            load_s: start.elapsed().as_secs_f64(),
        })
    }

    /// The devices that were found.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The engine, with its plan and its timings.
    pub fn engine(&self) -> &Engine {
        &self.scheduler.engine
    }

    /// The plan of its vision tower, if it can be shown images.
    pub fn tower_plan(&self) -> Option<&Plan> {
        self.encoder.as_ref().map(ImageEncoder::plan)
    }

    /// See [`Engine::keep_records`].
    pub fn keep_records(&mut self) {
        self.scheduler.engine.keep_records();
    }

    /// What makes its prompts.
    pub fn prompter(&self) -> &Arc<Prompter> {
        &self.prompter
    }

    /// Short for [`Prompter::chat`].
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Prompt, Error> {
        self.prompter.chat(chat)
    }

    /// Short for [`Prompter::raw`].
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt, Error> {
        self.prompter.raw(text)
    }

    /// Generates an answer, passing each new piece of its text to `on_text`, which may end it.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        request: &Request,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation, Error> {
        self.stream(prompt, request, |piece| match piece {
            Some(Piece { kind: PartKind::Text, text, .. }) => on_text(text),
            _ => ControlFlow::Continue(()),
        })
    }

    /// Like [`Generator::generate`], with thinking and calls too. `watch` also gets `None` after each step, so that
    /// it can end the answer during a long prompt.
    ///
    /// # Panics
    ///
    /// If answers that were submitted are still under way, since nobody would hear of them.
    pub fn stream(
        &mut self,
        prompt: &Prompt,
        request: &Request,
        mut watch: impl FnMut(Option<Piece<'_>>) -> ControlFlow<()>,
    ) -> Result<Generation, Error> {
        assert!(self.is_idle(), "submitted answers are under way");
        self.scheduler.engine.reset_timings();
        if let Some(encoder) = &mut self.encoder {
            encoder.reset_timings();
        }
        let id = self.submit(prompt.clone(), request)?;
        loop {
            let (mut wants_more, mut ended) = (true, None);
            let stepped = self.step(|_, event| match event {
                Event::Piece(piece) => wants_more = wants_more && watch(Some(piece)).is_continue(),
                Event::Ended(generation) => ended = Some(generation),
            });
            if let Some(generation) = ended {
                return generation;
            }
            if stepped.is_err() || !wants_more || watch(None).is_break() {
                let cancelled = self.cancel(id);
                // A step that fails while it admits an answer has dropped that answer.
                stepped?;
                return cancelled.expect("it has not ended");
            }
        }
    }

    /// Puts an answer in line. It joins the others at the first step that has room for it.
    pub fn submit(&mut self, prompt: Prompt, request: &Request) -> Result<AnswerId, Error> {
        self.submitted += 1;
        let id = AnswerId(self.submitted);
        let answer = Answer::new(id, &self.prompter, prompt, request, self.scheduler.speculates())?;
        self.scheduler.waiting.push_back(answer);
        Ok(id)
    }

    /// How many answers are being worked on, and how many wait for room.
    pub fn under_way(&self) -> [usize; 2] {
        [self.scheduler.running.len(), self.scheduler.waiting.len()]
    }

    /// Whether every answer has ended.
    pub fn is_idle(&self) -> bool {
        self.under_way() == [0, 0]
    }

    /// Takes all answers a step further. An error means that a device has failed, and with it every answer.
    pub fn step(&mut self, mut on_event: impl FnMut(AnswerId, Event<'_>)) -> Result<(), Error> {
        let reporter = self.reading.take().unwrap_or_else(|| self.machine.observer.begin(Task::Reading));
        let Generator { scheduler, encoder, machine, .. } = self;
        scheduler.step(&mut |image, part| encoder.as_mut().ok_or(Error::NoTower)?.encode(machine, image, part))?;
        self.report_prefill(reporter);
        for index in (0..self.scheduler.running.len()).rev() {
            let Answer { id, transcript, outcome, extra_outputs, .. } = &mut self.scheduler.running[index].answer;
            let id = *id;
            if let Some(Ok(reason)) = outcome {
                transcript.finish(*reason == FinishReason::Stop);
            }
            transcript.stream_new(&extra_outputs.logprobs, |piece| on_event(id, Event::Piece(piece)));
            if outcome.is_some() {
                on_event(id, Event::Ended(self.cancel(id).expect("it is running")));
            }
        }
        Ok(())
    }

    /// Reports on the prompts that are left, or else ends the task.
    fn report_prefill(&mut self, reporter: ProgressReporter) {
        if let Some([done, total]) = self.scheduler.prompts_read() {
            reporter.report(done as u64, total as u64);
            self.reading = Some(reporter);
        }
    }

    /// Ends an answer now, unless it has ended, and returns what there is of it. What it has read stays cached.
    pub fn cancel(&mut self, id: AnswerId) -> Option<Result<Generation, Error>> {
        let answer = self.scheduler.remove(id).map_err(Error::from).transpose()?;
        if let Some(reporter) = self.reading.take() {
            self.report_prefill(reporter);
        }
        let tower_tiers = self.encoder.as_ref().map_or(&[][..], ImageEncoder::tiers);
        Some(answer.and_then(|answer| answer.into_generation(&self.scheduler.engine, tower_tiers, self.load_s)))
    }
}
