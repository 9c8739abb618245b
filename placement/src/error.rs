//! Why no plan exists.

use bytesize::ByteSize;

use crate::{Memory, Tier};

/// A request that the hardware cannot meet.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    /// A device has too little memory.
    #[error(
        "the {tier} tier needs {} ({} of weights, {} of KV cache, {} of scratch), but its budget is {}",
        ByteSize(needed.total_bytes()), ByteSize(needed.weight_bytes), ByteSize(needed.kv_bytes),
        ByteSize(needed.scratch_bytes), ByteSize(*budget_bytes)
    )]
    OverBudget {
        /// The device's tier.
        tier: Tier,
        /// What the plan puts there.
        needed: Memory,
        /// What it may use.
        budget_bytes: u64,
    },
    /// A pin's pattern matches nothing.
    #[error("no tensor's name matches `{0}`")]
    UnmatchedPin(String),
    /// A pin names a tier that is not in use.
    #[error("`{pattern}` is placed on the {tier} tier, but no such device is in use")]
    AbsentTier {
        /// The pin's pattern.
        pattern: String,
        /// The pin's tier.
        tier: Tier,
    },
    /// Tensors of one node are pinned apart.
    #[error("`{0}` and `{1}` are multiplied together, so they need the same tier")]
    SplitNode(String, String),
}
