//! `/metrics`, `/tokenize` and `/detokenize`.

use serde_json::json;

use super::served::*;
use crate::support::command::assert_mentions;

#[test]
fn metrics_count_what_was_answered() {
    let server = TestServer::new("");
    let [tokens, _] = server.post(CHAT, greeting(CHAT, json!({ "max_tokens": 5, "ignore_eos": true }))).prompt_tokens();
    server.await_count("running", 0);
    let (text, name) = (server.send("/metrics", &[], b"").unwrap().text, server.get("/models")["data"][0]["id"].take());
    let counts = [
        ("model_loaded", 1),
        ("requests_answered_total", 1),
        ("generated_tokens_total", 5),
        ("prompt_tokens_total", tokens),
    ];
    for (metric, count) in counts {
        assert_mentions(&text, &[&format!("\noffload_{metric}{{model={name}}} {count}\n")]);
    }
    assert_mentions(&text, &["# TYPE offload_tier_busy_seconds_total counter", r#",tier="cpu",phase="decode"} 0."#]);
}

#[test]
fn text_becomes_the_tokens_of_transformers_and_comes_back() {
    let server = TestServer::new("");
    let ids = &REFERENCE["prompt_token_ids"];
    let text = server.post("/detokenize", json!({ "tokens": ids })).json()["content"].take();
    assert_mentions(text.as_str().unwrap(), &[REFERENCE["question"].as_str().unwrap()]);
    assert_eq!(server.post("/tokenize", json!({ "content": text })).json()["tokens"], *ids);
    let pieces = server.post("/tokenize", json!({ "content": "Aé", "with_pieces": true })).json()["tokens"].take();
    assert_eq!([0, 1, 2].map(|index| pieces[index]["piece"].clone()), [json!("A"), json!([0xc3]), json!([0xa9])]);
    server.assert_refused("/tokenize", json!({ "content": "a".repeat(3 << 20) }), "content");
    server.assert_refused("/detokenize", json!({ "tokens": [300] }), "tokens");
}
