//! Tests how thinking and tool calls are parsed from a reply, and how a grammar enforces them.
//!
//! The replies are written as each family's published chat template writes such a turn.

use offload::{
    FinishReason, Generator, Request,
    text::{Conversation, Part, PartKind, Sampling, Tool, ToolChoice, Turn},
};
use serde_json::{Value, json};

use crate::support::test_model::{THINKING_TEMPLATE, TestModel, answer};

pub const PLAIN: &str = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}";

/// A reply in one model family's syntax for thinking and tool calls.
struct ReplySample {
    /// The strings in the family's chat template by which its syntax is recognized.
    markers: &'static str,
    /// The tags that the vocabulary has as control tokens.
    controls: &'static [&'static str],
    /// Thinking, prose, and two calls.
    reply: &'static str,
}

const REPLY_SAMPLES: [ReplySample; 18] = [
    ReplySample {
        markers: "<think> <tool_call>",
        controls: &[],
        reply: "<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{\"name\": \"note\", \"arguments\": ARGUMENTS}\n</tool_call>\n\
            <tool_call>\n{\"arguments\": {}, \"name\": \"ring\"}\n</tool_call>",
    },
    ReplySample {
        markers: "<think> <function= <parameter=",
        controls: &["<tool_call>", "</tool_call>", "</think>"],
        reply: "<think>\nHm.\n</think>\n\nSure.\n\n<tool_call>\n<function=note>\n<parameter=text>\n\"}\n 1\n</parameter>\n\
            <parameter=code>\n42\n</parameter>\n<parameter=count>\n42\n</parameter>\n<parameter=loud>\nTrue\n</parameter>\n\
            </function>\n</tool_call>\n<tool_call>\n<function=ring>\n</function>\n</tool_call>",
    },
    ReplySample {
        markers: "<think> <arg_key> <|role_end|>",
        controls: &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        reply: "<think>Hm.</think>Sure.\n<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>\"}\n 1</arg_value>\
            <arg_key>code</arg_key>\n<arg_value>42</arg_value><arg_key>count</arg_key>\n<arg_value>42</arg_value>\
            <arg_key>loud</arg_key>\n<arg_value>true</arg_value>\n</tool_call>\n<tool_call>ring\n</tool_call>",
    },
    ReplySample {
        markers: "<|channel|>",
        controls: &["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"],
        reply: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Sure.<|end|>\
            <|start|>assistant<|channel|>commentary to=functions.note <|constrain|>json<|message|>ARGUMENTS\
            <|start|>assistant to=functions.ring<|channel|>commentary json<|message|>{}",
    },
    ReplySample {
        markers: "<think> <|tool_call_argument_begin|>",
        controls: &[
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ],
        reply: "<think>Hm.</think>Sure.<|tool_calls_section_begin|><|tool_call_begin|>functions.note:0\
            <|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|><|tool_call_begin|>functions.ring:1\
            <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    },
    ReplySample {
        markers: "<think> <｜tool▁sep｜> ```json",
        controls: DEEPSEEK_CONTROLS,
        reply: "<think>\nHm.\n</think>Sure.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>note\n```json\n\
            ARGUMENTS\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>ring\n```json\n{}\n```\
            <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    ReplySample {
        markers: "<think> <｜tool▁sep｜>",
        controls: DEEPSEEK_CONTROLS,
        reply: "<think>Hm.</think>Sure.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>ARGUMENTS\
            <｜tool▁call▁end｜><｜tool▁call▁begin｜>ring<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    ReplySample {
        markers: "</longcat_think> <longcat_tool_call>",
        controls: &["<longcat_tool_call>", "</longcat_tool_call>"],
        reply: "<longcat_think>\nHm.\n</longcat_think>\nSure.\n<longcat_tool_call>\n{\"name\": \"note\", \"arguments\": \
            ARGUMENTS}\n</longcat_tool_call>\n<longcat_tool_call>\n{\"name\": \"ring\"}\n</longcat_tool_call>",
    },
    ReplySample {
        markers: "<think> <|tool_call|>",
        controls: &["<|tool_call|>"],
        reply: "<think>Hm.</think>Sure.<|tool_call|>[{\"name\": \"note\", \"arguments\": ARGUMENTS}, \
            {\"name\": \"ring\", \"arguments\": \"{}\"}]",
    },
    ReplySample {
        markers: "[THINK] [TOOL_CALLS] [ARGS]",
        controls: &["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        reply: "[THINK]Hm.[/THINK]Sure.[TOOL_CALLS]note[ARGS]ARGUMENTS[TOOL_CALLS]ring[CALL_ID]a1b2c3d4e[ARGS]{}",
    },
    ReplySample {
        markers: "[THINK] [TOOL_CALLS]",
        controls: &["[TOOL_CALLS]"],
        reply: "[THINK]Hm.[/THINK]Sure.[TOOL_CALLS] [{\"name\": \"note\", \"arguments\": ARGUMENTS, \"id\": \"a1b2c3d4e\"}, \
            {\"name\": \"ring\", \"arguments\": {}}]",
    },
    ReplySample {
        markers: "<think> <|start_header_id|> \"parameters\": ",
        controls: &[],
        reply: "<think>Hm.</think>Sure. {\"name\": \"note\", \"parameters\": ARGUMENTS}\n\
            {\"type\": \"function\", \"name\": \"ring\", \"parameters\": {}}",
    },
    ReplySample {
        markers: GEMMA_MARKERS,
        controls: GEMMA_CONTROLS,
        reply: "<|channel>thought\nHm.\n<channel|>Sure.<|tool_call>call:note{text:<|\"|>\"}\n 1<|\"|>,code:<|\"|>42<|\"|>,\
            count:42,loud:true}<tool_call|><|tool_call>call:ring{}<tool_call|>",
    },
    ReplySample {
        markers: "<think> <arg_key>",
        controls: &[],
        reply: "\n<think>Hm.</think>\nSure.\n<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>\"}\n 1</arg_value>\n\
            <arg_key>code</arg_key>\n<arg_value>42</arg_value>\n<arg_key>count</arg_key>\n<arg_value>42</arg_value>\n\
            <arg_key>loud</arg_key>\n<arg_value>true</arg_value>\n</tool_call>\n<tool_call>ring\n</tool_call>",
    },
    ReplySample {
        markers: "<think> </arg_key><arg_value>",
        controls: &["<tool_call>", "</tool_call>"],
        reply: "<think>Hm.</think>Sure.<tool_call>note<arg_key>text</arg_key><arg_value>\"}\n 1</arg_value>\
            <arg_key>code</arg_key><arg_value>42</arg_value><arg_key>count</arg_key><arg_value>42</arg_value>\
            <arg_key>loud</arg_key><arg_value>true</arg_value></tool_call><tool_call>ring</tool_call>",
    },
    ReplySample {
        markers: "<think> <minimax:tool_call>",
        controls: &["<minimax:tool_call>", "</minimax:tool_call>"],
        reply: "<think>\nHm.\n</think>\n\nSure.\n<minimax:tool_call>\n<invoke name=\"note\">\n\
            <parameter name=\"text\">\"}\n 1</parameter>\n<parameter name=\"code\">42</parameter>\n\
            <parameter name=\"count\">42</parameter>\n<parameter name=\"loud\">true</parameter>\n</invoke>\n\
            <invoke name=\"ring\">\n</invoke>\n</minimax:tool_call>",
    },
    ReplySample {
        markers: "<think> ｜DSML｜",
        controls: &["｜DSML｜"],
        reply: "<think>Hm.</think>Sure.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"note\">\n\
            <｜DSML｜parameter name=\"text\" string=\"true\">\"}\n 1</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"code\" string=\"true\">42</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"count\" string=\"false\">42</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"loud\" string=\"false\">true</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
            <｜DSML｜invoke name=\"ring\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    },
    ReplySample {
        markers: "<think> <function= <parameter=key>value</parameter>",
        controls: &[],
        reply: "<think>Hm.</think>Sure.<tool_call>\n<function=note>\n<parameter=text>\"}\n 1</parameter>\n\
            <parameter=code>42</parameter>\n<parameter=count>42</parameter>\n<parameter=loud>True</parameter>\n\
            </function>\n</tool_call><tool_call>\n<function=ring>\n</function>\n</tool_call>",
    },
];
pub const GEMMA_MARKERS: &str = "<channel|> <|tool_call>call:";
pub const GEMMA_CONTROLS: &[&str] =
    &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<|\"|>"];
const DEEPSEEK_CONTROLS: &[&str] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
];
const ARGUMENTS: &str = r#"{"text": "\"}\n 1", "code": "42", "count": 42, "loud": true}"#;

/// The markers in each family's template, with its reply.
pub fn samples() -> impl Iterator<Item = (&'static str, String)> {
    REPLY_SAMPLES.into_iter().map(|sample| (sample.markers, sample.reply.replace("ARGUMENTS", ARGUMENTS)))
}

pub fn load(template: &str, controls: &[&str]) -> Generator {
    TestModel { template, controls, ..TestModel::new("llama") }.load()
}

impl ReplySample {
    fn template(&self) -> String {
        format!("{{# {} #}}{PLAIN}", self.markers)
    }

    fn load(&self) -> Generator {
        load(&self.template(), self.controls)
    }
}

pub fn tool(name: &str, properties: Value) -> Tool {
    let required: Vec<&String> = properties.as_object().unwrap().keys().collect();
    let parameters = json!({ "type": "object", "properties": properties, "required": required });
    Tool { name: name.into(), description: String::new(), parameters }
}

pub fn with_tools() -> Conversation {
    let [text, count, loud] = ["string", "integer", "boolean"].map(|name| json!({ "type": name }));
    let note = tool("note", json!({ "text": text, "code": text, "count": count, "loud": loud }));
    Conversation {
        turns: vec![Turn::User("Hi".into())],
        tools: vec![note, tool("ring", json!({}))],
        ..Default::default()
    }
}

pub fn part(kind: PartKind, text: &str) -> Part {
    Part { kind, text: text.into() }
}

pub fn call(name: &str, arguments: &str) -> Part {
    part(PartKind::Call(name.into()), arguments)
}

/// Fails unless `reply` has these parts, whole, cut in two anywhere, and a character at a time.
#[track_caller]
pub fn assert_parses(generator: &Generator, conversation: &Conversation, reply: &str, expected: &[Part]) {
    let format = generator.prompter().conversation(conversation).unwrap().format.unwrap();
    for (cut, _) in reply.char_indices() {
        assert_eq!(format.parse([&reply[..cut], &reply[cut..]]), expected, "{reply:?} cut at {cut}");
    }
    assert_eq!(format.parse(reply.split_inclusive(|_| true)), expected, "{reply:?}");
}

#[test]
fn replies_of_every_family_parse_into_thinking_text_and_calls() {
    let expected =
        [part(PartKind::Thinking, "Hm."), part(PartKind::Text, "Sure."), call("note", ARGUMENTS), call("ring", "{}")];
    for sample in REPLY_SAMPLES {
        assert_parses(&sample.load(), &with_tools(), &sample.reply.replace("ARGUMENTS", ARGUMENTS), &expected);
    }
}

#[test]
fn a_call_inside_thinking_counts_only_if_the_thinking_is_never_closed() {
    let (generator, ring) =
        (load(THINKING_TEMPLATE, &[]), "<tool_call>\n{\"name\": \"ring\", \"arguments\": {}}\n</tool_call>");
    assert_parses(
        &generator,
        &with_tools(),
        &format!("Hm.\n{ring}"),
        &[part(PartKind::Thinking, "Hm."), call("ring", "{}")],
    );
    let expected = [part(PartKind::Thinking, &format!("Not {ring}, no.")), part(PartKind::Text, "Done.")];
    assert_parses(&generator, &with_tools(), &format!("Not {ring}, no.\n</think>\n\nDone."), &expected);
}

#[test]
fn a_long_ambiguous_reply_parses_the_same_a_character_at_a_time() {
    let text = "{ a } ".repeat(4000);
    let ring = format!("<tool_call>\n{{\"arguments\": {{\"a\":\"{text}\"}}, \"name\": \"ring\"}}\n</tool_call>");
    let (thought, arguments) = (part(PartKind::Thinking, "Hm."), format!("{{\"a\":\"{text}\"}}"));
    let format = load(THINKING_TEMPLATE, &[]).prompter().conversation(&with_tools()).unwrap().format.unwrap();
    for (reply, expected) in [
        (format!("Hm.{ring}"), [thought.clone(), call("ring", &arguments)]),
        (format!("Hm.</think>{ring}"), [thought.clone(), call("ring", &arguments)]),
        (format!("Hm.{}</think>A", " ".repeat(9000)), [thought, part(PartKind::Text, "A")]),
    ] {
        assert!(format.parse(reply.split_inclusive(|_| true)) == expected, "{reply:.40}");
    }
}

#[test]
fn text_that_only_resembles_a_tool_call_stays_text() {
    let without_tools = Conversation { tool_choice: ToolChoice::None, ..with_tools() };
    for (sample, conversation, reply) in [
        (0, with_tools(), " Write <tool_call> or <think>, then <tool_call>{\"name\": \n"),
        (0, without_tools, "<tool_call>\n{\"name\": \"ring\", \"arguments\": {}}\n</tool_call>"),
        (2, with_tools(), "The <tool_call> tag."),
        (11, with_tools(), "{\"name\": \"Ada\", \"parameters\": {}}"),
    ] {
        assert_parses(&REPLY_SAMPLES[sample].load(), &conversation, reply, &[part(PartKind::Text, reply)]);
    }
}

/// A request that samples almost uniformly, but is biased to `endings`, so that the thinking and the reply both end.
pub fn random_request(generator: &Generator, endings: &[&str], seed: u64) -> Request {
    let tokens = endings.iter().flat_map(|ending| generator.raw_prompt(ending).unwrap().token_ids);
    let sampling = Sampling { temperature: Some(20.0), top_k: Some(0), seed: Some(seed), ..Sampling::default() };
    Request {
        sampling,
        logit_bias: tokens.map(|token| (token, 60.0)).collect(),
        max_tokens: Some(700),
        ..Request::default()
    }
}

pub fn bounded_properties() -> Value {
    json!({ "unit": { "enum": ["C", "F"] }, "days": { "type": "integer", "minimum": 1, "maximum": 3 } })
}

#[track_caller]
pub fn assert_bounded(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap();
    let (unit, days) = (value["unit"].as_str().unwrap(), value["days"].as_u64().unwrap());
    assert!(["C", "F"].contains(&unit) && (1..=3).contains(&days) && value.as_object().unwrap().len() == 2, "{text}");
}

#[test]
fn a_random_model_is_constrained_to_a_call_or_a_schema_in_every_syntax() {
    let forecast = tool("forecast", bounded_properties());
    let mut schema = forecast.parameters.clone();
    schema["additionalProperties"] = false.into();
    for sample in REPLY_SAMPLES {
        let closes = ["</think>", "</longcat_think>", "[/THINK]", "<|end|>", "<channel|>"];
        let others = sample.controls.iter().copied().filter(|control| !closes.contains(control));
        let mut generator = load(&sample.template(), &others.chain(closes).collect::<Vec<_>>());
        for seed in 0..3 {
            let tools = vec![tool("fore", json!({})), forecast.clone()];
            let named = Conversation { tools, tool_choice: ToolChoice::Named("forecast".into()), ..with_tools() };
            let required =
                Conversation { tools: vec![forecast.clone()], tool_choice: ToolChoice::Required, ..with_tools() };
            let with_schema = Conversation { schema: Some(schema.clone()), tools: Vec::new(), ..with_tools() };
            let forecast = PartKind::Call("forecast".into());
            for (conversation, kind) in [(named, &forecast), (required, &forecast), (with_schema, &PartKind::Text)] {
                let prompt = generator.prompter().conversation(&conversation).unwrap();
                let request = random_request(&generator, &[&closes[..], &["<|im_end|>", "]"]].concat(), seed);
                let reply = answer(&mut generator, &prompt, &request);
                let parts: Vec<&Part> = reply.parts.iter().filter(|part| part.kind != PartKind::Thinking).collect();
                assert!(
                    reply.finish_reason == FinishReason::Stop && !parts.is_empty(),
                    "{}: {reply:?}",
                    sample.markers
                );
                for part in parts {
                    assert_eq!(&part.kind, kind, "{}: {reply:?}", sample.markers);
                    assert_bounded(&part.text);
                }
            }
        }
    }
}

#[test]
fn a_control_token_spelled_in_a_tool_is_enforced_as_text() {
    let controls = ["<tool_call>", "</tool_call>"];
    let mut generator = load(&format!("{{# <function= <parameter= #}}{PLAIN}"), &controls);
    let tools = vec![tool("tag", json!({ "name": { "enum": ["a<tool_call>b"] } }))];
    let conversation = Conversation { tools, tool_choice: ToolChoice::Named("tag".into()), ..with_tools() };
    let (prompt, request) =
        (generator.prompter().conversation(&conversation).unwrap(), random_request(&generator, &[], 0));
    let reply = answer(&mut generator, &prompt, &request);
    assert_eq!(reply.parts, [call("tag", r#"{"name": "a<tool_call>b"}"#)]);
    let opening = generator.raw_prompt(controls[0]).unwrap().token_ids[0];
    assert_eq!(reply.token_ids.iter().filter(|&&token| token == opening).count(), 1);
}
