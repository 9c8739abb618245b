//! From text to tokens and back: tokenizers, chat templates, sampling and streaming.

mod chat;
mod error;
mod json_file;
mod sampling;
mod stream;
mod tokenizer;

pub use chat::{Chat, ChatTemplate, Message};
pub use error::TextError;
pub use sampling::{Sampler, Sampling};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
