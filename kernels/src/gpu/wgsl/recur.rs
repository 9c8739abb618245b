//! The launches of delta attention. Only the one in the middle goes row by row.

use super::launch::{Launch, launch};
use crate::{Delta, Run, gpu::Recur};

/// Columns of a head's matrix that a block takes.
const COLUMNS: usize = 32;
/// The most values of a column that a thread keeps.
const SPAN: usize = 32;

impl Launch {
    /// What `recur.wgsl` needs.
    fn recur(self, recur: &Recur) -> Launch {
        let shape = &recur.shape;
        self.file(include_str!("recur.wgsl"))
            .constant("KEY_DIM", shape.key_dim)
            .constant("VALUE_DIM", shape.value_dim)
            .constant("EARLIER", Delta::TAPS - 1)
            .constant("FRESH", Run::FRESH as usize)
            .buffer("run_table", "Run", recur.run_table)
            .buffer("states", "f32", recur.states)
            .number("heads", shape.heads)
            .number("key_heads", shape.key_heads)
            .number("runs", recur.runs)
            .number("slot_words", shape.state_bytes() / 4)
    }

    /// That, and what `recur_history.wgsl` needs.
    fn history(self, recur: &Recur) -> Launch {
        self.recur(recur)
            .file(include_str!("recur_history.wgsl"))
            .file(include_str!("reduce.wgsl"))
            .buffer("q", "f32", recur.inputs[0])
            .buffer("k", "f32", recur.inputs[1])
            .buffer("v", "f32", recur.inputs[2])
    }
}

pub(super) fn recur(recur: &Recur) -> Vec<Launch> {
    let (shape, rows) = (&recur.shape, recur.rows);
    let head_threads = shape.key_dim.max(shape.value_dim).next_multiple_of(32);
    let inputs = launch!("recur_inputs", head_threads)
        .history(recur)
        .weights("q_taps", "vec4f", recur.convolutions[0])
        .weights("k_taps", "vec4f", recur.convolutions[1])
        .weights("v_taps", "vec4f", recur.convolutions[2])
        .buffer("convolved", "f32", recur.scratch)
        .factor("LENGTH_EPS", Delta::LENGTH_EPS)
        .blocks(rows * (2 * shape.key_heads + shape.heads));
    let state = launch!("recur_state", COLUMNS * shape.key_dim.div_ceil(SPAN))
        .recur(recur)
        .constant("COLUMNS", COLUMNS)
        .constant("SPAN", SPAN.min(shape.key_dim))
        .buffer("convolved", "f32", recur.scratch)
        .buffer("decay", "f32", recur.decay)
        .buffer("beta", "f32", recur.beta)
        .weights("rates", "f32", recur.rates)
        .weights("decay_bias", "f32", recur.decay_bias)
        .buffer("out", "f32", recur.out)
        .number("tiled", usize::from(shape.tiled))
        .number("channel_decay", usize::from(shape.channel_decay))
        .number("has_floor", usize::from(shape.decay_floor.is_some()))
        .float("floor", shape.decay_floor.unwrap_or(0.0))
        .blocks(recur.runs * shape.heads * shape.value_dim.div_ceil(COLUMNS));
    let channels = shape.widths().iter().sum::<usize>();
    let output = launch!("recur_output", head_threads)
        .history(recur)
        .weights("norm", "f32", recur.norm.0)
        .buffer("gate", "f32", recur.gate)
        .buffer("out", "f32", recur.out)
        .number("row_heads", rows * shape.heads)
        .number("silu_gate", usize::from(shape.silu_gate))
        .float("eps", recur.norm.1)
        .blocks(rows * shape.heads + (recur.runs * channels).div_ceil(head_threads));
    vec![inputs, state, output]
}
