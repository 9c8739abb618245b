//! Tests of recurrent states and sliding windows in the engine: forks, checkpoints and truncation change no bit.

use std::num::NonZero;

use bytemuck::cast_slice;
use offload::{
    engine::{EngineError, Input, Logits, SequenceId},
    internals::models::Network,
};
use offload_backends::cpu::Processor;
use offload_kernels::{Attention, KvFormat, Pairing, Phase};
use offload_placement::{DeviceId, Hardware, KvPool, Limits, Op, Placement, Port, lower, plan};

use super::{
    attention::{SMALL_DELTA, delta_weights},
    case::{GraphCase, TestBackend},
    naive::{self, EXACT, assert_close, uniform},
};
use crate::{
    gpu::rig::{GPU, GpuRig},
    support::rig::{CpuRig, LogitBits, append, logits},
};

/// Delta attention if it `recurs`, then attention with each of the windows.
fn model(limits: Limits, recurs: bool, windows: &[Option<usize>]) -> CpuRig {
    let (mut case, shape) = (GraphCase::new(), SMALL_DELTA);
    let [q, k, v] = shape.widths();
    let inputs = [q, k, v, shape.heads, shape.heads, v].map(|width| case.input(v, |rng| uniform(width, rng)).0);
    let weights = delta_weights(&mut case, &shape);
    let mut x = if recurs { case.push(Op::DeltaAttention { shape, weights }, &inputs) } else { inputs[2] };
    let rope = case.program.add_rope(naive::rope(8, Pairing::Halves));
    for &window in windows {
        let shape = Attention { window, ..naive::causal([3, 3, v / 3], 0.05) };
        x = case.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &[x; 3]);
    }
    let wanted = case.push(Op::KeepWanted, &[x]);
    case.program.add_output(Port::Logits, wanted);
    let network = Network {
        family: "hybrid",
        trained_context: limits.context,
        weights: Some(case.weights()),
        program: case.program,
    };
    CpuRig { network, limits, processor: Processor::detect(NonZero::new(2), None, &Default::default()) }
}

/// A sequence of this model has both a state and pages.
fn hybrid(limits: Limits) -> CpuRig {
    model(limits, true, &[None])
}

#[test]
fn truncating_goes_back_to_the_longest_saved_state() {
    let rig = hybrid(Limits { batch_rows: 300, ..Limits::new(2200) });
    let (mut engine, tokens) = (rig.engine(), rig.tokens(2100, 0));
    let sequence = engine.create_sequence();
    let prompt = |tokens| Input { sequence, tokens, phase: Phase::Prefill, logits: Logits::None };
    let start = append(&mut engine, sequence, &tokens[..70], Phase::Prefill, 70);
    engine.save_state(sequence).unwrap();
    let middle = append(&mut engine, sequence, &tokens[70..90], Phase::Prefill, 20);
    engine.step(&[prompt(&tokens[90..2070])], |_| {}).unwrap();
    let end = append(&mut engine, sequence, &tokens[2070..], Phase::Prefill, 30);

    assert_eq!(engine.truncate(sequence, 5000), Ok(2100));
    assert_eq!(engine.truncate(sequence, 2099), Ok(2048));
    assert!(append(&mut engine, sequence, &tokens[2048..], Phase::Prefill, 52)[22..] == end);
    assert_eq!(engine.truncate(sequence, 2047), Ok(70));
    assert!(append(&mut engine, sequence, &tokens[70..90], Phase::Prefill, 7) == middle);
    assert_eq!((engine.truncate(sequence, 69), engine.sequence_len(sequence)), (Ok(0), Ok(0)));
    assert!(append(&mut engine, sequence, &tokens[..70], Phase::Prefill, 1) == start);
}

#[test]
fn saved_states_thin_out_towards_the_start_when_slots_run_out() {
    let rig = hybrid(Limits { saved_states: 4, ..Limits::new(200) });
    let mut engine = rig.engine();
    let sequence = engine.create_sequence();
    for turn in 0..20 {
        engine.save_state(sequence).unwrap();
        append(&mut engine, sequence, &rig.tokens(10, turn), Phase::Prefill, 10);
    }
    let back = |&tokens: &usize| Some(engine.truncate(sequence, tokens.checked_sub(1)?).unwrap());
    let kept: Vec<usize> = std::iter::successors(Some(200), back).collect();
    let gaps: Vec<usize> = kept.windows(2).map(|pair| pair[0] - pair[1]).collect();
    assert!(kept.len() == 6 && kept[1] == 190 && kept[2] > 100 && gaps[1] < gaps[4], "{kept:?}");
}

