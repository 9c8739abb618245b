//! Compiles the nodes of sparse attention: compressors, indexers and the attention itself.

use std::ops::Range;

use offload_kernels::{
    Compression, Indexer, Sparse, SparseValues,
    gpu::{AttendSparse, Compress, EntryCache, Kernel, SelectGroups, Slice, StoreEntries},
};
use offload_placement::{KvPool, NodeId, Region, TensorId};

use super::Compiler;

impl Compiler<'_> {
    fn optional_input(&self, id: NodeId, input: usize) -> Option<Slice> {
        self.program[id].inputs.get(input).map(|&value| self.value(value))
    }

    /// One of a node's caches, once the batch's page copies have been made in it.
    fn entries(&mut self, id: NodeId, which: usize) -> EntryCache {
        let cache = self.program[id].caches[which];
        let shape = self.program[cache].kv_shape(self.plan.limits().kv_format).expect("the cache has pages");
        let pool = KvPool::of(self.program[cache].window());
        let page_table = self.storage[Region::PageTable(self.shape.frame, pool)];
        EntryCache { pages: self.pages(id, pool, Region::Keys(cache), shape), page_table, shape }
    }

    fn store(&mut self, id: NodeId, input: usize, cache: EntryCache, heads: Range<usize>) {
        let (input, row_table) = (self.value(self.program[id].inputs[input]), self.row_table());
        self.run(Kernel::StoreEntries(StoreEntries { input, heads, row_table, rows: self.shape.rows, cache }));
    }

    pub(super) fn compress(&mut self, id: NodeId, shape: Compression, position_bias: Option<TensorId>) {
        let ([values], out, rows) = self.operands(id);
        let (gates, bias) = (self.optional_input(id, 1), position_bias.map(|bias| self.vector(bias)));
        let (cache, row_table) = (self.entries(id, 0), self.row_table());
        self.run(Kernel::Compress(Compress { shape, values, gates, bias, row_table, rows, cache, out }));
    }

    pub(super) fn index(&mut self, id: NodeId, shape: Indexer) {
        let ([queries], out, rows) = self.operands(id);
        let cache = self.entries(id, 0);
        self.store(id, 1, cache, 0..1);
        let (weights, row_table) = (self.optional_input(id, 2), self.row_table());
        let (most_groups, scores) = (self.plan.limits().most_groups(shape.ratio), self.storage[Region::Parts]);
        self.run(Kernel::Index(SelectGroups {
            shape,
            queries,
            weights,
            row_table,
            rows,
            cache,
            most_groups,
            scores,
            out,
        }));
    }

    pub(super) fn sparse_attention(&mut self, id: NodeId, shape: Sparse, sinks: Option<TensorId>) {
        let ([queries], out, rows) = self.operands(id);
        let (cache, kv_heads) = (self.entries(id, 0), shape.kv_heads);
        let compressed = shape.visible.compressed().map(|_| self.entries(id, 1));
        self.store(id, 1, cache, 0..kv_heads);
        if shape.values == SparseValues::Separate {
            self.store(id, 2, cache, kv_heads..2 * kv_heads);
        } else if let Some(compressed) = compressed {
            self.store(id, 2, compressed, 0..kv_heads);
        }
        self.run(Kernel::AttendSparse(AttendSparse {
            phase: self.shape.phase,
            shape,
            queries,
            row_table: self.row_table(),
            rows,
            cache,
            compressed,
            chosen: shape.visible.keep().and(self.optional_input(id, self.program[id].inputs.len() - 1)),
            sinks: sinks.map(|sinks| self.vector(sinks)),
            partials: self.storage[Region::Parts],
            out,
        }));
    }
}
