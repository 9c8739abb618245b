//! Helpers that the tests of several areas share.

pub mod checkpoints;
pub mod command;
pub mod containers;
pub mod fixtures;
pub mod heads;
pub mod hub_server;
pub mod json;
pub mod numbers;
pub mod reference_chat;
pub mod rig;
pub mod seeded;
pub mod skip;
pub mod test_model;
