//! The expert cache's replacement policy: LFU with counts that decay. It is bookkeeping alone, and touches no device.

use std::{cmp::Ordering, collections::BTreeSet};

/// The counts' half-lives in tokens. The short one follows the text's topic, and the long one the model's habits.
const HALF_LIVES: [f32; 2] = [16.0, 2048.0];
/// The rates of equally popular experts differ by chance, by about this times the root of their sum.
const NOISE: f32 = 0.085;
/// The last run counts as at most this many tokens, so that another kind of text soon prevails.
const REMEMBERED_TOKENS: f32 = 256.0;

/// The buffer and the size of a slot, or of the slots that an expert needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotClass {
    /// Its buffer.
    pub bank: usize,
    /// Its size.
    pub bytes: usize,
    /// Whether it is a slot that the next long prompt will take.
    pub is_for_prompts: bool,
}

impl SlotClass {
    fn fits(self, slot: SlotClass) -> bool {
        self.bank == slot.bank && self.bytes <= slot.bytes
    }
}

/// Names one expert of one of the mixture-of-experts blocks that the cache serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertId {
    /// The block's index.
    pub block: usize,
    /// Its number there.
    pub number: usize,
}

/// What a slot is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SlotState {
    Free,
    Lent,
    Arriving(ExpertId),
    Holds(ExpertId),
}

/// How often each expert was chosen, and by how many tokens. Both decay with one half-life.
#[derive(Clone)]
struct DecayingCounts {
    choices: Vec<f32>,
    tokens: f32,
}

/// What is known of the experts of one mixture-of-experts block.
struct ExpertLayer {
    class: SlotClass,
    /// For each of [`HALF_LIVES`]. They outlive eviction.
    counts: [DecayingCounts; 2],
    /// Where each expert is, or is on its way to.
    slots: Vec<Option<usize>>,
}

impl ExpertLayer {
    /// The choices per token that an expert is expected to get.
    fn rate(&self, number: usize) -> f32 {
        let [recent, lasting] = self.counts.each_ref().map(|counts| counts.choices[number] / counts.tokens.max(1.0));
        recent.midpoint(lasting)
    }
}

/// The slots of one class that are cheapest to evict.
struct EvictionQueue {
    class: SlotClass,
    /// Slots that can be had, with their eviction costs. The cheapest is the last.
    victims: Vec<(f32, usize)>,
}

/// Decides which experts, of all blocks, the cache's slots should hold. Once it is made, it allocates nothing.
pub struct ExpertPolicy {
    blocks: Vec<ExpertLayer>,
    slots: Vec<(SlotClass, SlotState)>,
    /// In order of class. Their slots are those that the last call of `refills` left alone.
    queues: Vec<EvictionQueue>,
    /// Experts that have no slot, with their rates. The likeliest is the first.
    wanted: Vec<(f32, ExpertId)>,
}

impl ExpertPolicy {
    /// An empty cache, for blocks with so many experts. The most used experts will get the first slots.
    pub fn new(blocks: &[(SlotClass, usize)], slots: impl IntoIterator<Item = SlotClass>) -> ExpertPolicy {
        let block = |&(class, experts): &(SlotClass, usize)| {
            let counts = DecayingCounts { choices: vec![0.0; experts], tokens: 0.0 };
            ExpertLayer { class, counts: [counts.clone(), counts], slots: vec![None; experts] }
        };
        let slots: Vec<_> = slots.into_iter().map(|class| (class, SlotState::Free)).collect();
        let classes: BTreeSet<SlotClass> = blocks.iter().map(|it| it.0).chain(slots.iter().map(|it| it.0)).collect();
        let queue = |class| EvictionQueue {
            class,
            victims: Vec::with_capacity(slots.iter().filter(|it| it.0 == class).count()),
        };
        ExpertPolicy {
            blocks: blocks.iter().map(block).collect(),
            queues: classes.into_iter().map(queue).collect(),
            wanted: Vec::with_capacity(blocks.iter().map(|&(_, experts)| experts).sum()),
            slots,
        }
    }

