//! The matmul kernels for AVX2, where the generic ones are much slower than they could be.
//!
//! AVX2 has few registers. Without VNNI, bytes multiply into 16-bit sums, which must be widened before they overflow.
//! The fastest way to do that differs from format to format, so these kernels are written in intrinsics.

mod eight_rows;
pub(crate) mod float_stream;
mod k_blocks;
mod k_panel;
mod k_stream;
pub(crate) mod shifted;
pub(crate) mod words;

use super::encoding::InputEncoding;
use crate::{
    Format, Phase,
    cpu::{MatmulKernel, isa::IsaFeatures, simd::Avx2},
};

type S = Avx2<false>;

/// The kernel for K-quants. Its GEMV and GEMM give the same bits, so the number of rows alone chooses between them.
pub(crate) static K_BLOCKS: MatmulKernel = MatmulKernel {
    name: "avx2-k-blocks",
    features: &[IsaFeatures::Avx2],
    phases: &[Phase::Prefill, Phase::Decode],
    encoding: |format| matches!(format, Format::Q4_K | Format::Q5_K | Format::Q6_K).then_some(InputEncoding::Shifted),
    multiply: |products, out, panel| {
        let s = products[0].input.isa.avx2();
        if out[0].len() <= k_stream::MAX_ROWS {
            return k_stream::multiply(s, products, out);
        }
        for (product, out) in products.iter().zip(out) {
            k_panel::multiply(s, product, out, panel);
        }
    },
};
