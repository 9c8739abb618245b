//! Filling in the middle of a file.

use std::fs;

use serde_json::{Value, json};

use super::served::*;
use crate::support::fixtures;

const INFILL: &str = "/infill";
const MARKS: [&str; 4] = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"];
const FIRST_MARK: usize = 259;

/// The fixture with Qwen's marks in place of its merges.
fn coder() -> TestServer {
    let folder = fixtures::copy("llama");
    let file = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64().unwrap() < FIRST_MARK as u64);
    tokenizer["model"]["merges"] = json!([]);
    for (mark, id) in MARKS.into_iter().zip(FIRST_MARK..) {
        let token = with(tokenizer["added_tokens"][0].clone(), json!({ "id": id, "content": mark }));
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        tokenizer["model"]["vocab"][mark] = id.into();
    }
    fs::write(file, tokenizer.to_string()).unwrap();
    TestServer::start(folder, "", |command| command)
}

#[test]
fn a_gap_has_the_prompt_that_qwen_documents() {
    let server = coder();
    let complete = |ask| server.post(COMPLETIONS, with(json!({ "max_tokens": 8, "ignore_eos": true }), ask));
    let spelled = complete(json!({ "prompt": "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>" }));
    let ([tokens, _], text) = (spelled.prompt_tokens(), spelled.json()["choices"][0]["text"].take());
    assert_eq!(complete(json!({ "prompt": "def f(", "suffix": "): pass" })).prompt_tokens(), [tokens, tokens - 1]);

    let gap = json!({ "input_prefix": "def f(", "input_suffix": "): pass", "n_predict": 8, "ignore_eos": true });
    let whole = server.post(INFILL, &gap).json();
    assert_eq!(
        [&whole["content"], &whole["tokens_cached"], &whole["stop_type"]],
        [&text, &json!(tokens - 1), &json!("limit")]
    );
    assert_eq!(server.post(INFILL, with(gap.clone(), json!({ "stream": true }))).streamed("/content"), text);

    let spelled = "<|file_sep|>a.py\nx\n<|file_sep|><|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>a";
    let [tokens, _] = complete(json!({ "prompt": spelled })).prompt_tokens();
    let as_llama_vim = json!({ "input_extra": [{ "filename": "a.py", "text": "x" }], "prompt": "a", "n_indent": 4 });
    assert_eq!(server.post(INFILL, with(gap, as_llama_vim)).json()["tokens_cached"], tokens - 1);
    assert!(server.log().contains("`n_indent`"));
}

#[test]
fn a_mark_in_the_file_stays_text_and_one_in_the_answer_ends_it() {
    let server = coder();
    let fill = |prefix: &str| {
        let ask = json!({ "input_prefix": prefix, "input_suffix": "", "logit_bias": [[FIRST_MARK + 3, 1000]] });
        server.post(INFILL, ask).json()
    };
    let [plain, marked] = ["", MARKS[2]].map(fill);
    assert_eq!(marked["tokens_evaluated"], plain["tokens_evaluated"].as_u64().unwrap() + MARKS[2].len() as u64);
    assert_eq!([&plain["content"], &plain["stop_type"]], ["", "eos"]);
    TestServer::new("").assert_refused(INFILL, json!({ "input_prefix": "a", "input_suffix": "b" }), "input_prefix");
}
