//! Tests of single GPU kernels, for what a graph cannot show: split tensors, expert slots, and memory left alone.

use fastrand::Rng;
use offload_backends::gpu::Api;
use offload_kernels::{
    Activation, Attention, ExpertChoice, Format, Indexer, KvFormat, Latent, PAGE_TOKENS, Pairing, Phase, Routing,
    SequenceRun,
    gpu::{
        ABSENT, Attend, AttendDelta, AttendLatent, Claim, Embed, EntryCache, GatherRows, GroupChoices, Kernel, KvCache,
        MAX_EXPERTS, Matrix, MixExperts, Multiply, Normalize, Prepare, Product, QuantizeChosen, ResidualAdd, Rotate,
        Route, Routed, RowEntry, SLICE_ALIGNMENT, SelectGroups, StoreEntries, codebooks, delta_scratch_bytes,
        groups_bytes, latent_partials_bytes, partials_bytes, quantized_bytes,
    },
};

use super::{
    attention::SMALL_DELTA,
    kernel_runner::{KernelRunner, is_blank},
    naive::{self, EXACT, assert_close, assert_same_choices, cache_bar, uniform},
    sparse::{exact_key, naive_choice, small_integers},
};
use crate::{
    gpu::apis::{self, on_both_apis},
    support::numbers::{exact_activations, random_weights},
};

on_both_apis! {
    a_part_of_an_embedding_fills_only_its_own_tokens,
    prepare_adds_then_norms,
    a_product_fills_only_its_own_columns,
    experts_run_only_where_they_have_a_slot,
    only_the_rows_of_experts_with_a_slot_are_rounded,
    attention_reads_only_what_was_cached,
    latent_attention_touches_only_its_own_places,
    an_index_works_in_waves_over_a_long_context,
    a_run_touches_only_its_own_slots,
    routing_survives_ties_and_nan,
    claimed_choices_are_grouped_and_mixed,
    a_launch_may_outgrow_one_axis,
}

/// One of each kind. The graphs go through all of them.
const FORMATS: &[Format] = &[Format::BF16, Format::Q6_K, Format::IQ3_XXS];
const PHASES: [Phase; 2] = [Phase::Decode, Phase::Prefill];

/// A stack of random matrices, and the values of each.
fn stack(
    runner: &mut KernelRunner,
    format: Format,
    [count, rows, columns]: [usize; 3],
    rng: &mut Rng,
) -> (Matrix, Vec<Vec<f32>>) {
    let (mut bytes, mut values) = (Vec::new(), Vec::new());
    for _ in 0..count {
        bytes.resize(bytes.len().next_multiple_of(SLICE_ALIGNMENT), 0xFF);
        let (stored, unpacked) = random_weights(format, rows * columns, rng);
        bytes.extend(stored);
        values.push(unpacked);
    }
    (Matrix { data: runner.weights(&bytes), format, rows, columns, scale_tile: None, is_scattered: false }, values)
}

/// Puts rows on the device as a matrix wants them, and returns the values and a product that lacks its matrices.
fn multiplying(
    runner: &mut KernelRunner,
    phase: Phase,
    matrix: &Matrix,
    rows: usize,
    rng: &mut Rng,
) -> (Vec<Vec<f32>>, Multiply) {
    let x: Vec<_> = (0..rows).map(|_| exact_activations(matrix.columns, rng)).collect();
    let (input, width) = (runner.put(&x.concat()), matrix.columns);
    let quantized = matrix.format.is_integer().then(|| runner.blank(quantized_bytes(rows, width)));
    if quantized.is_some() {
        runner.run([Kernel::Prepare(Prepare { input, rows, width, sum: None, norm: None, quantized })]);
    }
    let codebooks = Some(runner.weights(&codebooks()));
    (x, Multiply { phase, rows, input, quantized, products: Vec::new(), codebooks, routed: None })
}

