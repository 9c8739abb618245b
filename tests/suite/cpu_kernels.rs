//! Every format on every instruction set of this processor, beside naive arithmetic.

use bytemuck::{Zeroable, cast_slice_mut};
use fastrand::Rng;
use offload_kernels::{
    Format, KvFormat, KvShape, PAGE_TOKENS, Phase, Weight,
    cpu::{
        Activations, Isa, KvPages, Query, STRIP_ROWS, Strip, StripOf, agrees_with_plain, attend, dequantize, multiply,
    },
};
use proptest::prelude::*;

use crate::{
    seeded::seeded,
    support::numbers::{BLOCKS, dot, exact_activations, random_weights},
};

/// Zeros that start on a cache line.
fn aligned(bytes: usize) -> Vec<Strip> {
    vec![Strip::zeroed(); bytes.div_ceil(size_of::<Strip>())]
}

/// Each row of `x` times `weight`.
fn product(isa: Isa, phase: Phase, weight: Weight<'_>, x: &[&[f32]]) -> Vec<Vec<f32>> {
    let (columns, formats) = (weight.columns(), [weight.format()]);
    let mut buffer = aligned(x.len() * Activations::row_bytes(columns, formats));
    // Whatever an earlier operation left behind must not matter.
    buffer.fill(Strip([f32::NAN; STRIP_ROWS]));
    let input = Activations::new(cast_slice_mut(&mut buffer), isa, phase, [x.len(), columns], formats);
    // SAFETY: no other thread has the activations.
    x.iter().enumerate().for_each(|(row, values)| unsafe { input.write(row, 0, values) });
    let (rows, mut panel): (Vec<u32>, _) = ((0..x.len() as u32).collect(), bytemuck::zeroed_box());
    let mut strips = vec![vec![Strip::zeroed(); x.len()]; weight.rows().div_ceil(STRIP_ROWS)];
    let parts = strips.iter_mut().enumerate().map(|(strip, out)| StripOf { weight, first: strip * STRIP_ROWS, out });
    multiply(parts, &input, &rows, &mut panel);
    (0..x.len()).map(|row| strips.iter().flat_map(|strip| strip[row].0).take(weight.rows()).collect()).collect()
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
    assert!(Isa::available().into_iter().all(agrees_with_plain));
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn products_match_a_naive_product(outputs in 1..110usize, width in 1..1400usize, rows in 1..16usize, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        for &format in Format::ALL {
            let columns = width.next_multiple_of(format.block_weights());
            let (bytes, values) = random_weights(format, outputs * columns, &mut rng);
            // Files promise no alignment.
            let bytes = [&[0], &bytes[..]].concat();
            let weight = Weight::new(format, outputs, columns, &bytes[1..]);
            let x: Vec<_> = (0..rows).map(|_| exact_activations(columns, &mut rng)).collect();
            let x: Vec<_> = x.iter().map(Vec::as_slice).collect();
            let naive = |x: &[f32]| -> Vec<_> {
                values.chunks(columns).map(|row| (dot(row, x), 2e-5 * (dot(row, row) * dot(x, x)).sqrt())).collect()
            };
            let expected: Vec<_> = x.iter().map(|x| naive(x)).collect();
            for (isa, phase) in Isa::available().into_iter().flat_map(|isa| [(isa, Phase::Prefill), (isa, Phase::Decode)]) {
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
    fn rounding_moves_an_activation_by_half_a_step_at_most(seed: u64) {
        let mut rng = Rng::with_seed(seed);
        // Q8_0 blocks with a scale of one, which make the identity matrix.
        let identity: Vec<u8> = (0..32).flat_map(|row| [0, 0x3C].into_iter().chain((0..32).map(move |column| u8::from(row == column)))).collect();
        let x: Vec<f32> = (0..32).map(|_| rng.f32() - 0.5).collect();
        let step = x.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        for isa in Isa::available() {
            let rounded = product(isa, Phase::Decode, Weight::new(Format::Q8_0, 32, 32, &identity), &[&x]);
            prop_assert!(rounded[0].iter().zip(&x).all(|(rounded, x)| (rounded - x).abs() <= 0.51 * step), "on {isa}");
        }
    }

    #[test]
    fn attention_matches_a_naive_softmax(pairs in 1..=128usize, positions in 1..200usize, count in 1..14usize, seed: u64) {
        let (mut rng, head_dim) = (Rng::with_seed(seed), 2 * pairs);
        let mut vectors = |count: usize| -> Vec<Vec<f32>> { (0..count).map(|_| (0..head_dim).map(|_| rng.f32() - 0.5).collect()).collect() };
        let (keys, values, vectors) = (vectors(positions), vectors(positions), vectors(count));
        let visible: Vec<_> = (0..count).map(|_| { let last = rng.usize(..positions); rng.usize(..=last)..last + 1 }).collect();
        let pages: Vec<u32> = (0..positions.div_ceil(PAGE_TOKENS) as u32).rev().collect();
        for (format, bound) in [(KvFormat::F32, 1e-6), (KvFormat::F16, 5e-4), (KvFormat::Q8, 5e-3)] {
            for isa in Isa::available() {
                let shape = KvShape { format, heads: 2, head_dim };
                let mut buffer = aligned(pages.len() * shape.page_bytes());
                let cache = KvPages::new(shape, cast_slice_mut(&mut buffer));
                for position in 0..positions {
                    // SAFETY: no other thread has the cache.
                    unsafe { cache.store(isa, pages[position / PAGE_TOKENS], position, 1, [&keys[position], &values[position]]) };
                }
                let mut queries = vec![Query::zeroed(); count];
                for (index, query) in queries.iter_mut().enumerate() {
                    query.start(head_dim, visible[index].clone()).copy_from_slice(&vectors[index]);
                }
                attend(isa, &cache, &pages, 1, &mut queries);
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
