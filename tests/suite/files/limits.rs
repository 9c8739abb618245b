//! Tests that a file with oversized counts or lengths is refused before memory is allocated for them.

use std::{fs, path::Path};

use offload::{
    Model, PlanOptions,
    internals::{
        checkpoint::{gguf::GgufValue, limits::*, read_text},
        placement::{Hardware, Op, Pin},
    },
    stored::read_profile,
    text::Tokenizer,
};
use serde_json::{Map, json};
use tempfile::NamedTempFile;

use crate::support::{
    checkpoints::assert_open_fails,
    command::assert_mentions,
    containers::{GgufFile, GgufTensor, edited_gguf},
    fixtures::{copy, edit_json, large_mixture_config, path},
};

fn file_with(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// Lengthens a file with zeros, which take no room on disk.
fn stretch(path: &Path, bytes: usize) {
    fs::File::options().write(true).open(path).unwrap().set_len(bytes as u64).unwrap();
}

fn long(number: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().into()
}

fn word(number: usize) -> Vec<u8> {
    (number as u32).to_le_bytes().into()
}

#[test]
fn a_gguf_header_is_refused_at_the_first_number_past_a_limit() {
    let (name, string, array) = ([long(1), b"a".into()].concat(), word(8), word(9));
    let parts = [long(11), b"split.count".into(), word(4), word(MAX_PARTS + 1)].concat();
    for (tensors, keys, rest, what) in [
        (MAX_TENSORS + 1, 0, Vec::new(), "tensor count"),
        (0, MAX_KEYS + 1, Vec::new(), "key count"),
        (0, 1, long(MAX_NAME_BYTES + 1), "name length"),
        (0, 1, [name.clone(), string, long(MAX_HEADER_BYTES)].concat(), "header size"),
        (0, 1, [name.clone(), array, word(0), long(MAX_ARRAY_ITEMS + 1)].concat(), "array length"),
        (1, 0, [name, word(MAX_DIMENSIONS + 1)].concat(), "dimension count"),
        (0, 1, parts, "part count"),
    ] {
        let file = file_with([b"GGUF".into(), word(3), long(tensors), long(keys), rest].concat());
        assert_open_fails(file.path(), &[what, "past the limit"]);
    }
}

#[test]
fn tensors_may_not_share_their_bytes() {
    let vector = |name: u8, offset| [long(1), vec![name], word(1), long(16), word(0), long(offset)].concat();
    let file = file_with([b"GGUF".into(), word(3), long(2), long(0), vector(b'a', 0), vector(b'b', 32)].concat());
    stretch(file.path(), 1000);
    assert_open_fails(file.path(), &["`b` overlaps another"]);

    // Each matrix of this shape becomes a stack that reaches over its neighbours.
    let mut bytes = fs::read(path("version-1/llama.offload")).unwrap();
    let shape = b"\"shape\":[1,64,64]";
    while let Some(start) = bytes.windows(shape.len()).position(|window| window == shape) {
        bytes[start + 9] = b'3';
    }
    assert_open_fails(file_with(bytes).path(), &["its tensors overlap"]);
}

#[test]
fn a_row_scaled_vector_is_not_read_as_a_column() {
    // As a row it has one scale. Read as a column, it would have one for each value.

    let tensor = GgufTensor { shape: vec![32], kind: 1008, bytes: vec![0; 36] };
    let file = edited_gguf("qwen3_5_moe.gguf", |gguf| drop(gguf.tensors.insert("output_norm.weight".into(), tensor)));
    assert_open_fails(file.path(), &["of tensor `output_norm.weight` is not supported"]);
}

#[test]
fn gguf_lists_and_layer_counts_have_limits() {
    let (mut gguf, file) = (GgufFile::read("llama.gguf"), NamedTempFile::new().unwrap());
    let list = [word(9), word(0), long(MAX_LIST_ITEMS + 1), vec![4; MAX_LIST_ITEMS + 1]].concat();
    gguf.keys.insert("llama.attention.head_count".into(), list);
    gguf.write(file.path());
    assert_open_fails(file.path(), &["head_count", "past the limit"]);
    gguf.set("llama.block_count", GgufValue::Integer(1 << 40));
    gguf.write(file.path());
    assert_open_fails(file.path(), &["layer count", "past the limit"]);
}

#[test]
fn shards_and_their_index_have_limits() {
    let folder = copy("mixtral");
    let shard = folder.path().join("model-00001-of-00003.safetensors");
    let tensor = |dimensions| json!({ "dtype": "F32", "shape": vec![0; dimensions], "data_offsets": [0, 0] });
    for (header, what) in [
        (json!({ "a".repeat(MAX_NAME_BYTES + 1): tensor(1) }), "name length"),
        (json!({ "a": tensor(MAX_DIMENSIONS + 1) }), "dimension count"),
    ] {
        fs::write(&shard, [long(header.to_string().len()), header.to_string().into()].concat()).unwrap();
        assert_open_fails(folder.path(), &["00001", what]);
    }
    fs::write(&shard, long(MAX_HEADER_BYTES + 1)).unwrap();
    assert_open_fails(folder.path(), &["00001", "past the limit"]);

    let shards: Map<_, _> = (0..=MAX_PARTS).map(|index| (index.to_string(), json!(index.to_string()))).collect();
    edit_json(&folder.path().join("model.safetensors.index.json"), &json!({ "weight_map": shards }));
    assert_open_fails(folder.path(), &["index.json", "shard count"]);
}

#[test]
fn text_is_limited_in_size_and_json_in_depth() {
    let file = file_with(format!("{{{}", " ".repeat(100)));
    stretch(file.path(), MAX_SETTINGS_BYTES + 1);
    assert_open_fails(file.path(), &["past the limit of 16 MiB"]);
    assert_mentions(&read_profile(file.path()).unwrap_err().to_string(), &["past the limit of 16 MiB"]);
    stretch(file.path(), MAX_TEXT_BYTES + 1);
    assert_mentions(&read_text(file.path()).unwrap_err().to_string(), &["past the limit of 128 MiB"]);
    assert_open_fails(file_with("{\"a\":".repeat(100_000)).path(), &["recursion limit"]);
}

#[test]
fn a_config_is_limited_in_its_lists_and_in_all_its_weights() {
    let widest = json!({ "hidden_size": MAX_WIDTH, "moe_intermediate_size": MAX_WIDTH, "num_experts": MAX_EXPERTS });
    let listed = json!({ "mlp_only_layers": vec![9; MAX_LIST_ITEMS + 1] });
    for (changes, what) in [(widest, "parameter count"), (listed, "`mlp_only_layers`")] {
        let config = large_mixture_config(2);
        edit_json(config.path(), &changes);
        assert_open_fails(config.path(), &[what, "past the limit"]);
    }
}

#[test]
fn a_window_longer_than_any_context_is_none() {
    let config = large_mixture_config(2);
    edit_json(config.path(), &json!({ "use_sliding_window": true, "sliding_window": u64::MAX }));
    let model = Model::open(config.path()).unwrap();
    let plan = model.plan(&Hardware::preset("rtx3060-32g").unwrap(), &PlanOptions::default()).unwrap();
    assert!(
        plan.program()
            .nodes()
            .iter()
            .all(|node| !matches!(node.op, Op::Attention { shape, .. } if shape.window.is_some()))
    );
}

fn tokenizer_refusal(name: &str, bytes: impl AsRef<[u8]>) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    Tokenizer::from_file(&folder.path().join(name)).err().expect("it should be refused").to_string()
}

