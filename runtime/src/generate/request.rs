//! The requests that a [`Generator`](super::Generator) takes, and the events and results that it returns.

use super::prompt_images::PromptImages;
use crate::{
    Error,
    engine::TierTotals,
    text::{Constraint, Part, PartKind, Pooling, ReplyFormat, Sampling},
};

/// A tokenized prompt, with any images and the format of the reply.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// Their ids.
    pub token_ids: Vec<u32>,
    /// Whether the answer carries on their text, so that a space at its start counts.
    pub is_continued: bool,
    /// How to tell thinking and tool calls from the answer's text. Without it, everything is text.
    pub format: Option<ReplyFormat>,
    /// Lengths at which later prompts are likely to part from this one, for a model that cannot go back to any.
    pub(crate) boundaries: Vec<usize>,
    pub(crate) constraint: Option<Constraint>,
    /// Without a `format`, how to tell where the thinking in the text ends, since stop strings apply only from there.
    pub(crate) inline_thinking: Option<ReplyFormat>,
    /// Tokens that end the answer besides the model's own.
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) images: PromptImages,
}

impl Prompt {
    /// A prompt whose text the answer carries on.
    pub fn from_tokens(token_ids: Vec<u32>) -> Self {
        Prompt { token_ids, is_continued: true, ..Prompt::default() }
    }
}

/// The sampling settings and the limits for one answer.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The most tokens to generate. An answer also ends when the context is full.
    pub max_tokens: Option<usize>,
    /// What is left unset here comes from the model.
    pub sampling: Sampling,
    /// Taken from the logit of each token that the answer has used.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that the answer has used it.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// The answer ends before the first of these strings in its text. Thinking and calls are not searched.
    pub stop: Vec<String>,
    /// Whether to go on past the model's end tokens.
    pub ignore_eos: bool,
    /// The most tokens of thinking, after which it is closed for the model.
    pub thinking_budget: Option<usize>,
    /// Asks for [`Generation::logprobs`], each with so many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Whether those begin with the prompt's tokens. None of the prompt then comes from a cache.
    pub scores_prompt: bool,
    /// Asks for [`Generation::embedding`], which takes a plan with [`PlanOptions::hidden`](crate::PlanOptions::hidden).
    pub pooling: Option<Pooling>,
}

/// A token's log-probability, before any bias, penalty or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprob {
    /// The token.
    pub token: u32,
    /// The natural logarithm of its probability. A prompt's first token has none.
    pub logprob: Option<f32>,
    /// The likeliest tokens in its place with theirs, in falling order.
    pub likeliest: Vec<(u32, f32)>,
}

/// The id that [`Generator::submit`](super::Generator::submit) gives an answer. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AnswerId(pub(super) u64);

/// A streamed piece of text for one of an answer's parts. A tool call's first piece may be empty.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    /// The index of the part in [`Generation::parts`].
    pub part: usize,
    /// What that part holds.
    pub kind: &'a PartKind,
    /// The text.
    pub text: &'a str,
    /// [`Generation::logprobs`] so far. Text that is held back may have some of them.
    pub logprobs: &'a [TokenLogprob],
}

/// What a step reports of one answer: new text, or its end.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "an event is passed on at once, and never stored")]
pub enum Event<'a> {
    /// The answer grew.
    Piece(Piece<'a>),
    /// The answer is complete, or has failed without harm to the others.
    Ended(Result<Generation, Error>),
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end token, a stop string or the caller ended it.
    Stop,
    /// It reached [`Request::max_tokens`] or the end of the context.
    Length,
}

impl FinishReason {
    /// The name shown to users.
    pub fn name(self) -> &'static str {
        match self {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        }
    }
}

/// An answer's latencies and speeds. A rate is zero if nothing ran in its phase.
#[derive(Clone, Debug)]
pub struct Timing {
    /// What [`Generator::load`](super::Generator::load) took.
    pub load_s: f64,
    /// From the start of the prompt until the first token was chosen.
    pub first_token_s: f64,
    /// The prompt's tokens that were not cached, over `first_token_s`.
    pub prefill_tokens_per_s: f64,
    /// The tokens after the first over their time, sampling and streaming included.
    pub decode_tokens_per_s: f64,
    /// The totals of each of the plan's devices. Answers that were submitted share them with all before.
    pub tiers: Vec<TierTotals>,
    /// The part of `first_token_s` that went to the prompt's images, the load of the vision tower included.
    pub images_s: f64,
    /// Like `tiers`, for the vision tower. It is empty until that has had an image.
    pub tower_tiers: Vec<TierTotals>,
}

/// How many tokens the prefix cache and speculative decoding saved an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Savings {
    /// Tokens of the prompt that were found in the cache.
    pub cached_tokens: usize,
    /// Tokens that were drafted.
    pub drafted_tokens: usize,
    /// Drafted tokens that were accepted.
    pub accepted_tokens: usize,
}

/// A finished answer: its text, its tokens and its timing.
#[derive(Clone, Debug)]
pub struct Generation {
    /// Its text, without any thinking or calls that [`Prompt::format`] told apart.
    pub text: String,
    /// All that was streamed, in order.
    pub parts: Vec<Part>,
    /// Every generated token, with any that ended the answer.
    pub token_ids: Vec<u32>,
    /// How many of them were thinking.
    pub thinking_tokens: usize,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<TokenLogprob>,
    /// The prompt's embedding, of length 1, if it was asked for.
    pub embedding: Vec<f32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The one of [`Request::stop`] that ended it.
    pub stop: Option<String>,
    /// The work that it was spared.
    pub savings: Savings,
    /// Where its time went.
    pub timing: Timing,
}

impl Generation {
    /// The model's thinking, if [`Prompt::format`] told it apart.
    pub fn thinking(&self) -> String {
        joined(&self.parts, &PartKind::Thinking)
    }
}

pub(super) fn joined(parts: &[Part], kind: &PartKind) -> String {
    parts.iter().filter(|part| part.kind == *kind).map(|part| &*part.text).collect()
}
