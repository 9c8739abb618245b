//! Tests the interactive chat of `offload run`, in a pseudo-terminal that the `script` program provides.

use std::{
    fs,
    io::{Read, Write},
    process::{Command, Stdio},
};

use serde_json::json;

use crate::support::{
    command::{assert_mentions, expect_exit, offload},
    fixtures::{copy, path},
    json::read_json,
    reference_chat::{chat_arguments, reference_chat},
};

/// All that a terminal is sent by `command`. Each of `lines` is typed once the chat has asked for it.
fn at_terminal(command: &Command, lines: &[&str]) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let quoted = Vec::from_iter(words.map(|word| format!("'{}'", word.display())));
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &quoted.join(" "), "/dev/null"]);
    script.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    // The line editor then writes nothing but its prompt.
    let mut child = script.env("TERM", "dumb").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut keys, mut screen, mut shown) = (child.stdin.take().unwrap(), child.stdout.take().unwrap(), Vec::new());
    for line in lines {
        let (start, mut byte) = (shown.len(), [0]);
        while !shown[start..].ends_with(b"\n> ") {
            screen.read_exact(&mut byte).unwrap();
            shown.extend(byte);
        }
        writeln!(keys, "{line}").unwrap();
    }
    screen.read_to_end(&mut shown).unwrap();
    let shown = String::from_utf8(shown).unwrap();
    assert!(child.wait().unwrap().success(), "{shown}");
    shown
}

#[test]
fn an_unknown_command_is_named_and_not_sent_to_the_model() {
    let chat = offload("run", path("llama"), "--gpu off -n 1 --temperature 0");
    let shown = at_terminal(&chat, &["/send x", "/?", "/exit now", "/report", "/exit"]);
    assert_mentions(&shown, &["`/send x` is not a command", "`/exit now` is not a command", "no answer yet"]);
    assert!(!shown.contains("`/?`"), "{shown}");
    for text in ["/etc/hosts is what?", " /send x"] {
        assert_mentions(&at_terminal(&chat, &[text, "/report", "/exit"]), &["answer 1 at"]);
    }
}

#[test]
fn control_characters_are_escaped_at_a_terminal_and_kept_in_a_pipe() {
    const RETITLE: &str = "\u{1b}]0;owned\u{7}\u{9b}2J";
    // The answer's fifth token becomes an added one with that text.
    let (folder, id) = (copy("llama"), reference_chat()["token_ids"][4].clone());
    let file = folder.path().join("tokenizer.json");
    let mut tokenizer = read_json(&file);
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.retain(|_, other| *other != id);
    vocabulary.insert(RETITLE.into(), id.clone());
    let known = vocabulary.clone();
    tokenizer["model"]["merges"].as_array_mut().unwrap().retain(|pair| {
        let [left, right] = [0, 1].map(|side| pair[side].as_str().unwrap());
        [left, right, &format!("{left}{right}")].iter().all(|&piece| known.contains_key(piece))
    });
    let mut added = tokenizer["added_tokens"][0].clone();
    (added["id"], added["content"], added["special"]) = (id, json!(RETITLE), json!(false));
    tokenizer["added_tokens"].as_array_mut().unwrap().push(added);
    fs::write(&file, tokenizer.to_string()).unwrap();

    let mut run = offload("run", folder.path(), "--gpu off --kv f32 --temperature 0 -n 5");
    run.args(chat_arguments());
    assert_mentions(&expect_exit(0, run.output().unwrap()).0, &[RETITLE]);
    for shown in [at_terminal(&run, &[]), at_terminal(run.arg("--json"), &[])] {
        assert_mentions(&shown, &[r"\u001b]0;owned\u0007\u009b2J"]);
        assert!(shown.chars().all(|character| !character.is_control() || "\r\n".contains(character)), "{shown:?}");
    }
}

#[test]
fn an_image_goes_with_the_next_message_and_is_saved_with_the_chat() {
    let (folder, chat) =
        (tempfile::tempdir().unwrap(), offload("run", path("vision/smolvlm"), "--gpu off -n 4 --ignore-eos --report"));
    let [attach, wrong] = ["vision/wide.png", "llama.gguf"].map(|file| format!("/image {}", path(file).display()));
    let [save, load] =
        ["save", "load"].map(|command| format!("/{command} {}", folder.path().join("chat.json").display()));
    let shown = at_terminal(&chat, &[&wrong, &attach, "What is it?", &save, "/exit"]);
    assert_mentions(&shown, &["this is not a PNG", "wide.png will go with the next message", "; images "]);
    assert_mentions(&at_terminal(&chat, &[&load, "/retry", "/exit"]), &["loaded 2 turns", "; images "]);
}
