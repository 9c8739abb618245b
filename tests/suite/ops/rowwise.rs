//! Tests of the operations that treat each row, or each value, on its own.

use fastrand::Rng;
use offload_kernels::{Activation, Format, Phase, PositionScale};
use offload_placement::{Op, Projection, Role};

use super::{
    case::{GraphCase, TestBackend, TokenRun, batch},
    graphs::{TOKENS, check},
    naive::{self, EXACT, activation_bar, assert_close, uniform},
};

on_every_backend!(head_norm, activate, scale, columns, soft_cap, a_soft_cap_hides_no_overflow);
on_every_backend!(scale_by_position, softplus_gate);
on_every_backend!(a_residual_stream_may_pass_the_range_of_halves);

fn within(limit: f32, count: usize, rng: &mut Rng) -> Vec<f32> {
    uniform(count, rng).iter().map(|value| limit * value).collect()
}

fn head_norm(tested: TestBackend) -> Option<()> {
    for (heads, width, is_weighted) in [(5, 7, true), (3, 6, false), (2, 512, false), (4, 256, true)] {
        let (mut case, eps) = (GraphCase::new(), 0.01);
        let (input, x) = case.input(TOKENS, |rng| uniform(heads * width, rng));
        let weight = is_weighted.then(|| case.random(Role::Norm, Format::BF16, [1, 1, width]));
        let result = case.push(Op::HeadNorm { width, weight, eps }, &[input]);
        let weight = weight.map_or(vec![1.0; width], |weight| case.matrix(weight, 0).to_vec());
        check(tested, &case, result, EXACT, &format!("{heads} heads of {width}"), |token| {
            x[token].chunks(width).flat_map(|head| naive::norm(head, &weight, eps)).collect()
        })?;
    }
    Some(())
}

fn activate(tested: TestBackend) -> Option<()> {
    let cases = [(Activation::GELU, 171, 4.0), (Activation::GELU, 256, 1e15), (Activation::SILU, 7, 9.0)];
    for (activation, width, limit) in cases {
        let mut case = GraphCase::new();
        let (gate, gates) = case.input(TOKENS, |rng| within(limit, width, rng));
        let (up, ups) = case.input(TOKENS, |rng| uniform(width, rng));
        let result = case.push(Op::Activate(activation), &[gate, up]);
        check(tested, &case, result, EXACT, &format!("{activation:?} up to {limit}"), |token| {
            naive::activate(activation, &gates[token], &ups[token])
        })?;
    }
    Some(())
}

fn scale(tested: TestBackend) -> Option<()> {
    for format in [Format::F32, Format::BF16] {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(171, rng));
        let factor = case.random(Role::Norm, format, [1, 1, 1]);
        let result = case.push(Op::Scale(factor), &[input]);
        check(tested, &case, result, 0.0, format.name(), |token| {
            x[token].iter().map(|x| x * case.matrix(factor, 0)[0]).collect()
        })?;
    }
    Some(())
}

/// Two sequences share each batch, so that a row's position is not its number.
fn scale_by_position(tested: TestBackend) -> Option<()> {
    for (width, beta, period) in [(171, 0.1, 7), (1280, 0.9, 1), (8, 0.5, 32)] {
        let mut case = GraphCase::new();
        let (input, x) = case.input(64, |rng| uniform(width, rng));
        let result = case.push(Op::ScaleByPosition(PositionScale { beta, period }), &[input]);
        let steps = [(Phase::Prefill, [0..23, 27..40]), (Phase::Decode, [23..24, 40..41])];
        let batches = steps.clone().map(|(phase, runs)| {
            batch(phase, &runs.map(|positions| TokenRun { positions, first_token: 0, pages: &[0] }))
        });
        let results = case.run(tested, result, &batches)?;
        let positions: Vec<usize> = steps.into_iter().flat_map(|(_, runs)| runs).flatten().collect();
        assert_eq!(results.len(), positions.len());
        for (result, position) in results.iter().zip(positions) {
            let factor = 1.0 + f64::from(beta) * (1.0 + (position as f64 / f64::from(period)).floor()).ln();
            let expected: Vec<f32> = x[position].iter().map(|&x| (f64::from(x) * factor) as f32).collect();
            assert_close(result, &expected, EXACT, &format!("position {position} in periods of {period}"));
        }
    }
    Some(())
}

fn softplus_gate(tested: TestBackend) -> Option<()> {
    for (width, count, limit) in [(171, 171, 9.0), (171, 1, 2.0), (640, 5, 2.0), (256, 64, 500.0)] {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(width, rng));
        let (gate, gates) = case.input(TOKENS, |rng| within(limit, count, rng));
        let result = case.push(Op::SoftplusGate, &[input, gate]);
        check(tested, &case, result, EXACT, &format!("{count} gates up to {limit}"), |token| {
            let opened = |index: usize| f64::from(gates[token][index * count / width]).exp().ln_1p();
            (0..width).map(|index| (f64::from(x[token][index]) * opened(index)) as f32).collect()
        })?;
    }
    Some(())
}

fn columns(tested: TestBackend) -> Option<()> {
    for (whole, first, width) in [(171, 0, 171), (171, 3, 70), (768, 512, 256)] {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(whole, rng));
        let result = case.push(Op::Columns(first..first + width), &[input]);
        check(tested, &case, result, 0.0, &format!("{width} from {first}"), |token| {
            x[token][first..][..width].to_vec()
        })?;
    }
    Some(())
}

/// The CPU's threads share the longest row.
fn soft_cap(tested: TestBackend) -> Option<()> {
    for (width, limit) in [(171, 10.0), (16, 1e30), (9001, 100.0)] {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| within(limit, width, rng));
        let result = case.push(Op::SoftCap(30.0), &[input]);
        check(tested, &case, result, EXACT, &format!("{width} values"), |token| {
            x[token].iter().map(|&x| (30.0 * (f64::from(x) / 30.0).tanh()) as f32).collect()
        })?;
    }
    Some(())
}

fn a_soft_cap_hides_no_overflow(tested: TestBackend) -> Option<()> {
    let mut case = GraphCase::new();
    let (input, _) = case.input(2, |_| vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX]);
    let result = case.push(Op::SoftCap(30.0), &[input]);
    let step = batch(Phase::Decode, &[TokenRun { positions: 0..1, first_token: 0, pages: &[0] }]);
    let capped = case.run(tested, result, &[step])?.remove(0);
    assert!(capped[..3].iter().all(|value| !value.is_finite()), "{capped:?}");
    assert_close(&capped[3..], &[30.0], EXACT, "the largest float");
    Some(())
}

/// Gemma 4 multiplies its residual stream without a norm. Some rows are huge, and their neighbours must not suffer.
fn a_residual_stream_may_pass_the_range_of_halves(tested: TestBackend) -> Option<()> {
    for format in [Format::F16, Format::BF16, Format::Q8_0] {
        let (mut case, width) = (GraphCase::new(), 96);
        let (input, x) = case.input(TOKENS, |rng| within([1e-2, 1.0, 8e5, 1e9][rng.usize(..4)], width, rng));
        let doubled = case.push(Op::Add { scale: 1.0 }, &[input, input]);
        let weight = case.random(Role::Ffn, format, [1, 139, width]);
        let projections = vec![Projection { weight, bias: None }];
        let result = case.push(Op::Linear { projections, scale: 1.0 }, &[doubled]);
        check(tested, &case, result, activation_bar(format), format.name(), |token| {
            naive::product(case.matrix(weight, 0), 2.0, &x[token])
        })?;
    }
    Some(())
}
