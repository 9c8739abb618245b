//! Tests Gemma 4's tool calls, whose arguments have unquoted keys and a special token for the quotes around strings.

use offload::{
    FinishReason, Generator, Request,
    text::{Conversation, PartKind, Tool, ToolChoice},
};
use serde_json::{Value, json};

use crate::{
    support::{
        command::{json_of, offload},
        fixtures::path,
        test_model::answer,
    },
    text::{
        replies::{
            GEMMA_CONTROLS, GEMMA_MARKERS, PLAIN, assert_parses, call, load, part, random_request, tool, with_tools,
        },
        schemas::chain,
        tokenizers::text_fixture,
    },
};

const QUOTE: &str = "<|\"|>";

fn gemma(controls: &[&str]) -> Generator {
    load(&format!("{{# {GEMMA_MARKERS} #}}{PLAIN}"), controls)
}

/// A call of `note`, with `~` for the quote token.
fn calling(arguments: &str) -> String {
    format!("<|tool_call>call:note{}<tool_call|>", arguments.replace('~', QUOTE))
}

/// The arguments with which a model of random weights calls `tool`.
fn forced_arguments(generator: &mut Generator, tool: &Tool, endings: &[&str], seed: u64) -> Value {
    let choice = ToolChoice::Named(tool.name.clone());
    let conversation = Conversation { tools: vec![tool.clone()], tool_choice: choice, ..with_tools() };
    let prompt = generator.prompter().conversation(&conversation).unwrap();
    let reply = answer(generator, &prompt, &random_request(generator, &[&["<channel|>"], endings].concat(), seed));
    let last = reply.parts.last().unwrap();
    assert!(reply.finish_reason == FinishReason::Stop && last.kind == PartKind::Call(tool.name.clone()), "{reply:?}");
    serde_json::from_str(&last.text).unwrap()
}

