//! Tests tool calls with XML-like tags around their arguments, as Qwen, GLM, MiniMax, DeepSeek and others write them.
//!
//! A chat template shows how its model writes a turn, so the parser must read that text and the grammar must allow it.

use std::{env, fs, path::Path};

use offload::{
    Generator,
    internals::allowed_length,
    text::{Chat, Conversation, Message, Part, PartKind, Said, Tokenizer, Tool, ToolCall, ToolChoice, Turn},
};
use serde_json::{Value, json};

use crate::{
    support::test_model::{THINKING_TEMPLATE, TestModel},
    text::replies::{PLAIN, assert_parses, call, part, tool, with_tools},
};

/// The size of the fixture model's logits.
const VOCABULARY: usize = 300;
const THINKING: [&str; 2] = ["<think>", "</think>"];
const QWEN_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
const GLM_TAGS: [&str; 6] = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const MINIMAX_TAGS: [&str; 2] = ["<minimax:tool_call>", "</minimax:tool_call>"];
const DSML_TAGS: [&str; 1] = ["｜DSML｜"];
const MISTRAL_TAGS: [&str; 5] = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"];

/// The `llama` fixture with a chat template, and a tokenizer to decode its prompts.
struct ChatModel {
    generator: Generator,
    tokenizer: Tokenizer,
}

fn load(template: &str, controls: &[&str]) -> ChatModel {
    load_with(template, controls, &[])
}

fn load_with(template: &str, controls: &[&str], tags: &[&str]) -> ChatModel {
    let test_model = TestModel { template, controls, tags, context: 8192, ..TestModel::new("llama") };
    ChatModel { generator: test_model.load(), tokenizer: test_model.tokenizer() }
}

fn plan_tool() -> Tool {
    let stop = json!({ "type": "object", "properties": { "at": { "type": "array" } }, "required": ["at"] });
    let properties = json!({
        "text": { "type": "string" },
        "code": { "type": "string" },
        "count": { "type": "integer" },
        "stops": { "type": "array", "items": { "$ref": "#/$defs/stop" } },
        "remark": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "unit": { "anyOf": [{ "$ref": "#/$defs/unit" }, { "type": "integer" }] },
    });
    let mut tool = tool("trip:plan", properties);
    tool.parameters["$defs"] = json!({ "stop": stop, "unit": { "type": "string", "enum": ["km", "mi"] } });
    tool
}

fn arguments() -> Value {
    let stops = json!([{ "at": [1.5, null, true, "x"] }]);
    json!({ "text": " <b>\"}\n\n1 ", "code": "42", "count": 42, "stops": stops, "remark": "soon", "unit": "km" })
}

fn must_call() -> Conversation {
    Conversation {
        tools: vec![plan_tool(), tool("trip", json!({}))],
        tool_choice: ToolChoice::Required,
        ..with_tools()
    }
}

/// The part of `reply` from the first token that the grammar refuses.
fn refused_end(model: &ChatModel, conversation: &Conversation, reply: &str) -> String {
    let prompt = model.generator.prompter().conversation(conversation).unwrap();
    let tokens = model.generator.raw_prompt(&format!("{reply}<|im_end|>")).unwrap().token_ids;
    let length = allowed_length(&prompt, &tokens, VOCABULARY).unwrap();
    if length == tokens.len() { String::new() } else { model.tokenizer.decode(&tokens[length..]) + "|" }
}

/// Fails unless `reply` parses as both tool calls, after thinking if it `thinks`, and the grammar allows it.
#[track_caller]
fn check_calls(model: &ChatModel, conversation: &Conversation, reply: &str, thinks: bool) {
    let format = model.generator.prompter().conversation(conversation).unwrap().format.unwrap();
    let parts = format.parse([reply]);
    let read = |Part { kind, text }: &Part| (kind.clone(), serde_json::from_str(text).unwrap_or(json!(text)));
    let mut expected = Vec::from_iter(thinks.then(|| (PartKind::Thinking, json!("Hm."))));
    expected.push((PartKind::Call("trip:plan".into()), arguments()));
    expected.push((PartKind::Call("trip".into()), json!({})));
    assert_eq!(parts.iter().map(read).collect::<Vec<_>>(), expected, "{reply:?}");
    assert_parses(&model.generator, conversation, reply, &parts);
    assert_eq!(refused_end(model, conversation, reply), "", "{reply:?}");
}

