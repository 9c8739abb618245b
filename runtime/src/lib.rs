//! Runs language models that do not fit one device.

pub mod checkpoint;
pub mod engine;
pub mod family;
pub mod hub;
pub mod machine;
pub mod text;
