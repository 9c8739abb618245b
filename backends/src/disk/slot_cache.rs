//! The cache of one pool of equal slots: which items it holds, which are pinned, and which it reads next.

use std::{collections::VecDeque, ops::Range};

use offload_placement::SlotPool;

use super::{lfu::LfuPolicy, readers::ReaderPool};
use crate::BackendError;

/// An item that has been given a slot to be read into, and has not been used since.
struct Fetch {
    item: usize,
    slot: usize,
    has_arrived: bool,
    /// Some of its reads were cancelled, so its slot is free once the others have ended.
    is_cancelled: bool,
}

/// An LFU cache of experts or of dense layers, with its reads in flight.
pub(super) struct SlotCache {
    pub sizes: SlotPool,
    pub policy: LfuPolicy,
    /// Where its first slot is in memory, and that slot's tag.
    start: usize,
    first_tag: usize,
    /// Items that are needed or guessed, and must not lose their slots.
    pinned: Vec<bool>,
    /// Items that wait for a slot: first the needed, then the guessed.
    waiting: VecDeque<usize>,
    fetches: Vec<Fetch>,
    /// The most fetches at once. Each takes the slot of the least used item, so a prompt displaces no more than these.
    pub max_fetches: usize,
}

impl SlotCache {
    pub fn new(sizes: SlotPool, start: usize, first_tag: usize) -> SlotCache {
        let slots = sizes.slots_with(1.0);
        let max_fetches = (slots / 8).max(2 * sizes.used).min(slots);
        SlotCache {
            sizes,
            policy: LfuPolicy::empty(sizes.items, slots),
            start,
            first_tag,
            pinned: vec![false; sizes.items],
            waiting: VecDeque::with_capacity(sizes.items + max_fetches + 2),
            fetches: Vec::with_capacity(max_fetches),
            max_fetches,
        }
    }

    /// Where a slot starts in memory.
    pub fn slot_offset(&self, slot: usize) -> usize {
        self.start + slot * self.sizes.slot_bytes
    }

    /// Whether an item has been given a slot to be read into, and has not been used since.
    pub fn is_fetched(&self, item: usize) -> bool {
        self.fetches.iter().any(|fetch| fetch.item == item)
    }

    /// Forgets what was needed and guessed before, and cancels the reads that are neither now.
    ///
    /// A guess is pinned only once every needed item has a slot, so it never keeps one of them waiting.
    pub fn set_wanted(
        &mut self,
        readers: &ReaderPool,
        needed: impl Iterator<Item = usize>,
        guessed: impl Iterator<Item = usize> + Clone,
    ) {
        self.pinned.fill(false);
        self.waiting.clear();
        for item in needed {
            self.pinned[item] = true;
            if !self.policy.has_slot(item) {
                self.waiting.push_back(item);
            }
        }
        for has_slot in [true, false] {
            self.waiting.extend(guessed.clone().filter(|&item| self.policy.has_slot(item) == has_slot));
        }
        self.pin_those_with_slots();
        self.fetches.retain_mut(|fetch| {
            let is_wanted = self.pinned[fetch.item];
            if !is_wanted && !fetch.has_arrived {
                fetch.is_cancelled |= readers.cancel(self.first_tag + fetch.slot);
            }
            is_wanted || !fetch.has_arrived
        });
    }

    fn pin_those_with_slots(&mut self) {
        while let Some(item) = self.waiting.pop_front_if(|item| self.policy.has_slot(*item)) {
            self.pinned[item] = true;
        }
    }

    /// Takes in the fetches that have ended.
    pub fn collect(&mut self, readers: &ReaderPool) -> Result<(), BackendError> {
        for index in (0..self.fetches.len()).rev() {
            let fetch @ &mut Fetch { item, slot, .. } = &mut self.fetches[index];
            if fetch.has_arrived || !readers.has_ended(self.first_tag + slot)? {
                continue;
            }
            fetch.has_arrived = true;
            if fetch.is_cancelled {
                self.policy.withdraw(item);
                if self.pinned[item] {
                    self.waiting.push_front(item);
                }
            } else {
                self.policy.arrived(item);
            }
            if fetch.is_cancelled || !self.pinned[item] {
                self.fetches.swap_remove(index);
            }
        }
        Ok(())
    }

    /// Gives the next waiting item a slot, if one can be had. Returns the item, the slot's offset and its tag.
    pub fn next_fetch(&mut self) -> Option<[usize; 3]> {
        self.pin_those_with_slots();
        let &item = self.waiting.front().filter(|_| self.fetches.len() < self.max_fetches)?;
        let slot = self.policy.admit(item, |other| !self.pinned[other])?;
        self.fetches.push(Fetch { item, slot, has_arrived: false, is_cancelled: false });
        self.pin_those_with_slots();
        Some([item, self.slot_offset(slot), self.first_tag + slot])
    }

    /// An item has been multiplied, and may lose its slot. Returns whether it was read for that.
    pub fn release(&mut self, item: usize) -> bool {
        self.pinned[item] = false;
        let fetch = self.fetches.iter().position(|fetch| fetch.item == item);
        fetch.map(|index| self.fetches.swap_remove(index)).is_some()
    }

    /// Gives up all slots from `slots` on, and returns their memory. Any guesses are dropped.
    pub fn shrink(&mut self, readers: &ReaderPool, slots: usize) -> Result<Range<usize>, BackendError> {
        self.set_wanted(readers, [].into_iter(), [].into_iter());
        loop {
            let ended_tags = readers.ended_tags();
            self.collect(readers)?;
            if self.fetches.is_empty() {
                let memory = self.slot_offset(slots)..self.slot_offset(self.policy.slots());
                self.policy.shrink(slots);
                return Ok(memory);
            }
            readers.wait_for_more_than(ended_tags);
        }
    }
}
