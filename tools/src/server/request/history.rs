//! Turns the messages of any protocol into the turns of a conversation.

use offload::text::{Said, ToolCall, Turn};
use serde_json::{Map, Value};

use super::{
    Field, ToolSet,
    content::{Attachments, MessageContent, blocks},
    custom_input,
    tools::SEARCH_TOOL,
};
use crate::server::Failure;

/// The turns and tools that have been read from a request so far.
pub struct ChatHistory {
    /// Calls need the tools' names, and some turns bring more tools.
    pub tools: ToolSet,
    pub turns: Vec<Turn>,
    /// The attachments of the last user message, and the count of turns up to that message's end.
    last_attachments: Option<(Attachments, usize)>,
}

/// Arguments that are no JSON object, as when they were cut short, are shown to the model as they are.
fn arguments(field: &Field<'_>) -> Map<String, Value> {
    match field.embedded().unwrap_or_else(|| field.value.clone()) {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        Value::String(text) if text.trim().is_empty() => Map::new(),
        other => Map::from_iter([("arguments".into(), other)]),
    }
}

impl ChatHistory {
    pub fn new(tools: ToolSet) -> Self {
        ChatHistory { tools, turns: Vec::new(), last_attachments: None }
    }

    /// Adds a message with a `role`, as any of the protocols writes it.
    pub fn message(&mut self, message: &Field<'_>) -> Result<(), Failure> {
        let (role, content) = (message.get("role"), message.get("content"));
        match role.required_string()? {
            "system" | "developer" => self.system(&content)?,
            "user" => self.user(message)?,
            "assistant" => self.assistant(message)?,
            "tool" | "function" => {
                return self.result(&message.get("tool_call_id"), MessageContent::text_of(&content)?);
            }
            _ => return Err(role.wrong("must be system, developer, user, assistant or tool")),
        }
        for unshown in [message.get("name"), message.get("audio")].iter().filter(|field| field.is_given()) {
            unshown.leave_out("not supported");
        }
        Ok(())
    }

    /// Adds instructions, unless there are none.
    pub fn system(&mut self, content: &Field<'_>) -> Result<(), Failure> {
        let mut text = MessageContent::default();
        text.extend(content)?;
        text.drop_billing_header();
        self.turns.extend(text.take().filter(|text| !text.is_empty()).map(Turn::System));
        Ok(())
    }

    fn user(&mut self, message: &Field<'_>) -> Result<(), Failure> {
        let (mut text, start) = (MessageContent::default(), self.turns.len());
        // Ollama's clients put images beside the content.
        for image in message.get("images").items()? {
            text.push_image(&image);
        }
        for block in blocks(&message.get("content"))? {
            if block.kind() == "tool_result" {
                self.turns.extend(text.take().map(Turn::User));
                let label = if block.get("is_error").boolean()? == Some(true) { "Error: " } else { "" };
                let result = MessageContent::text_of(&block.get("content"))?;
                self.result(&block.get("tool_use_id"), format!("{label}{result}"))?;
            } else {
                text.push(&block)?;
            }
        }
        self.turns.extend(text.take().map(Turn::User));
        if self.turns.len() == start {
            self.turns.push(Turn::User(String::new()));
        }
        self.last_attachments = Some((text.attachments, self.turns.len()));
        Ok(())
    }

