//! Tests that other tensor layouts and quantized storage of a model load alike, and that unused tensors are skipped.

use half::f16;
use offload::{
    Checkpoint, Model,
    internals::{
        checkpoint::gguf::{Gguf, GgufValue},
        models::Network,
        placement::Role,
    },
};
use offload_kernels::Format;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::{
    checkpoints::{assert_open_fails, assert_same_logits, assert_same_model},
    command::assert_mentions,
    containers::{GgufTensor, edited_gguf, rename_tensors},
    fixtures::{self, copy, edit_json},
    json::read_json,
};

#[test]
fn a_gguf_may_have_kv_b_unsplit() {
    let original = Checkpoint::open(&fixtures::path("deepseek_v2")).unwrap().tensors.unwrap();
    let file = edited_gguf("deepseek_v2.gguf", |gguf| {
        for side in ["key", "value"] {
            let key = format!("deepseek2.attention.{side}_length");
            let size = gguf.keys.remove(&format!("{key}_mla")).unwrap();
            gguf.keys.insert(key, size);
        }
        gguf.tensors.retain(|name, _| !name.contains("_k_b") && !name.contains("_v_b"));
        for layer in 0..2 {
            let whole = &original[&format!("model.layers.{layer}.self_attn.kv_b_proj.weight")];
            let bytes = whole.start.file.bytes()[whole.start.offset..][..4 * whole.shape[0] * whole.shape[1]].into();
            let tensor = GgufTensor { shape: whole.shape.clone(), kind: 0, bytes };
            gguf.tensors.insert(format!("blk.{layer}.attn_kv_b.weight"), tensor);
        }
    });
    assert_same_model(file.path(), "deepseek_v2.gguf");
}

#[test]
fn a_multi_token_head_is_skipped_with_or_without_its_tensors() {
    // The converter counted one in this file, which has none of its tensors.
    let with_tensors = |name: &str| {
        edited_gguf("qwen3_5.gguf", |gguf| drop(gguf.tensors.insert(name.into(), GgufTensor::floats(&[1], &[0.0]))))
    };
    let metadata = Gguf::open(&fixtures::path("qwen3_5.gguf")).unwrap().metadata;
    assert_eq!(metadata.require::<usize>("qwen35.block_count").unwrap(), 3);
    assert_same_model(with_tensors("blk.2.nextn.eh_proj.weight").path(), "qwen3_5.gguf");
    assert_open_fails(with_tensors("blk.1.nextn.eh_proj.weight").path(), &["blk.1.nextn.eh_proj.weight"]);
}

#[test]
fn only_tensors_outside_the_text_model_are_skipped() {
    for (fixture, extra, is_skipped) in [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", true),
        ("deepseek_v3", "model.layers.3.eh_proj.weight", false),
        ("deepseek_v3", "lm_head.bias", false),
        ("longcat_flash", "model.mtp.layers.0.eh_proj.weight", true),
        ("longcat_flash", "model.layers.1.self_attn.2.o_proj.weight", false),
        ("qwen3_5_moe", "mtp.layers.0.input_layernorm.weight", true),
        ("qwen3_5_moe", "model.language_model.layers.0.linear_attn.conv1d.bias", false),
    ] {
        let folder = copy(fixture);
        rename_tensors(folder.path(), |name| {
            [name].into_iter().chain((name == "lm_head.weight").then_some(extra)).map(String::from).collect()
        });
        if is_skipped { assert_same_model(folder.path(), fixture) } else { assert_open_fails(folder.path(), &[extra]) }
    }
}

#[test]
fn kimi_is_deepseek_v3_alone_or_inside_a_multimodal_model() {
    let folder = copy("deepseek_v3");
    let config = folder.path().join("config.json");
    edit_json(&config, &json!({ "model_type": "kimi_k2" }));
    assert_same_model(folder.path(), "deepseek_v3");

    let outer = json!({ "model_type": "kimi_k25", "text_config": read_json(&config) });
    std::fs::write(&config, outer.to_string()).unwrap();
    rename_tensors(folder.path(), |name| vec![format!("language_model.{name}"), format!("vision_tower.{name}")]);
    assert_same_model(folder.path(), "deepseek_v3");
}

