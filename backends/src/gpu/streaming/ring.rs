//! Tracks the ring of VRAM slots through which one batch's experts are streamed. It touches no device.

use std::collections::VecDeque;

use offload_placement::GatedFfn;

use crate::gpu::Submission;

/// The state of one slot of a [`Ring`]. An expert is named by its block and its number.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RingSlot {
    Free,
    Uploading(GatedFfn, usize),
    /// A prefetched expert that no row chose, whose upload has not ended.
    Unwanted,
    Arrived(GatedFfn, usize),
    /// A launch reads it.
    Running(Submission),
}

/// The slots through which one batch's experts pass, and the experts that wait for one.
pub(super) struct Ring {
    pub slots: Vec<RingSlot>,
    /// Experts that wait for a slot: those that were claimed, and then prefetches for the next block.
    pub waiting: VecDeque<(GatedFfn, usize)>,
}

impl Ring {
    pub fn new(slots: usize) -> Ring {
        Ring { slots: vec![RingSlot::Free; slots], waiting: VecDeque::new() }
    }

    /// Gives the first waiting expert a slot, if there are both.
    pub fn admit(&mut self) -> Option<(usize, GatedFfn, usize)> {
        let slot = self.slots.iter().position(|&slot| slot == RingSlot::Free)?;
        let (gated, expert) = self.waiting.pop_front()?;
        self.slots[slot] = RingSlot::Uploading(gated, expert);
        Some((slot, gated, expert))
    }

    pub fn arrived(&mut self, slot: usize) {
        self.slots[slot] = match self.slots[slot] {
            RingSlot::Uploading(gated, expert) => RingSlot::Arrived(gated, expert),
            _ => RingSlot::Free,
        };
    }

    /// Forgets the prefetches that have not started, or that no row has chosen. Returns the others.
    pub fn keep_useful_prefetches(&mut self, rows: &[f64]) -> Vec<usize> {
        self.waiting.clear();
        let mut right = Vec::new();
        for slot in &mut self.slots {
            match *slot {
                RingSlot::Uploading(_, expert) | RingSlot::Arrived(_, expert) if rows[expert] > 0.0 => {
                    right.push(expert)
                }
                RingSlot::Uploading(..) => *slot = RingSlot::Unwanted,
                RingSlot::Arrived(..) => *slot = RingSlot::Free,
                _ => {}
            }
        }
        right
    }

    /// The slots whose expert of this block is ready to be multiplied, each with that expert.
    pub fn ready(&self, block: GatedFfn) -> Vec<(usize, usize)> {
        let ready = self.slots.iter().enumerate().filter_map(|(index, &slot)| match slot {
            RingSlot::Arrived(gated, expert) if gated == block => Some((index, expert)),
            _ => None,
        });
        ready.collect()
    }

    /// Whether any copy that belongs to this block has yet to end.
    pub fn is_uploading(&self, block: GatedFfn) -> bool {
        self.slots.iter().any(|&slot| match slot {
            RingSlot::Uploading(gated, _) => gated == block,
            other => other == RingSlot::Unwanted,
        })
    }

    /// Frees the slots of a launch that has ended.
    pub fn release(&mut self, submission: Submission) {
        for slot in &mut self.slots {
            if *slot == RingSlot::Running(submission) {
                *slot = RingSlot::Free;
            }
        }
    }
}
