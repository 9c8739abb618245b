//! Each operation as a tiny graph, in every format and both phases, on the CPU and both GPU interfaces.

use offload_backends::Batch;
use offload_kernels::{Attention, Choice, Format, KvFormat, Pairing, Phase, Routing};
use offload_placement::{Gated, Norm, Op, Projection, Role, ValueId};

use super::{
    case::{CONTEXT, Case, Run, Subject, batch},
    naive::{self, EXACT, activation_bar, assert_close, assert_same_choices, cache_bar, uniform},
};
use crate::support::numbers::{dot, exact_activations};

/// Makes the tests `NAME::cpu`, `NAME::cuda` and `NAME::wgpu`. A function skips with `None`.
macro_rules! on_every_backend {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use offload_backends::gpu::Api;

            use super::Subject;

            #[test]
            fn cpu() {
                super::$name(Subject::Cpu).unwrap();
            }

            #[test]
            fn cuda() {
                super::$name(Subject::Gpu(Api::Cuda));
            }

            #[test]
            fn wgpu() {
                super::$name(Subject::Gpu(Api::Wgpu));
            }
        }
    )*};
}

on_every_backend!(embed, keep_wanted, add_and_norm, linear, oversized_matrices, ffn, route, experts, attention);

/// The tokens of [`steps`].
const TOKENS: usize = 77;

/// Every token in turn: a prompt that ends inside a tile, a prompt of one row, then decode of one row and of several.
fn steps() -> Vec<Batch> {
    let steps =
        [(Phase::Prefill, 0..69), (Phase::Prefill, 69..70), (Phase::Decode, 70..71), (Phase::Decode, 71..TOKENS)];
    steps.map(|(phase, positions)| batch(phase, &[Run { positions, first_token: 0, pages: &[0, 1] }])).into()
}

/// Runs [`steps`], and holds each token's result to `expected`.
fn check(
    subject: Subject,
    case: &Case,
    result: ValueId,
    bar: f64,
    what: &str,
    expected: impl Fn(usize) -> Vec<f32>,
) -> Option<()> {
    let rows = case.run(subject, result, &steps())?;
    assert_eq!(rows.len(), TOKENS);
    for (token, ours) in rows.iter().enumerate() {
        assert_close(ours, &expected(token), bar, &format!("token {token} of {what}"));
    }
    Some(())
}

/// Every format with a width that fills no tile or team. Float formats also get one that is not whole vectors.
fn formats_and_widths() -> impl Iterator<Item = (Format, usize)> {
    let whole = Format::ALL
        .iter()
        .copied()
        .filter(|&format| offload_kernels::gpu::multiplies(format))
        .map(|format| (format, 600usize.next_multiple_of(format.block_weights())));
    whole.chain([(Format::F32, 171), (Format::F16, 172), (Format::BF16, 3)])
}

fn embed(subject: Subject) -> Option<()> {
    for (format, width) in formats_and_widths() {
        let mut case = Case::new();
        let table = case.random(Role::Embedding, format, [1, TOKENS, width]);
        let result = case.push(Op::Embed { table, scale: 12.0 }, &[]);
        let expected =
            |token: usize| case.matrix(table, 0)[token * width..][..width].iter().map(|x| 12.0 * x).collect();
        check(subject, &case, result, EXACT, format.name(), expected)?;
    }
    Some(())
}

