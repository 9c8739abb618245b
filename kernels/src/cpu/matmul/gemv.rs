//! The generic decode kernel (GEMV) for quantized weights, which streams them from memory once.
//!
//! The other decode kernels share its tiling, its sums across lanes and its prefetching.

use std::sync::atomic::{Ordering, compiler_fence};

use super::{
    encoding::{InputEncoding, IntegerSpan},
    few_rows,
    multiply::StripProduct,
};
use crate::{
    Phase,
    cpu::{
        MatmulKernel, Panel, STRIP_ROWS, Strip,
        isa::{IsaFeatures, compiled_for, with_simd},
        simd::{LINE_BYTES, Line, Simd, unroll},
        unpack::{IntegerFormat, Padding, SPAN, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "stream",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Decode],
    encoding: |format| format.has_groups().then_some(InputEncoding::Spans),
    multiply: |products, out, panel| {
        with_format!(groups products[0].weight.format(), F => {
            with_simd!(integers products[0].input.isa, s => integers::<_, F>(s, products, out, panel))
        })
    },
};

/// A strip's outputs, each as a vector whose lanes are yet to be summed. Summing each at its row's end would stall.
pub(crate) type LaneSums = [Line; STRIP_ROWS];

impl Panel {
    pub(crate) fn lane_sums(&mut self) -> &mut [LaneSums] {
        self.0.as_chunks_mut().0
    }
}

/// Covers one or two equally shaped products with tiles of strips by rows. `$tile` fills a [`LaneSums`] for each of
/// its `$strips` and then each of its `$inputs`, and `$sum_lanes` turns some of those into strips.
///
/// Tiles of up to `$paired` rows meet two strips at once, since a core reads two runs of memory faster than one.
macro_rules! tiles {
    ($s:ident, $products:ident, $out:ident, $panel:ident, paired: $paired:expr,
        input: |$row:ident| $input:expr,
        tile: |$strips:ident, $inputs:ident, $lane_sums:ident| $tile:expr,
        sum_lanes: $sum_lanes:expr $(,)?
    ) => {{
        let ($lane_sums, rows) = ($panel.lane_sums(), $products[0].rows);
        let input = |index: usize| { let $row = rows[index]; $input };
        // Tiles of a single row would unpack the weights again for each.
        let pairs_strips = rows.len().min(2) <= $paired;
        if pairs_strips && let ([first, second], [ones, others]) = ($products, &mut *$out) {
            $crate::cpu::simd::for_tiles!((start, ROWS) in rows.len(), sizes [6, 5, 4, 3, 2, 1] up to ($paired) {
                let ($strips, $inputs) = ([first, second], std::array::from_fn::<_, ROWS, _>(|index| input(start + index)));
                compiled_for!($s, $tile);
                $sum_lanes(&$lane_sums[..ROWS], &mut ones[start..]);
                $sum_lanes(&$lane_sums[ROWS..2 * ROWS], &mut others[start..]);
            });
        } else {
            for (product, out) in $products.iter().zip(&mut *$out) {
                $crate::cpu::simd::for_tiles!((start, ROWS) in rows.len(), sizes [2, 1] {
                    let ($strips, $inputs) = ([product], std::array::from_fn::<_, ROWS, _>(|index| input(start + index)));
                    compiled_for!($s, $tile);
                    $sum_lanes(&$lane_sums[..ROWS], &mut out[start..]);
                });
            }
        }
    }};
}
pub(crate) use tiles;

/// The most rows whose sums with two strips fit in registers.
pub(crate) const fn paired_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 6 } else { 1 }
}