    /// Each expert's choices per token over a long time, if the block has seen any token.
    pub fn lasting_rates(&self, block: usize) -> Option<Vec<f32>> {
        let [_, DecayingCounts { choices, tokens }] = &self.blocks[block].counts;
        (*tokens > 0.0).then(|| choices.iter().map(|choices| (choices / tokens).min(1.0)).collect())
    }

    /// Starts from the [`ExpertPolicy::lasting_rates`] of an earlier run.
    pub fn remember(&mut self, block: usize, rates: &[f32]) {
        for (counts, half_life) in self.blocks[block].counts.iter_mut().zip(HALF_LIVES) {
            counts.tokens = REMEMBERED_TOKENS.min(half_life);
            counts.choices.iter_mut().zip(rates).for_each(|(choices, rate)| *choices = rate * counts.tokens);
        }
    }

    /// DecayingCounts the experts that some rows have chosen, the earliest row first.
    pub fn observe<R: Iterator<Item = usize>>(
        &mut self,
        block: usize,
        rows: impl DoubleEndedIterator<Item = R> + Clone,
    ) {
        let count = rows.clone().count() as f32;
        for (counts, half_life) in self.blocks[block].counts.iter_mut().zip(HALF_LIVES) {
            let (step, decay) = ((-1.0 / half_life).exp2(), (-count / half_life).exp2());
            // Subnormal numbers would slow this loop down a hundredfold.
            counts.choices.iter_mut().for_each(|it| *it = if *it * decay < 1e-6 { 0.0 } else { *it * decay });
            counts.tokens *= decay;
            let weights = std::iter::successors(Some(1.0), |weight| Some(weight * step));
            for (row, weight) in rows.clone().rev().zip(weights.take_while(|&weight| weight > 1e-6)) {
                counts.tokens += weight;
                row.for_each(|number| counts.choices[number] += weight);
            }
        }
    }

    /// The choices per token that an expert is expected to get.
    pub fn rate(&self, expert: ExpertId) -> f32 {
        self.blocks[expert.block].rate(expert.number)
    }

    /// The slot from which an expert can be read now.
    pub fn slot(&self, expert: ExpertId) -> Option<usize> {
        self.blocks[expert.block].slots[expert.number].filter(|&slot| self.slots[slot].1 == SlotState::Holds(expert))
    }

    /// What a slot holds, or is about to.
    fn holder(&self, slot: usize) -> Option<ExpertId> {
        match self.slots[slot].1 {
            SlotState::Arriving(expert) | SlotState::Holds(expert) => Some(expert),
            SlotState::Free | SlotState::Lent => None,
        }
    }

    /// Whether a copy to the slot is under way.
    pub fn is_filling(&self, slot: usize) -> bool {
        matches!(self.slots[slot].1, SlotState::Arriving(_))
    }

    /// Returns the expert that has lost the slot, if any.
    fn set(&mut self, slot: usize, state: SlotState) -> Option<ExpertId> {
        let evicted = self.holder(slot);
        if let Some(ExpertId { block, number }) = evicted {
            self.blocks[block].slots[number] = None;
        }
        self.slots[slot].1 = state;
        if let Some(ExpertId { block, number }) = self.holder(slot) {
            self.blocks[block].slots[number] = Some(slot);
        }
        evicted
    }

    /// Takes a slot away from the cache, and returns what it held. It must not be filling.
    pub fn lend(&mut self, slot: usize) -> Option<ExpertId> {
        self.set(slot, SlotState::Lent)
    }

    /// Gives a slot back, if it was lent.
    pub fn regain(&mut self, slot: usize) {
        if self.slots[slot].1 == SlotState::Lent {
            self.set(slot, SlotState::Free);
        }
    }

    /// The copy to a slot has ended. Returns what it holds.
    pub fn arrived(&mut self, slot: usize) -> ExpertId {
        let expert = self.holder(slot).expect("a slot that is filling is neither lent nor refilled");
        self.set(slot, SlotState::Holds(expert));
        expert
    }

