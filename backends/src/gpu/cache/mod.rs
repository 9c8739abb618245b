//! The GPU's expert cache: it counts the router's choices, uploads the most used experts, and lends its VRAM to the KV
//! cache and to scratch when they need it.
//!
//! Slots are refilled and lent only while no batch is under way. A slot leaves the table before its refill starts, and
//! returns once that has ended, so a token waits for one only if its KV cache needs that very slot.

mod fetching;
mod locking;
mod policy;

use std::{collections::BTreeMap, sync::Arc};

use offload_kernels::{
    ExpertChoice,
    gpu::{ABSENT, SLICE_ALIGNMENT, Slice},
};
use offload_placement::{CachePool, GatedFfn, Plan, PoolDemand, PoolSpan, Region, TensorId, slot_bytes};

use self::policy::{ExpertId, ExpertPolicy, Refill, SlotClass};
pub(super) use self::{fetching::MissFetcher, locking::lock_experts};
use super::{
    GpuCounters,
    counters::CountingDevice,
    storage::GpuStorage,
    uploads::{Upload, Uploads},
};
use crate::{BackendError, Weights};

/// The most evictions whose uploads may be under way at once, since their slots are unusable meanwhile.
const EXCHANGES: usize = 32;
/// How much may be on its way to free slots: about what a bus carries during a token. A prompt that wants those slots
/// back waits for it.
const FILLING_BYTES: usize = 256 << 20;

/// For the gate tensor of each block, the share of tokens that chose each expert.
pub type ExpertRates = BTreeMap<TensorId, Vec<f32>>;

/// The experts that a router chose, without the zero-computation ones.
pub(super) fn real_experts(choices: &[ExpertChoice]) -> impl Iterator<Item = usize> + Clone {
    choices.iter().filter(|choice| choice.expert != ExpertChoice::ELSEWHERE).map(|choice| choice.expert as usize)
}

/// One GPU's expert cache: the policy, the slots' memory, and the uploads that refill them.
pub(super) struct CachedExperts {
    /// In the order of the slot tables.
    blocks: Vec<GatedFfn>,
    policy: ExpertPolicy,
    pool: CachePool,
    banks: Vec<Slice>,
    /// What the slots were last lent for.
    demand: PoolDemand,
    /// A copy of [`Region::SlotTables`].
    tables: Vec<u32>,
    /// Each is tagged with its slot.
    refills: Uploads,
    /// Room to list those that start.
    starting: Vec<Refill>,
    plan: Arc<Plan>,
    counters: Arc<GpuCounters>,
}

impl CachedExperts {
    /// An empty cache, which expects the `rates` of an earlier run wherever it has them.
    pub fn new(
        card: &mut CountingDevice,
        model: (&Arc<Plan>, &Arc<Weights>),
        (pool, storage): (CachePool, &GpuStorage),
        rates: &ExpertRates,
    ) -> Result<Self, BackendError> {
        let (program, blocks) = (model.0.program(), model.0.cached_blocks(storage.device));
        let class_of = |gated: GatedFfn| SlotClass {
            bank: pool.regions[&Region::Slots(gated.gate)].bank,
            bytes: slot_bytes(program, gated),
            is_for_prompts: false,
        };
        let classes: Vec<_> = blocks.iter().map(|&gated| (class_of(gated), program[gated.gate].matrices)).collect();
        let slots = pool.slots.iter().map(|slot| SlotClass {
            bank: slot.span.bank,
            bytes: slot.span.bytes,
            is_for_prompts: slot.is_for_prompts(),
        });
        let mut policy = ExpertPolicy::new(&classes, slots);
        for (block, gated) in blocks.iter().enumerate() {
            if let Some(rates) = rates.get(&gated.gate) {
                policy.remember(block, rates);
            }
        }
        let counters = Arc::clone(&card.counters);
        let room =
            (FILLING_BYTES / model.0.expert_cache(storage.device).slot_bytes).min(pool.slots.len()).max(EXCHANGES);
        let refills = Uploads::new(card.device.as_mut(), model, [1, room], move || counters.refills_ended.add(1))?;
        Ok(CachedExperts {
            tables: vec![ABSENT; blocks.len() * storage.table_stride / 4],
            banks: storage.banks.clone(),
            demand: PoolDemand::LEAST,
            starting: Vec::with_capacity(room),
            plan: Arc::clone(model.0),
            counters: Arc::clone(&card.counters),
            blocks,
            policy,
            pool,
            refills,
        })
    }

