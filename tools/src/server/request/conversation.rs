//! Parses the fields that chat completions, responses and messages share. Each takes the others' names for a field too.

use std::sync::Arc;

use offload::text::{Conversation, Said, ToolChoice};
use serde_json::{Value, json};

use super::{
    ChatHistory, Field, ParsedRequest, PromptInput, RequestBody, ToolSet,
    images::{ImageChecks, RequestImages},
    settings,
};
use crate::server::Failure;

const FORMATS: [&str; 4] = ["response_format", "text.format", "output_config.format", "output_format"];
const THINKING_BUDGETS: [&str; 4] =
    ["thinking.budget_tokens", "reasoning.max_tokens", "reasoning_budget_tokens", "thinking_budget_tokens"];

/// How one of those protocols differs from the others.
pub struct ProtocolRules {
    /// The field that has the turns.
    pub input: &'static str,
    /// The types of tool beside functions.
    pub tool_types: &'static [&'static str],
    /// The default of `continue_final_message`: whether the answer continues a final assistant message.
    pub continues: bool,
    /// Whether the model thinks, unless the request or the server says. With `None`, the effort or the template does.
    pub thinks: Option<bool>,
}

/// `read_turns` adds the turns in the field [`ProtocolRules::input`].
pub fn read(
    body: &RequestBody,
    rules: &ProtocolRules,
    read_turns: impl FnOnce(&mut ChatHistory, &Field<'_>) -> Result<(), Failure>,
) -> Result<ParsedRequest, Failure> {
    let mut history = ChatHistory::new(ToolSet::new(rules.tool_types));
    history.tools.list(&body.get("tools"))?;
    history.system(&body.get("system"))?;
    history.system(&body.get("instructions"))?;
    let input = body.get(rules.input);
    let instructions = history.turns.len();
    read_turns(&mut history, &input)?;
    let opening = opening(body, rules, &mut history)?;
    if history.turns.len() == instructions {
        return Err(input.wrong("must have a message to answer"));
    }
    let required = history.take_required_attachments();
    if let Some(refusal) = required.refusal {
        return Err(refusal);
    }

    let (mut conversation, client_tools) = history.tools.into_conversation(body)?;
    let RequestImages { read, excess } = body.images.take();
    conversation.turns = history.turns;
    for image in read {
        conversation.attach(image);
    }
    conversation.variables = body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default();
    if let Some(said) = opening {
        if !said.thinking.is_empty() {
            input.leave_out("the thinking of the message that is carried on");
        }
        conversation.opening = said.text;
        conversation.set_thinking(false);
    }
    read_thinking(body, rules, &mut conversation)?;

    let (schema, schema_field) = schema(body)?.unzip();
    // A request for plain text has chosen too.
    let has_format = FORMATS.into_iter().any(|path| body.get(path).is_given());
    conversation.schema = schema.or_else(|| body.defaults.conversation.schema.clone().filter(|_| !has_format));
    let must_call = matches!(conversation.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
    let grammar_field = schema_field.filter(|_| !must_call).unwrap_or("tools");
    let mut parsed = ParsedRequest::new(body, vec![PromptInput::Conversation(conversation.into())], rules.input, None)?;
    parsed.request.thinking_budget =
        settings::limit(&body.first(&THINKING_BUDGETS), body.defaults.request.thinking_budget)?;
    let image_checks = ImageChecks { excess, required_markers: required.image_markers };
    Ok(ParsedRequest { client_tools: Arc::new(client_tools), grammar_field, image_checks, ..parsed })
}

/// Adds a list of messages.
pub fn messages(history: &mut ChatHistory, messages: &Field<'_>) -> Result<(), Failure> {
    messages.items()?.try_for_each(|message| history.message(&message))
}

/// Takes out the final assistant message, if the answer is to continue it.
fn opening(body: &RequestBody, rules: &ProtocolRules, history: &mut ChatHistory) -> Result<Option<Said>, Failure> {
    let continues = body.get("continue_final_message");
    let opening = if continues.boolean()?.unwrap_or(rules.continues) { history.pop_opening() } else { None };
    let opens = body.get("add_generation_prompt");
    match (continues.boolean()?, opens.boolean()?) {
        _ if opening.is_some() => Ok(opening),
        (Some(true), _) => Err(continues.wrong("needs a last message of the assistant's, without calls")),
        (_, Some(false)) => Err(opens.wrong("may be false only with `continue_final_message`")),
        _ => Ok(None),
    }
}

fn read_thinking(body: &RequestBody, rules: &ProtocolRules, conversation: &mut Conversation) -> Result<(), Failure> {
    let effort = body.first(&["reasoning_effort", "reasoning.effort", "output_config.effort"]).string()?;
    let effort = effort.filter(|effort| !effort.is_empty());
    let by_type = body.get("thinking.type").string()?.map(|kind| kind != "disabled");
    let by_switch = body.first(&["enable_thinking", "reasoning.enabled", "think"]).boolean()?;
    let by_effort = effort.filter(|_| rules.thinks.is_none()).map(|effort| effort != "none");
    if let Some(thinks) = by_type.or(by_switch).or(by_effort) {
        conversation.set_thinking(thinks);
    }
    if let Some(effort) = effort {
        conversation.variables.entry("reasoning_effort").or_insert(effort.into());
    }
    for (name, value) in &body.defaults.conversation.variables {
        conversation.variables.entry(name).or_insert_with(|| value.clone());
    }
    if let Some(thinks) = rules.thinks {
        conversation.set_thinking(thinks);
    }
    Ok(())
}

/// The schema that the answer must fit, and the field that has it.
fn schema(body: &RequestBody) -> Result<Option<(Value, &'static str)>, Failure> {
    let mut schemas = Vec::new();
    for path in ["json_schema", "guided_json"] {
        let field = body.get(path);
        // Some clients wrap it as `response_format` does.
        let bare = field.get("schema").or(field);
        schemas.extend(bare.object()?.map(|_| (bare.value.clone(), path)));
    }
    for path in FORMATS {
        schemas.extend(schema_of_format(&body.get(path))?.map(|schema| (schema, path)));
    }
    // An empty one stands for any object, as in llama-server. That adds nothing to another.
    let (any, specific): (Vec<_>, Vec<_>) = schemas.into_iter().partition(|(schema, _)| *schema == json!({}));
    let mut specific = specific.into_iter();
    let Some((schema, path)) = specific.next() else {
        return Ok(any.first().map(|&(_, path)| (json!({ "type": "object" }), path)));
    };
    match specific.find(|(other, _)| *other != schema) {
        Some((_, other)) => Err(Failure::of_field(other, &format!("and `{path}` ask for different schemas"))),
        None => Ok(Some((schema, path))),
    }
}

fn schema_of_format(format: &Field<'_>) -> Result<Option<Value>, Failure> {
    if format.object()?.is_none_or(|fields| fields.is_empty()) {
        return Ok(None);
    }
    let schema = format.get("json_schema").or(format.clone()).get("schema");
    match (format.kind(), schema.object()?) {
        ("text", _) => Ok(None),
        ("json_object" | "json_schema", Some(_)) => Ok(Some(schema.value.clone())),
        ("json_object", None) => Ok(Some(json!({}))),
        ("json_schema", None) => Err(schema.wrong("is missing")),
        _ => Err(format.get("type").wrong("must be text, json_object or json_schema")),
    }
}
