//! Tests of the CPU kernels against naive arithmetic, for every format on every instruction set of this processor.

use bytemuck::{Zeroable, cast_slice_mut};
use fastrand::Rng;
use offload_kernels::{
    Activation, Format, KvFormat, KvShape, PAGE_TOKENS, Phase, Weight,
    cpu::{
        Activations, Isa, KvPages, Panel, Query, STRIP_ROWS, Strip, WeightStrip, activate, agrees_with_plain, attend,
        attend_rounded, dequantize, multiply, soft_cap,
    },
    rotation::{block, flips, rotate, unrotate},
};
use proptest::prelude::*;

use crate::{
    support::numbers::{BLOCKS, dot, exact_activations, exact_input, random_matrix, random_weights},
    support::seeded::seeded,
};

/// Zeros that start on a cache line.
fn aligned(bytes: usize) -> Vec<Strip> {
    vec![Strip::zeroed(); bytes.div_ceil(size_of::<Strip>())]
}

fn every_isa() -> impl Iterator<Item = Isa> {
    Isa::available().into_iter().chain([Isa::EMULATED])
}

fn every_path() -> impl Iterator<Item = (Isa, Phase)> {
    every_isa().flat_map(|isa| [(isa, Phase::Prefill), (isa, Phase::Decode)])
}

/// Each row of `x` times `weight`.
pub fn product(isa: Isa, phase: Phase, weight: Weight<'_>, x: &[&[f32]]) -> Vec<Vec<f32>> {
    let (columns, formats) = (weight.columns(), [weight.format()]);
    let mut buffer = aligned(x.len() * Activations::row_bytes(columns, formats));
    // Whatever an earlier operation left behind must not matter.
    buffer.fill(Strip([f32::NAN; STRIP_ROWS]));
    let input = Activations::new(cast_slice_mut(&mut buffer), isa, phase, [x.len(), columns], formats);
    // SAFETY: no other thread has the activations.
    x.iter().enumerate().for_each(|(row, values)| unsafe { input.write(row, values) });
    let (rows, mut panel): (Vec<u32>, _) = ((0..x.len() as u32).collect(), bytemuck::zeroed_box::<Panel>());
    bytemuck::bytes_of_mut(&mut *panel).fill(0xFF);
    // Nor must the height of the strips, which changes here with the number of rows.
    let height = STRIP_ROWS >> (x.len() % 3);
    let mut strips = vec![vec![Strip([f32::NAN; STRIP_ROWS]); x.len()]; weight.rows().div_ceil(height)];
    let outputs = (0..weight.rows()).step_by(height).map(|first| first..weight.rows().min(first + height));
    let parts = outputs.zip(&mut strips).map(|(outputs, out)| WeightStrip { weight, outputs, next: None, out });
    multiply(parts, &input, &rows, &mut panel);
    (0..x.len())
        .map(|row| strips.iter().flat_map(|strip| strip[row].0[..height].to_vec()).take(weight.rows()).collect())
        .collect()
}

#[test]
fn every_format_unpacks_to_the_reference_values() {
    for (&format, (bytes, expected)) in BLOCKS.iter() {
        // A short row ends inside a span.
        for columns in [expected.len(), 5usize.next_multiple_of(format.block_weights())] {
            let mut values = vec![0.0; columns];
            dequantize(Weight::new(format, 1, columns, bytes), 0, &mut values);
            for (value, expected) in values.iter().zip(expected) {
                assert!((value - expected).abs() <= 1e-5, "{format}: {value} is not {expected}");
            }
        }
    }
}

#[test]
fn every_instruction_set_passes_its_own_check() {
    assert!(every_isa().all(agrees_with_plain));
    let is_emulated = cfg!(target_arch = "aarch64") && std::env::var_os("QEMU_CPU").is_some();
    assert!(!is_emulated || Isa::available().len() > 1, "the emulator does not offer NEON's dot products");
}

#[test]
fn wide_matrices_give_many_rows_the_bits_that_each_gets_alone() {
    let mut rng = Rng::with_seed(0);
    // The activations of these outgrow the first-level cache, and end in a pair of spans, one span and part of two.
    for (format, columns, rows) in [(Format::Q4_K, 4096, 19), (Format::IQ2_S, 5888, 5), (Format::MXFP4, 2880, 35)] {
        let (bytes, values) = random_weights(format, 43 * columns, &mut rng);
        let x: Vec<_> = (0..rows).map(|_| exact_activations(columns, &mut rng)).collect();
        let (weight, x): (_, Vec<_>) =
            (Weight::new(format, 43, columns, &bytes), x.iter().map(Vec::as_slice).collect());
        for (isa, phase) in every_path() {
            let ours = product(isa, phase, weight, &x);
            for (&ours, row) in ours[rows - 1].iter().zip(values.chunks(columns)) {
                let bound = 2e-5 * (dot(row, row) * dot(x[rows - 1], x[rows - 1])).sqrt();
                assert!((f64::from(ours) - dot(row, x[rows - 1])).abs() <= bound, "{format} {phase:?} on {isa}");
            }
            for alone in [0, rows - 1] {
                assert_eq!(
                    product(isa, phase, weight, &x[alone..=alone])[0],
                    ours[alone],
                    "{format} {phase:?} on {isa}"
                );
            }
        }
    }
}

