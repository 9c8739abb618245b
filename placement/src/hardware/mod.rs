//! A machine as the planner sees it: its devices, their memories, and the links that fill those.

mod peers;
mod presets;
mod rates;
mod tier;

use std::ops::{Index, IndexMut};

use offload_kernels::Format;
pub use peers::Peer;
pub use rates::{AttentionRates, FormatRates, RateOrigin, Rates};
use serde::{Deserialize, Serialize};
pub use tier::{Label, Tier};

/// An index into [`Hardware::devices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId(pub usize);

impl DeviceId {
    /// The CPU, which every machine has and which can run every node.
    pub const HOST: DeviceId = DeviceId(0);
}

/// A device's memory, such as RAM or VRAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What a plan may use.
    pub budget_bytes: u64,
    /// The largest buffer that can be allocated and bound. For an NPU, the size of an IOMMU domain.
    pub max_buffer_bytes: u64,
    /// Whether it is a part of RAM, as an NPU's or an integrated GPU's is, and so counts against that budget too.
    pub shares_ram: bool,
}

impl Memory {
    /// A memory of its own, with no limit but this budget.
    pub fn new(budget_bytes: u64) -> Memory {
        Memory { budget_bytes, max_buffer_bytes: u64::MAX, shares_ram: false }
    }
}

/// The connection between two memories: a bus, a network, or direct reads from disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// Sustained speed.
    pub bytes_per_s: f64,
    /// The fixed cost of handing work over, or getting it back.
    pub latency_s: f64,
}

impl Link {
    /// What predictions assume until the disk is measured: a modest NVMe drive.
    pub const USUAL_DISK: Link = Link { bytes_per_s: 2e9, latency_s: 0.0 };
}

/// A CPU, GPU or NPU, with the rates that our kernels reach on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    /// The name shown to users.
    pub name: String,
    /// Its kind.
    pub tier: Tier,
    /// The memory bandwidth at which it reads weights.
    pub read_bytes_per_s: f64,
    /// Multiplications and additions on integer formats.
    pub integer_ops_per_s: f64,
    /// Multiplications and additions on float formats, and in attention.
    pub float_ops_per_s: f64,
    /// The fixed cost of one node.
    pub launch_s: f64,
    /// Whether the user asked for it, so that it is used even where the host would be faster.
    pub required: bool,
    /// Whether it is a software driver or a simulator, whose times say nothing about real hardware.
    pub software: bool,
    /// The measured speeds of its kernels, which refine the rates above.
    pub rates: Rates,
}

impl Device {
    /// Multiplications and additions on weights of `format`.
    pub fn ops_per_s(&self, format: Format) -> f64 {
        let overall = if format.is_integer() { self.integer_ops_per_s } else { self.float_ops_per_s };
        self.rates.formats.get(&format).map_or(overall, |rates| 2.0 / rates.product_s)
    }
}

/// A GPU or an NPU, with its memory and its bus to RAM.
#[derive(Clone, Debug, PartialEq)]
pub struct Accelerator {
    /// The device itself.
    pub device: Device,
    /// Its memory.
    pub memory: Memory,
    /// Its bus to RAM.
    pub link: Link,
}

/// The devices, memories and links that a plan may use.
///
/// The three lists are in step: each device works in one memory, which one link fills from the memory beneath it.
/// That is RAM for an accelerator. For RAM it is the disk, which holds the model's files and so needs no budget.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    devices: Vec<Device>,
    memories: Vec<Memory>,
    links: Vec<Link>,
    /// Which of a cluster's machines it is.
    rank: Option<usize>,
    /// For rank 0, the others in order.
    peers: Vec<Peer>,
}

impl Hardware {
    /// The most devices in a machine.
    pub const MAX_DEVICES: usize = 32;

    /// A processor with this much RAM to use, and a usual disk.
    pub fn new(host: Device, ram_bytes: u64) -> Hardware {
        let (memories, links) = (vec![Memory::new(ram_bytes)], vec![Link::USUAL_DISK]);
        Hardware { devices: vec![host], memories, links, rank: None, peers: Vec::new() }
    }

    /// Adds a device.
    pub fn attach(&mut self, Accelerator { device, memory, link }: Accelerator) -> DeviceId {
        self.devices.push(device);
        self.memories.push(memory);
        self.links.push(link);
        DeviceId(self.devices.len() - 1)
    }

