//! Runs one node of the graph on the CPU: dispatches on its operation, and does the row-wise ones itself.

use std::{f32::consts::SQRT_2, ops::Range};

use offload_kernels::{
    KvFormat,
    cpu::{
        activate, add_to_streams, apply_sigmoid_gates, apply_softplus_gates, hyper_connect, layer_norm,
        mean_of_streams, rms_norm, rotate, scale, scaled_sum, soft_cap,
    },
};
use offload_placement::{Node, NpuLayout, Op};

use super::{
    arena::ArenaValues,
    attention::NodeCaches,
    delta::{DeltaNode, StateSlots},
    feed_forward,
    head_linear::project_heads,
    linear::{LinearOutput, project},
    memory::{InputRows, SharedTable, block},
    workers::{SharedBuffers, Workers},
};
use crate::Batch;

/// Values in a piece of an operation whose rows are long enough to share between threads.
const PIECE_COLUMNS: usize = 4096;

/// All that the nodes of one segment work with: the threads, the buffers, the values and the batch.
pub(crate) struct SegmentRun<'a> {
    pub workers: Workers<'a>,
    pub space: &'a mut SharedBuffers,
    pub values: ArenaValues<'a>,
    pub batch: &'a Batch,
    pub kv_format: KvFormat,
    /// Whether the weights multiply rounded activations, so that attention loses little by rounding too.
    pub rounds_activations: bool,
    pub npu: &'a NpuLayout,
}

