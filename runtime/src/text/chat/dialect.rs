//! Turns a conversation into one model's prompt, adapting it to what the chat template supports.

use std::{
    cell::Cell,
    sync::{Arc, OnceLock},
};

use serde_json::Map;

use super::{
    ChatTemplate, Conversation, Said, Tool, ToolCall, ToolChoice, Turn,
    capabilities::{Capabilities, PROBE},
    effort::{self, Efforts},
    messages,
};
use crate::text::{
    ReplyFormat, TextError, Tokenizer,
    reply::{CallSyntax, ReplyMarks},
};

/// A model's chat format: its template, what that supports, and its syntax for thinking and tool calls.
pub struct Dialect {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    marks: Arc<ReplyMarks>,
    capabilities: Capabilities,
    /// Whether the template exceeds a rendering limit even on a short conversation.
    is_runaway: bool,
    efforts: OnceLock<Efforts>,
}

fn question() -> Conversation {
    Conversation { turns: vec![Turn::User(PROBE.into())], ..Conversation::default() }
}

/// A conversation with a tool call, whose rendering identifies the template's [`CallSyntax`].
fn with_call() -> Conversation {
    let arguments = Map::from_iter([("key".into(), "value".into())]);
    let calls = vec![ToolCall { id: PROBE.into(), name: PROBE.into(), arguments }];
    let mut conversation = question();
    conversation.turns.push(Turn::Assistant(Said { calls, ..Said::default() }));
    conversation
}

