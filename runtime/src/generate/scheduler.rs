//! Continuous batching: answers join and leave between steps, and share each step's reads of the weights.

use std::{collections::VecDeque, time::Instant};

use offload_kernels::PAGE_TOKENS;

use super::{
    AnswerId, Options, Speculation,
    answer::{Answer, Rows, Running},
    drafting::{Drafter, Tally},
    prefix_cache::PrefixCache,
};
use crate::engine::{Engine, EngineError};

/// Finished sequences that are kept, for a model that can go back to any length.
const CACHED_SEQUENCES: usize = 32;
/// For any other, each needs about so many states to be of use.
const STATES_PER_CACHED_SEQUENCE: usize = 3;
/// Where batches overlap, a prompt that holds up nobody gets so many for each lane in a step.
const BATCHES_PER_LANE: usize = 4;

pub(super) struct Scheduler {
    pub engine: Engine,
    pub running: Vec<Running>,
    pub waiting: VecDeque<Answer>,
    parallel: usize,
    /// Set when an answer had to give way, until one ends.
    is_crowded: bool,
    cache: PrefixCache,
    drafter: Option<Drafter>,
    needs_marks: bool,
    is_recurrent: bool,
    /// The rows of the step.
    tokens: Vec<u32>,
}

impl Scheduler {
    pub fn new(engine: Engine, parallel: usize, speculation: Speculation, needs_marks: bool) -> Self {
        let plan = engine.plan();
        let with_states = (plan.limits.state_slots() / STATES_PER_CACHED_SEQUENCE).max(1);
        Scheduler {
            running: Vec::with_capacity(parallel),
            waiting: VecDeque::new(),
            is_crowded: false,
            cache: PrefixCache::new(if needs_marks { with_states } else { CACHED_SEQUENCES }),
            drafter: Drafter::new(speculation, plan),
            is_recurrent: plan.graph.state_bytes() > 0,
            tokens: Vec::new(),
            engine,
            parallel,
            needs_marks,
        }
    }

    pub fn speculates(&self) -> bool {
        self.drafter.is_some()
    }

    /// Takes an answer out. Its sequence goes to the cache.
    pub fn remove(&mut self, id: AnswerId) -> Result<Option<Answer>, EngineError> {
        let Some(index) = self.running.iter().position(|running| running.answer.id == id) else {
            return Ok(self
                .waiting
                .iter()
                .position(|answer| answer.id == id)
                .and_then(|index| self.waiting.remove(index)));
        };
        let Running { answer, sequence, held, .. } = self.running.remove(index);
        self.is_crowded = false;
        self.cache.keep(&mut self.engine, sequence, &answer.tokens[..held]).map(|()| Some(answer))
    }

    /// Gives each running answer a token or more, or a stretch of its prompt.
    pub fn step(&mut self) -> Result<(), EngineError> {
        self.admit()?;
        let mut may_guess = true;
        while !self.running.is_empty() {
            let (tally, guesses) = self.arrange(may_guess)?;
            let start = Instant::now();
            let lacking = match self.run() {
                Ok(()) => {
                    let is_all_decode = self.running.iter().all(|running| running.prompt_left() == 0);
                    if is_all_decode && let Some(Drafter::Paying(costs)) = &mut self.drafter {
                        costs.learn(tally, guesses, start.elapsed().as_secs_f64());
                    }
                    return self.running.iter_mut().try_for_each(|running| running.settle(&mut self.engine));
                }
                Err(error) => error,
            };
            for before in self.running.iter_mut().filter_map(|running| running.rows.before.take()) {
                self.engine.release(before)?;
            }
            // Guesses are worth a page of a finished sequence, but not its state. The latest answer gives way last.
            let has_made_room = match lacking {
                EngineError::CacheFull { needed, free } => {
                    self.cache.give_up(&mut self.engine, (needed - free) * PAGE_TOKENS)?
                }
                EngineError::StatesFull { .. } | EngineError::WindowsFull { .. } => {
                    guesses == 0 && self.cache.give_up(&mut self.engine, usize::MAX)?
                }
                _ => return Err(lacking),
            };
            may_guess &= has_made_room;
            if !has_made_room && guesses == 0 && !self.pause_latest()? {
                return Err(lacking);
            }
        }
        Ok(())
    }