/// Each matrix is 1.2 MB, so a GPU cuts it into parts of 128 rows.
fn oversized_matrices(subject: Subject) -> Option<()> {
    let (mut case, rows, width, first_token) = (Case::new(), 300, 1000, 120);
    case.max_buffer_bytes = 600_000;
    let (input, x) = case.input(rows, |rng| uniform(width, rng));
    let weight = case.random(Role::Output, Format::F32, [1, rows, width]);
    let bias = case.random(Role::Output, Format::F32, [1, 1, rows]);
    let projections = vec![Projection { weight, bias: Some(bias) }];
    let result = case.push(Op::Linear { projections, scale: 1.0 }, &[input]);
    let steps = [(Phase::Prefill, 0..20), (Phase::Decode, 20..21)]
        .map(|(phase, positions)| batch(phase, &[Run { positions, first_token, pages: &[0] }]));
    let results = case.run(subject, result, &steps)?;
    assert_eq!(results.len(), 21);
    for (ours, x) in results.iter().zip(&x[first_token..]) {
        let products: Vec<f32> = case.matrix(weight, 0).chunks(width).map(|row| dot(row, x) as f32).collect();
        assert_close(ours, &naive::add(&products, 1.0, case.matrix(bias, 0)), EXACT, "a matrix in parts");
    }
    Some(())
}

fn keep_wanted(subject: Subject) -> Option<()> {
    let mut case = Case::new();
    let (input, x) = case.input(TOKENS, |rng| uniform(131, rng));
    let mut steps = steps();
    steps
        .iter_mut()
        .zip([&[0, 5, 68][..], &[], &[0], &[2, 3, 5]])
        .for_each(|(step, wanted)| step.wanted = wanted.into());
    assert_eq!(case.run(subject, input, &steps)?, [0, 5, 68, 70, 73, 74, 76].map(|token| x[token].clone()));
    Some(())
}

fn add_and_norm(subject: Subject) -> Option<()> {
    for (format, width) in [(Format::F32, 7), (Format::BF16, 172), (Format::F16, 2560)] {
        let mut case = Case::new();
        let [(first, a), (second, b)] = [(); 2].map(|()| case.input(TOKENS, |rng| uniform(width, rng)));
        let (weight, eps) = (case.random(Role::Norm, format, [1, 1, width]), 0.01);
        let sum = case.push(Op::Add { scale: 0.22 }, &[first, second]);
        let normed = case.push(Op::Norm(Norm { weight, eps }), &[sum]);
        // The sum is read again after its norm, as a residual is.
        let result = case.push(Op::Add { scale: -3.0 }, &[normed, sum]);
        check(subject, &case, result, EXACT, &format!("{width} values"), |token| {
            let sum = naive::add(&a[token], 0.22, &b[token]);
            naive::add(&naive::norm(&sum, case.matrix(weight, 0), eps), -3.0, &sum)
        })?;
    }
    Some(())
}

/// The activations lose nothing in any encoding, so every format is held to `f32` arithmetic.
fn linear(subject: Subject) -> Option<()> {
    for (format, width) in formats_and_widths() {
        let (mut case, outputs, scale) = (Case::new(), 139, 1e-3);
        let (input, x) = case.input(TOKENS, |rng| exact_activations(width, rng));
        let [plain, biased] = [(); 2].map(|()| case.random(Role::Attention, format, [1, outputs, width]));
        let bias = case.drawn(Role::Attention, 1, |rng| uniform(outputs, rng));
        let projections =
            vec![Projection { weight: plain, bias: None }, Projection { weight: biased, bias: Some(bias) }];
        let both: [_; 2] = case.graph.push(Op::Linear { projections, scale }, &[input]);
        let result = case.push(Op::Add { scale: 0.5 }, &both);
        check(subject, &case, result, EXACT, &format!("{format} by {width}"), |token| {
            let [plain, biased] =
                [plain, biased].map(|weight| naive::product(case.matrix(weight, 0), scale, &x[token]));
            naive::add(&plain, 0.5, &naive::add(&biased, 1.0, case.matrix(bias, 0)))
        })?;
    }
    Some(())
}

/// The formats of gate, up and down, then the model's width and the hidden width.
const BLOCKS: [([Format; 3], usize, usize); 3] = [
    ([Format::F32; 3], 45, 171),
    ([Format::Q4_K, Format::Q4_K, Format::Q5_0], 256, 160),
    ([Format::Q8_0, Format::BF16, Format::F16], 96, 72),
];

