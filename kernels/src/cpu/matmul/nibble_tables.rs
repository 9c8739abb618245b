//! The decode kernel (GEMV) for Q1_0 and Q2_0, which looks partial sums up in tables instead of multiplying.
//!
//! A nibble of weights has sixteen possible products with its activations, which make a table. Sixteen rows of weights
//! are transposed, so that one lookup serves the same nibble of them all. An entry has ten bits, kept as two of five,
//! so that eight entries add up within a byte.

use bytemuck::{Zeroable, cast, cast_slice_mut};

use super::{encoding::InputEncoding, multiply::StripProduct};
use crate::{
    Format, Phase,
    cpu::{
        MatmulKernel, Panel, STRIP_ROWS, Strip,
        isa::{IsaFeatures, compiled_for, with_simd},
        simd::{LANES, LINE_BYTES, Line, Simd, unroll},
        unpack::{at, read},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "nibble-tables",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Decode],
    encoding,
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            with_simd!(integers product.input.isa, s => multiply(s, product, out, panel))
        }
    },
};

fn encoding(format: Format) -> Option<InputEncoding> {
    match format {
        Format::Q1_0 => Some(InputEncoding::Tables(1)),
        Format::Q2_0 => Some(InputEncoding::Tables(2)),
        _ => None,
    }
}

/// An f16 scale and sixteen bytes of codes, which fill a quarter of a vector.
const BLOCK_BYTES: usize = 18;
const BLOCK_NIBBLES: usize = 32;
const SPAN_BYTES: usize = 4 * BLOCK_BYTES;
const SETS: usize = STRIP_ROWS / LANES;
/// Rows of activations that share one transposition.
const TILE_ROWS: usize = 16;

/// The lookup tables of the activations for four blocks of weights, one block in each quarter of every line.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TableSpan {
    /// For each nibble, the low and the high bits of its entries.
    tables: [[Line; 2]; BLOCK_NIBBLES],
    /// A block's product is the sum of its entries times its step, plus its least.
    steps: Line,
    least: Line,
}

impl TableSpan {
    /// The columns that one covers, for weights of `bits` bits.
    pub const fn columns(bits: usize) -> usize {
        4 * BLOCK_NIBBLES * 4 / bits
    }
}

/// Fills `spans` from a row of `values`, which is whole blocks.
#[inline(always)]
pub(crate) fn tabulate<S: Simd, const PER_NIBBLE: usize>(s: S, values: &[f32], spans: &mut [TableSpan]) {
    // Weights run from -1 to 1 in one bit, and from -1 to 2 in two. Here they are counted from their middle.
    let (bits, middle, reach) = if PER_NIBBLE == 4 { (1, 0.0, 1.0) } else { (2, 0.5, 1.5) };
    // With these many steps, each activation of a block's largest nibble has the 127 of an 8-bit integer.
    let steps = 2.0 * reach * 127.0 * PER_NIBBLE as f32;
    let mut weights = [[0.0; LANES]; PER_NIBBLE];
    for place in 0..PER_NIBBLE {
        for nibble in 0..LANES {
            weights[place][nibble] = (nibble >> (bits * place) & ((1 << bits) - 1)) as f32 * (2 / bits) as f32 - reach;
        }
    }
    let blocks = values.as_chunks::<PER_NIBBLE>().0.as_chunks::<BLOCK_NIBBLES>().0;
    if !blocks.len().is_multiple_of(4) {
        spans[blocks.len() / 4] = TableSpan::zeroed();
    }
    for (index, block) in blocks.iter().enumerate() {
        let (span, quarter) = (&mut spans[index / 4], index % 4);
        let (mut sizes, mut sums) = ([[0.0; LANES]; 2], [[0.0; LANES]; 2]);
        for nibble in 0..BLOCK_NIBBLES {
            for value in block[nibble] {
                sizes[nibble / LANES][nibble % LANES] += value.abs();
                sums[nibble / LANES][nibble % LANES] += value;
            }
        }
        let step = 2.0 * reach * s.largest(s.max(s.floats(sizes[0]), s.floats(sizes[1]))) / steps;
        let inverse = s.splat(if step >= f32::MIN_POSITIVE { 1.0 / step } else { 0.0 });
        let least = middle * s.sum(s.add(s.floats(sums[0]), s.floats(sums[1])))
            - reach * s.sum(s.add(s.floats(sizes[0]), s.floats(sizes[1])));
        span.steps.0[4 * quarter..][..4].fill(step);
        span.least.0[4 * quarter..][..4].fill(least);
        for ((values, size), tables) in block.iter().zip(sizes.as_flattened()).zip(&mut span.tables) {
            let mut products = s.splat(reach * size);
            for place in 0..PER_NIBBLE {
                products = s.mul_add(s.floats(weights[place]), s.splat(values[place]), products);
            }
            let entries = s.rounded(s.mul(products, inverse));
            let high = s.rounded(s.mul_add(entries, s.splat(1.0 / 32.0), s.splat(-15.5 / 32.0)));
            let low = s.mul_add(high, s.splat(-32.0), entries);
            cast_slice_mut(&mut tables[0].0)[quarter] = s.narrow_i8(low);
            cast_slice_mut(&mut tables[1].0)[quarter] = s.narrow_i8(high);
        }
    }
}

