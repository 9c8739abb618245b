//! The state of one request, from its prompt to its finished [`Generation`].

use std::time::Instant;

use super::{
    AnswerId, FinishReason, Generation, Prompt, Prompter, Request, Savings, Timing, drafting::NgramLookup,
    extra_outputs::ExtraOutputs, prompt_images::PromptImages, request::joined, sampler_chain::SamplerChain,
    thinking_budget::ThinkingBudget, transcript::Transcript,
};
use crate::{
    Error,
    engine::{Engine, StepOptions, TierTotals},
    text::{PartKind, ReplyParser, StopStrings, TextStream},
};

/// One request that is waiting or running: its tokens, its sampler and its text so far.
pub(super) struct Answer {
    pub id: AnswerId,
    /// The prompt's, then those generated.
    pub tokens: Vec<u32>,
    /// See [`Answer::keys`]. Without images, they are the tokens.
    keys: Option<Vec<u32>>,
    pub images: PromptImages,
    /// The time that its images have taken.
    pub images_s: f64,
    pub prompt_length: usize,
    /// The most tokens that it may have, with the prompt's.
    pub limit: usize,
    /// Lengths of the prompt at which the sequence's state is saved.
    pub boundaries: Vec<usize>,
    /// `None` without speculative decoding.
    pub ngrams: Option<NgramLookup>,
    pub transcript: Transcript,
    pub savings: Savings,
    pub outcome: Option<Result<FinishReason, Error>>,
    pub started: Option<Instant>,
    first_token: Option<Instant>,
    pub sampler: SamplerChain,
    pub end_tokens: Vec<u32>,
    pub extra_outputs: ExtraOutputs,
    thinking_budget: Option<ThinkingBudget>,
}

impl Answer {
    pub fn new(
        id: AnswerId,
        prompter: &Prompter,
        prompt: Prompt,
        request: &Request,
        speculates: bool,
    ) -> Result<Self, Error> {
        prompter.check(&prompt, request)?;
        let Prompt {
            token_ids: mut tokens,
            is_continued,
            format,
            boundaries,
            constraint,
            inline_thinking,
            end_tokens,
            images,
        } = prompt;
        let prompt_length = tokens.len();
        let limit = prompter.context.min(prompt_length.saturating_add(request.max_tokens.unwrap_or(usize::MAX)));
        tokens.reserve_exact(limit - prompt_length);
        let stream = TextStream::new(&prompter.tokenizer, &[])?;
        let bans = prompter.suppressed_tokens().map(|token| (token, f32::NEG_INFINITY));
        let biased =
            Request { logit_bias: request.logit_bias.iter().copied().chain(bans).collect(), ..request.clone() };
        let budgeted = format.as_ref().or(inline_thinking.as_ref()).zip(request.thinking_budget);
        let thinking_budget = budgeted.map(|(format, tokens)| ThinkingBudget::new(&prompter.tokenizer, format, tokens));
        Ok(Answer {
            thinking_budget: thinking_budget.transpose()?.flatten(),
            extra_outputs: ExtraOutputs::new(request, &tokens),
            sampler: SamplerChain::new(prompter, &tokens, constraint, &biased)?,
            transcript: Transcript::new(
                if is_continued { stream.continuing() } else { stream },
                format.map(ReplyParser::new),
                inline_thinking,
                StopStrings::new(&request.stop)?,
            ),
            ngrams: speculates.then(|| NgramLookup::new(limit)),
            end_tokens: if request.ignore_eos { Vec::new() } else { [&prompter.end_tokens[..], &end_tokens].concat() },
            savings: Savings::default(),
            keys: images.keys(&tokens),
            images,
            images_s: 0.0,
            outcome: None,
            started: None,
            first_token: None,
            id,
            tokens,
            prompt_length,
            limit,
            boundaries,
        })
    }

    /// Whether none but the [`StepOptions::LIKELIEST`] highest logits of its rows matter.
    pub fn needs_only_likeliest(&self) -> bool {
        self.sampler.needs_only(StepOptions::LIKELIEST) && !self.extra_outputs.needs_all_logits()
    }

    /// Its tokens as the prefix caches know them. Unlike token ids, these tell one image from another.
    pub fn keys(&self) -> &[u32] {
        self.keys.as_ref().unwrap_or(&self.tokens)
    }

    /// The keys of the tokens that may come from a cache. The last is always run, for its logits.
    pub fn cacheable(&self) -> &[u32] {
        &self.keys()[..self.extra_outputs.next_row(self.prompt_length).unwrap_or(self.tokens.len() - 1)]
    }

    /// Adds the token that `logits` lead to, and returns it.
    pub fn extend(&mut self, logits: &[f32]) -> Option<u32> {
        self.first_token.get_or_insert_with(Instant::now);
        if self.tokens.len() == self.limit {
            self.outcome = Some(Ok(FinishReason::Length));
            return None;
        }
        let chosen = match self.thinking_budget.as_mut().and_then(ThinkingBudget::next_token) {
            Some(forced) => self.sampler.force(forced),
            None => self.sampler.sample(logits),
        };
        let token = match chosen {
            Ok(token) => token,
            Err(error) => {
                self.outcome = Some(Err(error.into()));
                return None;
            }
        };
        self.tokens.push(token);
        if let Some(keys) = &mut self.keys {
            keys.push(token);
        }
        self.extra_outputs.score(token, logits);
        if let Some(budget) = &mut self.thinking_budget {
            budget.push(token);
        }
        let is_end_token = self.end_tokens.contains(&token);
        if !is_end_token {
            self.transcript.push(token);
        }
        if is_end_token || self.transcript.has_ended() {
            self.outcome = Some(Ok(FinishReason::Stop));
        } else if self.tokens.len() == self.limit {
            self.outcome = Some(Ok(FinishReason::Length));
        } else if let Some(ngrams) = &mut self.ngrams {
            ngrams.follow(&self.tokens);
        }
        Some(token)
    }

    /// One that has no outcome was cancelled.
    pub fn into_generation(
        self,
        engine: &Engine,
        tower_tiers: &[TierTotals],
        load_s: f64,
    ) -> Result<Generation, Error> {
        let finish_reason = self.outcome.unwrap_or(Ok(FinishReason::Stop))?;
        let thinking_tokens = self.transcript.thinking_tokens;
        let token_ids = self.tokens[self.prompt_length..].to_vec();
        let (parts, stop) = self.transcript.into_parts();
        let rate =
            |tokens: usize, seconds: f64| if tokens == 0 || seconds == 0.0 { 0.0 } else { tokens as f64 / seconds };
        let first_token_s = self.started.zip(self.first_token).map_or(0.0, |(start, end)| (end - start).as_secs_f64());
        let decode_s = self.first_token.map_or(0.0, |start| start.elapsed().as_secs_f64());
        let timing = Timing {
            load_s,
            first_token_s,
            prefill_tokens_per_s: rate(self.prompt_length - self.savings.cached_tokens, first_token_s),
            decode_tokens_per_s: rate(token_ids.len().saturating_sub(1), decode_s),
            tiers: engine.timings().tiers().to_vec(),
            images_s: self.images_s,
            tower_tiers: tower_tiers.to_vec(),
        };
        let text = joined(&parts, &PartKind::Text);
        let (embedding, logprobs, savings) =
            (self.extra_outputs.embedding(), self.extra_outputs.logprobs, self.savings);
        Ok(Generation {
            text,
            parts,
            token_ids,
            thinking_tokens,
            logprobs,
            embedding,
            finish_reason,
            stop,
            savings,
            timing,
        })
    }
}
