//! Makes the host's part of a plan fit: first its routed experts go to disk, then as few dense layers as it takes.

use crate::{
    DeviceId, Disk, Graph, Limits, Node, NodeId, Op, Plan, PlanError, Pool, Role, TensorId, Tier,
    disk::{Block, Lookahead, SlotPool},
    search::{largest, longer_batches},
};

/// One layer is multiplied while the next is read.
const LAYER_SLOTS: usize = 2;
/// The cache fills whatever it is given, so a thirty-second of the budget, up to this, is left to the program itself.
const MOST_RESERVED_BYTES: u64 = 128 << 20;

/// A node on the host whose matrices could be on disk.
struct Candidate {
    id: NodeId,
    tensors: Vec<TensorId>,
    is_pinned: bool,
}

/// A node's matrices, if they are of a kind that can be on disk.
fn streamable(graph: &Graph, node: &Node) -> Option<Vec<TensorId>> {
    let tensors: Vec<TensorId> = match &node.op {
        Op::Linear { projections, .. } => projections.iter().map(|projection| projection.weight).collect(),
        Op::Ffn(gated) | Op::Experts(gated) => gated.tensors().to_vec(),
        _ => return None,
    };
    let stays =
        |&tensor: &TensorId| matches!(graph[tensor].role, Role::Embedding | Role::Output) || graph[tensor].rows == 1;
    (!tensors.iter().any(stays)).then_some(tensors)
}

fn pinned_tier(graph: &Graph, limits: &Limits, tensor: TensorId) -> Option<Tier> {
    limits.pins.iter().rfind(|pin| pin.pattern.is_match(&graph[tensor].name)).map(|pin| pin.tier)
}

/// Refuses a pin to disk that could have no effect, and a node that is pinned both to RAM and to disk.
pub(crate) fn check_disk_pins(graph: &Graph, limits: &Limits) -> Result<(), PlanError> {
    let pins: Vec<_> = limits.pins.iter().filter(|pin| pin.tier == Tier::Disk).collect();
    if pins.is_empty() {
        return Ok(());
    }
    let nodes: Vec<_> = graph.nodes.iter().filter_map(|node| streamable(graph, node)).collect();
    if let Some(pin) =
        pins.iter().find(|pin| !nodes.iter().flatten().any(|&tensor| pin.pattern.is_match(&graph[tensor].name)))
    {
        return Err(PlanError::NothingForDisk(pin.pattern.glob().to_string()));
    }
    nodes.iter().try_for_each(|tensors| {
        let on = |tier| tensors.iter().find(|&&tensor| pinned_tier(graph, limits, tensor) == Some(tier));
        match on(Tier::Cpu).zip(on(Tier::Disk)) {
            Some((&kept, &sent)) => Err(PlanError::SplitNode(graph[kept].name.clone(), graph[sent].name.clone())),
            None => Ok(()),
        }
    })
}

impl Plan {
    /// The plan with what is pinned to disk, and what the host has no room for, on disk. It may still not fit.
    pub(crate) fn spilled(self) -> Plan {
        let shortfall = self.shortfall();
        if shortfall == 0 && self.limits.pins.iter().all(|pin| pin.tier != Tier::Disk) {
            return self;
        }
        let plain = self.clone().with_disk();
        // An NPU's buffers and shares were made for the usual length.
        let longer = longer_batches(&self.limits).filter(|_| plain.disk.is_used() && self.npu_device().is_none());
        let longer = longer.map(|limits| {
            Plan::unchecked(self.graph.clone(), self.hardware.clone(), limits, self.homes.clone(), self.cache.clone())
        });
        let scratch = |plan: &Plan| plan.memory(DeviceId::HOST).scratch_bytes;
        let most_scratch = scratch(&plain) + self.allowance_bytes(DeviceId::HOST) / 32;
        let longer = longer.filter(|longer| scratch(longer) <= most_scratch).map(Plan::with_disk);
        let longer = { longer }.find(|longer| longer.devices().all(|device| longer.check(device).is_ok()));
        let spilled = longer.unwrap_or(plain);
        // Slots are whole sectors, so a tiny model can grow on disk.
        if shortfall > 0 && spilled.shortfall() > shortfall { self } else { spilled }
    }

    fn shortfall(&self) -> u64 {
        self.memory(DeviceId::HOST).total_bytes().saturating_sub(self.allowance_bytes(DeviceId::HOST))
    }

    fn candidate(&self, id: NodeId) -> Option<Candidate> {
        let graph = &self.graph;
        let tensors = streamable(graph, &graph[id])?;
        let stays = |&tensor: &TensorId| self.matrices_on(DeviceId::HOST, tensor).len() < graph[tensor].matrices;
        let pin = tensors.iter().find_map(|&tensor| pinned_tier(graph, &self.limits, tensor));
        let is_free = self.homes[id.0] == DeviceId::HOST && !tensors.iter().any(stays) && pin != Some(Tier::Cpu);
        is_free.then_some(Candidate { id, tensors, is_pinned: pin == Some(Tier::Disk) })
    }

