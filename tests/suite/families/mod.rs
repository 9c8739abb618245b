//! Every family, in both containers, against transformers.

mod gguf_keys;
mod layouts;
mod llama2c;
mod published;

use std::collections::BTreeSet;

use offload::{
    Phase,
    checkpoint::Checkpoint,
    family::Network,
    placement::{Graph, Op, Role, Rows},
};
use offload_kernels::{Activation, Delta, Pairing, Routing};

use crate::support::fixtures::{self, EXACT, FIXTURES, Fixture};

#[test]
fn every_fixture_matches_transformers() {
    FIXTURES.iter().for_each(|fixture| fixture.check(&fixtures::cpu()));
}

/// Makes a mistake in the graph, and fails unless the comparison then fails in both phases.
#[track_caller]
fn assert_caught(name: &str, mistake: impl Fn(&mut Graph)) {
    let fixture = Fixture::named(name);
    let (mut network, reference) = (fixture.network(), fixture.reference());
    mistake(&mut network.graph);
    let mut engine = fixtures::load(&network, &fixtures::cpu(), &fixtures::limits());
    for phase in [Phase::Prefill, Phase::Decode] {
        let distance = reference.distance(&reference.run(&mut engine, phase));
        assert!(distance > 10.0 * EXACT, "{name} is off by only {distance} in {phase:?}");
    }
}

fn in_each_op(edit: impl Fn(&mut Op)) -> impl Fn(&mut Graph) {
    move |graph| graph.nodes.iter_mut().for_each(|node| edit(&mut node.op))
}

#[test]
fn a_broken_rope_is_caught() {
    assert_caught("llama.gguf", |graph| graph.ropes[0].pairing = Pairing::Halves);
    assert_caught("qwen2-yarn", |graph| graph.ropes[0].magnitude = 1.0);
    assert_caught("llama", |graph| graph.ropes[0].frequencies[3] *= 1.1);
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
        if let Op::Attention { head_norms: Some(norms), .. } = op {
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
        assert_eq!(bare.graph, fixture.network().graph, "{}", fixture.name);
    }
}

#[test]
fn tensors_have_the_names_that_llama_cpp_gives_them() {
    let gguf = Checkpoint::open(&fixtures::path("granitemoe.gguf")).unwrap();
    let graph = Fixture::named("granitemoe").network().graph;
    let names: BTreeSet<&String> = graph.tensors.iter().map(|tensor| &tensor.name).collect();
    assert_eq!(names, gguf.tensors.as_ref().unwrap().keys().collect());
    assert_eq!(names.len(), graph.tensors.len(), "the tied embedding is listed once");
}

#[test]
fn all_after_the_last_attention_runs_only_for_wanted_rows() {
    let graph = Fixture::named("mixtral").network().graph;
    let experts = graph.nodes.iter().filter(|node| node.op.tensors().iter().any(|&id| graph[id].role == Role::Expert));
    let rows: Vec<Rows> = experts.map(|node| graph[node.outputs[0]].rows).collect();
    assert_eq!(rows, [Rows::All, Rows::Wanted]);
}
