//! Speculative decoding: chooses a drafter for each answer, and how many drafted tokens (guesses) a step verifies.
//!
//! A guess is checked if the time that it is expected to save is more than its row costs.

mod chance;
mod costs;
mod graph;
mod ngrams;

use std::time::Instant;

use offload_placement::{Plan, Rows};

pub(super) use self::{costs::DecodeRows, ngrams::NgramLookup};
use self::{costs::StepCosts, graph::GraphDrafter, ngrams::NgramDrafter};
use super::{Speculation, running::RunningAnswer};
use crate::engine::{Engine, EngineError};

/// The share of the time that goes to guesses which are not expected to pay, and only show whether they have begun to.
const TRIAL_SHARE: f64 = 0.005;
/// So many of the first trials are outside that share, for as long as about half of them are right.
const FIRST_TRIALS: usize = 12;

/// A source of drafted tokens.
trait Drafter: Send {
    /// The seconds that a further guess for this answer should save, less those that making it takes.
    /// `None` if it has none to make.
    fn expected_saving(&self, running: &RunningAnswer, value: GuessValue) -> Option<f64>;

    /// Adds a guess to the draft of each answer that asks this `drafter`, where it can.
    fn guess(
        &mut self,
        engine: &mut Engine,
        answers: &mut [RunningAnswer],
        drafter: DrafterIndex,
    ) -> Result<(), EngineError>;

    /// Learns whether one of its guesses was right.
    fn learn(&mut self, _guess: Guess, _was_right: bool) {}

    /// Takes in what it has not seen of an answer: `all` of that, or as much as should not pile up.
    fn catch_up(&mut self, _engine: &mut Engine, _running: &mut RunningAnswer, _all: bool) -> Result<(), EngineError> {
        Ok(())
    }
}

/// The index of a drafter, which tells the answers that ask it for a guess.
#[derive(Clone, Copy)]
struct DrafterIndex(usize);

impl DrafterIndex {
    fn is_asked_by(self, running: &RunningAnswer) -> bool {
        running.draft.is_open && running.draft.drafter == self.0
    }
}

/// The time that verifying one more guess would save, and the time that it would cost.
#[derive(Clone, Copy)]
struct GuessValue {
    /// The seconds that it saves if it is right.
    gain_s: f64,
    /// The seconds that its row adds to the step.
    row_s: f64,
}

impl GuessValue {
    fn saved_s(self, chance: f32) -> f64 {
        f64::from(chance) * self.gain_s - self.row_s
    }
}

/// A drafted token.
#[derive(Clone, Copy)]
pub(super) struct Guess {
    pub token: u32,
    /// The chance that it is right, if those before it are.
    chance: f32,
    /// The drafter's own grouping, for learning that chance.
    bucket: usize,
}

/// An answer's guesses in one step, and what a draft graph keeps of the answer between steps.
#[derive(Default)]
pub(super) struct DraftState {
    /// The step checks all of them, or all but the last.
    pub guesses: Vec<Guess>,
    /// The index of the drafter that makes them.
    drafter: usize,
    /// Whether another is wanted.
    is_open: bool,
    /// The features of the latest rows, which the draft graph has yet to take.
    pub features: Vec<f32>,
    /// The features that the draft graph gave with its last guess.
    chained: Vec<f32>,
    /// How many of a head's rows were real, if guesses have followed them.
    real_rows: Option<usize>,
}

/// The drafters of a generator, and the estimates by which it decides when to use them.
pub(super) struct Speculator {
    drafters: Vec<Box<dyn Drafter>>,
    /// The number of guesses to check, whatever they cost.
    fixed: Option<usize>,
    costs: StepCosts,
    most_rows: usize,
    /// The width of a row of features.
    feature_width: usize,
    /// What this step's guesses took to make.
    guessing_s: f64,
    /// What trials have taken beyond their share.
    trial_debt_s: f64,
    is_trial: bool,
    trials: usize,
    right_trials: usize,
}

impl Speculator {
    pub fn new(speculation: Speculation, plan: &Plan) -> Option<Self> {
        let fixed = match speculation {
            Speculation::Auto => None,
            Speculation::Fixed(guesses) => Some(guesses),
            Speculation::Off => return None,
        };
        let graph = GraphDrafter::new(plan);
        let feature_width = graph.as_ref().map_or(0, GraphDrafter::feature_width);
        let mut drafters: Vec<Box<dyn Drafter>> = Vec::from_iter(graph.map(|graph| Box::new(graph) as _));
        // Only their times could choose between two, and with a fixed number the clock has no say.
        if fixed.is_none() || drafters.is_empty() {
            drafters.push(Box::new(NgramDrafter));
        }
        let (costs, most_rows) = (StepCosts::new(plan), plan.limits().max_rows(Rows::Wanted));
        Some(Speculator {
            drafters,
            fixed,
            costs,
            most_rows,
            feature_width,
            guessing_s: 0.0,
            trial_debt_s: 0.0,
            is_trial: false,
            trials: 0,
            right_trials: 0,
        })
    }

    /// Before a step whose rows have been chosen, or with `all` before the answer's sequence is forked or kept.
    pub fn catch_up(&mut self, engine: &mut Engine, running: &mut RunningAnswer, all: bool) -> Result<(), EngineError> {
        self.drafters.iter_mut().try_for_each(|drafter| drafter.catch_up(engine, running, all))
    }

