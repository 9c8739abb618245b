//! The counters behind `/timings` and `/metrics`.

use offload::{Generation, engine::TierTotals};
use serde_json::{Value, json};

use crate::{show_answer, timing};

/// One model's requests, tokens and timings since the server started.
#[derive(Clone, Default)]
pub struct ModelStats {
    pub running: usize,
    pub waiting: usize,
    pub answered: usize,
    pub cancelled: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    pub loads: usize,
    /// Since it was last loaded.
    pub tiers: Vec<TierTotals>,
    /// The timings of the last answer.
    pub last: Value,
}

impl ModelStats {
    pub fn add(&mut self, prompt_tokens: usize, answer: &Generation) {
        self.prompt_tokens += prompt_tokens;
        self.cached_tokens += answer.savings.cached_tokens;
        self.generated_tokens += answer.token_ids.len();
        self.drafted_tokens += answer.savings.drafted_tokens;
        self.accepted_tokens += answer.savings.accepted_tokens;
        self.last = show_answer::timing_json(answer);
    }

    pub fn json(&self) -> Value {
        json!({
            "running": self.running,
            "waiting": self.waiting,
            "answered": self.answered,
            "cancelled": self.cancelled,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "drafted_tokens": self.drafted_tokens,
            "accepted_tokens": self.accepted_tokens,
            "loads": self.loads,
            "tiers": timing::json(&self.tiers),
            "last": self.last,
        })
    }
}