impl Dialect {
    /// Finds out what `template` can show, by trying it.
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let source = template.source();
        let syntax = CallSyntax::of(source);
        let is_runaway = Cell::new(false);
        let render = |conversation: &Conversation, capabilities: &Capabilities| {
            // Each further attempt would take as long.
            if is_runaway.get() {
                return None;
            }
            let text = template.render(tokenizer, &messages::chat(conversation, capabilities, syntax));
            is_runaway.set(matches!(text, Err(TextError::TemplateLimit(_))));
            text.ok()
        };
        let mut capabilities = Capabilities::probe(&render);
        // Some notations differ only in their white space, which a template's source does not show.
        let call = render(&with_call(), &capabilities).filter(|_| capabilities.calls).unwrap_or_default();
        let marks = Arc::new(ReplyMarks::new(source, CallSyntax::of(&[source, &call].concat()), tokenizer));
        // Ministral's template takes thinking only as a part of the content.
        let is_mistral = |[open, _]: &[&str; 2]| *open == "[THINK]" && !source.contains("reasoning_content");
        capabilities.needs.thinking_in_text = marks.thinking.filter(is_mistral);
        let (is_runaway, efforts) = (is_runaway.get(), OnceLock::new());
        Dialect { template, tokenizer: tokenizer.clone(), marks, capabilities, is_runaway, efforts }
    }

    /// The template that it was made from.
    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    /// The ids of the prompt. A control token that is spelled out anywhere in the conversation stays text, and so does
    /// a tag such as `<tool_response>` that comes from a user or a tool.
    pub fn encode(&self, conversation: &Conversation) -> Result<Vec<u32>, TextError> {
        self.tokenizer.encode_escaped(&self.render_escaped(conversation)?)
    }

    /// The text that [`Dialect::encode`] tokenizes.
    pub(crate) fn render_escaped(&self, conversation: &Conversation) -> Result<String, TextError> {
        let mut conversation = messages::escaped(conversation, &self.tokenizer);
        effort::follow_switch(self.template.source(), &mut conversation.variables);
        if conversation.variables.contains_key("reasoning_effort") {
            self.efforts().fit(&mut conversation.variables);
        }
        let mut text = self.render(&conversation)?;
        // Gemma 4's template ends the model's turn after calls that came with text, and then starts no other.
        if let Some([end, start]) = self.marks.syntax.turns
            && text.ends_with(end)
        {
            text.push_str(start);
        }
        if !conversation.opening.is_empty() {
            self.close_thinking(&mut text, &conversation.opening);
            text.extend(self.marks.syntax.channels.map(|[_, answer]| answer));
            text.push_str(&conversation.opening);
        }
        Ok(text)
    }

    /// Some templates open the thinking whatever they are told, and the start of an answer would become a thought.
    fn close_thinking(&self, prompt: &mut String, opening: &str) {
        if let Some([open, close]) = self.marks.thinking
            && prompt.trim_end().ends_with(open)
            && !opening.contains(close)
        {
            let space = if prompt.ends_with('\n') { "\n\n" } else { "" };
            prompt.extend([close, space]);
        }
    }

    /// The token positions at which later prompts are likely to diverge from `prompt`, which `encode` made.
    pub(crate) fn boundaries(
        &self,
        conversation: &Conversation,
        prompt: &[u32],
        encode: impl Fn(&Conversation) -> Option<Vec<u32>>,
    ) -> Vec<usize> {
        let with = |turns: Vec<Turn>| Conversation { turns, opening: String::new(), ..conversation.clone() };
        let turns = &conversation.turns[..];
        let user = Turn::User(PROBE.into());
        let instructions = turns.iter().take_while(|turn| matches!(turn, Turn::System(_))).cloned();
        let answer = Turn::Assistant(Said { text: PROBE.into(), ..Said::default() });
        let call = ToolCall { id: PROBE.into(), name: PROBE.into(), arguments: Default::default() };
        let called = Turn::Assistant(Said { calls: vec![call], ..Said::default() });
        let result = Turn::Result { call_id: PROBE.into(), text: PROBE.into() };
        let variants = [
            with(instructions.chain([user.clone()]).collect()),
            with([turns, &[answer, user]].concat()),
            with([turns, &[called, result]].concat()),
        ];
        let encoded = variants.iter().filter_map(encode);
        encoded.map(|other| prompt.iter().zip(other).take_while(|(ours, theirs)| *ours == theirs).count()).collect()
    }

    /// How to parse the reply to `conversation`, whose ids are `prompt`.
    pub fn reply_format(&self, conversation: &Conversation, prompt: &[u32]) -> Result<ReplyFormat, TextError> {
        let choice = &conversation.tool_choice;
        let may_call = |tool: &&Tool| match choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
            ToolChoice::Auto | ToolChoice::Required => true,
        };
        let tools: Vec<Tool> =
            conversation.tools.iter().chain(&conversation.loaded_tools).filter(may_call).cloned().collect();
        if tools.is_empty() && matches!(choice, ToolChoice::Required | ToolChoice::Named(_)) {
            return Err(TextError::AbsentTool);
        }
        Ok(ReplyFormat {
            marks: Arc::clone(&self.marks),
            tools,
            start: self.marks.start_after(prompt, &self.tokenizer),
            has_one_call: conversation.has_one_call || matches!(choice, ToolChoice::Named(_)),
        })
    }

    /// If every way of giving the conversation fails, the error is that of the first.
    fn render(&self, conversation: &Conversation) -> Result<String, TextError> {
        if self.is_runaway {
            // It fails sooner on a question, which allows it little.
            self.render_as(&question(), &self.capabilities)?;
        }
        let mut first_error = None;
        for capabilities in self.capabilities.with_fallbacks() {
            match self.render_as(conversation, &capabilities) {
                Err(TextError::TemplateLimit(limit)) if !self.is_runaway => {
                    return Err(TextError::TooLong(format!("the chat template cannot write it out, as {limit}")));
                }
                Err(error @ TextError::Template(_)) => _ = first_error.get_or_insert(error),
                outcome => return outcome,
            }
        }
        Err(first_error.expect("there was an attempt"))
    }

    fn render_as(&self, conversation: &Conversation, capabilities: &Capabilities) -> Result<String, TextError> {
        self.template.render(&self.tokenizer, &messages::chat(conversation, capabilities, self.marks.syntax))
    }

    fn efforts(&self) -> &Efforts {
        let renders = |variables| {
            let mut question = Conversation { variables, ..question() };
            question.set_thinking(true);
            !self.is_runaway && self.render_as(&question, &self.capabilities).is_ok()
        };
        self.efforts.get_or_init(|| Efforts::probe(self.template.source(), renders))
    }
}
