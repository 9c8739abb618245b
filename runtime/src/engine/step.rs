//! A step of the engine: its inputs and outputs, and how it is checked, cut into batches and run.

use std::time::Instant;

use offload_backends::{Batch, Frame, StepDemand};
use offload_kernels::Phase;
use offload_placement::{DraftKind, GraphId, Plan, Port};

use super::{
    Engine, EngineError, PortInput, SequenceId,
    batcher::{Batcher, RowSource},
    ports::{self, PortOutput},
};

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

/// The options of [`Engine::step_graph`], which say what the caller will do with the results.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepOptions {
    /// Whether generated inputs that want all their logits are drafts. A recurrent state is then kept for each of their
    /// rows, until the [`Engine::truncate`] that must follow.
    pub checks_drafts: bool,
    /// Whether only the [`StepOptions::LIKELIEST`] highest logits of a row are needed. Others may then come out lower.
    pub needs_only_likeliest: bool,
}

impl StepOptions {
    /// See [`StepOptions::needs_only_likeliest`].
    pub const LIKELIEST: usize = Batch::LIKELIEST;

    pub(super) fn keeps_each_state_of(self, input: &Input<'_>) -> bool {
        self.checks_drafts && input.phase == Phase::Decode && input.logits == Logits::All
    }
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

/// One token's row of one of a graph's outputs.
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

impl Engine {
    /// Appends each input's tokens to its sequence, and passes the logits asked for to `sink`, in order.
    ///
    /// Neighbouring inputs of one phase share batches. On the CPU tier, nothing is allocated.
    pub fn step(&mut self, inputs: &[Input<'_>], mut sink: impl FnMut(LogitsRow<'_>)) -> Result<(), EngineError> {
        let logits = self.plan.schedule().output(GraphId::TEXT, Port::Logits).ok_or(EngineError::NoLogits)?;
        let hidden = self.plan.schedule().output(GraphId::TEXT, Port::Hidden);
        self.run_step(GraphId::TEXT, inputs, &[], StepOptions::default(), |plan, frame, sources| {
            let logits = PortOutput::new(plan, logits, frame);
            let hidden = hidden.map(|hidden| PortOutput::new(plan, hidden, frame));
            for (index, &row) in frame.batch.wanted.iter().enumerate() {
                let RowSource { input, token } = sources[row as usize];
                let hidden = hidden.as_ref().map(|hidden| hidden.row(index));
                sink(LogitsRow { input, token, values: logits.row(index), hidden });
            }
        })
    }

