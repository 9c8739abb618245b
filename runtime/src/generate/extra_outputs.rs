//! Computes what a request may ask for besides tokens: log-probabilities, and an embedding of the prompt.

use super::{Request, TokenLogprob};
use crate::text::Pooling;

/// One answer's log-probabilities and pooled embedding so far.
pub(super) struct ExtraOutputs {
    /// How many of the likeliest tokens go with each log-probability, if those are wanted.
    likeliest: Option<usize>,
    pub scores_prompt: bool,
    pub logprobs: Vec<TokenLogprob>,
    pooling: Option<Pooling>,
    /// The weighted sum of the prompt's first so many hidden rows.
    pooled: Vec<f32>,
    pooled_rows: usize,
}

impl ExtraOutputs {
    pub fn new(request: &Request, prompt: &[u32]) -> Self {
        let scores_prompt = request.scores_prompt && request.logprobs.is_some();
        let first = scores_prompt.then(|| TokenLogprob { token: prompt[0], logprob: None, likeliest: Vec::new() });
        let (likeliest, logprobs, pooling) = (request.logprobs, Vec::from_iter(first), request.pooling);
        ExtraOutputs { likeliest, scores_prompt, logprobs, pooling, pooled: Vec::new(), pooled_rows: 0 }
    }

    pub fn is_pooled(&self) -> bool {
        self.pooling.is_some()
    }

    pub fn needs_all_logits(&self) -> bool {
        self.likeliest.is_some()
    }

    /// The first position of a prompt whose row it has yet to see, if it needs more than the last.
    pub fn next_row(&self, prompt_length: usize) -> Option<usize> {
        let to_score = self.scores_prompt.then(|| self.logprobs.len() - 1);
        let to_pool = self.pooling.filter(|&pooling| pooling != Pooling::Last).map(|_| self.pooled_rows);
        to_score.into_iter().chain(to_pool).min().filter(|&position| position + 1 < prompt_length)
    }

    /// Takes the logits at a position of the prompt before its last. A row that is run again counts once.
    pub fn score_prompt(&mut self, prompt: &[u32], position: usize, logits: &[f32]) {
        if self.scores_prompt && position + 1 == self.logprobs.len() {
            self.score(prompt[position + 1], logits);
        }
    }

    /// Takes the logits that `token` follows.
    pub fn score(&mut self, token: u32, logits: &[f32]) {
        let Some(count) = self.likeliest else { return };
        let count = count.min(logits.len());
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let logprob = |logit: f32| logit - largest - total.ln() as f32;
        let mut best: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
        for (candidate, &logit) in (0..).zip(logits).filter(|_| count > 0) {
            if best.len() < count || logit > best[count - 1].1 {
                best.insert(best.partition_point(|&(_, other)| other >= logit), (candidate, logit));
                best.truncate(count);
            }
        }
        let likeliest = best.into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
        self.logprobs.push(TokenLogprob { token, logprob: Some(logprob(logits[token as usize])), likeliest });
    }

    /// Takes the hidden row at a position.
    pub fn pool(&mut self, position: usize, prompt_length: usize, hidden: &[f32]) {
        let Some(pooling) = self.pooling.filter(|_| (self.pooled_rows..prompt_length).contains(&position)) else {
            return;
        };
        let weight = pooling.weight(position, prompt_length);
        self.pooled.resize(hidden.len(), 0.0);
        self.pooled.iter_mut().zip(hidden).for_each(|(sum, value)| *sum += weight * value);
        self.pooled_rows = position + 1;
    }

    pub fn embedding(&self) -> Vec<f32> {
        let length = self.pooled.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        self.pooled.iter().map(|&value| (f64::from(value) / length.max(f64::MIN_POSITIVE)) as f32).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asking_for_more_of_the_likeliest_tokens_than_there_are_gives_them_all() {
        let mut outputs = ExtraOutputs::new(&Request { logprobs: Some(usize::MAX), ..Request::default() }, &[0]);
        outputs.score(0, &[1.0, 3.0, 2.0]);
        let tokens: Vec<u32> = outputs.logprobs[0].likeliest.iter().map(|&(token, _)| token).collect();
        assert_eq!(tokens, [1, 2, 0]);
    }
}
