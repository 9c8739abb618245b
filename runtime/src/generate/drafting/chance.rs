//! A moving estimate of a probability, such as a drafter's acceptance rate.

/// The mean of about so many of the latest outcomes. With fewer, one changed name would cut the next drafts short.
const MOST_OUTCOMES: f32 = 64.0;

/// A probability, estimated as the moving average of recent outcomes.
#[derive(Clone, Copy)]
pub(super) struct MovingProbability {
    pub mean: f32,
    /// How many outcomes the mean stands for. A prior counts as some.
    pub outcomes: f32,
}

impl MovingProbability {
    pub fn learn(&mut self, has_happened: bool) {
        self.outcomes = MOST_OUTCOMES.min(self.outcomes + 1.0);
        self.mean += (f32::from(has_happened) - self.mean) / self.outcomes;
    }
}
