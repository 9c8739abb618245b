//! The flags that choose devices and their budgets.

use std::{env, path::PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, builder::RangedU64ValueParser};
use offload::{
    DeviceOptions, GpuChoice, Machine, NamedGpu, NpuChoice,
    placement::{DeviceId, Hardware, Tier},
};

use super::note_unused;
use crate::{
    UsageError, launch, notes,
    output::{self, size},
    progress,
};

/// Names the folder where measured rates are kept, or is `off`.
const PROFILES_VARIABLE: &str = "OFFLOAD_PROFILES";

/// The flags that make the [`DeviceOptions`].
#[derive(Args)]
#[command(next_help_heading = "Devices")]
pub struct DeviceFlags {
    /// CPU threads [default: one for each core that may be used]
    #[arg(short, long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=DeviceOptions::MAX_THREADS as u64))]
    threads: Option<usize>,
    /// The budget of RAM, such as 8GiB [default: most of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    ram: Option<u64>,
    /// The budget of every GPU's memory, or one for each, as in 12G,24G
    /// [default: most of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, verbatim_doc_comment)]
    #[arg(value_delimiter = ',', action = clap::ArgAction::Set)]
    vram: Vec<u64>,
    /// auto, cuda, wgpu, off, or devices, as in cuda:0,cuda:1
    #[arg(long, value_name = "API", default_value = "auto", value_parser = parse_gpu)]
    gpu: (GpuChoice, Vec<NamedGpu>),
    /// auto, off, or the path of librknnrt.so
    #[arg(long, value_name = "CHOICE", default_value = "auto", value_parser = parse_npu)]
    npu: NpuChoice,
    /// The NPU's part of the budget of RAM [default: all of it]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    npu_memory: Option<u64>,
    /// The size of each of its IOMMU domains [default: 1984MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    npu_domain: Option<u64>,
}

/// A bare number counts bytes, so a small one is refused as a forgotten unit.
pub(super) fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    match text.parse::<f64>() {
        Ok(number) if number > 0.0 && number < 100_000.0 => Err(format!("add a unit, as in {text}GiB or {text}MiB")),
        _ => text.parse().map(|ByteSize(bytes)| bytes).map_err(|_| "give a size such as 8G, 8GiB or 512MB".into()),
    }
}

fn parse_npu(text: &str) -> Result<NpuChoice, &'static str> {
    match text.parse() {
        Ok(NpuChoice::Library(_)) if text.chars().all(char::is_alphanumeric) => {
            Err("use auto or off, or librknnrt.so to insist on the NPU")
        }
        Ok(choice) => Ok(choice),
    }
}

fn parse_gpu(text: &str) -> Result<(GpuChoice, Vec<NamedGpu>), String> {
    let is_foreign = |word: &str| {
        ["vulkan", "metal", "dx12", "rocm", "hip", "sycl"].iter().any(|api| word.eq_ignore_ascii_case(api))
    };
    if text.split([',', ':']).any(is_foreign) {
        return Err("use wgpu, which drives a card through Vulkan, Metal or Direct3D 12".into());
    }
    if !text.contains([',', ':']) {
        return Ok((text.parse()?, Vec::new()));
    }
    let named = text.split(',').map(|name| name.trim().parse());
    Ok((GpuChoice::default(), named.collect::<Result<_, _>>()?))
}

/// The folder for measured rates. With `None`, they are neither kept nor measured unasked.
pub fn profiles() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable(PROFILES_VARIABLE).or_else(|| Some(cache()?.join("offload"))).filter(|path| path.as_os_str() != "off")
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        let (vram, vram_each) = match self.vram[..] {
            [every] => (Some(every), Vec::new()),
            _ => (None, self.vram.clone()),
        };
        let (gpu, gpus) = self.gpu.clone();
        DeviceOptions {
            vram,
            vram_each,
            gpu,
            gpus,
            npu: self.npu.clone(),
            npu_memory: self.npu_memory,
            npu_domain: self.npu_domain,
            ..self.host_options()
        }
    }

    /// The options for the processor alone.
    pub fn host_options(&self) -> DeviceOptions {
        DeviceOptions {
            threads: self.threads,
            ram: self.ram,
            gpu: GpuChoice::Off,
            npu: NpuChoice::Off,
            profiles: profiles(),
            cluster: launch::cluster().cloned(),
            observer: progress::observer(),
            ..DeviceOptions::default()
        }
    }

    /// Refuses flags that contradict each other, before any download or work.
    pub fn check(&self) -> Result<()> {
        Ok(self.options().check().map_err(|error| UsageError(error.to_string()))?)
    }

    pub fn detect(&self) -> Result<Machine> {
        self.check()?;
        let machine = Machine::detect(&self.options())?;
        self.remark_on(&machine);
        Ok(machine)
    }

    /// Says which of the machine's devices are left out, and which budgets cannot be had.
    pub fn remark_on(&self, machine: &Machine) {
        notes::gpu::tell_rejected(machine);
        self.remark_on_budgets(machine.hardware());
    }

    /// Says which flags make no difference to `hardware`, or less than they ask for.
    pub fn remark_on_budgets(&self, hardware: &Hardware) {
        self.remark_on_gpus(hardware);
        if hardware.find(Tier::Npu.into()).is_none() {
            let flags = [("--npu-memory", self.npu_memory.is_some()), ("--npu-domain", self.npu_domain.is_some())];
            note_unused("no NPU is in use", &flags);
        }
    }

    fn remark_on_gpus(&self, hardware: &Hardware) {
        let options = self.options();
        let cards: Vec<DeviceId> = hardware.of_tier(Tier::Gpu).collect();
        let is_named = !options.gpus.is_empty() || matches!(options.gpu, GpuChoice::Cuda | GpuChoice::Wgpu);
        let spare_budgets: Vec<String> =
            self.vram.iter().skip(cards.len()).filter(|&&bytes| bytes > 0).map(|&bytes| size(bytes)).collect();
        if cards.is_empty() && !spare_budgets.is_empty() {
            output::note("no GPU is in use, so --vram has no effect");
        } else if !spare_budgets.is_empty() {
            let spare = spare_budgets.join(" and ");
            output::note(format_args!("--vram has more budgets than there are GPUs; none is left for {spare}"));
        } else if cards.is_empty() && is_named && self.vram.is_empty() {
            output::note("this hardware has no GPU, so --gpu has no effect; --vram SIZE adds one");
        }
        for (position, &card) in cards.iter().enumerate() {
            let granted = hardware.memory(card).budget_bytes;
            let Some(asked) = options.vram_of(position).filter(|&asked| asked > granted) else { continue };
            let which = if cards.len() == 1 { "the GPU".to_owned() } else { hardware.label(card).to_string() };
            output::note(format_args!("--vram is {}, but {which} has only {}", size(asked), size(granted)));
        }
    }
}
