//! The kernels of delta attention, for one head. The state's columns are independent, and go sixteen at a time.
//!
//! Both phases run the same recurrence, row by row, which makes any cut between rows exact.

use bytemuck::{Pod, Zeroable};

use crate::{
    Delta,
    cpu::{
        Isa,
        isa::{compiled_for, with_simd},
        rowwise::{flush_tiny, sigmoid, silu, softplus, sum_of_squares, vector_of},
        simd::{LANES, Simd},
    },
};

/// Columns of the state that are advanced together. They are stored as `[key channel][column]`.
pub const STATE_COLUMNS: usize = LANES;

/// The values of one head, as whole vectors.
pub(super) type HeadVectors = [[f32; LANES]; Delta::MAX_DIM / LANES];
/// The convolutions of the query, the key and the values, tap by tap.
pub(super) type ConvolutionWeights = [[HeadVectors; Delta::TAPS]; 3];
/// The convolution's inputs for the query, the key and the values: the last four rows of each, this one last.
pub type RecentInputs<'a> = [[&'a [f32]; Delta::TAPS]; 3];

/// The operands of delta attention, for one head of one row.
pub struct DeltaRow<'a> {
    /// What the convolution sees.
    pub inputs: RecentInputs<'a>,
    /// One for the head, or one per key channel.
    pub decay: &'a [f32],
    /// Added to `decay`.
    pub decay_bias: &'a [f32],
    /// The head's rate of decay.
    pub rate: f32,
    /// Before its sigmoid.
    pub beta: f32,
}

/// One row after its convolution, norms and gates, as the recurrence reads it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct PreparedRow {
    /// The query, the key and the values.
    pub convolved: [HeadVectors; 3],
    /// For each key channel. Mamba-2 has one for each head, in the first vector.
    pub decay: HeadVectors,
    decayed_key: HeadVectors,
    /// The same in every lane. Mamba-2 has each head's time step.
    pub beta: [f32; LANES],
}

/// One thread's scratch memory for a few prepared rows of a head. It stays in the first-level cache.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct DeltaScratch {
    pub(super) taps: ConvolutionWeights,
    pub(super) steps: [PreparedRow; DeltaScratch::ROWS],
}

impl DeltaScratch {
    /// How many rows it holds.
    pub const ROWS: usize = 8;

    /// Loads the convolution weights for the rows that follow, each as `[channel][tap]`.
    pub fn start(&mut self, convolutions: [&[f32]; 3]) {
        for (taps, weights) in self.taps.iter_mut().zip(convolutions) {
            for (tap, vectors) in taps.iter_mut().enumerate() {
                let channels = weights.as_chunks::<{ Delta::TAPS }>().0;
                for (to, channel) in vectors.as_flattened_mut().iter_mut().zip(channels) {
                    *to = channel[tap];
                }
            }
        }
    }

    /// Convolves, norms and gates `row`, and keeps it at `index`.
    pub fn prepare(&mut self, isa: Isa, shape: &Delta, index: usize, row: &DeltaRow<'_>) {
        let (taps, step) = (&self.taps, &mut self.steps[index]);
        with_simd!(floats isa, s => compiled_for!(s, prepare(s, shape, taps, row, step)))
    }

    /// Runs the first `out.len()` prepared rows through `state`, which has their `strip`-th run of columns.
    pub fn advance(&self, isa: Isa, strip: usize, state: &mut [[f32; LANES]], out: &mut [[f32; LANES]]) {
        with_simd!(floats isa, s => compiled_for!(s, {
            for (step, out) in self.steps.iter().zip(out) {
                *out = advance(s, step, strip, state);
            }
        }))
    }
}

/// The causal convolution and its SiLU.
#[inline(always)]
pub(super) fn convolve<S: Simd>(
    s: S,
    taps: &ConvolutionWeights,
    biases: Option<[&[f32]; 3]>,
    inputs: &RecentInputs<'_>,
    step: &mut PreparedRow,
) {
    for part in 0..3 {
        for index in 0..inputs[part][0].len().div_ceil(LANES) {
            let mut sum = match biases {
                Some(biases) => vector_of(s, biases[part], index),
                None => s.zeros(),
            };
            for tap in 0..Delta::TAPS {
                sum = s.mul_add(s.floats(taps[part][tap][index]), vector_of(s, inputs[part][tap], index), sum);
            }
            step.convolved[part][index] = s.to_array(silu(s, sum));
        }
    }
}

