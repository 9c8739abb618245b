//! Tests how the planner divides layers between GPUs.

use offload::internals::placement::{DeviceId, Hardware, Limits, Op, Plan, PlanError, Program, plan};

use super::machines::{MIB, card, desktop, model};
use crate::support::fixtures::Fixture;

const CARDS: [DeviceId; 2] = [DeviceId(1), DeviceId(2)];

/// Ample RAM, and a card for each budget in MiB and speed.
fn machine(cards: &[(u64, f64)]) -> Hardware {
    let mut hardware = desktop(1 << 40, 0).filtered(|_| false);
    for &(mib, speed) in cards {
        hardware.attach(card(mib * MIB, speed));
    }
    hardware
}

fn planned(program: &Program, hardware: &Hardware, pins: &[&str]) -> Result<Plan, PlanError> {
    let pins = pins.iter().map(|pin| pin.parse().unwrap()).collect();
    plan(program, hardware, &Limits { pins, ..Limits::new(2048) })
}

fn layers_on(plan: &Plan, device: DeviceId) -> Vec<usize> {
    let attending = plan.nodes_on(device).filter(|(_, node)| matches!(node.op, Op::Attention { .. }));
    attending.map(|(_, node)| node.unit.layer.unwrap()).collect()
}

#[test]
fn a_slower_card_is_used_only_for_what_the_faster_cannot_hold() {
    let program = model(12, 6144, false);
    for (cards, fast) in [([(4000, 0.5), (4000, 2.0)], 1), ([(4000, 2.0), (4000, 0.5)], 0)] {
        let roomy = planned(&program, &machine(&cards), &[]).unwrap();
        assert_eq!(roomy.footprint(CARDS[1 - fast]).total_bytes(), 0);

        // Twelve layers of 96 MiB with their KV, and a head of 125 MiB.
        let tight = planned(&program, &machine(&cards.map(|(_, speed)| (1000, speed))), &[]).unwrap();
        let [on_fast, on_slow] = [fast, 1 - fast].map(|card| layers_on(&tight, CARDS[card]).len());
        assert!(on_fast >= 8 && on_fast + on_slow == 12, "{on_fast} and {on_slow}");
    }
}

#[test]
fn cards_that_are_nearly_alike_get_about_as_many_layers() {
    // At this length the typical prompt is one batch, and gains nothing from the second card.
    let limits = Limits { batch_rows: 1024, ..Limits::new(2048) };
    let plan = plan(&model(16, 6144, false), &machine(&[(1500, 1.0), (1500, 1.01)]), &limits).unwrap();
    let layers = CARDS.map(|card| layers_on(&plan, card).len());
    assert!(layers[0].abs_diff(layers[1]) <= 2, "{layers:?}");
}

#[test]
fn cards_that_were_asked_for_all_get_layers() {
    let mut hardware = machine(&[(40_000, 2.0), (400, 0.5)]);
    CARDS.into_iter().for_each(|card| hardware[card].required = true);
    let plan = planned(&model(4, 6144, false), &hardware, &[]).unwrap();
    assert_eq!(CARDS.map(|card| layers_on(&plan, card)), [vec![0, 1, 2], vec![3]]);
}

#[test]
fn a_small_card_that_was_asked_for_pushes_nothing_to_the_host() {
    // The second holds nothing, then one layer but not the head of 125 MiB.
    for (mib, layers) in [(0, 0), (180, 1)] {
        let mut hardware = machine(&[(4000, 1.0), (mib, 1.0)]);
        CARDS.into_iter().for_each(|card| hardware[card].required = true);
        let plan = planned(&model(4, 6144, false), &hardware, &[]).unwrap();
        assert_eq!((plan.nodes_on(DeviceId::HOST).count(), layers_on(&plan, CARDS[1]).len()), (0, layers));
    }
}

#[test]
fn layers_that_share_a_cache_stay_on_one_card() {
    let program = Fixture::named("gemma4").network().program;
    let mut readers = program.nodes().iter().filter(|node| !node.caches.is_empty() && !node.fills_cache());
    let reader = readers.next().unwrap();
    let writer = program.nodes().iter().find(|node| node.caches == reader.caches).unwrap();
    let [writer, reader] = [writer, reader].map(|node| node.unit.layer.unwrap());
    let (hardware, pin) = (machine(&[(100, 1.0), (100, 1.0)]), |layer, card| format!("blk.{layer}.*=gpu:{card}"));

    let plan = planned(&program, &hardware, &[&pin(reader, 1)]).unwrap();
    assert!(layers_on(&plan, CARDS[1]).contains(&writer));
    let parted = planned(&program, &hardware, &[&pin(writer, 0), &pin(reader, 1)]);
    assert_eq!(parted.unwrap_err(), PlanError::SplitCache(writer, reader));
}

#[test]
fn each_card_caches_the_experts_of_its_own_layers_in_about_the_same_share() {
    let plan = planned(&model(24, 6144, true), &machine(&[(1000, 1.0), (2000, 1.0)]), &[]).unwrap();
    let rates = CARDS.map(|card| {
        assert_eq!(plan.expert_cache(card).slots.len(), layers_on(&plan, card).len());
        plan.assumed_hit_rate(card).unwrap()
    });
    assert_eq!(CARDS.map(|card| layers_on(&plan, card).len()), [8, 16]);
    assert!((rates[0] - rates[1]).abs() < 0.1, "{rates:?}");
}

#[test]
fn two_cards_speed_up_prefill_by_pipelining_but_not_decode() {
    let (program, limits) = (model(16, 6144, false), Limits { batch_rows: 64, ..Limits::new(2048) });
    let [one, two] = [machine(&[(4000, 1.0)]), machine(&[(1000, 1.0), (1000, 1.0)])]
        .map(|hardware| plan(&program, &hardware, &limits).unwrap().predict(0));
    // Eight batches through two equal stages take nine half-turns, where one card takes sixteen.
    let gain = two.prefill_tokens_per_s / one.prefill_tokens_per_s;
    assert!((1.5..16.0 / 9.0).contains(&gain), "{gain}");
    assert!(two.decode_tokens_per_s < one.decode_tokens_per_s);
}

#[test]
fn a_pin_names_a_card_or_leaves_the_choice() {
    let (program, hardware) = (model(4, 6144, false), machine(&[(4000, 2.0), (4000, 0.5)]));
    let named = planned(&program, &hardware, &["blk.1.*=gpu:1"]).unwrap();
    assert!(layers_on(&named, CARDS[1]).contains(&1));
    let narrowed = planned(&program, &hardware, &["*=gpu", "blk.1.attn_q.*=gpu:1"]).unwrap();
    assert!(narrowed.tensors_on(CARDS[1]).into_iter().any(|id| program[id].name == "blk.1.attn_k.weight"));
    let any = planned(&program, &machine(&[(400, 1.0), (400, 1.0)]), &["blk.*=gpu"]).unwrap();
    // Neither card holds all four.
    assert_eq!(CARDS.map(|card| layers_on(&any, card)).concat(), [0, 1, 2, 3]);

    let refusal = |hardware: &Hardware, pin| planned(&program, hardware, &[pin]).unwrap_err().to_string();
    assert_eq!(refusal(&hardware, "*=gpu:2"), "`*` is placed on the gpu:2 tier, but no such device is in use");
    assert!(refusal(&machine(&[(4000, 1.0), (100, 1.0)]), "*=gpu:1").starts_with("the gpu:1 tier needs"));
}
