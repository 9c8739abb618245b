//! The flags for images, how a vision tower is found, and the notes for flags that have no effect.

use std::{fs, path::Path, process::Command};

use serde_json::Value;

use super::{PICTURES, path};
use crate::{
    server::served::TestServer,
    support::{
        command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
        fixtures,
        hub_server::MockHub,
    },
};

const FLAGS: &str = "Describe. --gpu off --kv f32 -n 8 --ignore-eos --temperature 0";

/// The GGUF twins have no tokenizer, so they borrow the folder's.
fn run(model: &Path, flags: &str) -> Command {
    let mut command = offload("run", model, &format!("{FLAGS} {flags}"));
    command.arg("--tokenizer").arg(path("smolvlm")).arg("--chat-template").arg(path("smolvlm/chat_template.jinja"));
    for picture in PICTURES {
        command.arg("--image").arg(path(picture));
    }
    command
}

fn tokens(mut command: Command) -> Value {
    json_of(&mut command)["token_ids"].take()
}

#[test]
fn a_tower_is_found_beside_its_own_model_only() {
    let (folder, expected) = (tempfile::tempdir().unwrap(), tokens(run(&path("smolvlm"), "")));
    let put = |fixture: &str, name: &str| {
        let copy = folder.path().join(name);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(path(fixture), &copy).map(|_| copy).unwrap()
    };
    for (model, tower) in [
        ("a/Eye-256M-Q8_0.gguf", "a/mmproj-Eye-256M-f16.gguf"),
        ("b/Eye-256M-UD-Q4_K_XL.gguf", "b/mmproj-BF16.gguf"),
        ("c/Eye-256M.Q4_K_M.gguf", "c/Eye-256M.mmproj-Q8_0.gguf"),
        ("d/IQ2_M/Eye-256M-IQ2_M.gguf", "d/mmproj-model-f16.gguf"),
    ] {
        put("mmproj-smolvlm-F32.gguf", tower);
        assert_eq!(tokens(run(&put("smolvlm-F32.gguf", model), "")), expected, "{model}");
    }
    for stranger in ["a/Eye-500M-Q8_0.gguf", "b/Other-Q8_0.gguf"] {
        let model = put("smolvlm-F32.gguf", stranger);
        assert_refused(&mut run(&model, ""), 1, &["reads only text", "--mmproj"]);
        for tower in ["mmproj-smolvlm-F32.gguf", "smolvlm"] {
            assert_eq!(json_of(run(&model, "").arg("--mmproj").arg(path(tower)))["token_ids"], expected);
        }
    }
}

#[test]
fn a_tower_is_downloaded_only_for_images_and_only_once() {
    let (hub, home) = (MockHub::start(&["mmproj-F32.gguf"]), tempfile::tempdir().unwrap());
    for (name, fixture) in [("Eye-Q4_K_M.gguf", "smolvlm-F32.gguf"), ("mmproj-F16.gguf", "mmproj-smolvlm-F32.gguf")] {
        hub.state().files.insert(name.into(), fs::read(path(fixture)).unwrap());
    }
    let asks_for_tower = |mut command: Command| {
        hub.state().requests.clear();
        json_of(hub.serve(&mut command, home.path()));
        hub.state().requests.iter().any(|request| request.path.contains("mmproj"))
    };
    let mut text_only = offload("run", "org/name", &format!("{FLAGS} --tokenizer"));
    text_only.arg(path("smolvlm"));
    assert!(!asks_for_tower(text_only));
    assert_eq!([(); 2].map(|()| asks_for_tower(run("org/name".as_ref(), ""))), [true, false]);
}

