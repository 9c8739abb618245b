//! Tests hardware profiles and presets, saved plans, HTML plans and traces.

use std::{fs, path::Path, process::Command};

use offload::placement::Hardware;
use serde_json::{Value, json};

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::{large_mixture_config, path},
    hub_server::MockHub,
    json::read_json,
};

const RUN: &str = "Hi -n 4 --ignore-eos --temperature 0 --speculate off --gpu off --npu off";

fn with_file(subcommand: &str, model: &str, flags: &str, file: &Path) -> Command {
    let mut command = offload(subcommand, path(model), flags);
    command.arg(file);
    command
}

fn tier_of(plan: &Value, name: &str) -> Value {
    plan["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name).unwrap()["tier"].clone()
}

#[test]
fn every_preset_plans_a_large_mixture_in_80_columns_and_says_that_it_estimates() {
    let file = large_mixture_config(12);
    let plan = |flags: &str| offload("plan", file.path(), &format!("--hardware {flags}"));
    let help = expect_exit(0, offload("plan", "--help", "").output().unwrap()).0;
    for name in Hardware::preset_names() {
        assert_eq!(Hardware::preset(name).unwrap().validate(), Ok(()));
        let text = expect_exit(0, plan(name).output().unwrap()).0;
        assert_mentions(&text, &["estimated", "bottleneck", "[#", "layer"]);
        assert!(text.lines().all(|line| line.len() <= 80) && help.contains(name), "{text}");
    }
    assert_refused(&mut plan("rtx9"), 1, &["rtx9", "laptop-16g"]);

    // Taking the advice brings what it promised.
    let tight = "rtx3060-32g --vram 3G -c 32768";
    let before = json_of(&mut plan(tight));
    assert_eq!(before["bottleneck"]["decode"]["work"], "experts");
    let advice = before["advice"].as_array().unwrap().iter().find(|each| each["change"] == "--quantize q4_0").unwrap();
    let speed = |plan: &Value| plan["predicted"]["decode_tokens_per_s"].as_f64().unwrap();
    let gain = speed(&json_of(&mut plan(&format!("{tight} --quantize q4_0")))) / speed(&before) - 1.0;
    assert!(gain > 1.0 && (gain - advice["decode_gain"].as_f64().unwrap()).abs() < 1e-6, "{gain}, {advice}");
}

#[test]
fn probed_rates_are_cached_and_can_be_saved_as_a_profile() {
    let folder = tempfile::tempdir().unwrap();
    let (kept, saved) = (folder.path().join("kept"), folder.path().join("box.json"));
    let here = || json_of(offload("plan", path("llama"), "--gpu off --npu off").env("OFFLOAD_PROFILES", &kept));
    let speeds = |plan: Value| {
        assert_eq!(plan["tiers"][0]["rates"], "probed");
        plan["predicted"]["decode_tokens_per_s"].as_f64().unwrap() as f32
    };
    // A busy machine may leave a format to the second probe.
    here();
    let probed = speeds(here());
    assert_eq!(speeds(here()), probed);
    json_of(offload("devices", "--gpu", "off --npu off --save").arg(&saved).env("OFFLOAD_PROFILES", &kept));
    assert_eq!(speeds(json_of(&mut with_file("plan", "llama", "--hardware", &saved))), probed);
}

#[test]
fn version_1_profiles_and_plans_open_even_with_a_byte_order_mark_and_crlf() {
    let copy = tempfile::NamedTempFile::new().unwrap();
    let both = |name: &str, flags: &str| {
        let text = fs::read_to_string(path(name)).unwrap();
        fs::write(&copy, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        let [plain, windows] =
            [&path(name), copy.path()].map(|file| json_of(&mut with_file("plan", "llama", flags, file)));
        assert_eq!(plain, windows);
        plain
    };
    assert_eq!(both("version-1/profile.json", "--hardware")["tiers"][0]["rates"], "calibrated");
    let plan = both("version-1/llama.plan.json", "--hardware laptop-16g --plan");
    assert!(plan["context"] == 128 && tier_of(&plan, "blk.1.ffn_up.weight") == "disk", "{plan}");
    let plan = both("version-1/llama-gpu.plan.json", "--hardware rtx3060-32g --plan");
    assert_eq!(tier_of(&plan, "blk.1.ffn_up.weight"), "gpu");
}

/// That release gave each block an equal share of slots, and this plan 38% of the experts.
#[test]
fn a_plan_of_version_1_with_an_expert_cache_still_opens() {
    let model = large_mixture_config(2);
    let saved = path("version-1/mixture-cache.plan.json");
    let plan = json_of(offload("plan", model.path(), "--hardware rtx3060-32g --plan").arg(saved));
    assert_eq!(["blk.1.attn_q.weight", "blk.1.ffn_up_exps.weight"].map(|name| tier_of(&plan, name)), ["gpu", "cpu"]);
    assert!(plan["context"] == 4096 && plan["streams_experts"] == true, "{plan}");
    assert!((0.38..1.0).contains(&plan["cached_expert_share"].as_f64().unwrap()), "{plan}");
}

#[test]
fn a_damaged_or_newer_profile_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cases = [
        ("/offload_profile", json!(3), "version 3"),
        ("/offload_profile", json!(null), "not an offload profile"),
        ("/devices", json!([]), "first device"),
        ("/devices/0/read_bytes_per_s", json!(0), "out of range"),
        ("/devices/0/budget_bytes", json!("8G"), "8G"),
    ];
    for (pointer, value, part) in cases {
        let mut profile = read_json(&path("version-1/profile.json"));
        *profile.pointer_mut(pointer).unwrap() = value;
        fs::write(&file, profile.to_string()).unwrap();
        assert_refused(&mut with_file("plan", "llama", "--hardware", file.path()), 1, &[part]);
    }
}

#[test]
fn a_saved_plan_is_followed_for_its_model_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let command = |subcommand, model, flags| with_file(subcommand, model, flags, file.path());
    let made =
        json_of(&mut command("plan", "llama", "--gpu off --npu off -c 128 --kv f32 --place *ffn_up*=disk --save"));
    let used = json_of(&mut command("plan", "llama", "--gpu off --npu off --plan"));
    assert!(used["context"] == 128 && used["tensors"] == made["tensors"]);
    let answer = json_of(offload("run", path("llama"), RUN).arg("--plan").arg(file.path()));
    assert_eq!(answer["timing"]["tiers"][1]["tier"], "disk");
    assert_refused(&mut command("plan", "mixtral", "--gpu off --plan"), 1, &["another model"]);
    assert_refused(&mut command("plan", "llama", "--gpu off --quantize w8 --plan"), 1, &["--quantize"]);
    assert_refused(&mut command("bench", "llama", "--gpu off -p 200 --plan"), 1, &["128"]);

    // The tiers in the file count for more than what the planner would choose.
    json_of(&mut command("plan", "llama", "--hardware rtx3060-32g --place *=gpu --save"));
    assert_refused(&mut command("plan", "llama", "--gpu off --plan"), 1, &["needs the gpu tier"]);
    let mut saved = read_json(file.path());
    saved["tensors"]["output_norm.weight"] = "cpu".into();
    fs::write(&file, saved.to_string()).unwrap();
    let edited = json_of(&mut command("plan", "llama", "--hardware rtx3060-32g --plan"));
    assert_eq!(["output_norm.weight", "blk.0.attn_q.weight"].map(|name| tier_of(&edited, name)), ["cpu", "gpu"]);

    fs::write(&file, "my notes").unwrap();
    assert_refused(&mut command("plan", "llama", "--gpu off --save"), 1, &["another kind"]);
    assert_eq!(fs::read(&file).unwrap(), b"my notes");
}