    /// What it would cost to give a slot to another expert. `None` if it is lent or being filled.
    fn eviction_cost(&self, slot: usize) -> Option<f32> {
        match self.slots[slot].1 {
            SlotState::Free => Some(f32::NEG_INFINITY),
            SlotState::Holds(expert) => Some(self.rate(expert)),
            SlotState::Lent | SlotState::Arriving(_) => None,
        }
    }

    /// Lists up to `most` slots of each class that are cheapest to evict.
    fn find_victims(&mut self, most: usize) {
        self.queues.iter_mut().for_each(|queue| queue.victims.clear());
        for slot in 0..self.slots.len() {
            let victim = self.eviction_cost(slot).map(|cost| (cost, slot));
            let queue = self.queues.partition_point(|queue| queue.class < self.slots[slot].0);
            self.queues[queue].victims.extend(victim);
        }
        for EvictionQueue { victims, .. } in &mut self.queues {
            keep_least(victims, 0, most, |a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
            victims.reverse();
        }
    }

    /// Lists up to `most` uncached experts of each class that are likeliest to be chosen.
    fn find_wanted(&mut self, most: usize) {
        // With no counts, every block gets its first experts.
        let order = |a: &(f32, ExpertId), b: &(f32, ExpertId)| {
            b.0.total_cmp(&a.0).then((a.1.number, a.1.block).cmp(&(b.1.number, b.1.block)))
        };
        self.wanted.clear();
        for queue in &self.queues {
            let first = self.wanted.len();
            for (index, block) in self.blocks.iter().enumerate().filter(|(_, block)| block.class == queue.class) {
                let absent = (0..block.slots.len()).filter(|&number| block.slots[number].is_none());
                self.wanted.extend(absent.map(|number| (block.rate(number), ExpertId { block: index, number })));
            }
            keep_least(&mut self.wanted, first, most, order);
        }
        self.wanted.sort_unstable_by(order);
    }

    /// The queue whose cheapest slot an expert should take, if that is worth a copy.
    fn queue_for(&self, class: SlotClass, rate: f32, may_exchange: bool) -> Option<usize> {
        let is_worth_a_copy = |cost: f32| rate - cost > NOISE * (rate + cost.max(0.0)).sqrt();
        let cheapest_of_each =
            self.queues.iter().enumerate().filter_map(|(index, it)| Some((index, it.class, it.victims.last()?.0)));
        let mut suitable = cheapest_of_each.filter(|&(_, slot, cost)| class.fits(slot) && is_worth_a_copy(cost));
        let (cheapest, slot, cost) = suitable.clone().min_by(|a, b| a.2.total_cmp(&b.2))?;
        if cost > f32::NEG_INFINITY {
            return may_exchange.then_some(cheapest);
        }
        // The next prompt would take a slot that is for prompts, so a less used expert should go there instead.
        let lasting = suitable.find(|&(_, other, _)| other == SlotClass { is_for_prompts: false, ..slot });
        Some(lasting.map_or(cheapest, |(index, ..)| index))
    }

    /// Starts up to `most` of the refills that are worth their copy, and lists them in `refills`. Only the first
    /// `most_exchanges` may do without a free slot. Report each end to [`ExpertPolicy::arrived`].
    pub fn refills(&mut self, [most, most_exchanges]: [usize; 2], refills: &mut Vec<Refill>) {
        // One more stays at hand for `admit`.
        self.find_victims(most.saturating_add(1));
        self.find_wanted(most);
        refills.clear();
        for index in 0..self.wanted.len() {
            if refills.len() == most {
                break;
            }
            let (rate, expert) = self.wanted[index];
            let queue = self.queue_for(self.blocks[expert.block].class, rate, refills.len() < most_exchanges);
            let Some(queue) = queue else { continue };
            let (_, slot) = self.queues[queue].victims.pop().expect("a queue is chosen for its last slot");
            let evicted = self.set(slot, SlotState::Arriving(expert));
            refills.push(Refill { expert, slot, evicted });
        }
    }

    /// Finds a slot of little use for an expert that is copied at once, and is there for whatever runs next.
    /// `None` if it is on its way already, or no such slot is at hand.
    pub fn admit(&mut self, expert: ExpertId, may_evict: impl Fn(ExpertId) -> bool) -> Option<Refill> {
        let block = &self.blocks[expert.block];
        if block.slots[expert.number].is_some() {
            return None;
        }
        let fitting = self.queues.iter().filter(|queue| block.class.fits(queue.class));
        let slots = fitting.flat_map(|queue| &queue.victims).map(|&(_, slot)| slot);
        let usable = slots.filter(|&slot| self.holder(slot).is_none_or(&may_evict));
        let priced = usable.filter_map(|slot| Some((self.eviction_cost(slot)?, slot)));
        let (_, slot) = priced.min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(Refill { expert, slot, evicted: self.set(slot, SlotState::Holds(expert)) })
    }
}

/// An upload that the policy has decided on: an expert that is to be copied into a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refill {
    /// What to copy.
    pub expert: ExpertId,
    /// Where to.
    pub slot: usize,
    /// What was there, which counts as absent already.
    pub evicted: Option<ExpertId>,
}

