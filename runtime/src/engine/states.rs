//! Allocates the slots that hold sequences' recurrent states.
//!
//! A state cannot be rewound, so a sequence goes back only to one that was saved. Forks and saved states share a slot
//! until a sequence grows: its next run then reads that slot and writes another, so nothing is ever copied.
//! The rows of a draft each write a slot of their own, so that a wrong one is taken back at no cost.

use std::collections::HashMap;

use offload_kernels::SequenceRun;
use offload_placement::Limits;

use super::SequenceId;

/// Where a plan has no states for drafts, saved states are evicted for up to this many drafted rows.
const BORROWED_FOR_DRAFTS: usize = 3;

/// The slot that holds a sequence's recurrent state after a number of tokens.
#[derive(Clone, Copy)]
struct StateSlot {
    tokens: usize,
    slot: u32,
}

/// A sequence's current recurrent state, and the earlier ones that it can go back to.
struct StateHistory {
    /// An empty sequence has none.
    current: Option<StateSlot>,
    /// In order of length.
    saved: Vec<StateSlot>,
    /// The states before each row of a draft, in order. They count as current until it has been settled.
    drafted: Vec<StateSlot>,
}

/// The reference counts of a slot.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct SlotHolders {
    /// Sequences that continue from it.
    current: usize,
    /// Sequences that can go back to it.
    saved: usize,
}

/// The allocator of recurrent state slots for all sequences.
pub(super) struct RecurrentStates {
    histories: HashMap<SequenceId, StateHistory>,
    slots: Vec<SlotHolders>,
    /// The slots that drafts may take from saved states.
    draft_slots: usize,
}

impl RecurrentStates {
    pub fn new(limits: &Limits) -> Self {
        let slots = vec![SlotHolders::default(); limits.state_slots()];
        RecurrentStates { histories: HashMap::new(), slots, draft_slots: limits.draft_states.max(BORROWED_FOR_DRAFTS) }
    }

    /// Starts a sequence, with the history of `parent` if it is a fork.
    pub fn open(&mut self, id: SequenceId, parent: Option<SequenceId>) {
        // Saving later must not allocate.
        let [saved, drafted] = [(); 2].map(|()| Vec::with_capacity(self.slots.len()));
        let mut history = StateHistory { current: None, saved, drafted };
        if let Some(parent) = parent.map(|parent| &self.histories[&parent]) {
            history.current = parent.current;
            history.saved.extend(&parent.saved);
        }
        if let Some(state) = history.current {
            self.slots[state.slot as usize].current += 1;
        }
        for state in &history.saved {
            self.slots[state.slot as usize].saved += 1;
        }
        self.histories.insert(id, history);
    }

    pub fn close(&mut self, id: SequenceId) {
        self.rewind(id, 0);
        self.histories.remove(&id);
    }

    pub fn save(&mut self, id: SequenceId) {
        let StateHistory { current, saved, .. } = self.histories.get_mut(&id).expect("the engine checks its sequences");
        if let Some(state) = current.filter(|state| saved.last().is_none_or(|last| last.slot != state.slot)) {
            self.slots[state.slot as usize].saved += 1;
            saved.push(state);
        }
    }

    /// Goes back to the longest state of at most `tokens`. Returns its length.
    pub fn rewind(&mut self, id: SequenceId, tokens: usize) -> usize {
        let StateHistory { current, saved, drafted } =
            self.histories.get_mut(&id).expect("the engine checks its sequences");
        for earlier in drafted.drain(..).rev() {
            let dropped = current.take_if(|state| state.tokens > tokens).unwrap_or(earlier);
            self.slots[dropped.slot as usize].current -= 1;
            current.get_or_insert(earlier);
        }
        while let Some(later) = saved.pop_if(|state| state.tokens > tokens) {
            self.slots[later.slot as usize].saved -= 1;
        }
        if let Some(dropped) = current.take_if(|state| state.tokens > tokens) {
            self.slots[dropped.slot as usize].current -= 1;
            *current = saved.last().copied();
            if let Some(state) = current {
                self.slots[state.slot as usize].current += 1;
            }
        }
        current.map_or(0, |state| state.tokens)
    }

    /// The slot that a sequence continues from, unless it is empty.
    pub fn current_slot(&self, id: SequenceId) -> Option<u32> {
        self.histories[&id].current.map(|state| state.slot)
    }

    /// The slots that no sequence continues from.
    pub fn spare_slots(&self) -> usize {
        self.slots.iter().filter(|holders| holders.current == 0).count()
    }

    /// The slots that the rows of drafts can have.
    pub fn slots_for_drafts(&self) -> usize {
        let free = self.slots.iter().filter(|&&holders| holders == SlotHolders::default()).count();
        free.max(self.draft_slots.min(self.spare_slots()))
    }

