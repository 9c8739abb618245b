//! Tests of attention, latent attention and the recurrent layers, on a sequence and its fork.

use std::cell::Cell;

use offload_backends::Batch;
use offload_kernels::{self as kernels, Attention, Delta, KvFormat, Latent, Pairing, Phase, Rope};
use offload_placement::{DeltaWeights, MambaWeights, Norm, Op, Role, Rows, ValueId};

use super::{
    case::{CONTEXT, GraphCase, TestBackend, TokenRun, batch},
    naive::{self, EXACT, assert_close, cache_bar, uniform},
};

on_every_backend!(
    attention,
    sinks_and_partial_rotation,
    heads_of_512,
    values_narrower_than_keys,
    a_shared_cache,
    two_rotations,
    what_the_cache_cannot_hold_spoils_its_own_sequence_alone,
    latent,
    a_long_batch_attends_as_short_ones_do,
    delta,
    mamba
);

/// The position at which the fork leaves, and the one at which the longer of the two ends.
const FORK: usize = 281;
pub const END: usize = 323;

/// A sequence on scattered pages is forked in mid-page. Then both go on, sharing batches in both phases.
pub fn forking_steps() -> Vec<Batch> {
    let (pages, forked_pages) = ([9, 2, 17, 0, 5, 11], [9, 2, 17, 0, 19, 4]);
    let first = |positions| TokenRun { positions, first_token: 0, pages: &pages };
    let forked = |positions| TokenRun { positions, first_token: CONTEXT, pages: &forked_pages };
    let step = |phase, runs: &[TokenRun<'_>], slots: &[(u32, u32)]| {
        let mut step = batch(phase, runs);
        for (run, &(from, to)) in runs.iter().zip(slots) {
            let first = step.runs.iter().map(|run| run.rows).sum();
            step.runs.push(kernels::SequenceRun { first, rows: run.positions.len() as u32, from, to });
        }
        step
    };
    let mut steps = vec![
        // This leaves something in the page and the slot that the sequence starts in.
        step(Phase::Prefill, &[forked(0..5)], &[(kernels::SequenceRun::FRESH, 3)]),
        step(Phase::Decode, &[first(0..1)], &[(kernels::SequenceRun::FRESH, 3)]),
        step(Phase::Prefill, &[first(1..150)], &[(3, 3)]),
        step(Phase::Prefill, &[first(150..FORK)], &[(3, 1)]),
        step(Phase::Prefill, &[forked(FORK..FORK + 2), first(FORK..319)], &[(1, 0), (1, 3)]),
        step(Phase::Decode, &[first(319..322), forked(FORK + 2..FORK + 4)], &[(3, 3), (0, 0)]),
        step(Phase::Decode, &[forked(FORK + 4..FORK + 5), first(322..END)], &[(0, 2), (3, 3)]),
    ];
    steps[0].wanted.clear();
    steps[4].paging.iter_mut().for_each(|paging| paging.copies.push((5, 19)));
    // The reference is slow, so long prompts are sampled.
    steps[2..4].iter_mut().for_each(|step| step.wanted.retain(|row| row % 9 == 0));
    steps
}

/// The tokens of a sequence, up to `token`.
pub(super) fn history(token: usize) -> Vec<usize> {
    let position = token % CONTEXT;
    (0..=position).map(|at| if at < FORK { at } else { token - position + at }).collect()
}

/// Runs [`forking_steps`], and holds each wanted token's result to `expected`.
pub(super) fn check(
    tested: TestBackend,
    case: &GraphCase,
    result: ValueId,
    bar: f64,
    what: &str,
    expected: impl Fn(usize) -> Vec<f32>,
) -> Option<()> {
    check_steps(tested, (case, result), &forking_steps(), bar, what, expected)
}

fn check_steps(
    tested: TestBackend,
    (case, result): (&GraphCase, ValueId),
    steps: &[Batch],
    bar: f64,
    what: &str,
    expected: impl Fn(usize) -> Vec<f32>,
) -> Option<()> {
    let wanted = steps.iter().flat_map(|step| step.wanted.iter().map(|&row| (step.phase, step.rows[row as usize])));
    for (ours, (phase, row)) in case.run(tested, result, steps)?.iter().zip(wanted) {
        assert_close(ours, &expected(row.token as usize), bar, &format!("{row:?} in {phase:?}, {what}"));
    }
    Some(())
}

