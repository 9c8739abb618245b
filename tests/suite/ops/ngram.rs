//! Tests of the n-gram embedding: its lookup, its gate and its convolution.

use std::num::NonZero;

use bytemuck::cast_slice;
use offload::internals::models::Network;
use offload_backends::cpu::Processor;
use offload_kernels::{DilatedConvolution, Format, NgramHash, Phase};
use offload_placement::{Limits, Op, Port, Role, ValueId};

use super::{
    attention::{self, history},
    case::{GraphCase, TestBackend},
    graphs::{TOKENS, check},
    naive::{self, EXACT, assert_close, uniform},
    states::check_any_mix,
};
use crate::support::rig::{CpuRig, logits};

on_every_backend!(gate, dilated_convolution);

const SEPARATOR: u32 = 5;
const COLUMNS: usize = 2;
const SHARD_ROWS: usize = 50;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn gate(tested: TestBackend) -> Option<()> {
    // Keys of zero make a score of zero, which has no sign.
    for (streams, width, key_size) in [(4, 320, 1.0), (3, 7, 1.0), (2, 37, 0.0)] {
        let (mut case, eps) = (GraphCase::new(), 0.01);
        let (x, xs) = case.input(TOKENS, |rng| uniform(streams * width, rng));
        let (key, keys) =
            case.input(TOKENS, |rng| uniform(streams * width, rng).iter().map(|key| key_size * key).collect());
        let (value, values) = case.input(TOKENS, |rng| uniform(width, rng));
        let norms = [(); 3].map(|()| case.drawn(Role::Norm, 1, |rng| uniform(streams * width, rng)));
        let outputs: [ValueId; 2] = case.program.push(Op::NgramGate { norms, eps }, &[x, key, value]);
        let expected = |token: usize, stream: usize| {
            let columns = stream * width..(stream + 1) * width;
            let norm = |which: usize, x: &[f32]| naive::norm(x, &case.matrix(norms[which], 0)[columns.clone()], eps);
            let x = &xs[token][columns.clone()];
            let pairs = norm(0, x).into_iter().zip(norm(1, &keys[token][columns.clone()]));
            let score = pairs.map(|(x, key)| f64::from(x) * f64::from(key)).sum::<f64>() / (width as f64).sqrt();
            let gate = if score == 0.0 { 0.5 } else { sigmoid(score.abs().max(1e-6).sqrt().copysign(score)) };
            let gated: Vec<f32> = values[token].iter().map(|&value| (gate * f64::from(value)) as f32).collect();
            [x.iter().zip(&gated).map(|(x, gated)| x + gated).collect(), norm(2, &gated)]
        };
        for (index, output) in outputs.into_iter().enumerate() {
            check(tested, &case, output, EXACT, &format!("output {index} of {streams} streams"), |token| {
                (0..streams).flat_map(|stream| expected(token, stream)[index].clone()).collect()
            })?;
        }
    }
    Some(())
}

fn dilated_convolution(tested: TestBackend) -> Option<()> {
    for (channels, taps, dilation) in [(531, 4, 3), (7, 2, 1)] {
        let (mut case, shape) = (GraphCase::new(), DilatedConvolution { channels, taps, dilation });
        let (x, xs) = attention::input(&mut case, channels);
        let (residual, residuals) = attention::input(&mut case, channels);
        let weights = case.drawn(Role::Attention, 1, |rng| uniform(taps * channels, rng));
        let result = case.push(Op::DilatedConvolution { shape, weights }, &[x, residual]);
        attention::check(tested, &case, result, EXACT, &format!("{shape:?}"), |token| {
            let tokens = history(token);
            let channel = |channel: usize| {
                let seen = tokens.iter().rev().step_by(dilation).zip((0..taps).rev());
                let weight = |tap: usize| f64::from(case.matrix(weights, 0)[tap * channels + channel]);
                let sum: f64 = seen.map(|(&token, tap)| weight(tap) * f64::from(xs[token][channel])).sum();
                residuals[token][channel] + (sum * sigmoid(sum)) as f32
            };
            (0..channels).map(channel).collect()
        })?;
    }
    Some(())
}

