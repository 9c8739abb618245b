//! Lays out a device's intermediate values in one buffer, in which they share memory by their lifetimes.

use super::packing::{Lifetime, pack};
use crate::{DeviceId, Limits, Program, Segment, ValueId};

/// A GPU may run this many neighbouring nodes as one kernel, so their values must not share memory.
const FUSED_NODES: usize = 3;

/// The layout of one device's buffer for the intermediate values of one batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arena {
    /// By value.
    offsets: Vec<Option<usize>>,
    /// Its size.
    pub bytes: usize,
}

impl Arena {
    /// The first byte of a value that the device reads or writes. Rows are dense.
    pub fn offset(&self, value: ValueId) -> usize {
        self.offsets[value.0].expect("the device uses the value")
    }
}

/// A device runs its segments in order, so its values' lifetimes lie on one line.
pub(crate) fn lay_out(program: &Program, segments: &[Segment], device: DeviceId, limits: &Limits) -> Arena {
    let mut lifetimes: Vec<Lifetime> = Vec::new();
    // For each value, the index of its lifetime.
    let mut places = vec![None; program.values().len()];
    let mut step = 0;
    let lingering = if device == DeviceId::HOST { 0 } else { FUSED_NODES - 1 };
    let mut take_step = |touched: &mut dyn Iterator<Item = &ValueId>| {
        for &value in touched {
            let place = *places[value.0].get_or_insert_with(|| {
                lifetimes.push(Lifetime { bytes: limits.value_bytes(program[value]), steps: step..step });
                lifetimes.len() - 1
            });
            lifetimes[place].steps.end = step + 1 + lingering;
        }
        step += 1;
    };
    for segment in segments.iter().filter(|segment| segment.device == device) {
        take_step(&mut segment.receives.iter().map(|transfer| &transfer.value));
        for &id in &segment.nodes {
            take_step(&mut program[id].inputs.iter().chain(&program[id].outputs));
        }
        take_step(&mut segment.sends.iter().map(|transfer| &transfer.value));
    }
    let (offsets, bytes) = pack(&lifetimes);
    Arena { offsets: places.into_iter().map(|place| Some(offsets[place?])).collect(), bytes }
}
