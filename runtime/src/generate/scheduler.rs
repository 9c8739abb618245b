//! Continuous batching: answers join and leave between steps, and share each step's reads of the weights.

use std::{cmp::Reverse, collections::VecDeque, ops::Range, time::Instant};

use offload_kernels::{PAGE_TOKENS, Phase};
use offload_placement::{BatchLoad, DraftKind, GraphId, Rows};

use super::{
    AnswerId, Options, Speculation,
    answer::Answer,
    disk_cache::DiskCache,
    drafting::{DecodeRows, DraftState, Speculator},
    micro_batches::MicroBatches,
    pacing::PrefillPacer,
    prefix_cache::{CachedPrefix, PrefixCache},
    prompt_images::Encode,
    running::{RunningAnswer, StepRows},
};
use crate::{
    Error,
    engine::{Engine, EngineError, StepOptions},
};

/// Finished sequences that are kept, for a model that can go back to any length.
const CACHED_SEQUENCES: usize = 32;
/// For any other, each needs about so many states to be of use.
const STATES_PER_CACHED_SEQUENCE: usize = 3;
/// Where batches overlap, a prompt that holds up nobody gets so many in a step for each that may be in flight.
const BATCHES_PER_FRAME: usize = 4;
/// It gets no more rows than this beyond one batch for each, since nobody can join or leave during a step.
const MOST_PROMPT_ROWS: usize = 16_384;

/// Admits waiting answers, chooses the rows of each step, and preempts an answer when the KV cache is full.
pub(super) struct Scheduler {
    pub engine: Engine,
    pub running: Vec<RunningAnswer>,
    pub waiting: VecDeque<Answer>,
    parallel: usize,
    /// Set when an answer has been preempted, until one ends.
    is_crowded: bool,
    cache: PrefixCache,
    disk: Option<DiskCache>,
    speculator: Option<Speculator>,
    /// `None` if the user insists on guesses.
    micro_batches: Option<MicroBatches>,
    pacer: PrefillPacer,
    needs_saved_states: bool,
    /// The rows of the step.
    tokens: Vec<u32>,
}

impl Scheduler {
    pub fn new(engine: Engine, parallel: usize, speculation: Speculation, disk: Option<DiskCache>) -> Self {
        let plan = engine.plan();
        let needs_saved_states = plan.needs_saved_states();
        let with_states = (plan.limits().state_slots() / STATES_PER_CACHED_SEQUENCE).max(1);
        Scheduler {
            running: Vec::with_capacity(parallel),
            waiting: VecDeque::new(),
            is_crowded: false,
            cache: PrefixCache::new(if needs_saved_states { with_states } else { CACHED_SEQUENCES }),
            speculator: Speculator::new(speculation, plan),
            micro_batches: (!matches!(speculation, Speculation::Fixed(1..))).then(MicroBatches::default),
            pacer: PrefillPacer::new(),
            tokens: Vec::new(),
            engine,
            disk,
            parallel,
            needs_saved_states,
        }
    }

    pub fn speculates(&self) -> bool {
        self.speculator.is_some()
    }

    /// Takes an answer out. Its sequence goes to the cache, unless it may hold NaN.
    pub fn remove(&mut self, id: AnswerId) -> Result<Option<Answer>, EngineError> {
        let Some(index) = self.running.iter().position(|running| running.answer.id == id) else {
            let index = self.waiting.iter().position(|answer| answer.id == id);
            return Ok(index.and_then(|index| self.waiting.remove(index)));
        };
        // The answer must leave even if a device has failed.
        let caught_up = self.drain_micro_batches().and_then(|()| self.catch_up(index..index + 1, true));
        let mut running = self.running.remove(index);
        self.is_crowded = false;
        let is_spoiled = matches!(running.answer.outcome, Some(Err(Error::Engine(EngineError::NotFinite(_)))));
        let disk = self.disk.as_ref().filter(|_| !is_spoiled && !running.answer.extra_outputs.is_pooled());
        let stored = disk.map_or(Ok(()), |disk| disk.keep(&mut self.engine, &mut running, true));
        let RunningAnswer { answer, sequence, held, .. } = running;
        let kept = &answer.keys()[..if is_spoiled { 0 } else { held }];
        self.engine.set_images(sequence, &[])?;
        self.cache.keep(&mut self.engine, sequence, kept).and(caught_up).and(stored).map(|()| Some(answer))
    }

