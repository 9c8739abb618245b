//! Detects an RK3588 board from sysfs, with its NPU driver's version and its frequency governors.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use offload_backends::cpu::Topology;
use offload_placement::Device;

/// The memory bandwidth of the four big cores together. Adding the little ones halves it.
const READ_BYTES_PER_S: f64 = 25e9;
/// Governors that hold a clock still.
const STEADY_GOVERNORS: [&str; 2] = ["performance", "userspace"];

/// An RK3588 or RK3588S board.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Board {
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

        let governor = |core| sysfs.join(format!("devices/system/cpu/cpu{core}/cpufreq/scaling_governor"));
        let of_cores = Topology::read(sysfs).fast_cores.into_keys().map(governor);
        let of_devices =
            ["fdab0000.npu", "dmc"].map(|device| sysfs.join("class/devfreq").join(device).join("governor"));
        let governors = of_cores.chain(of_devices).filter_map(|path| Some((path.clone(), text(&path)?)));
        Some(Board {
            slow_governors: governors.filter(|(_, name)| !STEADY_GOVERNORS.contains(&name.as_str())).collect(),
            driver: text(&sysfs.join("module/rknpu/version")),
        })
    }

    /// The command that pins the clocks, if any is not.
    pub fn governor_advice(&self) -> Option<String> {
        let files: Vec<_> = self.slow_governors.keys().map(|path| path.display().to_string()).collect();
        let advice = "frequency governors may lower the clocks; for full speed, run: echo performance | sudo tee";
        (!files.is_empty()).then(|| format!("{advice} {}", files.join(" ")))
    }

    pub(super) fn limit_bandwidth(&self, host: &mut Device) {
        host.read_bytes_per_s = host.read_bytes_per_s.min(READ_BYTES_PER_S);
    }
}
