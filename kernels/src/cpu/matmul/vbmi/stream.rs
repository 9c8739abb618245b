//! The VBMI decode kernel (GEMV). Two runs of weights stream from memory, and are unpacked once for up to sixteen rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

use super::{
    array,
    fields::{TwoSpans, own_bytes},
    formats::{GroupFormat, record_of},
    read_order::ReadOrder,
    tile::{LaneWeights, add_groups},
};
use crate::{
    Phase,
    cpu::{
        MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for, with_permutes},
        matmul::{encoding::InputEncoding, multiply::StripProduct},
        simd::{LANES, LINE_BYTES, Line, Permutes},
        unpack::{Padding, SPAN, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "vbmi-stream",
    features: &[IsaFeatures::Vbmi, IsaFeatures::VbmiAndBf16],
    phases: &[Phase::Decode],
    encoding: |format| record_of(format).map(InputEncoding::RecordsInLanes),
    multiply: |products, out, panel| {
        with_format!(groups products[0].weight.format(), F => {
            with_permutes!(products[0].input.isa, s => multiply::<_, F>(s, products, out, panel))
        })
    },
};

/// Rows of activations that share one unpacking of the weights.
const MAX_ROWS: usize = 16;
/// Rows of each run that meet a chunk of the activations while it is in the first-level cache, and whose lanes are then
/// summed together.
const BLOCK: usize = LANES / 2;

/// The partial sums of a block of rows of weights, with every row of activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BlockSums {
    /// For each row that is under way, each input and each run. A row leaves its own at zero.
    open: [[Line; 2]; BLOCK * MAX_ROWS],
    /// For each input and each row: the lanes of [`TwoSpans`], with one run's in each span's place.
    folded: [[Line; BLOCK]; MAX_ROWS],
}

/// Consecutive rows of a strip of weights, which are one run of memory.
#[derive(Clone, Copy)]
struct WeightRows<'a> {
    /// The matrix from the strip's first row on.
    bytes: &'a [u8],
    /// The offset in those at which it ends.
    end: usize,
    /// Where the same run of the next strip starts, less `end`.
    next: *const u8,
    /// The index of its strip among the outputs.
    out: usize,
    /// Its first row in the strip.
    first: usize,
}

/// Multiplies by two equally shaped strips, or by the two halves of one.
fn multiply<S: Permutes, F: GroupFormat>(
    s: S,
    products: &[StripProduct<'_>],
    out: &mut [&mut [Strip]],
    panel: &mut Panel,
) {
    let (product, row_bytes) = (&products[0], products[0].weight.row_bytes());
    let length = match (products.len(), product.height()) {
        (2, height) => height,
        (_, ..=BLOCK) => BLOCK / 2,
        (_, height) => height.div_ceil(2).next_multiple_of(BLOCK),
    };
    let run = |out: usize, first: usize| {
        let end = (first + length) * row_bytes;
        let next = products[out].after(product.height()).wrapping_add(first * row_bytes).wrapping_sub(end);
        WeightRows { bytes: products[out].bytes_from(0), end, next, out, first }
    };
    let runs = [run(0, 0), if products.len() == 2 { run(1, 0) } else { run(0, length) }];
    let columns = product.weight.columns();
    let lines_of = product.input.row_reader(InputEncoding::RecordsInLanes(F::RECORD));
    let sums: &mut BlockSums = &mut cast_slice_mut(&mut panel.0[..size_of::<BlockSums>() / LINE_BYTES])[0];
    for (chunk_index, rows) in product.rows.chunks(MAX_ROWS).enumerate() {
        let mut inputs = [&[][..]; MAX_ROWS];
        for (input, &row) in inputs.iter_mut().zip(rows) {
            *input = lines_of(row);
        }
        let input_bytes = rows.len() * F::RECORD.words() * LINE_BYTES;
        let order = ReadOrder::new(row_bytes, 2 * F::SPAN_BYTES, columns / (2 * SPAN), input_bytes, S::PREFETCH_BYTES);
        let stream =
            GemvOperands { runs, row_bytes, height: product.height(), columns, inputs: &inputs[..rows.len()], order };
        if rows.len() == 1 && order.chunks == 1 {
            stream.multiply::<S, F, true>(s, length, sums, out, chunk_index * MAX_ROWS);
        } else {
            stream.multiply::<S, F, false>(s, length, sums, out, chunk_index * MAX_ROWS);
        }
    }
}

/// Two runs of weights, and the rows of activations to multiply them by.
#[derive(Clone, Copy)]
struct GemvOperands<'a> {
    runs: [WeightRows<'a>; 2],
    row_bytes: usize,
    /// The rows in a strip. A run's rows past those repeat the last.
    height: usize,
    columns: usize,
    inputs: &'a [&'a [Line]],
    order: ReadOrder,
}

