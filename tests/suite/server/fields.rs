//! Each field of a request is honoured, refused by name, or logged.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::served::*;
use crate::support::command::assert_mentions;

const PATHS: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];

fn content(server: &TestServer, more: Value) -> String {
    let reply = server.post(CHAT, greeting(CHAT, with(json!({ "max_tokens": 24 }), more))).json();
    reply["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
}

#[test]
fn a_seed_of_minus_one_is_random_and_any_other_repeats() {
    let server = TestServer::new("--seed 7");
    let answers = |seed: Value| -> HashSet<String> {
        (0..3).map(|_| content(&server, json!({ "seed": seed, "temperature": 5, "ignore_eos": true }))).collect()
    };
    let counts = [json!(-1), json!(null), json!(-2), json!(u64::MAX), json!(3.0)].map(|seed| answers(seed).len());
    assert_eq!(counts, [3, 1, 1, 1, 1]);
}

#[test]
fn what_llama_server_takes_is_taken() {
    let server = TestServer::new("--context 64");
    for path in [CHAT, COMPLETIONS] {
        for limit in [json!({ "max_tokens": -1 }), json!({ "n_predict": -1 }), json!({ "max_tokens": 1e12 })] {
            let reply = server.post(path, greeting(path, with(limit, json!({ "ignore_eos": true })))).json();
            assert_eq!(reply["usage"]["total_tokens"], 64);
        }
    }
    // Token 35 is `A`, and 36 is `B`.
    let biases =
        json!({ "logit_bias": [[35, 200], [36, 100]], "presence_penalty": 150, "max_tokens": 2, "stop": [""] });
    assert_eq!(content(&server, biases), "AB");
    let first = REFERENCE["token_ids"][0].to_string();
    let ask = json!({ "prompt": REFERENCE["prompt_token_ids"], "max_tokens": 8, "logit_bias": { first: false } });
    let text = server.post(COMPLETIONS, ask).json()["choices"][0]["text"].take();
    assert!(!REFERENCE["text"].as_str().unwrap().starts_with(text.as_str().unwrap()));
}

#[test]
fn a_schema_is_enforced_under_each_of_its_names() {
    let server = TestServer::new("");
    let schema = json!({ "const": { "sky": "blue" } });
    let format = json!({ "type": "json_schema", "schema": schema });
    for more in [
        json!({ "json_schema": schema }),
        json!({ "json_schema": schema, "response_format": { "type": "json_object" } }),
        json!({ "guided_json": schema }),
        json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "n", "schema": schema } } }),
        json!({ "text": { "format": format } }),
        json!({ "output_config": { "format": format } }),
        json!({ "output_format": format }),
    ] {
        for path in CONVERSATIONS {
            let reply = server.post(path, greeting(path, with(more.clone(), json!({ "max_tokens": 30 }))));
            assert_mentions(&reply.text, &[r#""{\"sky\": \"blue\"}""#]);
        }
    }
    for (name, value) in [("json_schema", schema), ("response_format", format)] {
        server.assert_refused(COMPLETIONS, greeting(COMPLETIONS, json!({ name: value })), name);
    }
}

#[test]
fn a_field_that_would_change_the_answer_is_refused_unless_it_is_off() {
    let server = TestServer::new("");
    for (name, on, off) in [
        ("grammar", json!("root ::= \"yes\""), json!("")),
        ("guided_regex", json!("a+"), json!(null)),
        ("n", json!(2), json!(1)),
        ("logprobs", json!(0), json!(false)),
        ("top_logprobs", json!(5), json!(0)),
        ("typical_p", json!(0.5), json!(1.0)),
        ("top_n_sigma", json!(1), json!(-1)),
        ("mirostat", json!(2), json!(0)),
        ("dry_multiplier", json!(0.8), json!(0.0)),
        ("stop_token_ids", json!([5]), json!([])),
        ("echo", json!(true), json!(false)),
        ("functions", json!([{ "name": "f" }]), json!([])),
        ("modalities", json!(["text", "audio"]), json!(["text"])),
        ("reasoning_budget_tokens", json!(0), json!(-1)),
        ("add_generation_prompt", json!(false), json!(true)),
        ("include", json!(["message.output_text.logprobs"]), json!(["reasoning.encrypted_content"])),
    ] {
        let honoured_at: &[&str] = match name {
            "n" | "logprobs" => &[CHAT, COMPLETIONS],
            "top_logprobs" => &[CHAT],
            "echo" => &[COMPLETIONS],
            "reasoning_budget_tokens" => &CONVERSATIONS,
            _ => &[],
        };
        for path in PATHS {
            if !honoured_at.contains(&path) {
                server.assert_refused(path, greeting(path, json!({ name: on })), name);
            }
            assert_eq!(server.post(path, greeting(path, json!({ name: off }))).status, 200, "{name} at {path}");
        }
    }
    assert!(!server.log().contains("left out"));
}

#[test]
fn a_field_that_is_not_known_is_logged() {
    let server = TestServer::new("");
    let more = json!({ "novelty": 1, "text": { "verbosity": "low" }, "a secret, as a key": 1, "user": "secret" });
    let (reply, log) = server.logging(|| server.post(RESPONSES, greeting(RESPONSES, more)));
    assert_eq!(reply.status, 200);
    assert_mentions(&log, &["left out", "`novelty`", "`text.verbosity`", "an unknown field"]);
    assert!(!log.contains("secret") && !log.contains("`user`"), "{log}");
}

#[test]
fn every_400_names_its_field_and_is_logged_without_the_user_s_text() {
    let server =
        TestServer::with_template("{{ raise_exception(messages[0].content) if fail else messages[0].content }}");
    let message = |fields: Value| json!({ "messages": [with(user("secret"), fields)] });
    let tool = |fields: Value| json!({ "tools": [{ "type": "function", "function": fields }] });
    for (more, field) in [
        (json!({ "max_tokens": -2 }), "max_tokens"),
        (json!({ "max_tokens": "secret" }), "max_tokens"),
        (json!({ "temperature": -1 }), "temperature"),
        (json!({ "top_p": 2 }), "top_p"),
        (json!({ "repetition_penalty": 0 }), "repetition_penalty"),
        (json!({ "repeat_penalty": 1.1, "repeat_last_n": 64 }), "repeat_last_n"),
        (json!({ "repeat_penalty": 1e38 }), "repeat_penalty"),
        (json!({ "presence_penalty": 1e30 }), "presence_penalty"),
        (json!({ "seed": 0.5 }), "seed"),
        (json!({ "stream": "secret" }), "stream"),
        (json!({ "model": ["secret"] }), "model"),
        (json!({ "stop": [1] }), "stop"),
        (json!({ "stop": vec!["secret"; 65] }), "stop"),
        (json!({ "stop_sequences": ["secret".repeat(200)] }), "stop_sequences"),
        (json!({ "logit_bias": { "secret": 1 } }), "logit_bias"),
        (json!({ "logit_bias": { "300": 1 } }), "logit_bias"),
        (json!({ "reasoning": "secret" }), "reasoning"),
        (json!({ "messages": null }), "messages"),
        (json!({ "messages": "secret" }), "messages"),
        (message(json!({ "role": "secret" })), "messages[0].role"),
        (message(json!({ "content": { "secret": 1 } })), "messages[0].content"),
        (message(json!({ "content": [{ "type": "text" }] })), "messages[0].content[0].text"),
        (message(json!({ "role": "assistant", "tool_calls": [{}] })), "messages[0].tool_calls[0].function.name"),
        (with(message(json!({})), json!({ "chat_template_kwargs": { "fail": true } })), "messages"),
        (tool(json!({ "name": "secret", "parameters": 1 })), "tools[0].function.parameters"),
        (json!({ "tools": vec![json!({ "name": "secret" }); 10_001] }), "tools[10000]"),
        (message(json!({ "role": "assistant", "prefix": true })), "messages[0].prefix"),
        (json!({ "continue_final_message": true }), "continue_final_message"),
        (json!({ "tool_choice": "secret" }), "tool_choice"),
        (json!({ "tool_choice": { "type": "function", "name": "secret" } }), "tool_choice"),
        (json!({ "response_format": { "type": "secret" } }), "response_format.type"),
        (json!({ "json_schema": { "type": "secret" } }), "json_schema"),
        (json!({ "json_schema": { "const": 1 }, "guided_json": { "const": 2 } }), "guided_json"),
    ] {
        server.assert_refused(CHAT, greeting(CHAT, more.clone()), field);
        server.assert_refused(MESSAGES, greeting(MESSAGES, more), field);
    }
    for (path, more, field) in [
        (COMPLETIONS, json!({ "prompt": ["secret", {}] }), "prompt"),
        (COMPLETIONS, json!({ "prompt": vec!["secret"; 2049] }), "prompt"),
        (COMPLETIONS, json!({ "n": 129 }), "n"),
        (COMPLETIONS, json!({ "logprobs": 21 }), "logprobs"),
        (COMPLETIONS, json!({ "prompt": vec![5; 2000], "n": 128, "echo": true, "logprobs": 5 }), "echo"),
        (CHAT, json!({ "n": 0 }), "n"),
        (CHAT, json!({ "top_logprobs": -1 }), "top_logprobs"),
        (COMPLETIONS, json!({ "prompt": [300] }), "prompt"),
        (COMPLETIONS, json!({ "suffix": "secret" }), "suffix"),
        (RESPONSES, json!({ "previous_response_id": "secret" }), "previous_response_id"),
        (RESPONSES, json!({ "prompt": { "id": "secret" } }), "prompt"),
        (RESPONSES, json!({ "input": [{ "type": "item_reference", "id": "secret" }] }), "input[0]"),
    ] {
        server.assert_refused(path, greeting(path, more), field);
    }
    assert!(!server.log().contains("secret"), "{}", server.log());
}
