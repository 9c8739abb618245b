//! Tests llama.cpp's flags, input files with a byte order mark or CRLF, and shell completions.

use std::{fs, process::Command};

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::path,
};

#[test]
fn llama_cpps_flags_work_or_say_what_to_type() {
    let run = |flags: &str| offload("run", path("llama"), &format!("Hi --gpu off {flags}"));
    let ours = json_of(&mut run("-n 6 -c 64 --temperature 1 --seed 3 --system -ngl --stop -fa"));
    let theirs = "--n-predict 6 --ctx-size 64 --temp 1 -s 3 --system-prompt -ngl --reverse-prompt -fa";
    assert_eq!(json_of(&mut run(theirs))["token_ids"], ours["token_ids"]);
    for (flags, advice) in [
        ("-ngl 99", "--vram"),
        ("--n-gpu-layers=99", "--vram"),
        ("-fa", "always on"),
        ("-hf org/name", "name the model first"),
        ("-p Hello", "after the model"),
        ("-ctk q8_0", "--kv"),
        ("-n -1", "leave out"),
        ("-c 0", "leave the flag out"),
        ("--vram 8192", "8192MiB"),
        ("--npu on", "auto"),
    ] {
        assert_refused(&mut run(flags), 2, &[advice]);
    }
    assert_refused(&mut run("--place exps=CPU"), 1, &["a glob"]);
    assert_refused(&mut offload("devices", "--gpu", "Vulkan"), 2, &["use wgpu"]);
    assert_refused(&mut offload("-m", "model.gguf", ""), 2, &["offload run model.gguf"]);
    json_of(&mut offload("bench", path("llama"), "--gpu off -p 2 -r 1 --n-gen 1"));
    expect_exit(0, offload("tokenize", path("llama"), "-- -ngl").output().unwrap());
}

#[test]
fn input_files_with_a_byte_order_mark_or_crlf_give_the_same_result() {
    let file = tempfile::NamedTempFile::with_prefix("my file ").unwrap();
    let template = "{% for m in messages %}\n<{{ m.role }}>\n{{ m.content }}\n{% endfor %}\n";
    for (subcommand, flags, plain) in [
        ("tokenize", "-f", "one\ntwo\n"),
        ("tokenize", "Hi --chat-template", template),
        ("eval", "--gpu off -f", "one\ntwo\n"),
        ("eval", "--gpu off --tokens", "[1,\n2,\n3]\n"),
    ] {
        let command = |bytes: &[u8]| {
            fs::write(&file, bytes).unwrap();
            let mut command = offload(subcommand, path("llama"), flags);
            command.arg(file.path());
            command
        };
        let expected = json_of(&mut command(plain.as_bytes()));
        for saved in [format!("\u{feff}{}", plain.replace('\n', "\r\n")), plain.replace('\n', "\r")] {
            assert_eq!(json_of(&mut command(saved.as_bytes())), expected, "{flags}: {saved:?}");
        }
        let wide = Vec::from_iter(format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes));
        assert_refused(&mut command(&wide), 1, &["my file ", "UTF-8"]);
    }
    assert_refused(&mut offload("tokenize", path("llama"), ""), 1, &["the prompt is empty"]);
}

#[test]
fn every_shell_gets_completions() {
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert_mentions(&expect_exit(0, offload("completions", shell, "").output().unwrap()).0, &["quantize", "vram"]);
    }
}

#[test]
#[cfg(unix)]
fn bash_completes_commands_and_flags() {
    let script = expect_exit(0, offload("completions", "bash", "").output().unwrap()).0;
    let ask = r#"COMP_WORDS=(offload plan --hard); COMP_CWORD=2; _offload offload --hard plan; echo "${COMPREPLY[@]}""#;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script + ask).unwrap();
    assert_eq!(expect_exit(0, Command::new("bash").arg(file.path()).output().unwrap()).0, "--hardware\n");
}