#[test]
fn an_activation_that_is_not_finite_shows_in_its_own_products_only() {
    let mut rng = Rng::with_seed(0);
    for &format in Format::ALL {
        let (bytes, _) = random_matrix(format, [2, 512], &mut rng);
        for (isa, phase) in every_path() {
            let sound = exact_activations(512, &mut rng);
            let mut rows = [sound.clone(), sound.clone()];
            (rows[0][rng.usize(..512)], rows[1][rng.usize(..512)]) = (f32::NAN, f32::NEG_INFINITY);
            let ours = product(isa, phase, Weight::new(format, 2, 512, &bytes), &[&rows[0], &rows[1], &sound]);
            let is_finite: Vec<_> = ours.iter().flatten().map(|value| value.is_finite()).collect();
            assert_eq!(is_finite, [false, false, false, false, true, true], "{format} {phase:?} on {isa}");
        }
    }
}

#[test]
#[should_panic = "the buffer is too short"]
fn a_count_of_rows_that_overflows_is_refused() {
    let mut buffer = aligned(4096);
    Activations::new(cast_slice_mut(&mut buffer), Isa::PLAIN, Phase::Decode, [1 << 58, 32], [Format::F32]);
}

#[test]
#[should_panic = "the cache must hold keys and values"]
fn attention_refuses_a_cache_without_values() {
    let shape = KvShape { format: KvFormat::F32, heads: 1, head_dim: 16, value_dim: 0, ratio: 1 };
    let (mut buffer, mut query) = (aligned(shape.page_bytes()), Query::zeroed());
    query.start(16, 0..1);
    attend(Isa::PLAIN, &KvPages::new(shape, cast_slice_mut(&mut buffer)), &[0], 0, &mut [query]);
}

