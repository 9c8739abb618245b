//! The flags that set a chat template's variables.

use clap::{Args, builder::BoolishValueParser};
use offload::text::Conversation;
use serde_json::{Map, Value};

/// The flags for thinking, and `--chat-template-kwargs`.
#[derive(Args)]
pub struct TemplateFlags {
    /// Whether the model thinks first [default: as its template has it]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    think: Option<bool>,
    /// How hard it thinks, if its template asks: none, low, medium or high
    #[arg(long, value_name = "EFFORT", hide_possible_values = true)]
    #[arg(value_parser = ["none", "minimal", "low", "medium", "high", "xhigh", "max"])]
    reasoning_effort: Option<String>,
    /// Further variables for the template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

pub(super) fn parse_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("this is not a JSON object: {error}"))
}

impl TemplateFlags {
    /// One with these variables, and no turns.
    pub fn conversation(&self) -> Conversation {
        let variables = self.chat_template_kwargs.clone().unwrap_or_default();
        let mut conversation = Conversation { variables, ..Conversation::default() };
        let effort = self.reasoning_effort.as_deref();
        if let Some(thinks) = self.think.or(effort.map(|effort| effort != "none")) {
            conversation.set_thinking(thinks);
        }
        if let Some(effort) = effort {
            conversation.variables.entry("reasoning_effort").or_insert(effort.into());
        }
        conversation
    }
}
