//! Tokenizers, templates, sampling and replies.

mod bare_keys;
mod built_in;
pub mod histories;
pub mod replies;
mod sampling;
mod schemas;
mod stops;
mod tagged_calls;
pub mod tokenizers;
