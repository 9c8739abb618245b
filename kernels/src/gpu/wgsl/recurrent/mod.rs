//! The three WGSL launches of delta attention and Mamba-2. Only the second goes through the rows in order.

use super::{
    cost::{FLOAT_OPS, WorkgroupCost},
    launch::{Launch, MAX_THREADS, launch},
};
use crate::{Delta, gpu::AttendDelta};

/// Columns of a head's matrix that a block takes.
const COLUMNS: usize = 32;
/// The most values of a column that a thread keeps.
const SPAN: usize = 32;

impl Launch {
    /// What `delta.wgsl` needs.
    fn delta(self, attend: &AttendDelta) -> Launch {
        let shape = &attend.shape;
        self.file(include_str!("delta.wgsl"))
            .flag("MAMBA", shape.is_mamba)
            .constant("KEY_DIM", shape.key_dim)
            .constant("VALUE_DIM", shape.value_dim)
            .constant("EARLIER", Delta::TAPS - 1)
            .runs(attend.run_table, attend.runs)
            .buffer("states", "f32", attend.states)
            .number("heads", shape.heads)
            .number("key_heads", shape.key_heads)
            .number("slot_words", shape.state_bytes() / 4)
    }

    /// That, and what `delta_history.wgsl` needs.
    fn history(self, attend: &AttendDelta) -> Launch {
        self.delta(attend)
            .file(include_str!("delta_history.wgsl"))
            .file(include_str!("../reduce.wgsl"))
            .buffer("q", "f32", attend.inputs[0])
            .buffer("k", "f32", attend.inputs[1])
            .buffer("v", "f32", attend.inputs[2])
    }
}

pub(super) fn attend_delta(attend: &AttendDelta) -> Vec<Launch> {
    let (shape, rows) = (&attend.shape, attend.rows);
    let head_threads = shape.key_dim.max(shape.value_dim).next_multiple_of(32);
    let inputs = launch!("delta_inputs", head_threads)
        .history(attend)
        .weights("q_taps", "vec4f", attend.convolutions[0])
        .weights("k_taps", "vec4f", attend.convolutions[1])
        .weights("v_taps", "vec4f", attend.convolutions[2])
        .optional_weights("biases", attend.biases)
        .buffer("convolved", "f32", attend.scratch)
        .factor("LENGTH_EPS", Delta::LENGTH_EPS)
        .blocks(rows * (2 * shape.key_heads + shape.heads));
    // Each row decays the state, reads it twice and updates it. One run may hold every row.
    let state_values = COLUMNS * shape.key_dim;
    let state_cost =
        WorkgroupCost::fixed(8 * FLOAT_OPS * rows * state_values, 8 * (state_values + rows * shape.key_dim));
    let state = launch!("delta_state", COLUMNS * shape.key_dim.div_ceil(SPAN))
        .delta(attend)
        .cost(state_cost)
        .constant("COLUMNS", COLUMNS)
        .constant("SPAN", SPAN.min(shape.key_dim))
        .buffer("convolved", "f32", attend.scratch)
        .buffer("decay", "f32", attend.decay)
        .buffer("beta", "f32", attend.beta)
        .weights("rates", "f32", attend.rates)
        .weights("decay_bias", "f32", attend.decay_bias)
        .optional_weights("skips", attend.skips)
        .buffer("out", "f32", attend.out)
        .number("tiled", usize::from(shape.tiled))
        .number("channel_decay", usize::from(shape.channel_decay))
        .number("has_floor", usize::from(shape.decay_floor.is_some()))
        .float("floor", shape.decay_floor.unwrap_or(0.0))
        .blocks(attend.runs * shape.heads * shape.value_dim.div_ceil(COLUMNS));
    let channels = shape.widths().iter().sum::<usize>();
    let (norms, threads) = if shape.is_mamba { (shape.key_heads, MAX_THREADS) } else { (shape.heads, head_threads) };
    let output = launch!("delta_output", threads)
        .history(attend)
        .weights("norm", "f32", attend.norm.0)
        .buffer("gate", "f32", attend.gate)
        .buffer("out", "f32", attend.out)
        .number("norms", rows * norms)
        .number("silu_gate", usize::from(shape.silu_gate))
        .float("eps", attend.norm.1)
        .blocks(rows * norms + (attend.runs * channels).div_ceil(threads));
    vec![inputs, state, output]
}
