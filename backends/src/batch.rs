//! A batch: the tokens of one forward pass, with their positions, KV pages and state slots.

use std::ops::Index;

use offload_kernels::{EarlierTokens, PAGE_TOKENS, Phase, SequenceRun};
use offload_placement::{BatchLoad, KvPool, Limits, Rows};
use serde::{Deserialize, Serialize};

use crate::images::SequenceImages;

/// One row of a batch: a token of some sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// Its id, which is within the vocabulary.
    pub token: u32,
    /// Its position in its sequence.
    pub position: u32,
    /// Where its sequence's pages start in each [`BatchPages::table`].
    pub pages: u32,
}

/// A batch's page table for one pool of KV pages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BatchPages {
    /// Each sequence's pages, in order of position. Any page may stand for one that none of its rows sees.
    pub table: Vec<u32>,
    /// `(from, to)`: pages to copy first, because a sequence is about to write to one that it shared.
    pub copies: Vec<(u32, u32)>,
}

impl BatchPages {
    /// The pages that hold `row` and everything before it.
    pub fn pages_of(&self, row: &Row) -> &[u32] {
        self.pages_up_to(row, row.position as usize)
    }

    /// The pages of `row`'s sequence, up to that of `position`.
    pub fn pages_up_to(&self, row: &Row, position: usize) -> &[u32] {
        &self.table[row.pages as usize..][..=position / PAGE_TOKENS]
    }
}

/// The most KV pages and rows that a batch's whole step needs. A GPU lends what is left over to its expert cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepDemand {
    /// For each [`KvPool`], a bound on the numbers of the pages that will be in use.
    pub pages: [usize; 2],
    /// The rows of the whole step.
    pub rows: usize,
    /// Those of prompts.
    pub prompt_rows: usize,
}

/// The rows of one forward pass, all in one phase. A sequence's rows are adjacent, and their positions count up by one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    /// The phase of every row.
    pub phase: Phase,
    /// At least one, and at most [`Limits::batch_rows`].
    pub rows: Vec<Row>,
    /// The indices of the rows that want logits, rising. There may be none.
    pub wanted: Vec<u32>,
    /// The pages of each [`KvPool`]. That of windows is empty if the model has none.
    pub paging: [BatchPages; 2],
    /// Each sequence's rows and state slots, in order. Empty if the graph has no recurrent state.
    pub runs: Vec<SequenceRun>,
    /// For each row, the tokens before it. Empty if the model looks up no n-grams.
    pub earlier_tokens: Vec<EarlierTokens>,
    /// For each sequence that has images.
    #[serde(skip)]
    pub images: Vec<SequenceImages>,
    /// The same for all batches of a step.
    pub outlook: StepDemand,
    /// Whether only the [`Batch::LIKELIEST`] highest logits of each row are needed. Any other may then come out lower.
    pub needs_only_likeliest: bool,
}

impl Index<KvPool> for Batch {
    type Output = BatchPages;

    fn index(&self, pool: KvPool) -> &BatchPages {
        &self.paging[pool as usize]
    }
}

impl Batch {
    /// How many logits must be exact under [`Batch::needs_only_likeliest`].
    pub const LIKELIEST: usize = 64;

    /// An empty batch with room for the largest, so that filling it allocates nothing.
    pub fn new(limits: &Limits) -> Self {
        Batch {
            phase: Phase::Prefill,
            rows: Vec::with_capacity(limits.batch_rows),
            wanted: Vec::with_capacity(limits.max_rows(Rows::Wanted)),
            paging: [(); 2].map(|()| BatchPages {
                table: Vec::with_capacity(limits.kv_pages()),
                copies: Vec::with_capacity(limits.batch_rows),
            }),
            runs: Vec::with_capacity(limits.batch_rows),
            earlier_tokens: Vec::with_capacity(limits.batch_rows),
            images: Vec::new(),
            outlook: StepDemand::default(),
            needs_only_likeliest: false,
        }
    }

    /// Empties the batch, for rows of `phase`.
    pub fn reset(&mut self, phase: Phase) {
        self.phase = phase;
        self.rows.clear();
        self.wanted.clear();
        for paging in &mut self.paging {
            paging.table.clear();
            paging.copies.clear();
        }
        self.runs.clear();
        self.earlier_tokens.clear();
        self.images.clear();
    }

    /// How many rows of this kind it has.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.rows.len(),
            Rows::Wanted => self.wanted.len(),
        }
    }

    /// The batch as the cost model sees it.
    pub fn load(&self) -> BatchLoad {
        let positions: f64 = self.rows.iter().map(|row| f64::from(row.position)).sum();
        let rows = self.rows.len();
        BatchLoad { phase: self.phase, rows, wanted: self.wanted.len(), position: positions / rows as f64 }
    }
}
