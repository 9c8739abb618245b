//! Chooses which GPUs to use, and which consecutive layers each one gets.

use std::{cmp::Reverse, ops::Range};

use super::{PlacementSearch, largest::largest};
use crate::{DeviceId, Hardware, Label, Tier, UnitKind};

/// Every subset of this many cards is tried, so that a further card never makes a plan worse.
/// Any more join them in order of size.
const CARDS_IN_SUBSETS: usize = 4;

/// The sets of cards that are worth a search, the smallest first. Each has those that the user asked for.
pub(super) fn sets(hardware: &Hardware, pins: &[Option<Label>]) -> Vec<Vec<DeviceId>> {
    let gpu_pins = || pins.iter().flatten().filter(|pin| pin.tier == Tier::Gpu);
    let is_named = |card| gpu_pins().any(|&pin| pin.index.is_some() && hardware.find(pin) == Some(card));
    let (asked, mut others): (Vec<_>, Vec<_>) =
        hardware.of_tier(Tier::Gpu).partition(|&card| hardware[card].required || is_named(card));
    others.sort_by_key(|&card| Reverse(hardware.memory(card).budget_bytes));

    let few = others.len().min(CARDS_IN_SUBSETS);
    let masks = (0..1u64 << few).chain((few + 1..=others.len()).map(|count| (1 << count) - 1));
    let described = |set: &[DeviceId]| set.iter().map(|&card| hardware.accelerator(card)).collect::<Vec<_>>();
    let mut sets: Vec<Vec<DeviceId>> = Vec::new();
    for mask in masks {
        let mut set = asked.clone();
        set.extend((0..others.len()).filter(|index| mask >> index & 1 == 1).map(|index| others[index]));
        set.sort();
        let meets_pins = !set.is_empty() || gpu_pins().next().is_none();
        if meets_pins && sets.iter().all(|earlier| described(earlier) != described(&set)) {
            sets.push(set);
        }
    }
    sets.sort_by_key(Vec::len);
    sets
}

impl PlacementSearch<'_> {
    /// Drops the cards that cannot hold even one dense layer, unless that would drop them all.
    pub(super) fn able_to_hold_a_layer(&self, cards: Vec<DeviceId>) -> Vec<DeviceId> {
        if cards.len() < 2 {
            return cards;
        }
        let dense = [UnitKind::Attention, UnitKind::FeedForward];
        let mut able = cards.clone();
        able.retain(|&card| self.excess_with_whole(card, 0..1, &dense, cards.len()) <= 0.0);
        if able.is_empty() { cards } else { able }
    }

    /// By how much one of `depth` cards would exceed its budget, if it held these kinds of units in these spans.
    fn excess_with_whole(&self, card: DeviceId, spans: Range<usize>, kinds: &[UnitKind], depth: usize) -> f64 {
        let empty = self.all_on_host(depth);
        let run = self.run(card, spans.clone(), &empty);
        let groups = run.groups.iter().filter(|group| spans.contains(&group.span) && kinds.contains(&group.kind));
        self.excess(&run.with(&empty, groups), &run)
    }

    /// Candidate ways to give each card a range of spans. In proportion to the budgets, every card caches the same
    /// share of its experts. Where the cards hold everything, filling them from either end also lets a fast one do the
    /// most.
    pub(super) fn layer_ranges(&self, cards: &[DeviceId]) -> Vec<Vec<Range<usize>>> {
        let spans = self.groups.iter().map(|group| group.span + 1).fold(1, usize::max);
        if cards.len() < 2 {
            return vec![vec![0..spans; cards.len()]];
        }
        if let Some(runs) = self.runs_as_pinned(cards, spans) {
            return vec![runs];
        }
        let (bare, mut span_bytes) = (self.unchecked_plan(&self.all_on_host(0)), vec![0.0; spans]);
        for group in self.groups.iter().filter(|group| group.kind != UnitKind::Embedding) {
            span_bytes[group.span] += self.bytes_of(&group.nodes, &bare) as f64;
        }
        let budgets: Vec<f64> = cards.iter().map(|&card| self.hardware.memory(card).budget_bytes as f64).collect();
        let (all_bytes, all_budgets) = (span_bytes.iter().sum::<f64>(), budgets.iter().sum::<f64>());

        let mut ways = vec![in_turn(cards.len(), spans, |card, start| {
            let due = all_bytes * budgets[..=card].iter().sum::<f64>() / all_budgets;
            let middle = |span: usize| span_bytes[..span].iter().sum::<f64>() + span_bytes[span] / 2.0;
            (start..spans).take_while(|&span| middle(span) <= due).count()
        })];
        if all_bytes <= all_budgets {
            let kinds = [UnitKind::Attention, UnitKind::FeedForward, UnitKind::Experts, UnitKind::Head];
            let excess = |card, spans| self.excess_with_whole(card, spans, &kinds, cards.len());
            let mirrored = |range: Range<usize>| spans - range.end..spans - range.start;
            let forwards = in_turn(cards.len(), spans, |card, start| {
                largest(spans - start, |count| excess(cards[card], start..start + count))
            });
            let backwards = in_turn(cards.len(), spans, |card, start| {
                largest(spans - start, |count| excess(cards[cards.len() - 1 - card], mirrored(start..start + count)))
            });
            for way in [forwards, backwards.into_iter().rev().map(mirrored).collect()] {
                if !ways.contains(&way) {
                    ways.push(way);
                }
            }
        }
        ways
    }

    /// The runs that pins mark out, if they give every layer's attention a card, and each card its turn. A saved plan
    /// does, and its expert caches must stay with their layers when a budget has changed.
    fn runs_as_pinned(&self, cards: &[DeviceId], spans: usize) -> Option<Vec<Range<usize>>> {
        let mut positions = vec![None; spans];
        for group in self.groups.iter().filter(|group| group.kind == UnitKind::Attention) {
            let pin = group.nodes.iter().find_map(|id| self.pins[id.0].filter(|pin| pin.index.is_some()))?;
            positions[group.span] = cards.iter().position(|&card| self.hardware.find(pin) == Some(card));
        }
        let positions: Vec<usize> = positions.into_iter().collect::<Option<_>>()?;
        let start = |card: usize| positions.partition_point(|&position| position < card);
        positions.is_sorted().then(|| (0..cards.len()).map(|card| start(card)..start(card + 1)).collect())
    }
}

/// Gives each card the spans that it `wants` from a start on, but at least one if there are enough.
/// The last card gets the rest.
fn in_turn(cards: usize, spans: usize, wants: impl Fn(usize, usize) -> usize) -> Vec<Range<usize>> {
    let (mut ranges, mut start) = (Vec::new(), 0);
    for card in 0..cards - 1 {
        let most = (spans - start).saturating_sub(cards - 1 - card);
        let end = start + wants(card, start).max(1).min(most);
        ranges.push(start..end);
        start = end;
    }
    ranges.push(start..spans);
    ranges
}