fn a_part_of_an_embedding_fills_only_its_own_tokens(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    for &format in FORMATS {
        runner.reset();
        let columns = 515usize.next_multiple_of(format.block_weights());
        let (table, values) = stack(runner, format, [1, 5, columns], rng);
        let tokens = [14, 9, 10, 15, 11];
        let row_table = runner.put(&tokens.map(|token| RowEntry { token, position: 0, pages: 0, ahead: 0 }));
        let (rows, out) = (tokens.len(), runner.blank(4 * tokens.len() * columns));
        let codebooks = Some(runner.weights(&codebooks()));
        runner.run([Kernel::Embed(Embed { table, codebooks, first_token: 10, scale: 1.0, row_table, rows, out })]);
        for (ours, token) in runner.get(out).chunks(columns).zip(tokens) {
            match values[0].chunks(columns).nth((token as usize).wrapping_sub(10)) {
                Some(expected) => assert_close(ours, expected, EXACT, &format!("token {token} of {format}")),
                None => assert!(is_blank(ours), "token {token} of {format}"),
            }
        }
    }
    Some(())
}

fn prepare_adds_then_norms(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    for width in [3, 2051, 172, 9216] {
        runner.reset();
        let (rows, weight) = (3, uniform(width, rng));
        let [x, a, b] = [(); 3].map(|()| uniform(rows * width, rng));
        let sum = ResidualAdd {
            addend: runner.put(&a),
            second: Some(runner.put(&b)),
            scale: 0.3,
            out: runner.blank(4 * x.len()),
        };
        let norm =
            Normalize { weight: Some(runner.weights(&weight)), sets: 1, eps: 0.01, out: runner.blank(4 * x.len()) };
        let input = runner.put(&x);
        runner.run([Kernel::Prepare(Prepare {
            input,
            rows,
            width,
            sum: Some(sum),
            norm: Some(norm),
            quantized: None,
        })]);
        let added = naive::add(&x, sum.scale, &naive::add(&a, 1.0, &b));
        let normed: Vec<_> = added.chunks(width).flat_map(|row| naive::norm(row, &weight, norm.eps)).collect();
        assert_close(&runner.get(sum.out), &added, EXACT, &format!("the sum of {width}"));
        assert_close(&runner.get(norm.out), &normed, EXACT, &format!("the norm of {width}"));
    }
    Some(())
}

fn a_product_fills_only_its_own_columns(api: Api) -> Option<()> {
    KernelRunner::open(api).map(|mut runner| check_own_columns(&mut runner, FORMATS))
}

/// Turing has a tiled product of its own for these formats. Each has another kind of scales and minimums.
#[test]
fn the_oldest_supported_card_multiplies_without_asynchronous_copies() {
    let Some(device) = apis::bare_turing() else { return };
    check_own_columns(&mut KernelRunner::on(device), &[Format::Q8_0, Format::Q4_K, Format::Q2_K]);
}

fn check_own_columns(runner: &mut KernelRunner, formats: &[Format]) {
    let rng = &mut Rng::with_seed(1);
    for (&format, phase) in formats.iter().flat_map(|format| PHASES.map(|phase| (format, phase))) {
        runner.reset();
        let (columns, rows) =
            (601usize.next_multiple_of(format.block_weights()), if phase == Phase::Decode { 11 } else { 131 });
        let parts = [(3, 131), (134, 6)].map(|(first, rows)| (first, stack(runner, format, [1, rows, columns], rng)));
        let (x, multiply) = multiplying(runner, phase, &parts[0].1.0, rows, rng);
        let (width, bias) = (141, uniform(141, rng));
        let (out, biased) = (runner.blank(4 * rows * width), Some(runner.weights(&bias)));
        let product = |(first, (matrix, _)): &(usize, (Matrix, _))| Product {
            scale: 1e-3,
            bias: biased,
            width,
            first: *first,
            ..Product::plain(*matrix, out)
        };
        runner.run([Kernel::Multiply(Multiply { products: parts.iter().map(product).collect(), ..multiply })]);
        let matrix = [&parts[0].1.1[0][..], &parts[1].1.1[0]].concat();
        for (row, (ours, x)) in runner.get(out).chunks(width).zip(&x).enumerate() {
            let what = format!("row {row} of {format} in {phase:?}");
            assert_close(&ours[3..140], &naive::add(&bias[3..], 1.0, &naive::product(&matrix, 1e-3, x)), EXACT, &what);
            assert!(is_blank(&ours[..3]) && is_blank(&ours[140..]), "{what}");
        }
    }
}

