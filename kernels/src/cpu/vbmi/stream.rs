//! Generated rows: two runs of weights stream from memory, and are unpacked once for up to sixteen rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

use super::{
    array,
    fields::{TwoSpans, own_bytes},
    formats::{GroupFormat, record_of},
    tile::{Weights, add_groups},
};
use crate::{
    Phase,
    cpu::{
        Kernel, Panel, Strip,
        encoding::Encoding,
        isa::{Features, compiled_for, with_permutes},
        multiply::Product,
        simd::{LANES, Line, Permutes},
        unpack::{Padding, SPAN, with_format},
    },
};

pub(crate) static KERNEL: Kernel = Kernel {
    name: "vbmi-stream",
    features: &[Features::Vbmi, Features::VbmiAndBf16],
    phases: &[Phase::Decode],
    encoding: |format| record_of(format).map(Encoding::RecordsInLanes),
    multiply: |products, out, panel| {
        with_format!(groups products[0].weight.format(), F => {
            with_permutes!(products[0].input.isa, s => multiply::<_, F>(s, products, out, panel))
        })
    },
};

/// Rows of activations that meet one unpacking.
const MOST_ROWS: usize = 16;
/// Rows of each run that meet a chunk of the activations while it is in the first-level cache, and whose lanes are then
/// summed together.
const BLOCK: usize = LANES / 2;
/// The most bytes of activations that stay in that cache beside the weights that are on their way.
const CACHED_BYTES: usize = 28 << 10;
/// More than that are cut into chunks of this size.
const CHUNK_BYTES: usize = 14 << 10;

/// The sums of a block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sums {
    /// For each row that is under way, each input and each run.
    open: [[Line; 2]; BLOCK * MOST_ROWS],
    /// For each input and each row: the lanes of [`TwoSpans`], with one run's in each span's place.
    folded: [[Line; BLOCK]; MOST_ROWS],
}

/// Some rows of a strip, which are read in order.
#[derive(Clone, Copy)]
struct Run<'a> {
    product: &'a Product<'a>,
    /// Which of the outputs is its.
    out: usize,
    first: usize,
}

