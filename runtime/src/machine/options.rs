//! The options that choose devices, threads and memory budgets.

use std::{fmt, path::PathBuf, str::FromStr};

use offload_backends::gpu::Api;
use offload_placement::Hardware;

use super::{MachineError, NpuChoice};
use crate::{Observer, cluster::Cluster};

/// Which GPU interface to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuChoice {
    /// Every card that helps.
    #[default]
    Auto,
    /// The best card through CUDA, or else an error.
    Cuda,
    /// The best card through wgpu, or else an error.
    Wgpu,
    /// None.
    Off,
}

impl GpuChoice {
    fn api(self) -> Option<Api> {
        match self {
            GpuChoice::Cuda => Some(Api::Cuda),
            GpuChoice::Wgpu => Some(Api::Wgpu),
            GpuChoice::Auto | GpuChoice::Off => None,
        }
    }
}

impl FromStr for GpuChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(GpuChoice::Auto),
            "cuda" => Ok(GpuChoice::Cuda),
            "wgpu" => Ok(GpuChoice::Wgpu),
            "off" => Ok(GpuChoice::Off),
            _ => Err(format!("`{text}` is not one of auto, cuda, wgpu and off")),
        }
    }
}

/// One GPU, parsed from the name that `offload devices` gives it, such as `cuda:1`. An API alone means its best device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedGpu {
    pub(super) api: Api,
    pub(super) index: Option<usize>,
}

impl FromStr for NamedGpu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refusal =
            || format!("`{text}` is not a device; name one as `offload devices` does, such as cuda:0 or wgpu:1");
        let (api, index) = match text.split_once(':') {
            Some((api, index)) => (api, Some(index.parse().map_err(|_| refusal())?)),
            None => (text, None),
        };
        let api = api.parse().ok().and_then(GpuChoice::api).ok_or_else(refusal)?;
        Ok(NamedGpu { api, index })
    }
}

impl fmt::Display for NamedGpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => write!(formatter, "{}:{index}", self.api),
            None => write!(formatter, "{}", self.api),
        }
    }
}

/// Which devices to use, and how much of them. The default is all that is free.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// CPU threads, from 1 to [`DeviceOptions::MAX_THREADS`].
    pub threads: Option<usize>,
    /// The budget of main memory, in bytes.
    pub ram: Option<u64>,
    /// The budget of each GPU's memory, in bytes. It is never more than is free.
    pub vram: Option<u64>,
    /// A different budget for each GPU in turn, instead of `vram`.
    pub vram_each: Vec<u64>,
    /// Which GPU interface to use.
    pub gpu: GpuChoice,
    /// The GPUs to use, instead of those that `gpu` picks. Each must work. One that is named twice is opened twice.
    pub gpus: Vec<NamedGpu>,
    /// Whether to use the NPU.
    pub npu: NpuChoice,
    /// The NPU's budget, in bytes. It is part of that of main memory.
    pub npu_memory: Option<u64>,
    /// The most bytes in one of the NPU's IOMMU domains.
    pub npu_domain: Option<u64>,
    /// The folder where measured rates are kept. Without one, they are estimated until something is measured.
    pub profiles: Option<PathBuf>,
    /// Hears how far conversions, loads and prompts on these devices have come.
    pub observer: Observer,
    /// The cluster that this process is a rank of. Ranks on one host divide its default threads and RAM.
    #[doc(hidden)]
    pub cluster: Option<Cluster>,
}

impl DeviceOptions {
    /// The most CPU threads that may be asked for.
    pub const MAX_THREADS: usize = 1024;
    /// The most GPUs that may be named or given a budget. The processor and an NPU are devices too.
    pub const MAX_GPUS: usize = Hardware::MAX_DEVICES - 2;

    /// Fails if the lists of GPUs and of their budgets do not agree, whatever the machine.
    pub fn check(&self) -> Result<(), MachineError> {
        self.named_gpus().map(drop)
    }

    /// The GPUs that are asked for by name.
    pub(super) fn named_gpus(&self) -> Result<Vec<NamedGpu>, MachineError> {
        let best_of_api = self.gpu.api().map(|api| NamedGpu { api, index: None });
        let named = if self.gpus.is_empty() { Vec::from_iter(best_of_api) } else { self.gpus.clone() };
        let (budgets, gpus) = (self.vram_each.len(), named.len());
        if budgets.max(gpus) > DeviceOptions::MAX_GPUS {
            return Err(MachineError::TooManyGpus(budgets.max(gpus)));
        }
        if budgets > 0 && gpus > 0 && budgets != gpus {
            return Err(MachineError::Budgets { budgets, gpus });
        }
        Ok(named)
    }

    /// The budget that is asked for the GPU at `position` among those in use.
    pub fn vram_of(&self, position: usize) -> Option<u64> {
        self.vram_each.get(position).copied().or(self.vram)
    }
}
