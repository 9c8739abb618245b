//! Skips a test and prints why. Both functions return `None`, for the test to end with.

use std::{env, io::Write, thread};

/// For a test that cannot apply to what was asked for, such as one of the simulator in a run on real cards.
pub fn inapplicable<T>(why: &str) -> Option<T> {
    // The harness hides what `eprintln!` writes in a test that passes.
    writeln!(std::io::stderr(), "skipped {}: {why}", thread::current().name().unwrap_or_default()).ok();
    None
}

/// For a test that needs something which this machine lacks. With `CI=true` it fails.
#[track_caller]
pub fn missing<T>(why: &str) -> Option<T> {
    assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "CI must not skip this test: {why}");
    inapplicable(why)
}
