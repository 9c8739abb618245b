//! Chunked prefill: limits the prompt rows in a step while other answers are decoding, so that those keep streaming.

/// A stream gets a token at least this often,
const LONGEST_GAP_S: f64 = 0.25;
/// or within so many of its own steps if those take longer.
const LONGEST_GAP_STEPS: f64 = 10.0;
/// A step aims at this share of the gap, since its time is only predicted.
const AIM: f64 = 0.65;
/// Enough for each of the prompts that has a share.
const LEAST_ROWS: usize = 4;
/// How far one measurement moves an estimate towards longer steps. Towards shorter ones it moves all the way.
const LEARNING_RATE: f64 = 0.25;

/// Chooses the size of a prefill chunk from the measured times of recent steps.
pub(super) struct PrefillPacer {
    /// The time of a step's generated rows.
    decode_s: f64,
    /// Measured over predicted time, of prompt rows.
    prefill_scale: f64,
}

impl PrefillPacer {
    pub fn new() -> Self {
        PrefillPacer { decode_s: 0.0, prefill_scale: 1.0 }
    }

    /// Up to `most` rows, given the seconds that the cost model predicts for any number.
    pub fn prompt_rows(&self, most: usize, predicted: impl Fn(usize) -> f64) -> usize {
        let gap_s = LONGEST_GAP_S.max(LONGEST_GAP_STEPS * self.decode_s);
        let room_s = AIM * gap_s - self.decode_s;
        let (mut fitting, mut too_many) = (LEAST_ROWS.min(most), most + 1);
        while fitting + 1 < too_many {
            let rows = fitting.midpoint(too_many);
            if self.prefill_scale * predicted(rows) <= room_s { fitting = rows } else { too_many = rows }
        }
        fitting
    }

    pub fn learn_decode(&mut self, seconds: f64) {
        self.decode_s = seconds.min(self.decode_s + LEARNING_RATE * (seconds - self.decode_s));
    }

    pub fn learn_prefill(&mut self, seconds: f64, predicted_s: f64) {
        let scale = seconds / predicted_s;
        self.prefill_scale = scale.max(self.prefill_scale + LEARNING_RATE * (scale - self.prefill_scale));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of each step on a made-up machine, whose prompt rows the cost model takes for `error` times as fast.
    fn steps(decode_s: f64, row_s: f64, error: f64) -> Vec<f64> {
        let prefill_s = |rows: usize| decode_s + rows as f64 * row_s;
        let mut pacer = PrefillPacer::new();
        // The stream's own prompt came first.
        pacer.learn_prefill(prefill_s(20), prefill_s(20) / error);
        let step = |_| {
            let seconds = prefill_s(pacer.prompt_rows(512, |rows| prefill_s(rows) / error));
            pacer.learn_decode(decode_s);
            pacer.learn_prefill(seconds, seconds / error);
            decode_s + seconds
        };
        (0..30).map(step).collect()
    }

    #[test]
    fn steps_keep_within_the_gap_and_use_over_half_of_it_whatever_the_cost_model_predicts() {
        for (decode_s, row_s, gap_s) in [(0.005, 0.001, 0.25), (0.02, 0.004, 0.25), (0.3, 0.05, 3.0)] {
            for error in [0.2, 1.0, 5.0] {
                let steps = steps(decode_s, row_s, error);
                assert!(steps[1..].iter().all(|&seconds| seconds <= gap_s), "{steps:?}");
                assert!(steps[29] > gap_s / 2.0, "{steps:?}");
            }
        }
    }

    #[test]
    fn prompts_advance_however_slow_they_are_and_take_one_batch_however_fast() {
        assert_eq!([1e3, 1e-9].map(|seconds| PrefillPacer::new().prompt_rows(512, |_| seconds)), [LEAST_ROWS, 512]);
        assert_eq!(PrefillPacer::new().prompt_rows(2, |_| 1e3), 2);
    }
}
