//! Each family: how its blocks follow from either container's settings, and its own names for tensors.

pub(super) mod classic;
pub(super) mod deepseek;
pub(super) mod gpt_oss;
pub(super) mod ling;
pub(super) mod longcat;
pub(super) mod qwen3_5;

type Result<T> = std::result::Result<T, crate::checkpoint::CheckpointError>;
