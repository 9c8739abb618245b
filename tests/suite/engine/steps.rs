//! Tests the engine's steps, forks and truncation, and that logits do not depend on batch size or thread count.

use offload::engine::{EngineError, Input, Logits};
use offload_kernels::{KvFormat, Phase, cpu::Isa};

use crate::support::rig::{CpuRig, LogitBits, append, logits};

const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];

#[test]
fn logits_are_identical_for_any_chunk_length_batch_size_and_thread_count() {
    let cases = [
        ("granitemoe", KvFormat::F16),
        ("qwen3_moe.gguf", KvFormat::Q8),
        ("mistral", KvFormat::F32),
        ("llama-q8_0.gguf", KvFormat::F16),
        ("llama-bf16", KvFormat::F16),
        ("longcat_flash", KvFormat::Q8),
        ("glm_moe_dsa", KvFormat::Q8),
        ("ling", KvFormat::F16),
        ("nemotron3", KvFormat::F16),
        ("deepseek_v4", KvFormat::F16),
        ("glm5_next", KvFormat::F16),
        ("qwen3_5_moe.gguf", KvFormat::F16),
        ("gpt_oss", KvFormat::F16),
        ("gemma4", KvFormat::F16),
    ];
    for (fixture, kv_format) in cases {
        let mut rig = CpuRig::new(fixture);
        rig.limits.kv_format = kv_format;
        // Long enough that a generated row's attention comes in parts, and a batch in blocks.
        let tokens = rig.tokens(300, 0);
        let expected = PHASES.map(|phase| logits(&mut rig.engine(), &tokens, phase, 1));
        for (chunk, batch_rows, threads) in [(300, 512, 3), (300, 37, 2), (64, 512, 1), (7, 5, 4)] {
            let mut other = CpuRig { limits: rig.limits.clone(), ..CpuRig::new(fixture) };
            (other.limits.batch_rows, other.processor.threads) = (batch_rows, threads);
            for (phase, expected) in PHASES.into_iter().zip(&expected) {
                let same = logits(&mut other.engine(), &tokens, phase, chunk) == *expected;
                assert!(same, "{fixture}, {phase:?}: chunks of {chunk}, batches of {batch_rows}, {threads} threads");
            }
        }
    }
}

#[test]
fn a_prompt_has_the_same_logits_at_every_length() {
    for fixture in ["llama-q8_0.gguf", "qwen3_moe-mixed", "llama-bf16"] {
        let rig = CpuRig::new(fixture);
        let (tokens, mut engine) = (rig.tokens(257, 0), rig.engine());
        let expected = logits(&mut engine, &tokens, Phase::Prefill, tokens.len());
        // Every tile's height, and either side of a KV page and of a block of rows.
        for length in (1..=34).chain([47, 48, 49, 63, 64, 65, 128, 255, 256]) {
            let same = logits(&mut engine, &tokens[..length], Phase::Prefill, length) == expected[..length];
            assert!(same, "{fixture}, {length} tokens");
        }
    }
}

#[test]
fn phases_instruction_sets_and_kv_formats_agree_closely_on_a_long_sequence() {
    let mut rig = CpuRig::new("qwen3");
    let tokens = rig.tokens(600, 1);
    rig.limits.kv_format = KvFormat::F32;
    let floats = |bits: LogitBits| -> Vec<f32> { bits.concat().into_iter().map(f32::from_bits).collect() };
    let exact = floats(logits(&mut rig.engine(), &tokens, Phase::Prefill, 600));
    let range = 2.0 * exact.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for isa in Isa::available() {
        for (kv_format, bound) in [(KvFormat::F32, 1e-5), (KvFormat::F16, 2e-3), (KvFormat::Q8, 3e-2)] {
            (rig.processor.isa, rig.limits.kv_format) = (isa, kv_format);
            let ours = floats(logits(&mut rig.engine(), &tokens, Phase::Decode, 600));
            let worst = ours.iter().zip(&exact).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
            assert!(worst <= bound * range, "{kv_format} on {isa}: {worst} of {range}");
        }
    }
}

