//! Weight formats, the parameters of each operation, and the arithmetic on them.
//!
//! This crate knows nothing of models, plans or files.

// Tiles index several small arrays by one constant-bounded counter, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]

pub mod cpu;
mod format;
pub mod gpu;
mod kv;
mod ops;
pub mod rotation;
mod weight;

pub use format::Format;
pub use kv::{KvFormat, KvShape, PAGE_TOKENS};
pub use ops::{Attention, Choice, Pairing, Phase, Rope, Routing};
pub use weight::Weight;
