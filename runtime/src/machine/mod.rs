//! Finds the machine's devices, and loads a plan onto them.

mod board;
mod calibration;
mod gpus;
mod hybrid;
mod hypothetical;
mod load;
mod npu;
mod options;
mod profiles;

use std::{
    num::NonZero,
    path::{Path, PathBuf},
};

use bytesize::ByteSize;
use offload_backends::{
    cpu::{Processor, Topology},
    gpu::GpuCounters,
    npu::NpuError,
};
use offload_kernels::cpu::Isa;
use offload_placement::{DeviceId, Hardware, Tier};

pub use self::{
    board::Board,
    npu::NpuChoice,
    options::{DeviceOptions, GpuChoice, NamedGpu},
};
use self::{gpus::Gpus, npu::NpuStatus};
use crate::{Observer, cluster::Cluster};

/// The variable that caps the CPU's instruction set.
const ISA_VARIABLE: &str = "OFFLOAD_ISA";

/// Why the devices asked for cannot be had.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MachineError {
    /// `OFFLOAD_ISA` names no instruction set.
    #[error("{ISA_VARIABLE}: {0}")]
    Isa(String),
    /// The number of threads is out of range.
    #[error("{0} threads were asked for; use 1 to {max}", max = DeviceOptions::MAX_THREADS)]
    Threads(usize),
    /// A GPU was asked for by name, and does not work.
    #[error("the GPU that was asked for cannot be used: {0}")]
    NoGpu(String),
    /// There are several budgets of VRAM, but not one for each GPU.
    #[error(
        "--vram has {budgets} budgets, but the GPUs in use number {gpus}; give one budget for all of them, \
         or name a device for each, as in --gpu cuda:0,cuda:1"
    )]
    Budgets {
        /// How many budgets there are.
        budgets: usize,
        /// How many GPUs were named, or found.
        gpus: usize,
    },
    /// More GPUs were named, or given a budget, than a plan can have.
    #[error("{0} GPUs were asked for; use at most {max}", max = DeviceOptions::MAX_GPUS)]
    TooManyGpus(usize),
    /// An NPU was asked for by its library, and does not work.
    #[error("the NPU cannot be used through {}: {cause}", library.display())]
    NoNpu {
        /// The library.
        library: PathBuf,
        /// Why not.
        cause: NpuError,
    },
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

/// This machine's devices, detected and checked. Plans are made for its hardware and loaded onto it.
pub struct Machine {
    processor: Processor,
    gpus: Gpus,
    npu: NpuStatus,
    board: Option<Board>,
    hardware: Hardware,
    /// The file for the rates of this processor, with these threads and instructions.
    profile: Option<PathBuf>,
    pub(crate) cluster: Option<Cluster>,
    pub(crate) observer: Observer,
}

impl Machine {
    /// Looks for devices, and checks those that will be used.
    pub fn detect(options: &DeviceOptions) -> Result<Machine, MachineError> {
        Machine::detect_on(options, Path::new("/sys"))
    }

