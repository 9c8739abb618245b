//! Tests of the operations of sparse attention, on a sequence and its fork.

use fastrand::Rng;
use offload_backends::Batch;
use offload_kernels::{
    Compressed, Compression, Indexer, KvFormat, Pairing, Phase, Rope, Sparse, SparseValues, Visible,
};
use offload_placement::{Norm, Op, Role, ValueId};

use super::{
    attention::{END, check, forking_steps, history, input},
    case::{CONTEXT, GraphCase, TestBackend, TokenRun, batch},
    naive::{self, EXACT, assert_close, cache_bar, uniform},
};
use crate::support::numbers::dot;

on_every_backend!(
    norm_rotate_and_join,
    compress,
    index,
    an_index_of_nan_stays_in_range,
    chosen_positions,
    a_window_and_compressed_groups
);

fn norm_rotate_and_join(tested: TestBackend) -> Option<()> {
    const HEADS: usize = 3;
    let settings = [(Pairing::Halves, 100, 90, 0), (Pairing::Neighbours, 13, 3, 3)];
    for (pairing, head_dim, first, lag) in settings {
        let (mut case, rope) = (GraphCase::new(), Rope { lag, ..naive::rope(6, pairing) });
        let (xs, x) = case.input(9, |rng| uniform(HEADS * head_dim, rng).iter().map(|value| value + 3.0).collect());
        let (tails, tail) = case.input(9, |rng| uniform(HEADS * 5, rng));
        let [weight, bias] = [(); 2].map(|()| case.drawn(Role::Norm, 1, |rng| uniform(HEADS * head_dim, rng)));
        let normed = case.push(Op::LayerNorm { norm: Norm { weight, eps: 0.01 }, bias }, &[xs]);
        let rotation = Op::Rotate { rope: case.program.add_rope(rope.clone()), head_dim, first };
        let rotated = case.push(rotation, &[normed]);
        let result = case.push(Op::Join { parts: HEADS }, &[rotated, tails]);

        let run = |positions| [TokenRun { positions, first_token: 0, pages: &[0] }];
        let steps = [batch(Phase::Prefill, &run(0..8)), batch(Phase::Decode, &run(8..9))];
        for (at, ours) in case.run(tested, result, &steps)?.iter().enumerate() {
            let ones = vec![1.0; x[at].len()];
            let centred = naive::add(&x[at], -(dot(&x[at], &ones) / ones.len() as f64) as f32, &ones);
            let normed = naive::add(&naive::norm(&centred, case.matrix(weight, 0), 0.01), 1.0, case.matrix(bias, 0));
            let head = |(head, tail): (&[f32], &[f32])| {
                let position = at.saturating_sub(lag as usize);
                let turned = naive::rotate_starts(&head[first..], head_dim - first, None, &rope, position);
                [&head[..first], &turned, tail].concat()
            };
            let expected: Vec<f32> = normed.chunks(head_dim).zip(tail[at].chunks(5)).flat_map(head).collect();
            assert_close(ours, &expected, EXACT, &format!("row {at}, {pairing:?}"));
        }
    }
    Some(())
}

/// [`forking_steps`] with every row wanted, and the token of each.
fn every_row() -> (Vec<Batch>, Vec<usize>) {
    let mut steps = forking_steps();
    steps[1..].iter_mut().for_each(|step| step.wanted = (0..step.rows.len() as u32).collect());
    let tokens = steps[1..].iter().flat_map(|step| &step.rows).map(|row| row.token as usize).collect();
    (steps, tokens)
}

fn compress(tested: TestBackend) -> Option<()> {
    let settings = [(4, 6, true, true), (128, 130, true, false), (3, 5, false, false), (2, 3, false, true)];
    for (ratio, width, gated, overlaps) in settings {
        let (mut case, shape) = (GraphCase::new(), Compression { ratio, width, gated, overlaps });
        let row_width = if overlaps { 2 * width } else { width };
        let inputs: Vec<_> = (0..1 + usize::from(gated)).map(|_| input(&mut case, row_width)).collect();
        let position_bias = gated.then(|| case.drawn(Role::Attention, 1, |rng| uniform(ratio * row_width, rng)));
        let result =
            case.push(Op::Compress { shape, position_bias }, &Vec::from_iter(inputs.iter().map(|each| each.0)));

        let channel = |history: &[usize], channel: usize| {
            let own_start = history.len() - ratio;
            let start = if overlaps { own_start.saturating_sub(ratio) } else { own_start };
            let (mut sum, mut total) = (0.0, 0.0);
            for (position, &token) in history.iter().enumerate().skip(start) {
                let column = if overlaps && position >= own_start { width + channel } else { channel };
                let gate =
                    |bias| inputs[1].1[token][column] + case.matrix(bias, 0)[position % ratio * row_width + column];
                let share = f64::from(position_bias.map_or(0.0, gate)).exp();
                sum += share * f64::from(inputs[0].1[token][column]);
                total += share;
            }
            (sum / total) as f32
        };
        let (steps, tokens) = every_row();
        for (ours, token) in case.run(tested, result, &steps)?.iter().zip(tokens) {
            let history = history(token);
            let ends_group = history.len().is_multiple_of(ratio);
            let expected = Vec::from_iter((0..width).map(|at| if ends_group { channel(&history, at) } else { 0.0 }));
            assert_close(ours, &expected, EXACT, &format!("token {token} of {shape:?}"));
        }
    }
    Some(())
}

