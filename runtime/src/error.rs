//! The library's error type.

use std::{io, path::PathBuf};

use offload_placement::PlanError;

use crate::{
    ClusterError, FileError, ImageError, MachineError, checkpoint::CheckpointError, engine::EngineError, hub::HubError,
    quantize::QuantizeError, text::TextError,
};

/// An error of a [`Model`](crate::Model) or a [`Generator`](crate::Generator).
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A model's name is neither a path nor a hub id.
    #[error("{}: there is no such file or folder (a hub id reads `org/name` or `org/name:Q4_K_M`)", .0.display())]
    NotFound(PathBuf),
    /// A model's name is not a path, and the hub did not yield it.
    #[error("{} is not a local path, and could not be downloaded: {cause}", name.display())]
    Download {
        /// The name.
        name: PathBuf,
        /// Why not.
        cause: HubError,
    },
    /// A model was opened from its configuration alone.
    #[error("{}: there are no weights here, so the model can only be planned; offload reads safetensors and GGUF", .0.display())]
    NoWeights(PathBuf),
    /// The context asked for is out of range.
    #[error("a context of {0} tokens is out of range; it must be from 1 to {max}", max = crate::checkpoint::limits::MAX_CONTEXT)]
    ContextRange(usize),
    /// An embedding was asked of a plan that delivers only logits.
    #[error("an embedding needs a plan that delivers hidden rows")]
    NoHiddenRows,
    /// An image cannot be shown to the model.
    #[error("{name}: {problem}")]
    Image {
        /// What the image is called.
        name: String,
        /// Why not.
        problem: ImageError,
    },
    /// The model was opened without a vision tower, or has none.
    #[error(
        "this model reads only text; a GGUF model that can see needs its mmproj file beside it or as --mmproj, \
         and none sees with --vision off"
    )]
    NoTower,
    /// The model has a vision tower that cannot be used, for this reason.
    #[error("the model's vision tower is not used: {0}")]
    UnusedTower(String),
    /// The text model has taken all the memory.
    #[error(
        "the text model leaves its vision tower no memory; --vision on sets some aside, and --image-max-tokens lowers how much"
    )]
    NoRoomForTower,
    /// The text model and a vision tower that is required do not fit together.
    #[error("the model and its vision tower do not both fit, though --image-max-tokens lowers the tower's share: {0}")]
    NoRoomBesideTower(PlanError),
    /// The prompt has no tokens.
    #[error("the prompt is empty")]
    EmptyPrompt,
    /// The prompt leaves no room for an answer.
    #[error("the prompt has {tokens} tokens, but the context holds {context}, the answer included")]
    PromptTooLong {
        /// The prompt's length.
        tokens: usize,
        /// The plan's context.
        context: usize,
    },
    /// A profile, a saved plan or another file of offload's own cannot be read or used.
    #[error("{}: {problem}", path.display())]
    Stored {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },
    /// The system refused a thread.
    #[error("a thread could not be started: {0}")]
    Thread(io::Error),
    /// A file could not be written.
    #[error(transparent)]
    File(#[from] FileError),
    /// A model's files were refused.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// Weights could not be converted.
    #[error(transparent)]
    Quantize(#[from] QuantizeError),
    /// A device that was asked for cannot be used.
    #[error(transparent)]
    Machine(#[from] MachineError),
    /// Another machine of a cluster has failed, or does not match this one.
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// The model does not fit.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// A step was refused, or a device failed.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// The tokenizer, the chat template or the sampler failed.
    #[error(transparent)]
    Text(#[from] TextError),
}
