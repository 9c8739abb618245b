//! Tests `--draft` for speculative decoding, and what `plan` reports about a draft model or an MTP head.

use std::{fs, path::Path, process::Command};

use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::{copy, path},
    hub_server::MockHub,
    json::{config_file, read_json},
};

const RUN: &str = "Hi -n 17 --ignore-eos --temperature 0 --gpu off --npu off";

/// For the fixtures that have a head, since they have no tokenizer.
fn run_with_tokenizer(model: &Path) -> Command {
    let mut command = offload("run", model, RUN);
    command.arg("--tokenizer").arg(fs::canonicalize(path("llama")).unwrap());
    command
}

/// A Llama of 8 billion parameters, or one with fewer layers and heads.
fn llama(layers: usize, heads: usize, vocabulary: usize) -> NamedTempFile {
    let config = json!({
        "model_type": "llama", "vocab_size": vocabulary, "max_position_embeddings": 4096, "num_hidden_layers": layers,
        "hidden_size": 128 * heads, "intermediate_size": 448 * heads, "num_attention_heads": heads, "num_key_value_heads": 8,
    });
    config_file(&config)
}

#[test]
fn a_gguf_copy_of_the_model_drafts_every_token_correctly() {
    let plain = json_of(&mut offload("run", path("llama"), RUN));
    let drafted =
        json_of(offload("run", path("llama"), RUN).args(["--speculate", "3", "--draft"]).arg(path("llama.gguf")));
    assert_eq!(drafted["token_ids"], plain["token_ids"]);
    assert_eq!([&drafted["timing"]["drafted_tokens"], &drafted["timing"]["accepted_tokens"]], [12, 12]);
}

#[test]
fn a_draft_model_with_another_vocabulary_or_no_weights_is_refused() {
    let (model, other) = (llama(32, 32, 128_256), llama(4, 8, 32_000));
    let mut plan = offload("plan", model.path(), "--hardware epyc-512g --draft");
    assert_refused(plan.arg(other.path()), 1, &["vocabulary", "32000", "128256"]);

    let (shuffled, tokenizer) = (copy("llama"), "tokenizer.json");
    let mut fields = read_json(&shuffled.path().join(tokenizer));
    let (added, vocabulary) =
        (fields["added_tokens"].as_array().unwrap().len(), fields["model"]["vocab"].as_object_mut().unwrap());
    let mut ids: Vec<_> = vocabulary.values_mut().filter(|id| id.as_u64().unwrap() >= added as u64).collect();
    ids.chunks_exact_mut(2).for_each(|pair| (*pair[0], *pair[1]) = (pair[1].clone(), pair[0].clone()));
    fs::write(shuffled.path().join(tokenizer), fields.to_string()).unwrap();
    let run = |draft| {
        let mut command = offload("run", path("llama"), RUN);
        command.arg("--draft").arg(draft);
        command
    };
    assert_refused(&mut run(shuffled.path().to_owned()), 1, &["vocabulary", "other text"]);
    assert_refused(&mut run(path("llama/config.json")), 1, &["config.json", "no weights"]);
}

#[test]
fn plan_includes_a_drafter_only_if_it_is_faster_and_states_the_assumed_acceptance() {
    let (model, small, large) = (llama(32, 32, 128_256), llama(4, 8, 128_256), llama(28, 32, 128_256));
    let plan = |flags: &str, draft: &NamedTempFile| {
        let mut command = offload("plan", model.path(), &format!("--hardware epyc-512g {flags} --draft"));
        command.arg(draft.path());
        command
    };
    let (paying, without) = (json_of(&mut plan("", &small)), json_of(&mut plan("--speculate off", &small)));
    let (drafter, used) = (&paying["drafter"], |plan: &serde_json::Value| plan["tiers"][0]["used_bytes"].as_u64());
    assert_eq!((&drafter["kind"], &drafter["assumed_acceptance"]), (&json!("draft model"), &json!(0.7)));
    assert!(drafter["decode_tokens_per_s"].as_f64() > without["predicted"]["decode_tokens_per_s"].as_f64());
    assert!(used(&paying) > used(&without) && without["drafter"].is_null());
    assert_eq!(paying["parameters"], without["parameters"]);
    let (text, _) = expect_exit(0, plan("", &small).output().unwrap());
    assert_mentions(&text, &["the draft model is layers 32 to 35", "if 70% of its guesses are right"]);

    let (_, notes) = expect_exit(0, plan("", &large).output().unwrap());
    assert_mentions(&notes, &["leaves out the draft model", "--speculate 2"]);
    assert!(json_of(&mut plan("--speculate 2", &large))["drafter"].is_object());
}

#[test]
fn a_saved_plan_keeps_its_drafter_or_its_lack_of_one() {
    let (folder, model) = (tempfile::tempdir().unwrap(), path("qwen3_5_moe-mtp.gguf"));
    for (flags, has_drafter) in [("--speculate 2", true), ("--speculate off", false)] {
        let saved = folder.path().join("plan.json");
        json_of(offload("plan", &model, &format!("--gpu off --npu off {flags} --save")).arg(&saved));
        let restored = json_of(offload("plan", &model, "--gpu off --npu off --plan").arg(&saved));
        assert_eq!(restored["drafter"].is_object(), has_drafter);
        let (_, notes) = expect_exit(0, run_with_tokenizer(&model).arg("--plan").arg(&saved).output().unwrap());
        assert_eq!(notes.contains("save the plan again"), !has_drafter, "{notes}");
    }
}

#[test]
fn an_mtp_head_is_downloaded_by_its_file_name() {
    let (server, home, pair) = (MockHub::start(&[]), tempfile::tempdir().unwrap(), copy("qwen3_5_moe-mtp-apart"));
    let head = pair.path().join("mtp-model.gguf");
    server.state().files.insert("mtp-model.gguf".into(), fs::read(&head).unwrap());
    fs::remove_file(head).unwrap();
    let mut run = run_with_tokenizer(&pair.path().join("model.gguf"));
    let answer =
        json_of(server.serve(run.args(["--speculate", "1", "--draft", "org/name:mtp-model.gguf"]), home.path()));
    assert!(answer["timing"]["drafted_tokens"].as_u64().unwrap() >= 8);
}

#[test]
fn an_unused_drafter_gets_a_note() {
    let mut run = offload("run", path("llama"), RUN);
    let (_, notes) = expect_exit(0, run.args(["--speculate", "off", "--draft"]).arg(path("llama")).output().unwrap());
    assert_mentions(&notes, &["--draft has no effect"]);

    let folder = tempfile::tempdir().unwrap();
    let mut quantize = offload("quantize", path("qwen3_5_moe-mtp-apart/model.gguf"), "--type w8");
    let (_, notes) = expect_exit(0, quantize.arg(folder.path().join("model.offload")).output().unwrap());
    assert_mentions(&notes, &["mtp-model.gguf is not included", "--draft"]);
}