pub(super) fn input(case: &mut GraphCase, width: usize) -> (ValueId, Vec<Vec<f32>>) {
    case.input(CONTEXT + END, |rng| uniform(width, rng))
}

/// Two sequences share a batch, and later the second takes over the first's page. Only the first has a bad row.
fn what_the_cache_cannot_hold_spoils_its_own_sequence_alone(tested: TestBackend) -> Option<()> {
    const WIDTH: usize = 64;
    const BAD_TOKEN: usize = 5;
    let run = |positions, first_token, pages| TokenRun { positions, first_token, pages };
    let steps = [
        batch(Phase::Prefill, &[run(0..7, 0, &[0]), run(0..3, 10, &[1])]),
        batch(Phase::Decode, &[run(7..8, 0, &[0]), run(3..4, 10, &[1])]),
        batch(Phase::Prefill, &[run(0..3, 10, &[0])]),
        batch(Phase::Decode, &[run(3..4, 10, &[0])]),
    ];
    let cases = [(KvFormat::F16, -1e5), (KvFormat::F16, f32::NAN), (KvFormat::Q8, f32::NAN), (KvFormat::F32, f32::NAN)];
    for (kv_format, bad) in cases {
        for is_key in [true, false] {
            let mut case = GraphCase::new();
            case.kv_format = kv_format;
            let mut input = |is_spoiled: bool| {
                let token = Cell::new(0);
                let draw = |rng: &mut fastrand::Rng| match token.replace(token.get() + 1) {
                    BAD_TOKEN if is_spoiled => [vec![bad], uniform(WIDTH - 1, rng)].concat(),
                    _ => uniform(WIDTH, rng),
                };
                case.input(20, draw).0
            };
            let inputs = [input(false), input(is_key), input(!is_key)];
            let shape = naive::causal([1, 1, WIDTH], 0.1);
            let rope = case.program.add_rope(naive::rope(WIDTH, Pairing::Halves));
            let result = case.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &inputs);
            let rows = steps.iter().flat_map(|step| &step.rows);
            for (ours, row) in case.run(tested, result, &steps)?.iter().zip(rows) {
                // Earlier rows of the first sequence may be spoiled too.
                if row.token as usize >= BAD_TOKEN {
                    let is_finite = ours.iter().all(|value| value.is_finite());
                    assert_eq!(is_finite, row.token >= 10, "{row:?}, {bad} in {kv_format}, in a key: {is_key}");
                }
            }
        }
    }
    Some(())
}

/// The cache's format; heads, KV heads and their size; the window; the pairing; and whether heads are normed.
type AttentionSetting = (KvFormat, [usize; 3], Option<usize>, Pairing, bool);

fn check_attention(tested: TestBackend, setting: AttentionSetting, rotary: usize, has_sinks: bool) -> Option<()> {
    check_with_values(tested, setting, [setting.1[2], rotary], has_sinks)
}