#[test]
#[should_panic = "the cache's shape is too large"]
fn a_page_whose_size_overflows_is_refused() {
    let shape = KvShape { format: KvFormat::F32, heads: (1 << 51) + 1, head_dim: 16, value_dim: 16, ratio: 1 };
    KvPages::new(shape, cast_slice_mut(&mut aligned(8192)));
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn gelu_and_the_soft_cap_match_their_formulas(count in 1..100usize, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let x: Vec<f32> = (0..count).map(|_| (2.0 * rng.f32() - 1.0) * 10f32.powi(rng.i32(-2..4))).collect();
        for isa in every_isa() {
            let (mut activated, mut capped) = (vec![f32::NAN; count], vec![f32::NAN; count]);
            activate(isa, Activation::GELU, &x, &vec![1.0; count], &mut activated);
            soft_cap(isa, &x, 30.0, &mut capped);
            for ((&x, activated), capped) in x.iter().zip(activated).zip(capped) {
                let x = f64::from(x);
                let gelu = 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
                prop_assert!((f64::from(activated) - gelu).abs() <= 1e-6 * x.abs(), "gelu({x}) is not {activated} on {isa}");
                prop_assert!((f64::from(capped) - 30.0 * (x / 30.0).tanh()).abs() <= 2e-5, "{x} is not capped to {capped} on {isa}");
            }
        }
    }

    #[test]
    fn products_match_a_naive_product(outputs in 1..110usize, width in 1..1400usize, rows in 1..16usize, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        for &format in BLOCKS.keys() {
            let columns = width.next_multiple_of(format.block_weights());
            let (bytes, values) = random_weights(format, outputs * columns, &mut rng);
            // Files promise no alignment.
            let bytes = [&[0], &bytes[..]].concat();
            let weight = Weight::new(format, outputs, columns, &bytes[1..]);
            let x: Vec<_> = (0..rows).map(|_| exact_input(format, columns, &mut rng)).collect();
            let x: Vec<_> = x.iter().map(Vec::as_slice).collect();
            let naive = |x: &[f32]| -> Vec<_> {
                values.chunks(columns).map(|row| (dot(row, x), 2e-5 * (dot(row, row) * dot(x, x)).sqrt())).collect()
            };
            let expected: Vec<_> = x.iter().map(|x| naive(x)).collect();
            for (isa, phase) in every_path() {
                let ours = product(isa, phase, weight, &x);
                for (&ours, (expected, bound)) in ours.iter().flatten().zip(expected.iter().flatten()) {
                    prop_assert!((f64::from(ours) - expected).abs() <= *bound, "{format} {phase:?} on {isa}: {ours} is not {expected}");
                }
                let alone = rng.usize(..rows);
                prop_assert_eq!(&product(isa, phase, weight, &x[alone..=alone])[0], &ours[alone], "{} {:?} on {}", format, phase, isa);
            }
        }
    }

    #[test]
    fn the_largest_codes_and_scales_overflow_nothing(rows in 1..10usize, negative: bool, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        // Each format's offsets of f16 factors, and the bytes that give its other fields their extremes.
        let formats: [(_, &[usize], _); 4] =
            [(Format::Q4_K, &[0, 2], [0xFF; 2]), (Format::Q5_K, &[0, 2], [0xFF; 2]), (Format::Q6_K, &[208], [0, 0xFF]), (Format::Q8_0, &[0], [0x80, 0x7F])];
        for (format, factors, extremes) in formats {
            let mut block = vec![extremes[rng.usize(..2)]; format.block_bytes()];
            if format == Format::Q6_K {
                block[192..208].fill(0x80);
            }
            factors.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&half::f16::ONE.to_le_bytes()));
            let (bytes, x) = (block.repeat(512 / format.block_weights()), [if negative { -127.0 } else { 127.0 }; 512]);
            // 15 or 31 times a scale of 63, less a minimum of 63; 32 below or 31 above the middle, times -128; a byte.
            let weight = match (format, block[2]) {
                (Format::Q4_K, _) => 14.0 * 63.0,
                (Format::Q5_K, _) => 30.0 * 63.0,
                (Format::Q6_K, code) => if code == 0 { 32.0 * 128.0 } else { -31.0 * 128.0 },
                (_, code) => f32::from(code as i8),
            };
            for (isa, phase) in every_path() {
                for ours in product(isa, phase, Weight::new(format, 1, 512, &bytes), &vec![&x[..]; rows]) {
                    prop_assert!((ours[0] / (512.0 * x[0] * weight) - 1.0).abs() < 1e-5, "{format} {phase:?} on {isa}: {}", ours[0]);
                }
            }
        }
    }

    #[test]
    fn side_scales_multiply_their_tiles(outputs in 1..80usize, width in 1..12usize, tile_rows in 1..50usize, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        for (format, columns, tile_columns) in [(Format::F8_E4M3, 37 * width, 128), (Format::F8_E4M3, 5 * width, 64), (Format::NVFP4, 64 * width, usize::MAX)] {
            let (bytes, mut values) = random_weights(format, outputs * columns, &mut rng);
            let across = columns.div_ceil(tile_columns);
            let scales: Vec<f32> = (0..outputs.div_ceil(tile_rows) * across).map(|_| 0.5 + rng.f32()).collect();
            for (index, value) in values.iter_mut().enumerate() {
                *value *= scales[index / columns / tile_rows * across + index % columns / tile_columns];
            }
            let weight = Weight::new(format, outputs, columns, &bytes).with_scales([tile_rows, tile_columns], bytemuck::cast_slice(&scales));
            let (skipped, x) = (rng.usize(..outputs), exact_activations(columns, &mut rng));
            let (weight, values, mut unpacked) = (weight.slice(skipped..outputs), &values[skipped * columns..], vec![0.0; columns]);
            dequantize(weight, 0, &mut unpacked);
            prop_assert_eq!(&unpacked[..], &values[..columns]);
            for (isa, phase) in every_path() {
                for (&ours, row) in product(isa, phase, weight, &[&x])[0].iter().zip(values.chunks(columns)) {
                    prop_assert!((f64::from(ours) - dot(row, &x)).abs() <= 2e-5 * (dot(row, row) * dot(&x, &x)).sqrt(), "{format} {phase:?} on {isa}");
                }
            }
        }
    }

    #[test]
    fn formats_with_a_row_scale_give_exact_sums(outputs in 1..80usize, groups in 1..90usize, rows in 1..12usize, extreme: bool, seed: u64) {
        let (mut rng, columns) = (Rng::with_seed(seed), 32 * groups);
        for &format in Format::ALL.iter().filter(|format| format.has_row_scale()) {
            let lowest = if format.block_bytes() == 16 { -8 } else { i8::MIN };
            let codes: Vec<Vec<i8>> = (0..outputs).map(|_| (0..columns).map(|_| if extreme { lowest } else { rng.i8(lowest..=!lowest) }).collect()).collect();
            let scales: Vec<f32> = (0..outputs).map(|_| rng.f32() - 0.5).collect();
            let stored = |codes: &[i8]| -> Vec<u8> {
                let pack = |pair: &[i8]| pair[0] as u8 & 15 | (pair[1] as u8) << 4;
                if lowest == -8 { codes.chunks(2).map(pack).collect() } else { codes.iter().map(|&code| code as u8).collect() }
            };
            let bytes: Vec<u8> = codes.iter().zip(&scales).flat_map(|(codes, scale)| [&scale.to_le_bytes()[..], &stored(codes)].concat()).collect();
            let weight = Weight::new(format, outputs, columns, &bytes);
            let x: Vec<Vec<f32>> = (0..rows).map(|_| (0..columns).map(|_| if extreme { 3.0 } else { rng.f32() - 0.5 }).collect()).collect();
            let expected: Vec<Vec<f32>> = x.iter().cloned().map(|mut x| {
                if format.is_rotated() {
                    rotate(&mut x);
                }
                let step = x.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
                let x: Vec<i32> = x.iter().map(|value| (value * (1.0 / step)).round_ties_even() as i32).collect();
                let sum = |codes: &[i8]| codes.iter().zip(&x).map(|(&code, x)| i32::from(code) * x).sum::<i32>();
                codes.iter().zip(&scales).map(|(codes, scale)| sum(codes) as f32 * step * scale).collect()
            }).collect();
            for (isa, phase) in every_path() {
                let ours = product(isa, phase, weight, &x.iter().map(Vec::as_slice).collect::<Vec<_>>());
                prop_assert!(ours == expected, "{format} {phase:?} on {isa}");
            }
            let mut unpacked = vec![0.0; columns];
            dequantize(weight, outputs - 1, &mut unpacked);
            if format.is_rotated() {
                rotate(&mut unpacked);
            }
            prop_assert!(unpacked.iter().zip(&codes[outputs - 1]).all(|(value, &code)| (value - f32::from(code) * scales[outputs - 1]).abs() < 1e-3));
        }
    }

    #[test]
    fn the_rotation_is_a_hadamard_matrix_with_flipped_columns(power in 5..12u32, odd in 0..2usize, seed: u64) {
        let (mut rng, columns) = (Rng::with_seed(seed), (2 * odd + 1) << power);
        let (x, size): (Vec<f32>, _) = ((0..columns).map(|_| rng.f32() - 0.5).collect(), 1 << power.min(10));
        prop_assert_eq!(block(columns), size);
        let mut rotated = x.clone();
        rotate(&mut rotated);
        for row in (0..20).map(|_| rng.usize(..columns)) {
            let negates = |column: usize| ((row & column) % size).count_ones() % 2 != u32::from(flips(column));
            let sum: f32 = (row / size * size..).take(size).map(|column| if negates(column) { -x[column] } else { x[column] }).sum();
            prop_assert!((rotated[row] - sum / (size as f32).sqrt()).abs() < 1e-5);
        }
        unrotate(&mut rotated);
        prop_assert!(rotated.iter().zip(x).all(|(back, x)| (back - x).abs() < 1e-5));
    }

    #[test]
    fn rounding_moves_an_activation_by_half_a_step_at_most(seed: u64) {
        let mut rng = Rng::with_seed(seed);
        // Q8_0 blocks with a scale of one, which make the identity matrix.
        let identity: Vec<u8> = (0..32).flat_map(|row| [0, 0x3C].into_iter().chain((0..32).map(move |column| u8::from(row == column)))).collect();
        let x: Vec<f32> = (0..32).map(|_| rng.f32() - 0.5).collect();
        let step = x.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        for (isa, phase) in every_path() {
            let rounded = product(isa, phase, Weight::new(Format::Q8_0, 32, 32, &identity), &[&x]);
            prop_assert!(rounded[0].iter().zip(&x).all(|(rounded, x)| (rounded - x).abs() <= 0.51 * step), "on {isa}");
        }
    }

    #[test]
    fn formats_of_256_round_an_activation_by_a_whole_step_at_most(seed: u64) {
        let mut rng = Rng::with_seed(seed);
        // TQ2_0 blocks with a scale of one, which make the identity matrix. Code 1 is zero, and code 2 is one.
        let identity: Vec<u8> = (0..256).flat_map(|row: usize| {
            let mut block = [&[0x55; 64][..], &[0, 0x3C]].concat();
            block[row / 128 * 32 + row % 32] += 1 << (row / 32 % 4 * 2);
            block
        }).collect();
        let sizes: Vec<f32> = (0..8).map(|_| 10f32.powf(2.0 * rng.f32() - 1.0)).collect();
        let x: Vec<f32> = (0..256).map(|index| sizes[index / 32] * (2.0 * rng.f32() - 1.0)).collect();
        for (isa, phase) in every_path() {
            let rounded = product(isa, phase, Weight::new(Format::TQ2_0, 256, 256, &identity), &[&x]);
            for (index, (rounded, x)) in rounded[0].iter().zip(&x).enumerate() {
                prop_assert!((rounded - x).abs() <= sizes[index / 32] / 127.0, "{phase:?} on {isa}: {rounded} for {x}");
            }
        }
    }

    #[test]
    fn attention_matches_a_naive_softmax(pairs in 1..=256usize, positions in 1..200usize, count in 1..14usize, seed: u64) {
        let (mut rng, head_dim) = (Rng::with_seed(seed), 2 * pairs);
        let mut vectors = |count: usize| -> Vec<Vec<f32>> { (0..count).map(|_| (0..head_dim).map(|_| rng.f32() - 0.5).collect()).collect() };
        let (keys, values, mut vectors) = (vectors(positions), vectors(positions), vectors(count));
        // The bounds below are for the scores of heads of up to 256, so larger heads scale theirs to that size.
        let scale = (256.0 / head_dim as f32).sqrt().min(1.0);
        vectors.iter_mut().flatten().for_each(|value| *value *= scale);
        let visible: Vec<_> = (0..count).map(|_| { let last = rng.usize(..positions); rng.usize(..=last)..last + 1 }).collect();
        let pages: Vec<u32> = (0..positions.div_ceil(PAGE_TOKENS) as u32).rev().collect();
        for (format, bound) in [(KvFormat::F32, 1e-6), (KvFormat::F16, 5e-4), (KvFormat::Q8, 5e-3)] {
            for (isa, rounds) in every_isa().flat_map(|isa| [(isa, false), (isa, true)]) {
                // Values of up to a half, and their weights, each lose up to a part in 512 as bf16.
                let bound = if rounds && format != KvFormat::F32 { bound + 2e-3 } else { bound };
                let shape = KvShape { format, heads: 2, head_dim, value_dim: head_dim, ratio: 1 };
                let mut buffer = aligned(pages.len() * shape.page_bytes());
                let cache = KvPages::new(shape, cast_slice_mut(&mut buffer));
                for position in 0..positions {
                    // SAFETY: no other thread has the cache.
                    unsafe { cache.store(isa, pages[position / PAGE_TOKENS], position, 1, &[&keys[position], &values[position]]) };
                }
                if positions % PAGE_TOKENS > 0 {
                    // An earlier sequence may have left anything past the end.
                    let stale = vec![f32::NAN; head_dim];
                    // SAFETY: no other thread has the cache.
                    unsafe { cache.store(isa, pages[positions / PAGE_TOKENS], positions, 1, &[&stale, &stale]) };
                }
                let mut queries = vec![Query::zeroed(); count];
                for (index, query) in queries.iter_mut().enumerate() {
                    query.start(head_dim, visible[index].clone()).copy_from_slice(&vectors[index]);
                }
                let (mut alone, mut room) = ([queries[0]], vec![Strip([f32::NAN; STRIP_ROWS]); 1024]);
                for queries in [&mut queries[..], &mut alone] {
                    if rounds { attend_rounded(isa, &cache, &pages, 1, queries, &mut room) } else { attend(isa, &cache, &pages, 1, queries) }
                }
                let mut results = [vec![0.0; head_dim], vec![0.0; head_dim]];
                prop_assert_eq!(alone[0].finish(&mut results[0]), queries[0].finish(&mut results[1]));
                prop_assert_eq!(&results[0], &results[1]);
                for (index, query) in queries.iter().enumerate() {
                    let weights: Vec<f64> = keys[visible[index].clone()].iter().map(|key| dot(key, &vectors[index]).exp()).collect();
                    let total: f64 = weights.iter().sum();
                    let mut ours = vec![0.0; head_dim];
                    prop_assert!((f64::from(query.finish(&mut ours)) - total.ln()).abs() < 10.0 * bound);
                    for (dimension, ours) in ours.into_iter().enumerate() {
                        let weighted = weights.iter().zip(&values[visible[index].clone()]).map(|(weight, value)| weight * f64::from(value[dimension]));
                        let expected = weighted.sum::<f64>() / total;
                        prop_assert!((f64::from(ours) - expected).abs() < bound, "{format} on {isa}: {ours} is not {expected}");
                    }
                }
            }
        }
    }
}
