//! A test's handle on the simulator: it loads a copy of the shared library, injects faults and reads the counters.

use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX},
    fs,
    mem::ManuallyDrop,
    path::PathBuf,
    str::FromStr,
};

use libloading::{Library, Symbol};
use tempfile::TempDir;

/// A fault to inject. `RKNN_SIM_FAULT` takes them as `no-device`, `runs-fail:5` and so on, separated by commas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum NpuFault {
    /// No context can be made, as without the kernel's driver.
    NoDevice,
    /// The driver is 0.8.2, on which every run fails.
    OldDriver,
    /// The query for versions fails.
    NoVersion,
    /// Every result is off by one.
    WrongResults,
    /// Results are off once a context has changed its shape.
    WrongAfterReshape,
    /// Results are off in all domains but the first.
    WrongInOtherDomains,
    /// It reports the tiles of another chip.
    OtherTiles,
    /// It does not say that it is a simulator.
    Disguised,
    /// Runs time out, after this many more.
    RunsFail(usize),
    /// Allocations fail, after this many more.
    AllocationsFail(usize),
}

impl FromStr for NpuFault {
    type Err = String;

    fn from_str(text: &str) -> Result<NpuFault, String> {
        let (name, count) = text.split_once(':').unwrap_or((text, "0"));
        match (name, count.parse()) {
            ("no-device", _) => Ok(NpuFault::NoDevice),
            ("old-driver", _) => Ok(NpuFault::OldDriver),
            ("no-version", _) => Ok(NpuFault::NoVersion),
            ("wrong-results", _) => Ok(NpuFault::WrongResults),
            ("wrong-after-reshape", _) => Ok(NpuFault::WrongAfterReshape),
            ("wrong-in-other-domains", _) => Ok(NpuFault::WrongInOtherDomains),
            ("other-tiles", _) => Ok(NpuFault::OtherTiles),
            ("disguised", _) => Ok(NpuFault::Disguised),
            ("runs-fail", Ok(after)) => Ok(NpuFault::RunsFail(after)),
            ("allocations-fail", Ok(after)) => Ok(NpuFault::AllocationsFail(after)),
            _ => Err(format!("`{text}` is not a fault")),
        }
    }
}

/// Counts of the calls that the simulated NPU has had, and of the rules that they broke.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct NpuCounters {
    /// Calls that broke a rule. Each is explained on standard error.
    pub violations: usize,
    /// Results that were cut off at 16 bits.
    pub saturations: usize,
    /// Contexts made.
    pub contexts: usize,
    /// Allocations made, not counting views.
    pub allocations: usize,
    /// Contexts, allocations and views that exist now.
    pub alive: usize,
    /// Runs on each core.
    pub runs: [usize; 3],
    /// The memory allocated now in each domain.
    pub domain_bytes: [usize; 16],
}

/// A simulated NPU with a copy of the library to itself, so that tests running side by side have one each.
pub struct SimulatedNpu {
    folder: TempDir,
    /// Never unloaded, since threads that used it may still have its destructors to run.
    library: ManuallyDrop<Library>,
}

impl SimulatedNpu {
    /// The file name of the vendor's library.
    const FILE: &str = "librknnrt.so";

    /// An NPU with SDK 2.3.2 and driver 0.9.8.
    pub fn new() -> SimulatedNpu {
        SimulatedNpu::edited(|_| {})
    }

    /// An NPU whose library lacks dynamic shapes, as SDKs before 2.1.0 do.
    pub fn with_old_sdk() -> SimulatedNpu {
        const SYMBOL: &[u8] = b"rknn_matmul_create_dynamic_shape";
        SimulatedNpu::edited(|bytes| {
            while let Some(start) = bytes.windows(SYMBOL.len()).position(|window| window == SYMBOL) {
                bytes[start] = b'_';
            }
        })
    }

    fn edited(edit: impl FnOnce(&mut [u8])) -> SimulatedNpu {
        // Cargo builds the library beside the running test binary.
        let test = std::env::current_exe().expect("a test knows its own path");
        let built = test.with_file_name(format!("{DLL_PREFIX}rknn_sim{DLL_SUFFIX}"));
        let mut bytes = fs::read(built).expect("the library was built");
        edit(&mut bytes);
        let folder = tempfile::tempdir_in(test.with_file_name("")).expect("the build folder is writable");
        fs::write(folder.path().join(SimulatedNpu::FILE), bytes).expect("the library can be copied");
        // SAFETY: it is this crate, which runs nothing when it is loaded.
        let library = unsafe { Library::new(folder.path().join(SimulatedNpu::FILE)) }.expect("the library loads");
        SimulatedNpu { folder, library: ManuallyDrop::new(library) }
    }

    /// Its library, which has the vendor's file name and a folder to itself.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(SimulatedNpu::FILE)
    }

    /// Arranges for something to go wrong in this process.
    pub fn inject(&self, fault: NpuFault) {
        // SAFETY: `exports` defines it with this type.
        unsafe { self.function::<extern "C" fn(NpuFault)>("rknn_sim_inject")(fault) }
    }

    /// Its counters so far in this process.
    pub fn counters(&self) -> NpuCounters {
        // SAFETY: `exports` defines it with this type.
        unsafe { self.function::<extern "C" fn() -> NpuCounters>("rknn_sim_counters")() }
    }

    /// One of its functions.
    ///
    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F>(&self, name: &str) -> Symbol<'_, F> {
        // SAFETY: the caller gives the type.
        unsafe { self.library.get(name) }.expect("the library has this function")
    }
}

impl Default for SimulatedNpu {
    fn default() -> SimulatedNpu {
        SimulatedNpu::new()
    }
}
