//! Prepares the process for Rockchip's library: spare file descriptors, a lock on the NPU, and `malloc`'s settings.

use std::{
    fs::{File, TryLockError},
    io,
    sync::Mutex,
};

use super::{NpuError, worker::lock};

/// The library may crash when it runs out of descriptors, so some must be free before it is asked for anything new.
pub(super) fn check_descriptors() -> Result<(), NpuError> {
    let spare: [_; 8] = std::array::from_fn(|_| io::pipe());
    let Some(error) = spare.into_iter().find_map(Result::err) else { return Ok(()) };
    Err(NpuError::System(format!(
        "too few file descriptors are left ({error}); raise the limit with `ulimit -n 65536`"
    )))
}

/// Claims the real NPU until this process ends.
pub(super) fn claim_hardware() -> Result<(), NpuError> {
    static CLAIM: Mutex<Option<File>> = Mutex::new(None);
    let mut claim = lock(&CLAIM);
    if claim.is_some() {
        return Ok(());
    }
    let path = std::env::temp_dir().join("offload-npu.lock");
    let failed = |error: io::Error| NpuError::System(format!("{}: {error}", path.display()));
    // Another user's file can be locked without leave to write it.
    let file = File::create_new(&path).or_else(|_| File::open(&path)).map_err(failed)?;
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => NpuError::InUse,
        TryLockError::Error(error) => failed(error),
    })?;
    *claim = Some(file);

    // The library has been reported to unmap large blocks of `malloc`'s that were in use.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only changes where later blocks come from.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_MAX, 0)
    };
    Ok(())
}
