//! Tests tokenizers, chat templates, sampling, and the parsing and constraining of replies.

mod bare_keys;
mod built_in;
pub mod histories;
pub mod replies;
mod sampling;
mod schemas;
mod stops;
mod tagged_calls;
mod tokenizers;
