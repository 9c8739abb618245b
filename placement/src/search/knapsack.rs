//! A knapsack solver that chooses which blocks of a chain go to a device with limited memory.
//!
//! Each change of device along the chain costs time.

/// One block of the chain, with the time that it saves on the device and the memory that it takes there.
pub(super) struct KnapsackItem {
    /// The time that the device saves on it, which may be negative.
    pub gain_s: f64,
    /// What it takes there, apart from scratch.
    pub bytes: u64,
    /// Blocks of one kind share their scratch. Below [`KINDS`].
    pub kind: usize,
}

const KINDS: usize = 5;

/// Scratch depends a little on which blocks are neighbours. So a choice that overruns the budget by no more than one part
/// in this many is tried with a block moved, unless the next best gains nearly as much.
const NEAR_MISS: u64 = 8;
const NEARLY: f64 = 0.97;
const MOST_MOVES: usize = 24;

/// A longer Pareto front is thinned out, which keeps the search linear in the number of blocks.
const MOST_POINTS: usize = 256;

/// One choice among the blocks so far, as a point of memory against time saved.
#[derive(Clone, Copy)]
struct ParetoPoint {
    bytes: u64,
    gain_s: f64,
    /// The last block taken, as an index into [`Knapsack::taken`].
    last: Option<usize>,
}

/// The solved knapsack: for each set of kinds, the Pareto front of choices in memory and time.
pub(super) struct Knapsack<'a> {
    items: &'a [KnapsackItem],
    visit_s: f64,
    budget_bytes: u64,
    /// In order of memory, and so of gain.
    fronts: Vec<Vec<ParetoPoint>>,
    /// A block, and the one taken before it.
    taken: Vec<(usize, Option<usize>)>,
}

/// Keeps the Pareto front: the choices that no other beats in both memory and time.
fn keep_unbeaten(points: &mut Vec<ParetoPoint>) {
    points.sort_by(|a, b| a.bytes.cmp(&b.bytes).then(b.gain_s.total_cmp(&a.gain_s)));
    let mut kept: usize = 0;
    for index in 0..points.len() {
        let point = points[index];
        let best = kept.checked_sub(1).map_or(f64::NEG_INFINITY, |last| points[last].gain_s);
        // Equal blocks in another order differ by rounding alone.
        if point.gain_s - 1e-4 * point.gain_s.abs() > best {
            points[kept] = point;
            kept += 1;
        }
    }
    points.truncate(kept);
    if points.len() > MOST_POINTS {
        thin_out(points);
    }
}

/// Drops every other choice, unless it lies above the line between its neighbours. The best for any price of memory stay.
fn thin_out(points: &mut Vec<ParetoPoint>) {
    let stands_out = |[before, own, after]: [ParetoPoint; 3]| {
        let along = (own.bytes - before.bytes) as f64 / (after.bytes - before.bytes) as f64;
        own.gain_s - before.gain_s > 1.001 * along * (after.gain_s - before.gain_s)
    };
    let stays = |&index: &usize| match points[index.saturating_sub(1)..] {
        [before, own, after, ..] if index % 2 == 1 => stands_out([before, own, after]),
        _ => true,
    };
    *points = (0..points.len()).filter(stays).map(|index| points[index]).collect();
}

