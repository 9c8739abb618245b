//! The safe handle by which other crates hold an open GPU.

use super::GpuDevice;

/// An open GPU, for [`GpuBackend::load`](super::GpuBackend::load).
///
/// A [`GpuDevice`] trusts every address that it is given, so only unsafe code can have one:
///
/// ```compile_fail,E0133
/// fn bare(gpu: offload_backends::gpu::Gpu) -> Box<dyn offload_backends::gpu::Device> {
///     gpu.into_device()
/// }
/// ```
pub struct Gpu(pub(super) Box<dyn GpuDevice>);

impl Gpu {
    /// The bare device, to run commands of one's own.
    ///
    /// # Safety
    /// For as long as the device and its uploaders live, the caller must keep the rules of their methods, and:
    /// - give them only slices, staging, recordings and submissions that this device has made since it was last cleared,
    ///   or parts of those;
    /// - give each kernel slices as large as its contract says, and tables whose indices stay within those.
    pub unsafe fn into_device(self) -> Box<dyn GpuDevice> {
        self.0
    }
}
