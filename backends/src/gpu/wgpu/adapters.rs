//! Lists wgpu's adapters, and opens one.

use std::sync::LazyLock;

use offload_kernels::gpu::{
    SLICE_ALIGNMENT,
    wgsl::{MAX_ARGUMENT_BYTES, MAX_BINDINGS, MAX_THREADS, WORKGROUP_BYTES},
};
use wgpu::{Backend, Backends, DeviceType};

use super::{context::WgpuContext, device::WgpuDevice, memory};
use crate::{
    BackendError,
    gpu::{Adapter, AdapterKind, Api, GpuDevice},
};

/// Found once, so that an index keeps its meaning.
static ADAPTERS: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| {
    let flags = wgpu::InstanceFlags::empty();
    let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let all = pollster::block_on(instance.enumerate_adapters(Backends::PRIMARY));
    // Windows lists most cards twice.
    let twins = |a: &wgpu::AdapterInfo, b: &wgpu::AdapterInfo| {
        (a.backend, b.backend) == (Backend::Dx12, Backend::Vulkan) && (a.vendor, a.device) == (b.vendor, b.device)
    };
    let is_spare = |adapter: &wgpu::Adapter| {
        all.iter().any(|other| twins(&adapter.get_info(), &other.get_info()) && unmet_limit(other).is_none())
    };
    all.iter().filter(|adapter| !is_spare(adapter)).cloned().collect()
});

/// Every adapter, usable or not.
pub fn adapters() -> Result<Vec<Adapter>, String> {
    if ADAPTERS.is_empty() {
        return Err("no Vulkan, Metal or Direct3D 12 driver offers a device".into());
    }
    let describe = |(index, adapter): (usize, &wgpu::Adapter)| {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => AdapterKind::Discrete,
            DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => AdapterKind::Integrated,
            DeviceType::Cpu => AdapterKind::Software,
        };
        let total_bytes = memory::query(adapter).map(|memory| memory.total_bytes);
        let pci_address = Some(info.device_pci_bus_id).filter(|address| !address.is_empty());
        Adapter {
            api: Api::Wgpu,
            index,
            name: info.name,
            kind,
            total_bytes,
            pci_address,
            unusable: unmet_limit(adapter),
        }
    };
    Ok(ADAPTERS.iter().enumerate().map(describe).collect())
}

/// Opens an adapter of [`adapters`], with its own limits.
pub fn open(adapter: &Adapter) -> Result<Box<dyn GpuDevice>, BackendError> {
    Ok(Box::new(WgpuDevice::new(connect(adapter)?)?))
}

fn connect(adapter: &Adapter) -> Result<WgpuContext, BackendError> {
    let refuse = |reason: String| BackendError::Failed(format!("cannot open {}: {reason}", adapter.name));
    let found = ADAPTERS.get(adapter.index).ok_or_else(|| refuse("wgpu does not list it".into()))?;
    unmet_limit(found).map_or_else(|| WgpuContext::open(found), Err).map_err(refuse)
}

/// The first limit of the adapter's that is too low for the kernels, in words.
fn unmet_limit(adapter: &wgpu::Adapter) -> Option<String> {
    let limits = adapter.limits();
    let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    let needs = [
        ("threads in a workgroup", threads, MAX_THREADS),
        ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, WORKGROUP_BYTES),
        ("storage buffers in a shader", limits.max_storage_buffers_per_shader_stage, MAX_BINDINGS),
        ("bytes of immediate data", limits.max_immediate_size, MAX_ARGUMENT_BYTES),
    ];
    if let Some((what, has, needed)) = needs.into_iter().find(|&(_, has, needed)| (has as usize) < needed) {
        return Some(format!("it allows {has} {what}, and the kernels need {needed}"));
    }
    let alignment = limits.min_storage_buffer_offset_alignment as usize;
    (alignment > SLICE_ALIGNMENT)
        .then(|| format!("it binds buffers at multiples of {alignment} bytes, and the kernels need {SLICE_ALIGNMENT}"))
}

/// A software device for a test, which is skipped without one, except in CI.
#[cfg(test)]
pub(super) fn software_context() -> Option<WgpuContext> {
    let software = adapters().unwrap_or_default().into_iter().find(|adapter| adapter.kind == AdapterKind::Software);
    if software.is_none() {
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "wgpu has no software device");
        eprintln!("skipped: wgpu has no software device");
    }
    software.map(|adapter| connect(&adapter).unwrap())
}
