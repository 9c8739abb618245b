//! The NPU tier, on the simulator.

mod board;
mod command;
mod families;
mod linear;
#[allow(unsafe_code)]
mod simulator;
pub mod tier;

use rknn_sim::Board;

/// Fails if a rule was broken, a sum saturated, or anything is still allocated.
#[track_caller]
fn assert_left_clean(board: &Board) {
    let counters = board.counters();
    assert_eq!([counters.violations, counters.saturations, counters.alive], [0; 3], "{counters:?}");
}
