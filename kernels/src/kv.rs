//! The formats and page sizes of the KV cache. Each device lays a page out in its own way.

use std::{fmt, str::FromStr};

/// Positions in one page.
pub const PAGE_TOKENS: usize = 64;

/// How cached keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum KvFormat {
    /// Exact.
    F32,
    /// Half precision. A key or value beyond 65,504 is stored as NaN, and so spoils its sequence's logits.
    #[default]
    F16,
    /// Eight bits, with a scale for every [`KvFormat::Q8_GROUP`] values.
    Q8,
}

impl KvFormat {
    /// Values of one head and position that share an `f32` scale in [`KvFormat::Q8`].
    pub const Q8_GROUP: usize = 32;
    /// Every format.
    pub const ALL: [KvFormat; 3] = [KvFormat::F32, KvFormat::F16, KvFormat::Q8];

    /// The name that users type.
    pub const fn name(self) -> &'static str {
        match self {
            KvFormat::F32 => "f32",
            KvFormat::F16 => "f16",
            KvFormat::Q8 => "q8",
        }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for KvFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = KvFormat::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(text));
        named.ok_or_else(|| format!("`{text}` is not a KV format; use f16, f32 or q8"))
    }
}

/// The shape of one attention block's KV cache, from which the size of its pages follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// How values are stored.
    pub format: KvFormat,
    /// Key and value heads.
    pub heads: usize,
    /// Values in a head's key.
    pub head_dim: usize,
    /// Values in a head's value. Zero where the values are a part of the keys.
    pub value_dim: usize,
    /// Positions that share one entry. It lies in the page of the last of them.
    pub ratio: usize,
}

impl KvShape {
    /// A cache with one vector for each head and entry.
    pub const fn entries(format: KvFormat, heads: usize, head_dim: usize, ratio: usize) -> KvShape {
        KvShape { format, heads, head_dim, value_dim: 0, ratio }
    }

    /// Entries in one page.
    pub const fn slots(&self) -> usize {
        PAGE_TOKENS.div_ceil(self.ratio)
    }

    /// Where the entry that ends at `position` lies in its page.
    pub const fn slot(&self, position: usize) -> usize {
        position % PAGE_TOKENS / self.ratio
    }

    /// The shape of its values alone, as if they were the keys of a cache.
    pub const fn values(&self) -> KvShape {
        KvShape { head_dim: self.value_dim, value_dim: 0, ..*self }
    }

    /// Values stored per key: whole vectors of sixteen.
    pub const fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(16)
    }

    /// The size of one head's keys in one page: whole cache lines.
    pub const fn plane_bytes(&self) -> usize {
        let values = self.padded_dim();
        let entry_bytes = match self.format {
            KvFormat::F32 => 4 * values,
            KvFormat::F16 => 2 * values,
            KvFormat::Q8 => values + 4 * values.div_ceil(KvFormat::Q8_GROUP),
        };
        (self.slots() * entry_bytes).next_multiple_of(64)
    }

    /// The size of one head's keys and values in one page.
    pub const fn head_bytes(&self) -> usize {
        self.plane_bytes() + self.values().plane_bytes()
    }

    /// The size of one page: the keys and values of all heads.
    pub const fn page_bytes(&self) -> usize {
        self.heads * self.head_bytes()
    }
}
