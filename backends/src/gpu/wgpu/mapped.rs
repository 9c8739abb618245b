//! Staging buffers that stay mapped while the device uses them.
//!
//! wgpu would unmap a whole buffer for every submission, or else allocate one for every write. The layer below it keeps
//! a mapping on all three APIs.

use std::ptr::NonNull;

use wgpu::{BufferUsages, hal};

use super::context::WgpuContext;
use crate::BackendError;

/// A staging buffer, and the host's view of it.
pub(super) struct MappedBuffer {
    pub buffer: wgpu::Buffer,
    mapping: HostView,
}

/// The address at which the host sees a buffer.
struct HostView {
    start: NonNull<u8>,
    /// Runs a copy while the buffer is sure to exist, since wgpu destroys it when the device is lost.
    while_alive: fn(&wgpu::Buffer, &mut dyn FnMut()) -> Option<()>,
}

// SAFETY: the memory belongs to a buffer, which may move between threads.
unsafe impl Send for HostView {}

impl MappedBuffer {
    /// What the host writes and the device reads.
    pub fn inbound(context: &WgpuContext, bytes: usize) -> Result<MappedBuffer, BackendError> {
        MappedBuffer::new(context, bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)
    }

    /// What the device writes and the host reads.
    pub fn outbound(context: &WgpuContext, bytes: usize) -> Result<MappedBuffer, BackendError> {
        MappedBuffer::new(context, bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    fn new(context: &WgpuContext, bytes: usize, usage: BufferUsages) -> Result<MappedBuffer, BackendError> {
        context.catching_errors(&format!("allocate {bytes} bytes of staging"), || {
            // wgpu zeroes a buffer at first use unless it has seen it filled, which a mapping at creation counts as.
            let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
            let size = bytes.next_multiple_of(4).max(4) as u64;
            let buffer =
                context.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation });
            if mapped_at_creation {
                buffer.unmap();
            }
            let mapping = match context.adapter.get_info().backend {
                #[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
                wgpu::Backend::Vulkan => map::<hal::api::Vulkan>(&context.device, &buffer),
                #[cfg(target_vendor = "apple")]
                wgpu::Backend::Metal => map::<hal::api::Metal>(&context.device, &buffer),
                #[cfg(windows)]
                wgpu::Backend::Dx12 => map::<hal::api::Dx12>(&context.device, &buffer),
                _ => None,
            };
            let mapping =
                mapping.ok_or_else(|| BackendError::Failed("the device cannot map staging coherently".into()))?;
            Ok(MappedBuffer { buffer, mapping })
        })
    }

    /// Writes a part that no unfinished submission reads.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), BackendError> {
        let (from, length) = (NonNull::from(bytes).cast(), bytes.len());
        // SAFETY: the part is mapped, and no reference to the mapping exists.
        self.with_part(offset, length, |to| unsafe { to.copy_from_nonoverlapping(from, length) })
    }

    /// Reads a part that no unfinished submission writes.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), BackendError> {
        let (length, to) = (bytes.len(), NonNull::from(bytes).cast());
        // SAFETY: as in `write`.
        self.with_part(offset, length, |from| unsafe { from.copy_to_nonoverlapping(to, length) })
    }

    fn with_part(&self, offset: usize, bytes: usize, copy: impl Fn(NonNull<u8>)) -> Result<(), BackendError> {
        let size = self.buffer.size() as usize;
        if offset > size || bytes > size - offset {
            return Err(BackendError::Failed(format!("{bytes} bytes at {offset} run past staging of {size} bytes")));
        }
        // SAFETY: the offset lies within the mapping.
        let copied = (self.mapping.while_alive)(&self.buffer, &mut || copy(unsafe { self.mapping.start.add(offset) }));
        copied.ok_or_else(|| BackendError::Failed("the device was lost".into()))
    }
}

fn map<A: hal::Api>(device: &wgpu::Device, buffer: &wgpu::Buffer) -> Option<HostView> {
    // SAFETY: nothing is destroyed through these handles. The buffer is mappable, and wgpu is not asked to map or
    // unmap it again, so the mapping lasts as long as it does.
    let mapping = unsafe {
        let (raw_device, raw_buffer) = (device.as_hal::<A>()?, buffer.as_hal::<A>()?);
        hal::Device::map_buffer(&*raw_device, &raw_buffer, 0..buffer.size()).ok()?
    };
    mapping.is_coherent.then_some(HostView { start: mapping.ptr, while_alive: while_alive::<A> })
}

fn while_alive<A: hal::Api>(buffer: &wgpu::Buffer, copy: &mut dyn FnMut()) -> Option<()> {
    // SAFETY: the handle is not used. Holding it keeps wgpu from destroying the buffer.
    let _pin = unsafe { buffer.as_hal::<A>() }?;
    copy();
    Some(())
}