fn integers<S: Simd, F: IntegerFormat>(
    s: S,
    products: &[StripProduct<'_>],
    out: &mut [&mut [Strip]],
    panel: &mut Panel,
) {
    if out[0].len() >= few_rows::min_rows::<F>() {
        for (product, out) in products.iter().zip(out) {
            few_rows::multiply::<S, F>(s, product, out, panel);
        }
        return;
    }
    tiles!(s, products, out, panel, paired: if F::MEMORY_BOUND { 1 } else { 0 },
        input: |row| products[0].input.spans(row),
        tile: |strips, inputs, lane_sums| integer_tile::<S, F, _, _>(s, strips, inputs, lane_sums),
        sum_lanes: |lane_sums, out| sum_lanes(s, lane_sums, F::UNITS[0], out),
    );
}

/// Adds up the lanes of each output, and multiplies by `unit`.
pub(crate) fn sum_lanes<S: Simd>(s: S, lane_sums: &[LaneSums], unit: f32, out: &mut [Strip]) {
    compiled_for!(s, {
        for (strip, lines) in out.iter_mut().zip(lane_sums) {
            for (vector, lines) in strip.vectors().iter_mut().zip(lines.as_chunks().0) {
                *vector = s.to_array(s.mul(s.sum_each(lines), s.splat(unit)));
            }
        }
    });
}

/// The running dot product of one row of weights with one row of activations.
#[derive(Clone, Copy)]
pub(crate) struct DotSums<S: Simd> {
    products: S::Floats,
    /// Only the upper half counts.
    offsets: S::Floats,
}

impl<S: Simd> DotSums<S> {
    #[inline(always)]
    pub fn zero(s: S) -> Self {
        DotSums { products: s.zeros(), offsets: s.zeros() }
    }

    /// Lanes that add up to the product, in the unit of the format's scales.
    #[inline(always)]
    pub fn total<F: IntegerFormat>(self, s: S) -> Line {
        let [scale_unit, offset_unit] = F::units::<S>();
        Line(s.to_array(s.add_upper_half(self.products, self.offsets, offset_unit / scale_unit)))
    }
}

#[inline(always)]
fn integer_tile<S: Simd, F: IntegerFormat, const STRIPS: usize, const ROWS: usize>(
    s: S,
    products: [&StripProduct<'_>; STRIPS],
    mut inputs: [&[IntegerSpan]; ROWS],
    out: &mut [LaneSums],
) {
    let (columns, row_bytes) = (products[0].weight.columns(), products[0].weight.row_bytes());
    let (whole_spans, rest) = (columns / SPAN, columns % SPAN);
    let (mut lasts, mut padding) = ([&inputs[0][0]; ROWS], Padding::new());
    for input in 0..ROWS {
        lasts[input] = inputs[input].last().expect("a row has a span");
        inputs[input] = &inputs[input][..whole_spans];
    }
    let height = products[0].height();
    let strips = products.map(|product| product.bytes_from(0));
    assert!(whole_spans * F::SPAN_BYTES <= row_bytes && strips.iter().all(|bytes| bytes.len() >= height * row_bytes));
    for row in 0..height {
        let mut sums = [[DotSums::zero(s); ROWS]; STRIPS];
        let mut offset = row * row_bytes;
        for index in 0..whole_spans {
            let mut spans = lasts;
            for input in 0..ROWS {
                spans[input] = &inputs[input][index];
            }
            unroll!(for STRIP in [0, 1] {
                if let (Some(bytes), Some(sums)) = (strips.get(STRIP), sums.get_mut(STRIP)) {
                    // SAFETY: the span lies in the row, and the row in the strip, as checked above.
                    let span = unsafe { bytes.get_unchecked(offset..offset + F::SPAN_BYTES) };
                    add_span::<S, F, ROWS, true>(s, span, SPAN, spans, sums);
                }
            });
            offset += F::SPAN_BYTES;
        }
        unroll!(for STRIP in [0, 1] {
            if let (Some(bytes), Some(sums)) = (strips.get(STRIP), sums.get_mut(STRIP)) {
                if F::FORMAT.block_weights() < SPAN && rest > 0 {
                    // This reads on into the next row, where the activations are zero.
                    let span = padding.extend(&bytes[offset..], F::SPAN_BYTES);
                    add_span::<S, F, ROWS, true>(s, span, rest, lasts, sums);
                }
                for input in 0..ROWS {
                    out[STRIP * ROWS + input][row] = sums[input].total::<F>(s);
                }
            }
        });
    }
}

/// Adds at least the first `weights` of a span. It may fetch later weights meanwhile, which is fastest a little at a time.
#[inline(always)]
pub(crate) fn add_span<S: Simd, F: IntegerFormat, const ROWS: usize, const FETCHES: bool>(
    s: S,
    span: &[u8],
    weights: usize,
    inputs: [&IntegerSpan; ROWS],
    sums: &mut [DotSums<S>; ROWS],
) {
    unroll!(for HEADER in [0, 1] {
        if HEADER < F::HEADERS {
            // Scales come first, because theirs is the longest chain of steps.
            let (header, mut scales) = (F::header(s, span, HEADER), [s.zeros(); ROWS]);
            for input in 0..ROWS {
                let theirs = s.floats(*inputs[input].header(F::HEADERS, HEADER));
                scales[input] = s.mul(header, theirs);
                if F::units::<S>()[1] != 0.0 {
                    sums[input].offsets = s.mul_add(header, theirs, sums[input].offsets);
                }
            }
            // Left alone, the optimiser shares loaded activations between strips, and spills to hold them.
            compiler_fence(Ordering::SeqCst);
            let mut runs = [[s.splat_quad(0); 2]; ROWS];
            unroll!(for RUN in [0, 1] {
                unroll!(for HALF in [0, 1] {
                    if 64 * RUN < weights && HALF % F::HEADERS == HEADER {
                        let lines = if FETCHES { F::SPAN_BYTES.div_ceil(LINE_BYTES) } else { 0 };
                        let quarter = 2 * RUN + HALF;
                        for line in (quarter * lines).div_ceil(4)..((quarter + 1) * lines).div_ceil(4) {
                            s.prefetch(span.as_ptr().wrapping_add(S::PREFETCH_BYTES + line * LINE_BYTES));
                        }
                        let codes = F::codes(s, span, RUN, HALF);
                        for input in 0..ROWS {
                            let activations = s.as_bytes(s.floats(inputs[input].codes[2 * RUN + HALF].0));
                            runs[input][RUN] = s.dot(F::MAX_CODE, runs[input][RUN], codes, activations);
                        }
                    }
                });
            });
            for input in 0..ROWS {
                sums[input].products =
                    s.add_groups(F::MAX_CODE, 2 / F::HEADERS, runs[input], scales[input], sums[input].products);
            }
        }
    });
}

/// Fetches `count` bytes, some way after `start`.
#[inline(always)]
pub(crate) fn prefetch_after<S: Simd>(s: S, start: *const u8, count: usize) {
    for line in 0..count.div_ceil(LINE_BYTES) {
        s.prefetch(start.wrapping_add(S::PREFETCH_BYTES + line * LINE_BYTES));
    }
}
