//! Tests constrained decoding with JSON schemas that cannot be enforced as they are, or would cost too much.

use offload::text::{Conversation, PartKind, Tool, ToolChoice};
use serde_json::{Map, Value, json};

use crate::{
    support::{command::assert_mentions, test_model::answer},
    text::replies::{PLAIN, assert_bounded, bounded_properties, load, random_request, tool, with_tools},
};

fn with_schema(schema: Value) -> Conversation {
    Conversation { schema: Some(schema), tools: Vec::new(), ..with_tools() }
}

/// So many definitions, each of which `link` makes from a reference to the next.
pub fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |index: usize| json!({ "$ref": format!("#/$defs/d{index}") });
    let mut definitions: Map<_, _> =
        (0..length).map(|index| (format!("d{index}"), link(reference(index + 1)))).collect();
    definitions.insert(format!("d{length}"), json!({ "type": "object" }));
    json!({ "$ref": "#/$defs/d0", "$defs": definitions })
}

#[test]
fn a_schema_that_cannot_be_enforced_and_an_absent_tool_are_refused() {
    let generator = load(PLAIN, &[]);
    let refusal = |conversation| generator.prompter().conversation(&conversation).unwrap_err().to_string();
    let unique = with_schema(json!({ "type": "array", "uniqueItems": true }));
    assert_mentions(&refusal(unique), &["cannot be enforced", "uniqueItems"]);
    assert_mentions(&refusal(with_schema(json!({ "type": "string", "pattern": "(?=a)" }))), &["cannot be enforced"]);
    let absent = Conversation { tool_choice: ToolChoice::Named("x".into()), ..with_tools() };
    assert_mentions(&refusal(absent), &["tool_choice"]);
}

#[test]
fn the_longest_chains_of_references_fit_the_stack() {
    let mut generator = load(PLAIN, &[]);
    let object = |next| json!({ "type": "object", "properties": { "a": next }, "required": ["a"] });
    for (schema, start) in
        [(chain(300, object), "{\"a\": {\""), (chain(2490, object), "{\"a\": {\""), (chain(4990, |next| next), "{")]
    {
        let prompt = generator.prompter().conversation(&with_schema(schema)).unwrap();
        let request = offload::Request { max_tokens: Some(8), ..random_request(&generator, &[], 0) };
        assert!(answer(&mut generator, &prompt, &request).text.starts_with(start));
    }
}

#[test]
fn a_schema_that_would_exhaust_memory_is_refused_at_a_limit() {
    let generator = load(PLAIN, &[]);
    let properties = |count: usize| (0..count).map(|index| (index.to_string(), json!({}))).collect::<Value>();
    let copied = |next: Value| json!({ "type": "object", "$ref": next["$ref"] });
    let doubling = |next: Value| json!({ "properties": { "a": copied(next.clone()), "b": copied(next) } });
    let spreading =
        |next| json!({ "allOf": [{ "properties": properties(10) }, { "additionalProperties": copied(next) }] });
    for (schema, limit) in [
        (chain(6000, |next| next), "5000 subschemas"),
        (json!({ "properties": properties(1001) }), "1000 properties"),
        (json!({ "properties": properties(999), "minProperties": 1 }), "200000 nodes"),
        (json!({ "multipleOf": 8388607 }), "200000 nodes"),
        (json!({ "oneOf": [{ "enum": vec!["a"; 50_000] }, { "enum": vec!["b"; 50_000] }] }), "200000 nodes"),
        (json!({ "pattern": "\\p{L}".repeat(1000) }), "200000 nodes"),
        (chain(40, doubling), "200000 nodes"),
        (chain(12, spreading), "200000 nodes"),
    ] {
        let refusal = generator.prompter().conversation(&with_schema(schema)).unwrap_err();
        assert_mentions(&refusal.to_string(), &["cannot be enforced", limit]);
    }
}

#[test]
fn keywords_of_a_tool_that_cannot_be_enforced_are_ignored() {
    let forecast = tool("forecast", bounded_properties());
    let with = |keyword: &str, value: Value| {
        let mut tool = forecast.clone();
        tool.parameters["properties"]["unit"][keyword] = value;
        tool
    };
    let call = |markers: &str, tool: Tool| {
        let mut generator = load(&format!("{{# {markers} #}}{PLAIN}"), &["<a>", "<b>"]);
        let conversation =
            Conversation { tools: vec![tool], tool_choice: ToolChoice::Required, has_one_call: true, ..with_tools() };
        let prompt = generator.prompter().conversation(&conversation).unwrap();
        let request = random_request(&generator, &["}", ",", "\n"], 0);
        let reply = answer(&mut generator, &prompt, &request);
        assert_eq!(reply.parts[0].kind, PartKind::Call("forecast".into()));
        reply.parts[0].text.clone()
    };
    for markers in ["<tool_call>", "<function= <parameter="] {
        // Only the keyword itself is lost.
        assert_bounded(&call(markers, with("pattern", json!("^(?!x)."))));
        assert_bounded(&call(markers, with("pattern", json!("(.)\\1"))));
        assert_bounded(&call(markers, with("$ref", json!("other.json"))));
        let mut referring = with("$ref", json!("#/$defs/word"));
        referring.parameters["$defs"] = json!({ "word": { "pattern": "(?<!x)." } });
        assert_bounded(&call(markers, referring));
        // The names, types and choices are kept.
        for broken in [with("required", json!(true)), with("type", json!("text")), with("allOf", json!([false]))] {
            let arguments = call(markers, broken);
            assert!(
                ["{\"unit\": \"C\", \"days\": ", "{\"unit\": \"F\", \"days\": "]
                    .iter()
                    .any(|start| arguments.starts_with(start)),
                "{arguments}"
            );
        }
    }
}
