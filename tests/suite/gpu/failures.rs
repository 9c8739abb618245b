//! Tests GPUs that are lost, short of memory, too old, or only software.

use cuda_sim::{CardFault, CardModel};
use offload::{
    DeviceOptions, GpuChoice, Machine, Phase,
    engine::{EngineError, Input, Logits},
    internals::models::Network,
    placement::{Limits, Plan, Tier},
};
use offload_backends::{
    BackendError,
    gpu::{AdapterKind, Api},
};

use crate::{
    gpu::apis::{self, on_both_apis},
    gpu::rig::{GPU, GpuFit, GpuRig, asking_for, short_batches},
    support::{
        command::assert_mentions,
        fixtures::{self, Fixture, limits},
    },
};

on_both_apis!(software_is_never_chosen_unasked);

fn software_is_never_chosen_unasked(api: Api) -> Option<()> {
    let adapter = apis::adapter(api)?;
    let machine = Machine::detect(&DeviceOptions { gpu: GpuChoice::Auto, ..fixtures::cpu() }).unwrap();
    assert!(machine.hardware().devices().iter().all(|device| !device.software));
    let listed = machine.listing().into_iter().find(|device| device.name == adapter.name).unwrap();
    if adapter.kind == AdapterKind::Software {
        assert_mentions(&listed.unused_because.unwrap(), &["software", &format!("--gpu {api}")]);
    }
    Some(())
}

#[test]
fn a_card_that_is_passed_over_unasked_is_reported() {
    let Some(_card) = apis::simulator(CardModel { capability: 61, ..CardModel::default() }) else { return };
    let machine = Machine::detect(&DeviceOptions { gpu: GpuChoice::Auto, ..fixtures::cpu() }).unwrap();
    assert_mentions(&machine.rejected_gpus().remove(0).unused_because.unwrap(), &["compute capability is 6.1"]);
}

#[test]
fn a_card_that_is_too_old_or_fails_its_check_is_refused_with_the_reason() {
    let cases = [(61, usize::MAX / 2, "compute capability is 6.1"), (86, 80, "failed its check")];
    for (capability, after_calls, reason) in cases {
        let Some(card) = apis::simulator(CardModel { capability, ..CardModel::default() }) else { return };
        card.inject(CardFault::Lost { after_calls });
        let error = Machine::detect(&asking_for(Api::Cuda)).err().unwrap();
        assert_mentions(&error.to_string(), &["cuda", "CUDA simulator", reason]);
    }
}

/// Loads a plan, streams a prompt in several chunks, and generates until the cache has had refills.
fn use_every_part(rig: &GpuRig, network: &Network, plan: Plan) -> Result<(), EngineError> {
    let mut engine = rig.machine.load(plan, network.weights.as_ref().unwrap())?;
    let sequence = engine.create_sequence();
    for (tokens, phase) in [(&[5; 12][..], Phase::Prefill), (&[5], Phase::Decode), (&[5], Phase::Decode)] {
        let inputs = [Input { sequence, tokens, phase, logits: Logits::Last }];
        let outcome = engine.step(&inputs, |row| assert!(row.values.iter().all(|logit| logit.is_finite())));
        outcome.inspect_err(|error| assert_eq!(engine.step(&inputs, |_| {}).as_ref(), Err(error)))?;
        rig.settle();
    }
    rig.card().inject(CardFault::Lost { after_calls: 0 });
    engine.step(&[Input { sequence, tokens: &[5], phase: Phase::Decode, logits: Logits::Last }], |_| {})
}

