//! Tests how GGUF files and safetensors folders open, and the errors for missing, truncated or unsupported ones.

use std::{
    fs,
    path::{Path, PathBuf},
};

use offload::{
    Model, PlanOptions,
    internals::{
        checkpoint::{StoredTensor, gguf::Gguf},
        placement::{DeviceId, Limits, Placement, lower},
    },
    stored::read_profile,
    text::Tokenizer,
};
use serde_json::json;

use crate::{
    gpu::rig::GPU,
    planner::machines::cpu_and_gpu,
    support::{
        checkpoints::assert_open_fails,
        command::{assert_mentions, assert_refused, json_of, offload},
        containers::{GgufTensor, edited_gguf},
        fixtures::{self, Fixture, copy, edit_json},
        hub_server::MockHub,
        json::{copy_with_config, read_json},
    },
};

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n";

fn edit_bytes(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Overwrites what starts `skip` bytes after the start of `mark`.
fn overwrite(bytes: &mut [u8], mark: &str, skip: usize, new: &[u8]) {
    let start = bytes.windows(mark.len()).position(|window| window == mark.as_bytes()).unwrap();
    bytes[start + skip..][..new.len()].copy_from_slice(new);
}

#[test]
fn a_truncated_download_is_refused_with_both_sizes() {
    for (fixture, file) in [("llama.gguf", "llama.gguf"), ("mixtral", "model-00002-of-00003.safetensors")] {
        let folder = copy(fixture);
        let path = folder.path().join(file);
        let whole = fs::metadata(&path).unwrap().len();
        edit_bytes(&path, |bytes| bytes.truncate(bytes.len() - 1000));
        let opened = if fixture == file { &path } else { folder.path() };
        assert_open_fails(opened, &[file, "cut short", &whole.to_string(), &(whole - 1000).to_string()]);
    }
}

#[test]
fn a_header_truncated_anywhere_is_refused() {
    let folder = copy("granitemoe.gguf");
    let path = folder.path().join("granitemoe.gguf");
    for length in (4..3000).rev().step_by(7) {
        edit_bytes(&path, |bytes| bytes.truncate(length));
        assert_open_fails(&path, &["cut short", &format!("has {length} bytes")]);
    }
}

#[test]
fn a_missing_part_is_named() {
    let split = copy("mixtral-00001-of-00002.gguf");
    let first = split.path().join("mixtral-00001-of-00002.gguf");
    assert_open_fails(&first, &["mixtral-00002-of-00002.gguf", "missing"]);
    fs::rename(&first, split.path().join("renamed.gguf")).unwrap();
    assert_open_fails(&split.path().join("renamed.gguf"), &["2 parts", "-00001-of-00002.gguf"]);

    let sharded = copy("mixtral");
    fs::remove_file(sharded.path().join("model-00003-of-00003.safetensors")).unwrap();
    assert_open_fails(sharded.path(), &["model-00003-of-00003.safetensors", "missing"]);
}

#[test]
fn any_part_opens_a_split_model() {
    let model = Model::open(fixtures::path("mixtral-00002-of-00002.gguf")).unwrap();
    assert_eq!(model.network().program, Fixture::named("mixtral-00001-of-00002.gguf").network().program);
}

#[test]
fn a_folder_with_one_gguf_model_is_that_model() {
    let parts = ["mixtral-00001-of-00002.gguf", "mixtral-00002-of-00002.gguf"];
    let folder = copy(parts[0]);
    fs::copy(fixtures::path(parts[1]), folder.path().join(parts[1])).unwrap();
    let opened = || Model::open(folder.path()).unwrap().checkpoint().path.clone();
    for beside in ["README.md", "mmproj-F16.gguf", "eagle3-m-Q8_0.gguf", "._mixtral.gguf", "config.json"] {
        fs::write(folder.path().join(beside), "{}").unwrap();
        assert_eq!(opened(), folder.path().join(parts[0]), "{beside}");
    }
    fs::remove_file(folder.path().join(parts[0])).unwrap();
    assert_open_fails(folder.path(), &[parts[0], "missing"]);

    let both = copy("llama");
    fs::copy(fixtures::path("qwen3.gguf"), both.path().join("qwen3.gguf")).unwrap();
    assert_eq!(Model::open(both.path()).unwrap().network().family, "llama");
}

#[test]
fn a_config_may_have_the_numbers_that_python_writes() {
    let folder = copy("qwen3");
    let file = folder.path().join("config.json");
    let clean = fs::read_to_string(&file).unwrap();
    let ending_in = |fields: &str| fs::write(&file, format!("{}, {fields}}}", clean.trim_end().trim_end_matches('}')));
    ending_in(
        r#""time_step_limit": [0.0, Infinity], "a": {"b": [NaN, -Infinity]}, "c": 1000000000000000019884624838656"#,
    )
    .unwrap();
    assert_eq!(Model::open(folder.path()).unwrap().network().program, Fixture::named("qwen3").network().program);
    // As in Python, the last of a key's values counts.
    ending_in(r#""max_position_embeddings": 1e6"#).unwrap();
    assert_eq!(Model::open(folder.path()).unwrap().network().trained_context, 1_000_000);
    for value in ["NaN", "Infinity"] {
        ending_in(&format!(r#""rms_norm_eps": {value}"#)).unwrap();
        assert_open_fails(folder.path(), &["config.json", "`rms_norm_eps`"]);
    }
}

#[test]
fn an_index_may_have_the_numbers_that_python_writes() {
    let folder = copy("mixtral");
    let file = folder.path().join("model.safetensors.index.json");
    fs::write(&file, fs::read_to_string(&file).unwrap().replacen('{', r#"{"loss": [NaN, -Infinity],"#, 1)).unwrap();
    assert!(Model::open(folder.path()).unwrap().weights().is_ok());
}

#[test]
fn a_shard_index_cannot_name_files_outside_its_folder() {
    let folder = copy("mixtral");
    let outside = folder.path().join("model-00001-of-00003.safetensors");
    for name in ["../model.safetensors", outside.to_str().unwrap()] {
        edit_json(&folder.path().join("model.safetensors.index.json"), &json!({ "weight_map": { "a": name } }));
        assert_open_fails(folder.path(), &[name, "outside"]);
    }
}

#[test]
fn files_that_are_not_models_are_refused_with_their_cause() {
    let folder = copy("granite");
    assert_open_fails(&folder.path().join("model.safetensors"), &["name the folder"]);
    for (name, contents, cause) in [
        ("pointer.gguf", LFS_POINTER, "git lfs pull"),
        ("page.gguf", "<!DOCTYPE html>", "not a GGUF file"),
        ("empty.gguf", "", "empty"),
        ("old.gguf", "GGUF\x01\0\0\0", "GGUF version 1"),
        ("swapped.gguf", "GGUF\0\0\0\x03", "big-endian"),
        ("other.json", "{}", "`model_type` is missing"),
        ("noted.json", "// mine\n{}", "line 1"),
        ("broken.json", "{\"a\": 1,\n}", "line 2"),
    ] {
        fs::write(folder.path().join(name), contents).unwrap();
        assert_open_fails(&folder.path().join(name), &[name, cause]);
    }
    assert_open_fails(&folder.path().join("absent.gguf"), &["absent.gguf", "no such file"]);
    fs::remove_file(folder.path().join("config.json")).unwrap();
    assert_open_fails(folder.path(), &["no config.json", "empty.gguf"]);
}

#[test]
fn unsupported_settings_are_refused_by_name() {
    let rope = |kind: &str| json!({ "rope_parameters": { "rope_type": kind, "factor": 2.0 } });
    for (changes, cause) in [
        (json!({ "model_type": "gemma2" }), "`gemma2` is not supported"),
        (json!({ "model_type": null, "architectures": ["NovelForCausalLM"] }), "`NovelForCausalLM` is not supported"),
        (json!({ "hidden_act": "gelu" }), "`gelu`"),
        (rope("dynamic"), "`dynamic`"),
        (rope("llama3"), "`low_freq_factor` is missing"),
        (json!({ "rope_scaling": { "type": "longrope" } }), "`longrope`"),
        (json!({ "rope_scaling": { "type": "linear", "factor": 0 } }), "RoPE"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "mlp_bias": true }), "mlp_bias"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "awq"),
        (json!({ "shared_expert_intermediate_size": 64 }), "shared_expert_intermediate_size"),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), "`linear_attention`"),
        (json!({ "head_dim": 15 }), "odd head_dim"),
        (json!({ "head_dim": 514 }), "head_dim of 514"),
        (json!({ "num_key_value_heads": 3 }), "4 heads cannot share 3"),
        (json!({ "num_attention_heads": 0 }), "head count is 0"),
        (json!({ "num_experts_per_tok": 9 }), "experts per token of 9"),
        (json!({ "num_hidden_layers": 1_000_000_000_000_u64 }), "layer count"),
        (json!({ "hidden_size": "32" }), "`hidden_size`"),
        (json!({ "moe_intermediate_size": 21 }), "[20, 32], but the settings call for [21, 32]"),
        (json!({ "num_hidden_layers": 3 }), "`model.layers.2.input_layernorm.weight` is missing"),
        (json!({ "num_hidden_layers": 1 }), "`model.layers.1."),
        (json!({ "attention_bias": true }), "q_proj.bias` is missing"),
    ] {
        let folder = copy_with_config("qwen3_moe", &changes);
        assert_open_fails(folder.path(), &[cause]);
    }
}

#[test]
fn settings_that_a_family_lacks_are_refused_by_name() {
    for (fixture, changes, cause) in [
        ("deepseek_v2", json!({ "norm_topk_prob": true }), "`norm_topk_prob` = true"),
        ("deepseek_v2", json!({ "scoring_func": "sigmoid" }), "`scoring_func`"),
        ("deepseek_v3", json!({ "topk_method": "greedy" }), "`greedy`"),
        ("deepseek_v3", json!({ "n_group": 5 }), "from 2 of 5 groups"),
        ("deepseek_v3", json!({ "kv_lora_rank": 1024 }), "kv_lora_rank of 1024"),
        ("deepseek_v3", json!({ "qk_rope_head_dim": 7 }), "odd qk_rope_head_dim"),
        ("deepseek_v3", json!({ "quantization_config": { "quant_method": "fp8", "fmt": "e5m2" } }), "e5m2"),
        ("longcat_flash", json!({ "zero_expert_type": "copy" }), "`zero_expert_type`"),
        ("longcat_flash", json!({ "n_routed_experts": 0 }), "experts with weights is 0"),
        ("ling", json!({ "architectures": ["BailingMoeV2_5ForCausalLM"] }), "`BailingMoeV2_5ForCausalLM`"),
        ("ling", json!({ "no_kda_lora": false }), "`no_kda_lora`"),
        ("ling", json!({ "kda_lower_bound": 1.0 }), "lower bound"),
        ("qwen3_5", json!({ "linear_conv_kernel_dim": 3 }), "`linear_conv_kernel_dim` = 3"),
        ("qwen3_5", json!({ "linear_num_key_heads": 4 }), "6 heads cannot share 4"),
        ("qwen3_5", json!({ "linear_key_head_dim": 512 }), "keys of 512"),
        ("gpt_oss", json!({ "swiglu_limit": -1.0 }), "SwiGLU's limit"),
        ("gpt_oss-mxfp4", json!({ "intermediate_size": 64 }), "gate_up_proj_blocks` has the shape"),
    ] {
        let folder = copy_with_config(fixture, &changes);
        assert_open_fails(folder.path(), &[cause]);
    }
}

#[test]
fn no_number_in_a_config_causes_a_panic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for fixture in [
        "deepseek_v2",
        "deepseek_v4",
        "longcat_flash-fp8",
        "ling",
        "qwen3_5",
        "qwen4_moe",
        "nemotron3-latent",
        "gpt_oss-mxfp4",
        "gemma3",
        "gemma4-moe",
    ] {
        let config = read_json(&fixtures::path(fixture).join("config.json"));
        let numbers = config.as_object().unwrap().iter().filter(|(_, value)| value.is_u64());
        let mut refusals = 0;
        for ((key, _), number) in numbers.flat_map(|entry| [0, 1, u64::MAX].map(|number| (entry, number))) {
            let mut changed = config.clone();
            changed[key] = json!(number);
            fs::write(&file, changed.to_string()).unwrap();
            refusals += usize::from(Model::open(file.path()).is_err());
        }
        assert!(refusals > 10, "{fixture}");
    }
}

#[test]
fn a_stored_tensor_is_never_ignored() {
    let folder = copy_with_config("llama-linear", &json!({ "attention_bias": false }));
    assert_open_fails(folder.path(), &["model.layers.0.self_attn.k_proj.bias", "not supported"]);
}

#[test]
fn unsupported_gguf_contents_are_refused_by_name() {
    // A value follows its key and a 4-byte type. A matrix's type follows its name, a count and two 8-byte sides.
    let (rotated, query) = ("llama.rope.dimension_count", "blk.0.attn_q.weight");
    for (mark, skip, new, cause) in [
        ("general.architecture", 32, &b"gemma"[..], "`gemma` is not supported"),
        (rotated, rotated.len() + 4, &[8], "`llama.rope.dimension_count` = 8"),
        (query, query.len() + 20, &[15], "type Q8_K of tensor `blk.0.attn_q.weight`"),
        (query, query.len() + 20, &[142], "PQ2_0 (private to PrismML"),
        (query, query.len() + 20, &[144], "private to ik_llama.cpp"),
        (query, query.len() + 20, &[43], "number 43, private to OxiBonsai"),
        (query, query.len() + 20, &[200], "type number 200"),
        (query, query.len() + 20, &[12], "not whole Q4_K blocks"),
    ] {
        let folder = copy("llama.gguf");
        let path = folder.path().join("llama.gguf");
        edit_bytes(&path, |bytes| overwrite(bytes, mark, skip, new));
        assert_open_fails(&path, &[cause]);
    }
}

#[test]
fn gguf_version_2_and_any_alignment_are_read() {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let [two, four, wide] = [2, 4, 256].map(u32::to_le_bytes);
    let [one_u64, zero_u64] = [1, 0].map(u64::to_le_bytes);
    let header = [&b"GGUF"[..], &two, &one_u64, &one_u64, &string("general.alignment"), &four, &wide];
    let entry = [&string("a")[..], &1_u32.to_le_bytes(), &one_u64, &[0; 4], &zero_u64];
    let mut bytes = [header.concat(), entry.concat()].concat();
    bytes.resize(256 + 4, 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    assert_eq!(Gguf::open(file.path()).unwrap().tensors["a"].start.offset, 256);
}

#[test]
fn a_config_may_have_any_name_a_byte_order_mark_and_crlf() {
    let folder = copy("mixtral");
    let saved = folder.path().join("my model.txt");
    fs::rename(folder.path().join("config.json"), &saved).unwrap();
    save_as_notepad_does(&saved);
    let model = Model::open(&saved).unwrap();
    assert_eq!(model.network().program, Fixture::named("mixtral").network().program);
    assert_mentions(&model.weights().unwrap_err().to_string(), &["my model.txt", "no weights"]);
}

fn save_as_notepad_does(path: &Path) {
    fs::write(path, format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n"))).unwrap();
}

fn save_as_powershell_does(path: &Path) {
    let text = format!("\u{feff}{}", fs::read_to_string(path).unwrap());
    fs::write(path, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
}

fn text_files_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|extension| extension != "safetensors")).collect()
}

#[test]
fn every_text_file_of_a_folder_may_have_a_byte_order_mark_and_crlf() {
    for (fixture, subcommand, flags, key) in [
        ("llama", "run", "Hi --gpu off -n 4 --seed 1", "token_ids"),
        ("mixtral", "plan", "--hardware laptop-16g", "tensors"),
    ] {
        let folder = copy(fixture);
        text_files_in(folder.path()).iter().for_each(|file| save_as_notepad_does(file));
        let [clean, saved] = [&fixtures::path(fixture), folder.path()]
            .map(|model| json_of(&mut offload(subcommand, model, flags))[key].take());
        assert!(clean.is_array() && clean == saved, "{fixture}");
    }
    let folder = copy("text/tiktoken");
    text_files_in(folder.path()).iter().for_each(|file| save_as_notepad_does(file));
    let [clean, saved] = [&fixtures::path("text/tiktoken"), folder.path()]
        .map(|folder| Tokenizer::from_folder(folder).unwrap().encode("! The sky[EOS]").unwrap());
    assert_eq!(clean, saved);
}

#[test]
fn utf_16_is_named_as_the_cause() {
    for (fixture, name, flags) in [
        ("llama", "config.json", ""),
        ("llama", "tokenizer.json", ""),
        ("llama", "tokenizer_config.json", ""),
        ("llama", "generation_config.json", ""),
        ("llama", "chat_template.jinja", ""),
        ("mixtral", "model.safetensors.index.json", ""),
        ("version-1", "llama.plan.json", "--plan"),
    ] {
        let folder = copy(fixture);
        let file = folder.path().join(name);
        save_as_powershell_does(&file);
        let model = if flags.is_empty() { folder.path().to_owned() } else { fixtures::path("llama") };
        let mut run = offload("run", model, &format!("Hi --gpu off -n 1 {flags}"));
        assert_refused(run.args((!flags.is_empty()).then_some(&file)), 1, &[name, "UTF-16", "PowerShell"]);
        // Named by mistake, or as a bare configuration.
        assert_open_fails(&file, &[name, "UTF-16"]);
        assert_mentions(&read_profile(&file).unwrap_err().to_string(), &[name, "UTF-16"]);
    }
}

#[test]
#[cfg(unix)]
fn files_may_be_links_as_in_the_hugging_face_cache() {
    let (blobs, snapshot) = (copy("mixtral"), tempfile::tempdir().unwrap());
    for file in fs::read_dir(&blobs).unwrap().map(|entry| entry.unwrap().file_name()) {
        let target = Path::new("..").join(blobs.path().file_name().unwrap()).join(&file);
        std::os::unix::fs::symlink(target, snapshot.path().join(file)).unwrap();
    }
    assert!(Model::open(snapshot.path()).unwrap().weights().is_ok());

    let shard = blobs.path().join("model-00002-of-00003.safetensors");
    fs::remove_file(&shard).unwrap();
    fs::create_dir(&shard).unwrap();
    assert_open_fails(snapshot.path(), &["00002", "not an ordinary file"]);
}

#[test]
fn a_git_lfs_pointer_is_named_in_place_of_any_file() {
    for name in ["tokenizer.json", "tokenizer.bin"] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), LFS_POINTER).unwrap();
        let refusal = Tokenizer::from_file(&folder.path().join(name)).err().unwrap();
        assert_mentions(&refusal.to_string(), &[name, "git lfs pull"]);
    }
    for (fixture, name) in [("granite", "model.safetensors"), ("mixtral", "model-00002-of-00003.safetensors")] {
        let folder = copy(fixture);
        fs::write(folder.path().join(name), LFS_POINTER).unwrap();
        assert_open_fails(folder.path(), &[name, "git lfs pull"]);
    }
}

