//! Tests that speculative decoding with an MTP head or a draft model changes no token, and recomputes no row.

use offload::{
    Generation, Generator, Phase, Prompt, Request, Speculation,
    engine::{Engine, Input, Logits, StepOptions},
    internals::placement::{GraphId, Limits, Port},
    text::{Conversation, Sampling, Turn},
};
use offload_backends::gpu::Api;
use serde_json::json;

use super::generation::{assert_batched_tokens, random_prompt, repetitive, tokens_alone};
use crate::{
    gpu::{
        apis::on_both_apis,
        rig::{GpuFit, GpuRig, asking_for},
    },
    support::{
        fixtures::{Fixture, cpu, limits, load},
        heads::{self, first_drafts, next_draft},
        test_model::{TestModel, answer, greedy},
    },
};

on_both_apis!(recurrent_states_rewind_to_any_draft_on_a_gpu, a_head_drafts_on_a_gpu);

/// Each model, with its separate draft model if it has no built-in head. They include recurrent states and sliding
/// windows.
const PAIRS: [(&str, Option<&str>); 9] = [
    ("qwen3_5_moe-mtp", None),
    ("qwen4_exp-mtp", None),
    ("deepseek_v4-mtp", None),
    ("nemotron3-mtp", None),
    ("glm_moe_dsa-mtp", None),
    ("gemma4-mtp", Some("gemma4-mtp-assistant")),
    ("granitemoe", Some("qwen3_5")),
    ("qwen3_5", Some("gpt_oss")),
    ("gemma4", Some("granitemoe")),
];

fn drafting<'a>((model, draft): (&'a str, Option<&'a str>), drafts: usize) -> TestModel<'a> {
    TestModel { draft, speculation: Speculation::Fixed(drafts), ..TestModel::new(model) }
}

#[test]
fn a_drafter_gives_the_same_tokens_greedy_or_sampled() {
    for pair in PAIRS {
        let (mut plain, mut drafted, mut accepted) = (TestModel::new(pair.0).load(), 0, 0);
        for (seed, temperature, drafts) in [(1, 0.0, 5), (2, 0.7, 3), (3, 3.0, 1)] {
            let (prompt, request) = (random_prompt(70, seed), repetitive(100, temperature));
            let got = answer(&mut drafting(pair, drafts).load(), &prompt, &request);
            assert_eq!(got.token_ids, answer(&mut plain, &prompt, &request).token_ids, "{pair:?} at {temperature}");
            (drafted, accepted) = (drafted + got.savings.drafted_tokens, accepted + got.savings.accepted_tokens);
        }
        assert!(0 < accepted && accepted < drafted, "{pair:?}: {accepted} of {drafted}");
    }
}

#[test]
fn a_drafter_gives_the_same_tokens_batched_and_from_the_prefix_cache() {
    for pair in PAIRS {
        let prompts: Vec<Prompt> = (0..5).map(|seed| random_prompt(20 + 31 * seed, seed as u64 / 2)).collect();
        let request = repetitive(40, 0.7);
        let expected = tokens_alone(pair.0, &prompts, &request);
        // A cache of one short context cannot hold them all, so requests must wait and be preempted.
        for (context, sequences) in [(1024, None), (320, Some(1))] {
            let mut generator = TestModel { parallel: 5, context, sequences, ..drafting(pair, 2) }.load();
            let case = format!("{pair:?}, context {context}");
            assert_batched_tokens(&mut generator, &prompts, &request, &expected, &case);
        }
    }
}

#[test]
fn drafts_keep_to_a_grammar_and_run_from_disk() {
    let schema = json!({ "type": "array", "items": { "enum": [10, 11, 12] }, "minItems": 9, "maxItems": 9 });
    let conversation =
        Conversation { turns: vec![Turn::User("List".into())], schema: Some(schema), ..Default::default() };
    let template = "{% for message in messages %}{{ message.content }}{% endfor %}";
    let request = Request { ignore_eos: false, ..greedy(200) };
    let [plain, drafted] = [TestModel::new(PAIRS[0].0), drafting(PAIRS[0], 3)].map(|test_model| {
        let mut generator = TestModel {
            template,
            pin: (test_model.speculation != Speculation::Off).then_some("*_exps*=disk"),
            ..test_model
        }
        .load();
        let prompt = generator.prompter().conversation(&conversation).unwrap();
        answer(&mut generator, &prompt, &request)
    });
    assert!(drafted.savings.drafted_tokens > 0 && drafted.token_ids == plain.token_ids);
    assert_eq!(serde_json::from_str::<Vec<u32>>(&drafted.text).unwrap().len(), 9);
}

/// The drafter samples with the model's own random numbers, so even sampled drafts are all accepted.
#[test]
fn a_model_that_drafts_for_itself_is_never_wrong_even_from_the_cache() {
    for model in ["granitemoe", "qwen3_5", "gpt_oss"] {
        let mut generator = drafting((model, Some(model)), 3).load();
        let sampling = Sampling { temperature: Some(1.0), seed: Some(7), ..Sampling::default() };
        for length in [100, 150, 70] {
            let got = answer(&mut generator, &random_prompt(length, 0), &Request { sampling, ..greedy(81) });
            assert_eq!([got.savings.drafted_tokens, got.savings.accepted_tokens], [60, 60], "{model}, {length}");
        }
    }
}

