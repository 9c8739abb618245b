//! A test's side of the simulator: it loads a copy of the shared library, breaks it and reads its counters.

use std::{
    env::consts::{DLL_PREFIX, DLL_SUFFIX},
    fs,
    mem::ManuallyDrop,
    path::PathBuf,
    str::FromStr,
};

use libloading::{Library, Symbol};
use tempfile::TempDir;

/// Something that goes wrong. In `RKNN_SIM_FAULT` they read `no-device`, `runs-fail:5` and so on, with commas between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Fault {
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

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Fault, String> {
        let (name, count) = text.split_once(':').unwrap_or((text, "0"));
        match (name, count.parse()) {
            ("no-device", _) => Ok(Fault::NoDevice),
            ("old-driver", _) => Ok(Fault::OldDriver),
            ("no-version", _) => Ok(Fault::NoVersion),
            ("wrong-results", _) => Ok(Fault::WrongResults),
            ("wrong-after-reshape", _) => Ok(Fault::WrongAfterReshape),
            ("wrong-in-other-domains", _) => Ok(Fault::WrongInOtherDomains),
            ("other-tiles", _) => Ok(Fault::OtherTiles),
            ("disguised", _) => Ok(Fault::Disguised),
            ("runs-fail", Ok(after)) => Ok(Fault::RunsFail(after)),
            ("allocations-fail", Ok(after)) => Ok(Fault::AllocationsFail(after)),
            _ => Err(format!("`{text}` is not a fault")),
        }
    }
}

/// What the NPU has been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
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
pub struct Board {
    folder: TempDir,
    /// Never unloaded, since threads that used it may still have its destructors to run.
    library: ManuallyDrop<Library>,
}

impl Board {
    /// The file name of the vendor's library.
    const FILE: &str = "librknnrt.so";

    /// A board with SDK 2.3.2 and driver 0.9.8.
    pub fn new() -> Board {
        Board::edited(|_| {})
    }

    /// A board whose library lacks dynamic shapes, as SDKs before 2.1.0 do.
    pub fn with_old_sdk() -> Board {
        const SYMBOL: &[u8] = b"rknn_matmul_create_dynamic_shape";
        Board::edited(|bytes| {
            while let Some(start) = bytes.windows(SYMBOL.len()).position(|window| window == SYMBOL) {
                bytes[start] = b'_';
            }
        })
    }

    fn edited(edit: impl FnOnce(&mut [u8])) -> Board {
        // Cargo builds the library beside the running test binary.
        let test = std::env::current_exe().expect("a test knows its own path");
        let built = test.with_file_name(format!("{DLL_PREFIX}rknn_sim{DLL_SUFFIX}"));
        let mut bytes = fs::read(built).expect("the library was built");
        edit(&mut bytes);
        let folder = tempfile::tempdir_in(test.with_file_name("")).expect("the build folder is writable");
        fs::write(folder.path().join(Board::FILE), bytes).expect("the library can be copied");
        // SAFETY: it is this crate, which runs nothing when it is loaded.
        let library = unsafe { Library::new(folder.path().join(Board::FILE)) }.expect("the library loads");
        Board { folder, library: ManuallyDrop::new(library) }
    }

    /// Its library, which has the vendor's file name and a folder to itself.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(Board::FILE)
    }

    /// Arranges for something to go wrong in this process.
    pub fn inject(&self, fault: Fault) {
        // SAFETY: `exports` defines it with this type.
        unsafe { self.function::<extern "C" fn(Fault)>("rknn_sim_inject")(fault) }
    }

    /// Its counters so far in this process.
    pub fn counters(&self) -> Counters {
        // SAFETY: `exports` defines it with this type.
        unsafe { self.function::<extern "C" fn() -> Counters>("rknn_sim_counters")() }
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

impl Default for Board {
    fn default() -> Board {
        Board::new()
    }
}
