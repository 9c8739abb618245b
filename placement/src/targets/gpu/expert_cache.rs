//! Experts that stay on the host while a GPU caches some of them, and streams more for a prompt.

use std::collections::BTreeMap;

use crate::{DeviceId, Gated, Op, Placement, Plan, Program, Residence, TensorId};

/// What a GPU keeps for experts that it does not hold whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExpertCache {
    /// How many experts of each block it has room for, by the block's gate tensor.
    pub slots: BTreeMap<TensorId, usize>,
    /// The size of each buffer through which a prompt's experts are streamed. Zero if none are.
    pub wave_bytes: usize,
}

impl ExpertCache {
    /// Streaming buffers: one is multiplied, one finishes its upload, and one starts.
    pub const WAVES: usize = 3;

    /// The slots of a block, if it is cached.
    pub fn slots_of(&self, gated: Gated) -> Option<usize> {
        self.slots.get(&gated.gate).copied()
    }

    /// How many experts of a block a streaming buffer holds.
    pub fn wave_slots(&self, program: &Program, gated: Gated) -> usize {
        (self.wave_bytes / slot_bytes(program, gated)).min(program[gated.gate].matrices)
    }

    pub(crate) fn of(model: &Program, placement: &Placement, device: DeviceId) -> ExpertCache {
        let mut cache = ExpertCache::default();
        for (&node, share) in &placement.shares {
            if let (Op::Experts(gated), Residence::Cached) = (&model[node].op, share.residence)
                && share.device == device
            {
                cache.slots.insert(gated.gate, share.experts);
                cache.wave_bytes = placement.wave_bytes.get(&device).copied().unwrap_or(0);
            }
        }
        cache
    }
}

impl Plan {
    /// The GPU that caches some of a block's experts, and how many.
    pub fn cache_of(&self, gated: Gated) -> Option<(DeviceId, usize)> {
        self.devices().find_map(|device| Some((device, self.expert_cache(device).slots_of(gated)?)))
    }
}

/// What one expert takes of a GPU's memory.
pub fn slot_bytes(program: &Program, gated: Gated) -> usize {
    gated.tensors().map(|tensor| program[tensor].gpu_bytes(program[tensor].rows)).sum()
}