#[test]
fn saved_states_take_a_small_share_of_the_budget() {
    let rig = hybrid(Limits { batch_rows: 1, ..Limits::new(64) });
    let (program, state) = (&rig.network.program, SMALL_DELTA.state_bytes() as u64);
    let kept = |budget_bytes: u64| {
        let hardware = Hardware::new(rig.processor.profile(), budget_bytes);
        let plan = plan(program, &hardware, &rig.limits).unwrap();
        (plan.limits().saved_states, plan.footprint(DeviceId::HOST).kv_bytes)
    };
    let (few, all) = (kept(100 * state), kept(1 << 30));
    assert_eq!((few.0, all.0, all.1 - few.1), (3, 8, 5 * state));
}

#[test]
fn a_step_without_a_slot_for_each_sequence_is_refused() {
    let rig = hybrid(Limits { saved_states: 1, ..Limits::new(640) });
    let (mut engine, tokens) = (rig.engine(), rig.tokens(9, 0));
    let expected = logits(&mut engine, &tokens, Phase::Decode, 9);
    let parent = engine.create_sequence();
    append(&mut engine, parent, &tokens[..8], Phase::Decode, 8);
    engine.save_state(parent).unwrap();
    let all = [parent, engine.fork(parent).unwrap(), engine.fork(parent).unwrap()];
    let inputs =
        all.map(|sequence| Input { sequence, tokens: &tokens[8..], phase: Phase::Decode, logits: Logits::Last });
    assert_eq!(
        engine.step(&inputs, |_| panic!("a refused step has no logits")),
        Err(EngineError::StatesFull { needed: 2, free: 1 })
    );

    engine.release(all[2]).unwrap();
    let mut rows = LogitBits::new();
    engine.step(&inputs[..2], |row| rows.push(cast_slice(row.values).to_vec())).unwrap();
    assert!(rows == [expected[8].clone(), expected[8].clone()]);
}

/// Forks, saves, truncates and releases at random, and grows all sequences by up to `stride` tokens in between.
pub(super) fn check_any_mix(mut rig: CpuRig, phase: Phase, rounds: usize, stride: usize) {
    let (mut engine, mut rng) = (rig.engine(), fastrand::Rng::with_seed(stride as u64));
    // With room for everything, this one gives up no page.
    (rig.limits.batch_rows, rig.limits.saved_states, rig.processor.threads) = (512, 100, 1);
    let mut fresh = rig.engine();
    let mut open: Vec<(SequenceId, Vec<u32>)> = vec![(engine.create_sequence(), Vec::new())];
    for round in 0..rounds {
        let index = rng.usize(..open.len());
        let (sequence, tokens) = open[index].clone();
        match rng.usize(..4) {
            0 if open.len() < rig.limits.sequences => open.push((engine.fork(sequence).unwrap(), tokens)),
            0 => engine.release(open.swap_remove(index).0).unwrap(),
            1 => {
                let wanted = tokens.len().saturating_sub(rng.usize(..3 * stride));
                let kept = engine.truncate(sequence, wanted).unwrap();
                assert!(kept <= wanted);
                open[index].1.truncate(kept);
            }
            _ => engine.save_state(sequence).unwrap(),
        }
        rng.shuffle(&mut open);
        let tails: Vec<_> = open.iter().map(|_| rig.tokens(rng.usize(..=stride), rng.u64(..))).collect();
        let inputs = open.iter().zip(&tails).map(|(&(sequence, _), tokens)| Input {
            sequence,
            tokens,
            phase,
            logits: Logits::All,
        });
        let mut rows = vec![LogitBits::new(); open.len()];
        engine.step(&inputs.collect::<Vec<_>>(), |row| rows[row.input].push(cast_slice(row.values).to_vec())).unwrap();
        for (((_, tokens), tail), rows) in open.iter_mut().zip(&tails).zip(rows) {
            let alone = fresh.create_sequence();
            fresh.step(&[Input { sequence: alone, tokens, phase, logits: Logits::None }], |_| {}).unwrap();
            assert!(append(&mut fresh, alone, tail, phase, 512) == rows, "round {round} of {phase:?}");
            fresh.release(alone).unwrap();
            tokens.extend(tail);
        }
    }
}

