//! Tests how a conversation is adapted to a chat template that rejects or omits some kinds of message.

mod examples;
mod properties;
pub mod templates;

use std::sync::LazyLock;

use offload::text::{ChatTemplate, Conversation, Dialect, Said, TextError, Tokenizer, Tool, ToolCall, Turn};
use serde_json::{Map, json};

use crate::text::tokenizers::text_fixture;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::from_file(&text_fixture("byte-level")).unwrap());

fn dialect(source: &str) -> Dialect {
    Dialect::new(ChatTemplate::new(source).unwrap(), &TOKENIZER)
}

fn prompt(dialect: &Dialect, conversation: &Conversation) -> Result<String, TextError> {
    dialect.encode(conversation).map(|ids| TOKENIZER.decode(&ids))
}

fn conversation(turns: &[Turn], tools: &[Tool]) -> Conversation {
    Conversation { turns: turns.to_vec(), tools: tools.to_vec(), ..Conversation::default() }
}

fn note(description: &str) -> Tool {
    let properties = json!({ "text": { "type": "string", "description": "Its text" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["text"] });
    Tool { name: "note".into(), description: description.into(), parameters }
}

fn call(id: &str, text: &str) -> ToolCall {
    ToolCall { id: id.into(), name: "note".into(), arguments: Map::from_iter([("text".into(), text.into())]) }
}

fn said(text: &str, calls: &[ToolCall]) -> Turn {
    Turn::Assistant(Said { text: text.into(), calls: calls.to_vec(), ..Said::default() })
}

fn system(text: &str) -> Turn {
    Turn::System(text.into())
}

fn user(text: &str) -> Turn {
    Turn::User(text.into())
}

fn result(call_id: &str, text: &str) -> Turn {
    Turn::Result { call_id: call_id.into(), text: text.into() }
}
