//! Recurrent states in the engine: forks, saved states and the same answer every time.

use std::num::NonZero;

use offload::{
    engine::{EngineError, Input, Logits, SequenceId},
    family::Network,
};
use offload_backends::cpu::Processor;
use offload_kernels::{Attention, Pairing, Phase};
use offload_placement::{Limits, Op};

use super::{
    attention::{SMALL_DELTA, delta_weights},
    case::Case,
    naive::{self, uniform},
};
use crate::rig::{Bits, Rig, append, logits};

/// Delta attention followed by attention, so that a sequence has both a state and pages.
fn hybrid(limits: Limits) -> Rig {
    let (mut case, shape) = (Case::new(), SMALL_DELTA);
    let [q, k, v] = shape.widths();
    let inputs = [q, k, v, shape.heads, shape.heads, v].map(|width| case.input(v, |rng| uniform(width, rng)).0);
    let weights = delta_weights(&mut case, &shape);
    let x = case.push(Op::DeltaAttention { shape, weights }, &inputs);
    let shape = Attention { heads: 3, kv_heads: 3, head_dim: v / 3, scale: 0.3, window: None };
    let rope = case.graph.add_rope(naive::rope(8, Pairing::Halves));
    let attended = case.push(Op::Attention { shape, rope, head_norms: None, sinks: None }, &[x; 3]);
    case.push(Op::KeepWanted, &[attended]);
    let network =
        Network { family: "hybrid", trained_context: limits.context, weights: Some(case.weights()), graph: case.graph };
    Rig { network, limits, processor: Processor::detect(NonZero::new(2), None) }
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
    let mut rows = Bits::new();
    engine.step(&inputs[..2], |row| rows.push(bytemuck::cast_slice(row.values).to_vec())).unwrap();
    assert!(rows == [expected[8].clone(), expected[8].clone()]);
}

/// Slots are few and batches short, so saved states give way and forks meet in one batch.
#[test]
fn any_mix_of_forks_saves_and_truncations_continues_as_a_fresh_sequence_would() {
    for (seed, phase) in [Phase::Prefill, Phase::Decode].into_iter().enumerate() {
        let mut rig = hybrid(Limits { sequences: 4, saved_states: 2 * seed, batch_rows: 7, ..Limits::new(640) });
        let (mut engine, mut rng) = (rig.engine(), fastrand::Rng::with_seed(seed as u64));
        (rig.limits.batch_rows, rig.processor.threads) = (512, 1);
        let mut fresh = rig.engine();
        let mut open: Vec<(SequenceId, Vec<u32>)> = vec![(engine.create_sequence(), Vec::new())];
        for round in 0..150 {
            let index = rng.usize(..open.len());
            let (sequence, tokens) = open[index].clone();
            match rng.usize(..4) {
                0 if open.len() < 4 => open.push((engine.fork(sequence).unwrap(), tokens)),
                0 => engine.release(open.swap_remove(index).0).unwrap(),
                1 => {
                    let wanted = tokens.len().saturating_sub(rng.usize(..9));
                    let kept = engine.truncate(sequence, wanted).unwrap();
                    assert!(kept <= wanted);
                    open[index].1.truncate(kept);
                }
                _ => engine.save_state(sequence).unwrap(),
            }
            rng.shuffle(&mut open);
            let tails: Vec<_> = open.iter().map(|_| rig.tokens(rng.usize(..4), rng.u64(..))).collect();
            let inputs: Vec<_> = open
                .iter()
                .zip(&tails)
                .map(|(&(sequence, _), tokens)| Input { sequence, tokens, phase, logits: Logits::All })
                .collect();
            let mut rows = vec![Bits::new(); open.len()];
            engine.step(&inputs, |row| rows[row.input].push(bytemuck::cast_slice(row.values).to_vec())).unwrap();
            for (((_, tokens), tail), rows) in open.iter_mut().zip(&tails).zip(rows) {
                tokens.extend(tail);
                assert!(logits(&mut fresh, tokens, phase, 640).ends_with(&rows), "round {round} of {phase:?}");
            }
        }
    }
}
