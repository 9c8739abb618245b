//! The commands, through the binary.

mod measure;
mod plan;
mod run;
