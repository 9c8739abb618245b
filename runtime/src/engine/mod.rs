//! Runs a plan: sequences with their KV pages and states, batches, the executor and its timing records.
//!
//! The engine deals in token ids and logits. It knows nothing of files or text.

mod batcher;
mod error;
mod executor;
mod graph_memories;
mod images;
mod memory;
mod ports;
pub(crate) mod remote;
mod sequences;
mod snapshots;
mod states;
mod step;
mod timing;
mod token_pages;
mod windows;

use std::sync::Arc;

pub use error::{EngineError, check_logits};
pub(crate) use images::span_cut_at;
pub use offload_backends::DiskStats;
use offload_backends::{Backend, WeightFiles};
use offload_placement::{GraphId, Plan};
pub use ports::PortInput;
pub use sequences::SequenceId;
pub(crate) use snapshots::CachePart;
pub use step::{Input, Logits, LogitsRow, OutputRow, StepOptions};
pub use timing::{PhaseTotals, Record, TierTotals, Timings};

use self::{batcher::RowSource, executor::Executor, graph_memories::GraphMemories};
use crate::files::ExpertRatesFile;

/// A model loaded onto its devices, which appends tokens to sequences and returns logits.
pub struct Engine {
    plan: Arc<Plan>,
    executor: Executor,
    memories: GraphMemories,
    /// By graph, the number of tokens that it takes.
    vocabularies: Vec<usize>,
    timings: Timings,
    /// For each frame, where its rows come from.
    sources: Vec<Vec<RowSource>>,
    files: WeightFiles,
    rates_file: Option<ExpertRatesFile>,
    failure: Option<EngineError>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.save_expert_rates();
    }
}

impl Engine {
    /// Takes a loaded backend for each of the plan's devices.
    #[doc(hidden)]
    pub fn new(plan: Arc<Plan>, backends: Vec<Box<dyn Backend>>) -> Result<Self, EngineError> {
        let (program, rows) = (plan.program(), plan.limits().batch_rows);
        Ok(Engine {
            executor: Executor::new(Arc::clone(&plan), backends)?,
            memories: GraphMemories::new(&plan),
            vocabularies: (0..program.graphs().len()).map(|graph| program.vocabulary(GraphId(graph))).collect(),
            timings: Timings::new(Arc::clone(&plan)),
            sources: (0..plan.schedule().batches_in_flight).map(|_| Vec::with_capacity(rows)).collect(),
            files: WeightFiles::default(),
            rates_file: None,
            failure: None,
            plan,
        })
    }

    /// Makes it fail, rather than give logits, once one of `files` has changed.
    pub(crate) fn watching(mut self, files: WeightFiles) -> Self {
        self.files = files;
        self
    }

    /// Sets the file to which the experts' usage is saved, now and then and at the end.
    pub(crate) fn keeping_expert_rates(mut self, file: Option<ExpertRatesFile>) -> Self {
        self.rates_file = file;
        self
    }

    /// Does not save this run's usage of experts, for tokens that are no real text.
    #[doc(hidden)]
    pub fn discard_expert_rates(&mut self) {
        self.rates_file = None;
    }

    fn save_expert_rates(&mut self) {
        if let Some(file) = self.rates_file.as_mut().filter(|_| self.executor.is_idle()) {
            file.save(self.plan.program(), self.executor.expert_rates());
        }
    }

    fn save_expert_rates_if_due(&mut self) {
        if self.rates_file.as_ref().is_some_and(ExpertRatesFile::is_due) {
            self.save_expert_rates();
        }
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.plan.program()[self.plan.program().logits()].width
    }

    /// Starts an empty sequence.
    pub fn create_sequence(&mut self) -> SequenceId {
        self.memories.create()
    }

    /// Starts a sequence with the same tokens. The two share their cache until one of them grows.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId, EngineError> {
        self.memories.fork(sequence)
    }

    /// Keeps at most the first `tokens` of a sequence, and returns how many remain.
    ///
    /// A recurrent state cannot be rewound, and a sliding window gives up its old pages. Such a model goes back to the
    /// greatest length that is still saved, or to the start, and the caller appends the missing tokens again.
    pub fn truncate(&mut self, sequence: SequenceId, tokens: usize) -> Result<usize, EngineError> {
        self.memories.truncate(sequence, tokens)
    }

    /// Marks the sequence's end as a place that [`Engine::truncate`] should be able to return to.
    ///
    /// A prompt also gets a mark every 2,048 tokens, or every batch if those are longer.
    /// Saved states give way when the plan's slots for them run out.
    pub fn save_state(&mut self, sequence: SequenceId) -> Result<(), EngineError> {
        self.memories.save(sequence)
    }

    /// Ends a sequence and frees its cache.
    pub fn release(&mut self, sequence: SequenceId) -> Result<(), EngineError> {
        self.memories.release(sequence)
    }

    /// The number of tokens in a sequence.
    pub fn sequence_len(&self, sequence: SequenceId) -> Result<usize, EngineError> {
        self.memories[GraphId::TEXT].len(sequence)
    }

    /// Like [`Engine::truncate`], in the draft graph alone.
    pub(crate) fn truncate_draft(&mut self, sequence: SequenceId, tokens: usize) -> Result<usize, EngineError> {
        self.memories[GraphId::DRAFT].truncate(sequence, tokens)
    }

    /// Like [`Engine::save_state`], in the draft graph alone.
    pub(crate) fn save_draft_state(&mut self, sequence: SequenceId) -> Result<(), EngineError> {
        self.memories[GraphId::DRAFT].save(sequence)
    }

    /// The number of a sequence's rows that the draft graph has taken.
    pub(crate) fn draft_len(&self, sequence: SequenceId) -> Result<usize, EngineError> {
        self.memories[GraphId::DRAFT].len(sequence)
    }

    /// How many rows of drafts a step can have, if the model keeps a state for each.
    pub(crate) fn rewindable_rows(&self) -> usize {
        self.memories[GraphId::TEXT].rewindable_rows()
    }

    /// Where the time has gone since the start or the last reset.
    pub fn timings(&self) -> &Timings {
        &self.timings
    }

    /// Sets the totals to zero. Records that were kept stay.
    pub fn reset_timings(&mut self) {
        self.timings.reset_totals();
    }

    /// Keeps every record from now on, which takes memory that grows with each step.
    pub fn keep_records(&mut self) {
        self.timings.keep_records();
    }

    fn check_not_failed(&self) -> Result<(), EngineError> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// After an error from the devices, the engine refuses all later work with that error.
    fn remember_failure<T>(&mut self, outcome: Result<T, EngineError>) -> Result<T, EngineError> {
        self.failure = outcome.as_ref().err().cloned();
        outcome
    }
}
