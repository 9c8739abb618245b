//! Sparse attention, and the nodes that prepare its operands.

use std::ops::Range;

use offload_kernels::{
    Compression, Indexer, Sparse, SparseValues,
    gpu::{AttendSparse, Compress, Entries, Index, Join, Kernel, LayerNorm, RotateHeads, Slice, Store},
};
use offload_placement::{NodeId, Norm, Pool, Region, RopeId, TensorId};

use super::Compiler;

impl Compiler<'_> {
    fn row_table(&self) -> Slice {
        self.storage[Region::RowTable(self.shape.frame)]
    }

    fn optional_input(&self, id: NodeId, input: usize) -> Option<Slice> {
        self.program[id].inputs.get(input).map(|&value| self.value(value))
    }

    /// One of a node's caches, once the batch's page copies have been made in it.
    fn entries(&mut self, id: NodeId, which: usize) -> Entries {
        let cache = self.program[id].caches[which];
        let shape = self.program[cache].kv_shape(self.plan.limits().kv_format).expect("the cache has pages");
        let pool = Pool::of(self.program[cache].window());
        let page_table = self.storage[Region::PageTable(self.shape.frame, pool)];
        Entries { pages: self.pages(id, pool, Region::Keys(cache), shape), page_table, shape }
    }

    fn store(&mut self, id: NodeId, input: usize, cache: Entries, heads: Range<usize>) {
        let (input, row_table) = (self.value(self.program[id].inputs[input]), self.row_table());
        self.run(Kernel::Store(Store { input, heads, row_table, rows: self.shape.rows, cache }));
    }

    pub(super) fn layer_norm(&mut self, id: NodeId, norm: Norm, bias: TensorId) {
        let ([input], out, rows) = self.operands(id);
        let (weight, bias, width) = (self.vector(norm.weight), self.vector(bias), out.bytes / 4 / rows);
        self.run(Kernel::LayerNorm(LayerNorm { input, rows, width, weight, bias, eps: norm.eps, out }));
    }

    pub(super) fn join(&mut self, id: NodeId, parts: usize) {
        let (inputs, out, rows) = self.operands(id);
        let parts = rows * parts;
        self.run(Kernel::Join(Join { inputs, parts, widths: inputs.map(|input| input.bytes / 4 / parts), out }));
    }

    pub(super) fn rotate_heads(&mut self, id: NodeId, rope: RopeId, head_dim: usize, first: usize) {
        let ([input], out, rows) = self.operands(id);
        let (turned, pairing) = (first..first + self.program[rope].width(), self.program[rope].pairing);
        let (angles, width) = (self.storage[Region::Angles(self.shape.frame, rope)], out.bytes / 4 / rows);
        self.run(Kernel::RotateHeads(RotateHeads { input, rows, width, head_dim, turned, angles, pairing, out }));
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
        self.run(Kernel::Index(Index { shape, queries, weights, row_table, rows, cache, most_groups, scores, out }));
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
