//! Text processing: tokenizers, chat templates, sampling, detokenizing, and parsing replies for thinking and tool
//! calls.

mod chat;
mod configs;
mod error;
mod infill;
mod pooling;
mod reply;
mod sampling;
mod stop_strings;
mod stop_tokens;
mod stream;
mod tokenizer;

pub use chat::{Chat, ChatTemplate, Conversation, Dialect, Message, Said, Tool, ToolCall, ToolChoice, Turn};
pub(crate) use chat::{image_marker, split_at_marker};
pub use error::TextError;
pub use infill::Infill;
pub(crate) use pooling::POOLING_FILES;
pub use pooling::Pooling;
pub(crate) use reply::{Constraint, GrammarCompiler, ReplyParser, append};
pub use reply::{Part, PartKind, ReplyFormat};
pub(crate) use sampling::splitmix64;
pub use sampling::{Sampler, Sampling};
pub(crate) use stop_strings::StopStrings;
pub use stop_tokens::declared_stop_tokens;
pub use stream::TextStream;
pub(crate) use tokenizer::TOKENIZER_FILES;
pub use tokenizer::Tokenizer;
