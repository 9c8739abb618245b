//! Hardware presets of typical machines. Their rates are estimates: a share of the makers' figures.

use crate::{Accelerator, Device, DeviceId, Hardware, Link, Memory, Rates, Tier};

const GIB: u64 = 1 << 30;

/// A device's name, its memory in GiB, its reads in GB/s, and its integer and float operations in Top/s.
type DeviceSpec = (&'static str, u64, f64, [f64; 2]);

/// A GPU, and its bus in GB/s.
type CardSpec = (DeviceSpec, f64);

const RTX_3060: CardSpec = (("RTX 3060", 12, 280.0, [22.0, 12.0]), 20.0);
/// With eight lanes, as each of two cards gets on a desktop board.
const RTX_3090: CardSpec = (("RTX 3090", 24, 740.0, [55.0, 35.0]), 12.0);
const RTX_4090: CardSpec = (("RTX 4090", 24, 800.0, [100.0, 70.0]), 22.0);
const RTX_5090: CardSpec = (("RTX 5090", 32, 1350.0, [130.0, 90.0]), 42.0);
const H100: CardSpec = (("H100", 80, 2900.0, [135.0, 150.0]), 45.0);

/// The devices that a preset has besides its CPU.
enum OtherDevices {
    Cards(&'static [CardSpec]),
    /// A GPU that may use this much of RAM.
    Integrated(CardSpec),
    Npu,
}
use OtherDevices::{Cards, Integrated, Npu};

/// A name, the processor, its disk in GB/s, and any other devices.
const PRESETS: [(&str, DeviceSpec, f64, OtherDevices); 10] = [
    ("rtx3060-32g", ("6 cores, DDR4", 32, 38.0, [1.0, 0.45]), 2.5, Cards(&[RTX_3060])),
    ("rtx3090x2-64g", ("12 cores, DDR4", 64, 42.0, [2.0, 0.9]), 3.0, Cards(&[RTX_3090, RTX_3090])),
    ("rtx4090-64g", ("12 cores, DDR5", 64, 65.0, [3.5, 1.4]), 5.0, Cards(&[RTX_4090])),
    ("rtx5090-128g", ("16 cores, DDR5", 128, 70.0, [6.0, 2.4]), 7.0, Cards(&[RTX_5090])),
    ("h100-128g", ("16 server cores", 128, 75.0, [2.2, 1.0]), 3.0, Cards(&[H100])),
    ("m4-max-64g", ("12 Apple cores", 64, 200.0, [1.8, 0.7]), 5.0, Integrated((("M4 Max", 48, 400.0, [8.0; 2]), 60.0))),
    (
        "strix-halo-128g",
        ("16 cores, LPDDR5X", 128, 110.0, [5.5, 2.2]),
        5.0,
        Integrated((("Radeon 8060S", 96, 200.0, [12.0, 8.0]), 50.0)),
    ),
    ("epyc-512g", ("64 cores, 12 channels of DDR5", 512, 320.0, [16.0, 6.0]), 5.0, Cards(&[])),
    ("rk3588-16g", ("4 Cortex-A76 cores", 16, 25.0, [0.28, 0.096]), 1.5, Npu),
    ("laptop-16g", ("8 mobile cores, LPDDR5", 16, 50.0, [0.9, 0.4]), 2.5, Cards(&[])),
];

fn device(tier: Tier, (name, _, read, [integer, float]): DeviceSpec) -> Device {
    Device {
        name: name.to_owned(),
        tier,
        read_bytes_per_s: 1e9 * read,
        integer_ops_per_s: 1e12 * integer,
        float_ops_per_s: 1e12 * float,
        launch_s: 5e-6,
        required: false,
        software: false,
        rates: Rates::default(),
    }
}

fn card((spec @ (_, gib, ..), bus): CardSpec, shares_ram: bool) -> Accelerator {
    // The driver and the desktop keep some.
    let memory = Memory { budget_bytes: (gib - 1) * GIB, max_buffer_bytes: gib * GIB, shares_ram };
    let device = Device { rates: Rates { locks_files: !shares_ram, ..Rates::default() }, ..device(Tier::Gpu, spec) };
    Accelerator { device, memory, link: Link { bytes_per_s: 1e9 * bus, latency_s: 20e-6 } }
}

impl Hardware {
    /// The names that [`Hardware::preset`] knows.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|preset| preset.0)
    }

    /// A typical machine, with estimated rates.
    pub fn preset(name: &str) -> Option<Hardware> {
        let (_, processor, disk, others) = PRESETS.into_iter().find(|preset| preset.0.eq_ignore_ascii_case(name))?;
        // The system keeps some.
        let ram_bytes = processor.1 * GIB - (processor.1 * GIB / 16).clamp(2 * GIB, 8 * GIB);
        let mut hardware = Hardware::new(device(Tier::Cpu, processor), ram_bytes);
        hardware.link_mut(DeviceId::HOST).bytes_per_s = 1e9 * disk;
        let accelerators = match others {
            Cards(cards) => cards.iter().map(|&each| card(each, false)).collect(),
            Integrated(gpu) => vec![card(gpu, true)],
            Npu => vec![Accelerator::rk3588_npu(ram_bytes, u64::MAX)],
        };
        for accelerator in accelerators {
            hardware.attach(accelerator);
        }
        Some(hardware)
    }
}

impl Accelerator {
    /// A GPU of this budget, with the rates of the presets' card that is nearest in size.
    pub fn estimated_card(budget_bytes: u64) -> Accelerator {
        let cards = [RTX_3060, RTX_4090, RTX_5090, H100].into_iter().map(|each| card(each, false));
        let mut nearest = cards.min_by_key(|card| card.memory.budget_bytes.abs_diff(budget_bytes)).expect("some exist");
        nearest.device.name = format!("estimated, like an {}", nearest.device.name);
        nearest.memory.budget_bytes = budget_bytes;
        nearest
    }
}
