//! The APIs that are served. Each parses its own requests and writes its own replies.

mod chat_completions;
mod completions;
mod embeddings;
mod envelope;
mod infill;
mod logprobs;
mod messages;
mod response_items;
mod responses;

pub use chat_completions::ChatCompletions;
pub use completions::Completions;
pub use embeddings::Embeddings;
pub use infill::FillInMiddle;
pub use messages::Messages;
pub use response_items::merged;
pub use responses::Responses;
