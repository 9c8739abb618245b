//! The commands, through the binary.

mod gpu;
mod measure;
mod plan;
mod quantize;
mod run;
