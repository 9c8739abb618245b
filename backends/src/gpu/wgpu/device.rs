//! The queue's owner.

use std::sync::Arc;

use offload_kernels::gpu::{Buffer, SLICE_ALIGNMENT, Slice, wgsl::READ_AHEAD};
use wgpu::BufferUsages;

use super::{
    context::{Context, unknown},
    mapped::Mapped,
    memory,
    program::{Pipelines, Program},
    uploader::WgpuUploader,
};
use crate::{
    BackendError,
    gpu::{Command, Device, Recording, Staging, Submission, Uploader},
};

/// Shaders count bytes in 32 bits, and some drivers count them with a sign.
const ADDRESSABLE_BYTES: u64 = i32::MAX as u64;

pub(super) struct WgpuDevice {
    context: Arc<Context>,
    pipelines: Pipelines,
    staging: Vec<Mapped>,
    /// A command buffer runs only once. So each recording keeps its next one, made while the last one ran.
    recordings: Vec<(Program, Vec<wgpu::CommandBuffer>)>,
}

impl WgpuDevice {
    pub fn new(context: Context) -> Self {
        let (pipelines, staging, recordings) = Default::default();
        WgpuDevice { context: Arc::new(context), pipelines, staging, recordings }
    }

    fn keep(&mut self, mapped: Mapped) -> Staging {
        self.staging.push(mapped);
        Staging(self.staging.len() - 1)
    }

    fn prepare(&mut self, commands: &[Command]) -> Result<(Program, Vec<wgpu::CommandBuffer>), BackendError> {
        let program = Program::new(&self.context, &mut self.pipelines, &self.staging, commands)?;
        let encoded = program.encode(&self.context)?;
        Ok((program, encoded))
    }
}

impl Device for WgpuDevice {
    fn max_buffer_bytes(&self) -> usize {
        let limits = self.context.device.limits();
        let bytes = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(ADDRESSABLE_BYTES);
        (bytes as usize - READ_AHEAD) / SLICE_ALIGNMENT * SLICE_ALIGNMENT
    }

    fn free_bytes(&self) -> Option<u64> {
        memory::of(&self.context.adapter)?.free_bytes
    }

    fn allocate(&mut self, bytes: usize) -> Result<Slice, BackendError> {
        let largest = self.max_buffer_bytes();
        if bytes > largest {
            return Err(BackendError::OutOfMemory(format!(
                "{bytes} bytes in one buffer, where the limit is {largest}"
            )));
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let size = (bytes + READ_AHEAD) as u64;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let create = || Ok(self.context.device.create_buffer(&descriptor));
        let buffer = self.context.attempt(&format!("allocate {bytes} bytes"), create)?;
        let mut buffers = self.context.buffers();
        buffers.push(buffer);
        Ok(Slice { buffer: Buffer(buffers.len() as u64 - 1), offset: 0, bytes })
    }

    fn allocate_inbound(&mut self, bytes: usize) -> Result<Staging, BackendError> {
        Mapped::inbound(&self.context, bytes).map(|mapped| self.keep(mapped))
    }

    fn allocate_outbound(&mut self, bytes: usize) -> Result<Staging, BackendError> {
        Mapped::outbound(&self.context, bytes).map(|mapped| self.keep(mapped))
    }

    fn write(&mut self, to: Staging, offset: usize, bytes: &[u8]) -> Result<(), BackendError> {
        self.staging.get_mut(to.0).ok_or_else(|| unknown(to))?.write(offset, bytes)
    }

    fn read(&mut self, from: Staging, offset: usize, bytes: &mut [u8]) -> Result<(), BackendError> {
        self.staging.get(from.0).ok_or_else(|| unknown(from))?.read(offset, bytes)
    }

    fn submit(&mut self, commands: &[Command]) -> Result<Submission, BackendError> {
        let (_, encoded) = self.prepare(commands)?;
        self.context.submit_each(&encoded)
    }

    fn record(&mut self, commands: &[Command]) -> Result<Recording, BackendError> {
        let prepared = self.prepare(commands)?;
        self.recordings.push(prepared);
        Ok(Recording(self.recordings.len() - 1))
    }

    fn replay(&mut self, recording: Recording) -> Result<Submission, BackendError> {
        let (program, next) = self.recordings.get_mut(recording.0).ok_or_else(|| unknown(recording))?;
        let submission = self.context.submit_each(next)?;
        *next = program.encode(&self.context)?;
        Ok(submission)
    }

    fn wait(&mut self, submission: Submission) -> Result<(), BackendError> {
        self.context.wait(Some(submission))
    }

    fn uploads_share_queue(&self) -> bool {
        true
    }

    fn uploader(&mut self) -> Result<Box<dyn Uploader>, BackendError> {
        Ok(Box::new(WgpuUploader::new(Arc::clone(&self.context))?))
    }

    fn clear(&mut self) -> Result<(), BackendError> {
        let waited = self.context.wait(None);
        self.recordings.clear();
        self.staging.clear();
        self.context.buffers().clear();
        waited
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{
        Kind,
        wgpu::adapters::{adapters, connect},
    };

    /// Only here can a device be lost on purpose.
    #[test]
    fn a_lost_device_fails_every_call_and_never_panics() {
        let software = adapters().unwrap_or_default().into_iter().find(|adapter| adapter.kind == Kind::Software);
        let Some(adapter) = software else {
            assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "wgpu has no software device");
            return eprintln!("skipped: wgpu has no software device");
        };
        let mut device = WgpuDevice::new(connect(&adapter).unwrap());
        let (to, from) = (device.allocate(256).unwrap(), device.allocate_inbound(256).unwrap());
        let commands = [Command::Receive { from, offset: 0, to }];
        let (recording, mut uploader) = (device.record(&commands).unwrap(), device.uploader().unwrap());
        let submission = device.replay(recording).unwrap();

        device.context.device.destroy();
        let results = [
            device.wait(submission),
            device.write(from, 0, &[0; 256]),
            device.replay(recording).map(drop),
            device.submit(&commands).map(drop),
            device.allocate(256).map(drop),
            device.allocate_inbound(256).map(drop),
            uploader.write(to, &[0; 256]).and_then(|()| uploader.flush()),
            device.clear(),
        ];
        for result in results {
            assert!(matches!(&result, Err(BackendError::Failed(why)) if why.contains("was lost")), "{result:?}");
        }
    }
}