fn check_with_values(
    tested: TestBackend,
    setting: AttentionSetting,
    [value_dim, rotary]: [usize; 2],
    has_sinks: bool,
) -> Option<()> {
    let (kv_format, [heads, kv_heads, head_dim], window, pairing, is_normed) = setting;
    let (mut case, rope) = (GraphCase::new(), naive::rope(rotary, pairing));
    case.kv_format = kv_format;
    let shape =
        Attention { value_dim, window, ..naive::causal([heads, kv_heads, head_dim], 2.0 / (head_dim as f32).sqrt()) };
    let widths = [heads * head_dim, kv_heads * head_dim, kv_heads * value_dim];
    let [(qs, q), (ks, k), (vs, v)] = widths.map(|width| input(&mut case, width));
    let mut norm = |eps| Norm { weight: case.drawn(Role::Norm, 1, |rng| uniform(head_dim, rng)), eps };
    let head_norms = [0.01, 0.1].map(|eps| is_normed.then(|| norm(eps)));
    let scores = |rng: &mut fastrand::Rng| uniform(heads, rng).iter().map(|sink| 6.0 * sink).collect();
    let sinks = has_sinks.then(|| case.drawn(Role::Attention, 1, scores));
    let op = Op::Attention { shape, rope: case.program.add_rope(rope.clone()), head_norms, sinks };
    let result = case.push(op, &[qs, ks, vs]);

    let rotated = |rows: &[Vec<f32>], which: usize, token: usize| {
        let norm = head_norms[which].map(|norm| (case.matrix(norm.weight, 0), norm.eps));
        naive::rotate_starts(&rows[token], head_dim, norm, &rope, token % CONTEXT)
    };
    let keys: Vec<_> = (0..k.len()).map(|token| rotated(&k, 1, token)).collect();
    check(tested, &case, result, cache_bar(kv_format), &format!("{setting:?}"), |token| {
        let context: Vec<_> = history(token).into_iter().map(|token| [&keys[token][..], &v[token]]).collect();
        naive::attend_with_sinks(&shape, sinks.map(|sinks| case.matrix(sinks, 0)), &rotated(&q, 0, token), &context)
    })
}

fn attention(tested: TestBackend) -> Option<()> {
    let settings = [
        (KvFormat::F32, [3, 3, 6], None, Pairing::Neighbours, true),
        (KvFormat::F32, [1, 1, 256], Some(70), Pairing::Halves, false),
        (KvFormat::F16, [4, 2, 64], None, Pairing::Neighbours, false),
        (KvFormat::F16, [5, 1, 128], None, Pairing::Halves, true),
        (KvFormat::F16, [2, 1, 80], Some(1), Pairing::Halves, false),
        (KvFormat::Q8, [9, 1, 40], Some(200), Pairing::Neighbours, false),
        (KvFormat::Q8, [2, 2, 128], None, Pairing::Halves, true),
    ];
    settings.into_iter().try_for_each(|setting| check_attention(tested, setting, setting.1[2], false))
}

fn sinks_and_partial_rotation(tested: TestBackend) -> Option<()> {
    check_attention(tested, (KvFormat::F32, [6, 2, 16], None, Pairing::Neighbours, false), 6, true)?;
    check_attention(tested, (KvFormat::F16, [4, 1, 64], Some(128), Pairing::Halves, false), 64, true)?;
    check_attention(tested, (KvFormat::F16, [2, 1, 256], None, Pairing::Halves, true), 64, false)
}

fn heads_of_512(tested: TestBackend) -> Option<()> {
    check_attention(tested, (KvFormat::F16, [2, 1, 512], None, Pairing::Halves, true), 512, false)?;
    check_attention(tested, (KvFormat::F32, [1, 1, 512], Some(70), Pairing::Halves, true), 128, true)?;
    check_attention(tested, (KvFormat::Q8, [1, 1, 512], Some(70), Pairing::Neighbours, false), 512, true)?;
    check_attention(tested, (KvFormat::F16, [1, 1, 300], Some(70), Pairing::Halves, false), 300, false)
}

fn values_narrower_than_keys(tested: TestBackend) -> Option<()> {
    check_with_values(tested, (KvFormat::F16, [2, 2, 192], None, Pairing::Halves, false), [128, 64], false)?;
    check_with_values(tested, (KvFormat::Q8, [4, 2, 72], Some(70), Pairing::Halves, true), [40, 72], true)?;
    check_with_values(tested, (KvFormat::F32, [3, 3, 24], Some(70), Pairing::Neighbours, false), [6, 8], true)
}

/// One node fills a cache, and a second has only queries.
struct SharedCache {
    case: GraphCase,
    result: ValueId,
    /// For each token, the second node's queries and the first's keys and values, as they meet.
    operands: [Vec<Vec<f32>>; 3],
}

