//! Several models behind one port.

use std::{fs, path::Path, thread};

use serde_json::{Value, json};

use super::served::*;
use crate::support::{
    command::{assert_mentions, assert_refused, offload},
    fixtures,
};

const NAMES: [&str; 3] = ["a", "b", "org/c"];

/// A copy of the fixture, whose prompts have `length` tokens more than those of an empty template.
fn add_model(folder: &Path, length: usize) {
    fs::create_dir_all(folder).unwrap();
    for file in fs::read_dir(fixtures::path("llama")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    fs::write(folder.join("chat_template.jinja"), "~".repeat(length)).unwrap();
}

/// A folder of three models, with RAM for so many at once. Returns that budget too.
fn serving(at_once: u64) -> (TestServer, u64) {
    let start = |flags: &str| {
        let folder = tempfile::tempdir().unwrap();
        NAMES.iter().zip(1..).for_each(|(name, length)| add_model(&folder.path().join(name), length));
        TestServer::start(folder, &format!("--context 16384 {flags}"), |command| command)
    };
    let unlimited = start("");
    assert_eq!(answering(&unlimited, "a"), 0);
    let each = unlimited.get("/plan/a")["tiers"][0]["used_bytes"].as_u64().unwrap();
    let budget = at_once * each + each / 2;
    (start(&format!("--ram {budget}")), budget)
}

/// The index of the model that answers a request for `name`.
fn answering(server: &TestServer, name: &str) -> u64 {
    server.post(CHAT, greeting(CHAT, json!({ "model": name, "max_tokens": 3 }))).prompt_tokens()[0] - 1
}

fn loaded(server: &TestServer) -> Vec<Value> {
    let models = server.get("/v1/models")["data"].take();
    models.as_array().unwrap().iter().filter(|model| model["loaded"] == true).map(|model| model["id"].clone()).collect()
}

#[test]
fn models_that_exclude_each_other_take_turns() {
    let (server, _) = serving(1);
    thread::scope(|scope| {
        for client in 0..8 {
            let server = &server;
            // Half of the clients never let go of their model.
            let model = move |turn: usize| (client + if client < 4 { turn } else { 0 }) % 2;
            scope.spawn(move || {
                for turn in 0..25 {
                    assert_eq!(answering(server, NAMES[model(turn)]), model(turn) as u64);
                    assert!(loaded(server).len() <= 1);
                }
            });
        }
    });
    assert_eq!(["a", "b"].map(|name| server.get(&format!("/timings/{name}"))["answered"].take()), [100, 100]);
    let log = server.log();
    let changes = Vec::from_iter(log.lines().skip(1).filter_map(|line| Some(line.split_once("loaded ")?.0)));
    assert!(changes.len() > 4 && changes.iter().zip(["", "un"].iter().cycle()).all(|(a, b)| a == b), "{log}");
}

#[test]
fn the_least_recently_used_makes_room_once_its_requests_have_ended() {
    let (server, budget) = serving(2);
    assert_eq!(loaded(&server), Vec::<Value>::new());
    assert_eq!(["a", "b", "A", "org/c"].map(|name| answering(&server, name)), [0, 1, 0, 2]);
    assert_eq!(loaded(&server), ["a", "org/c"]);
    let used = ["/plan/a", "/plan/org/c"].map(|path| server.get(path)["tiers"][0]["used_bytes"].as_u64().unwrap());
    assert!(used[0] + used[1] <= budget);

    let [first, _second] = ["a", "org/c"].map(|name| {
        let client = server.begin(CHAT, &endless(json!({ "model": name })), None);
        until(|| (server.get(&format!("/timings/{name}"))["running"] == 1).then_some(client.try_clone().unwrap()))
    });
    thread::scope(|scope| {
        let waiting = scope.spawn(|| answering(&server, "b"));
        until(|| (server.get("/timings/b")["waiting"] == 1).then_some(()));
        assert_eq!(loaded(&server), ["a", "org/c"]);
        drop(first);
        assert_eq!(waiting.join().unwrap(), 1);
    });
    assert_eq!(loaded(&server), ["b", "org/c"]);
}

#[test]
fn an_unknown_name_lists_the_models_and_a_broken_model_harms_no_other() {
    let (server, _) = serving(1);
    for path in [CHAT, MESSAGES] {
        let (reply, log) = server.logging(|| server.post(path, greeting(path, json!({ "model": "secret" }))));
        assert_eq!((reply.status, &reply.error()["code"]), (404, &json!("model_not_found")));
        assert!(reply.text.contains("a, b, org/c") && !log.contains("secret"), "{log}");
    }
    server.assert_refused(CHAT, greeting(CHAT, json!({})), "model");
    assert_eq!(["/v1/models/d", "/plan/b"].map(|path| server.send(path, &[], b"").unwrap().status), [404; 2]);

    assert_eq!(answering(&server, "a"), 0);
    fs::write(server.folder.path().join("b/model.safetensors"), "cut").unwrap();
    let reply = server.post(CHAT, greeting(CHAT, json!({ "model": "b" })));
    assert_eq!(reply.status, 500);
    assert_mentions(&reply.text, &["b cannot be loaded", "model.safetensors"]);
    assert_eq!(loaded(&server), ["a"]);
}

#[test]
fn models_are_named_on_the_command_line_too() {
    let gguf = fixtures::path("llama.gguf");
    let server = TestServer::new(gguf.to_str().unwrap());
    let names = server.get("/v1/models")["data"].take();
    assert!(names[0]["id"].as_str().unwrap().starts_with("a model") && names[1]["id"] == "llama.gguf", "{names}");
    let ask = json!({ "model": "llama", "prompt": REFERENCE["prompt_token_ids"], "max_tokens": 24 });
    assert_eq!(server.post(COMPLETIONS, ask).json()["choices"][0]["text"], REFERENCE["text"]);
    assert_eq!(loaded(&server), ["llama.gguf"]);

    let serve = |more: &str| offload("serve", fixtures::path("llama"), &format!("--port 0 {more}"));
    assert_refused(&mut serve("absent.gguf"), 1, &["absent.gguf"]);
    assert_refused(&mut serve(&format!("{0} {0}", gguf.display())), 2, &["two models have the name"]);
    assert_refused(&mut serve(&format!("{0} --draft {0}", gguf.display())), 2, &["--draft is for one model"]);
}
