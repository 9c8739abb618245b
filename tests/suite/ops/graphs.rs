//! Tests of products, norms, routers and experts, each as a tiny graph, in every format and both phases.

use offload_backends::Batch;
use offload_kernels::{Activation, ExpertChoice, ExpertGroups, Format, Phase, Routing, Scoring};
use offload_placement::{GatedFfn, Norm, Op, Projection, Role, Tensor, TensorId, ValueId};

use super::{
    case::{GraphCase, TestBackend, TokenRun, batch},
    naive::{self, EXACT, activation_bar, assert_close, assert_same_choices, uniform},
};
use crate::support::numbers::{dot, exact_input};

on_every_backend!(embed, keep_wanted, add_and_norm, split, gate, linear, head_linear, oversized_matrices);
on_every_backend!(ffn, limited_ffn, route, route_variants, experts, biased_experts, identity_experts);
on_every_backend!(route_to_named_experts, scaled_route, gelu_ffn_and_experts, ffn_and_experts_without_a_gate);

/// The tokens of [`steps`].
pub const TOKENS: usize = 77;

/// Every token in turn: a prompt that ends inside a tile, a prompt of one row, then decode of one row and of several.
fn steps() -> Vec<Batch> {
    let steps =
        [(Phase::Prefill, 0..69), (Phase::Prefill, 69..70), (Phase::Decode, 70..71), (Phase::Decode, 71..TOKENS)];
    steps.map(|(phase, positions)| batch(phase, &[TokenRun { positions, first_token: 0, pages: &[0, 1] }])).into()
}

/// Runs [`steps`], and holds each token's result to `expected`.
pub fn check(
    tested: TestBackend,
    case: &GraphCase,
    result: ValueId,
    bar: f64,
    what: &str,
    expected: impl Fn(usize) -> Vec<f32>,
) -> Option<()> {
    let rows = case.run(tested, result, &steps())?;
    assert_eq!(rows.len(), TOKENS);
    for (token, ours) in rows.iter().enumerate() {
        assert_close(ours, &expected(token), bar, &format!("token {token} of {what}"));
    }
    Some(())
}

/// Every format with a width that fills no tile or team. Float formats also get one that is not whole vectors,
/// and rotated ones get several sizes of block.
fn formats_and_widths() -> impl Iterator<Item = (Format, usize)> {
    let whole = Format::ALL.iter().map(|&format| (format, 600usize.next_multiple_of(format.block_weights())));
    let ragged = [(Format::F32, 171), (Format::F16, 172), (Format::BF16, 3), (Format::F8_E4M3, 171)];
    whole.chain(ragged).chain([(Format::F8_E4M3, 176), (Format::W4, 3072), (Format::W8, 640)])
}

fn embed(tested: TestBackend) -> Option<()> {
    for (format, width) in formats_and_widths() {
        let mut case = GraphCase::new();
        let table = case.random(Role::Embedding, format, [1, TOKENS, width]);
        let result = case.push(Op::Embed { table, scale: 12.0 }, &[]);
        let expected =
            |token: usize| case.matrix(table, 0)[token * width..][..width].iter().map(|x| 12.0 * x).collect();
        check(tested, &case, result, EXACT, format.name(), expected)?;
    }
    Some(())
}

/// Each matrix is 1.2 MB, so a GPU cuts it into parts of 128 rows.
fn oversized_matrices(tested: TestBackend) -> Option<()> {
    let (mut case, rows, width, first_token) = (GraphCase::new(), 300, 1000, 120);
    case.max_buffer_bytes = 600_000;
    let (input, x) = case.input(rows, |rng| uniform(width, rng));
    let weight = case.random(Role::Output, Format::F32, [1, rows, width]);
    let bias = case.random(Role::Output, Format::F32, [1, 1, rows]);
    let projections = vec![Projection { weight, bias: Some(bias) }];
    let result = case.push(Op::Linear { projections, scale: 1.0 }, &[input]);
    let steps = [(Phase::Prefill, 0..20), (Phase::Decode, 20..21)]
        .map(|(phase, positions)| batch(phase, &[TokenRun { positions, first_token, pages: &[0] }]));
    let results = case.run(tested, result, &steps)?;
    assert_eq!(results.len(), 21);
    for (ours, x) in results.iter().zip(&x[first_token..]) {
        let products: Vec<f32> = case.matrix(weight, 0).chunks(width).map(|row| dot(row, x) as f32).collect();
        assert_close(ours, &naive::add(&products, 1.0, case.matrix(bias, 0)), EXACT, "a matrix in parts");
    }
    Some(())
}

