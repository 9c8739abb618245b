//! The slots through which one batch's experts pass, and what is in each. This is bookkeeping alone.

use std::collections::VecDeque;

use offload_placement::Gated;

use crate::gpu::Submission;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Free,
    Crossing(Gated, usize),
    /// A wrong guess that is still crossing.
    Unwanted,
    Arrived(Gated, usize),
    /// A launch reads it.
    Running(Submission),
}

pub(super) struct Ring {
    pub slots: Vec<Slot>,
    /// Experts that wait for a slot: those that were claimed, and then guesses for the next block.
    pub waiting: VecDeque<(Gated, usize)>,
}

impl Ring {
    pub fn new(slots: usize) -> Ring {
        Ring { slots: vec![Slot::Free; slots], waiting: VecDeque::new() }
    }

    pub fn count(&self, counts: impl Fn(Slot) -> bool) -> usize {
        self.slots.iter().filter(|&&slot| counts(slot)).count()
    }

    /// Gives the first waiting expert a slot, if there are both.
    pub fn admit(&mut self) -> Option<(usize, Gated, usize)> {
        let slot = self.slots.iter().position(|&slot| slot == Slot::Free)?;
        let (gated, expert) = self.waiting.pop_front()?;
        self.slots[slot] = Slot::Crossing(gated, expert);
        Some((slot, gated, expert))
    }

    pub fn arrived(&mut self, slot: usize) {
        self.slots[slot] = match self.slots[slot] {
            Slot::Crossing(gated, expert) => Slot::Arrived(gated, expert),
            _ => Slot::Free,
        };
    }

    /// Forgets the guesses that have not started, or that no row has chosen. Returns the others.
    pub fn keep_right_guesses(&mut self, rows: &[f64]) -> Vec<usize> {
        self.waiting.clear();
        let mut right = Vec::new();
        for slot in &mut self.slots {
            match *slot {
                Slot::Crossing(_, expert) | Slot::Arrived(_, expert) if rows[expert] > 0.0 => right.push(expert),
                Slot::Crossing(..) => *slot = Slot::Unwanted,
                Slot::Arrived(..) => *slot = Slot::Free,
                _ => {}
            }
        }
        right
    }

    /// The slots whose expert of this block is ready to be multiplied, each with that expert.
    pub fn ready(&self, block: Gated) -> Vec<(usize, usize)> {
        let ready = self.slots.iter().enumerate().filter_map(|(index, &slot)| match slot {
            Slot::Arrived(gated, expert) if gated == block => Some((index, expert)),
            _ => None,
        });
        ready.collect()
    }

    /// Whether any copy that belongs to this block has yet to end.
    pub fn is_crossing(&self, block: Gated) -> bool {
        self.count(|slot| slot == Slot::Unwanted || matches!(slot, Slot::Crossing(gated, _) if gated == block)) > 0
    }

    /// Frees the slots of a launch that has ended.
    pub fn release(&mut self, submission: Submission) {
        self.slots.iter_mut().filter(|slot| **slot == Slot::Running(submission)).for_each(|slot| *slot = Slot::Free);
    }
}