#[test]
#[cfg(unix)]
fn file_names_are_escaped_in_html_and_in_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let (model, page) = (folder.path().join("<em>a&b\u{1b}.json"), folder.path().join("plan.html"));
    fs::copy(path("mixtral/config.json"), &model).unwrap();
    let text = expect_exit(0, offload("plan", model, "--hardware rtx3060-32g --html").arg(&page).output().unwrap()).0;
    assert!(text.starts_with("<em>a&b?.json"), "{text}");
    let page = fs::read_to_string(page).unwrap();
    assert_mentions(&page, &["&lt;em&gt;a&amp;b", "blk.1.ffn_up_exps.weight", "bottleneck"]);
    assert!(["<em>", "<script", "src=", "href="].iter().all(|part| !page.contains(part)));
}

#[test]
fn the_trace_and_the_phases_add_up_to_the_totals() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let answer =
        json_of(offload("run", path("llama"), RUN).args(["--place", "*ffn_up*=disk", "--trace"]).arg(file.path()));
    let (cpu, trace) = (&answer["timing"]["tiers"][0], read_json(file.path()));
    let number = |value: &Value| value.as_f64().unwrap();
    for key in ["busy_s", "wait_s", "predicted_s", "bytes_read"] {
        let sum = number(&cpu["phases"]["prefill"][key]) + number(&cpu["phases"]["decode"][key]);
        assert!((sum - number(&cpu[key])).abs() < 1e-9, "{key}");
    }
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.iter().filter(|event| event["name"] == "thread_name").count(), 2);
    let slices: Vec<_> = events.iter().filter(|event| event["ph"] == "X" && event["tid"] == 1).collect();
    assert_eq!(slices.iter().filter(|slice| slice["cat"] == "answer").count(), 3);
    let busy_us: f64 = slices.iter().map(|slice| number(&slice["dur"])).sum();
    assert!((busy_us / 1e6 - number(&cpu["busy_s"])).abs() < 1e-6);
}

#[test]
fn a_repository_is_planned_from_its_headers_and_a_large_download_shows_its_predicted_speed() {
    let (server, home) = (MockHub::start(&["m-Q2_K.gguf"]), tempfile::tempdir().unwrap());
    for (name, fixture) in [("m-F32.gguf", "llama.gguf"), ("m-Q8_0.gguf", "llama-q8_0.gguf")] {
        server.state().files.insert(name.to_owned(), fs::read(path(fixture)).unwrap());
    }
    // The files end long before their listed size, so only their headers can be had.
    server.state().claimed_size = Some(1 << 30);
    let command = |subcommand, id, flags| {
        let mut command = offload(subcommand, id, flags);
        server.serve(&mut command, home.path());
        command
    };
    let local = json_of(&mut offload("plan", path("llama-q8_0.gguf"), "--hardware laptop-16g"));
    assert_eq!(json_of(&mut command("plan", "org/name:Q8_0", "--hardware laptop-16g")), local);

    let listed = &json_of(&mut command("plan", "org/name", "--hardware laptop-16g"))["quantizations"];
    assert_eq!([0, 1, 2].map(|index| listed[index]["tag"].clone()), ["F32", "Q2_K", "Q8_0"]);
    assert!(listed[2]["predicted"] == local["predicted"] && listed[1]["error"].is_string(), "{listed}");
    let text = expect_exit(0, command("plan", "org/name", "--hardware laptop-16g").output().unwrap()).0;
    assert_mentions(&text, &["Q8_0", "cpu 100%", "1.0 GiB", "no plan"]);

    let stderr = expect_exit(1, command("run", "org/name:Q8_0", RUN).output().unwrap()).1;
    assert!(stderr.starts_with("1.0 GiB to download. Weights on cpu 100%; predicted"), "{stderr}");
}
