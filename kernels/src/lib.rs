//! Weight formats, the parameters of each operation, and the arithmetic on them.
//!
//! This crate knows nothing of models, plans or files.

// Tiles index several small arrays by one constant-bounded counter, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]

pub mod cpu;
mod delta;
mod formats;
pub mod gpu;
mod kv;
mod ngram;
mod ops;
mod routing;
mod sparse;
mod streams;

pub use delta::{Delta, SequenceRun};
pub use formats::{Format, Weight, encode, rotation};
pub use kv::{KvFormat, KvShape, PAGE_TOKENS};
pub use ngram::{DilatedConvolution, EarlierTokens, LEAST_NGRAM_SCORE, NgramHash};
pub use ops::{Activation, Attention, Axis, Latent, Pairing, Phase, PositionScale, Rope};
pub use routing::{ExpertChoice, ExpertGroups, Routing, Scoring};
pub use sparse::{
    Compressed, Compression, Indexer, MAX_RATIO, Sparse, SparseValues, Visible, ends_group, finished_groups,
};
pub use streams::{HyperConnection, MAX_STREAMS};
