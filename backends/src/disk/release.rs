//! Gives pages of anonymous memory back to the system at once, so that `--ram` holds.

use std::ops::Range;

use memmap2::MmapRaw;

use crate::weights::whole_pages;

/// Frees the whole pages in a `range` of `memory`. They stay mapped. A refusal only leaves them where they are.
///
/// # Safety
/// Nothing may use them, now or later.
pub(super) unsafe fn release(memory: &MmapRaw, range: Range<usize>) {
    assert!(range.end <= memory.len());
    if let Some(pages) = whole_pages(range) {
        // SAFETY: the pages lie within the mapping, and the caller has given them up.
        unsafe { release_pages(memory.as_mut_ptr().add(pages.start).cast(), pages.len()) };
    }
}

/// Linux frees them at this advice. A fixed mapping that it refused could leave a hole for another mapping to take.
#[cfg(target_os = "linux")]
unsafe fn release_pages(start: *mut std::ffi::c_void, bytes: usize) {
    // SAFETY: the caller owns the pages, and has no use for what they hold.
    unsafe { nix::libc::madvise(start, bytes, nix::libc::MADV_DONTNEED) };
}

/// Maps fresh pages over them. macOS takes `MADV_DONTNEED` as a mere hint, and keeps what they hold.
#[cfg(all(unix, not(target_os = "linux")))]
unsafe fn release_pages(start: *mut std::ffi::c_void, bytes: usize) {
    use nix::libc::{MAP_ANON, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap};

    let flags = MAP_FIXED | MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
    // SAFETY: the caller owns the pages, and the new ones go with the mapping that holds them.
    unsafe { mmap(start, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) };
}

/// Marks their contents as not worth keeping, and takes them out of the working set. A view cannot be decommitted.
#[cfg(windows)]
unsafe fn release_pages(start: *mut std::ffi::c_void, bytes: usize) {
    use windows_sys::Win32::System::Memory::{MEM_RESET, PAGE_READWRITE, VirtualAlloc, VirtualUnlock};

    // SAFETY: the caller owns the pages, whose view is backed by the paging file, as `MEM_RESET` requires.
    // On pages that are not locked, `VirtualUnlock` reports an error and trims them.
    unsafe {
        VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
        VirtualUnlock(start, bytes);
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::cpu::memory::reserve;

    #[test]
    fn only_the_whole_pages_of_the_range_are_emptied() {
        let mut filled = reserve(1 << 20).unwrap();
        filled.fill(1);
        let memory = MmapRaw::from(filled);
        // SAFETY: nothing else has the memory, and it stays mapped.
        let bytes = unsafe {
            release(&memory, 100..200 << 10);
            std::slice::from_raw_parts(memory.as_ptr(), memory.len())
        };
        let emptied = Vec::from_iter((0..bytes.len()).filter(|&index| bytes[index] == 0));
        assert_eq!(emptied, Vec::from_iter(64 << 10..192 << 10));
    }
}
