//! Tests stop strings, which apply only to an answer's text, and suppressed tokens.

use std::{fs, ops::ControlFlow};

use offload::{
    FinishReason, Generation, Generator, Model, Options, Prompt, Request,
    text::{Chat, Conversation, Message, PartKind, ToolChoice},
};
use serde_json::json;

use crate::{
    support::{
        fixtures::{copy, cpu},
        test_model::{THINKING_TEMPLATE, answer, greedy},
    },
    text::replies::{PLAIN, load, random_request, tool, with_tools},
};

/// Fails unless the pieces add up to the parts.
fn streamed(generator: &mut Generator, prompt: &Prompt, request: &Request, stop: &str) -> Generation {
    let mut shown = String::new();
    let request = Request { stop: vec![stop.into()], ..request.clone() };
    let reply = generator.stream(prompt, &request, |piece| {
        shown.extend(piece.map(|piece| piece.text));
        ControlFlow::Continue(())
    });
    let reply = reply.unwrap();
    assert_eq!(shown, reply.parts.iter().map(|part| &*part.text).collect::<String>());
    reply
}

#[test]
fn a_stop_string_applies_to_the_answer_and_not_to_the_thinking() {
    let mut generator = load(THINKING_TEMPLATE, &["</think>"]);
    let prompt = generator.prompter().conversation(&Conversation { tools: Vec::new(), ..with_tools() }).unwrap();
    let mut spared = 0;
    for seed in 0..24 {
        let request = random_request(&generator, &["e", "a", "\n", "</think>"], seed);
        let request = Request { max_tokens: Some(60), ignore_eos: true, ..request };
        let whole = answer(&mut generator, &prompt, &request);
        for stop in ["e", "\n", "ae", "e\n"] {
            let reply = streamed(&mut generator, &prompt, &request, stop);
            assert_eq!(reply.thinking(), whole.thinking());
            assert_eq!(reply.text, whole.text.split(stop).next().unwrap(), "{stop:?} in {:?}", whole.text);
            assert_eq!(reply.stop.is_some(), whole.text.contains(stop));
            assert_eq!(reply.finish_reason == FinishReason::Stop, reply.stop.is_some());
            spared += usize::from(whole.thinking().contains(stop) && reply.stop.is_some());
        }
    }
    assert!(spared > 3, "{spared}");
}

#[test]
fn thinking_that_is_shown_as_text_is_not_searched_either() {
    let mut generator = load(THINKING_TEMPLATE, &[]);
    let prompt = generator.chat_prompt(&Chat::new(vec![Message::user("Hi")])).unwrap();
    let request = Request { max_tokens: Some(40), ignore_eos: true, ..random_request(&generator, &["e"], 0) };
    let reply = streamed(&mut generator, &prompt, &request, "e");
    assert!(reply.text.contains('e') && reply.stop.is_none(), "{reply:?}");
}

#[test]
fn a_stop_string_does_not_cut_a_call() {
    let mut generator = load(PLAIN, &[]);
    let tools = vec![tool("note", json!({ "text": { "const": "eee" } }))];
    let conversation = Conversation { tools, tool_choice: ToolChoice::Named("note".into()), ..with_tools() };
    let prompt = generator.prompter().conversation(&conversation).unwrap();
    let reply = streamed(&mut generator, &prompt, &greedy(100), "e");
    assert_eq!((&reply.parts[0].kind, &*reply.parts[0].text), (&PartKind::Call("note".into()), r#"{"text": "eee"}"#));
}

#[test]
fn a_suppressed_token_is_never_generated() {
    let folder = copy("llama");
    let tokens = || {
        let options = Options { devices: cpu(), ..Options::default() };
        let mut generator = Generator::load(&Model::open(folder.path()).unwrap(), &options).unwrap();
        let prompt = generator.raw_prompt("a").unwrap();
        answer(&mut generator, &prompt, &greedy(8)).token_ids
    };
    let first = tokens()[0];
    let config = json!({ "suppress_tokens": [first, 1_000_000] });
    fs::write(folder.path().join("generation_config.json"), config.to_string()).unwrap();
    assert!(!tokens().contains(&first));
}
