//! The placement search: builds a few candidate placements, and keeps the one that is predicted to be fastest.
//!
//! It does so for each set of GPUs, and for each way to divide the layers among them.

mod by_gain;
mod by_kind;
mod cards;
mod experts;
mod groups;
mod knapsack;
mod largest;
mod pins;
mod ranks;
mod spill;

use std::{ops::Range, sync::Arc};

use self::{by_kind::LayerRun, groups::NodeGroup};
use crate::{
    DeviceId, DraftPrediction, GraphId, Hardware, Label, Limits, NodeId, Op, Placement, Plan, PlanError, Program, Tier,
    plan::RemotePlans,
};

/// Even runs of layers pipeline a long prompt best, which the typical exchange is too short to show.
const LEAST_GAIN_OF_UNEVEN_RUNS: f64 = 0.02;

/// Places `program` on `hardware`, within every budget.
pub fn plan(program: &Program, hardware: &Hardware, limits: &Limits) -> Result<Plan, PlanError> {
    if !hardware.peers().is_empty() {
        return ranks::plan(program, hardware, limits);
    }
    plan_alone(program, hardware, limits)
}

/// The plan that leaves nothing to other machines.
fn plan_alone(program: &Program, hardware: &Hardware, limits: &Limits) -> Result<Plan, PlanError> {
    let with_states = |cards: &[DeviceId]| with_affordable_states(program, room_for_states(hardware, cards), limits);
    Ok(search_machine(program, hardware, &FixedPlacement::on_host(program), with_states)?.plan)
}

/// The part of a placement that one machine's search may not change: which nodes other ranks run.
struct FixedPlacement {
    /// It has every node on the host or on the wire.
    placement: Placement,
    remote: Option<Arc<RemotePlans>>,
}

impl FixedPlacement {
    fn on_host(program: &Program) -> FixedPlacement {
        FixedPlacement { placement: Placement::new(vec![DeviceId::HOST; program.nodes().len()]), remote: None }
    }

    fn is_free(&self, program: &Program, id: NodeId) -> bool {
        self.placement.homes[id.0] == DeviceId::HOST && !matches!(program[id].op, Op::ShardChoices { .. })
    }
}

/// The best placement on one machine. `limits_with` gives the limits for each set of its cards.
fn search_machine(
    program: &Program,
    hardware: &Hardware,
    fixed: &FixedPlacement,
    limits_with: impl Fn(&[DeviceId]) -> Limits,
) -> Result<SearchResult, PlanError> {
    let pins = pins::of_nodes(program, hardware, &limits_with(&[]), fixed)?;
    let groups = groups::of(program, fixed);
    let mut outcomes = Vec::new();
    for cards in cards::sets(hardware, &pins) {
        let search =
            PlacementSearch { program, hardware, limits: &limits_with(&cards), fixed, pins: &pins, groups: &groups };
        let cards = search.able_to_hold_a_layer(cards);
        let ways = search.layer_ranges(&cards).into_iter().map(|spans| search.with_layer_ranges(&cards, spans));
        outcomes.push(fastest(ways, LEAST_GAIN_OF_UNEVEN_RUNS));
    }
    let found = fastest(outcomes, 0.0)?;
    found.placement.check(program, hardware)?;
    Ok(found)
}

/// The inputs of the search on one machine, for one set of its GPUs.
struct PlacementSearch<'a> {
    program: &'a Program,
    hardware: &'a Hardware,
    limits: &'a Limits,
    fixed: &'a FixedPlacement,
    /// Where the user wants each node, if anywhere.
    pins: &'a [Option<Label>],
    groups: &'a [NodeGroup],
}

/// A placement with its plan.
struct SearchResult {
    placement: Placement,
    plan: Plan,
}

