//! Sentences that describe a plan, for `offload plan` and for the notes of other commands.

pub mod disk;
pub mod drafter;
pub mod gpu;
pub mod npu;
pub mod ranks;
pub mod tower;