/// Multiplies by two equally shaped strips, or by the two halves of one.
fn multiply<S: Permutes, F: GroupFormat>(s: S, products: &[Product<'_>], out: &mut [&mut [Strip]], panel: &mut Panel) {
    let product = &products[0];
    let (first, half) = (Run { product, out: 0, first: 0 }, product.height().div_ceil(LANES) * BLOCK);
    let (runs, length) = match products.get(1) {
        Some(product) => ([first, Run { product, out: 1, first: 0 }], product.height()),
        None => ([first, Run { first: half, ..first }], half),
    };
    let lines_of = product.input.viewer(Encoding::RecordsInLanes(F::RECORD));
    let sums: &mut Sums = &mut cast_slice_mut(&mut panel.0[..size_of::<Sums>() / size_of::<Line>()])[0];
    for (turn, rows) in product.rows.chunks(MOST_ROWS).enumerate() {
        let mut inputs = [&[][..]; MOST_ROWS];
        for (input, &row) in inputs.iter_mut().zip(rows) {
            *input = lines_of(row);
        }
        compiled_for!(s, {
            let (inputs, mut padding) =
                (&inputs[..rows.len()], [[Padding::new(), Padding::new()], [Padding::new(), Padding::new()]]);
            let walk = Walk::new::<S, F>(product, inputs.len());
            for first in (0..length).step_by(BLOCK) {
                multiply_block::<S, F>(s, runs, first..length.min(first + BLOCK), inputs, &walk, sums, &mut padding);
                for (input, folded) in sums.folded[..rows.len()].iter().enumerate() {
                    let totals: [[f32; BLOCK]; 2] = cast(s.to_array(sum_spans(s, folded)));
                    for (run, totals) in runs.iter().zip(totals) {
                        out[run.out][turn * MOST_ROWS + input].0[run.first + first..][..BLOCK].copy_from_slice(&totals);
                    }
                }
            }
        });
    }
}

/// Fills the folded sums.
#[inline(always)]
fn multiply_block<S: Permutes, F: GroupFormat>(
    s: S,
    runs: [Run<'_>; 2],
    block: Range<usize>,
    inputs: &[&[Line]],
    walk: &Walk,
    sums: &mut Sums,
    padding: &mut [[Padding; 2]; 2],
) {
    let (spans, words) = (runs[0].product.weight.columns().div_ceil(SPAN), F::RECORD.words());
    assert!(inputs.iter().all(|input| input.len() == spans.div_ceil(2) * words));
    for chunk in 0..walk.chunks {
        let (pairs, is_last) = (walk.pairs(chunk), chunk + 1 == walk.chunks);
        for row in block.clone() {
            let first_open = if walk.chunks == 1 { 0 } else { row % BLOCK * inputs.len() };
            let open = &mut sums.open[first_open..][..inputs.len()];
            let rows = array!(run in 0..2 => runs[run].product.bytes_from(runs[run].first + row));
            let (offset, extra) = walk.ahead(&block, row, chunk);
            let mut ahead = array!(run in 0..2 => runs[run].product.address_to_fetch(runs[run].first, offset));
            if chunk == 0 {
                open.fill(Zeroable::zeroed());
            }
            for pair in pairs.clone() {
                let weights = array!(run in 0..2 => {
                    fetch(s, &mut ahead[run], 2 * F::SPAN_BYTES);
                    let [first, second] = &mut padding[run];
                    F::unpack(s, TwoSpans::new([span::<F>(rows[run], 2 * pair, first), span::<F>(rows[run], 2 * pair + 1, second)]))
                });
                for (input, open) in inputs.iter().zip(&mut *open) {
                    // SAFETY: every input has records for each pair, as checked above.
                    add::<S, F, 2>(s, &weights, unsafe { input.get_unchecked(pair * words..(pair + 1) * words) }, open);
                }
            }
            if is_last {
                for (open, folded) in open.iter().zip(&mut sums.folded) {
                    let both = array!(run in 0..2 => s.as_bytes(s.floats(open[run].0)));
                    folded[row % BLOCK].0 = s.to_array(s.as_floats(add_interleaved(s, 8, both[0], both[1])));
                }
            }
            if is_last && spans % 2 == 1 {
                // The last spans of the two runs share a vector, as their sums now do.
                let [first, second] = &mut padding[0];
                let last = [span::<F>(rows[0], spans - 1, first), span::<F>(rows[1], spans - 1, second)];
                fetch(s, &mut ahead[0], F::SPAN_BYTES);
                fetch(s, &mut ahead[1], F::SPAN_BYTES);
                let weights = [F::unpack(s, TwoSpans::new(last))];
                for (input, folded) in inputs.iter().zip(&mut sums.folded) {
                    let sums = std::array::from_mut(&mut folded[row % BLOCK]);
                    add::<S, F, 1>(s, &weights, &input[spans / 2 * words..][..words], sums);
                }
            }
            for ahead in &mut ahead {
                fetch(s, ahead, extra);
            }
        }
    }
}

/// The order in which a block's weights are read: a chunk of every row, and then the next chunk.
struct Walk {
    row_bytes: usize,
    pair_bytes: usize,
    /// Pairs of spans in a row.
    pairs: usize,
    chunks: usize,
    /// Pairs in each chunk but the last.
    chunk_pairs: usize,
    /// How far ahead weights are fetched: in bytes if there is one chunk, and otherwise in rows.
    distance: usize,
}

impl Walk {
    #[inline(always)]
    fn new<S: Permutes, F: GroupFormat>(product: &Product<'_>, inputs: usize) -> Walk {
        let (row_bytes, pair_bytes, distance) = (product.weight.row_bytes(), 2 * F::SPAN_BYTES, S::PREFETCH_BYTES);
        let pairs = product.weight.columns().div_ceil(SPAN) / 2;
        let input_bytes = inputs * F::RECORD.words() * size_of::<Line>();
        if pairs * input_bytes <= CACHED_BYTES {
            return Walk { row_bytes, pair_bytes, pairs, chunks: 1, chunk_pairs: pairs, distance };
        }
        let chunk_pairs = pairs.div_ceil(pairs.div_ceil(CHUNK_BYTES / input_bytes));
        let distance = distance.div_ceil(chunk_pairs * pair_bytes).min(BLOCK);
        Walk { row_bytes, pair_bytes, pairs, chunks: pairs.div_ceil(chunk_pairs), chunk_pairs, distance }
    }

    #[inline(always)]
    fn pairs(&self, chunk: usize) -> Range<usize> {
        chunk * self.chunk_pairs..self.pairs.min((chunk + 1) * self.chunk_pairs)
    }

    /// The offset in a run of what to fetch during this chunk of this row, and how many bytes more than it reads.
    #[inline(always)]
    fn ahead(&self, block: &Range<usize>, row: usize, chunk: usize) -> (usize, usize) {
        if self.chunks == 1 {
            return (row * self.row_bytes + self.distance, 0);
        }
        let (later_row, later_chunk) = match row + self.distance {
            later if later < block.end => (later, chunk),
            later if chunk + 1 < self.chunks => (later - block.len(), chunk + 1),
            later => (later, 0),
        };
        // A chunk need not start on a cache line, so it may touch one more than its size fills.
        let extra = self.bytes(later_chunk).saturating_sub(self.bytes(chunk)) + 1;
        (later_row * self.row_bytes + self.pairs(later_chunk).start * self.pair_bytes, extra)
    }

    #[inline(always)]
    fn bytes(&self, chunk: usize) -> usize {
        let start = self.pairs(chunk).start * self.pair_bytes;
        if chunk + 1 == self.chunks { self.row_bytes - start } else { self.chunk_pairs * self.pair_bytes }
    }
}

/// Fetches `count` bytes, and moves on past them. Leaving out some lines would halve the speed.
#[inline(always)]
fn fetch<S: Permutes>(s: S, next: &mut *const u8, count: usize) {
    for line in 0..count.div_ceil(size_of::<Line>()) {
        s.prefetch(next.wrapping_add(line * size_of::<Line>()));
    }
    *next = next.wrapping_add(count);
}

/// A row's last span may run on into the next row, where the activations are zero, or past the matrix's end.
#[inline(always)]
fn span<'a, F: GroupFormat>(row: &'a [u8], index: usize, padding: &'a mut Padding) -> &'a [u8] {
    let bytes = &row[index * F::SPAN_BYTES..];
    if const { F::FORMAT.block_weights() < SPAN } {
        padding.extend(bytes, F::SPAN_BYTES)
    } else {
        &bytes[..F::SPAN_BYTES]
    }
}

#[inline(always)]
fn add<S: Permutes, F: GroupFormat, const SETS: usize>(
    s: S,
    weights: &[Weights<S>; SETS],
    records: &[Line],
    sums: &mut [Line; SETS],
) {
    let mut totals = [[s.zeros(); SETS]];
    for set in 0..SETS {
        totals[0][set] = s.floats(sums[set].0);
    }
    add_groups(
        s,
        F::RECORD,
        #[inline(always)]
        |set, index| weights[set].vector(s, F::RECORD, index),
        #[inline(always)]
        |_, word| s.as_bytes(s.floats(records[word].0)),
        &mut totals,
    );
    for set in 0..SETS {
        sums[set].0 = s.to_array(totals[0][set]);
    }
}

/// The sum of each line's lanes for the first span, and then those for the second.
#[inline(always)]
fn sum_spans<S: Permutes>(s: S, lines: &[Line; BLOCK]) -> S::Floats {
    let ones = array!(line in 0..8 => s.as_bytes(s.floats(lines[line].0)));
    // Each step halves the lanes that belong to a line and span, and so puts two vectors into one.
    let twos = array!(two in 0..4 => add_lanes(s, [ones[2 * two], ones[2 * two + 1]], 1, |lane| 2 * lane));
    let fours =
        array!(four in 0..2 => add_lanes(s, [twos[2 * four], twos[2 * four + 1]], 2, |lane| lane / 2 * 4 + lane % 2));
    s.as_floats(add_lanes(s, fours, 2, |lane| lane % BLOCK * 4 + lane / BLOCK))
}

/// Each lane takes one of the 32 of two `vectors`, and adds the one that lies `apart` after that.
#[inline(always)]
fn add_lanes<S: Permutes>(s: S, vectors: [S::Bytes; 2], apart: usize, source: impl Fn(usize) -> usize) -> S::Bytes {
    let [first, second] = array!(which in 0..2 => {
        let mut indices = [0; LANES];
        for lane in 0..LANES {
            indices[lane] = own_bytes(source(lane) + which * apart);
        }
        s.as_floats(s.permute_two(vectors, s.words(indices)))
    });
    s.as_bytes(s.add(first, second))
}

#[inline(always)]
fn add_interleaved<S: Permutes>(s: S, width: usize, a: S::Bytes, b: S::Bytes) -> S::Bytes {
    let [low, high] = s.interleave(width, a, b);
    s.as_bytes(s.add(s.as_floats(low), s.as_floats(high)))
}