fn keep_wanted(tested: TestBackend) -> Option<()> {
    let mut case = GraphCase::new();
    let (input, x) = case.input(TOKENS, |rng| uniform(131, rng));
    let mut steps = steps();
    steps
        .iter_mut()
        .zip([&[0, 5, 68][..], &[], &[0], &[2, 3, 5]])
        .for_each(|(step, wanted)| step.wanted = wanted.into());
    assert_eq!(case.run(tested, input, &steps)?, [0, 5, 68, 70, 73, 74, 76].map(|token| x[token].clone()));
    Some(())
}

fn add_and_norm(tested: TestBackend) -> Option<()> {
    for (format, width) in [(Format::F32, 7), (Format::BF16, 172), (Format::F16, 2560)] {
        let mut case = GraphCase::new();
        let [(first, a), (second, b)] = [(); 2].map(|()| case.input(TOKENS, |rng| uniform(width, rng)));
        let (weight, eps) = (case.random(Role::Norm, format, [1, 1, width]), 0.01);
        let sum = case.push(Op::Add { scale: 0.22 }, &[first, second]);
        let normed = case.push(Op::Norm(Norm { weight, eps }), &[sum]);
        // The sum is read again after its norm, as a residual is.
        let result = case.push(Op::Add { scale: -3.0 }, &[normed, sum]);
        check(tested, &case, result, EXACT, &format!("{width} values"), |token| {
            let sum = naive::add(&a[token], 0.22, &b[token]);
            naive::add(&naive::norm(&sum, case.matrix(weight, 0), eps), -3.0, &sum)
        })?;
    }
    Some(())
}

fn split(tested: TestBackend) -> Option<()> {
    for (parts, first, rest) in [(1, 512, 64), (5, 3, 70), (16, 128, 128)] {
        for kept in 0..2 {
            let mut case = GraphCase::new();
            let (input, x) = case.input(TOKENS, |rng| uniform(parts * (first + rest), rng));
            let outputs: [_; 2] = case.program.push(Op::Split { parts, first }, &[input]);
            check(tested, &case, outputs[kept], 0.0, &format!("output {kept} of {parts} parts"), |token| {
                x[token].chunks(first + rest).flat_map(|part| [&part[..first], &part[first..]][kept].to_vec()).collect()
            })?;
        }
    }
    Some(())
}

fn gate(tested: TestBackend) -> Option<()> {
    for (width, count) in [(171, 171), (171, 1), (640, 5)] {
        let mut case = GraphCase::new();
        let (input, x) = case.input(TOKENS, |rng| uniform(width, rng));
        let (gate, gates) = case.input(TOKENS, |rng| uniform(count, rng).iter().map(|gate| 9.0 * gate).collect());
        let result = case.push(Op::Gate, &[input, gate]);
        check(tested, &case, result, EXACT, &format!("{count} gates"), |token| {
            (0..width)
                .map(|index| x[token][index] * naive::sigmoid(gates[token][index * count / width]) as f32)
                .collect()
        })?;
    }
    Some(())
}

fn head_linear(tested: TestBackend) -> Option<()> {
    let shapes = [
        (Format::F32, [5, 24, 12]),
        (Format::BF16, [2, 70, 512]),
        (Format::Q5_0, [3, 97, 128]),
        (Format::Q4_K, [2, 32, 256]),
        (Format::W8, [3, 40, 128]),
        (Format::Q8_0, [2, 37, 544]),
    ];
    for (format, shape @ [heads, _, width]) in shapes {
        let (mut case, scale) = (GraphCase::new(), 1e-3);
        let (input, x) = case.input(TOKENS, |rng| (0..heads).flat_map(|_| exact_input(format, width, rng)).collect());
        let weight = case.random(Role::Attention, format, shape);
        let result = case.push(Op::HeadLinear { weight, scale }, &[input]);
        check(tested, &case, result, EXACT, &format!("{format} by {shape:?}"), |token| {
            x[token]
                .chunks(width)
                .enumerate()
                .flat_map(|(head, x)| naive::product(case.matrix(weight, head), scale, x))
                .collect()
        })?;
    }
    Some(())
}

