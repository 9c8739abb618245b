//! The GPUs that tests run on: the CUDA simulator and a software driver, or real cards if `OFFLOAD_TEST_GPU=real`.
//!
//! A test whose device is missing says that it was skipped. With `CI=true` it fails.

use std::io::Write;

use cuda_sim::{Card, Model};
use offload_backends::gpu::{Adapter, Api, Kind};

fn wants_real() -> bool {
    std::env::var_os("OFFLOAD_TEST_GPU").is_some_and(|wanted| wanted == "real")
}

fn skip<T>(why: &str) -> Option<T> {
    // The harness hides what `eprintln!` writes in a test that passes.
    writeln!(std::io::stderr(), "skipped {}: {why}", std::thread::current().name().unwrap_or_default()).ok();
    None
}

fn missing<T>(why: &str) -> Option<T> {
    assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "a test device is missing: {why}");
    skip(why)
}

/// A new simulated card, which is the one that this thread finds from now on.
pub fn simulator(model: Model) -> Option<Card> {
    if wants_real() {
        return skip("the simulator would hide the real driver");
    }
    Card::insert(model).map_or_else(|why| missing(&why), Some)
}

/// The test device among an API's adapters, as `pick(Api::Cuda, cuda::adapters)`.
pub fn pick(api: Api, adapters: fn() -> Result<Vec<Adapter>, String>) -> Option<Adapter> {
    if api == Api::Cuda && !wants_real() {
        simulator(Model::default())?;
    }
    let wanted = |adapter: &Adapter| adapter.unusable.is_none() && (adapter.kind == Kind::Software) != wants_real();
    let found = adapters().and_then(|adapters| {
        let best = adapters.iter().filter(|adapter| wanted(adapter)).min_by_key(|adapter| adapter.kind);
        best.cloned().ok_or_else(|| format!("none of {adapters:?} is a test device"))
    });
    found.map_or_else(|why| missing(&format!("{api}: {why}")), Some)
}