    /// See [`Speculator::catch_up`].
    fn catch_up(&mut self, answers: Range<usize>, all: bool) -> Result<(), EngineError> {
        let Some(speculator) = &mut self.speculator else { return Ok(()) };
        self.running[answers].iter_mut().try_for_each(|running| speculator.catch_up(&mut self.engine, running, all))
    }

    fn drain_micro_batches(&mut self) -> Result<(), EngineError> {
        let Some(micro_batches) = &mut self.micro_batches else { return Ok(()) };
        micro_batches.drain(&mut self.engine, &mut self.running)
    }

    /// Gives one micro-batch of answers a token, if steps can overlap. Returns whether that is all for this step.
    fn step_in_micro_batches(&mut self) -> Result<bool, EngineError> {
        let can_admit = self.can_admit();
        let Scheduler { engine, running, micro_batches: Some(micro_batches), .. } = self else { return Ok(false) };
        if !can_admit && micro_batches.should_split(engine.plan(), running) {
            let had_room = micro_batches.start(engine, running)?;
            if had_room {
                micro_batches.finish(engine, running)?;
                return Ok(true);
            }
        }
        micro_batches.drain(engine, running)?;
        // An answer that has ended meanwhile must leave first.
        let has_ended = running.iter().any(|running| running.answer.outcome.is_some());
        if !has_ended {
            micro_batches.restart();
        }
        Ok(has_ended)
    }

    /// Gives each running answer a token or more, or a stretch of its prompt.
    pub fn step(&mut self, encode: &mut Encode<'_>) -> Result<(), EngineError> {
        if self.step_in_micro_batches()? {
            return Ok(());
        }
        self.admit()?;
        if self.encode_an_image(encode)? {
            return Ok(());
        }
        let mut may_guess = true;
        while !self.running.is_empty() {
            let decode_rows @ DecodeRows { guesses, .. } = self.arrange(may_guess)?;
            let lacking = match self.run() {
                Ok(seconds) => {
                    self.learn(decode_rows, seconds);
                    return self.settle();
                }
                Err(error) => error,
            };
            // Guesses are worth a page of a finished sequence, but not its state. The latest answer is preempted last.
            let has_made_room = match lacking {
                EngineError::CacheFull { needed, free } => {
                    self.cache.evict(&mut self.engine, (needed - free) * PAGE_TOKENS)?
                }
                EngineError::StatesFull { .. } | EngineError::WindowsFull { .. } if guesses > 0 => false,
                EngineError::StatesFull { .. } | EngineError::WindowsFull { .. } => {
                    self.cache.evict(&mut self.engine, usize::MAX)?
                }
                _ => {
                    // Their features are of rows that will never be settled.
                    for running in &mut self.running {
                        running.draft = DraftState::default();
                    }
                    return Err(lacking);
                }
            };
            may_guess &= has_made_room;
            if !has_made_room && guesses == 0 {
                if self.running.len() == 1 {
                    return Err(lacking);
                }
                self.preempt_latest()?;
            }
        }
        Ok(())
    }

    /// Encodes one part of an image that a prompt's next batch has. Returns whether that is all for this step.
    fn encode_an_image(&mut self, encode: &mut Encode<'_>) -> Result<bool, EngineError> {
        let batch_rows = self.engine.plan().limits().batch_rows;
        let waits =
            |running: &RunningAnswer| running.answer.images.readable_end(running.held) < running.held + batch_rows;
        let Some(running) = self.running.iter_mut().filter(|it| waits(it)).min_by_key(|it| it.answer.id) else {
            return Ok(false);
        };
        let start = Instant::now();
        if let Err(error) = running.answer.images.encode_next(running.held, encode) {
            running.answer.outcome = Some(Err(error));
            return Ok(true);
        }
        running.answer.images_s += start.elapsed().as_secs_f64();
        self.engine.set_images(running.sequence, &running.answer.images.spans)?;
        Ok(self.running.iter().all(waits))
    }

