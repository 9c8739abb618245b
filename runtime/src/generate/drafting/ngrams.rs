//! Prompt lookup decoding: drafts the tokens that followed the last time that the text ended in the same n-gram.

use super::{Drafter, DrafterIndex, Guess, GuessValue, chance::MovingProbability};
use crate::{
    engine::{Engine, EngineError},
    generate::running::RunningAnswer,
};

/// Places are chained by the hash of the two tokens before them.
const HASH_BITS: u32 = 14;
/// How many of a chain's latest places are compared.
const MOST_CANDIDATES: usize = 48;
/// Longer matches predict no better.
const LONGEST_MATCH: usize = 40;
/// For matches of at least so many tokens, the chance that the next is the same too, until the answer shows otherwise.
const PRIORS: [(usize, f32); 7] =
    [(2, 0.3), (3, 0.45), (4, 0.5), (6, 0.7), (10, 0.85), (20, 0.93), (LONGEST_MATCH, 0.97)];
/// A prior counts as so many outcomes.
const PRIOR_OUTCOMES: f32 = 16.0;

/// An earlier place, before which the text has the same `length` tokens as before its end.
#[derive(Clone, Copy)]
struct Match {
    place: usize,
    length: usize,
}

/// A hash index of one answer's tokens, which finds the longest earlier match of their end.
pub struct NgramLookup {
    /// For each hash its latest place, and for each place the one before. 0 is none.
    latest: Vec<u32>,
    earlier: Vec<u32>,
    best: Option<Match>,
    chances: [MovingProbability; PRIORS.len()],
}

fn hash(tokens: &[u32], place: usize) -> usize {
    let pair = u64::from(tokens[place - 2]) << 32 | u64::from(tokens[place - 1]);
    (pair.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS)) as usize
}

fn bucket(length: usize) -> usize {
    PRIORS.partition_point(|&(shortest, _)| shortest <= length) - 1
}

impl NgramLookup {
    /// For a text that will have at most `capacity` tokens.
    pub fn new(capacity: usize) -> Self {
        let mut earlier = Vec::with_capacity(capacity + 2);
        earlier.extend([0, 0]);
        let chances = PRIORS.map(|(_, mean)| MovingProbability { mean, outcomes: PRIOR_OUTCOMES });
        NgramLookup { latest: vec![0; 1 << HASH_BITS], earlier, best: None, chances }
    }

    /// Takes in the text after each generated token. It learns from every guess, whether or not that was tried.
    pub fn follow(&mut self, tokens: &[u32]) {
        let end = tokens.len();
        let continued = self.best.and_then(|Match { place, length }| {
            let was_right = tokens[place] == tokens[end - 1];
            self.chances[bucket(length)].learn(was_right);
            was_right.then_some(Match { place: place + 1, length: (length + 1).min(LONGEST_MATCH) })
        });
        for place in self.earlier.len()..end {
            self.earlier.push(std::mem::replace(&mut self.latest[hash(tokens, place)], place as u32));
        }
        let chain =
            std::iter::successors(Some(self.latest[hash(tokens, end)]), |&place| Some(self.earlier[place as usize]));
        let matches = chain.take_while(|&place| place != 0).take(MOST_CANDIDATES).map(|place| {
            let pairs = tokens[..place as usize].iter().rev().zip(tokens.iter().rev());
            Match { place: place as usize, length: pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count() }
        });
        let found = continued.into_iter().chain(matches).filter(|found| found.length >= PRIORS[0].0);
        self.best = found.reduce(|best, other| if other.length > best.length { other } else { best });
    }

    /// The guesses in order, each with the chance that it is right if those before it are.
    pub fn guesses<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = (u32, f32)> + Clone + 'a {
        self.best.into_iter().flat_map(move |Match { place, length }| {
            // A match that runs into the text's end is a text that repeats itself.
            let repeated = tokens[place..].iter().cycle();
            repeated.zip(length..).map(|(&token, length)| (token, self.chances[bucket(length)].mean))
        })
    }
}

/// A drafter that asks each answer's [`NgramLookup`], which learn their own chances. Its guesses cost nothing to make.
pub(super) struct NgramDrafter;

fn next_guess(RunningAnswer { answer, draft, .. }: &RunningAnswer) -> Option<Guess> {
    let (token, chance) = answer.ngrams.as_ref()?.guesses(&answer.tokens).nth(draft.guesses.len())?;
    Some(Guess { token, chance, bucket: 0 })
}

impl Drafter for NgramDrafter {
    fn expected_saving(&self, running: &RunningAnswer, value: GuessValue) -> Option<f64> {
        next_guess(running).map(|guess| value.saved_s(guess.chance))
    }

    fn guess(
        &mut self,
        _: &mut Engine,
        answers: &mut [RunningAnswer],
        drafter: DrafterIndex,
    ) -> Result<(), EngineError> {
        for running in answers.iter_mut().filter(|running| drafter.is_asked_by(running)) {
            let guess = next_guess(running);
            running.draft.guesses.extend(guess);
        }
        Ok(())
    }
}