/// Writes each argument by filling in the KEY, IS_STRING and VALUE of `form`.
fn write_arguments(form: &str) -> String {
    let write = |(key, value): (&String, &Value)| {
        let json = value.to_string().replace(',', ", ").replace(':', ": ");
        form.replace("KEY", key)
            .replace("IS_STRING", &value.is_string().to_string())
            .replace("VALUE", value.as_str().unwrap_or(&json))
    };
    arguments().as_object().unwrap().iter().map(write).collect()
}

/// Two models: one with the tags as plain text, and one with them as control tokens.
fn models(template: &str, tags: &[&str]) -> [ChatModel; 2] {
    // The vocabulary has no letters to spell DeepSeek's with.
    let as_tokens = if tags == DSML_TAGS { tags } else { &[] };
    [load_with(template, &[], as_tokens), load(template, &[&THINKING, tags].concat())]
}

fn template(markers: &str, prompt_end: &str) -> String {
    format!("{{# <think> {markers} #}}{PLAIN}{{{{ {prompt_end:?} }}}}")
}

const MIMO_ARGUMENT: &str = "<parameter=KEY>VALUE</parameter>\n";

fn dsml_calls(block: &str, calls: &[(&str, &str)]) -> String {
    let invoke =
        |(name, arguments): &(&str, &str)| format!("<｜DSML｜invoke name=\"{name}\">\n{arguments}</｜DSML｜invoke>\n");
    format!("\n\n<｜DSML｜{block}>\n{}</｜DSML｜{block}>", calls.iter().map(invoke).collect::<String>())
}

#[test]
fn each_family_may_write_its_calls_in_its_own_white_space() {
    let qwen = write_arguments("<parameter=KEY>\nVALUE\n</parameter>\n");
    let qwen = [("trip:plan", &*qwen), ("trip", "")]
        .map(|(name, arguments)| format!("<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"));
    let in_lines =
        |form| format!("<tool_call>trip:plan\n{}</tool_call>\n<tool_call>trip\n</tool_call>", write_arguments(form));
    let glm = in_lines("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n");
    let compact = write_arguments("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>");
    let compact = format!("<tool_call>trip:plan{compact}</tool_call><tool_call>trip</tool_call>");
    let minimax = format!(
        "<minimax:tool_call>\n<invoke name=\"trip:plan\">\n{}</invoke>\n<invoke name=\"trip\">\n</invoke>\n</minimax:tool_call>",
        write_arguments("<parameter name=\"KEY\">VALUE</parameter>\n")
    );
    let mimo = qwen
        .concat()
        .replace(&write_arguments("<parameter=KEY>\nVALUE\n</parameter>\n"), &write_arguments(MIMO_ARGUMENT));
    let dsml = |block, no_arguments| {
        let arguments =
            write_arguments("<｜DSML｜parameter name=\"KEY\" string=\"IS_STRING\">VALUE</｜DSML｜parameter>\n");
        dsml_calls(block, &[("trip:plan", &arguments), ("trip", no_arguments)])
    };
    for (markers, tags, prompt_end, reply) in [
        ("｜DSML｜function_calls>", &DSML_TAGS[..], "</think>", dsml("function_calls", "\n")),
        ("｜DSML｜", &DSML_TAGS, "<think>", format!("Hm.</think>{}", dsml("tool_calls", ""))),
        ("<function= <parameter=key>value</parameter>", &QWEN_TAGS, "", format!("<think>Hm.</think>{mimo}")),
        ("<function= <parameter=", &QWEN_TAGS, "<think></think>", qwen.join("\n") + "\n"),
        ("<function= <parameter=", &QWEN_TAGS, "", qwen.join("\n")),
        ("<function= <parameter=", &QWEN_TAGS, "<think>\n", format!("Hm.\n</think>\n{}", qwen.concat())),
        ("<arg_key>", &GLM_TAGS, "", format!("\n<think>Hm.</think>\n{glm}")),
        ("<arg_key>", &GLM_TAGS, "\n<think></think>", format!("\n{glm}")),
        ("</arg_key><arg_value>", &GLM_TAGS, "<think>", format!("Hm.</think>{compact}")),
        ("</arg_key><arg_value>", &GLM_TAGS, "</think>", compact.clone()),
        ("<minimax:tool_call>", &MINIMAX_TAGS, "<think>\n", format!("Hm.\n</think>\n\n\n{minimax}")),
    ] {
        for model in models(&template(markers, prompt_end), tags) {
            check_calls(&model, &must_call(), &reply, reply.contains("Hm."));
        }
    }
}

