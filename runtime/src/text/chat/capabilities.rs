//! Detects what a chat template supports, by rendering small conversations and looking for their texts.

use serde_json::{Map, json};

use super::{Conversation, Said, Tool, ToolCall, Turn};

/// A marker text that no template writes by itself.
pub(super) const PROBE: &str = "probe7c1f";
/// A template that goes through a schema may take a parameter with one of these names for the keyword.
pub(super) const SCHEMA_KEYWORDS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

/// The parts of a conversation that a chat template can render.
#[derive(Clone, Copy, Default)]
pub(super) struct Capabilities {
    /// A system message at the start.
    pub system: bool,
    /// The same, when the last message is not the user's.
    pub system_without_question: bool,
    /// System messages further on, in their places.
    pub later_system: bool,
    /// A conversation that the user does not begin.
    pub any_start: bool,
    /// Questions and answers that do not take turns, and empty answers.
    pub any_order: bool,
    pub tools: bool,
    /// Parameters that are named like one of [`SCHEMA_KEYWORDS`].
    pub keyword_parameters: bool,
    pub calls: bool,
    /// Several calls in one message.
    pub several_calls: bool,
    /// The text of a message with calls.
    pub text_with_calls: bool,
    /// The same, once an answer has followed.
    pub text_with_past_calls: bool,
    pub results: bool,
    /// Results that answer no call.
    pub lone_results: bool,
    pub needs: TemplateNeeds,
}

/// The inputs that a chat template requires, or requires in a special form.
#[derive(Clone, Copy, Default)]
pub(super) struct TemplateNeeds {
    /// A list of tools even if it is empty, and the date.
    pub variables: bool,
    /// Thinking in each of the model's messages, even if it is empty.
    pub thinking: bool,
    /// Thinking at the start of a message's text, between these marks.
    pub thinking_in_text: Option<[&'static str; 2]>,
    /// Arguments as JSON text, and not as objects.
    pub json_arguments: bool,
}

/// A test conversation whose texts are all different.
#[derive(Default)]
struct ProbeConversation {
    turns: Vec<Turn>,
    texts: Vec<String>,
}

impl ProbeConversation {
    /// `roles` has a letter for each turn: `s`ystem, `u`ser, `a`nswer, `e`mpty answer, `c`all and `r`esult. Calls join
    /// the answer or the call before them.
    fn new(roles: &str) -> Self {
        let mut sample = ProbeConversation::default();
        let (mut calls, mut results) = (0.., 0..);
        for (index, role) in roles.chars().enumerate() {
            let text = format!("{PROBE}n{index}n");
            if role != 'e' {
                sample.texts.push(text.clone());
            }
            sample.turns.push(match role {
                's' => Turn::System(text),
                'u' => Turn::User(text),
                'a' => Turn::Assistant(Said { text, ..Said::default() }),
                'e' => Turn::Assistant(Said::default()),
                'c' => {
                    let arguments = Map::from_iter([("key".into(), text.into())]);
                    let call = ToolCall { id: next_id(&mut calls), name: "tool".into(), arguments };
                    Turn::Assistant(Said { calls: vec![call], ..Said::default() })
                }
                _ => Turn::Result { call_id: next_id(&mut results), text },
            });
        }
        sample
    }
}

fn tool_with(parameter: &str) -> Tool {
    let schema = json!({ "type": "string", "description": format!("{PROBE}parameter") });
    let parameters = json!({ "type": "object", "properties": { parameter: schema }, "required": [parameter] });
    Tool { name: "tool".into(), description: format!("{PROBE}tool"), parameters }
}

fn next_id(numbers: &mut impl Iterator<Item = usize>) -> String {
    format!("id{}", numbers.next().unwrap_or_default())
}

/// Renders a conversation as if the template had some abilities. It gives `None` if the template fails.
pub(super) type Render<'a> = &'a dyn Fn(&Conversation, &Capabilities) -> Option<String>;

/// Renders test conversations to detect a template's capabilities, one after another.
struct Prober<'a> {
    render: Render<'a>,
    /// What has been found so far. The rest is assumed, so that it reaches the template as it is.
    can: Capabilities,
    tools: Vec<Tool>,
}

