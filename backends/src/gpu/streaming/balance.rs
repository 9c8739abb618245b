//! Balances experts between the CPU and the GPU, by correcting the cost model's times with measured ones.

use offload_placement::TimeCorrections;

/// How far one measurement moves a correction, on a scale of logarithms.
const LEARNING_RATE: f64 = 0.25;
/// A bus that has carried nothing in so many steps of long prompts is tried again.
const STEPS_BETWEEN_TRIALS: usize = 16;
/// Likewise, a host that has been left nothing of so many blocks.
const BLOCKS_BETWEEN_TRIALS: usize = 16;

/// Learns how far the CPU, the bus and the GPU differ from the cost model, and now and then tries a side that is idle.
pub(super) struct LoadBalancer {
    pub corrections: TimeCorrections,
    /// A software device's times mean nothing, so it keeps the cost model's.
    is_timed: bool,
    steps_until_trial: usize,
    blocks_without_host: usize,
}

/// Moves a correction that was part of `predicted_s`.
fn correct(correction: &mut f64, measured_s: f64, predicted_s: f64) {
    if measured_s > 0.0 && predicted_s > 0.0 {
        *correction *= (measured_s / predicted_s).powf(LEARNING_RATE);
    }
}

impl LoadBalancer {
    pub fn new(is_timed: bool) -> LoadBalancer {
        LoadBalancer { corrections: TimeCorrections::NONE, is_timed, steps_until_trial: 0, blocks_without_host: 0 }
    }

    /// Counts a step of a long prompt.
    pub fn start_step(&mut self) {
        self.steps_until_trial = self.steps_until_trial.saturating_sub(1);
    }

    /// Whether some experts should be streamed even if that seems not to pay. Otherwise an estimate that is too slow
    /// would never be put right.
    pub fn is_trial_due(&self) -> bool {
        self.is_timed && self.steps_until_trial == 0
    }

    /// Of so many `missing` experts, how many to stream if the estimates say `best`. A side that is due for a trial
    /// gets at least a `wave`, and the bus goes first.
    pub fn with_trials(&self, best: usize, missing: usize, wave: usize) -> usize {
        let is_host_due = self.is_timed && self.blocks_without_host >= BLOCKS_BETWEEN_TRIALS;
        let most = if is_host_due { missing.saturating_sub(wave) } else { missing };
        let least = if self.is_trial_due() { wave.min(missing) } else { 0 };
        best.min(most).max(least)
    }

    /// Counts a block that has been divided.
    pub fn count_block(&mut self, host_experts: usize) {
        self.blocks_without_host = if host_experts > 0 { 0 } else { self.blocks_without_host + 1 };
    }

    pub fn learn_host(&mut self, measured_s: f64, predicted_s: f64) {
        if self.is_timed {
            correct(&mut self.corrections.host, measured_s, predicted_s);
        }
    }

    /// Copies are timed on their own and may be rare, so one that is faster than was thought is believed at once.
    pub fn learn_bus(&mut self, measured_s: f64, predicted_s: f64) {
        if !self.is_timed {
            return;
        }
        if 0.0 < measured_s && measured_s < predicted_s {
            self.corrections.bus *= measured_s / predicted_s;
        } else {
            correct(&mut self.corrections.bus, measured_s, predicted_s);
        }
        self.steps_until_trial = STEPS_BETWEEN_TRIALS;
    }

    /// The GPU took `measured_s` over a block, of which `tail_s` came after the last copy. If that is little, it may
    /// have waited for the bus, and the time is only an upper bound.
    pub fn learn_card(&mut self, [measured_s, tail_s]: [f64; 2], predicted_s: f64) {
        if self.is_timed && (measured_s < predicted_s || tail_s > measured_s / 2.0) {
            correct(&mut self.corrections.card, measured_s, predicted_s);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_that_are_off_a_hundredfold_are_put_right_within_a_batch() {
        for error in [0.01, 100.0] {
            let mut balance = LoadBalancer::new(true);
            assert!(balance.is_trial_due());
            for _ in 0..24 {
                let TimeCorrections { host, bus, card } = balance.corrections;
                balance.learn_host(1.0, error * host);
                balance.learn_bus(2.0, 2.0 * error * bus);
                balance.learn_card([3.0, 2.0], 3.0 * error * card);
            }
            let TimeCorrections { host, bus, card } = balance.corrections;
            assert!([host, bus, card].iter().all(|each| (each * error - 1.0).abs() < 0.01), "{host} {bus} {card}");
            assert!(!balance.is_trial_due());
            (0..STEPS_BETWEEN_TRIALS).for_each(|_| balance.start_step());
            assert!(balance.is_trial_due());
        }
    }

    #[test]
    fn a_host_that_is_left_nothing_gets_a_wave_now_and_then() {
        for (is_timed, expected) in [(true, 20), (false, 0)] {
            let mut balance = LoadBalancer::new(is_timed);
            let left = [(); 2 * BLOCKS_BETWEEN_TRIALS + 2].map(|()| {
                let left = 100 - balance.with_trials(100, 100, 10);
                balance.count_block(left);
                left
            });
            assert_eq!(left.iter().sum::<usize>(), expected);
        }
    }

    #[test]
    fn a_card_that_waits_for_the_bus_is_not_taken_for_slow() {
        let mut balance = LoadBalancer::new(true);
        balance.learn_card([10.0, 0.5], 1.0);
        assert_eq!(balance.corrections, TimeCorrections::NONE);
    }
}
