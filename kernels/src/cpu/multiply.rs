//! Matrix products, a strip of weight rows at a time.

use super::{
    Activations, GROUP,
    activations::Encoding,
    float_gemm, gemv, integer_gemm,
    isa::with_simd,
    simd::{LANES, Line, Simd},
    unpack::with_format,
};
use crate::{Phase, Weight};

/// Weight rows in a strip. A strip's outputs are one group of the next product's input.
pub const STRIP_ROWS: usize = GROUP;

/// One row of activations times one strip of weights.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Strip(pub [f32; STRIP_ROWS]);

impl Strip {
    #[inline(always)]
    pub(crate) fn vectors(&mut self) -> &mut [[f32; LANES]] {
        self.0.as_chunks_mut().0
    }
}

/// One thread's room for unpacked weights, which stays in its first-level cache.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Panel(pub(crate) [Line; 512]);

/// One call's operands.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub weight: Weight<'a>,
    /// The strip's first row of `weight`.
    pub first: usize,
    pub input: &'a Activations<'a>,
    pub rows: &'a [u32],
}

impl<'a> Product<'a> {
    /// Rows of the strip that the matrix has.
    #[inline(always)]
    pub fn height(&self) -> usize {
        STRIP_ROWS.min(self.weight.rows() - self.first)
    }

    /// The matrix from one of the strip's rows on. Rows past the end repeat the last.
    #[inline(always)]
    pub fn bytes_from(&self, row: usize) -> &'a [u8] {
        &self.weight.bytes()[(self.first + row).min(self.weight.rows() - 1) * self.weight.row_bytes()..]
    }
}

/// Fetches the weights of the next panel from memory, a little with each tile of this one.
pub(crate) struct Lookahead {
    next: *const u8,
    lines_per_tile: usize,
}

impl Lookahead {
    /// For a panel of the strip's `rows`, which is multiplied in `tiles` tiles.
    #[inline(always)]
    pub fn new(product: &Product<'_>, rows: std::ops::Range<usize>, tiles: usize) -> Self {
        let bytes = rows.len() * product.weight.row_bytes();
        let next = product.bytes_from(rows.start).as_ptr().wrapping_add(bytes);
        Lookahead { next, lines_per_tile: bytes.div_ceil(size_of::<Line>() * tiles) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S) {
        for _ in 0..self.lines_per_tile {
            s.prefetch(self.next);
            self.next = self.next.wrapping_add(size_of::<Line>());
        }
    }
}

/// Multiplies the `rows` of `input` by the strip of `weight` that starts at row `first`.
///
/// A row's result depends on its phase and the instruction set, never on the other rows.
/// Outputs past the matrix's last row mean nothing.
///
/// # Panics
/// If the shapes differ, or `input` was not laid out for this format.
pub fn multiply(
    weight: Weight<'_>,
    first: usize,
    input: &Activations<'_>,
    rows: &[u32],
    out: &mut [Strip],
    panel: &mut Panel,
) {
    assert!(weight.columns() == input.columns && first < weight.rows() && rows.len() == out.len());
    if rows.is_empty() {
        return;
    }
    let (isa, product) = (input.isa, &Product { weight, first, input, rows });
    match input.phase {
        Phase::Decode => with_format!(weight.format(), F => {
            integer: with_simd!(integers isa, s => gemv::integers::<_, F>(s, product, out)),
            float: with_simd!(floats isa, s => gemv::floats::<_, F>(s, product, out)),
        }),
        Phase::Prefill if input.encoding_for(weight.format()) == Encoding::Bf16 => match isa.0 {
            #[cfg(target_arch = "x86_64")]
            super::isa::Token::Avx512Bf16(s) => float_gemm::bf16_pairs(s, product, out, panel),
            _ => float_gemm::bf16_pairs(super::simd::Plain, product, out, panel),
        },
        Phase::Prefill => with_format!(weight.format(), F => {
            integer: with_simd!(integers isa, s => integer_gemm::multiply::<_, F>(s, product, out, panel)),
            float: with_simd!(floats isa, s => float_gemm::multiply::<_, F>(s, product, out, panel)),
        }),
    }
}