    fn with_disk(mut self) -> Plan {
        let ids: Vec<NodeId> = (0..self.graph.nodes.len()).map(NodeId).collect();
        let (mut experts, mut layers) = (Vec::new(), Vec::new());
        for layer in ids.split_inclusive(|&id| matches!(self.graph[id].op, Op::Ffn(_) | Op::Experts(_))) {
            let candidates = layer.iter().filter_map(|&id| self.candidate(id));
            let (routed, dense): (Vec<_>, Vec<_>) =
                candidates.partition(|each| matches!(self.graph[each.id].op, Op::Experts(_)));
            experts.extend(routed);
            layers.extend((!dense.is_empty()).then_some(dense));
        }
        let allowance = self.allowance_bytes(DeviceId::HOST);
        let reserved = (allowance / 32).min(MOST_RESERVED_BYTES);
        // Stage 0 has the pins alone, stage 1 all experts too, and each later one another layer.
        let mut excess_at = |stage: usize| {
            self.disk = Disk::default();
            self.add_experts(experts.iter().filter(|each| stage > 0 || each.is_pinned));
            // Evenly spread, so that the disk works while the layers between are multiplied.
            let chosen_before = |index: usize| index * stage.saturating_sub(1) / layers.len();
            self.add_layers(layers.iter().enumerate().map(|(index, layer)| {
                layer.iter().filter(|each| each.is_pinned || chosen_before(index + 1) > chosen_before(index)).collect()
            }));
            self.memory(DeviceId::HOST).total_bytes().saturating_add(reserved) as f64 - allowance as f64
        };
        if excess_at(0) > 0.0 && excess_at(1) > 0.0 {
            // Memory grows evenly with the layers that stay, so this takes a few tries for any number of them.
            let last = layers.len() + 1;
            let staying = largest(layers.len().saturating_sub(1), |staying| excess_at(last - staying));
            excess_at(last - staying);
        }
        if self.disk.tensors().any(|tensor| self.cache.slots.contains_key(&tensor)) {
            // A GPU would stream them past the cache in RAM, through the page cache.
            self.cache.wave_bytes = 0;
        }
        self.fill_cache(reserved);
        self
    }

    fn slot_bytes(&self, tensors: &[TensorId]) -> usize {
        tensors.iter().map(|&tensor| Disk::room_for(&self.graph, tensor)).sum()
    }

    fn add_block(&mut self, block: Block) {
        self.disk.block_of.extend(block.nodes.iter().map(|&node| (node, self.disk.blocks.len())));
        self.disk.blocks.push(block);
    }

    /// Blocks whose experts are equally large share a pool, which starts with the slots for one token's.
    fn add_experts<'a>(&mut self, blocks: impl Iterator<Item = &'a Candidate>) {
        let mut blocks = blocks.peekable();
        while let Some(Candidate { id, tensors, .. }) = blocks.next() {
            let (slot_bytes, used) = (self.slot_bytes(tensors), self.graph.experts_used(&self.graph[*id]));
            let pools = &mut self.disk.pools;
            let pool = pools.iter().position(|pool| pool.slot_bytes == slot_bytes).unwrap_or_else(|| {
                pools.push(SlotPool { slot_bytes, slots: 0, borrowed_slots: 0, items: 0, used });
                pools.len() - 1
            });
            pools[pool].items += self.graph[tensors[0]].matrices;
            pools[pool].slots = used.min(pools[pool].items);
            let lookahead = blocks.peek().and_then(|next| Lookahead::between(&self.graph, *id, next.id));
            self.add_block(Block { nodes: vec![*id], tensors: tensors.clone(), pool, lookahead });
        }
    }

    fn add_layers<'a>(&mut self, layers: impl Iterator<Item = Vec<&'a Candidate>>) {
        let mut pool = SlotPool { slot_bytes: 0, slots: 0, borrowed_slots: 0, items: 0, used: 1 };
        for layer in layers.filter(|layer| !layer.is_empty()) {
            let tensors: Vec<TensorId> = layer.iter().flat_map(|each| &each.tensors).copied().collect();
            (pool.slot_bytes, pool.items) = (self.slot_bytes(&tensors).max(pool.slot_bytes), pool.items + 1);
            let nodes = layer.iter().map(|each| each.id).collect();
            self.add_block(Block { nodes, tensors, pool: self.disk.pools.len(), lookahead: None });
        }
        self.disk.pools.extend((pool.items > 0).then_some(SlotPool { slots: pool.items.min(LAYER_SLOTS), ..pool }));
    }

    /// Gives the pools of experts what RAM is left, and lends them the KV cache's, each the same share of what it lacks.
    fn fill_cache(&mut self, reserved_bytes: u64) {
        let routed = self.disk.blocks.iter().filter(|block| block.is_routed(&self.graph));
        let count = routed.map(|block| block.pool + 1).max().unwrap_or(0);
        let used = self.memory(DeviceId::HOST).total_bytes().saturating_add(reserved_bytes);
        let spare = self.allowance_bytes(DeviceId::HOST).saturating_sub(used);
        let ops = self.nodes_on(DeviceId::HOST).map(|(_, node)| &node.op);
        let growing = ops.filter(|op| op.kv_shape(self.limits.kv_format).is_some() && Pool::of(op) == Pool::Context);
        let lent = growing.map(|op| self.cache_bytes(op) as u64).fold(0, u64::saturating_add);
        let pools = &mut self.disk.pools[..count];
        let lacking = |pool: &SlotPool| (pool.items - pool.slots) as u128;
        for (bytes, is_lent) in [(spare, false), (lent, true)] {
            let all: u128 = pools.iter().map(|pool| lacking(pool) * pool.slot_bytes as u128).sum();
            for pool in pools.iter_mut() {
                let more = (lacking(pool) * all.min(bytes.into()) / all.max(1)) as usize;
                *if is_lent { &mut pool.borrowed_slots } else { &mut pool.slots } += more;
            }
        }
    }
}
