//! Weight formats, the parameters of each operation, and the arithmetic on them.
//!
//! This crate knows nothing of models, plans or files.

// Tiles index several small arrays by one constant-bounded counter, which the compiler unrolls.
#![allow(clippy::needless_range_loop)]

pub mod cpu;
mod delta;
pub mod encode;
mod format;
pub mod gpu;
mod kv;
mod ops;
pub mod rotation;
mod routing;
mod weight;

pub use delta::{Delta, Run};
pub use format::Format;
pub use kv::{KvFormat, KvShape, PAGE_TOKENS};
pub use ops::{Activation, Attention, Latent, Pairing, Phase, Rope};
pub use routing::{Choice, ExpertGroups, Routing, Scoring};
pub use weight::Weight;
