//! The prompts that conversations become. Each is compared with a plain chat that must have the same prompt.

use serde_json::{Value, json};

use super::{images, served::*};
use crate::{support::command::assert_mentions, vision::plain_png};

const NO_IMAGE: &str = "[An image was left out: this model reads only text.]";

fn image(path: &str) -> Value {
    images::block(path, &plain_png([8, 8], 0))
}

fn assistant(text: &str) -> Value {
    json!({ "role": "assistant", "content": text })
}

/// A call of `f` with these arguments, and its result.
fn round_trip(path: &str, arguments: Value, result: Value) -> [Value; 2] {
    let call = json!({ "name": "f", "arguments": arguments });
    match path {
        CHAT => [
            json!({ "role": "assistant", "tool_calls": [{ "id": "1", "type": "function", "function": call }] }),
            json!({ "role": "tool", "tool_call_id": "1", "content": result }),
        ],
        RESPONSES => [
            with(call, json!({ "type": "function_call", "call_id": "1" })),
            json!({ "type": "function_call_output", "call_id": "1", "output": result }),
        ],
        _ => [
            json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "f", "input": arguments }] }),
            user(json!([{ "type": "tool_result", "tool_use_id": "1", "content": result }])),
        ],
    }
}

#[test]
fn an_attachment_is_refused_in_the_last_user_message() {
    let server = TestServer::new("");
    for path in CONVERSATIONS {
        let field = format!("{}[0].content[1]", turns_field(path));
        for attachment in [image(path), json!({ "type": "input_audio" }), json!({ "type": "document" })] {
            let shown = user(json!([{ "type": "text", "text": "What is this?" }, attachment]));
            server.assert_refused(path, asking(path, json!([shown])), &field);
            let reminder = json!({ "role": "system", "content": "Be brief." });
            server.assert_refused(path, asking(path, json!([shown, reminder])), &field);
        }
    }
    let prefilled = json!([user(json!([image(MESSAGES)])), assistant("It shows")]);
    server.assert_refused(MESSAGES, asking(MESSAGES, prefilled), "messages[0].content[0]");
}

#[test]
fn an_earlier_image_is_left_out_and_logged() {
    let server = TestServer::new("");
    for path in CONVERSATIONS {
        let shown = user(json!([image(path)]));
        let [call, result] = round_trip(path, json!({}), json!([images::block(path, &plain_png([8, 8], 255))]));
        let [plain_call, plain_result] = round_trip(CHAT, json!({}), json!(NO_IMAGE));
        for (turns, plain) in [
            (json!([shown, assistant("No."), user("Oh")]), json!([user(NO_IMAGE), assistant("No."), user("Oh")])),
            // As a client sends it after a refusal.
            (json!([shown, user("Oh")]), json!([user(NO_IMAGE), user("Oh")])),
            (json!([shown, call, result]), json!([user(NO_IMAGE), plain_call, plain_result])),
        ] {
            let compare = || server.assert_same_prompt(path, asking(path, turns), json!({ "messages": plain }));
            assert_mentions(
                &server.logging(compare).1,
                &["left out", "[0].content[0]` (an image: this model reads only text)"],
            );
        }
    }
}

#[test]
fn half_an_emoji_becomes_the_replacement_character() {
    let server = TestServer::new("");
    let (written, meant) = (r"a\ud83d b\ude00 \ud83d\ud83d\ude00 \\ud83d\uD83D", "a� b� �😀 \\ud83d�");
    for path in CONVERSATIONS {
        let body = asking(path, json!([user("HERE")])).to_string().replace("HERE", written);
        server.assert_same_prompt(path, body, json!({ "messages": [user(meant)] }));
    }
    // Arguments are JSON inside a string.
    let [call, result] = round_trip(CHAT, json!(format!(r#"{{"text": "{written}"}}"#)), json!("Done"));
    let [plain_call, _] = round_trip(CHAT, json!({ "text": meant }), json!("Done"));
    let plain = json!({ "messages": [user("Hi"), plain_call, result] });
    server.assert_same_prompt(CHAT, asking(CHAT, json!([user("Hi"), call, result])), plain);
}

#[test]
fn arguments_that_were_cut_short_reach_the_prompt() {
    let server = TestServer::new("");
    let cut = r#"{"city": "Os"#;
    let [call, result] = round_trip(CHAT, json!(cut), json!("Error"));
    let [plain_call, _] = round_trip(CHAT, json!({ "arguments": cut }), json!("Error"));
    let plain = json!({ "messages": [user("Hi"), plain_call, result] });
    server.assert_same_prompt(CHAT, asking(CHAT, json!([user("Hi"), call, result])), plain);
}

#[test]
fn blocks_keep_their_order_and_all_their_text() {
    let server = TestServer::new("");
    let text = |text: &str| json!({ "type": "text", "text": text });
    let [call, _] = round_trip(MESSAGES, json!({}), json!(null));
    let blocks = json!([
        text("Before"),
        { "type": "tool_result", "tool_use_id": "1", "content": "Rain", "is_error": true },
        { "type": "document", "title": "Title", "source": { "type": "text", "data": "Data" } },
        { "type": "search_result", "title": "Found", "source": "There", "content": [text("This")] },
    ]);
    let system = json!([text("x-anthropic-billing-header: 1"), text("A")]);
    let body = with(asking(MESSAGES, json!([user("Hi"), call, user(blocks)])), json!({ "system": system }));
    let [plain_call, result] = round_trip(CHAT, json!({}), json!("Error: Rain"));
    let after = user("Title\nData\nFound\nThere\nThis");
    let plain = json!([{ "role": "system", "content": "A" }, user("Hi"), plain_call, user("Before"), result, after]);
    server.assert_same_prompt(MESSAGES, body, json!({ "messages": plain }));
}

#[test]
fn leading_system_and_developer_messages_become_one() {
    let server = TestServer::new("");
    let apart = json!([{ "role": "system", "content": "A" }, { "role": "developer", "content": "B" }, user("Hi")]);
    let joined = json!([{ "role": "system", "content": "A\n\nB" }, user("Hi")]);
    for path in CONVERSATIONS {
        server.assert_same_prompt(path, asking(path, apart.clone()), json!({ "messages": joined }));
    }
}

#[test]
fn a_last_message_of_the_model_s_is_carried_on_where_that_is_asked() {
    let server = TestServer::new("");
    let turns = json!([user("Hi"), assistant("Well")]);
    let prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell";
    let continued = json!({ "messages": turns, "continue_final_message": true, "add_generation_prompt": false });
    server.assert_same_prompt(COMPLETIONS, json!({ "prompt": prompt, "max_tokens": 1 }), continued.clone());
    server.assert_same_prompt(MESSAGES, asking(MESSAGES, turns), continued);
}
