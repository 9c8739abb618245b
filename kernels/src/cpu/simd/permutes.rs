//! The byte permutations of AVX-512 VBMI as SIMD primitives, and their emulation in plain Rust.

use std::array::from_fn;

use bytemuck::cast;

use super::{LANES, Plain, Simd};

/// An instruction set that permutes bytes across whole vectors, and so looks up a table of 128 bytes in one step.
pub(crate) trait Permutes: Simd {
    /// Whether plain Rust only emulates such an instruction set, for tests.
    const IS_EMULATED: bool = false;

    /// Returns `x`, and makes the optimiser finish computing it here.
    fn pinned(self, x: Self::Floats) -> Self::Floats;
    /// Returns `x`, and hides how it was made. The optimiser would split some permutations into many narrow ones.
    fn opaque(self, x: Self::Bytes) -> Self::Bytes;
    /// The first 64 of `bytes`, or all of them and then zeros.
    fn load_start(self, bytes: &[u8]) -> Self::Bytes;
    /// Looks up the lowest six bits of each index.
    fn permute(self, table: Self::Bytes, indices: Self::Bytes) -> Self::Bytes;
    /// Looks up the lowest seven bits of each index.
    fn permute_two(self, tables: [Self::Bytes; 2], indices: Self::Bytes) -> Self::Bytes;
    /// Looks up the lowest four bits of each lane.
    fn permute_floats(self, table: [f32; LANES], indices: Self::Bytes) -> Self::Floats;
    /// The `bits` of `other`, and the rest of `base`.
    fn merge(self, bits: Self::Bytes, base: Self::Bytes, other: Self::Bytes) -> Self::Bytes;
    /// Each byte of `set` where `control` and `bits` have a bit in common, and that of `clear` elsewhere.
    fn blend(self, control: Self::Bytes, bits: Self::Bytes, clear: Self::Bytes, set: Self::Bytes) -> Self::Bytes;
    /// The even quarters of `a` and `b`, and then their odd ones.
    fn deinterleave_quarters(self, a: Self::Bytes, b: Self::Bytes) -> [Self::Bytes; 2];
    /// Shifts each lane by its own count, which is below 32.
    fn shift_right(self, x: Self::Bytes, counts: Self::Bytes) -> Self::Bytes;
    /// Rotates each lane by its own count.
    fn rotate_right(self, x: Self::Bytes, counts: Self::Bytes) -> Self::Bytes;
    /// Each byte takes eight bits of its 64-bit word, from the bit that its offset names. They wrap around.
    fn bytes_from_bits(self, x: Self::Bytes, offsets: Self::Bytes) -> Self::Bytes;
}

type Bytes = [u8; 64];

fn zip_lanes(x: Bytes, counts: Bytes, combine: fn(u32, u32) -> u32) -> Bytes {
    let [x, counts]: [[u32; LANES]; 2] = cast([x, counts]);
    cast::<[u32; LANES], _>(from_fn(|lane| combine(x[lane], counts[lane])))
}

impl Permutes for Plain {
    const IS_EMULATED: bool = true;

    fn pinned(self, x: [f32; LANES]) -> [f32; LANES] {
        x
    }

    fn opaque(self, x: Bytes) -> Bytes {
        x
    }

    fn load_start(self, bytes: &[u8]) -> Bytes {
        from_fn(|index| bytes.get(index).copied().unwrap_or(0))
    }

    fn permute(self, table: Bytes, indices: Bytes) -> Bytes {
        from_fn(|index| table[usize::from(indices[index] % 64)])
    }

    fn permute_two(self, tables: [Bytes; 2], indices: Bytes) -> Bytes {
        from_fn(|index| tables.as_flattened()[usize::from(indices[index] % 128)])
    }

    fn permute_floats(self, table: [f32; LANES], indices: Bytes) -> [f32; LANES] {
        from_fn(|lane| table[usize::from(indices[4 * lane]) % LANES])
    }

    fn merge(self, bits: Bytes, base: Bytes, other: Bytes) -> Bytes {
        from_fn(|index| base[index] & !bits[index] | other[index] & bits[index])
    }

    fn blend(self, control: Bytes, bits: Bytes, clear: Bytes, set: Bytes) -> Bytes {
        from_fn(|index| if control[index] & bits[index] == 0 { clear[index] } else { set[index] })
    }

    fn deinterleave_quarters(self, a: Bytes, b: Bytes) -> [Bytes; 2] {
        let quarters: [[u8; 16]; 8] = cast([a, b]);
        [0, 1].map(|first| cast([quarters[first], quarters[first + 2], quarters[first + 4], quarters[first + 6]]))
    }

    fn shift_right(self, x: Bytes, counts: Bytes) -> Bytes {
        zip_lanes(x, counts, |x, count| x >> count)
    }

    fn rotate_right(self, x: Bytes, counts: Bytes) -> Bytes {
        zip_lanes(x, counts, u32::rotate_right)
    }

    fn bytes_from_bits(self, x: Bytes, offsets: Bytes) -> Bytes {
        let words: [u64; 8] = cast(x);
        from_fn(|index| words[index / 8].rotate_right(offsets[index].into()) as u8)
    }
}
