//! Software prefetch into the second-level cache, for memory that is not needed at once.

use super::simd::LINE_BYTES;

/// Starts to bring `count` bytes into the second-level cache. Any address will do.
#[inline]
pub fn prefetch(start: *const u8, count: usize) {
    for offset in (0..count).step_by(LINE_BYTES) {
        let address = start.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
        let _ = address;
    }
}
