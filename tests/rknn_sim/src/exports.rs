//! The C functions that `librknnrt.so` exports. Pointers are references, so that C's null is `None`.

use std::{ffi::c_void, slice};

use crate::{
    NpuCounters, NpuFault,
    abi::*,
    npu::{CallError, CallResult, MatmulRun, npu, require},
};

/// Runs a call, reports any rule that it broke, and turns its error into the vendor's code.
fn to_error_code<T>(function: &str, call: impl FnOnce() -> CallResult<T>) -> Result<T, i32> {
    call().map_err(|refusal| match refusal {
        CallError::Failure(code) => code,
        CallError::Violation(code, rule) => {
            eprintln!("rknn_sim: {function}: {rule}");
            npu().counters.violations += 1;
            code
        }
    })
}

fn status(function: &str, call: impl FnOnce() -> CallResult) -> i32 {
    to_error_code(function, call).err().unwrap_or(0)
}

fn non_null<T>(pointer: Option<T>) -> CallResult<T> {
    pointer.ok_or(CallError::Violation(BAD_PARAMETER, "a pointer is null".into()))
}

#[unsafe(no_mangle)]
extern "C" fn rknn_matmul_create(
    handle: Option<&mut u64>,
    info: Option<&MatmulInfo>,
    io: Option<&mut MatmulIoAttr>,
) -> i32 {
    status("create", || {
        let info = non_null(info)?;
        *non_null(handle)? = npu().create(info, &[info.shape], false, slice::from_mut(non_null(io)?))?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rknn_matmul_create_dynamic_shape(
    handle: Option<&mut u64>,
    info: Option<&MatmulInfo>,
    count: i32,
    shapes: *const MatmulShape,
    io: *mut MatmulIoAttr,
) -> i32 {
    status("create_dynamic_shape", || {
        require(count > 0 && !shapes.is_null() && !io.is_null(), "there must be shapes")?;
        let count = count as usize;
        // SAFETY: the caller passes arrays of that length.
        let (shapes, io) = unsafe { (slice::from_raw_parts(shapes, count), slice::from_raw_parts_mut(io, count)) };
        *non_null(handle)? = npu().create(non_null(info)?, shapes, true, io)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rknn_matmul_set_dynamic_shape(handle: u64, shape: Option<&MatmulShape>) -> i32 {
    status("set_dynamic_shape", || npu().set_shape(handle, *non_null(shape)?))
}

#[unsafe(no_mangle)]
extern "C" fn rknn_matmul_set_io_mem(
    handle: u64,
    mem: Option<&TensorMem>,
    attribute: Option<&MatmulTensorAttr>,
) -> i32 {
    status("set_io_mem", || npu().bind(handle, non_null(mem)?.priv_data.addr(), non_null(attribute)?))
}

#[unsafe(no_mangle)]
extern "C" fn rknn_matmul_set_core_mask(handle: u64, mask: u32) -> i32 {
    status("set_core_mask", || npu().set_core(handle, mask))
}

#[unsafe(no_mangle)]
extern "C" fn rknn_matmul_run(handle: u64) -> i32 {
    status("run", || {
        let MatmulRun { layout, buffers: [a, b, c], wrong } = npu().start(handle)?;
        let rows = a.allocation.read()[a.range].to_vec();
        let (mut result, saturations) = layout.compute(&rows, &b.allocation.read()[b.range]);
        if wrong {
            result.iter_mut().step_by(4).for_each(|byte| *byte ^= 1);
        }
        c.allocation.write()[c.range][..result.len()].copy_from_slice(&result);
        npu().finish(saturations);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rknn_matmul_destroy(handle: u64) -> i32 {
    status("destroy", || npu().destroy(handle))
}

#[unsafe(no_mangle)]
extern "C" fn rknn_create_mem(handle: u64, bytes: u32) -> Option<Box<TensorMem>> {
    rknn_create_mem2(handle, bytes.into(), 0)
}

#[unsafe(no_mangle)]
extern "C" fn rknn_create_mem2(handle: u64, bytes: u64, flags: u64) -> Option<Box<TensorMem>> {
    let allocate = || {
        require(flags <= 1, "only cacheable memory is modelled")?;
        npu().allocate(handle, bytes as usize)
    };
    to_error_code("create_mem", allocate).ok().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn rknn_create_mem_from_fd(
    handle: u64,
    fd: i32,
    base: *mut c_void,
    bytes: u32,
    at: i32,
) -> Option<Box<TensorMem>> {
    to_error_code("create_mem_from_fd", || npu().view(handle, fd, base.cast(), bytes, at)).ok().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn rknn_destroy_mem(handle: u64, mem: Option<Box<TensorMem>>) -> i32 {
    status("destroy_mem", || npu().free(handle, non_null(mem)?.priv_data.addr()))
}

#[unsafe(no_mangle)]
extern "C" fn rknn_mem_sync(handle: u64, mem: Option<&TensorMem>, mode: u32) -> i32 {
    status("mem_sync", || {
        require((1..=3).contains(&mode), "the sync mode is 1, 2 or 3")?;
        let region = npu().region_to_sync(handle, non_null(mem)?.priv_data.addr())?;
        if mode & TO_DEVICE != 0 {
            region.sync_to_device();
        }
        if mode & FROM_DEVICE != 0 {
            region.sync_from_device();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rknn_query(handle: u64, command: u32, out: Option<&mut SdkVersion>, bytes: u32) -> i32 {
    status("query", || {
        require(command == 5 && bytes as usize == size_of::<SdkVersion>(), "only the query for versions is modelled")?;
        for (field, text) in non_null(out)?.iter_mut().zip(npu().versions(handle)?) {
            field.fill(0);
            field[..text.len()].copy_from_slice(text.as_bytes());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rknn_sim_is_simulator() -> bool {
    !npu().faults.contains(&NpuFault::Disguised)
}

#[unsafe(no_mangle)]
extern "C" fn rknn_sim_inject(fault: NpuFault) {
    npu().faults.push(fault);
}

#[unsafe(no_mangle)]
extern "C" fn rknn_sim_counters() -> NpuCounters {
    npu().counters
}
