//! Drafts from the program's draft graph: a multi-token head, an assistant or a smaller model.
//!
//! A head's row number `p` is made of the features of row `p` and of token `p + 1`, and guesses the token after that.

use std::{ops::Range, time::Instant};

use offload_kernels::Phase;
use offload_placement::{DraftKind, GraphId, Plan, Port};

use super::{Drafter, DrafterIndex, Guess, GuessValue, chance::MovingProbability};
use crate::{
    Options,
    engine::{Engine, EngineError, Input, Logits, OutputRow, PortInput, SequenceId, StepOptions},
    generate::running::RunningAnswer,
};

/// For guesses of at least this confidence: their chance of being right, and their share, until answers show otherwise.
const PRIORS: [(f32, f32, f32); 4] = [(0.0, 0.3, 0.15), (0.35, 0.55, 0.2), (0.6, 0.75, 0.2), (0.85, 0.93, 0.45)];
/// A prior counts as so many outcomes. They are few, so that a drafter that is always wrong is soon given up.
const PRIOR_OUTCOMES: f32 = 3.0;
/// Until so many later guesses have been made, they are taken to be like first ones.
const FEW_LATER_GUESSES: usize = 16;
/// While it makes no guesses, the graph takes its rows so many at a time, which reads its weights only once.
const LAGGING_ROWS: usize = 32;
/// More rows than this are multiplied faster as a prompt.
const MOST_DECODE_ROWS: usize = 8;
/// How far one measurement moves the time of a guess.
const LEARNING_RATE: f64 = 0.125;

/// For the guesses in one range of confidence, how often they are made and how often they are right.
#[derive(Clone, Copy)]
struct ConfidenceBucket {
    is_right: MovingProbability,
    is_made: MovingProbability,
}

/// A drafter that runs the program's draft graph, and learns its acceptance rates.
pub(super) struct GraphDrafter {
    kind: DraftKind,
    /// Zero for a model.
    feature_width: usize,
    /// The tokens that both graphs know.
    vocabulary: usize,
    /// Those of first guesses, and then those of later ones, which rest on the graph's own features.
    buckets: [[ConfidenceBucket; PRIORS.len()]; 2],
    later_guesses: usize,
    /// Until it has, its guesses get no rows. The next token shows whether they were right all the same.
    has_been_right: bool,
    /// The time of one guess, once one has been timed.
    guess_s: Option<f64>,
    /// The rows of a step.
    tokens: Vec<u32>,
    features: Vec<f32>,
    /// The index of each answer in the step, with its rows.
    members: Vec<(usize, Range<usize>)>,
}

impl GraphDrafter {
    pub fn new(plan: &Plan) -> Option<Self> {
        let program = plan.program();
        let chance = |mean| MovingProbability { mean, outcomes: PRIOR_OUTCOMES };
        let priors = PRIORS.map(|(_, right, made)| ConfidenceBucket { is_right: chance(right), is_made: chance(made) });
        Some(GraphDrafter {
            kind: program.draft_kind()?,
            feature_width: program[GraphId::DRAFT].inputs.iter().map(|&(_, value)| program[value].width).sum(),
            vocabulary: program.vocabulary(GraphId::DRAFT).min(program.vocabulary(GraphId::TEXT)),
            buckets: [priors; 2],
            later_guesses: 0,
            has_been_right: false,
            guess_s: None,
            tokens: Vec::new(),
            features: Vec::new(),
            members: Vec::with_capacity(Options::MAX_PARALLEL),
        })
    }

    pub fn feature_width(&self) -> usize {
        self.feature_width
    }

