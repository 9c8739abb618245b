//! Tests `offload eval` and `offload bench`.

use std::{fs, process::Command};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    command::{assert_mentions, assert_refused, json_of, offload},
    fixtures::{EXACT, Fixture, ReferenceLogits, path},
};

/// An `eval` of `tokens` that saves `logits.npy` in `folder`.
fn eval(folder: &TempDir, model: &str, tokens: &str, flags: &str) -> Command {
    let file = folder.path().join("tokens.json");
    fs::write(&file, tokens).unwrap();
    let mut command = offload("eval", path(model), &format!("--gpu off --kv f32 {flags}"));
    command.arg("--tokens").arg(file).arg("--logits").arg(folder.path().join("logits.npy"));
    command
}

fn perplexity(reference: &ReferenceLogits) -> f64 {
    let rows = reference.logits.chunks(reference.logits.len() / reference.tokens.len());
    let surprises = rows.zip(&reference.tokens[1..]).map(|(row, &next)| {
        row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(row[next as usize])
    });
    (surprises.sum::<f64>() / (reference.tokens.len() - 1) as f64).exp()
}

#[test]
fn eval_gives_the_logits_and_perplexity_of_transformers() {
    let (folder, reference) = (TempDir::new().unwrap(), Fixture::named("granitemoe").reference());
    let tokens = format!("\u{feff}{}\r\n", json!(reference.tokens));
    for flags in ["", "--batch 1", "--batch 7"] {
        let result = json_of(&mut eval(&folder, "granitemoe.gguf", &tokens, flags));
        assert!((result["perplexity"].as_f64().unwrap() / perplexity(&reference) - 1.0).abs() < 1e-4);

        let npy = fs::read(folder.path().join("logits.npy")).unwrap();
        let (header, values) = npy.split_at(10 + usize::from(u16::from_le_bytes([npy[8], npy[9]])));
        assert!(header.starts_with(b"\x93NUMPY\x01\x00") && header.ends_with(b"\n") && header.len() % 64 == 0);
        assert_mentions(&String::from_utf8_lossy(header), &["'<f4'", "'fortran_order': False", "(80, 101)"]);
        assert!(reference.distance(&bytemuck::pod_collect_to_vec(values)) <= EXACT);
    }
}

#[test]
fn each_window_starts_from_an_empty_context() {
    let (folder, reference) = (TempDir::new().unwrap(), Fixture::named("qwen3").reference());
    let tokens = json!(reference.tokens.repeat(4)).to_string();
    assert_refused(&mut eval(&folder, "qwen3", &tokens, ""), 1, &["320 tokens", "context of 256", "--window"]);
    let result = json_of(&mut eval(&folder, "qwen3", &tokens, "--window 80"));
    assert!((result["perplexity"].as_f64().unwrap() / perplexity(&reference) - 1.0).abs() < 1e-4);
    assert_eq!(result["scored_tokens"], 4 * 79);
}

#[test]
fn eval_scores_a_text_as_it_does_its_tokens() {
    let (folder, model) = (TempDir::new().unwrap(), path("llama"));
    let text = folder.path().join("text");
    fs::write(&text, "The sky is blue.").unwrap();
    let tokens = json_of(offload("tokenize", &model, "--raw -f").arg(&text))["token_ids"].to_string();
    let of_text = json_of(offload("eval", &model, "--gpu off --kv f32 -f").arg(&text));
    assert_eq!(of_text, json_of(&mut eval(&folder, "llama", &tokens, "")));
}

#[test]
fn bad_tokens_leave_earlier_logits_alone() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("logits.npy"), b"\x93NUMPY earlier").unwrap();
    for (tokens, cause) in
        [("[]", "no tokens"), ("[1, 101]", "token 101"), ("[1, -1]", "-1"), ("[[1]]", "one JSON array")]
    {
        assert_refused(&mut eval(&folder, "qwen3", tokens, ""), 1, &[cause]);
    }
    assert_eq!(fs::read(folder.path().join("logits.npy")).unwrap(), b"\x93NUMPY earlier");
}

#[test]
fn logits_never_replace_another_kind_of_file() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("logits.npy"), "GGUF").unwrap();
    assert_refused(&mut eval(&folder, "qwen3", "[1, 2]", ""), 1, &["logits.npy", "another kind"]);
    assert_eq!(fs::read(folder.path().join("logits.npy")).unwrap(), b"GGUF");
}

#[test]
fn bench_runs_either_test_or_both_without_a_tokenizer() {
    let bench = |flags: &str| offload("bench", path("granitemoe.gguf"), &format!("--gpu off -r 2 {flags}"));
    for (flags, ran) in [("-p 70 -n 3 -d 65", [true, true]), ("-p 0 -n 3", [false, true]), ("-p 9 -n 0", [true, false])]
    {
        let speeds = json_of(&mut bench(flags));
        assert_eq!(["prefill_tokens_per_s", "decode_tokens_per_s"].map(|key| speeds[key].as_f64().unwrap() > 0.0), ran);
    }
    assert_refused(&mut bench("-p 0 -n 0"), 2, &["nothing to measure"]);
    assert_refused(&mut bench("-p 70 -d 65 -c 100"), 1, &["135 tokens", "context of 100"]);
}

#[test]
fn bench_generates_at_the_depth_and_in_the_steps_asked_for() {
    let bytes_read = |flags: &str| {
        let result = json_of(&mut offload("bench", path("granite"), &format!("--gpu off -p 0 -n 40 -r 1 {flags}")));
        result["decode_tiers"][0]["bytes_read"].as_u64().unwrap()
    };
    assert!(bytes_read("-d 200") > bytes_read("-d 0"));
    // A step reads the weights once, whatever its rows.
    assert!(bytes_read("--rows 20") < bytes_read("--rows 1") / 2);
}
