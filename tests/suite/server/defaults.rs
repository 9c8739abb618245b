//! The server's flags as defaults for requests, and budgets for thinking.

use std::fs;

use serde_json::{Value, json};

use super::served::*;
use crate::support::{
    command::{assert_refused, json_of, offload},
    fixtures,
};

/// Token 35 is `A`, and 36 is `B`.
const SAYS_AB: &str = "--logit-bias 35+200 -l 36+100 --presence-penalty 150 --max-tokens 2";
const THINKER: &str =
    "{{ messages[0].content }}{{ reasoning_effort }}{% if enable_thinking is not false %}<think>{% endif %}";

fn message(server: &TestServer, more: Value) -> Value {
    server.post(CHAT, with(json!({ "messages": [user("Hi")] }), more)).json()["choices"][0]["message"].take()
}

#[test]
fn a_flag_is_a_default_that_a_request_overrides() {
    let server = TestServer::new(SAYS_AB);
    let asks = [json!({}), json!({ "presence_penalty": 0, "max_tokens": 3 }), json!({ "logit_bias": { "37": 999 } })];
    assert_eq!(asks.map(|more| message(&server, more)["content"].take()), ["AB", "AAA", "CC"]);
    let stopped = TestServer::new(&format!("{SAYS_AB} --stop B"));
    assert_eq!([json!({}), json!({ "stop": [] })].map(|more| message(&stopped, more)["content"].take()), ["A", "AB"]);

    let held = TestServer::new(r#"--json-schema {"const":7} --logit-bias 35+200 -n 3"#);
    let asks = [json!({}), json!({ "json_schema": { "const": 8 } }), json!({ "response_format": { "type": "text" } })];
    assert_eq!(asks.map(|more| message(&held, more)["content"].take()), ["7", "8", "AAA"]);
}

#[test]
fn run_takes_the_same_flags() {
    let run = |flags: &str| offload("run", fixtures::path("llama"), &format!("Hi --gpu off --temperature 0 {flags}"));
    assert_eq!(json_of(&mut run(SAYS_AB))["text"], "AB");
    assert_eq!(json_of(&mut run(&format!("{SAYS_AB} -l 35-inf")))["token_ids"][0], 36);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}{\"const\": [7]}\r\n").unwrap();
    assert_eq!(json_of(run("--json-schema-file").arg(file.path()))["text"], "[7]");
    for (flags, cause) in
        [("-l 35", "signed amount"), ("-j [1]", "not a JSON object"), ("-j {} --raw", "cannot be used")]
    {
        assert_refused(&mut run(flags), 2, &[cause]);
    }
}

fn thinker(flags: &str) -> TestServer {
    let folder = fixtures::copy("llama");
    fs::write(folder.path().join("chat_template.jinja"), THINKER).unwrap();
    TestServer::start(folder, &format!("--logit-bias 35+200 --max-tokens 20 {flags}"), |command| command)
}

#[test]
fn thinking_is_off_or_ends_with_its_budget() {
    let thought = |server: &TestServer, more| {
        let message = message(server, more);
        let [thinking, text] = ["reasoning_content", "content"].map(|key| message[key].as_str().unwrap_or_default());
        (thinking.len(), text.starts_with('A'))
    };
    let off = thinker("--think off");
    assert_eq!(
        [json!({}), json!({ "enable_thinking": true })].map(|more| thought(&off, more)),
        [(0, true), (20, false)]
    );
    let budgeted = thinker("--think-budget 5");
    for (more, expected) in [
        (json!({}), (5, true)),
        (json!({ "thinking": { "type": "enabled", "budget_tokens": 2 } }), (2, true)),
        (json!({ "reasoning": { "max_tokens": 0 } }), (0, true)),
        (json!({ "reasoning_budget_tokens": -1 }), (20, false)),
    ] {
        assert_eq!(thought(&budgeted, more.clone()), expected, "{more}");
    }
    // Messages are answered without thinking, unless the server is told otherwise.
    let first_block =
        |server: &TestServer| server.post(MESSAGES, greeting(MESSAGES, json!({}))).json()["content"][0]["type"].take();
    assert_eq!([&budgeted, &thinker("--reasoning-effort high")].map(first_block), ["text", "thinking"]);
}
