//! The kernels of sparse attention: storing entries, compressing groups of positions, choosing groups, and attending.

use std::ops::Range;

use super::AttendLatent;
use crate::{
    Compression, Indexer, KvShape, Phase, Sparse, SparseValues, Visible,
    gpu::{Slice, memory::split_results_bytes},
};

/// A paged cache with one vector for each head and entry. An entry stands for a position, or for a group of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EntryCache {
    /// For each page and head, a plane of [`KvShape::plane_bytes`], laid out as each API likes.
    pub pages: Slice,
    /// Page numbers.
    pub page_table: Slice,
    /// What a page holds.
    pub shape: KvShape,
}

/// Appends rows to an [`EntryCache`]. Only a row that ends a group of the cache's ratio becomes an entry.
#[derive(Clone, Debug, PartialEq)]
pub struct StoreEntries {
    /// For each row, a vector for each of `heads`.
    pub input: Slice,
    /// The cache's heads that it fills.
    pub heads: Range<usize>,
    /// A [`RowEntry`](super::RowEntry) per row.
    pub row_table: Slice,
    /// How many rows.
    pub rows: usize,
    /// Where the entries go.
    pub cache: EntryCache,
}

/// Pools each group of positions into one vector, as [`Compression`] says. It goes to the row that ends the group, and
/// the other rows get zeros. Every row is cached, since a group may span batches.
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
    pub cache: EntryCache,
    /// `rows` by `shape.width`.
    pub out: Slice,
}

/// The indexer of sparse attention: scores each row's finished groups and keeps the best, as [`Indexer`] says. Whatever
/// the scores, NaN included, the groups chosen are finished and in ascending order.
#[derive(Clone, Debug, PartialEq)]
pub struct SelectGroups {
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
    pub cache: EntryCache,
    /// No row has more finished groups than this.
    pub most_groups: usize,
    /// Scratch for at least one row. See [`SelectGroups::scores_bytes`].
    pub scores: Slice,
    /// `rows` by `keep` words.
    pub out: Slice,
}

impl SelectGroups {
    /// The scores that are worth keeping at once: 128 rows of 131,072 groups, which occupy the largest card.
    const WAVE_BYTES: usize = 64 << 20;

    /// The floats between rows of the scores: whole vectors.
    pub const fn stride(most_groups: usize) -> usize {
        (most_groups / 4 + 1) * 4
    }

    /// Room for [`SelectGroups::scores`].
    pub fn scores_bytes(most_groups: usize, rows: usize) -> usize {
        let row_bytes = SelectGroups::stride(most_groups).saturating_mul(4);
        row_bytes * (SelectGroups::WAVE_BYTES / row_bytes).clamp(1, rows)
    }

    /// The runs of rows whose scores fit the scratch together.
    pub fn waves(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, size) = (self.rows, self.scores.bytes / (4 * SelectGroups::stride(self.most_groups)));
        (0..rows).step_by(size).map(move |first| first..rows.min(first + size))
    }

    /// Among how many blocks each of so many rows shares its groups, if a block takes `step` of them at a time.
    pub fn slices(&self, rows: usize, step: usize) -> usize {
        const ENOUGH_BLOCKS: usize = 512;
        ENOUGH_BLOCKS.div_ceil(rows).min(self.most_groups.div_ceil(step)).max(1)
    }
}

/// Softmax attention of each row over the entries that [`Sparse`] lets it see.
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
    pub cache: EntryCache,
    /// Likewise, of [`Sparse::compressed_shape`].
    pub compressed: Option<EntryCache>,
    /// From [`SelectGroups::out`]. A group that is not finished stands for the last that is.
    pub chosen: Option<Slice>,
    /// As [`Attend::sinks`](super::Attend::sinks).
    pub sinks: Option<Slice>,
    /// Scratch of [`AttendSparse::partials_bytes`], used like [`Attend::partials`](super::Attend::partials).
    pub partials: Slice,
    /// `rows` by `heads * value_dim`.
    pub out: Slice,
}

/// Which entries a row attends to: [`Visible`], as the numbers that kernels take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisibleEntries {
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
        split_results_bytes(shape.heads, shape.value_dim())
    }

    /// Which entries a row attends to.
    pub fn list(&self) -> VisibleEntries {
        let (ratio, group_entries, window) = match self.shape.visible {
            Visible::Chosen { ratio, .. } => (ratio, ratio, 0),
            Visible::Window { size, compressed: Some(compressed) } => (compressed.ratio, 1, size),
            Visible::Window { size, compressed: None } => (1, 0, size),
        };
        let numbers = [ratio, self.shape.visible.keep().unwrap_or(usize::MAX), group_entries, window];
        let [ratio, keep, group_entries, window] = numbers.map(|number| number.try_into().unwrap_or(u32::MAX));
        VisibleEntries { ratio, keep, group_entries, window }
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
        let cache = EntryCache { pages: self.cache, page_table, shape: latent.kv_shape(self.format) };
        let (compressed, chosen, sinks) = (None, None, None);
        AttendSparse { phase, shape, queries: self.q, row_table, rows, cache, compressed, chosen, sinks, partials, out }
    }
}
