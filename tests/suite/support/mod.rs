//! What the tests of several areas share.

pub mod command;
pub mod containers;
pub mod fixtures;
pub mod heads;
pub mod hub_server;
pub mod numbers;
pub mod rig;
pub mod seeded;
pub mod skip;
pub mod talker;
