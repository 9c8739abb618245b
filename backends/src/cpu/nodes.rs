//! Runs one node of the graph.

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use offload_kernels::{
    KvFormat,
    cpu::{KvPages, add_scaled, dequantize, rms_norm, route},
};
use offload_placement::{Node, Op, RopeId};

use super::{
    Workspace,
    arena::Values,
    attention::Block,
    feed_forward,
    linear::{Target, project},
    memory::{Input, Table},
    workers::Workers,
};
use crate::Batch;

/// One segment's state from node to node.
pub(super) struct SegmentRun<'a> {
    pub workers: Workers<'a>,
    pub space: &'a mut Workspace,
    pub values: Values<'a>,
    pub batch: &'a Batch,
    pub kv_format: KvFormat,
    /// The rotation whose angles the workspace holds for this batch.
    pub angles_of: Option<RopeId>,
}

impl SegmentRun<'_> {
    /// Runs `node`, which has a `cache` if it attends. Returns the bytes of weights and cache read.
    pub fn run(&mut self, node: &Node, cache: Option<&mut MmapMut>) -> u64 {
        let Self { workers, space, values, batch, .. } = self;
        let (isa, graph) = (workers.isa, workers.graph);
        let rows = batch.count(graph[node.outputs[0]].rows);
        if rows == 0 {
            return 0;
        }
        let (input, out) = (|index: usize| values.input(node.inputs[index]), values.output(node.outputs[0]));
        match &node.op {
            &Op::Embed { table, scale } => {
                let table = workers.matrix(table, 0);
                fill_rows(workers, out, rows, |row, out| {
                    dequantize(table, batch.rows[row].token as usize, out);
                    out.iter_mut().for_each(|value| *value *= scale);
                });
                (rows * table.row_bytes()) as u64
            }
            Op::Norm(norm) => {
                let (x, weight) = (input(0), workers.vector(norm.weight));
                fill_rows(workers, out, rows, |row, out| rms_norm(isa, x.row(row), weight, norm.eps, out));
                size_of_val(weight) as u64
            }
            &Op::Add { scale } => {
                let (a, b) = (input(0), input(1));
                fill_rows(workers, out, rows, |row, out| {
                    out.copy_from_slice(a.row(row));
                    add_scaled(isa, out, b.row(row), scale);
                });
                0
            }
            Op::KeepWanted => {
                let x = input(0);
                fill_rows(workers, out, rows, |row, out| out.copy_from_slice(x.row(batch.wanted[row] as usize)));
                0
            }
            Op::Linear { projections, scale } => {
                let x = workers.encode(input(0), &mut space.input, projections.iter().map(|each| each.weight));
                let tensors = workers.tensors;
                let targets = projections.iter().zip(&node.outputs).map(|(projection, &output)| Target {
                    weight: tensors.files.matrix(graph, projection.weight, 0),
                    scale: *scale,
                    bias: projection.bias.map(|bias| &tensors.vectors[bias.0][..]),
                    out: values.output(output),
                });
                project(workers, &x, rows, targets)
            }
            &Op::Route { router, routing } => {
                let x = workers.encode(input(0), &mut space.input, [router].into_iter());
                let logits = Table::new(cast_slice_mut(&mut space.partial), rows, routing.experts);
                let target = Target { weight: workers.matrix(router, 0), scale: 1.0, bias: None, out: logits };
                let bytes = project(workers, &x, rows, [target]);
                let logits = Input { values: cast_slice(&space.partial), width: routing.experts };
                fill_rows(workers, out, rows, |row, out| route(routing, logits.row(row), cast_slice_mut(out)));
                bytes
            }
            &Op::Ffn(gated) => feed_forward::dense(workers, space, gated, input(0), out),
            &Op::Experts(gated) => feed_forward::routed(workers, space, gated, [input(0), input(1)], out),
            &Op::Attention { shape, rope, head_norms } => {
                if self.angles_of.replace(rope) != Some(rope) {
                    let angles = Table::new(cast_slice_mut(&mut space.angles), rows, shape.head_dim);
                    fill_rows(workers, angles, rows, |row, out| graph[rope].angles(batch.rows[row].position, out));
                }
                let (cache, kv_shape) = (cache.expect("attention has a cache"), shape.kv_shape(self.kv_format));
                for &(from, to) in &batch.page_copies {
                    let [from, to] = [from, to].map(|page| page as usize * kv_shape.page_bytes());
                    cache.copy_within(from..from + kv_shape.page_bytes(), to);
                }
                let block = Block {
                    isa,
                    shape,
                    pairing: graph[rope].pairing,
                    head_norms: head_norms.map(|norms| norms.map(|norm| (workers.vector(norm.weight), norm.eps))),
                    angles: Input { values: cast_slice(&space.angles), width: shape.head_dim },
                    batch,
                    cache: KvPages::new(kv_shape, cache),
                    inputs: [0, 1, 2].map(input),
                    out,
                };
                block.run(workers, &mut space.partial)
            }
            Op::Claim(_) => unreachable!("only a device that caches experts claims them"),
        }
    }
}

/// Gives each row of `out`, which nothing else refers to, to `fill`.
fn fill_rows(workers: &mut Workers<'_>, out: Table<'_, f32>, rows: usize, fill: impl Fn(usize, &mut [f32]) + Sync) {
    // SAFETY: each row goes to one thread.
    workers.for_rows(rows, |row| fill(row, unsafe { out.row(row) }));
}
