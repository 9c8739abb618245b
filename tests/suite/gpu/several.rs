//! Tests models that are divided between two cards: two simulated ones, lavapipe twice, and one of each.

use std::collections::BTreeSet;

use cuda_sim::{CardFault, CardModel};
use offload::{
    Phase,
    engine::{Input, Logits},
    internals::placement::{DeviceId, Limits, Op, Plan, Port, Program, plan},
};
use offload_backends::gpu::Api;

use crate::{
    gpu::{
        models::{check_every_model, check_step, has_experts},
        rig::{GpuFit, GpuRig, short_batches},
    },
    support::{
        command::assert_mentions,
        fixtures::{Fixture, limits},
        heads,
    },
};

const CARDS: [DeviceId; 2] = [DeviceId(1), DeviceId(2)];

/// Makes three tests of each `fn NAME(rig: GpuRig)`.
macro_rules! on_every_pair {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use super::{Api::*, GpuRig};

            #[test]
            fn cuda() {
                GpuRig::several(&[Cuda, Cuda]).map(super::$name);
            }

            #[test]
            fn wgpu() {
                GpuRig::several(&[Wgpu, Wgpu]).map(super::$name);
            }

            #[test]
            fn cuda_and_wgpu() {
                GpuRig::several(&[Cuda, Wgpu]).map(super::$name);
            }
        }
    )*};
}

on_every_pair!(
    every_model_matches_when_resident,
    every_mixture_matches_with_a_cache_on_each_card,
    every_pair_of_budgets_holds_and_matches,
    only_hidden_rows_pass_between_cards,
    a_head_drafts_for_layers_on_both_cards,
);

fn every_model_matches_when_resident(rig: GpuRig) {
    check_every_model(&rig, GpuFit::Resident);
}

fn every_mixture_matches_with_a_cache_on_each_card(rig: GpuRig) {
    let plan = rig.plan(&Fixture::named("qwen3_moe").network(), &limits(), GpuFit::Streamed);
    assert_eq!(CARDS.map(|card| plan.expert_cache(card).slots.len()), [1, 1]);
    check_every_model(&rig, GpuFit::Streamed);
}

/// An assistant reads the model's caches, so its layers must go wherever those are.
fn a_head_drafts_for_layers_on_both_cards(rig: GpuRig) {
    for name in ["qwen3_5_moe-mtp", "gemma4-mtp"] {
        heads::check(
            name,
            &mut rig.engine(&heads::network(&heads::open(name, true)), &short_batches(), GpuFit::Resident),
        );
    }
}

/// Loading fails unless each card is asked for just the bytes that the plan counts.
fn every_pair_of_budgets_holds_and_matches(rig: GpuRig) {
    let fixture = Fixture::named("qwen3_moe-mixed");
    let (network, reference) = (fixture.network(), fixture.reference());
    let limits = Limits { batch_rows: 7, ..limits() };
    let resident = rig.plan(&network, &limits, GpuFit::Resident);
    let whole: u64 = CARDS.iter().map(|&card| resident.footprint(card).total_bytes()).sum();
    let mut seen = BTreeSet::new();
    for [first, second] in (0..=6).flat_map(|first| (0..=6).map(move |second| [first, second])) {
        let hardware = rig.hardware(&[whole * first / 8, whole * second / 8], true);
        let plan = plan(&network.program, &hardware, &limits).unwrap();
        if seen.insert(plan.homes().to_vec()) {
            let mut engine = rig.load(&network, plan);
            let sequence = engine.create_sequence();
            check_step(&mut engine, &reference, &[(sequence, 0..18, Phase::Prefill)]);
            check_step(&mut engine, &reference, &[(sequence, 18..19, Phase::Decode)]);
        }
    }
    let on_both = seen.iter().filter(|homes| CARDS.iter().all(|card| homes.contains(card))).count();
    assert!(on_both >= 5, "only {on_both} different plans use both cards");
}

/// The widths of the values that one card makes and the other takes.
fn widths_between_cards(plan: &Plan) -> Vec<usize> {
    let segments_on = |card| plan.schedule().segments.iter().filter(move |segment| segment.device == card);
    let mut widths = Vec::new();
    for [from, to] in [CARDS, [CARDS[1], CARDS[0]]] {
        let sent: Vec<_> = segments_on(from).flat_map(|segment| &segment.sends).map(|send| send.value).collect();
        let received = segments_on(to).flat_map(|segment| &segment.receives).map(|receive| receive.value);
        widths.extend(received.filter(|value| sent.contains(value)).map(|value| plan.program()[value].width));
    }
    widths
}

