//! Lists the cards that the CUDA driver knows, and opens one.

use cudarc::driver::{
    result,
    sys::{self, CUdevice_attribute as Attribute},
};

use super::{
    device::CudaDevice,
    driver::{CudaContext, call, check, get},
};
use crate::{
    BackendError,
    gpu::{Adapter, AdapterKind, Api, GpuDevice},
};

/// The CUDA version whose PTX is embedded, as the driver counts them.
const OLDEST_DRIVER: i32 = 12020;
/// Turing, the first with integer tensor cores.
const OLDEST_CAPABILITY: i32 = 75;
/// From this capability and this driver, a kernel may start before the one before it has ended, in a graph too.
const OVERLAP_FROM: [i32; 2] = [90, 12030];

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

fn pci_address(device: sys::CUdevice) -> Result<String, BackendError> {
    let domain = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
    let bus = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
    let slot = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
    Ok(format!("{domain:04x}:{bus:02x}:{slot:02x}.0"))
}

fn describe(index: i32, driver_version: i32) -> Result<Adapter, BackendError> {
    // SAFETY: the driver checks the index.
    let device = unsafe { get!(cuDeviceGet(index)) }?;
    let name =
        result::device::get_name(device).or_else(|error| check("cuDeviceGetName", error.0).map(|()| String::new()))?;
    let kind = match attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? {
        _ if name.to_lowercase().contains("simulator") => AdapterKind::Software,
        0 => AdapterKind::Discrete,
        _ => AdapterKind::Integrated,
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
    let pci_address = pci_address(device).ok();
    Ok(Adapter { api: Api::Cuda, index: index as usize, name, kind, total_bytes, pci_address, unusable })
}

/// Opens one of the [`adapters`].
pub fn open(adapter: &Adapter) -> Result<Box<dyn GpuDevice>, BackendError> {
    // SAFETY: the driver checks the index.
    let (device, version) = unsafe { (get!(cuDeviceGet(adapter.index as i32))?, get!(cuDriverGetVersion())?) };
    let (context, capability) = (CudaContext::new(device)?, capability(device)?);
    let overlaps = capability >= OVERLAP_FROM[0] && version >= OVERLAP_FROM[1];
    let locks_files = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)? != 0;
    Ok(Box::new(CudaDevice::new(context, capability, overlaps, locks_files)?))
}
