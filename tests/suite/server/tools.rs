//! Tools in namespaces, tools that take plain text, and tools that a search finds.

use serde_json::{Value, json};

use super::served::*;
use crate::{support::command::assert_mentions, text::histories::templates::BARE_KEYS};

fn function(name: &str) -> Value {
    json!({ "type": "function", "name": name, "parameters": { "properties": { "city": { "enum": ["Oslo"] } }, "required": ["city"] } })
}

fn weather() -> Value {
    json!({ "type": "namespace", "name": "mcp__weather", "description": "", "tools": [function("forecast")] })
}

/// The one item of a response, which must be the same whole and streamed, and the events.
fn only_item(server: &TestServer, body: &Value) -> (Value, HttpReply) {
    let streamed = server.post(RESPONSES, with(body.clone(), json!({ "stream": true })));
    let events = streamed.events();
    let done = events.iter().find(|event| event["type"] == "response.output_item.done").unwrap();
    assert_eq!(events.last().unwrap()["response"]["output"], json!([done["item"]]));
    let ids = json!({ "id": done["item"]["id"], "call_id": done["item"]["call_id"] });
    let whole = server.post(RESPONSES, body).json()["output"][0].take();
    assert_eq!(with(whole, ids), done["item"]);
    (done["item"].clone(), streamed)
}

/// Fails unless a second turn with these items finds the first turn and its answer cached.
#[track_caller]
fn assert_carries_on(server: &TestServer, first: &Value, items: [Value; 2]) {
    let [tokens, _] = server.post(RESPONSES, first).prompt_tokens();
    let [call, output] = items;
    let second = json!({ "input": [user("Hi"), call, output], "tool_choice": "auto", "max_tokens": 1 });
    let [_, cached] = server.post(RESPONSES, with(first.clone(), second)).prompt_tokens();
    assert!(cached >= tokens, "{cached} of {tokens}");
}

