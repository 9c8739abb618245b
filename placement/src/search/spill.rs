//! Spills weights to disk until the host fits: embedding tables, then routed experts, then dense layers.

use std::cmp::Reverse;

use super::{PlacementSearch, SearchResult, largest::largest};
use crate::{DeviceId, DiskLayout, NodeId, Op, Placement, Plan, PlanError, Residence};

impl PlacementSearch<'_> {
    /// The plan of a placement, with whatever the host has no room for on disk.
    pub(super) fn fit(&self, placement: Placement) -> Result<SearchResult, PlanError> {
        let SearchResult { placement, plan } = self.spill_tables(placement);
        let shortfall = plan.excess(DeviceId::HOST);
        if shortfall <= 0.0 && !plan.disk.has_blocks() {
            return SearchResult { placement, plan }.finish();
        }
        let scratch = |plan: &Plan| plan.footprint(DeviceId::HOST).scratch_bytes;
        let most_scratch = scratch(&plan) + plan.allowance_bytes(DeviceId::HOST) / 32;
        let spilled = self.spill(placement.clone(), plan);
        // Slots are whole sectors, so a tiny model can grow on disk.
        if spilled.plan.excess(DeviceId::HOST) > shortfall.max(0.0) {
            return SearchResult { plan: self.unchecked_plan(&placement), placement }.finish();
        }
        // An NPU's shares were made for the usual length.
        if spilled.plan.disk.has_blocks() && spilled.plan.npu_device().is_none() {
            for longer in self.longer_batches(&placement, PlacementSearch::LONG_BATCH_ROWS) {
                let plan = self.unchecked_plan(&longer);
                if scratch(&plan) <= most_scratch
                    && let Ok(found) = self.spill(longer, plan).finish()
                {
                    return Ok(found);
                }
            }
        }
        spilled.finish()
    }

    /// Leaves tables on disk, the largest first, until the host fits. A token reads so little of one that this is cheap.
    pub(super) fn spill_tables(&self, mut placement: Placement) -> SearchResult {
        let (program, mut plan) = (self.program, self.unchecked_plan(&placement));
        let lookups = (0..program.nodes().len()).map(NodeId).filter_map(|id| Some((id, program[id].op.lookup()?)));
        let mut lookups: Vec<_> = lookups.collect();
        lookups.sort_by_key(|(_, lookup)| (Reverse(program[lookup.table].bytes()), lookup.table));
        // A multi-token head reads the model's embedding too.
        for readers in lookups.chunk_by(|a, b| a.1.table == b.1.table) {
            let (excess, readers) = (plan.excess(DeviceId::HOST), readers.iter().map(|&(id, _)| id));
            if excess <= 0.0 {
                break;
            }
            if readers.clone().all(|id| self.may_spill(&placement, id)) {
                placement.on_disk.extend(readers.clone());
                plan.disk = DiskLayout::of(&plan, &placement.on_disk);
                // A batch may have more rows than a tiny table.
                if plan.excess(DeviceId::HOST) >= excess {
                    for id in readers {
                        placement.on_disk.remove(&id);
                    }
                    plan.disk = DiskLayout::of(&plan, &placement.on_disk);
                }
            }
        }
        SearchResult { placement, plan }
    }

    fn may_spill(&self, placement: &Placement, id: NodeId) -> bool {
        let is_partly_held = placement.shares.get(&id).is_some_and(|share| share.residence == Residence::Held);
        let is_unpinned = placement.homes[id.0] == DeviceId::HOST && self.pins[id.0].is_none();
        is_unpinned && !is_partly_held && !DiskLayout::takes(self.program, &self.program[id]).is_empty()
    }

    fn spill(&self, mut placement: Placement, mut plan: Plan) -> SearchResult {
        if plan.room_beside_disk() >= 0.0 {
            return SearchResult { placement, plan };
        }
        let program = self.program;
        let is_free = |&id: &NodeId| program[id].op.lookup().is_none() && self.may_spill(&placement, id);
        let free = (0..program.nodes().len()).map(NodeId).filter(is_free);
        let (experts, dense): (Vec<_>, Vec<_>) = free.partition(|&id| matches!(program[id].op, Op::Experts(_)));
        let layers: Vec<&[NodeId]> = dense.chunk_by(|&a, &b| program[a].unit.layer == program[b].unit.layer).collect();

        placement.on_disk.extend(experts);
        let without_layers = placement.on_disk.clone();
        let mut keep_layers = |staying: usize| {
            // Evenly spread, so that the disk works while the layers between are multiplied.
            let chosen_before = |index: usize| index * (layers.len() - staying) / layers.len();
            let chosen = (0..layers.len()).filter(|&index| chosen_before(index + 1) > chosen_before(index));
            placement.on_disk.clone_from(&without_layers);
            placement.on_disk.extend(chosen.flat_map(|index| layers[index]));
            plan.disk = DiskLayout::of(&plan, &placement.on_disk);
            -plan.room_beside_disk()
        };
        let excess_with_all = keep_layers(layers.len());
        if excess_with_all > 0.0 {
            // Memory grows evenly with the layers that stay, so this takes a few tries for any number of them.
            let staying = largest(layers.len().saturating_sub(1), &mut keep_layers);
            keep_layers(staying);
        }
        SearchResult { placement, plan }
    }
}

impl SearchResult {
    fn finish(self) -> Result<SearchResult, PlanError> {
        Ok(SearchResult { plan: self.plan.finish()?, ..self })
    }
}
