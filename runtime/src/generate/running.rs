//! An answer while it runs: the rows that it adds to each step, and how it takes their logits and verifies its guesses.

use offload_kernels::{KvFormat, Phase};
use offload_placement::Port;

use super::{answer::Answer, drafting::DraftState};
use crate::{
    engine::{Engine, EngineError, Input, Logits, OutputRow, SequenceId, check_logits},
    files::CacheFileKey,
};

/// An answer that the scheduler has admitted, with its sequence in the engine.
pub(super) struct RunningAnswer {
    pub answer: Answer,
    pub sequence: SequenceId,
    /// How many of the answer's tokens the sequence holds.
    pub held: usize,
    pub rows: StepRows,
    pub draft: DraftState,
    /// The keys of those of its pages that the cache on disk has been offered.
    pub stored_pages: Vec<CacheFileKey>,
}

/// An answer's rows in one step: tokens that it already has, and then drafted ones.
#[derive(Clone, Copy, Default)]
pub(super) struct StepRows {
    /// Where they start among the step's tokens.
    pub start: usize,
    pub known: usize,
    pub guesses: usize,
    /// How many of the guesses have proved right.
    pub right: usize,
}

impl RunningAnswer {
    pub fn prompt_left(&self) -> usize {
        self.answer.prompt_length.saturating_sub(self.held)
    }

    /// Whether this step brings the sequence up to the answer's last token.
    pub fn catches_up(&self) -> bool {
        self.held + self.rows.known == self.answer.tokens.len()
    }

    pub fn input<'a>(&self, step_tokens: &'a [u32]) -> Input<'a> {
        let StepRows { start, known, guesses, .. } = self.rows;
        // Rounding a prompt's activations to bf16 would move the score of a phrase by up to 0.1.
        let is_prefill = self.prompt_left() > 0 && !self.answer.extra_outputs.scores_prompt;
        Input {
            sequence: self.sequence,
            tokens: &step_tokens[start..start + known + guesses],
            // A token keeps its phase when it is run again, so that it gives the same logits.
            phase: if is_prefill { Phase::Prefill } else { Phase::Decode },
            logits: match (self.catches_up(), guesses) {
                _ if self.answer.extra_outputs.next_row(self.answer.prompt_length).is_some() => Logits::All,
                (false, _) => Logits::None,
                (true, 0) => Logits::Last,
                (true, _) => Logits::All,
            },
        }
    }

    /// Takes one of the text graph's outputs for one of its rows.
    pub fn take_output(&mut self, row: OutputRow<'_>, step_tokens: &[u32], kv_format: KvFormat) {
        let position = self.held + row.token;
        let Answer { tokens, prompt_length, extra_outputs, ngrams, .. } = &mut self.answer;
        match row.port {
            Port::Logits => {}
            Port::Hidden => return extra_outputs.pool(position, *prompt_length, row.values),
            Port::Features if ngrams.is_some() => return self.draft.features.extend(row.values),
            _ => return,
        }
        let follows_wrong_guess = row.token >= self.rows.known + self.rows.right;
        match check_logits(row.values, kv_format) {
            Ok(()) if position + 1 < *prompt_length => extra_outputs.score_prompt(tokens, position, row.values),
            Ok(()) => self.take_logits(row.token, row.values, step_tokens),
            Err(_) if follows_wrong_guess => {}
            Err(error) => _ = self.answer.outcome.get_or_insert(Err(error.into())),
        }
    }

    /// Takes the logits after one of its rows. A token is drawn from them as if there were no guess, and the next
    /// row counts only if its guess is that token. So guessing changes neither the distribution nor a seed's draws.
    fn take_logits(&mut self, row: usize, logits: &[f32], step_tokens: &[u32]) {
        let StepRows { start, known, guesses, right } = self.rows;
        if row + 1 == known + right && self.answer.outcome.is_none() {
            let token = self.answer.extend(logits);
            self.rows.right += usize::from(right < guesses && token == Some(step_tokens[start + row + 1]));
        }
    }

    /// After a step, takes wrong guesses back out of the sequence.
    pub fn settle(&mut self, engine: &mut Engine) -> Result<(), EngineError> {
        let StepRows { known, guesses, right, .. } = std::mem::take(&mut self.rows);
        self.answer.savings.drafted_tokens += guesses;
        self.answer.savings.accepted_tokens += right;
        self.held = engine.truncate(self.sequence, self.held + known + right)?;
        let has_freed_images = self.answer.images.forget_read(self.held);
        if has_freed_images {
            engine.set_images(self.sequence, &self.answer.images.spans)?;
        }
        if self.answer.boundaries.contains(&self.held) { engine.save_state(self.sequence) } else { Ok(()) }
    }
}
