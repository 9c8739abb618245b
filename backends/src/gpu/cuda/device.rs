//! An open CUDA card as a [`GpuDevice`]: its memory, its stream and its CUDA graphs.

use std::{ops::Range, ptr::null_mut, sync::Arc, time::Duration};

use cudarc::driver::{result, sys};
use offload_kernels::gpu::{Buffer, Slice};

use super::{
    arguments::address,
    driver::{Allocation, CudaContext, CudaEvent, CudaGraph, CudaStream, PinnedBuffer, WaitMode, call},
    launches::{self, DriverCall},
    locked::LockedPages,
    modules::Modules,
    uploader::CudaUploader,
};
use crate::{
    BackendError, MappedFile,
    gpu::{GpuCommand, GpuDevice, Recording, Staging, Submission, Uploader},
};

/// Submissions that can be told apart. Waiting for an older one waits for a newer.
const SUBMISSIONS: usize = 16;

/// The events that mark the end of a submission: one to spin on and one to sleep on, and which of them was recorded.
struct SubmissionEnd {
    spinning: CudaEvent,
    sleeping: CudaEvent,
    waiting: WaitMode,
}

impl SubmissionEnd {
    fn event(&self) -> &CudaEvent {
        if self.waiting == WaitMode::Spin { &self.spinning } else { &self.sleeping }
    }
}

/// An open CUDA card, with one stream for its kernels.
pub(super) struct CudaDevice {
    graphs: Vec<CudaGraph>,
    allocations: Vec<Allocation>,
    staging: Vec<PinnedBuffer>,
    locked: LockedPages,
    locks_files: bool,
    /// By submission, in a ring.
    ends: Vec<SubmissionEnd>,
    submitted: u64,
    modules: Modules,
    capability: i32,
    overlaps: bool,
    stream: CudaStream,
    context: Arc<CudaContext>,
}

impl CudaDevice {
    /// With `overlaps`, a kernel is launched while the one before it runs.
    pub fn new(
        context: Arc<CudaContext>,
        capability: i32,
        overlaps: bool,
        locks_files: bool,
    ) -> Result<CudaDevice, BackendError> {
        let end = |_| {
            let [spinning, sleeping] =
                [WaitMode::Spin, WaitMode::Sleep].map(|waiting| CudaEvent::create(&context, waiting));
            Ok(SubmissionEnd { spinning: spinning?, sleeping: sleeping?, waiting: WaitMode::Sleep })
        };
        Ok(CudaDevice {
            graphs: Vec::new(),
            allocations: Vec::new(),
            staging: Vec::new(),
            locked: LockedPages::default(),
            locks_files,
            ends: (0..SUBMISSIONS).map(end).collect::<Result<_, BackendError>>()?,
            submitted: 0,
            modules: Modules::new(&context, capability),
            capability,
            overlaps,
            stream: CudaStream::create(&context)?,
            context,
        })
    }

    /// The calls of `commands`, each with its function. Modules cannot be loaded in the middle of a capture.
    fn prepare(&mut self, commands: &[GpuCommand]) -> Result<Vec<(DriverCall, sys::CUfunction)>, BackendError> {
        self.context.enter()?;
        let with_function = |call| match call {
            DriverCall::Launch { ref module, ref name, shared_bytes, .. } => {
                self.modules.function(module, name, shared_bytes).map(|found| (call, found))
            }
            _ => Ok((call, null_mut())),
        };
        launches::calls(commands, &self.staging, self.capability).into_iter().map(with_function).collect()
    }

    fn enqueue(&self, calls: impl IntoIterator<Item = (DriverCall, sys::CUfunction)>) -> Result<(), BackendError> {
        let (stream, mut follows_kernel) = (self.stream.raw, false);
        // SAFETY: each kernel gets the struct that it declares, the staging ranges were checked, and no
        // memory is freed before the stream has been waited for.
        calls.into_iter().try_for_each(|(call, function)| unsafe {
            let early = follows_kernel && self.overlaps;
            follows_kernel = matches!(call, DriverCall::Launch { .. });
            match call {
                DriverCall::Launch { grid, threads, shared_bytes, mut arguments, .. } => self.stream.launch(
                    function,
                    grid.map(|blocks| blocks as u32),
                    threads,
                    shared_bytes,
                    &mut arguments,
                    early,
                ),
                DriverCall::ToDevice { from, to } => call!(cuMemcpyHtoDAsync_v2(address(to), from, to.bytes, stream)),
                DriverCall::ToHost { from, to } => call!(cuMemcpyDtoHAsync_v2(to, address(from), from.bytes, stream)),
            }
        })
    }

