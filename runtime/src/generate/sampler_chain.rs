//! Samples an answer's next token: the request's biases, then its grammar, then the sampler.

use std::collections::HashMap;

use super::{Prompter, Request};
use crate::text::{Constraint, Sampler, TextError};

/// One answer's logit biases, penalties, grammar and sampler, in the order in which they apply.
pub(super) struct SamplerChain {
    sampler: Sampler,
    constraint: Option<Constraint>,
    /// What is added to some tokens' logits.
    offsets: HashMap<u32, LogitOffset>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logits: Vec<f32>,
}

/// What the bias and the penalties add to one token's logit.
#[derive(Default)]
struct LogitOffset {
    value: f32,
    is_used: bool,
}

impl SamplerChain {
    pub fn new(
        prompter: &Prompter,
        prompt: &[u32],
        constraint: Option<Constraint>,
        request: &Request,
    ) -> Result<Self, TextError> {
        let mut sampler = Sampler::new(&request.sampling.or(prompter.sampling), prompter.vocabulary)?;
        sampler.observe(prompt);
        let offsets = request.logit_bias.iter().map(|&(token, value)| (token, LogitOffset { value, is_used: false }));
        let Request { presence_penalty, frequency_penalty, .. } = *request;
        let (offsets, logits) = (offsets.collect(), Vec::new());
        Ok(SamplerChain { sampler, constraint, offsets, presence_penalty, frequency_penalty, logits })
    }

    /// See [`Sampler::guess`]. A guess that the grammar forbids is simply wrong.
    pub fn guess(&mut self, logits: &[f32], ahead: usize) -> Option<(u32, f32)> {
        if self.offsets.is_empty() {
            return self.sampler.guess(logits, ahead);
        }
        self.add_offsets(logits);
        self.sampler.guess(&self.logits, ahead)
    }

    /// Whether no token depends on any but so many of the highest logits.
    pub fn needs_only(&self, likeliest: usize) -> bool {
        !self.changes_logits() && !self.has_penalties() && self.sampler.needs_only(likeliest)
    }

    fn changes_logits(&self) -> bool {
        self.constraint.is_some() || !self.offsets.is_empty()
    }

    fn has_penalties(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// A draft model may have fewer logits than there are tokens.
    fn add_offsets(&mut self, logits: &[f32]) {
        logits.clone_into(&mut self.logits);
        for (&token, offset) in &self.offsets {
            if let Some(logit) = self.logits.get_mut(token as usize) {
                *logit += offset.value;
            }
        }
    }

    /// Takes a token that it had no say in.
    pub fn force(&mut self, token: u32) -> Result<u32, TextError> {
        self.sampler.observe(&[token]);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        Ok(token)
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<u32, TextError> {
        let is_changed = self.changes_logits();
        if is_changed {
            self.add_offsets(logits);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.mask(&mut self.logits)?;
        }
        let token = self.sampler.sample(if is_changed { &self.logits } else { logits })?;
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        if self.has_penalties() {
            let offset = self.offsets.entry(token).or_default();
            offset.value -= self.frequency_penalty + if offset.is_used { 0.0 } else { self.presence_penalty };
            offset.is_used = true;
        }
        Ok(token)
    }
}
