//! Matrix products, a strip of weight rows at a time.

use super::{
    Activations, GROUP, float_gemm, gemv, integer_gemm,
    isa::with_simd,
    row_scaled,
    simd::{LANES, Line, Simd},
    tables,
    unpack::{FloatFormat, IntegerFormat, with_format},
};
use crate::{Format, Phase, Weight};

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
    pub weight: &'a Weight<'a>,
    /// The strip's first row of `weight`.
    pub first: usize,
    pub input: &'a Activations<'a>,
    pub rows: &'a [u32],
}

impl<'a> Product<'a> {
    #[inline(always)]
    fn new(weight: &'a Weight<'a>, first: usize, input: &'a Activations<'a>, rows: &'a [u32], out: &[Strip]) -> Self {
        assert!(weight.columns() == input.columns && first < weight.rows() && rows.len() == out.len());
        Product { weight, first, input, rows }
    }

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

    /// The columns that share a scale, if a row has several. Kernels apply those, and only those.
    #[inline(always)]
    pub fn tile_columns<F: FloatFormat>(&self) -> Option<usize> {
        let columns = self.weight.scale_tile().filter(|_| F::FORMAT == Format::F8_E4M3)?[1];
        (columns < self.weight.columns()).then_some(columns)
    }

    /// The scales that kernels apply along one of the strip's rows.
    #[inline(always)]
    pub fn tile_scales<F: FloatFormat>(&self, row: usize) -> &'a [[u8; 4]] {
        match self.tile_columns::<F>() {
            Some(_) => self.weight.row_scales((self.first + row).min(self.weight.rows() - 1)),
            None => const { &[1f32.to_le_bytes()] },
        }
    }

    /// Applies the scales of tiles that are as wide as the matrix.
    #[inline]
    fn scale_rows(&self, out: &mut [Strip]) {
        if self.weight.scale_tile().is_some_and(|[_, columns]| columns == self.weight.columns()) {
            for row in 0..self.height() {
                let scale = self.weight.tile_scale(self.first + row, 0);
                out.iter_mut().for_each(|strip| strip.0[row] *= scale);
            }
        }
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

/// A strip of a matrix, and room for its products.
pub struct StripOf<'a> {
    /// The matrix.
    pub weight: Weight<'a>,
    /// The strip's first row.
    pub first: usize,
    /// One for each row of activations. Outputs past the matrix's last row mean nothing.
    pub out: &'a mut [Strip],
}

/// Multiplies the `rows` of `input` by each of the `strips`.
///
/// A row's result depends on its phase and the instruction set, never on the other rows or strips.
/// Generated rows are fastest with two strips, each of which continues where the last call's ended.
///
/// # Panics
/// If the shapes differ, or `input` was not laid out for a strip's format.
pub fn multiply<'a>(
    strips: impl IntoIterator<Item = StripOf<'a>>,
    input: &Activations<'_>,
    rows: &[u32],
    panel: &mut Panel,
) {
    let mut strips = strips.into_iter();
    while !rows.is_empty()
        && let Some(StripOf { ref weight, first, out }) = strips.next()
    {
        let product = Product::new(weight, first, input, rows, out);
        let Some(StripOf { ref weight, first, out: other_out }) = strips.next() else {
            return multiply_alone(product, out, panel);
        };
        let other = Product::new(weight, first, input, rows, other_out);
        let kind = |product: &Product<'_>| (product.weight.format(), product.height(), product.weight.scale_tile());
        if input.phase == Phase::Decode && kind(&product) == kind(&other) {
            multiply_generated(&[product, other], &mut [out, other_out], panel);
            product.scale_rows(out);
            other.scale_rows(other_out);
        } else {
            multiply_alone(product, out, panel);
            multiply_alone(other, other_out, panel);
        }
    }
}

fn multiply_alone(product: Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    match product.input.phase {
        Phase::Prefill => multiply_prompt(&product, out, panel),
        Phase::Decode => multiply_generated(&[product], &mut [out], panel),
    }
    product.scale_rows(out);
}

fn multiply_generated(products: &[Product<'_>], out: &mut [&mut [Strip]], panel: &mut Panel) {
    let isa = products[0].input.isa;
    with_format!(products[0].weight.format(), F => {
        integer: with_simd!(integers isa, s => match const { F::FORMAT } {
            Format::Q1_0 | Format::Q2_0 => products.iter().zip(out).for_each(|(product, out)| tables::generated(s, product, out, panel)),
            _ => gemv::integers::<_, F>(s, products, out, panel),
        }),
        float: with_simd!(floats isa, s => gemv::floats::<_, F>(s, products, out, panel)),
        row_scaled: with_simd!(integers isa, s => row_scaled::generated::<_, F>(s, products, out, panel)),
    })
}

fn multiply_prompt(product: &Product<'_>, out: &mut [Strip], panel: &mut Panel) {
    let (isa, format) = (product.input.isa, product.weight.format());
    #[cfg(target_arch = "x86_64")]
    if let (super::isa::Token::Avx512Bf16(s), Format::BF16) = (isa.0, format) {
        return float_gemm::bf16_pairs(s, product, out, panel);
    }
    with_format!(format, F => {
        integer: with_simd!(integers isa, s => integer_gemm::multiply::<_, F>(s, product, out, panel)),
        float: with_simd!(floats isa, s => float_gemm::multiply::<_, F>(s, product, out, panel)),
        row_scaled: with_simd!(integers isa, s => row_scaled::prompt::<_, F>(s, product, out, panel)),
    })
}