#[inline(always)]
fn prepare<S: Simd>(s: S, shape: &Delta, taps: &ConvolutionWeights, row: &DeltaRow<'_>, step: &mut PreparedRow) {
    convolve(s, taps, None, &row.inputs, step);
    let [query, key, _] = &mut step.convolved;
    let length = |squares: f32| (squares + Delta::LENGTH_EPS).sqrt();
    let query_length = length(sum_of_squares(s, &query.as_flattened()[..shape.key_dim]));
    let key_length = length(sum_of_squares(s, &key.as_flattened()[..shape.key_dim]));
    let query_factor = s.splat(1.0 / (query_length * (shape.key_dim as f32).sqrt()));
    let (key_factor, mut decay) = (s.splat(1.0 / key_length), s.zeros());
    for index in 0..shape.key_dim.div_ceil(LANES) {
        if shape.channel_decay {
            let biased = s.add(vector_of(s, row.decay, index), vector_of(s, row.decay_bias, index));
            decay = decay_of(s, shape, row.rate, biased);
        } else if index == 0 {
            decay = decay_of(s, shape, row.rate, s.splat(row.decay[0] + row.decay_bias[0]));
        }
        query[index] = s.to_array(s.mul(s.floats(query[index]), query_factor));
        key[index] = s.to_array(s.mul(s.floats(key[index]), key_factor));
        step.decay[index] = s.to_array(decay);
        step.decayed_key[index] = s.to_array(s.mul(decay, s.floats(key[index])));
    }
    step.beta = s.to_array(sigmoid(s, s.splat(row.beta)));
}

#[inline(always)]
fn decay_of<S: Simd>(s: S, shape: &Delta, rate: f32, x: S::Floats) -> S::Floats {
    let logarithm = match shape.decay_floor {
        Some(floor) => s.mul(s.splat(floor), sigmoid(s, s.mul(s.splat(rate), x))),
        None => s.mul(s.splat(-rate), softplus(s, x)),
    };
    flush_tiny(s, s.exp(logarithm))
}

/// Sums that run side by side, to hide the latency of each.
const CHAINS: usize = 4;

#[inline(always)]
fn total<S: Simd>(s: S, sums: [S::Floats; CHAINS]) -> S::Floats {
    s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]))
}

#[inline(always)]
fn advance<S: Simd>(s: S, step: &PreparedRow, strip: usize, state: &mut [[f32; LANES]]) -> [f32; LANES] {
    let next_strip = size_of_val(state);
    let state = state.as_chunks_mut::<CHAINS>().0;
    let [query, key, decay, decayed_key] = [&step.convolved[0], &step.convolved[1], &step.decay, &step.decayed_key]
        .map(|vectors| &vectors.as_flattened().as_chunks::<CHAINS>().0[..state.len()]);

    let mut recalled = [s.zeros(); CHAINS];
    for index in 0..state.len() {
        for chain in 0..CHAINS {
            recalled[chain] =
                s.mul_add(s.splat(decayed_key[index][chain]), s.floats(state[index][chain]), recalled[chain]);
        }
    }
    let change = s.mul(s.floats(step.beta), s.sub(s.floats(step.convolved[2][strip]), total(s, recalled)));

    let mut out = [s.zeros(); CHAINS];
    for index in 0..state.len() {
        for chain in 0..CHAINS {
            let line = &mut state[index][chain];
            s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(next_strip));
            let kept = s.mul(s.splat(decay[index][chain]), s.floats(*line));
            let new = s.mul_add(s.splat(key[index][chain]), change, kept);
            *line = s.to_array(new);
            out[chain] = s.mul_add(s.splat(query[index][chain]), new, out[chain]);
        }
    }
    s.to_array(total(s, out))
}