fn experts_run_only_where_they_have_a_slot(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    let (slot_of, used, outputs) = ([2, ABSENT, 0, 3, 1], 3, 37);
    for (&format, phase) in FORMATS.iter().flat_map(|format| PHASES.map(|phase| (format, phase))) {
        for input_per_choice in [false, true] {
            runner.reset();
            let (columns, rows) =
                (96usize.next_multiple_of(format.block_weights()), if phase == Phase::Decode { 45 } else { 260 });
            let [(gate, gates), (up, ups)] = [(); 2].map(|()| stack(runner, format, [4, outputs, columns], rng));
            // Expert 4 fills several tiles, or in decode two windows of choices. Expert 3 is never chosen.
            let experts =
                (0..rows).flat_map(|row| [4, row % 2, if row % 3 == 0 { ExpertChoice::ELSEWHERE } else { 2 }]);
            let chosen: Vec<_> = experts.map(|expert| ExpertChoice { expert, weight: f32::NAN }).collect();
            let (choices, slots, count, rows) =
                (runner.put(&chosen), runner.put(&slot_of), chosen.len(), rows as usize);
            let (x, multiply) = multiplying(runner, phase, &gate, if input_per_choice { count } else { rows }, rng);
            let (experts, out) = (slot_of.len(), runner.blank(4 * count * outputs));
            let groups = (phase == Phase::Prefill).then(|| runner.blank(groups_bytes(rows, experts, used)));
            let routed = Some(Routed { choices, experts, used, slots, groups, input_per_choice });
            let products = vec![
                Product { scale: 1e-3, ..Product::plain(gate, out) },
                Product { gated: Some(Activation::SILU), ..Product::plain(up, out) },
            ];
            let group = groups.map(|groups| Kernel::GroupChoices(GroupChoices { choices, count, experts, groups }));
            runner.run(group.into_iter().chain([Kernel::Multiply(Multiply { rows, products, routed, ..multiply })]));
            for (index, (ours, choice)) in runner.get(out).chunks(outputs).zip(&chosen).enumerate() {
                let what = format!("choice {index} of {format} in {phase:?}");
                let x = &x[if input_per_choice { index } else { index / used }];
                match slot_of.get(choice.expert as usize).filter(|&&slot| slot != ABSENT).map(|&slot| slot as usize) {
                    Some(slot) => {
                        let expected =
                            naive::gate(&naive::product(&gates[slot], 1e-3, x), &naive::product(&ups[slot], 1.0, x));
                        // A few open gates make up the row, so the cancellation in their sums does not average out.
                        assert_close(ours, &expected, 100.0 * EXACT, &what);
                    }
                    None => assert!(is_blank(ours), "{what}"),
                }
            }
        }
    }
    Some(())
}

