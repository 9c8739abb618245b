//! The WGSL launches of an n-gram embedding's gate and convolution.

use super::launch::{Launch, launch};
use crate::{
    LEAST_NGRAM_SCORE,
    gpu::{ConvolveDilated, GateNgram},
};

const THREADS: usize = 128;

pub(super) fn gate(gate: &GateNgram) -> Launch {
    launch!("ngram_gate", THREADS)
        .file(include_str!("../reduce.wgsl"))
        .factor("LEAST_SCORE", LEAST_NGRAM_SCORE)
        .buffer("x", "f32", gate.x)
        .buffer("keys", "f32", gate.keys)
        .buffer("value", "f32", gate.value)
        .weights("x_norm", "f32", gate.norms[0])
        .weights("key_norm", "f32", gate.norms[1])
        .weights("value_norm", "f32", gate.norms[2])
        .buffer("sum", "f32", gate.sum)
        .buffer("normed", "f32", gate.normed)
        .number("streams", gate.streams)
        .number("width", gate.width)
        .float("eps", gate.eps)
        .blocks(gate.rows * gate.streams)
}

pub(super) fn convolve(convolve: &ConvolveDilated) -> Launch {
    let shape = convolve.shape;
    launch!("dilated_convolution", THREADS)
        .constant("TAPS", shape.taps)
        .constant("DILATION", shape.dilation)
        .constant("EARLIER", shape.earlier_rows())
        .buffer("inputs", "f32", convolve.input)
        .buffer("residual", "f32", convolve.residual)
        .weights("weights", "f32", convolve.weights)
        .runs(convolve.run_table, convolve.runs)
        .buffer("states", "f32", convolve.states)
        .buffer("out", "f32", convolve.out)
        .number("channels", shape.channels)
        .number("slot_words", shape.state_bytes() / 4)
        .items(convolve.runs * shape.channels)
}
