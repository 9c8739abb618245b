//! Tests the sampler against transformers' logits processors and the definition of each setting.

use std::collections::BTreeSet;

use offload::text::{Sampler, Sampling, TextError};
use serde_json::from_value;

use crate::{
    support::json::read_json,
    text::tokenizers::{folder_with, items, metadata, text_fixture},
};

fn drawn(settings: Sampling, logits: &[f32], draws: usize) -> Vec<u32> {
    let mut sampler =
        Sampler::new(&Sampling { seed: Some(1), ..Sampling::default() }.or(settings), logits.len()).unwrap();
    (0..draws).map(|_| sampler.sample(logits).unwrap()).collect()
}

fn with_temperature(temperature: f32) -> Sampling {
    Sampling { temperature: Some(temperature), ..Sampling::default() }
}

#[test]
fn token_frequencies_match_the_probabilities_of_transformers() {
    const DRAWS: u64 = 10_000;
    let recording = read_json(&text_fixture("sampling.json"));
    let logits: Vec<f32> = from_value(recording["logits"].clone()).unwrap();
    let seen: Vec<u32> = from_value(recording["seen"].clone()).unwrap();
    for case in items(&recording["cases"]) {
        let number = |key: &str| case[key].as_f64().map(|value| value as f32);
        let settings = Sampling {
            temperature: number("temperature"),
            top_k: number("top_k").map(|count| count as usize),
            top_p: number("top_p"),
            min_p: number("min_p"),
            repeat_penalty: number("repeat_penalty"),
            seed: None,
        };
        let mut counts = vec![0.0; logits.len()];
        for seed in 0..DRAWS {
            let mut sampler = Sampler::new(&Sampling { seed: Some(seed), ..settings }, logits.len()).unwrap();
            sampler.observe(&seen);
            counts[sampler.sample(&logits).unwrap() as usize] += 1.0;
        }
        for (count, probability) in counts.iter().zip(items(&case["probabilities"])) {
            let expected = probability.as_f64().unwrap() * DRAWS as f64;
            let allowed = if expected == 0.0 { 0.0 } else { 4.0 * expected.sqrt() + 2.0 };
            assert!((count - expected).abs() <= allowed, "{settings:?}: {count} draws for {expected}");
        }
    }
}

/// The sampler runs an exponential race between the tokens, and each draw must get fresh random times.
#[test]
fn draws_in_a_row_are_independent() {
    const DRAWS: usize = 40_000;
    let probabilities = [0.5, 0.3, 0.15, 0.05_f32];
    let mut counts = [[0.0; 4]; 4];
    for pair in drawn(Sampling::default(), &probabilities.map(f32::ln), 2 * DRAWS).chunks(2) {
        counts[pair[0] as usize][pair[1] as usize] += 1.0;
    }
    for (first, second) in (0..4).flat_map(|first| (0..4).map(move |second| (first, second))) {
        let expected = probabilities[first] * probabilities[second] * DRAWS as f32;
        assert!((counts[first][second] - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?}");
    }
}

#[test]
fn top_k_keeps_what_a_full_sort_keeps() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..30 {
        let logits: Vec<f32> = (0..random.usize(10..700)).map(|_| random.i8(-99..0).into()).collect();
        let mut sorted: Vec<u32> = (0..logits.len() as u32).collect();
        sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let count = random.usize(1..9);
        let kept = drawn(Sampling { top_k: Some(count), ..with_temperature(1e6) }, &logits, 200);
        assert_eq!(BTreeSet::from_iter(&kept), BTreeSet::from_iter(&sorted[..count]));
        assert_eq!(drawn(with_temperature(0.0), &logits, 1), sorted[..1]);
    }
}

#[test]
fn the_penalty_counts_the_tokens_drawn() {
    let settings = Sampling { repeat_penalty: Some(2.0), ..with_temperature(0.0) };
    assert_eq!(drawn(settings, &[3.0, 4.0, 1.0], 3), [1, 0, 1]);
}

#[test]
fn a_seed_fixes_the_draws() {
    let draws = |seed| {
        let mut sampler = Sampler::new(&Sampling { seed, ..Sampling::default() }, 100).unwrap();
        [(); 20].map(|()| sampler.sample(&[0.0; 100]).unwrap())
    };
    assert_eq!(draws(Some(5)), draws(Some(5)));
    assert_ne!(draws(Some(5)), draws(Some(6)));
    assert_ne!(draws(None), draws(None));
}

#[test]
fn extreme_logits_and_settings_still_give_the_likeliest_token() {
    let plain = Sampling::default();
    let (narrowest, strictest) = (Sampling { top_p: Some(0.0), ..plain }, Sampling { min_p: Some(1.0), ..plain });
    for settings in [with_temperature(0.0), with_temperature(1e-40), narrowest, strictest] {
        assert_eq!(drawn(settings, &[f32::NAN, 1.0, 1.5, f32::NEG_INFINITY], 20), [2; 20], "{settings:?}");
    }
    for settings in [plain, with_temperature(f32::MAX), Sampling { top_k: Some(2), top_p: Some(0.9), ..plain }] {
        assert_eq!(drawn(settings, &[f32::NAN, 1.0, f32::INFINITY], 20), [2; 20], "{settings:?}");
        let result = Sampler::new(&settings, 2).unwrap().sample(&[f32::NAN, f32::NEG_INFINITY]);
        assert!(matches!(result, Err(TextError::NoCandidate)));
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    let plain = Sampling::default();
    for (settings, name) in [
        (with_temperature(-1.0), "temperature"),
        (with_temperature(f32::NAN), "temperature"),
        (Sampling { top_p: Some(1.5), ..plain }, "top-p"),
        (Sampling { min_p: Some(-0.1), ..plain }, "min-p"),
        (Sampling { repeat_penalty: Some(0.0), ..plain }, "penalty"),
    ] {
        assert!(Sampler::new(&settings, 9).err().unwrap().to_string().contains(name));
    }
}

#[test]
fn defaults_come_from_the_model_and_are_overridden_one_by_one() {
    let of = |config| Sampling::from_folder(folder_with(&[("generation_config.json", config)]).path()).unwrap();
    let top_50 = |temperature| Sampling { top_k: Some(50), ..with_temperature(temperature) };
    assert_eq!(of(r#"{"temperature": 0.7}"#), top_50(0.0));
    assert_eq!(of(r#"{"do_sample": true}"#), top_50(1.0));
    assert_eq!(of(r#"{"do_sample": true, "top_k": null}"#).top_k, Some(0));

    let model = of(r#"{"do_sample": true, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}"#);
    let expected = Sampling { top_p: Some(0.9), repeat_penalty: Some(1.1), ..top_50(0.2) };
    assert_eq!(with_temperature(0.2).or(model), expected);

    let of_gguf = |name| Sampling::from_gguf(&metadata(name)).unwrap();
    assert_eq!(of_gguf("byte-level.gguf"), Sampling { top_p: Some(0.75), ..top_50(0.5) });
    let documented = Sampling { top_k: Some(40), top_p: Some(0.95), min_p: Some(0.05), ..with_temperature(0.8) };
    assert_eq!(of_gguf("sentencepiece.gguf"), documented);
    assert_eq!(Sampling::from_folder(&text_fixture("byte-level")).unwrap(), documented);
}
