//! Tests of the operations on several residual streams.

use offload_kernels::{Format, HyperConnection};
use offload_placement::{Op, Role};

use super::{
    case::{GraphCase, TestBackend},
    graphs::{TOKENS, check},
    naive::{self, EXACT, sigmoid, uniform},
};
use crate::support::numbers::dot;

on_every_backend!(repeat, norm_by_stream, mean, hyper_connection, add);

/// Streams, and the values of each.
const SHAPES: [(usize, usize); 4] = [(4, 1100), (3, 7), (8, 33), (1, 64)];

/// The sum of the streams, where `weight` takes a stream and a column.
fn weighted_sum(streams: &[f32], width: usize, weight: impl Fn(usize, usize) -> f64) -> Vec<f32> {
    let term = |stream: usize, column: usize| weight(stream, column) * f64::from(streams[stream * width + column]);
    (0..width).map(|column| (0..streams.len() / width).map(|stream| term(stream, column)).sum::<f64>() as f32).collect()
}

fn repeat(tested: TestBackend) -> Option<()> {
    for (count, width) in SHAPES {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(width, rng));
        let result = case.push(Op::Repeat(count), &[input]);
        check(tested, &case, result, 0.0, &format!("{count} of {width}"), |token| x[token].repeat(count))?;
    }
    Some(())
}

fn norm_by_stream(tested: TestBackend) -> Option<()> {
    for (count, width) in SHAPES {
        let (mut case, eps) = (GraphCase::new(), 0.01);
        let (input, x) = case.input(TOKENS, |rng| uniform(count * width, rng));
        let weight = case.random(Role::Norm, Format::F32, [1, 1, count * width]);
        let result = case.push(Op::HeadNorm { width, weight: Some(weight), eps }, &[input]);
        check(tested, &case, result, EXACT, &format!("{count} of {width}"), |token| {
            let streams = x[token].chunks(width).zip(case.matrix(weight, 0).chunks(width));
            streams.flat_map(|(stream, weight)| naive::norm(stream, weight, eps)).collect()
        })?;
    }
    Some(())
}

fn mean(tested: TestBackend) -> Option<()> {
    for ((count, width), is_gated) in SHAPES.into_iter().zip([true, true, false, true]) {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(count * width, rng));
        let (gate, gates) = case.input(TOKENS, |rng| uniform(count * width, rng).iter().map(|x| 9.0 * x).collect());
        let result = case.push(Op::MeanOfStreams(count), &[input, gate][..1 + usize::from(is_gated)]);
        check(tested, &case, result, EXACT, &format!("{count} of {width}"), |token| {
            let opened = |stream, column| if is_gated { sigmoid(gates[token][stream * width + column]) } else { 1.0 };
            weighted_sum(&x[token], width, |stream, column| opened(stream, column) / count as f64)
        })?;
    }
    Some(())
}

fn sinkhorn(logits: &[f32], HyperConnection { streams, eps, rounds, .. }: HyperConnection) -> Vec<f32> {
    let eps = f64::from(eps);
    let softmax = |row: &[f32]| {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        row.iter().map(|&logit| f64::from(logit).exp() / total + eps).collect()
    };
    let mut matrix: Vec<Vec<f64>> = logits.chunks(streams).map(softmax).collect();
    for round in 0..rounds {
        for row in matrix.iter_mut().filter(|_| round > 0) {
            let total = row.iter().sum::<f64>() + eps;
            row.iter_mut().for_each(|value| *value /= total);
        }
        for column in 0..streams {
            let total = matrix.iter().map(|row| row[column]).sum::<f64>() + eps;
            matrix.iter_mut().for_each(|row| row[column] /= total);
        }
    }
    matrix.concat().into_iter().map(|value| value as f32).collect()
}

fn hyper_connection(tested: TestBackend) -> Option<()> {
    for ((streams, width), rounds) in SHAPES.into_iter().zip([3, 0, 20, 1]) {
        let (mut case, shape) = (GraphCase::new(), HyperConnection { streams, norm_eps: 0.02, eps: 0.01, rounds });
        let (input, x) = case.input(TOKENS, |rng| uniform(streams * width, rng));
        let (product, products) = case.input(TOKENS, |rng| uniform(shape.logits(), rng));
        let scales = case.drawn(Role::Router, 1, |_| [0.7, -1.3, 2.5][..shape.sections()].to_vec());
        let bias = case.drawn(Role::Router, 1, |rng| uniform(shape.logits(), rng));
        let op = Op::HyperConnection { shape, scales, bias };
        let outputs = case.program.push_with(op, &[input, product], Vec::new()).to_vec();
        assert_eq!(outputs.len(), if rounds == 0 { 1 } else { 2 });

        let logits = |token: usize| -> Vec<f32> {
            let root = (dot(&x[token], &x[token]) / x[token].len() as f64 + 0.02).sqrt() as f32;
            let scale = |index: usize| case.matrix(scales, 0)[(index / streams).min(2)];
            let logit = |index: usize| products[token][index] / root * scale(index) + case.matrix(bias, 0)[index];
            (0..shape.logits()).map(logit).collect()
        };
        check(tested, &case, outputs[0], EXACT, &format!("what is read of {shape:?}"), |token| {
            let logits = logits(token);
            weighted_sum(&x[token], width, |stream, _| sigmoid(logits[stream]) + 0.01)
        })?;
        let Some(&mixing) = outputs.get(1) else { continue };
        check(tested, &case, mixing, EXACT, &format!("the mixing of {shape:?}"), |token| {
            let logits = logits(token);
            [&logits[streams..2 * streams], &sinkhorn(&logits[2 * streams..], shape)].concat()
        })?;
    }
    Some(())
}

fn add(tested: TestBackend) -> Option<()> {
    for ((count, width), mixes) in SHAPES.into_iter().zip([true, false, true, false]) {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(count * width, rng));
        let (update, updates) = case.input(TOKENS, |rng| uniform(width, rng));
        let (mixing, mixings) = case.input(TOKENS, |rng| uniform(if mixes { count * (1 + count) } else { count }, rng));
        let result = case.push(Op::AddToStreams, &[input, update, mixing]);
        check(tested, &case, result, EXACT, &format!("{count} of {width}"), |token| {
            let (gates, matrix) = mixings[token].split_at(count);
            let share = |from: usize, to: usize| if mixes { matrix[from * count + to] } else { f32::from(from == to) };
            let stream = |to: usize| {
                let mixed = weighted_sum(&x[token], width, |from, _| share(from, to).into());
                naive::add(&mixed, 2.0 * sigmoid(gates[to]) as f32, &updates[token])
            };
            (0..count).flat_map(stream).collect()
        })?;
    }
    Some(())
}
