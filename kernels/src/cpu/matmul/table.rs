//! The table of matrix kernels, from which one is chosen by instruction set, format and phase.

use std::{array::from_fn, sync::LazyLock};

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::{
    encoding::InputEncoding, float_stream, fp8_stream, gemm, gemv, multiply::StripProduct, nibble_tables, row_scaled,
    vbmi,
};
use crate::{
    Format, Phase,
    cpu::{Isa, Panel, Strip, isa::IsaFeatures},
};

/// One matmul kernel, with the instruction sets, phases and formats that it takes.
pub struct MatmulKernel {
    /// What benchmarks and tests call it.
    pub name: &'static str,
    pub(crate) features: &'static [IsaFeatures],
    pub(crate) phases: &'static [Phase],
    /// The form in which it reads the activations for a format, or `None` if it does not take that format.
    pub(crate) encoding: fn(Format) -> Option<InputEncoding>,
    /// Multiplies by one strip, or by two of one format and height.
    pub(crate) multiply: fn(&[StripProduct<'_>], &mut [&mut [Strip]], &mut Panel),
}

/// All kernels, the fastest first.
static KERNELS: &[&MatmulKernel] = &[
    &vbmi::stream::KERNEL,
    &vbmi::panel::KERNEL,
    #[cfg(target_arch = "x86_64")]
    &avx2::K_BLOCKS,
    #[cfg(target_arch = "x86_64")]
    &avx2::words::KERNEL,
    #[cfg(target_arch = "x86_64")]
    &avx2::float_stream::KERNEL,
    &gemm::floats::BF16_KERNEL,
    &nibble_tables::KERNEL,
    &row_scaled::STREAM_KERNEL,
    &row_scaled::PANEL_KERNEL,
    &gemv::KERNEL,
    &float_stream::KERNEL,
    &fp8_stream::KERNEL,
    &gemm::groups::KERNEL,
    &gemm::floats::KERNEL,
];

/// A kernel, and the encoding that it wants for one format.
pub(crate) type KernelChoice = (&'static MatmulKernel, InputEncoding);

const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];

/// The choice for each instruction set, format and phase, made at first use.
static KERNEL_CHOICES: LazyLock<[[[KernelChoice; 2]; Format::ALL.len()]; IsaFeatures::ALL.len()]> =
    LazyLock::new(|| {
        IsaFeatures::ALL
            .map(|features| from_fn(|format| PHASES.map(|phase| search(features, Format::ALL[format], phase))))
    });

fn search(features: IsaFeatures, format: Format, phase: Phase) -> KernelChoice {
    for &kernel in KERNELS {
        let runs_here = kernel.features.contains(&features) && kernel.phases.contains(&phase);
        if runs_here && let Some(encoding) = (kernel.encoding)(format) {
            return (kernel, encoding);
        }
    }
    unreachable!("the general kernels take every format")
}

#[inline]
pub(crate) fn choose(features: IsaFeatures, format: Format, phase: Phase) -> KernelChoice {
    KERNEL_CHOICES[features as usize][format as usize][usize::from(phase == Phase::Decode)]
}

impl MatmulKernel {
    /// The one that multiplies weights of `format` on `isa`.
    pub fn of(isa: Isa, format: Format, phase: Phase) -> &'static MatmulKernel {
        choose(isa.features(), format, phase).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_is_chosen_for_something() {
        let chosen: Vec<_> =
            KERNEL_CHOICES.as_flattened().as_flattened().iter().map(|(kernel, _)| kernel.name).collect();
        for kernel in KERNELS {
            assert!(chosen.contains(&kernel.name), "{} is never chosen", kernel.name);
        }
    }
}
