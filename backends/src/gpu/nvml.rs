//! Asks NVIDIA's management library, NVML, how much of a card's memory no process holds.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    path::Path,
    ptr::null_mut,
};

use libloading::Library;

use super::Adapter;

const SUCCESS: c_int = 0;
/// The device through which Linux under WSL reaches Windows' driver.
const WSL_DEVICE: &str = "/dev/dxg";

/// `nvmlMemory_t`.
#[derive(Default)]
#[repr(C)]
struct NvmlMemory {
    total: u64,
    free: u64,
    used: u64,
}

/// `None` on other systems, where CUDA's own figure is right, and if NVML does not answer.
pub(super) fn free_bytes_under_windows(adapter: &Adapter) -> Option<u64> {
    let library =
        if cfg!(windows) { "nvml.dll" } else { Path::new(WSL_DEVICE).exists().then_some("libnvidia-ml.so.1")? };
    free_bytes(Path::new(library), adapter.pci_address.as_deref()?)
}

fn free_bytes(library: &Path, pci_address: &str) -> Option<u64> {
    type Plain = unsafe extern "C" fn() -> c_int;
    type FindDevice = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
    type ReadMemory = unsafe extern "C" fn(*mut c_void, *mut NvmlMemory) -> c_int;

    let address = CString::new(pci_address).ok()?;
    let (mut device, mut memory) = (null_mut(), NvmlMemory::default());
    // SAFETY: the library is the driver's, the signatures are those of `nvml.h`, and each call gets room for its result.
    unsafe {
        let library = Library::new(library).ok()?;
        let init = library.get::<Plain>("nvmlInit_v2").ok()?;
        let shutdown = library.get::<Plain>("nvmlShutdown").ok()?;
        let find_device = library.get::<FindDevice>("nvmlDeviceGetHandleByPciBusId_v2").ok()?;
        let read_memory = library.get::<ReadMemory>("nvmlDeviceGetMemoryInfo").ok()?;
        if init() != SUCCESS {
            return None;
        }
        let is_found = find_device(address.as_ptr(), &raw mut device) == SUCCESS;
        let is_read = is_found && read_memory(device, &raw mut memory) == SUCCESS;
        shutdown();
        is_read.then_some(memory.free)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    const MOCK: &str = r#"
        #include <string.h>
        typedef struct { unsigned long long total, free, used; } Memory;
        static int is_started;
        int nvmlInit_v2(void) { is_started = 1; return 0; }
        int nvmlShutdown(void) { is_started = 0; return 0; }
        int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **device) {
            *device = &is_started;
            return !is_started ? 1 : strcmp(address, "0000:01:00.0") ? 6 : 0;
        }
        int nvmlDeviceGetMemoryInfo(void *device, Memory *memory) {
            *memory = (Memory){ 8ull << 30, 5ull << 30, 3ull << 30 };
            return device == &is_started ? 0 : 2;
        }
    "#;

    #[test]
    fn the_free_memory_of_the_card_at_an_address_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let (source, library) = (folder.path().join("nvml.c"), folder.path().join("nvml.so"));
        assert_eq!(free_bytes(&library, "0000:01:00.0"), None);
        fs::write(&source, MOCK).unwrap();
        let built = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
        assert!(built.unwrap().success());
        assert_eq!(free_bytes(&library, "0000:01:00.0"), Some(5 << 30));
        assert_eq!(free_bytes(&library, "0000:02:00.0"), None);
    }
}
