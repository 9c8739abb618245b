//! The table of each family's syntax for thinking and tool calls. The parser, the grammars and the history all read it.

use serde_json::{Value, json};

use super::bare_keys;
use crate::text::{ToolCall, chat::spaced};

/// A family's syntax for tool calls. They are written as `section[0]`, then each call's `open`, body and `close` with
/// `separator` between, then `section[1]`.
#[derive(Debug)]
pub(in crate::text) struct CallSyntax {
    /// A template uses this syntax if all of these are in its source, or in its rendering of the argument `key`:
    /// `value`.
    signs: &'static [&'static str],
    /// What may start a call, in the model's output.
    pub triggers: &'static [&'static str],
    pub section: [&'static str; 2],
    pub open: &'static str,
    pub body: CallBody,
    pub close: &'static str,
    pub separator: &'static str,
    /// Framing that is no part of the answer.
    pub ignored: &'static [&'static str],
    /// For a reply of several messages: what starts each of them, and what then starts the answer.
    pub channels: Option<[&'static str; 2]>,
    /// The white space that the model writes before it opens its thinking.
    pub before_thinking: &'static str,
    /// Whether thinking may begin anywhere. Otherwise a model that spells its mark later on is writing about it.
    pub thinks_anywhere: bool,
    /// What starts a result. The model writes it after its last call.
    pub result: Option<&'static str>,
    /// What ends any turn and what starts the model's, where a template may leave a prompt between the two.
    pub turns: Option<[&'static str; 2]>,
    pub ids: CallIds,
}

/// How a tool call's name and arguments are written.
#[derive(Clone, Copy, Debug)]
pub(in crate::text) enum CallBody {
    /// `{"name": NAME, KEY: ARGUMENTS}`.
    Object { key: &'static str },
    /// The name between two strings, then the arguments in JSON.
    Named([&'static str; 2]),
    /// The name between two strings, then tags for each argument.
    Tagged([&'static str; 2], ArgumentTags),
    /// The name after a string, then the arguments in the notation of [`bare_keys`].
    BareKeys(&'static str),
}

/// The XML-like tags around each argument of a call. A string is written as it is, and any other value in JSON.
#[derive(Clone, Copy, Debug)]
pub(in crate::text) struct ArgumentTags {
    pub key: [&'static str; 2],
    /// What stands between the key's tags and the value's: for a string, and for any other value.
    pub kinds: Option<[&'static str; 2]>,
    pub value: [&'static str; 2],
    pub end: &'static str,
}

impl ArgumentTags {
    /// All that stands between a key and its value.
    pub fn after_key(&self, is_string: bool) -> String {
        let [string, other] = self.kinds.unwrap_or_default();
        [self.key[1], if is_string { string } else { other }, self.value[0]].concat()
    }

    fn argument(&self, key: &str, value: &Value) -> String {
        [self.key[0], key, &self.after_key(value.is_string()), &Self::text_of(value), self.value[1]].concat()
    }

    pub fn text_of(value: &Value) -> String {
        value.as_str().map_or_else(|| spaced(value), str::to_owned)
    }
}

/// The form of tool call ids that a template requires.
#[derive(Clone, Copy, Debug)]
pub(in crate::text) enum CallIds {
    Any,
    NineCharacters,
    /// `functions.NAME:COUNT`.
    Counted,
}

const PLAIN: CallSyntax = CallSyntax {
    signs: &[],
    triggers: &[],
    section: ["", ""],
    open: "",
    body: CallBody::Object { key: "arguments" },
    close: "",
    separator: "",
    ignored: &[],
    channels: None,
    before_thinking: "",
    thinks_anywhere: false,
    result: None,
    turns: None,
    ids: CallIds::Any,
};
const HERMES: CallSyntax =
    CallSyntax { triggers: &["<tool_call>"], open: "<tool_call>\n", close: "\n</tool_call>", separator: "\n", ..PLAIN };
const DEEPSEEK: CallSyntax = CallSyntax {
    signs: &["<｜tool▁sep｜>"],
    triggers: &["<｜tool▁call▁begin｜>"],
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    open: "<｜tool▁call▁begin｜>",
    body: CallBody::Named(["", "<｜tool▁sep｜>"]),
    close: "<｜tool▁call▁end｜>",
    ignored: &["<｜tool▁calls▁begin｜>"],
    ..PLAIN
};
const GLM: CallSyntax = CallSyntax {
    signs: &["<arg_key>"],
    open: "<tool_call>",
    body: CallBody::Tagged(
        ["", "\n"],
        ArgumentTags {
            key: ["<arg_key>", "</arg_key>\n"],
            kinds: None,
            value: ["<arg_value>", "</arg_value>\n"],
            end: "</tool_call>",
        },
    ),
    close: "",
    ..HERMES
};
const QWEN_TAGS: ArgumentTags =
    ArgumentTags { key: ["<parameter=", ""], kinds: None, value: [">\n", "\n</parameter>\n"], end: "</function>" };
const QWEN: CallSyntax = CallSyntax {
    signs: &["<function=", "<parameter="],
    triggers: &["<tool_call>", "<function="],
    body: CallBody::Tagged(["<function=", ">\n"], QWEN_TAGS),
    ..HERMES
};
/// The token inside each of DSML's tags.
pub(super) const DSML_TOKEN: &str = "｜DSML｜";
const DSML: CallSyntax = CallSyntax {
    signs: &[DSML_TOKEN],
    triggers: &["<｜DSML｜tool_calls>"],
    section: ["<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"],
    body: CallBody::Tagged(
        ["<｜DSML｜invoke name=\"", "\">\n"],
        ArgumentTags {
            key: ["<｜DSML｜parameter name=\"", "\" string=\""],
            kinds: Some(["true", "false"]),
            value: ["\">", "</｜DSML｜parameter>\n"],
            end: "</｜DSML｜invoke>\n",
        },
    ),
    ..PLAIN
};
const MISTRAL: CallSyntax = CallSyntax { triggers: &["[TOOL_CALLS]"], ids: CallIds::NineCharacters, ..PLAIN };

/// The first that fits is taken.
static SYNTAXES: [CallSyntax; 19] = [
    // Gemma 4
    CallSyntax {
        signs: &["<|tool_call>call:"],
        triggers: &["<|tool_call>"],
        open: "<|tool_call>",
        body: CallBody::BareKeys("call:"),
        close: bare_keys::CALL_END,
        ignored: &["<|channel>", "<channel|>"],
        thinks_anywhere: true,
        result: Some("<|tool_response>"),
        turns: Some(["<turn|>\n", "<|turn>model\n"]),
        ..PLAIN
    },
    // gpt-oss
    CallSyntax {
        signs: &["<|channel|>"],
        triggers: &[
            "<|channel|>commentary to=functions.",
            "<|channel|>analysis to=functions.",
            "<|start|>assistant to=functions.",
        ],
        open: "<|channel|>commentary to=functions.",
        body: CallBody::Named(["", " <|constrain|>json<|message|>"]),
        ignored: &[
            "<|start|>assistant",
            "<|channel|>final",
            "<|channel|>commentary",
            "<|constrain|>json",
            "<|message|>",
            "<|end|>",
        ],
        channels: Some(["<|start|>assistant", "<|channel|>final<|message|>"]),
        thinks_anywhere: true,
        ..PLAIN
    },
    // Kimi K2
    CallSyntax {
        signs: &["<|tool_call_argument_begin|>"],
        triggers: &["<|tool_call_begin|>"],
        section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        open: "<|tool_call_begin|>",
        body: CallBody::Named(["functions.", ":0<|tool_call_argument_begin|>"]),
        close: "<|tool_call_end|>",
        ignored: &["<|tool_calls_section_begin|>"],
        ids: CallIds::Counted,
        ..PLAIN
    },
    // DeepSeek V3 and R1
    CallSyntax {
        signs: &["<｜tool▁sep｜>", "```json"],
        body: CallBody::Named(["function<｜tool▁sep｜>", "\n```json\n"]),
        close: "\n```<｜tool▁call▁end｜>",
        separator: "\n",
        ..DEEPSEEK
    },
    // DeepSeek V3.1
    DEEPSEEK,
    // DeepSeek V3.2
    CallSyntax {
        signs: &[DSML_TOKEN, "function_calls>"],
        triggers: &["<｜DSML｜function_calls>"],
        section: ["<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"],
        ..DSML
    },
    // DeepSeek V4
    DSML,
    // MiMo V2, to which the line ends around a value are part of it
    CallSyntax {
        signs: &["<function=", "<parameter=key>value</parameter>"],
        body: CallBody::Tagged(["<function=", ">\n"], ArgumentTags { value: [">", "</parameter>\n"], ..QWEN_TAGS }),
        ..QWEN
    },
    // Qwen3.5 and later, Qwen3-Coder, Step 3.5 and Nemotron 3
    QWEN,
    // MiniMax M2
    CallSyntax {
        signs: &["<minimax:tool_call>"],
        triggers: &["<minimax:tool_call>"],
        section: ["<minimax:tool_call>\n", "</minimax:tool_call>"],
        body: CallBody::Tagged(
            ["<invoke name=\"", "\">\n"],
            ArgumentTags {
                key: ["<parameter name=\"", ""],
                kinds: None,
                value: ["\">", "</parameter>\n"],
                end: "</invoke>\n",
            },
        ),
        ..PLAIN
    },
    // Ling 3
    CallSyntax {
        signs: &["<arg_key>", "<|role_end|>"],
        body: CallBody::Tagged(
            ["", "\n"],
            ArgumentTags {
                key: ["<arg_key>", "</arg_key>\n"],
                kinds: None,
                value: ["<arg_value>", "</arg_value>"],
                end: "\n</tool_call>",
            },
        ),
        ..GLM
    },
    // GLM-4.7 and later, and Laguna S
    CallSyntax {
        signs: &["</arg_key><arg_value>"],
        body: CallBody::Tagged(
            ["", ""],
            ArgumentTags {
                key: ["<arg_key>", "</arg_key>"],
                kinds: None,
                value: ["<arg_value>", "</arg_value>"],
                end: "</tool_call>",
            },
        ),
        separator: "",
        ..GLM
    },
    // GLM-4.5 and 4.6, and Laguna XS
    CallSyntax { before_thinking: "\n", ..GLM },
    // LongCat
    CallSyntax {
        signs: &["<longcat_tool_call>"],
        triggers: &["<longcat_tool_call>"],
        open: "<longcat_tool_call>\n",
        close: "\n</longcat_tool_call>",
        ..HERMES
    },
    // Granite 3
    CallSyntax {
        signs: &["<|tool_call|>"],
        triggers: &["<|tool_call|>", "<tool_call>"],
        section: ["<|tool_call|>[", "]"],
        separator: ", ",
        ..PLAIN
    },
    // Mistral, since Small 3.2
    CallSyntax {
        signs: &["[TOOL_CALLS]", "[ARGS]"],
        open: "[TOOL_CALLS]",
        body: CallBody::Named(["", "[ARGS]"]),
        // Without its spelling, an id would run into the name.
        ignored: &["[CALL_ID]"],
        ..MISTRAL
    },
    // Mistral before, and Mixtral
    CallSyntax { signs: &["[TOOL_CALLS]"], section: ["[TOOL_CALLS][", "]"], separator: ", ", ..MISTRAL },
    // Llama 3
    CallSyntax {
        signs: &["<|start_header_id|>", "\"parameters\": "],
        triggers: &["{\"name\":", "{\"type\": \"function\""],
        body: CallBody::Object { key: "parameters" },
        separator: "\n",
        ..PLAIN
    },
    // Qwen2.5, Qwen3, Granite 4, Ling 2, and any model that is told of tools in its system message
    HERMES,
];

/// What opens and closes thinking, after a sign of it in a template.
const THINKING: [(&str, [&str; 2]); 5] = [
    ("<channel|>", ["<|channel>thought", "<channel|>"]),
    ("<|channel|>", ["<|channel|>analysis<|message|>", "<|end|>"]),
    ("longcat_think>", ["<longcat_think>", "</longcat_think>"]),
    ("[THINK]", ["[THINK]", "[/THINK]"]),
    ("think>", ["<think>", "</think>"]),
];

/// The marks of thinking for the model whose template is `source`.
pub(in crate::text) fn thinking_of(source: &str) -> Option<[&'static str; 2]> {
    THINKING.iter().find(|(sign, _)| source.contains(sign)).map(|(_, marks)| *marks)
}

impl CallSyntax {
    /// The syntax of the model whose template is `source`.
    pub fn of(source: &str) -> &'static CallSyntax {
        let fits = |syntax: &&CallSyntax| syntax.signs.iter().all(|sign| source.contains(sign));
        SYNTAXES.iter().find(fits).expect("the last one has no signs")
    }

    /// Every string that it writes or looks for.
    pub fn strings(&self) -> Vec<&'static str> {
        let body = match self.body {
            CallBody::Object { .. } => Vec::new(),
            CallBody::Named(name) => name.to_vec(),
            CallBody::Tagged(name, tags) => [&name[..], &tags.key, &tags.value, &[tags.end]].concat(),
            CallBody::BareKeys(before) => vec![before, bare_keys::QUOTE],
        };
        [self.triggers, &self.section, &[self.open, self.close], self.ignored, self.result.as_slice(), &body].concat()
    }

    /// A call to `name`, but for its arguments: what stands before the name, the name, and what stands on either side
    /// of the arguments.
    pub fn call(&self, name: &str) -> [String; 4] {
        let CallSyntax { open, close, .. } = self;
        match self.body {
            CallBody::Object { key } => {
                [format!("{open}{{\"name\": "), json!(name).to_string(), format!(", \"{key}\": "), format!("}}{close}")]
            }
            CallBody::Named([before, after]) => [[*open, before].concat(), name.into(), after.into(), (*close).into()],
            CallBody::BareKeys(before) => [[*open, before].concat(), name.into(), String::new(), (*close).into()],
            CallBody::Tagged([before, after], tags) => {
                [[*open, before].concat(), name.into(), after.into(), [tags.end, close].concat()]
            }
        }
    }

    /// Calls as the model would write them.
    pub fn write(&self, calls: &[ToolCall]) -> String {
        let calls = calls.iter().map(|ToolCall { name, arguments: fields, .. }| {
            let arguments = match self.body {
                CallBody::Tagged(_, tags) => fields.iter().map(|(key, value)| tags.argument(key, value)).collect(),
                CallBody::BareKeys(_) => bare_keys::written(&json!(fields)),
                CallBody::Object { .. } | CallBody::Named(_) => spaced(&json!(fields)),
            };
            let [opening, name, before, after] = self.call(name);
            [opening, name, before, arguments, after].concat()
        });
        self.section.join(&calls.collect::<Vec<_>>().join(self.separator))
    }
}
