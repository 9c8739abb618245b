//! Opens the NPU, or says why it is not used.

use std::{convert::Infallible, path::PathBuf, str::FromStr};

use bytesize::ByteSize;
use offload_backends::npu::{Npu, NpuError};
use offload_placement::{Accelerator, NpuShape, Tier};

use super::{Board, DeviceListing, DeviceOptions, MachineError};

/// Whether to use the NPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NpuChoice {
    /// If the system has Rockchip's library and a working NPU, wherever it is predicted to help.
    #[default]
    Auto,
    /// Through this library, for all that it can hold, or else an error.
    Library(PathBuf),
    /// No.
    Off,
}

impl FromStr for NpuChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "auto" => NpuChoice::Auto,
            "off" => NpuChoice::Off,
            _ => NpuChoice::Library(text.into()),
        })
    }
}

/// The NPU that plans may use, or why there is none.
pub(super) enum NpuStatus {
    InUse(Npu, Accelerator),
    /// There is none that its owner would expect to be used.
    Unused(String),
    /// There is one, and it does not work.
    Failed(String),
}

impl NpuStatus {
    /// `host_bytes` is the budget of RAM, which the NPU's memory is part of.
    pub fn detect(options: &DeviceOptions, board: Option<&Board>, host_bytes: u64) -> Result<NpuStatus, MachineError> {
        let open = |library: &std::path::Path| {
            board.and_then(|board| board.driver.as_deref()).map_or(Ok(()), Npu::check_driver)?;
            Npu::open(library)
        };
        let npu = match &options.npu {
            NpuChoice::Off => return Ok(NpuStatus::Unused("--npu is off".into())),
            NpuChoice::Library(library) => {
                // The system would search for a bare name, and pass over the file that the user sees.
                let library = std::path::absolute(library).ok().filter(|path| path.exists()).unwrap_or(library.clone());
                open(&library).map_err(|cause| MachineError::NoNpu { library, cause })?
            }
            NpuChoice::Auto => match open(Npu::LIBRARY.as_ref()) {
                Ok(npu) if npu.is_simulated() => {
                    return Ok(NpuStatus::Unused(format!(
                        "it is a simulator; `--npu {}` picks it anyway",
                        Npu::LIBRARY
                    )));
                }
                Ok(npu) => npu,
                Err(NpuError::NoLibrary(_)) if board.is_none() => {
                    return Ok(NpuStatus::Unused(format!("this is no RK3588 board, and has no {}", Npu::LIBRARY)));
                }
                Err(error) => return Ok(NpuStatus::Failed(error.to_string())),
            },
        };
        let domain_bytes = options.npu_domain.unwrap_or(u64::MAX).min(NpuShape::DOMAIN_BYTES);
        let most = host_bytes.min(NpuShape::DOMAINS as u64 * domain_bytes);
        let mut profile =
            Accelerator::rk3588_npu(options.npu_memory.map_or(most, |asked| asked.min(most)), domain_bytes);
        profile.device.required = options.npu != NpuChoice::Auto;
        profile.device.software = npu.is_simulated();
        Ok(NpuStatus::InUse(npu, profile))
    }

    pub fn listing(&self) -> DeviceListing {
        let (detail, unused_because) = match self {
            NpuStatus::Unused(why) | NpuStatus::Failed(why) => (String::new(), Some(why.clone())),
            NpuStatus::InUse(npu, profile) => {
                let versions =
                    npu.versions().map(|found| format!("library {}, driver {}", found.library, found.driver));
                let versions = versions.unwrap_or("the library does not tell its version".into());
                (format!("{versions}, a budget of {} out of the CPU's", ByteSize(profile.memory.budget_bytes)), None)
            }
        };
        DeviceListing { tier: Tier::Npu, name: Accelerator::rk3588_npu(0, 0).device.name, detail, unused_because }
    }
}
