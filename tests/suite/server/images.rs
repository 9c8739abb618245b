//! Images in each protocol.

use std::{fs, net::TcpListener};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::served::*;
use crate::{
    support::fixtures,
    vision::{path, plain_png},
};

fn seeing() -> TestServer {
    TestServer::start(fixtures::copy("vision/qwen3_vl"), "--context 1024", |command| command)
}

fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

pub fn block(protocol: &str, file: &[u8]) -> Value {
    let source = json!({ "type": "base64", "media_type": "image/png", "data": BASE64_STANDARD.encode(file) });
    match protocol {
        CHAT => json!({ "type": "image_url", "image_url": { "url": url(file), "detail": "auto" } }),
        RESPONSES => json!({ "type": "input_image", "image_url": url(file) }),
        _ => json!({ "type": "image", "source": source }),
    }
}

/// A question, a call, and a result that has this block.
fn after_a_call(protocol: &str, block: Value) -> Value {
    let call = json!({ "id": "1", "type": "function", "function": { "name": "look", "arguments": "{}" } });
    let [call, result] = match protocol {
        CHAT => [
            json!({ "role": "assistant", "tool_calls": [call] }),
            json!({ "role": "tool", "tool_call_id": "1", "content": [block] }),
        ],
        RESPONSES => [
            json!({ "type": "function_call", "call_id": "1", "name": "look", "arguments": "{}" }),
            json!({ "type": "function_call_output", "call_id": "1", "output": [block] }),
        ],
        _ => [
            json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "look", "input": {} }] }),
            user(json!([{ "type": "tool_result", "tool_use_id": "1", "content": [block] }])),
        ],
    };
    asking(protocol, json!([user("Look."), call, result]))
}

#[test]
fn every_protocol_gives_the_same_prompt_for_an_image_in_a_message_or_a_result() {
    let (server, file) = (seeing(), fs::read(path("wide.png")).unwrap());
    let question =
        |protocol| asking(protocol, json!([user(json!([block(protocol, &file), { "type": "text", "text": "Hm?" }]))]));
    let as_ollama = json!([{ "role": "user", "content": "Hm?", "images": [BASE64_STANDARD.encode(&file)] }]);
    for protocol in CONVERSATIONS {
        server.assert_same_prompt(protocol, question(protocol), asking(CHAT, as_ollama.clone()));
        let plain = after_a_call(CHAT, block(CHAT, &file));
        server.assert_same_prompt(protocol, after_a_call(protocol, block(protocol, &file)), plain);
    }
    let [tokens, _] = server.post(MESSAGES, question(MESSAGES)).prompt_tokens();
    assert_eq!(server.post("/v1/messages/count_tokens", question(MESSAGES)).json()["input_tokens"], tokens);
    let with_result = |file: &[u8]| server.post(CHAT, after_a_call(CHAT, block(CHAT, file))).prompt_tokens();
    let ([dark, _], [light, cached]) = (with_result(&plain_png([20, 20], 0)), with_result(&plain_png([20, 20], 255)));
    assert!(dark == light && cached + 25 < light, "{cached} of {light} tokens were cached");
    assert!(!server.log().contains("left out"), "{}", server.log());
}

#[test]
fn no_url_is_fetched_and_no_path_is_opened() {
    let (server, listener) = (seeing(), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let (address, file) = (format!("http://{}/a.png", listener.local_addr().unwrap()), path("wide.png"));
    for name in [address, format!("file://{}", file.display()), file.display().to_string()] {
        for (protocol, block) in [
            (CHAT, json!({ "type": "image_url", "image_url": { "url": name } })),
            (RESPONSES, json!({ "type": "input_image", "image_url": name })),
            (MESSAGES, json!({ "type": "image", "source": { "type": "url", "url": name } })),
        ] {
            let field = format!("{}[0].content[0]", turns_field(protocol));
            let error = server.assert_refused(protocol, asking(protocol, json!([user(json!([block]))])), &field);
            assert!(error["message"].as_str().unwrap().contains("never fetches a URL or opens a path"), "{error}");
        }
    }
    assert!(listener.accept().is_err());
}

#[test]
fn a_bad_image_is_refused_in_the_question_and_left_out_of_a_result() {
    let (server, whole) = (seeing(), fs::read(path("wide.png")).unwrap());
    for (file, cause) in
        [(&whole[..whole.len() / 2], "cut off"), (b"<html>", "not a PNG"), (&plain_png([900, 2], 0), "200 times")]
    {
        let question = asking(CHAT, json!([user(json!([block(CHAT, file)]))]));
        let error = server.assert_refused(CHAT, question, "messages[0].content[0]");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
        let (reply, log) = server.logging(|| server.post(CHAT, after_a_call(CHAT, block(CHAT, file))));
        assert!(
            reply.status == 200 && log.contains("`messages[2].content[0]` (an image") && log.contains(cause),
            "{log}"
        );
        let next = asking(CHAT, json!([user(json!([block(CHAT, file)])), user("Never mind.")]));
        let (reply, log) = server.logging(|| server.post(CHAT, next));
        assert!(reply.status == 200 && log.contains(cause), "{log}");
    }
    let many = asking(CHAT, json!([user(vec![block(CHAT, &whole); 101])]));
    let error = server.assert_refused(CHAT, many, "messages[0].content[100]");
    assert!(error["message"].as_str().unwrap().contains("at most 100 images"), "{error}");
}

#[test]
fn a_bad_image_is_refused_in_the_question_even_before_a_tool_s_result() {
    let (server, whole) = (seeing(), fs::read(path("wide.png")).unwrap());
    // The first fault shows as the request is read, and the second only when the image is decoded.
    for file in [b"<html>", &whole[..whole.len() / 2]] {
        let mut body = after_a_call(MESSAGES, json!("Done"));
        let result = body["messages"][2]["content"][0].take();
        body["messages"][2]["content"] = json!([block(MESSAGES, file), result, "And this?"]);
        server.assert_refused(MESSAGES, body, "messages[2].content[0]");
    }
}

#[test]
fn a_model_that_reads_only_text_refuses_a_new_image_and_goes_on_after_any_number_of_old_ones() {
    let (server, image) = (TestServer::new("--context 16384"), block(CHAT, &plain_png([8, 8], 0)));
    let error = server.assert_refused(CHAT, asking(CHAT, json!([user(json!([image]))])), "messages[0].content[0]");
    assert!(error["message"].as_str().unwrap().contains("reads only text"), "{error}");
    let later = json!([user(vec![image; 101]), { "role": "assistant", "content": "Yes." }, user("And?")]);
    let (reply, log) = server.logging(|| server.post("/v1/messages/count_tokens", asking(MESSAGES, later)));
    assert!(reply.status == 200 && log.contains("reads only text"), "{log}");
}