    /// Guesses for answers that each have their known rows in `decode_rows`, and adds the guesses that pay to both.
    pub fn draft(
        &mut self,
        engine: &mut Engine,
        answers: &mut [RunningAnswer],
        decode_rows: &mut DecodeRows,
    ) -> Result<(), EngineError> {
        if self.fixed.is_none() && self.costs.needs_plain_step() {
            return Ok(());
        }
        let (start, mut states) = (Instant::now(), engine.rewindable_rows());
        self.is_trial = self.choose_drafters(answers, *decode_rows, states);
        while answers.iter().any(|running| running.draft.is_open) {
            for (index, drafter) in self.drafters.iter_mut().enumerate() {
                drafter.guess(engine, answers, DrafterIndex(index))?;
            }
            for running in answers.iter_mut().filter(|running| running.draft.is_open) {
                running.draft.is_open = false;
                let Some(guess) = running.draft.guesses.get(running.rows.guesses) else { continue };
                let saved_s =
                    self.next_guess_value(running, *decode_rows, states).map(|value| value.saved_s(guess.chance));
                // No token follows an end token, so its row would bring nothing.
                if !self.pays(saved_s) || running.answer.end_tokens.contains(&guess.token) {
                    continue;
                }
                states -= states_for_next_guess(running);
                running.rows.guesses += 1;
                decode_rows.guesses += 1;
                running.draft.is_open =
                    self.pays(self.expected_saving(running.draft.drafter, running, *decode_rows, states));
            }
        }
        self.guessing_s = start.elapsed().as_secs_f64();
        Ok(())
    }

    /// Opens the drafts that should pay. If none should, it may open one for a trial, and then returns true.
    fn choose_drafters(&self, answers: &mut [RunningAnswer], decode_rows: DecodeRows, states: usize) -> bool {
        let mut for_trial = None;
        for (index, running) in answers.iter_mut().enumerate() {
            let saving_of = |drafter| Some((self.expected_saving(drafter, running, decode_rows, states)?, drafter));
            let savings = (0..self.drafters.len()).filter_map(saving_of);
            let Some((expected_saving, drafter)) = savings.max_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
            running.draft.drafter = drafter;
            running.draft.is_open = self.pays(Some(expected_saving));
            for_trial.get_or_insert(index);
        }
        let is_due = self.trial_debt_s <= 0.0 && answers.iter().all(|running| !running.draft.is_open);
        let Some(index) = for_trial.filter(|_| is_due) else { return false };
        answers[index].draft.is_open = true;
        true
    }

    fn expected_saving(
        &self,
        drafter: usize,
        running: &RunningAnswer,
        decode_rows: DecodeRows,
        states: usize,
    ) -> Option<f64> {
        self.drafters[drafter].expected_saving(running, self.next_guess_value(running, decode_rows, states)?)
    }

    fn pays(&self, saved_s: Option<f64>) -> bool {
        saved_s.is_some_and(|saved_s| saved_s > 0.0 || self.fixed.is_some())
    }

    /// The gain and the cost of the answer's next guess, if there is room for one. `states` more rows can keep a state.
    fn next_guess_value(&self, running: &RunningAnswer, decode_rows: DecodeRows, states: usize) -> Option<GuessValue> {
        let RunningAnswer { answer, rows, draft, .. } = running;
        let most = (answer.limit - answer.tokens.len()).saturating_sub(1).min(self.fixed.unwrap_or(usize::MAX));
        let is_up_to_date = rows.known == 1 && running.catches_up();
        let has_room =
            rows.guesses < most && decode_rows.total() < self.most_rows && states_for_next_guess(running) <= states;
        if !is_up_to_date || !has_room {
            return None;
        }
        let is_reached: f32 = draft.guesses[..rows.guesses].iter().map(|guess| guess.chance).product();
        Some(GuessValue {
            gain_s: f64::from(is_reached) * self.costs.token_s(decode_rows),
            row_s: self.costs.next_row_s(decode_rows),
        })
    }

    /// After a step, and before its answers are settled. `seconds` is its time, if it had only the rows of `decode_rows`.
    pub fn learn(&mut self, answers: &mut [RunningAnswer], decode_rows: DecodeRows, seconds: Option<f64>) {
        let (mut right, mut was_any_right) = (0, false);
        for RunningAnswer { answer, held, rows, draft, .. } in answers {
            // The token after the last row also shows whether a guess that was not checked was right.
            for (guess, &token) in draft.guesses.iter().zip(answer.tokens.iter().skip(*held + rows.known)) {
                self.drafters[draft.drafter].learn(*guess, guess.token == token);
                if guess.token != token {
                    break;
                }
                was_any_right = true;
            }
            draft.features.truncate(draft.features.len() - (rows.guesses - rows.right) * self.feature_width);
            right += rows.right;
        }
        let guessing_s = std::mem::take(&mut self.guessing_s);
        if std::mem::take(&mut self.is_trial) {
            self.trials += 1;
            self.right_trials += usize::from(was_any_right);
            let is_promising = self.trials < FIRST_TRIALS && self.trials <= 2 * (self.right_trials + 1);
            self.trial_debt_s += if is_promising { 0.0 } else { guessing_s };
        }
        if let Some(seconds) = seconds {
            self.costs.learn_time(decode_rows, seconds);
            self.costs.learn_yield(decode_rows, right, guessing_s);
            self.trial_debt_s = (self.trial_debt_s - TRIAL_SHARE * seconds).max(0.0);
        }
    }
}

/// The first guess needs a state for the row before it too.
fn states_for_next_guess(running: &RunningAnswer) -> usize {
    if running.rows.guesses == 0 { 2 } else { 1 }
}
