//! A conversation with tools and images, independent of any model's chat template.

use serde_json::{Map, Value};

use crate::Image;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
}

/// A call that the model made earlier.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// What its result refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// Its arguments.
    pub arguments: Map<String, Value>,
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is shown no tools.
    None,
    /// It must call one.
    Required,
    /// It must call the one with this name, once.
    Named(String),
}

/// The content of an assistant turn: its thinking, its text and its tool calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Said {
    /// Its thinking, which the template may leave out.
    pub thinking: String,
    /// Its text.
    pub text: String,
    /// Its calls.
    pub calls: Vec<ToolCall>,
}

impl Said {
    /// Adds more of the same turn. Its thinking and its text become new paragraphs.
    pub fn append(&mut self, more: Said) {
        add_paragraph(&mut self.thinking, &more.thinking);
        add_paragraph(&mut self.text, &more.text);
        self.calls.extend(more.calls);
    }
}

pub(super) fn add_paragraph(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

/// One turn of a [`Conversation`].
#[derive(Clone, Debug, PartialEq)]
pub enum Turn {
    /// Instructions. There may be several, anywhere.
    System(String),
    /// What the user said.
    User(String),
    /// What the model said.
    Assistant(Said),
    /// What a tool returned.
    Result {
        /// The id of the call.
        call_id: String,
        /// The result.
        text: String,
    },
}

impl Turn {
    /// Its text, without any thinking or calls.
    pub fn text(&self) -> &str {
        match self {
            Turn::System(text) | Turn::User(text) | Turn::Result { text, .. } => text,
            Turn::Assistant(said) => &said.text,
        }
    }
}

/// A conversation for the model to answer, with its tools and the constraints on the answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The turns so far.
    pub turns: Vec<Turn>,
    /// The images whose [markers](Image::marker) may stand in the turns' texts.
    pub images: Vec<Image>,
    /// The tools on offer.
    pub tools: Vec<Tool>,
    /// Further tools that may be called, which a turn describes. The template does not list them, so that they
    /// leave the start of the prompt as it was.
    pub loaded_tools: Vec<Tool>,
    /// Whether one must be called.
    pub tool_choice: ToolChoice,
    /// Whether the answer ends with its first call.
    pub has_one_call: bool,
    /// A JSON schema that the answer's text must fit.
    pub schema: Option<Value>,
    /// Further variables for the template, such as `enable_thinking`. A `reasoning_effort` from `none` to `max`
    /// becomes the nearest that the template takes.
    pub variables: Map<String, Value>,
    /// A prefilled start of the answer, which the model continues.
    pub opening: String,
}

impl Conversation {
    /// Takes an image, and returns the text that shows it in a turn.
    pub fn attach(&mut self, image: Image) -> String {
        let marker = image.marker();
        if !self.images.contains(&image) {
            self.images.push(image);
        }
        marker
    }

    /// Tells the template whether the model should think, under both the names in use, unless it has been told.
    pub fn set_thinking(&mut self, thinks: bool) {
        for name in ["enable_thinking", "thinking"] {
            self.variables.entry(name).or_insert(thinks.into());
        }
    }
}