impl SegmentRun<'_> {
    /// Runs `node`, with any caches that it has. Returns the bytes of weights and cache read.
    pub fn run(&mut self, node: &Node, [cache, second_cache]: NodeCaches<'_>) -> u64 {
        let Self { workers, space, values, batch, .. } = self;
        let (isa, program) = (workers.isa, workers.program);
        let rows = batch.count(program[node.outputs[0]].rows);
        if rows == 0 {
            return 0;
        }
        let input = |index: usize| values.input(node.inputs[index]);
        let out = values.output(node.outputs[0]);
        match &node.op {
            Op::Embed { .. } | Op::NgramEmbed { .. } => self.look_up(node, None),
            Op::ImageRows(columns) => {
                let x = (!node.inputs.is_empty()).then(|| input(0));
                fill_rows(workers, out, rows, |row, out| match (batch.image_values(row), x) {
                    (Some(values), _) => out.copy_from_slice(&values[columns.clone()]),
                    (None, Some(x)) => out.copy_from_slice(x.row(row)),
                    (None, None) => out.fill(0.0),
                });
                0
            }
            &Op::NgramGate { norms, eps } => self.ngram_gate(node, norms, eps),
            &Op::DilatedConvolution { shape, weights } => {
                self.dilated_convolution(node, shape, weights, cache.expect("a convolution has states"))
            }
            Op::Norm(norm) => {
                let (x, weight) = (input(0), workers.vector(norm.weight));
                fill_rows(workers, out, rows, |row, out| rms_norm(isa, x.row(row), Some(weight), norm.eps, out));
                size_of_val(weight) as u64
            }
            &Op::LayerNorm { norm, bias } => {
                let x = input(0);
                let vectors = [norm.weight, bias].map(|vector| workers.vector(vector));
                fill_rows(workers, out, rows, |row, out| layer_norm(isa, x.row(row), vectors, norm.eps, out));
                2 * size_of_val(vectors[0]) as u64
            }
            &Op::HeadNorm { width, weight, eps } => {
                let (x, weight) = (input(0), weight.map(|weight| workers.vector(weight)));
                fill_rows(workers, out, rows, |row, out| {
                    for (index, (head, out)) in x.row(row).chunks(width).zip(out.chunks_mut(width)).enumerate() {
                        let weight = weight.map(|all| &all[index * width % all.len()..][..width]);
                        rms_norm(isa, head, weight, eps, out);
                    }
                });
                weight.map_or(0, size_of_val) as u64
            }
            &Op::Add { scale } => {
                let (a, b) = (input(0), input(1));
                fill_rows(workers, out, rows, |row, out| scaled_sum(isa, a.row(row), b.row(row), scale, out));
                0
            }
            &Op::Split { parts, first } => {
                let (x, others) = (input(0), values.output(node.outputs[1]));
                fill_rows(workers, out, rows, |row, out| {
                    // SAFETY: each row goes to one thread.
                    let others = unsafe { others.row(row) }.chunks_mut(others.width / parts);
                    let parts = x.row(row).chunks(x.width / parts);
                    for ((part, start), rest) in parts.zip(out.chunks_mut(first)).zip(others) {
                        start.copy_from_slice(&part[..first]);
                        rest.copy_from_slice(&part[first..]);
                    }
                });
                0
            }
            &Op::Join { parts } => {
                let (a, b) = (input(0), input(1));
                fill_rows(workers, out, rows, |row, out| {
                    let halves = a.row(row).chunks(a.width / parts).zip(b.row(row).chunks(b.width / parts));
                    for (part, (start, rest)) in out.chunks_mut((a.width + b.width) / parts).zip(halves) {
                        part[..start.len()].copy_from_slice(start);
                        part[start.len()..].copy_from_slice(rest);
                    }
                });
                0
            }
            &Op::Rotate { rope, head_dim, first } => {
                let (x, angles) = (input(0), space.angles.of(rope, batch, workers));
                fill_rows(workers, out, rows, |row, out| {
                    out.copy_from_slice(x.row(row));
                    for head in out.chunks_mut(head_dim) {
                        rotate(isa, &mut head[first..], program[rope].pairing, angles.row(row));
                    }
                });
                0
            }
            Op::Columns(kept) => {
                let x = input(0);
                fill_rows(workers, out, rows, |row, out| out.copy_from_slice(&x.row(row)[kept.clone()]));
                0
            }
            &Op::Activate(activation) => {
                let (gate, up) = (input(0), input(1));
                fill_rows(workers, out, rows, |row, out| activate(isa, activation, gate.row(row), up.row(row), out));
                0
            }
            &Op::Scale(factor) => {
                let (x, factor) = (input(0), workers.vector(factor)[0]);
                fill_rows(workers, out, rows, |row, out| scale(isa, x.row(row), factor, out));
                size_of_val(&factor) as u64
            }
            Op::ScaleByPosition(factor) => {
                let x = input(0);
                fill_rows(workers, out, rows, |row, out| {
                    scale(isa, x.row(row), factor.at(batch.rows[row].position), out)
                });
                0
            }
            &Op::SoftCap(cap) => {
                let x = input(0);
                fill_spans(workers, out, rows, |row, columns, out| soft_cap(isa, &x.row(row)[columns], cap, out));
                0
            }
            &Op::Clamp { low, high } => {
                map_values(workers, input(0), out, |_, value| value.clamp(low, high));
                0
            }
            Op::Gelu => {
                map_values(workers, input(0), out, |_, value| value / 2.0 * (1.0 + libm::erff(value / SQRT_2)));
                0
            }
            &Op::Standardize { factor, mean, scales } => {
                let [mean, scales] = [mean, scales].map(|vector| workers.vector(vector));
                map_values(workers, input(0), out, |column, value| (factor * value - mean[column]) * scales[column]);
                2 * size_of_val(mean) as u64
            }
            Op::Gate => {
                let (x, gates) = (input(0), input(1));
                fill_rows(workers, out, rows, |row, out| apply_sigmoid_gates(isa, x.row(row), gates.row(row), out));
                0
            }
            Op::SoftplusGate => {
                let (x, gates) = (input(0), input(1));
                fill_rows(workers, out, rows, |row, out| apply_softplus_gates(isa, x.row(row), gates.row(row), out));
                0
            }
            Op::Repeat(_) => {
                let x = input(0);
                fill_rows(workers, out, rows, |row, out| {
                    out.chunks_mut(x.width).for_each(|stream| stream.copy_from_slice(x.row(row)))
                });
                0
            }
            Op::MeanOfStreams(_) => {
                let (x, gates) = (input(0), (node.inputs.len() > 1).then(|| input(1)));
                fill_rows(workers, out, rows, |row, out| {
                    mean_of_streams(isa, x.row(row), gates.map(|gates| gates.row(row)), out)
                });
                0
            }
            &Op::HyperConnection { shape, scales, bias } => {
                let vectors = [scales, bias].map(|vector| workers.vector(vector));
                let inputs = [0, 1].map(input);
                let mixing = node.outputs.get(1).map(|&value| values.output(value));
                fill_rows(workers, out, rows, |row, out| {
                    // SAFETY: each row goes to one thread.
                    let mixing = mixing.map(|table| unsafe { table.row(row) });
                    hyper_connect(isa, shape, vectors, inputs.map(|input| input.row(row)), out, mixing);
                });
                0
            }
            Op::AddToStreams => {
                let [x, update, mixing] = [0, 1, 2].map(input);
                fill_rows(workers, out, rows, |row, out| {
                    add_to_streams(isa, x.row(row), update.row(row), mixing.row(row), out)
                });
                0
            }
            Op::KeepWanted => {
                let x = input(0);
                fill_rows(workers, out, rows, |row, out| out.copy_from_slice(x.row(batch.wanted[row] as usize)));
                0
            }
            Op::JoinRows(_) => {
                let x = input(0).values;
                fill_rows(workers, out, rows, |row, out| out.copy_from_slice(&x[block(row, out.len(), x.len())]));
                0
            }
            Op::Linear { projections, scale } => {
                let x = workers.encode(input(0), &mut space.input, projections.iter().map(|each| each.weight));
                let tensors = workers.tensors;
                let targets = projections.iter().zip(&node.outputs).map(|(projection, &output)| LinearOutput {
                    weight: tensors.files.matrix(program, projection.weight, 0),
                    scale: *scale,
                    bias: projection.bias.map(|bias| &tensors.vectors[bias.0][..]),
                    out: values.output(output),
                    first: 0,
                });
                project(workers, &x, rows, targets)
            }
            &Op::HeadLinear { weight, scale } => project_heads(workers, &mut space.input, weight, scale, input(0), out),
            Op::Route { .. } => self.route(node, rows),
            &Op::Ffn(gated) => feed_forward::dense(workers, space, gated, input(0), out),
            &Op::Experts(gated) => {
                feed_forward::routed(workers, space, gated, [input(0), input(1)], out, |all| Some(all.len()))
            }
            Op::Attention { .. }
            | Op::LatentAttention { .. }
            | Op::SparseAttention { .. }
            | Op::Index(_)
            | Op::Compress { .. } => self.run_paged(node, [cache, second_cache]),
            &Op::DeltaAttention { shape, weights } => {
                let delta = DeltaNode {
                    isa,
                    shape,
                    convolutions: weights.convolutions.map(|taps| workers.vector(taps)),
                    rates: workers.vector(weights.rates),
                    decay_bias: workers.vector(weights.decay_bias),
                    norm: (workers.vector(weights.norm.weight), weights.norm.eps),
                    mamba: weights.mamba.map(|mamba| [mamba.biases, mamba.skips].map(|own| workers.vector(own))),
                    runs: &batch.runs,
                    slots: StateSlots::new(shape, cache.expect("delta attention has states")),
                    inputs: [0, 1, 2].map(input),
                    decay: input(3),
                    beta: input(4),
                    gate: input(5),
                    out,
                };
                delta.run(workers)
            }
            Op::ShardChoices { experts, shards } => {
                self.split_between_ranks(node, *experts, shards, rows);
                0
            }
            &Op::Claim(gated) => {
                self.split_with_npu(node, gated, rows);
                0
            }
        }
    }
}

