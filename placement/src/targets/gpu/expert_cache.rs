//! Sizes a GPU's cache of the experts that live on the host.

use std::collections::BTreeMap;

use offload_kernels::{PAGE_TOKENS, Phase};

use super::pool::PoolUser;
use crate::{BatchLoad, DeviceId, GatedFfn, KvPool, Op, Placement, Plan, Program, Residence, TensorId, gpu_regions};

/// Locked pages cannot make way for other programs, so they may take no more than this share of RAM's budget.
const MOST_LOCKED: f64 = 0.75;

/// The size of a GPU's expert cache, and of the ring buffers through which prefill streams the other experts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExpertCache {
    /// The slots that each block adds to the cache for good, by its gate tensor. Any block's experts may fill them.
    pub slots: BTreeMap<TensorId, usize>,
    /// The size of the largest expert.
    pub slot_bytes: usize,
    /// How many experts each batch of a prompt can have on their way to the GPU. Zero if none are streamed.
    pub ring_slots: usize,
    /// The size of each ring. One that turns out not to be used for streaming is the cache's at all times.
    pub(crate) ring_bytes: usize,
    /// Whether it also fills the room of KV pages, scratch and rings while they are not in use.
    pub borrows: bool,
    /// The size of all the experts of its blocks.
    expert_bytes: u64,
    /// The size of `slots`.
    own_bytes: u64,
}

impl ExpertCache {
    /// The slots that a block adds, if it is cached.
    pub fn slots_of(&self, gated: GatedFfn) -> Option<usize> {
        self.slots.get(&gated.gate).copied()
    }

    pub(crate) fn of(model: &Program, placement: &Placement, device: DeviceId) -> ExpertCache {
        let mut cache = ExpertCache::default();
        for (&node, share) in &placement.shares {
            if let (&Op::Experts(gated), Residence::Cached) = (&model[node].op, share.residence)
                && share.device == device
            {
                let bytes = slot_bytes(model, gated);
                cache.slots.insert(gated.gate, share.experts);
                cache.slot_bytes = cache.slot_bytes.max(bytes);
                cache.ring_slots = placement.ring_slots.get(&device).copied().unwrap_or(0);
                cache.ring_bytes = cache.ring_slots * cache.slot_bytes;
                cache.borrows = placement.caches_borrow;
                cache.expert_bytes += (model[gated.gate].matrices * bytes) as u64;
                cache.own_bytes += (share.experts * bytes) as u64;
            }
        }
        cache
    }
}

/// An estimate of the bytes that an expert cache can borrow from KV pages and scratch, in whole slots. A search times
/// too many plans to lay out each one's pool.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BorrowableBytes {
    /// From each [`KvPool`] of KV pages.
    pages: [f64; 2],
    scratch: f64,
}

impl BorrowableBytes {
    fn of(plan: &Plan, gpu: DeviceId) -> BorrowableBytes {
        let (mut borrowable, slot_bytes) = (BorrowableBytes::default(), plan.expert_cache(gpu).slot_bytes);
        let in_slots = |bytes: usize| (bytes / slot_bytes * slot_bytes) as f64;
        for (region, bytes) in gpu_regions(plan, gpu) {
            match PoolUser::of(plan, region) {
                Some(PoolUser::Pages(pool)) => {
                    borrowable.pages[pool as usize] += in_slots(bytes - bytes / plan.pages(pool))
                }
                Some(PoolUser::Scratch) => borrowable.scratch += in_slots(bytes),
                Some(PoolUser::Ring(_)) | None => {}
            }
        }
        borrowable
    }
}

impl Plan {
    /// The GPU that caches some of a block's experts.
    pub(crate) fn cache_of(&self, gated: GatedFfn) -> Option<DeviceId> {
        self.devices().find(|&device| self.expert_cache(device).slots_of(gated).is_some())
    }

    /// The blocks whose experts `gpu` caches, in the order of [`ExpertCache::slots`].
    pub fn cached_blocks(&self, gpu: DeviceId) -> Vec<GatedFfn> {
        let mut blocks = BTreeMap::new();
        for (_, node) in self.nodes_on(gpu) {
            if let Op::Claim(gated) = node.op {
                blocks.insert(gated.gate, gated);
            }
        }
        blocks.into_values().filter(|&gated| self.expert_cache(gpu).slots_of(gated).is_some()).collect()
    }

    /// The share of those blocks' experts that the cost model takes `gpu` to have room for during a batch.
    pub(crate) fn cache_room(&self, gpu: DeviceId, load: &BatchLoad) -> f64 {
        let cache = self.expert_cache(gpu);
        let mut bytes = cache.own_bytes as f64;
        if cache.borrows {
            let borrowable = self.borrowable[gpu.0].get_or_init(|| BorrowableBytes::of(self, gpu));
            for pool in [KvPool::Context, KvPool::Window] {
                let used = load.position / (self.pages(pool).max(1) * PAGE_TOKENS) as f64;
                bytes += borrowable.pages[pool as usize] * (1.0 - used).max(0.0);
            }
            let used = load.rows.next_power_of_two() as f64 / self.limits.batch_rows as f64;
            bytes += borrowable.scratch * (1.0 - used).max(0.0);
            if load.phase == Phase::Decode || cache.ring_slots == 0 {
                bytes += (self.schedule.batches_in_flight * cache.ring_bytes) as f64;
            }
        }
        (bytes / cache.expert_bytes as f64).min(1.0)
    }

    /// Whether the experts that `gpu` caches are locked in RAM, so that it copies them without the processor's help.
    pub fn locks_experts(&self, gpu: DeviceId) -> bool {
        let bytes: u64 = self.expert_caches.iter().map(|cache| cache.expert_bytes).sum();
        let has_room = bytes as f64 <= MOST_LOCKED * self.hardware.memory(DeviceId::HOST).budget_bytes as f64;
        self.hardware[gpu].rates.locks_files && has_room && !self.disk.has_blocks()
    }

    /// The same plan, for a driver that has refused to lock them.
    pub fn without_locking(mut self, gpu: DeviceId) -> Plan {
        self.hardware[gpu].rates.locks_files = false;
        self
    }
}

/// What one expert takes of a GPU's memory. Its matrices lie one after another.
pub fn slot_bytes(program: &Program, gated: GatedFfn) -> usize {
    gated.tensors().map(|tensor| program[tensor].gpu_bytes(program[tensor].rows)).sum()
}
