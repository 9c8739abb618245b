//! Candidate placements that fill devices with one kind of unit after another.
//!
//! The order is attention with its caches, dense feed-forward networks, the head, experts and the embedding.

use std::ops::Range;

use super::{PlacementSearch, groups::NodeGroup, largest::largest};
use crate::{DeviceId, NodeId, Op, Placement, Plan, Tier, UnitKind};

/// A device, and the consecutive layers from which it may take nodes off the host.
pub(super) struct LayerRun {
    pub device: DeviceId,
    /// Of each group in its layers, the nodes that are free to go there.
    pub groups: Vec<NodeGroup>,
    /// Whether its memory is part of a RAM that holds the whole model, tables apart. Its experts must then not push
    /// other weights out to disk. Nor may anything that an NPU takes, which gains too little.
    pub guards_ram: bool,
}

impl LayerRun {
    pub fn of_kind(&self, kind: UnitKind) -> impl Iterator<Item = &NodeGroup> {
        self.groups.iter().filter(move |group| group.kind == kind)
    }

    /// With these groups on its device too, but for what another device has taken.
    pub fn with<'a>(&self, base: &Placement, groups: impl IntoIterator<Item = &'a NodeGroup>) -> Placement {
        let mut more = base.clone();
        for id in groups.into_iter().flat_map(|group| &group.nodes) {
            if base.is_left_to_host(*id) {
                more.homes[id.0] = self.device;
            }
        }
        more
    }
}

impl PlacementSearch<'_> {
    /// The run of a device that has these spans of layers. Any device may take the head.
    pub(super) fn run(&self, device: DeviceId, spans: Range<usize>, pinned: &Placement) -> LayerRun {
        let shares_ram = self.hardware.memory(device).shares_ram;
        let guards_ram = shares_ram && self.spill_tables(pinned.clone()).plan.excess(DeviceId::HOST) <= 0.0;
        let mut groups = Vec::new();
        for group in self.groups.iter().filter(|group| spans.contains(&group.span) || group.kind == UnitKind::Head) {
            // Where RAM is short, experts stay on the host, which need not keep them all.
            let stays =
                group.kind == UnitKind::Experts && (shares_ram && !guards_ram || self.is_for_npu(group, device));
            let nodes: Vec<NodeId> = group.nodes.iter().copied().filter(|&id| self.may_move(id, device)).collect();
            if !stays && !nodes.is_empty() && self.is_worth_moving(group, device, pinned) {
                groups.push(NodeGroup { nodes, ..*group });
            }
        }
        LayerRun { device, groups, guards_ram }
    }

    fn supports(&self, device: DeviceId, id: NodeId) -> bool {
        self.hardware[device].tier.target().supports(self.program, &self.program[id]).is_ok()
    }

    pub(super) fn may_move(&self, id: NodeId, to: DeviceId) -> bool {
        self.pins[id.0].is_none() && self.supports(to, id)
    }

    /// Whether these experts are left for an NPU that the user asked for, which would otherwise get nothing.
    fn is_for_npu(&self, experts: &NodeGroup, device: DeviceId) -> bool {
        let mut asked = self.hardware.of_tier(Tier::Npu).filter(|&npu| npu != device && self.hardware[npu].required);
        asked.any(|npu| self.supports(npu, experts.nodes[0]))
    }

    /// Whether a group is worth moving to `device`. It is not if the device cannot run it whole, or if only its sums
    /// are free to move. A router alone may stay behind.
    fn is_worth_moving(&self, group: &NodeGroup, device: DeviceId, pinned: &Placement) -> bool {
        let can_run = |&id: &NodeId| matches!(self.program[id].op, Op::Route { .. }) || self.supports(device, id);
        let brings_weights = |&id: &NodeId| {
            (self.pins[id.0].is_none() || pinned.homes[id.0] == device) && !self.program[id].op.tensors().is_empty()
        };
        !self.hardware[device].tier.target().runs_units()
            || group.nodes.iter().all(can_run) && group.nodes.iter().any(brings_weights)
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
    pub(super) fn excess(&self, placement: &Placement, run: &LayerRun) -> f64 {
        let runs_units = self.hardware[run.device].tier.target().runs_units();
        self.excess_of(placement, run.device, run.guards_ram && !runs_units)
    }

    /// The same for any device, and then for the host if `with_host`.
    pub(super) fn excess_of(&self, placement: &Placement, device: DeviceId, with_host: bool) -> f64 {
        let plan = if with_host { self.spill_tables(placement.clone()).plan } else { self.unchecked_plan(placement) };
        let excess = plan.excess(device);
        if with_host && excess <= 0.0 { excess.max(plan.excess(DeviceId::HOST)) } else { excess }
    }

    /// With as many of the groups that `order` lists as fit, from the first on, on each run's device. The last device
    /// comes first, since the head is best beside the last layer.
    pub(super) fn with_most(
        &self,
        base: &Placement,
        runs: &[LayerRun],
        order: impl Fn(&LayerRun) -> Vec<&NodeGroup>,
    ) -> Placement {
        let mut filled = base.clone();
        for run in runs.iter().rev() {
            let groups = order(run);
            let with = |count: usize| run.with(&filled, groups[..count].iter().copied());
            filled = with(largest(groups.len(), |count| self.excess(&with(count), run)));
        }
        filled
    }

    /// The placement after each step of the filling order, from the emptiest devices to the fullest.
    pub(super) fn by_kind(&self, base: &Placement, runs: &[LayerRun]) -> Vec<Placement> {
        let mut by_kind = vec![base.clone(), self.with_experts(base, runs)];
        let mut filled = base.clone();
        for kind in [UnitKind::Attention, UnitKind::FeedForward, UnitKind::Head] {
            filled = self.with_most(&filled, runs, |run| run.of_kind(kind).collect());
            by_kind.push(filled.clone());
        }
        filled = self.with_experts(&filled, runs);
        by_kind.push(filled.clone());
        by_kind.extend(self.with_embedding(&filled, &runs[0]));
        // A stage that took nothing may repeat any before it, and its place is that of the last.
        (0..by_kind.len())
            .filter(|&at| !by_kind[at + 1..].contains(&by_kind[at]))
            .map(|at| by_kind[at].clone())
            .collect()
    }

    /// With the embedding on the device too, if that costs nothing. A lookup reads one row, so the table is worth no
    /// memory that anything else could use.
    fn with_embedding(&self, base: &Placement, run: &LayerRun) -> Option<Placement> {
        let whole = run.with(base, run.of_kind(UnitKind::Embedding));
        let weights = |placement| self.unchecked_plan(placement).footprint(run.device).weight_bytes;
        let is_free = || !whole.homes.contains(&DeviceId::HOST) || weights(&whole) == weights(base);
        (whole != *base && is_free() && self.excess(&whole, run) <= 0.0).then_some(whole)
    }
}
