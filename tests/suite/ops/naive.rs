//! The reference implementation of each operation: as its definition reads, with sums in double precision.

use fastrand::Rng;
use offload_kernels::{Activation, Attention, Delta, ExpertChoice, Format, KvFormat, Pairing, Rope, Routing, Scoring};

use crate::support::numbers::dot;

/// A *bar* is a tolerance: a row's squared error over its squared length. This one allows for `f32` arithmetic alone.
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
    activate(Activation::SILU, gate, up)
}

pub fn sigmoid(x: f32) -> f64 {
    1.0 / (1.0 + (-f64::from(x)).exp())
}

/// In its usual form, which shares no constant with [`Activation::GELU`].
fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

pub fn activate(activation: Activation, gate: &[f32], up: &[f32]) -> Vec<f32> {
    if activation == Activation::RELU {
        return gate.iter().zip(up).map(|(gate, up)| gate.max(0.0) * up).collect();
    }
    if activation == Activation::GELU {
        return gate.iter().zip(up).map(|(&gate, up)| gelu(gate.into()) as f32 * up).collect();
    }
    let Activation { sharpness, gate_limit, limit, up_offset, .. } = activation;
    let opened = gate.iter().map(|gate| gate.min(gate_limit)).map(|gate| gate * sigmoid(sharpness * gate) as f32);
    opened.zip(up).map(|(gate, up)| gate.min(limit) * (up.clamp(-limit, limit) + up_offset)).collect()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let highest = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
    scores.iter().map(|score| (score - highest).exp() / total).collect()
}

pub fn route(logits: &[f32], routing: Routing) -> Vec<ExpertChoice> {
    route_with_bias(logits, &vec![0.0; routing.experts], routing)
}

pub fn scores(logits: &[f32], scoring: Scoring) -> Vec<f64> {
    match scoring {
        Scoring::Softmax => softmax(&logits.iter().copied().map(f64::from).collect::<Vec<_>>()),
        Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        Scoring::SqrtSoftplus => logits.iter().map(|&logit| f64::from(logit).exp().ln_1p().sqrt()).collect(),
    }
}

pub fn route_with_bias(logits: &[f32], selection_bias: &[f32], routing: Routing) -> Vec<ExpertChoice> {
    let scores = scores(logits, routing.scoring);
    let best_first = |ranks: &[f64]| {
        let mut order: Vec<usize> = (0..ranks.len()).collect();
        order.sort_by(|&a, &b| ranks[b].partial_cmp(&ranks[a]).unwrap());
        order
    };
    let ranks: Vec<f64> = scores.iter().zip(selection_bias).map(|(score, &bias)| score + f64::from(bias)).collect();
    let mut experts = best_first(&ranks);
    if let Some(groups) = routing.groups {
        let size = routing.experts / groups.count;
        let rank = |group: &[f64]| best_first(group)[..groups.ranked_by].iter().map(|&member| group[member]).sum();
        let order = best_first(&ranks.chunks(size).map(rank).collect::<Vec<_>>());
        experts.retain(|expert| order[..groups.used].contains(&(expert / size)));
    }
    experts.truncate(routing.used);
    let total = if routing.normalize { experts.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    let choice = |expert: usize| ExpertChoice {
        expert: if expert + routing.identities < routing.experts { expert as u32 } else { ExpertChoice::ELSEWHERE },
        weight: routing.scale * (scores[expert] / total) as f32,
    };
    experts.into_iter().map(choice).collect()
}

#[track_caller]
pub fn assert_same_choices(ours: &[ExpertChoice], expected: &[ExpertChoice], what: &str) {
    let split = |choices: &[ExpertChoice]| choices.iter().map(|choice| (choice.expert, choice.weight)).unzip();
    let (ours, expected): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) = (split(ours), split(expected));
    assert_eq!(ours.0, expected.0, "{what}");
    assert_close(&ours.1, &expected.1, EXACT, what);
}

/// Causal attention with no window, whose values are as wide as its keys.
pub fn causal([heads, kv_heads, head_dim]: [usize; 3], scale: f32) -> Attention {
    Attention { heads, kv_heads, head_dim, value_dim: head_dim, scale, window: None, is_causal: true }
}

pub fn rope(head_dim: usize, pairing: Pairing) -> Rope {
    let frequencies = (0..head_dim / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / head_dim as f32)).collect();
    Rope { pairing, frequencies, magnitude: 1.125, lag: 0, axes: Vec::new() }
}

/// Norms and rotates each head of a row.
pub fn rotate(heads: &[f32], head_norm: Option<(&[f32], f32)>, rope: &Rope, position: usize) -> Vec<f32> {
    rotate_starts(heads, rope.width(), head_norm, rope, position)
}

