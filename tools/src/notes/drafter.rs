//! Describes what a plan does with the draft model or multi-token head.

use offload::{
    Model,
    internals::placement::{DraftKind, GraphId, Plan},
};
use serde_json::{Value, json};

fn name(kind: DraftKind) -> &'static str {
    match kind {
        DraftKind::Head => "multi-token head",
        DraftKind::Assistant => "assistant",
        DraftKind::Model => "draft model",
    }
}

/// Where the drafter is in the map of layers, and what is expected of it.
pub fn description(plan: &Plan, depth: usize) -> Vec<String> {
    let Some((kind, drafting)) = plan.program().draft_kind().zip(plan.drafting(depth)) else { return Vec::new() };
    let layers = || plan.program().nodes_of(GraphId::DRAFT).iter().filter_map(|node| node.unit.layer);
    let place = match layers().min().zip(layers().max()) {
        Some((first, last)) if first < last => format!("layers {first} to {last}"),
        _ => format!("layer {}", layers().max().unwrap_or(0)),
    };
    let (guesses, percent, speed) = (drafting.guesses, 100.0 * drafting.acceptance, drafting.decode_tokens_per_s);
    vec![
        format!("the {} is {place}", name(kind)),
        format!("if {percent:.0}% of its guesses are right, {guesses} in each step make answers {speed:.1} tok/s"),
    ]
}

/// Why a drafter is not in the plan, if the model has one.
pub fn left_out(model: &Model, plan: &Plan, is_saved: bool) -> Option<String> {
    if let Some(problem) = model.head_problem() {
        return Some(format!("the multi-token head is not used: {problem}"));
    }
    let name = name(model.draft_kind().filter(|_| plan.program().draft_kind().is_none())?);
    if is_saved {
        return Some(format!("the saved plan has no place for the {name}; to use it, save the plan again"));
    }
    Some(format!("the plan leaves out the {name}, which would not fit or not pay; --speculate 2 insists on it"))
}

pub fn json(plan: &Plan, depth: usize) -> Value {
    let described = plan.program().draft_kind().zip(plan.drafting(depth)).map(|(kind, drafting)| {
        json!({
            "kind": name(kind),
            "assumed_acceptance": drafting.acceptance,
            "guesses": drafting.guesses,
            "decode_tokens_per_s": drafting.decode_tokens_per_s,
        })
    });
    described.into()
}
