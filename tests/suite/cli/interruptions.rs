//! Tests commands that are killed or interrupted while they download or write a file.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::{fs::FileExt, process::ExitStatusExt},
    path::Path,
    process::{Child, Command, Output, Stdio},
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use offload::{
    Model,
    hub::{Hub, Want},
    quantize::{Quantization, save},
};
use tempfile::TempDir;

use super::quantize::quantize;
use crate::support::{
    command::{assert_mentions, expect_exit, offload},
    fixtures::path,
    hub_server::{MockHub, MockHubRequest, checksum},
    json::read_json,
};

const KILLS: usize = 50;

fn start(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Sends `signal` as soon as `is_time`, unless the command ends first.
fn signal_when(mut child: Child, signal: Signal, mut is_time: impl FnMut() -> bool) -> Output {
    while child.try_wait().unwrap().is_none() {
        if is_time() {
            kill(Pid::from_raw(child.id() as i32), signal).unwrap();
            break;
        }
        thread::sleep(Duration::from_micros(50));
    }
    child.wait_with_output().unwrap()
}

fn file_size(file: &Path) -> usize {
    fs::metadata(file).map_or(0, |found| found.len() as usize)
}

#[test]
fn a_killed_download_is_never_accepted_and_the_next_resumes_it() {
    kill_downloads(fs::read(path("llama.gguf")).unwrap());
}

#[test]
fn a_download_killed_among_several_ranges_resumes_too() {
    let mut content = fs::read(path("llama.gguf")).unwrap();
    content.extend(std::iter::repeat_with(|| fastrand::u64(..).to_le_bytes()).take(300_000).flatten());
    kill_downloads(content);
}

fn kill_downloads(content: Vec<u8>) {
    let server = MockHub::start(&[]);
    server.state().files.insert("m.gguf".into(), content.clone());
    let mut random = fastrand::Rng::with_seed(0);
    // The last ones come once every byte is there, while the file is checked, renamed and listed.
    for is_midway in (0..KILLS + 10).map(|kill| kill < KILLS) {
        let home = TempDir::new().unwrap();
        let blob = home.path().join("hub/models--org--name/blobs").join(checksum("m.gguf", &content));
        let incomplete = blob.with_extension("incomplete");
        // The server holds back the end, so that a kill cannot come too late.
        let reached = if is_midway { random.usize(1..content.len()) } else { content.len() };
        server.state().cut_at = is_midway.then(|| random.usize(reached..content.len()));
        server.state().stalls = true;
        let child = start(server.serve(&mut offload("tokenize", "org/name", "Hi"), home.path()));
        let ended = signal_when(child, Signal::SIGKILL, || file_size(&incomplete) >= reached || blob.exists());

        let fetch = |offline: &str| {
            let home = home.path().to_str().unwrap();
            let set = [("HF_ENDPOINT", &*server.endpoint), ("HF_HOME", home), ("HF_HUB_OFFLINE", offline)];
            let hub = Hub::from_variables(|name| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()));
            let file = hub.unwrap().fetch(&"org/name".parse().unwrap(), Want::Everything, &mut |_| ());
            file.map(|file| fs::read(file).unwrap() == content)
        };
        let left = file_size(&incomplete);
        assert!(fetch("1").map_or(true, |is_right| is_right && !is_midway));
        server.state().cut_at = None;
        server.state().requests.clear();
        assert!(fetch("0").unwrap());
        if is_midway {
            assert!(ended.status.signal() == Some(9) && (1..content.len()).contains(&left), "{ended:?}");
            let asked = |request: &MockHubRequest| request.is_for_storage && request.offset == left;
            assert!(server.state().requests.iter().any(asked));
        }
    }
}

