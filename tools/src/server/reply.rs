//! An answer in the form that all protocols write from: items of thinking, text and tool calls.

use std::{
    mem,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use offload::{FinishReason, Generation, Prompter, TokenLogprob, text::PartKind};
use serde_json::Value;

use super::{
    Failure,
    request::{ClientTool, ClientTools, CustomInput, ToolKind},
};

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// Writes replies as one protocol's JSON.
pub trait ReplyWriter: Send + 'static {
    /// Whether events are named after their `type`.
    const NAMES_EVENTS: bool = false;
    /// Whether a stream ends with `[DONE]`.
    const SAYS_DONE: bool = false;
    /// Whether a streaming client expects to hear in the stream that its prompt is too long, and not by a status.
    const STREAMS_OVERFLOW: bool = false;

    /// The body of a reply that is not streamed. There is one answer, unless the request has asked for more.
    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure>;

    /// The server-sent events for one step of a stream.
    fn events(&mut self, reply: &Reply, step: ReplyStep<'_>) -> Vec<Value>;
}

/// A step in a streamed reply, for which a protocol writes its own events.
pub enum ReplyStep<'a> {
    Start,
    /// Nothing has happened for a while.
    KeepAlive,
    /// The item with this index begins, and is still empty.
    Open(usize),
    Text(usize, &'a str),
    Close(usize),
    End(&'a Generation),
    /// Every answer to the request has ended.
    Done,
    Failure(&'a Failure),
}

/// What a [`ReplyItem`] holds.
pub enum ReplyItemKind {
    Thinking,
    Text,
    /// The item's text is a function's arguments, or a custom tool's input.
    Call(ClientTool),
}

/// A part of a reply: thinking, text or a tool call.
pub struct ReplyItem {
    pub kind: ReplyItemKind,
    pub text: String,
    /// Whether the token limit ended it.
    pub is_cut: bool,
}

/// One answer to a request, as far as it has been generated.
pub struct Reply {
    /// Unique to the request. Each protocol puts its own prefixes before it.
    pub id: String,
    /// Its place among the request's answers.
    pub index: usize,
    pub created: u64,
    pub model: String,
    pub prompter: Arc<Prompter>,
    pub prompt_tokens: usize,
    /// Whether an earlier answer has the same prompt, which counts only once.
    pub repeats_prompt: bool,
    /// The prompt's text, if the answer is to begin with it.
    pub echo: Option<Arc<str>>,
    pub items: Vec<ReplyItem>,
    pub logprobs: Vec<TokenLogprob>,
    client_tools: Arc<ClientTools>,
    /// Set while the last item is the call of a custom tool.
    custom_input: Option<CustomInput>,
}

impl Reply {
    pub fn new(model: String, prompter: Arc<Prompter>, client_tools: Arc<ClientTools>) -> Self {
        Reply {
            id: std::iter::repeat_with(fastrand::alphanumeric).take(22).collect(),
            index: 0,
            created: now(),
            model,
            prompter,
            prompt_tokens: 0,
            repeats_prompt: false,
            echo: None,
            items: Vec::new(),
            logprobs: Vec::new(),
            client_tools,
            custom_input: None,
        }
    }

    /// An empty reply to the same request.
    pub fn sibling(&self, index: usize, prompt_tokens: usize, repeats_prompt: bool, echo: Option<Arc<str>>) -> Self {
        let empty = Reply::new(self.model.clone(), Arc::clone(&self.prompter), Arc::clone(&self.client_tools));
        Reply { id: self.id.clone(), created: self.created, index, prompt_tokens, repeats_prompt, echo, ..empty }
    }

    /// The id of the call, or other item, with this index.
    pub fn item_id(&self, prefix: &str, index: usize) -> String {
        format!("{prefix}_{}{}x{index}", self.id, self.index)
    }

    /// Whether the client should now run tools.
    pub fn ends_in_calls(&self, answer: &Generation) -> bool {
        answer.finish_reason == FinishReason::Stop && self.items.iter().any(ReplyItem::is_call)
    }

    /// Begins an item.
    pub fn open(&mut self, kind: &PartKind) {
        let kind = match kind {
            PartKind::Thinking => ReplyItemKind::Thinking,
            PartKind::Text => ReplyItemKind::Text,
            PartKind::Call(name) => ReplyItemKind::Call(self.client_tools.resolve(name)),
        };
        let is_custom = matches!(kind, ReplyItemKind::Call(ClientTool { kind: ToolKind::Custom, .. }));
        self.custom_input = is_custom.then(CustomInput::default);
        self.items.push(ReplyItem { kind, text: String::new(), is_cut: false });
    }

    /// Takes more of the model's text for the last item, and returns what that adds to it.
    pub fn push(&mut self, text: &str) -> String {
        let added = self.custom_input.as_mut().map_or_else(|| text.to_owned(), |input| input.push(text));
        self.last().text.push_str(&added);
        added
    }

    /// Ends the last item, and returns what that adds to it.
    pub fn close(&mut self, is_cut: bool) -> String {
        let added = self.custom_input.take().map(CustomInput::finish).unwrap_or_default();
        let last = self.last();
        last.text.push_str(&added);
        last.is_cut = is_cut;
        added
    }

    /// Takes a whole answer at once.
    pub fn filled(mut self, mut answer: Generation) -> (Reply, Generation) {
        self.logprobs = mem::take(&mut answer.logprobs);
        for (index, part) in answer.parts.iter().enumerate() {
            self.open(&part.kind);
            self.push(&part.text);
            self.close(index + 1 == answer.parts.len() && answer.finish_reason == FinishReason::Length);
        }
        (self, answer)
    }

    fn last(&mut self) -> &mut ReplyItem {
        self.items.last_mut().expect("an item has been opened")
    }
}

impl ReplyItem {
    pub fn is_call(&self) -> bool {
        matches!(self.kind, ReplyItemKind::Call(_))
    }
}
