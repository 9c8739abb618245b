//! The parameters of sparse attention: compressing groups of positions, choosing among them, and attending to a few.
//!
//! Group `g` of a `ratio` is the positions `g * ratio..(g + 1) * ratio`. It is finished at the last of them.

use std::ops::Range;

use crate::{Attention, KvFormat, KvShape, Latent};

/// The most positions in a group.
pub const MAX_RATIO: usize = 1024;

/// How many groups are finished at `position`.
pub const fn finished_groups(position: usize, ratio: usize) -> usize {
    (position + 1) / ratio
}

/// Whether `position` is the last of its group.
pub const fn ends_group(position: usize, ratio: usize) -> bool {
    (position + 1).is_multiple_of(ratio)
}

/// The shape of a KV compressor, which pools each group of rows into one vector.
///
/// Without gates it is their mean. With gates, each channel is weighted by the softmax of its gates over the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    /// Rows in a group.
    pub ratio: usize,
    /// Values in the result.
    pub width: usize,
    /// Whether each value has a gate.
    pub gated: bool,
    /// Whether rows are twice as wide, and the result spans the first halves of the group before, if there is one,
    /// and the second halves of its own.
    pub overlaps: bool,
}

impl Compression {
    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        (1..=MAX_RATIO).contains(&self.ratio) && (1..=Attention::MAX_HEAD_DIM).contains(&self.width)
    }

    /// How many positions a result draws on.
    pub fn span(&self) -> usize {
        if self.overlaps { 2 * self.ratio } else { self.ratio }
    }

    /// The values in a row, and its gates likewise.
    pub fn input_width(&self) -> usize {
        if self.overlaps { 2 * self.width } else { self.width }
    }

    /// The cache of recent rows: a position's values, and then its gates with their bias.
    pub fn kv_shape(&self) -> KvShape {
        let head_dim = if self.gated { 2 * self.input_width() } else { self.input_width() };
        KvShape::entries(KvFormat::F32, 1, head_dim, 1)
    }
}

/// The shape of a top-k indexer, which chooses the finished groups that a row attends to.
///
/// A group's score is `Σ weight[h] * relu(query[h] · key)`, and of equal scores the earliest wins. The choice is `keep`
/// words, which start with [`Indexer::chosen`] rising groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexer {
    /// Query heads, which all read one key.
    pub heads: usize,
    /// Values in a key.
    pub head_dim: usize,
    /// Positions in a group.
    pub ratio: usize,
    /// The most groups that a row chooses.
    pub keep: usize,
}

impl Indexer {
    /// The largest `keep` that the kernels take.
    pub const MAX_KEEP: usize = 16384;

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        let choice_fits = (1..=MAX_RATIO).contains(&self.ratio) && (1..=Indexer::MAX_KEEP).contains(&self.keep);
        self.heads > 0 && (1..=Attention::MAX_HEAD_DIM).contains(&self.head_dim) && choice_fits
    }

    /// How many groups a row at `position` chooses.
    pub fn chosen(&self, position: usize) -> usize {
        finished_groups(position, self.ratio).min(self.keep)
    }

    /// The cache of the groups' keys.
    pub fn kv_shape(&self, format: KvFormat) -> KvShape {
        KvShape::entries(format, 1, self.head_dim, self.ratio)
    }
}

/// Which cached entries a row of [`Sparse`] attention attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visible {
    /// Every position of the groups that an [`Indexer`] chose, and then those of its own group if that is unfinished.
    Chosen {
        /// Positions in a group.
        ratio: usize,
        /// As [`Indexer::keep`].
        keep: usize,
    },
    /// Any compressed groups, and then the latest positions.
    Window {
        /// How many positions, its own included.
        size: usize,
        /// The groups, if it sees any.
        compressed: Option<Compressed>,
    },
}

/// The compressed part of a sparse attention's context: one entry for each finished group of positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressed {
    /// Positions in a group.
    pub ratio: usize,
    /// As [`Indexer::keep`], if one chooses among them.
    pub keep: Option<usize>,
}

impl Visible {
    /// The sliding window, if there is one.
    pub fn window(&self) -> Option<usize> {
        if let Visible::Window { size, .. } = *self { Some(size) } else { None }
    }

