//! Places routed experts: whole on a device if they fit, or else as a cache, with ring buffers to stream the rest.

use super::{PlacementSearch, by_kind::LayerRun, largest::largest};
use crate::{
    DeviceId, ExpertShare, GatedFfn, NodeId, Op, Placement, Plan, Residence, TimeCorrections, UnitKind, slot_bytes,
};

/// The longest batch that a GPU streams experts for.
const MOST_STREAMED_ROWS: usize = 8192;

/// The expert nodes of which a device has room for only some experts.
struct PartialExperts<'a> {
    run: &'a LayerRun,
    residence: Residence,
    nodes: Vec<(NodeId, GatedFfn)>,
    /// The most experts in one of them.
    experts: usize,
}

impl PlacementSearch<'_> {
    pub(super) fn with_experts(&self, base: &Placement, runs: &[LayerRun]) -> Placement {
        let excess = |placement: &Placement, run: &LayerRun| self.excess_of(placement, run.device, run.guards_ram);
        let (mut held, mut partials) = (base.clone(), Vec::new());
        for run in runs {
            let whole = run.with(&held, run.of_kind(UnitKind::Experts));
            if whole == held || excess(&whole, run) <= 0.0 {
                held = whole;
            } else {
                partials.extend(self.partial_experts(&held, run));
            }
        }
        let mut shared = self.with_streaming(&held, runs, &partials).unwrap_or_else(|| held.clone());
        for partial in &partials {
            let excess = |total| excess(&self.with_shares(&shared, partial, total), partial.run);
            shared = self.with_shares(&shared, partial, largest(partial.nodes.len() * partial.experts, excess));
        }
        if (&shared.homes, &shared.shares) == (&held.homes, &held.shares) { held } else { shared }
    }

    /// The expert nodes that a run's device can take a share of. A cache needs its router on the same device.
    fn partial_experts<'a>(&self, base: &Placement, run: &'a LayerRun) -> Option<PartialExperts<'a>> {
        let residence = self.hardware[run.device].tier.target().residence()?;
        let is_routed_here = |id| self.program.router(id).is_some_and(|router| base.homes[router.0] == run.device);
        let mut nodes = Vec::new();
        for &id in run.of_kind(UnitKind::Experts).flat_map(|group| &group.nodes) {
            let Op::Experts(gated) = self.program[id].op else { continue };
            if base.is_left_to_host(id) && (residence == Residence::Held || is_routed_here(id)) {
                nodes.push((id, gated));
            }
        }
        let experts = nodes.iter().map(|(_, gated)| self.program[gated.gate].matrices).max()?;
        Some(PartialExperts { run, residence, nodes, experts })
    }

    /// With `total` experts spread evenly over the nodes. A node that gets all of its experts moves there whole.
    fn with_shares(&self, base: &Placement, partial: &PartialExperts<'_>, total: usize) -> Placement {
        let (mut more, device, count) = (base.clone(), partial.run.device, partial.nodes.len());
        for (index, &(id, gated)) in partial.nodes.iter().enumerate() {
            let experts = (total + count - 1 - index) / count;
            if experts >= self.program[gated.gate].matrices {
                more.homes[id.0] = device;
            } else if experts > 0 {
                more.shares.insert(id, ExpertShare { device, experts, residence: partial.residence });
                more.caches_borrow = true;
            }
        }
        more
    }

    /// With rings on the devices that cache, and the longest batch that they can afford, if streaming then pays.
    /// A cache has that room whenever no prompt needs it, so whatever fits is affordable.
    fn with_streaming(
        &self,
        base: &Placement,
        runs: &[LayerRun],
        partials: &[PartialExperts<'_>],
    ) -> Option<Placement> {
        let caching = || partials.iter().filter(|partial| partial.residence == Residence::Cached);
        caching().next()?;
        let before = self.unchecked_plan(base);
        let spare_bytes = |device| before.spare_bytes(device).unwrap_or(0);
        let mut usual = base.clone();
        for PartialExperts { run, nodes, experts, .. } in caching() {
            let expert = nodes.iter().map(|&(_, gated)| slot_bytes(self.program, gated)).fold(1, usize::max);
            // A ring holds up to a whole block, and together they may take a quarter of what is spare.
            let each = spare_bytes(run.device) / 4 / base.pipeline_depth.max(2) as u64;
            let affordable = each.min(self.hardware.memory(run.device).max_buffer_bytes) / expert as u64;
            usual.ring_slots.insert(run.device, (affordable as usize).min(*experts));
        }

        let with_one_slot_each = |placement: &Placement| {
            self.unchecked_plan(
                &caching().fold(placement.clone(), |base, it| self.with_shares(&base, it, it.nodes.len())),
            )
        };
        let usual_plan = with_one_slot_each(&usual);
        let is_affordable = |plan: &Plan, device: DeviceId| {
            if caching().any(|partial| partial.run.device == device) {
                return plan.limits.batch_rows == usual_plan.limits.batch_rows || plan.excess(device) <= 0.0;
            }
            // Elsewhere a longer batch's scratch is lost to other uses, so it may take an eighth of what is spare.
            let [more, less] = [plan, &usual_plan].map(|plan| plan.footprint(device).scratch_bytes);
            more.saturating_sub(less) <= spare_bytes(device) / 8
        };
        let if_it_pays = |mut candidate: Placement, plan: &Plan| {
            let rows = plan.limits.batch_rows;
            candidate.ring_slots.retain(|&device, _| plan.streams(device, rows, TimeCorrections::NONE));
            let host = (rows > PlacementSearch::LONG_BATCH_ROWS).then_some(DeviceId::HOST);
            let mut devices = runs.iter().map(|run| run.device).chain(host);
            (!candidate.ring_slots.is_empty() && devices.all(|id| is_affordable(plan, id))).then_some(candidate)
        };
        let longer = self.longer_batches(&usual, MOST_STREAMED_ROWS).into_iter().find_map(|longer| {
            let plan = with_one_slot_each(&longer);
            if_it_pays(longer, &plan)
        });
        longer.or_else(|| if_it_pays(usual, &usual_plan))
    }
}
