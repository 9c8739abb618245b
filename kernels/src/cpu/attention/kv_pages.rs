//! The CPU's layout of the KV cache.
//!
//! A page holds, for each head, a plane of keys and a plane of values. Keys are stored as
//! `[dimension][position]` and values as `[position][dimension]`, so that both of attention's
//! products run down the rows of a plane with no sums across lanes. In `q8` the scales follow the
//! codes of each plane, as `[group][position]`. Latents, and the entries of sparse attention, are
//! stored once, as a plane of values.

use std::marker::PhantomData;

use super::Query;
use crate::{
    KvFormat, KvShape, PAGE_TOKENS,
    cpu::{
        GROUP, Isa,
        float_tile::RightOperand,
        isa::{compiled_for, with_simd},
        matmul::encoding::quantize,
        simd::{LANES, LINE_BYTES, Line, Simd},
    },
};

const _: () = assert!(GROUP == KvFormat::Q8_GROUP);

/// One attention block's paged KV cache in a borrowed buffer, which several threads fill and then read.
pub struct KvPages<'a> {
    shape: KvShape,
    pages: usize,
    start: *mut u8,
    buffer: PhantomData<&'a mut [u8]>,
}

// SAFETY: the only shared method that writes is unsafe, and leaves it to its caller to keep threads apart.
unsafe impl Sync for KvPages<'_> {}

impl<'a> KvPages<'a> {
    /// Views whole pages, which must be zero at first.
    ///
    /// # Panics
    /// If `buffer` does not start on a cache line, or the kernels do not take `shape`.
    pub fn new(shape: KvShape, buffer: &'a mut [u8]) -> Self {
        // Within these bounds, the size of a page cannot overflow.
        let is_bounded = shape.head_dim.max(shape.value_dim) <= Query::MAX_DIM && shape.heads <= u32::MAX as usize;
        assert!(is_bounded, "the cache's shape is too large");
        assert!(buffer.as_ptr().cast::<Line>().is_aligned());
        KvPages { shape, pages: buffer.len() / shape.page_bytes(), start: buffer.as_mut_ptr(), buffer: PhantomData }
    }

    /// The shape that it was made with.
    pub fn shape(&self) -> KvShape {
        self.shape
    }

    /// The start of a head's first plane in a page.
    #[inline(always)]
    pub(crate) fn planes(&self, page: u32, head: usize) -> *mut u8 {
        assert!((page as usize) < self.pages && head < self.shape.heads);
        self.start.wrapping_add((page as usize * self.shape.heads + head) * self.shape.head_bytes())
    }

    /// One head of the entry that ends at `position`, which lies in `page`.
    ///
    /// # Panics
    /// If the cache holds keys and values.
    pub fn entry(&self, page: u32, position: usize, head: usize) -> KvEntry<'_> {
        assert!(self.shape.value_dim == 0, "the keys of this cache are transposed");
        let element_bytes = match self.shape.format {
            KvFormat::F32 => 4,
            KvFormat::F16 => 2,
            KvFormat::Q8 => 1,
        };
        let plane = self.planes(page, head).cast_const();
        let dim = self.shape.padded_dim();
        let (slot, slots) = (self.shape.slot(position), self.shape.slots());
        let start = plane.wrapping_add(slot * dim * element_bytes);
        let scales = plane.wrapping_add(slots * dim).cast::<f32>().wrapping_add(slot);
        KvEntry { start, scales, scale_stride: slots, element_bytes, dim, cache: PhantomData }
    }

    /// Stores one head's key and value, or its latent, for `position`, which lies in `page`.
    ///
    /// # Safety
    /// Meanwhile no other thread may store to this position of this head, or attend to the page.
    pub unsafe fn store(&self, isa: Isa, page: u32, position: usize, head: usize, vectors: &[&[f32]]) {
        let planes = &[self.shape, self.shape.values()][..if self.shape.value_dim > 0 { 2 } else { 1 }];
        assert!(vectors.iter().map(|vector| vector.len()).eq(planes.iter().map(|plane| plane.head_dim)));
        let (start, slot) = (self.planes(page, head), self.shape.slot(position));
        let slots = self.shape.slots();
        with_simd!(floats isa, s => compiled_for!(s, {
            for (index, vector) in vectors.iter().enumerate() {
                let plane = start.wrapping_add(index * self.shape.plane_bytes());
                let dims = planes[index].padded_dim();
                let (first, stride) = if index + 1 == vectors.len() { (slot * dims, 1) } else { (slot, slots) };
                for (group, values) in vector.chunks(GROUP).enumerate() {
                    let mut padded = [0.0; GROUP];
                    padded[..values.len()].copy_from_slice(values);
                    let to = StridedCells { plane, first: first + group * GROUP * stride, stride, count: values.len() };
                    // SAFETY: these are this position's places in the plane, which the caller keeps to this thread.
                    unsafe {
                        match self.shape.format {
                            KvFormat::F32 => to.write(&padded),
                            KvFormat::F16 => to.write(to_f16(s, padded).as_flattened()),
                            KvFormat::Q8 => {
                                let (scale, codes) = quantize(s, &padded);
                                // No code can stand for NaN, which must reach the logits.
                                let scale = if padded.iter().all(|value| value.is_finite()) { scale } else { f32::NAN };
                                to.write(codes.as_flattened());
                                plane.add(dims * slots).cast::<f32>().add(group * slots + slot).write(scale);
                            }
                        }
                    }
                }
            }
        }))
    }
}