impl SharedCache {
    fn new(kv_format: KvFormat, shape: Attention, rows: Rows) -> SharedCache {
        let (mut case, rotation) = (GraphCase::new(), naive::rope(shape.head_dim, Pairing::Halves));
        case.kv_format = kv_format;
        let rope = case.program.add_rope(rotation.clone());
        let attention = |head_norms| Op::Attention { shape, rope, head_norms, sinks: None };
        let [(qs, q), (ks, k)] = [shape.heads, shape.kv_heads].map(|heads| input(&mut case, heads * shape.head_dim));
        let norm = Norm { weight: case.drawn(Role::Norm, 1, |rng| uniform(shape.head_dim, rng)), eps: 0.01 };

        // The keys serve as values too, before their norm and their rotation.
        case.push(attention([None, Some(norm)]), &[qs, ks, ks]);
        let caches = case.program.nodes().last().unwrap().caches.clone();
        let queries = if rows == Rows::Wanted { case.push(Op::KeepWanted, &[qs]) } else { qs };
        let result = case.program.push_with(attention([Some(norm), None]), &[queries], caches)[0];

        let norm = Some((case.matrix(norm.weight, 0), norm.eps));
        let [q, keys] = [&q, &k].map(|rows| rotate_all(rows, norm, &rotation));
        SharedCache { case, result, operands: [q, keys, k] }
    }
}

fn rotate_all(rows: &[Vec<f32>], norm: Option<(&[f32], f32)>, rope: &Rope) -> Vec<Vec<f32>> {
    rows.iter().enumerate().map(|(token, row)| naive::rotate(row, norm, rope, token % CONTEXT)).collect()
}

fn attend_token(shape: &Attention, [queries, keys, values]: &[Vec<Vec<f32>>; 3], token: usize) -> Vec<f32> {
    let context: Vec<_> = history(token).into_iter().map(|token| [&keys[token][..], &values[token]]).collect();
    naive::attend(shape, &queries[token], &context)
}

/// [`forking_steps`] with few wanted rows, in both phases and on both sides of the fork.
fn sparse_steps() -> Vec<Batch> {
    let mut steps = forking_steps();
    let wanted: [&[u32]; 7] = [&[], &[0], &[], &[126], &[1, 2, 39], &[2, 4], &[1]];
    steps.iter_mut().zip(wanted).for_each(|(step, wanted)| step.wanted = wanted.into());
    steps
}

fn a_shared_cache(tested: TestBackend) -> Option<()> {
    let settings = [
        (KvFormat::F32, [3, 1, 6], None, Rows::All),
        (KvFormat::F32, [4, 2, 16], Some(5), Rows::Wanted),
        (KvFormat::F16, [2, 1, 64], Some(70), Rows::Wanted),
        (KvFormat::Q8, [2, 1, 40], None, Rows::Wanted),
    ];
    for setting @ (kv_format, [heads, kv_heads, head_dim], window, rows) in settings {
        let shape = Attention { window, ..naive::causal([heads, kv_heads, head_dim], 2.0 / (head_dim as f32).sqrt()) };
        let SharedCache { case, result, operands } = SharedCache::new(kv_format, shape, rows);
        let mut gapped = forking_steps();
        gapped[4].wanted.retain(|row| row % 5 != 3);
        for steps in [gapped, sparse_steps()] {
            let expected = |token| attend_token(&shape, &operands, token);
            check_steps(tested, (&case, result), &steps, cache_bar(kv_format), &format!("{setting:?}"), expected)?;
        }
    }
    Some(())
}

#[test]
fn a_shared_cache_gives_the_same_bits_whichever_rows_are_wanted() {
    for (kv_format, window) in [(KvFormat::F16, None), (KvFormat::Q8, Some(70))] {
        let shape = Attention { window, ..naive::causal([4, 2, 40], 0.3) };
        let run = |rows, steps: &[Batch]| {
            let SharedCache { case, result, .. } = SharedCache::new(kv_format, shape, rows);
            case.run(TestBackend::Cpu, result, steps).unwrap()
        };
        for steps in [forking_steps(), sparse_steps()] {
            assert_eq!(run(Rows::Wanted, &steps), run(Rows::All, &steps), "{kv_format}");
        }
    }
}