impl Prober<'_> {
    /// The prompt, and where the texts are in it, if it has them all and the tools too.
    fn prompt(&self, roles: &str) -> Option<(String, Vec<usize>)> {
        let ProbeConversation { turns, texts } = ProbeConversation::new(roles);
        let conversation = Conversation { turns, tools: self.tools.clone(), ..Conversation::default() };
        let prompt = (self.render)(&conversation, &self.can)?;
        let places = texts.iter().map(|text| prompt.find(text)).collect::<Option<_>>()?;
        self.tools.iter().all(|tool| prompt.contains(&tool.description)).then_some((prompt, places))
    }

    fn shows(&self, samples: &[&str]) -> bool {
        samples.iter().all(|roles| self.prompt(roles).is_some())
    }

    fn shows_in_order(&self, samples: &[&str]) -> bool {
        samples.iter().all(|roles| self.prompt(roles).is_some_and(|(_, places)| places.is_sorted()))
    }

    /// Whether the prompt for `later` is that for `earlier`, up to the latter's last text.
    fn keeps_prefix(&self, earlier: &str, later: &str) -> bool {
        let Some(((earlier, places), (later, _))) = self.prompt(earlier).zip(self.prompt(later)) else { return false };
        places.last().is_some_and(|&last| later.starts_with(&earlier[..last]))
    }

    fn shows_parameter(&self) -> bool {
        self.prompt("u").is_some_and(|(prompt, _)| prompt.contains(&format!("{PROBE}parameter")))
    }

    fn find_tools(&mut self) {
        self.tools = vec![tool_with(SCHEMA_KEYWORDS[0])];
        let shows_keyword = self.shows_parameter();
        self.tools = vec![tool_with("key")];
        self.can.keyword_parameters = shows_keyword || !self.shows_parameter();
        self.can.tools = self.shows(&["u", "ua"]);
        if !self.can.tools {
            self.tools.clear();
        }
    }

    /// Takes the first way of giving calls and results in which both are shown.
    fn find_calls(&mut self) {
        // A template that prints an object, where it expects JSON text, writes it as Python does.
        let as_python = format!("{{'key': '{PROBE}");
        for (calls, json_arguments, results) in [
            (true, false, true),
            (true, true, true),
            (false, false, true),
            (true, false, false),
            (true, true, false),
            (false, false, false),
        ] {
            (self.can.calls, self.can.needs.json_arguments, self.can.results) = (calls, json_arguments, results);
            if self.prompt("ucrcr").is_some_and(|(prompt, _)| !prompt.contains(&as_python)) {
                break;
            }
        }
    }
}

impl Capabilities {
    pub fn probe(render: Render<'_>) -> Capabilities {
        let assumed = Capabilities {
            system: true,
            system_without_question: true,
            later_system: true,
            any_start: true,
            any_order: true,
            tools: true,
            keyword_parameters: true,
            calls: true,
            several_calls: true,
            text_with_calls: true,
            text_with_past_calls: true,
            results: true,
            lone_results: true,
            needs: TemplateNeeds::default(),
        };
        let mut prober = Prober { render, can: assumed, tools: Vec::new() };
        prober.can.needs.variables = !prober.shows(&["u"]);
        prober.can.needs.thinking = !prober.shows(&["uau"]);
        prober.can.system = prober.shows(&["su"]);
        prober.find_tools();
        prober.find_calls();
        prober.can.any_order = prober.shows(&["uu", "uaau", "ueu", "ucru"]);
        prober.can.several_calls = prober.shows(&["uccrr"]);
        prober.can.text_with_calls = prober.shows(&["uacr"]);
        prober.can.text_with_past_calls = prober.shows(&["uacrau"]);
        prober.can.lone_results = prober.can.results && prober.shows(&["ur", "uarau"]);
        prober.can.any_start = prober.shows(&["s", "au", "cr"]);
        prober.can.system_without_question = prober.shows(&["sua", "sucr"]);
        // Some templates have instructions of their own, which they drop if there is a system message anywhere.
        prober.can.later_system =
            prober.shows_in_order(&["suasu", "suaus", "sucrscr"]) && prober.keeps_prefix("u", "uasu");
        prober.can
    }

    /// The capabilities to try in turn. A template may still fail on some schema or argument, which it then gets as
    /// text.
    pub fn with_fallbacks(self) -> [Capabilities; 3] {
        let Capabilities { system, system_without_question, needs, .. } = self;
        let plain =
            Capabilities { system, system_without_question, needs, several_calls: true, ..Capabilities::default() };
        [self, Capabilities { tools: false, ..self }, plain]
    }
}
