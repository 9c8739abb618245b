//! Loads the embedded PTX. The driver compiles a module when it is first needed, and caches the result on disk.

use std::{collections::HashMap, ffi::CString, io::Read, sync::Arc};

use cudarc::driver::sys;
use flate2::read::GzDecoder;
use offload_kernels::gpu::{PTX_SM_75, PTX_SM_80};

use super::driver::{CudaContext, OwnedHandle, call, get};
use crate::BackendError;

/// Starts the line that names each module.
const MARK: &str = "//// ";

/// Hides a line of PTX from older cards, as a comment.
const FROM_SM_90: &str = "//sm_90 ";

/// The PTX for one card, and those of its modules that have been loaded.
pub(super) struct Modules {
    context: Arc<CudaContext>,
    ptx: String,
    loaded: HashMap<String, OwnedHandle<sys::CUmodule>>,
}

impl Modules {
    pub fn new(context: &Arc<CudaContext>, capability: i32) -> Self {
        let mut ptx = String::new();
        let compressed = if capability >= 80 { PTX_SM_80 } else { PTX_SM_75 };
        GzDecoder::new(compressed).read_to_string(&mut ptx).expect("the embedded PTX is gzipped text");
        if capability >= 90 {
            ptx = ptx.replace(".target sm_80", ".target sm_90").replace(FROM_SM_90, "");
        }
        Modules { context: Arc::clone(context), ptx, loaded: HashMap::new() }
    }

    /// A kernel, which may then be launched with `shared_bytes` of dynamic shared memory.
    pub fn function(&mut self, module: &str, name: &str, shared_bytes: u32) -> Result<sys::CUfunction, BackendError> {
        let c_string = |text: &str| CString::new(text).expect("PTX holds no zero byte");
        if !self.loaded.contains_key(module) {
            let source = self.ptx.split(MARK).find_map(|part| part.strip_prefix(module)?.strip_prefix('\n'));
            let source = c_string(source.expect("every format has a module"));
            // SAFETY: the text ends in a zero, and the two calls are a pair.
            let loaded = unsafe {
                OwnedHandle::new(&self.context, get!(cuModuleLoadData(source.as_ptr().cast()))?, sys::cuModuleUnload)
            };
            self.loaded.insert(module.into(), loaded);
        }
        // SAFETY: the module is loaded, and the name ends in a zero.
        let function = unsafe { get!(cuModuleGetFunction(self.loaded[module].raw, c_string(name).as_ptr())) }?;
        if shared_bytes > 0 {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function was just found.
            unsafe { call!(cuFuncSetAttribute(function, limit, shared_bytes as i32)) }?;
        }
        Ok(function)
    }
}
