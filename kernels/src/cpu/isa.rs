//! Detects the processor's instruction sets at run time, and dispatches kernels to one.

use std::{fmt, str::FromStr};

#[cfg(target_arch = "aarch64")]
use super::simd::Neon;
use super::simd::Plain;
#[cfg(target_arch = "x86_64")]
use super::simd::{
    Avx2, Avx512,
    avx512::{BASE, BF16, VBMI},
};

/// The [`Simd`](super::simd::Simd) token of each instruction set. Only detecting the set can make its token.
#[derive(Clone, Copy)]
pub(crate) enum IsaToken {
    Plain(Plain),
    /// Plain Rust that emulates VBMI and BF16, for tests.
    Emulated(Plain),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<BASE>, Option<Avx512<BF16>>, Option<Avx512<VBMI>>),
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) IsaToken);

/// A family of instruction sets by vector width, at which users can cap the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IsaLevel {
    /// Plain Rust.
    Scalar,
    /// 128 bits.
    Neon,
    /// 256 bits.
    Avx2,
    /// 512 bits.
    Avx512,
}

impl FromStr for IsaLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "scalar" => Ok(IsaLevel::Scalar),
            "neon" => Ok(IsaLevel::Neon),
            "avx2" => Ok(IsaLevel::Avx2),
            "avx512" => Ok(IsaLevel::Avx512),
            _ => Err(format!("`{text}` is not an instruction set; use avx512, avx2, neon or scalar")),
        }
    }
}

impl Isa {
    /// Plain Rust, which runs anywhere.
    pub const PLAIN: Isa = Isa(IsaToken::Plain(Plain));
    /// The kernels for AVX-512 with VBMI and BF16 in plain Rust, so that tests can run them anywhere.
    pub const EMULATED: Isa = Isa(IsaToken::Emulated(Plain));

    /// Every instruction set of this processor, the fastest first.
    pub fn available() -> Vec<Isa> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect()
                .map(|base| IsaToken::Avx512(base, Avx512::detect(), Avx512::detect()))
                .filter(|token| !matches!(token, IsaToken::Avx512(_, None, None))),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(|base| IsaToken::Avx512(base, None, None)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaToken::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaToken::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(IsaToken::Neon),
            Some(IsaToken::Plain(Plain)),
        ];
        tokens.into_iter().flatten().map(Isa).collect()
    }

    fn describe(self) -> (IsaLevel, &'static str) {
        match self.0 {
            IsaToken::Plain(_) => (IsaLevel::Scalar, "plain Rust"),
            IsaToken::Emulated(_) => (IsaLevel::Scalar, "plain Rust as if with BF16"),
            #[cfg(target_arch = "aarch64")]
            IsaToken::Neon(_) => (IsaLevel::Neon, "NEON with dot products"),
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx2(_) => (IsaLevel::Avx2, "AVX2"),
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx2Vnni(_) => (IsaLevel::Avx2, "AVX2 with VNNI"),
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx512(_, None, _) => (IsaLevel::Avx512, "AVX-512 with VNNI"),
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx512(_, Some(_), _) => (IsaLevel::Avx512, "AVX-512 with VNNI and BF16"),
        }
    }

    /// Its name for people, such as "AVX2 with VNNI". A processor's profile is kept under this name.
    pub fn name(self) -> &'static str {
        self.describe().1
    }

    /// Its vector width.
    pub fn level(self) -> IsaLevel {
        self.describe().0
    }

    /// Whether it multiplies bf16 values, which is twice as fast as floats.
    pub fn has_bf16(self) -> bool {
        matches!(self.features(), IsaFeatures::Bf16 | IsaFeatures::VbmiAndBf16)
    }

    /// The token for kernels that the table gives to [`IsaFeatures::Avx2`] or [`IsaFeatures::Avx2Vnni`].
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn avx2(self) -> Avx2<false> {
        match self.0 {
            IsaToken::Avx2(token) => token,
            IsaToken::Avx2Vnni(token) => token.without_vnni(),
            _ => unreachable!("{self} was given a kernel for AVX2"),
        }
    }

    pub(crate) fn features(self) -> IsaFeatures {
        match self.0 {
            IsaToken::Emulated(_) => IsaFeatures::VbmiAndBf16,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx2(_) => IsaFeatures::Avx2,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx2Vnni(_) => IsaFeatures::Avx2Vnni,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx512(_, Some(_), None) => IsaFeatures::Bf16,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx512(_, None, Some(_)) => IsaFeatures::Vbmi,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx512(_, Some(_), Some(_)) => IsaFeatures::VbmiAndBf16,
            _ => IsaFeatures::General,
        }
    }
}

/// The features of an instruction set that decide which matmul kernels it gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IsaFeatures {
    /// Nothing: the general kernels suit it.
    General,
    /// AVX2 without VNNI, where bytes multiply into 16-bit sums.
    Avx2,
    Avx2Vnni,
    Bf16,
    Vbmi,
    VbmiAndBf16,
}

impl IsaFeatures {
    pub const ALL: [IsaFeatures; 6] = [
        IsaFeatures::General,
        IsaFeatures::Avx2,
        IsaFeatures::Avx2Vnni,
        IsaFeatures::Bf16,
        IsaFeatures::Vbmi,
        IsaFeatures::VbmiAndBf16,
    ];
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_vbmi = matches!(self.features(), IsaFeatures::Vbmi | IsaFeatures::VbmiAndBf16);
        write!(formatter, "{}{}", self.name(), if has_vbmi { ", and VBMI" } else { "" })
    }
}

impl fmt::Debug for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Evaluates `$body` with `$s` as the instruction set's token. `floats` and `integers` leave out the
/// extensions that such kernels do not use, so that they are compiled fewer times.
macro_rules! with_simd {
    (floats $isa:expr, $s:ident => $body:expr) => {
        $crate::cpu::isa::with_simd!(@match $isa, $s, $s.without_vnni(), $body)
    };
    (integers $isa:expr, $s:ident => $body:expr) => {
        $crate::cpu::isa::with_simd!(@match $isa, $s, $s, $body)
    };
    (@match $isa:expr, $s:ident, $vnni:expr, $body:expr) => {{
        use $crate::cpu::isa::IsaToken;
        #[allow(clippy::redundant_locals)]
        match $isa.0 {
            IsaToken::Plain($s) | IsaToken::Emulated($s) => $body,
            #[cfg(target_arch = "aarch64")]
            IsaToken::Neon($s) => $body,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx2Vnni($s) => { let $s = $vnni; $body }
            #[cfg(target_arch = "x86_64")]
            IsaToken::Avx512($s, ..) => $body,
        }
    }};
}
pub(crate) use with_simd;

/// As [`with_simd`], for an instruction set that has [`Permutes`](super::simd::Permutes).
macro_rules! with_permutes {
    ($isa:expr, $s:ident => $body:expr) => {
        match $isa.0 {
            $crate::cpu::isa::IsaToken::Emulated($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::IsaToken::Avx512(_, _, Some($s)) => $body,
            _ => unreachable!("the table gives these kernels only to processors with VBMI"),
        }
    };
}
pub(crate) use with_permutes;

/// As [`with_simd`], for an instruction set that multiplies bf16 values. Any other evaluates `$otherwise`.
macro_rules! with_bf16 {
    ($isa:expr, $s:ident => $body:expr, else $otherwise:expr) => {
        match $isa.0 {
            $crate::cpu::isa::IsaToken::Emulated($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::IsaToken::Avx512(_, Some($s), _) => $body,
            _ => $otherwise,
        }
    };
}
pub(crate) use with_bf16;

pub(crate) use super::simd::compiled_for;
