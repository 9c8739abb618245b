//! The instructions that a warp's lanes carry out together, as the PTX ISA defines them.

use std::array::from_fn;

use half::{bf16, f16};

use super::abi::{Lane, Stop};

pub const WARP: usize = 32;

/// Turns the operands that all lanes have left into their results.
pub fn execute(instruction: Stop, lanes: &mut [Lane; WARP]) {
    let halves = |word: u32| [word as u16, (word >> 16) as u16];
    let add_floats = |sum, product: f32| (f32::from_bits(sum) + product).to_bits();
    match instruction {
        Stop::Shuffle => {
            for lane in 0..WARP {
                lanes[lane].results[0] = lanes[lanes[lane].operands[1] as usize % WARP].operands[0];
            }
        }
        Stop::MmaS8 => {
            mma(lanes, |word| word.to_le_bytes().map(|byte| i32::from(byte as i8)), u32::wrapping_add_signed)
        }
        Stop::MmaF16 => mma(lanes, |word| halves(word).map(|bits| f16::from_bits(bits).to_f32_const()), add_floats),
        Stop::MmaBf16 => mma(lanes, |word| halves(word).map(|bits| bf16::from_bits(bits).to_f32()), add_floats),
        // `ldmatrix.x4`: lanes `8 * i` to `8 * i + 7` name the rows of matrix `i`, and four lanes share each row.
        Stop::LoadMatrices => {
            let rows = lanes.each_ref().map(|lane| lane.results);
            for (index, lane) in lanes.iter_mut().enumerate() {
                lane.results = from_fn(|matrix| rows[8 * matrix + index / 4][index % 4]);
            }
        }
        Stop::SyncBlock | Stop::Exit | Stop::Fault => {}
    }
}

/// `D = A * B + C` with `N` elements in a register: `m16n8k16` for bytes, and `m16n8k8` for 16-bit floats.
///
/// The ISA's "Matrix Fragments" sections place element `i` of a lane, with `groupID = lane / 4` and
/// `threadID_in_group = lane % 4`, at these rows and columns:
///
/// | | Row | Column |
/// | --- | --- | --- |
/// | A | `groupID`, plus 8 if `i >= N` | `threadID_in_group * N + i % N` |
/// | B | `threadID_in_group * N + i` | `groupID` |
/// | C, D | `groupID`, plus 8 if `i >= 2` | `threadID_in_group * 2 + i % 2` |
fn mma<T, const N: usize>(lanes: &mut [Lane; WARP], unpack: impl Fn(u32) -> [T; N], add: impl Fn(u32, T) -> u32)
where
    T: Copy + std::ops::Mul<Output = T> + std::iter::Sum,
{
    let along_k = |group: usize, register: usize| -> [[T; N]; 4] {
        from_fn(|in_group| unpack(lanes[4 * group + in_group].operands[register]))
    };
    let rows_of_a: [_; 16] = from_fn(|row| along_k(row % 8, row / 8));
    let columns_of_b: [_; 8] = from_fn(|column| along_k(column, 2));
    for (index, lane) in lanes.iter_mut().enumerate() {
        for (i, sum) in lane.results.iter_mut().enumerate() {
            let row = rows_of_a[index / 4 + 8 * (i / 2)].as_flattened();
            let column = columns_of_b[index % 4 * 2 + i % 2].as_flattened();
            *sum = add(*sum, row.iter().zip(column).map(|(&a, &b)| a * b).sum());
        }
    }
}