/// Two heads for each of three lengths, whose rows cross shards. The last multiplier overflows 64 bits.
fn hash() -> NgramHash {
    let heads = vec![0..23, 23..52, 52..83, 83..120, 120..161, 161..200];
    NgramHash { multipliers: vec![23703573157769, 20109073645365, 7, u64::MAX / 3], heads, separator: SEPARATOR }
}

/// A model whose logits are the rows that it looks up, convolved if it `has_state`. Also returns its scaled table.
fn model(limits: Limits, has_state: bool) -> (CpuRig, Vec<f32>) {
    let mut case = GraphCase::new();
    let table = case.random(Role::Embedding, Format::F8_E4M3, [4, SHARD_ROWS, COLUMNS]);
    let scale = Some(case.drawn(Role::Embedding, 1, |_| vec![0.75]));
    let mut x = case.push(Op::NgramEmbed { table, scale, hash: hash() }, &[]);
    if has_state {
        let shape = DilatedConvolution { channels: case.program[x].width, taps: 4, dilation: 3 };
        let weights = case.drawn(Role::Attention, 1, |rng| uniform(shape.taps * shape.channels, rng));
        x = case.push(Op::DilatedConvolution { shape, weights }, &[x, x]);
    }
    let wanted = case.push(Op::KeepWanted, &[x]);
    case.program.add_output(Port::Logits, wanted);
    let rows = (0..4).flat_map(|shard| case.matrix(table, shard)).map(|value| 0.75 * value).collect();
    let weights = Some(case.weights());
    let network = Network { family: "n-grams", trained_context: limits.context, weights, program: case.program };
    (CpuRig { network, limits, processor: Processor::detect(NonZero::new(2), None, &Default::default()) }, rows)
}

#[test]
fn a_token_reads_the_rows_of_its_n_grams_since_the_last_separator() {
    let (rig, table) = model(Limits { batch_rows: 50, ..Limits::new(256) }, false);
    let (tokens, hash) = (rig.tokens(200, 0), hash());
    assert!(tokens.iter().filter(|&&token| token == SEPARATOR).count() > 5);
    let expected = |position: usize| {
        let text = tokens[..position].rsplit(|&token| token == SEPARATOR).next().unwrap();
        let latest_first = [&tokens[position]].into_iter().chain(text.iter().rev()).chain(&[SEPARATOR; 3]);
        let products: Vec<u128> = latest_first
            .zip(&hash.multipliers)
            .map(|(&token, &multiplier)| u128::from(token) * u128::from(multiplier) % (1 << 64))
            .collect();
        let rows = hash.heads.iter().enumerate().map(|(head, rows)| {
            let mixed = products[..2 + head / 2].iter().fold(0, |all, product| all ^ product);
            rows.start as usize + (mixed % u128::from(rows.end - rows.start)) as usize
        });
        rows.flat_map(|row| table[row * COLUMNS..][..COLUMNS].to_vec()).collect::<Vec<f32>>()
    };
    for (phase, chunk) in [(Phase::Prefill, 200), (Phase::Decode, 1)] {
        for (position, ours) in logits(&mut rig.engine(), &tokens, phase, chunk).iter().enumerate() {
            assert_close(cast_slice(ours), &expected(position), EXACT, &format!("position {position}"));
        }
    }
}

#[test]
fn n_grams_continue_as_fresh_sequences_would_after_any_mix_of_forks_saves_and_truncations() {
    for (has_state, phase, stride) in [(false, Phase::Prefill, 20), (true, Phase::Decode, 3)] {
        let limits = Limits { sequences: 4, saved_states: 2, batch_rows: 7, ..Limits::new(1280) };
        check_any_mix(model(limits, has_state).0, phase, 60, stride);
    }
}
