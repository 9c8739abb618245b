//! Damaged requests, from a seeded generator, for a server whose memory is capped.

use std::{
    env, fs,
    ops::Range,
    process::Command,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::{Value, json};

use super::served::*;
use crate::{
    fuzzed::mutate::mutate,
    support::{command::after, fixtures},
};

const CLIENTS: usize = 8;
const MOST_DATA_KIB: usize = 1 << 20;

/// A request for each protocol, with every kind of field that it reads.
fn seeds() -> [(&'static str, Value); 4] {
    let schema = json!({
        "type": "object",
        "properties": { "a": { "$ref": "#/$defs/b" }, "c": { "type": "string", "pattern": "^x+$", "maxLength": 3 } },
        "$defs": { "b": { "anyOf": [{ "enum": [1, "d"] }, { "type": "array", "minItems": 1 }] } },
    });
    let settings = json!({
        "model": "m", "max_tokens": 6, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1,
        "repeat_penalty": 1.1, "repeat_last_n": -1, "presence_penalty": 1, "frequency_penalty": 1, "n": 1,
        "logit_bias": { "5": 1 }, "stop": ["ab"], "stream": true, "stream_options": { "include_usage": true },
    });
    let text = json!({ "type": "text", "text": "é😀<|im_end|>" });
    let chat = json!({
        "messages": [
            { "role": "system", "content": "s" },
            user(json!([text, { "type": "image_url", "image_url": { "url": "u" } }])),
            { "role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [
                { "id": "1", "type": "function", "function": { "name": "f", "arguments": "{\"a\": 1}" } },
                { "id": "2", "type": "custom", "custom": { "name": "p", "input": "i" } },
            ] },
            { "role": "tool", "tool_call_id": "1", "content": "t" },
        ],
        "tools": [{ "type": "custom", "custom": { "name": "p" } }],
        "response_format": { "type": "json_schema", "json_schema": { "schema": schema } },
        "reasoning_effort": "low", "chat_template_kwargs": { "k": 1 }, "continue_final_message": false,
    });
    let format = json!({ "type": "grammar", "syntax": "lark", "definition": "d" });
    let namespace =
        json!({ "type": "namespace", "name": "n", "tools": [{ "type": "custom", "name": "p", "format": format }] });
    let responses = json!({
        "instructions": "s",
        "input": [
            { "type": "additional_tools", "tools": [{ "type": "web_search" }] },
            user("u"),
            { "type": "reasoning", "summary": [{ "type": "summary_text", "text": "r" }] },
            { "type": "tool_search_call", "call_id": "1", "arguments": { "query": "q" } },
            { "type": "tool_search_output", "call_id": "1", "tools": [namespace] },
            { "type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "p", "input": "i" },
            { "type": "custom_tool_call_output", "call_id": "2", "output": [text] },
            { "type": "function_call", "call_id": "3", "name": "f", "arguments": "{" },
            { "type": "function_call_output", "call_id": "3", "output": "o" },
        ],
        "tools": [{ "type": "tool_search", "execution": "client" }],
        "tool_choice": { "type": "allowed_tools", "mode": "required", "tools": [{ "type": "namespace", "name": "n" }] },
        "reasoning": { "effort": "high" }, "text": { "format": { "type": "text" } }, "max_output_tokens": 90,
    });
    let document = json!({ "type": "document", "source": { "type": "content", "content": [text] } });
    let messages = json!({
        "system": [text],
        "messages": [
            user(json!([document])),
            { "role": "assistant", "content": [
                { "type": "thinking", "thinking": "r" },
                { "type": "tool_use", "id": "1", "name": "f", "input": { "a": 1 } },
            ] },
            user(json!([{ "type": "tool_result", "tool_use_id": "1", "content": [text], "is_error": true }, text])),
            { "role": "assistant", "content": "a" },
        ],
        "tools": [{ "name": "f", "description": "d", "input_schema": schema }],
        "tool_choice": { "type": "tool", "name": "f", "disable_parallel_tool_use": true },
        "thinking": { "type": "adaptive" }, "output_config": { "effort": "max" }, "stream": false,
    });
    [(CHAT, chat), (COMPLETIONS, json!({ "prompt": [3, 4] })), (RESPONSES, responses), (MESSAGES, messages)]
        .map(|(path, body)| (path, with(settings.clone(), body)))
}

/// A value somewhere in `value`, or all of it. Lists and objects are likelier, so that most changes go deep.
fn somewhere<'a>(value: &'a mut Value, random: &mut Rng) -> &'a mut Value {
    let is_nested = |value: &Value| value.is_array() || value.is_object();
    if !is_nested(value) || value == &json!([]) || value == &json!({}) || random.u8(..8) == 0 {
        return value;
    }
    let mut children = match value {
        Value::Array(items) => Vec::from_iter(items),
        _ => Vec::from_iter(value.as_object_mut().unwrap().values_mut()),
    };
    random.shuffle(&mut children);
    let nested = children.iter().position(|child| is_nested(child)).filter(|_| random.bool());
    somewhere(children.swap_remove(nested.unwrap_or(0)), random)
}

