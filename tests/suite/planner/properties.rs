//! Property tests of the planner on random machines, and its comparison with an exhaustive search.

use offload::internals::placement::{
    DeviceId, Hardware, Limits, Op, Placement, Plan, Program, Role, TensorId, Tier, lower, plan,
};
use proptest::prelude::*;

use super::machines::{RandomMachine, desktop, model};
use crate::{gpu::rig::GPU, support::seeded::seeded};

/// Every way to put whole blocks on the GPU: the embedding, each attention and feed-forward block, and the head.
fn every_placement(program: &Program) -> impl Iterator<Item = Vec<DeviceId>> {
    let mut count = 0;
    let block_of = program.nodes().iter().map(|node| {
        let block = count;
        count += usize::from(matches!(node.op, Op::Embed { .. } | Op::Add { .. }));
        block
    });
    let block_of: Vec<usize> = block_of.collect();
    (0..2 << count).map(move |chosen| block_of.iter().map(|block| DeviceId(chosen >> block & 1)).collect())
}

#[test]
fn a_batch_beside_a_gpu_fits_an_axis_of_a_cuda_grid() {
    let (program, limits) = (model(1, 256, false), Limits { batch_rows: 70_000, ..Limits::new(70_000) });
    let hardware = desktop(1 << 40, 1 << 40);
    assert_eq!(plan(&program, &hardware, &limits).unwrap().limits().batch_rows, 65_535);
    assert_eq!(plan(&program, &hardware.filtered(|_| false), &limits).unwrap().limits().batch_rows, 70_000);
}

/// How many of each tensor's matrices the plan keeps for good, on all tiers together.
fn matrices_kept(plan: &Plan) -> Vec<usize> {
    let mut kept = vec![0; plan.program().tensors().len()];
    for device in plan.devices() {
        plan.tensors_on(device).into_iter().for_each(|id| kept[id.0] += plan.matrices_on(device, id).len());
    }
    plan.disk().tensors().for_each(|id| kept[id.0] += plan.program()[id].matrices);
    kept
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn every_tensor_is_placed_once_within_the_budgets(machine in RandomMachine::any(0..=4), context in 512..8192usize) {
        let (program, hardware) = (machine.model(), machine.hardware());
        let plan = plan(&program, &hardware, &Limits::new(context)).unwrap();
        for (index, kept) in matrices_kept(&plan).into_iter().enumerate() {
            let tensor = &program[TensorId(index)];
            // To guess which experts to read from disk, the host keeps copies of a GPU's routers and norms.
            let may_be_copied = plan.disk().is_used() && matches!(tensor.role, Role::Router | Role::Norm);
            prop_assert!(kept == tensor.matrices || may_be_copied && kept == 2, "{} is kept {kept} times", tensor.name);
        }
        let used = |id| plan.footprint(id).total_bytes();
        for id in plan.devices() {
            prop_assert!(used(id) <= hardware.memory(id).budget_bytes);
        }
        let in_ram = plan.devices().filter(|&id| id == DeviceId::HOST || hardware.memory(id).shares_ram);
        prop_assert!(in_ram.map(used).sum::<u64>() <= hardware.memory(DeviceId::HOST).budget_bytes);
    }

    #[test]
    fn each_card_has_consecutive_layers(machine in RandomMachine::any(2..=4), context in 512..8192usize) {
        let plan = plan(&machine.model(), &machine.hardware(), &Limits::new(context)).unwrap();
        let on_cards = plan.program().nodes().iter().zip(plan.homes()).filter(|(node, home)| {
            plan.hardware()[**home].tier == Tier::Gpu && node.unit.layer.is_some()
        });
        let mut cards: Vec<_> = on_cards.map(|(node, home)| (node.unit.layer, *home)).collect();
        cards.sort();
        cards.dedup();
        prop_assert!(cards.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1), "{cards:?}");
    }

    #[test]
    fn a_further_card_is_never_slower(
        machine in RandomMachine::any(1..=4), further: prop::sample::Index, context in 512..8192usize,
    ) {
        let (program, all) = (machine.model(), machine.hardware());
        let further = all.of_tier(Tier::Gpu).nth(further.index(machine.cards.len()));
        let seconds = |hardware: &Hardware| plan(&program, hardware, &Limits::new(context)).unwrap().typical_seconds();
        let (before, after) = (seconds(&all.filtered(|id| Some(id) != further)), seconds(&all));
        prop_assert!(after <= before, "{before} s became {after} s");
    }

    #[test]
    fn more_memory_is_never_slower(
        machine in RandomMachine::any(0..=4), more in 1.0..1.5f64, context in 512..8192usize,
    ) {
        let (program, hardware) = (machine.model(), machine.hardware());
        // With the usual length, spare memory may go to longer batches, which only longer prompts gain from.
        let limits = Limits { batch_rows: 256, ..Limits::new(context) };
        let before = plan(&program, &hardware, &limits).unwrap().typical_seconds();
        for id in hardware.ids() {
            let mut larger = hardware.clone();
            larger.memory_mut(id).budget_bytes = (more * hardware.memory(id).budget_bytes as f64) as u64;
            let after = plan(&program, &larger, &limits).unwrap().typical_seconds();
            prop_assert!(after <= before, "{before} s became {after} s with more for {}", hardware.label(id));
        }
    }

    #[test]
    fn the_search_is_within_two_percent_of_an_exhaustive_one(
        hidden in 4..40usize, share in 0.05..1.3f64, log_context in 9.0..15.0f64, log_latency in -5.5..-3.0f64,
    ) {
        let (program, limits) = (model(3, 256 * hidden, false), Limits::new(log_context.exp2() as usize));
        let mut hardware = desktop(1 << 40, (2.0 * share * program.parameters() as f64) as u64);
        hardware.link_mut(GPU).latency_s = 10f64.powf(log_latency);
        let possible =
            every_placement(&program).filter_map(|homes| lower(&program, &hardware, &limits, &Placement::new(homes)).ok());
        let best = possible.map(|plan| plan.typical_seconds()).fold(f64::MAX, f64::min);
        let found = plan(&program, &hardware, &limits).unwrap().typical_seconds();
        prop_assert!(found <= 1.02 * best, "{found} s against {best} s");
    }
}
