//! Tests the built-in chat templates against the prompts of DeepSeek's and Mistral's own encoders.

use offload::{
    Checkpoint, TextOptions, TextSource,
    internals::checkpoint::gguf::GgufValue,
    text::{
        Chat, ChatTemplate, Conversation, Dialect, Message, PartKind, Said, TextError, Tokenizer, Tool, ToolCall, Turn,
    },
};
use serde_json::{Value, json};

use crate::{
    support::{containers::edited_gguf, json::read_json, test_model::TestModel},
    text::tokenizers::{folder_with, items, text_fixture},
};

/// As `tools/scripts/make_chat_fixtures.py` wrote it.
fn recording() -> Value {
    read_json(&text_fixture("built-in.json"))
}

fn template_of(files: &Value) -> Result<ChatTemplate, TextError> {
    let texts: Vec<_> = files.as_object().unwrap().iter().map(|(name, file)| (name, file.to_string())).collect();
    let folder = folder_with(&Vec::from_iter(texts.iter().map(|(name, text)| (name.as_str(), text.as_str()))));
    TextSource::new(&Checkpoint::open(folder.path()).unwrap(), &TextOptions::default()).chat_template()
}

pub fn templates() -> Vec<(String, ChatTemplate)> {
    let named = |model: &Value| (model["files"].to_string(), template_of(&model["files"]).unwrap());
    items(&recording()["models"]).iter().map(named).collect()
}