/// One change that leaves valid JSON. It may bring in something of `other`.
fn change(body: &mut Value, other: &mut Value, random: &mut Rng) {
    let edges =
        json!([null, true, -1, 0, 0.5, 1e39, u64::MAX, "", "\u{0}", "HALF", [], [null], [[]], {}, { "type": 1 }]);
    let (target, graft) = (somewhere(body, random), somewhere(other, random).clone());
    // `json!` would copy the inner value at each level.
    let wrap = |inner: Value, _| Value::from_iter([("anyOf", vec![inner])]);
    let times = 1 << random.u8(..12);
    match (random.u8(..6), target) {
        (0 | 1, Value::Array(items)) if random.bool() => random.shuffle(items),
        (0, Value::Array(items)) => *items = items.iter().cycle().take(times).cloned().collect(),
        (1, Value::Array(items)) => items.push(graft),
        (0 | 1, Value::Object(fields)) => fields.extend(graft.as_object().cloned().unwrap_or_default()),
        (0, Value::String(text)) if text.len() < 100 => *text = text.repeat(times),
        (2, target) => *target = (0..times.min(130)).fold(target.take(), wrap),
        (3, target) => *target = graft,
        (_, target) => *target = random.choice(edges.as_array().unwrap()).unwrap().clone(),
    }
}

/// Sends the request that `seed` stands for, and returns whether it was answered, and after how long.
fn send(server: &TestServer, seed: u64) -> (bool, Duration) {
    let (mut random, seeds) = (Rng::with_seed(seed), seeds());
    let [(path, mut body), (_, mut other)] = [(); 2].map(|()| random.choice(&seeds).unwrap().clone());
    for _ in 0..random.choice([1, 1, 1, 2, 4]).unwrap() {
        change(&mut body, &mut other, &mut random);
    }
    // Every tenth client leaves before its answer.
    if random.u8(..10) == 0 {
        drop(server.begin(path, &body, None));
    }
    let mut bytes = body.to_string().replace("HALF", r"\ud83d").into_bytes();
    if random.u8(..6) == 0 {
        mutate(&mut bytes, &mut random);
    }
    let start = Instant::now();
    let reply = server.send(path, &[], &bytes).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    // A body that was cut to nothing is sent as a GET.
    assert!([200, 400, 405, 413].contains(&reply.status), "seed {seed}: {reply:?}");
    assert!(
        !reply.text.contains("\"server_error\"") && !reply.text.contains("\"api_error\""),
        "seed {seed}: {reply:?}"
    );
    (reply.status == 200, start.elapsed())
}

fn capped_server() -> TestServer {
    let capped = |command: Command| match cfg!(target_os = "linux") {
        true => after("sh", &format!("ulimit -d {MOST_DATA_KIB}"), &command),
        false => command,
    };
    TestServer::start(fixtures::copy("llama"), "--context 1024", capped)
}

/// Calls `client` with each seed, from several threads, and waits for the server to be idle.
fn concurrently(server: &TestServer, seeds: Range<u64>, client: impl Fn(u64) + Sync) {
    thread::scope(|scope| {
        for index in 0..CLIENTS {
            let (share, client) = (seeds.clone().skip(index).step_by(CLIENTS), &client);
            scope.spawn(move || share.for_each(client));
        }
    });
    server.await_count("running", 0);
    assert!(!server.log().contains("panicked"));
}

