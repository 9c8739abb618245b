//! Claims and routed experts, in the steps between which streaming does its own work.

use offload_kernels::{
    Phase,
    gpu::{Claim, Group, Kernel, Matrix, Mix, Product, Routed, Slice},
};
use offload_placement::{Gated, Node, Region, table_stride};

use super::Compiler;
use crate::gpu::Command;

impl Compiler<'_> {
    pub(super) fn slot_table(&self, gated: Gated) -> Slice {
        let (block, stride) =
            (self.plan.cache.slots.keys().position(|&gate| gate == gated.gate), table_stride(self.plan));
        block.map_or_else(
            || self.storage[Region::EverySlot],
            |block| self.storage[Region::SlotTables].part(block * stride, stride),
        )
    }

    /// Takes the choices that `slots` has a slot for.
    pub fn claim(&mut self, node: &Node, slots: Slice) {
        let [choices, taken, left] = [node.inputs[0], node.outputs[0], node.outputs[1]].map(|value| self.value(value));
        self.run(Kernel::Claim(Claim { choices, count: choices.bytes / 8, slots, taken, left }));
    }

    /// Shows the host all the choices that a claim is about.
    pub fn send_choices(&mut self, claim: &Node) {
        let to = self.storage.ports[self.shape.lane].routing.expect("a plan with claims has this staging");
        self.commands.push(Command::Send { from: self.value(claim.inputs[0]), to, offset: 0 });
    }

    /// The first step of an experts node: those that are resident or cached.
    pub fn held_experts(&mut self, node: &Node, gated: Gated) {
        if self.shape.phase == Phase::Prefill {
            let (choices, experts) = (self.value(node.inputs[1]), self.graph[gated.gate].matrices);
            self.run(Kernel::Group(Group {
                choices,
                count: choices.bytes / 8,
                experts,
                groups: self.storage[Region::Groups],
            }));
        }
        self.experts(node, gated, self.storage.stacks(gated), self.slot_table(gated));
    }

    /// Writes the part of each choice whose expert has a slot in `stacks`.
    pub fn experts(&mut self, node: &Node, gated: Gated, stacks: [Slice; 3], slots: Slice) {
        let routed = Routed {
            choices: self.value(node.inputs[1]),
            experts: self.graph[gated.gate].matrices,
            used: self.graph.experts_used(node),
            slots,
            groups: (self.shape.phase == Phase::Prefill).then(|| self.storage[Region::Groups]),
            input_per_choice: false,
        };
        let products = [Region::Hidden, Region::Hidden, Region::Parts];
        let products = std::array::from_fn(|index| {
            let (tensor, out) = (&self.graph[gated.tensors()[index]], self.storage[products[index]]);
            let matrix =
                Matrix { data: stacks[index], format: tensor.format, rows: tensor.rows, columns: tensor.columns };
            vec![Product { matrix, scale: 1.0, bias: None, gated: false, out, width: tensor.rows, first: 0 }]
        });
        self.gated(node, products, Some(routed));
    }

    /// The last step of an experts node.
    pub fn mix(&mut self, node: &Node) {
        let (out, used) = (node.outputs[0], self.graph.experts_used(node));
        let (parts, choices) = (self.storage[Region::Parts], self.value(node.inputs[1]));
        let (rows, width) = (self.rows(out), self.graph[out].width);
        self.run(Kernel::Mix(Mix { parts, choices, rows, used, width, out: self.value(out) }));
    }
}
