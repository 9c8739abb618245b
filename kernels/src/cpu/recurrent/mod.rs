//! The kernels of recurrent layers, which keep a state of fixed size in place of a KV cache.

mod delta;
mod mamba;

pub use delta::{DeltaRow, DeltaScratch, RecentInputs, STATE_COLUMNS};
pub use mamba::{MambaRow, MambaStrip, gate_and_norm};