/// A stack of feed-forward blocks, with an input that keeps their gates near one.
struct Blocks {
    gated: Gated,
    input: ValueId,
    x: Vec<Vec<f32>>,
    bar: f64,
}

impl Blocks {
    fn new(case: &mut Case, role: Role, count: usize, (formats, width, hidden): ([Format; 3], usize, usize)) -> Blocks {
        let [gate, up] = [0, 1].map(|index| case.random(role, formats[index], [count, hidden, width]));
        let down = case.random(role, formats[2], [count, width, hidden]);
        let gates = case.matrix(gate, 0);
        // A power of two, so that the rows stay exact.
        let scale = (64.0 * (dot(gates, gates) / hidden as f64).sqrt()).log2().round().exp2() as f32;
        let (input, x) = case.input(TOKENS, |rng| exact_activations(width, rng).iter().map(|x| x / scale).collect());
        Blocks { gated: Gated { gate, up, down }, input, x, bar: activation_bar(formats[2]) }
    }

    fn result(&self, case: &Case, index: usize, token: usize) -> Vec<f32> {
        let [gate, up, down] = self.gated.tensors().map(|tensor| case.matrix(tensor, index));
        let [gate, up] = [gate, up].map(|matrix| naive::product(matrix, 1.0, &self.x[token]));
        naive::product(down, 1.0, &naive::gate(&gate, &up))
    }
}

fn ffn(subject: Subject) -> Option<()> {
    for shape in BLOCKS {
        let mut case = Case::new();
        let blocks = Blocks::new(&mut case, Role::Ffn, 1, shape);
        let result = case.push(Op::Ffn(blocks.gated), &[blocks.input]);
        check(subject, &case, result, blocks.bar, &format!("{shape:?}"), |token| blocks.result(&case, 0, token))?;
    }
    Some(())
}

/// Choices, and what each token's should be. Scores are sums of a few eighths: exact on any device, and often tied.
fn router(case: &mut Case, routing: Routing) -> (ValueId, Vec<Vec<Choice>>) {
    let eighths = |rng: &mut fastrand::Rng| (0..12).map(|_| f32::from(rng.i8(-8..=8)) / 8.0).collect();
    let ((input, x), router) = (case.input(TOKENS, eighths), case.drawn(Role::Router, routing.experts, eighths));
    let chosen = x.iter().map(|x| naive::route(&naive::product(case.matrix(router, 0), 1.0, x), routing)).collect();
    (case.push(Op::Route { router, routing }, &[input]), chosen)
}

fn route(subject: Subject) -> Option<()> {
    for (experts, used, normalize) in [(3, 1, false), (7, 7, true), (128, 8, true), (300, 10, false)] {
        let (mut case, routing) = (Case::new(), Routing { experts, used, normalize });
        let (choices, expected) = router(&mut case, routing);
        for (ours, expected) in case.run(subject, choices, &steps())?.iter().zip(expected) {
            assert_same_choices(bytemuck::cast_slice(ours), &expected, &format!("{routing:?}"));
        }
    }
    Some(())
}

fn experts(subject: Subject) -> Option<()> {
    // With many experts some get no row, and with few each gets more than a tile.
    for (shape, (experts, used)) in BLOCKS.into_iter().zip([(70, 1), (5, 2), (3, 3)]) {
        let mut case = Case::new();
        let blocks = Blocks::new(&mut case, Role::Expert, experts, shape);
        let (choices, chosen) = router(&mut case, Routing { experts, used, normalize: true });
        let result = case.push(Op::Experts(blocks.gated), &[blocks.input, choices]);
        check(subject, &case, result, blocks.bar, &format!("{shape:?}"), |token| {
            chosen[token].iter().fold(vec![0.0; shape.1], |sum, choice| {
                naive::add(&sum, choice.weight, &blocks.result(&case, choice.expert as usize, token))
            })
        })?;
    }
    Some(())
}