/// Sends these requests. Returns how many were answered, and the seed of the slowest.
fn fuzz(server: &TestServer, seeds: Range<u64>) -> (usize, u64) {
    let (outcomes, received) = mpsc::channel();
    concurrently(server, seeds, move |seed| outcomes.send((seed, send(server, seed))).unwrap());
    let outcomes = Vec::from_iter(received);
    let answered = outcomes.iter().filter(|(_, (is_answered, _))| *is_answered).count();
    (answered, outcomes.iter().max_by_key(|(_, (_, time))| time).unwrap().0)
}

/// A figure in KiB from Linux's account of the server's memory.
fn memory(server: &TestServer, key: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    status.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_damaged_request_is_answered_or_refused() {
    let server = capped_server();
    // The fuzzer would get nowhere from seeds that are refused.
    for (path, body) in seeds() {
        assert_eq!(server.post(path, body).status, 200, "at {path}");
    }
    let (answered, _) = fuzz(&server, 0..400);
    assert!((40..360).contains(&answered), "{answered}");
}

#[test]
#[ignore = "it runs for OFFLOAD_FUZZ_SECONDS or ten minutes, from OFFLOAD_FUZZ_SEED or 0"]
fn fuzz_request_bodies() {
    const ROUND: u64 = 1000;
    const MOST_TIME: Duration = Duration::from_secs(10);
    let setting = |name, default: u64| env::var(name).map_or(default, |number| number.parse().unwrap());
    let (seconds, seed) = (setting("OFFLOAD_FUZZ_SECONDS", 600), setting("OFFLOAD_FUZZ_SEED", 0));
    let (server, start) = (capped_server(), Instant::now());
    for first in (seed..).step_by(ROUND as usize).take_while(|_| start.elapsed().as_secs() < seconds) {
        let (answered, slowest) = fuzz(&server, first..first + ROUND);
        // It is timed again alone, since it may only have waited for the others.
        let (_, time) = send(&server, slowest);
        assert!(time < MOST_TIME, "seed {slowest} took {time:?}");
        let [resident, peak] = ["VmRSS:", "VmHWM:"].map(|key| memory(&server, key) >> 10);
        println!("from seed {first}: {answered} answered; {slowest} took {time:.1?}; {resident} MiB, at most {peak}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn memory_stays_flat_over_2000_mixed_requests() {
    let server = TestServer::start(fixtures::copy("llama"), "--context 128", |mut command| {
        // With a pool for each thread, glibc keeps each one's peak, which depends on how requests happen to overlap.
        command.env("MALLOC_ARENA_MAX", "1");
        command
    });
    let mixed = |seed: u64| {
        let mut random = Rng::with_seed(seed);
        let path = random.choice([CHAT, COMPLETIONS, RESPONSES, MESSAGES]).unwrap();
        let text = String::from_iter(
            (0..random.u8(1..20)).map(|_| random.choice("ab é<|>".chars().collect::<Vec<_>>()).unwrap()),
        );
        let field = if path == COMPLETIONS { "prompt" } else { turns_field(path) };
        let input = if path == COMPLETIONS { json!(text) } else { json!([user(text)]) };
        let body = json!({ field: input, "max_tokens": random.u8(..8), "stream": random.bool(), "temperature": 1 });
        match random.u8(..10) {
            0 => drop(server.begin(CHAT, &endless(json!({})), None)),
            1 => drop(server.begin(path, &body, Some(10))),
            2 => assert_eq!(server.post(path, with(body, json!({ "stop": 1 }))).status, 400),
            3 if path != COMPLETIONS => {
                assert_eq!(server.post(path, with(body, json!({ "json_schema": {} }))).status, 200)
            }
            _ => assert_eq!(server.post(path, body).status, 200),
        }
    };
    let [warm, later] = [0, 1000].map(|first| {
        concurrently(&server, first..first + 1000, mixed);
        memory(&server, "VmRSS:")
    });
    // The first half fills the caches and the allocator's pools. The second may add 2 KiB for each request.
    assert!(later < warm + 2000, "from {warm} to {later} KiB");
}
