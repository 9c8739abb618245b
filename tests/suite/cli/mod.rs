//! The commands, through the binary.

mod flags;
mod gpu;
#[cfg(unix)]
mod interruptions;
mod measure;
#[cfg(unix)]
mod outputs;
mod plan;
mod profiles;
mod quantize;
mod run;
