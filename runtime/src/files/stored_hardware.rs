//! The JSON form of [`Hardware`] in profiles and saved plans.

use offload_placement::{Accelerator, Device, DeviceId, Hardware, Link, Memory, Rates, Tier};
use serde::{Deserialize, Serialize};

/// A list of devices, each with its own memory and link. The first is the host.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredHardware {
    devices: Vec<StoredDevice>,
}

/// A [`Device`] with its budget and link.
#[derive(Serialize, Deserialize)]
struct StoredDevice {
    name: String,
    tier: Tier,
    budget_bytes: u64,
    read_bytes_per_s: f64,
    integer_ops_per_s: f64,
    float_ops_per_s: f64,
    launch_s: f64,
    /// The host has none.
    link: Option<StoredLink>,
    required: bool,
    software: bool,
    #[serde(default)]
    rates: StoredDeviceRates,
}

/// An accelerator's link to the host, and the limits of its memory.
#[derive(Serialize, Deserialize)]
struct StoredLink {
    bytes_per_s: f64,
    latency_s: f64,
    max_buffer_bytes: u64,
    /// An NPU's memory is part of RAM, whatever this says.
    #[serde(default)]
    shares_ram: bool,
}

/// A device's kernel speeds, and for the host the disk's too.
#[derive(Default, Serialize, Deserialize)]
struct StoredDeviceRates {
    #[serde(flatten)]
    kernels: Rates,
    /// Only the host's counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_bytes_per_s: Option<f64>,
}

impl StoredHardware {
    pub fn new(hardware: &Hardware) -> StoredHardware {
        let device = |id: DeviceId| {
            let Device { name, tier, read_bytes_per_s, integer_ops_per_s, float_ops_per_s, launch_s, .. } =
                hardware[id].clone();
            let Memory { budget_bytes, max_buffer_bytes, shares_ram } = *hardware.memory(id);
            let (Link { bytes_per_s, latency_s }, is_host) = (*hardware.link(id), id == DeviceId::HOST);
            StoredDevice {
                name,
                tier,
                budget_bytes,
                read_bytes_per_s,
                integer_ops_per_s,
                float_ops_per_s,
                launch_s,
                link: (!is_host).then_some(StoredLink { bytes_per_s, latency_s, max_buffer_bytes, shares_ram }),
                required: hardware[id].required,
                software: hardware[id].software,
                rates: StoredDeviceRates {
                    kernels: hardware[id].rates.clone(),
                    disk_bytes_per_s: is_host.then_some(bytes_per_s),
                },
            }
        };
        StoredHardware { devices: hardware.ids().map(device).collect() }
    }

    /// The hardware, or what is wrong with it.
    pub fn read(&self) -> Result<Hardware, String> {
        let [host @ StoredDevice { tier: Tier::Cpu, link: None, .. }, others @ ..] = &self.devices[..] else {
            return Err("the first device must be a cpu, without a link".into());
        };
        let mut hardware = Hardware::new(host.device(), host.budget_bytes);
        if let Some(rate) = host.rates.disk_bytes_per_s {
            hardware.link_mut(DeviceId::HOST).bytes_per_s = rate;
        }
        for other in others {
            let &StoredLink { bytes_per_s, latency_s, max_buffer_bytes, shares_ram } =
                other.link.as_ref().ok_or("every device but the first needs a link")?;
            let shares_ram = shares_ram || other.tier == Tier::Npu;
            let memory = Memory { budget_bytes: other.budget_bytes, max_buffer_bytes, shares_ram };
            hardware.attach(Accelerator { device: other.device(), memory, link: Link { bytes_per_s, latency_s } });
        }
        hardware.validate()?;
        Ok(hardware)
    }
}

impl StoredDevice {
    fn device(&self) -> Device {
        Device {
            name: self.name.clone(),
            tier: self.tier,
            read_bytes_per_s: self.read_bytes_per_s,
            integer_ops_per_s: self.integer_ops_per_s,
            float_ops_per_s: self.float_ops_per_s,
            launch_s: self.launch_s,
            required: self.required,
            software: self.software,
            rates: self.rates.kernels.clone(),
        }
    }
}