#[test]
#[should_panic = "no earlier node fills the cache"]
fn queries_alone_need_a_cache_that_is_filled() {
    let mut case = GraphCase::new();
    let shape = naive::causal([1, 1, 8], 1.0);
    let (rope, (queries, _)) = (case.program.add_rope(naive::rope(8, Pairing::Halves)), input(&mut case, 8));
    case.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &[queries]);
}

#[test]
#[should_panic = "a cache needs every row"]
fn the_wanted_rows_alone_cannot_fill_a_cache() {
    let mut case = GraphCase::new();
    let shape = naive::causal([1, 1, 8], 1.0);
    let (rope, (all, _)) = (case.program.add_rope(naive::rope(8, Pairing::Halves)), input(&mut case, 8));
    let wanted = case.push(Op::KeepWanted, &[all]);
    case.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &[wanted; 3]);
}

/// Nodes take turns between a narrow rotation and a wide one, in which most frequencies are zero.
fn two_rotations(tested: TestBackend) -> Option<()> {
    const WIDTH: usize = 32;
    let mut case = GraphCase::new();
    case.kv_format = KvFormat::F32;
    let mut rotations = [WIDTH / 2, WIDTH].map(|width| naive::rope(width, Pairing::Halves));
    rotations[1].frequencies[WIDTH / 8..].fill(0.0);
    let ropes = rotations.each_ref().map(|rotation| case.program.add_rope(rotation.clone()));
    let (mut sum, x) = input(&mut case, WIDTH);
    let mut layers = Vec::new();
    for which in [0, 1, 0] {
        let head_dim = rotations[which].width();
        let shape = naive::causal([WIDTH / head_dim, WIDTH / head_dim, head_dim], 0.5);
        let (value, rows) = input(&mut case, WIDTH);
        let attended =
            case.push(Op::Attention { shape, rope: ropes[which], head_norms: [None; 2], sinks: None }, &[value; 3]);
        sum = case.push(Op::Add { scale: 1.0 }, &[sum, attended]);
        let rotated = rotate_all(&rows, None, &rotations[which]);
        layers.push((shape, [rotated.clone(), rotated, rows]));
    }
    check(tested, &case, sum, EXACT, "two rotations", |token| {
        let attended = layers.iter().map(|(shape, operands)| attend_token(shape, operands, token));
        attended.fold(x[token].clone(), |sum, attended| naive::add(&sum, 1.0, &attended))
    })
}

/// wgpu cuts a batch of more than 512 rows into several submissions.
fn a_long_batch_attends_as_short_ones_do(tested: TestBackend) -> Option<()> {
    let pages = Vec::from_iter(0..9);
    let step = |positions| batch(Phase::Prefill, &[TokenRun { positions, first_token: 0, pages: &pages }]);
    for is_latent in [false, true] {
        let mut case = GraphCase::new();
        case.kv_format = KvFormat::F32;
        let (rope, (x, _)) = (case.program.add_rope(naive::rope(8, Pairing::Halves)), input(&mut case, 8));
        let result = if is_latent {
            case.push(Op::LatentAttention { shape: Latent { heads: 1, rank: 8, rotary: 8, scale: 0.5 }, rope }, &[x; 4])
        } else {
            let shape = naive::causal([1, 1, 8], 0.5);
            case.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &[x; 3])
        };
        let whole = case.run(tested, result, &[step(0..530)])?;
        let halves = case.run(tested, result, &[step(0..300), step(300..530)])?;
        assert_close(&whole.concat(), &halves.concat(), cache_bar(KvFormat::F32), &format!("latent: {is_latent}"));
    }
    Some(())
}