#[test]
fn mxfp4_is_repacked_as_llama_cpp_repacks_it() {
    assert_same_model(&fixtures::path("gpt_oss-mxfp4"), "gpt_oss-mxfp4.gguf");
    let older =
        edited_gguf("gpt_oss.gguf", |gguf| drop(gguf.keys.remove("gpt-oss.rope.scaling.yarn_truncate").unwrap()));
    assert_same_model(older.path(), "gpt_oss.gguf");
}

#[test]
fn longcat_is_read_in_place_but_for_the_keys_of_kv_b() {
    let (network, rewrites) =
        Network::outline(&Checkpoint::open(&fixtures::path("longcat_flash-fp8")).unwrap()).unwrap();
    let rewritten: Vec<_> = rewrites.iter().map(|rewrite| &network.program[rewrite.tensor]).collect();
    let rewritten: Vec<_> = rewritten.iter().map(|tensor| (&*tensor.name, tensor.format)).collect();
    assert_eq!(rewritten, [("blk.0.attn_k_b.weight", Format::F32), ("blk.1.attn_k_b.weight", Format::F8_E4M3)]);
    let mut experts = network.program.tensors().iter().filter(|tensor| tensor.role == Role::Expert);
    assert!(experts.all(|tensor| (tensor.format, tensor.scale_tile) == (Format::F8_E4M3, Some([64, 64]))));
}

#[test]
fn fp8_needs_its_scales() {
    let folder = copy("longcat_flash-fp8");
    let tile =
        |size: usize| json!({ "quantization_config": { "quant_method": "fp8", "weight_block_size": [size, size] } });
    for (size, cause) in
        [(128, "weight_scale_inv` has the shape"), (48, "a scale for each [48, 48]"), (0, "weight_block_size")]
    {
        edit_json(&folder.path().join("config.json"), &tile(size));
        assert_open_fails(folder.path(), &[cause]);
    }
    edit_json(&folder.path().join("config.json"), &tile(64));
    rename_tensors(folder.path(), |name| {
        (!name.ends_with("3.up_proj.weight_scale_inv")).then(|| name.into()).into_iter().collect()
    });
    assert_open_fails(folder.path(), &["experts.3.up_proj.weight_scale_inv` is missing"]);
}

#[test]
fn a_compressed_tensors_config_alone_tells_which_matrices_are_fp8() {
    for name in ["glm4_moe-fp8", "glm4_moe-fp8-block"] {
        let [stored, supposed] = [fixtures::path(name), fixtures::path(name).join("config.json")].map(|path| {
            let (network, _) = Network::outline(&Checkpoint::open(&path).unwrap()).unwrap();
            let tensors = network.program.tensors().iter();
            Vec::from_iter(tensors.map(|tensor| (tensor.name.clone(), tensor.format, tensor.scale_tile)))
        });
        assert!(stored.iter().any(|(_, format, _)| *format == Format::F8_E4M3));
        assert_eq!(supposed, stored);
    }
}

#[test]
fn compressed_tensors_are_refused_unless_they_are_plain_fp8() {
    for (pointer, value, cause) in [
        ("/config_groups/group_0/weights/type", json!("int"), "8-bit int weights"),
        ("/config_groups/group_0/weights/num_bits", json!(4), "4-bit float weights"),
        ("/config_groups/group_0/weights/strategy", json!("block"), "`block_structure`"),
        ("/config_groups/group_0/weights/strategy", json!("tensor"), "weight_scale` has the shape"),
        ("/config_groups", json!({}), "`config_groups`"),
        ("/format", json!("mxfp8-quantized"), "mxfp8-quantized"),
        ("/kv_cache_scheme", json!({ "num_bits": 8 }), "`kv_cache_scheme`"),
        ("/ignore", json!(["re:("]), "is not valid"),
    ] {
        let folder = copy("glm4_moe-fp8");
        let path = folder.path().join("config.json");
        let mut config = read_json(&path);
        *config["quantization_config"].pointer_mut(pointer).unwrap() = value;
        std::fs::write(&path, config.to_string()).unwrap();
        assert_open_fails(folder.path(), &[cause]);
    }
}

