//! The engine, which runs steps and hands back their logits.

use std::{sync::Arc, time::Instant};

use offload_backends::{Backend, Frame, Outlook, WeightFiles};
use offload_kernels::Phase;
use offload_placement::{GraphId, Plan, Port, Rows};

use super::{
    EngineError, PortInput, SequenceId, Timings,
    batcher::{Batcher, Origin},
    executor::Executor,
    memory::SequenceMemory,
    ports::{self, PortOutput},
};
use crate::files::ExpertRatesFile;

/// Which of an input's tokens want logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    /// None of them.
    None,
    /// The last.
    Last,
    /// Every one.
    All,
}

/// Tokens to append to one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// The sequence.
    pub sequence: SequenceId,
    /// Any number of tokens.
    pub tokens: &'a [u32],
    /// Whether they are prompt or generated tokens.
    pub phase: Phase,
    /// Which of them want logits.
    pub logits: Logits,
}

/// The logits that follow one token.
#[derive(Clone, Copy, Debug)]
pub struct LogitsRow<'a> {
    /// The index of the token's input.
    pub input: usize,
    /// The index of the token in that input.
    pub token: usize,
    /// One for each token of the vocabulary.
    pub values: &'a [f32],
    /// The row that the head multiplied, if the plan was made with [`PlanOptions::hidden`](crate::PlanOptions::hidden).
    pub hidden: Option<&'a [f32]>,
}

/// What one of a graph's outputs holds for one token.
#[derive(Clone, Copy, Debug)]
pub struct OutputRow<'a> {
    /// The index of the token's input.
    pub input: usize,
    /// The index of the token in that input.
    pub token: usize,
    /// Which output.
    pub port: Port,
    /// Its row.
    pub values: &'a [f32],
}

