//! Tests that speculative decoding, continuous batching and the prefix cache save work and change no token.

use std::{collections::HashMap, ops::ControlFlow};

use fastrand::Rng;
use offload::{
    Event, Generation, Generator, Prompt, Request, Speculation,
    text::{Conversation, Said, Sampling, Turn},
};

use crate::support::test_model::{TestModel, answer, greedy};

/// Models with experts, recurrent states, a sliding window, shared KV caches and n-grams.
const MODELS: [&str; 6] = ["granitemoe", "qwen3_5", "granite4-h", "gpt_oss", "gemma4", "qwen4_exp"];

pub fn random_prompt(length: usize, seed: u64) -> Prompt {
    let mut rng = Rng::with_seed(seed);
    Prompt::from_tokens((0..length).map(|_| rng.u32(5..101)).collect())
}

/// A request that is biased to three tokens, so that drafts are often right and often wrong.
pub fn repetitive(tokens: usize, temperature: f32) -> Request {
    let sampling = Sampling { temperature: Some(temperature), seed: Some(1), ..Sampling::default() };
    Request { sampling, logit_bias: vec![(10, 100.0), (11, 100.0), (12, 100.0)], ..greedy(tokens) }
}

/// Submits one more prompt before each step, and returns all the answers.
pub fn answer_batched(generator: &mut Generator, prompts: &[Prompt], request: &Request) -> Vec<Generation> {
    let (mut ids, mut ended) = (Vec::new(), HashMap::new());
    while ended.len() < prompts.len() {
        if let Some(prompt) = prompts.get(ids.len()) {
            ids.push(generator.submit(prompt.clone(), request).unwrap());
        }
        let on_event = |id, event: Event<'_>| {
            if let Event::Ended(generation) = event {
                ended.insert(id, generation.unwrap());
            }
        };
        generator.step(on_event).unwrap();
    }
    assert!(generator.is_idle());
    ids.iter().map(|id| ended[id].clone()).collect()
}

/// The tokens that `model` answers each prompt with, one prompt at a time and without drafts.
pub fn tokens_alone(model: &str, prompts: &[Prompt], request: &Request) -> Vec<Vec<u32>> {
    let mut generator = TestModel::new(model).load();
    prompts.iter().map(|prompt| answer(&mut generator, prompt, request).token_ids).collect()
}

/// Fails unless batched prompts get the `expected` tokens, twice. The second round may use the prefix cache.
#[track_caller]
pub fn assert_batched_tokens(
    generator: &mut Generator,
    prompts: &[Prompt],
    request: &Request,
    expected: &[Vec<u32>],
    case: &str,
) {
    for round in 0..2 {
        let answers = answer_batched(generator, prompts, request);
        let tokens = Vec::from_iter(answers.into_iter().map(|answer| answer.token_ids));
        assert_eq!(tokens, expected, "{case}, round {round}");
    }
}

#[test]
fn speculation_gives_the_same_tokens_greedy_or_sampled() {
    for model in MODELS {
        let mut plain = TestModel::new(model).load();
        let (mut drafted, mut accepted) = (0, 0);
        for (seed, temperature, draft_tokens) in [(1, 0.0, 100), (2, 0.7, 4), (3, 3.0, 1)] {
            let (prompt, request) = (random_prompt(40, seed), repetitive(150, temperature));
            let expected = answer(&mut plain, &prompt, &request);
            assert_eq!(expected.savings.drafted_tokens, 0);
            // How many `Auto` drafts depends on the clock, so only the others are counted.
            let [_, fixed] = [Speculation::Auto, Speculation::Fixed(draft_tokens)].map(|speculation| {
                let got = answer(&mut TestModel { speculation, ..TestModel::new(model) }.load(), &prompt, &request);
                assert_eq!(got.token_ids, expected.token_ids, "{model} at temperature {temperature}, {speculation:?}");
                got.savings
            });
            (drafted, accepted) = (drafted + fixed.drafted_tokens, accepted + fixed.accepted_tokens);
        }
        assert!(0 < accepted && accepted < drafted, "{model}: {accepted} of {drafted}");
    }
}

