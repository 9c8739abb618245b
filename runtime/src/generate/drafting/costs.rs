//! Estimates the time that verifying a drafted token adds to a step, and the time that an accepted one saves.
//!
//! A step is taken to last `scale * (predicted + surcharge * guesses * a step of one row)`. A Kalman filter follows both
//! numbers. It puts a change down to the surcharge only as far as the number of guesses has changed too, so a machine
//! that merely slows down does not stop the drafts.

use offload_kernels::Phase;
use offload_placement::{BatchLoad, Plan, Rows};

/// Steps are predicted at position 0 and here, and grow evenly with the position.
const FAR_POSITION: f64 = 4096.0;
/// A row counts as at least this share of a step, and as this much dearer than it seems, since chances are estimates.
const MARGIN: f64 = 0.03;
/// The cost model hides a row's arithmetic wholly behind the reads of the weights, which no kernel quite does.
const FIRST_SURCHARGE: f64 = 0.1;
/// The first steps have no guesses, and after them one in so many, so that guesses have something to be compared with.
const FIRST_PLAIN_STEPS: usize = 2;
const PLAIN_STEP_INTERVAL: usize = 64;
/// The standard deviations of the scale's logarithm and of the surcharge: at the start, and their drift in a step.
const FIRST_SPREADS: [f64; 2] = [3.0, 0.2];
const DRIFTS: [f64; 2] = [0.03, 0.004];
/// The standard deviation of the logarithm of one step's time.
const NOISE: f64 = 0.1;
/// Without guesses there is nothing to learn from, so a bad experience fades by this much in each step. The surcharge
/// then grows uncertain too, so that a few guesses can bring it back.
const FADING: f64 = 0.998;
const DRIFT_WHILE_FADING: f64 = 0.02;
/// How far one step moves the tokens and the time that steps have lately had.
const LEARNING_RATE: f64 = 0.0625;

/// The number of decode rows in a step, known and drafted.
#[derive(Clone, Copy, Default)]
pub struct DecodeRows {
    /// The rows of tokens that the answers already have.
    pub known: usize,
    pub guesses: usize,
    /// Their mean position.
    pub position: f64,
}

impl DecodeRows {
    pub fn total(self) -> usize {
        self.known + self.guesses
    }
}

/// The cost model's times of decode steps, corrected by the steps measured so far.
#[derive(Default)]
pub(super) struct StepCosts {
    /// For 1 row and up, the seconds at position 0 and at [`FAR_POSITION`].
    predicted: Vec<[f64; 2]>,
    log_scale: f64,
    surcharge: f64,
    /// Of those two.
    covariance: [[f64; 2]; 2],
    steps: usize,
    steps_since_plain: usize,
    most_guesses: usize,
    /// The tokens that steps have lately given, and the time that they took, each over that of a plain step.
    tokens: f64,
    time: f64,
}

impl StepCosts {
    pub fn new(plan: &Plan) -> Self {
        let seconds =
            |rows, position| plan.batch_seconds(&BatchLoad { phase: Phase::Decode, rows, wanted: rows, position });
        let sizes = 1..=plan.limits().max_rows(Rows::Wanted);
        let predicted = sizes.map(|rows| [0.0, FAR_POSITION].map(|position| seconds(rows, position))).collect();
        StepCosts { surcharge: FIRST_SURCHARGE, ..StepCosts::expecting(predicted) }
    }

    fn expecting(predicted: Vec<[f64; 2]>) -> Self {
        let [scale, surcharge] = FIRST_SPREADS.map(|spread| spread * spread);
        let covariance = [[scale, 0.0], [0.0, surcharge]];
        StepCosts { predicted, covariance, tokens: 1.0, time: 1.0, ..StepCosts::default() }
    }

    fn predicted(&self, rows: usize, position: f64) -> f64 {
        let [near, far] = self.predicted[rows - 1];
        near + (far - near) * position / FAR_POSITION
    }

    /// The time of a step.
    fn step_s(&self, decode_rows: DecodeRows) -> f64 {
        let [one, known, all] =
            [1, decode_rows.known, decode_rows.total()].map(|rows| self.predicted(rows, decode_rows.position));
        self.log_scale.exp() * known.max(all + self.surcharge * decode_rows.guesses as f64 * one)
    }

    fn plain_step_s(&self, decode_rows: DecodeRows) -> f64 {
        self.step_s(DecodeRows { guesses: 0, ..decode_rows })
    }

    /// What one more guess would add to a step.
    pub fn next_row_s(&self, decode_rows: DecodeRows) -> f64 {
        let added_s =
            self.step_s(DecodeRows { guesses: decode_rows.guesses + 1, ..decode_rows }) - self.step_s(decode_rows);
        added_s.max(0.0) + MARGIN * self.token_s(decode_rows)
    }

    /// What a token has lately cost, drafts included. That is what a right guess saves.
    pub fn token_s(&self, decode_rows: DecodeRows) -> f64 {
        self.plain_step_s(decode_rows) / decode_rows.known as f64 * (self.time / self.tokens).min(1.0)
    }

    pub fn needs_plain_step(&self) -> bool {
        self.steps < FIRST_PLAIN_STEPS || self.steps_since_plain >= PLAIN_STEP_INTERVAL
    }

    fn covers(&self, decode_rows: DecodeRows) -> bool {
        (1..=self.predicted.len()).contains(&decode_rows.total())
    }

