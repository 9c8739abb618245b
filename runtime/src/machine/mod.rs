//! Finds the machine's devices, and loads a plan onto them.

mod gpus;

use std::{num::NonZero, str::FromStr, sync::Arc};

use bytesize::ByteSize;
use offload_backends::{
    Backend, BackendError, Weights,
    cpu::{CpuBackend, Processor},
    gpu::{Api, Counters, GpuBackend},
};
use offload_placement::{DeviceId, Hardware, Plan, Tier};

use self::gpus::Gpus;
use crate::engine::{Engine, EngineError};

/// The variable that caps the CPU's instruction set.
const ISA_VARIABLE: &str = "OFFLOAD_ISA";
/// From this many threads on, one is left to refill an expert cache. Memory limits so large a team anyway,
/// and a refill that displaced one of its members would hold up the token.
const THREADS_TO_SPARE_ONE: usize = 8;

/// Which GPU interface to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuChoice {
    /// The best card, if any helps.
    #[default]
    Auto,
    /// A card through CUDA, or else an error.
    Cuda,
    /// A card through wgpu, or else an error.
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

/// Which devices to use, and how much of them. The default is all that is free.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// CPU threads, from 1 to [`DeviceOptions::MAX_THREADS`].
    pub threads: Option<usize>,
    /// The budget of main memory, in bytes.
    pub ram: Option<u64>,
    /// The budget of GPU memory, in bytes. It is never more than is free.
    pub vram: Option<u64>,
    /// Which GPU interface to use.
    pub gpu: GpuChoice,
    /// Which of a named interface's devices to use, counted from 0. By default its best.
    pub gpu_index: Option<usize>,
}

impl DeviceOptions {
    /// The most CPU threads that may be asked for.
    pub const MAX_THREADS: usize = 1024;
}

/// Why the devices asked for cannot be had.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MachineError {
    /// `OFFLOAD_ISA` names no instruction set.
    #[error("{ISA_VARIABLE}: {0}")]
    Isa(String),
    /// The number of threads is out of range.
    #[error("{0} threads were asked for; use 1 to {max}", max = DeviceOptions::MAX_THREADS)]
    Threads(usize),
    /// A GPU was asked for by name, and none works.
    #[error("no GPU can be used: {0}")]
    NoGpu(String),
}

/// One line of `offload devices`.
#[derive(Clone, Debug)]
pub struct DeviceListing {
    /// The device's kind.
    pub tier: Tier,
    /// Its name.
    pub name: String,
    /// How it is driven, and its memory.
    pub detail: String,
    /// Why plans leave it out, if they do.
    pub unused_because: Option<String>,
}

/// The devices of this machine.
pub struct Machine {
    processor: Processor,
    gpus: Gpus,
    hardware: Hardware,
    counters: Arc<Counters>,
}

impl Machine {
    /// Looks for devices, and checks those that will be used.
    pub fn detect(options: &DeviceOptions) -> Result<Machine, MachineError> {
        let processor = detect_processor(options)?;
        let gpus = Gpus::detect(options, processor.free_bytes)?;
        let mut devices = vec![processor.profile(options.ram.unwrap_or(processor.free_bytes))];
        devices.extend(gpus.chosen.iter().map(|gpu| gpu.card.profile(gpu.budget_bytes, options.gpu.api().is_some())));
        Ok(Machine { hardware: Hardware { devices }, processor, gpus, counters: Arc::default() })
    }

    /// The devices that plans may use.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// Every device, used or not.
    pub fn listing(&self) -> Vec<DeviceListing> {
        let (processor, budget) = (&self.processor, ByteSize(self.hardware[DeviceId::HOST].budget_bytes));
        let mut detail = format!("{}, {} threads, {budget} of memory", processor.isa, processor.threads);
        for isa in &processor.rejected {
            detail += &format!("; {isa} failed its check");
        }
        let host = DeviceListing { tier: Tier::Cpu, name: processor.name.clone(), detail, unused_because: None };
        [host].into_iter().chain(self.gpus.listing()).collect()
    }

    /// The GPUs that were passed over because they do not work, which a user would want to hear of.
    pub fn rejected_gpus(&self) -> Vec<DeviceListing> {
        self.gpus.rejected()
    }

    /// What the engines loaded here have asked of the GPU.
    pub fn gpu_counters(&self) -> &Counters {
        &self.counters
    }

    /// Loads a plan that was made for [`Machine::hardware`].
    pub fn load(&self, plan: Plan, weights: &Weights) -> Result<Engine, EngineError> {
        let plan = Arc::new(plan);
        let spare_one = !plan.cache.slots.is_empty() && self.processor.threads >= THREADS_TO_SPARE_ONE;
        let team = Processor { threads: self.processor.threads - usize::from(spare_one), ..self.processor.clone() };
        let load = |id: DeviceId| -> Result<Box<dyn Backend>, _> {
            if plan.hardware[id].tier == Tier::Cpu {
                return Ok(Box::new(CpuBackend::load(&team, Arc::clone(&plan), id, weights)?));
            }
            let gpu = self.gpus.chosen.as_ref().ok_or(BackendError::Failed("this machine uses no GPU".into()))?;
            let (counters, part) = (Arc::clone(&self.counters), (Arc::clone(&plan), id));
            Ok(Box::new(GpuBackend::load(gpu.open()?, counters, part, weights, self.processor.threads)?))
        };
        let backends = plan.devices().map(|id| load(id).map_err(|cause| EngineError::tier(&plan.hardware[id], cause)));
        Ok(Engine::new(Arc::clone(&plan), backends.collect::<Result<_, _>>()?))
    }
}

fn detect_processor(options: &DeviceOptions) -> Result<Processor, MachineError> {
    let cap = std::env::var(ISA_VARIABLE).ok().filter(|name| !name.is_empty());
    let cap = cap.map(|name| name.parse()).transpose().map_err(MachineError::Isa)?;
    let threads = options.threads.map(|threads| {
        NonZero::new(threads).filter(|_| threads <= DeviceOptions::MAX_THREADS).ok_or(MachineError::Threads(threads))
    });
    Ok(Processor::detect(threads.transpose()?, cap))
}
