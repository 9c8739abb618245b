//! The C ABI between a compiled module and the simulated driver. `simulated_hardware.h` mirrors it.

use std::ffi::{c_char, c_void};

use corosensei::Yielder;

/// Why a thread hands control back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(dead_code, reason = "the kernels make most of them")]
pub enum Stop {
    Exit,
    SyncBlock,
    Shuffle,
    MmaS8,
    MmaF16,
    MmaBf16,
    LoadMatrices,
    Fault,
}

/// One thread: where it is, and its registers for the instruction that it shares with its warp.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Lane {
    pub thread: u32,
    pub block: [u32; 3],
    pub blocks_x: u32,
    pub block_threads: u32,
    pub shared_bytes: u32,
    pub operands: [u32; 3],
    pub results: [u32; 4],
    /// The module keeps the thread's asynchronous copies here.
    pub copies: *mut c_void,
    // The kernels see no further.
    pub yielder: *const Yielder<KernelCall, Stop>,
}

/// A kernel's code and the address of its arguments.
pub type KernelCall = (unsafe extern "C" fn(*const c_void), *const c_void);

/// The driver's services to a running kernel.
#[repr(C)]
pub struct DriverServices {
    pub lane: extern "C" fn() -> *mut Lane,
    pub stop: unsafe extern "C" fn(*mut Lane, Stop),
    pub fault: unsafe extern "C" fn(*const c_char, *const c_char, u32),
    pub float_to_half: extern "C" fn(f32) -> u16,
    pub halves: &'static [f32; 1 << 16],
}

/// A compiled kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelEntry {
    pub run: unsafe extern "C" fn(*const c_void),
    pub max_threads: u32,
    pub argument_bytes: u32,
}
