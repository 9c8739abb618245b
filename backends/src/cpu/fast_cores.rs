//! Counts a hybrid processor's performance cores on Windows and macOS, which place threads on them first.

/// The number of physical cores of the fastest kind. `None` if all cores are alike.
#[cfg(windows)]
pub(super) fn count() -> Option<usize> {
    use std::{collections::BTreeMap, ptr::null_mut};

    use windows_sys::Win32::System::SystemInformation::{GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION};

    const ENTRY_BYTES: usize = size_of::<SYSTEM_CPU_SET_INFORMATION>();
    let mut bytes = 0;
    // SAFETY: without a buffer, the call only writes the size that it needs.
    unsafe { GetSystemCpuSetInformation(null_mut(), 0, &raw mut bytes, null_mut(), 0) };
    let mut entries = vec![SYSTEM_CPU_SET_INFORMATION::default(); (bytes as usize).div_ceil(ENTRY_BYTES)];
    // SAFETY: the buffer has that size.
    let is_filled =
        unsafe { GetSystemCpuSetInformation(entries.as_mut_ptr(), bytes, &raw mut bytes, null_mut(), 0) } != 0;
    if !is_filled || entries.iter().any(|entry| entry.Size as usize != ENTRY_BYTES) {
        return None;
    }
    let mut classes = BTreeMap::new();
    for entry in &entries {
        // SAFETY: the union has this one member, of plain numbers.
        let logical_core = unsafe { entry.Anonymous.CpuSet };
        classes.insert((logical_core.Group, logical_core.CoreIndex), logical_core.EfficiencyClass);
    }
    // The higher the class, the faster the core.
    let fastest = classes.values().max()?;
    let fast = classes.values().filter(|&class| class == fastest).count();
    (fast < classes.len()).then_some(fast)
}

/// The number of physical cores of the fastest kind. `None` if all cores are alike.
#[cfg(target_os = "macos")]
pub(super) fn count() -> Option<usize> {
    let number = |name: &std::ffi::CStr| {
        let (mut value, mut bytes) = (0_u32, size_of::<u32>());
        // SAFETY: the name ends in a zero, and `value` has the size given.
        let status = unsafe {
            nix::libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &raw mut bytes, std::ptr::null_mut(), 0)
        };
        (status == 0).then_some(value as usize)
    };
    if number(c"hw.nperflevels")? > 1 { number(c"hw.perflevel0.physicalcpu") } else { None }
}

/// Linux names the cores themselves, which [`Topology`](super::Topology) reads.
#[cfg(not(any(windows, target_os = "macos")))]
pub(super) fn count() -> Option<usize> {
    None
}
