//! Why a step was refused, or failed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use offload_backends::{BackendError, FileChanged};
use offload_kernels::KvFormat;
use offload_placement::{Device, Tier};

/// An error of the [`Engine`](super::Engine). Each but the first two leaves it as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    /// A device failed. The engine refuses all later steps.
    #[error("the {tier} tier ({device}) failed: {cause}")]
    Tier {
        /// The device's tier.
        tier: Tier,
        /// The device's name.
        device: String,
        /// What it reported.
        cause: BackendError,
    },
    /// A file of weights no longer holds the model. The engine refuses all later steps.
    #[error(transparent)]
    FileChanged(#[from] FileChanged),
    /// A sequence would outgrow the context.
    #[error("{tokens} tokens do not fit the context of {context}")]
    ContextExceeded {
        /// The length that the sequence would have.
        tokens: usize,
        /// The plan's context.
        context: usize,
    },
    /// The sequences together would outgrow the KV cache.
    #[error("the KV cache is full: the step needs {needed} more pages, and {free} are free")]
    CacheFull {
        /// Pages that the step needs.
        needed: usize,
        /// Pages that no sequence holds.
        free: usize,
    },
    /// More sequences would have a sliding window than the plan has room for.
    #[error("too many sequences: their sliding windows need {needed} pages, and there is room for {room}")]
    WindowsFull {
        /// Pages that all sequences may need.
        needed: usize,
        /// Pages that there are for them.
        room: usize,
    },
    /// More sequences would have a recurrent state than the plan has room for.
    #[error("too many sequences: the step needs {needed} more recurrent states, and there is room for {free}")]
    StatesFull {
        /// States that the step needs.
        needed: usize,
        /// Slots that no sequence continues from.
        free: usize,
    },
    /// A token id is out of range.
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    UnknownToken {
        /// The id.
        token: u32,
        /// The model's number of tokens.
        vocabulary: usize,
    },
    /// A sequence was released, or is another engine's.
    #[error("the sequence does not exist")]
    UnknownSequence,
    /// See [`check_logits`]. Only that sequence is affected.
    #[error("the model's logits are NaN or infinite: {}", causes_of_nan(*.0))]
    NotFinite(KvFormat),
    /// One step names a sequence twice.
    #[error("a step may name each sequence only once")]
    RepeatedSequence,
}

impl EngineError {
    /// The failure of `device`.
    pub(crate) fn tier(device: &Device, cause: BackendError) -> Self {
        EngineError::Tier { tier: device.tier, device: device.name.clone(), cause }
    }
}

/// Fails if a row of logits is not all numbers. `kv_format` is the plan's, which tells the causes apart.
///
/// Every tier lets NaN through, and stores it for what its KV cache cannot hold. So this is the one check that it takes.
pub fn check_logits(logits: &[f32], kv_format: KvFormat) -> Result<(), EngineError> {
    // Unlike `all`, a fold is vectorised.
    let is_finite = logits.iter().fold(true, |so_far, logit| so_far & logit.is_finite());
    if is_finite { Ok(()) } else { Err(EngineError::NotFinite(kv_format)) }
}

fn causes_of_nan(kv_format: KvFormat) -> &'static str {
    match kv_format {
        KvFormat::F16 => {
            "either a key or value overflows the f16 KV cache, which `--kv f32` cures, or the weights are damaged"
        }
        // Tensor cores take this cache as halves.
        KvFormat::Q8 => {
            "either the weights are damaged, or a key or value overflows f16 on a GPU, which `--kv f32` cures"
        }
        KvFormat::F32 => "the weights are damaged, or so large that they overflow",
    }
}

/// Turns a backend's panic into its failure, so that the other tiers are not left waiting.
pub(super) fn caught<T>(call: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(BackendError::Failed("its worker panicked".into())))
}