pub fn small_integers(count: usize, rng: &mut Rng) -> Vec<f32> {
    (0..count).map(|_| rng.i8(-2..=3).into()).collect()
}

/// Integers that every format stores exactly: each run that shares a scale starts with the largest code.
pub fn exact_key(dim: usize, rng: &mut Rng) -> Vec<f32> {
    (0..dim).map(|at| if at % KvFormat::Q8_GROUP == 0 { 127.0 } else { rng.i8(-127..=127).into() }).collect()
}

/// The best groups in rising order, given the key of each that is finished.
pub fn naive_choice(keep: usize, queries: &[f32], weights: Option<&[f32]>, keys: &[&[f32]]) -> Vec<usize> {
    let score = |key: &&[f32]| -> f64 {
        let weight = |head: usize| weights.map_or(1.0, |weights| f64::from(weights[head]));
        queries.chunks(key.len()).enumerate().map(|(head, query)| weight(head) * dot(query, key).max(0.0)).sum()
    };
    let scores: Vec<f64> = keys.iter().map(score).collect();
    let mut groups: Vec<usize> = (0..keys.len()).collect();
    groups.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
    groups.truncate(keep);
    groups.sort();
    groups
}

/// The token that ends each finished group.
fn group_ends(history: &[usize], ratio: usize) -> Vec<usize> {
    history.chunks_exact(ratio).map(|group| group[ratio - 1]).collect()
}

/// An indexer whose scores are exact on every device, so that its choice is too.
struct ExactIndex {
    shape: Indexer,
    chosen: ValueId,
    queries: Vec<Vec<f32>>,
    keys: Vec<Vec<f32>>,
    weights: Option<Vec<Vec<f32>>>,
}

impl ExactIndex {
    fn new(case: &mut GraphCase, shape: Indexer, is_weighted: bool) -> ExactIndex {
        let (q, queries) = case.input(CONTEXT + END, |rng| small_integers(shape.heads * shape.head_dim, rng));
        let (k, keys) = case.input(CONTEXT + END, |rng| exact_key(shape.head_dim, rng));
        let (w, weights) =
            is_weighted.then(|| case.input(CONTEXT + END, |rng| small_integers(shape.heads, rng))).unzip();
        let chosen = case.push(Op::Index(shape), &Vec::from_iter([q, k].into_iter().chain(w)));
        ExactIndex { shape, chosen, queries, keys, weights }
    }

    fn choice(&self, token: usize) -> Vec<usize> {
        let ends = group_ends(&history(token), self.shape.ratio);
        let keys: Vec<&[f32]> = ends.iter().map(|&end| &self.keys[end][..]).collect();
        let weights = self.weights.as_ref().map(|weights| &weights[token][..]);
        naive_choice(self.shape.keep, &self.queries[token], weights, &keys)
    }
}

fn groups_of(words: &[f32]) -> Vec<usize> {
    words.iter().map(|word| word.to_bits() as usize).collect()
}

fn index(tested: TestBackend) -> Option<()> {
    // A single head scores many groups zero, so it cuts through ties.
    let settings = [
        (KvFormat::F32, [1, 6, 1, 200], true),
        (KvFormat::F16, [37, 128, 16, 17], true),
        (KvFormat::Q8, [3, 40, 3, 80], false),
        (KvFormat::Q8, [2, 130, 100, 1], true),
    ];
    for (kv_format, [heads, head_dim, ratio, keep], is_weighted) in settings {
        let mut case = GraphCase::new();
        case.kv_format = kv_format;
        let index = ExactIndex::new(&mut case, Indexer { heads, head_dim, ratio, keep }, is_weighted);
        let (steps, tokens) = every_row();
        for (ours, token) in case.run(tested, index.chosen, &steps)?.iter().zip(tokens) {
            let expected = index.choice(token);
            assert_eq!(groups_of(&ours[..expected.len()]), expected, "token {token} of {:?}", index.shape);
        }
    }
    Some(())
}