    fn settle(&mut self) -> Result<(), EngineError> {
        for running in &mut self.running {
            running.settle(&mut self.engine)?;
            // A text that is embedded is seldom seen again.
            if let Some(disk) = self.disk.as_ref().filter(|_| !running.answer.extra_outputs.is_pooled()) {
                let is_at_boundary = running.answer.boundaries.contains(&running.held);
                disk.keep(&mut self.engine, running, is_at_boundary)?;
            }
        }
        Ok(())
    }

    /// How many of the running prompts' tokens have been read, of those that no cache had.
    pub fn prompts_read(&self) -> Option<[usize; 2]> {
        let prompts = self.running.iter().filter(|running| running.prompt_left() > 0);
        let uncached = |it: &RunningAnswer| {
            [it.held, it.answer.prompt_length].map(|end| end.saturating_sub(it.answer.savings.cached_tokens))
        };
        prompts.map(uncached).reduce(|sum, more| [sum[0] + more[0], sum[1] + more[1]])
    }

    /// Whether an answer waits, and can join those that run.
    fn can_admit(&self) -> bool {
        let Some(next) = self.waiting.front() else { return false };
        let pages = |answer: &Answer| (answer.tokens.len() + 1).div_ceil(PAGE_TOKENS);
        let wanted = pages(next) + self.running.iter().map(|running| pages(&running.answer)).sum::<usize>();
        let has_room = self.running.len() < self.parallel && wanted <= self.engine.plan().limits().kv_pages();
        // It will find that one's prompt in the cache, so both end sooner if it waits.
        let awaits_same_prompt =
            self.running.iter().any(|other| other.prompt_left() > 0 && has_same_prompt(next, &other.answer));
        self.running.is_empty() || has_room && !self.is_crowded && !awaits_same_prompt
    }

    fn admit(&mut self) -> Result<(), EngineError> {
        while self.can_admit() {
            self.catch_up(0..self.running.len(), true)?;
            let mut answer = self.waiting.pop_front().expect("there is a next one");
            let others = self.running.iter().map(|other| (other.sequence, &other.answer.keys()[..other.held]));
            let start = Instant::now();
            let resumed = self.cache.resume(&mut self.engine, answer.cacheable(), others)?;
            let resumed = self.restore_more(resumed, &answer)?;
            self.engine.set_images(resumed.sequence, &answer.images.spans)?;
            if answer.started.is_none() {
                answer.started = Some(start);
                answer.savings.cached_tokens = resumed.length;
            }
            let may_come_again =
                self.disk.is_some() || self.waiting.front().is_some_and(|next| has_same_prompt(next, &answer));
            let has_late_boundary =
                answer.boundaries.iter().any(|boundary| boundary + PAGE_TOKENS > answer.prompt_length);
            if self.needs_saved_states && may_come_again && !has_late_boundary {
                answer.boundaries.push(answer.prompt_length - 1);
            }
            // Where two prompts have parted, a third is likely to.
            if self.needs_saved_states {
                answer.boundaries.push(resumed.common);
            }
            self.running.push(RunningAnswer {
                answer,
                sequence: resumed.sequence,
                held: resumed.length,
                rows: StepRows::default(),
                draft: DraftState::default(),
                stored_pages: Vec::new(),
            });
        }
        Ok(())
    }