impl PlacementSearch<'_> {
    /// The host's scratch for a batch of this many rows is small beside the weights that are streamed for it.
    const LONG_BATCH_ROWS: usize = 2048;

    /// With all of this machine's nodes on its host, and room in flight for so many cards.
    fn all_on_host(&self, cards: usize) -> Placement {
        let fixed = self.fixed.placement.clone();
        Placement { pipeline_depth: fixed.pipeline_depth.max(cards), ..fixed }
    }

    fn unchecked_plan(&self, placement: &Placement) -> Plan {
        Plan {
            remote: self.fixed.remote.clone(),
            ..Plan::unchecked(self.program, self.hardware, self.limits, placement)
        }
    }

    /// The best placement in which each card has these spans of layers, and an NPU takes from what they leave.
    fn with_layer_ranges(&self, cards: &[DeviceId], spans: Vec<Range<usize>>) -> Result<SearchResult, PlanError> {
        let pinned = self.pinned(cards, &spans);
        let on_cards = cards.iter().zip(spans).map(|(&card, spans)| self.run(card, spans, &pinned));
        let on_npu = self.hardware.of_tier(Tier::Npu).map(|npu| self.run(npu, 0..usize::MAX, &pinned));
        self.best(&pinned, &[on_cards.collect(), on_npu.collect()]).map(|best| self.pipelined(best))
    }

    /// The best way to move work from the host to each tier in turn. A tier's devices divide the layers between them.
    fn best(&self, base: &Placement, tiers: &[Vec<LayerRun>]) -> Result<SearchResult, PlanError> {
        let Some((runs, later)) = tiers.split_first() else { return self.fit(base.clone()) };
        if runs.is_empty() {
            return self.best(base, later);
        }
        let mut candidates = self.by_kind(base, runs);
        if runs.iter().any(|run| self.hardware[run.device].required)
            && let Some(fullest) = candidates.iter().rev().find_map(|stage| self.best(stage, later).ok())
        {
            return Ok(fullest);
        }
        for other in self.by_gain(base, runs) {
            if !candidates.contains(&other) {
                candidates.insert(0, other);
            }
        }
        fastest(candidates.iter().map(|candidate| self.best(candidate, later)), 0.0)
    }

    /// With half the usual batch, if that pays: several cards then work on even a short prompt at once.
    fn pipelined(&self, found: SearchResult) -> SearchResult {
        let SearchResult { placement, plan } = &found;
        let cards = self.hardware.of_tier(Tier::Gpu).filter(|card| plan.homes.contains(card));
        let is_open = plan.limits.batch_rows == Limits::USUAL_BATCH_ROWS && self.fixed.placement.batch_rows.is_none();
        if cards.count() < 2 || !is_open || self.program.sees_images_whole() {
            return found;
        }
        let shorter = self.fit(Placement { batch_rows: Some(Limits::USUAL_BATCH_ROWS / 2), ..placement.clone() });
        shorter.ok().filter(|shorter| shorter.plan.typical_seconds() < plan.typical_seconds()).unwrap_or(found)
    }

    /// The longer batches that are worth trying where weights are streamed, the longest first.
    /// Streaming costs the same for any number of rows.
    fn longer_batches(&self, placement: &Placement, most_rows: usize) -> Vec<Placement> {
        let Limits { batch_rows, context, .. } = *self.limits;
        if placement.batch_rows.is_some() || batch_rows != Limits::USUAL_BATCH_ROWS || context <= batch_rows {
            return Vec::new();
        }
        let halved = std::iter::successors(Some(most_rows), |rows| Some(rows / 2));
        let lengths = halved.take_while(|&rows| rows > batch_rows).filter(|&rows| rows / 2 < context);
        lengths.map(|rows| Placement { batch_rows: Some(context.min(rows)), ..placement.clone() }).collect()
    }
}

fn fastest(
    outcomes: impl IntoIterator<Item = Result<SearchResult, PlanError>>,
    least_gain: f64,
) -> Result<SearchResult, PlanError> {
    cheapest(outcomes, |found| found.plan.typical_seconds(), least_gain).expect("there is always a candidate")
}

/// The outcome of the least `cost`, where each must save the share `least_gain` over the best before it.
/// If none fits, the last error, since the last candidate leaves the host the least.
fn cheapest<T>(
    outcomes: impl IntoIterator<Item = Result<T, PlanError>>,
    cost: impl Fn(&T) -> f64,
    least_gain: f64,
) -> Option<Result<T, PlanError>> {
    let costed = outcomes.into_iter().map(|outcome| outcome.map(|candidate| (cost(&candidate), candidate)));
    let best = costed.reduce(|best, next| match (&best, &next) {
        (Ok((least, _)), Ok((cost, _))) if *cost < (1.0 - least_gain) * least => next,
        (Ok(_), _) => best,
        (Err(_), _) => next,
    })?;
    Some(best.map(|(_, candidate)| candidate))
}

/// Saved states only spare work, so they get a small share of the memories that hold them.
fn room_for_states(hardware: &Hardware, cards: &[DeviceId]) -> u64 {
    let holders = cards.iter().chain(&[DeviceId::HOST]);
    holders.map(|&id| hardware.memory(id).budget_bytes / 32).fold(u64::MAX, u64::min)
}

fn with_affordable_states(program: &Program, room: u64, limits: &Limits) -> Limits {
    let affordable = room.checked_div(limits.saved_state_bytes(program) as u64).unwrap_or(0);
    let keeps_draft_states = program.draft_kind().is_some() && program.is_recurrent(GraphId::TEXT);
    Limits {
        saved_states: (limits.saved_states as u64).min(affordable) as usize,
        draft_states: if keeps_draft_states { DraftPrediction::MOST_GUESSES + 1 } else { 0 },
        ..limits.clone()
    }
}