fn an_index_of_nan_stays_in_range(tested: TestBackend) -> Option<()> {
    const ROWS: usize = 40;
    let shape = Indexer { heads: 2, head_dim: 4, ratio: 1, keep: 7 };
    for kv_format in KvFormat::ALL {
        let mut case = GraphCase::new();
        case.kv_format = kv_format;
        let draw =
            |rng: &mut Rng| *[f32::NAN, -f32::NAN, f32::INFINITY, -1e38].get(rng.usize(..24)).unwrap_or(&rng.f32());
        let inputs = [8, 4, 2].map(|width| case.input(ROWS, |rng| (0..width).map(|_| draw(rng)).collect()).0);
        let result = case.push(Op::Index(shape), &inputs);
        let run = |positions| [TokenRun { positions, first_token: 0, pages: &[1] }];
        let steps = [batch(Phase::Prefill, &run(0..ROWS - 4)), batch(Phase::Decode, &run(ROWS - 4..ROWS))];
        for (position, ours) in case.run(tested, result, &steps)?.iter().enumerate() {
            let groups = groups_of(&ours[..shape.keep.min(position + 1)]);
            let is_valid = groups.is_sorted_by(|a, b| a < b) && groups.iter().all(|&group| group <= position);
            assert!(is_valid, "{groups:?} at {position} in {kv_format}");
        }
    }
    Some(())
}

/// The cache's format; heads, KV heads and their size; the values; and whether there are sinks.
type SparseSetting = (KvFormat, [usize; 3], SparseValues, bool);

fn check_sparse(tested: TestBackend, setting: SparseSetting, visible: Visible) -> Option<()> {
    let (kv_format, [heads, kv_heads, key_dim], values, has_sinks) = setting;
    let mut case = GraphCase::new();
    case.kv_format = kv_format;
    let shape = Sparse { heads, kv_heads, key_dim, values, scale: 2.0 / (key_dim as f32).sqrt(), visible };
    let (ratio, keep) = match visible {
        Visible::Chosen { ratio, keep } => (ratio, Some(keep)),
        Visible::Window { compressed, .. } => compressed.map_or((1, None), |each| (each.ratio, each.keep)),
    };
    let index = keep.map(|keep| ExactIndex::new(&mut case, Indexer { heads: 1, head_dim: 8, ratio, keep }, false));
    // The third is the values, or the compressed groups, or else unused.
    let [(qs, q), (ks, k), (thirds, third)] =
        [heads, kv_heads, kv_heads].map(|heads| input(&mut case, heads * key_dim));
    let mut inputs = vec![qs, ks];
    inputs.extend((values == SparseValues::Separate || visible.compressed().is_some()).then_some(thirds));
    inputs.extend(index.as_ref().map(|index| index.chosen));
    let scores = |rng: &mut Rng| uniform(heads, rng).iter().map(|sink| 6.0 * sink).collect();
    let sinks = has_sinks.then(|| case.drawn(Role::Attention, 1, scores));
    let result = case.push(Op::SparseAttention { shape, sinks }, &inputs);

    let position_entry =
        |&token: &usize| [&k[token][..], if values == SparseValues::Separate { &third } else { &k }[token].as_slice()];
    let plain = naive::causal([heads, kv_heads, key_dim], shape.scale);
    check(tested, &case, result, cache_bar(kv_format), &format!("{kv_format}, {shape:?}"), |token| {
        let history = history(token);
        let ends = group_ends(&history, ratio);
        let groups = index.as_ref().map_or_else(|| (0..ends.len()).collect(), |index| index.choice(token));
        let mut context = Vec::new();
        match visible {
            Visible::Chosen { .. } => {
                context.extend(groups.iter().flat_map(|group| &history[group * ratio..][..ratio]).map(position_entry));
                context.extend(history[ends.len() * ratio..].iter().map(position_entry));
            }
            Visible::Window { size, compressed } => {
                if compressed.is_some() {
                    context.extend(groups.iter().map(|&group| [&third[ends[group]][..]; 2]));
                }
                context.extend(history.iter().rev().take(size).map(position_entry));
            }
        }
        let whole = naive::attend_with_sinks(&plain, sinks.map(|sinks| case.matrix(sinks, 0)), &q[token], &context);
        whole.chunks(key_dim).flat_map(|head| head[..shape.value_dim()].to_vec()).collect()
    })
}

fn chosen_positions(tested: TestBackend) -> Option<()> {
    let chosen = |ratio, keep| Visible::Chosen { ratio, keep };
    check_sparse(tested, (KvFormat::F32, [4, 2, 7], SparseValues::Separate, false), chosen(4, 17))?;
    check_sparse(tested, (KvFormat::F16, [2, 1, 576], SparseValues::Latent(512), false), chosen(1, 9))?;
    check_sparse(tested, (KvFormat::Q8, [4, 2, 40], SparseValues::Separate, true), chosen(3, 11))
}

fn a_window_and_compressed_groups(tested: TestBackend) -> Option<()> {
    let window = |size, ratio, keep| Visible::Window { size, compressed: Some(Compressed { ratio, keep }) };
    check_sparse(tested, (KvFormat::F32, [2, 2, 10], SparseValues::Latent(6), true), window(5, 128, None))?;
    check_sparse(tested, (KvFormat::Q8, [18, 1, 40], SparseValues::Latent(40), true), window(40, 4, Some(30)))?;
    let plain = Visible::Window { size: 20, compressed: None };
    check_sparse(tested, (KvFormat::F16, [3, 1, 16], SparseValues::Latent(16), true), plain)
}
