//! Candidate placements that give a GPU the groups which save the most time, whatever their kind.

use offload_kernels::Phase;

use super::{
    PlacementSearch,
    by_kind::LayerRun,
    groups::NodeGroup,
    knapsack::{Knapsack, KnapsackItem},
};
use crate::{BatchLoad, DeviceId, DraftPrediction, GraphId, Placement, Plan, Rows, UnitKind};

impl PlacementSearch<'_> {
    /// The knapsack's choice, with and without the embedding, and the most groups that fit from either end.
    pub(super) fn by_gain(&self, base: &Placement, runs: &[LayerRun]) -> Vec<Placement> {
        if !self.hardware[runs[0].device].tier.target().runs_units() {
            return Vec::new();
        }
        let bare = self.unchecked_plan(base);
        let best = runs.iter().rfold(base.clone(), |base, run| self.with_best_groups(&base, run, &bare));
        let with_embedding = runs[0].with(&best, runs[0].of_kind(UnitKind::Embedding));
        // One run of groups at either end needs one batch in flight, and so half the scratch that the knapsack expects.
        let forwards = self.with_most(base, runs, |run| run.groups.iter().collect());
        let backwards = self.with_most(base, runs, |run| run.groups.iter().rev().collect());
        vec![backwards, forwards, best, with_embedding]
    }

    fn with_best_groups(&self, base: &Placement, run: &LayerRun, bare: &Plan) -> Placement {
        let is_free = |group: &&NodeGroup| base.homes[group.nodes[0].0] == DeviceId::HOST;
        let chain: Vec<&NodeGroup> =
            run.groups.iter().filter(|group| group.kind != UnitKind::Embedding).filter(is_free).collect();
        let items: Vec<KnapsackItem> = chain.iter().map(|group| self.item(group, run.device, bare)).collect();
        let (link, stream) = (self.hardware.link(run.device), self.program.nodes()[0].outputs[0]);
        let visit = |load: &BatchLoad| link.latency_s + 2.0 * bare.value_bytes(stream, load) / link.bytes_per_s;
        let budget_bytes = self.hardware.memory(run.device).budget_bytes;
        let knapsack = Knapsack::new(&items, BatchLoad::typical_seconds(self.limits, visit), budget_bytes);
        let with = |indices: &[usize]| run.with(base, indices.iter().map(|&index| chain[index]));
        with(&knapsack.best(|indices| self.excess(&with(indices), run) as u64).unwrap_or_default())
    }

    /// The time that moving a group to `device` would save, and the memory that it would take. `bare` has it on the
    /// host.
    fn item(&self, group: &NodeGroup, device: DeviceId, bare: &Plan) -> KnapsackItem {
        let node_seconds = |id, device, load: &BatchLoad| {
            let is_of_drafter = self.program.draft_kind().is_some() && self.program.graph_of(id) == GraphId::DRAFT;
            let is_drafting = load.phase == Phase::Decode && is_of_drafter;
            let repeats = if is_drafting { DraftPrediction::USUAL_GUESSES } else { 1 };
            repeats as f64 * bare.node_seconds(id, device, load)
        };
        let on = |device, load: &BatchLoad| group.nodes.iter().map(|&id| node_seconds(id, device, load)).sum::<f64>();
        let gain_s = BatchLoad::typical_seconds(self.limits, |load| on(DeviceId::HOST, load) - on(device, load));
        // The end of the last layer runs on the wanted rows alone, and so needs less scratch than its kind.
        let narrow = group.nodes.iter().filter(|&&id| self.program[self.program[id].outputs[0]].rows == Rows::Wanted);
        let kind = match narrow.count() {
            0 => group.kind,
            count if count == group.nodes.len() => UnitKind::Head,
            // No other item has this kind.
            _ => UnitKind::Embedding,
        };
        KnapsackItem { gain_s, bytes: self.bytes_of(&group.nodes, bare), kind: kind as usize }
    }
}