/// A plan, loaded onto its devices.
pub struct Engine {
    plan: Arc<Plan>,
    executor: Executor,
    memory: SequenceMemory,
    timings: Timings,
    /// For each frame, the rows that want logits.
    wanted: Vec<Vec<Origin>>,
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
        let wanted = plan.limits().max_rows(Rows::Wanted);
        Ok(Engine {
            executor: Executor::new(Arc::clone(&plan), backends)?,
            memory: SequenceMemory::new(&plan),
            timings: Timings::new(Arc::clone(&plan)),
            wanted: (0..plan.schedule().batches_in_flight).map(|_| Vec::with_capacity(wanted)).collect(),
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

    /// Says where what its expert caches learn is kept, now and then and at the end.
    pub(crate) fn keeping_expert_rates(mut self, file: Option<ExpertRatesFile>) -> Self {
        self.rates_file = file;
        self
    }

    /// Keeps this run's choices of experts from later runs, for tokens that are no real text.
    #[doc(hidden)]
    pub fn discard_expert_rates(&mut self) {
        self.rates_file = None;
    }

    fn save_expert_rates(&mut self) {
        if let Some(file) = self.rates_file.as_mut().filter(|_| self.executor.is_idle()) {
            file.save(self.plan.program(), self.executor.expert_rates());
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
        self.memory.create()
    }

    /// Starts a sequence with the same tokens. The two share their cache until one of them grows.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId, EngineError> {
        self.memory.fork(sequence)
    }

    /// Keeps at most the first `tokens` of a sequence, and returns how many remain.
    ///
    /// A recurrent state cannot be rewound, and a sliding window gives up its old pages. Such a model goes back to the
    /// greatest length that is still saved, or to the start, and the caller appends the missing tokens again.
    pub fn truncate(&mut self, sequence: SequenceId, tokens: usize) -> Result<usize, EngineError> {
        self.memory.truncate(sequence, tokens)
    }

    /// Marks the sequence's end as a place that [`Engine::truncate`] should be able to return to.
    ///
    /// A prompt also gets a mark every 2,048 tokens, or every batch if those are longer.
    /// Saved states give way when the plan's slots for them run out.
    pub fn save_state(&mut self, sequence: SequenceId) -> Result<(), EngineError> {
        self.memory.save(sequence)
    }

    /// Ends a sequence and frees its cache.
    pub fn release(&mut self, sequence: SequenceId) -> Result<(), EngineError> {
        self.memory.release(sequence)
    }

    /// The number of tokens in a sequence.
    pub fn sequence_len(&self, sequence: SequenceId) -> Result<usize, EngineError> {
        self.memory.len(sequence)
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

    /// Appends each input's tokens to its sequence, and passes the logits asked for to `sink`, in order.
    ///
    /// Neighbouring inputs of one phase share batches. On the CPU tier, nothing is allocated.
    pub fn step(&mut self, inputs: &[Input<'_>], mut sink: impl FnMut(LogitsRow<'_>)) -> Result<(), EngineError> {
        let logits = self.plan.schedule().output(GraphId::TEXT, Port::Logits).ok_or(EngineError::NoLogits)?;
        let hidden = self.plan.schedule().output(GraphId::TEXT, Port::Hidden);
        self.run_step(GraphId::TEXT, inputs, &[], |plan, frame, wanted| {
            let logits = PortOutput::new(plan, logits, frame);
            let hidden = hidden.map(|hidden| PortOutput::new(plan, hidden, frame));
            for (index, &Origin { input, token }) in wanted.iter().enumerate() {
                let hidden = hidden.as_ref().map(|hidden| hidden.row(index));
                sink(LogitsRow { input, token, values: logits.row(index), hidden });
            }
        })
    }

    /// Like [`Engine::step`], for any graph of the plan's program. `given` fills its input ports.
    ///
    /// For each token that wants logits, `sink` gets a row of each output port. A step writes only the caches of its
    /// own graph, so a sequence should stay with one graph.
    pub fn step_graph(
        &mut self,
        graph: GraphId,
        inputs: &[Input<'_>],
        given: &[PortInput<'_>],
        mut sink: impl FnMut(OutputRow<'_>),
    ) -> Result<(), EngineError> {
        self.run_step(graph, inputs, given, |plan, frame, wanted| {
            for (index, &Origin { input, token }) in wanted.iter().enumerate() {
                for &(port, transfer) in &plan.schedule().passes[graph.0].outputs {
                    let output = PortOutput::new(plan, transfer, frame);
                    sink(OutputRow { input, token, port, values: output.row(index) });
                }
            }
        })
    }

    /// `deliver` gets each batch that has ended, in order, with its wanted rows.
    fn run_step(
        &mut self,
        graph: GraphId,
        inputs: &[Input<'_>],
        given: &[PortInput<'_>],
        deliver: impl FnMut(&Plan, &Frame, &[Origin]),
    ) -> Result<(), EngineError> {
        self.check(inputs)?;
        ports::check(&self.plan, graph, given, inputs.iter().map(|input| input.tokens.len()).sum())?;
        let start = Instant::now();
        let outcome = self.run_batches(graph, inputs, given, deliver);
        self.timings.add_step(start.elapsed().as_secs_f64());
        self.failure = outcome.clone().err();
        if self.rates_file.as_ref().is_some_and(ExpertRatesFile::is_due) {
            self.save_expert_rates();
        }
        outcome
    }

    fn check(&self, inputs: &[Input<'_>]) -> Result<(), EngineError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let (context, vocabulary) = (self.plan.limits().context, self.vocabulary());
        for (index, input) in inputs.iter().enumerate() {
            let tokens = self.memory.len(input.sequence)? + input.tokens.len();
            if tokens > context {
                return Err(EngineError::ContextExceeded { tokens, context });
            }
            if let Some(&token) = input.tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(EngineError::UnknownToken { token, vocabulary });
            }
            if inputs[..index].iter().any(|earlier| earlier.sequence == input.sequence) {
                return Err(EngineError::RepeatedSequence);
            }
        }
        self.memory.check_room(inputs.iter().map(|input| (input.sequence, input.tokens.len())))
    }

    fn outlook(&self, inputs: &[Input<'_>]) -> Outlook {
        let prompts = inputs.iter().filter(|input| input.phase == Phase::Prefill);
        Outlook {
            pages: self.memory.pages_after(inputs.iter().map(|input| (input.sequence, input.tokens.len()))),
            rows: inputs.iter().map(|input| input.tokens.len()).sum(),
            prompt_rows: prompts.map(|input| input.tokens.len()).sum(),
        }
    }

    /// Pages and state slots are dealt out as if each batch had ended before the next is filled. That is right for any
    /// number in flight, because the executor lets each cache see the batches in order.
    fn run_batches(
        &mut self,
        graph: GraphId,
        inputs: &[Input<'_>],
        given: &[PortInput<'_>],
        mut deliver: impl FnMut(&Plan, &Frame, &[Origin]),
    ) -> Result<(), EngineError> {
        let (mut batcher, outlook) = (Batcher::new(inputs), self.outlook(inputs));
        loop {
            while let Some(phase) = batcher.next_phase()
                && self.executor.has_room_for(graph, phase)
            {
                self.executor.submit(graph, phase, |frame| {
                    let first_row = batcher.rows_taken;
                    frame.batch.outlook = outlook;
                    batcher.fill(&mut frame.batch, &mut self.wanted[frame.index], &mut self.memory, self.plan.limits());
                    ports::fill(&self.plan, graph, given, first_row, frame);
                })?;
            }
            if self.executor.is_idle() {
                return Ok(());
            }
            let (frame, records) = self.executor.collect()?;
            self.timings.add_records(records);
            self.files.check()?;
            deliver(&self.plan, frame, &self.wanted[frame.index]);
        }
    }
}
