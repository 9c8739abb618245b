//! The errors of the NPU: it cannot be used, or a call on it failed.

use bytesize::ByteSize;

use crate::BackendError;

/// An error of an [`Npu`](super::Npu) or a [`DynamicW4Linear`](super::DynamicW4Linear).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NpuError {
    /// The library is missing, or does not load.
    #[error("the library does not load ({0}); librknnrt.so comes with Rockchip's rknn-toolkit2")]
    NoLibrary(String),
    /// The library lacks a function.
    #[error("the library has no `{0}`, so it is not librknnrt.so of RKNN SDK 2.1.0 or later; install that of 2.3.2")]
    OldSdk(&'static str),
    /// The kernel's driver cannot run these products.
    #[error("the rknpu driver is version {0}, and language models need 0.9.8 or later; update the kernel")]
    OldDriver(String),
    /// Another process uses the NPU.
    #[error("another offload process is using it, and two at once are reported to crash the kernel")]
    InUse,
    /// A function of the library failed.
    #[error("{function} failed with {code} ({})", meaning(*code))]
    Call {
        /// Its name.
        function: &'static str,
        /// What it returned.
        code: i32,
    },
    /// The library lays out its tensors differently.
    #[error("the library lays out {0}, which is not how an RK3588 does")]
    Layout(String),
    /// A product differed from the CPU's.
    #[error("it failed its check: a product differs from the CPU's")]
    WrongResult,
    /// Memory could not be had.
    #[error("{} could not be allocated in IOMMU domain {domain}, which holds {}", ByteSize(*bytes), ByteSize(*held))]
    OutOfMemory {
        /// The size asked for.
        bytes: u64,
        /// The domain.
        domain: usize,
        /// What the domain held before.
        held: u64,
    },
    /// The system refused a file or a thread.
    #[error("{0}")]
    System(String),
    /// An argument was refused, and nothing was done.
    #[error("{0}")]
    Invalid(String),
}

fn meaning(code: i32) -> &'static str {
    match code {
        -2 => "timeout",
        -3 => "no device: is the rknpu driver loaded, and may this user open /dev/dri?",
        -4 => "out of memory",
        -5 => "bad parameter",
        -7 => "bad context",
        -8 => "bad input",
        -9 => "bad output",
        -10 => "the library and the driver do not match",
        _ => "a general failure",
    }
}

/// Refuses an argument unless `holds`.
macro_rules! ensure {
    ($holds:expr, $($why:tt)*) => {
        if !$holds {
            return Err(NpuError::Invalid(format!($($why)*)));
        }
    };
}
pub(super) use ensure;

impl NpuError {
    pub(super) fn into_backend_error(self) -> BackendError {
        match self {
            NpuError::OutOfMemory { .. } => BackendError::OutOfMemory(format!("{self}; lower --npu-memory")),
            _ => BackendError::Failed(self.to_string()),
        }
    }
}
