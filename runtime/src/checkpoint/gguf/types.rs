//! GGUF's tensor type numbers, including those that forks of llama.cpp have added or reused.

use std::cmp::Ordering;

use offload_kernels::Format;

/// Type 42 as Bonsai's makers and OxiBonsai write it: Q2_0 in blocks of twice the length.
pub(crate) mod wide_q2_0 {
    pub const NAME: &str = "Q2_0 in blocks of 128";
    pub const WEIGHTS: usize = 128;
    pub const BYTES: usize = 34;
}

/// The format with this number, or the name of a type that no kernel reads.
pub(super) fn format(id: u32) -> Result<Format, String> {
    Format::from_gguf_id(id).ok_or_else(|| match id {
        9 => "Q8_1".into(),
        15 => "Q8_K".into(),
        24 => "I8".into(),
        25 => "I16".into(),
        26 => "I32".into(),
        27 => "I64".into(),
        28 => "F64".into(),
        36 => "I2_S (private to BitNet and ik_llama.cpp)".into(),
        44 => "FP8 (number 44, private to OxiBonsai)".into(),
        142 => "PQ2_0 (private to PrismML's llama.cpp)".into(),
        143 => "PTQ1_0 (private to PrismML's llama.cpp)".into(),
        97..=99 | 133..=158 | 202..=399 => format!("number {id} (private to ik_llama.cpp)"),
        _ => format!("number {id}"),
    })
}

/// Type numbers that a fork reuses: the upstream format, whether the fork's tensors are smaller or larger, and the
/// fork's name for the type.
pub(super) const OTHER_MEANINGS: [(Format, Ordering, &str); 3] = [
    (Format::Q2_0, Ordering::Less, wide_q2_0::NAME),
    (Format::NVFP4, Ordering::Less, "Q1_0 in blocks of 32 (number 40, private to PrismML's first llama.cpp)"),
    (Format::F8_E4M3, Ordering::Greater, "FP8 (number 43, private to OxiBonsai)"),
];