/// A sequence on scattered pages is forked in mid-page. Then both go on, sharing batches in both phases.
fn forking_steps() -> Vec<Batch> {
    let (pages, forked_pages) = ([9, 2, 17, 0, 5, 11], [9, 2, 17, 0, 19, 4]);
    let first = |positions| Run { positions, first_token: 0, pages: &pages };
    let forked = |positions| Run { positions, first_token: CONTEXT, pages: &forked_pages };
    let mut steps = vec![
        batch(Phase::Decode, &[first(0..1)]),
        batch(Phase::Prefill, &[first(1..150)]),
        batch(Phase::Prefill, &[first(150..FORK)]),
        batch(Phase::Prefill, &[forked(FORK..FORK + 3), first(FORK..319)]),
        batch(Phase::Decode, &[first(319..322), forked(FORK + 3..FORK + 4)]),
        batch(Phase::Decode, &[first(322..323)]),
    ];
    steps[3].page_copies.push((5, 19));
    // The reference is slow, so long prompts are sampled.
    steps[1..3].iter_mut().for_each(|step| step.wanted.retain(|row| row % 9 == 0));
    steps
}

const FORK: usize = 281;

fn attention(subject: Subject) -> Option<()> {
    let cases = [
        (KvFormat::F32, [3, 3, 6], None, Pairing::Neighbours, true),
        (KvFormat::F32, [1, 1, 256], Some(70), Pairing::Halves, false),
        (KvFormat::F16, [4, 2, 64], None, Pairing::Neighbours, false),
        (KvFormat::F16, [5, 1, 128], None, Pairing::Halves, true),
        (KvFormat::F16, [2, 1, 80], Some(1), Pairing::Halves, false),
        (KvFormat::Q8, [9, 1, 40], Some(200), Pairing::Neighbours, false),
        (KvFormat::Q8, [2, 2, 128], None, Pairing::Halves, true),
    ];
    for (kv_format, [heads, kv_heads, head_dim], window, pairing, is_normed) in cases {
        let (mut case, rope) = (Case::new(), naive::rope(head_dim, pairing));
        case.kv_format = kv_format;
        let shape = Attention { heads, kv_heads, head_dim, scale: 2.0 / (head_dim as f32).sqrt(), window };
        let [(qs, q), (ks, k), (vs, v)] =
            [heads, kv_heads, kv_heads].map(|heads| case.input(2 * CONTEXT, |rng| uniform(heads * head_dim, rng)));
        let mut norm = |eps| Norm { weight: case.drawn(Role::Norm, 1, |rng| uniform(head_dim, rng)), eps };
        let head_norms = is_normed.then(|| [norm(0.01), norm(0.1)]);
        let op = Op::Attention { shape, rope: case.graph.add_rope(rope.clone()), head_norms };
        let result = case.push(op, &[qs, ks, vs]);

        let rotated = |rows: &[Vec<f32>], which: usize, token: usize| {
            let norm = head_norms.map(|norms| (case.matrix(norms[which].weight, 0), norms[which].eps));
            naive::rotate(&rows[token], norm, &rope, token % CONTEXT)
        };
        let keys: Vec<_> = (0..k.len()).map(|token| rotated(&k, 1, token)).collect();
        let steps = forking_steps();
        let wanted = steps.iter().flat_map(|step| step.wanted.iter().map(|&row| (step.phase, step.rows[row as usize])));
        for (ours, (phase, row)) in case.run(subject, result, &steps)?.iter().zip(wanted) {
            let (token, position) = (row.token as usize, row.position as usize);
            let earlier = (0..=position).map(|at| if at < FORK { at } else { token - position + at });
            let context: Vec<_> = earlier.map(|token| [&keys[token][..], &v[token]]).collect();
            let expected = naive::attend(&shape, &rotated(&q, 0, token), &context);
            assert_close(
                ours,
                &expected,
                cache_bar(kv_format),
                &format!("{row:?} in {phase:?}, {kv_format}, {shape:?}"),
            );
        }
    }
    Some(())
}
