//! Tests the planned sizes of llama.cpp's quantization mixes, such as Q4_K_M, from a `config.json` alone.

use std::fs;

use offload::{
    Model,
    quantize::{FileType, Quantization},
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{
    command::{assert_mentions, assert_refused, json_of, offload},
    fixtures::path,
    json::{config_file, merged},
};

/// `sizes` are the vocabulary, the layers, the width, the feed-forward width, the heads and the KV heads.
fn config(model_type: &str, sizes: [usize; 6], more: Value) -> NamedTempFile {
    let [vocabulary, layers, width, inner, heads, kv_heads] = sizes;
    let config = json!({
        "model_type": model_type, "vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width,
        "intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "max_position_embeddings": 256,
    });
    config_file(&merged(config, more))
}

#[test]
fn every_type_has_the_size_that_llama_quantize_gives() {
    let experts = |count: usize, used: usize, is_tied: bool| {
        json!({
            "num_local_experts": count, "num_experts_per_tok": used, "tie_word_embeddings": is_tied,
        })
    };
    let hybrid = json!({
        "head_dim": 64, "layer_types": (["linear_attention", "linear_attention", "linear_attention", "full_attention"].repeat(6)),
        "linear_key_head_dim": 8, "linear_num_key_heads": 2, "linear_value_head_dim": 128, "linear_num_value_heads": 6,
        "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256,
    });
    // In MiB, as `llama-quantize --dry-run` of f5e6915c2 prints them, with an importance matrix for the IQ types.
    for (config, sizes) in [
        // SmolLM2 135M, whose width 256 does not divide.
        (
            config("llama", [49152, 30, 576, 1536, 9, 3], json!({ "tie_word_embeddings": true })),
            "76.82 77.35 78.24 78.95 79.21 79.92 81.23 82.41 82.41 84.33 84.98 85.77 80.44 82.41 82.41 87.48 91.31 \
                95.61 98.87 103.18 105.21 130.27 92.10 98.43 104.76 136.40",
        ),
        // Granite 3.1 1B-A400M.
        (
            config("granitemoe", [49155, 24, 1024, 512, 16, 8], experts(32, 8, true)),
            "287.54 314.26 358.79 395.16 403.41 439.04 503.63 539.82 568.51 579.66 692.82 731.07 455.44 486.85 568.51 \
                626.41 676.79 737.32 782.12 884.07 910.37 1046.63 807.57 884.07 960.57 742.69",
        ),
        // Narrow models with the layers of Llama 70B, of Mixtral and of Qwen3.5.
        (
            config("llama", [512, 80, 256, 512, 8, 1], json!({})),
            "9.05 9.85 11.20 12.43 13.27 14.34 16.16 17.23 18.20 19.03 22.34 23.61 14.35 15.58 18.20 20.27 22.07 \
                23.77 24.94 28.71 29.41 34.20 26.12 28.71 31.29 44.25",
        ),
        (
            config("mixtral", [512, 32, 256, 512, 8, 2], experts(8, 2, false)),
            "22.05 24.25 27.92 30.86 31.28 34.22 40.28 42.67 45.02 47.14 54.98 58.05 35.27 38.30 45.02 49.52 52.75 \
                58.55 62.17 70.31 72.44 83.61 64.06 70.31 76.57 56.89",
        ),
        (
            config("qwen3_5_moe_text", [101, 24, 256, 48, 8, 1], hybrid),
            "10.59 11.51 13.04 14.28 14.47 15.69 18.00 19.16 19.97 20.24 24.55 25.82 16.15 16.98 19.49 21.57 23.32 \
                25.61 27.24 30.91 31.87 36.79 28.14 30.91 33.67 33.17",
        ),
    ] {
        let size = |&file_type: &FileType| {
            let mut model = Model::open(config.path()).unwrap();
            model.quantize(Quantization::Planned(file_type)).unwrap();
            let bytes: u64 = model.network().program.tensors().iter().map(|tensor| tensor.bytes()).sum();
            format!("{:.2}", bytes as f64 / f64::from(1 << 20))
        };
        assert_eq!(FileType::ALL.iter().map(size).collect::<Vec<_>>().join(" "), sizes);
    }
}

#[test]
fn plan_gives_the_published_sizes_of_llama_3_1_8b() {
    let config = config("llama", [128256, 32, 4096, 14336, 32, 8], json!({}));
    // In GiB, from llama.cpp's tools/quantize/README.md.
    for (name, gib) in [("iq1_s", "1.87"), ("q2_k", "2.95"), ("Q3_K_M", "3.74"), ("q4_k_m", "4.58"), ("q5_k", "5.33")] {
        let plan = json_of(&mut offload("plan", config.path(), &format!("--hardware laptop-16g --quantize {name}")));
        let bytes = plan["tensors"].as_array().unwrap().iter().map(|tensor| tensor["bytes"].as_f64().unwrap());
        assert_eq!(format!("{:.2}", bytes.sum::<f64>() / f64::from(1 << 30)), gib, "{name}");
    }
}

#[test]
fn a_k_quant_mix_can_be_planned_but_not_run_or_written() {
    let (folder, advice) = (tempfile::tempdir().unwrap(), ["cannot convert", "-GGUF:Q4_K_M", "llama-quantize", "q4_0"]);
    // The refusal comes before any download.
    for model in [path("llama"), "org/absent".into()] {
        assert_refused(&mut offload("run", &model, "Hi --quantize q4_k_m"), 1, &advice);
        assert_refused(offload("quantize", &model, "--type q4_k_m").arg(folder.path().join("out")), 1, &advice);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert_refused(&mut offload("plan", path("llama"), "--quantize q4_k_xl"), 2, &["q4_0", "q4_k_m", "iq2_xxs"]);

    let mut model = Model::open(path("llama")).unwrap();
    model.quantize("q4_k_m".parse().unwrap()).unwrap();
    assert_mentions(&model.weights().err().unwrap().to_string(), &advice);
}
