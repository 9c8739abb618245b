//! The search over a cluster: it plans each candidate split on every rank, and keeps the fastest.

mod by_experts;
mod by_layers;

use std::sync::Arc;

use super::{
    FixedPlacement, SearchResult, cheapest, plan_alone, room_for_states, search_machine, with_affordable_states,
};
use crate::{
    BatchLoad, DeviceId, Hardware, Limits, NodeId, Pin, Placement, Plan, PlanError, Program, RankPlan, RankSplit,
    SplitKind, Tier,
    plan::{RankedProgram, RemotePlans},
};

/// Speeds within this factor are taken for the same, since a probe of two equal machines differs by about as much.
const SAME_SPEED: f64 = 1.25;
/// The batch length for ranks that stream their weights, which costs the same for any number of rows.
const LONG_BATCH: usize = 2048;
/// Long batches may seem this much slower: the typical prompt is too short to gain from them, and their scratch takes
/// some room from caches.
const MOST_LOSS_TO_LONG_BATCHES: f64 = 1.03;

/// A rank's speed and memory, from which candidate splits are proposed.
#[derive(Clone)]
struct RankCapacity {
    rank: usize,
    /// Its CPU's prefill speed, as a multiple of rank 0's.
    prefill_speed: f64,
    /// Likewise for decode.
    decode_speed: f64,
    /// The fastest that any of its devices reads.
    read_bytes_per_s: f64,
    /// Its cards' own memory.
    card_bytes: f64,
    /// That and its RAM, less scratch.
    room_bytes: f64,
}

/// The inputs of the search over a cluster.
struct ClusterSearch<'a> {
    program: &'a Program,
    hardware: &'a Hardware,
    limits: &'a Limits,
    /// With everything on rank 0's processor, whether or not it fits.
    bare: Plan,
    /// Rank 0's, and then the others' from the fastest on.
    capacities: Vec<RankCapacity>,
}

/// Plans for a cluster. The user started its machines, so at least two are used if the model can be split at all.
pub(super) fn plan(program: &Program, hardware: &Hardware, limits: &Limits) -> Result<Plan, PlanError> {
    let cluster = ClusterSearch::new(program, hardware, limits);
    let ranks = cluster.capacities.len();
    let mut splits = Vec::new();
    // Each further rank adds a hop, so fewer may be faster.
    for count in (1..usize::BITS).map(|power| 1 << power).take_while(|&count| count < ranks).chain([ranks]) {
        if limits.split != Some(SplitKind::Layers) {
            splits.extend(cluster.by_experts(count));
        }
        if limits.split != Some(SplitKind::Experts) {
            splits.extend(cluster.by_layers(count));
        }
    }
    if splits.is_empty() {
        return match limits.split {
            Some(kind) => Err(PlanError::NoSplit(kind)),
            None => plan_alone(program, hardware, limits),
        };
    }
    let kinds = [SplitKind::Experts, SplitKind::Layers].into_iter().filter_map(|kind| {
        let of_kind = splits.iter().filter(|split| split.kind() == kind);
        let usual = cheapest(of_kind.map(|split| cluster.plan(split, limits.batch_rows)), cost, 0.0)?;
        Some(usual.map(|plan| cluster.with_long_batches(plan)))
    });
    cheapest(kinds, cost, 0.0).expect("there is a split")
}

/// What the search minimises. A server cares as much for all of its answers together as for one alone.
fn cost(plan: &Plan) -> f64 {
    let (answers, position) = (plan.limits.sharers, (plan.limits.context / 8) as f64);
    plan.typical_seconds() * if answers > 1 { plan.best_groups(answers, position).1 } else { 1.0 }
}

impl<'a> ClusterSearch<'a> {
    fn new(program: &'a Program, hardware: &'a Hardware, limits: &'a Limits) -> Self {
        let on_host = FixedPlacement::on_host(program).placement;
        let sized = with_affordable_states(program, room_for_states(hardware, &[]), limits);
        let bare_on = |machine: &Hardware| Plan::unchecked(program, &machine.filtered(|_| false), &sized, &on_host);
        let (bare, loads) = (bare_on(hardware), BatchLoad::predicted(limits, limits.context / 8));
        let scratch_bytes = bare.footprint(DeviceId::HOST).scratch_bytes as f64;
        let capacity = |rank: usize| {
            let (machine, there) = (hardware.of_rank(rank), bare_on(hardware.of_rank(rank)));
            let speeds = loads.map(|load| bare.batch_seconds(&load) / there.batch_seconds(&load));
            let [prefill_speed, decode_speed] =
                speeds.map(|speed| if speed.max(1.0 / speed) < SAME_SPEED { 1.0 } else { speed });
            let cards = machine.of_tier(Tier::Gpu).map(|card| machine.memory(card)).filter(|memory| !memory.shares_ram);
            let card_bytes = cards.map(|memory| memory.budget_bytes as f64).sum();
            RankCapacity {
                rank,
                prefill_speed,
                decode_speed,
                read_bytes_per_s: machine.local_ids().map(|id| machine[id].read_bytes_per_s).fold(0.0, f64::max),
                card_bytes,
                room_bytes: machine.memory(DeviceId::HOST).budget_bytes as f64 + card_bytes - scratch_bytes,
            }
        };
        let mut capacities: Vec<RankCapacity> = (0..=hardware.peers().len()).map(capacity).collect();
        capacities[1..]
            .sort_by(|a, b| b.card_bytes.total_cmp(&a.card_bytes).then(b.decode_speed.total_cmp(&a.decode_speed)));
        ClusterSearch { program, hardware, limits, bare, capacities }
    }

