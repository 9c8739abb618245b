//! Matrix products, and the one kernel that adds, norms and rounds their input.

use offload_kernels::gpu::{Kernel, Multiply, Normalize, Prepare, Product, Routed, Slice, Sum};
use offload_placement::{Node, NodeId, Op, Projection, Region, TensorId};

use super::Compiler;

impl Compiler<'_> {
    /// Makes one kernel of up to two additions, a norm and the rounding that its reader needs. Counts the nodes.
    pub(super) fn sum_and_norm(&mut self, ids: &[NodeId]) -> usize {
        let graph = self.graph;
        let mut nodes = ids.iter().map(|&id| &graph[id]).peekable();
        let mut second = None;
        let mut add = nodes.next_if(|node| matches!(node.op, Op::Add { .. })).map(|node| (node, node.inputs[1]));
        if let Some((inner, _)) = add.filter(|(inner, _)| inner.op == Op::Add { scale: 1.0 }) {
            let readers = graph.nodes.iter().flat_map(|node| &node.inputs).filter(|&&input| input == inner.outputs[0]);
            let alone = readers.count() == 1;
            let adds_it = |outer: &&Node| matches!(outer.op, Op::Add { .. }) && outer.inputs[1] == inner.outputs[0];
            if let Some(outer) = nodes.next_if(|outer| alone && adds_it(outer)) {
                (add, second) = (Some((outer, inner.inputs[0])), Some(self.value(inner.inputs[1])));
            }
        }
        let input = add.map_or(graph[ids[0]].inputs[0], |(node, _)| node.inputs[0]);
        let mut result = add.map_or(input, |(node, _)| node.outputs[0]);
        let sum = add.and_then(|(node, addend)| match node.op {
            Op::Add { scale } => Some(Sum { addend: self.value(addend), second, scale, out: self.value(result) }),
            _ => None,
        });
        let norm = match nodes.peek() {
            Some(Node { op: Op::Norm(norm), inputs, outputs }) if inputs[0] == result => {
                result = outputs[0];
                nodes.next();
                Some(Normalize {
                    weight: self.storage[Region::Vector(norm.weight)],
                    eps: norm.eps,
                    out: self.value(result),
                })
            }
            _ => None,
        };
        let taken = ids.len() - nodes.len();
        let rounded =
            nodes.any(|reader| reader.inputs.first() == Some(&result) && self.multiplies_integers(&reader.op));
        let quantized = rounded.then(|| self.storage[Region::Quantized]);
        self.quantized = if rounded { Some(result) } else { self.quantized };
        let (rows, width) = (self.rows(input), graph[input].width);
        self.run(Kernel::Prepare(Prepare { input: self.value(input), rows, width, sum, norm, quantized }));
        taken
    }

    fn multiplies_integers(&self, op: &Op) -> bool {
        let is_integer = |tensor: TensorId| self.graph[tensor].format.is_integer();
        match *op {
            Op::Linear { ref projections, .. } => projections.iter().any(|projection| is_integer(projection.weight)),
            Op::Route { router, .. } => is_integer(router),
            Op::Ffn(gated) | Op::Experts(gated) => is_integer(gated.gate) || is_integer(gated.up),
            _ => false,
        }
    }

    fn quantize(&mut self, input: Slice, [rows, width]: [usize; 2], to: Region) -> Slice {
        let quantized = self.storage[to];
        self.run(Kernel::Prepare(Prepare { input, rows, width, sum: None, norm: None, quantized: Some(quantized) }));
        quantized
    }

    /// Multiplies a node's first input.
    pub(super) fn multiply(&mut self, node: &Node, products: Vec<Product>, routed: Option<Routed>) {
        let x = node.inputs[0];
        let (input, rows) = (self.value(x), self.rows(x));
        let integers = self.multiplies_integers(&node.op);
        if integers && self.quantized.replace(x) != Some(x) {
            self.quantize(input, [rows, self.graph[x].width], Region::Quantized);
        }
        let quantized = integers.then(|| self.storage[Region::Quantized]);
        self.run(Kernel::Multiply(Multiply { phase: self.shape.phase, rows, input, quantized, products, routed }));
    }

    /// A product for each part of a matrix.
    pub(super) fn products(&self, tensor: TensorId, out: Slice) -> Vec<Product> {
        let width = self.graph[tensor].rows;
        let parts = self.storage.matrix(self.graph, tensor);
        parts
            .map(|(first, matrix)| Product { matrix, scale: 1.0, bias: None, gated: false, out, width, first })
            .collect()
    }

    pub(super) fn linear(&mut self, node: &Node, projections: &[Projection], scale: f32) {
        let products = projections.iter().zip(&node.outputs).flat_map(|(projection, &out)| {
            let bias = projection.bias.map(|bias| self.storage[Region::Vector(bias)]);
            self.products(projection.weight, self.value(out)).into_iter().map(move |part| Product {
                scale,
                bias,
                ..part
            })
        });
        self.multiply(node, products.collect(), None);
    }

    /// Gate and up write [`Region::Hidden`], which down reads.
    pub(super) fn gated(&mut self, node: &Node, [gate, up, down]: [Vec<Product>; 3], routed: Option<Routed>) {
        let up = up.into_iter().map(|product| Product { gated: true, ..product });
        self.multiply(node, gate.into_iter().chain(up).collect(), routed);
        let (rows, input, matrix) = (self.rows(node.inputs[0]), self.storage[Region::Hidden], down[0].matrix);
        let size = [rows * routed.map_or(1, |routed| routed.used), matrix.columns];
        let quantized = matrix.format.is_integer().then(|| self.quantize(input, size, Region::HiddenQuantized));
        let routed = routed.map(|routed| Routed { input_per_choice: true, ..routed });
        self.run(Kernel::Multiply(Multiply {
            phase: self.shape.phase,
            rows,
            input,
            quantized,
            products: down,
            routed,
        }));
    }
}
