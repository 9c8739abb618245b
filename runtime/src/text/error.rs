//! The errors of tokenizers, chat templates, grammars and samplers.

use crate::checkpoint::CheckpointError;

/// An error of a tokenizer, a chat template or a sampler.
#[derive(Debug, thiserror::Error)]
pub enum TextError {
    /// A file is unreadable, wrong, or asks for something that is not supported.
    #[error(transparent)]
    File(#[from] CheckpointError),
    /// The tokenizer gave up on a text.
    #[error("the text cannot be tokenized: {0}")]
    Encode(String),
    /// A llama2.c checkpoint came without its vocabulary.
    #[error("there is no tokenizer.bin beside the checkpoint; pass --tokenizer FILE")]
    NoTokenizer,
    /// A chat was asked of a model that does not say how to write one.
    #[error("the model has no chat template; pass --raw to continue plain text, or --chat-template FILE")]
    NoTemplate,
    /// Fill-in-the-middle was asked of a model that has no tokens for it.
    #[error("the model was not made to fill in the middle of a text")]
    NoInfill,
    /// A template does not compile, or refused a conversation.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// A template passed a limit on its steps, its time or its memory.
    #[error("the chat template failed: {0}")]
    TemplateLimit(String),
    /// A prompt is too long to be written out or counted. Agents know these words, and then shorten their conversation.
    #[error("prompt is too long: {0}")]
    TooLong(String),
    /// A JSON schema is wrong, or has a keyword that cannot be enforced.
    #[error("the schema cannot be enforced: {0}")]
    Grammar(String),
    /// A call is required of a tool that is not on offer.
    #[error("tool_choice asks for a tool that is not among the tools")]
    AbsentTool,
    /// An empty stop string would end every answer before it began.
    #[error("a stop string must not be empty")]
    EmptyStop,
    /// A stop string is past the limit.
    #[error("a stop string has {bytes} bytes, and may have at most {most}")]
    LongStop {
        /// Its length.
        bytes: usize,
        /// The limit.
        most: usize,
    },
    /// A sampling setting is out of range.
    #[error("{name} must be {range}, not {value}")]
    Setting {
        /// The setting.
        name: &'static str,
        /// What it may be.
        range: &'static str,
        /// What it is.
        value: f32,
    },
    /// Every logit is NaN or negative infinity.
    #[error("the model gave no token a chance: its logits are not numbers, so its weights may be damaged")]
    NoCandidate,
}