    /// What fills every slot at load. It must have arrived before the first batch.
    pub fn first_uploads(&mut self) -> Vec<Upload> {
        let mut refills = Vec::new();
        self.policy.refills([usize::MAX; 2], &mut refills);
        refills.iter().for_each(|refill| self.arrived(refill.slot));
        refills.iter().map(|refill| self.upload(refill)).collect()
    }

    fn expert(&self, gated: GatedFfn, number: usize) -> ExpertId {
        ExpertId { block: self.blocks.partition_point(|block| block.gate < gated.gate), number }
    }

    pub fn holds(&self, gated: GatedFfn, expert: usize) -> bool {
        self.policy.slot(self.expert(gated, expert)).is_some()
    }

    /// The choices per token that an expert is expected to get. Zero if nothing is known.
    pub fn rate(&self, gated: GatedFfn, expert: usize) -> f64 {
        self.policy.rate(self.expert(gated, expert)).into()
    }

    /// What a later run should start from.
    pub fn rates(&self) -> ExpertRates {
        let blocks = self.blocks.iter().enumerate();
        blocks.filter_map(|(block, gated)| Some((gated.gate, self.policy.lasting_rates(block)?))).collect()
    }

    /// Learns from a block's choices, `used` for each row.
    pub fn observe(&mut self, gated: GatedFfn, choices: &[ExpertChoice], used: usize) {
        self.policy.observe(self.expert(gated, 0).block, choices.chunks(used).map(real_experts));
    }

    fn slice(&self, slot: usize) -> Slice {
        let PoolSpan { bank, offset, bytes } = self.pool.slots[slot].span;
        self.banks[bank].part(offset, bytes)
    }

    fn upload(&self, &Refill { expert, slot, .. }: &Refill) -> Upload {
        Upload::Expert { gated: self.blocks[expert.block], expert: expert.number, to: self.slice(slot) }
    }

    /// Makes the table say where these experts are now.
    fn update_table(&mut self, experts: impl IntoIterator<Item = ExpertId>) {
        let words = self.tables.len() / self.blocks.len();
        for expert in experts {
            let offset = self.policy.slot(expert).map(|slot| self.pool.slots[slot].span.offset / SLICE_ALIGNMENT);
            self.tables[expert.block * words + expert.number] = offset.map_or(ABSENT, |offset| offset as u32);
        }
    }

    fn arrived(&mut self, slot: usize) {
        let expert = self.policy.arrived(slot);
        self.update_table([expert]);
    }

    fn wait_for_refills(&mut self) -> Result<(), BackendError> {
        while let Some(arrival) = self.refills.wait()? {
            self.arrived(arrival.tag);
        }
        Ok(())
    }

    /// What its room is lent for.
    pub fn demand(&self) -> PoolDemand {
        self.demand
    }

    /// Gives up the slots that `demand` reaches, and takes back those that it has left.
    fn make_room(&mut self, demand: PoolDemand) -> Result<(), BackendError> {
        for slot in 0..self.pool.slots.len() {
            if self.pool.slots[slot].is_left_by(&demand) {
                self.policy.regain(slot);
                continue;
            }
            if self.policy.is_filling(slot) {
                self.wait_for_refills()?;
            }
            let evicted = self.policy.lend(slot);
            self.update_table(evicted);
        }
        self.demand = demand;
        Ok(())
    }

    /// Takes in the refills that have ended, and makes room. No batch may be under way.
    pub fn lend(&mut self, demand: PoolDemand) -> Result<(), BackendError> {
        while let Some(arrival) = self.refills.poll()? {
            self.arrived(arrival.tag);
        }
        if demand != self.demand {
            self.make_room(demand)?;
        }
        // An expert on its way to a slot would be streamed too.
        if demand.rings > 0 { self.wait_for_refills() } else { Ok(()) }
    }

    /// Starts the refills that pay, unless streaming needs the bus. No batch may be under way.
    pub fn refill(&mut self) {
        if self.demand.rings > 0 {
            return;
        }
        let most = [self.refills.room_left(), EXCHANGES.saturating_sub(self.refills.unreported())];
        self.policy.refills(most, &mut self.starting);
        for index in 0..self.starting.len() {
            let refill = self.starting[index];
            self.update_table(refill.evicted);
            self.counters.refills_started.add(1);
            self.counters.refill_bytes.add(slot_bytes(self.plan.program(), self.blocks[refill.expert.block]));
            self.refills.start(refill.slot, self.upload(&refill));
        }
    }

    /// Writes the slot tables to the staging from which a batch's first segment receives them.
    pub fn stage_tables(&self, card: &mut CountingDevice, storage: &GpuStorage) -> Result<(), BackendError> {
        card.device.write(storage.tables[&Region::SlotTables], 0, bytemuck::cast_slice(&self.tables))
    }
}
