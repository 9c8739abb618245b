//! An adapter's memory, which wgpu does not report. Vulkan does.

pub(super) struct Memory {
    pub total_bytes: u64,
    /// What this process may still take, if the driver keeps count.
    pub free_bytes: Option<u64>,
}

/// The largest heap that is local to the device.
#[cfg(any(windows, target_os = "linux"))]
pub(super) fn of(adapter: &wgpu::Adapter) -> Option<Memory> {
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
    Some(Memory { total_bytes: heap.size, free_bytes })
}

#[cfg(not(any(windows, target_os = "linux")))]
pub(super) fn of(_: &wgpu::Adapter) -> Option<Memory> {
    None
}
