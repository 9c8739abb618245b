//! Tests how the planner divides a model between machines.

use offload::internals::placement::{
    DeviceId, Hardware, Limits, Link, Peer, Plan, PlanError, Program, SplitKind, TensorId, plan,
};
use proptest::prelude::*;

use super::machines::{MIB, RandomMachine, desktop, model};
use crate::support::seeded::seeded;

const SHARED_MEMORY: Link = Link { bytes_per_s: 5e9, latency_s: 1e-6 };
const FAR_AWAY: Link = Link { bytes_per_s: 1e9, latency_s: 1e-3 };

fn joined(mut machines: Vec<Hardware>, link: Link) -> Hardware {
    let peers = machines.split_off(1).into_iter().map(|hardware| Peer { hardware, link }).collect();
    machines.remove(0).with_peers(peers)
}

/// A processor for each budget of RAM in MiB.
fn processors(ram_mib: &[u64], link: Link) -> Hardware {
    joined(ram_mib.iter().map(|mib| desktop(mib * MIB, 0).filtered(|_| false)).collect(), link)
}

fn planned(program: &Program, hardware: &Hardware, split: Option<SplitKind>) -> Result<Plan, PlanError> {
    plan(program, hardware, &Limits { split, ..Limits::new(2048) })
}

fn weight_bytes(plan: &Plan) -> Vec<u64> {
    plan.machines().iter().map(|machine| machine.footprint(DeviceId::HOST).weight_bytes).collect()
}

#[test]
fn a_fast_link_splits_by_experts_and_a_slow_one_by_layers() {
    for (link, is_mixture, kind) in [
        (SHARED_MEMORY, true, SplitKind::Experts),
        (FAR_AWAY, true, SplitKind::Layers),
        (SHARED_MEMORY, false, SplitKind::Layers),
    ] {
        let plan = planned(&model(12, 6144, is_mixture), &processors(&[8000; 2], link), None).unwrap();
        assert_eq!(plan.split().unwrap().kind(), kind, "{link:?}");
    }
}

#[test]
fn memory_adds_up_in_either_split_and_between_unequal_machines() {
    // It takes 2,800 MiB.
    let program = model(12, 6144, true);
    for split in [SplitKind::Layers, SplitKind::Experts] {
        for ram_mib in [&[1800, 1800][..], &[1200, 2500], &[2600, 900], &[1400, 1200, 1200]] {
            let plan = planned(&program, &processors(ram_mib, SHARED_MEMORY), Some(split)).unwrap();
            let on_disk = plan.machines().iter().any(|machine| machine.disk().is_used());
            assert!(
                !on_disk && plan.machines().len() == ram_mib.len(),
                "{split} {ram_mib:?}: {:?}",
                weight_bytes(&plan)
            );
        }
    }
}

#[test]
fn a_card_on_another_rank_gets_the_layers_that_it_can_hold() {
    let machines = vec![desktop(8000 * MIB, 0).filtered(|_| false), desktop(8000 * MIB, 8000 * MIB)];
    let plan = planned(&model(12, 6144, false), &joined(machines, FAR_AWAY), None).unwrap();
    let on_card = plan.of_rank(1).footprint(DeviceId(1)).weight_bytes;
    assert!(on_card > 11 * 92 * MIB, "{on_card}");
}

#[test]
fn a_pin_holds_on_the_rank_that_has_its_tensors() {
    let (program, hardware) = (model(4, 6144, false), processors(&[8000; 2], FAR_AWAY));
    let pinned = |pin: &str| plan(&program, &hardware, &Limits { pins: vec![pin.parse().unwrap()], ..Limits::new(64) });
    let plan = pinned("blk.0.ffn_*=disk").unwrap();
    assert_eq!([0, 1].map(|rank| plan.of_rank(rank).disk().is_used()), [false, true]);
    assert_eq!(pinned("blk.9.*=disk").unwrap_err(), PlanError::UnmatchedPin("blk.9.*".into()));
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn every_rank_keeps_its_budgets_and_every_tensor_has_a_rank(
        machines in prop::collection::vec(RandomMachine::any(0..=1), 2..=3),
        is_near in any::<bool>(),
    ) {
        let (program, link) = (machines[0].model(), if is_near { SHARED_MEMORY } else { FAR_AWAY });
        let hardware = joined(machines.iter().map(RandomMachine::hardware).collect(), link);
        let plan = planned(&program, &hardware, None).unwrap();
        let mut held = Vec::new();
        for machine in plan.machines() {
            for device in machine.devices() {
                prop_assert!(machine.footprint(device).total_bytes() <= machine.allowance_bytes(device));
            }
            let sizes = |plan: &Plan| [plan.limits().batch_rows, plan.limits().state_slots(), plan.limits().kv_pages()];
            prop_assert_eq!(sizes(machine), sizes(&plan));
            held.extend(machine.local_nodes().flat_map(|node| node.op.tensors()).map(|id| machine.program().source_of(id)));
        }
        prop_assert!((0..program.tensors().len()).all(|id| held.contains(&TensorId(id))));
        prop_assert!(plan.typical_seconds().is_finite());
    }
}
