//! A start-up check of an instruction set against plain Rust, for processors that report features which do not work.

use bytemuck::{Zeroable, cast_slice_mut};

use super::multiply;
use crate::{
    Format, Phase, Weight,
    cpu::{
        Activations, Isa, Panel, STRIP_ROWS, Strip, WeightStrip,
        simd::{LINE_BYTES, Line},
        unpack::SPAN,
    },
};

/// Some kernels take spans in pairs, and one that is left over in another way.
const COLUMNS: usize = 3 * SPAN;

/// Whether `isa` multiplies a few small matrices as plain Rust does, in both phases.
pub fn agrees_with_plain(isa: Isa) -> bool {
    // Every byte is below 0x3C, so any two make a small finite float.
    let bytes: Vec<u8> = (0..STRIP_ROWS * COLUMNS * 2).map(|index| 0x20 + (index * index / 7 % 27) as u8).collect();
    let mut panel = bytemuck::zeroed_box::<Panel>();
    let cases = [Format::Q4_K, Format::Q8_0, Format::IQ3_S, Format::BF16, Format::W4Plain]
        .map(|format| [Phase::Prefill, Phase::Decode].map(|phase| (format, phase)));
    cases.into_iter().flatten().all(|(format, phase)| {
        let weight = Weight::new(format, STRIP_ROWS, COLUMNS, &bytes);
        let [ours, plain] = [isa, Isa::PLAIN].map(|isa| product(isa, phase, weight, &mut panel).0);
        let size = plain.iter().fold(0.0, |largest, value| value.abs().max(largest));
        ours.iter().zip(plain).all(|(ours, plain)| (ours - plain).abs() <= 1e-3 * size)
    })
}

fn product(isa: Isa, phase: Phase, weight: Weight<'_>, panel: &mut Panel) -> Strip {
    // Small integers are exact in every encoding.
    let x: [f32; COLUMNS] =
        std::array::from_fn(|index| if index % 32 == 0 { 127.0 } else { (index * 5 % 61) as f32 - 20.0 });
    let mut buffer = vec![Line::zeroed(); Activations::row_bytes(COLUMNS, [weight.format()]) / LINE_BYTES];
    let input = Activations::new(cast_slice_mut(&mut buffer), isa, phase, [1, COLUMNS], [weight.format()]);
    // SAFETY: no other thread has the activations.
    unsafe { input.write(0, &x) };
    let mut out = [Strip::zeroed()];
    multiply([WeightStrip { weight, outputs: 0..STRIP_ROWS, next: None, out: &mut out }], &input, &[0], panel);
    out[0]
}
