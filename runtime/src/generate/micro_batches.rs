//! Pipelined decoding: splits answers into micro-batches, so that each machine of a cluster has one to work on.
//!
//! A micro-batch's step begins as soon as its last one has ended, so steps overlap. None has guesses or prompt rows.

use std::collections::VecDeque;

use offload_placement::{Plan, Rows};

use super::running::{RunningAnswer, StepRows};
use crate::engine::{Engine, EngineError, StepOptions};

/// A multi-token head takes in the rows of so many rounds at a time, in a step that nothing overlaps.
const ROUNDS_OF_FEATURES: usize = 32;

/// The micro-batches of answers that are in flight in a pipeline of ranks.
#[derive(Default)]
pub(super) struct MicroBatches {
    /// The indices of the answers of each step that has begun, the oldest first. Meanwhile no answer may move.
    in_flight: VecDeque<Vec<usize>>,
    /// The best number of micro-batches for `planned_answers` answers.
    count: usize,
    planned_answers: usize,
    /// Since the last step that overlapped none.
    steps: usize,
}

impl MicroBatches {
    pub fn are_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether the next step of these answers should be split into micro-batches.
    pub fn should_split(&mut self, plan: &Plan, running: &[RunningAnswer]) -> bool {
        let needs_one_row = |running: &RunningAnswer| {
            running.prompt_left() == 0
                && running.held + 1 == running.answer.tokens.len()
                && running.answer.outcome.is_none()
        };
        if plan.stages() == 1 || running.len() < 2 || !running.iter().all(needs_one_row) {
            return false;
        }
        if self.planned_answers != running.len() {
            self.planned_answers = running.len();
            self.count = plan.best_groups(running.len(), running[0].held as f64).0;
        }
        let is_head_due = plan.program().drafts_from_features() && self.steps >= ROUNDS_OF_FEATURES * self.count;
        let fits_batch = running.len().div_ceil(self.count) <= plan.limits().max_rows(Rows::Wanted);
        self.count > 1 && fits_batch && !is_head_due
    }

    /// Notes a step that has overlapped none.
    pub fn restart(&mut self) {
        self.steps = 0;
    }

    /// Begins a step for each answer that has none. Returns whether there was room for them all.
    pub fn start(&mut self, engine: &mut Engine, running: &mut [RunningAnswer]) -> Result<bool, EngineError> {
        let is_idle = |index: &usize| !self.in_flight.iter().any(|group| group.contains(index));
        let idle: Vec<usize> = (0..running.len()).filter(is_idle).collect();
        for group in idle.chunks(running.len().div_ceil(self.count)) {
            for &index in group {
                running[index].rows = StepRows { start: running[index].held, known: 1, ..StepRows::default() };
                running[index].draft.guesses.clear();
            }
            let members = || group.iter().map(|&index| &running[index]);
            let inputs: Vec<_> = members().map(|running| running.input(&running.answer.tokens)).collect();
            let needs_only_likeliest = members().all(|it| it.answer.needs_only_likeliest());
            match engine.start_step(&inputs, StepOptions { needs_only_likeliest, ..StepOptions::default() }) {
                Err(error) if error.is_lack_of_room() => return Ok(false),
                started => started?,
            }
            self.in_flight.push_back(group.to_vec());
        }
        Ok(true)
    }

    /// Ends the oldest step.
    pub fn finish(&mut self, engine: &mut Engine, running: &mut [RunningAnswer]) -> Result<(), EngineError> {
        let Some(group) = self.in_flight.pop_front() else { return Ok(()) };
        let kv_format = engine.plan().limits().kv_format;
        self.steps += 1;
        let finished = engine.finish_step(|row| running[group[row.input]].take_output(row, &[], kv_format));
        if finished.is_err() {
            self.in_flight.clear();
            return finished;
        }
        group.into_iter().try_for_each(|index| running[index].settle(engine))
    }

    /// Ends them all.
    pub fn drain(&mut self, engine: &mut Engine, running: &mut [RunningAnswer]) -> Result<(), EngineError> {
        while self.are_in_flight() {
            self.finish(engine, running)?;
        }
        Ok(())
    }
}