#[test]
fn a_step_that_mixes_sequences_and_phases_gives_each_its_own_logits() {
    let mut rig = CpuRig::new("granitemoe");
    (rig.limits.sequences, rig.limits.batch_rows, rig.limits.logit_rows) = (2, 50, 4);
    let mut engine = rig.engine();
    let cases = [
        (70, Phase::Prefill, Logits::Last),
        (0, Phase::Prefill, Logits::Last),
        (9, Phase::Prefill, Logits::All),
        (30, Phase::Prefill, Logits::None),
        (1, Phase::Decode, Logits::Last),
        (11, Phase::Decode, Logits::All),
        (3, Phase::Prefill, Logits::Last),
    ];
    let tokens = cases.map(|(count, ..)| rig.tokens(count, count as u64));
    let (mut inputs, mut expected) = (Vec::new(), Vec::new());
    for (index, ((count, phase, wanted), tokens)) in cases.into_iter().zip(&tokens).enumerate() {
        let alone = logits(&mut engine, tokens, phase, 100).into_iter().enumerate();
        let asked = alone.filter(|(token, _)| wanted == Logits::All || wanted == Logits::Last && token + 1 == count);
        expected.extend(asked.map(|(token, row)| (index, token, row)));
        inputs.push(Input { sequence: engine.create_sequence(), tokens, phase, logits: wanted });
    }
    let mut rows = Vec::new();
    engine.step(&inputs, |row| rows.push((row.input, row.token, bytemuck::cast_slice(row.values).to_vec()))).unwrap();
    assert!(rows == expected);
}

#[test]
fn forks_and_truncated_sequences_continue_as_fresh_ones_would() {
    let mut rig = CpuRig::new("qwen3_moe");
    rig.limits.sequences = 2;
    let mut engine = rig.engine();
    let stem = rig.tokens(150, 0);
    // In mid-page, at a page's edge, and from nothing.
    for (kept, seed) in [(150, 1), (128, 2), (70, 3), (0, 4)] {
        let parent = engine.create_sequence();
        append(&mut engine, parent, &stem, Phase::Prefill, 150);
        let fork = engine.fork(parent).unwrap();
        engine.truncate(fork, kept).unwrap();
        for (sequence, kept, seed) in [(fork, kept, seed), (parent, 150, 10 + seed)] {
            let tail = rig.tokens(20, seed);
            let fresh = logits(&mut engine, &[&stem[..kept], &tail].concat(), Phase::Prefill, 200);
            assert!(append(&mut engine, sequence, &tail, Phase::Prefill, 20) == fresh[kept..], "from {kept} tokens");
            assert_eq!(engine.sequence_len(sequence), Ok(kept + 20));
        }
        [parent, fork].into_iter().for_each(|sequence| engine.release(sequence).unwrap());
    }
}

#[test]
fn forks_that_grow_in_one_step_take_only_the_pages_that_they_need() {
    let mut rig = CpuRig::new("llama");
    rig.limits.context = 3 * 64;
    let mut engine = rig.engine();
    let (stem, parent) = (rig.tokens(100, 0), engine.create_sequence());
    let expected =
        [1, 2].map(|last| logits(&mut engine, &[&stem[..], &[last]].concat(), Phase::Decode, 101).remove(100));
    append(&mut engine, parent, &stem, Phase::Decode, 100);
    let inputs = [(parent, &[1]), (engine.fork(parent).unwrap(), &[2])].map(|(sequence, tokens)| Input {
        sequence,
        tokens,
        phase: Phase::Decode,
        logits: Logits::Last,
    });
    let mut rows = LogitBits::new();
    engine.step(&inputs, |row| rows.push(bytemuck::cast_slice(row.values).to_vec())).unwrap();
    assert!(rows == expected);
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut rig = CpuRig::new("granitemoe");
    rig.limits.context = 100;
    let mut engine = rig.engine();
    let tokens = rig.tokens(101, 0);
    let expected = logits(&mut engine, &tokens[..80], Phase::Prefill, 80);
    let [first, second, released] = [(); 3].map(|()| engine.create_sequence());
    engine.release(released).unwrap();
    append(&mut engine, first, &tokens[..70], Phase::Prefill, 70);

    let input = |sequence, tokens| Input { sequence, tokens, phase: Phase::Prefill, logits: Logits::Last };
    let refusals = [
        (input(first, &tokens[..1]), EngineError::RepeatedSequence),
        (input(second, &tokens), EngineError::ContextExceeded { tokens: 101, context: 100 }),
        (input(second, &[101]), EngineError::UnknownToken { token: 101, vocabulary: 101 }),
        (input(second, &tokens[..1]), EngineError::CacheFull { needed: 1, free: 0 }),
        (input(released, &tokens[..1]), EngineError::UnknownSequence),
    ];
    for (bad, error) in refusals {
        assert_eq!(
            engine.step(&[input(first, &tokens[..5]), bad], |_| panic!("a refused step has no logits")),
            Err(error)
        );
    }
    assert!(append(&mut engine, first, &tokens[70..80], Phase::Prefill, 10) == expected[70..]);
}
