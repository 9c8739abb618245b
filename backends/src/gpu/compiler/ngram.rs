//! Compiles the nodes that add an n-gram embedding to the residual streams.

use offload_kernels::{
    DilatedConvolution,
    gpu::{ConvolveDilated, GateNgram, Kernel},
};
use offload_placement::{Node, Region, TensorId};

use super::Compiler;

impl Compiler<'_> {
    pub(super) fn ngram_gate(&mut self, node: &Node, norms: [TensorId; 3], eps: f32) {
        let [x, keys, value] = [0, 1, 2].map(|input| node.inputs[input]);
        let width = self.program[value].width;
        self.run(Kernel::GateNgram(GateNgram {
            x: self.value(x),
            keys: self.value(keys),
            value: self.value(value),
            norms: norms.map(|weight| self.vector(weight)),
            eps,
            rows: self.rows(x),
            streams: self.program[x].width / width,
            width,
            sum: self.value(node.outputs[0]),
            normed: self.value(node.outputs[1]),
        }));
    }

    pub(super) fn dilated_convolution(&mut self, node: &Node, shape: DilatedConvolution, weights: TensorId) {
        self.run(Kernel::ConvolveDilated(ConvolveDilated {
            shape,
            input: self.value(node.inputs[0]),
            residual: self.value(node.inputs[1]),
            weights: self.vector(weights),
            run_table: self.storage[Region::RunTable(self.shape.frame)],
            runs: self.shape.runs,
            states: self.storage[Region::States(node.caches[0])],
            out: self.value(node.outputs[0]),
        }));
    }
}
