//! The commands, through the binary.

mod gpu;
mod measure;
mod plan;
mod profiles;
mod quantize;
mod run;
