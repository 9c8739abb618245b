//! Describes how a plan divides a model between machines.

use std::collections::BTreeSet;

use offload::internals::placement::{BatchLoad, GraphId, Plan, RankSplit};

/// The `lines` about each machine, with its rank in front if there are several.
pub fn of_each(plan: &Plan, lines: impl Fn(&Plan) -> Vec<String>) -> Vec<String> {
    let of_machine = |machine: &Plan| {
        let rank = machine.hardware().disk_label().rank.map_or(String::new(), |rank| format!("rank {rank}: "));
        lines(machine).into_iter().map(move |line| format!("{rank}{line}"))
    };
    plan.machines().into_iter().flat_map(of_machine).collect()
}

/// Which ranks get nothing.
pub fn idle(plan: &Plan) -> Option<String> {
    let used = plan.split().map(RankSplit::other_ranks).unwrap_or_default();
    let idle = (1..=plan.hardware().peers().len()).filter(|rank| !used.contains(rank));
    let idle: Vec<String> = idle.map(|rank| rank.to_string()).collect();
    let why = if used.is_empty() { "the model cannot be split" } else { "the plan is no faster with more" };
    (!idle.is_empty()).then(|| format!("these ranks are idle, since {why}: {}", idle.join(", ")))
}

/// The layers of the model itself that a machine works on.
pub fn layers_of(machine: &Plan) -> BTreeSet<usize> {
    let of_drafter = machine.program().draft_kind().map_or(0, |_| machine.program()[GraphId::DRAFT].nodes.len());
    let nodes: Vec<_> = machine.local_nodes().collect();
    nodes[..nodes.len() - of_drafter].iter().filter_map(|node| node.unit.layer).collect()
}

fn run_of_layers(machine: &Plan) -> String {
    let layers = layers_of(machine);
    match layers.first().zip(layers.last()) {
        Some((first, last)) if first < last => format!("layers {first} to {last}"),
        Some((only, _)) => format!("layer {only}"),
        None => "no layer".into(),
    }
}

/// The split, and what the wire costs a token with `depth` tokens in the context.
pub fn description(plan: &Plan, depth: usize) -> Vec<String> {
    let Some((split, wire)) = plan.split().zip(plan.hardware().wire()) else { return Vec::new() };
    let each: Vec<String> = match split {
        RankSplit::Layers(stages) => {
            let ranks = stages.iter().map(|stage| stage.rank).chain([0]);
            ranks.map(|rank| format!("rank {rank} has {}", run_of_layers(plan.of_rank(rank)))).collect()
        }
        RankSplit::Experts(hands) => {
            let held = hands.iter().map(|hand| (hand.rank, 100.0 * (hand.held.end - hand.held.start)));
            held.map(|(rank, percent)| format!("rank {rank} holds {percent:.0}% of them")).collect()
        }
    };
    let [_, token] = BatchLoad::predicted(plan.limits(), depth);
    let crossings = plan.schedule().segments.iter().filter(|segment| segment.device == wire);
    let wire_ms = 1e3 * crossings.map(|segment| plan.crossing_seconds(segment, &token)).sum::<f64>();
    vec![
        format!("split by {}: {}", split.kind(), each.join(", ")),
        format!("wire: {}; a token spends {wire_ms:.2} ms on it", plan.hardware()[wire].name),
    ]
}
