//! The simulator's interface for tests: it loads the shared library, inserts cards, injects faults and reads counters.

use std::path::PathBuf;
use std::sync::LazyLock;

use libloading::{Library, Symbol};

/// The properties of a simulated card.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CardModel {
    /// Its memory.
    pub bytes: usize,
    /// Its compute capability, such as 86 for 8.6.
    pub capability: u32,
    /// Whether it passes for a real card, which is picked unasked and timed. It then skips every graph, since those
    /// that time a card would take minutes here. So it serves only to test how cards are picked.
    pub poses_as_real: bool,
    /// Whether it has `CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED`.
    pub locks_files: bool,
}

impl Default for CardModel {
    fn default() -> CardModel {
        CardModel { bytes: 8 << 30, capability: 86, poses_as_real: false, locks_files: false }
    }
}

/// A failure that a test injects into a simulated card.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum CardFault {
    /// The card falls off the bus.
    Lost {
        /// How many more calls on its context succeed.
        after_calls: usize,
    },
    /// Another program takes memory, as the next allocation is asked for.
    MemoryTaken {
        /// What it leaves free.
        leaving: usize,
    },
    /// Copies stop, and whoever waits for one with them, until this is injected again with `false`.
    CopiesStall(bool),
    /// The system will lock no more pages.
    LocksRefused,
}

/// Counts of the calls, allocations and copies that a simulated card has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct CardCounters {
    /// How often its context is retained now. A real context takes some hundreds of megabytes.
    pub retained: usize,
    /// Calls on its context.
    pub calls: usize,
    /// Calls and kernels that broke a rule. Each is explained on standard error.
    pub violations: usize,
    /// Allocations of device memory and of pinned memory.
    pub allocations: usize,
    /// Device memory in use now.
    pub bytes: usize,
    /// The most that it has been.
    pub peak_bytes: usize,
    /// Pinned memory in use now.
    pub pinned_bytes: usize,
    /// Stream captures begun.
    pub captures: usize,
    /// Graphs launched.
    pub graph_launches: usize,
    /// Kernels launched outside a graph.
    pub kernel_launches: usize,
    /// Kernels, captured or not, that were allowed to start before the one before them ended.
    pub early_launches: usize,
    /// Bytes copied to the card. What kernels read from mapped memory is not counted.
    pub bytes_in: usize,
    /// Likewise, from the card.
    pub bytes_out: usize,
    /// The part of `bytes_in` that came from registered memory.
    pub direct_bytes_in: usize,
    /// Host memory that is registered now.
    pub registered_bytes: usize,
}

/// The variable that lists the sizes of a program's cards in MiB, as in `8192,4096`. Without it there is one card.
pub const SIZES_VARIABLE: &str = "CUDA_SIM_MIB";

/// The shared library, which Cargo builds beside the running test binary.
pub fn library_path() -> PathBuf {
    std::env::current_exe().expect("a test knows its own path").with_file_name("libcuda_sim.so")
}

static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
    if !cfg!(target_os = "linux") {
        return Err("the CUDA simulator runs only on Linux".into());
    }
    if let Err(error) = crate::compiler().arg("--version").output() {
        return Err(format!("the CUDA simulator needs a C++ compiler, as `c++` or in CXX: {error}"));
    }
    // SAFETY: it is this crate, which runs nothing when it is loaded.
    unsafe { Library::new(library_path()) }.map_err(|error| format!("the CUDA simulator does not load: {error:?}"))
});

/// A test's handle to one simulated card.
#[derive(Debug)]
pub struct SimulatedCard {
    library: &'static Library,
    number: usize,
}

impl SimulatedCard {
    /// Makes a new card the only one that the calling thread finds, so that tests running side by side have one each.
    /// Threads that never call this share the cards of [`SIZES_VARIABLE`]. The error says why there can be no simulator.
    pub fn insert(model: CardModel) -> Result<SimulatedCard, String> {
        Ok(SimulatedCard::insert_into(LIBRARY.as_ref()?, model, true))
    }

    /// Adds a new card after those that the calling thread finds.
    pub fn insert_another(&self, model: CardModel) -> SimulatedCard {
        SimulatedCard::insert_into(self.library, model, false)
    }

    fn insert_into(library: &'static Library, model: CardModel, is_alone: bool) -> SimulatedCard {
        let mut card = SimulatedCard { library, number: 0 };
        card.number = card.function::<extern "C" fn(CardModel, bool) -> usize>("simulator_insert")(model, is_alone);
        card
    }

    /// Arranges for something to go wrong.
    pub fn inject(&self, fault: CardFault) {
        self.function::<extern "C" fn(usize, CardFault)>("simulator_inject")(self.number, fault);
    }

    /// Its counters so far.
    pub fn counters(&self) -> CardCounters {
        self.function::<extern "C" fn(usize) -> CardCounters>("simulator_counters")(self.number)
    }

    fn function<F>(&self, name: &str) -> Symbol<'static, F> {
        // SAFETY: the three callers give the types that `driver` defines these functions with.
        unsafe { self.library.get(name) }.expect("the library is built from this crate")
    }
}
