//! Tests `offload run` and `offload tokenize` against transformers' answer with the `llama` fixture.

use std::{
    fs::{self, File},
    io,
    path::Path,
    process::Command,
};

use serde_json::{Value, json};

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::{copy, edit_json, path},
    reference_chat::{chat_arguments, chat_text, reference_chat},
};

const GREEDY: &str = "--gpu off --npu off --speculate off --kv f32 --temperature 0";

fn first_ids(count: usize) -> Value {
    reference_chat()["token_ids"].as_array().unwrap()[..count].into()
}

fn ask(model: &Path, flags: &str) -> Command {
    let mut command = offload("run", model, &format!("{GREEDY} {flags}"));
    command.args(chat_arguments());
    command
}

#[test]
fn safetensors_and_gguf_answer_as_transformers_does() {
    for model in ["llama", "llama.gguf"] {
        let answer = json_of(&mut ask(&path(model), "-n 24"));
        for key in ["prompt_token_ids", "token_ids", "text"] {
            assert_eq!(answer[key], reference_chat()[key], "{key} of {model}");
        }
        assert_eq!(answer["finish_reason"], "length");
        let (timing, cpu) = (&answer["timing"], &answer["timing"]["tiers"][0]);
        let figures =
            ["load_s", "first_token_s", "prefill_tokens_per_s", "decode_tokens_per_s"].map(|key| &timing[key]);
        for figure in figures.into_iter().chain(["busy_s", "predicted_s", "bytes_read"].map(|key| &cpu[key])) {
            assert!(figure.as_f64().unwrap() > 0.0, "{timing}");
        }
        assert!(cpu["tier"] == "cpu" && cpu["wait_s"].is_number());
    }
}

#[test]
fn the_answer_streams_to_stdout_and_one_line_of_timings_to_stderr() {
    let (stdout, stderr) = expect_exit(0, ask(&path("llama"), "-n 24").output().unwrap());
    assert_eq!(stdout, chat_text("text") + "\n");
    assert_eq!(stderr.lines().count(), 1);
    assert_mentions(&stderr, &["prompt 47", "answer 24", "cpu"]);
    assert_mentions(
        &expect_exit(0, ask(&path("llama"), "-n 2 --report").output().unwrap()).1,
        &["predicted", "loaded"],
    );
}

#[test]
fn any_end_token_of_the_generation_config_stops() {
    let folder = copy("llama");
    let ends = json!({ "eos_token_id": [0, reference_chat()["token_ids"][4]] });
    edit_json(&folder.path().join("generation_config.json"), &ends);
    let answer = json_of(&mut ask(folder.path(), "-n 24"));
    assert_eq!((&answer["token_ids"], &answer["finish_reason"]), (&first_ids(5), &json!("stop")));
    assert_eq!(json_of(&mut ask(folder.path(), "-n 24 --ignore-eos"))["token_ids"], first_ids(24));
    // They are the model's, whichever tokenizer is used.
    assert_eq!(json_of(ask(folder.path(), "-n 24").arg("--tokenizer").arg(path("llama")))["token_ids"], first_ids(5));
}

#[test]
fn a_stop_string_may_span_tokens() {
    let answer = json_of(&mut ask(&path("llama"), "-n 24 --stop never --stop atemi"));
    assert_eq!(answer["text"], chat_text("text").split_once("atemi").unwrap().0);
    assert_eq!(answer["finish_reason"], "stop");
}

#[test]
fn generation_ends_where_the_context_does() {
    let answer = json_of(&mut ask(&path("llama"), "-n 1000000000000 -c 50"));
    assert_eq!((&answer["token_ids"], &answer["finish_reason"]), (&first_ids(3), &json!("length")));
    assert_eq!(json_of(&mut ask(&path("llama"), "-n 0"))["token_ids"], json!([]));
}

#[test]
fn a_seed_repeats_an_answer() {
    let sample = |seed| {
        json_of(&mut offload("run", path("llama"), &format!("Hi --gpu off -n 12 --temperature 1 --seed {seed}")))
    };
    assert_eq!(sample(1)["token_ids"], sample(1)["token_ids"]);
    assert_ne!(sample(1)["token_ids"], sample(2)["token_ids"]);
}

#[test]
fn a_prompt_reads_the_same_from_an_argument_a_file_and_a_pipe() {
    let file = tempfile::NamedTempFile::with_prefix("a prompt ").unwrap();
    fs::write(&file, "\u{feff}one\r\ntwo\r\n").unwrap();
    let run = || offload("run", path("llama"), "--gpu off -n 1");
    let expected = &json_of(run().arg("one\ntwo"))["prompt_token_ids"];
    assert_eq!(&json_of(run().arg("-f").arg(file.path()))["prompt_token_ids"], expected);
    assert_eq!(&json_of(run().stdin(File::open(&file).unwrap()))["prompt_token_ids"], expected);

    fs::write(&file, b"\xff\xfeo\0n\0e\0").unwrap();
    assert_refused(run().arg("-f").arg(file.path()), 1, &["a prompt ", "not UTF-8"]);
}

