//! An LFU cache policy with decaying counts. It only decides which item has which slot, and moves no data.

/// Tokens after which a use counts half. Counts outlive eviction.
const HALF_LIFE: f32 = 64.0;

/// Whether an item has a slot, and whether its copy into that slot has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ItemState {
    Absent,
    Arriving(usize),
    Present(usize),
}

/// The bookkeeping of an LFU cache with a fixed number of equal slots. Nothing allocates after `empty`.
#[derive(Clone, Debug)]
pub(super) struct LfuPolicy {
    uses: Vec<f32>,
    states: Vec<ItemState>,
    /// The item that is in each slot, or on its way there.
    holders: Vec<Option<usize>>,
}

impl LfuPolicy {
    /// A cache whose slots hold nothing.
    pub fn empty(items: usize, slots: usize) -> Self {
        LfuPolicy { uses: vec![0.0; items], states: vec![ItemState::Absent; items], holders: vec![None; slots] }
    }

    /// How many slots it has.
    pub fn slots(&self) -> usize {
        self.holders.len()
    }

    /// Whether `item` is in a slot, or on its way to one.
    pub fn has_slot(&self, item: usize) -> bool {
        self.states[item] != ItemState::Absent
    }

    /// The slot from which `item` can be read now.
    pub fn slot(&self, item: usize) -> Option<usize> {
        match self.states[item] {
            ItemState::Present(slot) => Some(slot),
            ItemState::Absent | ItemState::Arriving(_) => None,
        }
    }

    /// Decays all counts by so many tokens.
    pub fn age(&mut self, tokens: f32) {
        let decay = (-tokens / HALF_LIFE).exp2();
        // Subnormal numbers would slow this loop down a hundredfold.
        self.uses.iter_mut().for_each(|uses| *uses = if *uses < 1e-6 { 0.0 } else { *uses * decay });
    }

    /// Counts so many `uses` of an item.
    pub fn count(&mut self, item: usize, uses: f32) {
        self.uses[item] += uses;
    }

    fn least_used(&self, may_evict: impl Fn(usize) -> bool) -> Option<usize> {
        let present = self.holders.iter().flatten().copied().filter(|&item| self.slot(item).is_some());
        present.filter(|&item| may_evict(item)).min_by(|&a, &b| self.uses[a].total_cmp(&self.uses[b]))
    }

    fn start_copy(&mut self, item: usize, slot: usize) {
        if let Some(evicted) = self.holders[slot].replace(item) {
            self.states[evicted] = ItemState::Absent;
        }
        self.states[item] = ItemState::Arriving(slot);
    }

    /// Finds a slot for an absent item that must be copied anyway: a free one, or that of the least used item that
    /// may go. Report the end to [`LfuPolicy::arrived`] or [`LfuPolicy::withdraw`].
    pub fn admit(&mut self, item: usize, may_evict: impl Fn(usize) -> bool) -> Option<usize> {
        let free = self.holders.iter().position(Option::is_none);
        let slot = free.or_else(|| self.slot(self.least_used(may_evict)?))?;
        self.start_copy(item, slot);
        Some(slot)
    }

    /// Frees the slot of an `item` whose copy was given up.
    pub fn withdraw(&mut self, item: usize) {
        if let ItemState::Arriving(slot) = self.states[item] {
            (self.states[item], self.holders[slot]) = (ItemState::Absent, None);
        }
    }

    /// Gives up the slots from `slots` on, and what they hold.
    pub fn shrink(&mut self, slots: usize) {
        for item in self.holders.drain(slots..).flatten() {
            self.states[item] = ItemState::Absent;
        }
    }

    /// Marks the copy of `item` as ended, so that it can be read.
    pub fn arrived(&mut self, item: usize) {
        if let ItemState::Arriving(slot) = self.states[item] {
            self.states[item] = ItemState::Present(slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(cache: &LfuPolicy) -> Vec<usize> {
        (0..cache.uses.len()).filter(|&item| cache.slot(item).is_some()).collect()
    }

    #[test]
    fn items_that_pass_through_share_the_slot_of_the_least_used() {
        let mut cache = LfuPolicy::empty(9, 3);
        for (item, uses) in [10.0, 0.0, 10.0].into_iter().enumerate() {
            cache.count(item, uses);
            assert_eq!((cache.admit(item, |_| false), cache.slot(item)), (Some(item), None));
            cache.arrived(item);
        }
        for item in 3..8 {
            cache.count(item, 1.0);
            assert_eq!(cache.admit(item, |_| true), Some(1));
            cache.arrived(item);
        }
        assert_eq!((cache.admit(8, |_| false), cache.admit(8, |item| item == 2)), (None, Some(2)));
        cache.withdraw(8);
        assert_eq!((held(&cache), cache.admit(1, |_| false)), (vec![0, 7], Some(2)));
    }
}
