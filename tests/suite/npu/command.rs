//! `--npu` and its budgets, as a user meets them.

use std::{fs::File, process::Command};

use rknn_sim::Board;
use serde_json::Value;

use crate::support::{
    command::{assert_mentions, assert_refused, ending_with, json_of, offload},
    fixtures::path,
};

const RUN: &str = "Hello --gpu off --quantize w4 --temperature 0 -n 12 --ignore-eos";

fn named(board: &Board, name: &str, flags: &str) -> Command {
    let mut command = offload(name, path("llama"), flags);
    command.arg("--npu").arg(board.path());
    command
}

/// Leaves the system to find the library, and keeps the lock beside it.
fn found(board: &Board, faults: &str, mut command: Command) -> Command {
    let folder = board.path().with_file_name("");
    command.env("LD_LIBRARY_PATH", &folder).env("TMPDIR", &folder).env("RKNN_SIM_FAULT", faults);
    command
}

fn notes(command: &mut Command) -> String {
    ending_with(0, command.output().unwrap()).1
}

fn npu(tiers: &Value) -> &Value {
    tiers.as_array().unwrap().iter().find(|tier| tier["tier"] == "npu").unwrap()
}

#[test]
fn a_run_gives_the_cpus_tokens_and_reports_the_stages() {
    let board = Board::new();
    let answer = json_of(&mut named(&board, "run", RUN));
    assert_eq!(answer["token_ids"], json_of(offload("run", path("llama"), RUN).args(["--npu", "off"]))["token_ids"]);
    let tier = npu(&answer["timing"]["tiers"]);
    assert!(tier["software"] == true && tier["stages"]["npu_ms"].as_f64() > Some(0.0), "{tier}");
    let report = notes(named(&board, "run", RUN).arg("--report"));
    assert_mentions(&report, &["npu (software)", "quantize_pack_ms", "input_sync_ms", "npu_ms", "gather_ms"]);
}

#[test]
fn a_plan_shows_the_budget_or_why_the_npu_is_idle() {
    let board = Board::new();
    let plan = |flags: &str| named(&board, "plan", &format!("--gpu off {flags}"));
    let tiers = &json_of(&mut plan("--quantize w4 --npu-memory 50MB"))["tiers"];
    assert!(npu(tiers)["budget_bytes"] == 50_000_000 && npu(tiers)["weight_bytes"].as_u64() > Some(0), "{tiers}");
    let text = ending_with(0, plan("--quantize w4").output().unwrap()).0;
    assert_mentions(&text, &["RK3588 NPU, simulated", "its memory is RAM, in 1 IOMMU domain"]);
    assert_mentions(&notes(&mut plan("")), &["the NPU is idle", "--quantize w4"]);
    assert_mentions(&notes(&mut plan("--quantize w4 --npu-memory 1kB")), &["the NPU is idle", "no room"]);
    assert_refused(&mut plan("--place *=npu"), 1, &["F32", "--quantize w4"]);
}

#[test]
fn a_library_that_is_named_must_work() {
    let mut missing = offload("run", path("llama"), RUN);
    assert_refused(missing.args(["--npu", "/no/such/librknnrt.so"]), 1, &["the NPU cannot be used", "does not load"]);
    assert_refused(&mut named(&Board::with_old_sdk(), "run", RUN), 1, &["SDK 2.1.0 or later"]);
    let board = Board::new();
    let failing = |faults| found(&board, faults, named(&board, "run", &format!("{RUN} --json")));
    assert_refused(&mut failing("old-driver"), 1, &["0.8.2", "0.9.8 or later"]);
    assert_refused(&mut failing("runs-fail:64"), 1, &["the npu tier", "timeout"]);
    json_of(&mut found(&board, "no-version", named(&board, "run", RUN)));
}

#[test]
fn auto_goes_on_without_an_npu_that_does_not_work() {
    let run = |board: &Board, faults| notes(&mut found(board, faults, offload("run", path("llama"), RUN)));
    assert_mentions(&run(&Board::with_old_sdk(), ""), &["the NPU is unused", "SDK 2.1.0", "answer 12"]);
    let board = Board::new();
    assert_mentions(&run(&board, "no-device"), &["the NPU is unused", "no device", "answer 12"]);
    assert_mentions(&run(&board, "disguised,wrong-results"), &["the NPU is unused", "failed its check", "answer 12"]);
}

#[test]
fn auto_takes_neither_a_simulator_nor_an_npu_in_use() {
    let board = Board::new();
    let why_unused = |faults| {
        let listing = json_of(&mut found(&board, faults, offload("devices", "--gpu", "off")));
        npu(&listing["devices"])["unused_because"].as_str().map(str::to_owned)
    };
    assert_mentions(&why_unused("").unwrap(), &["simulator"]);
    assert_eq!(why_unused("disguised"), None);
    let lock = File::open(board.path().with_file_name("offload-npu.lock")).unwrap();
    lock.lock().unwrap();
    assert_mentions(&why_unused("disguised").unwrap(), &["another offload process"]);
    // No context is made before the lock is had, so the missing device goes unseen.
    assert_mentions(&why_unused("disguised,no-device").unwrap(), &["another offload process"]);
}

#[test]
fn the_limit_on_file_descriptors_is_raised_or_named() {
    let board = Board::new();
    let limited = |ulimit: &str| {
        let (run, mut shell) = (named(&board, "run", RUN), Command::new("sh"));
        shell
            .args(["-c", &format!("ulimit {ulimit} && exec \"$@\""), "sh"])
            .arg(run.get_program())
            .args(run.get_args());
        shell
    };
    assert_mentions(&notes(&mut limited("-S -n 40")), &["answer 12"]);
    assert_refused(&mut limited("-n 40"), 1, &["too few file descriptors", "ulimit -n"]);
}
