//! Fills devices in the usual order: attention with its caches, dense networks, the head, experts and the embedding.

use std::ops::Range;

use super::{Search, groups::Group, largest::largest};
use crate::{DeviceId, NodeId, Op, Placement, Plan, Tier, UnitKind};

/// A device, and what it may take off the host.
pub(super) struct Run {
    pub device: DeviceId,
    /// Of each group in its layers, the nodes that are free to go there.
    pub groups: Vec<Group>,
    /// Whether its memory is part of a RAM that holds the whole model, tables apart. Its experts must then not push others out to
    /// disk, and nor may anything that an NPU takes, which gains too little.
    pub guards_ram: bool,
}

impl Run {
    pub fn of_kind(&self, kind: UnitKind) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(move |group| group.kind == kind)
    }

    /// With these groups on its device too, but for what another device has taken.
    pub fn with<'a>(&self, base: &Placement, groups: impl IntoIterator<Item = &'a Group>) -> Placement {
        let mut more = base.clone();
        for id in groups.into_iter().flat_map(|group| &group.nodes) {
            if base.is_left_to_host(*id) {
                more.homes[id.0] = self.device;
            }
        }
        more
    }
}

impl Search<'_> {
    /// The run of a device that has these spans of layers. Any device may take the head.
    pub(super) fn run(&self, device: DeviceId, spans: Range<usize>, pinned: &Placement) -> Run {
        let shares_ram = self.hardware.memory(device).shares_ram;
        let guards_ram = shares_ram && self.spill_tables(pinned.clone()).plan.excess(DeviceId::HOST) <= 0.0;
        let mut groups = Vec::new();
        for group in self.groups.iter().filter(|group| spans.contains(&group.span) || group.kind == UnitKind::Head) {
            // Where RAM is short, experts stay on the host, which need not keep them all.
            let stays =
                group.kind == UnitKind::Experts && (shares_ram && !guards_ram || self.is_for_npu(group, device));
            let nodes: Vec<NodeId> = group.nodes.iter().copied().filter(|&id| self.may_move(id, device)).collect();
            if !stays && !nodes.is_empty() && self.is_worth_a_trip(group, device, pinned) {
                groups.push(Group { nodes, ..*group });
            }
        }
        Run { device, groups, guards_ram }
    }

    fn supports(&self, device: DeviceId, id: NodeId) -> bool {
        self.hardware[device].tier.target().supports(self.program, &self.program[id]).is_ok()
    }

    pub(super) fn may_move(&self, id: NodeId, to: DeviceId) -> bool {
        self.pins[id.0].is_none() && self.supports(to, id)
    }

    /// An NPU that was asked for would get nothing if a GPU took the experts too.
    fn is_for_npu(&self, experts: &Group, device: DeviceId) -> bool {
        let mut asked = self.hardware.of_tier(Tier::Npu).filter(|&npu| npu != device && self.hardware[npu].required);
        asked.any(|npu| self.supports(npu, experts.nodes[0]))
    }

    /// A unit would cross the bus for little if the device could not run it whole, or only its sums were free to move.
    /// A router alone may stay behind.
    fn is_worth_a_trip(&self, group: &Group, device: DeviceId, pinned: &Placement) -> bool {
        let runs = |&id: &NodeId| matches!(self.program[id].op, Op::Route { .. }) || self.supports(device, id);
        let brings_weights = |&id: &NodeId| {
            (self.pins[id.0].is_none() || pinned.homes[id.0] == device) && !self.program[id].op.tensors().is_empty()
        };
        !self.hardware[device].tier.target().runs_units()
            || group.nodes.iter().all(runs) && group.nodes.iter().any(brings_weights)
    }

    /// What nodes take of any device's memory, apart from scratch.
    pub(super) fn bytes_of(&self, nodes: &[NodeId], plan: &Plan) -> u64 {
        let tensors = nodes.iter().flat_map(|&id| self.program[id].op.tensors());
        let mut caches: Vec<_> = nodes.iter().flat_map(|&id| &self.program[id].caches).collect();
        caches.sort();
        caches.dedup();
        let cache_bytes = caches.into_iter().map(|&cache| plan.cache_bytes(cache) as u64);
        tensors.map(|tensor| self.program[tensor].bytes()).chain(cache_bytes).fold(0, u64::saturating_add)
    }

    /// The bytes by which a run's device would exceed its budget.
    pub(super) fn excess(&self, placement: &Placement, run: &Run) -> f64 {
        let runs_units = self.hardware[run.device].tier.target().runs_units();
        self.excess_of(placement, run.device, run.guards_ram && !runs_units)
    }

    /// The same for any device, and then for the host if `with_host`.
    pub(super) fn excess_of(&self, placement: &Placement, device: DeviceId, with_host: bool) -> f64 {
        let plan = if with_host { self.spill_tables(placement.clone()).plan } else { self.draft(placement) };
        let excess = plan.excess(device);
        if with_host && excess <= 0.0 { excess.max(plan.excess(DeviceId::HOST)) } else { excess }
    }

    /// With as many of the groups that `order` lists as fit, from the first on, on each device of a team.
    /// The last device comes first, since the head is best beside the last layer.
    pub(super) fn with_most(&self, base: &Placement, team: &[Run], order: impl Fn(&Run) -> Vec<&Group>) -> Placement {
        team.iter().rfold(base.clone(), |base, run| {
            let groups = order(run);
            let with = |count: usize| run.with(&base, groups[..count].iter().copied());
            with(largest(groups.len(), |count| self.excess(&with(count), run)))
        })
    }

    /// Each stage of the filling, from the emptiest devices to the fullest.
    pub(super) fn stages(&self, base: &Placement, team: &[Run]) -> Vec<Placement> {
        let mut stages = vec![base.clone(), self.with_experts(base, team)];
        let mut filled = base.clone();
        for kind in [UnitKind::Attention, UnitKind::FeedForward, UnitKind::Head] {
            filled = self.with_most(&filled, team, |run| run.of_kind(kind).collect());
            stages.push(filled.clone());
        }
        filled = self.with_experts(&filled, team);
        stages.push(filled.clone());
        stages.extend(self.with_embedding(&filled, &team[0]));
        // A stage that took nothing may repeat any before it, and its place is that of the last.
        (0..stages.len()).filter(|&at| !stages[at + 1..].contains(&stages[at])).map(|at| stages[at].clone()).collect()
    }

    /// A lookup reads one row, so the table is worth no memory that anything else could use.
    fn with_embedding(&self, base: &Placement, run: &Run) -> Option<Placement> {
        let whole = run.with(base, run.of_kind(UnitKind::Embedding));
        let weights = |placement| self.draft(placement).footprint(run.device).weight_bytes;
        let is_free = || !whole.homes.contains(&DeviceId::HOST) || weights(&whole) == weights(base);
        (whole != *base && is_free() && self.excess(&whole, run) <= 0.0).then_some(whole)
    }
}
