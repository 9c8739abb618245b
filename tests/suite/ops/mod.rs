//! Every operation beside naive arithmetic.
//!
//! `graphs` holds the CPU and both GPU interfaces to the same cases. `contract` adds what only a GPU's kernels promise.

mod bench;
mod case;
mod contract;
mod graphs;
mod naive;