/// Gives each row of `out`, which nothing else refers to, to `fill`.
pub(super) fn fill_rows(
    workers: &mut Workers<'_>,
    out: SharedTable<'_, f32>,
    rows: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) {
    // SAFETY: each row goes to one thread.
    workers.for_rows(rows, |row| fill(row, unsafe { out.row(row) }));
}

/// Fills `out` with what `function` makes of each column's number and value in `x`.
fn map_values(
    workers: &mut Workers<'_>,
    x: InputRows<'_>,
    out: SharedTable<'_, f32>,
    function: impl Fn(usize, f32) -> f32 + Sync,
) {
    fill_rows(workers, out, x.rows(), |row, out| {
        for (column, (out, &value)) in out.iter_mut().zip(x.row(row)).enumerate() {
            *out = function(column, value);
        }
    });
}

/// As [`fill_rows`], for a span of columns at a time, so that one long row occupies every thread.
fn fill_spans(
    workers: &mut Workers<'_>,
    out: SharedTable<'_, f32>,
    rows: usize,
    fill: impl Fn(usize, Range<usize>, &mut [f32]) + Sync,
) {
    let spans = out.width.div_ceil(PIECE_COLUMNS);
    workers.team.run(rows * spans, |piece, _| {
        let row = piece / spans;
        let columns = block(piece % spans, PIECE_COLUMNS, out.width);
        // SAFETY: each row and span is one piece's.
        fill(row, columns.clone(), unsafe { out.cells(row, columns) });
    });
}
