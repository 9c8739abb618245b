//! The tools of a request. The model sees each as a function with one flat name, and its calls are mapped back.

use std::collections::{HashMap, HashSet};

use offload::text::{Conversation, Tool, ToolChoice};
use serde_json::{Value, json};

use super::{Field, RequestBody, custom_input};
use crate::server::Failure;

/// The name of the tool with which the model asks its client for more tools.
pub const SEARCH_TOOL: &str = "tool_search";
/// A tool of a few bytes takes a thousand once it is read.
const MOST_TOOLS: usize = 10_000;

/// How a client takes a tool's calls.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ToolKind {
    #[default]
    Function,
    /// It takes plain text.
    Custom,
    /// See [`SEARCH_TOOL`].
    Search,
}

/// A tool's kind and name as its client knows them.
#[derive(Clone, Default)]
pub struct ClientTool {
    pub kind: ToolKind,
    pub namespace: Option<String>,
    pub name: String,
}

/// Maps the tool names that the model sees back to the client's.
#[derive(Default)]
pub struct ClientTools(HashMap<String, ClientTool>);

impl ClientTools {
    /// A name that the model made up is passed on, for the client to answer.
    pub fn resolve(&self, name: &str) -> ClientTool {
        self.0.get(name).cloned().unwrap_or_else(|| ClientTool { name: name.to_owned(), ..ClientTool::default() })
    }
}

/// The tools that have been read from a request so far.
pub struct ToolSet {
    /// The types of tool that the protocol has beside functions.
    types: &'static [&'static str],
    /// Those that the template lists.
    listed: Vec<Tool>,
    /// Those that the result of a search describes.
    loaded: Vec<Tool>,
    count: usize,
    client_tools: ClientTools,
    /// The model's name for each namespace and name.
    names: HashMap<(Option<String>, String), String>,
}

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        // It is where tools are that have no namespace.
        None | Some("functions") => name.to_owned(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

/// Chat completions put a tool's fields under its type, and the other protocols beside it.
fn definition<'a>(tool: &Field<'a>) -> Field<'a> {
    tool.get("function").or(tool.get("custom")).or(tool.clone())
}

fn parameters(definition: &Field<'_>) -> Result<Value, Failure> {
    let schema = definition.get("parameters").or(definition.get("input_schema"));
    let mut parameters = schema.object()?.cloned().unwrap_or_default();
    // Templates count on both.
    parameters.entry("type").or_insert("object".into());
    parameters.entry("properties").or_insert(json!({}));
    Ok(parameters.into())
}

fn description(definition: &Field<'_>, preface: Option<&str>) -> Result<String, Failure> {
    let own = definition.get("description").string()?;
    let mut paragraphs = Vec::from_iter(preface.into_iter().chain(own).map(str::to_owned));
    let format = definition.get("format");
    let grammar = format.get("grammar").or(format.clone());
    if let Some(rules) = grammar.get("definition").string()? {
        let syntax = grammar.get("syntax").required_string()?;
        paragraphs.push(format!("The input must match this {syntax} grammar:\n{rules}"));
        format.leave_out("shown to the model, but not enforced");
    }
    let examples = definition.get("input_examples");
    paragraphs.extend(examples.is_given().then(|| format!("Examples: {}", examples.value)));
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    Ok(paragraphs.join("\n\n"))
}

