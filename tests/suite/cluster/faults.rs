//! Tests that a rank with another model, or one that stops responding, ends the run with an error that names it.

use std::{fs, time::Duration};

use offload::{
    Model, Phase, PlanOptions,
    engine::{Input, Logits},
    placement::SplitKind,
};

use super::ranks::ThreadCluster;
use crate::support::{
    command::assert_mentions,
    fixtures::{self, path},
};

fn refusal(ours: &str, theirs: Model, options: &PlanOptions) -> String {
    let ranks = ThreadCluster::start([theirs]);
    Model::open(path(ours)).unwrap().load(&ranks.machine(), options).err().unwrap().to_string()
}

#[test]
fn another_model_or_other_weights_are_refused() {
    let tuned = fixtures::copy("granitemoe.gguf");
    let mut bytes = fs::read(tuned.path().join("granitemoe.gguf")).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].iter_mut().step_by(4).for_each(|byte| *byte ^= 1);
    fs::write(tuned.path().join("granitemoe.gguf"), bytes).unwrap();
    for theirs in [path("qwen3_moe.gguf"), tuned.path().join("granitemoe.gguf")] {
        let error = refusal("granitemoe.gguf", Model::open(theirs).unwrap(), &PlanOptions::default());
        assert_eq!(error, "rank 1 (host1): its copy of the model differs from that of rank 0");
    }
}

#[test]
fn an_expert_split_of_a_dense_model_and_a_saved_plan_are_refused() {
    let by_experts = PlanOptions { split: Some(SplitKind::Experts), ..PlanOptions::default() };
    let saved = PlanOptions { saved: Some("plan.json".into()), ..PlanOptions::default() };
    for (options, cause) in [(by_experts, "has no experts"), (saved, "for one machine")] {
        assert_mentions(&refusal("llama", Model::open(path("llama")).unwrap(), &options), &[cause]);
    }
}

#[test]
fn a_silent_rank_fails_the_step_that_waits_for_it_and_all_later_ones() {
    for (split, phase) in [(SplitKind::Layers, Phase::Prefill), (SplitKind::Experts, Phase::Decode)] {
        let open = || Model::open(path("granitemoe")).unwrap();
        let ranks = ThreadCluster::start([open()]);
        let options = PlanOptions { split: Some(split), ..PlanOptions::default() };
        let mut engine = open().load(&ranks.machine(), &options).unwrap();
        let input = Input { sequence: engine.create_sequence(), tokens: &[1, 2], phase, logits: Logits::Last };
        engine.step(&[input], |_| {}).unwrap();
        ranks.set_disconnected(true);
        ranks.cluster().set_patience(Duration::from_millis(300));
        for _ in 0..2 {
            let error = engine.step(&[input], |_| panic!("there can be no logits")).unwrap_err();
            assert_mentions(&error.to_string(), &["rank 1 (host1) has fallen silent"]);
        }
        ranks.set_disconnected(false);
    }
}