#[test]
fn arguments_become_json_however_the_reply_is_chunked() {
    let generator = gemma(GEMMA_CONTROLS);
    for (written, json) in [
        ("{a:{b:[1,-2.50,{c:null}],d:[]},e:{}}", r#"{"a": {"b": [1, -2.50, {"c": null}], "d": []}, "e": {}}"#),
        ("{a:~é\\n\t<|\",}<tool_call|>~,b c:[~~,~ ~]}", r#"{"a": "é\\n\t<|\",}<tool_call|>", "b c": ["", " "]}"#),
        ("{n:123456789012345678901234567890}", r#"{"n": 123456789012345678901234567890}"#),
        // The template itself writes `None`.
        ("{ a: None,\n b : True , }", r#"{"a": null, "b": true}"#),
        (r#"{~a:b~:1,"c":"\"}",'d':'e',f:two words}"#, r#"{"a:b": 1, "c": "\"}", "d": "e", "f": "two words"}"#),
        ("{a:[{b:1", r#"{"a": [{"b": 1}]}"#),
        ("{a}", r#"{"a": null}"#),
    ] {
        assert_parses(&generator, &with_tools(), &calling(written), &[call("note", json)]);
    }
}

#[test]
fn any_arguments_become_valid_json() {
    let format = gemma(GEMMA_CONTROLS).prompter().conversation(&with_tools()).unwrap().format.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let pieces = ["{", "}", "[", "]", ":", ",", "~", "\"", "'", "\\", "<|", "a", "é", "1", " ", "\n"];
    for _ in 0..3000 {
        let arguments: String = (0..random.usize(..14)).map(|_| random.choice(pieces).unwrap()).collect();
        let reply = calling(&format!("{{{arguments}"));
        let parts = format.parse([&*reply]);
        assert!(serde_json::from_str::<Value>(&parts[0].text).is_ok(), "{reply:?}: {parts:?}");
        assert_eq!(format.parse(reply.split_inclusive(|_| true)), parts, "{reply:?}");
    }
}

#[test]
fn stray_channels_and_a_made_up_result_stay_out_of_the_answer() {
    let (generator, ring) = (gemma(GEMMA_CONTROLS), "<|tool_call>call:ring{}<tool_call|>");
    let [thought, text] = [part(PartKind::Thinking, "Hm."), part(PartKind::Text, "Done.")];
    for (reply, expected) in [
        ("Done.<|channel>thought\n<channel|>".to_owned(), vec![text.clone()]),
        ("Done.<channel|>".into(), vec![text.clone()]),
        ("Done.<|channel>thought\nHm.<channel|>".into(), vec![text, thought.clone()]),
        (format!("<|channel>thought\nHm.{ring}"), vec![thought, call("ring", "{}")]),
        (format!("{ring}<|tool_response>response:ring{{}}"), vec![call("ring", "{}")]),
    ] {
        assert_parses(&generator, &with_tools(), &reply, &expected);
    }
}

#[test]
fn a_forced_call_follows_its_nested_schema() {
    let stop = json!({
        "type": "object",
        "properties": {
            "town": { "type": "string", "minLength": 2, "maxLength": 3 },
            "Nights": { "type": ["integer", "null"], "minimum": 1, "maximum": 3 },
            "next": { "$ref": "#/$defs/stop" },
        },
        "required": ["town"],
    });
    let mut trip = tool(
        "trip",
        json!({
            "stops": { "type": "array", "items": { "$ref": "#/$defs/stop" }, "minItems": 1, "maxItems": 2 },
            "by:way": { "anyOf": [{ "const": { "b": [1], "a": "x" } }, { "type": "boolean" }] },
            "pair": { "prefixItems": [{ "enum": ["a", "ab"] }, { "allOf": [{ "type": "null" }] }], "type": "array" },
        }),
    );
    trip.parameters["$defs"] = json!({ "stop": stop });
    let (mut generator, mut keys) = (gemma(GEMMA_CONTROLS), Vec::new());
    for seed in 0..12 {
        let arguments = forced_arguments(&mut generator, &trip, &[], seed);
        assert!([json!({ "a": "x", "b": [1] }), json!(true), json!(false)].contains(&arguments["by:way"]));
        assert!([json!(["a", null]), json!(["ab", null])].contains(&arguments["pair"]));
        let mut stops = Vec::from_iter(arguments["stops"].as_array().unwrap());
        assert!((1..=2).contains(&stops.len()), "{arguments}");
        while let Some(stop) = stops.pop() {
            assert!((2..=3).contains(&stop["town"].as_str().unwrap().chars().count()), "{arguments}");
            assert!([json!(null), json!(1), json!(2), json!(3)].contains(&stop["Nights"]), "{arguments}");
            keys.extend(stop.as_object().unwrap().keys().cloned());
            stops.extend(stop.get("next"));
        }
    }
    keys.sort();
    keys.dedup();
    assert_eq!(keys, ["Nights", "next", "town"]);
}

#[test]
fn a_forced_call_may_hold_any_text_or_value() {
    let open = tool("open", json!({ "text": { "type": "string" }, "any": {}, "map": { "type": "object" } }));
    let mut generator = gemma(GEMMA_CONTROLS);
    for seed in 0..6 {
        let arguments = forced_arguments(&mut generator, &open, &[QUOTE, "}", "]", ",", ":"], seed);
        assert!(arguments["text"].is_string() && arguments["map"].is_object(), "{arguments}");
        assert_eq!(arguments.as_object().unwrap().len(), 3, "{arguments}");
    }
}

#[test]
fn the_characters_of_the_quote_token_do_not_end_a_string() {
    let word = format!("a{QUOTE},b:{QUOTE}<tool_call|>");
    let tag = tool("tag", json!({ "name": { "const": word } }));
    assert_eq!(forced_arguments(&mut gemma(GEMMA_CONTROLS), &tag, &[], 0), json!({ "name": word }));
}

#[test]
fn a_schema_that_cannot_be_enforced_still_gives_a_call() {
    let mut generator = gemma(GEMMA_CONTROLS);
    for broken in [json!({ "$ref": "#/properties/x" }), json!({ "type": "array", "minItems": 2, "maxItems": 1 })] {
        let tool = tool("loose", json!({ "unit": { "const": "C" }, "x": broken }));
        let arguments = forced_arguments(&mut generator, &tool, &[QUOTE, "}", "]", ":"], 0);
        assert!(arguments.get("unit").and(arguments.get("x")).is_some(), "{arguments}");
    }
}

#[test]
fn a_flag_asks_for_thinking() {
    let ids = |flags: &str, text: &str| {
        let mut tokenize = offload("tokenize", path("llama"), flags);
        tokenize.arg(text).arg("--tokenizer").arg(text_fixture("gemma4"));
        json_of(tokenize.arg("--chat-template").arg(text_fixture("templates/bare-keys.jinja")))
    };
    let turns = "<|turn>user\nHi<turn|>\n<|turn>model\n";
    let closed = ids("--raw", &format!("<bos>{turns}<|channel>thought\n<channel|>"));
    assert_eq!([ids("", "Hi"), ids("--think off", "Hi")], [closed.clone(), closed]);
    assert_eq!(ids("--think on", "Hi"), ids("--raw", &format!("<bos><|think|>{turns}")));
}

#[test]
fn the_longest_chain_of_references_is_followed() {
    let link = |next| json!({ "type": "object", "properties": { "a": next }, "required": ["a"] });
    // A loaded tool is not written into the prompt.
    let loaded_tools = vec![Tool { parameters: chain(2490, link), ..tool("deep", json!({})) }];
    let conversation = Conversation { loaded_tools, tool_choice: ToolChoice::Named("deep".into()), ..with_tools() };
    let mut generator = gemma(GEMMA_CONTROLS);
    let prompt = generator.prompter().conversation(&conversation).unwrap();
    let request = Request { max_tokens: Some(60), ..random_request(&generator, &["<|tool_call>"], 0) };
    let arguments = answer(&mut generator, &prompt, &request).parts.remove(0).text;
    assert!(arguments.starts_with(&"{\"a\": ".repeat(10)), "{arguments}");
}