#[test]
fn a_pipe_a_file_and_a_question_are_all_read_in_that_order() {
    let [piped, named] = ["one\r\n", "two\n"].map(|text| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        file
    });
    let (pipe, file) = (|| File::open(&piped).unwrap(), named.path().to_str().unwrap());
    let ids = |command: &mut Command| json_of(command)["prompt_token_ids"].clone();
    let run = || offload("run", path("llama"), "--gpu off -n 1");
    let of = |text: &str| ids(run().arg(text));
    assert_eq!(ids(run().arg("Why?").stdin(pipe())), of("one\n\nWhy?"));
    assert_eq!(ids(run().args(["Why?", "-f", file])), of("two\n\nWhy?"));
    assert_eq!(ids(run().args(["Why?", "-f", file]).stdin(pipe())), of("one\n\ntwo\n\nWhy?"));
    assert_eq!(ids(run().args(["Why?", "-f", "-"]).stdin(pipe())), of("one\n\nWhy?"));
    assert_eq!(ids(run().args(["--raw", "Why?"]).stdin(pipe())), ids(run().args(["--raw", "one\nWhy?"])));
    let mut tokenize = offload("tokenize", path("llama"), "Why?");
    assert_eq!(json_of(tokenize.stdin(pipe()))["token_ids"], of("one\n\nWhy?"));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    assert_eq!(expect_exit(0, ask(&path("llama"), "").stdout(writer).output().unwrap()).1, "");
}

#[test]
fn failures_exit_with_1_and_usage_errors_with_2() {
    let model = path("llama");
    assert_refused(offload("run", &model, "").arg(" \n"), 1, &["the prompt is empty"]);
    assert_refused(offload("run", &model, "--gpu off --raw").arg(""), 1, &["the prompt is empty"]);
    assert_refused(&mut ask(&model, "-c 40"), 1, &["47 tokens", "holds 40"]);
    assert_refused(&mut ask(&model, "-c 99999999999"), 1, &["99999999999", "out of range"]);
    assert_refused(&mut ask(&model, "--ram 100KiB"), 1, &["budget is 100.0 KiB"]);
    assert_refused(&mut ask(&model.join("config.json"), ""), 1, &["no weights"]);
    assert_refused(&mut ask(Path::new("models/absent.gguf"), ""), 1, &["absent.gguf", "no such file"]);
    assert_refused(&mut ask(Path::new("nobody/nothing"), ""), 1, &["not a local path", "HF_HUB_OFFLINE"]);
    for flags in ["--top-p 2", "--ram lots", "-t 0", "-t 5000", "-c 0", "--place everything", "--stop=", "--unknown"] {
        assert_refused(&mut ask(&model, flags), 2, &["error"]);
    }
}

#[test]
fn tokenize_gives_the_ids_of_transformers() {
    for model in ["llama", "llama.gguf"] {
        let tokenize =
            |flags: &[&str]| json_of(offload("tokenize", path(model), "").arg(chat_text("question")).args(flags));
        assert_eq!(tokenize(&["--raw"])["token_ids"], reference_chat()["question_token_ids"]);
        assert_eq!(tokenize(&["--system", &chat_text("system")])["token_ids"], reference_chat()["prompt_token_ids"]);
    }
}

#[test]
fn another_template_or_none_may_be_used() {
    let folder = copy("llama");
    let template = folder.path().join("mine.jinja");
    fs::write(&template, "{{ messages[0].content }}").unwrap();
    let run = |flags| offload("run", folder.path(), &format!("--gpu off -n 1 {flags}"));
    let answer = json_of(run("--chat-template").arg(&template).arg(chat_text("question")));
    assert_eq!(answer["prompt_token_ids"], reference_chat()["question_token_ids"]);

    fs::remove_file(folder.path().join("chat_template.jinja")).unwrap();
    assert_mentions(&expect_exit(0, run("Hi").output().unwrap()).1, &["no chat template"]);
    assert_refused(&mut run("Hi --system Brief"), 1, &["no chat template", "--raw"]);
}

#[test]
#[ignore = "downloads a model of 270 MB"]
fn smollm2_answers_as_transformers_does() {
    let mut command = offload("run", "HuggingFaceTB/SmolLM2-135M-Instruct", GREEDY);
    let answer = json_of(command.env_remove("HF_HUB_OFFLINE").args(["What is the capital of France?", "-n", "32"]));
    // From transformers 5.27 in float32, with `do_sample=False`.
    assert_eq!(answer["token_ids"], json!([504, 3575, 282, 4649, 314, 7042, 30, 2]));
    assert_eq!(answer["text"], "The capital of France is Paris.");
}
