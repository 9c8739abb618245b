//! Loads a model's Jinja chat template, and renders messages with it.

use std::{borrow::Cow, path::Path};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Chat, Message, capabilities, effort, images, jinja::Jinja, messages, split_at_marker};
use crate::checkpoint::{Problem, exists, gguf::Metadata, read_text};
use crate::text::{TextError, Tokenizer, configs};

/// The names that a message's thinking goes by. Templates read the first two.
const THINKING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A model's chat template, rendered as transformers renders it.
pub struct ChatTemplate {
    default: Jinja,
    /// The source of the template that some models have for conversations with tools.
    tool_use: Option<String>,
    /// Whether it shows a message's text only as one of a list of parts, as SmolVLM's does.
    needs_parts: bool,
}

/// The value of `chat_template` in `tokenizer_config.json`.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of names and templates")]
enum ConfigTemplates {
    One(String),
    Named(Vec<NamedTemplate>),
}

/// An item of a `chat_template` list.
#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl ChatTemplate {
    /// Compiles a Jinja template.
    pub fn new(source: &str) -> Result<Self, TextError> {
        let default = Jinja::compile(source)?;
        let shows = |as_parts: bool| {
            let mut chat = Chat::new(vec![Message::user(capabilities::PROBE)]);
            images::list_parts(&mut chat, as_parts);
            default.render(&variables(&chat)).is_ok_and(|text| text.contains(capabilities::PROBE))
        };
        let needs_parts = images::knows_images(source) && !shows(false) && shows(true);
        Ok(Self { default, tool_use: None, needs_parts })
    }

    /// Reads a file that holds a Jinja template.
    pub fn from_file(path: &Path) -> Result<Self, TextError> {
        match read_text(path)? {
            source if source.trim().is_empty() => {
                Err(Problem::Invalid("the chat template is empty".into()).at(path).into())
            }
            source => Self::new(&source),
        }
    }

    /// The template of a Hugging Face folder: its `.jinja` files if it has any, or else `tokenizer_config.json`'s, or
    /// else that of `chat_template.json`, where some models that see images keep it, or else Qwen4's in
    /// `tokenizer-compat`.
    pub fn from_folder(folder: &Path) -> Result<Self, TextError> {
        let file = |name: &str| {
            let path = folder.join(name);
            exists(&path).then(|| read_text(&path)).transpose()
        };
        if let Some(default) = file("additional_chat_templates/default.jinja")?.or(file("chat_template.jinja")?) {
            return Self::from_sources(Some(&default), file("additional_chat_templates/tool_use.jinja")?.as_deref());
        }
        let in_config = |name| configs::read(folder, name)?.map_or(Ok(None), |config| config.get("chat_template"));
        let mut templates = in_config(configs::TOKENIZER)?;
        if templates.is_none() {
            templates = in_config("chat_template.json")?;
        }
        match templates {
            None => Self::from_sources(file("tokenizer-compat/chat_template.jinja")?.as_deref(), None),
            Some(ConfigTemplates::One(source)) => Self::from_sources(Some(&source), None),
            Some(ConfigTemplates::Named(list)) => {
                let named = |name: &str| list.iter().find(|item| item.name == name).map(|item| &*item.template);
                Self::from_sources(named("default"), named("tool_use"))
            }
        }
    }

    /// The template in a GGUF file.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, TextError> {
        Self::from_sources(metadata.get("tokenizer.chat_template")?, metadata.get("tokenizer.chat_template.tool_use")?)
    }

    fn from_sources(default: Option<&str>, tool_use: Option<&str>) -> Result<Self, TextError> {
        let default = default.filter(|source| !source.trim().is_empty()).ok_or(TextError::NoTemplate)?;
        Ok(Self { tool_use: tool_use.map(str::to_owned), ..Self::new(default)? })
    }

    /// The conversation as text. In it, a control token typed in a message looks like the template's own, so a model
    /// should be given [`ChatTemplate::encode`]'s ids.
    pub fn render(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<String, TextError> {
        let mut chat = Cow::Borrowed(chat);
        let has_images = || chat.messages.iter().any(|message| split_at_marker(&message.content).is_some());
        if self.needs_parts || has_images() && images::knows_images(self.source()) {
            images::list_parts(chat.to_mut(), self.needs_parts);
        }
        let mut variables = variables(&chat);
        for (name, spelling) in tokenizer.named_tokens() {
            variables[name] = json!(spelling);
        }
        match &self.tool_use {
            Some(source) if !variables["tools"].is_null() => Jinja::compile(source)?.render(&variables),
            _ => self.default.render(&variables),
        }
    }

    /// The conversation's ids. Only the template writes control tokens: no BOS is added to its own, and any that a
    /// message spells out stays text. So does a tag such as `<tool_response>` in a user's or a tool's message.
    pub fn encode(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Vec<u32>, TextError> {
        tokenizer.encode_escaped(&self.render_escaped(tokenizer, chat)?)
    }

    /// The text that [`ChatTemplate::encode`] tokenizes.
    pub(crate) fn render_escaped(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<String, TextError> {
        let mut chat = messages::escaped_chat(chat, tokenizer);
        effort::follow_switch(self.source(), &mut chat.variables);
        self.render(tokenizer, &chat)
    }

    /// The text of the template that knows the most of tools.
    pub(super) fn source(&self) -> &str {
        self.tool_use.as_deref().unwrap_or(self.default.source())
    }
}

fn variables(chat: &Chat) -> Value {
    let mut variables = json!({
        "messages": chat.messages,
        "add_generation_prompt": chat.add_generation_prompt,
        "tools": null,
        "documents": null,
    });
    for message in variables["messages"].as_array_mut().into_iter().flatten() {
        alias_thinking(message);
    }
    for (name, value) in &chat.variables {
        variables[name] = value.clone();
    }
    variables
}

/// Gives a message's thinking under both names that templates read, in transformers' order.
fn alias_thinking(message: &mut Value) {
    let thinking = THINKING_FIELDS.into_iter().map(|name| &message[name]).find(|thinking| !thinking.is_null());
    if let (Some(thinking), Value::Object(fields)) = (thinking.cloned(), message) {
        let own = fields.get("thinking").unwrap_or(&thinking).clone();
        fields.shift_insert(0, "thinking".into(), own);
        fields.insert("reasoning_content".into(), thinking);
    }
}