/// A pointer to one cached vector: one head of one entry, with its scales.
#[derive(Clone, Copy)]
pub struct KvEntry<'a> {
    pub(super) start: *const u8,
    /// In `q8`, the scale of its first group, and the distance to the next.
    pub(super) scales: *const f32,
    pub(super) scale_stride: usize,
    pub(super) element_bytes: usize,
    /// Its values, with their padding.
    pub(super) dim: usize,
    cache: PhantomData<&'a [u8]>,
}

/// Rounds to f16. A value that is too large becomes NaN, which reaches the logits; an infinite key might not.
#[inline(always)]
fn to_f16<S: Simd>(s: S, mut values: [f32; GROUP]) -> [[u16; LANES]; 2] {
    let limit = half::f16::MAX.to_f32_const();
    for value in &mut values {
        *value = if value.abs() > limit { f32::NAN } else { *value };
    }
    let [low, high] = bytemuck::cast(values);
    [s.narrow_f16(s.floats(low)), s.narrow_f16(s.floats(high))]
}

/// Evenly spaced elements of a plane.
struct StridedCells {
    plane: *mut u8,
    first: usize,
    stride: usize,
    count: usize,
}

impl StridedCells {
    /// # Safety
    /// The elements must lie in the plane, and be this thread's alone.
    #[inline(always)]
    unsafe fn write<T: Copy>(&self, values: &[T]) {
        for (index, &value) in values[..self.count].iter().enumerate() {
            // SAFETY: the caller vouches for the element.
            unsafe { self.plane.cast::<T>().add(self.first + index * self.stride).write(value) };
        }
    }
}

/// One head's keys or values in a page, as a product's right operand. An element has 4, 2 or 1 `BYTES`.
#[derive(Clone, Copy)]
pub(crate) struct KvPlane<const BYTES: usize, const KEYS: bool> {
    pub start: *const u8,
    /// Two runs of the next page, each half a plane long, to fetch meanwhile. A core reads two faster than one.
    pub ahead: [*const u8; 2],
    pub padded_dim: usize,
}

impl<const BYTES: usize, const KEYS: bool> RightOperand for KvPlane<BYTES, KEYS> {
    #[inline(always)]
    fn fetch_ahead<S: Simd>(self, s: S, done: usize, count: usize) {
        for line in 0..(BYTES * LANES / 2 * count).div_ceil(LINE_BYTES) {
            for run in self.ahead {
                s.prefetch(run.wrapping_add(BYTES * LANES / 2 * done + line * LINE_BYTES));
            }
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        let offset = BYTES * (row * if KEYS { PAGE_TOKENS } else { self.padded_dim } + vector * LANES);
        // SAFETY: the caller stays within the plane, whose elements and scales are aligned.
        unsafe {
            let values = self.start.add(offset);
            match BYTES {
                4 => s.floats(*values.cast()),
                2 => s.widen_f16(*values.cast()),
                _ => {
                    let scales = self.start.add(self.padded_dim * PAGE_TOKENS).cast::<f32>();
                    let scales = if KEYS {
                        s.floats(*scales.add(row / GROUP * PAGE_TOKENS + vector * LANES).cast())
                    } else {
                        s.splat(*scales.add(vector * LANES / GROUP * PAGE_TOKENS + row))
                    };
                    s.mul(s.widen_i8(*values.cast()), scales)
                }
            }
        }
    }
}