    /// A copy of a device other than the host.
    pub fn accelerator(&self, id: DeviceId) -> Accelerator {
        Accelerator { device: self[id].clone(), memory: *self.memory(id), link: *self.link(id) }
    }

    /// A copy with the host and the devices that `keep` chooses, and no other machine. Devices are renumbered.
    pub fn filtered(&self, keep: impl Fn(DeviceId) -> bool) -> Hardware {
        let mut kept = Hardware::new(self[DeviceId::HOST].clone(), self.memory(DeviceId::HOST).budget_bytes);
        kept.links[0] = self.links[0];
        for id in self.local_ids().skip(1).filter(|&id| keep(id)) {
            kept.attach(self.accelerator(id));
        }
        kept
    }

    /// The host first.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Every device's id.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = DeviceId> + Clone + use<> {
        (0..self.devices.len()).map(DeviceId)
    }

    /// The devices of a tier, in order.
    pub fn of_tier(&self, tier: Tier) -> impl Iterator<Item = DeviceId> + Clone {
        self.ids().filter(move |&id| self[id].tier == tier)
    }

    /// A device's tier, with its number if the tier has several.
    pub fn label(&self, id: DeviceId) -> Label {
        let tier = self[id].tier;
        let index = self.of_tier(tier).position(|other| other == id);
        let rank = self.rank.filter(|_| tier != Tier::Wire);
        Label { rank, tier, index: index.filter(|_| self.of_tier(tier).count() > 1) }
    }

    /// The label of the disk.
    pub fn disk_label(&self) -> Label {
        Label { rank: self.rank, ..Tier::Disk.into() }
    }

    /// The device with this label, or the first of its tier.
    pub fn find(&self, label: Label) -> Option<DeviceId> {
        self.of_tier(label.tier).nth(label.index.unwrap_or(0))
    }

    /// The memory that a device works in.
    pub fn memory(&self, id: DeviceId) -> &Memory {
        &self.memories[id.0]
    }

    /// The same, to change it.
    pub fn memory_mut(&mut self, id: DeviceId) -> &mut Memory {
        &mut self.memories[id.0]
    }

    /// The link that fills a device's memory: its bus, or for the host, the disk.
    pub fn link(&self, id: DeviceId) -> &Link {
        &self.links[id.0]
    }

    /// The same, to change it.
    pub fn link_mut(&mut self, id: DeviceId) -> &mut Link {
        &mut self.links[id.0]
    }

    /// Says what is wrong with hardware that was read from a file.
    pub fn validate(&self) -> Result<(), String> {
        let is_accelerator = |device: &Device| matches!(device.tier, Tier::Gpu | Tier::Npu);
        if self[DeviceId::HOST].tier != Tier::Cpu {
            return Err("the first device must be a cpu".into());
        }
        if !self.devices[1..].iter().all(is_accelerator) || self.of_tier(Tier::Npu).count() > 1 {
            return Err("the cpu may be followed only by gpus and one npu".into());
        }
        if self.devices.len() > Hardware::MAX_DEVICES {
            return Err(format!("a machine may have at most {} devices", Hardware::MAX_DEVICES));
        }
        match self.ids().find(|&id| !self.is_plausible(id)) {
            Some(id) => Err(format!("the {} has a rate, a time or a buffer size out of range", self.label(id))),
            None => Ok(()),
        }
    }

    fn is_plausible(&self, id: DeviceId) -> bool {
        let (device, link) = (&self[id], self.link(id));
        // The NPU multiplies no floats.
        let floats = (device.tier != Tier::Npu).then_some(device.float_ops_per_s);
        let mut rates = [device.read_bytes_per_s, device.integer_ops_per_s, link.bytes_per_s].into_iter().chain(floats);
        let mut seconds = device.rates.seconds().chain([device.launch_s, link.latency_s]);
        let least_buffer = if device.tier == Tier::Gpu { 1 << 20 } else { 1 };
        rates.all(|rate| (1.0..1e20).contains(&rate))
            && seconds.all(|seconds| (0.0..=1.0).contains(&seconds))
            && self.memory(id).max_buffer_bytes >= least_buffer
    }
}

impl Index<DeviceId> for Hardware {
    type Output = Device;

    fn index(&self, id: DeviceId) -> &Device {
        &self.devices[id.0]
    }
}

impl IndexMut<DeviceId> for Hardware {
    fn index_mut(&mut self, id: DeviceId) -> &mut Device {
        &mut self.devices[id.0]
    }
}
