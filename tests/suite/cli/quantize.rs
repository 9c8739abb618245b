//! Tests `offload quantize` and `--quantize`.

use std::{
    fs,
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use offload::quantize::Quantization;
use tempfile::TempDir;

use crate::support::{
    command::{assert_mentions, assert_refused, expect_exit, json_of, offload},
    fixtures::{copy, path},
    hub_server::MockHub,
};

pub fn quantize(model: impl AsRef<Path>, out: &Path, quantization: &str) -> Command {
    let mut command = offload("quantize", model.as_ref(), &format!("--type {quantization}"));
    command.arg(out);
    command
}

#[test]
fn a_saved_file_answers_as_the_model_converted_at_load_does() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("llama.offload");
    assert_eq!(json_of(&mut quantize(path("llama"), &out, "W4"))["bytes"], fs::metadata(&out).unwrap().len());
    let answer = |model: &Path, flags: &str| {
        json_of(&mut offload("run", model, &format!("Hello -n 8 --temperature 0 --gpu off {flags}")))["token_ids"]
            .take()
    };
    assert_eq!(answer(&out, ""), answer(&path("llama"), "--quantize w4"));
}

#[test]
fn a_config_alone_is_planned_in_the_quantized_formats() {
    let mut command = offload("plan", path("qwen3_moe/config.json"), "--gpu off --quantize unary:3 --tensors");
    let (stdout, stderr) = expect_exit(0, command.output().unwrap());
    assert_mentions(&stdout, &["W4Plain"]);
    assert_mentions(&stderr, &["note:", "wider format"]);
}

#[test]
fn a_refusal_leaves_every_file_as_it_was() {
    let folder = copy("llama");
    let (model, out) = (folder.path(), folder.path().join("out"));
    for wrong in ["w5", "unary", "unary:0", "unary:128"] {
        assert_refused(&mut quantize(model, &out, wrong), 2, &[wrong, "unary:PLANES"]);
    }
    assert_refused(&mut quantize(model, &model.join("tokenizer.json"), "w4"), 1, &["another kind"]);
    assert_refused(&mut quantize(model, &model.join("m.gguf"), "q4_0"), 2, &["m.offload"]);
    assert_refused(&mut quantize(model, &model.join("no/such"), "w4"), 1, &["no/such"]);
    assert_refused(&mut quantize(model.join("config.json"), &out, "w4"), 1, &["no weights"]);
    json_of(&mut quantize(model, &out, "w8"));
    let (before, count) = (fs::read(&out).unwrap(), fs::read_dir(model).unwrap().count());
    assert_refused(&mut quantize(&out, &out, "w4"), 1, &["the model itself"]);
    let [draft, target] = ["copy.incomplete", "copy"].map(|name| model.join(name));
    fs::copy(&out, &draft).unwrap();
    assert_refused(&mut quantize(&draft, &target, "w4"), 1, &["the model itself"]);
    assert_eq!(fs::read(&draft).unwrap(), before);
    fs::remove_file(draft).unwrap();
    #[cfg(unix)]
    assert_refused(&mut quantize(model, "/dev/null".as_ref(), "w4"), 1, &["pipe or a device"]);

    let mut weights = fs::read(model.join("model.safetensors")).unwrap();
    let middle = weights.len() / 2;
    weights[middle..][..1024].fill(0xFF);
    fs::write(model.join("model.safetensors"), weights).unwrap();
    assert_refused(&mut quantize(model, &out, "w4"), 1, &["tensor `blk.", "not a number"]);
    assert!(fs::read(&out).unwrap() == before && fs::read_dir(model).unwrap().count() == count);
}

/// How many files under `folder` have one of these contents.
fn count_copies(folder: &Path, contents: &[Vec<u8>]) -> usize {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .map(|path| {
            fs::read(&path).map_or_else(|_| count_copies(&path, contents), |bytes| contents.contains(&bytes).into())
        })
        .sum()
}

#[test]
fn a_hub_model_is_converted_one_shard_at_a_time() {
    let parts = ["mixtral-00001-of-00002.gguf", "mixtral-00002-of-00002.gguf"].map(path).to_vec();
    let folder: Vec<_> = fs::read_dir(path("mixtral")).unwrap().map(|entry| entry.unwrap().path()).collect();
    for (model, files) in [(path("mixtral"), folder), (parts[0].clone(), parts)] {
        let (server, home) = (MockHub::start(&[]), TempDir::new().unwrap());
        let named =
            files.iter().map(|file| (file.file_name().unwrap().to_str().unwrap().to_owned(), fs::read(file).unwrap()));
        server.state().files.extend(named);
        let shards: Vec<Vec<u8>> =
            server.state().files.values().filter(|bytes| bytes.len() > 10_000).cloned().collect();
        let [expected, out] = ["expected", "out"].map(|name| home.path().join(name));
        offload::quantize::save(&model, &expected, Quantization::W4, &mut |_| ()).unwrap();
        let from_hub = || {
            let mut command = quantize("org/name", &out, "w4");
            server.serve(&mut command, home.path());
            command
        };

        let (most, cache, whole) = (Arc::new(AtomicUsize::new(0)), home.path().to_owned(), shards.clone());
        let seen = Arc::clone(&most);
        server.state().watch = Some(Box::new(move || _ = seen.fetch_max(count_copies(&cache, &whole), Relaxed)));
        server.state().corrupts = true;
        assert_refused(&mut from_hub(), 1, &["-00001-of-"]);
        server.state().corrupts = false;
        json_of(&mut from_hub());
        assert!(fs::read(&out).unwrap() == fs::read(&expected).unwrap());
        assert_eq!(count_copies(home.path(), &shards), 0);
        // No shard was there when another was asked for. GGUF parts this small are fetched whole as their headers.
        assert!(most.load(Relaxed) == 0 || !model.is_dir());
    }
}