    /// A token that the graph lacks only makes its guesses worse.
    fn push_tokens(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens.iter().map(|&token| if (token as usize) < self.vocabulary { token } else { 0 }));
    }

    /// The tokens that follow the rows whose features a head has yet to take.
    fn tokens_after_features<'a>(&self, running: &'a RunningAnswer) -> &'a [u32] {
        let (rows, tokens) = (running.draft.features.len() / self.feature_width, &running.answer.tokens);
        &tokens[running.held + 1 - rows..tokens.len().min(running.held + 1)]
    }

    /// Adds the rows that lead to an answer's next guess.
    fn push_rows(&mut self, engine: &mut Engine, running: &mut RunningAnswer) -> Result<(), EngineError> {
        if let Some(last) = running.draft.guesses.last() {
            self.push_tokens(&[last.token]);
            self.features.extend(&running.draft.chained);
            return Ok(());
        }
        take_back_guesses(engine, running)?;
        let (tokens, features) = (&running.answer.tokens, &running.draft.features);
        let (tokens, features) = match self.kind {
            DraftKind::Head => (self.tokens_after_features(running), &features[..]),
            DraftKind::Assistant => (&tokens[running.held..], &features[features.len() - self.feature_width..]),
            DraftKind::Model => (&tokens[engine.truncate_draft(running.sequence, running.held)?..], &[][..]),
        };
        self.push_tokens(tokens);
        self.features.extend(features);
        Ok(())
    }

    /// After an answer's first guess, marks the place to which wrong ones are taken back.
    fn mark_real_rows(&self, engine: &mut Engine, running: &mut RunningAnswer) -> Result<(), EngineError> {
        running.draft.features.clear();
        match self.kind {
            DraftKind::Head => running.draft.real_rows = Some(engine.draft_len(running.sequence)?),
            DraftKind::Assistant => {}
            DraftKind::Model => engine.save_draft_state(running.sequence)?,
        }
        Ok(())
    }

    /// Runs the draft graph, and returns whether its caches had room. If not, the answers only go without guesses.
    fn step(
        &self,
        engine: &mut Engine,
        (inputs, features): (&[Input<'_>], &[f32]),
        sink: impl FnMut(OutputRow<'_>),
    ) -> Result<bool, EngineError> {
        let given = (self.feature_width > 0).then_some(PortInput { port: Port::Features, values: features });
        let options = StepOptions { needs_only_likeliest: true, ..StepOptions::default() };
        match engine.step_graph(GraphId::DRAFT, inputs, given.as_slice(), options, sink) {
            Err(error) if error.is_lack_of_room() => Ok(false),
            stepped => stepped.map(|()| true),
        }
    }

    fn take_output(&self, running: &mut RunningAnswer, row: OutputRow<'_>) {
        let RunningAnswer { answer, draft, .. } = running;
        if row.port == Port::Features {
            return row.values.clone_into(&mut draft.chained);
        }
        let ahead = draft.guesses.len();
        let Some((token, confidence)) = answer.sampler.guess(&row.values[..self.vocabulary], ahead) else { return };
        let bucket = ahead.min(1) * PRIORS.len() + PRIORS[1..].partition_point(|&(least, ..)| least <= confidence);
        let chance = if self.has_been_right { self.buckets.as_flattened()[bucket].is_right.mean } else { 0.0 };
        draft.guesses.push(Guess { token, chance, bucket });
    }

    fn learn_time(&mut self, seconds: f64) {
        let estimate = self.guess_s.get_or_insert(seconds);
        // A step that was held up, as the first often is, counts for little.
        *estimate = (*estimate + LEARNING_RATE * (seconds.min(2.0 * *estimate) - *estimate)).min(2.0 * seconds);
    }

    fn catch_up_head(
        &mut self,
        engine: &mut Engine,
        running: &mut RunningAnswer,
        all: bool,
    ) -> Result<(), EngineError> {
        take_back_guesses(engine, running)?;
        let tokens = self.tokens_after_features(running);
        if tokens.is_empty() || !all && tokens.len() <= LAGGING_ROWS {
            return Ok(());
        }
        // The last row is left for the next guess.
        let tokens = &tokens[..tokens.len() - usize::from(!all)];
        let (input, taken) = (input(running.sequence, tokens, Logits::None), tokens.len() * self.feature_width);
        self.step(engine, (&[input], &running.draft.features[..taken]), |_| {})?;
        let features = &mut running.draft.features;
        features.drain(..if all { features.len() } else { taken });
        features.shrink_to(2 * LAGGING_ROWS * self.feature_width);
        Ok(())
    }

    /// A model reads a prompt along with the text graph. It reads an answer's tokens only when it is to guess.
    fn catch_up_model(&mut self, engine: &mut Engine, running: &RunningAnswer) -> Result<(), EngineError> {
        let unread = engine.draft_len(running.sequence)?..running.held + running.rows.known;
        if running.prompt_left() == 0 || unread.is_empty() {
            return Ok(());
        }
        self.tokens.clear();
        self.push_tokens(&running.answer.tokens[unread]);
        self.step(engine, (&[input(running.sequence, &self.tokens, Logits::None)], &[]), |_| {}).map(drop)
    }
}

fn input(sequence: SequenceId, tokens: &[u32], logits: Logits) -> Input<'_> {
    let phase = if tokens.len() > MOST_DECODE_ROWS { Phase::Prefill } else { Phase::Decode };
    Input { sequence, tokens, phase, logits }
}

/// A head's rows for its own guesses give way to real ones, even where the guesses were right.
fn take_back_guesses(engine: &mut Engine, running: &mut RunningAnswer) -> Result<(), EngineError> {
    if let Some(rows) = running.draft.real_rows.take() {
        engine.truncate_draft(running.sequence, rows)?;
    }
    Ok(())
}

impl Drafter for GraphDrafter {
    fn expected_saving(&self, RunningAnswer { draft, .. }: &RunningAnswer, value: GuessValue) -> Option<f64> {
        if self.feature_width > 0 && draft.guesses.is_empty() && draft.features.is_empty() {
            return None;
        }
        // Its confidence is known before its row is paid for, so a doubtful guess costs only its making.
        let saved_s =
            |bucket: &ConfidenceBucket| f64::from(bucket.is_made.mean) * value.saved_s(bucket.is_right.mean).max(0.0);
        Some(self.buckets[draft.guesses.len().min(1)].iter().map(saved_s).sum::<f64>() - self.guess_s.unwrap_or(0.0))
    }

    fn guess(
        &mut self,
        engine: &mut Engine,
        answers: &mut [RunningAnswer],
        drafter: DrafterIndex,
    ) -> Result<(), EngineError> {
        let start = Instant::now();
        self.tokens.clear();
        self.features.clear();
        self.members.clear();
        for (index, running) in answers.iter_mut().enumerate().filter(|(_, running)| drafter.is_asked_by(running)) {
            let first = self.tokens.len();
            self.push_rows(engine, running)?;
            self.members.push((index, first..self.tokens.len()));
        }
        let Some(&(any, _)) = self.members.first() else { return Ok(()) };
        let mut inputs = [input(answers[any].sequence, &[], Logits::None); Options::MAX_PARALLEL];
        for (slot, (index, rows)) in inputs.iter_mut().zip(&self.members) {
            *slot = input(answers[*index].sequence, &self.tokens[rows.clone()], Logits::Last);
        }
        let (inputs, is_first) = (&inputs[..self.members.len()], answers[any].draft.guesses.is_empty());
        let sink = |row: OutputRow<'_>| self.take_output(&mut answers[self.members[row.input].0], row);
        if !self.step(engine, (inputs, &self.features), sink)? {
            return Ok(());
        }
        if is_first {
            for &(index, _) in &self.members {
                self.mark_real_rows(engine, &mut answers[index])?;
            }
        }
        if inputs.iter().all(|input| input.phase == Phase::Decode) {
            self.learn_time(start.elapsed().as_secs_f64() / inputs.len() as f64);
        }
        Ok(())
    }

    fn learn(&mut self, guess: Guess, was_right: bool) {
        let (kind, own) = (guess.bucket / PRIORS.len(), guess.bucket % PRIORS.len());
        self.later_guesses += kind;
        self.has_been_right |= was_right;
        let last_kind = if self.later_guesses < FEW_LATER_GUESSES { 1 } else { kind };
        for buckets in &mut self.buckets[kind..=last_kind] {
            buckets[own].is_right.learn(was_right);
            for (index, bucket) in buckets.iter_mut().enumerate() {
                bucket.is_made.learn(index == own);
            }
        }
    }

    fn catch_up(&mut self, engine: &mut Engine, running: &mut RunningAnswer, all: bool) -> Result<(), EngineError> {
        match self.kind {
            DraftKind::Head => self.catch_up_head(engine, running, all),
            DraftKind::Model if !all => self.catch_up_model(engine, running),
            DraftKind::Model => Ok(()),
            DraftKind::Assistant => {
                let features = &mut running.draft.features;
                features.drain(..features.len().saturating_sub(self.feature_width));
                Ok(())
            }
        }
    }
}
