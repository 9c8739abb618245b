//! Which items a small, fast store should hold, by how often they were used of late. No device is involved.

/// Tokens after which a use counts half. Counts outlive eviction.
const HALF_LIFE: f32 = 64.0;

/// An item that should be copied into a slot. Whatever was there counts as absent already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refill {
    /// What to copy.
    pub item: usize,
    /// Where to.
    pub slot: usize,
    /// What it replaces.
    pub evicted: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Absent,
    Arriving(usize),
    Present(usize),
}

/// A fixed number of slots for items of one size. Nothing here allocates after `new`.
#[derive(Clone, Debug)]
pub struct CachePolicy {
    uses: Vec<f32>,
    places: Vec<Place>,
    /// The item that is in each slot, or on its way there.
    holders: Vec<Option<usize>>,
}

impl CachePolicy {
    /// A cache whose slots hold the first items, in order.
    pub fn new(items: usize, slots: usize) -> Self {
        let places = (0..items).map(|item| if item < slots { Place::Present(item) } else { Place::Absent });
        CachePolicy { uses: vec![0.0; items], places: places.collect(), holders: (0..slots).map(Some).collect() }
    }

    /// A cache whose slots hold nothing.
    pub fn empty(items: usize, slots: usize) -> Self {
        CachePolicy { holders: vec![None; slots], ..CachePolicy::new(items, 0) }
    }

    /// How many slots it has.
    pub fn slots(&self) -> usize {
        self.holders.len()
    }

    /// Whether `item` is in a slot, or on its way to one.
    pub fn has_slot(&self, item: usize) -> bool {
        self.places[item] != Place::Absent
    }

    /// The slot from which `item` can be read now.
    pub fn slot(&self, item: usize) -> Option<usize> {
        match self.places[item] {
            Place::Present(slot) => Some(slot),
            Place::Absent | Place::Arriving(_) => None,
        }
    }

    /// Counts the items that one token used.
    pub fn observe(&mut self, items: impl IntoIterator<Item = usize>) {
        self.age(1.0);
        items.into_iter().for_each(|item| self.count(item, 1.0));
    }

    /// Lets so many tokens pass.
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
            self.places[evicted] = Place::Absent;
        }
        self.places[item] = Place::Arriving(slot);
    }

    /// Starts the most useful exchange, if one is worth its copy. Report its end to [`CachePolicy::arrived`].
    pub fn next_refill(&mut self) -> Option<Refill> {
        let absent = (0..self.uses.len()).filter(|&item| !self.has_slot(item));
        let (item, evicted) =
            (absent.max_by(|&a, &b| self.uses[a].total_cmp(&self.uses[b]))?, self.least_used(|_| true)?);
        // Two counts of equally popular items differ by about the root of their sum, so a smaller lead is chance.
        let (more, fewer) = (self.uses[item], self.uses[evicted]);
        let slot = self.slot(evicted).filter(|_| more - fewer > (more + fewer).sqrt())?;
        self.start_copy(item, slot);
        Some(Refill { item, slot, evicted })
    }

    /// Finds a slot for an absent item that must be copied anyway: a free one, or that of the least used item that
    /// may go. Report the end to [`CachePolicy::arrived`] or [`CachePolicy::withdraw`].
    pub fn admit(&mut self, item: usize, may_evict: impl Fn(usize) -> bool) -> Option<usize> {
        let free = self.holders.iter().position(Option::is_none);
        free.or_else(|| self.slot(self.least_used(may_evict)?)).inspect(|&slot| self.start_copy(item, slot))
    }

    /// The copy of `item` was given up.
    pub fn withdraw(&mut self, item: usize) {
        if let Place::Arriving(slot) = self.places[item] {
            (self.places[item], self.holders[slot]) = (Place::Absent, None);
        }
    }

    /// Gives up the slots from `slots` on, and what they hold.
    pub fn shrink(&mut self, slots: usize) {
        self.holders.drain(slots..).flatten().for_each(|item| self.places[item] = Place::Absent);
    }

    /// The copy of `item` has ended.
    pub fn arrived(&mut self, item: usize) {
        if let Place::Arriving(slot) = self.places[item] {
            self.places[item] = Place::Present(slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn use_for(cache: &mut CachePolicy, tokens: usize, items: &[usize]) {
        for _ in 0..tokens {
            cache.observe(items.iter().copied());
            while let Some(refill) = cache.next_refill() {
                cache.arrived(refill.item);
            }
        }
    }

    fn held(cache: &CachePolicy) -> Vec<usize> {
        (0..cache.uses.len()).filter(|&item| cache.slot(item).is_some()).collect()
    }

    #[test]
    fn a_slot_on_its_way_serves_neither_item() {
        let mut cache = CachePolicy::new(4, 2);
        (0..5).for_each(|_| cache.observe([0, 3]));
        assert_eq!(cache.next_refill(), Some(Refill { item: 3, slot: 1, evicted: 1 }));
        assert_eq!((held(&cache), cache.next_refill()), (vec![0], None));
        cache.arrived(3);
        assert_eq!((cache.slot(0), cache.slot(3)), (Some(0), Some(1)));
    }

    #[test]
    fn a_burst_does_not_evict_old_favourites_but_a_lasting_change_does() {
        let mut cache = CachePolicy::new(8, 2);
        use_for(&mut cache, 1000, &[4, 5]);
        use_for(&mut cache, 20, &[6, 7]);
        assert_eq!(held(&cache), [4, 5]);
        use_for(&mut cache, 100, &[6, 7]);
        assert_eq!(held(&cache), [6, 7]);
    }

    #[test]
    fn items_that_pass_through_share_the_slot_of_the_least_used() {
        let mut cache = CachePolicy::new(9, 3);
        use_for(&mut cache, 10, &[0, 2]);
        for item in 3..8 {
            cache.count(item, 1.0);
            assert_eq!(cache.admit(item, |_| true), Some(1));
            cache.arrived(item);
        }
        assert_eq!((cache.admit(8, |_| false), cache.admit(8, |item| item == 2)), (None, Some(2)));
        cache.withdraw(8);
        assert_eq!((held(&cache), cache.admit(1, |_| false)), (vec![0, 7], Some(2)));
    }

    #[test]
    fn equally_popular_items_are_not_exchanged() {
        let mut cache = CachePolicy::new(8, 2);
        for token in 0..1000 {
            cache.observe([token % 8]);
            assert_eq!(cache.next_refill(), None);
        }
    }
}
