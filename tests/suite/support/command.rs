//! Runs the `offload` command as a user would.

use std::{
    ffi::OsStr,
    process::{Command, Output, Stdio},
};

use serde_json::Value;

/// `offload SUBCOMMAND MODEL FLAGS...`, kept off the network. `flags` is split at spaces.
pub fn offload(subcommand: &str, model: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_offload-under-test"));
    command.arg(subcommand).arg(model).args(flags.split_whitespace()).env("HF_HUB_OFFLINE", "1");
    // `run` would wait for the end of whatever the tests were given.
    command.stdin(Stdio::null());
    // Measured rates would make plans depend on the machine's load.
    command.env("OFFLOAD_PROFILES", "off");
    command
}

/// Wraps `command` in a shell that first runs `setup`. `shell` is the command line of that shell, such as `sh`.
pub fn after(shell: &str, setup: &str, command: &Command) -> Command {
    let mut words = shell.split(' ');
    let mut outer = Command::new(words.next().unwrap());
    outer.args(words).arg("-ec").arg(format!("{setup}; exec \"$@\"")).arg("sh");
    outer.arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

/// The standard output and standard error of a command that must end with `status`.
#[track_caller]
pub fn expect_exit(status: i32, output: Output) -> (String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    (stdout, stderr)
}

/// The one JSON object that a command prints with `--json`.
#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&expect_exit(0, command.arg("--json").output().unwrap()).0).unwrap()
}

/// Fails unless `text` has every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in: {text}");
    }
}

/// Fails unless the command ends with `status`, no result and a message that has every one of `parts`.
#[track_caller]
pub fn assert_refused(command: &mut Command, status: i32, parts: &[&str]) {
    let (stdout, stderr) = expect_exit(status, command.output().unwrap());
    assert_eq!(stdout, "");
    assert_mentions(&stderr, parts);
}
