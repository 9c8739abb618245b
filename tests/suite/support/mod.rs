//! What the tests of several areas share.

pub mod command;
pub mod containers;
pub mod fixtures;
pub mod numbers;
pub mod skip;