#[test]
fn an_answer_is_the_same_alone_in_a_batch_of_eight_and_from_the_prefix_cache() {
    for model in MODELS {
        let prompts: Vec<Prompt> = (0..8).map(|seed| random_prompt(20 + 17 * seed, seed as u64)).collect();
        let expected = tokens_alone(model, &prompts, &greedy(60));
        // A cache of one short context cannot hold them all, so requests must wait and be preempted.
        for (context, sequences) in [(1024, None), (320, Some(1))] {
            let test_model = TestModel {
                parallel: 8,
                speculation: Speculation::Fixed(3),
                context,
                sequences,
                ..TestModel::new(model)
            };
            let case = format!("{model}, context {context}");
            assert_batched_tokens(&mut test_model.load(), &prompts, &greedy(60), &expected, &case);
        }
    }
}

fn random_letters(count: usize, seed: u64) -> String {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| rng.alphabetic()).collect()
}

fn prompt_of(generator: &Generator, turns: &[Turn]) -> Prompt {
    generator.prompter().conversation(&Conversation { turns: turns.to_vec(), ..Conversation::default() }).unwrap()
}

/// How many tokens of the prompt were cached, after a check that a fresh model answers the same.
fn cached_tokens_of(generator: &mut Generator, model: &str, turns: &[Turn]) -> usize {
    let prompt = prompt_of(generator, turns);
    let got = answer(generator, &prompt, &greedy(12));
    assert_eq!(got.token_ids, answer(&mut TestModel::new(model).load(), &prompt, &greedy(12)).token_ids, "{model}");
    got.savings.cached_tokens
}

#[test]
fn a_second_turn_prefills_only_new_tokens_although_the_template_strips_thinking() {
    for model in MODELS {
        let mut generator = TestModel::new(model).load();
        let mut turns = vec![Turn::System(random_letters(100, 0)), Turn::User(random_letters(150, 1))];
        assert_eq!(cached_tokens_of(&mut generator, model, &turns), 0);
        for turn in 0..3 {
            // All but the `<think>` and the newline that the template added.
            let kept = prompt_of(&generator, &turns).token_ids.len() - 2;
            let said = Said { thinking: "hm".into(), text: random_letters(20, turn), calls: Vec::new() };
            turns.extend([Turn::Assistant(said), Turn::User(random_letters(30, turn))]);
            assert_eq!(cached_tokens_of(&mut generator, model, &turns), kept, "{model}, turn {turn}");
        }
    }
}

#[test]
fn a_system_message_whose_end_changes_is_reused_up_to_the_change() {
    for model in MODELS {
        let mut generator = TestModel::new(model).load();
        let on = |day: &str| [Turn::System(random_letters(400, 0) + day), Turn::User(random_letters(50, 1))];
        let until_change = 1 + "system\n".len() + 400;
        cached_tokens_of(&mut generator, model, &on("Monday"));
        let first_change = cached_tokens_of(&mut generator, model, &on("Tuesday"));
        assert!((until_change - 128..=until_change).contains(&first_change), "{model}: {first_change}");
        assert_eq!(cached_tokens_of(&mut generator, model, &on("Friday")), until_change, "{model}");
    }
}

#[test]
fn a_long_conversation_stays_cached_through_side_requests_and_a_cancelled_one() {
    for model in MODELS {
        let mut generator = TestModel { parallel: 2, sequences: Some(1), ..TestModel::new(model) }.load();
        let mut turns = vec![Turn::User(random_letters(600, 0))];
        cached_tokens_of(&mut generator, model, &turns);
        let kept = prompt_of(&generator, &turns).token_ids.len() - 2;
        for seed in 1..9 {
            let side = prompt_of(&generator, &[Turn::User(random_letters(10, seed))]);
            answer(&mut generator, &side, &greedy(5));
        }
        turns.push(Turn::Assistant(Said { text: "ok".into(), ..Said::default() }));
        let abandoned = prompt_of(&generator, &[&turns[..], &[Turn::User(random_letters(100, 1))]].concat());
        generator.stream(&abandoned, &greedy(50), |_| ControlFlow::Break(())).unwrap();
        turns.push(Turn::User(random_letters(30, 2)));
        let found = cached_tokens_of(&mut generator, model, &turns);
        assert!(found >= kept, "{model}: {found} of {kept}");
    }
}

#[test]
fn a_cancelled_request_frees_its_slot() {
    let mut generator = TestModel { parallel: 1, ..TestModel::new("granitemoe") }.load();
    let [first, second] = [0, 1].map(|seed| generator.submit(random_prompt(10, seed), &greedy(500)).unwrap());
    generator.step(|_, _| {}).unwrap();
    assert_eq!(generator.under_way(), [1, 1]);
    assert_eq!(generator.cancel(first).unwrap().unwrap().token_ids.len(), 1);
    assert!(generator.cancel(first).is_none());
    generator.step(|id, _| assert_eq!(id, second)).unwrap();
    assert_eq!(generator.under_way(), [1, 0]);
}

