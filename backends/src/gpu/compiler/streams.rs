//! Compiles the nodes of hyper-connections, which work on several residual streams.

use offload_kernels::gpu::{Kernel, MixStreams, StreamStep};
use offload_placement::{Node, Op};

use super::Compiler;

impl Compiler<'_> {
    pub(super) fn streams(&mut self, node: &Node) {
        let input = |index: usize| self.value(node.inputs[index]);
        let width_of = |index: usize| self.program[node.inputs[index]].width;
        let (count, step) = match node.op {
            Op::Repeat(count) => (count, StreamStep::Repeat),
            Op::MeanOfStreams(count) => (count, StreamStep::Mean { gates: (node.inputs.len() > 1).then(|| input(1)) }),
            Op::HyperConnection { shape, scales, bias } => {
                let [scales, bias] = [scales, bias].map(|vector| self.vector(vector));
                let mixing = node.outputs.get(1).map(|&mixing| self.value(mixing));
                (shape.streams, StreamStep::Connect { shape, logits: input(1), scales, bias, mixing })
            }
            Op::AddToStreams => {
                let count = width_of(0) / width_of(1);
                (count, StreamStep::Add { update: input(1), mixing: input(2), has_matrix: width_of(2) > count })
            }
            _ => unreachable!("no other node has streams"),
        };
        let result = node.outputs[0];
        let width = width_of(0).max(self.program[result].width) / count;
        let (rows, out) = (self.rows(result), self.value(result));
        self.run(Kernel::MixStreams(MixStreams { input: input(0), rows, count, width, step, out }));
    }
}
