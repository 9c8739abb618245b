//! Answers and errors in each protocol's form.

use serde_json::{Value, json};

use super::served::*;

/// Where a whole answer has its text, and where a stream's events have it.
const TEXTS: [(&str, &str, &str); 4] = [
    (CHAT, "/choices/0/message/content", "/choices/0/delta/content"),
    (COMPLETIONS, "/choices/0/text", "/choices/0/text"),
    (RESPONSES, "/output/0/content/0/text", "/delta"),
    (MESSAGES, "/content/0/text", "/delta/text"),
];

fn reference_request(path: &str) -> Value {
    let (system, question) = (&REFERENCE["system"], user(REFERENCE["question"].clone()));
    match path {
        CHAT => json!({ "messages": [{ "role": "system", "content": system }, question], "max_completion_tokens": 24 }),
        COMPLETIONS => json!({ "prompt": REFERENCE["prompt_token_ids"], "max_tokens": 24 }),
        RESPONSES => json!({ "instructions": system, "input": [question], "max_output_tokens": 24 }),
        _ => json!({ "system": system, "messages": [question], "max_tokens": 24 }),
    }
}

#[test]
fn whole_streamed_and_cached_answers_are_those_of_transformers() {
    let server = TestServer::new("");
    let tokens = REFERENCE["prompt_token_ids"].as_array().unwrap().len() as u64;
    for (path, in_whole, in_events) in TEXTS {
        let streamed = server.post(path, with(reference_request(path), json!({ "stream": true })));
        assert_eq!(streamed.streamed(in_events), REFERENCE["text"], "at {path}");
        // Every path is also served without its prefix.
        let whole = server.post(&path["/v1".len()..], reference_request(path));
        assert_eq!(whole.json().pointer(in_whole), Some(&REFERENCE["text"]), "at {path}");
        assert_eq!(whole.prompt_tokens(), [tokens, tokens - 1]);
    }
    assert_eq!(server.post("/messages/count_tokens", reference_request(MESSAGES)).json()["input_tokens"], tokens);
    assert_eq!(server.get("/timings")["generated_tokens"], 8 * 24);
    assert_eq!(server.get("/plan")["context"], 2048);
    assert_eq!(server.get("/models"), server.get("/v1/models"));
    assert!(!server.log().contains(REFERENCE["question"].as_str().unwrap()));
}

#[test]
fn a_reply_repeats_the_model_s_name_that_was_asked_for() {
    let server = TestServer::new("");
    for (path, in_first_event) in
        [(CHAT, "/model"), (COMPLETIONS, "/model"), (RESPONSES, "/response/model"), (MESSAGES, "/message/model")]
    {
        assert_eq!(server.post(path, greeting(path, json!({ "model": "alias" }))).json()["model"], "alias");
        let events = server.post(path, greeting(path, json!({ "model": "alias", "stream": true }))).events();
        assert_eq!(events[0].pointer(in_first_event).unwrap(), "alias");
        assert_eq!(
            server.post(path, greeting(path, json!({}))).json()["model"],
            server.get("/models")["data"][0]["id"]
        );
    }
}

#[test]
fn a_prompt_past_the_context_is_reported_in_the_form_that_each_client_acts_on() {
    let server = TestServer::new("--context 64");
    // The longer one is refused without being counted.
    for text in ["x".repeat(100), " ".repeat(100_000)] {
        for path in CONVERSATIONS {
            let field = turns_field(path);
            let body = json!({ field: [user(&*text)], "stream": path != RESPONSES });
            let error = server.assert_refused(path, body, field);
            assert_eq!(error["code"], "context_length_exceeded");
            assert!(error["message"].as_str().unwrap().starts_with("prompt is too long"), "{error}");
        }
        let (reply, log) = server.logging(|| server.post(RESPONSES, json!({ "input": text, "stream": true })));
        let [created, .., failed] = &reply.events()[..] else { panic!("{}", reply.text) };
        assert_eq!([&created["type"], &failed["type"]], ["response.created", "response.failed"]);
        assert_eq!(failed["response"]["error"]["code"], "context_length_exceeded");
        assert!(log.starts_with("status 400 for /v1/responses: prompt is too long"), "{log}");
    }
}

#[test]
fn each_protocol_has_its_own_default_and_switches_for_thinking() {
    let server =
        TestServer::with_template("{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}");
    let thinks = |path, more| {
        let reply = server.post(path, greeting(path, with(more, json!({ "max_tokens": 16 })))).json();
        match path {
            CHAT => reply["choices"][0]["message"]["reasoning_content"].is_string(),
            RESPONSES => reply["output"][0]["type"] == "reasoning",
            _ => reply["content"][0]["type"] == "thinking",
        }
    };
    assert_eq!(CONVERSATIONS.map(|path| thinks(path, json!({}))), [true, true, false]);
    for path in CONVERSATIONS {
        for (more, expected) in [
            (json!({ "thinking": { "type": "adaptive" } }), true),
            (json!({ "thinking": { "type": "enabled", "budget_tokens": 1024 } }), true),
            (json!({ "thinking": { "type": "disabled" } }), false),
            (json!({ "reasoning_effort": "none" }), false),
            (json!({ "reasoning": { "effort": "none" } }), false),
            (json!({ "chat_template_kwargs": { "enable_thinking": true }, "reasoning_effort": "none" }), true),
            (json!({ "enable_thinking": false }), false),
        ] {
            assert_eq!(thinks(path, more.clone()), expected, "{more} at {path}");
        }
    }
}

#[test]
fn each_protocol_s_effort_reaches_the_template() {
    let server =
        TestServer::with_template("{{ messages[0].content }} Reasoning: {{ reasoning_effort | default('medium') }}");
    for (path, more) in [
        (CHAT, json!({ "reasoning_effort": "high" })),
        (RESPONSES, json!({ "reasoning": { "effort": "high" } })),
        (MESSAGES, json!({ "thinking": { "type": "adaptive" }, "output_config": { "effort": "high" } })),
    ] {
        let [tokens, _] = server.post(path, greeting(path, more)).prompt_tokens();
        let written = server.post(COMPLETIONS, json!({ "prompt": "Hi Reasoning: high", "max_tokens": 1 }));
        assert_eq!(written.prompt_tokens(), [tokens, tokens - 1], "at {path}");
    }
}
