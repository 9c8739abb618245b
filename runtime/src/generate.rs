//! Text in, text out: a loaded model with its tokenizer.

use std::{ops::ControlFlow, panic, thread, time::Instant};

use offload_kernels::Phase;

use crate::{
    DeviceOptions, Error, Machine, Model, PlanOptions, TextOptions, TextSource,
    engine::{Engine, Input, Logits, SequenceId, TierTotals},
    text::{Chat, Sampler, Sampling, TextStream, Tokenizer},
};

/// How to load a [`Generator`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Which devices to use, and how much of them.
    pub devices: DeviceOptions,
    /// What the plan must provide for.
    pub plan: PlanOptions,
    /// Stand-ins for the model's tokenizer and template.
    pub text: TextOptions,
}

/// The tokens that an answer follows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    /// Their ids.
    pub token_ids: Vec<u32>,
    /// Whether the answer carries on their text, so that a space at its start counts.
    pub is_continued: bool,
}

/// How to generate one answer.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The most tokens to generate. An answer also ends when the context is full.
    pub max_tokens: Option<usize>,
    /// What is left unset here comes from the model.
    pub sampling: Sampling,
    /// The answer ends before the first of these strings.
    pub stop: Vec<String>,
    /// Whether to go on past the model's end tokens.
    pub ignore_eos: bool,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end token, a stop string or the caller ended it.
    Stop,
    /// It reached [`Request::max_tokens`] or the end of the context.
    Length,
}

impl FinishReason {
    /// The name shown to users.
    pub fn name(self) -> &'static str {
        match self {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        }
    }
}

/// Where an answer's time went. A rate is zero if nothing ran in its phase.
#[derive(Clone, Debug)]
pub struct Timing {
    /// What [`Generator::load`] took.
    pub load_s: f64,
    /// From the start of the prompt until the first token was chosen.
    pub first_token_s: f64,
    /// The prompt's tokens over `first_token_s`.
    pub prefill_tokens_per_s: f64,
    /// The tokens after the first over their time, sampling and streaming included.
    pub decode_tokens_per_s: f64,
    /// The totals of each of the plan's devices.
    pub tiers: Vec<TierTotals>,
}

/// One answer.
#[derive(Clone, Debug)]
pub struct Generation {
    /// All the text that was streamed.
    pub text: String,
    /// Every generated token, with any that ended the answer.
    pub token_ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Where its time went.
    pub timing: Timing,
}

/// A model on its devices, ready to answer.
pub struct Generator {
    machine: Machine,
    engine: Engine,
    sequence: SequenceId,
    source: TextSource,
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    sampling: Sampling,
    load_s: f64,
}

impl Generator {
    /// Finds the devices, plans the model and loads it. The tokenizer loads meanwhile.
    pub fn load(model: &Model, options: &Options) -> Result<Generator, Error> {
        let start = Instant::now();
        let source = TextSource::new(model.checkpoint(), &options.text);
        let sampling = source.sampling()?;
        let (loaded, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| source.tokenizer());
            let loaded =
                Machine::detect(&options.devices).map(|machine| (model.load(&machine, &options.plan), machine));
            (loaded, tokenizer.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
        });
        let (engine, machine) = loaded?;
        let (mut engine, tokenizer) = (engine?, tokenizer?);
        let (sequence, end_tokens) = (engine.create_sequence(), source.end_tokens(&tokenizer)?);
        Ok(Generator {
            machine,
            engine,
            sequence,
            source,
            tokenizer,
            end_tokens,
            sampling,
            load_s: start.elapsed().as_secs_f64(),
        })
    }

    /// The devices that were found.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The engine, with its plan and its timings.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The prompt for the next message of a chat, written by the chat template.
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Prompt, Error> {
        Ok(Prompt { token_ids: self.source.chat_template()?.encode(&self.tokenizer, chat)?, is_continued: false })
    }

    /// The prompt for carrying on `text`, with the tokens that the tokenizer adds to any text.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt, Error> {
        Ok(Prompt { token_ids: self.tokenizer.encode(text)?, is_continued: !text.is_empty() })
    }

    /// Generates an answer, passing each new piece of its text to `on_text`, which may end it.
    pub fn generate(
        &mut self,
        prompt: &Prompt,
        request: &Request,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation, Error> {
        let most = self.room_after(prompt)?.min(request.max_tokens.unwrap_or(usize::MAX));
        let mut sampler = Sampler::new(&request.sampling.or(self.sampling), self.engine.vocabulary())?;
        sampler.observe(&prompt.token_ids);
        let stream = TextStream::new(&self.tokenizer, &request.stop)?;
        let mut stream = if prompt.is_continued { stream.continuing() } else { stream };
        let (mut text, mut token_ids) = (String::new(), Vec::with_capacity(most));
        let mut emit = |piece: &str| {
            text.push_str(piece);
            if piece.is_empty() { ControlFlow::Continue(()) } else { on_text(piece) }
        };
        self.engine.truncate(self.sequence, 0)?;
        self.engine.reset_timings();

        let start = Instant::now();
        let mut token = self.choose_after(&prompt.token_ids, Phase::Prefill, &mut sampler)?;
        let first_token_s = start.elapsed().as_secs_f64();
        let (mut finish_reason, mut is_heard) = (FinishReason::Length, true);
        while token_ids.len() < most {
            if !token_ids.is_empty() {
                token = self.choose_after(&[token], Phase::Decode, &mut sampler)?;
            }
            token_ids.push(token);
            let is_end = !request.ignore_eos && self.end_tokens.contains(&token);
            is_heard = is_end || emit(stream.push(token)).is_continue();
            if is_end || !is_heard || stream.stopped() {
                finish_reason = FinishReason::Stop;
                break;
            }
        }
        let decode_s = start.elapsed().as_secs_f64() - first_token_s;
        if is_heard {
            let _ = emit(stream.finish());
        }

        let rate = |tokens: usize, seconds: f64| if tokens == 0 { 0.0 } else { tokens as f64 / seconds };
        let timing = Timing {
            load_s: self.load_s,
            first_token_s,
            prefill_tokens_per_s: rate(prompt.token_ids.len(), first_token_s),
            decode_tokens_per_s: rate(token_ids.len().saturating_sub(1), decode_s),
            tiers: self.engine.timings().tiers().to_vec(),
        };
        Ok(Generation { text, token_ids, finish_reason, timing })
    }

    fn room_after(&self, prompt: &Prompt) -> Result<usize, Error> {
        let (tokens, context) = (prompt.token_ids.len(), self.engine.plan().limits.context);
        match tokens {
            0 => Err(Error::EmptyPrompt),
            _ if tokens >= context => Err(Error::PromptTooLong { tokens, context }),
            _ => Ok(context - tokens),
        }
    }

    fn choose_after(&mut self, tokens: &[u32], phase: Phase, sampler: &mut Sampler) -> Result<u32, Error> {
        let mut choice = None;
        let input = Input { sequence: self.sequence, tokens, phase, logits: Logits::Last };
        self.engine.step(&[input], |row| choice = Some(sampler.sample(row.values)))?;
        Ok(choice.expect("the last token wants logits")?)
    }
}
