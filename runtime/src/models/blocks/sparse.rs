//! The blocks of sparse attention: compressors that pool positions, indexers that select them, and the attention.

use offload_kernels::{Compression, Indexer, MAX_RATIO, Rope, Sparse, Visible};

use super::*;

/// The groups of positions that an indexer has chosen for each row.
#[derive(Clone, Copy)]
pub struct IndexerSelection {
    pub groups: ValueId,
    pub indexer: Indexer,
}

impl IndexerSelection {
    /// Every position of the chosen groups, and those of the unfinished one.
    pub fn positions(&self) -> Visible {
        Visible::Chosen { ratio: self.indexer.ratio, keep: self.indexer.keep }
    }
}

impl Builder<'_> {
    /// Rotates each head of `x`, from its value number `first` on.
    pub fn rotate(&self, rope: Rope, [head_dim, first]: [usize; 2], x: ValueId) -> Result<ValueId> {
        even_within("rotary size", rope.width(), head_dim.saturating_sub(first))?;
        Ok(self.node(Op::Rotate { rope: self.intern_rope(rope), head_dim, first }, &[x]))
    }

    /// One vector for each group of rows, from `[values]` or `[values, gates]`. `bias` names the gates' position bias.
    pub fn compress(&self, shape: Compression, bias: Option<&'static str>, inputs: &[ValueId]) -> Result<ValueId> {
        within("compression ratio", shape.ratio, MAX_RATIO)?;
        within("compressed size", shape.width, Attention::MAX_HEAD_DIM)?;
        let table = |stem| TensorRequest {
            flat: true,
            ..self.matrix(stem, Role::Attention, [shape.ratio, shape.input_width()])
        };
        let position_bias = bias.map(|stem| self.bind(table(stem))).transpose()?;
        Ok(self.node(Op::Compress { shape, position_bias }, inputs))
    }

    /// An indexer's sizes, where it keeps `keep` groups of `ratio` positions.
    pub fn indexer(&self, [heads, head_dim]: [usize; 2], ratio: usize, keep: usize) -> Result<Indexer> {
        within("indexer's head count", heads, MAX_HEADS)?;
        within("indexer's head size", head_dim, Attention::MAX_HEAD_DIM)?;
        within("indexer's compression ratio", ratio, MAX_RATIO)?;
        within("indexer's budget", keep, Indexer::MAX_KEEP)?;
        Ok(Indexer { heads, head_dim, ratio, keep })
    }

    /// Like [`Builder::indexer`], with a `budget` of positions instead of groups.
    pub fn indexer_within(&self, heads: [usize; 2], ratio: usize, budget: usize) -> Result<Indexer> {
        if ratio == 0 || !budget.is_multiple_of(ratio) {
            return Err(Problem::Invalid(format!("an indexer cannot keep {budget} tokens in pools of {ratio}")));
        }
        self.indexer(heads, ratio, budget / ratio)
    }

    /// Selects the top groups, from `[q, k]` or `[q, k, weights]`. The scores are not scaled, as only their order
    /// matters.
    pub fn select(&self, indexer: Indexer, inputs: &[ValueId]) -> IndexerSelection {
        IndexerSelection { groups: self.node(Op::Index(indexer), inputs), indexer }
    }

    /// Attends, from the inputs that [`Sparse::input_widths`] lists.
    pub fn attend_sparsely(&self, shape: Sparse, has_sinks: bool, inputs: &[ValueId]) -> Result<ValueId> {
        shared_evenly(shape.heads, "KV", shape.kv_heads)?;
        if !shape.is_valid() {
            let (keys, values) = (shape.key_dim, shape.value_dim());
            return Err(Problem::Unsupported(format!("sparse attention with keys of {keys} and values of {values}")));
        }
        let sinks = self.bind_if(has_sinks, self.vector("attn_sinks", Role::Attention, shape.heads))?;
        Ok(self.node(Op::SparseAttention { shape, sinks }, inputs))
    }
}
