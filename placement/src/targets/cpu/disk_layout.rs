//! Sorts the nodes on disk into blocks, and gives them their slots of RAM.

use std::{collections::BTreeSet, num::NonZero};

use crate::{
    Cache, DeviceId, DiskBlock, DiskLayout, DiskTable, Node, NodeId, Op, Plan, Program, Role, RouterLookahead,
    SlotPool, TensorId,
};

/// One layer is multiplied while the next is read.
const LAYER_SLOTS: usize = 2;
/// The cache fills whatever it is given, so a thirty-second of the budget, up to this, is left to the process itself.
const MOST_RESERVED_BYTES: u64 = 128 << 20;

impl DiskLayout {
    /// The tensors that a node would leave on disk: its table, or its matrices, if they are of a kind that can be there.
    pub(crate) fn takes(program: &Program, node: &Node) -> Vec<TensorId> {
        if let Some(lookup) = node.op.lookup() {
            // A tied embedding is the head too, and a row is read without the scales that lie apart from it.
            let is_multiplied = program.nodes().iter().any(|other| other.op.matrices().contains(&lookup.table));
            let table = &program[lookup.table];
            let can_leave = table.role != Role::Router && !is_multiplied && table.scale_tile.is_none();
            return Vec::from_iter(can_leave.then_some(lookup.table));
        }
        let stays =
            |&id: &TensorId| matches!(program[id].role, Role::Embedding | Role::Output) || program[id].rows == 1;
        let matrices = node.op.matrices();
        if matrices.iter().any(stays) { Vec::new() } else { matrices }
    }

    /// The tables and the blocks of the model's nodes `on_disk`, with the fewest slots that they can run in.
    pub(crate) fn of(plan: &Plan, on_disk: &BTreeSet<NodeId>) -> DiskLayout {
        let program = &plan.program;
        let chosen = plan.nodes_on(DeviceId::HOST).filter(|(id, _)| on_disk.contains(&plan.origins[id.0]));
        let chosen = chosen.filter(|(_, node)| !DiskLayout::takes(program, node).is_empty());
        let (mut disk, mut experts, mut dense) = (DiskLayout::default(), Vec::new(), Vec::new());
        for (id, node) in chosen {
            match node.op.lookup() {
                Some(lookup) => {
                    let batch_bytes = plan.limits.batch_rows * lookup.reads * program[lookup.table].row_bytes();
                    disk.tables.push(DiskTable { node: id, lookup, batch_bytes });
                }
                None if matches!(node.op, Op::Experts(_)) => experts.push(id),
                None => dense.push(id),
            }
        }
        disk.add_experts(program, &experts);
        disk.add_layers(program, &dense);
        disk
    }

    fn add_block(&mut self, block: DiskBlock) {
        self.block_of.extend(block.nodes.iter().map(|&node| (node, self.blocks.len())));
        self.blocks.push(block);
    }

    /// Blocks whose experts are equally large share a pool, which starts with the slots for one token's.
    fn add_experts(&mut self, program: &Program, nodes: &[NodeId]) {
        for (index, &id) in nodes.iter().enumerate() {
            let tensors = program[id].op.matrices();
            let (slot_bytes, used) = (slot_bytes(program, &tensors), program.experts_used(&program[id]));
            let pools = &mut self.pools;
            let pool = pools.iter().position(|pool| pool.slot_bytes == slot_bytes).unwrap_or(pools.len());
            if pool == pools.len() {
                pools.push(SlotPool { slot_bytes, slots: 0, borrowed_slots: 0, items: 0, used });
            }
            pools[pool].items += program[tensors[0]].matrices;
            pools[pool].slots = used.min(pools[pool].items);
            let next = nodes.get(index + 1).filter(|&&next| program.graph_of(next) == program.graph_of(id));
            let lookahead = next.and_then(|&next| RouterLookahead::between(program, id, next));
            self.add_block(DiskBlock { nodes: vec![id], tensors, pool, lookahead });
        }
    }

    fn add_layers(&mut self, program: &Program, nodes: &[NodeId]) {
        let mut pool = SlotPool { slot_bytes: 0, slots: 0, borrowed_slots: 0, items: 0, used: 1 };
        for layer in nodes.chunk_by(|&a, &b| program[a].unit.layer == program[b].unit.layer) {
            let mut tensors = Vec::new();
            for tensor in layer.iter().flat_map(|&id| program[id].op.matrices()) {
                if !tensors.contains(&tensor) {
                    tensors.push(tensor);
                }
            }
            pool.slot_bytes = pool.slot_bytes.max(slot_bytes(program, &tensors));
            pool.items += 1;
            self.add_block(DiskBlock { nodes: layer.to_vec(), tensors, pool: self.pools.len(), lookahead: None });
        }
        if pool.items > 0 {
            self.pools.push(SlotPool { slots: pool.items.min(LAYER_SLOTS), ..pool });
        }
    }
}

fn slot_bytes(program: &Program, tensors: &[TensorId]) -> usize {
    tensors.iter().map(|&tensor| DiskLayout::room_for(program, tensor)).sum()
}

impl Plan {
    /// The same plan with no more than this many slots in each of the disk's pools, and none that are borrowed.
    pub fn with_disk_slots(mut self, most: NonZero<usize>) -> Plan {
        for pool in &mut self.disk.pools {
            (pool.slots, pool.borrowed_slots) = (pool.slots.min(most.get()), 0);
        }
        self
    }

    /// The RAM that is left for more slots. It is negative if the host is short.
    pub(crate) fn room_beside_disk(&self) -> f64 {
        let allowance = self.allowance_bytes(DeviceId::HOST);
        let usable = allowance - (allowance / 32).min(MOST_RESERVED_BYTES);
        usable as f64 - self.footprint(DeviceId::HOST).total_bytes() as f64
    }

    /// Gives the pools of experts what RAM is left, and lends them the KV cache's, each the same share of what it lacks.
    pub(crate) fn fill_disk_cache(&mut self) {
        let routed = self.disk.blocks.iter().filter(|block| block.is_routed(&self.program));
        let count = routed.map(|block| block.pool + 1).max().unwrap_or(0);
        let caches = self.caches_on(DeviceId::HOST).into_iter();
        let growing = caches.filter(|&cache| matches!(self.program[cache], Cache::Paged { window: None, .. }));
        let lent = growing.map(|cache| self.cache_bytes(cache) as u64).fold(0, u64::saturating_add);
        let spare = self.room_beside_disk() as u64;

        let pools = &mut self.disk.pools[..count];
        for (index, more) in divide_among(spare, pools).into_iter().enumerate() {
            pools[index].slots += more;
        }
        for (index, more) in divide_among(lent, pools).into_iter().enumerate() {
            pools[index].borrowed_slots = more;
        }
    }
}

/// Divides `bytes` among the pools in proportion to what they lack. Returns the slots that each gets.
fn divide_among(bytes: u64, pools: &[SlotPool]) -> Vec<usize> {
    let lacking = |pool: &SlotPool| (pool.items - pool.slots) as u128;
    let all: u128 = pools.iter().map(|pool| lacking(pool) * pool.slot_bytes as u128).sum();
    pools.iter().map(|pool| (lacking(pool) * all.min(bytes.into()) / all.max(1)) as usize).collect()
}
