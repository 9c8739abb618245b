//! The parts of a program: graphs, their nodes, the values between nodes, caches, and the units that the planner moves.

use std::ops::Range;

use offload_kernels::{KvFormat, KvShape};

use crate::{CacheId, Op, ValueId};

/// Which rows of a batch a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Every row.
    All,
    /// The rows that want logits.
    Wanted,
}

/// An intermediate result: `width` 32-bit words per row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// Words per row.
    pub width: usize,
    /// Which rows it has.
    pub rows: Rows,
}

/// An operation with its inputs and outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// The values that it reads, in the order that the operation lists.
    pub inputs: Vec<ValueId>,
    /// The values that it writes. No other node writes them.
    pub outputs: Vec<ValueId>,
    /// One for each of [`Op::caches`]. Nodes that share a cache run on one device.
    pub caches: Vec<CacheId>,
    /// The nodes that it moves with.
    pub unit: Unit,
}

impl Node {
    /// Whether it adds its rows to a cache. Attention that has only queries reads what another node added.
    pub fn fills_cache(&self) -> bool {
        let only_reads = matches!(self.op, Op::Attention { .. }) && self.inputs.len() == 1;
        !self.caches.is_empty() && !only_reads
    }
}

/// What a node keeps of each sequence between steps: a paged KV cache, or a recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    /// A KV cache, in pages.
    Paged {
        /// What a position holds.
        shape: KvShape,
        /// Whether the format in `shape` is fixed. Otherwise each plan chooses one.
        has_own_format: bool,
        /// The length of the sliding window, if there is one.
        window: Option<usize>,
    },
    /// A recurrent state.
    State {
        /// Its size for one sequence.
        bytes: usize,
    },
}

impl Cache {
    /// Pages in the format that the plan chooses.
    pub fn paged(shape: KvShape, window: Option<usize>) -> Cache {
        Cache::Paged { shape, has_own_format: false, window }
    }

    /// The shape of its pages, if it has any.
    pub fn kv_shape(self, format: KvFormat) -> Option<KvShape> {
        match self {
            Cache::Paged { shape, has_own_format: true, .. } => Some(shape),
            Cache::Paged { shape, .. } => Some(KvShape { format, ..shape }),
            Cache::State { .. } => None,
        }
    }

    /// The size of one of its pages, or of one state.
    pub fn item_bytes(self, format: KvFormat) -> usize {
        match self {
            Cache::Paged { .. } => self.kv_shape(format).map_or(0, |shape| shape.page_bytes()),
            Cache::State { bytes } => bytes,
        }
    }

    /// Its sliding window, if it has one.
    pub fn window(self) -> Option<usize> {
        if let Cache::Paged { window, .. } = self { window } else { None }
    }
}

/// What the planner moves between devices: one part of one layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unit {
    /// None for the embedding and the head.
    pub layer: Option<usize>,
    /// Which part.
    pub kind: UnitKind,
}

/// The parts into which the planner divides a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum UnitKind {
    /// Lookups by token.
    #[default]
    Embedding,
    /// Attention or a recurrent block, with its norms and its residual sum.
    Attention,
    /// The norms, the router, any dense network and the sums that follow attention.
    FeedForward,
    /// Routed experts alone.
    Experts,
    /// The last norm and the output matrix.
    Head,
}

/// The name of a graph's input or output. Tokens and positions need none, since every batch has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// Rows that stand in for tokens.
    Embeddings,
    /// The residual stream after the last norm.
    Hidden,
    /// What a multi-token head reads of a row: the hidden row, or all of its residual streams.
    Features,
    /// A score for each token of the vocabulary.
    Logits,
    /// A value that is sent between ranks. Only a rank's slice of a program has such ports.
    Crossing,
}

/// A part of a program that runs on its own, such as the text model or a vision tower.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    /// The values that its caller fills.
    pub inputs: Vec<(Port, ValueId)>,
    /// The values that its caller may read.
    pub outputs: Vec<(Port, ValueId)>,
    /// Indices into the program's nodes.
    pub nodes: Range<usize>,
}
