//! A fixed seed for property tests, so that every run tries the same cases.

use proptest::test_runner::{Config, RngSeed};

/// This many cases, the same in every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 32, ..Config::default() }
}
