//! Fuzz targets for a model's chat template and a request's JSON schema.
//!
//! `tests/fuzz` includes this file, so it uses nothing else of the suite.

use std::{
    fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use offload::{
    DeviceOptions, Generator, Model, Options, PlanOptions, Request, TextOptions,
    text::{ChatTemplate, Conversation, Dialect, Said, Sampling, Tokenizer, Tool, ToolCall, ToolChoice, Turn},
};
use serde_json::{Value, json};

/// The suite and the fuzzer lie at different depths.
fn fixture(name: &str) -> PathBuf {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|folder| folder.join("fixtures"));
    folders.into_iter().find(|folder| folder.is_dir()).unwrap().join(name)
}

fn tool(parameters: Value) -> Tool {
    Tool { name: "note".into(), description: "Takes a note".into(), parameters }
}

/// A chat template, which is probed and then given a conversation with a call.
pub fn template(input: &[u8]) -> bool {
    static TOKENIZER: LazyLock<Tokenizer> =
        LazyLock::new(|| Tokenizer::from_file(&fixture("text/byte-level")).unwrap());
    let Ok(template) = ChatTemplate::new(&String::from_utf8_lossy(input)) else { return false };
    let arguments = [("text".to_owned(), json!(["é<think>", 1.5, null]))].into_iter().collect();
    let calls = vec![ToolCall { id: "a".into(), name: "note".into(), arguments }];
    let turns = vec![
        Turn::User("Hi <|eot_id|>".into()),
        Turn::Assistant(Said { thinking: "Hm.".into(), calls, ..Said::default() }),
        Turn::Result { call_id: "a".into(), text: "Done".into() },
    ];
    let tools = vec![tool(json!({ "type": "object", "properties": {} }))];
    let conversation = Conversation { turns, tools, ..Conversation::default() };
    let encoded = Dialect::new(template, &TOKENIZER).encode(&conversation);
    assert!(!encoded.as_ref().is_err_and(|error| error.to_string().contains("panicked")));
    encoded.is_ok()
}

/// Its template claims to show the tools and does not, which keeps the prompt short.
fn load(markers: &str) -> Generator {
    let folder = tempfile::tempdir().unwrap();
    let template = folder.path().join("template.jinja");
    let source = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}{{ messages[-1].content }}";
    fs::write(&template, format!("{{# {markers} #}}{source}")).unwrap();
    let (gpu, npu) = ("off".parse().unwrap(), "off".parse().unwrap());
    let options = Options {
        devices: DeviceOptions { gpu, npu, threads: Some(1), ..DeviceOptions::default() },
        plan: PlanOptions { context: Some(64), ..PlanOptions::default() },
        text: TextOptions { tokenizer: None, chat_template: Some(template) },
        ..Options::default()
    };
    let generator = Generator::load(&Model::open(fixture("llama")).unwrap(), &options).unwrap();
    generator.prompter().dialect().unwrap();
    generator
}

/// A JSON schema, for an answer and for a tool in three syntaxes. A few tokens of the answer are drawn under it.
pub fn schema(input: &[u8]) -> bool {
    static GENERATORS: LazyLock<Mutex<[Generator; 3]>> =
        LazyLock::new(|| Mutex::new(["", "<function= <parameter=", "<|tool_call>call:"].map(load)));
    let Ok(schema) = serde_json::from_slice::<Value>(input) else { return false };
    let mut generators = GENERATORS.lock().unwrap();
    let question = Conversation { turns: vec![Turn::User("Hi".into())], ..Conversation::default() };
    let tools = vec![tool(schema.clone())];
    let calling = Conversation { tools, tool_choice: ToolChoice::Required, ..question.clone() };
    let _ = generators[input.len() % 3].prompter().conversation(&calling);

    let generator = &mut generators[0];
    let shaped = Conversation { schema: Some(schema), ..question };
    let Ok(prompt) = generator.prompter().conversation(&shaped) else { return false };
    let sampling = Sampling { temperature: Some(20.0), seed: Some(0), ..Sampling::default() };
    let request = Request { max_tokens: Some(12), sampling, ..Request::default() };
    let _ = generator.generate(&prompt, &request, |_| ControlFlow::Continue(()));
    true
}