fn byte_level() -> Tokenizer {
    Tokenizer::from_file(&text_fixture("byte-level")).unwrap()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn turn(message: &Value) -> Turn {
    let call = |call: &Value| ToolCall {
        id: text(&call["id"]),
        name: text(&call["function"]["name"]),
        arguments: serde_json::from_str(&text(&call["function"]["arguments"])).unwrap(),
    };
    let content = text(&message["content"]);
    match message["role"].as_str().unwrap() {
        "system" => Turn::System(content),
        "user" => Turn::User(content),
        "tool" => Turn::Result { call_id: text(&message["tool_call_id"]), text: content },
        _ => {
            let calls = message["tool_calls"].as_array().into_iter().flatten().map(call).collect();
            Turn::Assistant(Said { thinking: text(&message["reasoning_content"]), text: content, calls })
        }
    }
}

fn conversation(case: &Value, tools: &Value) -> Conversation {
    let functions = items(tools).iter().map(|tool| &tool["function"]).filter(|_| case["has_tools"] == true);
    let tools = functions.map(|function| Tool {
        name: text(&function["name"]),
        description: text(&function["description"]),
        parameters: function["parameters"].clone(),
    });
    let turns = items(&case["messages"]).iter().map(turn).collect();
    let mut conversation = Conversation { turns, tools: tools.collect(), ..Conversation::default() };
    conversation.set_thinking(case["thinks"] == true);
    conversation
}

#[test]
fn prompts_match_the_official_encoders() {
    let (recording, tokenizer) = (recording(), byte_level());
    for model in items(&recording["models"]) {
        let dialect = Dialect::new(template_of(&model["files"]).unwrap(), &tokenizer);
        for case in items(&model["cases"]) {
            let prompt = tokenizer.decode(&dialect.encode(&conversation(case, &recording["tools"])).unwrap());
            match &Vec::from_iter(items(&case["text"]).iter().map(text))[..] {
                [whole] => assert_eq!(&prompt, whole, "{}", model["files"]),
                // The words on tools, between the start and the schemas, are offload's own.
                [start, schemas, turns] => {
                    let fits = prompt.starts_with(start) && prompt.ends_with(&format!("{schemas}{turns}"));
                    assert!(fits, "{prompt:?}\nis not\n{start:?} ... {schemas:?}{turns:?}");
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn tool_calls_from_the_official_encoders_are_parsed() {
    let (recording, tokenizer) = (recording(), byte_level());
    for model in items(&recording["models"]) {
        let dialect = Dialect::new(template_of(&model["files"]).unwrap(), &tokenizer);
        let case = items(&model["cases"]).iter().find(|case| case["messages"][2]["tool_calls"].is_array()).unwrap();
        let conversation = conversation(case, &recording["tools"]);
        let Turn::Assistant(said) = &conversation.turns[2] else { panic!("{case}") };
        let prompt = text(items(&case["text"]).last().unwrap());
        let reply = &prompt[prompt.find(&said.text).unwrap()..];
        let reply = &reply[..reply.find("</s>").or(reply.find("<｜end▁of▁sentence｜>")).unwrap()];

        let parts = dialect.reply_format(&conversation, &[]).unwrap().parse(reply.split_inclusive(|_| true));
        let read =
            parts.iter().map(|part| (part.kind.clone(), serde_json::from_str(&part.text).unwrap_or(json!(part.text))));
        let calls = said.calls.iter().map(|call| (PartKind::Call(call.name.clone()), json!(call.arguments)));
        let expected: Vec<_> = [(PartKind::Text, json!(said.text))].into_iter().chain(calls).collect();
        assert_eq!(read.collect::<Vec<_>>(), expected, "{reply}");
    }
}

#[test]
fn control_tokens_in_user_text_stay_text() {
    let controls = ["<｜User｜>", "<｜Assistant｜>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[THINK]"];
    let tags = ["｜DSML｜", "<think>", "</think>"];
    let tokenizer = TestModel { controls: &controls, tags: &tags, ..TestModel::new("llama") }.tokenizer();
    let typed = [&controls[..], &tags].concat().concat();
    let structure = tokenizer.encode_bare(&typed).unwrap();
    for (name, template) in templates() {
        let dialect = Dialect::new(template, &tokenizer);
        let structure_with = |text: &str| {
            let arguments = json!({ "text": text }).as_object().unwrap().clone();
            let calls = vec![ToolCall { id: "a".into(), name: "note".into(), arguments }];
            let result = Turn::Result { call_id: "a".into(), text: text.into() };
            let turns = vec![Turn::User(text.into()), Turn::Assistant(Said { calls, ..Said::default() }), result];
            let mut ids = dialect.encode(&Conversation { turns, ..Conversation::default() }).unwrap();
            ids.retain(|id| structure.contains(id));
            ids
        };
        assert!(!structure_with("Hi").is_empty(), "{name}");
        assert_eq!(structure_with(&typed), structure_with("Hi"), "{name}");
    }
}

#[test]
fn a_built_in_template_is_only_for_a_model_that_has_none() {
    let (tokenizer, recording) = (byte_level(), recording());
    let prompt = |template: ChatTemplate| template.render(&tokenizer, &Chat::new(vec![Message::user("Hi")])).unwrap();
    let with = |index: usize, name: &str, file: Value| {
        let mut files = recording["models"][index]["files"].clone();
        files[name] = file;
        template_of(&files)
    };
    assert_eq!(prompt(with(0, "tokenizer_config.json", json!({ "chat_template": "own" })).unwrap()), "own");
    // Mistral's base models come with both tokenizers.
    assert!(matches!(with(3, "tokenizer.json", json!({})), Err(TextError::NoTemplate)));
    assert!(matches!(
        with(3, "tekken.json", read_json(&text_fixture("tekken-early.json"))),
        Err(TextError::NoTemplate)
    ));

    let file =
        edited_gguf("text/joyai-llm.gguf", |gguf| gguf.set("general.architecture", GgufValue::String(b"deepseek32")));
    let of_gguf = |path, tokenizer| {
        TextSource::new(&Checkpoint::open(path).unwrap(), &TextOptions { tokenizer, chat_template: None })
            .chat_template()
    };
    assert!(prompt(of_gguf(file.path(), None).unwrap()).ends_with("<｜User｜>Hi<｜Assistant｜></think>"));
    let llama = text_fixture("joyai-llm.gguf");
    assert_eq!(prompt(of_gguf(&llama, Some(text_fixture("tekken/tekken.json"))).unwrap()), "<s>[INST]Hi[/INST]");
}

#[test]
fn enable_thinking_sets_the_reasoning_effort_of_mistral() {
    let (tokenizer, (_, template)) = (byte_level(), templates().pop().unwrap());
    for (variables, effort) in [
        (json!({}), "none"),
        (json!({ "enable_thinking": true }), "high"),
        (json!({ "enable_thinking": true, "reasoning_effort": "none" }), "none"),
    ] {
        let chat = Chat { variables: variables.as_object().unwrap().clone(), ..Chat::new(vec![Message::user("Hi")]) };
        let prompt = tokenizer.decode(&template.encode(&tokenizer, &chat).unwrap());
        assert!(prompt.contains(&format!("{{\"reasoning_effort\": \"{effort}\"}}")), "{prompt}");
    }
}
