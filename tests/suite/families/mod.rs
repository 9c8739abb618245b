//! Tests every model family against transformers, from safetensors and from GGUF.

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
mod mutations;
mod published;
mod qwen4;

use std::collections::BTreeSet;

use offload::{
    Checkpoint,
    internals::{
        models::Network,
        placement::{Op, Role, Rows},
    },
};
use offload_kernels::{Activation, Delta, Pairing, Routing};

use self::mutations::{assert_caught, in_each_op, in_each_rope, lengthen_window};
use crate::support::fixtures::{self, FIXTURES, Fixture};

#[test]
fn every_fixture_matches_transformers() {
    for fixture in FIXTURES {
        fixture.check(&fixtures::cpu());
    }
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
fn wrong_expert_groups_or_router_biases_are_caught() {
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
    for name in ["longcat_flash", "ling", "gpt_oss"] {
        assert_caught(name, in_each_op(unbiased));
    }
}

#[test]
fn wrong_swiglu_limits_attention_sinks_or_delta_head_order_are_caught() {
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
    for name in ["ling", "gpt_oss"] {
        assert_caught(name, in_each_op(unlimited));
    }
    for name in ["gpt_oss", "qwen3_5"] {
        assert_caught(name, in_each_op(other_attention));
    }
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
    for name in ["mistral", "qwen2-window", "qwen3-f16"] {
        assert_caught(name, in_each_op(lengthen_window));
    }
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
fn nodes_after_the_last_attention_run_only_for_rows_with_logits() {
    let program = Fixture::named("mixtral").network().program;
    let experts =
        program.nodes().iter().filter(|node| node.op.tensors().iter().any(|&id| program[id].role == Role::Expert));
    let rows: Vec<Rows> = experts.map(|node| program[node.outputs[0]].rows).collect();
    assert_eq!(rows, [Rows::All, Rows::Wanted]);
}
