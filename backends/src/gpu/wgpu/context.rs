//! An open wgpu device and its buffers. Every failure of wgpu's becomes an error here.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use offload_kernels::gpu::{Buffer, Slice, wgsl::READ_AHEAD};
use wgpu::{BufferUsages, ErrorFilter, wgc, wgt::PollType};

use crate::{BackendError, gpu::Submission};

/// An open wgpu device.
pub(super) struct WgpuContext {
    pub adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    /// wgpu's own `poll` panics when the device is lost. The layer below it returns the error.
    core_device: Arc<wgc::device::Device>,
    core_queue: Arc<wgc::device::queue::Queue>,
    /// Why the device can no longer be trusted.
    loss: Arc<OnceLock<String>>,
    buffers: Mutex<Vec<wgpu::Buffer>>,
}

impl WgpuContext {
    pub fn open(adapter: &wgpu::Adapter) -> Result<WgpuContext, String> {
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wgpu::Features::IMMEDIATES,
            required_limits: adapter.limits(),
            // Small blocks, so that little memory is taken beyond what was asked for.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 4 << 20..16 << 20 },
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| error.to_string())?;
        let loss = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (Arc::clone(&loss), Arc::clone(&loss));
        device.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| if message.is_empty() { format!("{reason:?}") } else { message });
        });
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error.get_or_init(|| error.to_string());
        }));
        let (core_device, core_queue) = device.as_core().zip(queue.as_core()).ok_or("it is not a native device")?;
        Ok(WgpuContext { adapter: adapter.clone(), device, core_device, core_queue, loss, buffers: Mutex::default() })
    }

    /// Runs calls to wgpu, and returns any error that they raised on this thread.
    pub fn catching_errors<T>(
        &self,
        what: &str,
        calls: impl FnOnce() -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        // The innermost is asked first. Running out of memory makes later calls invalid, so it is the cause to report.
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let result = calls();
        let errors = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        let error = errors.fold(None, Option::or);
        self.ensure_alive()?;
        match error {
            Some(wgpu::Error::OutOfMemory { .. }) => Err(BackendError::OutOfMemory(format!("wgpu could not {what}"))),
            Some(error) => Err(BackendError::Failed(format!("wgpu could not {what}: {error}"))),
            None => result,
        }
    }

    /// Makes every later call fail, since the device's memory no longer holds what the host believes.
    pub fn mark_lost(&self, reason: &str) {
        self.loss.get_or_init(|| reason.to_owned());
    }

    pub fn ensure_alive(&self) -> Result<(), BackendError> {
        let invalid = || self.core_device.check_is_valid().err().map(|error| error.to_string());
        match self.loss.get().cloned().or_else(invalid) {
            Some(reason) => Err(BackendError::Failed(format!("the device was lost: {reason}"))),
            None => Ok(()),
        }
    }

    /// A buffer that shaders and copies can use.
    pub fn create_storage(&self, bytes: usize) -> Result<wgpu::Buffer, BackendError> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let size = (bytes + READ_AHEAD) as u64;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.catching_errors(&format!("allocate {bytes} bytes"), || Ok(self.device.create_buffer(&descriptor)))
    }

    pub fn submit(&self, commands: &wgpu::CommandBuffer) -> Result<Submission, BackendError> {
        self.catching_errors("submit commands", || {
            let index = self.core_queue.submit(commands.as_core().as_slice());
            index.map(Submission).ok_or_else(|| BackendError::Failed("wgpu refused a submission".into()))
        })
    }

    /// Waits for one submission, or else for all.
    pub fn wait(&self, submission: Option<Submission>) -> Result<(), BackendError> {
        let submission_index = submission.map(|submission| submission.0);
        let status = self.core_device.poll(PollType::Wait { submission_index, timeout: None });
        self.ensure_alive()?;
        status.map(drop).map_err(|error| BackendError::Failed(format!("wgpu could not wait for the device: {error}")))
    }

    /// The device's own buffers, which a [`Buffer`] indexes.
    pub fn buffers(&self) -> MutexGuard<'_, Vec<wgpu::Buffer>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The buffer in which a slice lies.
    pub fn buffer(&self, slice: Slice) -> Result<wgpu::Buffer, BackendError> {
        let Buffer(index) = slice.buffer;
        self.buffers().get(index as usize).cloned().ok_or_else(|| unknown_handle(slice))
    }
}

/// The error for a handle that this device did not give out, or has freed.
pub(super) fn unknown_handle(handle: impl std::fmt::Debug) -> BackendError {
    BackendError::Failed(format!("the device has no {handle:?}"))
}
