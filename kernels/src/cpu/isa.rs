//! Chooses an instruction set at run time.

use std::{fmt, str::FromStr};

#[cfg(target_arch = "aarch64")]
use super::simd::Neon;
use super::simd::Plain;
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512};

#[derive(Clone, Copy)]
pub(crate) enum Token {
    Plain(Plain),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>),
}

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa(pub(crate) Token);

/// A vector width that users can cap the kernels at.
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
    pub const PLAIN: Isa = Isa(Token::Plain(Plain));

    /// Every instruction set of this processor, the fastest first.
    pub fn available() -> Vec<Isa> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Token::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Token::Neon),
            Some(Token::Plain(Plain)),
        ];
        tokens.into_iter().flatten().map(Isa).collect()
    }

    fn describe(self) -> (IsaLevel, &'static str) {
        match self.0 {
            Token::Plain(_) => (IsaLevel::Scalar, "plain Rust"),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => (IsaLevel::Neon, "NEON with dot products"),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => (IsaLevel::Avx2, "AVX2"),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2Vnni(_) => (IsaLevel::Avx2, "AVX2 with VNNI"),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => (IsaLevel::Avx512, "AVX-512 with VNNI"),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16(_) => (IsaLevel::Avx512, "AVX-512 with VNNI and BF16"),
        }
    }

    /// Its vector width.
    pub fn level(self) -> IsaLevel {
        self.describe().0
    }

    pub(crate) fn multipliers(self) -> Multipliers {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => Multipliers::Pairs,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16(_) => Multipliers::QuadsAndBf16,
            _ => Multipliers::Quads,
        }
    }
}

/// What an instruction set multiplies and adds in one step, which decides the best kernel for a format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Multipliers {
    /// Two bytes into a 16-bit word, or two words.
    Pairs,
    /// Four bytes into 32 bits.
    Quads,
    /// Four bytes, or two bf16 values.
    QuadsAndBf16,
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.describe().1)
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
        use $crate::cpu::isa::Token;
        #[allow(clippy::redundant_locals)]
        match $isa.0 {
            Token::Plain($s) => $body,
            #[cfg(target_arch = "aarch64")]
            Token::Neon($s) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2Vnni($s) => { let $s = $vnni; $body }
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16($s) => { let $s = $s.without_bf16(); $body }
        }
    }};
}
pub(crate) use with_simd;

/// Evaluates `$body` in a function compiled for the instruction set of the token `$s`.
macro_rules! compiled_for {
    ($s:ident, $body:expr) => {
        $crate::cpu::simd::Simd::enter(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use compiled_for;