    /// Like [`Engine::step`], for any graph of the plan's program. `given` fills its input ports.
    ///
    /// For each batch, `sink` gets the rows of each output port in turn: those that want logits, or all if the port
    /// has them. A sequence has a length of its own in each graph, and grows only in this one.
    pub fn step_graph(
        &mut self,
        graph: GraphId,
        inputs: &[Input<'_>],
        given: &[PortInput<'_>],
        options: StepOptions,
        mut sink: impl FnMut(OutputRow<'_>),
    ) -> Result<(), EngineError> {
        self.run_step(graph, inputs, given, options, |plan, frame, sources| {
            deliver_outputs(plan, graph, frame, sources, &mut sink)
        })
    }

    /// Begins a step of the text graph whose generated rows make one batch, beside others that have begun.
    /// Until [`Engine::finish_step`] has been called for them all, no other kind of step may run.
    pub(crate) fn start_step(&mut self, inputs: &[Input<'_>], options: StepOptions) -> Result<(), EngineError> {
        self.check(GraphId::TEXT, inputs, options)?;
        let (start, outlook) = (Instant::now(), self.outlook(GraphId::TEXT, inputs));
        let mut batcher = Batcher::new(inputs, options, false, 0);
        let memory = &mut self.memories[GraphId::TEXT];
        let outcome = self.executor.submit(GraphId::TEXT, Phase::Decode, |frame| {
            frame.batch.outlook = outlook;
            batcher.fill(&mut frame.batch, &mut self.sources[frame.index], memory, self.plan.limits());
        });
        assert!(batcher.next_phase().is_none(), "the rows make one batch");
        self.timings.add_step(start.elapsed().as_secs_f64(), Some(Phase::Decode));
        self.remember_failure(outcome)
    }

    /// Ends the oldest step that [`Engine::start_step`] has begun.
    pub(crate) fn finish_step(&mut self, mut sink: impl FnMut(OutputRow<'_>)) -> Result<(), EngineError> {
        self.check_not_failed()?;
        let start = Instant::now();
        let outcome =
            self.collect(|plan, frame, sources| deliver_outputs(plan, GraphId::TEXT, frame, sources, &mut sink));
        self.timings.add_step(start.elapsed().as_secs_f64(), Some(Phase::Decode));
        self.remember_failure(outcome)
    }

    /// `deliver` gets each batch that has ended, in order, with the origins of its rows.
    fn run_step(
        &mut self,
        graph: GraphId,
        inputs: &[Input<'_>],
        given: &[PortInput<'_>],
        options: StepOptions,
        deliver: impl FnMut(&Plan, &Frame, &[RowSource]),
    ) -> Result<(), EngineError> {
        ports::check(&self.plan, graph, given, inputs.iter().map(|input| input.tokens.len()).sum())?;
        self.check(graph, inputs, options)?;
        let start = Instant::now();
        let outcome = self.run_batches(graph, inputs, given, options, deliver);
        self.timings.add_step(start.elapsed().as_secs_f64(), None);
        let outcome = self.remember_failure(outcome);
        self.save_expert_rates_if_due();
        outcome
    }

    /// Whether a graph only reads the text graph's caches. Its rows then all take their sequence's last position.
    fn only_reads(&self, graph: GraphId) -> bool {
        graph == GraphId::DRAFT && self.plan.program().draft_kind() == Some(DraftKind::Assistant)
    }

    fn check(&self, graph: GraphId, inputs: &[Input<'_>], options: StepOptions) -> Result<(), EngineError> {
        self.check_not_failed()?;
        let (context, vocabulary) = (self.plan.limits().context, self.vocabularies[graph.0]);
        for (index, input) in inputs.iter().enumerate() {
            if self.only_reads(graph) && self.sequence_len(input.sequence)? == 0 {
                return Err(EngineError::EmptySequence);
            }
            let tokens = self.memories[graph].len(input.sequence)? + input.tokens.len();
            if tokens > context {
                return Err(EngineError::ContextExceeded { tokens, context });
            }
            if let Some(&token) = input.tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(EngineError::UnknownToken { token, vocabulary });
            }
            if inputs[..index].iter().any(|earlier| earlier.sequence == input.sequence) {
                return Err(EngineError::RepeatedSequence);
            }
            if graph == GraphId::TEXT {
                self.check_images(input)?;
            }
        }
        if self.only_reads(graph) {
            return Ok(());
        }
        let growth =
            inputs.iter().map(|input| (input.sequence, input.tokens.len(), options.keeps_each_state_of(input)));
        self.memories[graph].check_room(growth)
    }

    fn outlook(&self, graph: GraphId, inputs: &[Input<'_>]) -> StepDemand {
        let prompts = inputs.iter().filter(|input| input.phase == Phase::Prefill);
        StepDemand {
            pages: self.memories.pages_after(graph, inputs.iter().map(|input| (input.sequence, input.tokens.len()))),
            rows: inputs.iter().map(|input| input.tokens.len()).sum(),
            prompt_rows: prompts.map(|input| input.tokens.len()).sum(),
        }
    }

    fn prompt_batch_rows(&self, graph: GraphId, inputs: &[Input<'_>], outlook: StepDemand) -> usize {
        let last = inputs.last().filter(|_| graph == GraphId::TEXT);
        let Some(Ok(depth)) = last.map(|input| self.sequence_len(input.sequence)) else {
            return self.plan.limits().batch_rows;
        };
        self.plan.batch_rows_for(outlook.prompt_rows, (depth + outlook.prompt_rows / 2) as f64)
    }

    /// Pages and state slots are assigned as if each batch had ended before the next is filled. That is right for any
    /// number in flight, because the executor lets each cache see the batches in order.
    fn run_batches(
        &mut self,
        graph: GraphId,
        inputs: &[Input<'_>],
        given: &[PortInput<'_>],
        options: StepOptions,
        mut deliver: impl FnMut(&Plan, &Frame, &[RowSource]),
    ) -> Result<(), EngineError> {
        let (only_reads, outlook) = (self.only_reads(graph), self.outlook(graph, inputs));
        let mut batcher = Batcher::new(inputs, options, only_reads, self.prompt_batch_rows(graph, inputs, outlook));
        loop {
            let memory = &mut self.memories[if only_reads { GraphId::TEXT } else { graph }];
            while let Some(phase) = batcher.next_phase()
                && self.executor.has_room_for(graph, phase)
            {
                self.executor.submit(graph, phase, |frame| {
                    let first_row = batcher.rows_taken;
                    frame.batch.outlook = outlook;
                    batcher.fill(&mut frame.batch, &mut self.sources[frame.index], memory, self.plan.limits());
                    ports::fill(&self.plan, graph, given, first_row, frame);
                })?;
            }
            if self.executor.is_idle() {
                return Ok(());
            }
            self.collect(&mut deliver)?;
        }
    }

    /// Runs until the oldest batch has ended, and delivers it.
    pub(super) fn collect(&mut self, deliver: impl FnOnce(&Plan, &Frame, &[RowSource])) -> Result<(), EngineError> {
        let (frame, records) = self.executor.collect()?;
        self.timings.add_records(records);
        self.files.check()?;
        deliver(&self.plan, frame, &self.sources[frame.index]);
        Ok(())
    }
}

/// Passes `sink` the rows of each of a graph's output ports in turn.
fn deliver_outputs(
    plan: &Plan,
    graph: GraphId,
    frame: &Frame,
    sources: &[RowSource],
    mut sink: impl FnMut(OutputRow<'_>),
) {
    for &(port, transfer) in &plan.schedule().passes[graph.0].outputs {
        for (row, values) in PortOutput::new(plan, transfer, frame).rows(sources.len()) {
            let RowSource { input, token } = sources[row];
            sink(OutputRow { input, token, port, values });
        }
    }
}