fn latent(tested: TestBackend) -> Option<()> {
    let settings = [
        (KvFormat::F32, [50, 12, 2], Pairing::Halves),
        (KvFormat::F16, [2, 512, 64], Pairing::Neighbours),
        (KvFormat::Q8, [7, 40, 8], Pairing::Neighbours),
    ];
    for setting @ (kv_format, [heads, rank, rotary], pairing) in settings {
        let (mut case, rope, head_dim) = (GraphCase::new(), naive::rope(rotary, pairing), rank + rotary);
        case.kv_format = kv_format;
        let shape = Latent { heads, rank, rotary, scale: 2.0 / (head_dim as f32).sqrt() };
        let inputs = [heads * rank, heads * rotary, rank, rotary].map(|width| input(&mut case, width));
        let op = Op::LatentAttention { shape, rope: case.program.add_rope(rope.clone()) };
        let result = case.push(op, &inputs.each_ref().map(|input| input.0));

        let joined = |first: usize, token: usize| -> Vec<f32> {
            let rotated = naive::rotate(&inputs[first + 1].1[token], None, &rope, token % CONTEXT);
            let parts = inputs[first].1[token].chunks(rank).zip(rotated.chunks(rotary));
            parts.flat_map(|(latent, rotated)| [latent, rotated].concat()).collect()
        };
        let keys: Vec<_> = (0..CONTEXT + END).map(|token| joined(2, token)).collect();
        let plain = naive::causal([heads, 1, head_dim], shape.scale);
        check(tested, &case, result, cache_bar(kv_format), &format!("{setting:?}"), |token| {
            let context: Vec<_> = history(token).into_iter().map(|token| [&keys[token][..]; 2]).collect();
            naive::attend(&plain, &joined(0, token), &context)
                .chunks(head_dim)
                .flat_map(|head| head[..rank].to_vec())
                .collect()
        })?;
    }
    Some(())
}

/// A delta attention node's vectors. Some heads forget at once, and some remember the whole sequence.
pub fn delta_weights(case: &mut GraphCase, shape: &Delta) -> DeltaWeights {
    let mut vector = |width| case.drawn(Role::Attention, 1, |rng| uniform(width, rng));
    let convolutions = shape.widths().map(|width| vector(Delta::TAPS * width));
    let norm = Norm { weight: vector(shape.norm_weights()), eps: 1e-5 };
    let channels = shape.widths().iter().sum();
    let mamba = shape.is_mamba.then(|| MambaWeights { biases: vector(channels), skips: vector(shape.heads) });
    let rates = case.drawn(Role::Attention, 1, |_| (0..shape.heads).map(|head| [1.5, 0.01, 16.0][head % 3]).collect());
    let biases = |rng: &mut fastrand::Rng| {
        uniform(shape.heads * shape.decays(), rng).iter().map(|bias| 4.0 * bias - 2.0).collect()
    };
    DeltaWeights { convolutions, rates, decay_bias: case.drawn(Role::Attention, 1, biases), norm, mamba }
}

/// Gated DeltaNet, at a size that fills no vector.
pub const SMALL_DELTA: Delta = Delta {
    heads: 6,
    key_heads: 2,
    key_dim: 12,
    value_dim: 21,
    tiled: false,
    channel_decay: false,
    decay_floor: None,
    silu_gate: true,
    is_mamba: false,
};

fn delta(tested: TestBackend) -> Option<()> {
    let kimi = Delta { channel_decay: true, silu_gate: false, ..SMALL_DELTA };
    let shapes = [
        SMALL_DELTA,
        Delta { heads: 4, key_dim: 32, value_dim: 16, tiled: true, ..SMALL_DELTA },
        Delta { heads: 3, key_heads: 3, key_dim: 20, ..kimi },
        Delta { heads: 1, key_heads: 1, key_dim: 128, value_dim: 128, decay_floor: Some(-5.0), ..kimi },
    ];
    check_recurrence(tested, &shapes)
}

/// On the CPU, these heads go alone, in pairs, and as a three that is cut between threads.
fn mamba(tested: TestBackend) -> Option<()> {
    let sizes = [[6, 2, 12, 21], [4, 2, 20, 32], [3, 1, 132, 16]];
    check_recurrence(tested, &sizes.map(|[heads, groups, state, head]| Delta::mamba(heads, groups, state, head)))
}

