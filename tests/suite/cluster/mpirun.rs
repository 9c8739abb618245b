//! Tests the command under Open MPI's `mpirun`, with two ranks on this machine.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
    process::{Command, Stdio},
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

use crate::{
    server::served::{CHAT, REFERENCE, TestServer, endless, until, user},
    support::{
        command::{assert_mentions, expect_exit, json_of, offload},
        fixtures::{self, path},
        hub_server::MockHub,
        json::read_json,
    },
};

const RUN: &str = "--raw --temperature 0 -n 12 --ignore-eos --gpu off -t 1 -c 64";

/// A rank for each of `commands`, with that command's own variables. They talk over shared memory alone.
fn mpirun(commands: [&Command; 2]) -> Command {
    let mut mpirun = Command::new("mpirun");
    mpirun.args("--allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo".split(' '));
    for (rank, command) in commands.into_iter().enumerate() {
        mpirun.args((rank > 0).then_some(":")).args(["-n", "1", "env"]);
        for (name, value) in command.get_envs() {
            mpirun.args(value.map(|value| format!("{}={}", name.display(), value.display())));
        }
        mpirun.arg(command.get_program()).args(command.get_args());
    }
    mpirun.stdin(Stdio::null());
    mpirun
}

fn json_under_mpirun(commands: [&Command; 2]) -> Value {
    serde_json::from_str(&expect_exit(0, mpirun(commands).output().unwrap()).0).unwrap()
}

fn labels(tiers: &Value) -> Vec<&str> {
    tiers.as_array().unwrap().iter().map(|tier| tier["label"].as_str().unwrap()).collect()
}

#[test]
fn mpirun_gives_the_tokens_of_one_process_with_a_report_and_a_trace_of_each_rank() {
    let (model, folder) = (path("mixtral-00001-of-00002.gguf"), tempfile::tempdir().unwrap());
    let (tokenizer, trace) = (path("llama/tokenizer.json"), folder.path().join("trace.json"));
    let flags = format!("! {RUN} --tokenizer {}", tokenizer.display());
    let expected = json_of(&mut offload("run", &model, &flags));
    for split in ["layers", "experts"] {
        let run = offload("run", &model, &format!("{flags} --json --split {split} --trace {}", trace.display()));
        let answer = json_under_mpirun([&run; 2]);
        assert_eq!(answer["token_ids"], expected["token_ids"], "{split}");
        assert_eq!(labels(&answer["timing"]["tiers"]), ["rank0/cpu", "wire", "rank1/cpu"]);
        let traced = read_json(&trace);
        let events = traced["traceEvents"].as_array().unwrap();
        assert!((1..=3).all(|track| events.iter().any(|event| event["ph"] == "X" && event["tid"] == track)));
    }
    let plan = json_under_mpirun([&offload("plan", &model, "--gpu off --json"); 2]);
    assert_eq!(labels(&plan["tiers"]), ["rank0/cpu", "rank1/cpu"]);
    assert!(plan["wire"]["latency_s"].as_f64().unwrap() > 0.0);
}

#[test]
fn mpirun_passes_piped_text_to_rank_0() {
    let expected = json_of(&mut offload("run", path("llama"), &format!("HelloThere {RUN}")));
    let run = offload("run", path("llama"), &format!("There {RUN} --json"));
    let mut process = mpirun([&run; 2]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    process.stdin.take().unwrap().write_all(b"Hello").unwrap();
    let answer: Value = serde_json::from_slice(&process.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(answer["prompt_token_ids"], expected["prompt_token_ids"]);
}

#[test]
fn mpirun_names_a_rank_that_lacks_the_model() {
    let commands = ["llama", "absent.gguf"].map(|name| offload("run", path(name), &format!("Hi {RUN}")));
    let (stdout, stderr) = expect_exit(1, mpirun(commands.each_ref()).output().unwrap());
    assert_eq!(stdout, "");
    assert_mentions(&stderr, &["error: rank 1 (", "absent.gguf: there is no such file"]);
}

fn cached_shards(home: &Path) -> Vec<String> {
    let snapshot = home.join("hub/models--org--name/snapshots").join("a".repeat(40));
    let names = fs::read_dir(snapshot).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.ends_with(".safetensors")).collect()
}

#[test]
fn mpirun_has_each_rank_download_only_its_own_shards() {
    let hub = MockHub::start(&[]);
    for file in fs::read_dir(path("mixtral")).unwrap().map(Result::unwrap) {
        hub.state().files.insert(file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokens.json"), "[1, 2, 3, 4, 5]").unwrap();
    let flags = format!("--tokens {} --gpu off -t 1 --split layers", folder.path().join("tokens.json").display());
    let homes = ["0", "1"].map(|rank| folder.path().join(rank));
    let commands = homes.each_ref().map(|home| {
        let mut command = offload("eval", "org/name", &format!("{flags} --json"));
        hub.serve(&mut command, home);
        command
    });
    assert_eq!(json_under_mpirun(commands.each_ref()), json_of(&mut offload("eval", path("mixtral"), &flags)));
    let shards = homes.map(|home| cached_shards(&home));
    assert!(shards.iter().any(|own| own.len() < 3), "{shards:?}");
}

fn serve() -> TestServer {
    TestServer::start(fixtures::copy("llama"), "--context 30000", |command| mpirun([&command; 2]))
}

fn process_of_rank(served: &TestServer, rank: usize) -> Pid {
    let id = served.process.id();
    let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    let is_it = |child: &&str| {
        let variables = fs::read(format!("/proc/{child}/environ")).unwrap();
        variables.split(|&byte| byte == 0).any(|it| it == format!("OMPI_COMM_WORLD_RANK={rank}").as_bytes())
    };
    Pid::from_raw(children.split_whitespace().find(is_it).unwrap().parse().unwrap())
}

#[test]
fn mpirun_serves_several_requests_with_the_answer_of_transformers() {
    let served = serve();
    let messages = [json!({ "role": "system", "content": REFERENCE["system"] }), user(REFERENCE["question"].clone())];
    let ask = || served.post(CHAT, json!({ "messages": messages, "max_tokens": 24 })).json();
    let replies = thread::scope(|scope| [(); 4].map(|()| scope.spawn(ask)).map(|asking| asking.join().unwrap()));
    assert!(replies.iter().all(|reply| reply["choices"][0]["message"]["content"] == REFERENCE["text"]));
    kill(process_of_rank(&served, 0), Signal::SIGTERM).unwrap();
    let mut served = served;
    assert!(until(|| served.process.try_wait().unwrap()).success(), "{}", served.log());
}

#[test]
fn mpirun_fails_running_requests_when_a_rank_dies_or_hangs() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let mut served = serve();
        let mut stream = served.begin(CHAT, &endless(json!({})), None);
        served.await_count("running", 1);
        kill(process_of_rank(&served, 1), signal).unwrap();
        let mut received = Vec::new();
        stream.read_to_end(&mut received).unwrap();
        assert_mentions(&String::from_utf8_lossy(&received), &["server_error", "rank 1 (", "has fallen silent"]);
        assert!(!until(|| served.process.try_wait().unwrap()).success());
    }
}