#[test]
fn wrong_towers_and_wrong_calls_are_refused() {
    let gguf = path("smolvlm-F32.gguf");
    let with_tower = |tower: &Path| {
        let mut command = run(&gguf, "");
        command.arg("--mmproj").arg(tower);
        command
    };
    assert_refused(&mut with_tower(&path("mmproj-qwen3_vl-F32.gguf")), 1, &["does not go with a `llama` model"]);
    assert_refused(&mut with_tower(&gguf), 1, &["has no vision tower"]);
    assert_refused(&mut run(&fixtures::path("gemma3-vision"), ""), 1, &["the vision tower `gemma3`"]);
    assert_refused(&mut run(&gguf, "--vision off"), 2, &["--image needs"]);
    assert_refused(&mut run(&gguf, "--raw"), 2, &["--image"]);
    assert_refused(run(&gguf, "").arg("--image").arg(&gguf), 1, &["smolvlm-F32.gguf: this is not a PNG"]);
}

#[test]
fn a_plan_and_a_report_show_the_tower() {
    let plan = json_of(&mut offload("plan", path("qwen3_vl"), "--gpu off --ram 1G"));
    let (text, tower) = (&plan["tiers"][0], &plan["tower"]["tiers"][0]);
    assert_eq!(plan["tower"]["most_tokens"], 40);
    assert!(text["budget_bytes"].as_u64().unwrap() + tower["used_bytes"].as_u64().unwrap() <= 1_000_000_000);
    let without = json_of(&mut offload("plan", path("qwen3_vl"), "--gpu off --ram 1G --vision off"));
    assert_eq!((&without["tower"], &without["tiers"][0]["budget_bytes"]), (&Value::Null, &1_000_000_000.into()));
    let (_, report) = expect_exit(0, run(&path("smolvlm"), "--report").output().unwrap());
    assert_mentions(&report, &["the vision tower:", "; images "]);
}

#[test]
fn a_flag_for_images_is_named_where_no_image_can_come() {
    let notes = |mut command: Command| expect_exit(0, command.output().unwrap()).1;
    let text_only = |flags: &str| offload("run", path("smolvlm"), &format!("{FLAGS} {flags}"));
    assert!(!notes(text_only("--vision off")).contains("no effect"));
    assert_mentions(
        &notes(text_only("--mmproj tower.gguf --vision on --image-max-tokens 64")),
        &["no --image, so --mmproj has no effect", "--vision on has no effect", "--image-max-tokens has no effect"],
    );
    assert_refused(&mut text_only("--mmproj tower.gguf --vision off"), 2, &["--mmproj has no use"]);

    let unused = "without a vision tower, so --image-max-tokens has no effect";
    for (model, flags) in [(path("smolvlm"), "--vision off"), (fixtures::path("llama"), "")] {
        let plan = offload("plan", model, &format!("--gpu off --image-max-tokens 64 {flags}"));
        assert_mentions(&notes(plan), &[unused]);
    }
    assert_mentions(&TestServer::new("--image-max-tokens 64").log(), &[unused]);
    assert!(!notes(run(&path("smolvlm"), "--image-max-tokens 64")).contains("no effect"));
}

#[test]
fn a_flag_for_text_is_named_where_it_is_not_read() {
    let (model, folder) = (fixtures::path("llama").canonicalize().unwrap(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("ids"), "[5, 6, 7]").unwrap();
    for (subcommand, flags, unused) in [
        ("run", "Hi -n 1 --gpu off", &[][..]),
        ("run", "Hi -n 1 --gpu off --raw", &["--chat-template"]),
        ("tokenize", "Hi", &[]),
        ("tokenize", "Hi --raw", &["--chat-template"]),
        ("eval", "--gpu off --file ids", &["--chat-template"]),
        ("eval", "--gpu off --tokens ids", &["--tokenizer", "--chat-template"]),
        ("plan", "--gpu off", &["--tokenizer", "--chat-template"]),
        ("bench", "--gpu off -p 2 -n 0 --rows 2", &["--tokenizer", "--chat-template", "--rows"]),
    ] {
        let mut command = offload(subcommand, &model, flags);
        command.arg("--tokenizer").arg(&model).arg("--chat-template").arg(model.join("chat_template.jinja"));
        let (_, notes) = expect_exit(0, command.current_dir(&folder).output().unwrap());
        let named = notes.lines().filter_map(|line| line.strip_suffix(" has no effect")?.rsplit(' ').next());
        assert_eq!(Vec::from_iter(named), unused, "{subcommand} {flags}");
    }
}