/// One span of sixteen rows of weights, transposed halfway.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
struct StagedSpan {
    /// For each four bytes of a block, and each four rows: every row's first byte, then their second, and so on.
    codes: [[Line; 4]; 4],
    /// For each four rows, and each block: their scales.
    scales: [[[u16; 4]; 4]; 4],
}

/// For each four rows of weights, their products with each block of the spans so far.
type BlockTotals = [Line; 4];

fn multiply<S: Simd>(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    let encoding = encoding(product.weight.format()).expect("the table chose this kernel for the format");
    let spans = product.weight.row_bytes().div_ceil(SPAN_BYTES);
    let (stages, rest) = panel.0.split_at_mut(2 * size_of::<StagedSpan>() / LINE_BYTES);
    let totals = &mut rest[..TILE_ROWS * SETS * size_of::<BlockTotals>() / LINE_BYTES];
    let stages: &mut [StagedSpan] = cast_slice_mut(stages);
    let totals: &mut [[BlockTotals; SETS]] = cast_slice_mut(totals);
    for (rows, out) in product.rows.chunks(TILE_ROWS).zip(out.chunks_mut(TILE_ROWS)) {
        let mut inputs = [&[][..]; TILE_ROWS];
        inputs.iter_mut().zip(rows).for_each(|(input, &row)| *input = product.input.tables(row, encoding));
        totals[..rows.len()].fill(Zeroable::zeroed());
        compiled_for!(s, {
            let [mut ready, mut next] = stages.as_mut_array().expect("there are two").each_mut();
            let mut padding = [[0; SPAN_BYTES]; 4];
            let (strip, row_bytes) = (product.bytes_from(0), product.weight.row_bytes());
            let mut ahead = strip.as_ptr().wrapping_add(STRIP_ROWS * row_bytes);
            for four in 0..4 {
                stage(s, strip, 4 * four * row_bytes, row_bytes, &mut padding, ready, four);
            }
            for step in 0..spans * SETS {
                let (span, set) = (step / SETS, step % SETS);
                let next_start = (step + 1) % SETS * LANES * row_bytes + (step + 1) / SETS * SPAN_BYTES;
                let (input, mut words) = (&inputs[0][span], [s.splat_quad(0); 2]);
                // The next step is staged meanwhile, so that waiting for its weights overlaps with arithmetic.
                unroll!(for FOUR in [0, 1, 2, 3] {
                    for line in 0..4 + FOUR % 2 {
                        s.prefetch(ahead.wrapping_add(line * LINE_BYTES));
                    }
                    ahead = ahead.wrapping_add((4 + FOUR % 2) * LINE_BYTES);
                    stage(s, strip, next_start + 4 * FOUR * row_bytes, row_bytes, &mut padding, next, FOUR);
                    look_up(s, ready, input, FOUR, &mut words);
                });
                add_blocks(s, words, ready, input, &mut totals[0][set]);
                for row in 1..rows.len() {
                    let (input, mut words) = (&inputs[row][span], [s.splat_quad(0); 2]);
                    for four in 0..4 {
                        look_up(s, ready, input, four, &mut words);
                    }
                    add_blocks(s, words, ready, input, &mut totals[row][set]);
                }
                std::mem::swap(&mut ready, &mut next);
            }
            for (out, totals) in out.iter_mut().zip(&*totals) {
                for (four, line) in out.0.as_chunks_mut::<4>().0.iter_mut().zip(totals.as_flattened()) {
                    for row in 0..4 {
                        four[row] = (line.0[row] + line.0[4 + row]) + (line.0[8 + row] + line.0[12 + row]);
                    }
                }
            }
        });
    }
}

