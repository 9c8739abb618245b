//! The AVX2 decode kernel (GEMV) for float weights. A sum takes one register, so up to six rows share a pass.

use std::arch::x86_64::*;

use bytemuck::{bytes_of, cast};

use super::S;
use crate::{
    Format, Phase,
    cpu::{
        GROUP, MatmulKernel,
        isa::IsaFeatures,
        matmul::float_stream::{FloatGroup, SumVectors, encoding_of, multiply},
        simd::{Line, opaque},
        unpack::{FloatFormat, read, with_format},
    },
};

pub(crate) static KERNEL: MatmulKernel = MatmulKernel {
    name: "avx2-float-stream",
    features: &[IsaFeatures::Avx2, IsaFeatures::Avx2Vnni],
    phases: &[Phase::Decode],
    encoding: encoding_of,
    multiply: |products, out, panel| {
        let s = products[0].input.isa.avx2();
        with_format!([F32 F16 BF16] products[0].weight.format(), F => multiply::<_, _, F>(s, s, products, out, panel))
    },
};

/// A shuffle takes one instruction, where widening and shifting take two.
const TO_UPPER_HALVES: [[i16; 2]; 8] =
    [[-1, 0x100], [-1, 0x302], [-1, 0x504], [-1, 0x706], [-1, 0x908], [-1, 0xb0a], [-1, 0xd0c], [-1, 0xf0e]];

impl SumVectors for S {
    type Vector = __m256;
    const PER_GROUP: usize = GROUP / 8;
    const IN_REGISTERS: usize = 16;
    const AHEAD_BYTES: usize = 1024;

    #[inline(always)]
    fn zeros(self) -> __m256 {
        cast([0f32; 8])
    }

    #[inline(always)]
    fn weights<F: FloatFormat>(self, group: &[u8], index: usize) -> __m256 {
        let offset = index * F::VECTOR_BYTES / 2;
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match F::FORMAT {
                Format::F32 => read(group, offset),
                Format::F16 => _mm256_cvtph_ps(read(group, offset)),
                _ => {
                    let twice = opaque(_mm256_broadcastsi128_si256(read(group, offset)));
                    cast(_mm256_shuffle_epi8(twice, cast(TO_UPPER_HALVES)))
                }
            }
        }
    }

    /// One load serves all the runs.
    #[inline(always)]
    fn activations(self, group: &FloatGroup, index: usize) -> __m256 {
        // SAFETY: `self` proves that the processor has the instructions.
        cast(unsafe { opaque(read(bytes_of(group), index * size_of::<__m256>())) })
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe { _mm256_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn to_line(self, sum: __m256) -> Line {
        cast([sum, SumVectors::zeros(self)])
    }
}
