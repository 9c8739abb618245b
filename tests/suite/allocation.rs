//! Decoding allocates nothing, on any thread.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use offload::engine::{Input, Logits};
use offload_backends::{Backend, Job};
use offload_kernels::Phase;

use crate::{
    executor::{Hooked, experts_apart},
    rig::Rig,
};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes straight to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn decoding_allocates_nothing() {
    // Other tests allocate beside this one, so it runs again in a process of its own.
    const ALONE: &str = "OFFLOAD_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output =
            again.args(["--exact", "allocation::decoding_allocates_nothing"]).env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    // Threads allocate as they end, so no engine is dropped before the last has been counted.
    let mut engines = Vec::new();
    for (fixture, workers) in [("qwen3_moe-mixed", 1), ("llama-q8_0.gguf", 1), ("granitemoe", 2)] {
        let mut rig = Rig::new(fixture);
        rig.processor.threads = 2;
        // A channel allocates once, when a thread first sleeps on it. So each worker's first segments are slow.
        let slow_at_first = |_, backend| -> Box<dyn Backend> {
            let mut delays = [Duration::from_millis(200); 2].into_iter();
            Box::new(Hooked(backend, move |_: &Job<'_>| {
                std::thread::sleep(delays.next().unwrap_or_default());
                Ok(())
            }))
        };
        let mut engine = rig.engine_on(workers, |node| experts_apart(node) % workers, slow_at_first);
        let (tokens, sequence) = (rig.tokens(400, 0), engine.create_sequence());
        let mut decode = |tokens: &[u32]| {
            for tokens in tokens.chunks(1) {
                engine.step(&[Input { sequence, tokens, phase: Phase::Decode, logits: Logits::Last }], |_| {}).unwrap();
            }
        };
        let (first, rest) = tokens.split_at(workers - 1);
        decode(first);
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        decode(rest);
        assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before, "{fixture}");
        engines.push(engine);
    }
}
