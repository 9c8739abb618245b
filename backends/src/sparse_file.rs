//! Lengthens a file without taking room on the disk.

use std::{fs::File, io};

/// Makes `file` `bytes` long, with a hole in the place of what it lacks.
pub fn extend_sparsely(file: &File, bytes: u64) -> io::Result<()> {
    #[cfg(windows)]
    allow_holes(file);
    file.set_len(bytes)
}

/// NTFS allocates a file's whole length unless it is marked as sparse. A refusal only leaves it at that.
#[cfg(windows)]
fn allow_holes(file: &File) {
    use std::{
        os::windows::io::AsRawHandle,
        ptr::{null, null_mut},
    };

    use windows_sys::Win32::System::{IO::DeviceIoControl, Ioctl::FSCTL_SET_SPARSE};

    let mut returned_bytes = 0;
    // SAFETY: the handle is open and synchronous, and this request takes no buffers.
    unsafe {
        DeviceIoControl(
            file.as_raw_handle(),
            FSCTL_SET_SPARSE,
            null(),
            0,
            null_mut(),
            0,
            &raw mut returned_bytes,
            null_mut(),
        )
    };
}
