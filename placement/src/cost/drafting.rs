//! The cost model of speculative decoding with a draft graph.

use offload_kernels::Phase;

use crate::{BatchLoad, DraftKind, GraphId, Plan, Rows};

/// The predicted decode speed with speculative decoding, and what it assumes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftPrediction {
    /// The chance that a drafted token is accepted, if those before it are.
    pub acceptance: f64,
    /// The tokens drafted in each step.
    pub guesses: usize,
    /// The resulting decode speed.
    pub decode_tokens_per_s: f64,
}

impl DraftPrediction {
    /// The most guesses in a step that a plan provides for. An answer may make more where they pay.
    pub const MOST_GUESSES: usize = 3;
    /// The search weighs its many placements with this one number of guesses.
    pub(crate) const USUAL_GUESSES: usize = 2;
}

impl DraftKind {
    /// The usual chance that a guess is right. A head was trained with its model, and sees that model's features.
    pub fn acceptance(self) -> f64 {
        match self {
            DraftKind::Head | DraftKind::Assistant => 0.8,
            DraftKind::Model => 0.7,
        }
    }
}

impl Plan {
    /// The best number of guesses with `depth` tokens in the context, if the program has a draft graph.
    pub fn drafting(&self, depth: usize) -> Option<DraftPrediction> {
        let acceptance = self.program.draft_kind()?.acceptance();
        let [_, token] = BatchLoad::predicted(&self.limits, depth);
        let with = |guesses| DraftPrediction {
            acceptance,
            guesses,
            decode_tokens_per_s: 1.0 / self.token_seconds(&token, guesses),
        };
        (1..=DraftPrediction::MOST_GUESSES)
            .map(with)
            .max_by(|a, b| a.decode_tokens_per_s.total_cmp(&b.decode_tokens_per_s))
    }

    /// [`Plan::typical_seconds`], with this many guesses in each step if the program has a draft graph.
    pub fn typical_seconds_with(&self, guesses: usize) -> f64 {
        BatchLoad::typical_seconds(&self.limits, |load| match (load.phase, self.program.draft_kind()) {
            (Phase::Decode, _) => self.token_seconds(load, guesses),
            (Phase::Prefill, None | Some(DraftKind::Assistant)) => self.mean_batch_seconds(load),
            (Phase::Prefill, Some(_)) => self.mean_batch_seconds(load) + self.graph_seconds(GraphId::DRAFT, load),
        })
    }

    /// The time per token of a step that drafts and verifies this many tokens.
    fn token_seconds(&self, token: &BatchLoad, guesses: usize) -> f64 {
        let Some(kind) = self.program.draft_kind() else { return self.batch_seconds(token) };
        let rows = self.limits.max_rows(Rows::Wanted).min(1 + guesses);
        let checking = self.batch_seconds(&BatchLoad { rows, wanted: rows, ..*token });
        let guessing = (rows - 1) as f64 * self.graph_seconds(GraphId::DRAFT, token);
        let tokens: f64 = (0..rows as i32).map(|right| kind.acceptance().powi(right)).sum();
        (checking + guessing) / tokens
    }
}
