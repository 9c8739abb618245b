//! The sampler, which draws tokens from logits with no sorting and no allocation.
//!
//! A draw is an exponential race (the Gumbel-max trick): each token gets a random time from the seed, its id and the
//! draw's number, and the least time over probability wins. A drafter that races with the same times picks the same
//! token nearly as often as their probabilities allow, and no draft changes what a seed gives.

use std::cmp::Ordering;

use super::Sampling;
use crate::text::TextError;

/// Logits are compared with the floor this many at a time, which vectorises, and most groups end there.
const GROUP: usize = 32;
/// A million tokens with this share of the likeliest one's probability are together below an `f32`'s precision.
const NEGLIGIBLE: f32 = 1e-14;
/// A greedy draft's confidence is its probability among this many of the likeliest tokens.
const RIVALS: usize = 16;

/// A token that may be drawn, and its score.
#[derive(Clone, Copy)]
struct TokenCandidate {
    /// A logit at first, and then a probability relative to the likeliest token's.
    value: f32,
    token: u32,
}

/// Chooses the tokens of one sequence. It applies the repeat penalty, the temperature, top-k, top-p and min-p in that
/// order, as transformers does.
pub struct Sampler {
    temperature: f32,
    top_k: Option<usize>,
    top_p: f32,
    min_p: f32,
    penalty: Option<RepeatPenalty>,
    candidates: Vec<TokenCandidate>,
    seed: u64,
    /// The tokens drawn so far.
    draws: u64,
}

/// The state of the repeat penalty: the tokens seen so far, and a buffer for the penalized logits.
struct RepeatPenalty {
    factor: f32,
    is_seen: Vec<bool>,
    seen: Vec<u32>,
    logits: Vec<f32>,
}

impl Sampler {
    /// A sampler for logits of length `vocabulary`.
    pub fn new(settings: &Sampling, vocabulary: usize) -> Result<Self, TextError> {
        settings.validate()?;
        Ok(Self {
            temperature: settings.temperature.unwrap_or(1.0),
            top_k: settings.top_k.filter(|count| (1..vocabulary).contains(count)),
            top_p: settings.top_p.unwrap_or(1.0),
            min_p: settings.min_p.unwrap_or(0.0),
            penalty: settings.repeat_penalty.filter(|&factor| factor != 1.0).map(|factor| RepeatPenalty {
                factor,
                is_seen: vec![false; vocabulary],
                seen: Vec::with_capacity(vocabulary),
                logits: Vec::with_capacity(vocabulary),
            }),
            candidates: Vec::with_capacity(vocabulary),
            seed: settings.seed.unwrap_or_else(|| fastrand::u64(..)),
            draws: 0,
        })
    }

    /// Tells the repeat penalty of tokens that this sampler did not draw, such as the prompt's.
    pub fn observe(&mut self, tokens: &[u32]) {
        let Some(penalty) = &mut self.penalty else { return };
        for &token in tokens {
            if let Some(is_seen @ false) = penalty.is_seen.get_mut(token as usize) {
                *is_seen = true;
                penalty.seen.push(token);
            }
        }
    }

    /// Draws the next token. One whose logit is NaN is never drawn, and ties go to the lower id.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32, TextError> {
        let token = self.choose(logits, self.draws, 1).ok_or(TextError::NoCandidate)?.token;
        self.draws += 1;
        self.observe(&[token]);
        Ok(token)
    }

    /// The token that it would draw from a drafter's `logits`, `ahead` draws after its next, and that token's
    /// probability.
    pub(crate) fn guess(&mut self, logits: &[f32], ahead: usize) -> Option<(u32, f32)> {
        let chosen = self.choose(logits, self.draws + ahead as u64, RIVALS)?;
        Some((chosen.token, chosen.value / mass(&self.candidates) as f32))
    }

    /// Whether every draw depends only on the `likeliest` highest logits.
    pub(crate) fn needs_only(&self, likeliest: usize) -> bool {
        self.penalty.is_none() && (self.temperature == 0.0 || self.top_k.is_some_and(|count| count <= likeliest))
    }

    /// Makes one draw. It leaves the tokens that it drew from in `candidates`: `greedy_rivals` of them if it is greedy.
    fn choose(&mut self, logits: &[f32], draw: u64, greedy_rivals: usize) -> Option<TokenCandidate> {
        let logits = self.penalty.as_mut().map_or(logits, |penalty| penalty.apply(logits));
        let is_greedy = self.temperature == 0.0;
        let count = if is_greedy { greedy_rivals } else { self.top_k.unwrap_or(1) };
        gather(&mut self.candidates, logits, count, f32::NEG_INFINITY);
        let best = self.candidates.iter().copied().min_by(likeliest_first)?;
        let likeliest = TokenCandidate { value: 1.0, ..best };
        if is_greedy {
            to_probabilities(&mut self.candidates, best.value, 1.0);
            return Some(likeliest);
        }

        if self.top_k.is_none() {
            // Top-p measures against the whole distribution, so min-p can narrow the search only without it.
            let share = if self.top_p < 1.0 { NEGLIGIBLE } else { self.min_p.max(NEGLIGIBLE) };
            let floor = (best.value + self.temperature * share.ln()).min(best.value).next_down();
            gather(&mut self.candidates, logits, usize::MAX, floor);
        }
        to_probabilities(&mut self.candidates, best.value, self.temperature);
        if self.top_p < 1.0 {
            keep_nucleus(&mut self.candidates, self.top_p.into());
        }
        self.candidates.retain(|candidate| candidate.value >= self.min_p);
        Some(race(&self.candidates, splitmix64(splitmix64(self.seed, 0), draw)).unwrap_or(likeliest))
    }
}

