//! What Linux tells of an RK3588 board: its big cores, its NPU's driver and its frequency governors.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use offload_backends::cpu::Processor;
use offload_placement::Device;

/// What the four big cores read together. Adding the little ones halves it.
const READ_BYTES_PER_S: f64 = 25e9;
/// Governors that hold a clock still.
const STEADY_GOVERNORS: [&str; 2] = ["performance", "userspace"];

/// An RK3588 or RK3588S board.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Board {
    /// The numbers of the Cortex-A76 cores.
    pub big_cores: Vec<usize>,
    /// The version of the rknpu driver, if it tells.
    pub driver: Option<String>,
    /// The files of the governors that lower the clocks of the big cores, the NPU or the memory, with their names.
    pub slow_governors: BTreeMap<PathBuf, String>,
}

impl Board {
    /// Reads the sysfs that is mounted at `sysfs`. Any other machine gives `None`.
    pub fn read(sysfs: &Path) -> Option<Board> {
        let text = |path: &Path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
        text(&sysfs.join("firmware/devicetree/base/compatible")).filter(|names| names.contains("rockchip,rk3588"))?;

        let cpus = fs::read_dir(sysfs.join("devices/system/cpu")).into_iter().flatten().flatten();
        let cores = cpus.filter_map(|cpu| {
            let number: usize = cpu.file_name().to_str()?.strip_prefix("cpu")?.parse().ok()?;
            Some((number, (text(&cpu.path().join("cpu_capacity"))?.parse::<u32>().ok()?, cpu.path())))
        });
        let mut cores: BTreeMap<_, _> = cores.collect();
        // The two pairs of big cores may differ a little.
        let largest = cores.values().map(|(capacity, _)| *capacity).max().unwrap_or(0);
        cores.retain(|_, (capacity, _)| *capacity >= largest / 4 * 3);

        let of_cores = cores.values().map(|(_, folder)| folder.join("cpufreq/scaling_governor"));
        let of_devices =
            ["fdab0000.npu", "dmc"].map(|device| sysfs.join("class/devfreq").join(device).join("governor"));
        let governors = of_cores.chain(of_devices).filter_map(|path| Some((path.clone(), text(&path)?)));
        Some(Board {
            slow_governors: governors.filter(|(_, name)| !STEADY_GOVERNORS.contains(&name.as_str())).collect(),
            big_cores: cores.into_keys().collect(),
            driver: text(&sysfs.join("module/rknpu/version")),
        })
    }

    /// The command that pins the clocks, if any is not.
    pub fn governor_advice(&self) -> Option<String> {
        let files: Vec<_> = self.slow_governors.keys().map(|path| path.display().to_string()).collect();
        let advice = "frequency governors may lower the clocks; for full speed, run: echo performance | sudo tee";
        (!files.is_empty()).then(|| format!("{advice} {}", files.join(" ")))
    }

    /// Keeps the CPU tier on the big cores that this process may use, unless more `threads` were asked for.
    pub(super) fn adapt(&self, processor: &mut Processor, threads: Option<usize>) {
        let allowed = Processor::allowed_cores();
        let big: Vec<usize> = self.big_cores.iter().copied().filter(|core| allowed.contains(core)).collect();
        if !big.is_empty() && threads.is_none_or(|threads| threads <= big.len()) {
            processor.threads = processor.threads.min(big.len());
            processor.cores = big;
        }
    }

    pub(super) fn limit(&self, host: &mut Device) {
        host.read_bytes_per_s = host.read_bytes_per_s.min(READ_BYTES_PER_S);
    }
}
