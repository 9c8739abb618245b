//! Computes C = A x B in the NPU's native tiled layouts.

use std::array;

use crate::abi::{INT4_TO_INT16, INT8_TO_INT32, MatmulIoAttr, MatmulShape, MatmulTensorAttr};

/// How many columns of B share one pass over a row of A.
const TILE_COLUMNS: usize = 8;

/// The tiled layout of A, B and C for one shape and one element type.
#[derive(Clone, Copy)]
pub struct MatmulLayout {
    pub shape: MatmulShape,
    /// The bits of each element of A and B. An element of C has four times as many.
    bits: usize,
    m: usize,
    k: usize,
    n: usize,
}

impl MatmulLayout {
    pub fn new(kind: i32, shape: MatmulShape) -> Result<MatmulLayout, String> {
        let bits = match kind {
            INT4_TO_INT16 => 4,
            INT8_TO_INT32 => 8,
            _ => return Err(format!("matmul type {kind} is unsupported on this platform, or not modelled")),
        };
        let [m, k, n] = [shape.m, shape.k, shape.n].map(|side| side.max(0) as usize);
        let layout = MatmulLayout { shape, bits, m, k, n };
        let whole_tiles = k % 32 == 0 && n > 0 && n % layout.tiles()[1] == 0;
        if !whole_tiles || !(1..=512).contains(&m) || !(1..=8192).contains(&k) {
            return Err(format!("{shape:?} is not whole tiles, or is larger than is known to work"));
        }
        Ok(layout)
    }

    /// The last dimension of A, the third of B and the last of C.
    fn tiles(&self) -> [usize; 3] {
        if self.bits == 4 { [32, 64, 8] } else { [16, 32, 4] }
    }

    pub fn attributes(&self) -> MatmulIoAttr {
        let (MatmulLayout { bits, m, k, n, .. }, [a_tile, b_tile, c_tile]) = (*self, self.tiles());
        let attribute = |name: u8, dims: &[usize], bits: usize| {
            let kind = [(4, 10), (8, 2), (16, 4), (32, 6)].iter().find(|kind| kind.0 == bits).map_or(0, |kind| kind.1);
            let size = (dims.iter().product::<usize>() * bits / 8) as u32;
            let mut attribute = MatmulTensorAttr { n_dims: dims.len() as u32, size, kind, ..MatmulTensorAttr::ZERO };
            attribute.name[0] = name;
            attribute.dims.iter_mut().zip(dims).for_each(|(dim, &side)| *dim = side as u32);
            attribute
        };
        [
            attribute(b'A', &[k / a_tile, m, a_tile], bits),
            attribute(b'B', &[n / b_tile, k / 32, b_tile, 32], bits),
            attribute(b'C', &[n / c_tile, m, c_tile], 4 * bits),
        ]
    }

    /// The bytes of C, and how many of its elements saturated.
    pub fn compute(&self, a: &[u8], b: &[u8]) -> (Vec<u8>, usize) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn with_avx2(layout: &MatmulLayout, a: &[u8], b: &[u8]) -> (Vec<u8>, usize) {
                layout.compute_portably(a, b)
            }
            // SAFETY: the processor has AVX2.
            return unsafe { with_avx2(self, a, b) };
        }
        self.compute_portably(a, b)
    }

    #[inline(always)]
    fn compute_portably(&self, a: &[u8], b: &[u8]) -> (Vec<u8>, usize) {
        let (MatmulLayout { bits, m, k, n, .. }, [a_tile, b_tile, c_tile]) = (*self, self.tiles());
        let mut rows = vec![0; m * k];
        for (row, values) in rows.chunks_mut(k).enumerate() {
            for (group, values) in values.chunks_mut(a_tile).enumerate() {
                self.unpack(a, (group * m + row) * a_tile, values);
            }
        }
        let (mut c, mut saturated) = (vec![0; m * n * bits / 2], 0);
        let mut columns = vec![0; TILE_COLUMNS * k];
        for first in (0..n).step_by(TILE_COLUMNS) {
            for (column, values) in (first..).zip(columns.chunks_mut(k)) {
                for (group, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    self.unpack(b, (((column / b_tile) * (k / 32) + group) * b_tile + column % b_tile) * 32, values);
                }
            }
            for (row, values) in rows.chunks(k).enumerate() {
                for (column, sum) in (first..).zip(dots(values, &columns)) {
                    let index = ((column / c_tile) * m + row) * c_tile + column % c_tile;
                    if bits == 8 {
                        c[4 * index..][..4].copy_from_slice(&sum.to_le_bytes());
                    } else {
                        let narrow = sum.clamp(i16::MIN.into(), i16::MAX.into());
                        saturated += usize::from(narrow != sum);
                        c[2 * index..][..2].copy_from_slice(&(narrow as i16).to_le_bytes());
                    }
                }
            }
        }
        (c, saturated)
    }

    /// The elements from `index` on. An even index is a low nibble.
    #[inline(always)]
    fn unpack(&self, bytes: &[u8], index: usize, out: &mut [i16]) {
        if self.bits == 8 {
            let bytes = &bytes[index..][..out.len()];
            return out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = (byte as i8).into());
        }
        let bytes = &bytes[index / 2..][..out.len() / 2];
        for (pair, &byte) in out.as_chunks_mut().0.iter_mut().zip(bytes) {
            *pair = [((byte << 4) as i8 >> 4).into(), (byte as i8 >> 4).into()];
        }
    }
}

#[inline(always)]
fn dots(row: &[i16], columns: &[i16]) -> [i32; TILE_COLUMNS] {
    let columns: [&[i16]; TILE_COLUMNS] = array::from_fn(|column| &columns[column * row.len()..][..row.len()]);
    let mut sums = [0i32; TILE_COLUMNS];
    for (index, &value) in row.iter().enumerate() {
        for (sum, column) in sums.iter_mut().zip(columns) {
            // SAFETY: each column was cut to the row's length. A check here would stop the loop from being vectorized.
            *sum = sum.wrapping_add(i32::from(value) * i32::from(unsafe { *column.get_unchecked(index) }));
        }
    }
    sums
}