/// The activations lose nothing in any encoding, so every format is held to `f32` arithmetic.
fn linear(tested: TestBackend) -> Option<()> {
    for (format, width) in formats_and_widths() {
        let (mut case, outputs, scale) = (GraphCase::new(), 139, 1e-3);
        let (input, x) = case.input(TOKENS, |rng| exact_input(format, width, rng));
        let [plain, biased] = [(); 2].map(|()| case.random(Role::Attention, format, [1, outputs, width]));
        let bias = case.drawn(Role::Attention, 1, |rng| uniform(outputs, rng));
        let projections =
            vec![Projection { weight: plain, bias: None }, Projection { weight: biased, bias: Some(bias) }];
        let both: [_; 2] = case.program.push(Op::Linear { projections, scale }, &[input]);
        let result = case.push(Op::Add { scale: 0.5 }, &both);
        check(tested, &case, result, EXACT, &format!("{format} by {width}"), |token| {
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
pub struct FeedForwards {
    pub gated: GatedFfn,
    pub input: ValueId,
    x: Vec<Vec<f32>>,
    pub bar: f64,
}

impl FeedForwards {
    pub fn new(
        case: &mut GraphCase,
        role: Role,
        count: usize,
        (formats, width, hidden): ([Format; 3], usize, usize),
    ) -> FeedForwards {
        let [gate, up] = [0, 1].map(|index| case.random(role, formats[index], [count, hidden, width]));
        let down = case.random(role, formats[2], [count, width, hidden]);
        let gates = case.matrix(gate, 0);
        // A power of two, so that the rows stay exact.
        let scale = (64.0 * (dot(gates, gates) / hidden as f64).sqrt()).log2().round().exp2() as f32;
        let (input, x) =
            case.input(TOKENS, |rng| exact_input(formats[0], width, rng).iter().map(|x| x / scale).collect());
        FeedForwards { gated: GatedFfn::plain(gate, up, down), input, x, bar: activation_bar(formats[2]) }
    }

    pub fn with_biases(mut self, case: &mut GraphCase, activation: Activation) -> FeedForwards {
        let bias = |matrix: TensorId| {
            let Tensor { role, matrices, rows, .. } = case.program[matrix];
            case.drawn(role, 1, |rng| uniform(matrices * rows, rng))
        };
        self.gated = GatedFfn { biases: Some(self.matrices().map(bias)), activation, ..self.gated };
        self
    }

    fn without_gate(self) -> FeedForwards {
        let GatedFfn { gate, down, .. } = self.gated;
        FeedForwards { gated: GatedFfn { activation: Activation::RELU, ..GatedFfn::plain(gate, gate, down) }, ..self }
    }

    fn matrices(&self) -> [TensorId; 3] {
        [self.gated.gate, self.gated.up, self.gated.down]
    }

    fn result(&self, case: &GraphCase, index: usize, token: usize) -> Vec<f32> {
        let project = |which: usize, x: &[f32]| {
            let product = naive::product(case.matrix(self.matrices()[which], index), 1.0, x);
            let Some(biases) = self.gated.biases else { return product };
            naive::add(&product, 1.0, &case.matrix(biases[which], 0)[index * product.len()..])
        };
        let x = &self.x[token];
        project(2, &naive::activate(self.gated.activation, &project(0, x), &project(1, x)))
    }

    /// The sum of the chosen experts' results.
    pub fn mixed(&self, case: &GraphCase, choices: &[ExpertChoice], token: usize) -> Vec<f32> {
        let stored = choices.iter().filter(|choice| choice.expert != ExpertChoice::ELSEWHERE);
        stored.fold(vec![0.0; self.x[token].len()], |sum, choice| {
            naive::add(&sum, choice.weight, &self.result(case, choice.expert as usize, token))
        })
    }
}

/// Of gpt-oss's kind and of Ling's, with limits that many values pass.
const LIMITED: [Activation; 2] = [
    Activation { sharpness: 1.702, gate_limit: 0.7, limit: 0.7, up_offset: 1.0, ..Activation::SILU },
    Activation { limit: 0.5, ..Activation::SILU },
];

fn ffn(tested: TestBackend) -> Option<()> {
    for shape in BLOCKS {
        let mut case = GraphCase::new();
        let blocks = FeedForwards::new(&mut case, Role::Ffn, 1, shape);
        let result = case.push(Op::Ffn(blocks.gated), &[blocks.input]);
        check(tested, &case, result, blocks.bar, &format!("{shape:?}"), |token| blocks.result(&case, 0, token))?;
    }
    Some(())
}

fn limited_ffn(tested: TestBackend) -> Option<()> {
    for activation in LIMITED {
        let mut case = GraphCase::new();
        let blocks = FeedForwards::new(&mut case, Role::Ffn, 1, BLOCKS[0]).with_biases(&mut case, activation);
        let result = case.push(Op::Ffn(blocks.gated), &[blocks.input]);
        check(tested, &case, result, blocks.bar, &format!("{activation:?}"), |token| blocks.result(&case, 0, token))?;
    }
    Some(())
}

/// A router, and what each token should choose. Logits are sums of a few eighths: exact on any device, and often tied.
pub struct RouterCase {
    pub choices: ValueId,
    /// The result of the identities, if it has any.
    identities: Option<ValueId>,
    x: Vec<Vec<f32>>,
    pub chosen: Vec<Vec<ExpertChoice>>,
}

impl RouterCase {
    pub fn new(case: &mut GraphCase, routing: Routing, is_biased: bool, width: usize) -> RouterCase {
        RouterCase::scaled(case, routing, is_biased, width, (1.0, None))
    }

    fn scaled(
        case: &mut GraphCase,
        routing: Routing,
        is_biased: bool,
        width: usize,
        (logit_scale, expert_scales): (f32, Option<TensorId>),
    ) -> RouterCase {
        let eighths = |count, rng: &mut fastrand::Rng| (0..count).map(|_| f32::from(rng.i8(-8..=8)) / 8.0).collect();
        let (input, x) = case.input(TOKENS, |rng| eighths(width, rng));
        let router = case.drawn(Role::Router, routing.experts, |rng| eighths(width, rng));
        let bias = is_biased.then(|| case.drawn(Role::Router, 1, |rng| eighths(routing.experts, rng)));
        let slight = |rng: &mut fastrand::Rng| uniform(routing.experts, rng).iter().map(|bias| bias / 8.0).collect();
        let selection_bias = is_biased.then(|| case.drawn(Role::Router, 1, slight));

        let zeros = vec![0.0; routing.experts];
        let vector = |tensor: Option<TensorId>| tensor.map_or(&zeros[..], |tensor| case.matrix(tensor, 0));
        let choose = |x: &Vec<f32>| {
            let logits = naive::add(&naive::product(case.matrix(router, 0), logit_scale, x), 1.0, vector(bias));
            let mut choices = naive::route_with_bias(&logits, vector(selection_bias), routing);
            for choice in choices.iter_mut().filter(|choice| choice.expert != ExpertChoice::ELSEWHERE) {
                choice.weight *= expert_scales.map_or(1.0, |scales| case.matrix(scales, 0)[choice.expert as usize]);
            }
            choices
        };
        let chosen = x.iter().map(choose).collect();
        let op = Op::Route { router, logit_scale, bias, selection_bias, expert_scales, routing };
        if routing.identities == 0 {
            return RouterCase { choices: case.push(op, &[input]), identities: None, x, chosen };
        }
        let [choices, identities] = case.program.push(op, &[input]);
        RouterCase { choices, identities: Some(identities), x, chosen }
    }
}

fn check_routing(tested: TestBackend, routing: Routing, is_biased: bool) -> Option<()> {
    let mut case = GraphCase::new();
    let router = RouterCase::new(&mut case, routing, is_biased, 12);
    for (ours, expected) in case.run(tested, router.choices, &steps())?.iter().zip(router.chosen) {
        assert_same_choices(bytemuck::cast_slice(ours), &expected, &format!("{routing:?}"));
    }
    Some(())
}

fn route(tested: TestBackend) -> Option<()> {
    let shapes = [(3, 1, false), (7, 7, true), (128, 8, true), (300, 10, false)];
    shapes.into_iter().try_for_each(|(experts, used, normalize)| {
        check_routing(tested, Routing::softmax(experts, used, normalize), false)
    })
}

fn route_variants(tested: TestBackend) -> Option<()> {
    let groups = |count, used, ranked_by| Some(ExpertGroups { count, used, ranked_by });
    let sigmoid =
        |experts, used| Routing { scoring: Scoring::Sigmoid, scale: 2.5, ..Routing::softmax(experts, used, true) };
    let variants = [
        (Routing { groups: groups(8, 3, 1), scale: 16.0, ..Routing::softmax(160, 6, false) }, false),
        (Routing { groups: groups(8, 4, 2), ..sigmoid(256, 8) }, true),
        (Routing { groups: groups(3, 2, 2), ..sigmoid(6, 4) }, true),
        (sigmoid(37, 5), false),
        (Routing { scoring: Scoring::SqrtSoftplus, ..sigmoid(256, 6) }, true),
        (Routing { identities: 256, scale: 6.0, ..Routing::softmax(768, 12, false) }, true),
    ];
    variants.into_iter().try_for_each(|(routing, is_biased)| check_routing(tested, routing, is_biased))
}

/// The named experts may have very low scores. Names that are no experts, or come twice, leave room for the first.
fn route_to_named_experts(tested: TestBackend) -> Option<()> {
    let routing = Routing { scoring: Scoring::SqrtSoftplus, scale: 1.5, ..Routing::softmax(300, 6, true) };
    let mut case = GraphCase::new();
    let (input, x) = case.input(TOKENS, |rng| vec![f32::from(rng.i8(-30..=30))]);
    let router = case.drawn(Role::Router, routing.experts, |rng| vec![f32::from(rng.u8(4..=8)) / 8.0]);
    let (named, names) = case.input(TOKENS, |rng| {
        let mut experts: Vec<f32> = (2..300u16).map(f32::from).collect();
        rng.shuffle(&mut experts);
        if rng.bool() {
            (experts[4], experts[5]) = (experts[0], [-1.0, 300.0, 2.5][rng.usize(..3)]);
        }
        experts[..6].to_vec()
    });
    let op = Op::Route { router, logit_scale: 1.0, bias: None, selection_bias: None, expert_scales: None, routing };
    let result = case.push(op, &[input, named]);
    for ((ours, x), names) in case.run(tested, result, &steps())?.iter().zip(x).zip(names) {
        let scores = naive::scores(&naive::product(case.matrix(router, 0), 1.0, &x), routing.scoring);
        let experts = if names[4] == names[0] { [&names[..4], &[0.0, 1.0]].concat() } else { names };
        let total: f64 = experts.iter().map(|&expert| scores[expert as usize]).sum();
        let choice = |expert: f32| ExpertChoice {
            expert: expert as u32,
            weight: (1.5 * scores[expert as usize] / total) as f32,
        };
        let expected: Vec<ExpertChoice> = experts.into_iter().map(choice).collect();
        assert_same_choices(bytemuck::cast_slice(ours), &expected, &format!("logits of {x:?}"));
    }
    Some(())
}

/// The scales change the weights, some even to below zero, and never which experts are chosen.
fn scaled_route(tested: TestBackend) -> Option<()> {
    for routing in [Routing::softmax(128, 8, true), Routing { identities: 3, ..Routing::softmax(7, 4, false) }] {
        let mut case = GraphCase::new();
        let scales = case.drawn(Role::Router, 1, |rng| uniform(routing.stored_experts(), rng));
        let router = RouterCase::scaled(&mut case, routing, false, 12, (0.25, Some(scales)));
        for (ours, expected) in case.run(tested, router.choices, &steps())?.iter().zip(router.chosen) {
            assert_same_choices(bytemuck::cast_slice(ours), &expected, &format!("{routing:?}"));
        }
    }
    Some(())
}

fn gelu_ffn_and_experts(tested: TestBackend) -> Option<()> {
    for shape in BLOCKS {
        let mut case = GraphCase::new();
        let mut dense = FeedForwards::new(&mut case, Role::Ffn, 1, shape);
        dense.gated.activation = Activation::GELU;
        let result = case.push(Op::Ffn(dense.gated), &[dense.input]);
        check(tested, &case, result, dense.bar, &format!("{shape:?}"), |token| dense.result(&case, 0, token))?;

        let mut case = GraphCase::new();
        let mut experts = FeedForwards::new(&mut case, Role::Expert, 4, shape);
        experts.gated.activation = Activation::GELU;
        check_experts(tested, case, &experts, Routing::softmax(4, 2, true))?;
    }
    Some(())
}

fn ffn_and_experts_without_a_gate(tested: TestBackend) -> Option<()> {
    for shape in BLOCKS {
        let mut case = GraphCase::new();
        let dense = FeedForwards::new(&mut case, Role::Ffn, 1, shape).without_gate();
        let result = case.push(Op::Ffn(dense.gated), &[dense.input]);
        check(tested, &case, result, dense.bar, &format!("{shape:?}"), |token| dense.result(&case, 0, token))?;

        let mut case = GraphCase::new();
        let experts = FeedForwards::new(&mut case, Role::Expert, 4, shape).without_gate();
        check_experts(tested, case, &experts, Routing::softmax(4, 2, true))?;
    }
    Some(())
}

fn check_experts(tested: TestBackend, mut case: GraphCase, blocks: &FeedForwards, routing: Routing) -> Option<()> {
    let router = RouterCase::new(&mut case, routing, false, 12);
    let result = case.push(Op::Experts(blocks.gated), &[blocks.input, router.choices]);
    check(tested, &case, result, blocks.bar, &format!("{routing:?}"), |token| {
        blocks.mixed(&case, &router.chosen[token], token)
    })
}

fn experts(tested: TestBackend) -> Option<()> {
    // With many experts some get no row, and with few each gets more than a tile.
    for (shape, (experts, used)) in BLOCKS.into_iter().zip([(70, 1), (5, 2), (3, 3)]) {
        let mut case = GraphCase::new();
        let blocks = FeedForwards::new(&mut case, Role::Expert, experts, shape);
        check_experts(tested, case, &blocks, Routing::softmax(experts, used, true))?;
    }
    Some(())
}

fn biased_experts(tested: TestBackend) -> Option<()> {
    for (shape, activation) in BLOCKS.into_iter().zip([LIMITED[0], LIMITED[1], Activation::SILU]) {
        let mut case = GraphCase::new();
        let blocks = FeedForwards::new(&mut case, Role::Expert, 4, shape).with_biases(&mut case, activation);
        check_experts(tested, case, &blocks, Routing::softmax(4, 2, true))?;
    }
    Some(())
}

/// Some rows choose identities alone, and some none.
fn identity_experts(tested: TestBackend) -> Option<()> {
    let mut case = GraphCase::new();
    let blocks = FeedForwards::new(&mut case, Role::Expert, 4, BLOCKS[0]);
    let routing = Routing { identities: 3, scale: 6.0, ..Routing::softmax(7, 2, false) };
    let router = RouterCase::new(&mut case, routing, true, BLOCKS[0].1);
    let stored = case.push(Op::Experts(blocks.gated), &[blocks.input, router.choices]);
    let result = case.push(Op::Add { scale: 1.0 }, &[stored, router.identities.unwrap()]);
    check(tested, &case, result, blocks.bar, "identities", |token| {
        let identities = router.chosen[token].iter().filter(|choice| choice.expert == ExpertChoice::ELSEWHERE);
        let weight = identities.map(|choice| choice.weight).sum();
        naive::add(&blocks.mixed(&case, &router.chosen[token], token), weight, &router.x[token])
    })
}