#[test]
fn a_tied_embedding_is_counted_once_on_each_tier_that_reads_it() {
    let (model, hardware) = (Model::open(fixtures::path("granitemoe.gguf")).unwrap(), cpu_and_gpu(1 << 30));
    let stored = model.checkpoint().tensors.as_ref().unwrap();
    let bytes_of = |tensor: &StoredTensor| 4 * tensor.shape.iter().product::<usize>() as u64;
    assert!(!stored.contains_key("output.weight"));
    let on_cpu = PlanOptions { pins: vec!["*=cpu".parse().unwrap()], ..PlanOptions::default() };
    let weight_bytes = model.plan(&hardware, &on_cpu).unwrap().footprint(DeviceId::HOST).weight_bytes;
    assert_eq!(weight_bytes, stored.values().map(bytes_of).sum::<u64>());

    // Only the head goes to the GPU, so both tiers read the embedding.
    let program = model.network().program.clone();
    let mut homes = vec![DeviceId::HOST; program.nodes().len()];
    *homes.last_mut().unwrap() = GPU;
    let split = lower(&program, &hardware, &Limits::new(64), &Placement::new(homes)).unwrap();
    assert_eq!(split.footprint(DeviceId::HOST).weight_bytes, weight_bytes);
    let table = bytes_of(&stored["token_embd.weight"]);
    assert!((table..2 * table).contains(&split.footprint(GPU).weight_bytes));
}

#[test]
fn a_gguf_with_rope_factors_is_planned_before_it_is_downloaded() {
    let (server, home) = (MockHub::start(&[]), tempfile::tempdir().unwrap());
    // The factors must lie beyond the piece that is fetched with the header.
    let file = edited_gguf("llama.gguf", |gguf| {
        assert!(gguf.tensors.contains_key("rope_freqs.weight"));
        let padding = GgufTensor { shape: vec![1 << 20], kind: 0, bytes: vec![0; 4 << 20] };
        gguf.tensors.insert("a.vision.weight".into(), padding);
    });
    server.state().files.insert("m-F32.gguf".into(), fs::read(&file).unwrap());

    let mut remote = offload("plan", "org/name:F32", "--hardware laptop-16g");
    server.serve(&mut remote, home.path());
    assert_eq!(json_of(&mut remote), json_of(&mut offload("plan", file.path(), "--hardware laptop-16g")));
}
