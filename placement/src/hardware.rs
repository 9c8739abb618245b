//! What a machine's devices can hold, and how fast they are.

use std::{fmt, str::FromStr};

use offload_kernels::Format;
use serde::{Deserialize, Serialize};

use crate::Rates;

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// The processor, reading weights in place from mapped files.
    Cpu,
    /// A graphics card, with its own memory.
    Gpu,
    /// The RK3588's neural processor, whose memory is part of the host's.
    Npu,
    /// The model's own files, read as needed. It is no device: the processor multiplies what it holds.
    Disk,
}

impl Tier {
    /// The name that users type and read.
    pub fn name(self) -> &'static str {
        match self {
            Tier::Cpu => "cpu",
            Tier::Gpu => "gpu",
            Tier::Npu => "npu",
            Tier::Disk => "disk",
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = [Tier::Cpu, Tier::Gpu, Tier::Npu, Tier::Disk]
            .into_iter()
            .find(|tier| tier.name().eq_ignore_ascii_case(text));
        named.ok_or_else(|| format!("`{text}` is not a tier; use gpu, npu, cpu or disk"))
    }
}

/// An index into [`Hardware::devices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(pub usize);

impl DeviceId {
    /// The CPU, which every machine has and which can run every node.
    pub const HOST: DeviceId = DeviceId(0);
}

/// How the host reaches a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Sustained speed.
    pub bytes_per_s: f64,
    /// The fixed cost of handing work over, or getting it back.
    pub latency_s: f64,
    /// The largest buffer that the device's API can allocate and bind. For an NPU, the size of an IOMMU domain.
    pub max_buffer_bytes: u64,
    /// Whether a GPU's memory is part of the host's RAM. An NPU's always is.
    #[serde(default)]
    pub shares_ram: bool,
}

/// One device, with the rates that our kernels reach on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// The name shown to users.
    pub name: String,
    /// Its kind.
    pub tier: Tier,
    /// The memory that a plan may use.
    pub budget_bytes: u64,
    /// How fast it reads weights.
    pub read_bytes_per_s: f64,
    /// Multiplications and additions on integer formats.
    pub integer_ops_per_s: f64,
    /// Multiplications and additions on float formats, and in attention.
    pub float_ops_per_s: f64,
    /// The fixed cost of one node.
    pub launch_s: f64,
    /// The way to the host; the host itself has none.
    pub link: Option<Link>,
    /// Whether the user asked for it, so that it is used even where the host would be faster.
    pub required: bool,
    /// Whether it is a software driver or a simulator, whose times say nothing about real hardware.
    pub software: bool,
    /// What was measured of it in more detail.
    #[serde(default)]
    pub rates: Rates,
}

impl Device {
    /// Multiplications and additions on weights of `format`.
    pub fn ops_per_s(&self, format: Format) -> f64 {
        let overall = if format.is_integer() { self.integer_ops_per_s } else { self.float_ops_per_s };
        self.rates.formats.get(&format).map_or(overall, |rates| 2.0 / rates.product_s)
    }

    /// Whether what it holds counts against the host's budget too.
    pub fn borrows_ram(&self) -> bool {
        self.tier == Tier::Npu || self.link.is_some_and(|link| link.shares_ram)
    }

    fn is_plausible(&self) -> bool {
        // The NPU multiplies no floats.
        let floats = (self.tier != Tier::Npu).then_some(self.float_ops_per_s);
        let rates = [self.read_bytes_per_s, self.integer_ops_per_s, self.rates.disk_bytes_per_s].into_iter();
        let mut rates = rates.chain(floats).chain(self.link.map(|link| link.bytes_per_s));
        let mut seconds = self.rates.seconds().chain([self.launch_s]).chain(self.link.map(|link| link.latency_s));
        let least_buffer = if self.tier == Tier::Gpu { 1 << 20 } else { 1 };
        rates.all(|rate| (1.0..1e20).contains(&rate))
            && seconds.all(|seconds| (0.0..=1.0).contains(&seconds))
            && self.link.is_none_or(|link| link.max_buffer_bytes >= least_buffer)
    }
}

/// The devices that a plan may use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    /// The host first.
    pub devices: Vec<Device>,
}

impl Hardware {
    /// The device of a tier, if there is one.
    pub fn device(&self, tier: Tier) -> Option<&Device> {
        self.devices.iter().find(|device| device.tier == tier)
    }

    /// Says what is wrong with hardware that was read from a file.
    pub fn validate(&self) -> Result<(), String> {
        let shape: Vec<_> = self.devices.iter().map(|device| (device.tier, device.link.is_some())).collect();
        let [(Tier::Cpu, false), ref others @ ..] = shape[..] else {
            return Err("the first device must be a cpu, without a link".into());
        };
        if !matches!(others, [] | [(Tier::Gpu | Tier::Npu, true)] | [(Tier::Gpu, true), (Tier::Npu, true)]) {
            return Err("the cpu may be followed by one gpu and then one npu, each with a link".into());
        }
        match self.devices.iter().find(|device| !device.is_plausible()) {
            Some(device) => Err(format!("the {} has a rate, a time or a buffer size out of range", device.tier)),
            None => Ok(()),
        }
    }
}

impl std::ops::Index<DeviceId> for Hardware {
    type Output = Device;

    fn index(&self, id: DeviceId) -> &Device {
        &self.devices[id.0]
    }
}