/// Each value of FP8 that is a number, from its definition.
fn fp8_values() -> impl Iterator<Item = (u8, f32)> + Clone {
    let magnitude = |code: u8| match (i32::from(code >> 3), f32::from(code & 7) / 8.0) {
        (0, fraction) => fraction / 64.0,
        (exponent, fraction) => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    (0..0x7f).flat_map(move |code| [(code, magnitude(code)), (code | 0x80, -magnitude(code))])
}

#[test]
fn a_gguf_may_have_a_scale_for_each_matrix() {
    const NAME: &str = "blk.1.ffn_gate_up_exps";
    let (shape, scales) = ([8, 40, 32], [1, 2, 3, 4, 5, 6, 7, 8].map(|step| step as f32 / 4096.0));
    let (codes, values): (Vec<u8>, Vec<f32>) = fp8_values().cycle().take(shape.iter().product()).unzip();
    let scaled =
        values.chunks(40 * 32).zip(scales).flat_map(|(matrix, scale)| matrix.iter().map(move |value| value * scale));
    let floats = edited_gguf("qwen3_moe.gguf", |gguf| {
        gguf.tensors.insert(format!("{NAME}.weight"), GgufTensor::floats(&shape, &scaled.collect::<Vec<_>>()));
    });
    let fp8 = edited_gguf("qwen3_moe.gguf", |gguf| {
        gguf.tensors.insert(format!("{NAME}.weight"), GgufTensor { shape: shape.into(), kind: 43, bytes: codes });
        gguf.tensors.insert(format!("{NAME}.scale"), GgufTensor::floats(&[8], &scales));
        gguf.tensors.insert(format!("{NAME}.input_scale"), GgufTensor::floats(&[8], &scales));
    });
    assert_same_logits("qwen3_moe", floats.path(), fp8.path());
}

/// Bonsai's Q2_0 fixture with each two blocks, which have one scale, joined by `join(scale, codes)`.
fn in_wide_blocks(join: impl Fn(&[u8], Vec<u8>) -> Vec<u8>) -> NamedTempFile {
    edited_gguf("bonsai-q2_0.gguf", |gguf| {
        for tensor in gguf.tensors.values_mut().filter(|tensor| tensor.kind == 42) {
            let pairs = tensor.bytes.chunks(36);
            tensor.bytes = pairs.flat_map(|pair| join(&pair[..2], [&pair[2..18], &pair[20..]].concat())).collect();
        }
    })
}

#[test]
fn all_three_block_layouts_of_gguf_type_42_are_read() {
    assert_same_model(in_wide_blocks(|scale, codes| [scale, &codes].concat()).path(), "bonsai-q2_0.gguf");
    // Here code 3 is a second way to write zero.
    let respell = |byte: u8| if byte & 3 == 1 { byte | 3 } else { byte };
    let scale_last =
        in_wide_blocks(|scale, codes| codes.into_iter().map(respell).chain(scale.iter().copied()).collect());
    assert_same_model(scale_last.path(), "bonsai-q2_0.gguf");

    let unclear = in_wide_blocks(|_, codes| [&f16::NAN.to_le_bytes()[..], &codes].concat());
    let refusal = Model::open(unclear.path()).unwrap().weights().unwrap_err();
    assert_mentions(&refusal.to_string(), &["do not show where their scales are"]);
}

#[test]
fn bonsai_with_rotated_weights_is_refused() {
    let file = edited_gguf("bonsai-q1_0.gguf", |gguf| gguf.set("prism.hadamard.version", GgufValue::Integer(1)));
    assert_open_fails(file.path(), &["prism.hadamard.version"]);
}

#[test]
fn an_older_qwen3_5_gguf_may_have_unfused_projections() {
    let file = edited_gguf("qwen3_5.gguf", |gguf| {
        for (fused, [first, second], rows) in
            [("attn_qkv_gate", ["attn_qkv", "attn_gate"], 80), ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 6)]
        {
            let whole = gguf.tensors.remove(&format!("blk.1.{fused}.weight")).unwrap();
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(&whole.bytes);
            for (stem, part) in [first, second].into_iter().zip(<[_; 2]>::from(values.split_at(rows * 32))) {
                gguf.tensors.insert(format!("blk.1.{stem}.weight"), GgufTensor::floats(&[part.len() / 32, 32], part));
            }
        }
    });
    assert_same_model(file.path(), "qwen3_5.gguf");
}
