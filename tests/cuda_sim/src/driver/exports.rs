//! The CUDA driver's symbols, which this library exports. Handles and device addresses are word-sized, and results are
//! written through references.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_READ_ONLY, CUevent_flags, CUfunction_attribute, CUlaunchAttributeID, CUlaunchConfig,
    CUstreamCaptureMode,
};

use super::card::CardState;
use super::memory::MemoryKind;
use super::module::{DRIVER_VERSION, KernelLaunch, Module};
use super::stream::{Event, Stream, StreamWork, Timestamp};
use super::{CARDS, Result, VISIBLE, require, violation, with_card};
use crate::{CardCounters, CardFault, CardModel};

const NAME: &CStr = c"CUDA simulator";
const POSING_NAME: &CStr = c"Mock card";
/// Few, so that kernels which size their grids by it stay quick.
const MULTIPROCESSORS: u32 = 4;
/// Far from those of real cards.
const PCI_DOMAIN: u32 = 0xfff0;

static INITIALISED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The current context's handle: its card's number plus one, or zero.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

type Out<'a, T> = &'a mut MaybeUninit<T>;

fn initialised() -> Result {
    require(INITIALISED.load(Ordering::Relaxed), CUDA_ERROR_NOT_INITIALIZED, "cuInit comes first")
}

fn on_device<T>(device: c_int, action: impl FnOnce(&mut CardState) -> Result<T>) -> Result<T> {
    initialised()?;
    with_card(device as usize, action).unwrap_or_else(|| Err(violation(CUDA_ERROR_INVALID_DEVICE, "no such device")))
}

fn in_context<T>(action: impl FnOnce(&mut CardState) -> Result<T>) -> Result<T> {
    require(CURRENT.get() > 0, CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context")?;
    on_device(CURRENT.get() as c_int - 1, |card| card.enter().and_then(|()| action(card)))
}

/// Repeats a wait while the work is stalled, leaving the card to other threads in between.
fn blocking(wait: impl Fn(&mut CardState) -> Result) -> Result {
    loop {
        match in_context(&wait) {
            Err(error) if error.code == CUDA_ERROR_NOT_READY => std::thread::sleep(Duration::from_millis(1)),
            outcome => return outcome,
        }
    }
}

/// Violations are counted and printed, since a caller may ignore a result.
fn report(function: &str, outcome: Result) -> CUresult {
    let Err(error) = outcome else { return CUDA_SUCCESS };
    if let Some(rule) = error.violation {
        eprintln!("CUDA simulator: {function}: {rule}");
        let blamed = CURRENT.get().checked_sub(1).unwrap_or(VISIBLE.with_borrow(|visible| visible[0]));
        with_card(blamed, |card| card.counters.violations += 1);
    }
    error.code
}

/// Defines exported functions. A body may use `?`. One that names a card runs in the current context.
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $(on $card:ident)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(clippy::redundant_closure_call, reason = "the closure is what `?` leaves")]
        unsafe extern "C" fn $name($($parameter: $type),*) -> CUresult {
            report(stringify!($name), export!(@run $($card)? $body))
        }
    )*};
    (@run $card:ident $body:block) => { in_context(|$card| { $body; Ok(()) }) };
    (@run $body:block) => { (|| { $body; Ok(()) })() };
}

