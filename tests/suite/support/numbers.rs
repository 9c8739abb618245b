//! Random weights in every format, and activations that quantize without loss, for exact tests of matmul kernels.

use std::{collections::BTreeMap, sync::LazyLock};

use bytemuck::pod_collect_to_vec;
use fastrand::Rng;
use offload_kernels::{Format, rotation::unrotate};

/// Weights' stored bytes, and their dequantized values.
type StoredWeights = (Vec<u8>, Vec<f32>);

/// For each format of GGUF, random blocks and what the gguf Python package unpacks them to.
pub static BLOCKS: LazyLock<BTreeMap<Format, StoredWeights>> = LazyLock::new(|| {
    let file = safetensors::SafeTensors::deserialize(include_bytes!("../../fixtures/formats.safetensors")).unwrap();
    let data = |format: Format, part: &str| file.tensor(&format!("{format}.{part}")).unwrap().data();
    let entry = |&format| (format, (data(format, "blocks").to_vec(), pod_collect_to_vec(data(format, "values"))));
    Format::ALL.iter().filter(|format| !format.has_row_scale()).map(entry).collect()
});

/// `count` weights made of the reference blocks in a random order, and their values.
pub fn random_weights(format: Format, count: usize, rng: &mut Rng) -> StoredWeights {
    let (bytes, values) = &BLOCKS[&format];
    let blocks: Vec<_> = bytes.chunks(format.block_bytes()).zip(values.chunks(format.block_weights())).collect();
    let (bytes, values): (Vec<_>, Vec<_>) =
        (0..count / format.block_weights()).map(|_| blocks[rng.usize(..blocks.len())]).unzip();
    let (mut bytes, mut values) = (bytes.concat(), values.concat());
    if format == Format::Q1_0 {
        flip_signs(&mut bytes, &mut values, rng);
    }
    (bytes, values)
}

/// Q1_0 has six reference blocks, and one outweighs the rest. A narrow matrix of them would repeat that one row, whose
/// product may be near zero while the error of a rounded input is not. So half of the signs are turned round.
fn flip_signs(bytes: &mut [u8], values: &mut [f32], rng: &mut Rng) {
    for (block, values) in bytes.chunks_mut(Format::Q1_0.block_bytes()).zip(values.chunks_mut(128)) {
        for (index, value) in values.iter_mut().enumerate() {
            if rng.bool() {
                block[2 + index / 8] ^= 1 << (index % 8);
                *value = -*value;
            }
        }
    }
}

/// A random matrix of any format, and the values by which it multiplies.
pub fn random_matrix(format: Format, [rows, columns]: [usize; 2], rng: &mut Rng) -> StoredWeights {
    if !format.has_row_scale() {
        return random_weights(format, rows * columns, rng);
    }
    let (mut bytes, mut values) = (Vec::new(), Vec::new());
    for _ in 0..rows {
        let scale = rng.f32() - 0.5;
        let stored: Vec<u8> = (Format::ROW_SCALE_BYTES..format.row_bytes(columns)).map(|_| rng.u8(..)).collect();
        let nibbles = |&byte: &u8| [(byte << 4) as i8 >> 4, byte as i8 >> 4];
        let codes: Vec<i8> = if stored.len() < columns {
            stored.iter().flat_map(nibbles).collect()
        } else {
            pod_collect_to_vec(&stored)
        };
        let mut row: Vec<f32> = codes.into_iter().map(|code| scale * f32::from(code)).collect();
        if format.is_rotated() {
            unrotate(&mut row);
        }
        bytes.extend(scale.to_le_bytes().into_iter().chain(stored));
        values.extend(row);
    }
    (bytes, values)
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Activations that no encoding rounds: in each group of 32, integers up to 127 times a power of two.
pub fn exact_activations(columns: usize, rng: &mut Rng) -> Vec<f32> {
    let mut x: Vec<f32> = (0..columns).map(|_| f32::from(rng.i8(-127..=127))).collect();
    for group in x.chunks_mut(32) {
        group[rng.usize(..group.len())] = -127.0;
        let scale = [0.0, 0.25, 1.0, 2.0][rng.usize(..4)];
        group.iter_mut().for_each(|value| *value *= scale);
    }
    x
}

/// An input that loses nothing when it is rounded for weights of this format.
pub fn exact_input(format: Format, columns: usize, rng: &mut Rng) -> Vec<f32> {
    if matches!(format, Format::Q1_0 | Format::Q2_0) {
        // The CPU's lookup tables are scaled by the largest sum of four neighbouring values in a block.
        let mut x: Vec<f32> = (0..columns).map(|_| f32::from(rng.i8(-127..=127))).collect();
        for block in x.chunks_mut(128) {
            for group in block.chunks_mut(32) {
                group[4 * rng.usize(..8)..][..4].fill_with(|| if rng.bool() { 127.0 } else { -127.0 });
            }
            let scale = [0.0, 0.25, 1.0, 2.0][rng.usize(..4)];
            block.iter_mut().for_each(|value| *value *= scale);
        }
        return x;
    }
    if !format.has_row_scale() {
        return exact_activations(columns, rng);
    }
    // Only one group reaches the row's largest magnitude, so a scale for each group would not be exact.
    let scale = [0.25, 1.0, 2.0][rng.usize(..3)];
    let mut x: Vec<f32> = (0..columns).map(|_| scale * f32::from(rng.i8(-100..=100))).collect();
    x[rng.usize(..columns)] = -127.0 * scale;
    if format.is_rotated() {
        unrotate(&mut x);
    }
    x
}
