//! Embeddings. The output matrix turns a pooled hidden row into the logits of transformers, pooled alike.

use std::fs;

use bytemuck::pod_collect_to_vec;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::served::*;
use crate::support::{
    fixtures::{self, Fixture},
    numbers::dot,
};

const EMBEDDINGS: &str = "/v1/embeddings";

fn vector(item: &Value) -> Vec<f32> {
    serde_json::from_value(item["embedding"].clone()).unwrap()
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

/// `weight` is that of a position, in a text of so many tokens.
fn check_pooling(server: &TestServer, weight: fn(usize, usize) -> f32) {
    let (reference, file) = (Fixture::named("llama").reference(), fs::read(fixtures::path("llama/model.safetensors")));
    let head: Vec<f32> =
        pod_collect_to_vec(SafeTensors::deserialize(&file.unwrap()).unwrap().tensor("lm_head.weight").unwrap().data());
    let vocabulary = reference.logits.len() / reference.tokens.len();
    for lengths in [&[80][..], &[3, 80, 1, 70]] {
        let inputs = Vec::from_iter(lengths.iter().map(|&length| &reference.tokens[..length]));
        let reply = server.post(EMBEDDINGS, json!({ "input": inputs })).json();
        assert_eq!(reply["usage"]["prompt_tokens"], lengths.iter().sum::<usize>());
        for (index, &length) in lengths.iter().enumerate() {
            let embedding = vector(&reply["data"][index]);
            let logits = Vec::from_iter(head.chunks(embedding.len()).map(|row| dot(row, &embedding) as f32));
            let pooled =
                |token| (0..length).map(|at| weight(at, length) * reference.logits[at * vocabulary + token]).sum();
            assert!(cosine(&logits, &Vec::from_iter((0..vocabulary).map(pooled))) > 0.999_99, "{length} tokens");
            assert!((dot(&embedding, &embedding) - 1.0).abs() < 1e-5);
        }
    }
}

#[test]
fn a_text_is_pooled_as_the_model_or_the_flag_says_alone_and_in_a_batch() {
    let with_mean_pooling = |flags| {
        let folder = fixtures::copy("llama");
        let config = json!({ "pooling_mode_mean_tokens": true, "pooling_mode_lasttoken": false });
        fs::create_dir(folder.path().join("1_Pooling")).unwrap();
        fs::write(folder.path().join("1_Pooling/config.json"), config.to_string()).unwrap();
        TestServer::start(folder, flags, |command| command)
    };
    check_pooling(&TestServer::new(""), |position, length| f32::from(position + 1 == length));
    check_pooling(&with_mean_pooling(""), |_, _| 1.0);
    check_pooling(&with_mean_pooling("--pooling weightedmean"), |position, _| position as f32 + 1.0);
    check_pooling(&TestServer::new("--pooling cls"), |position, _| f32::from(position == 0));
}

#[test]
fn an_embedding_is_shortened_on_request_and_bad_input_is_refused() {
    let server = TestServer::new("--context 64");
    let embed = |more| vector(&server.post(EMBEDDINGS, with(json!({ "input": "Hi" }), more)).json()["data"][0]);
    let (whole, short) = (embed(json!({})), embed(json!({ "dimensions": 8 })));
    assert!(cosine(&whole[..8], &short) > 0.999_99 && (dot(&short, &short) - 1.0).abs() < 1e-5);
    for (more, field) in [
        (json!({ "dimensions": 65 }), "dimensions"),
        (json!({ "encoding_format": "int8" }), "encoding_format"),
        (json!({ "input": [] }), "input"),
        (json!({ "input": null }), "input"),
        (json!({ "input": [[1], vec![5; 64]] }), "input"),
    ] {
        server.assert_refused(EMBEDDINGS, with(json!({ "input": "Hi" }), more), field);
    }
}