    fn admit(&mut self) -> Result<(), EngineError> {
        let pages = |answer: &Answer| (answer.tokens.len() + 1).div_ceil(PAGE_TOKENS);
        while let Some(next) = self.waiting.front() {
            let wanted = pages(next) + self.running.iter().map(|running| pages(&running.answer)).sum::<usize>();
            let has_room = self.running.len() < self.parallel && wanted <= self.engine.plan().limits.kv_pages();
            if !self.running.is_empty() && (self.is_crowded || !has_room) {
                break;
            }
            let mut answer = self.waiting.pop_front().expect("there is a next one");
            let others = self.running.iter().map(|other| (other.sequence, &other.answer.tokens[..other.held]));
            // The last token is always run, for its logits.
            let resumed = self.cache.resume(&mut self.engine, &answer.tokens[..answer.tokens.len() - 1], others)?;
            if answer.started.is_none() {
                (answer.started, answer.savings.cached_tokens) = (Some(Instant::now()), resumed.length);
            }
            // Where two prompts have parted, a third is likely to.
            answer.boundaries.extend(self.needs_marks.then_some(resumed.common));
            self.running.push(Running {
                answer,
                sequence: resumed.sequence,
                held: resumed.length,
                rows: Rows::default(),
            });
        }
        Ok(())
    }

    /// Sends the latest answer back to wait, unless it is the only one. It will run its tokens again.
    fn pause_latest(&mut self) -> Result<bool, EngineError> {
        let latest = self.running.iter().map(|running| running.answer.id).max().filter(|_| self.running.len() > 1);
        let Some(answer) = latest.map(|id| self.remove(id)).transpose()?.flatten() else { return Ok(false) };
        self.waiting.push_front(answer);
        self.is_crowded = true;
        Ok(true)
    }

    /// Chooses each answer's rows. Returns the decode rows, and how many of them are guesses.
    fn arrange(&mut self, may_guess: bool) -> Result<(Tally, usize), EngineError> {
        // Decode rows come first and share a batch. A short prompt need not wait for a long one.
        self.running.sort_unstable_by_key(|running| (running.prompt_left(), running.answer.id));
        let decoding = self.running.partition_point(|running| running.prompt_left() == 0);
        let (batch_rows, lanes) = (self.engine.plan().limits.batch_rows, self.engine.plan().schedule.lanes);
        let mut prompt_room =
            if decoding == 0 && lanes > 1 { BATCHES_PER_LANE * lanes * batch_rows } else { batch_rows };
        let mut tally = Tally { rows: 0, tokens: decoding as f64, position: 0.0 };
        for running in &mut self.running {
            let (answer, held) = (&running.answer, running.held);
            let known = if running.prompt_left() > 0 {
                let ahead =
                    answer.boundaries.iter().filter(|&&boundary| boundary > held).map(|boundary| boundary - held);
                let known = ahead.fold(running.prompt_left().min(prompt_room), usize::min);
                prompt_room -= known;
                known
            } else {
                let known = (answer.tokens.len() - held).min(batch_rows);
                (tally.rows, tally.position) = (tally.rows + known, tally.position + held as f64 / decoding as f64);
                known
            };
            running.rows = Rows { known, ..Rows::default() };
        }

        let known_rows = tally.rows;
        self.tokens.clear();
        for running in &mut self.running {
            let may_guess = may_guess && running.prompt_left() == 0 && running.catches_up();
            let Running { answer, sequence, held, rows } = running;
            rows.start = self.tokens.len();
            self.tokens.extend_from_slice(&answer.tokens[*held..*held + rows.known]);
            let (true, Some(drafter), Some(ngrams)) = (may_guess, &self.drafter, &answer.ngrams) else { continue };
            let guesses = ngrams.guesses(&answer.tokens).take(answer.limit - answer.tokens.len() - 1);
            let chances = guesses.clone().map(|(_, chance)| chance);
            rows.guesses = drafter.choose(&mut tally, chances, self.is_recurrent.then_some(rows.known));
            self.tokens.extend(guesses.take(rows.guesses).map(|(token, _)| token));
            if self.is_recurrent && rows.guesses > 0 {
                rows.before = Some(self.engine.fork(*sequence)?);
            }
        }
        Ok((tally, tally.rows - known_rows))
    }

    fn run(&mut self) -> Result<(), EngineError> {
        let Scheduler { engine, running, tokens, .. } = self;
        let mut inputs = [running[0].input(tokens); Options::MAX_PARALLEL];
        inputs.iter_mut().zip(&*running).for_each(|(input, running)| *input = running.input(tokens));
        engine.step(&inputs[..running.len()], |row| running[row.input].take_logits(row.token, row.values, tokens))
    }
}