    /// A longer prefix from the disk cache, if it has one and there is room for it, or else `resumed`.
    fn restore_more(&mut self, resumed: CachedPrefix, answer: &Answer) -> Result<CachedPrefix, EngineError> {
        let Scheduler { engine, cache, disk: Some(disk), .. } = self else { return Ok(resumed) };
        let keys = answer.cacheable();
        // Each turn frees memory, or deletes a damaged file.
        while let Some(length) = disk.longest(keys, resumed.length) {
            let Ok(sequence) = engine.create_unfilled(&answer.tokens[..length]) else {
                let has_made_room = cache.evict(engine, length)?;
                if has_made_room {
                    continue;
                }
                break;
            };
            let is_sound = disk.restore(engine, sequence, &keys[..length])?;
            if is_sound {
                engine.release(resumed.sequence)?;
                engine.save_state(sequence)?;
                return Ok(CachedPrefix { sequence, length, ..resumed });
            }
            engine.release(sequence)?;
        }
        Ok(resumed)
    }

    /// Preempts the latest answer. It waits, and will run its tokens again.
    fn preempt_latest(&mut self) -> Result<(), EngineError> {
        let latest = self.running.iter().map(|running| running.answer.id).max().expect("answers are running");
        if let Some(answer) = self.remove(latest)? {
            self.waiting.push_front(answer);
        }
        self.is_crowded = true;
        Ok(())
    }

    /// Chooses each answer's rows. Returns the decode rows.
    fn arrange(&mut self, may_guess: bool) -> Result<DecodeRows, EngineError> {
        // Decode rows come first and share a batch.
        self.running.sort_unstable_by_key(|running| (running.prompt_left(), running.answer.id));
        let decoding = self.running.partition_point(|running| running.prompt_left() == 0);
        let (limits, prompt_rows) = (&self.engine.plan().limits(), self.prompt_rows(decoding));
        // An answer that was preempted has many tokens to run again, and must not hold up the others.
        let most_known = limits.max_rows(if self.running.len() > 1 { Rows::Wanted } else { Rows::All });
        let (answers, prompts) = self.running.split_at_mut(decoding);
        let mut decode_rows = DecodeRows::default();
        for running in answers {
            let known = (running.answer.tokens.len() - running.held).min(most_known);
            running.rows = StepRows { known, ..StepRows::default() };
            running.draft.guesses.clear();
            decode_rows.known += known;
            decode_rows.position += running.held as f64 / decoding as f64;
        }
        share_rows(prompts, prompt_rows);
        for RunningAnswer { answer, held, rows, .. } in prompts.iter_mut().filter(|it| it.rows.known > 0) {
            if !answer.images.spans.is_empty() && self.engine.plan().program().sees_images_whole() {
                rows.known = answer.images.after_any_span(*held + rows.known) - *held;
            }
        }
        // Guesses would lengthen a step that prompts have filled.
        let may_guess = may_guess && prompts.is_empty();

        self.catch_up(0..self.running.len(), false)?;
        if let Some(speculator) = self.speculator.as_mut().filter(|_| may_guess) {
            speculator.draft(&mut self.engine, &mut self.running, &mut decode_rows)?;
        }
        self.tokens.clear();
        for RunningAnswer { answer, held, rows, draft, .. } in &mut self.running {
            rows.start = self.tokens.len();
            self.tokens.extend_from_slice(&answer.tokens[*held..*held + rows.known]);
            self.tokens.extend(draft.guesses[..rows.guesses].iter().map(|guess| guess.token));
        }
        Ok(decode_rows)
    }

    /// How many rows the prompts may have together, which follow the first `decoding` of the running answers.
    fn prompt_rows(&self, decoding: usize) -> usize {
        let plan = self.engine.plan();
        let (batch_rows, frames) = (plan.limits().batch_rows, plan.schedule().batches_in_flight);
        let Some(deepest) = self.running[decoding..].iter().map(|running| running.held).max() else { return 0 };
        if decoding > 0 {
            self.pacer.prompt_rows(batch_rows, |rows| self.predicted_prefill_s(rows, (deepest + rows / 2) as f64))
        } else if frames == 1 || plan.program().draft_kind() == Some(DraftKind::Head) {
            // The plan has room for the features of so many.
            frames * batch_rows
        } else {
            (BATCHES_PER_FRAME * frames * batch_rows).min(MOST_PROMPT_ROWS).max(frames * batch_rows)
        }
    }

