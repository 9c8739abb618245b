//! Mutation testing: puts a bug into a fixture's graph, which the comparison with transformers must catch.

use std::collections::BTreeMap;

use offload::{
    Phase,
    internals::placement::{Op, Port, Program},
};
use offload_kernels::{Activation, Rope};

use crate::support::fixtures::{self, EXACT, Fixture};

/// Puts a bug into a fixture's graph, and fails unless its logits then differ from transformers' in prefill and decode.
#[track_caller]
pub fn assert_caught(name: &str, mistake: impl Fn(&Program) -> Program) {
    let fixture = Fixture::named(name);
    let (mut network, reference) = (fixture.network(), fixture.reference());
    network.program = mistake(&network.program);
    let mut engine = fixtures::load(&network, &fixtures::cpu(), &fixtures::limits());
    for phase in [Phase::Prefill, Phase::Decode] {
        let distance = reference.distance(&reference.run(&mut engine, phase));
        assert!(distance > 10.0 * EXACT, "{name} is off by only {distance} in {phase:?}");
    }
}

/// The same program, built again with each operation and each rotation edited.
fn rebuilt(program: &Program, edit_op: &impl Fn(&mut Op), edit_rope: &impl Fn(&mut Rope)) -> Program {
    let mut edited = Program::default();
    for tensor in program.tensors() {
        edited.add_tensor(tensor.clone());
    }
    for mut rope in program.ropes().iter().cloned() {
        edit_rope(&mut rope);
        edited.add_rope(rope);
    }
    let mut new_caches = BTreeMap::new();
    for node in program.nodes() {
        let mut op = node.op.clone();
        edit_op(&mut op);
        let caches = node.caches.iter().zip(op.caches());
        let caches = caches.map(|(old, new)| *new_caches.entry(old).or_insert_with(|| edited.add_cache(new))).collect();
        edited.enter(node.unit);
        edited.push_with(op, &node.inputs, caches);
    }
    edited.add_output(Port::Logits, program.logits());
    edited
}

/// A mistake that applies `edit` to every operation.
pub fn in_each_op(edit: impl Fn(&mut Op)) -> impl Fn(&Program) -> Program {
    move |program| rebuilt(program, &edit, &|_| {})
}

/// A mistake that applies `edit` to every RoPE table.
pub fn in_each_rope(edit: impl Fn(&mut Rope)) -> impl Fn(&Program) -> Program {
    move |program| rebuilt(program, &|_| {}, &edit)
}

pub fn lengthen_window(op: &mut Op) {
    if let Op::Attention { shape, .. } = op {
        shape.window = shape.window.map(|window| window + 1);
    }
}

pub fn use_plain_silu_in_experts(op: &mut Op) {
    if let Op::Experts(gated) = op {
        gated.activation = Activation::SILU;
    }
}

pub fn use_plain_silu_in_ffn(op: &mut Op) {
    if let Op::Ffn(gated) = op {
        gated.activation = Activation::SILU;
    }
}