/// How many drafts a head gets right, at two per step, when it reads the whole text afresh for each step.
fn correct_drafts(engine: &mut Engine, tokens: &[u32], prompt_length: usize) -> usize {
    let likeliest = |logits: &[f32]| {
        let last = &logits[logits.len() - 101..];
        (10..13).max_by(|&a: &u32, &b| last[a as usize].total_cmp(&last[b as usize])).unwrap()
    };
    let (mut known, mut all) = (prompt_length + 1, 0);
    while known + 1 < tokens.len() {
        let sequence = engine.create_sequence();
        let [_, first] = first_drafts(engine, (sequence, Phase::Prefill), &tokens[..known], None);
        let second = next_draft(engine, sequence, likeliest(&first.logits), &first);
        engine.release(sequence).unwrap();
        let drafts = [first, second].map(|outputs| likeliest(&outputs.logits));
        let right = drafts.iter().zip(&tokens[known..tokens.len() - 1]).take_while(|(a, b)| a == b).count();
        known += right + 1;
        all += right;
    }
    all
}

#[test]
fn a_head_gets_the_right_hidden_states_in_decode_and_from_the_prefix_cache() {
    for pair in [PAIRS[0], PAIRS[2], PAIRS[4], PAIRS[5]] {
        let mut engine = load(&heads::network(&heads::open(pair.0, false)), &cpu(), &limits());
        let (mut generator, mut tokens) =
            (TestModel { kv_format: limits().kv_format, ..drafting(pair, 2) }.load(), Vec::new());
        for turn in 0..2 {
            tokens.extend(random_prompt(36, turn).token_ids);
            let (length, prompt) = (tokens.len(), Prompt::from_tokens(tokens.clone()));
            let got = answer(&mut generator, &prompt, &repetitive(27, 0.0));
            tokens.extend(&got.token_ids);
            assert_eq!(
                got.savings.accepted_tokens,
                correct_drafts(&mut engine, &tokens, length),
                "{pair:?}, turn {turn}"
            );
        }
    }
}

/// How many decode rows the text model has computed.
fn rows_run(generator: &Generator) -> usize {
    let records = generator.engine().timings().records().iter();
    records.filter(|record| record.segment == 0 && record.load.phase == Phase::Decode).map(|it| it.load.rows).sum()
}

#[test]
fn a_recurrent_model_recomputes_no_row_after_a_rejected_draft() {
    for pair in [PAIRS[0], PAIRS[1], PAIRS[3], ("qwen3_5", None)] {
        let mut generator = drafting(pair, 3).load();
        generator.keep_records();
        let Generation { savings, .. } = answer(&mut generator, &random_prompt(40, 0), &repetitive(100, 1.0));
        let wrong = savings.drafted_tokens - savings.accepted_tokens;
        assert!(wrong > 10 && savings.accepted_tokens > 0, "{pair:?}");
        assert_eq!(rows_run(&generator), 99 + wrong, "{pair:?}");
    }
}

/// Two sequences verify drafts of four tokens whose last few are wrong, and are truncated. The logits must match the
/// reference.
fn check_rewinds(fixture: Fixture, engine: &mut Engine) {
    let (reference, sequences) = (fixture.reference(), [(); 2].map(|()| engine.create_sequence()));
    let (mut logits, options) =
        ([Vec::new(), Vec::new()], StepOptions { checks_drafts: true, ..StepOptions::default() });
    for turn in 0..10 {
        let accepted = [1 + turn % 4, 4 - turn % 3];
        let held = sequences.map(|sequence| engine.sequence_len(sequence).unwrap());
        let drafts = [0, 1].map(|index| {
            [0, 1, 2, 3].map(|row| (reference.tokens[held[index] + row] + u32::from(row >= accepted[index])) % 101)
        });
        let input = |index: usize| Input {
            sequence: sequences[index],
            tokens: &drafts[index],
            phase: Phase::Decode,
            logits: Logits::All,
        };
        let stepped = engine.step_graph(GraphId::TEXT, &[input(0), input(1)], &[], options, |row| {
            if row.port == Port::Logits && row.token < accepted[row.input] {
                logits[row.input].extend_from_slice(row.values);
            }
        });
        stepped.unwrap();
        for index in 0..2 {
            let kept = held[index] + accepted[index];
            assert_eq!(engine.truncate(sequences[index], kept), Ok(kept));
        }
    }
    for logits in logits {
        let distance = heads::distance(&reference.logits[..logits.len()], &logits);
        assert!(distance <= fixture.bar, "{} is off by {distance} of the range", fixture.name);
    }
}

/// Gated DeltaNet, Kimi delta attention, Mamba-2 and the n-grams' convolution.
const RECURRENT: [&str; 4] = ["qwen3_5", "ling", "granite4-h", "qwen4_exp"];

fn for_two() -> Limits {
    Limits { sequences: 2, ..limits() }
}

#[test]
fn recurrent_states_rewind_to_any_draft_on_the_cpu() {
    for fixture in RECURRENT.map(Fixture::named) {
        check_rewinds(fixture, &mut load(&fixture.network(), &cpu(), &for_two()));
    }
}

fn recurrent_states_rewind_to_any_draft_on_a_gpu(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    for fixture in RECURRENT.map(Fixture::named) {
        check_rewinds(fixture, &mut rig.engine(&fixture.network(), &for_two(), GpuFit::Resident));
    }
    Some(())
}

fn a_head_drafts_on_a_gpu(api: Api) -> Option<()> {
    let _rig = GpuRig::new(api)?;
    let (prompt, request, kv_format) = (random_prompt(40, 0), repetitive(20, 0.0), limits().kv_format);
    let on_cpu = answer(&mut TestModel { kv_format, ..drafting(PAIRS[0], 2) }.load(), &prompt, &request);
    let mut generator = TestModel { kv_format, devices: asking_for(api), ..drafting(PAIRS[0], 2) }.load();
    let on_gpu = answer(&mut generator, &prompt, &request);
    assert!(generator.engine().plan().homes().iter().any(|&home| home != offload::placement::DeviceId::HOST));
    assert_eq!((on_gpu.token_ids, on_gpu.savings), (on_cpu.token_ids, on_cpu.savings));
    Some(())
}