fn only_hidden_rows_pass_between_cards(rig: GpuRig) {
    for name in ["qwen3", "qwen3_moe", "deepseek_v3", "longcat_flash", "qwen3_5", "gpt_oss", "gemma3", "gemma4-moe"] {
        let (network, reference) = (Fixture::named(name).network(), Fixture::named(name).reference());
        let hidden = hidden_width(&network.program);
        if has_experts(&network) {
            let cached = rig.plan(&network, &short_batches(), GpuFit::Cached);
            assert_eq!(widths_between_cards(&cached), [hidden], "{name}");
        }

        // With no cache, the first card sends these to the second, and to the host only its routers' choices.
        let mut engine = rig.engine(&network, &short_batches(), GpuFit::Resident);
        assert_eq!(widths_between_cards(engine.plan()), [hidden], "{name}");
        let mixtures = engine.plan().nodes_on(CARDS[0]).filter(|(_, node)| matches!(node.op, Op::Experts(_)));
        let choices: usize = mixtures.map(|(_, node)| 2 * network.program.experts_used(node)).sum();
        let (sequence, sent) = (engine.create_sequence(), &rig.machine.gpu_counters(CARDS[0]).sent_bytes);
        for (rows, phase) in [(0..30, Phase::Prefill), (30..31, Phase::Decode)] {
            let (before, count) = (sent.get(), rows.len());
            check_step(&mut engine, &reference, &[(sequence, rows, phase)]);
            let choices = if count > 1 || name == "longcat_flash" { choices } else { 0 };
            assert_eq!(sent.get() - before, (4 * (hidden + choices) * count) as u64, "{name}");
        }
    }
}

fn hidden_width(program: &Program) -> usize {
    let outputs = &program.graphs()[0].outputs;
    outputs.iter().find(|(port, _)| *port == Port::Hidden).map(|&(_, value)| program[value].width).unwrap()
}

#[test]
fn two_cards_hold_what_neither_can() {
    let fixture = Fixture::named("qwen3");
    let (network, limits) = (fixture.network(), Limits { context: 1 << 14, ..limits() });
    let Some(roomy) = GpuRig::simulated(CardModel::default()) else { return };
    let whole = roomy.plan(&network, &limits, GpuFit::Resident).footprint(CARDS[0]).total_bytes() as usize;
    let models = [70, 90].map(|percent| CardModel { bytes: whole * percent / 100, ..CardModel::default() });
    let rig = GpuRig::simulating(&models).unwrap();
    let plan = plan(&network.program, rig.machine.hardware(), &limits).unwrap();
    assert!(!plan.homes().contains(&DeviceId::HOST));
    assert!(CARDS.iter().all(|&card| plan.footprint(card).kv_bytes > 0));
    fixture.check_engine(&mut rig.load(&network, plan));
}

#[test]
fn losing_either_card_at_any_point_gives_an_error_that_names_it() {
    let network = Fixture::named("granitemoe").network();
    let run = |rig: &GpuRig, lost: usize, after_calls| {
        let plan = rig.plan(&network, &Limits { batch_rows: 4, ..limits() }, GpuFit::Streamed);
        let card = rig.cards[lost].as_ref().unwrap();
        let before = card.counters().calls;
        card.inject(CardFault::Lost { after_calls });
        let mut engine = rig.machine.load(plan, network.weights.as_ref().unwrap())?;
        let sequence = engine.create_sequence();
        for (tokens, phase) in [(&[5; 12][..], Phase::Prefill), (&[5], Phase::Decode), (&[5], Phase::Decode)] {
            engine.step(&[Input { sequence, tokens, phase, logits: Logits::Last }], |_| {})?;
        }
        let calls = card.counters().calls - before;
        card.inject(CardFault::Lost { after_calls: 0 });
        let error =
            engine.step(&[Input { sequence, tokens: &[5], phase: Phase::Decode, logits: Logits::Last }], |_| {});
        Ok((calls, error.unwrap_err()))
    };
    for lost in [0, 1] {
        let Some(healthy) = GpuRig::simulating(&[CardModel::default(); 2]) else { return };
        let (calls, _) = run(&healthy, lost, usize::MAX / 2).unwrap();
        for after_calls in (0..=calls).step_by(calls / 10) {
            let rig = GpuRig::simulating(&[CardModel::default(); 2]).unwrap();
            let error = run(&rig, lost, after_calls).map_or_else(|early| early, |(_, last)| last);
            assert_mentions(&error.to_string(), &[&format!("CUDA simulator (cuda:{lost})"), "CUDA_ERROR_UNKNOWN"]);
            // The other card has given everything back.
            assert_eq!(rig.cards[1 - lost].as_ref().unwrap().counters().bytes, 0);
        }
    }
}
