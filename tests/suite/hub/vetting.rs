//! A model whose configuration or header is unsupported is refused before its weights are downloaded.

use std::fs;

use offload::internals::checkpoint::gguf::GgufValue;
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use crate::{
    support::hub_server::MockHub,
    support::{
        command::{assert_refused, json_of, offload},
        containers::GgufFile,
        fixtures::{self, edit_json, path},
    },
};

const RUN: &str = "Hi --gpu off -n 1";

fn hub_with(folder: &TempDir) -> MockHub {
    let server = MockHub::start(&[]);
    for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        server.state().files.insert(file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
    }
    server
}

#[track_caller]
fn assert_refused_first(server: &MockHub, cause: &str) {
    let home = TempDir::new().unwrap();
    assert_refused(server.serve(&mut offload("run", "org/name", RUN), home.path()), 1, &["not fetched", cause]);
    let blobs = fs::read_dir(home.path().join("hub/models--org--name/blobs")).unwrap();
    assert!(blobs.map(|blob| blob.unwrap().metadata().unwrap().len()).all(|bytes| bytes < 100_000));
}

#[test]
fn an_unsupported_configuration_costs_no_download() {
    let folder = fixtures::copy("llama");
    edit_json(&folder.path().join("config.json"), &json!({ "quantization_config": { "quant_method": "awq" } }));
    assert_refused_first(&hub_with(&folder), "awq");
}

#[test]
fn a_model_without_a_usable_tokenizer_is_fetched_only_where_none_is_needed() {
    let folder = fixtures::copy("llama");
    fs::rename(folder.path().join("tokenizer.json"), folder.path().join("tokenizer.model")).unwrap();
    let server = hub_with(&folder);
    assert_refused_first(&server, "--tokenizer");

    let mut run = offload("run", "org/name", RUN);
    run.arg("--tokenizer").arg(path("llama/tokenizer.json"));
    for mut command in [run, offload("bench", "org/name", "--gpu off -p 2 -n 2")] {
        json_of(server.serve(&mut command, TempDir::new().unwrap().path()));
    }
}

#[test]
fn a_repository_with_only_tekken_json_continues_text_and_asks_for_a_template() {
    let folder = fixtures::copy("llama");
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    fs::copy(path("text/tekken-early.json"), folder.path().join("tekken.json")).unwrap();
    let (server, home) = (hub_with(&folder), TempDir::new().unwrap());
    let output = json_of(server.serve(&mut offload("run", "org/name", RUN), home.path()));
    // BOS, and then bytes after the 22 control tokens.
    assert_eq!(output["prompt_token_ids"], json!([1, 22 + b'H', 22 + b'i']));
    let mut chat = offload("run", "org/name", "Hi --gpu off -n 1 --system Brief");
    assert_refused(server.serve(&mut chat, home.path()), 1, &["no chat template", "--chat-template"]);
}

#[test]
fn a_gguf_is_judged_by_its_header() {
    let hub_with_key = |key, value: &str| {
        let (mut gguf, file) = (GgufFile::read("llama.gguf"), NamedTempFile::new().unwrap());
        gguf.set(key, GgufValue::String(value.as_bytes()));
        gguf.write(file.path());
        let server = MockHub::start(&[]);
        server.state().files.insert("m.gguf".into(), fs::read(file).unwrap());
        server
    };
    assert_refused_first(&hub_with_key("general.architecture", "novel"), "`novel`");
    assert_refused_first(&hub_with_key("tokenizer.ggml.model", "t5"), "`t5`");
    let (server, home) = (hub_with_key("general.name", "m"), TempDir::new().unwrap());
    json_of(server.serve(&mut offload("run", "org/name", RUN), home.path()));
}
