//! NVIDIA cards through the driver alone, which compiles the embedded PTX.

mod arguments;
mod attention;
mod driver;
mod launches;
mod modules;
mod products;
mod uploader;

use std::{ptr::null_mut, sync::Arc, time::Duration};

use cudarc::driver::{
    result,
    sys::{self, CUdevice_attribute as Attribute},
};
use offload_kernels::gpu::{Buffer, Slice};

use self::{
    arguments::address,
    driver::{Allocation, Context, Event, Graph, Pinned, Stream, Waiting, call, check, get},
    launches::Step,
    modules::Modules,
    uploader::CudaUploader,
};
use super::{Adapter, Api, Command, Device, Kind, Recording, Staging, Ticket, Uploader};
use crate::BackendError;

/// The CUDA version whose PTX is embedded, as the driver counts them.
const OLDEST_DRIVER: i32 = 12020;
/// Turing, the first with integer tensor cores.
const OLDEST_CAPABILITY: i32 = 75;
/// From this capability and this driver, a kernel may start before the one before it has ended, in a graph too.
const OVERLAP_FROM: [i32; 2] = [90, 12030];
/// Submissions that can be told apart. Waiting for an older one waits for a newer.
const TICKETS: usize = 16;

/// Every card that the driver knows, or why there is no driver.
pub fn adapters() -> Result<Vec<Adapter>, String> {
    // SAFETY: this loads the system's driver library, whose initialisers are trusted.
    if !unsafe { sys::is_culib_present() } {
        return Err("no NVIDIA driver is installed".into());
    }
    // SAFETY: the library is there, and each call gets room for its result.
    let found = unsafe { call!(cuInit(0)).and_then(|()| Ok((get!(cuDriverGetVersion())?, get!(cuDeviceGetCount())?))) };
    let (version, count) = found.map_err(|error| error.to_string())?;
    (0..count).map(|index| describe(index, version).map_err(|error| error.to_string())).collect()
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<i32, BackendError> {
    // SAFETY: the driver checks both numbers.
    unsafe { get!(cuDeviceGetAttribute(attribute, device)) }
}

fn capability(device: sys::CUdevice) -> Result<i32, BackendError> {
    let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

fn describe(index: i32, driver_version: i32) -> Result<Adapter, BackendError> {
    // SAFETY: the driver checks the index.
    let device = unsafe { get!(cuDeviceGet(index)) }?;
    let name =
        result::device::get_name(device).or_else(|error| check("cuDeviceGetName", error.0).map(|()| String::new()))?;
    let kind = match attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? {
        _ if name.to_lowercase().contains("simulator") => Kind::Software,
        0 => Kind::Discrete,
        _ => Kind::Integrated,
    };
    let unusable = match capability(device)? {
        old @ ..OLDEST_CAPABILITY => {
            Some(format!("its compute capability is {}.{}, and the CUDA kernels need 7.5", old / 10, old % 10))
        }
        _ if driver_version < OLDEST_DRIVER => Some("the CUDA kernels need driver 535 or later".into()),
        _ => None,
    };
    // SAFETY: the device exists.
    let total_bytes = Some(unsafe { get!(cuDeviceTotalMem_v2(device)) }? as u64);
    Ok(Adapter { api: Api::Cuda, index: index as usize, name, kind, total_bytes, unusable })
}

/// Opens one of the [`adapters`].
pub fn open(adapter: &Adapter) -> Result<Box<dyn Device>, BackendError> {
    // SAFETY: the driver checks the index.
    let (device, version) = unsafe { (get!(cuDeviceGet(adapter.index as i32))?, get!(cuDriverGetVersion())?) };
    let (context, capability) = (Context::new(device)?, capability(device)?);
    let end = |_| {
        let [spinning, sleeping] = [Waiting::Spin, Waiting::Sleep].map(|waiting| Event::create(&context, waiting));
        Ok(End { spinning: spinning?, sleeping: sleeping?, waiting: Waiting::Sleep })
    };
    Ok(Box::new(CudaDevice {
        graphs: Vec::new(),
        allocations: Vec::new(),
        staging: Vec::new(),
        ends: (0..TICKETS).map(end).collect::<Result<_, BackendError>>()?,
        submitted: 0,
        modules: Modules::new(&context, capability),
        overlaps: capability >= OVERLAP_FROM[0] && version >= OVERLAP_FROM[1],
        stream: Stream::create(&context)?,
        context,
    }))
}

/// Marks the end of a submission.
struct End {
    spinning: Event,
    sleeping: Event,
    waiting: Waiting,
}

impl End {
    fn event(&self) -> &Event {
        if self.waiting == Waiting::Spin { &self.spinning } else { &self.sleeping }
    }
}

struct CudaDevice {
    graphs: Vec<Graph>,
    allocations: Vec<Allocation>,
    staging: Vec<Pinned>,
    /// By ticket, in a ring.
    ends: Vec<End>,
    submitted: u64,
    modules: Modules,
    overlaps: bool,
    stream: Stream,
    context: Arc<Context>,
}

impl CudaDevice {
    /// The steps of `commands`, each with its function. Modules cannot be loaded in the middle of a capture.
    fn prepare(&mut self, commands: &[Command]) -> Result<Vec<(Step, sys::CUfunction)>, BackendError> {
        self.context.enter()?;
        let with_function = |step| match step {
            Step::Launch { ref module, ref name, .. } => self.modules.function(module, name).map(|found| (step, found)),
            _ => Ok((step, null_mut())),
        };
        launches::steps(commands, &self.staging).into_iter().map(with_function).collect()
    }

    fn enqueue(&self, steps: Vec<(Step, sys::CUfunction)>) -> Result<(), BackendError> {
        let (stream, mut follows_kernel) = (self.stream.raw, false);
        // SAFETY: each kernel gets the struct that it declares, the staging ranges were checked, and no
        // memory is freed before the stream has been waited for.
        steps.into_iter().try_for_each(|(step, function)| unsafe {
            let early = std::mem::replace(&mut follows_kernel, matches!(step, Step::Launch { .. })) && self.overlaps;
            match step {
                Step::Launch { grid, threads, mut arguments, .. } => {
                    self.stream.launch(function, grid.map(|blocks| blocks as u32), threads, &mut arguments, early)
                }
                Step::ToDevice { from, to } => call!(cuMemcpyHtoDAsync_v2(address(to), from, to.bytes, stream)),
                Step::ToHost { from, to } => call!(cuMemcpyDtoHAsync_v2(to, address(from), from.bytes, stream)),
            }
        })
    }

    fn end_submission(&mut self, waiting: Waiting) -> Result<Ticket, BackendError> {
        self.submitted += 1;
        let end = &mut self.ends[self.submitted as usize % TICKETS];
        end.waiting = waiting;
        end.event().record(&self.stream)?;
        Ok(Ticket(self.submitted))
    }
}

impl Device for CudaDevice {
    fn max_buffer_bytes(&self) -> usize {
        isize::MAX as usize
    }

    fn free_bytes(&self) -> Option<u64> {
        self.context.enter().ok()?;
        result::mem_get_info().ok().map(|(free, _)| free as u64)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Slice, BackendError> {
        self.context.enter()?;
        let allocation = Allocation::create(&self.context, bytes)?;
        let slice = Slice { buffer: Buffer(allocation.raw), offset: 0, bytes };
        self.allocations.push(allocation);
        Ok(slice)
    }

    fn allocate_inbound(&mut self, bytes: usize) -> Result<Staging, BackendError> {
        self.context.enter()?;
        self.staging.push(Pinned::create(&self.context, bytes)?);
        Ok(Staging(self.staging.len() - 1))
    }

    fn allocate_outbound(&mut self, bytes: usize) -> Result<Staging, BackendError> {
        self.allocate_inbound(bytes)
    }

    fn write(&mut self, to: Staging, offset: usize, bytes: &[u8]) -> Result<(), BackendError> {
        self.staging[to.0].write(offset, bytes);
        Ok(())
    }

    fn read(&mut self, from: Staging, offset: usize, bytes: &mut [u8]) -> Result<(), BackendError> {
        self.staging[from.0].read(offset, bytes);
        Ok(())
    }

    fn submit(&mut self, commands: &[Command]) -> Result<Ticket, BackendError> {
        let steps = self.prepare(commands)?;
        self.enqueue(steps)?;
        self.end_submission(Waiting::Sleep)
    }

    fn record(&mut self, commands: &[Command]) -> Result<Recording, BackendError> {
        let steps = self.prepare(commands)?;
        self.graphs.push(self.stream.capture(|| self.enqueue(steps))?);
        Ok(Recording(self.graphs.len() - 1))
    }

    fn replay(&mut self, recording: Recording) -> Result<Ticket, BackendError> {
        self.context.enter()?;
        // SAFETY: the graph and the memory that it names are freed together.
        unsafe { call!(cuGraphLaunch(self.graphs[recording.0].raw, self.stream.raw)) }?;
        // A recording is a decode step, which takes about as long as waking a thread would.
        self.end_submission(Waiting::Spin)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<(), BackendError> {
        self.context.enter()?;
        let end = &self.ends[ticket.0 as usize % TICKETS];
        if end.waiting == Waiting::Spin { end.spinning.wait() } else { end.sleeping.wait_briefly_awake() }
    }

    fn duration(&mut self, ticket: Ticket) -> Option<Duration> {
        let [before, own] = [ticket.0 - 1, ticket.0].map(|ticket| &self.ends[ticket as usize % TICKETS]);
        let timed = [before.waiting, own.waiting] == [Waiting::Spin; 2];
        (timed && self.submitted - ticket.0 < TICKETS as u64 - 1).then(|| own.spinning.since(&before.spinning))?
    }

    fn uploader(&mut self) -> Result<Box<dyn Uploader>, BackendError> {
        self.context.enter()?;
        Ok(Box::new(CudaUploader::new(&self.context)?))
    }

    fn clear(&mut self) -> Result<(), BackendError> {
        let waited = self.stream.wait();
        self.graphs.clear();
        self.allocations.clear();
        self.staging.clear();
        waited
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // If this fails the device is lost, and nothing runs any more.
        let _ = self.clear();
    }
}
