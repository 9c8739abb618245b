//! Compiles matrix products, and the fused kernel that adds, norms and quantizes their input.

use offload_kernels::gpu::{
    Elementwise, Function, InputQuantization, Kernel, Multiply, Normalize, Prepare, Product, QuantizeChosen,
    QuantizeRows, ResidualAdd, Routed, Slice,
};
use offload_placement::{GatedFfn, Node, NodeId, Norm, Op, Projection, Region, TensorId, ValueId};

use super::Compiler;

/// The activations that one or more matrices multiply.
#[derive(Clone, Copy)]
pub(super) struct MatmulInput {
    pub values: Slice,
    /// Rows of the batch.
    pub rows: usize,
    /// Where its int8 copy goes.
    pub rounded: Region,
    /// The graph's name for it, if later nodes could use the same int8 copy.
    pub name: Option<ValueId>,
}

impl Compiler<'_> {
    /// Fuses up to two additions, a norm, and the quantization that its reader needs. Returns how many nodes that took.
    pub(super) fn sum_and_norm(&mut self, ids: &[NodeId]) -> usize {
        let program = self.program;
        let (mut taken, sum) = self.leading_sum(ids);
        let input = program[ids[taken.saturating_sub(1)]].inputs[0];
        let mut result = if taken > 0 { program[ids[taken - 1]].outputs[0] } else { input };

        let mut norm = None;
        if let Some(node) = ids.get(taken).map(|&id| &program[id])
            && let Op::Norm(Norm { weight, eps }) = node.op
            && node.inputs[0] == result
        {
            result = node.outputs[0];
            norm = Some(Normalize { weight: Some(self.vector(weight)), sets: 1, eps, out: self.value(result) });
            taken += 1;
        }

        let later = ids[taken..].iter().map(|&id| &program[id]);
        let mut readers = later.filter(|node| node.inputs.first() == Some(&result));
        let mut quantized = None;
        if readers.find_map(|reader| self.first_rounding(&reader.op)) == Some(InputQuantization::Groups) {
            quantized = Some(self.storage[Region::Quantized]);
            self.quantized = Some((result, InputQuantization::Groups));
        }
        let (rows, width) = (self.rows(input), program[input].width);
        self.run(Kernel::Prepare(Prepare { input: self.value(input), rows, width, sum, norm, quantized }));
        taken
    }

    /// How many of the first nodes are additions that one kernel can make, and their sum.
    fn leading_sum(&self, ids: &[NodeId]) -> (usize, Option<ResidualAdd>) {
        let first = &self.program[ids[0]];
        let Op::Add { scale: first_scale } = first.op else { return (0, None) };
        let inner_sum = first.outputs[0];
        let readers = self.program.nodes().iter().flat_map(|node| &node.inputs).filter(|&&input| input == inner_sum);
        // In `x + scale * (a + b)`, the inner sum need not be stored if nothing else reads it.
        if let Some(outer) = ids.get(1).map(|&id| &self.program[id])
            && let Op::Add { scale } = outer.op
            && outer.inputs[1] == inner_sum
            && first_scale == 1.0
            && readers.count() == 1
        {
            let [addend, second, out] = [first.inputs[0], first.inputs[1], outer.outputs[0]].map(|it| self.value(it));
            return (2, Some(ResidualAdd { addend, second: Some(second), scale, out }));
        }
        let (addend, out) = (self.value(first.inputs[1]), self.value(inner_sum));
        (1, Some(ResidualAdd { addend, second: None, scale: first_scale, out }))
    }

    /// How an operation first needs its whole input quantized, if at all.
    fn first_rounding(&self, op: &Op) -> Option<InputQuantization> {
        let rounding = |tensor: TensorId| InputQuantization::of(self.program[tensor].format);
        match *op {
            Op::Linear { ref projections, .. } => projections.iter().find_map(|projection| rounding(projection.weight)),
            Op::Route { router, .. } => rounding(router),
            Op::Ffn(gated) | Op::Experts(gated) => rounding(gated.gate).or(rounding(gated.up)),
            _ => None,
        }
    }

    /// If its rows are `chosen`, only those of the experts that have a slot are needed. Streaming has few at a time.
    fn quantize(
        &mut self,
        (input, chosen): (Slice, Option<Routed>),
        [rows, width]: [usize; 2],
        rounding: InputQuantization,
        quantized: Slice,
    ) {
        let rotated = (rounding == InputQuantization::RotatedRows).then(|| self.storage[Region::Rotated]);
        self.run(match (rounding, chosen) {
            (InputQuantization::Groups, Some(Routed { experts, slots, groups: Some(groups), .. })) => {
                Kernel::QuantizeChosen(QuantizeChosen { input, count: rows, width, experts, slots, groups, quantized })
            }
            (InputQuantization::Groups, _) => {
                Kernel::Prepare(Prepare { input, rows, width, sum: None, norm: None, quantized: Some(quantized) })
            }
            _ => Kernel::QuantizeRows(QuantizeRows { input, rows, width, rotated, quantized }),
        });
    }

    /// Makes one kernel of each run of products that take the same rounding, after quantizing the input for them.
    pub(super) fn multiply_input(&mut self, given: MatmulInput, products: &[Product], routed: Option<Routed>) {
        let (MatmulInput { values: input, rows, .. }, phase) = (given, self.shape.phase);
        let chosen = routed.filter(|routed| routed.input_per_choice);
        let inputs = rows * chosen.map_or(1, |chosen| chosen.used);
        let rounding_of = |product: &Product| InputQuantization::of(product.matrix.format);
        for alike in products.chunk_by(|a, b| rounding_of(a) == rounding_of(b)) {
            let mut quantized = None;
            if let Some(rounding) = rounding_of(&alike[0]) {
                let (to, wanted) = (self.storage[given.rounded], given.name.map(|name| (name, rounding)));
                if wanted.is_none() || wanted != self.quantized {
                    self.quantize((input, chosen), [inputs, alike[0].matrix.columns], rounding, to);
                }
                if given.rounded == Region::Quantized {
                    self.quantized = wanted;
                }
                quantized = Some(to);
            }
            let (products, codebooks) = (alike.to_vec(), self.storage.get(Region::Codebooks));
            self.run(Kernel::Multiply(Multiply { phase, rows, input, quantized, products, codebooks, routed }));
        }
    }

    /// Multiplies a node's first input.
    pub(super) fn multiply(&mut self, node: &Node, products: Vec<Product>, routed: Option<Routed>) {
        let x = node.inputs[0];
        let input =
            MatmulInput { values: self.value(x), rows: self.rows(x), rounded: Region::Quantized, name: Some(x) };
        self.multiply_input(input, &products, routed);
    }

    /// A product for each part of a matrix.
    pub(super) fn products(&self, tensor: TensorId, out: Slice) -> Vec<Product> {
        let (width, parts) = (self.program[tensor].rows, self.storage.matrix(self.plan, tensor));
        parts.map(|(first, matrix)| Product { width, first, ..Product::plain(matrix, out) }).collect()
    }

    pub(super) fn linear(&mut self, node: &Node, projections: &[Projection], scale: f32) {
        let products = projections.iter().zip(&node.outputs).flat_map(|(projection, &out)| {
            let bias = projection.bias.map(|bias| self.vector(bias));
            let parts = self.products(projection.weight, self.value(out)).into_iter();
            parts.map(move |part| Product { scale, bias, ..part })
        });
        self.multiply(node, products.collect(), None);
    }

    /// Gate and up write [`Region::Hidden`], which down reads. `products` has the parts of each of [`GatedFfn::tensors`].
    pub(super) fn gated(
        &mut self,
        node: &Node,
        gated: GatedFfn,
        mut products: Vec<Vec<Product>>,
        routed: Option<Routed>,
    ) {
        let biases = gated.biases.iter().flatten().skip(usize::from(!gated.has_gate()));
        for (parts, &bias) in products.iter_mut().zip(biases) {
            parts.iter_mut().for_each(|part| part.bias = Some(self.vector(bias)));
        }
        let down = products.pop().expect("down is the last");
        if let [_, up] = &mut products[..] {
            up.iter_mut().for_each(|part| part.gated = Some(gated.activation));
        }
        self.multiply(node, products.concat(), routed);
        let (values, rows) = (self.storage[Region::Hidden], self.rows(node.inputs[0]));
        if !gated.has_gate() {
            let count = rows * routed.map_or(1, |routed| routed.used) * self.program[gated.up].rows;
            let function = Function::Activate { activation: gated.activation, up: values };
            self.run(Kernel::Elementwise(Elementwise { input: values, count, function, out: values }));
        }
        let hidden = MatmulInput { values, rows, rounded: Region::HiddenQuantized, name: None };
        self.multiply_input(hidden, &down, routed.map(|routed| Routed { input_per_choice: true, ..routed }));
    }
}