fn only_the_rows_of_experts_with_a_slot_are_rounded(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    let (slot_of, count) = ([2, ABSENT, 0, 1], 70);
    for width in [32, 1056] {
        runner.reset();
        // Expert 0 has rows for several turns of each block, and expert 3 has none.
        let experts = (0..count).map(|index| [0, 1, 0, ExpertChoice::ELSEWHERE, 0, 2][index % 6]);
        let chosen = Vec::from_iter(experts.map(|expert| ExpertChoice { expert, weight: 1.0 }));
        let (choices, slots, input) =
            (runner.put(&chosen), runner.put(&slot_of), runner.put(&uniform(count * width, rng)));
        let (experts, groups) = (slot_of.len(), runner.blank(groups_bytes(count, slot_of.len(), 1)));
        let [quantized, all] = [(); 2].map(|()| runner.blank(quantized_bytes(count, width)));
        runner.run([
            Kernel::GroupChoices(GroupChoices { choices, count, experts, groups }),
            Kernel::QuantizeChosen(QuantizeChosen { input, count, width, experts, slots, groups, quantized }),
            Kernel::Prepare(Prepare { input, rows: count, width, sum: None, norm: None, quantized: Some(all) }),
        ]);
        let ([ours, all], row_words) =
            ([quantized, all].map(|it| runner.get::<u32>(it)), quantized_bytes(1, width) / 4);
        for ((ours, rounded), choice) in ours.chunks(row_words).zip(all.chunks(row_words)).zip(&chosen) {
            let has_slot = slot_of.get(choice.expert as usize).is_some_and(|&slot| slot != ABSENT);
            assert!(if has_slot { ours == rounded } else { is_blank(bytemuck::cast_slice(ours)) }, "{choice:?}");
        }
    }
    Some(())
}

/// The last page is copied before the last row is cached in it, as when a sequence has been forked.
fn attention_reads_only_what_was_cached(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    for (format, head_dim, window) in
        [(KvFormat::F32, 6, None), (KvFormat::F16, 128, Some(140)), (KvFormat::Q8, 40, None)]
    {
        runner.reset();
        let shape = Attention { window, ..naive::causal([2, 1, head_dim], (head_dim as f32).powf(-0.5)) };
        let (positions, rope) = (4 * PAGE_TOKENS + 5, naive::rope(head_dim, Pairing::Halves));
        let [keys, values] = [(); 2].map(|()| runner.blank(7 * shape.kv_shape(format).plane_bytes()));
        let (cache, partials) = (KvCache { keys, values, format, shape }, runner.blank(partials_bytes(&shape)));
        let [q, k, v] =
            [2, 1, 1].map(|heads| (0..positions).map(|_| uniform(heads * head_dim, rng)).collect::<Vec<_>>());
        let rotated: Vec<_> = (0..positions).map(|at| naive::rotate(&k[at], None, &rope, at)).collect();
        let context: Vec<_> = (0..positions).map(|at| [&rotated[at][..], &v[at]]).collect();

        for (phase, span, last_page) in
            [(Phase::Prefill, 0..positions - 1, 1u32), (Phase::Decode, positions - 1..positions, 4)]
        {
            let entries = span.clone().map(|at| RowEntry { token: 0, position: at as u32, pages: 1, ahead: 0 });
            let (row_table, page_table) =
                (runner.put(&entries.collect::<Vec<_>>()), runner.put(&[6, 5, 0, 3, 2, last_page]));
            let (rows, mut angles) = (span.len(), vec![0.0; span.len() * head_dim]);
            angles.chunks_mut(head_dim).zip(span.clone()).for_each(|(angles, at)| rope.angles([at as u32; 3], angles));
            let [queries, out] = [(); 2].map(|()| runner.blank(4 * rows * shape.heads * head_dim));
            let given = [&q, &k, &v].map(|all| runner.put(&all[span.clone()].concat()));
            let (angles, pairing) = (runner.put(&angles), rope.pairing);
            let rotate = Rotate {
                q: given[0],
                new_kv: Some([given[1], given[2]]),
                head_norms: [None; 2],
                rotary: head_dim,
                angles,
                pairing,
                row_table,
                picks: None,
                page_table,
                rows,
                cache,
                queries,
            };
            let attend =
                Attend { phase, queries, row_table, picks: None, page_table, rows, cache, sinks: None, partials, out };
            let copies =
                [keys, values].map(|pages| Kernel::CopyPage { pages, page_bytes: pages.bytes / 7, from: 1, to: 4 });
            runner.run([Kernel::Rotate(rotate), Kernel::Attend(attend)].into_iter().chain(copies));
            for (ours, at) in runner.get(out).chunks(shape.heads * head_dim).zip(span).rev().step_by(7) {
                let expected = naive::attend(&shape, &naive::rotate(&q[at], None, &rope, at), &context[..=at]);
                assert_close(ours, &expected, cache_bar(format), &format!("position {at} of {format} in {phase:?}"));
            }
        }
    }
    Some(())
}