    /// Takes in the time of a step that had only these rows.
    pub fn learn_time(&mut self, decode_rows: DecodeRows, seconds: f64) {
        // The first step with so many guesses touches new memory for their states, which can treble its time.
        let is_first = decode_rows.guesses > self.most_guesses;
        self.most_guesses = self.most_guesses.max(decode_rows.guesses);
        if is_first || !self.covers(decode_rows) {
            return;
        }
        self.steps += 1;
        self.steps_since_plain = if decode_rows.guesses == 0 { 0 } else { self.steps_since_plain + 1 };
        if decode_rows.guesses == 0 {
            self.surcharge *= FADING;
            self.covariance[1][1] += DRIFT_WHILE_FADING * DRIFT_WHILE_FADING;
        }
        for (index, drift) in DRIFTS.into_iter().enumerate() {
            self.covariance[index][index] =
                (self.covariance[index][index] + drift * drift).min(FIRST_SPREADS[index].powi(2));
        }

        let expected_s = self.step_s(decode_rows);
        let one_row_s = self.log_scale.exp() * self.predicted(1, decode_rows.position);
        let slopes = [1.0, decode_rows.guesses as f64 * one_row_s / expected_s];
        let shared = self.covariance.map(|row| row[0] * slopes[0] + row[1] * slopes[1]);
        let variance = shared[0] * slopes[0] + shared[1] * slopes[1] + NOISE * NOISE;
        // The limit keeps one step that was held up from deciding much.
        let error = (seconds / expected_s).ln();
        let surprise = error.clamp(-3.0 * variance.sqrt(), 2.0 * variance.sqrt());
        self.log_scale += shared[0] / variance * surprise;
        self.surcharge += shared[1] / variance * surprise;
        // Such a step leaves the estimates as uncertain as they were.
        if surprise != error {
            return;
        }
        for (row, column) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            self.covariance[row][column] -= shared[row] * shared[column] / variance;
        }
    }

    /// Takes in how many of a step's guesses were `right`, and the time that making them took.
    pub fn learn_yield(&mut self, decode_rows: DecodeRows, right: usize, guessing_s: f64) {
        if self.covers(decode_rows) {
            let plain_s = self.plain_step_s(decode_rows);
            let time = (self.step_s(decode_rows) + guessing_s.min(2.0 * plain_s)) / plain_s;
            self.time += LEARNING_RATE * (time - self.time);
            self.tokens +=
                LEARNING_RATE * ((decode_rows.known + right) as f64 / decode_rows.known as f64 - self.tokens);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step takes a second, and each further row 0.4 more, as two plain steps have confirmed.
    fn costs() -> StepCosts {
        let mut costs = StepCosts::expecting((0..16).map(|guesses| [1.0 + 0.4 * f64::from(guesses); 2]).collect());
        while costs.needs_plain_step() {
            costs.learn_time(with(0), 1.0);
        }
        costs
    }

    fn with(guesses: usize) -> DecodeRows {
        DecodeRows { known: 1, guesses, position: 0.0 }
    }

    /// The guesses that pay, if each has this chance.
    fn drafted(costs: &StepCosts, chance: f64) -> usize {
        let pays =
            |&made: &usize| chance.powi(made as i32 + 1) * costs.token_s(with(made)) > costs.next_row_s(with(made));
        (0..15).take_while(pays).count()
    }

    #[test]
    fn drafts_settle_at_the_length_that_gives_the_most_tokens_in_a_second() {
        // At 0.8, two to four guesses give 2.44 / 1.8, 2.952 / 2.2 and 3.362 / 2.6 tokens in a second.
        for (chance, best) in [(0.3, 0), (0.8, 2), (1.0, 15)] {
            let (mut costs, mut rng, mut counts) = (costs(), fastrand::Rng::with_seed(0), [0; 16]);
            for _ in 0..1000 {
                let guesses = drafted(&costs, chance);
                costs.learn_yield(with(guesses), (0..guesses).take_while(|_| rng.f64() < chance).count(), 0.0);
                counts[guesses] += 1;
            }
            assert!(counts[best] > 500, "{chance}: {counts:?}");
        }
    }

    #[test]
    fn drafts_stop_where_they_prove_dear_and_are_tried_again_later() {
        let mut costs = costs();
        // The tokens that 1,000 steps are expected to give in a second, where each guess really costs `row_s`.
        let mut speed = |row_s: f64| {
            let (mut tokens, mut seconds) = (0.0, 0.0);
            for _ in 0..1000 {
                let guesses = if costs.needs_plain_step() { 0 } else { drafted(&costs, 0.9) };
                let step_s = 1.0 + row_s * guesses as f64;
                costs.learn_time(with(guesses), step_s);
                tokens += (0..=guesses as i32).map(|right| 0.9f64.powi(right)).sum::<f64>();
                seconds += step_s;
            }
            tokens / seconds
        };
        let [dear, cheap] = [1.2, 0.4].map(&mut speed);
        assert!(dear > 0.97 && cheap > 1.4, "{dear} and {cheap}");
    }

    #[test]
    fn the_first_step_with_guesses_may_be_slow() {
        let mut costs = costs();
        costs.learn_time(with(2), 6.0);
        assert_eq!(drafted(&costs, 0.8), drafted(&self::costs(), 0.8));
    }

    #[test]
    fn a_machine_that_slows_down_or_stalls_once_does_not_make_guesses_seem_dear() {
        let mut costs = costs();
        for step in 0..200 {
            let (guesses, slowing) = (if costs.needs_plain_step() { 0 } else { 2 }, if step < 20 { 1.0 } else { 2.0 });
            let stall = if step == 100 { 100.0 } else { 0.0 };
            costs.learn_time(with(guesses), slowing * (1.0 + 0.4 * guesses as f64) + stall);
            assert!(costs.surcharge.abs() < 0.1, "{} after step {step}", costs.surcharge);
        }
    }
}
