//! Upper limits on the counts and sizes in a model's files, which are untrusted. Each is checked before allocating.
//!
//! All are far above what published models need. The widths of heads are limited by the kernels, which state them.

use super::Problem;

/// Bytes in a file that is read whole: a tokenizer, an index of shards, a template or a prompt.
pub const MAX_TEXT_BYTES: usize = 128 << 20;
/// Bytes in a JSON file of settings: `config.json` and its like, a profile or a saved plan.
pub const MAX_SETTINGS_BYTES: usize = 16 << 20;
/// Items in a list in `config.json` and its like, and in a GGUF setting that is listed for each layer.
pub const MAX_LIST_ITEMS: usize = 1 << 14;
/// `--place` patterns in a saved plan.
pub const MAX_PINS: usize = 1 << 10;

/// Bytes in the header of a file of weights. This is safetensors' own limit.
pub const MAX_HEADER_BYTES: usize = 100_000_000;
/// Parts or shards of one model.
pub const MAX_PARTS: usize = 1 << 12;
/// Stored tensors of one model.
pub const MAX_TENSORS: usize = 1 << 20;
/// Dimensions of a stored tensor.
pub const MAX_DIMENSIONS: usize = 8;
/// Bytes in the name of a tensor, or in a GGUF key.
pub const MAX_NAME_BYTES: usize = 1 << 10;
/// Keys in a GGUF header.
pub const MAX_KEYS: usize = 1 << 16;
/// Items in an array in a GGUF header.
pub const MAX_ARRAY_ITEMS: usize = MAX_VOCABULARY;

/// Layers.
pub const MAX_LAYERS: usize = 1 << 10;
/// Attention heads in a layer.
pub const MAX_HEADS: usize = 1 << 10;
/// Experts in a layer.
pub const MAX_EXPERTS: usize = 1 << 12;
/// The hidden size, and that of a feed-forward network.
pub const MAX_WIDTH: usize = 1 << 18;
/// Layers with a table of n-grams.
pub const MAX_NGRAM_TABLES: usize = 8;
/// Rows that a token reads of one such table.
pub const MAX_NGRAM_HEADS: usize = 64;
/// Rows in one such table.
pub const MAX_NGRAM_ROWS: u64 = 1 << 36;
/// Weights in a model. With this, no sum of sizes or of operations overflows.
pub const MAX_PARAMETERS: u64 = 1 << 46;
/// Positions in a sequence. Beyond this, an `f32` no longer tells them apart.
pub const MAX_CONTEXT: usize = 1 << 24;

/// Tokens in a vocabulary.
pub const MAX_VOCABULARY: usize = 1 << 22;
/// Bytes in a token's spelling.
pub const MAX_TOKEN_BYTES: usize = 1 << 12;
/// The sum of the squared lengths of all tokens, which is the cost of deriving BPE merges from a vocabulary.
pub const MAX_TOKEN_SQUARES: usize = 1 << 29;
/// Bytes in what a `tokenizer.json` holds beside its tokens and merges.
pub const MAX_STAGES_BYTES: usize = 1 << 16;
/// How many times longer a tokenizer's normalizers could make a text.
pub const MAX_TEXT_GROWTH: usize = 1 << 10;

/// Refuses a `value` above `most`.
pub(crate) fn at_most(what: &str, value: impl TryInto<u64>, most: impl TryInto<u64>) -> Result<(), Problem> {
    let value = value.try_into().unwrap_or(u64::MAX);
    let most = most.try_into().unwrap_or(u64::MAX);
    if value > most { Err(Problem::PastLimit { what: what.to_owned(), value, most }) } else { Ok(()) }
}