/// Turns logits into probabilities, relative to that of the `best` logit.
fn to_probabilities(candidates: &mut [TokenCandidate], best: f32, temperature: f32) {
    for TokenCandidate { value, .. } in candidates {
        // The comparison keeps an infinite logit from becoming NaN.
        *value = if *value == best { 1.0 } else { ((*value - best) / temperature).exp() };
    }
}

/// Each candidate wins with its share of the mass, since its time is exponential with its probability as the rate.
fn race(candidates: &[TokenCandidate], key: u64) -> Option<TokenCandidate> {
    let (mut winner, mut least_time) = (None, f64::INFINITY);
    for &candidate in candidates {
        let uniform = (splitmix64(key, candidate.token.into()) >> 11) as f64 / (1u64 << 53) as f64;
        let rate = f64::from(candidate.value);
        // The exponential is at least the uniform, so most candidates lose without a logarithm.
        if uniform < least_time * rate {
            let time = -(-uniform).ln_1p() / rate;
            if time < least_time {
                (winner, least_time) = (Some(candidate), time);
            }
        }
    }
    winner
}

/// Output number `index`, from zero, of the SplitMix64 generator with this `seed`.
pub(crate) fn splitmix64(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl RepeatPenalty {
    fn apply(&mut self, logits: &[f32]) -> &[f32] {
        logits.clone_into(&mut self.logits);
        for &token in &self.seen {
            if let Some(logit) = self.logits.get_mut(token as usize) {
                *logit = if *logit < 0.0 { *logit * self.factor } else { *logit / self.factor };
            }
        }
        &self.logits
    }
}

fn likeliest_first(a: &TokenCandidate, b: &TokenCandidate) -> Ordering {
    b.value.total_cmp(&a.value).then(a.token.cmp(&b.token))
}

fn mass(candidates: &[TokenCandidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.value)).sum()
}

/// Finds the `count` highest logits above `floor`, in no order. The floor rises as better ones turn up.
fn gather(candidates: &mut Vec<TokenCandidate>, logits: &[f32], count: usize, mut floor: f32) {
    let keep_best = |candidates: &mut Vec<TokenCandidate>| {
        let lowest = candidates.select_nth_unstable_by(count - 1, likeliest_first).1.value;
        candidates.truncate(count);
        lowest
    };
    candidates.clear();
    for (index, group) in logits.chunks(GROUP).enumerate() {
        if !group.iter().fold(false, |any, &logit| any | (logit > floor)) {
            continue;
        }
        let tokens = (index * GROUP) as u32..;
        candidates.extend(
            tokens.zip(group).map(|(token, &value)| TokenCandidate { value, token }).filter(|c| c.value > floor),
        );
        if candidates.len() / 2 >= count {
            floor = keep_best(candidates);
        }
    }
    if candidates.len() > count {
        keep_best(candidates);
    }
}

/// Keeps the fewest candidates that hold `share` of the mass, and at least one, by bisecting with partial sorts.
fn keep_nucleus(candidates: &mut Vec<TokenCandidate>, share: f64) {
    let total = mass(candidates);
    // All the candidates below this together weigh less than what is to be dropped.
    let too_light = ((1.0 - share) * total / candidates.len() as f64) as f32;
    candidates.retain(|candidate| candidate.value >= too_light);

    let mut lacking = share * total;
    let (mut kept, mut enough) = (0, candidates.len());
    while enough - kept > 1 {
        let half = (enough - kept) / 2;
        match mass(candidates[kept..enough].select_nth_unstable_by(half, likeliest_first).0) {
            heavier if heavier >= lacking => enough = kept + half,
            heavier => (kept, lacking) = (kept + half, lacking - heavier),
        }
    }
    candidates.truncate(enough);
}
