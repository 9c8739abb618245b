//! Tests of every operation against a naive reference implementation.
//!
//! `graphs`, `attention` and `formats` hold the CPU and both GPU interfaces to the same cases.
//! `gpu_kernels` adds what only a GPU's kernels promise, and `translation` checks the shaders without running them.

/// Makes the tests `NAME::cpu`, `NAME::cuda` and `NAME::wgpu`. A function skips with `None`.
macro_rules! on_every_backend {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use offload_backends::gpu::Api;

            use super::TestBackend;

            #[test]
            fn cpu() {
                super::$name(TestBackend::Cpu).unwrap();
            }

            #[test]
            fn cuda() {
                super::$name(TestBackend::Gpu(Api::Cuda));
            }

            #[test]
            fn wgpu() {
                super::$name(TestBackend::Gpu(Api::Wgpu));
            }
        }
    )*};
}

mod attention;
pub mod case;
#[allow(unsafe_code)]
pub mod cpu_kernels;
mod formats;
mod gpu_kernels;
mod graphs;
mod kernel_runner;
pub mod naive;
mod ngram;
mod rowwise;
mod shortlist;
mod sparse;
mod states;
mod streams;
mod translation;
