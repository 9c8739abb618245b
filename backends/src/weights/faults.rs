//! A SIGBUS handler that survives reads of a mapped file which was cut short, or whose disk failed.
//!
//! The handler puts zeros in place of the mapping and marks it. So the work in hand ends, and is then thrown away with
//! an error that names the file.

use std::{
    ffi::{c_int, c_void},
    iter,
    sync::{
        Mutex, Once, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use nix::{
    libc,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal::SIGBUS, sigaction},
};

/// A slot for one mapping's addresses. A handler may take no lock, so slots form a list that only grows.
#[derive(Debug)]
struct GuardedRange {
    start: AtomicUsize,
    /// Zero while the slot is free. It is set last and cleared first.
    end: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<&'static GuardedRange>,
}

static FIRST: GuardedRange = GuardedRange::free();
/// What handled the signal before. Rust's own handler reports stack overflows with it.
static EARLIER: OnceLock<SigAction> = OnceLock::new();

impl GuardedRange {
    const fn free() -> GuardedRange {
        let (start, end) = (AtomicUsize::new(0), AtomicUsize::new(0));
        GuardedRange { start, end, has_faulted: AtomicBool::new(false), next: OnceLock::new() }
    }
}

/// Registers a mapping with the SIGBUS handler. It must be dropped before the mapping is.
#[derive(Debug)]
pub(super) struct FaultGuard(&'static GuardedRange);

impl FaultGuard {
    /// # Safety
    /// `mapping` must be all of a read-only mapping of a file, which outlives the guard.
    pub unsafe fn new(mapping: &[u8]) -> FaultGuard {
        static CLAIMING: Mutex<()> = Mutex::new(());
        install_handler();
        let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);
        let mut slot = &FIRST;
        while slot.end.load(SeqCst) != 0 {
            slot = slot.next.get_or_init(|| Box::leak(Box::new(GuardedRange::free())));
        }
        let addresses = mapping.as_ptr_range();
        slot.has_faulted.store(false, SeqCst);
        slot.start.store(addresses.start.addr(), SeqCst);
        slot.end.store(addresses.end.addr(), SeqCst);
        FaultGuard(slot)
    }

    /// Whether the mapping has turned to zeros.
    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
    }
}

fn install_handler() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let action = SigAction::new(SigHandler::SigAction(on_fault), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler only uses atomics and makes system calls.
        let earlier = unsafe { sigaction(SIGBUS, &action) }.expect("SIGBUS can be handled");
        EARLIER.get_or_init(|| earlier);
    });
}

extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid description of the signal.
    let address = unsafe { (*info).si_addr() }.addr();
    for slot in iter::successors(Some(&FIRST), |slot| slot.next.get().copied()) {
        let (end, start) = (slot.end.load(SeqCst), slot.start.load(SeqCst));
        // The second look rules out the start of one mapping with the end of the slot's last.
        if !(start..end).contains(&address) || slot.end.load(SeqCst) != end {
            continue;
        }
        slot.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the range is a mapping that is being read, so it is alive, and it stays readable.
        if unsafe { libc::mmap(start as *mut c_void, end - start, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
            return;
        }
    }
    // The fault is not ours. It comes again on return, and goes where it would have gone.
    if let Some(earlier) = EARLIER.get() {
        // SAFETY: this handler was in place before.
        let _ = unsafe { sigaction(SIGBUS, earlier) };
    }
}