    /// The compressed groups, if there are any.
    pub fn compressed(&self) -> Option<Compressed> {
        if let Visible::Window { compressed, .. } = *self { compressed } else { None }
    }

    /// The width of the indexer's choice, if there is one.
    pub fn keep(&self) -> Option<usize> {
        if let Visible::Chosen { keep, .. } = *self { Some(keep) } else { self.compressed()?.keep }
    }

    /// What a row at `position` sees: so many entries that come from groups, and then these positions.
    pub fn at(&self, position: usize) -> (usize, Range<usize>) {
        let groups = |ratio: usize| finished_groups(position, ratio).min(self.keep().unwrap_or(usize::MAX));
        match *self {
            Visible::Chosen { ratio, .. } => {
                (groups(ratio) * ratio, finished_groups(position, ratio) * ratio..position + 1)
            }
            Visible::Window { size, compressed } => {
                let entries = compressed.map_or(0, |compressed| groups(compressed.ratio));
                (entries, (position + 1).saturating_sub(size)..position + 1)
            }
        }
    }

    /// How many entries a row at `position` sees in all.
    pub fn count(&self, position: usize) -> usize {
        let (from_groups, latest) = self.at(position);
        from_groups + latest.len()
    }
}

/// Where the values of [`Sparse`] attention come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SparseValues {
    /// Each KV head has a value as wide as its key.
    Separate,
    /// They are this many of a key's first values.
    Latent(usize),
}

/// The shape of sparse attention, in which each row attends to its own list of cached entries.
///
/// Queries and keys come normed and rotated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sparse {
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key heads.
    pub kv_heads: usize,
    /// Values in a query head and in a key.
    pub key_dim: usize,
    /// Compressed groups need latents.
    pub values: SparseValues,
    /// Multiplies each score.
    pub scale: f32,
    /// What a row sees.
    pub visible: Visible,
}

impl Sparse {
    /// The largest key that the kernels take.
    pub const MAX_KEY_DIM: usize = Latent::MAX_RANK + Latent::MAX_ROTARY;

    /// Values in each head of the result.
    pub fn value_dim(&self) -> usize {
        if let SparseValues::Latent(rank) = self.values { rank } else { self.key_dim }
    }

    /// Whether the kernels take this shape.
    pub fn is_valid(&self) -> bool {
        let heads_fit = self.heads > 0 && self.heads.is_multiple_of(self.kv_heads);
        let dims_fit =
            self.key_dim <= Sparse::MAX_KEY_DIM && (1..=self.key_dim.min(Latent::MAX_RANK)).contains(&self.value_dim());
        let groups_fit = match self.visible {
            Visible::Chosen { ratio, .. } => (1..=MAX_RATIO).contains(&ratio),
            Visible::Window { size, compressed: None } => size > 0,
            Visible::Window { size, compressed: Some(Compressed { ratio, .. }) } => {
                size > 0 && (1..=MAX_RATIO).contains(&ratio) && self.values != SparseValues::Separate
            }
        };
        let keep_fits = self.visible.keep().is_none_or(|keep| (1..=Indexer::MAX_KEEP).contains(&keep));
        heads_fit && dims_fit && groups_fit && keep_fits
    }

    /// The widths of the queries and the keys, and of whichever it takes of values, compressed groups and a choice.
    pub fn input_widths(&self) -> Vec<usize> {
        let keys = self.kv_heads * self.key_dim;
        let mut widths = vec![self.heads * self.key_dim, keys];
        if self.values == SparseValues::Separate {
            widths.push(keys);
        }
        if self.visible.compressed().is_some() {
            widths.push(keys);
        }
        widths.extend(self.visible.keep());
        widths
    }

    /// The cache of positions. Separate values are further heads, after the keys.
    pub fn kv_shape(&self, format: KvFormat) -> KvShape {
        let heads = if self.values == SparseValues::Separate { 2 * self.kv_heads } else { self.kv_heads };
        KvShape::entries(format, heads, self.key_dim, 1)
    }

    /// The cache of compressed groups, if there are any.
    pub fn compressed_shape(&self, format: KvFormat) -> Option<KvShape> {
        Some(KvShape::entries(format, self.kv_heads, self.key_dim, self.visible.compressed()?.ratio))
    }
}
