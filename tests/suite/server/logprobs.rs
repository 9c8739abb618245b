//! Log-probabilities, echoes, and several answers to one request.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::served::*;
use crate::support::fixtures::Fixture;

/// transformers' tokens, and its log-probabilities after each.
fn reference() -> (Vec<u32>, Vec<Vec<f64>>) {
    let reference = Fixture::named("llama").reference();
    let rows = reference.logits.chunks(reference.logits.len() / reference.tokens.len()).map(|logits| {
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        logits.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
    });
    (reference.tokens.clone(), rows.collect())
}

fn list(value: &Value) -> &Vec<Value> {
    value.as_array().unwrap()
}

#[track_caller]
fn assert_close(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() < 1e-3, "{value} is not {expected}");
}

#[test]
fn a_list_of_prompts_is_scored_as_transformers_scores_it() {
    let (server, (tokens, rows)) = (TestServer::new("--parallel 2"), reference());
    let lengths = [tokens.len(), 1, 70, 2, 70];
    let prompts = lengths.map(|length| &tokens[..length]);
    let ask = json!({ "prompt": prompts, "echo": true, "logprobs": 3, "max_tokens": 1 });
    // The second time, the cache has every prompt.
    for _ in 0..2 {
        let reply = server.post(COMPLETIONS, &ask).json();
        assert_eq!(reply["usage"]["prompt_tokens"], lengths.iter().sum::<usize>());
        for (index, length) in lengths.into_iter().enumerate() {
            let scores = &reply["choices"][index]["logprobs"];
            assert_eq!((list(&scores["tokens"]).len(), &scores["token_logprobs"][0]), (length + 1, &Value::Null));
            for position in 1..=length {
                let mut falling = rows[position - 1].clone();
                falling.sort_by(|a, b| b.total_cmp(a));
                let own = if position < length { rows[position - 1][tokens[position] as usize] } else { falling[0] };
                assert_close(&scores["token_logprobs"][position], own);
                let listed = scores["top_logprobs"][position].as_object().unwrap();
                assert!((3..=4).contains(&listed.len()));
                listed.values().zip(&falling[..3]).for_each(|(value, &expected)| assert_close(value, expected));
            }
        }
    }
}

#[test]
fn an_echo_is_the_prompt_and_its_offsets_count_characters() {
    let server = TestServer::new("");
    let ask = json!({ "prompt": "Né à", "echo": true, "logprobs": 0, "max_tokens": 0 });
    let choice = server.post(COMPLETIONS, &ask).json()["choices"][0].take();
    assert_eq!(choice["text"], "Né à");
    let pairs = list(&choice["logprobs"]["tokens"]).iter().zip(list(&choice["logprobs"]["text_offset"]));
    let starts: Vec<_> =
        pairs.filter(|(token, _)| *token == r"bytes:\xc3").map(|(_, at)| at.as_u64().unwrap()).collect();
    assert_eq!(starts[1] - starts[0], 2);
    let stream = server.post(COMPLETIONS, with(ask, json!({ "stream": true })));
    assert_eq!(stream.streamed("/choices/0/text"), "Né à");
    assert_eq!(stream.events().last().unwrap()["choices"][0]["logprobs"], choice["logprobs"]);
}

#[test]
fn a_chat_s_log_probabilities_spell_its_text_whole_and_streamed() {
    let server = TestServer::new("");
    let messages = json!([{ "role": "system", "content": REFERENCE["system"] }, user(REFERENCE["question"].clone())]);
    let ask = json!({ "messages": messages, "max_tokens": 24, "logprobs": true, "top_logprobs": 2 });
    let whole = server.post(CHAT, &ask).json()["choices"][0]["logprobs"]["content"].take();
    let bytes = list(&whole).iter().flat_map(|entry| list(&entry["bytes"])).map(|byte| byte.as_u64().unwrap() as u8);
    assert_eq!(String::from_utf8_lossy(&Vec::from_iter(bytes)), REFERENCE["text"].as_str().unwrap());
    for entry in list(&whole) {
        assert_eq!((list(&entry["top_logprobs"]).len(), &entry["top_logprobs"][0]["logprob"]), (2, &entry["logprob"]));
    }
    let events = server.post(CHAT, with(ask, json!({ "stream": true }))).events();
    let streamed = events.iter().filter_map(|event| event["choices"][0]["logprobs"]["content"].as_array()).flatten();
    assert_eq!(streamed.cloned().collect::<Value>(), whole);
}

#[test]
fn each_of_n_answers_has_its_own_seed_and_its_prompt_counts_once() {
    let server = TestServer::new("--parallel 3");
    let ask =
        json!({ "prompt": ["Hi", "Ho"], "n": 4, "seed": 9, "temperature": 5, "max_tokens": 12, "ignore_eos": true });
    let reply = server.post(COMPLETIONS, &ask).json();
    let texts: Vec<&str> = list(&reply["choices"]).iter().map(|choice| choice["text"].as_str().unwrap()).collect();
    assert_eq!(HashSet::<_>::from_iter(&texts[..4]).len(), 4);
    let alone = server.post(COMPLETIONS, with(ask.clone(), json!({ "prompt": "Ho", "n": 1, "seed": 11 }))).json();
    assert_eq!(alone["choices"][0]["text"], texts[6]);
    assert_eq!(reply["usage"]["completion_tokens"], 8 * 12);
    assert_eq!(reply["usage"]["prompt_tokens"], 2 * alone["usage"]["prompt_tokens"].as_u64().unwrap());

    let streaming = json!({ "stream": true, "stream_options": { "include_usage": true } });
    let mut events = server.post(COMPLETIONS, with(ask, streaming)).events();
    assert_eq!(events.pop().unwrap()["usage"]["total_tokens"], reply["usage"]["total_tokens"]);
    let mut streamed = vec![String::new(); 8];
    for choice in events.iter().map(|event| &event["choices"][0]) {
        streamed[choice["index"].as_u64().unwrap() as usize] += choice["text"].as_str().unwrap();
    }
    assert_eq!(streamed, texts);
    assert_eq!(server.get("/timings")["answered"], 3);
}

#[test]
fn a_request_for_many_answers_lets_others_pass_and_ends_with_its_client() {
    let server = TestServer::new("--parallel 2");
    let many = json!({ "prompt": vec!["Hi"; 16], "n": 128, "max_tokens": 50, "ignore_eos": true });
    let client = server.begin(COMPLETIONS, &many, None);
    until(|| (server.get("/timings")["generated_tokens"] != 0).then_some(()));
    assert_eq!(server.post(CHAT, greeting(CHAT, json!({}))).status, 200);
    assert_eq!(server.get("/timings")["answered"], 1);
    drop(client);
    server.await_count("cancelled", 1);
    server.await_count("running", 0);
}
