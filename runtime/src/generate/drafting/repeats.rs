//! Drafts from the text itself, which cost nothing to make.

use super::{Asks, Drafter, Guess, Stake};
use crate::{
    engine::{Engine, EngineError},
    generate::answer::Running,
};

/// Each answer's [`Ngrams`](super::Ngrams) learn their own chances.
pub(super) struct RepeatDrafter;

fn next_guess(Running { answer, draft, .. }: &Running) -> Option<Guess> {
    let (token, chance) = answer.ngrams.as_ref()?.guesses(&answer.tokens).nth(draft.guesses.len())?;
    Some(Guess { token, chance, class: 0 })
}

impl Drafter for RepeatDrafter {
    fn promise(&self, running: &Running, stake: Stake) -> Option<f64> {
        next_guess(running).map(|guess| stake.saved_s(guess.chance))
    }

    fn guess(&mut self, _: &mut Engine, answers: &mut [Running], asks: Asks) -> Result<(), EngineError> {
        for running in answers.iter_mut().filter(|running| asks.includes(running)) {
            let guess = next_guess(running);
            running.draft.guesses.extend(guess);
        }
        Ok(())
    }
}