    /// Like [`Machine::detect`], with Linux's sysfs mounted at `sysfs`.
    #[doc(hidden)]
    pub fn detect_on(options: &DeviceOptions, sysfs: &Path) -> Result<Machine, MachineError> {
        let board = Board::read(sysfs);
        let mut processor = detect_processor(options, &Topology::read(sysfs))?;
        // An RK3588's little cores are known to slow it down, and ranks share their cores out among themselves.
        if options.threads.is_none() && board.is_none() && options.cluster.is_none() {
            processor = hybrid::choose_cores(processor, options.profiles.as_deref());
        }
        let gpus = Gpus::detect(options, processor.free_bytes, sysfs)?;
        let ram_bytes = options.ram.unwrap_or(processor.free_bytes);
        let mut hardware = Hardware::new(processor.profile(), ram_bytes);
        for gpu in &gpus.chosen {
            let mut card = gpu.card.profile(gpu.budget_bytes, processor.free_bytes, gpus.are_named);
            card.device.name.clone_from(&gpu.name);
            hardware.attach(card);
        }
        if let Some(board) = &board {
            board.limit_bandwidth(&mut hardware[DeviceId::HOST]);
        }
        let profile = options.profiles.as_deref().map(|folder| profiles::path_in(folder, &processor));
        if let Some(path) = &profile {
            profiles::load_rates(path, &mut hardware);
        }
        let npu = NpuStatus::detect(options, board.as_ref(), ram_bytes)?;
        if let NpuStatus::InUse(_, profile) = &npu {
            hardware.attach(profile.clone());
        }
        if let Some(cluster) = &options.cluster {
            hardware = hardware.as_rank(cluster.rank()).with_peers(cluster.peers().to_vec());
        }
        let (cluster, observer) = (options.cluster.clone(), options.observer.clone());
        Ok(Machine { hardware, processor, gpus, npu, board, profile, cluster, observer })
    }

    /// The devices that plans may use.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    pub(crate) fn isa(&self) -> Isa {
        self.processor.isa
    }

    /// Every device, used or not.
    pub fn listing(&self) -> Vec<DeviceListing> {
        let (processor, budget) = (&self.processor, ByteSize(self.hardware.memory(DeviceId::HOST).budget_bytes));
        let mut detail = format!("{}, {} threads, {budget} of memory", processor.isa, processor.threads);
        for isa in &processor.rejected {
            detail += &format!("; {isa} failed its check");
        }
        if !processor.cores.is_empty() {
            detail += &format!("; on the big cores {:?}", processor.cores);
        }
        if !processor.nodes.is_empty() {
            detail += &format!("; weights spread over {} memory nodes", processor.nodes.len());
        }
        let host = DeviceListing { tier: Tier::Cpu, name: processor.name.clone(), detail, unused_because: None };
        [host].into_iter().chain(self.gpus.listing()).chain([self.npu.listing()]).collect()
    }

    /// What the owner of an NPU would want to hear of: why it does not work, and what slows the board down.
    pub fn notes(&self) -> Vec<String> {
        let unused =
            if let NpuStatus::Failed(why) = &self.npu { Some(format!("the NPU is unused: {why}")) } else { None };
        unused.into_iter().chain(self.board.as_ref().and_then(Board::governor_advice)).collect()
    }

    /// The GPUs that were passed over because they do not work, which a user would want to hear of.
    pub fn rejected_gpus(&self) -> Vec<DeviceListing> {
        self.gpus.rejected()
    }

    /// What the engines loaded here have asked of one of the GPUs in [`Machine::hardware`].
    ///
    /// # Panics
    /// If the device is no GPU.
    #[doc(hidden)]
    pub fn gpu_counters(&self, gpu: DeviceId) -> &GpuCounters {
        let position = self.hardware.of_tier(Tier::Gpu).position(|id| id == gpu);
        &self.gpus.chosen[position.expect("the device is a GPU")].counters
    }
}

fn detect_processor(options: &DeviceOptions, topology: &Topology) -> Result<Processor, MachineError> {
    let cap = std::env::var(ISA_VARIABLE).ok().filter(|name| !name.is_empty());
    let cap = cap.map(|name| name.parse()).transpose().map_err(MachineError::Isa)?;
    let threads = options.threads.map(|threads| {
        NonZero::new(threads).filter(|_| threads <= DeviceOptions::MAX_THREADS).ok_or(MachineError::Threads(threads))
    });
    let mut processor = Processor::detect(threads.transpose()?, cap, topology);
    let [on_host, on_cores] = options.cluster.as_ref().map_or([1, 1], Cluster::sharers);
    processor.free_bytes /= on_host as u64;
    processor.threads = options.threads.unwrap_or((processor.threads / on_cores).max(1));
    Ok(processor)
}
