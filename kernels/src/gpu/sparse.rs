//! The contract of sparse attention's kernels.

use std::ops::Range;

use super::{AttendLatent, Slice};
use crate::{Compression, Indexer, KvShape, Pairing, Phase, Sparse, SparseValues, Visible};

/// `out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, for each row `x`.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    /// `rows` by `width`.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row.
    pub width: usize,
    /// An `f32` per value of a row.
    pub weight: Slice,
    /// Likewise.
    pub bias: Slice,
    /// Added to the variance.
    pub eps: f32,
    /// Shaped like `input`.
    pub out: Slice,
}

/// The inverse of [`Split`](super::Split).
#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    /// `parts` by `widths[0]`, and `parts` by `widths[1]`.
    pub inputs: [Slice; 2],
    /// Rows times parts per row.
    pub parts: usize,
    /// The values of a part that each input gives.
    pub widths: [usize; 2],
    /// `parts` by `widths[0] + widths[1]`.
    pub out: Slice,
}

/// Turns some values of each head as [`Rotate`](super::Rotate) does, and copies the others.
#[derive(Clone, Debug, PartialEq)]
pub struct RotateHeads {
    /// `rows` by `width`.
    pub input: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row: whole heads.
    pub width: usize,
    /// Values per head.
    pub head_dim: usize,
    /// The values of a head that turn: an even number of them.
    pub turned: Range<usize>,
    /// For each row, the floats of [`Rope::angles`](crate::Rope::angles).
    pub angles: Slice,
    /// Which values rotate together.
    pub pairing: Pairing,
    /// Shaped like `input`.
    pub out: Slice,
}

/// A cache with one vector for each head and entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entries {
    /// For each page and head, a plane of [`KvShape::plane_bytes`], laid out as each API likes.
    pub pages: Slice,
    /// Page numbers.
    pub page_table: Slice,
    /// What a page holds.
    pub shape: KvShape,
}

/// Makes an entry of each row that ends a group of the cache's ratio.
#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    /// For each row, a vector for each of `heads`.
    pub input: Slice,
    /// The cache's heads that it fills.
    pub heads: Range<usize>,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// Where the entries go.
    pub cache: Entries,
}

/// Caches each row. Then a row that ends a group gets the vector of [`Compression`], and the others get zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Compress {
    /// The groups, and how their rows are weighted.
    pub shape: Compression,
    /// `rows` by `shape.input_width()`.
    pub values: Slice,
    /// Likewise. Given if the shape is gated, and only then.
    pub gates: Option<Slice>,
    /// Added to the gates: a row of `f32` for each place in a group.
    pub bias: Option<Slice>,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// Of [`Compression::kv_shape`]. No other kernel reads it.
    pub cache: Entries,
    /// `rows` by `shape.width`.
    pub out: Slice,
}

/// Chooses groups as [`Indexer`] says. Whatever the scores, NaN included, the groups chosen are finished and rise.
#[derive(Clone, Debug, PartialEq)]
pub struct Index {
    /// The heads, the groups and the budget.
    pub shape: Indexer,
    /// `rows` by `heads * head_dim`.
    pub queries: Slice,
    /// `rows` by `heads`, or else ones.
    pub weights: Option<Slice>,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// It holds these rows' keys already.
    pub cache: Entries,
    /// No row has more finished groups than this.
    pub most_groups: usize,
    /// Scratch for at least one row. See [`Index::scores_bytes`].
    pub scores: Slice,
    /// `rows` by `keep` words.
    pub out: Slice,
}

impl Index {
    /// The scores that are worth keeping at once: 128 rows of 131,072 groups, which occupy the largest card.
    const WAVE_BYTES: usize = 64 << 20;

    /// The floats between rows of the scores: whole vectors.
    pub const fn stride(most_groups: usize) -> usize {
        (most_groups / 4 + 1) * 4
    }

