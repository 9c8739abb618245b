//! The context length, batch sizes and tensor pins that a plan is made for.

use std::str::FromStr;

use globset::{Glob, GlobMatcher, GlobSet};
use offload_kernels::{KvFormat, PAGE_TOKENS};
use serde::{Deserialize, Serialize};

use crate::{Label, Port, Rows, SplitKind, Value};

/// The context length, the batch sizes and the other settings that a plan is made for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// Positions in one sequence.
    pub context: usize,
    /// How many sequences of full length the KV cache holds.
    pub sequences: usize,
    /// How many more sequences may grow at once, sharing that cache.
    pub sharers: usize,
    /// How many recurrent states or sliding windows can be kept to go back to.
    /// The planner lowers this where memory is short.
    pub saved_states: usize,
    /// How many more recurrent states there are, for the rows of a draft. The planner sets this.
    pub draft_states: usize,
    /// How the KV cache is stored.
    pub kv_format: KvFormat,
    /// Rows in one batch. Longer steps are cut into batches.
    pub batch_rows: usize,
    /// Rows of one batch that may want logits.
    pub logit_rows: usize,
    /// The text graph's outputs that are delivered. Other graphs deliver all of theirs.
    #[serde(skip)]
    pub outputs: Vec<Port>,
    /// Tensors whose tier the user has chosen. The last match wins.
    #[serde(skip)]
    pub pins: Vec<Pin>,
    /// How the model is divided between several machines, if the user has chosen.
    #[serde(skip)]
    pub split: Option<SplitKind>,
}

impl Limits {
    /// The default [`Limits::batch_rows`]. The planner may change this one, and keeps any other.
    pub const USUAL_BATCH_ROWS: usize = 512;
    /// A plan with a GPU has no longer batches, since CUDA's attention lays rows along an axis of its grid.
    pub const MAX_GPU_BATCH_ROWS: usize = 65_535;

    /// The defaults for one sequence of `context` positions.
    pub fn new(context: usize) -> Self {
        Limits {
            context,
            sequences: 1,
            sharers: 0,
            saved_states: 8,
            draft_states: 0,
            kv_format: KvFormat::default(),
            batch_rows: Limits::USUAL_BATCH_ROWS,
            logit_rows: 16,
            outputs: vec![Port::Logits],
            pins: Vec::new(),
            split: None,
        }
    }

    /// Pages in a sequence of full length.
    pub fn sequence_pages(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    /// The most groups of `ratio` positions that a sequence can finish.
    pub fn most_groups(&self, ratio: usize) -> usize {
        self.sequence_pages().saturating_mul(PAGE_TOKENS) / ratio
    }

    /// Pages in the cache of each attention block that sees the whole context.
    pub fn kv_pages(&self) -> usize {
        self.sequences * self.sequence_pages()
    }

    /// How many recurrent states or sliding windows a block keeps.
    pub fn state_slots(&self) -> usize {
        self.sequences + self.sharers + self.saved_states + self.draft_states
    }

    /// The most rows of this kind in a batch.
    pub fn max_rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.batch_rows,
            Rows::Wanted => self.logit_rows.min(self.batch_rows),
        }
    }

    /// The size of `value` in the largest batch.
    pub fn value_bytes(&self, value: Value) -> usize {
        4 * value.width * self.max_rows(value.rows)
    }
}

/// A user's `GLOB=TIER` override, which sends the tensors with matching names to that tier.
#[derive(Clone, Debug)]
pub struct Pin {
    /// Matches whole tensor names.
    pub pattern: GlobMatcher,
    /// Where they go.
    pub device: Label,
}

impl FromStr for Pin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MOST_BRACES: usize = 32;
        let (glob, tier) = text.rsplit_once('=').ok_or_else(|| format!("`{text}` is not GLOB=TIER"))?;
        // globset recurses into nested braces.
        if glob.matches('{').count() > MOST_BRACES {
            return Err(format!("a pattern may have at most {MOST_BRACES} braces"));
        }
        let glob = Glob::new(glob).map_err(|error| error.to_string())?;
        // Where `compile_matcher` would panic, this gives an error.
        GlobSet::new([&glob]).map_err(|_| "a pattern is too long")?;
        Ok(Pin { pattern: glob.compile_matcher(), device: tier.parse()? })
    }
}
