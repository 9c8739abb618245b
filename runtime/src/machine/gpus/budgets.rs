//! The VRAM budget of each GPU in use: what was asked for or a default, cut to what is free.

use offload_backends::gpu::{AdapterKind, Card};

/// The budget of a card whose API does not tell its memory.
const UNKNOWN_MEMORY_BYTES: u64 = 2 << 30;

/// The most that a card can give, if that is known.
fn limit(card: &Card) -> Option<u64> {
    let own_bytes = card.adapter.total_bytes.filter(|_| card.adapter.kind == AdapterKind::Discrete);
    card.free_bytes.or(own_bytes)
}

/// The default for one of `cards`. Those without memory of their own share a part of `host_bytes`.
fn default_budget(card: &Card, cards: &[&Card], host_bytes: u64) -> u64 {
    let openings = cards.iter().filter(|other| other.adapter.is_same_card(&card.adapter)).count() as u64;
    if card.adapter.kind == AdapterKind::Discrete {
        let likely_free = card.free_bytes.or(card.adapter.total_bytes.map(|total| total / 4 * 3));
        return likely_free.unwrap_or(UNKNOWN_MEMORY_BYTES) / openings;
    }
    let borrowers = cards.iter().filter(|other| other.adapter.kind != AdapterKind::Discrete).count() as u64;
    // Such a GPU is the machine's main processor.
    let quarters = if card.adapter.has_unified_memory() { 3 } else { 2 };
    let share = host_bytes * quarters / 4 / borrowers;
    card.free_bytes.map_or(share, |free| share.min(free / openings))
}

/// A budget for each of `cards`: what `asked` gives for its position, or else the default.
///
/// A card may be listed several times. Its budgets are then cut in proportion until together they fit.
pub(super) fn budgets(cards: &[&Card], asked: impl Fn(usize) -> Option<u64>, host_bytes: u64) -> Vec<u64> {
    let wanted = |position| asked(position).unwrap_or_else(|| default_budget(cards[position], cards, host_bytes));
    let granted = |position: usize| {
        let openings = (0..cards.len()).filter(|&other| cards[other].adapter.is_same_card(&cards[position].adapter));
        let together: u128 = openings.clone().map(|opening| u128::from(wanted(opening))).sum();
        match openings.filter_map(|opening| limit(cards[opening])).min().map(u128::from) {
            Some(limit) if together > limit => (u128::from(wanted(position)) * limit / together) as u64,
            _ => wanted(position),
        }
    };
    (0..cards.len()).map(granted).collect()
}
