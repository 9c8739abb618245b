//! Lists the GPUs of both APIs, and checks, times and describes one for the planner.

use offload_placement::{self as placement, Accelerator, Link, Memory, RateOrigin, Rates, Tier};

use super::{
    Adapter, AdapterKind, Api, Gpu, GpuDevice, cuda, nvml, self_check,
    speeds::{self, Speeds},
    wgpu,
};
use crate::{BackendError, cpu::free_memory};

/// Left free for the driver's kernels and recordings, and for the desktop.
/// Windows takes more, since it moves memory to RAM without a word once the card is full.
const MARGIN_BYTES: u64 = if cfg!(windows) { 768 << 20 } else { 384 << 20 };
/// The gap between two kernels of a recording.
const LAUNCH_S: f64 = 4e-6;

impl Api {
    /// Its adapters, or why it is absent.
    pub fn adapters(self) -> Result<Vec<Adapter>, String> {
        match self {
            Api::Cuda => cuda::adapters(),
            Api::Wgpu => wgpu::adapters(),
        }
    }
}

impl Adapter {
    /// What `--gpu` takes to pick it, such as `cuda:1`.
    pub fn id(&self) -> String {
        format!("{}:{}", self.api, self.index)
    }

    /// Whether it is the GPU of a Mac, a Jetson or a DGX Spark, which has no memory but the host's.
    pub fn has_unified_memory(&self) -> bool {
        self.kind == AdapterKind::Integrated && (self.api == Api::Cuda || cfg!(target_os = "macos"))
    }

    /// Whether both stand for one physical card, as two APIs or two Vulkan drivers may list it.
    pub fn is_same_card(&self, other: &Adapter) -> bool {
        match (&self.pci_address, &other.pci_address) {
            // The partitions of a card have one address, and each has its own memory.
            _ if [self.api, other.api] == [Api::Cuda; 2] => self.index == other.index,
            (Some(own), Some(others)) => own == others,
            _ if self.api == other.api => self.index == other.index,
            _ => self.name == other.name,
        }
    }

    /// Opens it, unchecked.
    pub fn open(&self) -> Result<Gpu, BackendError> {
        match self.api {
            Api::Cuda => cuda::open(self).map(Gpu),
            Api::Wgpu => wgpu::open(self).map(Gpu),
        }
    }
}

/// The memory that an open device can still take. CUDA's own figure is wrong in two cases.
fn free_bytes(adapter: &Adapter, device: &dyn GpuDevice) -> Option<u64> {
    let reported = device.free_bytes()?;
    Some(match (adapter.api, adapter.kind) {
        // On a Jetson or a DGX Spark it leaves out the page cache, which the system gives up when asked.
        (Api::Cuda, AdapterKind::Integrated) => reported.max(free_memory::bytes()),
        // Under Windows it ignores what other processes hold.
        (Api::Cuda, AdapterKind::Discrete) => reported.min(nvml::free_bytes_under_windows(adapter).unwrap_or(u64::MAX)),
        _ => reported,
    })
}

/// A GPU that has passed its self-check, with its free memory and its speeds.
#[derive(Clone, Debug)]
pub struct Card {
    /// How it was listed.
    pub adapter: Adapter,
    /// What is free, less a margin, if its API tells.
    pub free_bytes: Option<u64>,
    /// As measured. A software device is not timed, and gets those of a slow processor.
    pub speeds: Speeds,
    /// See [`Rates::locks_files`].
    pub locks_files: bool,
}

impl Card {
    /// Opens, checks and times an adapter. The open device is handed back, since opening is slow.
    pub fn try_out(adapter: &Adapter) -> Result<(Card, Gpu), BackendError> {
        let Gpu(mut device) = adapter.open()?;
        self_check::check(device.as_mut())?;
        let speeds = if adapter.kind == AdapterKind::Software {
            let max_buffer_bytes = device.max_buffer_bytes() as u64;
            let link = Link { bytes_per_s: 1e10, latency_s: 1e-4 };
            Speeds { read_bytes_per_s: 1e9, ops_per_s: 1e10, link, max_buffer_bytes }
        } else {
            speeds::measure(device.as_mut())?
        };
        device.set_speeds(speeds);
        let margin = if adapter.kind == AdapterKind::Software { 0 } else { MARGIN_BYTES };
        let free_bytes = free_bytes(adapter, device.as_ref()).map(|free| free.saturating_sub(margin));
        Ok((Card { adapter: adapter.clone(), free_bytes, speeds, locks_files: device.locks_files() }, Gpu(device)))
    }

    /// Opens it again.
    pub fn open(&self) -> Result<Gpu, BackendError> {
        let Gpu(mut device) = self.adapter.open()?;
        device.set_speeds(self.speeds);
        Ok(Gpu(device))
    }

    /// The name shown to users, which tells cards of one model apart.
    pub fn name(&self) -> String {
        format!("{} ({})", self.adapter.name, self.adapter.id())
    }

    /// The card as the planner sees it, beside a host with `free_ram` bytes.
    pub fn profile(&self, budget_bytes: u64, free_ram: u64, required: bool) -> Accelerator {
        // On a PC, more than the host has can only be memory that the firmware has set aside.
        let borrows_ram = self.adapter.kind == AdapterKind::Integrated && budget_bytes <= free_ram;
        let shares_ram = borrows_ram || self.adapter.has_unified_memory();
        let device = placement::Device {
            name: self.name(),
            tier: Tier::Gpu,
            read_bytes_per_s: self.speeds.read_bytes_per_s,
            integer_ops_per_s: self.speeds.ops_per_s,
            float_ops_per_s: self.speeds.ops_per_s,
            launch_s: LAUNCH_S,
            required,
            software: self.adapter.kind == AdapterKind::Software,
            rates: Rates {
                origin: if self.adapter.kind == AdapterKind::Software {
                    RateOrigin::Estimated
                } else {
                    RateOrigin::Probed
                },
                locks_files: self.locks_files,
                ..Rates::default()
            },
        };
        let memory = Memory { budget_bytes, max_buffer_bytes: self.speeds.max_buffer_bytes, shares_ram };
        Accelerator { device, memory, link: self.speeds.link }
    }
}