/// As [`rotate`], for heads that may be wider than the rotation.
pub fn rotate_starts(
    heads: &[f32],
    head_dim: usize,
    head_norm: Option<(&[f32], f32)>,
    rope: &Rope,
    position: usize,
) -> Vec<f32> {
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
    heads.chunks(head_dim).flat_map(rotate_head).collect()
}

/// `context` holds the keys and values of each position, up to the query's own.
pub fn attend(shape: &Attention, queries: &[f32], context: &[[&[f32]; 2]]) -> Vec<f32> {
    attend_with_sinks(shape, None, queries, context)
}

pub fn attend_with_sinks(
    shape: &Attention,
    sinks: Option<&[f32]>,
    queries: &[f32],
    context: &[[&[f32]; 2]],
) -> Vec<f32> {
    let visible = &context[context.len().saturating_sub(shape.window.unwrap_or(usize::MAX))..];
    let attend_head = |(head, query): (usize, &[f32])| {
        let kv_head = head / (shape.heads / shape.kv_heads);
        let start = kv_head * shape.head_dim;
        let scores = visible.iter().map(|[keys, _]| f64::from(shape.scale) * dot(query, &keys[start..]));
        let shares = softmax(&scores.chain(sinks.map(|sinks| f64::from(sinks[head]))).collect::<Vec<_>>());
        (kv_head * shape.value_dim..(kv_head + 1) * shape.value_dim).map(move |index| {
            visible.iter().zip(&shares).map(|([_, values], share)| share * f64::from(values[index])).sum::<f64>() as f32
        })
    };
    queries.chunks(shape.head_dim).enumerate().flat_map(attend_head).collect()
}

/// The last row of a depthwise causal convolution, after SiLU. `biases` may be empty.
pub fn convolve(taps: &[f32], biases: &[f32], rows: &[&[f32]]) -> Vec<f32> {
    let channel = |(channel, taps): (usize, &[f32])| {
        let sum: f32 = taps.iter().rev().zip(rows.iter().rev()).map(|(tap, row)| tap * row[channel]).sum();
        let sum = sum + biases.get(channel).unwrap_or(&0.0);
        sum * sigmoid(sum) as f32
    };
    taps.chunks(Delta::TAPS).enumerate().map(channel).collect()
}

/// Takes the `state` of one of Mamba-2's heads, a row for each value, through one token. `step` has its bias already.
pub fn selective_scan(state: &mut [f64], [x, b, c]: [&[f32]; 3], [step, rate, skip]: [f32; 3]) -> Vec<f32> {
    let step = f64::from(step).exp().ln_1p();
    let decay = (-f64::from(rate) * step).exp();
    let mut out = Vec::new();
    for (row, &x) in state.chunks_mut(b.len()).zip(x) {
        row.iter_mut().zip(b).for_each(|(value, &b)| *value = decay * *value + step * f64::from(x) * f64::from(b));
        let read: f64 = row.iter().zip(c).map(|(value, &c)| value * f64::from(c)).sum();
        out.push((read + f64::from(skip) * f64::from(x)) as f32);
    }
    out
}

/// Takes one head's `state`, a row for each key channel, through one token. `decay` has its bias already.
pub fn delta_rule(shape: &Delta, state: &mut [f64], [q, k, v, decay]: [&[f32]; 4], [rate, beta]: [f32; 2]) -> Vec<f32> {
    let unit = |x: &[f32]| -> Vec<f64> {
        let length = (dot(x, x) + 1e-6).sqrt();
        x.iter().map(|&x| f64::from(x) / length).collect()
    };
    let read = |state: &[f64], by: &[f64]| -> Vec<f64> {
        (0..v.len()).map(|column| (0..by.len()).map(|row| by[row] * state[row * v.len() + column]).sum()).collect()
    };
    for (row, &decay) in state.chunks_mut(v.len()).zip(decay.iter().cycle()) {
        let logarithm = match shape.decay_floor {
            Some(floor) => f64::from(floor) * sigmoid(rate * decay),
            None => -f64::from(rate) * f64::from(decay).exp().ln_1p(),
        };
        let factor = logarithm.exp();
        row.iter_mut().for_each(|value| *value *= factor);
    }
    let (k, beta) = (unit(k), sigmoid(beta));
    let changes: Vec<f64> =
        read(state, &k).iter().zip(v).map(|(recalled, &v)| beta * (f64::from(v) - recalled)).collect();
    for (row, k) in state.chunks_mut(v.len()).zip(k) {
        row.iter_mut().zip(&changes).for_each(|(value, change)| *value += k * change);
    }
    read(state, &unit(q)).iter().map(|out| (out / (q.len() as f64).sqrt()) as f32).collect()
}
