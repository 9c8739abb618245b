//! Runs the nodes that have a paged KV cache: dense, latent and sparse attention, indexers and compressors.

mod compress;
mod dense;
mod index;
mod parallel;
mod sparse;

use std::ops::Range;

use memmap2::MmapMut;
use offload_kernels::{
    Attention, KvShape, PAGE_TOKENS, Phase, SparseValues,
    cpu::{KvEntry, KvPages},
    ends_group,
};
use offload_placement::{KvPool, Node, Op};

use self::{
    compress::CompressNode,
    dense::{AttentionInputs, DenseNode},
    index::IndexNode,
    sparse::SparseNode,
};
use super::{
    memory::{InputRows, block},
    nodes::SegmentRun,
    workers::Workers,
};
use crate::{BatchPages, Row};

/// The memory of a node's caches, in their order.
pub(crate) type NodeCaches<'a> = [Option<&'a mut MmapMut>; 2];

impl<'a> SegmentRun<'a> {
    /// Runs a node that has KV pages. Returns the bytes of them that it read.
    pub(super) fn run_paged(&mut self, node: &Node, [first, second]: NodeCaches<'_>) -> u64 {
        let (bytes, kv_shape, paging) = self.open(node, 0, first.expect("the node has a cache"));
        let second = second.map(|memory| self.open(node, 1, memory)).map(PagedCache::new);
        let Self { workers, space, values, batch, .. } = self;
        let (isa, program) = (workers.isa, workers.program);
        let input = |index: usize| values.input(node.inputs[index]);
        let out = values.output(node.outputs[0]);
        let may_round = self.rounds_activations && batch.phase == Phase::Prefill;

        let (shape, rope, sinks, operands) = match node.op {
            Op::Compress { shape, position_bias } => {
                let bias = position_bias.map(|bias| workers.vector(bias));
                let gates = shape.gated.then(|| input(1));
                let node = CompressNode { shape, rows: &batch.rows, paging, values: input(0), gates, bias, out };
                return node.run(workers, bytes);
            }
            Op::Index(shape) => {
                let cache = PagedCache::new((bytes, kv_shape, paging));
                cache.store(workers, &batch.rows, &[input(1)]);
                let weights = (node.inputs.len() > 2).then(|| input(2));
                let node = IndexNode { shape, rows: &batch.rows, cache, queries: input(0), weights, out };
                return node.run(workers, &mut space.partial);
            }
            Op::SparseAttention { shape, sinks } => {
                let cache = PagedCache::new((bytes, kv_shape, paging));
                match shape.values {
                    SparseValues::Separate => cache.store(workers, &batch.rows, &[input(1), input(2)]),
                    SparseValues::Latent(_) => cache.store(workers, &batch.rows, &[input(1)]),
                }
                if let Some(compressed) = &second {
                    compressed.store(workers, &batch.rows, &[input(2)]);
                }
                let queries = input(0);
                let chosen = shape.visible.keep().map(|_| input(node.inputs.len() - 1));
                let node =
                    SparseNode { isa, shape, may_round, rows: &batch.rows, cache, compressed: second, queries, chosen };
                let sinks = sinks.map(|sinks| workers.vector(sinks));
                return node.run(workers, sinks, out, &mut space.partial);
            }
            Op::Attention { shape, rope, head_norms, sinks } => {
                let norms = head_norms.map(|norm| norm.map(|norm| (workers.vector(norm.weight), norm.eps)));
                let new_kv = node.fills_cache().then(|| [1, 2].map(input));
                (shape, rope, sinks, AttentionInputs::Heads { queries: input(0), new_kv, norms })
            }
            Op::LatentAttention { shape, rope } => {
                let heads = shape.heads;
                let head_dim = shape.rank + shape.rotary;
                let scale = shape.scale;
                let shape = Attention {
                    heads,
                    kv_heads: 1,
                    head_dim,
                    value_dim: shape.rank,
                    scale,
                    window: None,
                    is_causal: true,
                };
                (shape, rope, None, AttentionInputs::Latent { latents: [0, 2].map(input), rotary: [1, 3].map(input) })
            }
            _ => unreachable!("no other node has KV pages"),
        };
        let node = DenseNode {
            isa,
            shape,
            pairing: program[rope].pairing,
            may_round,
            angles: space.angles.of(rope, batch, workers),
            batch,
            rows: program[node.inputs[0]].rows,
            cache: PagedCache::new((bytes, kv_shape, paging)),
            operands,
        };
        node.run(workers, sinks.map(|sinks| workers.vector(sinks)), out, &mut space.partial)
    }

    /// One of a node's caches, once the batch's page copies have been made in it by the node that fills it.
    fn open<'m>(&self, node: &Node, index: usize, memory: &'m mut MmapMut) -> (&'m mut [u8], KvShape, &'a BatchPages) {
        let cache = self.workers.program[node.caches[index]];
        let shape = cache.kv_shape(self.kv_format).expect("the cache has pages");
        let paging = &self.batch[KvPool::of(cache.window())];
        if node.fills_cache() {
            for &(from, to) in &paging.copies {
                let [from, to] = [from, to].map(|page| page as usize * shape.page_bytes());
                memory.copy_within(from..from + shape.page_bytes(), to);
            }
        }
        (memory, shape, paging)
    }
}

/// A KV cache, with the batch's page table for it.
struct PagedCache<'a> {
    pages: KvPages<'a>,
    paging: &'a BatchPages,
}

impl<'a> PagedCache<'a> {
    fn new((bytes, shape, paging): (&'a mut [u8], KvShape, &'a BatchPages)) -> Self {
        PagedCache { pages: KvPages::new(shape, bytes), paging }
    }

    /// One head of an entry of `row`'s sequence.
    fn entry(&self, row: &Row, index: usize, head: usize) -> KvEntry<'_> {
        let last = (index + 1) * self.pages.shape().ratio - 1;
        self.pages.entry(self.paging.pages_of(row)[last / PAGE_TOKENS], last, head)
    }

    fn entry_bytes(&self) -> usize {
        self.pages.shape().page_bytes() / self.pages.shape().slots()
    }

    /// Caches an entry for each row that ends a group. Its heads are those of each input in turn.
    fn store(&self, workers: &mut Workers<'_>, rows: &[Row], inputs: &[InputRows<'_>]) {
        let (isa, shape) = (workers.isa, self.pages.shape());
        workers.for_rows(rows.len(), |index| {
            let position = rows[index].position as usize;
            if ends_group(position, shape.ratio) {
                let page = self.paging.pages_of(&rows[index])[position / PAGE_TOKENS];
                let heads = inputs.iter().flat_map(|input| input.row(index).chunks(shape.head_dim));
                for (head, vector) in heads.enumerate() {
                    // SAFETY: each row has an entry of its own, and nothing reads yet.
                    unsafe { self.pages.store(isa, page, position, head, &[vector]) };
                }
            }
        });
    }
}

/// Cuts `rows` where `sequence_of` changes.
fn sequences(rows: Range<usize>, sequence_of: impl Fn(usize) -> usize) -> impl Iterator<Item = Range<usize>> {
    let sequence_from = move |first: usize| {
        let length = (first..rows.end).take_while(|&row| sequence_of(row) == sequence_of(first)).count();
        (length > 0).then_some(first..first + length)
    };
    std::iter::successors(sequence_from(rows.start), move |last| sequence_from(last.end))
}

/// The `index`-th run of `width` values.
fn nth_range(index: usize, width: usize) -> Range<usize> {
    block(index, width, usize::MAX)
}
