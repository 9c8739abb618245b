//! Decoding allocates nothing, on any thread, and planning allocates in proportion to the model.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use offload::{
    Model, PlanOptions,
    engine::{Engine, Input, Logits},
    placement::Hardware,
};
use offload_backends::{Backend, Job, gpu::Api};
use offload_kernels::Phase;

use crate::{
    engine::executor::{Hooked, experts_apart},
    gpu::apis,
    gpu::rig::{GPU, GpuRig, Split},
    npu::tier::{Mixture, with_npu},
    support::fixtures::{Fixture, large_mixture_config, limits},
    support::rig::Rig,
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

/// Other tests allocate beside a test, so it runs again in a process of its own. Returns whether this is that one.
fn is_alone(test: &str) -> bool {
    const ALONE: &str = "OFFLOAD_TEST_ALONE";
    let alone = std::env::var_os(ALONE).is_some();
    if !alone {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", &format!("engine::allocation::{test}")]).env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
    alone
}

/// How often generating `tokens` allocates, after the first `warm_up` of them.
fn allocations(engine: &mut Engine, tokens: &[u32], warm_up: usize) -> usize {
    let sequence = engine.create_sequence();
    let mut decode = |tokens: &[u32]| {
        for tokens in tokens.chunks(1) {
            engine.step(&[Input { sequence, tokens, phase: Phase::Decode, logits: Logits::Last }], |_| {}).unwrap();
        }
        ALLOCATIONS.load(Ordering::Relaxed)
    };
    let before = decode(&tokens[..warm_up]);
    decode(&tokens[warm_up..]) - before
}

#[test]
fn decoding_allocates_nothing() {
    if !is_alone("decoding_allocates_nothing") {
        return;
    }
    // Threads allocate as they end, so no engine is dropped before the last has been counted.
    let mut engines = Vec::new();
    for (fixture, workers) in [
        ("qwen3_moe-mixed", 1),
        ("llama-q8_0.gguf", 1),
        ("granitemoe", 2),
        ("ling", 1),
        ("nemotron3", 2),
        ("deepseek_v4", 1),
        ("glm5_next", 1),
        ("gpt_oss", 1),
        ("gemma4", 1),
    ] {
        let mut rig = Rig::new(fixture);
        rig.processor.threads = 2;
        // A channel allocates once, when a thread first sleeps on it. So each worker's first segments are slow.
        let slow_at_first = |_, backend| -> Box<dyn Backend> {
            let mut delays = [Duration::from_millis(200); 2].into_iter();
            Box::new(Hooked(backend, move |_: &Job| {
                std::thread::sleep(delays.next().unwrap_or_default());
                Ok(())
            }))
        };
        let mut engine = rig.engine_on(workers, |node| experts_apart(node) % workers, slow_at_first);
        assert_eq!(allocations(&mut engine, &rig.tokens(400, 0), workers - 1), 0, "{fixture}");
        engines.push(engine);
    }
    for fixture in ["qwen3_moe-mixed", "qwen4_exp"] {
        let rig = Rig::new(fixture);
        let mut engine = crate::engine::disk::on_disk("*", &rig.network, rig.limits.clone(), 5);
        assert_eq!(allocations(&mut engine, &rig.tokens(100, 0), 0), 0, "{fixture} from disk");
        engines.push(engine);
    }
}

/// The driver has an allocator of its own. Inside wgpu, each submission allocates.
#[test]
fn decoding_on_cuda_allocates_nothing() {
    if apis::adapter(Api::Cuda).is_none() || !is_alone("decoding_on_cuda_allocates_nothing") {
        return;
    }
    let fixture = Fixture::named("qwen3_moe");
    let _kept = [Split::Resident, Split::Cached].map(|split| {
        let mut engine = GpuRig::new(Api::Cuda).unwrap().engine(&fixture.network(), &limits(), split);
        assert_eq!(allocations(&mut engine, &fixture.reference().tokens, 30), 0, "{split:?}");
        engine
    });
}

#[test]
fn fetching_a_tokens_misses_allocates_nothing() {
    let Some(rig) = GpuRig::simulated(cuda_sim::Model { locks_files: true, ..Default::default() }) else { return };
    if !is_alone("fetching_a_tokens_misses_allocates_nothing") {
        return;
    }
    let fixture = Fixture::named("qwen3_moe");
    let mut engine = rig.engine(&fixture.network(), &limits(), Split::Streamed);
    assert_eq!(allocations(&mut engine, &fixture.reference().tokens, 30), 0);
    assert!(rig.machine.gpu_counters(GPU).fetched_bytes.get() > 0);
}

/// The simulator has an allocator of its own.
#[test]
fn decoding_on_the_npu_allocates_nothing() {
    if !is_alone("decoding_on_the_npu_allocates_nothing") {
        return;
    }
    let (net, board) = (Mixture::new(24), rknn_sim::Board::new());
    let _kept = [with_npu(&board), net.short_budget(&with_npu(&board), &[])].map(|devices| {
        let mut engine = net.engine(&devices, &[]);
        // Idle workers allocate as they first fall asleep.
        std::thread::sleep(Duration::from_millis(200));
        assert_eq!(allocations(&mut engine, &Vec::from_iter(0..60), 1), 0);
        engine
    });
}

/// Allocations stand in for time, since every pass over a graph makes some for each node.
#[test]
fn the_work_of_planning_a_model_that_is_far_too_large_grows_with_its_layers_and_no_faster() {
    if !is_alone("the_work_of_planning_a_model_that_is_far_too_large_grows_with_its_layers_and_no_faster") {
        return;
    }
    for preset in ["laptop-16g", "rtx3060-32g"] {
        let mut hardware = Hardware::preset(preset).unwrap();
        hardware.ids().zip([2 << 30, 512 << 20]).for_each(|(id, bytes)| hardware.memory_mut(id).budget_bytes = bytes);
        let for_each_layer = [64, 512].map(|layers| {
            let model = Model::open(large_mixture_config(layers).path()).unwrap();
            let before = ALLOCATIONS.load(Ordering::Relaxed);
            let plan = model.plan(&hardware, &PlanOptions { context: Some(64), ..PlanOptions::default() }).unwrap();
            assert!(plan.disk().blocks.iter().any(|block| !block.is_routed(plan.program())));
            (ALLOCATIONS.load(Ordering::Relaxed) - before) as f64 / layers as f64
        });
        assert!(for_each_layer[1] <= 1.1 * for_each_layer[0], "{preset}: {for_each_layer:?}");
    }
}
