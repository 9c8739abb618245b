//! Generated rows: two runs of weights stream from memory, and are unpacked once for up to sixteen rows.

use bytemuck::{cast, cast_slice_mut};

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
        gemv::prefetch_after,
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
/// Rows of each run whose lanes are summed together. Summing one at a time would stall each row's end.
const BLOCK: usize = LANES / 2;

/// The sums for one row of activations.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Sums {
    /// For the row in hand of each run.
    open: [Line; 2],
    /// For each row of the block: the lanes of [`TwoSpans`], with one run's in each span's place.
    folded: [Line; BLOCK],
}

/// Multiplies by two equally shaped strips, or by the two halves of one.
fn multiply<S: Permutes, F: GroupFormat>(s: S, products: &[Product<'_>], out: &mut [&mut [Strip]], panel: &mut Panel) {
    let product = &products[0];
    // The second run's strip and its first row there, and the rows in a run.
    let (other, other_first, length) = match products.len() {
        1 => (0, product.height().div_ceil(2 * BLOCK) * BLOCK, product.height().div_ceil(2 * BLOCK) * BLOCK),
        _ => (1, 0, product.height()),
    };
    let lines_of = product.input.viewer(Encoding::RecordsInLanes(F::RECORD));
    let sums: &mut [Sums] = cast_slice_mut(&mut panel.0[..MOST_ROWS * size_of::<Sums>() / size_of::<Line>()]);
    compiled_for!(s, {
        let mut padding = [[Padding::new(), Padding::new()], [Padding::new(), Padding::new()]];
        for (chunk, rows) in product.rows.chunks(MOST_ROWS).enumerate() {
            let mut inputs = [&[][..]; MOST_ROWS];
            for (input, &row) in inputs.iter_mut().zip(rows) {
                *input = lines_of(row);
            }
            let (inputs, sums) = (&inputs[..rows.len()], &mut sums[..rows.len()]);
            for first in (0..length).step_by(BLOCK) {
                for row in first..length.min(first + BLOCK) {
                    let runs = [product.bytes_from(row), products[other].bytes_from(other_first + row)];
                    multiply_row::<S, F>(s, runs, product.weight.columns(), inputs, sums, row % BLOCK, &mut padding);
                }
                for (index, sums) in sums.iter().enumerate() {
                    let totals: [[f32; BLOCK]; 2] = cast(s.to_array(sum_spans(s, &sums.folded)));
                    let row = chunk * MOST_ROWS + index;
                    out[0][row].0[first..][..BLOCK].copy_from_slice(&totals[0]);
                    out[other][row].0[other_first + first..][..BLOCK].copy_from_slice(&totals[1]);
                }
            }
        }
    });
}

/// Multiplies the first row of each run by the `inputs`, into their folded sums at `place`.
#[inline(always)]
fn multiply_row<S: Permutes, F: GroupFormat>(
    s: S,
    runs: [&[u8]; 2],
    columns: usize,
    inputs: &[&[Line]],
    sums: &mut [Sums],
    place: usize,
    padding: &mut [[Padding; 2]; 2],
) {
    let (spans, words) = (columns.div_ceil(SPAN), F::RECORD.words());
    for pair in 0..spans / 2 {
        let weights = array!(run in 0..2 => {
            let [first, second] = &mut padding[run];
            let spans = [span::<F>(runs[run], 2 * pair, first), span::<F>(runs[run], 2 * pair + 1, second)];
            prefetch_after(s, spans[0].as_ptr(), 2 * F::SPAN_BYTES);
            F::unpack(s, TwoSpans::new(spans))
        });
        for (input, sums) in inputs.iter().zip(&mut *sums) {
            let mut totals = [s.floats(sums.open[0].0), s.floats(sums.open[1].0)];
            if pair == 0 {
                totals = [s.zeros(); 2];
            }
            let totals = add::<S, F, 2>(s, &weights, &input[pair * words..][..words], totals);
            sums.open = [Line(s.to_array(totals[0])), Line(s.to_array(totals[1]))];
        }
    }
    for sums in &mut *sums {
        let [a, b] = [s.as_bytes(s.floats(sums.open[0].0)), s.as_bytes(s.floats(sums.open[1].0))];
        let folded = s.as_floats(add_interleaved(s, 8, a, b));
        sums.folded[place].0 = s.to_array(if spans < 2 { s.zeros() } else { folded });
    }
    if spans % 2 == 1 {
        // The last spans of the two runs share a vector, as their sums now do.
        let [first, second] = &mut padding[0];
        let last = [span::<F>(runs[0], spans - 1, first), span::<F>(runs[1], spans - 1, second)];
        prefetch_after(s, last[0].as_ptr(), F::SPAN_BYTES);
        prefetch_after(s, last[1].as_ptr(), F::SPAN_BYTES);
        let weights = [F::unpack(s, TwoSpans::new(last))];
        for (input, sums) in inputs.iter().zip(sums) {
            let totals = [s.floats(sums.folded[place].0)];
            let totals = add::<S, F, 1>(s, &weights, &input[spans / 2 * words..][..words], totals);
            sums.folded[place].0 = s.to_array(totals[0]);
        }
    }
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
fn add<S: Permutes, F: GroupFormat, const VECTORS: usize>(
    s: S,
    weights: &[Weights<S>; VECTORS],
    records: &[Line],
    totals: [S::Floats; VECTORS],
) -> [S::Floats; VECTORS] {
    let mut totals = [totals];
    add_groups(
        s,
        F::RECORD,
        #[inline(always)]
        |set, index| weights[set].vector(s, F::RECORD, index),
        #[inline(always)]
        |_, word| s.as_bytes(s.floats(records[word].0)),
        &mut totals,
    );
    totals[0]
}

/// The sum of each line's lanes for the first span, and then those for the second.
#[inline(always)]
fn sum_spans<S: Permutes>(s: S, lines: &[Line; BLOCK]) -> S::Floats {
    // Each step halves the lanes that belong to a line and span, and so puts two vectors into one.
    let ones = array!(line in 0..8 => s.as_bytes(s.floats(lines[line].0)));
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
