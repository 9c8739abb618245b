//! Every operation beside naive arithmetic.

mod bench;
mod contract;
mod naive;