/// Slots are few and batches short, so saved states give way and forks meet in one batch.
#[test]
fn states_continue_as_fresh_sequences_would_after_any_mix_of_forks_saves_and_truncations() {
    for (saved_states, phase) in [(0, Phase::Prefill), (2, Phase::Decode)] {
        check_any_mix(hybrid(Limits { sequences: 4, saved_states, batch_rows: 7, ..Limits::new(640) }), phase, 60, 3);
    }
}

#[test]
fn windows_continue_as_fresh_sequences_would_after_any_mix_of_forks_saves_and_truncations() {
    for (recurs, batch_rows, stride) in [(false, 200, 170), (true, 50, 90)] {
        let limits = Limits { sequences: 2, saved_states: 0, batch_rows, ..Limits::new(4096) };
        check_any_mix(model(limits, recurs, &[Some(70), Some(5)]), Phase::Prefill, 20, stride);
    }
}

#[test]
fn compressed_groups_continue_as_fresh_sequences_would_after_any_such_mix() {
    for (fixture, phase) in [("deepseek_v4", Phase::Prefill), ("glm5_next", Phase::Decode)] {
        let limits = Limits { sequences: 3, saved_states: 2, batch_rows: 13, ..Limits::new(640) };
        check_any_mix(CpuRig { limits, ..CpuRig::new(fixture) }, phase, 16, 19);
    }
}

#[test]
fn a_window_keeps_few_pages_and_goes_back_to_those() {
    let rig = model(Limits { saved_states: 2, batch_rows: 128, ..Limits::new(4096) }, false, &[Some(100)]);
    let (mut engine, tokens) = (rig.engine(), rig.tokens(3500, 0));
    assert_eq!(engine.plan().pages(KvPool::Window), 17);
    let sequence = engine.create_sequence();
    let mut expected = append(&mut engine, sequence, &tokens[..700], Phase::Prefill, 700);
    engine.save_state(sequence).unwrap();
    expected.extend(append(&mut engine, sequence, &tokens[700..], Phase::Prefill, 1000));
    for (wanted, kept) in [(3300, 3300), (2500, 2048), (1500, 704), (690, 690), (500, 0)] {
        assert_eq!(engine.truncate(sequence, wanted), Ok(kept));
        assert!(append(&mut engine, sequence, &tokens[kept..kept + 9], Phase::Prefill, 9) == expected[kept..kept + 9]);
    }

    let inputs = [(); 3].map(|()| Input {
        sequence: engine.create_sequence(),
        tokens: &tokens[..400],
        phase: Phase::Prefill,
        logits: Logits::None,
    });
    assert_eq!(engine.step(&inputs, |_| {}), Err(EngineError::WindowsFull { needed: 16, room: 15 }));
}

/// The pool has five pages, so the sequence's eight reuse some.
fn window_pool(tested: TestBackend) -> Option<()> {
    let limits =
        Limits { saved_states: 0, batch_rows: 64, logit_rows: 64, kv_format: KvFormat::F32, ..Limits::new(1280) };
    let mut rig = model(limits.clone(), false, &[Some(20), None]);
    let gpu = if let TestBackend::Gpu(api) = tested { Some(GpuRig::new(api)?) } else { None };
    let mut engine = match &gpu {
        Some(gpu) => gpu.load(
            &rig.network,
            lower(
                &rig.network.program,
                gpu.machine.hardware(),
                &limits,
                &Placement::new(vec![GPU; rig.network.program.nodes().len()]),
            )
            .unwrap(),
        ),
        None => rig.engine(),
    };
    assert_eq!(engine.plan().pages(KvPool::Window), 5);
    rig.limits.saved_states = 100;
    let tokens = rig.tokens(460, 0);
    let expected = logits(&mut rig.engine(), &tokens, Phase::Prefill, 460);
    let sequence = engine.create_sequence();
    let mut rows = append(&mut engine, sequence, &tokens[..445], Phase::Prefill, 445);
    rows.extend(append(&mut engine, sequence, &tokens[445..], Phase::Decode, 1));
    for (ours, expected) in rows.iter().zip(&expected) {
        assert_close(cast_slice(ours), cast_slice(expected), EXACT, "a row");
    }
    Some(())
}

on_every_backend!(window_pool);
