//! What the tests of several areas share.

pub mod command;
pub mod fixtures;
pub mod numbers;