impl ToolSet {
    pub fn new(types: &'static [&'static str]) -> Self {
        ToolSet {
            types,
            listed: Vec::new(),
            loaded: Vec::new(),
            count: 0,
            client_tools: ClientTools::default(),
            names: HashMap::new(),
        }
    }

    /// Adds tools for the template to list.
    pub fn list(&mut self, tools: &Field<'_>) -> Result<(), Failure> {
        let tools = self.read_all(tools)?;
        self.listed.extend(tools);
        Ok(())
    }

    /// Adds the tools that a search found, and describes them. Listing them would change the start of the prompt.
    pub fn load(&mut self, tools: &Field<'_>) -> Result<String, Failure> {
        let tools = self.read_all(tools)?;
        let mut text = String::from(if tools.is_empty() { "No tools were found." } else { "You may now call:" });
        for Tool { name, description, parameters } in &tools {
            text += &format!("\n{}", json!({ "name": name, "description": description, "parameters": parameters }));
        }
        self.loaded.extend(tools);
        Ok(text)
    }

    fn read_all(&mut self, list: &Field<'_>) -> Result<Vec<Tool>, Failure> {
        let mut tools = Vec::new();
        for tool in list.items()? {
            if tool.kind() == "namespace" && self.types.contains(&"namespace") {
                let namespace = tool.get("name").name()?;
                // It may be long, so only the first tool has it.
                let mut preface = tool.get("description").string()?;
                for member in tool.get("tools").items()? {
                    tools.extend(self.read(&member, Some(namespace), preface.take())?);
                }
            } else {
                tools.extend(self.read(&tool, None, None)?);
            }
        }
        Ok(tools)
    }

    fn kind_of(&self, tool: &Field<'_>) -> Result<Option<ToolKind>, Failure> {
        Ok(match tool.get("type").string()? {
            None | Some("function") => Some(ToolKind::Function),
            // Anthropic's word for a function is `custom`.
            Some(_) if tool.get("input_schema").is_given() => Some(ToolKind::Function),
            Some(kind) if !self.types.contains(&kind) => None,
            Some("custom") => Some(ToolKind::Custom),
            Some(SEARCH_TOOL) if tool.value["execution"] == "client" => Some(ToolKind::Search),
            Some(_) => None,
        })
    }

    fn read(
        &mut self,
        tool: &Field<'_>,
        namespace: Option<&str>,
        preface: Option<&str>,
    ) -> Result<Option<Tool>, Failure> {
        // Agents offer web search in every request, so a refusal would shut them out.
        let Some(kind) = self.kind_of(tool)? else {
            tool.leave_out("a built-in tool");
            return Ok(None);
        };
        self.count += 1;
        if self.count > MOST_TOOLS {
            return Err(tool.wrong(&format!("is past the limit of {MOST_TOOLS} tools")));
        }
        let definition = definition(tool);
        let name = if kind == ToolKind::Search { SEARCH_TOOL } else { definition.get("name").name()? };
        let strict = definition.get("strict");
        if strict.boolean()? == Some(true) {
            strict.leave_out("enforced only where a call is required");
        }
        Ok(Some(Tool {
            name: self.register(ClientTool { kind, namespace: namespace.map(str::to_owned), name: name.to_owned() }),
            description: description(&definition, preface)?,
            parameters: if kind == ToolKind::Custom { custom_input::parameters() } else { parameters(&definition)? },
        }))
    }

    /// Gives a tool a name that no other has.
    fn register(&mut self, client_tool: ClientTool) -> String {
        let name = self.names.entry((client_tool.namespace.clone(), client_tool.name.clone())).or_insert_with(|| {
            let mut name = flat_name(client_tool.namespace.as_deref(), &client_tool.name);
            while self.client_tools.0.contains_key(&name) {
                name += &format!("_{}", self.client_tools.0.len());
            }
            name
        });
        self.client_tools.0.insert(name.clone(), client_tool);
        name.clone()
    }

    /// The model's name for the tool that a call or a choice names.
    pub fn name_of(&self, naming: &Field<'_>) -> Result<String, Failure> {
        let namespace = naming.get("namespace").string()?.filter(|namespace| !namespace.is_empty());
        let name = naming.get("name").required_string()?;
        let known = self.names.get(&(namespace.map(str::to_owned), name.to_owned()));
        Ok(known.cloned().unwrap_or_else(|| flat_name(namespace, name)))
    }

    /// Keeps only the tools that `allowed` names.
    fn restrict(&mut self, allowed: &Field<'_>) -> Result<(), Failure> {
        let (mut names, mut namespaces) = (HashSet::new(), HashSet::new());
        for tool in allowed.items()? {
            match tool.kind() {
                "function" | "custom" => names.insert(self.name_of(&definition(&tool))?),
                "namespace" => namespaces.insert(tool.get("name").required_string()?),
                other => names.insert(other.to_owned()),
            };
        }
        let is_allowed = |tool: &Tool| {
            let namespace = self.client_tools.resolve(&tool.name).namespace;
            names.contains(&tool.name) || namespace.is_some_and(|namespace| namespaces.contains(&*namespace))
        };
        self.listed.retain(is_allowed);
        self.loaded.retain(is_allowed);
        Ok(())
    }

    fn choose(&mut self, choice: &Field<'_>) -> Result<ToolChoice, Failure> {
        let mut mode = choice.value.as_str().unwrap_or(choice.kind());
        if mode == "allowed_tools" {
            let allowed = choice.get("allowed_tools").or(choice.clone());
            self.restrict(&allowed.get("tools"))?;
            mode = allowed.get("mode").string()?.unwrap_or("auto");
        }
        match mode {
            _ if !choice.is_given() => Ok(ToolChoice::Auto),
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "required" | "any" => Ok(ToolChoice::Required),
            "function" | "custom" | "tool" => Ok(ToolChoice::Named(self.name_of(&definition(choice))?)),
            _ => Err(choice.wrong("must be auto, none, required, allowed_tools, or one of the tools")),
        }
    }

    /// A conversation with no turns yet, that has the tools and what `body` says of calling them.
    pub fn into_conversation(mut self, body: &RequestBody) -> Result<(Conversation, ClientTools), Failure> {
        let choice = body.get("tool_choice");
        let tool_choice = self.choose(&choice)?;
        let is_parallel = body.get("parallel_tool_calls").boolean()? != Some(false);
        let has_one_call = !is_parallel || choice.get("disable_parallel_tool_use").boolean()? == Some(true);
        let ToolSet { listed: tools, loaded: loaded_tools, client_tools, .. } = self;
        Ok((Conversation { tools, loaded_tools, tool_choice, has_one_call, ..Conversation::default() }, client_tools))
    }
}
