//! Asks Vulkan or Metal for an adapter's total and free memory, which wgpu does not report.

/// The size of an adapter's memory.
pub(super) struct AdapterMemory {
    pub total_bytes: u64,
    /// What this process may still take, if the driver keeps count.
    pub free_bytes: Option<u64>,
}

pub(super) fn query(adapter: &wgpu::Adapter) -> Option<AdapterMemory> {
    match adapter.get_info().backend {
        #[cfg(any(windows, target_os = "linux"))]
        wgpu::Backend::Vulkan => vulkan(adapter),
        #[cfg(target_os = "macos")]
        wgpu::Backend::Metal => metal(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => direct3d(adapter),
        _ => None,
    }
}

/// The largest heap that is local to the device.
#[cfg(any(windows, target_os = "linux"))]
fn vulkan(adapter: &wgpu::Adapter) -> Option<AdapterMemory> {
    use ash::{ext, vk};

    // SAFETY: the handles are only asked questions, while `adapter` keeps them alive.
    let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, device) = (vulkan.shared_instance(), vulkan.raw_physical_device());
    // SAFETY: the device belongs to the instance.
    let properties = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;

    let capabilities = vulkan.physical_device_capabilities();
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    let counted = version >= vk::API_VERSION_1_1 && capabilities.supports_extension(ext::memory_budget::NAME);
    let free_bytes = counted.then(|| {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the call is part of Vulkan 1.1, and the device has the extension.
        unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut query) };
        budget.heap_budget[index].saturating_sub(budget.heap_usage[index])
    });
    Some(AdapterMemory { total_bytes: heap.size, free_bytes })
}

/// Beyond its recommended working set, Metal pages or fails the command buffer.
#[cfg(target_os = "macos")]
fn metal(adapter: &wgpu::Adapter) -> Option<AdapterMemory> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only asked questions, while `adapter` keeps it alive.
    let metal = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let total_bytes = metal.raw_device().recommendedMaxWorkingSetSize();
    let taken_bytes = metal.raw_device().currentAllocatedSize() as u64;
    Some(AdapterMemory { total_bytes, free_bytes: Some(total_bytes.saturating_sub(taken_bytes)) })
}

/// Windows gives each process a budget, beyond which it pages the card's memory to RAM.
#[cfg(windows)]
fn direct3d(adapter: &wgpu::Adapter) -> Option<AdapterMemory> {
    // SAFETY: the handle is only asked questions, while `adapter` keeps it alive.
    let direct3d = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // The default group, zero, is `DXGI_MEMORY_SEGMENT_GROUP_LOCAL`.
    let local = direct3d.raw_adapter().query_video_memory_info(Default::default()).ok()?;
    Some(AdapterMemory { total_bytes: local.Budget, free_bytes: Some(local.Budget.saturating_sub(local.CurrentUsage)) })
}
