//! The CPU kernels. Each function does one thread's piece of an operation.
//!
//! A format says how to unpack a block, an instruction set supplies a few vector primitives, and
//! each loop is written once over both.

#[allow(unsafe_code)]
mod attention;
mod compress;
mod dequantize;
#[allow(unsafe_code)]
mod float_tile;
mod isa;
mod matmul;
mod ngram;
#[allow(unsafe_code)]
mod prefetch;
mod recurrent;
pub mod roofline;
mod routing;
mod rowwise;
#[allow(unsafe_code)]
mod simd;
mod streams;
#[allow(unsafe_code)]
pub(crate) mod unpack;

pub use attention::{
    EntryList, IndexKeys, IndexRow, KvEntry, KvPages, Query, attend, attend_gathered, attend_rounded, choose_largest,
    score_keys,
};
pub use compress::compress;
pub use dequantize::dequantize;
pub use isa::{Isa, IsaLevel};
pub use matmul::{
    Activations, GROUP, MatmulKernel, Panel, STRIP_ROWS, Strip, WeightStrip, agrees_with_plain, multiply, quantize_row,
};
pub use ngram::{NgramStream, add_convolved, gate_ngram};
pub use prefetch::prefetch;
pub use recurrent::{DeltaRow, DeltaScratch, MambaRow, MambaStrip, RecentInputs, STATE_COLUMNS, gate_and_norm};
pub use routing::{route, route_to_named};
pub use rowwise::{
    activate, activate_in_place, add_scaled, apply_gate, apply_sigmoid_gates, apply_softplus_gates, layer_norm,
    rms_norm, rotate, scale, scaled_sum, soft_cap, weighted_sum_of_strips,
};
pub use streams::{add_to_streams, hyper_connect, mean_of_streams};
