//! A chat with the `llama` fixture, and the answer that transformers gives.

use serde_json::Value;

use super::{fixtures::path, json::read_json};

/// The prompt and the answer, each as text and as token ids.
pub fn reference_chat() -> Value {
    read_json(&path("llama.chat.json"))
}

/// Its `system` message, its `question`, or the `text` of its answer.
pub fn chat_text(key: &str) -> String {
    reference_chat()[key].as_str().unwrap().to_owned()
}

/// The arguments of `offload run` that give its prompt.
pub fn chat_arguments() -> [String; 3] {
    [chat_text("question"), "--system".into(), chat_text("system")]
}
