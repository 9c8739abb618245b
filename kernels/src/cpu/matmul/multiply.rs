//! The entry point of matrix multiplication, which takes a strip of 32 rows of weights at a time.

use std::ops::Range;

use crate::{
    Format, Weight,
    cpu::{
        Activations, GROUP, MatmulKernel,
        simd::{LANES, Line},
        unpack::FloatFormat,
    },
};

/// Weight rows in a strip. A strip's outputs are one group of the next product's input.
pub const STRIP_ROWS: usize = GROUP;

/// The outputs of one strip of weights, for one row of activations.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Strip(pub [f32; STRIP_ROWS]);

impl Strip {
    /// Writes its first values, times `scale`.
    #[inline]
    pub fn store(&self, scale: f32, out: &mut [f32]) {
        match out.as_mut_array::<STRIP_ROWS>() {
            // A fixed length needs no loop.
            Some(out) => {
                for index in 0..STRIP_ROWS {
                    out[index] = scale * self.0[index];
                }
            }
            None => out.iter_mut().zip(self.0).for_each(|(out, value)| *out = scale * value),
        }
    }

    #[inline(always)]
    pub(crate) fn vectors(&mut self) -> &mut [[f32; LANES]] {
        self.0.as_chunks_mut().0
    }
}

/// One thread's scratch memory for packed weights, which stays in its first-level cache.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Panel(pub(crate) [Line; 512]);

/// A kernel's operands: one strip of weights, and the rows of activations to multiply it by.
#[derive(Clone, Copy)]
pub(crate) struct StripProduct<'a> {
    pub weight: &'a Weight<'a>,
    /// The strip's first row of `weight`.
    pub first: usize,
    height: usize,
    /// The start of the weights that the next call has in this strip's place, for prefetching.
    next: *const u8,
    pub input: &'a Activations<'a>,
    pub rows: &'a [u32],
}

impl<'a> StripProduct<'a> {
    #[inline(always)]
    fn new(
        weight: &'a Weight<'a>,
        outputs: Range<usize>,
        next: Option<&[u8]>,
        input: &'a Activations<'a>,
        rows: &'a [u32],
    ) -> Self {
        assert!(weight.columns() == input.columns);
        assert!(outputs.end <= weight.rows() && (1..=STRIP_ROWS).contains(&outputs.len()));
        let next = next.unwrap_or(&weight.bytes()[outputs.end * weight.row_bytes()..]).as_ptr();
        StripProduct { weight, first: outputs.start, height: outputs.len(), next, input, rows }
    }

    /// Where reading goes on after the strip's first `rows`.
    #[inline(always)]
    pub fn after(&self, rows: usize) -> *const u8 {
        if rows < self.height { self.bytes_from(rows).as_ptr() } else { self.next }
    }

    #[inline(always)]
    pub fn height(&self) -> usize {
        self.height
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

/// A strip of a weight matrix, and the buffer for its outputs.
pub struct WeightStrip<'a> {
    /// The matrix.
    pub weight: Weight<'a>,
    /// Its rows in the strip: [`STRIP_ROWS`] at most.
    pub outputs: Range<usize>,
    /// The weights that the next call will have in this strip's place, unless they follow it. A kernel may fetch them.
    pub next: Option<&'a [u8]>,
    /// One for each row of activations. Values past the strip's height mean nothing.
    pub out: &'a mut [Strip],
}

/// Multiplies the `rows` of `input` by each of the `strips`.
///
/// A row's result may depend on its phase and the instruction set, but never on the other rows or strips.
/// A few rows are fastest with two strips, each of which continues where the last call's ended.
///
/// # Panics
/// If the shapes differ, or `input` was not laid out for a strip's format.
pub fn multiply<'a>(
    strips: impl IntoIterator<Item = WeightStrip<'a>>,
    input: &Activations<'_>,
    rows: &[u32],
    panel: &mut Panel,
) {
    let mut strips = strips.into_iter();
    while !rows.is_empty()
        && let Some(WeightStrip { ref weight, outputs, next, out }) = strips.next()
    {
        let product = StripProduct::new(weight, outputs, next, input, rows);
        let Some(WeightStrip { ref weight, outputs, next, out: other_out }) = strips.next() else {
            return multiply_alike(&[product], &mut [out], panel);
        };
        let other = StripProduct::new(weight, outputs, next, input, rows);
        let kind =
            |product: &StripProduct<'_>| (product.weight.format(), product.height(), product.weight.scale_tile());
        if kind(&product) == kind(&other) {
            multiply_alike(&[product, other], &mut [out, other_out], panel);
        } else {
            multiply_alike(&[product], &mut [out], panel);
            multiply_alike(&[other], &mut [other_out], panel);
        }
    }
}

/// Multiplies one strip, or two of one format and height.
fn multiply_alike(products: &[StripProduct<'_>], out: &mut [&mut [Strip]], panel: &mut Panel) {
    let (input, format) = (products[0].input, products[0].weight.format());
    assert!(out.iter().all(|strips| strips.len() == products[0].rows.len()));
    (MatmulKernel::of(input.isa, format, input.phase).multiply)(products, out, panel);
    for (product, out) in products.iter().zip(out) {
        product.scale_rows(out);
    }
}
