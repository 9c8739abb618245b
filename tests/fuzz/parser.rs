//! Runs the fuzz target that `OFFLOAD_PARSER` names under libFuzzer.
//!
//! The test suite compiles and runs the same modules, so they keep up with the code.

#![no_main]

#[path = "../suite/fuzzed/mutate.rs"]
mod mutate;
#[path = "../suite/fuzzed/parsers.rs"]
mod parsers;
#[path = "../suite/fuzzed/prompts.rs"]
mod prompts;

use std::{env, sync::LazyLock};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use parsers::{FUZZ_TARGETS, FuzzTarget};

static TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let (wanted, names) = (env::var("OFFLOAD_PARSER").unwrap_or_default(), FUZZ_TARGETS.map(|(name, _)| name));
    let found = FUZZ_TARGETS.into_iter().find(|(name, _)| *name == wanted);
    found.unwrap_or_else(|| panic!("OFFLOAD_PARSER must be one of {names:?}")).1
});

fuzz_target!(|input: &[u8]| {
    TARGET(input);
});

fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    if seed.is_multiple_of(2) {
        return fuzzer_mutate(input, size, max_size);
    }
    let mut bytes = input[..size].to_vec();
    mutate::mutate(&mut bytes, &mut fastrand::Rng::with_seed(seed.into()));
    bytes.truncate(max_size);
    input[..bytes.len()].copy_from_slice(&bytes);
    bytes.len()
});
