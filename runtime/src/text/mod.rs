//! From text to tokens and back: tokenizers, chat templates, sampling and streaming.

mod chat;
mod configs;
mod error;
mod sampling;
mod stop_tokens;
mod stream;
mod tokenizer;

pub use chat::{Chat, ChatTemplate, Message};
pub use error::TextError;
pub use sampling::{Sampler, Sampling};
pub use stop_tokens::declared_stop_tokens;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
