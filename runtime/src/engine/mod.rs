//! Runs a plan: sequences with their KV pages and states, batches, the executor and its timing records.
//!
//! The engine deals in token ids and logits. It knows nothing of files or text.

mod error;
mod executor;
mod lockstep;
mod memory;
mod sequences;
mod states;
mod step;
mod timing;
mod windows;

pub use error::{EngineError, check_logits};
pub use offload_backends::DiskStats;
pub use sequences::SequenceId;
pub use step::{Engine, Input, Logits, LogitsRow};
pub use timing::{PhaseTotals, Record, TierTotals, Timings};