    /// What each further batch in flight takes of rank 0's RAM, about.
    fn frame_bytes(&self) -> f64 {
        (self.bare.schedule.arenas[0].bytes + self.bare.schedule.mailbox_bytes.iter().sum::<usize>()) as f64
    }

    /// With long batches, if some rank could stream and they fit. A prompt that is better off with shorter ones gets those.
    fn with_long_batches(&self, usual: Plan) -> Plan {
        let streams = |plan: &&Plan| plan.disk.has_blocks() || plan.expert_caches.iter().any(|it| !it.slots.is_empty());
        if self.limits.batch_rows != Limits::USUAL_BATCH_ROWS || !usual.machines().iter().any(streams) {
            return usual;
        }
        let split = usual.split().expect("it was made from a split");
        let longer = self.plan(split, LONG_BATCH.min(self.limits.context));
        longer.ok().filter(|longer| cost(longer) <= MOST_LOSS_TO_LONG_BATCHES * cost(&usual)).unwrap_or(usual)
    }

    /// Rank 0 numbers every page and slot, so all ranks get the same limits.
    fn plan(&self, split: &RankSplit, batch_rows: usize) -> Result<Plan, PlanError> {
        let (ranked, others) = (split.assign_ranks(self.program), split.other_ranks());
        let batch_rows = batch_rows.min(Limits::MAX_GPU_BATCH_ROWS);
        let holders = others.iter().copied().filter(|_| split.kind() == SplitKind::Layers).chain([0]);
        let room = holders.map(|rank| self.room_for_states(rank)).sum();
        let limits = Limits { batch_rows, ..with_affordable_states(self.program, room, self.limits) };
        let search = |rank: usize, program: &Program, mut fixed: FixedPlacement| {
            fixed.placement.batch_rows = Some(batch_rows);
            let own = Limits { pins: self.pins_of(&ranked, rank), ..limits.clone() };
            search_machine(program, self.hardware.of_rank(rank), &fixed, |_| own.clone())
        };

        let mut parts = Vec::new();
        for &rank in &others {
            let slice = ranked.slice(rank);
            let SearchResult { placement, plan } = search(rank, &slice, FixedPlacement::on_host(&slice))?;
            parts.push(RankPlan { plan, placement });
        }
        let wire = self.hardware.wire().expect("there are peers");
        let homes = ranked.ranks.iter().map(|&rank| if rank == 0 { DeviceId::HOST } else { wire }).collect();
        // A batch for each stage, and one on the wire.
        let pipeline_depth = if split.kind() == SplitKind::Layers { others.len() + 2 } else { by_experts::FRAMES };
        let remote = Some(Arc::new(RemotePlans { split: split.clone(), parts, job_starts: ranked.job_starts() }));
        let fixed = FixedPlacement { placement: Placement { pipeline_depth, ..Placement::new(homes) }, remote };
        Ok(search(0, &ranked.program, fixed)?.plan)
    }

    fn room_for_states(&self, rank: usize) -> u64 {
        let machine = self.hardware.of_rank(rank);
        room_for_states(machine, &Vec::from_iter(machine.of_tier(Tier::Gpu)))
    }

    /// The pins that name a rank's tensors. One that names no tensor at all is kept, to be refused.
    fn pins_of(&self, ranked: &RankedProgram, rank: usize) -> Vec<Pin> {
        let program = &*ranked.program;
        let concerns_rank = |pin: &&Pin| {
            let nodes = (0..program.nodes().len()).filter(|&node| ranked.ranks[node] == rank);
            let mut own = nodes.flat_map(|node| program[NodeId(node)].op.tensors());
            own.any(|tensor| pin.pattern.is_match(&program[tensor].name))
                || !program.tensors().iter().any(|tensor| pin.pattern.is_match(&tensor.name))
        };
        self.limits.pins.iter().filter(concerns_rank).cloned().collect()
    }
}

/// The least value between `low` and `high` that `suffices`, to a few parts in a million.
fn least_sufficient(mut low: f64, mut high: f64, suffices: impl Fn(f64) -> bool) -> f64 {
    while high > low * (1.0 + 1e-6) {
        let middle = (low * high).sqrt();
        if suffices(middle) { high = middle } else { low = middle }
    }
    high
}