#[test]
fn penalties_count_the_tokens_of_the_answer() {
    let mut generator = TestModel::new("granitemoe").load();
    // The biases dwarf the model's own logits.
    let request = Request { logit_bias: vec![(10, 4500.0), (11, 3000.0)], ..greedy(5) };
    let mut tokens = |presence_penalty, frequency_penalty| {
        let request = Request { presence_penalty, frequency_penalty, ..request.clone() };
        answer(&mut generator, &Prompt::from_tokens(vec![10, 10]), &request).token_ids
    };
    assert_eq!(tokens(0.0, 1000.0), [10, 10, 11, 10, 11]);
    assert_eq!(tokens(2000.0, 0.0), [10, 11, 10, 10, 10]);
}

/// How many steps a prompt of `length` takes, while each of `clients` sends prompts of its length back to back. Answers
/// have one token, so nothing decodes and timing cannot affect a step's size.
fn prefill_steps_among(length: usize, clients: &[usize]) -> usize {
    let mut generator = TestModel { parallel: 8, context: 4096, ..TestModel::new("granitemoe") }.load();
    let (mut lengths, mut ended) = (HashMap::new(), clients.to_vec());
    let (mut seed, mut watched) = (0, None);
    for step in 1..100 {
        for length in ended.drain(..) {
            seed += 1;
            lengths.insert(generator.submit(random_prompt(length, seed), &greedy(1)).unwrap(), length);
        }
        let watched = *watched.get_or_insert_with(|| generator.submit(random_prompt(length, 0), &greedy(1)).unwrap());
        let mut is_done = false;
        let on_event = |id, event: Event<'_>| {
            if let Event::Ended(_) = event {
                is_done |= id == watched;
                ended.extend(lengths.get(&id));
            }
        };
        generator.step(on_event).unwrap();
        if is_done {
            return step;
        }
    }
    panic!("a prompt of {length} tokens starves among {clients:?}");
}

#[test]
fn a_long_prompt_takes_at_most_twice_its_steps_under_a_flow_of_short_ones() {
    let alone = prefill_steps_among(1500, &[]);
    for clients in [&[600; 3][..], &[100; 7]] {
        let among = prefill_steps_among(1500, clients);
        assert!(among <= 2 * alone, "{among} steps among {clients:?}, and {alone} alone");
    }
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one_and_a_middling_one_does_not_starve() {
    assert_eq!(prefill_steps_among(100, &[3000]), 1);
    // Once those before it have ended, it has a quarter of each step of 512 rows.
    assert!(prefill_steps_among(640, &[1000, 130, 130, 130]) <= 3 + 5);
}

#[test]
fn a_stream_decodes_in_every_step_of_a_long_prefill() {
    let mut generator = TestModel { parallel: 2, context: 2048, ..TestModel::new("granitemoe") }.load();
    let stream = generator.submit(random_prompt(10, 0), &greedy(2000)).unwrap();
    generator.step(|_, _| {}).unwrap();
    generator.submit(random_prompt(1500, 1), &greedy(1)).unwrap();
    let mut steps = 1;
    while generator.under_way() != [1, 0] {
        generator.step(|_, _| {}).unwrap();
        steps += 1;
    }
    assert_eq!(generator.cancel(stream).unwrap().unwrap().token_ids.len(), steps);
}

#[test]
fn a_scored_prompt_has_the_log_probabilities_of_the_answer_that_it_repeats() {
    for name in ["qwen3_5-mtp", "gpt_oss", "deepseek_v4"] {
        let mut generator = TestModel { speculation: Speculation::Fixed(2), ..TestModel::new(name) }.load();
        let request = Request { logprobs: Some(2), scores_prompt: true, ..greedy(100) };
        let generated = answer(&mut generator, &Prompt::from_tokens(vec![7, 8, 9]), &request).logprobs;
        let prompt = Prompt::from_tokens(generated.iter().map(|scored| scored.token).collect());
        let scored = answer(&mut generator, &prompt, &Request { max_tokens: Some(0), ..request }).logprobs;
        assert_eq!((scored.len(), scored), (103, generated), "{name}");
    }
}
