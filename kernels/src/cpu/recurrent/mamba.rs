//! The kernels of Mamba-2, for a few heads of one group. They use delta attention's scratch memory and state layout.
//!
//! The heads share their query and key, so they go as one wide head whose strips differ in their decay.

use bytemuck::cast_ref;

use super::delta::{DeltaScratch, PreparedRow, RecentInputs, convolve};
use crate::{
    Delta,
    cpu::{
        Isa,
        isa::{compiled_for, with_simd},
        rowwise::{flush_tiny, silu, softplus, store_vector, sum_of_squares, vector_of},
        simd::{LANES, Simd},
    },
};

/// The operands of Mamba-2, for up to sixteen heads of one row.
pub struct MambaRow<'a> {
    /// What the convolution sees.
    pub inputs: RecentInputs<'a>,
    /// Added to the convolution of each.
    pub biases: [&'a [f32]; 3],
    /// Each head's time step, before its bias and softplus.
    pub steps: &'a [f32],
    /// Added to `steps`.
    pub step_biases: &'a [f32],
    /// Each head's rate of decay.
    pub rates: &'a [f32],
}

/// Sixteen columns of a Mamba-2 state, and the head that they belong to.
#[derive(Clone, Copy)]
pub struct MambaStrip {
    /// Which run of sixteen among the prepared values.
    pub index: usize,
    /// The prepared head that it belongs to.
    pub head: usize,
    /// How much of that head's values goes straight to its output.
    pub skip: f32,
}

impl DeltaScratch {
    /// Convolves `row` and computes its time steps, and keeps it at `index`.
    pub fn prepare_mamba(&mut self, isa: Isa, index: usize, row: &MambaRow<'_>) {
        let (taps, step) = (&self.taps, &mut self.steps[index]);
        with_simd!(floats isa, s => compiled_for!(s, {
            convolve(s, taps, Some(row.biases), &row.inputs, step);
            let steps = softplus(s, s.add(vector_of(s, row.steps, 0), vector_of(s, row.step_biases, 0)));
            let logarithms = s.sub(s.zeros(), s.mul(vector_of(s, row.rates, 0), steps));
            step.decay[0] = s.to_array(flush_tiny(s, s.exp(logarithms)));
            step.beta = s.to_array(flush_tiny(s, steps));
        }))
    }

    /// Runs the first `out.len()` prepared rows through the `state` of `strip`.
    pub fn advance_mamba(&self, isa: Isa, strip: MambaStrip, state: &mut [[f32; LANES]], out: &mut [[f32; LANES]]) {
        let (pairs, last) = self.steps[..out.len()].as_chunks::<2>();
        let (out_pairs, last_out) = out.as_chunks_mut();
        with_simd!(floats isa, s => compiled_for!(s, {
            for (steps, out) in pairs.iter().zip(out_pairs) {
                *out = advance(s, steps, strip, state);
            }
            for (step, out) in last.iter().zip(last_out) {
                [*out] = advance(s, std::array::from_ref(step), strip, state);
            }
        }))
    }
}

/// Sums of one row that run side by side.
const CHAINS: usize = 2;

/// Advances the state by several rows in one pass, which gives each the same bits as a pass of its own.
#[inline(always)]
fn advance<S: Simd, const ROWS: usize>(
    s: S,
    steps: &[PreparedRow; ROWS],
    strip: MambaStrip,
    state: &mut [[f32; LANES]],
) -> [[f32; LANES]; ROWS] {
    let next_strip = size_of_val(state);
    let state = state.as_chunks_mut::<CHAINS>().0;
    // This spares the loop its bounds checks.
    assert!(state.len() <= Delta::MAX_DIM / CHAINS);
    let mut decays = [s.zeros(); ROWS];
    let mut changes = [s.zeros(); ROWS];
    let mut sums = [[s.zeros(); CHAINS]; ROWS];
    for row in 0..ROWS {
        let values = s.floats(steps[row].convolved[2][strip.index]);
        decays[row] = s.splat(steps[row].decay[0][strip.head]);
        changes[row] = s.mul(s.splat(steps[row].beta[strip.head]), values);
        sums[row][0] = s.mul(s.splat(strip.skip), values);
    }
    for index in 0..state.len() {
        for chain in 0..CHAINS {
            let line = &mut state[index][chain];
            s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(next_strip));
            let mut kept = s.floats(*line);
            for row in 0..ROWS {
                let [query, key, _]: &[[[f32; CHAINS]; Delta::MAX_DIM / CHAINS]; 3] = cast_ref(&steps[row].convolved);
                kept = s.mul_add(s.splat(key[index][chain]), changes[row], s.mul(decays[row], kept));
                sums[row][chain] = s.mul_add(s.splat(query[index][chain]), kept, sums[row][chain]);
            }
            *line = s.to_array(kept);
        }
    }
    let mut out = [[0.0; LANES]; ROWS];
    for row in 0..ROWS {
        out[row] = s.to_array(s.add(sums[row][0], sums[row][1]));
    }
    out
}

/// `x = norm(x * silu(gate))`, with these weights.
pub fn gate_and_norm(isa: Isa, x: &mut [f32], gate: &[f32], weight: &[f32], eps: f32) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for (index, x) in x.chunks_mut(LANES).enumerate() {
            let gated = s.to_array(s.mul(vector_of(s, x, 0), silu(s, vector_of(s, gate, index))));
            store_vector(gated, x);
        }
        let factor = 1.0 / (sum_of_squares(s, x) / x.len() as f32 + eps).sqrt();
        for (x, weight) in x.iter_mut().zip(weight) {
            *x *= factor * weight;
        }
    }))
}