fn check_recurrence(tested: TestBackend, shapes: &[Delta]) -> Option<()> {
    for &shape in shapes {
        let (mut case, [q, k, v]) = (GraphCase::new(), shape.widths());
        let inputs = [q, k, v, shape.heads * shape.decays(), shape.heads, v].map(|width| input(&mut case, width));
        let weights = delta_weights(&mut case, &shape);
        let mut values = inputs.each_ref().map(|input| input.0);
        if shape.is_mamba {
            values[4] = values[3];
        }
        let result = case.push(Op::DeltaAttention { shape, weights }, &values);
        let row = if shape.is_mamba { mamba_row } else { delta_row };

        let inputs = inputs.map(|input| input.1);
        let (mut states, mut at_fork) = (vec![vec![0.0; shape.key_dim * shape.value_dim]; shape.heads], Vec::new());
        let mut expected = vec![Vec::new(); CONTEXT + END];
        for token in (0..END).chain(CONTEXT + FORK..CONTEXT + FORK + 5) {
            if token == FORK {
                at_fork = states.clone();
            } else if token == CONTEXT + FORK {
                states = at_fork.clone();
            }
            expected[token] = row(&case, (&shape, weights), &inputs, token, &mut states);
        }
        check(tested, &case, result, EXACT, &format!("{shape:?}"), |token| expected[token].clone())?;
    }
    Some(())
}

fn delta_row(
    case: &GraphCase,
    (shape, weights): (&Delta, DeltaWeights),
    inputs: &[Vec<Vec<f32>>; 6],
    token: usize,
    states: &mut [Vec<f64>],
) -> Vec<f32> {
    let vector = |tensor| case.matrix(tensor, 0);
    let [q, k, v] = [0, 1, 2].map(|part| {
        let rows: Vec<_> = history(token).into_iter().map(|token| &inputs[part][token][..]).collect();
        naive::convolve(vector(weights.convolutions[part]), &[], &rows)
    });
    let decay = naive::add(&inputs[3][token], 1.0, vector(weights.decay_bias));
    let head_of = |row: &[f32], head: usize, width: usize| row[head * width..][..width].to_vec();
    let heads = states.iter_mut().enumerate().flat_map(|(head, state)| {
        let key_head = if shape.tiled { head % shape.key_heads } else { head * shape.key_heads / shape.heads };
        let [q, k] = [&q, &k].map(|row| head_of(row, key_head, shape.key_dim));
        let operands = [&q[..], &k, &head_of(&v, head, shape.value_dim), &head_of(&decay, head, shape.decays())];
        let out = naive::delta_rule(shape, state, operands, [vector(weights.rates)[head], inputs[4][token][head]]);
        naive::norm(&out, vector(weights.norm.weight), weights.norm.eps)
    });
    let gated =
        |(out, &gate): (f32, &f32)| out * naive::sigmoid(gate) as f32 * if shape.silu_gate { gate } else { 1.0 };
    heads.zip(&inputs[5][token]).map(gated).collect()
}

fn mamba_row(
    case: &GraphCase,
    (shape, weights): (&Delta, DeltaWeights),
    inputs: &[Vec<Vec<f32>>; 6],
    token: usize,
    states: &mut [Vec<f64>],
) -> Vec<f32> {
    let (vector, own, [keys, _, values]) = (|tensor| case.matrix(tensor, 0), weights.mamba.unwrap(), shape.widths());
    let [c, b, x] = [(0, values + keys), (1, values), (2, 0)].map(|(part, first_bias)| {
        let rows: Vec<_> = history(token).into_iter().map(|token| &inputs[part][token][..]).collect();
        naive::convolve(vector(weights.convolutions[part]), &vector(own.biases)[first_bias..], &rows)
    });
    let steps = naive::add(&inputs[3][token], 1.0, vector(weights.decay_bias));
    let heads = states.iter_mut().zip(x.chunks(shape.value_dim)).enumerate().flat_map(|(head, (state, x))| {
        let group = head * shape.key_heads / shape.heads;
        let [b, c] = [&b, &c].map(|row| &row[group * shape.key_dim..][..shape.key_dim]);
        naive::selective_scan(state, [x, b, c], [steps[head], vector(weights.rates)[head], vector(own.skips)[head]])
    });
    let gated = naive::gate(&inputs[5][token], &heads.collect::<Vec<_>>());
    let width = values / shape.key_heads;
    let groups = gated.chunks(width).zip(vector(weights.norm.weight).chunks(width));
    groups.flat_map(|(group, weight)| naive::norm(group, weight, weights.norm.eps)).collect()
}
