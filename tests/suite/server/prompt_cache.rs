//! `--cache-dir`, from one server to the next.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use super::served::*;
use crate::support::{
    command::{after, assert_refused, offload},
    fixtures,
};

/// A copy of the fixture would count as another model.
fn serving(cache: &Path, wrap: fn(Command) -> Command) -> TestServer {
    let flags = "--gpu off --threads 1 --temperature 0 --port 0 --context 2048";
    let mut command = offload("serve", fixtures::path("llama"), flags);
    command.arg("--cache-dir").arg(cache);
    TestServer::start(tempfile::tempdir().unwrap(), "", |_| wrap(command))
}

/// The answer to a prompt of 1,000 tokens, and how many of those were cached.
fn ask(server: &TestServer) -> (Value, u64) {
    let prompt = Vec::from_iter((0..1000).map(|index| 3 + index * index % 251));
    let reply = server.post(COMPLETIONS, json!({ "prompt": prompt, "logprobs": 2, "ignore_eos": true }));
    (reply.json()["choices"].take(), reply.prompt_tokens()[1])
}

fn files(cache: &Path) -> Vec<fs::DirEntry> {
    fs::read_dir(cache.join("offload-prompts")).unwrap().map(Result::unwrap).collect()
}

#[test]
fn a_prompt_outlasts_a_kill_in_files_that_only_their_owner_reads() {
    let cache = tempfile::tempdir().unwrap();
    let first = serving(cache.path(), |command| command);
    let (answer, cached) = ask(&first);
    assert_eq!(cached, 0);
    let mut rival = offload("serve", fixtures::path("llama"), "--port 0 --cache-dir");
    assert_refused(rival.arg(cache.path()), 1, &["another offload is using this folder"]);
    let is_page = |file: &&fs::DirEntry| file.file_name().to_str().unwrap().ends_with("-0");
    let pages = 1000 / offload_kernels::PAGE_TOKENS;
    until(|| (files(cache.path()).iter().filter(is_page).count() >= pages).then_some(()));
    drop(first);
    #[cfg(unix)]
    for path in files(cache.path()).iter().map(fs::DirEntry::path).chain([cache.path().join("offload-prompts")]) {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0, "{path:?}");
    }
    assert_eq!(ask(&serving(cache.path(), |command| command)), (answer, (pages * offload_kernels::PAGE_TOKENS) as u64));
}

#[test]
#[cfg(unix)]
fn files_that_cannot_be_written_change_no_answer() {
    let cache = tempfile::tempdir().unwrap();
    let (answer, _) = ask(&serving(tempfile::tempdir().unwrap().path(), |command| command));
    let server = serving(cache.path(), |command| after("sh", "ulimit -f 4", &command));
    assert_eq!(ask(&server), (answer.clone(), 0));
    until(|| server.log().contains("prompts are not being kept").then_some(()));
    drop(server);
    assert_eq!(ask(&serving(cache.path(), |command| command)), (answer, 0));
}
