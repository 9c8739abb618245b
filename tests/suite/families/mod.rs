//! Every family, in both containers, against transformers.

mod gemma;
mod gguf_keys;
mod heads;
mod hyper_connected;
mod indexed;
mod layouts;
mod llama2c;
mod mamba;
mod mimo;
mod mistral;
mod mixtures;
mod published;
mod qwen4;

use std::collections::{BTreeMap, BTreeSet};

use offload::{
    Checkpoint, Phase,
    internals::{
        models::Network,
        placement::{Op, Port, Program, Role, Rows},
    },
};
use offload_kernels::{Activation, Delta, Pairing, Rope, Routing};

use crate::support::fixtures::{self, EXACT, FIXTURES, Fixture};

#[test]
fn every_fixture_matches_transformers() {
    FIXTURES.iter().for_each(|fixture| fixture.check(&fixtures::cpu()));
}

/// Makes a mistake in the graph, and fails unless the comparison then fails in both phases.
#[track_caller]
fn assert_caught(name: &str, mistake: impl Fn(&Program) -> Program) {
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

fn in_each_op(edit: impl Fn(&mut Op)) -> impl Fn(&Program) -> Program {
    move |program| rebuilt(program, &edit, &|_| {})
}

fn in_each_rope(edit: impl Fn(&mut Rope)) -> impl Fn(&Program) -> Program {
    move |program| rebuilt(program, &|_| {}, &edit)
}

#[test]
fn a_broken_rope_is_caught() {
    assert_caught("llama.gguf", in_each_rope(|rope| rope.pairing = Pairing::Halves));
    assert_caught("qwen2-yarn", in_each_rope(|rope| rope.magnitude = 1.0));
    assert_caught("llama", in_each_rope(|rope| rope.frequencies[3] *= 1.1));
}

#[test]
fn broken_routing_is_caught() {
    for name in ["mixtral", "granitemoe", "qwen3_moe", "qwen3_moe-mixed"] {
        let flip = |op: &mut Op| {
            if let Op::Route { routing, .. } = op {
                routing.normalize = !routing.normalize;
            }
        };
        assert_caught(name, in_each_op(flip));
    }
}

#[test]
fn each_refinement_of_routing_shows() {
    let routing = |edit: fn(&mut Routing)| {
        in_each_op(move |op| {
            if let Op::Route { routing, .. } = op {
                edit(routing);
            }
        })
    };
    assert_caught("deepseek_v2", routing(|routing| routing.groups.as_mut().unwrap().ranked_by = 2));
    assert_caught("deepseek_v3", routing(|routing| routing.groups.as_mut().unwrap().ranked_by = 1));
    let unbiased = |op: &mut Op| {
        if let Op::Route { bias, selection_bias, .. } = op {
            (*bias, *selection_bias) = (None, None);
        }
    };
    ["longcat_flash", "ling", "gpt_oss"].into_iter().for_each(|name| assert_caught(name, in_each_op(unbiased)));
}

#[test]
fn limits_sinks_and_the_order_of_delta_heads_show() {
    let unlimited = |op: &mut Op| {
        if let Op::Experts(gated) = op {
            gated.activation = Activation { gate_limit: f32::MAX, limit: f32::MAX, ..gated.activation };
        }
    };
    let other_attention = |op: &mut Op| match op {
        Op::Attention { sinks, .. } => *sinks = None,
        Op::DeltaAttention { shape: Delta { tiled, .. }, .. } => *tiled = !*tiled,
        _ => {}
    };
    ["ling", "gpt_oss"].into_iter().for_each(|name| assert_caught(name, in_each_op(unlimited)));
    ["gpt_oss", "qwen3_5"].into_iter().for_each(|name| assert_caught(name, in_each_op(other_attention)));
}

#[test]
fn a_broken_norm_is_caught() {
    let drop_epsilon = |op: &mut Op| {
        if let Op::Norm(norm) = op {
            norm.eps = 0.0;
        }
    };
    let swap_head_norms = |op: &mut Op| {
        if let Op::Attention { head_norms: norms, .. } = op {
            norms.reverse();
        }
    };
    assert_caught("llama", in_each_op(drop_epsilon));
    assert_caught("qwen3", in_each_op(swap_head_norms));
}

#[test]
fn a_window_one_too_long_is_caught() {
    let lengthen = |op: &mut Op| {
        if let Op::Attention { shape, .. } = op {
            shape.window = shape.window.map(|window| window + 1);
        }
    };
    ["mistral", "qwen2-window", "qwen3-f16"].into_iter().for_each(|name| assert_caught(name, in_each_op(lengthen)));
}

#[test]
fn a_config_alone_gives_the_same_graph() {
    for fixture in FIXTURES.iter().filter(|fixture| fixtures::path(fixture.name).is_dir()) {
        let config = fixtures::path(fixture.name).join("config.json");
        let bare = Network::build(&Checkpoint::open(&config).unwrap()).unwrap();
        assert!(bare.weights.is_none());
        assert_eq!(bare.program, fixture.network().program, "{}", fixture.name);
    }
}

#[test]
fn tensors_have_the_names_that_llama_cpp_gives_them() {
    let gguf = Checkpoint::open(&fixtures::path("granitemoe.gguf")).unwrap();
    let program = Fixture::named("granitemoe").network().program;
    let names: BTreeSet<&String> = program.tensors().iter().map(|tensor| &tensor.name).collect();
    assert_eq!(names, gguf.tensors.as_ref().unwrap().keys().collect());
    assert_eq!(names.len(), program.tensors().len(), "the tied embedding is listed once");
}

#[test]
fn all_after_the_last_attention_runs_only_for_wanted_rows() {
    let program = Fixture::named("mixtral").network().program;
    let experts =
        program.nodes().iter().filter(|node| node.op.tensors().iter().any(|&id| program[id].role == Role::Expert));
    let rows: Vec<Rows> = experts.map(|node| program[node.outputs[0]].rows).collect();
    assert_eq!(rows, [Rows::All, Rows::Wanted]);
}