#[test]
fn a_call_in_a_namespace_comes_back_with_both_names() {
    let server = TestServer::new("");
    // The first has the name that the model would otherwise know the second by.
    let tools = json!([function("mcp__weather__forecast"), weather(), { "type": "web_search" }]);
    let choice = json!({ "type": "function", "namespace": "mcp__weather", "name": "forecast" });
    let body = greeting(RESPONSES, json!({ "tools": tools, "tool_choice": choice, "max_tokens": 200 }));
    let (call, _) = only_item(&server, &body);
    let fields = ["type", "namespace", "name", "arguments"].map(|key| &call[key]);
    assert_eq!(fields, ["function_call", "mcp__weather", "forecast", r#"{"city": "Oslo"}"#]);
    let output = json!({ "type": "function_call_output", "call_id": call["call_id"], "output": "Rain" });
    assert_carries_on(&server, &body, [call, output]);
    assert_mentions(&server.log(), &["`tools[2]` (a built-in tool)"]);
}

#[test]
fn the_model_sees_every_kind_of_tool_and_call_as_a_function() {
    let server = TestServer::new("");
    let format = json!({ "type": "grammar", "syntax": "regex", "definition": "[a-z]+" });
    let input = json!([
        { "type": "additional_tools", "role": "developer", "tools": [weather()] },
        user("Hi"),
        { "type": "function_call", "call_id": "1", "namespace": "mcp__weather", "name": "forecast", "arguments": "{}" },
        { "type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a \"b\"\n" },
        { "type": "function_call_output", "call_id": "1", "output": "Rain" },
        { "type": "custom_tool_call_output", "call_id": "2", "output": [{ "type": "input_text", "text": "Done" }] },
    ]);
    let body = json!({ "tools": [{ "type": "custom", "name": "patch", "format": format }], "input": input });

    let text = json!({ "type": "string", "description": "The tool's whole input, as plain text" });
    let patch = json!({
        "name": "patch",
        "description": "The input must match this regex grammar:\n[a-z]+",
        "parameters": { "type": "object", "properties": { "input": text }, "required": ["input"] },
    });
    let calls = json!([
        { "id": "1", "function": { "name": "mcp__weather__forecast", "arguments": {} } },
        { "id": "2", "function": { "name": "patch", "arguments": { "input": "a \"b\"\n" } } },
    ]);
    let messages = json!([
        user("Hi"),
        { "role": "assistant", "tool_calls": calls },
        { "role": "tool", "tool_call_id": "1", "content": "Rain" },
        { "role": "tool", "tool_call_id": "2", "content": "Done" },
    ]);
    let plain = json!({ "tools": [patch, function("mcp__weather__forecast")], "messages": messages });
    server.assert_same_prompt(RESPONSES, greeting(RESPONSES, body), plain);
}

#[test]
fn a_custom_tool_gets_its_raw_input_whole_and_streamed() {
    // The pieces of the first input end inside escapes, and between the halves of an emoji.
    let server = TestServer::scripted(&[
        "<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"in",
        r#"put": "*** Begin\"#,
        r#"n\"a\\b\" \u00"#,
        r"e9 \ud83d",
        r"\ude00 \ud83d",
        "!\"}}\n</tool_call>",
        "<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"text\": \"Other key\"}}\n</tool_call>",
    ]);
    let tool = json!({ "type": "custom", "name": "patch" });
    for (pieces, input) in [(0..6, "*** Begin\n\"a\\b\" é 😀 �!"), (6..7, "Other key")] {
        let body = greeting(RESPONSES, with(saying(pieces.clone()), json!({ "tools": [tool] })));
        let (call, streamed) = only_item(&server, &body);
        assert_eq!(["type", "name", "input"].map(|key| &call[key]), ["custom_tool_call", "patch", input]);
        assert_eq!([streamed.streamed("/delta"), streamed.streamed("/input")], [input; 2]);
        let is_delta = |event: &&Value| event["type"] == "response.custom_tool_call_input.delta";
        assert!(streamed.events().iter().filter(is_delta).count() >= pieces.len() - 1);

        let tools = json!({ "tools": [{ "type": "custom", "custom": { "name": "patch" } }] });
        let body = greeting(CHAT, with(saying(pieces), tools));
        let choice = server.post(CHAT, &body).json()["choices"][0].take();
        assert_eq!(choice["message"]["tool_calls"][0]["custom"], json!({ "name": "patch", "input": input }));
        assert_eq!(choice["finish_reason"], "tool_calls");
        let streamed = server.post(CHAT, with(body, json!({ "stream": true })));
        assert_eq!(streamed.streamed("/choices/0/delta/tool_calls/0/custom/input"), input);
    }
    let cut = with(saying(0..6), json!({ "tools": [tool], "max_tokens": 3 }));
    assert_eq!(only_item(&server, &greeting(RESPONSES, cut)).0["status"], "incomplete");
}

#[test]
fn a_tool_that_a_search_found_can_be_called() {
    let server = TestServer::new("");
    let search = with(function("unused"), json!({ "type": "tool_search", "execution": "client", "name": null }));
    let fields =
        json!({ "tools": [search], "tool_choice": "required", "parallel_tool_calls": false, "max_tokens": 200 });
    let first = greeting(RESPONSES, fields);
    let (call, _) = only_item(&server, &first);
    assert_eq!([&call["type"], &call["execution"], &call["arguments"]["city"]], ["tool_search_call", "client", "Oslo"]);

    let output = json!({ "type": "tool_search_output", "call_id": call["call_id"], "tools": [weather()] });
    assert_carries_on(&server, &first, [call.clone(), output.clone()]);
    let allowed = json!([{ "type": "namespace", "name": "mcp__weather" }]);
    let choice = json!({ "type": "allowed_tools", "mode": "required", "tools": allowed });
    let second = with(first, json!({ "input": [user("Hi"), call, output], "tool_choice": choice }));
    let (call, _) = only_item(&server, &second);
    assert_eq!([&call["namespace"], &call["name"]], ["mcp__weather", "forecast"]);
}

#[test]
fn gemmas_thinking_and_calls_reach_every_protocol() {
    let pieces = [
        "<|channel>thought\nH",
        "m.\n<channel|><|tool_call>call:fore",
        "cast{at:{days:[1,",
        "2]},city:<|\"|>Os",
        "lo<|\"",
        "|>}<tool_call|>",
    ];
    let server = TestServer::scripted_with_template(&pieces, Some(BARE_KEYS));
    let arguments = json!({ "at": { "days": [1, 2] }, "city": "Oslo" });
    let parsed = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    for (path, [thinking, call], delta) in [
        (
            CHAT,
            ["/choices/0/message/reasoning_content", "/choices/0/message/tool_calls/0/function/arguments"],
            "/choices/0/delta/tool_calls/0/function/arguments",
        ),
        (RESPONSES, ["/output/0/content/0/text", "/output/1/arguments"], "/delta"),
        (MESSAGES, ["/content/0/thinking", "/content/1/input"], "/delta/partial_json"),
    ] {
        let body = greeting(path, with(saying(0..pieces.len()), json!({ "tools": [function("forecast")] })));
        let whole = server.post(path, &body).json();
        assert_eq!(whole.pointer(thinking), Some(&json!("Hm.")), "{whole}");
        let call = whole.pointer(call).unwrap();
        assert_eq!(call.as_str().map_or(call.clone(), parsed), arguments);
        let streamed = server.post(path, with(body, json!({ "stream": true }))).streamed(delta);
        assert_eq!(parsed(streamed.trim_start_matches("Hm.")), arguments, "{path}");
    }
}
