//! Tests that commands end with an error, and no panic, when the system refuses them a thread.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use tempfile::TempDir;

use super::quantize::quantize;
use crate::support::{
    command::{after, assert_mentions, offload},
    fixtures::path,
    skip::missing,
};

/// `command` with a limit of so many threads. The limit counts a user's threads, so it runs as a user of its own.
fn limited(threads: usize, command: &Command) -> Command {
    let user = match fs::metadata("/proc/self").unwrap().uid() {
        // The limit does not hold for root, nor for whoever has these capabilities.
        0 => format!("setpriv --ruid={} --bounding-set=-sys_admin,-sys_resource", 1_000_000 + std::process::id()),
        _ => "unshare --user".into(),
    };
    let mut limited = after(&format!("{user} prlimit --nproc={threads} sh -p"), "true", command);
    limited.env("RAYON_NUM_THREADS", "2");
    limited
}

#[test]
fn whichever_thread_is_refused_the_command_ends_with_an_error() {
    if !limited(1, &Command::new("true")).output().is_ok_and(|output| output.status.success()) {
        return missing("this system gives a test no user of its own").unwrap_or_default();
    }
    let folder = TempDir::new().unwrap();
    let mut probing = offload("plan", path("llama"), "--gpu off -t 1");
    probing.env("OFFLOAD_PROFILES", folder.path());
    for command in [
        offload("run", path("llama"), "Hi -n 1 --gpu off -t 2 --quantize q8_0"),
        offload("bench", path("qwen3_moe.gguf"), "-p 1 -n 1 -r 1 --gpu off -t 2 --place *_exps.*=disk"),
        offload("plan", path("llama"), "--gpu off"),
        probing,
        quantize(path("llama"), &folder.path().join("out"), "w8"),
    ] {
        let succeeds = |&threads: &usize| {
            let output = limited(threads, &command).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(!said.contains("panicked"), "{command:?} with {threads} threads: {said}");
            if !output.status.success() {
                assert_eq!(output.status.code(), Some(1), "{said}");
                assert_mentions(&said, &["thread", "could not be started"]);
            }
            output.status.success()
        };
        let needed = (1..32).find(succeeds);
        assert!(needed.is_some_and(|threads| threads > 1), "{command:?} needs {needed:?} threads");
    }
}