/// The scratch holds two of three rows, and each has more groups than the largest block lists at a time.
fn an_index_works_in_waves_over_a_long_context(api: Api) -> Option<()> {
    const GROUPS: usize = 8300;
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    let (shape, pages) = (Indexer { heads: 2, head_dim: 2, ratio: 1, keep: 2048 }, GROUPS.div_ceil(PAGE_TOKENS));
    let stored = shape.kv_shape(KvFormat::F16);
    let page_table = runner.put(&Vec::from_iter((0..pages as u32).rev()));
    let cache = EntryCache { pages: runner.blank(pages * stored.page_bytes()), page_table, shape: stored };
    let entry = |position: usize| RowEntry { token: 0, position: position as u32, pages: 0, ahead: 0 };
    let keys: Vec<f32> = (0..GROUPS).flat_map(|_| exact_key(2, rng)).collect();
    let (input, row_table) = (runner.put(&keys), runner.put(&Vec::from_iter((0..GROUPS).map(entry))));
    let store = StoreEntries { input, heads: 0..1, row_table, rows: GROUPS, cache };

    let positions = [GROUPS - 3, GROUPS - 2, GROUPS - 1];
    let (queries, weights) = (small_integers(3 * 4, rng), [1.0, 2.0, -1.0, 3.0, 2.0, -2.0]);
    let out = runner.blank(3 * 4 * shape.keep);
    let index = SelectGroups {
        shape,
        queries: runner.put(&queries),
        weights: Some(runner.put(&weights)),
        row_table: runner.put(&positions.map(entry)),
        rows: 3,
        cache,
        most_groups: GROUPS,
        scores: runner.blank(SelectGroups::scores_bytes(GROUPS, 2)),
        out,
    };
    runner.run([Kernel::StoreEntries(store), Kernel::Index(index)]);
    for (row, ours) in runner.get::<u32>(out).chunks(shape.keep).enumerate() {
        let keys: Vec<&[f32]> = keys.chunks(2).take(positions[row] + 1).collect();
        let expected = naive_choice(shape.keep, &queries[4 * row..][..4], Some(&weights[2 * row..][..2]), &keys);
        assert_eq!(Vec::from_iter(ours.iter().map(|&group| group as usize)), expected, "row {row}");
    }
    Some(())
}

/// Every position has the same latent, so that is each head's result unless something unwritten is read.
fn latent_attention_touches_only_its_own_places(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    for (format, shape) in [(KvFormat::F16, [2, 512, 64]), (KvFormat::Q8, [7, 40, 8])] {
        runner.reset();
        let ([heads, rank, rotary], pairing) = (shape, Pairing::Neighbours);
        let (shape, latent) = (Latent { heads, rank, rotary, scale: 0.1 }, uniform(rank, rng));
        let page_bytes = shape.kv_shape(format).page_bytes();
        let (cache, page_table) = (runner.blank(3 * page_bytes), runner.put(&[2, 0]));
        for (phase, positions) in [(Phase::Prefill, 0..69), (Phase::Decode, 69..70)] {
            let entries = Vec::from_iter(positions.map(|position| RowEntry { token: 0, position, pages: 0, ahead: 0 }));
            let (rows, row_table) = (entries.len(), runner.put(&entries));
            let [q, q_rot, k_rot, angles] =
                [heads * rank, heads * rotary, rotary, rotary].map(|width| runner.put(&uniform(rows * width, rng)));
            let [rotated, partials, out] =
                [q_rot.bytes, latent_partials_bytes(&shape), q.bytes].map(|bytes| runner.blank(bytes));
            let expected = latent.repeat(rows * heads);
            let latent = runner.put(&latent.repeat(rows));
            let attend = AttendLatent {
                phase,
                shape,
                q,
                q_rot,
                latent,
                k_rot,
                angles,
                pairing,
                row_table,
                page_table,
                rows,
                cache,
                format,
                rotated,
                partials,
                out,
            };
            runner.run([Kernel::AttendLatent(attend)]);
            assert_close(&runner.get(out), &expected, cache_bar(format), &format!("{format} in {phase:?}"));
        }
        assert!(is_blank(&runner.get(cache)[page_bytes / 4..page_bytes / 2]), "{format}");
    }
    Some(())
}

