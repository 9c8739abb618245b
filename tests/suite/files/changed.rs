//! Tests that a model file which changes while in use gives an error that names it, and never logits.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::SystemTime,
};

use offload::{
    Machine, Model, Phase, PlanOptions,
    engine::{Engine, EngineError, Input, Logits},
    quantize::{Quantization, Step, save},
};
use tempfile::TempDir;

use crate::support::{
    checkpoints::network_at,
    command::assert_mentions,
    fixtures::{self, Fixture},
};

const SHARD: &str = "model-00002-of-00003.safetensors";

/// A copy of a fixture and the path of one of its files, which is old, so that a write shows on any clock.
fn aged_copy(fixture: &str, name: &str) -> (TempDir, PathBuf) {
    let folder = fixtures::copy(fixture);
    let file = folder.path().join(name);
    writable(&file).set_modified(SystemTime::UNIX_EPOCH).unwrap();
    (folder, file)
}

fn writable(file: &Path) -> File {
    File::options().write(true).open(file).unwrap()
}

fn load(model: &Model) -> Result<Engine, offload::Error> {
    model.load(&Machine::detect(&fixtures::cpu()).unwrap(), &PlanOptions::default())
}

fn failed_step(engine: &mut Engine) -> EngineError {
    let input = Input { sequence: engine.create_sequence(), tokens: &[2], phase: Phase::Decode, logits: Logits::Last };
    engine.step(&[input], |_| panic!("there are no logits")).unwrap_err()
}

/// As `cp` does, with a file of the same size.
fn write_over(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
}

fn cut_short(file: &Path) {
    writable(file).set_len(100).unwrap();
}

/// Only the failed read tells that anything happened, as when a disk is pulled out.
fn lose_for_a_moment(file: &Path, model: &Model) {
    let whole = fs::read(file).unwrap();
    cut_short(file);
    let tensors = model.checkpoint().tensors.as_ref().unwrap();
    assert_eq!(tensors["token_embd.weight"].start.file.bytes().last(), Some(&0));
    fs::write(file, whole).unwrap();
    writable(file).set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

#[test]
fn an_overwritten_or_truncated_file_fails_every_later_step() {
    for (fixture, name) in [("llama.gguf", "llama.gguf"), ("mixtral", SHARD)] {
        for (change, what) in [(write_over as fn(&Path), "written over"), (cut_short, "cut short")] {
            let (folder, file) = aged_copy(fixture, name);
            let mut engine = load(&Model::open(folder.path()).unwrap()).unwrap();
            change(&file);
            let error = failed_step(&mut engine);
            assert_mentions(&error.to_string(), &[name, what]);
            assert_eq!(failed_step(&mut engine), error);
        }
    }
}

#[test]
fn a_failed_read_is_not_forgotten() {
    let (_folder, file) = aged_copy("llama.gguf", "llama.gguf");
    let model = Model::open(&file).unwrap();
    let mut engine = load(&model).unwrap();
    lose_for_a_moment(&file, &model);
    assert_mentions(&failed_step(&mut engine).to_string(), &["llama.gguf", "unreadable"]);
}

#[test]
fn a_file_replaced_by_a_rename_goes_on_working() {
    let (folder, file) = aged_copy("llama.gguf", "llama.gguf");
    let network = network_at(&file);
    let mut engine = fixtures::load(&network, &fixtures::cpu(), &fixtures::limits());
    let other = folder.path().join("other");
    fs::copy(fixtures::path("qwen3.gguf"), &other).unwrap();
    fs::rename(&other, &file).unwrap();
    Fixture::named("llama.gguf").check_engine(&mut engine);
}

#[test]
fn the_disk_tier_does_not_read_another_file_of_the_same_name() {
    let (folder, file) = aged_copy("qwen3_moe.gguf", "qwen3_moe.gguf");
    let (model, other) = (Model::open(&file).unwrap(), folder.path().join("other"));
    fs::copy(&file, &other).unwrap();
    write_over(&other);
    fs::rename(&other, &file).unwrap();
    let on_disk = PlanOptions { pins: vec!["*_exps.*=disk".parse().unwrap()], ..PlanOptions::default() };
    let error = model.load(&Machine::detect(&fixtures::cpu()).unwrap(), &on_disk).err().unwrap();
    assert_mentions(&error.to_string(), &["qwen3_moe.gguf", "replaced"]);
}

#[test]
fn nothing_is_converted_from_a_file_that_changed() {
    let (folder, file) = aged_copy("mixtral", SHARD);
    let mut model = Model::open(folder.path()).unwrap();
    model.quantize(Quantization::W8).unwrap();
    cut_short(&file);
    assert_mentions(&load(&model).err().unwrap().to_string(), &[SHARD, "cut short"]);

    let (folder, file) = aged_copy("mixtral", SHARD);
    let out = folder.path().join("out");
    let error = save(folder.path(), &out, Quantization::W8, &mut |_: Step<'_>| cut_short(&file)).err().unwrap();
    assert_mentions(&error.to_string(), &[SHARD, "cut short"]);
    assert!(!out.exists());
}
