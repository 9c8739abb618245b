//! End-to-end tests of the `offload` command.

#[cfg(target_os = "linux")]
mod cards;
mod containers;
mod drafts;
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
#[cfg(target_os = "linux")]
mod terminal;
#[cfg(target_os = "linux")]
mod threads;
