//! Conversations, and the chat templates that turn them into prompts.

mod built_in;
mod capabilities;
mod conversation;
mod dialect;
mod effort;
mod history;
mod images;
mod jinja;
mod messages;
mod template;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use conversation::{Conversation, Said, Tool, ToolCall, ToolChoice, Turn};
pub use dialect::Dialect;
pub(crate) use images::{image_marker, split_at_marker};
pub(super) use jinja::spaced;
pub use template::ChatTemplate;

/// A chat message, as a template receives it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Message {
    /// `system`, `user`, `assistant`, or whatever else the template knows.
    pub role: String,
    /// The text.
    pub content: String,
    /// What else the template may read, such as `tool_calls`.
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), content: content.into(), fields: Map::new() }
    }
}

/// The input of a chat template: the messages and any other variables.
#[derive(Clone, Debug, PartialEq)]
pub struct Chat {
    /// The conversation so far.
    pub messages: Vec<Message>,
    /// Further variables, such as `tools` or `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether to end with the opening of the model's answer.
    pub add_generation_prompt: bool,
}

impl Chat {
    /// A conversation for the model to answer.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, variables: Map::new(), add_generation_prompt: true }
    }
}
