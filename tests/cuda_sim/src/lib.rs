//! A simulated NVIDIA driver for Linux. It exports the driver's symbols, so the product's own loading and calling code
//! is what gets tested. Tests reach it through [`SimulatedCard`]; a program, through `LD_PRELOAD=libcuda_sim.so`.
//!
//! In place of a module's PTX it runs the source that the PTX was made from, compiled as C++ on first use and cached
//! in the build folder. The threads of a block are fibers. Nothing about it says how fast a card would be.
//!
//! It takes the least forgiving course that NVIDIA's documentation allows:
//!
//! - Work runs only once something waits for it, so a missing synchronisation reads stale data.
//! - New memory and each block's shared memory hold NaN. Every allocation lies between guard pages.
//! - A warp runs on to the next barrier before another starts, in alternating orders, so a missing barrier shows.
//! - A stray or misaligned access, or threads that disagree about a barrier, lose the card for good.
//! - Calls need a current context, and obey the rules of stream capture, the launch limits and the card's memory size.
//! - Cards share nothing. One card's memory, streams, events, modules and graphs are refused in another's context.
//! - Kernels never overlap, so one that may start early must show in its PTX that it waits before any access.
//! - What it does not model, such as the legacy stream and copies of pageable memory, it refuses.

#[allow(unsafe_code)]
mod control;
#[cfg(target_os = "linux")]
mod driver;

pub use control::{CardCounters, CardFault, CardModel, SIZES_VARIABLE, SimulatedCard, library_path};

/// The command that compiles the kernels.
fn compiler() -> std::process::Command {
    std::process::Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
}
