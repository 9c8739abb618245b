//! The disk tier: which of the host's tables and matrices stay in their files, and the RAM that they pass through.
//!
//! The disk runs nothing, so it is no device. A plan gets one when the host cannot hold its part.

use std::collections::BTreeMap;

use offload_kernels::Phase;

use crate::{Lookup, NodeId, Op, Program, TensorId, cost::hit_rate};

/// The weights that stay on disk, and the slots of RAM that they are read into when needed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskLayout {
    /// Slots of one size each.
    pub pools: Vec<SlotPool>,
    /// The experts and dense layers that are read into them.
    pub blocks: Vec<DiskBlock>,
    /// The block of each node that has one.
    pub block_of: BTreeMap<NodeId, usize>,
    /// The lookups that read single rows, and need no slots.
    pub tables: Vec<DiskTable>,
}

/// An embedding table on disk, whose rows are read as tokens need them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskTable {
    /// Its node.
    pub node: NodeId,
    /// What that reads.
    pub lookup: Lookup,
    /// The RAM that one batch's rows arrive in.
    pub batch_bytes: usize,
}

impl DiskTable {
    /// A small read is taken to keep the disk as busy as this many bytes of a long one.
    const BYTES_PER_READ: usize = 16 << 10;

    /// The length of a read that would take as long as the lookups of so many `rows`.
    pub(crate) fn bytes_read(&self, program: &Program, rows: usize) -> f64 {
        (rows * self.lookup.reads) as f64 * (program[self.lookup.table].row_bytes() + Self::BYTES_PER_READ) as f64
    }
}

/// Equally large slots of RAM, each of which caches one expert or one layer from disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotPool {
    /// The size of a slot.
    pub slot_bytes: usize,
    /// The slots that it always has.
    pub slots: usize,
    /// More slots, in memory that it gives back as the KV cache fills.
    pub borrowed_slots: usize,
    /// The experts or layers that share them.
    pub items: usize,
    /// How many of a block's items a generated token needs.
    pub used: usize,
}

/// Weights on disk that share a slot layout: the routed experts of one node, or the matrices of one dense layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskBlock {
    /// The nodes that read it, in order.
    pub nodes: Vec<NodeId>,
    /// Item `i` is matrix `i` of each.
    pub tensors: Vec<TensorId>,
    /// An index into [`DiskLayout::pools`].
    pub pool: usize,
    /// For experts, how to guess those of the block that follows this one.
    pub lookahead: Option<RouterLookahead>,
}

/// What it takes to predict the next layer's experts for prefetching: its router, applied to this layer's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouterLookahead {
    /// The next block's [`Op::Route`].
    pub route: NodeId,
    /// The weights of the norm that made this block's input, and of the one that the router expects.
    pub norms: [TensorId; 2],
    /// The table of each token's experts, if the router takes them from one. Nothing is then left to guess.
    pub table: Option<TensorId>,
}

impl RouterLookahead {
    pub(crate) fn between(program: &Program, experts: NodeId, next: NodeId) -> Option<RouterLookahead> {
        let norm_of = |reader: NodeId| match program[program.producer(reader, 0)?].op {
            Op::Norm(norm) => Some(norm.weight),
            _ => None,
        };
        let route = program.router(next).filter(|&route| matches!(program[route].op, Op::Route { .. }))?;
        let norms = [norm_of(experts)?, norm_of(route)?];
        let table = match program[route].inputs.len() {
            1 => None,
            _ => match program[program.producer(route, 1)?].op {
                Op::Embed { table, .. } => Some(table),
                _ => return None,
            },
        };
        (program[norms[0]].columns == program[norms[1]].columns).then_some(RouterLookahead { route, norms, table })
    }
}

impl DiskLayout {
    /// Direct reads start and end on a multiple of this, in the file and in memory.
    pub const SECTOR: usize = 4096;

    /// What a matrix takes of a slot: it may start anywhere in a sector.
    pub fn room_for(program: &Program, tensor: TensorId) -> usize {
        (program[tensor].matrix_bytes() as usize).next_multiple_of(DiskLayout::SECTOR) + DiskLayout::SECTOR
    }

    /// Whether any tensor is on disk.
    pub fn is_used(&self) -> bool {
        self.has_blocks() || !self.tables.is_empty()
    }

    /// Whether any matrix that is multiplied is on disk. Unlike a table, that costs much time.
    pub fn has_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// The tensors on disk.
    pub fn tensors(&self) -> impl Iterator<Item = TensorId> {
        let tables = self.tables.iter().map(|table| table.lookup.table);
        self.blocks.iter().flat_map(|block| &block.tensors).copied().chain(tables)
    }

    /// The tensors that the host needs for guessing, wherever their nodes run.
    pub(crate) fn lookahead_tensors(&self, program: &Program) -> impl Iterator<Item = TensorId> {
        let each = self.blocks.iter().filter_map(|block| block.lookahead);
        each.flat_map(|RouterLookahead { route, norms, table }| {
            program[route].op.tensors().into_iter().chain(norms).chain(table)
        })
    }

    /// The RAM of the slots that are not borrowed.
    pub fn cache_bytes(&self) -> u64 {
        self.pools.iter().map(|pool| pool.slots as u64 * pool.slot_bytes as u64).sum()
    }

    /// The share of the experts on disk that RAM has room for while the context is empty, if there are any.
    pub fn cached_share(&self, program: &Program) -> Option<f64> {
        let pools = self.blocks.iter().filter(|block| block.is_routed(program)).map(|block| self.pools[block.pool]);
        let shares: Vec<f64> = pools.map(|pool| pool.room(1.0)).collect();
        (!shares.is_empty()).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
    }

    /// For a node of one of the blocks, the share of its reads that is expected to go to disk. A share of the KV cache
    /// is `unused`, and a GPU has room for the share `on_gpu` of the node's experts.
    pub(crate) fn missed_share(&self, program: &Program, node: NodeId, phase: Phase, unused: f64, on_gpu: f64) -> f64 {
        let block = &self.blocks[self.block_of[&node]];
        let room = self.pools[block.pool].room(unused);
        if !block.is_routed(program) {
            // Layers come round in order, so each is gone before its next turn.
            return if room < 1.0 { 1.0 } else { 0.0 };
        }
        // The GPU has the most used experts, so RAM holds the next most.
        (1.0 - hit_rate(phase, on_gpu + room)) / (1.0 - hit_rate(phase, on_gpu))
    }
}

impl SlotPool {
    /// Its slots while a share of the KV cache is `unused`.
    pub fn slots_with(&self, unused: f64) -> usize {
        self.slots + (self.borrowed_slots as f64 * unused.clamp(0.0, 1.0)) as usize
    }

    fn room(&self, unused: f64) -> f64 {
        self.slots_with(unused) as f64 / self.items as f64
    }
}

impl DiskBlock {
    /// Whether it holds experts.
    pub fn is_routed(&self, program: &Program) -> bool {
        matches!(program[self.nodes[0]].op, Op::Experts(_))
    }

    /// How many experts it has, or one for a layer.
    pub fn items(&self, program: &Program) -> usize {
        program[self.tensors[0]].matrices
    }
}
