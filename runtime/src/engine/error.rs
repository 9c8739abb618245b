//! The engine's errors, and the check of logits for NaN.

use offload_backends::{BackendError, FileChanged};
use offload_kernels::KvFormat;
use offload_placement::{DeviceId, Hardware, Label, Port, Tier};

/// An error of the [`Engine`](super::Engine). Each but the first two leaves it as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    /// A device failed. The engine refuses all later steps.
    #[error("the {label} tier ({device}) failed: {cause}")]
    Tier {
        /// The device's tier.
        tier: Tier,
        /// The tier, with the device's number if there are several.
        label: Label,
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
    /// A step names a graph that the plan's program lacks.
    #[error("the program has no graph {0}")]
    UnknownGraph(usize),
    /// A graph that only reads the text graph's caches was given a sequence that has none.
    #[error("this graph needs a sequence that has tokens")]
    EmptySequence,
    /// A step fills a port that its graph lacks, or fills one twice.
    #[error("the graph has no input {0:?}, or it was given twice")]
    UnexpectedPort(Port),
    /// An input port was not given one row for each token.
    #[error("the input {port:?} needs {needed} values for these tokens, and {given} were given")]
    PortSize {
        /// The port.
        port: Port,
        /// Its width times the step's tokens.
        needed: usize,
        /// The values that the step has for it.
        given: usize,
    },
    /// A step has positions of an image that cannot run.
    #[error("an image cannot be read: {0}")]
    Image(&'static str),
    /// [`Engine::step`](super::Engine::step) was called on a plan whose outputs leave out the logits.
    #[error("the plan delivers no logits")]
    NoLogits,
}

impl EngineError {
    /// Whether a step was refused only because the sequences have outgrown their memory.
    pub(crate) fn is_lack_of_room(&self) -> bool {
        use EngineError::{CacheFull, ContextExceeded, StatesFull, WindowsFull};
        matches!(self, ContextExceeded { .. } | CacheFull { .. } | WindowsFull { .. } | StatesFull { .. })
    }

    /// The failure of one device.
    pub(crate) fn of_device(hardware: &Hardware, id: DeviceId, cause: BackendError) -> Self {
        let label = hardware.label(id);
        EngineError::Tier { tier: label.tier, label, device: hardware[id].name.clone(), cause }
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