#[test]
fn a_tokenizer_is_limited_in_its_tokens_and_its_stages() {
    let doubling = json!({ "type": "Replace", "pattern": { "String": "a" }, "content": "aa" });
    for (token, normalizer, what) in [
        ("a".repeat(MAX_TOKEN_BYTES + 1), json!(null), "token length"),
        ("a".into(), json!({ "type": "Sequence", "normalizers": vec![doubling; 64] }), "growth"),
        ("a".into(), json!({ "type": "Prepend", "prepend": "a".repeat(MAX_STAGES_BYTES) }), "stage list"),
    ] {
        let model = json!({ "type": "BPE", "vocab": { token: 0 }, "merges": [] });
        let file = json!({ "version": "1.0", "normalizer": normalizer, "model": model });
        assert_mentions(&tokenizer_refusal("tokenizer.json", file.to_string()), &[what, "past the limit"]);
    }
    // Each of these can be halved anywhere, which would make gigabytes of merges.
    let runs = (1..2000).flat_map(|length| [word(0), word(length), vec![b'a'; length]].concat());
    let file: Vec<u8> = word(2000).into_iter().chain(runs).collect();
    assert_mentions(&tokenizer_refusal("tokenizer.bin", file), &["squared token lengths", "past the limit"]);
}

#[test]
fn a_saved_plan_is_limited_in_its_patterns() {
    let file = file_with(fs::read(path("version-1/llama.plan.json")).unwrap());
    edit_json(file.path(), &json!({ "place": vec!["*=cpu"; MAX_PINS + 1] }));
    let options = PlanOptions { saved: Some(file.path().into()), ..PlanOptions::default() };
    let refusal = Model::open(path("llama")).unwrap().plan(&Hardware::preset("laptop-16g").unwrap(), &options);
    assert_mentions(&refusal.unwrap_err().to_string(), &["pattern count", "past the limit"]);
}

#[test]
fn a_pattern_that_cannot_be_compiled_is_refused() {
    let nested = format!("{}a{}=cpu", "{b,".repeat(300), "}".repeat(300));
    assert_mentions(&nested.parse::<Pin>().unwrap_err(), &["braces"]);
}