/// Two fresh runs get the same rows, in slots that hold NaN. Then both go on from one of those slots.
fn a_run_touches_only_its_own_slots(api: Api) -> Option<()> {
    let (runner, rng, shape) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1), SMALL_DELTA);
    let ([q, k, v], heads, states) = (shape.widths(), shape.heads, runner.blank(5 * shape.state_bytes()));
    let [q_taps, k_taps, v_taps, decay_bias, norm] =
        [4 * q, 4 * k, 4 * v, heads, shape.value_dim].map(|width| runner.weights(&uniform(width, rng)));
    let rates = runner.weights(&vec![0.5_f32; heads]);
    let slots = |runner: &KernelRunner| {
        Vec::from_iter(runner.get::<u32>(states).chunks(shape.state_bytes() / 4).map(Vec::from))
    };
    for (rows, from, to) in [(2, SequenceRun::FRESH, [3, 1]), (5, 3, [0, 2])] {
        let [q, k, v, decay, beta, gate] =
            [q, k, v, heads, heads, v].map(|width| runner.put(&uniform(rows * width, rng).repeat(2)));
        let runs = [0, 1].map(|run| SequenceRun { first: (run * rows) as u32, rows: rows as u32, from, to: to[run] });
        let (run_table, scratch, out) =
            (runner.put(&runs), runner.blank(delta_scratch_bytes(&shape, 2 * rows)), runner.blank(v.bytes));
        let (inputs, convolutions, before) = ([q, k, v], [q_taps, k_taps, v_taps], slots(runner));
        runner.run([Kernel::AttendDelta(AttendDelta {
            shape,
            inputs,
            convolutions,
            decay,
            decay_bias,
            rates,
            beta,
            norm: (norm, 1e-5),
            biases: None,
            skips: None,
            gate,
            rows: 2 * rows,
            run_table,
            runs: 2,
            states,
            scratch,
            out,
        })]);
        let results = runner.get::<f32>(out);
        let (first, second) = results.split_at(results.len() / 2);
        assert_close(first, second, EXACT, &format!("runs from slot {from}"));
        for (slot, (before, after)) in (0..).zip(before.iter().zip(slots(runner))) {
            assert_eq!(*before != after, to.contains(&slot), "slot {slot}");
        }
    }
    Some(())
}

fn routing_survives_ties_and_nan(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    for (experts, used, normalize) in [(5, 5, false), (MAX_EXPERTS, 40, true)] {
        let routing = Routing::softmax(experts, used, normalize);
        let mut drawn = |from: &[f32]| (0..experts).map(|_| from[rng.usize(..from.len())]).collect::<Vec<_>>();
        let rows = [
            drawn(&[0.0, -0.0]),
            drawn(&[-300.0, 200.0, 199.0]),
            drawn(&[f32::NAN]),
            drawn(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0]),
        ];
        let (scores, choices) = (runner.put(&rows.concat()), runner.blank(8 * rows.len() * used));
        runner.run([Kernel::Route(Route {
            scores,
            named: None,
            selection_bias: None,
            expert_scales: None,
            rows: rows.len(),
            routing,
            choices,
            identity: None,
        })]);
        for (ours, scores) in runner.get::<ExpertChoice>(choices).chunks(used).zip(&rows) {
            if scores.iter().all(|score| score.is_finite()) {
                assert_same_choices(ours, &naive::route(scores, routing), &format!("{routing:?}"));
            }
            assert!(ours.iter().all(|choice| (choice.expert as usize) < experts), "{ours:?}");
        }
    }
    Some(())
}