/// Stages a span of four rows, from byte `start` of a strip. It may run on into the next row, where the tables are
/// zero, or past the matrix's end.
#[inline(always)]
fn stage<S: Simd>(
    s: S,
    strip: &[u8],
    start: usize,
    row_bytes: usize,
    padding: &mut [[u8; SPAN_BYTES]; 4],
    staged: &mut StagedSpan,
    four: usize,
) {
    let (first, stride) = match strip.get(start..start + 3 * row_bytes + SPAN_BYTES) {
        Some(bytes) => (bytes, row_bytes),
        None => (pad(strip, start, row_bytes, padding), SPAN_BYTES),
    };
    let mut rows = [s.splat_quad(0); 4];
    unroll!(for ROW in [0, 1, 2, 3] {
        // SAFETY: `first` holds four spans, `stride` apart.
        let bytes = unsafe { first.get_unchecked(ROW * stride..ROW * stride + SPAN_BYTES) };
        rows[ROW] = s.quarters([at(bytes, 2), at(bytes, 20), at(bytes, 38), at(bytes, 56)]);
        for block in 0..4 {
            staged.scales[four][block][ROW] = read(bytes, block * BLOCK_BYTES);
        }
    });
    let (first, second) = (s.interleave(1, rows[0], rows[1]), s.interleave(1, rows[2], rows[3]));
    for group in 0..4 {
        let columns = s.interleave(2, first[group / 2], second[group / 2])[group % 2];
        staged.codes[group][four] = Line(s.to_array(s.as_floats(columns)));
    }
}

#[cold]
fn pad<'a>(strip: &[u8], start: usize, row_bytes: usize, padding: &'a mut [[u8; SPAN_BYTES]; 4]) -> &'a [u8] {
    for (row, span) in padding.iter_mut().enumerate() {
        *span = std::array::from_fn(|byte| strip.get(start + row * row_bytes + byte).copied().unwrap_or(0));
    }
    padding.as_flattened()
}

/// Adds the entries for four bytes of each row to its 16-bit sum.
#[inline(always)]
fn look_up<S: Simd>(s: S, staged: &StagedSpan, input: &TableSpan, four: usize, words: &mut [S::Bytes; 2]) {
    let (codes, tables) = (&staged.codes[four], &input.tables[8 * four..][..8]);
    let bytes = |line: &Line| s.as_bytes(s.floats(line.0));
    let mut sums = [s.splat_quad(0); 2];
    unroll!(for HALF in [0, 1] {
        // Loading the codes again is faster than the spills that holding them would take.
        let codes = if HALF == 0 { codes } else { std::hint::black_box(codes) };
        let first = s.interleave(4, bytes(&codes[0]), bytes(&codes[1]))[HALF];
        let columns = s.interleave(8, first, s.interleave(4, bytes(&codes[2]), bytes(&codes[3]))[HALF]);
        unroll!(for NIBBLE in [0, 1, 2, 3] {
            let nibbles = s.field(columns[NIBBLE / 2], [NIBBLE as i32 % 2 * 4; 4], 0, 4);
            for part in 0..2 {
                let entries = s.lookup(bytes(&tables[4 * HALF + NIBBLE][part]), nibbles);
                // No byte or word of these sums carries into the next, so adding whole lanes adds them all.
                sums[part] = if HALF + NIBBLE == 0 { entries } else { s.add_integers(sums[part], entries) };
            }
        });
    });
    let pairs = s.interleave(1, sums[0], sums[1]);
    for half in 0..2 {
        words[half] = s.add_integers(words[half], s.combine_bytes(pairs[half], s.splat_quad(0x2001_2001)));
    }
}

#[inline(always)]
fn add_blocks<S: Simd>(s: S, words: [S::Bytes; 2], staged: &StagedSpan, input: &TableSpan, totals: &mut BlockTotals) {
    unroll!(for FOUR in [0, 1, 2, 3] {
        let sums = s.integers_to_floats(s.interleave(2, words[FOUR / 2], s.splat_quad(0))[FOUR % 2]);
        let products = s.mul_add(sums, s.floats(input.steps.0), s.floats(input.least.0));
        let scales = s.widen_f16(cast(staged.scales[FOUR]));
        totals[FOUR].0 = s.to_array(s.mul_add(products, scales, s.floats(totals[FOUR].0)));
    });
}