    fn end_submission(&mut self, waiting: WaitMode) -> Result<Submission, BackendError> {
        self.submitted += 1;
        let end = &mut self.ends[self.submitted as usize % SUBMISSIONS];
        end.waiting = waiting;
        end.event().record(&self.stream)?;
        Ok(Submission(self.submitted))
    }
}

impl GpuDevice for CudaDevice {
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
        self.staging.push(PinnedBuffer::create(&self.context, bytes)?);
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

    fn submit(&mut self, commands: &[GpuCommand]) -> Result<Submission, BackendError> {
        let calls = self.prepare(commands)?;
        self.enqueue(calls)?;
        self.end_submission(WaitMode::Sleep)
    }

    fn record(&mut self, commands: &[GpuCommand]) -> Result<Recording, BackendError> {
        let calls = self.prepare(commands)?;
        self.graphs.push(self.stream.capture(|| self.enqueue(calls))?);
        Ok(Recording(self.graphs.len() - 1))
    }

    fn replay(&mut self, recording: Recording) -> Result<Submission, BackendError> {
        self.context.enter()?;
        // SAFETY: the graph and the memory that it names are freed together.
        unsafe { call!(cuGraphLaunch(self.graphs[recording.0].raw, self.stream.raw)) }?;
        // A recording is a decode step, which takes about as long as waking a thread would.
        self.end_submission(WaitMode::Spin)
    }

    fn wait(&mut self, submission: Submission) -> Result<(), BackendError> {
        self.context.enter()?;
        let end = &self.ends[submission.0 as usize % SUBMISSIONS];
        if end.waiting == WaitMode::Spin { end.spinning.wait() } else { end.sleeping.wait_briefly_awake() }
    }

    fn duration(&mut self, submission: Submission) -> Option<Duration> {
        let [before, own] =
            [submission.0 - 1, submission.0].map(|submission| &self.ends[submission as usize % SUBMISSIONS]);
        let timed = [before.waiting, own.waiting] == [WaitMode::Spin; 2];
        let is_recent = self.submitted - submission.0 < SUBMISSIONS as u64 - 1;
        if timed && is_recent { own.spinning.since(&before.spinning) } else { None }
    }

    fn locks_files(&self) -> bool {
        self.locks_files
    }

    fn lock(&mut self, file: &Arc<MappedFile>, range: Range<usize>) -> Result<(), BackendError> {
        if !self.locks_files {
            return Err(BackendError::Failed("this card locks no read-only pages".into()));
        }
        self.locked.add(&self.context, file, range)
    }

    fn is_locked(&self, bytes: &[u8]) -> bool {
        self.locked.contain(bytes)
    }

    fn fetch(&mut self, to: Slice, bytes: &[u8]) -> Result<(), BackendError> {
        self.context.enter()?;
        self.locked.copy(&self.stream, to, bytes)
    }

    fn fetch_staged(&mut self, to: Slice, from: Staging) -> Result<(), BackendError> {
        self.context.enter()?;
        self.enqueue([(DriverCall::ToDevice { from: self.staging[from.0].at(0, to.bytes), to }, null_mut())])
    }

    fn uploader(&mut self) -> Result<Box<dyn Uploader>, BackendError> {
        self.context.enter()?;
        Ok(Box::new(CudaUploader::new(&self.context, self.locked.clone())?))
    }

    fn clear(&mut self) -> Result<(), BackendError> {
        let waited = self.stream.wait();
        self.graphs.clear();
        self.allocations.clear();
        self.staging.clear();
        self.locked = LockedPages::default();
        waited
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // If this fails the device is lost, and nothing runs any more.
        let _ = self.clear();
    }
}