#[test]
fn a_killed_quantize_leaves_the_earlier_file_and_the_next_succeeds() {
    let (folder, model) = (TempDir::new().unwrap(), path("llama"));
    let [out, incomplete] = ["out", "out.incomplete"].map(|name| folder.path().join(name));
    let made = |quantization| {
        save(&model, &out, quantization, &mut |_| ()).unwrap();
        fs::read(&out).unwrap()
    };
    let (earlier, expected) = (made(Quantization::W8), made(Quantization::W4));
    let (mut random, mut midway) = (fastrand::Rng::with_seed(0), 0);
    // On a busy machine a kill may come too late, and then does not count.
    for _ in 0..20 * KILLS {
        fs::write(&out, &earlier).unwrap();
        let offset = (random.usize(..expected.len())..).find(|&offset| expected[offset] != 0).unwrap();
        let is_written = || {
            let mut byte = [0];
            File::open(&incomplete).and_then(|file| file.read_at(&mut byte, offset as u64)).is_ok() && byte != [0]
        };
        signal_when(start(&mut quantize(&model, &out, "w4")), Signal::SIGKILL, is_written);

        let left = fs::read(&incomplete).ok();
        assert!(fs::read(&out).unwrap() == *if left.is_some() { &earlier } else { &expected });
        if left.is_some_and(|left| left != expected) {
            assert!(file_size(&incomplete) > 0 && Model::open(&incomplete).is_err());
            midway += 1;
        }
        assert!(made(Quantization::W4) == expected && !incomplete.exists());
        if midway == KILLS {
            return;
        }
    }
    panic!("only {midway} kills came while the file was written");
}

#[test]
fn a_signal_deletes_what_is_unfinished_and_keeps_the_download() {
    let (server, content) = (MockHub::start(&[]), fs::read(path("llama/model.safetensors")).unwrap());
    for name in ["config.json", "tokenizer.json"] {
        server.state().files.insert(name.into(), fs::read(path("llama").join(name)).unwrap());
    }
    server.state().files.insert("model.safetensors".into(), content.clone());
    server.state().cut_at = Some(100_000);
    server.state().stalls = true;
    let commands =
        [("quantize", "--type w4"), ("run", "Hi --trace"), ("bench", "--trace"), ("eval", "-f Cargo.toml --logits")];
    for ((subcommand, flags), signal) in commands.into_iter().zip([Signal::SIGINT, Signal::SIGTERM].into_iter().cycle())
    {
        let (home, folder) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let cache = home.path().join("hub/models--org--name");
        let partial = cache.join("blobs").join(checksum("model.safetensors", &content)).with_extension("incomplete");
        let child =
            start(server.serve(offload(subcommand, "org/name", flags).arg(folder.path().join("out")), home.path()));
        let is_under_way = || file_size(&partial) == 100_000 && folder.path().join("out.incomplete").exists();
        let ended = signal_when(child, signal, is_under_way);
        assert_eq!(ended.status.signal(), Some(signal as i32), "{ended:?}");
        assert!(fs::read_dir(&folder).unwrap().count() == 0 && !cache.join("converting").exists(), "{subcommand}");
        assert_eq!(file_size(&partial), 100_000);
    }
}

#[test]
fn ctrl_c_ends_an_answer_with_its_timings_and_its_trace() {
    let folder = TempDir::new().unwrap();
    let trace = folder.path().join("trace.json");
    let mut child = start(offload("run", path("llama"), "Hi --gpu off -c 65536 --ignore-eos --trace").arg(&trace));
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let ended = signal_when(child, Signal::SIGINT, || true);
    assert!(ended.status.signal() == Some(2) && ended.stdout.ends_with(b"\n"), "{ended:?}");
    assert_mentions(&String::from_utf8_lossy(&ended.stderr), &["tok/s"]);
    assert!(read_json(&trace)["traceEvents"].is_array());
}

#[test]
fn commands_that_download_at_the_same_time_all_succeed() {
    let (server, home) = (MockHub::start(&[]), TempDir::new().unwrap());
    server.state().files.insert("m.gguf".into(), fs::read(path("llama.gguf")).unwrap());
    let children = [(); 4].map(|()| start(server.serve(&mut offload("tokenize", "org/name", "Hi"), home.path())));
    let expected = expect_exit(0, offload("tokenize", path("llama.gguf"), "Hi").output().unwrap()).0;
    for child in children {
        assert_eq!(expect_exit(0, child.wait_with_output().unwrap()).0, expected);
    }
    assert_eq!(server.state().requests.iter().filter(|request| request.is_for_storage).count(), 1);
}
