//! The generic decode kernel (GEMV) for F32, F16 and BF16 weights.
//!
//! Several rows of weights share each load of the activations, which for more than a few rows come from the
//! second-level cache.

use std::array::from_fn;

use super::{
    encoding::InputEncoding,
    gemv::{LaneSums, sum_lanes},
    multiply::StripProduct,
};
use crate::{
    Format, Phase,
    cpu::{
        GROUP, MatmulKernel, Panel, Strip,
        isa::{IsaFeatures, compiled_for, with_simd},
        simd::{LANES, LINE_BYTES, Line, Simd, for_tiles, unroll},
        unpack::{FloatFormat, Padding, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "float-stream",
    features: &IsaFeatures::ALL,
    phases: &[Phase::Decode],
    encoding: encoding_of,
    multiply: |products, out, panel| {
        with_format!([F32 F16 BF16] products[0].weight.format(), F => {
            with_simd!(floats products[0].input.isa, s => {
                multiply::<_, _, F>(s, NativeVectors(s), products, out, panel)
            })
        })
    },
};

const MAX_ROWS: usize = 6;

pub(super) fn encoding_of(format: Format) -> Option<InputEncoding> {
    matches!(format, Format::F32 | Format::F16 | Format::BF16).then_some(InputEncoding::Float)
}

/// A group of activations as floats.
pub(super) type FloatGroup = [Line; GROUP / LANES];

/// The vector type in which the kernel keeps its sums. Its loads take the `index`-th vector of a group.
pub(super) trait SumVectors: Copy {
    type Vector: Copy;
    const PER_GROUP: usize;
    /// How many fit the registers.
    const IN_REGISTERS: usize;
    /// How far ahead each run of weights is fetched.
    const AHEAD_BYTES: usize;

    fn zeros(self) -> Self::Vector;
    fn weights<F: FloatFormat>(self, group: &[u8], index: usize) -> Self::Vector;
    fn activations(self, group: &FloatGroup, index: usize) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    fn to_line(self, sum: Self::Vector) -> Line;
}

/// Sums in the 64-byte vectors of [`Simd`].
#[derive(Clone, Copy)]
struct NativeVectors<S>(S);

impl<S: Simd> SumVectors for NativeVectors<S> {
    type Vector = S::Floats;
    const PER_GROUP: usize = GROUP / LANES;
    const IN_REGISTERS: usize = if S::MANY_REGISTERS { 32 } else { 8 };
    const AHEAD_BYTES: usize = 2048;

    #[inline(always)]
    fn zeros(self) -> S::Floats {
        self.0.zeros()
    }

    #[inline(always)]
    fn weights<F: FloatFormat>(self, group: &[u8], index: usize) -> S::Floats {
        F::values(self.0, &group[index * F::VECTOR_BYTES..])
    }

    #[inline(always)]
    fn activations(self, group: &FloatGroup, index: usize) -> S::Floats {
        self.0.floats(group[index].0)
    }

    #[inline(always)]
    fn mul_add(self, a: S::Floats, b: S::Floats, sum: S::Floats) -> S::Floats {
        self.0.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn to_line(self, sum: S::Floats) -> Line {
        Line(self.0.to_array(sum))
    }
}

/// Consecutive rows of a strip of weights, which are one run of memory.
#[derive(Clone, Copy)]
struct WeightRows<'a> {
    product: &'a StripProduct<'a>,
    first: usize,
    /// Where the sums of its strip with the first input go.
    lane_sums: usize,
}

/// Whether the registers hold a tile's sums, a vector of each run, and one of activations.
const fn fits<V: SumVectors>(runs: usize, rows: usize) -> bool {
    runs * (rows + 1) < V::IN_REGISTERS
}

pub(super) fn multiply<S: Simd, V: SumVectors, F: FloatFormat>(
    s: S,
    v: V,
    products: &[StripProduct<'_>],
    out: &mut [&mut [Strip]],
    panel: &mut Panel,
) {
    let (rows, lane_sums) = (products[0].rows, panel.lane_sums());
    let input_of = |index: usize| products[0].input.lines(rows[index], InputEncoding::Float).as_chunks().0;
    let max_rows = if fits::<V>(2, MAX_ROWS) { MAX_ROWS } else { 2 };
    // Equal tiles: a last one of a single row would take nearly as long as a full one.
    let size = rows.len().div_ceil(rows.len().div_ceil(max_rows));
    for first in (0..rows.len()).step_by(size) {
        for_tiles!((start, ROWS) in size.min(rows.len() - first), sizes [6, 5, 4, 3, 2, 1] {
            let inputs: [&[FloatGroup]; ROWS] = from_fn(|index| input_of(first + start + index));
            if const { fits::<V>(4, ROWS) } {
                compiled_for!(s, stream::<S, V, F, 4, ROWS>(s, v, products, inputs, lane_sums));
            } else if const { fits::<V>(2, ROWS) } {
                compiled_for!(s, stream::<S, V, F, 2, ROWS>(s, v, products, inputs, lane_sums));
            } else {
                unreachable!("no tile is larger than the registers");
            }
            for (strip, out) in out.iter_mut().enumerate() {
                sum_lanes(s, &lane_sums[strip * ROWS..][..ROWS], 1.0, &mut out[first + start..]);
            }
        });
    }
}

/// Cuts the strips into `RUNS` runs, and follows them side by side. A strip's last run may overlap the one before.
#[inline(always)]
fn stream<S: Simd, V: SumVectors, F: FloatFormat, const RUNS: usize, const ROWS: usize>(
    s: S,
    v: V,
    products: &[StripProduct<'_>],
    inputs: [&[FloatGroup]; ROWS],
    out: &mut [LaneSums],
) {
    let weight = products[0].weight;
    let height = products[0].height();
    let runs_per_strip = RUNS / products.len();
    let length = height.div_ceil(runs_per_strip);
    let runs: [WeightRows<'_>; RUNS] = from_fn(|index| WeightRows {
        product: &products[index / runs_per_strip],
        first: (index % runs_per_strip * length).min(height - length),
        lane_sums: index / runs_per_strip * ROWS,
    });
    let row_bytes = weight.row_bytes();
    let group_bytes = 2 * F::VECTOR_BYTES;
    let whole_groups = weight.columns() / GROUP;
    assert!(whole_groups * group_bytes <= row_bytes && inputs.iter().all(|input| input.len() >= whole_groups));
    let mut paddings: [Padding; RUNS] = from_fn(|_| Padding::new());

    for row in 0..length {
        let rows = runs.map(|run| &run.product.bytes_from(run.first + row)[..row_bytes]);
        let mut sums = [[v.zeros(); ROWS]; RUNS];
        let mut groups = rows;
        let mut activations = [&inputs[0][0]; ROWS];
        for index in 0..whole_groups {
            for run in 0..RUNS {
                // SAFETY: the group lies in the row, as checked above.
                groups[run] = unsafe { rows[run].get_unchecked(index * group_bytes..(index + 1) * group_bytes) };
                for line in 0..group_bytes / LINE_BYTES {
                    s.prefetch(groups[run].as_ptr().wrapping_add(V::AHEAD_BYTES + line * LINE_BYTES));
                }
            }
            for input in 0..ROWS {
                // SAFETY: every input has the group, as checked above.
                activations[input] = unsafe { inputs[input].get_unchecked(index) };
            }
            add_group::<V, F, RUNS, ROWS>(v, groups, activations, &mut sums);
        }
        if whole_groups * group_bytes < row_bytes {
            for (run, padding) in paddings.iter_mut().enumerate() {
                groups[run] = padding.extend(&rows[run][whole_groups * group_bytes..], group_bytes);
            }
            add_group::<V, F, RUNS, ROWS>(v, groups, inputs.map(|input| &input[whole_groups]), &mut sums);
        }
        for run in 0..RUNS {
            let WeightRows { first, lane_sums, .. } = runs[run];
            for input in 0..ROWS {
                out[lane_sums + input][first + row] = v.to_line(sums[run][input]);
            }
        }
    }
}

#[inline(always)]
fn add_group<V: SumVectors, F: FloatFormat, const RUNS: usize, const ROWS: usize>(
    v: V,
    weights: [&[u8]; RUNS],
    inputs: [&FloatGroup; ROWS],
    sums: &mut [[V::Vector; ROWS]; RUNS],
) {
    unroll!(for INDEX in [0, 1, 2, 3] {
        if INDEX < V::PER_GROUP {
            let mut values = [v.zeros(); RUNS];
            for run in 0..RUNS {
                values[run] = v.weights::<F>(weights[run], INDEX);
            }
            for input in 0..ROWS {
                let activations = v.activations(inputs[input], INDEX);
                for run in 0..RUNS {
                    sums[run][input] = v.mul_add(values[run], activations, sums[run][input]);
                }
            }
        }
    });
}
