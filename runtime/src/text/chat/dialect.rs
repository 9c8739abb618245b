//! Fits a conversation to what one model's template can show.

use std::{collections::HashMap, sync::Arc};

use serde_json::{Value, json};

use super::{Chat, ChatTemplate, Conversation, Message, Said, Tool, ToolCall, ToolChoice, Turn, disarm};
use crate::text::{
    ReplyFormat, TextError, Tokenizer,
    reply::{Ids, Marks},
};

/// No template writes this by itself.
const PROBE: &str = "probe7c1f";

/// What a template shows when given it. The rest is written into ordinary messages.
#[derive(Clone, Copy)]
struct Shows {
    system: bool,
    later_system: bool,
    user_twice: bool,
    tools: bool,
    calls: bool,
    results: bool,
}

/// One model's way of writing conversations and replies.
pub struct Dialect {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    marks: Arc<Marks>,
    shows: Shows,
    /// Whether the template fails without a list of tools, so that it gets an empty one.
    needs_tools: bool,
}

fn join(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

impl Dialect {
    /// Finds out what `template` can show, by trying it.
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let marks = Arc::new(Marks::new(template.source(), tokenizer));
        let all = Shows { system: true, later_system: true, user_twice: true, tools: true, calls: true, results: true };
        let needs_tools = template.render(tokenizer, &Chat::new(vec![Message::user("u")])).is_err();
        let dialect = Dialect { template, tokenizer: tokenizer.clone(), marks, shows: all, needs_tools };
        let shows = |turns: &[Turn], tool: Option<&str>| {
            let parameters = json!({ "type": "object", "properties": {} });
            let tools =
                Vec::from_iter(tool.map(|name| Tool { name: name.into(), description: "d".into(), parameters }));
            let conversation = Conversation { turns: turns.to_vec(), tools, ..Conversation::default() };
            dialect.render(&conversation).is_ok_and(|text| text.contains(PROBE))
        };
        let (user, probe, other) =
            (|| Turn::User("u".into()), || Turn::System(PROBE.into()), || Turn::System("s".into()));
        let answer = Turn::Assistant(Said { text: "a".into(), ..Said::default() });
        let round_trip = |name: &str, result: &str| {
            let call = ToolCall { id: "id".into(), name: name.into(), arguments: Default::default() };
            let called = Turn::Assistant(Said { calls: vec![call], ..Said::default() });
            shows(&[user(), called, Turn::Result { call_id: "id".into(), text: result.into() }], Some("f"))
        };
        let shows = Shows {
            system: shows(&[probe(), user()], None),
            // Some templates show only the first system message, and some only the last.
            later_system: shows(&[other(), user(), answer.clone(), probe(), user()], None)
                && shows(&[probe(), user(), answer, other(), user()], None),
            user_twice: shows(&[user(), Turn::User(PROBE.into())], None),
            tools: shows(&[user()], Some(PROBE)),
            calls: round_trip(PROBE, "r"),
            results: round_trip("f", PROBE),
        };
        Dialect { shows, ..dialect }
    }

    /// The template that it was made from.
    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    /// The ids of the prompt. A control token that is spelled out anywhere in the conversation stays text.
    pub fn encode(&self, conversation: &Conversation) -> Result<Vec<u32>, TextError> {
        let mut text = self.render(conversation)?;
        if !conversation.opening.is_empty() {
            text.extend(self.marks.syntax.channels.map(|[_, answer]| answer));
            text.push_str(&self.tokenizer.disarm(&conversation.opening));
        }
        self.tokenizer.encode_bare(&text)
    }

    /// The lengths of `prompt` at which later prompts are likely to part from it.
    pub fn boundaries(&self, conversation: &Conversation, prompt: &[u32]) -> Vec<usize> {
        let with = |turns: Vec<Turn>| Conversation { turns, opening: String::new(), ..conversation.clone() };
        let (turns, user) = (&conversation.turns[..], Turn::User(PROBE.into()));
        let instructions = turns.iter().take_while(|turn| matches!(turn, Turn::System(_))).cloned();
        let answer = Turn::Assistant(Said { text: PROBE.into(), ..Said::default() });
        let result = Turn::Result { call_id: String::new(), text: PROBE.into() };
        let variants = [
            with(instructions.chain([user.clone()]).collect()),
            with([turns, &[answer.clone(), user]].concat()),
            with([turns, &[answer, result]].concat()),
        ];
        let encoded = variants.iter().filter_map(|variant| self.encode(variant).ok());
        encoded.map(|other| prompt.iter().zip(other).take_while(|(ours, theirs)| *ours == theirs).count()).collect()
    }

    /// How to take apart the reply to `conversation`, whose ids are `prompt`.
    pub fn reply_format(&self, conversation: &Conversation, prompt: &[u32]) -> Result<ReplyFormat, TextError> {
        let choice = &conversation.tool_choice;
        let may_call = |tool: &&Tool| match choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name == *name,
            ToolChoice::Auto | ToolChoice::Required => true,
        };
        let tools: Vec<Tool> = conversation.tools.iter().filter(may_call).cloned().collect();
        if tools.is_empty() && matches!(choice, ToolChoice::Required | ToolChoice::Named(_)) {
            return Err(TextError::AbsentTool);
        }
        Ok(ReplyFormat {
            marks: Arc::clone(&self.marks),
            tools,
            starts_in_thinking: self.marks.opens_thinking(prompt, &self.tokenizer),
            has_one_call: conversation.has_one_call || matches!(choice, ToolChoice::Named(_)),
        })
    }

    fn render(&self, conversation: &Conversation) -> Result<String, TextError> {
        let offered = conversation.tools.iter().filter(|_| conversation.tool_choice != ToolChoice::None);
        let tools = offered.map(|Tool { name, description, parameters }| {
            let function = json!({ "name": name, "description": description, "parameters": parameters });
            disarm(&self.tokenizer, json!({ "type": "function", "function": function }))
        });
        let tools: Vec<Value> = tools.collect();
        let mut chat = Chat::new(self.messages(&conversation.turns, if self.shows.tools { &[] } else { &tools }));
        let variables = conversation.variables.iter();
        chat.variables =
            variables.map(|(name, value)| (name.clone(), disarm(&self.tokenizer, value.clone()))).collect();
        if self.shows.tools && (self.needs_tools || !tools.is_empty()) {
            chat.variables.insert("tools".into(), tools.into());
        }
        self.template.render(&self.tokenizer, &chat)
    }

    /// `tools` are those that the system message must tell of.
    fn messages(&self, turns: &[Turn], tools: &[Value]) -> Vec<Message> {
        let (mut system, mut messages) = (String::new(), Vec::<Message>::new());
        // For each of the application's ids, the template's id and the tool's name.
        let mut called = HashMap::new();
        let mut call_count = 0;
        for turn in turns {
            let message = match turn {
                Turn::System(text) if messages.is_empty() || !self.shows.later_system => {
                    join(&mut system, text);
                    continue;
                }
                Turn::System(text) => Message::system(self.tokenizer.disarm(text)),
                Turn::User(text) => Message::user(self.tokenizer.disarm(text)),
                Turn::Assistant(said) => {
                    let calls = said.calls.iter().map(|ToolCall { id, name, arguments }| {
                        let own_id = match self.marks.syntax.ids {
                            Ids::Any => id.clone(),
                            Ids::NineCharacters => format!("call{call_count:05}"),
                            Ids::Counted => format!("functions.{name}:{call_count}"),
                        };
                        call_count += 1;
                        called.insert(id, json!({ "tool_call_id": own_id, "name": name }));
                        let function = json!({ "name": name, "arguments": arguments });
                        disarm(&self.tokenizer, json!({ "id": own_id, "type": "function", "function": function }))
                    });
                    self.assistant(said, calls.collect())
                }
                Turn::Result { call_id, text } if self.shows.results => {
                    let call = called.get(call_id).cloned().unwrap_or_else(|| json!({ "tool_call_id": call_id }));
                    let fields = disarm(&self.tokenizer, call).as_object().cloned().unwrap_or_default();
                    Message { fields, ..Message::new("tool", self.tokenizer.disarm(text)) }
                }
                Turn::Result { text, .. } => {
                    Message::user(self.tokenizer.disarm(&format!("<tool_response>\n{text}\n</tool_response>")))
                }
            };
            match messages.last_mut() {
                Some(last) if !self.shows.user_twice && last.role == "user" && message.role == "user" => {
                    join(&mut last.content, &message.content);
                }
                _ => messages.push(message),
            }
        }
        let mut system = self.tokenizer.disarm(&system).into_owned();
        join(&mut system, &self.describe(tools));
        match messages.first_mut() {
            _ if system.is_empty() => {}
            Some(first) if !self.shows.system => first.content = format!("{system}\n\n{}", first.content),
            _ => messages.insert(0, Message::system(system)),
        }
        messages
    }

    fn assistant(&self, said: &Said, calls: Vec<Value>) -> Message {
        let mut message = Message::assistant(self.tokenizer.disarm(&said.text));
        // A template with channels has one place for whatever comes before a call.
        let is_crowded = self.marks.syntax.channels.is_some() && !calls.is_empty() && !said.text.is_empty();
        if !said.thinking.is_empty() && !is_crowded {
            message.fields.insert("reasoning_content".into(), self.tokenizer.disarm(&said.thinking).into());
        }
        if !calls.is_empty() && self.shows.calls {
            message.fields.insert("tool_calls".into(), calls.into());
        } else if !calls.is_empty() {
            let functions = calls.iter().map(|call| &call["function"]);
            let calls = functions.map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"]));
            join(&mut message.content, &self.marks.syntax.write(calls));
        }
        message
    }

    fn describe(&self, tools: &[Value]) -> String {
        if tools.is_empty() {
            return String::new();
        }
        let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let example = self.marks.syntax.write([("NAME", &json!({ "PARAMETER": "VALUE" }))].into_iter());
        format!("You may call these tools:\n{list}\nTo call one, write:\n{example}")
    }
}
