//! The errors of planning.

use bytesize::ByteSize;
use offload_kernels::{Format, gpu::MAX_EXPERTS};

use crate::{Footprint, Label, SplitKind, Tier};

/// Why a model cannot be placed on the hardware as asked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    /// A device has too little memory.
    #[error(
        "the {device} tier needs {} ({} of weights, {} of KV cache, {} of scratch), but its budget is {}",
        ByteSize(needed.total_bytes()), ByteSize(needed.weight_bytes), ByteSize(needed.kv_bytes),
        ByteSize(needed.scratch_bytes), ByteSize(*budget_bytes)
    )]
    OverBudget {
        /// The device.
        device: Label,
        /// What the plan puts there.
        needed: Footprint,
        /// What it may use.
        budget_bytes: u64,
    },
    /// Something that cannot be split is too large for a GPU's API.
    #[error("the {device} tier needs a buffer of {}, but takes none above {}", ByteSize(*bytes), ByteSize(*limit_bytes))]
    OversizedBuffer {
        /// The card.
        device: Label,
        /// The size needed.
        bytes: u64,
        /// The API's limit.
        limit_bytes: u64,
    },
    /// A node is placed on a device that cannot run its operation.
    #[error("an operation that only the CPU has is placed on the {0} tier")]
    NoKernel(Tier),
    /// A router that is pinned to a GPU has more experts than the kernels take.
    #[error("the gpu tier routes to at most {MAX_EXPERTS} experts, not {0}")]
    TooManyExperts(usize),
    /// What is pinned to the NPU does not fit its IOMMU domains.
    #[error("what is placed on the npu tier does not fit its 16 IOMMU domains of {}, each node in one", ByteSize(*domain_bytes))]
    NpuDomains {
        /// The size of each.
        domain_bytes: u64,
    },
    /// A matrix that is pinned to the NPU has a format that it does not multiply.
    #[error("`{0}` is {1}, but the npu tier multiplies only w4 and w8, alike within a node; use --quantize w4")]
    NotForNpu(String, Format),
    /// A pin to the NPU matches only tensors that it has no use for.
    #[error(
        "`{0}` matches no matrix of a linear, a feed-forward block or an expert, which are all that the npu tier runs"
    )]
    NothingForNpu(String),
    /// A pin to disk matches only tensors that stay in RAM.
    #[error(
        "`{0}` matches no lookup table and no matrix of a layer; the head, an embedding that is tied to it, norms, routers and biases cannot be on disk"
    )]
    NothingForDisk(String),
    /// A pin's pattern matches nothing.
    #[error("no tensor's name matches `{0}`")]
    UnmatchedPin(String),
    /// A pin names a tier that is not in use.
    #[error("`{pattern}` is placed on the {device} tier, but no such device is in use")]
    AbsentTier {
        /// The pin's pattern.
        pattern: String,
        /// Where it sends tensors.
        device: Label,
    },
    /// Tensors of one node are pinned apart.
    #[error("`{0}` and `{1}` are multiplied together, so they need the same tier")]
    SplitNode(String, String),
    /// The model cannot be divided between machines in the way that was asked for.
    #[error("the model has no {0} that can be split between machines")]
    NoSplit(SplitKind),
    /// Layers that share a cache are pinned apart.
    #[error("layers {0} and {1} share a KV cache, so their attention needs the same device")]
    SplitCache(usize, usize),
}
