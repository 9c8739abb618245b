//! The `#[target_feature]` functions into which a generic kernel is inlined, one for each instruction set.
//!
//! Each kernel has its own, so that a profile shows it by name.

/// One kernel's entry points: a function for each instruction set, compiled with its features.
///
/// # Safety
/// The processor must have the instruction set that a function is named after.
#[allow(dead_code, reason = "each architecture uses its own")]
pub(crate) trait EntryPoints {
    fn plain<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn neon<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn avx2<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn avx2_vnni<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn avx512<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn avx512_bf16<R>(kernel: impl FnOnce() -> R) -> R;
    unsafe fn avx512_vbmi<R>(kernel: impl FnOnce() -> R) -> R;
}

/// Evaluates `$body` in a function compiled for the instruction set of the token `$s`.
macro_rules! compiled_for {
    ($s:ident, $body:expr) => {{
        $crate::cpu::simd::compiled_for!(@entries On,
            neon on "aarch64" with "dotprod";
            avx2 on "x86_64" with "avx2,fma,f16c,bmi2";
            avx2_vnni on "x86_64" with "avx2,fma,f16c,bmi2,avxvnni";
            avx512 on "x86_64" with "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2";
            avx512_bf16 on "x86_64" with "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2,avx512bf16";
            avx512_vbmi on "x86_64" with "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2,avx512vbmi";
        );
        $crate::cpu::simd::Simd::enter::<On, _>(
            $s,
            #[inline(always)]
            || $body,
        )
    }};
    (@entries $type:ident, $($name:ident on $architecture:literal with $features:literal;)*) => {
        struct $type;

        #[allow(unsafe_code)]
        impl $crate::cpu::simd::EntryPoints for $type {
            #[inline(never)]
            fn plain<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }

            $(
                #[inline(never)]
                #[cfg_attr(target_arch = $architecture, target_feature(enable = $features))]
                unsafe fn $name<R>(kernel: impl FnOnce() -> R) -> R {
                    // This aligns the stack, or else spilled vectors may straddle cache lines.
                    std::hint::black_box(&mut std::mem::MaybeUninit::<$crate::cpu::simd::Line>::uninit());
                    kernel()
                }
            )*
        }
    };
}
pub(crate) use compiled_for;
