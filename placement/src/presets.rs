//! Typical machines. Their rates are estimates: a share of the makers' figures.

use crate::{Device, Hardware, Link, Rates, Tier};

const GIB: u64 = 1 << 30;

/// A name, its memory in GiB, its reads in GB/s, and its integer and float operations in Top/s.
type Part = (&'static str, u64, f64, [f64; 2]);

enum Beside {
    Nothing,
    /// With its bus in GB/s.
    Card(Part, f64),
    Npu,
}

/// A name, the processor, its disk in GB/s, and any other device.
const PRESETS: [(&str, Part, f64, Beside); 7] = [
    (
        "rtx3060-32g",
        ("6 cores, DDR4", 32, 38.0, [1.0, 0.45]),
        2.5,
        Beside::Card(("RTX 3060", 12, 280.0, [22.0, 12.0]), 20.0),
    ),
    (
        "rtx4090-64g",
        ("12 cores, DDR5", 64, 65.0, [3.5, 1.4]),
        5.0,
        Beside::Card(("RTX 4090", 24, 800.0, [100.0, 70.0]), 22.0),
    ),
    (
        "rtx5090-128g",
        ("16 cores, DDR5", 128, 70.0, [6.0, 2.4]),
        7.0,
        Beside::Card(("RTX 5090", 32, 1350.0, [130.0, 90.0]), 42.0),
    ),
    (
        "h100-128g",
        ("16 server cores", 128, 75.0, [2.2, 1.0]),
        3.0,
        Beside::Card(("H100", 80, 2900.0, [135.0, 150.0]), 45.0),
    ),
    ("epyc-512g", ("64 cores, 12 channels of DDR5", 512, 320.0, [16.0, 6.0]), 5.0, Beside::Nothing),
    ("rk3588-16g", ("4 Cortex-A76 cores", 16, 25.0, [0.28, 0.096]), 1.5, Beside::Npu),
    ("laptop-16g", ("8 mobile cores, LPDDR5", 16, 50.0, [0.9, 0.4]), 2.5, Beside::Nothing),
];

fn host((name, gib, read, [integer, float]): Part) -> Device {
    Device {
        name: name.to_owned(),
        tier: Tier::Cpu,
        // The system keeps some.
        budget_bytes: gib * GIB - (gib * GIB / 16).clamp(2 * GIB, 8 * GIB),
        read_bytes_per_s: 1e9 * read,
        integer_ops_per_s: 1e12 * integer,
        float_ops_per_s: 1e12 * float,
        launch_s: 5e-6,
        link: None,
        required: false,
        software: false,
        rates: Rates::default(),
    }
}

fn card(part @ (_, gib, ..): Part, bus: f64) -> Device {
    Device {
        tier: Tier::Gpu,
        // The driver and the desktop keep some.
        budget_bytes: (gib - 1) * GIB,
        link: Some(Link { bytes_per_s: 1e9 * bus, latency_s: 20e-6, max_buffer_bytes: gib * GIB, shares_ram: false }),
        ..host(part)
    }
}

impl Hardware {
    /// The names that [`Hardware::preset`] knows.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|preset| preset.0)
    }

    /// A typical machine, with estimated rates.
    pub fn preset(name: &str) -> Option<Hardware> {
        let (_, processor, disk, beside) = PRESETS.into_iter().find(|preset| preset.0.eq_ignore_ascii_case(name))?;
        let mut cpu = host(processor);
        cpu.rates.disk_bytes_per_s = 1e9 * disk;
        let other = match beside {
            Beside::Nothing => None,
            Beside::Card(part, bus) => Some(card(part, bus)),
            Beside::Npu => Some(Device::rk3588_npu(cpu.budget_bytes, u64::MAX)),
        };
        Some(Hardware { devices: [cpu].into_iter().chain(other).collect() })
    }

    /// Gives it a GPU of this budget, with the rates of the presets' card that is nearest in size, unless it has one.
    pub fn with_estimated_card(mut self, budget_bytes: u64) -> Hardware {
        if self.device(Tier::Gpu).is_some() {
            return self;
        }
        let cards = PRESETS.into_iter().filter_map(|(.., beside)| match beside {
            Beside::Card(part, bus) => Some(card(part, bus)),
            Beside::Nothing | Beside::Npu => None,
        });
        let like = cards.min_by_key(|card| card.budget_bytes.abs_diff(budget_bytes)).expect("some presets have cards");
        let name = format!("estimated, like an {}", like.name);
        self.devices.insert(1, Device { name, budget_bytes, ..like });
        self
    }
}