export! {
    fn cuInit(flags: c_uint) {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be zero")?;
        INITIALISED.store(true, Ordering::Relaxed);
    }
    fn cuDriverGetVersion(version: Out<c_int>) {
        version.write(DRIVER_VERSION);
    }
    fn cuGetErrorName(error: CUresult, name: Out<*const c_char>) {
        name.write(CString::new(format!("{error:?}")).unwrap().into_raw());
    }
    fn cuGetErrorString(_error: CUresult, text: Out<*const c_char>) {
        text.write(c"reported by the simulator".as_ptr());
    }

    fn cuDeviceGetCount(count: Out<c_int>) {
        initialised()?;
        count.write(VISIBLE.with_borrow(Vec::len) as c_int);
    }
    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        initialised()?;
        let number = VISIBLE.with_borrow(|visible| visible.get(ordinal as usize).copied());
        device.write(number.ok_or_else(|| violation(CUDA_ERROR_INVALID_DEVICE, "no device has this ordinal"))? as c_int);
    }
    fn cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int) {
        let own = on_device(device, |card| Ok(if card.model.poses_as_real { POSING_NAME } else { NAME }))?;
        require(length > own.count_bytes() as c_int, CUDA_ERROR_INVALID_VALUE, "no room")?;
        // SAFETY: the caller has room for `length`.
        unsafe { name.copy_from_nonoverlapping(own.as_ptr(), own.count_bytes() + 1) };
    }
    fn cuDeviceGetAttribute(value: Out<u32>, attribute: CUdevice_attribute, device: c_int) {
        value.write(on_device(device, |card| match attribute {
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => Ok(card.model.capability / 10),
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => Ok(card.model.capability % 10),
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => Ok(MULTIPROCESSORS),
            CU_DEVICE_ATTRIBUTE_INTEGRATED | CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID => Ok(0),
            CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED => Ok(card.model.locks_files.into()),
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID => Ok(PCI_DOMAIN),
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => Ok(device as u32),
            _ => Err(violation(CUDA_ERROR_NOT_SUPPORTED, format!("{attribute:?} is not modelled"))),
        })?);
    }
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) {
        bytes.write(on_device(device, |card| Ok(card.model.bytes))?);
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) {
        on_device(device, CardState::retain)?;
        context.write(device as usize + 1);
    }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        on_device(device, CardState::release)?;
    }
    fn cuCtxSetCurrent(context: usize) {
        initialised()?;
        let exists = context == 0 || with_card(context - 1, |card| card.counters.retained > 0) == Some(true);
        require(exists, CUDA_ERROR_INVALID_CONTEXT, "there is no such context")?;
        CURRENT.set(context);
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) on card {
        free.write(card.free_bytes());
        total.write(card.model.bytes);
    }
    fn cuMemAlloc_v2(address: Out<usize>, bytes: usize) on card {
        address.write(card.allocate(MemoryKind::Device, bytes)?);
    }
    fn cuMemFree_v2(address: usize) on card {
        card.free(MemoryKind::Device, address)?;
    }
    fn cuMemHostAlloc(address: Out<usize>, bytes: usize, _flags: c_uint) on card {
        address.write(card.allocate(MemoryKind::Pinned, bytes)?);
    }
    fn cuMemHostGetDevicePointer_v2(mapped: Out<usize>, address: usize, flags: c_uint) on card {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be zero")?;
        card.context.memory.check(MemoryKind::Pinned, address, 1)?;
        mapped.write(address);
    }
    fn cuMemFreeHost(address: usize) on card {
        card.free(MemoryKind::Pinned, address)?;
    }
    fn cuMemHostRegister_v2(address: usize, bytes: usize, flags: c_uint) on card {
        // Files are mapped for reading only, and such memory needs this flag.
        require(flags & CU_MEMHOSTREGISTER_READ_ONLY != 0, CUDA_ERROR_INVALID_VALUE, "only read-only memory is modelled")?;
        card.register(address, bytes)?;
    }
    fn cuMemHostUnregister(address: usize) on card {
        card.counters.registered_bytes -= card.context.memory.unregister(address)?;
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) on card {
        let space = if card.context.memory.is_registered(from, bytes) { MemoryKind::Registered } else { MemoryKind::Pinned };
        card.enqueue(stream, StreamWork::Copy { to: (MemoryKind::Device, to), from: (space, from), bytes })?;
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) on card {
        card.enqueue(stream, StreamWork::Copy { to: (MemoryKind::Pinned, to), from: (MemoryKind::Device, from), bytes })?;
    }

    fn cuStreamCreate(stream: Out<usize>, _flags: c_uint) on card {
        stream.write(card.context.streams.insert(Stream::default()));
    }
    fn cuStreamSynchronize(stream: usize) {
        blocking(|card| card.wait_for_stream(stream))?;
    }
    fn cuStreamDestroy_v2(stream: usize) on card {
        // Its work still happens.
        card.run_until(stream, &Timestamp::default())?;
        card.context.streams.remove(stream)?;
    }

    fn cuEventCreate(event: Out<usize>, flags: c_uint) on card {
        let timed = flags & CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint == 0;
        event.write(card.context.events.insert(Event { timed, latest: None }));
    }
    fn cuEventRecord(event: usize, stream: usize) on card {
        card.record(event, stream)?;
    }
    fn cuEventQuery(event: usize) on card {
        card.wait_for_event(event, true)?;
    }
    fn cuEventSynchronize(event: usize) {
        blocking(|card| card.wait_for_event(event, false))?;
    }
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) on card {
        milliseconds.write((card.time_of(end)? - card.time_of(start)?).as_secs_f32() * 1e3);
    }
    fn cuEventDestroy_v2(event: usize) on card {
        card.context.events.remove(event)?;
    }

    fn cuModuleLoadData(module: Out<usize>, image: *const c_char) on card {
        card.context.streams.forbid_captures()?;
        // SAFETY: PTX is passed as a C string.
        let image = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        module.write(card.context.modules.insert(Module::load(&image, card.model.capability)?));
    }
    fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const c_char) on card {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        function.write(card.context.functions.insert(card.context.modules.get(module)?.function(module, &name)?));
    }
    fn cuFuncSetAttribute(function: usize, attribute: CUfunction_attribute, value: c_int) on card {
        let is_modelled = attribute == CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        require(is_modelled, CUDA_ERROR_NOT_SUPPORTED, &format!("{attribute:?} is not modelled"))?;
        card.context.functions.get(function)?.allow_shared(value as u32, card.model.capability)?;
    }
    fn cuModuleUnload(module: usize) on card {
        card.context.streams.forbid_captures()?;
        card.context.modules.remove(module)?;
    }
    fn cuLaunchKernelEx(config: &CUlaunchConfig, function: usize, parameters: Option<&*const u8>, extra: *const c_void) on card {
        let Some(&arguments) = parameters.filter(|_| extra.is_null()) else {
            return Err(violation(CUDA_ERROR_NOT_SUPPORTED, "`extra` is not modelled"));
        };
        let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
        let block = [config.blockDimX, config.blockDimY, config.blockDimZ];
        let function = card.context.functions.get(function)?.clone();
        for index in 0..config.numAttrs as usize {
            // SAFETY: the caller passes this many.
            let id = unsafe { (*config.attrs.add(index)).id };
            let is_early = id == CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            require(is_early, CUDA_ERROR_NOT_SUPPORTED, &format!("{id:?} is not modelled"))?;
            require(function.waits, CUDA_ERROR_INVALID_VALUE, "a kernel that starts early must wait before any access")?;
            card.counters.early_launches += 1;
        }
        // SAFETY: the caller passes the kernel's parameters.
        let launch = unsafe { KernelLaunch::new(function, grid, block, config.sharedMemBytes, arguments) };
        card.enqueue(config.hStream as usize, StreamWork::Kernel(launch?))?;
    }

    fn cuStreamBeginCapture_v2(stream: usize, mode: CUstreamCaptureMode) on card {
        card.context.streams.get(stream)?.begin_capture(mode)?;
        card.counters.captures += 1;
    }
    fn cuStreamEndCapture(stream: usize, graph: Out<usize>) on card {
        graph.write(0);
        graph.write(card.context.graphs.insert(card.context.streams.get(stream)?.end_capture()?));
    }
    fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, flags: u64) on card {
        require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "no flag is modelled")?;
        executable.write(card.context.executables.insert(card.context.graphs.get(graph)?.clone()));
    }
    fn cuGraphUpload(executable: usize, stream: usize) on card {
        card.context.executables.get(executable)?;
        card.context.streams.get(stream)?.forbid_capture()?;
    }
    fn cuGraphLaunch(executable: usize, stream: usize) on card {
        let graph = card.context.executables.get(executable)?.clone();
        card.enqueue(stream, StreamWork::Graph(graph))?;
    }
    fn cuGraphDestroy(graph: usize) on card {
        card.context.graphs.remove(graph)?;
    }
    fn cuGraphExecDestroy(executable: usize) on card {
        card.context.executables.remove(executable)?;
    }
}

// What `control` calls, beside the driver's own symbols.

#[unsafe(no_mangle)]
extern "C" fn simulator_insert(model: CardModel, is_alone: bool) -> usize {
    let mut cards = CARDS.lock().unwrap();
    let number = cards.len();
    cards.push(Arc::new(Mutex::new(CardState::new(model))));
    VISIBLE.with_borrow_mut(|visible| {
        if is_alone {
            visible.clear();
        }
        visible.push(number);
    });
    number
}

#[unsafe(no_mangle)]
extern "C" fn simulator_inject(number: usize, fault: CardFault) {
    with_card(number, |card| card.inject(fault));
}

#[unsafe(no_mangle)]
extern "C" fn simulator_counters(number: usize) -> CardCounters {
    with_card(number, |card| card.counters).unwrap_or_default()
}