    fn assistant(&mut self, message: &Field<'_>) -> Result<(), Failure> {
        // With these, Mistral's, DeepSeek's and Kimi's clients ask for the message to be carried on.
        if let Some(flag) = [message.get("prefix"), message.get("partial")].iter().find(|flag| flag.value == true) {
            return Err(flag.wrong("is not supported; set `continue_final_message`"));
        }
        let thinking = message.get("reasoning_content").or(message.get("reasoning")).or(message.get("thinking"));
        match thinking.value {
            Value::Null | Value::String(_) => self.thinking(&thinking)?,
            _ => thinking.leave_out("thinking that is not a string"),
        }
        let mut text = MessageContent::default();
        for block in blocks(&message.get("content").or(message.get("refusal")))? {
            match block.kind() {
                "thinking" => self.thinking(&block.get("thinking"))?,
                "tool_use" => self.call(&block.get("id"), &block)?,
                "redacted_thinking" => block.leave_out("encrypted thinking"),
                kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {
                    block.leave_out("the work of a built-in tool");
                }
                _ => text.push(&block)?,
            }
        }
        self.assistant_turn().append(Said { text: text.take().unwrap_or_default(), ..Said::default() });
        for call in message.get("tool_calls").items()? {
            match call.kind() {
                "custom" => self.custom_call(&call.get("id"), &call.get("custom"))?,
                _ => self.call(&call.get("id"), &call.get("function"))?,
            }
        }
        let legacy = message.get("function_call");
        if legacy.is_given() { self.call(&legacy.get("id"), &legacy) } else { Ok(()) }
    }

    pub fn thinking(&mut self, content: &Field<'_>) -> Result<(), Failure> {
        let thinking = MessageContent::text_of(content)?;
        self.assistant_turn().append(Said { thinking, ..Said::default() });
        Ok(())
    }

    /// Adds the call of a function, which `call` names.
    pub fn call(&mut self, id: &Field<'_>, call: &Field<'_>) -> Result<(), Failure> {
        let name = self.tools.name_of(call)?;
        self.push_call(id, name, arguments(&call.get("arguments").or(call.get("input"))))
    }

    /// Adds the call of a tool that takes plain text.
    pub fn custom_call(&mut self, id: &Field<'_>, call: &Field<'_>) -> Result<(), Failure> {
        let name = self.tools.name_of(call)?;
        let input = call.get("input").string()?.unwrap_or_default();
        self.push_call(id, name, Map::from_iter([(custom_input::KEY.into(), input.into())]))
    }

    /// Adds a search for more tools.
    pub fn search_call(&mut self, id: &Field<'_>, call: &Field<'_>) -> Result<(), Failure> {
        self.push_call(id, SEARCH_TOOL.into(), arguments(&call.get("arguments")))
    }

    fn push_call(&mut self, id: &Field<'_>, name: String, arguments: Map<String, Value>) -> Result<(), Failure> {
        let id = id.string()?.unwrap_or_default().to_owned();
        self.assistant_turn().calls.push(ToolCall { id, name, arguments });
        Ok(())
    }

    pub fn result(&mut self, call_id: &Field<'_>, text: String) -> Result<(), Failure> {
        let call_id = call_id.string()?.unwrap_or_default().to_owned();
        self.turns.push(Turn::Result { call_id, text });
        Ok(())
    }

    /// The final assistant turn, which is begun if need be. Protocols send its parts one by one.
    fn assistant_turn(&mut self) -> &mut Said {
        if !matches!(self.turns.last(), Some(Turn::Assistant(_))) {
            self.turns.push(Turn::Assistant(Said::default()));
        }
        let Some(Turn::Assistant(said)) = self.turns.last_mut() else { unreachable!("it has just been pushed") };
        said
    }

    /// Takes out a final assistant turn without calls, which the answer can continue.
    pub fn pop_opening(&mut self) -> Option<Said> {
        match self.turns.pop_if(|turn| matches!(turn, Turn::Assistant(said) if said.calls.is_empty())) {
            Some(Turn::Assistant(said)) => Some(said),
            _ => None,
        }
    }

    /// Takes the attachments of the message that is to be answered: the user's last, unless the model has replied.
    ///
    /// These must be shown or refused, since the model would invent what they show. Any others may be left out:
    /// clients send them again with every request, so a refusal would end the conversation.
    pub fn take_required_attachments(&mut self) -> Attachments {
        let Some((attachments, end)) = self.last_attachments.take() else { return Attachments::default() };
        let is_answered = self.turns[end..].iter().any(|turn| matches!(turn, Turn::Assistant(_)));
        if is_answered { Attachments::default() } else { attachments }
    }
}