#[test]
fn a_card_lost_at_any_point_gives_an_error_that_names_the_tier() {
    let Some(healthy) = GpuRig::simulated(CardModel::default()) else { return };
    let network = Fixture::named("granitemoe").network();
    let plan = healthy.plan(&network, &Limits { batch_rows: 6, ..limits() }, GpuFit::Streamed);
    let before = healthy.card().counters().calls;
    use_every_part(&healthy, &network, plan.clone()).unwrap_err();
    let (calls, counters) = (healthy.card().counters().calls - before, healthy.machine.gpu_counters(GPU));
    assert!(counters.streamed_bytes.get() > 0 && counters.refills_ended.get() > 0);

    for after_calls in (0..=calls).step_by(calls / 40) {
        let rig = GpuRig::simulated(CardModel::default()).unwrap();
        rig.card().inject(CardFault::Lost { after_calls });
        let error = use_every_part(&rig, &network, plan.clone()).unwrap_err();
        assert_mentions(&error.to_string(), &["the gpu tier (CUDA simulator", "CUDA_ERROR_UNKNOWN"]);
    }
}

#[test]
fn memory_taken_after_planning_gives_a_clear_error_and_then_a_smaller_plan() {
    let Some(rig) = GpuRig::simulated(CardModel::default()) else { return };
    let fixture = Fixture::named("qwen3_moe");
    let network = fixture.network();
    let plan = rig.plan(&network, &limits(), GpuFit::Resident);
    let leaving = plan.footprint(GPU).total_bytes() as usize * 9 / 10;
    rig.card().inject(CardFault::MemoryTaken { leaving });
    let error = rig.machine.load(plan, network.weights.as_ref().unwrap()).err().unwrap();
    assert!(matches!(error, EngineError::Tier { tier: Tier::Gpu, cause: BackendError::OutOfMemory(_), .. }), "{error}");
    assert_mentions(&error.to_string(), &["the gpu tier", "out of memory"]);
    assert_eq!(rig.card().counters().bytes, 0);

    let mut engine = fixtures::load(&network, &asking_for(Api::Cuda), &limits());
    assert!((1..=leaving).contains(&rig.card().counters().bytes));
    fixture.check_engine(&mut engine);
}

/// A software driver's memory is the process's, so a limit on that takes it away. That needs a process of its own.
#[test]
#[cfg(target_os = "linux")]
fn memory_taken_after_planning_gives_a_clear_error_on_wgpu() {
    use std::{env, fs, process::Command};
    const ALONE: &str = "OFFLOAD_TEST_ALONE";

    let Some(adapter) = apis::adapter(Api::Wgpu) else { return };
    if adapter.kind != AdapterKind::Software {
        return crate::support::skip::inapplicable("a real card's memory is not the process's").unwrap_or_default();
    }
    if env::var_os(ALONE).is_none() {
        let mut alone = Command::new(env::current_exe().unwrap());
        let output = alone.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        return assert!(output.status.success() && said.contains("1 passed"), "{said}");
    }
    let (rig, fixture) = (GpuRig::new(Api::Wgpu).unwrap(), Fixture::named("qwen3_moe"));
    let network = fixture.network();
    let plan = rig.plan(&network, &Limits { context: 1 << 19, ..limits() }, GpuFit::Resident);
    let limit = |bytes: String| {
        let flags = [format!("--pid={}", std::process::id()), format!("--as={bytes}:")];
        assert!(Command::new("prlimit").args(flags).status().unwrap().success());
    };
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.trim().strip_suffix(" kB")).unwrap();
    limit((1024 * kib.parse::<u64>().unwrap() + plan.footprint(GPU).total_bytes() / 2).to_string());
    let error = rig.machine.load(plan, network.weights.as_ref().unwrap()).err().unwrap();
    assert!(matches!(error, EngineError::Tier { tier: Tier::Gpu, cause: BackendError::OutOfMemory(_), .. }), "{error}");
    assert_mentions(
        &error.to_string(),
        &["the gpu tier", "the plan needs", "another program", "wgpu could not allocate"],
    );

    limit("unlimited".into());
    fixture.check_engine(&mut rig.engine(&network, &limits(), GpuFit::Resident));
}

#[test]
fn memory_taken_after_loading_changes_nothing() {
    let Some(rig) = GpuRig::simulated(CardModel::default()) else { return };
    let fixture = Fixture::named("granitemoe");
    let mut engine = rig.engine(&fixture.network(), &short_batches(), GpuFit::Streamed);
    rig.card().inject(CardFault::MemoryTaken { leaving: 0 });
    fixture.check_engine(&mut engine);
}