impl GemvOperands<'_> {
    /// Multiplies `length` rows of each run, into the outputs from `first_input` on.
    ///
    /// A `SINGLE` input in one chunk is the usual case. It needs no loops over either, and keeps its sums in registers.
    fn multiply<S: Permutes, F: GroupFormat, const SINGLE: bool>(
        &self,
        s: S,
        length: usize,
        sums: &mut BlockSums,
        out: &mut [&mut [Strip]],
        first_input: usize,
    ) {
        compiled_for!(s, {
            let (mut stream, mut padding) = (*self, [Padding::new(), Padding::new()]);
            if SINGLE {
                (stream.inputs, stream.order.chunks) = (&stream.inputs[..1], 1);
            }
            sums.open[..stream.inputs.len() * if stream.order.chunks == 1 { 1 } else { BLOCK }]
                .fill(Zeroable::zeroed());
            for first in (0..length).step_by(BLOCK) {
                stream.multiply_block::<S, F, SINGLE>(s, first..length.min(first + BLOCK), sums, &mut padding);
                for (input, folded) in sums.folded[..stream.inputs.len()].iter().enumerate() {
                    let totals: [[f32; BLOCK]; 2] = cast(s.to_array(sum_spans(s, folded)));
                    for (run, totals) in stream.runs.iter().zip(totals) {
                        out[run.out][first_input + input].0[run.first + first..][..BLOCK].copy_from_slice(&totals);
                    }
                }
            }
        });
    }

    /// Fills the folded sums.
    #[inline(always)]
    fn multiply_block<S: Permutes, F: GroupFormat, const SINGLE: bool>(
        &self,
        s: S,
        block: Range<usize>,
        sums: &mut BlockSums,
        padding: &mut [Padding; 2],
    ) {
        let GemvOperands { runs, row_bytes, height, columns, inputs, order } = *self;
        let (words, whole_pairs) = (F::RECORD.words(), columns / (2 * SPAN));
        assert!(inputs.iter().all(|input| input.len() >= whole_pairs * words));
        assert!(runs.iter().all(|run| run.bytes.len() >= height * row_bytes));
        assert!(whole_pairs * 2 * F::SPAN_BYTES <= row_bytes);
        let open_stride = if order.chunks == 1 { 0 } else { inputs.len() };
        for chunk in 0..order.chunks {
            let pairs = order.pairs(chunk);
            let (early_rows, aheads) = order.ahead(chunk, block.len());
            for (place, row) in block.clone().enumerate() {
                let mut in_registers = [Zeroable::zeroed()];
                let open =
                    if SINGLE { &mut in_registers } else { &mut sums.open[place * open_stride..][..inputs.len()] };
                let starts = array!(run in 0..2 => (runs[run].first + row).min(height - 1) * row_bytes);
                let ahead = if place < early_rows { aheads[0] } else { aheads[1] };
                let mut fetched = array!(run in 0..2 => {
                    let offset = starts[run].wrapping_add(ahead.offset);
                    if offset < runs[run].end { runs[run].bytes.as_ptr() } else { runs[run].next }.wrapping_add(offset)
                });
                for pair in pairs.clone() {
                    let weights = array!(run in 0..2 => {
                        fetch(s, &mut fetched[run], 2 * F::SPAN_BYTES);
                        let start = starts[run] + pair * 2 * F::SPAN_BYTES;
                        // SAFETY: the pair lies in the row, and the row in the strip, as checked above.
                        let spans = unsafe { runs[run].bytes.get_unchecked(start..start + 2 * F::SPAN_BYTES) };
                        F::unpack(s, TwoSpans::new([&spans[..F::SPAN_BYTES], &spans[F::SPAN_BYTES..]]))
                    });
                    for (input, open) in inputs.iter().zip(&mut *open) {
                        // SAFETY: every input has records for each pair, as checked above.
                        let records = unsafe { input.get_unchecked(pair * words..(pair + 1) * words) };
                        add::<S, F, 2>(s, &weights, records, open);
                    }
                }
                if chunk + 1 == order.chunks {
                    for (open, folded) in open.iter_mut().zip(&mut sums.folded) {
                        let both = array!(run in 0..2 => s.as_bytes(s.floats(open[run].0)));
                        folded[place % BLOCK].0 = s.to_array(s.as_floats(add_interleaved(s, 8, both[0], both[1])));
                        *open = Zeroable::zeroed();
                    }
                    // The two runs share a vector for each span that is left, as their sums now do.
                    for span in 2 * whole_pairs..columns.div_ceil(SPAN) {
                        let [first, second] = &mut *padding;
                        // It may run on into the next row, where the activations are zero, or past the matrix's end.
                        let bytes = array!(run in 0..2 => &runs[run].bytes[starts[run] + span * F::SPAN_BYTES..]);
                        let spans = [first.extend(bytes[0], F::SPAN_BYTES), second.extend(bytes[1], F::SPAN_BYTES)];
                        fetch(s, &mut fetched[0], F::SPAN_BYTES);
                        fetch(s, &mut fetched[1], F::SPAN_BYTES);
                        let weights = [F::unpack(s, TwoSpans::new(spans))];
                        for (input, folded) in inputs.iter().zip(&mut sums.folded) {
                            let records = &input[(span - whole_pairs) * words..][..words];
                            add::<S, F, 1>(s, &weights, records, std::array::from_mut(&mut folded[place % BLOCK]));
                        }
                    }
                }
                if ahead.extra > 0 {
                    fetch(s, &mut fetched[0], ahead.extra);
                    fetch(s, &mut fetched[1], ahead.extra);
                }
            }
        }
    }
}

/// Fetches `count` bytes, and moves on past them. Leaving out some lines would halve the speed.
#[inline(always)]
fn fetch<S: Permutes>(s: S, next: &mut *const u8, count: usize) {
    for line in 0..count.div_ceil(LINE_BYTES) {
        s.prefetch(next.wrapping_add(line * LINE_BYTES));
    }
    *next = next.wrapping_add(count);
}

#[inline(always)]
fn add<S: Permutes, F: GroupFormat, const SETS: usize>(
    s: S,
    weights: &[LaneWeights<S>; SETS],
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