/// Of the items from `first` on, keeps the `most` that come first in `order`, and sorts them.
fn keep_least<T>(items: &mut Vec<T>, first: usize, most: usize, order: impl Fn(&T, &T) -> Ordering) {
    if most < items.len() - first {
        items[first..].select_nth_unstable_by(most, &order);
        items.truncate(first + most);
    }
    items[first..].sort_unstable_by(order);
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: SlotClass = SlotClass { bank: 0, bytes: 256, is_for_prompts: false };
    const LARGE: SlotClass = SlotClass { bank: 0, bytes: 512, is_for_prompts: false };

    fn start(policy: &mut ExpertPolicy) -> Vec<Refill> {
        let mut refills = Vec::new();
        policy.refills([usize::MAX; 2], &mut refills);
        refills
    }

    fn settle(policy: &mut ExpertPolicy) -> usize {
        let refills = start(policy);
        refills.iter().for_each(|refill| _ = policy.arrived(refill.slot));
        refills.len()
    }

    /// Each token chooses the same experts of each block.
    fn use_for(policy: &mut ExpertPolicy, tokens: usize, chosen: &[&[usize]]) {
        for _ in 0..tokens {
            for (block, chosen) in chosen.iter().enumerate() {
                policy.observe(block, std::iter::once(chosen.iter().copied()));
            }
            settle(policy);
        }
    }

    fn held(policy: &ExpertPolicy) -> Vec<Vec<usize>> {
        let of_block = |block: usize| {
            let numbers = 0..policy.blocks[block].slots.len();
            numbers.filter(|&number| policy.slot(ExpertId { block, number }).is_some()).collect()
        };
        (0..policy.blocks.len()).map(of_block).collect()
    }

    #[test]
    fn a_block_that_needs_more_takes_the_slots_of_another_if_its_experts_fit_them() {
        let elsewhere = SlotClass { bank: 1, ..SMALL };
        for (second, expected) in [(SMALL, vec![5, 6, 7]), (LARGE, vec![5, 6]), (elsewhere, vec![5, 6])] {
            let mut policy = ExpertPolicy::new(&[(SMALL, 8), (second, 8)], [SMALL, SMALL, second, second]);
            settle(&mut policy);
            assert_eq!(held(&policy), [[0, 1], [0, 1]]);
            use_for(&mut policy, 4, &[&[3], &[5, 6, 7]]);
            assert!(held(&policy)[0].contains(&3));
            assert_eq!(held(&policy)[1], expected, "{second:?}");
        }
        let mut policy = ExpertPolicy::new(&[(SMALL, 8), (LARGE, 8)], [SMALL, SMALL, LARGE, LARGE]);
        use_for(&mut policy, 4, &[&[5, 6, 7], &[3]]);
        assert_eq!(held(&policy), [vec![5, 6, 7], vec![3]]);
    }

    #[test]
    fn a_slot_on_its_way_serves_neither_expert_and_a_lent_one_is_refilled_when_it_returns() {
        let mut policy = ExpertPolicy::new(&[(SMALL, 4)], [SMALL; 2]);
        settle(&mut policy);
        policy.observe(0, std::iter::once([0, 3].into_iter()));
        let [one, three] = [1, 3].map(|number| ExpertId { block: 0, number });
        assert_eq!(start(&mut policy), [Refill { expert: three, slot: 1, evicted: Some(one) }]);
        assert_eq!((held(&policy), start(&mut policy), policy.admit(three, |_| true)), (vec![vec![0]], vec![], None));
        assert_eq!((policy.arrived(1), policy.lend(1), settle(&mut policy)), (three, Some(three), 0));
        policy.regain(1);
        assert_eq!((settle(&mut policy), held(&policy)), (1, vec![vec![0, 3]]));
    }

    #[test]
    fn after_a_prompt_the_most_used_experts_go_where_the_next_prompt_leaves_them() {
        let borrowed = SlotClass { is_for_prompts: true, ..SMALL };
        let mut policy = ExpertPolicy::new(&[(SMALL, 4)], [SMALL, borrowed]);
        settle(&mut policy);
        use_for(&mut policy, 10, &[&[0, 1]]);
        use_for(&mut policy, 50, &[&[1]]);
        assert_eq!(policy.lend(1), Some(ExpertId { block: 0, number: 1 }));
        policy.regain(1);
        use_for(&mut policy, 2, &[&[1]]);
        assert_eq!((held(&policy), policy.lend(1)), (vec![vec![0, 1]], Some(ExpertId { block: 0, number: 0 })));
    }

    #[test]
    fn free_slots_are_filled_while_exchanges_must_wait() {
        let (mut policy, mut refills) = (ExpertPolicy::new(&[(SMALL, 8)], [SMALL; 3]), Vec::new());
        policy.refills([8, 0], &mut refills);
        assert_eq!(Vec::from_iter(refills.iter().map(|refill| policy.arrived(refill.slot).number)), [0, 1, 2]);
        policy.observe(0, std::iter::once([5, 6, 7].into_iter()));
        policy.refills([8, 2], &mut refills);
        assert_eq!(refills.len(), 2);
    }

    #[test]
    fn a_burst_does_not_evict_old_favourites_but_a_lasting_change_does() {
        let mut policy = ExpertPolicy::new(&[(SMALL, 8)], [SMALL; 2]);
        use_for(&mut policy, 1000, &[&[4, 5]]);
        use_for(&mut policy, 20, &[&[6, 7]]);
        assert_eq!(held(&policy), [[4, 5]]);
        use_for(&mut policy, 300, &[&[6, 7]]);
        assert_eq!(held(&policy), [[6, 7]]);
    }

    #[test]
    fn equally_popular_experts_are_not_exchanged() {
        let mut policy = ExpertPolicy::new(&[(SMALL, 8)], [SMALL; 2]);
        policy.remember(0, &[0.125; 8]);
        settle(&mut policy);
        for token in 0..1000 {
            policy.observe(0, std::iter::once([token % 8].into_iter()));
            assert_eq!(settle(&mut policy), 0);
        }
    }

    #[test]
    fn a_prompt_counts_as_its_tokens_would_one_by_one() {
        let rows: Vec<[usize; 2]> = (0..300).map(|row| [row % 3, 3 + row / 100]).collect();
        let [mut whole, mut single] = [(); 2].map(|()| ExpertPolicy::new(&[(SMALL, 6)], []));
        whole.observe(0, rows.iter().map(|row| row.iter().copied()));
        rows.iter().for_each(|row| single.observe(0, std::iter::once(row.iter().copied())));
        for expert in (0..6).map(|number| ExpertId { block: 0, number }) {
            assert!((whole.rate(expert) - single.rate(expert)).abs() < 1e-4);
        }
    }
}
