//! Raises the process's limit on open files.

/// Raises the limit to 65,536 where it may. The usual one is 1,024, or 256 on macOS, and each of a model's files and
/// each allocation on the NPU holds a descriptor.
pub fn raise_descriptor_limit() {
    #[cfg(unix)]
    {
        use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
        // If this fails, running out is reported where it happens.
        let _ = getrlimit(RLIMIT_NOFILE)
            .and_then(|(soft, hard)| setrlimit(RLIMIT_NOFILE, hard.min(65_536).max(soft), hard));
    }
}