#[test]
fn a_value_that_may_be_a_string_is_still_held_to_its_schema() {
    let model = load(&template("</arg_key><arg_value>", "</think>"), &GLM_TAGS);
    let mut plan = plan_tool();
    plan.parameters["required"] = json!([]);
    plan.parameters["properties"]["mode"] = json!({ "enum": ["car", 2, null] });
    let conversation = Conversation { tools: vec![plan], ..must_call() };
    let reply =
        |key, value| format!("<tool_call>trip:plan<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>");
    for (key, value, json) in [
        ("unit", "mi", "\"mi\""),
        ("unit", "7", "7"),
        ("remark", "null", "null"),
        ("remark", "7", "\"7\""),
        ("mode", "car", "\"car\""),
        ("mode", "2", "2"),
        ("mode", "null", "null"),
    ] {
        let reply = reply(key, value);
        assert_eq!(refused_end(&model, &conversation, &reply), "", "{reply}");
        assert_parses(&model.generator, &conversation, &reply, &[call("trip:plan", &format!("{{\"{key}\": {json}}}"))]);
    }
    for (key, value) in [("unit", "yd"), ("unit", "\"km\""), ("mode", "3"), ("count", "x")] {
        assert_eq!(refused_end(&model, &conversation, &reply(key, value)), format!("{value}|"));
    }
}

#[test]
fn dsml_marks_its_strings_and_the_mark_must_fit_the_schema() {
    let mut plan = plan_tool();
    plan.parameters["required"] = json!([]);
    plan.parameters["properties"]["any"] = json!({});
    let conversation = Conversation { tools: vec![plan], ..must_call() };
    let reply = |key, is_string, value| {
        let argument =
            format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{value}</｜DSML｜parameter>\n");
        dsml_calls("tool_calls", &[("trip:plan", &argument)])
    };
    for model in models(&template("｜DSML｜", "</think>"), &DSML_TAGS) {
        for (key, is_string, value, json, is_allowed) in [
            ("remark", true, "null", "\"null\"", true),
            ("remark", false, "null", "null", true),
            ("unit", true, "mi", "\"mi\"", true),
            ("unit", false, "7", "7", true),
            ("any", true, "7", "\"7\"", true),
            ("any", false, "[7]", "[7]", true),
            ("text", true, "a</b>", "\"a</b>\"", true),
            ("count", true, "7", "\"7\"", false),
            ("text", false, "7", "7", false),
            ("unit", false, "mi", "\"mi\"", false),
        ] {
            let reply = reply(key, is_string, value);
            assert_eq!(refused_end(&model, &conversation, &reply).is_empty(), is_allowed, "{reply}");
            assert_parses(
                &model.generator,
                &conversation,
                &reply,
                &[call("trip:plan", &format!("{{\"{key}\": {json}}}"))],
            );
        }
        let unclosed = reply("text", true, "a").replace("a</", "a<");
        assert_ne!(refused_end(&model, &conversation, &unclosed), "");
    }
}