impl<'a> Knapsack<'a> {
    /// Each unbroken run of blocks on the device costs `visit_s`.
    pub fn new(items: &'a [KnapsackItem], visit_s: f64, budget_bytes: u64) -> Self {
        // By set of kinds, for a last block on the host, and for one on the device.
        let [mut on_host, mut on_device] = [(); 2].map(|()| vec![Vec::<ParetoPoint>::new(); 1 << KINDS]);
        on_host[0].push(ParetoPoint { bytes: 0, gain_s: 0.0, last: None });
        let mut taken = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let mut with_item = vec![Vec::new(); 1 << KINDS];
            for (kinds, (host, device)) in on_host.iter_mut().zip(&on_device).enumerate() {
                let before = host.iter().map(|point| (point, visit_s)).chain(device.iter().map(|point| (point, 0.0)));
                let grown = before.map(|(point, price)| ParetoPoint {
                    bytes: point.bytes.saturating_add(item.bytes),
                    gain_s: point.gain_s + item.gain_s - price,
                    last: point.last,
                });
                with_item[kinds | 1 << item.kind].extend(grown.filter(|point| point.bytes <= budget_bytes));
                host.extend(device);
                keep_unbeaten(host);
            }
            with_item.iter_mut().for_each(keep_unbeaten);
            for point in with_item.iter_mut().flatten() {
                taken.push((index, point.last.replace(taken.len())));
            }
            on_device = with_item;
        }
        for (host, device) in on_host.iter_mut().zip(on_device) {
            host.extend(device);
            keep_unbeaten(host);
        }
        Knapsack { items, visit_s, budget_bytes, fronts: on_host, taken }
    }

    /// The choices that have an equally large block in the place of one of `blocks`, with their gains.
    fn moves<'b>(&'b self, blocks: &'b [usize]) -> impl Iterator<Item = (f64, Vec<usize>)> + 'b {
        let free = (0..self.items.len()).filter(|block| !blocks.contains(block));
        let swaps = free.flat_map(|to| blocks.iter().map(move |&from| (from, to)));
        swaps.filter(|&(from, to)| self.items[from].bytes == self.items[to].bytes).map(|(from, to)| {
            let mut moved: Vec<usize> = blocks.iter().map(|&block| if block == from { to } else { block }).collect();
            moved.sort();
            let visits = moved.chunk_by(|a, b| a + 1 == *b).count() as f64;
            (moved.iter().map(|&block| self.items[block].gain_s).sum::<f64>() - visits * self.visit_s, moved)
        })
    }

    /// The best choice that fits, if it gains anything. `excess` gives the bytes by which a choice really overruns.
    pub fn best(mut self, mut excess: impl FnMut(&[usize]) -> u64) -> Option<Vec<usize>> {
        let gain = |front: &Vec<ParetoPoint>| front.last().map_or(0.0, |point| point.gain_s);
        let mut near_misses = Vec::new();
        let fitting = loop {
            let front = self.fronts.iter_mut().max_by(|a, b| gain(a).total_cmp(&gain(b)))?;
            let Some(point) = front.pop().filter(|point| point.gain_s > 0.0) else { break None };
            let links = std::iter::successors(point.last, |&link| self.taken[link].1);
            let blocks: Vec<usize> = links.map(|link| self.taken[link].0).collect();
            let over = excess(&blocks);
            if over == 0 {
                break Some((point.gain_s, blocks));
            }
            // The others of these kinds need about the same scratch.
            front.retain(|other| other.bytes.saturating_add(over) <= point.bytes);
            if over <= self.budget_bytes / NEAR_MISS {
                near_misses.push((point.gain_s, blocks));
            }
        };
        let to_beat = fitting.as_ref().map_or(0.0, |(gain_s, _)| gain_s / NEARLY);
        let promising = near_misses.iter().rev().filter(|(gain_s, _)| *gain_s > to_beat);
        let mut moves: Vec<_> = promising.flat_map(|(_, blocks)| self.moves(blocks)).take(MOST_MOVES).collect();
        moves.sort_by(|a, b| b.0.total_cmp(&a.0));
        let moved = moves.into_iter().find(|(gain_s, blocks)| *gain_s > to_beat && excess(blocks) == 0);
        moved.or(fitting).map(|(_, blocks)| blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Layers of two blocks, with room for a quarter of the second kind beside all of the first, which gains more.
    #[test]
    fn a_long_chain_takes_memory_in_proportion_and_loses_next_to_nothing() {
        let links = [100, 1000].map(|layers| {
            let layer = |_| {
                [KnapsackItem { gain_s: 3.0, bytes: 70, kind: 0 }, KnapsackItem { gain_s: 5.0, bytes: 1010, kind: 1 }]
            };
            let items: Vec<KnapsackItem> = (0..layers).flat_map(layer).collect();
            let knapsack = Knapsack::new(&items, 0.0, layers * 70 + layers / 4 * 1010);
            let links = knapsack.taken.len();
            let gain_s: f64 = knapsack.best(|_| 0).unwrap().into_iter().map(|block| items[block].gain_s).sum();
            assert!(gain_s >= 0.99 * 4.25 * layers as f64, "{gain_s} s of {layers} layers");
            links as f64 / items.len() as f64
        });
        assert!(links.iter().all(|&each| each < 3.0 * MOST_POINTS as f64), "{links:?} for each block");
    }
}
