//! The frequencies of rotary embeddings. Like transformers, this rounds to `f32` at each step.

use std::f64::consts::TAU;

use offload_kernels::{Pairing, Rope};

use super::names::ROPE_DIVISORS;
use crate::checkpoint::Problem;

/// How frequencies are lowered to stretch the context.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low_turns: f64, high_turns: f64, original_context: f64 },
    Yarn(Yarn),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Yarn {
    pub factor: f64,
    pub original_context: f64,
    /// Pairs that turn more often than this in the original context keep their frequency.
    pub beta_fast: Option<f64>,
    /// Pairs that turn less often than this are slowed by the whole factor.
    pub beta_slow: Option<f64>,
    /// Whether the blend between them starts and ends on whole pairs.
    pub truncate: bool,
    pub attention_factor: Option<f64>,
    /// The strength of a further factor, which latent attention applies to whole queries and keys.
    pub score_strength: Option<f64>,
}

impl Yarn {
    /// The attention factor that the YaRN paper gives a stretch of `factor`.
    pub fn magnitude(factor: f64, strength: f64) -> f64 {
        if factor <= 1.0 { 1.0 } else { 0.1 * strength * factor.ln() + 1.0 }
    }

    /// The share of the slowed frequency in `pair`.
    fn blend(&self, pair: usize, theta: f64, width: usize) -> f32 {
        let pair_with = |turns: f64| width as f64 * (self.original_context / (turns * TAU)).ln() / (2.0 * theta.ln());
        let given = |beta: Option<f64>| beta.filter(|&turns| turns != 0.0);
        let low = pair_with(given(self.beta_fast).unwrap_or(32.0));
        let high = pair_with(given(self.beta_slow).unwrap_or(1.0));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(width as f64 - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Rotation {
    pub theta: f64,
    pub scaling: Scaling,
    /// Further divides each pair's frequency, if not empty. GGUF stores llama3's scaling this way.
    pub divisors: Vec<f32>,
}

impl Rotation {
    /// Multiplies the scores of latent attention.
    pub fn score_factor(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn(Yarn { factor, score_strength: Some(strength), .. }) => {
                Yarn::magnitude(factor, strength).powi(2)
            }
            _ => 1.0,
        }
    }

    pub fn rope(&self, width: usize, pairing: Pairing) -> Result<Rope, Problem> {
        if ![0, width / 2].contains(&self.divisors.len()) {
            return Err(Problem::Invalid(format!("tensor `{ROPE_DIVISORS}` is not {} values", width / 2)));
        }
        let frequency = |pair| self.frequency(pair, width) / self.divisors.get(pair).unwrap_or(&1.0);
        let frequencies: Vec<f32> = (0..width / 2).map(frequency).collect();
        let magnitude = match self.scaling {
            Scaling::Yarn(yarn) => yarn.attention_factor.unwrap_or(Yarn::magnitude(yarn.factor, 1.0)) as f32,
            _ => 1.0,
        };
        if !frequencies.iter().chain([&magnitude]).all(|value| value.is_finite() && *value > 0.0) {
            return Err(Problem::Invalid("the RoPE base or one of its scaling factors is out of range".into()));
        }
        Ok(Rope { pairing, frequencies, magnitude })
    }

    fn frequency(&self, pair: usize, width: usize) -> f32 {
        let plain = 1.0 / (self.theta as f32).powf((2 * pair) as f32 / width as f32);
        let (factor, slowed_share) = match self.scaling {
            Scaling::None => return plain,
            Scaling::Linear { factor } => (factor, 1.0),
            Scaling::Llama3 { factor, low_turns, high_turns, original_context } => {
                let turns = original_context as f32 / (TAU as f32 / plain);
                (factor, 1.0 - ((turns - low_turns as f32) / (high_turns - low_turns) as f32).clamp(0.0, 1.0))
            }
            Scaling::Yarn(yarn) => (yarn.factor, yarn.blend(pair, self.theta, width)),
        };
        plain / factor as f32 * slowed_share + plain * (1.0 - slowed_share)
    }
}
