//! Tests that decoding allocates nothing on any thread, and that planning allocates in proportion to the model.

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
    engine::executor::{HookedBackend, experts_apart},
    gpu::{
        apis,
        rig::{GPU, GpuFit, GpuRig},
    },
    npu::tier::{SyntheticMoe, with_npu},
    support::{
        fixtures::{Fixture, large_mixture_config, limits},
        rig::CpuRig,
    },
};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, with a count of its allocations.
struct CountingAllocator;

// SAFETY: every call goes straight to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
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
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Runs `test` again in a process of its own, where no other test allocates. Returns `true` in that process.
fn is_in_own_process(test: &str) -> bool {
    const ALONE: &str = "OFFLOAD_TEST_ALONE";
    let is_child = std::env::var_os(ALONE).is_some();
    if !is_child {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", &format!("engine::allocation::{test}")]).env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
    is_child
}

/// How many allocations decoding `tokens` makes, after the first `warm_up` of them.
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
    if !is_in_own_process("decoding_allocates_nothing") {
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
        let mut rig = CpuRig::new(fixture);
        rig.processor.threads = 2;
        // A channel allocates once, when a thread first sleeps on it. So each worker's first segments are slow.
        let slow_at_first = |_, backend| -> Box<dyn Backend> {
            let mut delays = [Duration::from_millis(200); 2].into_iter();
            Box::new(HookedBackend(backend, move |_: &Job| {
                std::thread::sleep(delays.next().unwrap_or_default());
                Ok(())
            }))
        };
        let mut engine = rig.engine_on(workers, |node| experts_apart(node) % workers, slow_at_first);
        assert_eq!(allocations(&mut engine, &rig.tokens(400, 0), workers - 1), 0, "{fixture}");
        engines.push(engine);
    }
    for fixture in ["qwen3_moe-mixed", "qwen4_exp"] {
        let rig = CpuRig::new(fixture);
        let mut engine = crate::engine::disk::on_disk("*", &rig.network, rig.limits.clone(), 5);
        assert_eq!(allocations(&mut engine, &rig.tokens(100, 0), 0), 0, "{fixture} from disk");
        engines.push(engine);
    }
}

/// The CUDA driver's allocations are not counted. There is no such test for wgpu, in which each submission allocates.
#[test]
fn decoding_on_cuda_allocates_nothing() {
    if apis::adapter(Api::Cuda).is_none() {
        return;
    }
    if !is_in_own_process("decoding_on_cuda_allocates_nothing") {
        return;
    }
    let fixture = Fixture::named("qwen3_moe");
    let _kept = [GpuFit::Resident, GpuFit::Cached].map(|split| {
        let mut engine = GpuRig::new(Api::Cuda).unwrap().engine(&fixture.network(), &limits(), split);
        assert_eq!(allocations(&mut engine, &fixture.reference().tokens, 30), 0, "{split:?}");
        engine
    });
}

#[test]
fn fetching_expert_cache_misses_allocates_nothing() {
    let Some(rig) = GpuRig::simulated(cuda_sim::CardModel { locks_files: true, ..Default::default() }) else { return };
    if !is_in_own_process("fetching_expert_cache_misses_allocates_nothing") {
        return;
    }
    let fixture = Fixture::named("qwen3_moe");
    let mut engine = rig.engine(&fixture.network(), &limits(), GpuFit::Streamed);
    assert_eq!(allocations(&mut engine, &fixture.reference().tokens, 30), 0);
    assert!(rig.machine.gpu_counters(GPU).fetched_bytes.get() > 0);
}

/// The simulator's allocations are not counted, since it is a shared library with its own allocator.
#[test]
fn decoding_on_the_npu_allocates_nothing() {
    if !is_in_own_process("decoding_on_the_npu_allocates_nothing") {
        return;
    }
    let (model, simulator) = (SyntheticMoe::new(24), rknn_sim::SimulatedNpu::new());
    let _kept = [with_npu(&simulator), model.short_budget(&with_npu(&simulator), &[])].map(|devices| {
        let mut engine = model.engine(&devices, &[]);
        // Idle workers allocate as they first fall asleep.
        std::thread::sleep(Duration::from_millis(200));
        assert_eq!(allocations(&mut engine, &Vec::from_iter(0..60), 1), 0);
        engine
    });
}

/// Allocations stand in for time, since every pass over a graph makes some for each node.
#[test]
fn planning_an_oversized_model_is_linear_in_its_layers() {
    if !is_in_own_process("planning_an_oversized_model_is_linear_in_its_layers") {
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
