//! Tests the planner on described hardware. No device is needed.

mod advice;
pub mod machines;
mod one_card;
mod pool;
mod properties;
mod several_cards;
mod several_machines;