fn claimed_choices_are_grouped_and_mixed(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    let (rows, used, experts, width) = (150, 4, 300, 7);
    let chosen: Vec<_> =
        (0..rows * used).map(|_| ExpertChoice { expert: rng.u32(..experts as u32), weight: rng.f32() }).collect();
    let slot_of: Vec<_> = (0..experts as u32).map(|expert| if rng.bool() { expert } else { ABSENT }).collect();
    let has_slot = |choice: &ExpertChoice| slot_of[choice.expert as usize] != ABSENT;
    let values: Vec<_> = chosen
        .iter()
        .map(|choice| if has_slot(choice) { uniform(width, rng) } else { vec![f32::NAN; width] })
        .collect();
    let (choices, slots, parts, count) =
        (runner.put(&chosen), runner.put(&slot_of), runner.put(&values.concat()), chosen.len());
    let [taken, left, groups, out] =
        [8 * count, 8 * count, groups_bytes(rows, experts, used), 4 * rows * width].map(|bytes| runner.blank(bytes));
    runner.run([
        Kernel::Claim(Claim { choices, count, slots, taken, left }),
        Kernel::GroupChoices(GroupChoices { choices: taken, count, experts, groups }),
        Kernel::MixExperts(MixExperts { parts, choices: taken, rows, used, width, out }),
    ]);

    for (slice, gets) in [(taken, true), (left, false)] {
        let share = |&choice: &ExpertChoice| {
            if has_slot(&choice) == gets { choice } else { ExpertChoice { expert: ExpertChoice::ELSEWHERE, ..choice } }
        };
        assert_eq!(runner.get::<ExpertChoice>(slice), chosen.iter().map(share).collect::<Vec<_>>());
    }
    let mut groups = runner.get::<u32>(groups);
    let (starts, list) = groups.split_at_mut(experts + 1);
    for (expert, bounds) in (0..).zip(starts.windows(2)) {
        let members = &mut list[bounds[0] as usize..bounds[1] as usize];
        members.sort_unstable();
        let expected = (0..).zip(&chosen).filter(|(_, choice)| choice.expert == expert && has_slot(choice));
        assert_eq!(members, expected.map(|(index, _)| index).collect::<Vec<u32>>());
    }
    let mixed = (0..rows).flat_map(|row| {
        let here = (row * used..(row + 1) * used).filter(|&index| has_slot(&chosen[index]));
        here.fold(vec![0.0; width], |sum, index| naive::add(&sum, chosen[index].weight, &values[index]))
    });
    assert_close(&runner.get(out), &mixed.collect::<Vec<_>>(), EXACT, "the mixture");
    Some(())
}

/// An output head has more rows than an axis of a launch has blocks.
fn a_launch_may_outgrow_one_axis(api: Api) -> Option<()> {
    let (runner, rng) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1));
    let (matrix, values) = stack(runner, Format::F16, [1, 300_001, 8], rng);
    let (x, multiply) = multiplying(runner, Phase::Decode, &matrix, 8, rng);
    let [logits, out] = [8, 1].map(|rows| runner.blank(4 * rows * matrix.rows));
    let gather = GatherRows { input: logits, indices: runner.put(&[7u32]), rows: 1, width: matrix.rows, out };
    runner.run([
        Kernel::Multiply(Multiply { products: vec![Product::plain(matrix, logits)], ..multiply }),
        Kernel::GatherRows(gather),
    ]);
    assert_close(&runner.get(out), &naive::product(&values[0], 1.0, &x[7]), EXACT, "the last row");
    Some(())
}
