//! Simulated device memory and pinned memory, between guard pages. An address on the card is an address in this
//! process.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Mutex;

use cudarc::driver::sys::CUresult::*;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};

use super::{POISON, Result, poison, require, violation};

/// What the driver aligns an allocation to.
const ALIGNMENT: usize = 256;
/// A whole number of pages on any system.
const PAGE: usize = 64 << 10;
const GUARD: usize = 16 * PAGE;

/// The start and the end of every allocation of every card.
static ALLOCATED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Where an allocation or a range lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    Device,
    Pinned,
    /// The program's own memory, which the card may only read.
    Registered,
}

/// One allocation. It ends as near to the guard pages after it as its alignment allows.
struct Allocation {
    space: MemoryKind,
    start: usize,
    bytes: usize,
    pages: std::ops::Range<usize>,
}

fn reserve(address: Option<usize>, bytes: usize) -> nix::Result<usize> {
    let fixed = if address.is_some() { MapFlags::MAP_FIXED } else { MapFlags::empty() };
    let (address, bytes) = (address.and_then(NonZeroUsize::new), NonZeroUsize::new(bytes).unwrap());
    // SAFETY: the only address ever given is that of an allocation which is being freed.
    let start = unsafe { mmap_anonymous(address, bytes, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE | fixed) }?;
    Ok(start.as_ptr() as usize)
}

impl Allocation {
    fn new(space: MemoryKind, bytes: usize) -> nix::Result<Allocation> {
        let length = bytes.next_multiple_of(PAGE);
        let first = reserve(None, GUARD + length + GUARD)? + GUARD;
        let start = first + length - bytes.next_multiple_of(ALIGNMENT);
        // SAFETY: these pages were just reserved.
        unsafe {
            mprotect(NonNull::new(first as *mut _).unwrap(), length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
            poison(std::slice::from_raw_parts_mut(first as *mut u8, length));
        }
        ALLOCATED.lock().unwrap().insert(start, start + bytes);
        Ok(Allocation { space, start, bytes, pages: first..first + length })
    }

    /// Whether the bytes that the guard pages cannot cover, just before it and after it, are untouched.
    fn is_intact(&self) -> bool {
        let before = (self.start - ALIGNMENT).max(self.pages.start)..self.start;
        // SAFETY: both ranges lie in its pages.
        before.chain(self.start + self.bytes..self.pages.end).all(|at| unsafe { *(at as *const u8) } == POISON[at % 2])
    }
}

impl Drop for Allocation {
    /// The addresses stay reserved, so that any later use of them faults.
    fn drop(&mut self) {
        ALLOCATED.lock().unwrap().remove(&self.start);
        reserve(Some(self.pages.start), self.pages.len()).unwrap();
    }
}

/// The allocations and the registered ranges of one card.
#[derive(Default)]
pub struct AddressSpace {
    allocations: BTreeMap<usize, Allocation>,
    /// The start and the end of each range.
    registered: BTreeMap<usize, usize>,
}

impl AddressSpace {
    pub fn register(&mut self, start: usize, bytes: usize) -> Result {
        let is_new = self.registered.range(..start + bytes).next_back().is_none_or(|(_, &end)| end <= start);
        require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "a registered range cannot be empty")?;
        require(is_new, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the range overlaps another")?;
        self.registered.insert(start, start + bytes);
        Ok(())
    }

    /// Returns how large it was.
    pub fn unregister(&mut self, start: usize) -> Result<usize> {
        let bytes = self.registered.remove(&start).map(|end| end - start);
        bytes.ok_or_else(|| violation(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "no registered range starts there"))
    }

    pub fn is_registered(&self, start: usize, bytes: usize) -> bool {
        self.registered.range(..=start).next_back().is_some_and(|(_, &end)| start + bytes <= end)
    }

    pub fn allocate(&mut self, space: MemoryKind, bytes: usize) -> Result<usize> {
        let allocation = Allocation::new(space, bytes).map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(self.allocations.entry(allocation.start).or_insert(allocation).start)
    }

    /// Returns how large it was.
    pub fn free(&mut self, space: MemoryKind, start: usize) -> Result<usize> {
        self.check(space, start, 0)?;
        let freed = self.allocations.remove(&start).map(|allocation| allocation.bytes);
        freed.ok_or_else(|| violation(CUDA_ERROR_INVALID_VALUE, "only a whole allocation can be freed"))
    }

    /// Requires the range to lie within one allocation.
    pub fn check(&self, space: MemoryKind, start: usize, bytes: usize) -> Result {
        match self.allocations.range(..=start).next_back() {
            Some((first, found)) if found.space == space && start + bytes <= first + found.bytes => Ok(()),
            _ if space == MemoryKind::Registered && self.is_registered(start, bytes) => Ok(()),
            _ => Err(violation(
                CUDA_ERROR_INVALID_VALUE,
                format!("{bytes} bytes at {start:#x} are not {space:?} memory"),
            )),
        }
    }

    /// Refuses a kernel's argument that points into another card's memory, which this process could read.
    pub fn forbid_foreign(&self, address: usize) -> Result {
        let allocated = ALLOCATED.lock().unwrap();
        let around = allocated.range(..=address).next_back().filter(|(_, end)| address < **end);
        let is_own = around.is_none_or(|(start, _)| self.allocations.contains_key(start));
        require(is_own, CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel was given another card's memory")
    }

    pub fn check_margins(&self) -> Result {
        let Some(overrun) = self.allocations.values().find(|allocation| !allocation.is_intact()) else { return Ok(()) };
        let rule = format!("a kernel wrote just outside a buffer of {} bytes", overrun.bytes);
        Err(violation(CUDA_ERROR_ILLEGAL_ADDRESS, rule))
    }
}
