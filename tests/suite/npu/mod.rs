//! Tests the NPU backend on a simulated RK3588.

mod board;
mod command;
mod families;
mod linear;
#[allow(unsafe_code)]
mod simulator;
pub mod tier;

use rknn_sim::SimulatedNpu;

/// Fails if a rule was broken, a sum saturated, or anything is still allocated.
#[track_caller]
fn assert_left_clean(simulator: &SimulatedNpu) {
    let counters = simulator.counters();
    assert_eq!([counters.violations, counters.saturations, counters.alive], [0; 3], "{counters:?}");
}
