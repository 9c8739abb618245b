//! Finds the machine's devices, and loads a plan onto them.

use std::{num::NonZero, str::FromStr, sync::Arc};

use bytesize::ByteSize;
use offload_backends::{
    Backend, Weights,
    cpu::{CpuBackend, Processor},
};
use offload_placement::{DeviceId, Hardware, Plan, Tier};

use crate::engine::{Engine, EngineError};

/// The variable that caps the CPU's instruction set.
const ISA_VARIABLE: &str = "OFFLOAD_ISA";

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
    /// The budget of GPU memory, in bytes.
    pub vram: Option<u64>,
    /// Which GPU interface to use.
    pub gpu: GpuChoice,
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
    hardware: Hardware,
    listing: Vec<DeviceListing>,
}

impl Machine {
    /// Looks for devices, and checks those that will be used.
    pub fn detect(options: &DeviceOptions) -> Result<Machine, MachineError> {
        if matches!(options.gpu, GpuChoice::Cuda | GpuChoice::Wgpu) {
            return Err(MachineError::NoGpu("this version has the CPU tier only".into()));
        }
        let processor = detect_processor(options)?;
        let budget = options.ram.unwrap_or(processor.free_bytes);
        let mut detail = format!("{}, {} threads, {} of memory", processor.isa, processor.threads, ByteSize(budget));
        for isa in &processor.rejected {
            detail += &format!("; {isa} failed its check");
        }
        let listing =
            vec![DeviceListing { tier: Tier::Cpu, name: processor.name.clone(), detail, unused_because: None }];
        Ok(Machine { hardware: Hardware { devices: vec![processor.profile(budget)] }, processor, listing })
    }

    /// The devices that plans may use.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// Every device found, used or not.
    pub fn listing(&self) -> &[DeviceListing] {
        &self.listing
    }

    /// Loads a plan that was made for [`Machine::hardware`].
    pub fn load(&self, plan: Plan, weights: &Weights) -> Result<Engine, EngineError> {
        let plan = Arc::new(plan);
        let host = CpuBackend::load(&self.processor, Arc::clone(&plan), DeviceId::HOST, weights)
            .map_err(|cause| EngineError::tier(&plan.hardware[DeviceId::HOST], cause))?;
        let backends: Vec<Box<dyn Backend>> = vec![Box::new(host)];
        Ok(Engine::new(plan, backends))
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
