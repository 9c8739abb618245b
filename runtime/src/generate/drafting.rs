//! How many guesses are worth checking. Each is a row of the step, and wakes more experts.

use offload_kernels::Phase;
use offload_placement::{Load, Plan, Rows};

/// Steps are predicted at position 0 and here, and grow evenly with the position.
const FAR_POSITION: f64 = 4096.0;
/// Guesses must promise this much more speed than a step without them, since their chances are estimates.
const MARGIN: f64 = 1.03;
/// How far each step's time moves the corrections.
const LEARNING_RATE: f64 = 0.125;
/// Without guesses there is nothing to learn from, so a bad experience fades by this much in each step.
const FADING: f64 = 0.998;

/// The decode rows of a step, so far.
#[derive(Clone, Copy)]
pub(super) struct Tally {
    pub rows: usize,
    /// The tokens that they are expected to yield.
    pub tokens: f64,
    pub position: f64,
}

/// The cost model's times for steps of each size, corrected by those measured.
pub(super) struct StepCosts {
    /// For 1 row and up, the seconds at position 0 and at [`FAR_POSITION`].
    predicted: Vec<[f64; 2]>,
    /// Measured over predicted time, of steps without guesses.
    scale: Option<f64>,
    /// What a guess costs beyond the prediction, as a share of a step of one row.
    surcharge: f64,
}

impl StepCosts {
    pub fn new(plan: &Plan) -> Self {
        let seconds = |rows, position| plan.batch_seconds(&Load { phase: Phase::Decode, rows, wanted: rows, position });
        let sizes = 1..=plan.limits.max_rows(Rows::Wanted);
        let predicted = sizes.map(|rows| [0.0, FAR_POSITION].map(|position| seconds(rows, position))).collect();
        StepCosts { predicted, scale: None, surcharge: 0.0 }
    }

    fn predicted(&self, rows: usize, position: f64) -> f64 {
        let [near, far] = self.predicted[rows - 1];
        near + (far - near) * position / FAR_POSITION
    }

    /// Adds to `tally` the number of one answer's guesses that yields the most tokens in a second, and returns it.
    ///
    /// A recurrent model has `redone` rows to run again, and the right guesses, if any guess is wrong.
    pub fn choose(&self, tally: &mut Tally, chances: impl Iterator<Item = f32>, redone: Option<usize>) -> usize {
        let Tally { rows, tokens, position } = *tally;
        if rows >= self.predicted.len() {
            return 0;
        }
        let (plain, surcharge) = (self.predicted(rows, position), self.surcharge * self.predicted(1, position));
        let (mut best_rate, mut gain, mut all_right, mut rows_again) = (MARGIN * tokens / plain, 0.0, 1.0, 0.0);
        for (count, chance) in (1..=self.predicted.len() - rows).zip(chances.map(f64::from)) {
            rows_again += redone.map_or(0.0, |redone| all_right * (1.0 - chance) * (redone + count - 1) as f64);
            all_right *= chance;
            gain += all_right;
            let per_row = ((self.predicted(rows + count, position) - plain) / count as f64 + surcharge).max(0.0);
            let rate = (tokens + gain) / (plain + per_row * (count as f64 + rows_again));
            if rate > best_rate {
                (best_rate, tally.rows, tally.tokens) = (rate, rows + count, tokens + gain);
            }
        }
        tally.rows - rows
    }

    /// Takes in the time of a step that had only these rows, `guesses` among them.
    pub fn learn(&mut self, tally: Tally, guesses: usize, seconds: f64) {
        if tally.rows > self.predicted.len() {
            return;
        }
        let predicted = self.predicted(tally.rows, tally.position);
        // The limits keep one step that was held up from deciding much.
        match (guesses, &mut self.scale) {
            (0, None) => self.scale = Some(seconds / predicted),
            (0, Some(scale)) => {
                *scale += LEARNING_RATE * ((seconds / predicted).min(2.0 * *scale) - *scale);
                self.surcharge *= FADING;
            }
            (_, &mut Some(scale)) => {
                let excess = (seconds / scale - predicted) / (guesses as f64 * self.predicted(1, tally.position));
                self.surcharge += LEARNING_RATE * (excess.clamp(-0.5, 1.0) - self.surcharge);
            }
            (_, None) => {}
        }
    }
}