    /// Room for [`Index::scores`].
    pub fn scores_bytes(most_groups: usize, rows: usize) -> usize {
        let row_bytes = Index::stride(most_groups).saturating_mul(4);
        row_bytes * (Index::WAVE_BYTES / row_bytes).clamp(1, rows)
    }

    /// The runs of rows whose scores fit the scratch together.
    pub fn waves(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, size) = (self.rows, self.scores.bytes / (4 * Index::stride(self.most_groups)));
        (0..rows).step_by(size).map(move |first| first..rows.min(first + size))
    }

    /// Among how many blocks each of so many rows shares its groups, if a block takes `step` of them at a time.
    pub fn slices(&self, rows: usize, step: usize) -> usize {
        const ENOUGH_BLOCKS: usize = 512;
        ENOUGH_BLOCKS.div_ceil(rows).min(self.most_groups.div_ceil(step)).max(1)
    }
}

/// Each row's softmax attention over the entries that [`Sparse`] lets it see.
#[derive(Clone, Debug, PartialEq)]
pub struct AttendSparse {
    /// Decode splits a row's list between blocks.
    pub phase: Phase,
    /// The heads, their sizes, the scale and what a row sees.
    pub shape: Sparse,
    /// `rows` by `heads * key_dim`.
    pub queries: Slice,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// Of [`Sparse::kv_shape`]. It holds these rows already.
    pub cache: Entries,
    /// Likewise, of [`Sparse::compressed_shape`].
    pub compressed: Option<Entries>,
    /// From [`Index::out`]. A group that is not finished stands for the last that is.
    pub chosen: Option<Slice>,
    /// As [`Attend::sinks`](super::Attend::sinks).
    pub sinks: Option<Slice>,
    /// Scratch of [`AttendSparse::partials_bytes`], used like [`Attend::partials`](super::Attend::partials).
    pub partials: Slice,
    /// `rows` by `heads * value_dim`.
    pub out: Slice,
}

/// [`Visible`] as the numbers that kernels take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List {
    /// Positions in a group.
    pub ratio: u32,
    /// The most groups in a list.
    pub keep: u32,
    /// The entries that each of them gives; zero if it has none.
    pub group_entries: u32,
    /// The latest positions, which follow the groups. Zero stands for those of the unfinished group.
    pub window: u32,
}

impl AttendSparse {
    /// Room for [`AttendSparse::partials`].
    pub fn partials_bytes(shape: &Sparse) -> usize {
        super::memory::split_results_bytes(shape.heads, shape.value_dim())
    }

    /// What a row sees.
    pub fn list(&self) -> List {
        let (ratio, group_entries, window) = match self.shape.visible {
            Visible::Chosen { ratio, .. } => (ratio, ratio, 0),
            Visible::Window { size, compressed: Some(compressed) } => (compressed.ratio, 1, size),
            Visible::Window { size, compressed: None } => (1, 0, size),
        };
        let numbers = [ratio, self.shape.visible.keep().unwrap_or(usize::MAX), group_entries, window];
        let [ratio, keep, group_entries, window] = numbers.map(|number| number.try_into().unwrap_or(u32::MAX));
        List { ratio, keep, group_entries, window }
    }
}

impl AttendLatent {
    /// Its attention, as that over a list of every position. The queries lack their rotary parts.
    pub fn as_sparse(&self) -> AttendSparse {
        let AttendLatent { phase, shape: latent, row_table, page_table, rows, partials, out, .. } = *self;
        let shape = Sparse {
            heads: latent.heads,
            kv_heads: 1,
            key_dim: latent.rank + latent.rotary,
            values: SparseValues::Latent(latent.rank),
            scale: latent.scale,
            visible: Visible::Window { size: usize::MAX, compressed: None },
        };
        let cache = Entries { pages: self.cache, page_table, shape: latent.kv_shape(self.format) };
        let (compressed, chosen, sinks) = (None, None, None);
        AttendSparse { phase, shape, queries: self.q, row_table, rows, cache, compressed, chosen, sinks, partials, out }
    }
}
