//! Compiles the nodes of ordinary, latent and delta attention.

use offload_kernels::{
    Attention, Delta, KvShape, Latent, Phase,
    gpu::{Attend, AttendDelta, AttendLatent, Kernel, KvCache, Rotate, Slice},
};
use offload_placement::{CacheId, DeltaWeights, KvPool, NodeId, Norm, Region, RopeId, TensorId};

use super::Compiler;

/// So few of a prompt's rows would leave the device idle, unless they split their contexts as generated rows do.
const MOST_DECODE_LIKE_ROWS: usize = 8;

impl Compiler<'_> {
    fn cache(&self, id: NodeId) -> CacheId {
        self.program[id].caches[0]
    }

    fn pool(&self, id: NodeId) -> KvPool {
        KvPool::of(self.program[self.cache(id)].window())
    }

    /// The batch's rows, its pages, and its angles.
    fn row_tables(&self, id: NodeId, rope: RopeId) -> [Slice; 3] {
        let (frame, pool) = (self.shape.frame, self.pool(id));
        [Region::RowTable(frame), Region::PageTable(frame, pool), Region::Angles(frame, rope)]
            .map(|table| self.storage[table])
    }

    /// One region of a cache, once the batch's page copies have been made in it by the node that fills it.
    pub(super) fn pages(&mut self, id: NodeId, pool: KvPool, region: Region, shape: KvShape) -> Slice {
        let (pages, page_bytes) = (self.storage[region], shape.heads * shape.plane_bytes());
        if self.program[id].fills_cache() {
            for &(from, to) in self.page_copies[pool as usize] {
                self.run(Kernel::CopyPage { pages, page_bytes, from, to });
            }
        }
        pages
    }

    pub(super) fn attention(
        &mut self,
        id: NodeId,
        shape: Attention,
        rope: RopeId,
        head_norms: [Option<Norm>; 2],
        sinks: Option<TensorId>,
    ) {
        let (node, format) = (&self.program[id], self.plan.limits().kv_format);
        let keys = self.pages(id, self.pool(id), Region::Keys(self.cache(id)), shape.kv_shape(format));
        let values = self.pages(id, self.pool(id), Region::Values(self.cache(id)), shape.kv_shape(format).values());
        let cache = KvCache { keys, values, format, shape };
        let ([q], out, rows) = self.operands(id);
        let new_kv = node.fills_cache().then(|| [1, 2].map(|input| self.value(node.inputs[input])));
        let [row_table, page_table, angles] = self.row_tables(id, rope);
        let picks = (rows < self.shape.rows).then(|| self.storage[Region::Wanted(self.shape.frame)]);
        let row_table =
            if shape.is_causal { row_table } else { self.storage[Region::LookaheadTable(self.shape.frame)] };
        let phase = if picks.is_some() && rows <= MOST_DECODE_LIKE_ROWS && shape.is_causal {
            Phase::Decode
        } else {
            self.shape.phase
        };
        let (queries, partials) = (self.storage[Region::Hidden], self.storage[Region::Parts]);
        let (rotary, pairing) = (self.program[rope].width(), self.program[rope].pairing);
        let head_norms = head_norms.map(|norm| norm.map(|norm| (self.vector(norm.weight), norm.eps)));
        let rotate = Rotate {
            q,
            new_kv,
            head_norms,
            rotary,
            angles,
            pairing,
            row_table,
            picks,
            page_table,
            rows,
            cache,
            queries,
        };
        self.run(Kernel::Rotate(rotate));
        let sinks = sinks.map(|sinks| self.vector(sinks));
        self.run(Kernel::Attend(Attend {
            phase,
            queries,
            row_table,
            picks,
            page_table,
            rows,
            cache,
            sinks,
            partials,
            out,
        }));
    }

    pub(super) fn latent_attention(&mut self, id: NodeId, shape: Latent, rope: RopeId) {
        let format = self.plan.limits().kv_format;
        let cache = self.pages(id, self.pool(id), Region::Keys(self.cache(id)), shape.kv_shape(format));
        let ([q, q_rot, latent, k_rot], out, rows) = self.operands(id);
        let [row_table, page_table, angles] = self.row_tables(id, rope);
        self.run(Kernel::AttendLatent(AttendLatent {
            phase: self.shape.phase,
            shape,
            q,
            q_rot,
            latent,
            k_rot,
            angles,
            pairing: self.program[rope].pairing,
            row_table,
            page_table,
            rows,
            cache,
            format,
            rotated: self.storage[Region::Hidden],
            partials: self.storage[Region::Parts],
            out,
        }));
    }

    pub(super) fn delta_attention(&mut self, id: NodeId, shape: Delta, weights: DeltaWeights) {
        let ([q, k, v, decay, beta, gate], out, rows) = self.operands(id);
        self.run(Kernel::AttendDelta(AttendDelta {
            shape,
            inputs: [q, k, v],
            convolutions: weights.convolutions.map(|taps| self.vector(taps)),
            decay,
            decay_bias: self.vector(weights.decay_bias),
            rates: self.vector(weights.rates),
            beta,
            norm: (self.vector(weights.norm.weight), weights.norm.eps),
            biases: weights.mamba.map(|mamba| self.vector(mamba.biases)),
            skips: weights.mamba.map(|mamba| self.vector(mamba.skips)),
            gate,
            rows,
            run_table: self.storage[Region::RunTable(self.shape.frame)],
            runs: self.shape.runs,
            states: self.storage[Region::States(self.cache(id))],
            scratch: self.storage[Region::Hidden],
            out,
        }));
    }
}
