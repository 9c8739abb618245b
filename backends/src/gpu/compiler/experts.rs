//! Compiles the nodes of a mixture of experts. They come in separate steps, so that streaming can upload experts in
//! between.

use offload_kernels::{
    Phase,
    gpu::{Claim, GroupChoices, IdentityExperts, Kernel, Matrix, MixExperts, Product, Route, Routed, Slice},
};
use offload_placement::{GatedFfn, Node, Op, Region, TensorId};

use super::{Compiler, products::MatmulInput};
use crate::gpu::{GpuCommand, pieces::slot_layout, storage::matrix_at};

impl Compiler<'_> {
    pub(super) fn slot_table(&self, gated: GatedFfn) -> Slice {
        let (block, stride) = (self.storage.cached.binary_search(&gated.gate), self.storage.table_stride);
        block.map_or_else(
            |_| self.storage[Region::EverySlot],
            |block| self.storage[Region::SlotTables].part(block * stride, stride),
        )
    }

    /// The router's product, and its top-k.
    pub(super) fn route(&mut self, node: &Node) {
        let Op::Route { router, logit_scale, bias, selection_bias, expert_scales, routing } = node.op else {
            unreachable!("the node is a router");
        };
        let (scores, x) = (self.storage[Region::Hidden], node.inputs[0]);
        let [bias, selection_bias, expert_scales] =
            [bias, selection_bias, expert_scales].map(|vector| vector.map(|vector| self.vector(vector)));
        let parts = self.products(router, scores).into_iter();
        self.multiply(node, parts.map(|part| Product { scale: logit_scale, bias, ..part }).collect(), None);

        let (input, width) = (self.value(x), self.program[x].width);
        self.run(Kernel::Route(Route {
            scores,
            named: node.inputs.get(1).map(|&named| self.value(named)),
            selection_bias,
            expert_scales,
            rows: self.rows(node.outputs[0]),
            routing,
            choices: self.value(node.outputs[0]),
            identity: node.outputs.get(1).map(|&out| IdentityExperts { input, width, out: self.value(out) }),
        }));
    }

    /// Takes the choices that `slots` has a slot for.
    pub fn claim(&mut self, node: &Node, slots: Slice) {
        let [choices, taken, left] = [node.inputs[0], node.outputs[0], node.outputs[1]].map(|value| self.value(value));
        self.run(Kernel::Claim(Claim { choices, count: choices.bytes / 8, slots, taken, left }));
    }

    /// Shows the host all the choices that a claim is about.
    pub fn send_choices(&mut self, claim: &Node) {
        let to = self.storage.ports[self.shape.frame].routing.expect("a plan with claims has this staging");
        self.commands.push(GpuCommand::Send { from: self.value(claim.inputs[0]), to, offset: 0 });
    }

    /// Where a prompt's choices are sorted by expert. Generated rows need no such list.
    fn groups(&self) -> Option<Slice> {
        (self.shape.phase == Phase::Prefill).then(|| self.storage[Region::Groups])
    }

    fn group(&mut self, choices: Slice, experts: usize) {
        if let Some(groups) = self.groups() {
            self.run(Kernel::GroupChoices(GroupChoices { choices, count: choices.bytes / 8, experts, groups }));
        }
    }

    /// Each head is an expert that every row chooses, with an input of its own.
    pub(super) fn head_linear(&mut self, node: &Node, weight: TensorId, scale: f32) {
        let (x, heads, storage) = (node.inputs[0], self.program[weight].matrices, self.storage);
        let input = MatmulInput { values: self.value(x), rows: self.rows(x), rounded: Region::Quantized, name: None };
        let choices = storage[Region::EveryHead(heads)].part(0, 8 * input.rows * heads);
        self.group(choices, heads);
        let (slots, groups) = (storage[Region::EverySlot], self.groups());
        let routed = Routed { choices, experts: heads, used: heads, slots, groups, input_per_choice: true };
        let stack = matrix_at(&self.program[weight], storage[Region::Stack(weight)]);
        let product = Product { scale, ..Product::plain(stack, self.value(node.outputs[0])) };
        self.multiply_input(input, &[product], Some(routed));
    }

    /// The first step of an experts node: those that are resident or cached.
    pub fn held_experts(&mut self, node: &Node, gated: GatedFfn) {
        self.group(self.value(node.inputs[1]), self.program[gated.gate].matrices);
        let slots = self.slot_table(gated);
        if let Some(bank) = self.storage.bank_of(gated.gate) {
            return self.scattered_experts(node, gated, bank, slots);
        }
        let stack = |tensor| matrix_at(&self.program[tensor], self.storage[Region::Stack(tensor)]);
        self.experts(node, gated, gated.tensors().map(stack).collect(), slots);
    }

    /// Multiplies the experts that lie in `memory`, each at the offset that `slots` gives it.
    pub fn scattered_experts(&mut self, node: &Node, gated: GatedFfn, memory: Slice, slots: Slice) {
        let stacks = slot_layout(self.program, gated).map(|(tensor, offset)| {
            let data = memory.part(offset, memory.bytes - offset);
            Matrix { is_scattered: true, ..matrix_at(&self.program[tensor], data) }
        });
        self.experts(node, gated, stacks.collect(), slots);
    }

    /// Writes the part of each choice whose expert has a slot in `stacks`, one for each of [`GatedFfn::tensors`].
    fn experts(&mut self, node: &Node, gated: GatedFfn, stacks: Vec<Matrix>, slots: Slice) {
        let routed = Routed {
            choices: self.value(node.inputs[1]),
            experts: self.program[gated.gate].matrices,
            used: self.program.experts_used(node),
            slots,
            groups: self.groups(),
            input_per_choice: false,
        };
        let products = gated.tensors().zip(stacks).map(|(tensor, stack)| {
            let out = if tensor == gated.down { Region::Parts } else { Region::Hidden };
            vec![Product::plain(stack, self.storage[out])]
        });
        self.gated(node, gated, products.collect(), Some(routed));
    }

    /// The last step of an experts node.
    pub fn mix(&mut self, node: &Node) {
        let (out, used) = (node.outputs[0], self.program.experts_used(node));
        let (parts, choices) = (self.storage[Region::Parts], self.value(node.inputs[1]));
        let (rows, width) = (self.rows(out), self.program[out].width);
        self.run(Kernel::MixExperts(MixExperts { parts, choices, rows, used, width, out: self.value(out) }));
    }
}
