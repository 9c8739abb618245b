//! The parameters of an n-gram embedding: the hash that finds its rows, its gate and its convolution.

use std::ops::Range;

/// The tokens before a given one, the latest first. [`NgramHash::NO_TOKEN`] stands for those before the start.
pub type EarlierTokens = [u32; NgramHash::MAX_TOKENS - 1];

/// The hash that finds a token's rows in a table of n-grams.
///
/// Each n from 2 on has an equal share of the heads, and a head reads row
///
/// ```text
/// head.start + (token[t] * multipliers[0] ^ ... ^ token[t - n + 1] * multipliers[n - 1]) % head.len()
/// ```
///
/// in 64 bits. An earlier token counts as `separator` if it lies before the start, or before an earlier separator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NgramHash {
    /// One for each token of the longest n-gram.
    pub multipliers: Vec<u64>,
    /// The rows of each head, those of 2-grams first.
    pub heads: Vec<Range<u64>>,
    /// The token that ends a text.
    pub separator: u32,
}

impl NgramHash {
    /// The longest n-gram.
    pub const MAX_TOKENS: usize = 8;
    /// See [`EarlierTokens`].
    pub const NO_TOKEN: u32 = u32::MAX;

    /// Whether it is well formed, and stays within a table of so many rows.
    pub fn is_valid(&self, table_rows: u64) -> bool {
        (2..=Self::MAX_TOKENS).contains(&self.multipliers.len())
            && !self.heads.is_empty()
            && self.heads.len().is_multiple_of(self.multipliers.len() - 1)
            && self.heads.iter().all(|head| !head.is_empty() && head.end <= table_rows)
    }

    /// The row that `head` reads for `token`.
    pub fn row(&self, head: usize, token: u32, earlier: &EarlierTokens) -> u64 {
        let heads_per_length = self.heads.len() / (self.multipliers.len() - 1);
        let looks_back = head / heads_per_length + 1;
        let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
        let mut has_ended = false;
        for (&token, &multiplier) in earlier[..looks_back].iter().zip(&self.multipliers[1..]) {
            has_ended |= token == self.separator || token == Self::NO_TOKEN;
            hash ^= u64::from(if has_ended { self.separator } else { token }).wrapping_mul(multiplier);
        }
        let rows = &self.heads[head];
        rows.start + hash % (rows.end - rows.start)
    }
}

/// The least magnitude of a score whose square root an n-gram gate takes.
pub const LEAST_NGRAM_SCORE: f32 = 1e-6;

/// The shape of a causal depthwise convolution, whose taps lie `dilation` rows apart.
///
/// The last tap meets the row itself. Rows before the start of a sequence are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DilatedConvolution {
    /// Values per row.
    pub channels: usize,
    /// Rows that it sees.
    pub taps: usize,
    /// The distance between them.
    pub dilation: usize,
}

impl DilatedConvolution {
    /// The most taps, and the largest dilation.
    pub const MAX_SIZE: usize = 16;

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        (2..=Self::MAX_SIZE).contains(&self.taps) && (1..=Self::MAX_SIZE).contains(&self.dilation)
    }

    /// How many rows a sequence keeps.
    pub const fn earlier_rows(&self) -> usize {
        (self.taps - 1) * self.dilation
    }

    /// The size of one sequence's slot, which holds those rows, the oldest first.
    pub const fn state_bytes(&self) -> usize {
        (4 * self.earlier_rows() * self.channels).next_multiple_of(256)
    }
}
