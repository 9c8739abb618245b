//! Compiles the nodes that treat each row on its own: copies of parts of rows, norms, RoPE and elementwise functions.

use std::ops::Range;

use offload_kernels::gpu::{
    Elementwise, Function, GatherRows, JoinParts, Kernel, LayerNorm, Normalize, Prepare, RotateHeads, SliceColumns,
    SplitParts,
};
use offload_placement::{Node, NodeId, Norm, Region, RopeId, TensorId};

use super::Compiler;

impl Compiler<'_> {
    pub(super) fn keep_wanted(&mut self, node: &Node) {
        let (input, out) = (node.inputs[0], node.outputs[0]);
        self.run(Kernel::GatherRows(GatherRows {
            input: self.value(input),
            indices: self.storage[Region::Wanted(self.shape.frame)],
            rows: self.rows(out),
            width: self.program[input].width,
            out: self.value(out),
        }));
    }

    pub(super) fn split(&mut self, node: &Node, parts: usize) {
        let outputs = [node.outputs[0], node.outputs[1]];
        self.run(Kernel::SplitParts(SplitParts {
            input: self.value(node.inputs[0]),
            parts: self.rows(outputs[0]) * parts,
            widths: outputs.map(|out| self.program[out].width / parts),
            outs: outputs.map(|out| self.value(out)),
        }));
    }

    pub(super) fn columns(&mut self, id: NodeId, kept: Range<usize>) {
        let ([input], out, rows) = self.operands(id);
        let input_width = self.program[self.program[id].inputs[0]].width;
        let (first, width) = (kept.start, kept.len());
        self.run(Kernel::SliceColumns(SliceColumns { input, rows, input_width, first, width, out }));
    }

    /// Each head is normed as a row of its own.
    pub(super) fn head_norm(&mut self, id: NodeId, width: usize, weight: Option<TensorId>, eps: f32) {
        let ([input], out, _) = self.operands(id);
        let sets = weight.map_or(1, |weight| self.program[weight].columns / width);
        let norm = Some(Normalize { weight: weight.map(|weight| self.vector(weight)), sets, eps, out });
        let heads = out.bytes / 4 / width;
        self.run(Kernel::Prepare(Prepare { input, rows: heads, width, sum: None, norm, quantized: None }));
    }

    pub(super) fn layer_norm(&mut self, id: NodeId, norm: Norm, bias: TensorId) {
        let ([input], out, rows) = self.operands(id);
        let (weight, bias, width) = (self.vector(norm.weight), self.vector(bias), out.bytes / 4 / rows);
        self.run(Kernel::LayerNorm(LayerNorm { input, rows, width, weight, bias, eps: norm.eps, out }));
    }

    pub(super) fn join(&mut self, id: NodeId, parts: usize) {
        let (inputs, out, rows) = self.operands(id);
        let parts = rows * parts;
        self.run(Kernel::JoinParts(JoinParts {
            inputs,
            parts,
            widths: inputs.map(|input| input.bytes / 4 / parts),
            out,
        }));
    }

    pub(super) fn rotate_heads(&mut self, id: NodeId, rope: RopeId, head_dim: usize, first: usize) {
        let ([input], out, rows) = self.operands(id);
        let (rotated_dims, pairing) = (first..first + self.program[rope].width(), self.program[rope].pairing);
        let (angles, width) = (self.storage[Region::Angles(self.shape.frame, rope)], out.bytes / 4 / rows);
        self.run(Kernel::RotateHeads(RotateHeads { input, rows, width, head_dim, rotated_dims, angles, pairing, out }));
    }

    pub(super) fn elementwise(&mut self, node: &Node, function: Function) {
        let (input, out) = (self.value(node.inputs[0]), self.value(node.outputs[0]));
        self.run(Kernel::Elementwise(Elementwise { input, count: out.bytes / 4, function, out }));
    }
}
