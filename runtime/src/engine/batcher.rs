//! Cuts a step's tokens into batches.

use offload_backends::{Batch, Row};
use offload_kernels::Phase;
use offload_placement::{Limits, Rows};

use super::{Input, Logits, StepOptions, memory::SequenceMemory};

/// The input, and the token in it, that a row of a batch comes from.
#[derive(Clone, Copy, Default)]
pub(super) struct RowSource {
    /// An index into the step's inputs.
    pub input: usize,
    /// An index into that input's tokens.
    pub token: usize,
}

/// Fills one batch after another from a step's inputs.
pub(super) struct Batcher<'a> {
    inputs: &'a [Input<'a>],
    options: StepOptions,
    /// Whether the graph only reads the caches of the sequences, which then do not grow.
    only_reads: bool,
    /// The most rows in a batch of a prompt.
    prompt_batch_rows: usize,
    /// The first token that no batch has taken.
    next: RowSource,
    /// The tokens before it, of all inputs together.
    pub rows_taken: usize,
}

impl<'a> Batcher<'a> {
    pub fn new(inputs: &'a [Input<'a>], options: StepOptions, only_reads: bool, prompt_batch_rows: usize) -> Self {
        let mut batcher =
            Batcher { inputs, options, only_reads, prompt_batch_rows, next: RowSource::default(), rows_taken: 0 };
        batcher.advance(0);
        batcher
    }

    /// The phase of the next batch, unless every token has been taken.
    pub fn next_phase(&self) -> Option<Phase> {
        self.inputs.get(self.next.input).map(|input| input.phase)
    }

    /// Moves past `rows` tokens of the current input, and then past every input that has none left.
    fn advance(&mut self, rows: usize) {
        self.rows_taken += rows;
        self.next.token += rows;
        while self.inputs.get(self.next.input).is_some_and(|input| input.tokens.len() == self.next.token) {
            self.next = RowSource { input: self.next.input + 1, token: 0 };
        }
    }

    /// Moves tokens into `batch` until it is full, or the phase changes. `sources` gets one for each row.
    pub fn fill(
        &mut self,
        batch: &mut Batch,
        sources: &mut Vec<RowSource>,
        memory: &mut SequenceMemory,
        limits: &Limits,
    ) {
        sources.clear();
        batch.needs_only_likeliest = self.options.needs_only_likeliest;
        memory.start_batch();
        let batch_rows = if batch.phase == Phase::Prefill { self.prompt_batch_rows } else { limits.batch_rows };
        while self.next_phase() == Some(batch.phase) {
            let input = &self.inputs[self.next.input];
            let left = &input.tokens[self.next.token..];
            let logit_room = limits.max_rows(Rows::Wanted) - batch.wanted.len();
            let within_logit_room = match input.logits {
                Logits::All => logit_room,
                Logits::Last if logit_room == 0 => 0,
                Logits::Last | Logits::None => left.len(),
            };
            let most = left.len().min(batch_rows - batch.rows.len()).min(within_logit_room);
            let placed = match most {
                0 => None,
                _ if self.only_reads => memory.revisit(input.sequence, batch),
                _ => memory.grow(input.sequence, most, self.options.keeps_each_state_of(input), batch),
            };
            let Some((positions, pages)) = placed else { break };
            for (offset, position) in positions.clone().enumerate() {
                let is_last = offset + 1 == left.len();
                if input.logits == Logits::All || input.logits == Logits::Last && is_last {
                    batch.wanted.push(batch.rows.len() as u32);
                }
                sources.push(RowSource { token: self.next.token + offset, ..self.next });
                batch.rows.push(Row { token: left[offset], position: position as u32, pages });
            }
            self.advance(positions.len());
        }
        memory.end_batch(batch);
    }
}
