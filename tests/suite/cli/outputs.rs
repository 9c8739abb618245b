//! Tests how commands write their files and standard output: bad paths, a full disk, closed pipes and links.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use offload::Draft;
use tempfile::TempDir;

use crate::support::{
    command::{after, assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::path,
    hub_server::MockHub,
};

/// Each subcommand and its flags, the last of which takes the file to write.
const WRITERS: [(&str, &str); 7] = [
    ("run", "Hi -n 8 --ignore-eos --gpu off --trace"),
    ("bench", "-p 4 -n 4 -r 1 --gpu off --trace"),
    ("eval", "-f Cargo.toml --window 64 --gpu off --logits"),
    ("plan", "--gpu off --save"),
    ("plan", "--gpu off --html"),
    ("quantize", "--type w4"),
    ("devices", "--gpu off --save"),
];

fn writing((subcommand, flags): (&str, &str), model: &Path, out: &Path) -> Command {
    let mut command = offload(subcommand, if subcommand == "devices" { "--npu=off".as_ref() } else { model }, flags);
    command.arg(out);
    command
}

fn count_files(folder: &TempDir) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_bad_output_path_fails_before_the_model_is_looked_for() {
    let folder = TempDir::with_prefix("my files ").unwrap();
    let notes = "offload plan, offload trace, \"offload_plan\", \"offload_profile\", OFFLOAD\0";
    fs::write(folder.path().join("notes"), notes).unwrap();
    symlink("notes", folder.path().join("linked.incomplete")).unwrap();
    for (name, cause) in [
        ("no/such", "No such file"),
        ("", "a folder"),
        ("new/", "a folder"),
        ("notes", "another kind"),
        ("notes/below", "Not a directory"),
        ("linked", "in the way"),
    ] {
        let out = folder.path().join(name);
        for writer in WRITERS {
            assert_refused(&mut writing(writer, "absent.gguf".as_ref(), &out), 1, &[out.to_str().unwrap(), cause]);
        }
    }
    assert_eq!((fs::read_to_string(folder.path().join("notes")).unwrap(), count_files(&folder)), (notes.into(), 2));
}

#[test]
fn a_full_disk_leaves_the_earlier_file_and_nothing_else() {
    for writer in WRITERS {
        let folder = TempDir::with_prefix("my files ").unwrap();
        let out = folder.path().join("out");
        let mut command = writing(writer, &path("llama"), &out);
        json_of(&mut command);
        let earlier = fs::read(&out).unwrap();
        let (_, stderr) = expect_exit(1, after("sh", "ulimit -f 0", &command).output().unwrap());
        assert_mentions(&stderr, &[out.to_str().unwrap(), "too large"]);
        assert!(fs::read(&out).unwrap() == earlier && count_files(&folder) == 1, "{writer:?}");
    }
}

#[test]
fn a_download_that_filled_the_disk_resumes() {
    let (server, home) = (MockHub::start(&[]), TempDir::new().unwrap());
    server.state().files.insert("m.gguf".into(), fs::read(path("llama.gguf")).unwrap());
    let mut command = offload("tokenize", "org/name", "Hi");
    let mut limited = after("/bin/sh", "ulimit -f 100", server.serve(&mut command, home.path()));
    assert_refused(&mut limited, 1, &["blobs", "too large"]);
    assert_eq!(json_of(&mut command), json_of(&mut offload("tokenize", path("llama.gguf"), "Hi")));
    assert!(server.state().requests.last().unwrap().offset > 0);
}

#[test]
fn every_command_ends_cleanly_if_its_result_cannot_be_printed() {
    let folder = TempDir::new().unwrap();
    let writers = WRITERS.into_iter().zip(0..);
    let writers =
        writers.map(|(writer, index)| writing(writer, &path("llama"), &folder.path().join(index.to_string())));
    for mut command in writers.chain([offload("tokenize", path("llama"), "Hi"), offload("completions", "zsh", "")]) {
        let closed = || io::pipe().unwrap().1;
        if let Ok(full) = File::options().write(true).open("/dev/full") {
            let (_, stderr) = expect_exit(1, command.stdout(full).output().unwrap());
            assert_mentions(&stderr, &["standard output", "No space"]);
        }
        let (_, stderr) = expect_exit(0, command.stdout(closed()).output().unwrap());
        assert!(!stderr.contains("pipe"), "{stderr}");
        expect_exit(0, command.stderr(closed()).output().unwrap());
    }
}

#[test]
fn a_replaced_file_keeps_its_links_and_permissions() {
    let folder = TempDir::new().unwrap();
    let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
    fs::write(&file, "\u{feff}{\r\n  \"mine\": 1}").unwrap();
    symlink("file", &link).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
    let begin = || Draft::create(&link, b"{\"mine\"");
    let draft = begin().unwrap();
    assert_mentions(&begin().err().unwrap().to_string(), &["being written"]);
    draft.finish_with("{\"mine\": 2}").unwrap();
    assert!(link.is_symlink() && fs::read(&file).unwrap() == b"{\"mine\": 2}");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    fs::set_permissions(&file, Permissions::from_mode(0o400)).unwrap();
    assert_mentions(&begin().err().unwrap().to_string(), &["read-only"]);
}

#[test]
fn a_pipe_is_written_directly() {
    let mut command = writing(("plan", "--gpu off --save"), &path("llama"), "/dev/stderr".as_ref());
    assert_mentions(&expect_exit(0, command.output().unwrap()).1, &["\"offload_plan\": 1"]);
}