    fn predicted_prefill_s(&self, rows: usize, position: f64) -> f64 {
        self.engine.plan().batch_seconds(&BatchLoad { phase: Phase::Prefill, rows, wanted: 1, position })
    }

    /// Returns the seconds that the decode rows took, and those that the prompts took after them.
    fn run(&mut self) -> Result<[f64; 2], EngineError> {
        let Scheduler { engine, running, tokens, .. } = self;
        let mut inputs = [running[0].input(tokens); Options::MAX_PARALLEL];
        for (input, running) in inputs.iter_mut().zip(&*running) {
            *input = running.input(tokens);
        }
        let (start, kv_format) = (Instant::now(), engine.plan().limits().kv_format);
        let mut decode_s = 0.0;
        let needs_only_likeliest = running.iter().all(|it| it.answer.needs_only_likeliest());
        let checks_drafts = running.iter().any(|it| it.rows.guesses > 0);
        let options = StepOptions { checks_drafts, needs_only_likeliest };
        engine.step_graph(GraphId::TEXT, &inputs[..running.len()], &[], options, |row| {
            running[row.input].take_output(row, tokens, kv_format);
            if running[row.input].prompt_left() == 0 {
                decode_s = start.elapsed().as_secs_f64();
            }
        })?;
        Ok([decode_s, start.elapsed().as_secs_f64() - decode_s])
    }

    /// Corrects the cost model by the step that has just run.
    fn learn(&mut self, decode_rows: DecodeRows, [decode_s, prefill_s]: [f64; 2]) {
        let (mut rows, mut positions) = (0, 0);
        for running in self.running.iter().filter(|running| running.prompt_left() > 0) {
            rows += running.rows.known;
            positions += running.rows.known * (running.held + running.rows.known / 2);
        }
        if decode_s > 0.0 && decode_rows.guesses == 0 {
            self.pacer.learn_decode(decode_s);
        }
        // Several batches overlap, which the prediction does not know.
        if (1..=self.engine.plan().limits().batch_rows).contains(&rows) {
            let predicted_s = self.predicted_prefill_s(rows, positions as f64 / rows as f64);
            self.pacer.learn_prefill(prefill_s, predicted_s);
        }
        if let Some(speculator) = &mut self.speculator {
            speculator.learn(&mut self.running, decode_rows, (rows == 0).then_some(decode_s + prefill_s));
        }
    }
}

/// Whether a waiting answer could take all but the last token of its prompt from another, and that is worth a wait.
fn has_same_prompt(waiting: &Answer, other: &Answer) -> bool {
    let cacheable = waiting.cacheable();
    cacheable.len() >= PAGE_TOKENS && other.prompt_length == cacheable.len() + 1 && other.keys().starts_with(cacheable)
}

/// Divides `rows` among `prompts`, which are in order of what they have left.
///
/// The longest gets half, so that short ones cannot slow it much. The oldest gets a quarter, so that none waits for
/// ever. The rest goes to those that are nearest their end.
fn share_rows(prompts: &mut [RunningAnswer], rows: usize) {
    let mut left = rows;
    let mut give = |running: &mut RunningAnswer, share: usize| {
        let boundaries = running.answer.boundaries.iter().copied().filter(|&boundary| boundary > running.held);
        let end = boundaries.fold(running.answer.prompt_length, usize::min);
        let end = end.min(running.answer.images.readable_end(running.held));
        let given = share.min(left).min(end - running.held - running.rows.known);
        running.rows.known += given;
        left -= given;
    };
    for running in prompts.iter_mut() {
        running.rows = StepRows::default();
    }
    let length = |answer: &Answer| answer.prompt_length - answer.savings.cached_tokens;
    if let Some(longest) =
        prompts.iter_mut().max_by_key(|running| (length(&running.answer), Reverse(running.answer.id)))
    {
        give(longest, rows.div_ceil(2));
    }
    if let Some(oldest) = prompts.iter_mut().min_by_key(|running| running.answer.id) {
        give(oldest, rows.div_ceil(4));
    }
    for running in prompts {
        give(running, rows);
    }
}
