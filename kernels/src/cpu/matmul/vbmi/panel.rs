//! The VBMI prefill kernel (GEMM).
//!
//! It transposes the stored bytes of sixteen rows, which is cheaper than transposing their codes, and then unpacks them
//! into a panel.

use std::{mem::MaybeUninit, ops::Range};

use super::{
    array,
    fields::{SixteenRows, transpose_quarters},
    formats::{GroupFormat, record_of},
    record::{QuadOrder, RecordLayout, ScaleKind, ZeroPoint},
    tile::{add_groups, vectors_of},
};
use crate::{
    Phase,
    cpu::{
        GROUP, MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for, with_permutes},
        matmul::{
            encoding::InputEncoding,
            gemm::{Pack, PanelKernel, Tile, WeightPrefetcher, groups::SPAN_GROUPS, multiply_panels, rows::PaddedRows},
            multiply::StripProduct,
        },
        simd::{LANES, LINE_BYTES, Line, Permutes, unroll},
        unpack::{MAX_SPAN_BYTES, SPAN, at, line_at, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "vbmi-panel",
    features: &[IsaFeatures::Vbmi, IsaFeatures::VbmiAndBf16],
    phases: &[Phase::Prefill],
    encoding: |format| record_of(format).map(InputEncoding::Records),
    multiply: |products, out, panel| {
        for (product, out) in products.iter().zip(out) {
            with_format!(groups product.weight.format(), F => {
                with_permutes!(product.input.isa, s => multiply::<_, F>(s, product, out, panel))
            })
        }
    },
};

const PANEL_GROUPS: usize = 2 * SPAN_GROUPS;

fn multiply<S: Permutes, F: GroupFormat>(s: S, product: &StripProduct<'_>, out: &mut [Strip], panel: &mut Panel) {
    // Formats whose records differ only in their order and bias share a tile.
    let multiply_panels = match const { (F::RECORD.parts, F::RECORD.zero, F::RECORD.scale) } {
        (1, ZeroPoint::Bias(_), ScaleKind::Exact) => VbmiPanel::<1, false, true>::multiply_panels,
        (1, ZeroPoint::Bias(_), ScaleKind::PowerOfTwo) => VbmiPanel::<1, false, false>::multiply_panels,
        (1, ZeroPoint::Minimum, ScaleKind::Exact) => VbmiPanel::<1, true, true>::multiply_panels,
        (1, ZeroPoint::Minimum, ScaleKind::PowerOfTwo) => VbmiPanel::<1, true, false>::multiply_panels,
        (_, ZeroPoint::Bias(_), ScaleKind::Exact) => VbmiPanel::<2, false, true>::multiply_panels,
        (_, ZeroPoint::Bias(_), ScaleKind::PowerOfTwo) => VbmiPanel::<2, false, false>::multiply_panels,
        (_, ZeroPoint::Minimum, ScaleKind::PowerOfTwo) => VbmiPanel::<2, true, false>::multiply_panels,
        (_, ZeroPoint::Minimum, ScaleKind::Exact) => unreachable!("no format has such records"),
    };
    multiply_panels(s, F::RECORD, pack::<S, F>, product, out, panel);
}

fn pack<S: Permutes, F: GroupFormat>(
    s: S,
    product: &StripProduct<'_>,
    first_row: usize,
    columns: Range<usize>,
    to: &mut [Line],
    prefetcher: &mut WeightPrefetcher,
) {
    let matrix = product.bytes_from(first_row);
    let stride = product.weight.row_bytes();
    compiled_for!(s, {
        let mut ahead = *prefetcher;
        let lines = vectors_of(F::RECORD);
        let mut padded = None;
        // Whole vectors transpose faster than quarters, unless most of one would be wasted.
        let vectors = (F::SPAN_BYTES + 31) / LINE_BYTES;
        let quarters = F::SPAN_BYTES.div_ceil(16);
        let length = (LINE_BYTES * vectors).max(16 * quarters);
        for (first, to) in columns.step_by(SPAN).zip(to.chunks_exact_mut(SPAN_GROUPS * lines)) {
            let rows = PaddedRows::new(&matrix[first / SPAN * F::SPAN_BYTES..], stride, length, &mut padded);
            let mut words = [MaybeUninit::<Line>::uninit(); MAX_SPAN_BYTES / 4];
            for vector in 0..vectors {
                transpose_vector(s, rows, LINE_BYTES * vector, &mut words[LANES * vector..][..LANES]);
            }
            for quarter in 4 * vectors..quarters {
                transpose_quarter(s, rows, 16 * quarter, &mut words[4 * quarter..][..4]);
            }
            // SAFETY: the loops above wrote these lines.
            let words = unsafe { words[..4 * quarters].assume_init_ref() };
            unroll!(for GROUP in [0, 1, 2, 3, 4, 5, 6, 7] {
                ahead.fetch_in_pack_within(s, (LANES * F::SPAN_BYTES / SPAN_GROUPS).div_ceil(LINE_BYTES));
                let weights = F::unpack(s, SixteenRows::new(words, GROUP));
                for (index, line) in to[GROUP * lines..][..lines].iter_mut().enumerate() {
                    line.0 = s.to_array(s.as_floats(weights.vector(s, F::RECORD, index)));
                }
            });
        }
        *prefetcher = ahead;
    });
}

/// Writes a line for each of the four words from `offset` on.
#[inline(always)]
fn transpose_quarter<S: Permutes>(s: S, rows: PaddedRows<'_>, offset: usize, words: &mut [MaybeUninit<Line>]) {
    let fours =
        array!(row in 0..4 => s.quarters(array!(quarter in 0..4 => at(rows.part(4 * quarter + row, offset, 16), 0))));
    write_words(s, fours, words);
}

/// Writes a line for each of the sixteen words from `offset` on.
#[inline(always)]
fn transpose_vector<S: Permutes>(s: S, rows: PaddedRows<'_>, offset: usize, words: &mut [MaybeUninit<Line>]) {
    let fours = array!(row in 0..4 => {
        let ones = array!(quarter in 0..4 => line_at(s, rows.part(4 * quarter + row, offset, LINE_BYTES)));
        // Taking the even or the odd quarters of two vectors, twice over, is a transposition.
        let twos = array!(pair in 0..2 => s.deinterleave_quarters(ones[2 * pair], ones[2 * pair + 1]));
        array!(quarter in 0..4 => s.deinterleave_quarters(twos[0][quarter % 2], twos[1][quarter % 2])[quarter / 2])
    });
    unroll!(for QUARTER in [0, 1, 2, 3] {
        write_words(s, array!(row in 0..4 => fours[row][QUARTER]), &mut words[4 * QUARTER..][..4]);
    });
}

/// Writes four lines, from vectors that each have a quarter of every fourth row.
#[inline(always)]
fn write_words<S: Permutes>(s: S, fours: [S::Bytes; 4], words: &mut [MaybeUninit<Line>]) {
    let transposed = transpose_quarters(s, fours);
    for word in 0..4 {
        words[word].write(Line(s.to_array(s.as_floats(transposed[word]))));
    }
}

/// One record of activations in memory, for a [`RecordLayout`] with so many parts.
#[derive(Clone, Copy)]
#[repr(C)]
struct StoredRecord<const PARTS: usize> {
    common: [u32; RecordLayout::TERMS],
    terms: [u32; PARTS],
}

/// The panel kernel for all formats whose records agree in these three respects.
struct VbmiPanel<const PARTS: usize, const MINIMUMS: bool, const EXACT: bool>;

impl<const PARTS: usize, const MINIMUMS: bool, const EXACT: bool> VbmiPanel<PARTS, MINIMUMS, EXACT> {
    const RECORD: RecordLayout = RecordLayout {
        order: QuadOrder::Natural,
        scale: if EXACT { ScaleKind::Exact } else { ScaleKind::PowerOfTwo },
        zero: if MINIMUMS { ZeroPoint::Minimum } else { ZeroPoint::Bias(0) },
        parts: PARTS,
    };

    fn multiply_panels<S: Permutes>(
        s: S,
        record: RecordLayout,
        pack: Pack<S>,
        product: &StripProduct<'_>,
        out: &mut [Strip],
        panel: &mut Panel,
    ) {
        multiply_panels::<S, Self>(
            s,
            pack,
            product,
            product.input.row_reader(InputEncoding::Records(record)),
            out,
            panel,
        );
    }
}

impl<S: Permutes, const PARTS: usize, const MINIMUMS: bool, const EXACT: bool> PanelKernel<S>
    for VbmiPanel<PARTS, MINIMUMS, EXACT>
{
    type Input = StoredRecord<PARTS>;
    const INPUT_COLUMNS: usize = GROUP;
    const DEPTH: usize = PANEL_GROUPS * GROUP;
    const LINES: usize = PANEL_GROUPS * vectors_of(Self::RECORD);
    const TILE_ROWS: &'static [usize] = &[6, 5, 4, 3, 2, 1];
    const PREFETCH_LINES: usize = 3;

    #[inline(always)]
    fn multiply<const VECTORS: usize, const ROWS: usize>(s: S, tile: Tile<'_, StoredRecord<PARTS>, ROWS>) {
        let Tile { panel, inputs, upcoming, out, prefetcher, .. } = tile;
        let (groups, lines) = (inputs[0].len(), vectors_of(Self::RECORD));
        assert!(groups <= PANEL_GROUPS);
        let mut totals = [[s.zeros(); 2]; ROWS];
        for row in 0..ROWS {
            totals[row] = array!(vector in 0..2 => s.floats(out[row].vectors()[vector]));
        }
        for group in 0..groups {
            prefetcher.fetch_in_tile_within(s, <Self as PanelKernel<S>>::PREFETCH_LINES);
            // Two groups fetch one row of the next tile.
            if let Some(row) = upcoming.get(group / 2) {
                let half = SPAN_GROUPS * size_of::<StoredRecord<PARTS>>();
                for line in 0..half.div_ceil(LINE_BYTES) {
                    s.prefetch(row.wrapping_add(group % 2 * half + line * LINE_BYTES));
                }
            }
            let sets = array!(set in 0..2 => &panel.0[(set * PANEL_GROUPS + group) * lines..][..lines]);
            let word = |row: usize, word: usize| match word.checked_sub(RecordLayout::TERMS) {
                Some(part) => inputs[row][group].terms[part],
                None => inputs[row][group].common[word],
            };
            add_groups(
                s,
                Self::RECORD,
                #[inline(always)]
                |set, line| s.as_bytes(s.floats(sets[set][line].0)),
                #[inline(always)]
                |row, index| s.splat_quad(word(row, index)),
                &mut totals,
            );
        }
        for row in 0..ROWS {
            out[row].0 = bytemuck::cast([s.to_array(totals[row][0]), s.to_array(totals[row][1])]);
        }
    }
}
