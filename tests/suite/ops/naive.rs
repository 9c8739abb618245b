//! Each operation as its definition reads, with sums in double precision.

use fastrand::Rng;
use offload_kernels::{Attention, Choice, Format, KvFormat, Pairing, Rope, Routing};

use crate::support::numbers::dot;

/// Bars on a row's squared error over its squared length. This one allows for `f32` arithmetic alone.
pub const EXACT: f64 = 1e-10;

/// Rounding to `bits` bits of the largest value gives about `4^-bits`. The bar is a few times that.
fn rounded_to(bits: i32) -> f64 {
    8.0 * 0.25f64.powi(bits)
}

/// The bar where a device may round activations to suit weights of this format.
pub fn activation_bar(format: Format) -> f64 {
    match format {
        Format::F32 => EXACT,
        Format::F16 => rounded_to(11),
        Format::BF16 => rounded_to(8),
        _ => rounded_to(7),
    }
}

/// The bar of attention over a cache of this format.
pub fn cache_bar(format: KvFormat) -> f64 {
    match format {
        KvFormat::F32 => EXACT,
        KvFormat::F16 => rounded_to(11),
        KvFormat::Q8 => rounded_to(7),
    }
}

#[track_caller]
pub fn assert_close(ours: &[f32], expected: &[f32], bar: f64, what: &str) {
    assert_eq!(ours.len(), expected.len(), "{what}");
    let misses: Vec<f32> = ours.iter().zip(expected).map(|(ours, expected)| ours - expected).collect();
    let (error, length) = (dot(&misses, &misses), dot(expected, expected));
    let worst = (0..misses.len()).max_by(|&a, &b| misses[a].abs().total_cmp(&misses[b].abs())).unwrap();
    assert!(
        error <= bar * length,
        "{what}: the error is {:.1e}, and the bar {bar:.1e}; value {worst} is {}, not {}",
        error / length,
        ours[worst],
        expected[worst]
    );
}

/// Values between -1 and 1.
pub fn uniform(count: usize, rng: &mut Rng) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

pub fn add(a: &[f32], scale: f32, b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + scale * b).collect()
}

pub fn norm(x: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let root = (dot(x, x) / x.len() as f64 + f64::from(eps)).sqrt() as f32;
    x.iter().zip(weight).map(|(x, weight)| x / root * weight).collect()
}

pub fn product(matrix: &[f32], scale: f32, x: &[f32]) -> Vec<f32> {
    matrix.chunks(x.len()).map(|row| scale * dot(row, x) as f32).collect()
}

pub fn gate(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let highest = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
    scores.iter().map(|score| (score - highest).exp() / total).collect()
}

pub fn route(scores: &[f32], routing: Routing) -> Vec<Choice> {
    let shares = softmax(&scores.iter().copied().map(f64::from).collect::<Vec<_>>());
    let mut experts: Vec<usize> = (0..routing.experts).collect();
    experts.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
    experts.truncate(routing.used);
    let total = if routing.normalize { experts.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
    experts
        .into_iter()
        .map(|expert| Choice { expert: expert as u32, weight: (shares[expert] / total) as f32 })
        .collect()
}

#[track_caller]
pub fn assert_same_choices(ours: &[Choice], expected: &[Choice], what: &str) {
    let split = |choices: &[Choice]| choices.iter().map(|choice| (choice.expert, choice.weight)).unzip();
    let (ours, expected): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) = (split(ours), split(expected));
    assert_eq!(ours.0, expected.0, "{what}");
    assert_close(&ours.1, &expected.1, EXACT, what);
}

pub fn rope(head_dim: usize, pairing: Pairing) -> Rope {
    let frequencies = (0..head_dim / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / head_dim as f32)).collect();
    Rope { pairing, frequencies, magnitude: 1.125 }
}

/// Norms and rotates each head of a row.
pub fn rotate(heads: &[f32], head_norm: Option<(&[f32], f32)>, rope: &Rope, position: usize) -> Vec<f32> {
    let pairs = rope.frequencies.len();
    let rotate_head = |head: &[f32]| {
        let mut head = head_norm.map_or_else(|| head.to_vec(), |(weight, eps)| norm(head, weight, eps));
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let (a, b) = if rope.pairing == Pairing::Halves { (pair, pair + pairs) } else { (2 * pair, 2 * pair + 1) };
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            let (x, y) = (rope.magnitude * head[a], rope.magnitude * head[b]);
            (head[a], head[b]) = (x * cos - y * sin, x * sin + y * cos);
        }
        head
    };
    heads.chunks(2 * pairs).flat_map(rotate_head).collect()
}

/// `context` holds the keys and values of each position, up to the query's own.
pub fn attend(shape: &Attention, queries: &[f32], context: &[[&[f32]; 2]]) -> Vec<f32> {
    let visible = &context[context.len().saturating_sub(shape.window.unwrap_or(usize::MAX))..];
    let attend_head = |(head, query): (usize, &[f32])| {
        let start = head / (shape.heads / shape.kv_heads) * shape.head_dim;
        let scores = visible.iter().map(|[keys, _]| f64::from(shape.scale) * dot(query, &keys[start..]));
        let shares = softmax(&scores.collect::<Vec<_>>());
        (start..start + shape.head_dim).map(move |index| {
            visible.iter().zip(&shares).map(|([_, values], share)| share * f64::from(values[index])).sum::<f64>() as f32
        })
    };
    queries.chunks(shape.head_dim).enumerate().flat_map(attend_head).collect()
}