    /// The spare slots that it takes to grow these sequences.
    pub fn slots_needed(&self, growing: impl Iterator<Item = SequenceId> + Clone) -> usize {
        let slots = growing.map(|id| self.current_slot(id));
        // The last sequence to leave a shared slot keeps it.
        let keeps = |index: usize, slot: u32| {
            let left = slots.clone().take(index).filter(|&other| other == Some(slot)).count();
            left + 1 == self.slots[slot as usize].current
        };
        slots.clone().enumerate().filter(|&(index, slot)| !slot.is_some_and(|slot| keeps(index, slot))).count()
    }

    /// Adds the run that grows a sequence by `rows`, unless it must wait for a later batch than the one of `runs`.
    pub fn grow(&mut self, id: SequenceId, rows: usize, runs: &mut Vec<SequenceRun>) -> Option<()> {
        let before = self.histories[&id].current;
        let (from, to) = (before.map_or(SequenceRun::FRESH, |state| state.slot), self.slot_after(before));
        if runs.iter().any(|run| run.to == from || run.to == to || run.from == to) {
            return None;
        }
        if let Some(state) = before {
            self.slots[state.slot as usize].current -= 1;
        }
        self.advance(id, rows, to);
        runs.push(SequenceRun { first: end_of(runs), rows: rows as u32, from, to });
        Some(())
    }

    /// The same with a run for each row, so that the next [`RecurrentStates::rewind`] can go back to any of them.
    pub fn grow_keeping_each(&mut self, id: SequenceId, rows: usize, runs: &mut Vec<SequenceRun>) -> Option<()> {
        let from = self.histories[&id].current.map_or(SequenceRun::FRESH, |state| state.slot);
        // An earlier run may still read a slot that its sequence has left.
        let is_left = |slot: u32| self.slots.get(slot as usize).is_some_and(|holders| holders.current == 0);
        if runs.iter().any(|run| run.to == from || is_left(run.from)) {
            return None;
        }
        let first = end_of(runs);
        for rows in 1..=rows as u32 {
            let to = self.slot_after(None);
            let StateHistory { current, drafted, .. } =
                self.histories.get_mut(&id).expect("a step checks its sequences");
            drafted.extend(*current);
            self.advance(id, 1, to);
            runs.push(SequenceRun { first, rows, from, to });
        }
        Some(())
    }

    /// Makes `slot` hold the sequence's state after so many more rows.
    fn advance(&mut self, id: SequenceId, rows: usize, slot: u32) {
        self.slots[slot as usize].current += 1;
        let current = &mut self.histories.get_mut(&id).expect("a step checks its sequences").current;
        *current = Some(StateSlot { tokens: current.map_or(0, |state| state.tokens) + rows, slot });
    }

    /// A slot that may be overwritten with the state that follows `before`. A saved state is evicted if none is free.
    fn slot_after(&mut self, before: Option<StateSlot>) -> u32 {
        let own = before.map(|state| state.slot).filter(|&slot| self.slots[slot as usize].current == 1);
        let unsaved = own.filter(|&slot| self.slots[slot as usize].saved == 0);
        let free = || self.slots.iter().position(|&holders| holders == SlotHolders::default()).map(|slot| slot as u32);
        if let Some(slot) = unsaved.or_else(free) {
            return slot;
        }
        let slot = self.cheapest_to_evict().or(own).expect("a step checks that it has its slots");
        for history in self.histories.values_mut() {
            history.saved.retain(|state| state.slot != slot);
        }
        self.slots[slot as usize].saved = 0;
        slot
    }

    /// The slot of the saved state that is cheapest to evict. See [`eviction_costs`].
    fn cheapest_to_evict(&self) -> Option<u32> {
        let eviction_costs = self.histories.values().flat_map(|StateHistory { current, saved, .. }| {
            let end = current.map_or(0, |state| state.tokens);
            eviction_costs(saved.iter().map(|state| state.tokens), end).zip(saved.iter().map(|state| state.slot))
        });
        eviction_costs.filter(|&(_, slot)| self.slots[slot as usize].current == 0).min().map(|(_, slot)| slot)
    }
}

/// The first row that no run covers.
fn end_of(runs: &[SequenceRun]) -> u32 {
    runs.last().map_or(0, |run| run.first + run.rows)
}

/// The cost of evicting each of the saved `lengths` of a sequence of `end` tokens: the gap that it would leave, over
/// its distance from the end. Evicting the cheapest first keeps more near the end, where prompts are more often
/// rewritten.
pub(super) fn eviction_costs(lengths: impl Iterator<Item = usize> + Clone, end: usize) -> impl Iterator<Item = usize> {
    let (before, after) = ([0].into_iter().chain(lengths.clone()), lengths.clone().skip(1).chain([end]));
    before.zip(after).take(lengths.count()).map(move |(before, after)| ((after - before) << 16) / (end - before))
}
