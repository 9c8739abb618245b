//! Tests the changes of context and VRAM that `offload plan` advises.

use offload::{
    Change, KvFormat, Model, PlanOptions,
    placement::{Hardware, Tier},
};

use crate::support::fixtures::large_mixture_config;

/// Qwen3-30B-A3B.
fn mixture(quantization: &str) -> Model {
    let mut model = Model::open(large_mixture_config(48).path()).unwrap();
    model.quantize(quantization.parse().unwrap()).unwrap();
    model
}

#[test]
fn the_advised_context_is_the_largest_power_of_two_that_gains_speed() {
    let (model, mut advised) = (mixture("q4_k_m"), Vec::new());
    for (preset, context, kv_format) in [
        ("rtx3060-32g", 32_768, KvFormat::F16),
        ("rtx3060-32g", 20_000, KvFormat::Q8),
        ("rtx4090-64g", 131_072, KvFormat::F16),
        ("rtx5090-128g", 16_384, KvFormat::F16),
    ] {
        let hardware = Hardware::preset(preset).unwrap();
        let plan = |context| {
            model.plan(&hardware, &PlanOptions { context: Some(context), kv_format, ..Default::default() }).unwrap()
        };
        let before = plan(context).predict(0);
        let pays = |&shorter: &usize| {
            let after = plan(shorter).predict(0);
            let decode = after.decode_tokens_per_s / before.decode_tokens_per_s;
            decode >= 1.04 || decode >= 1.0 && after.prefill_tokens_per_s >= 1.04 * before.prefill_tokens_per_s
        };
        let largest = (12..18).rev().map(|power| 1 << power).filter(|&shorter| shorter < context).find(pays);
        let changes = model.advice(&plan(context), 0).into_iter().map(|advice| advice.change);
        let contexts: Vec<Change> = changes.filter(|change| matches!(change, Change::Context(_))).collect();
        assert_eq!(contexts, Vec::from_iter(largest.map(Change::Context)), "{preset} at {context}");
        advised.push(largest);
    }
    assert!(advised.contains(&None) && advised.iter().any(|&context| context > Some(4096)), "{advised:?}");
}

#[test]
fn more_vram_is_counted_over_all_cards() {
    let (model, options) = (mixture("q8_0"), PlanOptions { context: Some(4096), ..PlanOptions::default() });
    let plan = |gib: [u64; 2]| {
        let mut hardware = Hardware::preset("rtx3090x2-64g").unwrap();
        for (card, gib) in Vec::from_iter(hardware.of_tier(Tier::Gpu)).into_iter().zip(gib) {
            hardware.memory_mut(card).budget_bytes = gib << 30;
        }
        model.plan(&hardware, &options).unwrap()
    };
    let [before, after] = [plan([12, 6]), plan([24, 12])];
    let advice = model.advice(&before, 0);
    let more = advice.iter().find(|advice| advice.change == Change::Budget(Tier::Gpu, 36 << 30)).unwrap();
    let gain = after.predict(0).decode_tokens_per_s / before.predict(0).decode_tokens_per_s - 1.0;
    assert!((more.decode_gain - gain).abs() < 1e-9, "{more:?} against {gain}");
}
