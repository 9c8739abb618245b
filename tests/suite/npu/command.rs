//! Tests `--npu` and `--npu-memory` through the command.

use std::{fs::File, process::Command};

use rknn_sim::SimulatedNpu;
use serde_json::Value;

use crate::support::{
    command::{after, assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::path,
};

const RUN: &str = "Hello --gpu off --quantize w4 --temperature 0 -n 12 --ignore-eos";

fn with_npu_flag(simulator: &SimulatedNpu, name: &str, flags: &str) -> Command {
    let mut command = offload(name, path("llama"), flags);
    command.arg("--npu").arg(simulator.path());
    command
}

/// Lets the dynamic loader find the simulator, which gets these `faults`, and keeps the NPU's lock file beside it.
fn with_library_path(simulator: &SimulatedNpu, faults: &str, mut command: Command) -> Command {
    let folder = simulator.path().with_file_name("");
    command.env("LD_LIBRARY_PATH", &folder).env("TMPDIR", &folder).env("RKNN_SIM_FAULT", faults);
    command
}

fn notes(command: &mut Command) -> String {
    expect_exit(0, command.output().unwrap()).1
}

fn npu(tiers: &Value) -> &Value {
    tiers.as_array().unwrap().iter().find(|tier| tier["tier"] == "npu").unwrap()
}

#[test]
fn a_run_gives_the_cpus_tokens_and_reports_the_stages() {
    let simulator = SimulatedNpu::new();
    let answer = json_of(&mut with_npu_flag(&simulator, "run", RUN));
    assert_eq!(answer["token_ids"], json_of(offload("run", path("llama"), RUN).args(["--npu", "off"]))["token_ids"]);
    let tier = npu(&answer["timing"]["tiers"]);
    assert!(tier["software"] == true && tier["stages"]["npu_ms"].as_f64() > Some(0.0), "{tier}");
    let report = notes(with_npu_flag(&simulator, "run", RUN).arg("--report"));
    assert_mentions(&report, &["npu (software)", "quantize_pack_ms", "input_sync_ms", "npu_ms", "gather_ms"]);
}

#[test]
fn a_plan_shows_the_budget_or_why_the_npu_is_idle() {
    let simulator = SimulatedNpu::new();
    let plan = |flags: &str| with_npu_flag(&simulator, "plan", &format!("--gpu off {flags}"));
    let tiers = &json_of(&mut plan("--quantize w4 --npu-memory 50MB"))["tiers"];
    assert!(npu(tiers)["budget_bytes"] == 50_000_000 && npu(tiers)["weight_bytes"].as_u64() > Some(0), "{tiers}");
    let text = expect_exit(0, plan("--quantize w4").output().unwrap()).0;
    assert_mentions(&text, &["RK3588 NPU, simulated", "its memory is RAM, in 1 IOMMU domain"]);
    assert_mentions(&notes(&mut plan("")), &["the NPU is idle", "--quantize w4"]);
    assert_mentions(&notes(&mut plan("--quantize w4 --npu-memory 1kB")), &["the NPU is idle", "no room"]);
    assert_refused(&mut plan("--place *=npu"), 1, &["F32", "--quantize w4"]);
}

#[test]
fn a_library_that_is_named_must_work() {
    let mut missing = offload("run", path("llama"), RUN);
    assert_refused(missing.args(["--npu", "/no/such/librknnrt.so"]), 1, &["the NPU cannot be used", "does not load"]);
    assert_refused(&mut with_npu_flag(&SimulatedNpu::with_old_sdk(), "run", RUN), 1, &["SDK 2.1.0 or later"]);
    let simulator = SimulatedNpu::new();
    let failing =
        |faults| with_library_path(&simulator, faults, with_npu_flag(&simulator, "run", &format!("{RUN} --json")));
    assert_refused(&mut failing("old-driver"), 1, &["0.8.2", "0.9.8 or later"]);
    assert_refused(&mut failing("runs-fail:64"), 1, &["the npu tier", "timeout"]);
    json_of(&mut with_library_path(&simulator, "no-version", with_npu_flag(&simulator, "run", RUN)));
}

#[test]
fn auto_goes_on_without_an_npu_that_does_not_work() {
    let run = |simulator: &SimulatedNpu, faults| {
        notes(&mut with_library_path(simulator, faults, offload("run", path("llama"), RUN)))
    };
    assert_mentions(&run(&SimulatedNpu::with_old_sdk(), ""), &["the NPU is unused", "SDK 2.1.0", "answer 12"]);
    let simulator = SimulatedNpu::new();
    assert_mentions(&run(&simulator, "no-device"), &["the NPU is unused", "no device", "answer 12"]);
    assert_mentions(
        &run(&simulator, "disguised,wrong-results"),
        &["the NPU is unused", "failed its check", "answer 12"],
    );
}

#[test]
fn auto_takes_neither_a_simulator_nor_an_npu_in_use() {
    let simulator = SimulatedNpu::new();
    let why_unused = |faults| {
        let listing = json_of(&mut with_library_path(&simulator, faults, offload("devices", "--gpu", "off")));
        npu(&listing["devices"])["unused_because"].as_str().map(str::to_owned)
    };
    assert_mentions(&why_unused("").unwrap(), &["simulator"]);
    assert_eq!(why_unused("disguised"), None);
    let lock = File::open(simulator.path().with_file_name("offload-npu.lock")).unwrap();
    lock.lock().unwrap();
    assert_mentions(&why_unused("disguised").unwrap(), &["another offload process"]);
    // No context is made before the lock is had, so the missing device goes unseen.
    assert_mentions(&why_unused("disguised,no-device").unwrap(), &["another offload process"]);
}

#[test]
fn the_limit_on_file_descriptors_is_raised_or_named() {
    let simulator = SimulatedNpu::new();
    let limited = |limit: &str| after("sh", &format!("ulimit {limit}"), &with_npu_flag(&simulator, "run", RUN));
    assert_mentions(&notes(&mut limited("-S -n 40")), &["answer 12"]);
    assert_refused(&mut limited("-n 40"), 1, &["too few file descriptors", "ulimit -n"]);
}
