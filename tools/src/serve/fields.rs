//! The fields that the protocols have in common. Every protocol takes them all, and passes over unknown ones.

use std::{
    collections::HashMap,
    time::{SystemTime, UNIX_EPOCH},
};

use offload::{
    Request,
    text::{Conversation, Said, Sampling, Tool, ToolCall, ToolChoice, Turn},
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Failure,
    exchange::{Ask, Input},
};

/// A system block that starts with this differs in every request, and would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of them")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

/// How to generate.
#[derive(Deserialize)]
pub struct Settings {
    stream: Option<bool>,
    pub max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    max_output_tokens: Option<usize>,
    temperature: Option<f32>,
    /// Clients write "off" as 0 or as -1.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    #[serde(alias = "repetition_penalty")]
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<HashMap<String, f32>>,
    seed: Option<i64>,
    #[serde(alias = "stop_sequences")]
    stop: Option<Strings>,
    ignore_eos: Option<bool>,
    n: Option<usize>,
    logprobs: Option<Value>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

fn within(name: &str, limit: f32, value: f32) -> Result<f32, Failure> {
    let wrong = || Failure::invalid(format!("{name} must be from -{limit} to {limit}, not {value}"));
    Some(value).filter(|value| value.abs() <= limit).ok_or_else(wrong)
}

impl Settings {
    pub fn ask(self, input: Input) -> Result<Ask, Failure> {
        if self.n.is_some_and(|count| count != 1) {
            return Err(Failure::invalid("n must be 1; send a request for each answer"));
        }
        if self.logprobs.is_some_and(|wanted| wanted != false) {
            return Err(Failure::invalid("logprobs are not supported"));
        }
        let biases = self.logit_bias.into_iter().flatten().map(|(token, bias)| {
            let token = token.parse().map_err(|_| Failure::invalid("the keys of logit_bias must be token ids"))?;
            Ok((token, within("a logit_bias", 100.0, bias)?))
        });
        let Settings { temperature, top_p, min_p, repeat_penalty, .. } = self;
        let (top_k, seed) = (self.top_k.map(|count| count.try_into().unwrap_or(0)), self.seed.map(i64::cast_unsigned));
        let request = Request {
            max_tokens: self.max_completion_tokens.or(self.max_output_tokens).or(self.max_tokens),
            sampling: Sampling { temperature, top_k, top_p, min_p, repeat_penalty, seed },
            presence_penalty: within("presence_penalty", 2.0, self.presence_penalty.unwrap_or(0.0))?,
            frequency_penalty: within("frequency_penalty", 2.0, self.frequency_penalty.unwrap_or(0.0))?,
            logit_bias: biases.collect::<Result<_, Failure>>()?,
            stop: match self.stop {
                Some(Strings::One(stop)) => vec![stop],
                Some(Strings::Many(stops)) => stops,
                None => Vec::new(),
            },
            ignore_eos: self.ignore_eos.unwrap_or(false),
        };
        Ok(Ask { input, request, streams: self.stream.unwrap_or(false) })
    }
}

/// The string that `object` must have at `key`.
pub fn string(object: &Value, key: &str) -> Result<String, Failure> {
    object[key].as_str().map(str::to_owned).ok_or_else(|| Failure::invalid(format!("`{key}` is missing, or no string")))
}

/// The text of a string or of a list of content blocks. Whatever is not text leaves a note.
pub fn text(content: &Value) -> Result<String, Failure> {
    let block = |block: &Value| match &*string(block, "type")? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => string(block, "text"),
        "refusal" => string(block, "refusal"),
        "image" | "image_url" | "input_image" => Ok("[An image was left out: this model reads only text.]".into()),
        "document" if block["source"]["type"] == "text" => string(&block["source"], "data"),
        _ => Ok("[An attachment was left out: this model reads only text.]".into()),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(blocks) => Ok(blocks.iter().map(block).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err(Failure::invalid("content must be a string or a list of blocks")),
    }
}

/// Instructions, unless there are none.
pub fn system(content: &Value) -> Result<Option<Turn>, Failure> {
    let mut content = content.clone();
    if let Some(blocks) = content.as_array_mut() {
        blocks.retain(|block| !block["text"].as_str().is_some_and(|text| text.starts_with(BILLING_HEADER)));
    }
    let text = text(&content)?;
    let text = text.strip_prefix(BILLING_HEADER).map_or(&*text, |rest| rest.split_once('\n').unwrap_or_default().1);
    Ok((!text.is_empty()).then(|| Turn::System(text.to_owned())))
}

/// Adds a message that has only a role and content.
pub fn push_message(turns: &mut Vec<Turn>, message: &Value) -> Result<(), Failure> {
    let content = &message["content"];
    match &*string(message, "role")? {
        "system" | "developer" => turns.extend(system(content)?),
        "user" => turns.push(Turn::User(text(content)?)),
        "assistant" => said(turns).text.push_str(&text(content)?),
        other => return Err(Failure::invalid(format!("`{other}` is not a role"))),
    }
    Ok(())
}

/// The model's turn at the end, which is begun if need be. Protocols send its parts one by one.
pub fn said(turns: &mut Vec<Turn>) -> &mut Said {
    if !matches!(turns.last(), Some(Turn::Assistant(_))) {
        turns.push(Turn::Assistant(Said::default()));
    }
    let Some(Turn::Assistant(said)) = turns.last_mut() else { unreachable!("it has just been pushed") };
    said
}

/// Arguments as an object. Those that were cut short count as none, so that the conversation can go on.
pub fn arguments(arguments: &Value) -> Map<String, Value> {
    let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
    parsed.or_else(|| arguments.as_object().cloned()).unwrap_or_default()
}

/// An earlier call, which `function` names.
pub fn call(id: String, function: &Value) -> Result<ToolCall, Failure> {
    let given = function.get("arguments").unwrap_or(&function["input"]);
    Ok(ToolCall { id, name: string(function, "name")?, arguments: arguments(given) })
}

/// What may be called.
#[derive(Deserialize)]
pub struct Tools {
    pub tools: Option<Vec<Value>>,
    #[serde(default)]
    pub tool_choice: Value,
    pub parallel_tool_calls: Option<bool>,
}

/// Tools of other types run on the provider's side, and are passed over.
fn tool(tool: &Value) -> Option<Result<Tool, Failure>> {
    let is_function = tool["type"].is_null() || tool["type"] == "function" || tool.get("input_schema").is_some();
    let function = Some(tool.get("function").unwrap_or(tool)).filter(|_| is_function)?;
    let mut parameters = match function.get("input_schema").unwrap_or(&function["parameters"]) {
        Value::Object(schema) => schema.clone(),
        Value::Null => Map::new(),
        _ => return Some(Err(Failure::invalid("a tool's parameters must be a JSON schema"))),
    };
    // Templates count on both.
    parameters.entry("type").or_insert("object".into());
    parameters.entry("properties").or_insert(json!({}));
    let description = function["description"].as_str().unwrap_or_default().to_owned();
    Some(string(function, "name").map(|name| Tool { name, description, parameters: parameters.into() }))
}

/// The schema that a `response_format` or its like asks for.
fn schema(format: &Value) -> Result<Option<Value>, Failure> {
    match (format["type"].as_str(), &format.get("json_schema").unwrap_or(format)["schema"]) {
        _ if format.is_null() => Ok(None),
        (Some("text"), _) => Ok(None),
        (Some("json_object"), Value::Null) => Ok(Some(json!({ "type": "object" }))),
        (Some("json_object" | "json_schema"), schema @ Value::Object(_)) => Ok(Some(schema.clone())),
        _ => Err(Failure::invalid("a format must be `text`, `json_object`, or `json_schema` with a schema")),
    }
}

impl Tools {
    /// The conversation of these turns and tools. `effort` is how much the model should think.
    pub fn conversation(
        &self,
        turns: Vec<Turn>,
        settings: &mut Settings,
        format: &Value,
        effort: &Value,
    ) -> Result<Conversation, Failure> {
        if turns.is_empty() {
            return Err(Failure::invalid("there must be at least one message"));
        }
        let choice = &self.tool_choice;
        let tool_choice = match choice.as_str().or(choice["type"].as_str()) {
            _ if choice.is_null() => ToolChoice::Auto,
            Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required" | "any") => ToolChoice::Required,
            Some("function" | "tool") => ToolChoice::Named(string(choice.get("function").unwrap_or(choice), "name")?),
            _ => return Err(Failure::invalid("tool_choice must be auto, none, required, or one function")),
        };
        let mut conversation = Conversation {
            tools: self.tools.iter().flatten().filter_map(tool).collect::<Result<_, _>>()?,
            has_one_call: self.parallel_tool_calls == Some(false) || choice["disable_parallel_tool_use"] == true,
            schema: schema(format)?,
            variables: settings.chat_template_kwargs.take().unwrap_or_default(),
            opening: String::new(),
            loaded_tools: Vec::new(),
            turns,
            tool_choice,
        };
        if let Some(effort) = effort.as_str() {
            conversation.set_thinking(effort != "none");
            conversation.variables.entry("reasoning_effort").or_insert(effort.replace("none", "low").into());
        }
        Ok(conversation)
    }
}
