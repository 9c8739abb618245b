//! The SIMD primitives in plain Rust: the fallback, and the reference that the others are tested against.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{EntryPoints, GROUP_ORDER, LANES, Line, SIGNED, Simd};

/// The token for plain Rust, which runs on any processor.
#[derive(Clone, Copy)]
pub(crate) struct Plain;

type Floats = [f32; LANES];
type Bytes = [u8; 64];

#[inline(always)]
fn zip(a: Floats, b: Floats, combine: impl Fn(f32, f32) -> f32) -> Floats {
    from_fn(|lane| combine(a[lane], b[lane]))
}

/// Folds the upper half onto the lower until one lane is left.
#[inline(always)]
fn reduce(mut x: Floats, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            x[lane] = combine(x[lane], x[lane + width]);
        }
    }
    x[0]
}

impl Simd for Plain {
    type Floats = Floats;
    type Bytes = Bytes;

    const MANY_REGISTERS: bool = true;
    const SIGNED_BIAS: f32 = 0.0;

    fn enter<E: EntryPoints, R>(self, kernel: impl FnOnce() -> R) -> R {
        E::plain(kernel)
    }

    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    fn floats(self, values: Floats) -> Floats {
        values
    }

    fn to_array(self, x: Floats) -> Floats {
        x
    }

    fn widen_f16(self, bits: [u16; LANES]) -> Floats {
        let mut values = [0.0; LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&bits.map(f16::from_bits)[..], &mut values);
        values
    }

    fn widen_gathered_f16(self, bits: [[u16; 8]; 2]) -> Floats {
        self.widen_f16(cast(bits))
    }

    fn widen_bf16(self, bits: [u16; LANES]) -> Floats {
        bits.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    fn widen_bytes(self, values: [i8; LANES]) -> Bytes {
        cast(values.map(i32::from))
    }

    fn narrow_f16(self, x: Floats) -> [u16; LANES] {
        x.map(|value| f16::from_f32(value).to_bits())
    }

    fn narrow_i8(self, x: Floats) -> [i8; LANES] {
        x.map(|value| value.round_ties_even() as i8)
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a + b)
    }

    fn sub(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a - b)
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a * b)
    }

    fn div(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a / b)
    }

    fn max(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| if a > b { a } else { b })
    }

    // Not fused: without the instruction, a fused one is a library call.
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    fn bits_to_exponent(self, x: Floats) -> Floats {
        x.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    fn sum(self, x: Floats) -> f32 {
        reduce(x, |a, b| a + b)
    }

    fn largest(self, x: Floats) -> f32 {
        reduce(x, |a, b| if a > b { a } else { b })
    }

    fn sum_each(self, lines: &[Line; LANES]) -> Floats {
        lines.map(|line| self.sum(line.0))
    }

    fn add_upper_half(self, a: Floats, b: Floats, factor: f32) -> Floats {
        from_fn(|lane| if lane < LANES / 2 { a[lane] } else { a[lane] + factor * b[lane] })
    }

    fn transpose(self, from: &[Line], stride: usize, to: &mut [Line], places: [usize; LANES]) {
        for (lane, place) in places.into_iter().enumerate() {
            to[place].0 = from_fn(|row| from[row * stride].0[lane]);
        }
    }

    fn quarters(self, quarters: [&[u8; 16]; 4]) -> Bytes {
        cast(quarters.map(|quarter| *quarter))
    }

    fn splat_quad(self, quad: u32) -> Bytes {
        cast([quad; LANES])
    }

    fn as_floats(self, x: Bytes) -> Floats {
        cast(x)
    }

    fn as_bytes(self, x: Floats) -> Bytes {
        cast(x)
    }

    fn and(self, a: Bytes, b: Bytes) -> Bytes {
        from_fn(|index| a[index] & b[index])
    }

    fn or(self, a: Bytes, b: Bytes) -> Bytes {
        from_fn(|index| a[index] | b[index])
    }

    fn xor(self, a: Bytes, b: Bytes) -> Bytes {
        from_fn(|index| a[index] ^ b[index])
    }

    #[inline]
    fn field(self, x: Bytes, from: [i32; 4], to: i32, width: i32) -> Bytes {
        let mut quarters: [[u8; 16]; 4] = cast(x);
        for (quarter, from) in quarters.iter_mut().zip(from) {
            *quarter = quarter.map(|byte| ((byte >> from) & ((1 << width) - 1)) << to);
        }
        cast(quarters)
    }

    fn expand_bits(self, bits: [u16; 4], value: u8) -> Bytes {
        from_fn(|index| (bits[index / 16] >> (index % 16) & 1) as u8 * value)
    }

    fn own_bits(self, x: Bytes, value: u8) -> Bytes {
        from_fn(|index| (x[index] >> (index % 8) & 1) * value)
    }

    #[inline]
    fn interleave(self, width: usize, a: Bytes, b: Bytes) -> [Bytes; 2] {
        let byte = |index: usize, half: usize| {
            let piece = index % 16 / width;
            [&a, &b][piece % 2][index / 16 * 16 + 8 * half + piece / 2 * width + index % width]
        };
        [0, 1].map(|half| from_fn(|index| byte(index, half)))
    }

    #[inline]
    fn lookup(self, table: Bytes, indices: Bytes) -> Bytes {
        from_fn(|index| if indices[index] < 16 { table[index / 16 * 16 + usize::from(indices[index])] } else { 0 })
    }

    fn dots_per_partial(_: u8) -> usize {
        usize::MAX
    }

    #[inline]
    fn dot(self, max_code: u8, partial: Bytes, codes: Bytes, activations: Bytes) -> Bytes {
        let products: [i16; 64] = from_fn(|index| {
            let code = if max_code == SIGNED { i16::from(codes[index] as i8) } else { i16::from(codes[index]) };
            code * i16::from(activations[index] as i8)
        });
        let (partial, quads): ([i32; LANES], [[i16; 4]; LANES]) = (cast(partial), cast(products));
        cast::<[i32; LANES], _>(from_fn(|lane| partial[lane] + quads[lane].map(i32::from).iter().sum::<i32>()))
    }

    fn add_partial(self, _max_code: u8, sums: Bytes, partial: Bytes) -> Bytes {
        let [sums, partial]: [[i32; LANES]; 2] = cast([sums, partial]);
        cast::<[i32; LANES], _>(from_fn(|lane| sums[lane].wrapping_add(partial[lane])))
    }

    #[inline]
    fn add_groups(self, _max_code: u8, _dots: usize, runs: [Bytes; 2], scales: Floats, total: Floats) -> Floats {
        runs.into_iter().zip(GROUP_ORDER).fold(total, |total, (run, groups)| {
            self.mul_add(self.integers_to_floats(run), from_fn(|lane| scales[groups[lane / 4]]), total)
        })
    }

    fn combine_bytes(self, bytes: Bytes, factors: Bytes) -> Bytes {
        let product = |index: usize| i16::from(bytes[index]) * i16::from(factors[index] as i8);
        cast::<[i16; 32], _>(from_fn(|word| product(2 * word) + product(2 * word + 1)))
    }

    fn integers_to_floats(self, sums: Bytes) -> Floats {
        cast::<_, [i32; LANES]>(sums).map(|sum| sum as f32)
    }
}