#[test]
fn the_call_syntax_is_detected_from_what_the_template_writes() {
    let writing = |call: &str| {
        let calls = format!(
            "{{% for call in message.tool_calls %}}{{% for key, value in call.function.arguments | items %}}{call}{{% endfor %}}{{% endfor %}}"
        );
        load(&format!("{{% for message in messages %}}{{{{ message.content }}}}{calls}{{% endfor %}}"), &[])
    };
    let mimo = writing("<function=><parameter={{ key }}>{{ value }}</parameter>");
    let reply = "<tool_call>\n<function=note>\n<parameter=text>\nA line\n</parameter>\n</function>\n</tool_call>";
    assert_parses(&mimo.generator, &with_tools(), reply, &[call("note", r#"{"text": "\nA line\n"}"#)]);

    let laguna = writing("<arg_key>{{ key }}</arg_key>{{ '' }}<arg_value>{{ value }}</arg_value>");
    let arguments = write_arguments("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>");
    let reply = format!("<tool_call>trip:plan{arguments}</tool_call><tool_call>trip</tool_call>");
    check_calls(&laguna, &must_call(), &reply, false);
}

#[test]
fn ministral_is_shown_its_thinking_in_its_text() {
    let model = load(&format!("{{# [THINK] #}}{PLAIN}"), &[]);
    let said = Turn::Assistant(Said { thinking: "Hm.".into(), text: "Yes.".into(), calls: Vec::new() });
    let turns = vec![Turn::User("Hi".into()), said, Turn::User("Why?".into())];
    let prompt = model.generator.prompter().conversation(&Conversation { turns, ..Conversation::default() }).unwrap();
    assert_eq!(model.tokenizer.decode(&prompt.token_ids), "[user]Hi[assistant][THINK]Hm.[/THINK]Yes.[user]Why?");
}

#[test]
fn the_white_space_after_thinking_that_the_prompt_closed_is_no_part_of_the_answer() {
    let model = load(&template("<arg_key>", "\n<think></think>"), &[]);
    assert_parses(&model.generator, &with_tools(), "\nHello.", &[part(PartKind::Text, "Hello.")]);
}

#[test]
fn a_prefilled_answer_closes_the_thinking_that_its_template_always_opens() {
    let model = load(THINKING_TEMPLATE, &[]);
    let conversation = Conversation { opening: "It is".into(), ..with_tools() };
    let prompt = model.generator.prompter().conversation(&conversation).unwrap();
    let text = model.tokenizer.decode(&prompt.token_ids);
    assert!(text.ends_with("assistant\n<think>\n</think>\n\nIt is"), "{text}");
}

#[test]
fn minimax_tags_are_text_outside_a_call() {
    let model = load(&template("<minimax:tool_call>", ""), &[]);
    let reply = "Write <invoke name=\"ring\"> after <minimax:tool_call>, and close it.";
    assert_parses(&model.generator, &with_tools(), reply, &[part(PartKind::Text, reply)]);
}

/// What the template writes for a turn with both calls, after its prompt for that turn and before `turn_end`.
fn turn_by_template(model: &ChatModel, thinks: bool, turn_end: &str) -> String {
    let prompter = model.generator.prompter();
    let function = |name, arguments| json!({ "id": "a1b2c3d4e", "type": "function", "function": { "name": name, "arguments": arguments } });
    let mut turn = Message::assistant("");
    turn.fields.insert("reasoning_content".into(), if thinks { "Hm." } else { "" }.into());
    turn.fields.insert("tool_calls".into(), json!([function("trip:plan", arguments()), function("trip", json!({}))]));
    let render = |mut chat: Chat| {
        chat.variables.insert("enable_thinking".into(), thinks.into());
        chat.variables.extend(["bos_token", "eos_token"].map(|name| (name.into(), "".into())));
        prompter.dialect().unwrap().template().render(&model.tokenizer, &chat).unwrap()
    };
    let prompt = render(Chat::new(vec![Message::user("Hi")]));
    let whole = render(Chat { add_generation_prompt: false, ..Chat::new(vec![Message::user("Hi"), turn]) });
    let reply = whole.strip_prefix(&prompt).unwrap_or_else(|| panic!("{whole:?} does not start with {prompt:?}"));
    reply.trim_end().strip_suffix(turn_end).unwrap().to_owned()
}

/// Tokens spelled by a user, in a call or in its result add none to the prompt.
fn check_text_stays_text(template: &str, controls: &[&str]) {
    let model = load(template, controls);
    let control_ids = model.generator.raw_prompt(&controls.concat()).unwrap().token_ids;
    let controls_with = |text: String| {
        let arguments = json!({ "text": text }).as_object().unwrap().clone();
        let calls = vec![ToolCall { id: "a".into(), name: "note".into(), arguments }];
        let called = Turn::Assistant(Said { calls, ..Said::default() });
        let turns = vec![Turn::User(text.clone()), called, Turn::Result { call_id: "a".into(), text: text.clone() }];
        let mut ids =
            model.generator.prompter().conversation(&Conversation { turns, ..with_tools() }).unwrap().token_ids;
        // The vocabulary has only ASCII's letters.
        let letters = text.replace(|letter: char| !letter.is_ascii(), "");
        assert_eq!(model.tokenizer.decode(&ids).matches(&letters).count(), 3, "{text}");
        ids.retain(|id| control_ids.contains(id));
        ids
    };
    assert_eq!(controls_with(controls.concat()), controls_with("Plain words".into()));
}

#[test]
#[ignore = "needs OFFLOAD_TEMPLATES, llama.cpp's folder of templates"]
fn calls_are_read_and_allowed_as_written_by_published_templates() {
    let folder = env::var_os("OFFLOAD_TEMPLATES").expect("OFFLOAD_TEMPLATES is not set");
    let glm_roles = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"];
    let deepseek_end = "<｜end▁of▁sentence｜>";
    let deepseek_roles = ["<｜User｜>", "<｜Assistant｜>", deepseek_end];
    let laguna_roles = ["<assistant>", "</assistant>"];
    let granite_roles = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"];
    let mistral_roles = ["[INST]", "[/INST]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"];
    for (name, tags, roles, turn_end, thinking) in [
        ("Qwen3-Coder", &QWEN_TAGS[..], &[][..], "<|im_end|>", &[false][..]),
        ("Qwen3.5-4B", &QWEN_TAGS, &[], "<|im_end|>", &[false, true]),
        ("Qwen-Qwen3-0.6B", &QWEN_TAGS, &[], "<|im_end|>", &[false, true]),
        ("StepFun3.5-Flash", &QWEN_TAGS, &[], "<|im_end|>", &[true]),
        ("GLM-4.6", &GLM_TAGS, &glm_roles, "", &[false, true]),
        ("GLM-4.7-Flash", &GLM_TAGS, &glm_roles, "", &[false, true]),
        ("MiniMax-M2", &MINIMAX_TAGS, &["]~!b[", "]~b]", "[e~["], "[e~[", &[true]),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", &QWEN_TAGS, &[], "<|im_end|>", &[false, true]),
        ("poolside-Laguna-XS.2", &GLM_TAGS, &laguna_roles, "</assistant>", &[false, true]),
        ("poolside-Laguna-XS-2.1", &GLM_TAGS, &laguna_roles, "</assistant>", &[false, true]),
        ("poolside-Laguna-S-2.1", &GLM_TAGS, &laguna_roles, "</assistant>", &[false, true]),
        ("ibm-granite-granite-4.0", &QWEN_TAGS, &granite_roles, "<|end_of_text|>", &[false]),
        ("ibm-granite-granite-4.1", &QWEN_TAGS, &granite_roles, "<|end_of_text|>", &[false]),
        ("mistralai-Ministral-3-14B-Reasoning-2512", &MISTRAL_TAGS, &mistral_roles, "", &[false]),
        ("unsloth-mistral-Devstral-Small-2507", &MISTRAL_TAGS, &mistral_roles, "", &[false]),
        // Without thinking, this one's prompt has a `<think>` that its turns lack.
        ("deepseek-ai-DeepSeek-V3.2", &DSML_TAGS, &deepseek_roles, deepseek_end, &[true]),
        ("deepseek-ai-DeepSeek-V4", &DSML_TAGS, &deepseek_roles, deepseek_end, &[false, true]),
        ("deepseek-ai-DeepSeek-V4-Flash-0731", &DSML_TAGS, &deepseek_roles, deepseek_end, &[false, true]),
    ] {
        println!("{name}");
        let source = fs::read_to_string(Path::new(&folder).join(format!("{name}.jinja"))).unwrap();
        check_text_stays_text(&source, &[&THINKING, tags, roles].concat());
        for model in models(&source, tags) {
            for &thinks in thinking {
                let mut conversation = must_call();
                conversation.set_thinking(thinks);
                check_calls(&model, &conversation, &turn_by_template(&model, thinks, turn_end), thinks);
            }
        }
    }
}
