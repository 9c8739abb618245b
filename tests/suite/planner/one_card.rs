//! Tests plans for one GPU, with six layers of Qwen3-30B-A3B.

use std::sync::LazyLock;

use offload::internals::placement::{
    BatchLoad, DeviceId, Hardware, Label, Limits, Op, Plan, PlanError, Program, Role, TensorId, Tier, plan,
};
use offload_backends::gpu::{Adapter, AdapterKind, Api, Card, Speeds};
use offload_kernels::Format;
use proptest::prelude::*;

use super::machines::{GIB, cpu_and_gpu};
use crate::{
    gpu::rig::GPU,
    support::{checkpoints::network_at, fixtures::large_mixture_config, seeded::seeded},
};

const LAYERS: usize = 6;

static PROGRAM: LazyLock<Program> = LazyLock::new(|| network_at(large_mixture_config(LAYERS).path()).program);

fn plan_on(hardware: &Hardware, pins: &[&str]) -> Result<Plan, PlanError> {
    plan(
        &PROGRAM,
        hardware,
        &Limits { pins: pins.iter().map(|pin| pin.parse().unwrap()).collect(), ..Limits::new(8192) },
    )
}

fn attention_on(plan: &Plan, device: DeviceId) -> usize {
    plan.nodes_on(device).filter(|(_, node)| matches!(node.op, Op::Attention { .. })).count()
}

fn holds(plan: &Plan, device: DeviceId, role: Role) -> bool {
    plan.tensors_on(device).iter().any(|&tensor| plan.program()[tensor].role == role)
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn any_budget_holds_and_goes_to_attention_first(log_bytes in 25.0..33.5f64) {
        let vram = log_bytes.exp2() as u64;
        let plan = plan_on(&cpu_and_gpu(vram), &[]).unwrap();
        let (on_gpu, on_host) = (plan.footprint(GPU), plan.footprint(DeviceId::HOST));
        prop_assert!(on_gpu.total_bytes() <= vram);
        // Keys and values of two bytes, for 4 heads of 128, lie where their block runs.
        let block_kv = 2 * 2 * 4 * 128 * 8192;
        let blocks = [GPU, DeviceId::HOST].map(|device| attention_on(&plan, device) as u64);
        prop_assert_eq!([on_gpu.kv_bytes, on_host.kv_bytes], blocks.map(|count| count * block_kv));
        // Nothing else takes room that attention could have had.
        let bare = plan_on(&cpu_and_gpu(vram), &["*_exps.weight=cpu", "output.weight=cpu"]).unwrap();
        prop_assert_eq!(attention_on(&plan, GPU), attention_on(&bare, GPU));
        // A block's weights take 36.5 MiB, and the first block's scratch under 128 MiB.
        let room = vram.saturating_sub(128 << 20) / (block_kv + (37 << 20));
        prop_assert!(blocks[0] >= room.min(LAYERS as u64), "{on_gpu:?}");
        if plan.expert_cache(GPU).slots.len() == LAYERS {
            // Less than one more expert is left over.
            prop_assert!(vram - on_gpu.total_bytes() < 2 * 3 * 2048 * 768, "{on_gpu:?}");
            let submissions = plan.schedule().segments.iter().filter(|segment| segment.device == GPU).count();
            prop_assert!(submissions <= 2 * LAYERS, "{submissions}");
        }
    }
}

#[test]
fn no_vram_or_ample_vram_leaves_one_device_empty() {
    for (vram, empty) in [(0, GPU), (1, GPU), (16 * GIB, DeviceId::HOST)] {
        let plan = plan_on(&cpu_and_gpu(vram), &[]).unwrap();
        assert_eq!((plan.nodes_on(empty).count(), plan.schedule().segments.len()), (0, 1), "{vram}");
    }
}

#[test]
fn prefill_streams_experts_only_over_a_fast_enough_bus() {
    for (bytes_per_s, streams) in [(2e10, true), (2e7, false)] {
        let mut hardware = cpu_and_gpu(3 * GIB);
        hardware.link_mut(GPU).bytes_per_s = bytes_per_s;
        let cache = plan_on(&hardware, &[]).unwrap().expert_cache(GPU).clone();
        assert_eq!((cache.slots.len(), cache.ring_slots > 0), (LAYERS, streams));
    }
}

#[test]
fn a_gpu_is_used_unasked_only_if_it_is_faster() {
    for (speed, required, used) in [(4.0, false, true), (0.5, false, false), (0.5, true, true)] {
        let mut hardware = cpu_and_gpu(16 * GIB);
        let (host, gpu) = (hardware[DeviceId::HOST].clone(), &mut hardware[GPU]);
        (gpu.read_bytes_per_s, gpu.float_ops_per_s) = (speed * host.read_bytes_per_s, speed * host.float_ops_per_s);
        gpu.required = required;
        assert_eq!(plan_on(&hardware, &[]).unwrap().nodes_on(GPU).count() > 0, used, "{speed}, {required}");
    }
}

#[test]
fn an_integrated_gpu_adds_no_memory_to_the_hosts() {
    let card = |kind| {
        let adapter = Adapter {
            api: Api::Wgpu,
            index: 0,
            name: "card".into(),
            kind,
            total_bytes: None,
            pci_address: None,
            unusable: None,
        };
        let speeds = Speeds {
            read_bytes_per_s: 9e10,
            ops_per_s: 3e12,
            link: *cpu_and_gpu(0).link(GPU),
            max_buffer_bytes: u64::MAX,
        };
        Card { adapter, free_bytes: None, speeds, locks_files: false }
    };
    // The model takes 8.1 GiB. The last budget is more than the host has, as where firmware sets memory aside.
    let cases =
        [(AdapterKind::Integrated, 4, true), (AdapterKind::Discrete, 4, false), (AdapterKind::Integrated, 12, false)];
    for ((kind, vram_gib, shares), required) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let ram = 8 * GIB;
        let mut hardware = Hardware::new(cpu_and_gpu(0)[DeviceId::HOST].clone(), ram);
        hardware.attach(card(kind).profile(vram_gib * GIB, ram, required));
        let plan = plan_on(&hardware, &[]).unwrap();
        let together: u64 = plan.devices().map(|id| plan.footprint(id).total_bytes()).sum();
        assert_eq!([together <= ram, plan.disk().is_used()], [shares; 2], "{kind:?} with {vram_gib} GiB, {required}");
    }
}

#[test]
fn an_integrated_gpu_is_used_even_where_the_model_only_just_fits_ram() {
    let mut hardware = cpu_and_gpu(16 * GIB);
    (hardware[GPU].required, hardware.memory_mut(GPU).shares_ram) = (false, true);
    let on_host = plan_on(&hardware.filtered(|_| false), &[]).unwrap().footprint(DeviceId::HOST);
    hardware.memory_mut(DeviceId::HOST).budget_bytes = on_host.total_bytes();
    assert_eq!(attention_on(&plan_on(&hardware, &[]).unwrap(), GPU), LAYERS);
}

#[test]
fn only_experts_that_neither_vram_nor_ram_has_room_for_are_expected_from_disk() {
    for (ram_gib, reads) in [(3, true), (6, false)] {
        let mut hardware = cpu_and_gpu(4 * GIB);
        hardware.memory_mut(DeviceId::HOST).budget_bytes = ram_gib * GIB;
        let plan = plan_on(&hardware, &["token_embd.weight=cpu"]).unwrap();
        assert!(
            plan.expert_cache(GPU).slots.len() == LAYERS && plan.disk().cached_share(plan.program()).unwrap() < 0.9
        );
        for load in BatchLoad::predicted(plan.limits(), 0) {
            let seconds: f64 = plan.schedule().segments.iter().map(|segment| plan.disk_seconds(segment, &load)).sum();
            assert_eq!(seconds > 0.0, reads, "{ram_gib} GiB: {seconds} s for {load:?}");
        }
    }
}

#[test]
fn pins_overrule_the_planner_but_not_the_budget() {
    let kept_off = plan_on(&cpu_and_gpu(16 * GIB), &["*_exps.weight=cpu"]).unwrap();
    assert!(!holds(&kept_off, GPU, Role::Expert) && kept_off.expert_cache(GPU).slots.is_empty());
    assert_eq!(attention_on(&kept_off, GPU), LAYERS);

    let pin = ["blk.3.*_exps.weight=gpu"];
    let forced = plan_on(&cpu_and_gpu(2 * GIB), &pin).unwrap();
    assert!(forced.tensors_on(GPU).iter().any(|&tensor| forced.program()[tensor].name == "blk.3.ffn_up_exps.weight"));
    assert!(matches!(
        plan_on(&cpu_and_gpu(GIB), &pin),
        Err(PlanError::OverBudget { device: Label { tier: Tier::Gpu, .. }, .. })
    ));
}

#[test]
fn nodes_without_tensors_follow_the_pins_of_their_inputs() {
    assert_eq!(plan_on(&cpu_and_gpu(16 * GIB), &["*=cpu"]).unwrap().footprint(GPU).total_bytes(), 0);
    assert_eq!(plan_on(&cpu_and_gpu(16 * GIB), &["*.attn_?.weight=cpu"]).unwrap().footprint(GPU).kv_bytes, 0);
}

#[test]
fn formats_with_codebooks_are_held_cached_and_streamed() {
    let mut program = PROGRAM.clone();
    let is_packed = |name: &str| name.ends_with("up_exps.weight") || name == "blk.2.attn_output.weight";
    for (index, _) in PROGRAM.tensors().iter().enumerate().filter(|(_, tensor)| is_packed(&tensor.name)) {
        program.set_format(TensorId(index), Format::IQ3_S, None);
    }
    let plan = plan(&program, &cpu_and_gpu(3 * GIB), &Limits::new(8192)).unwrap();
    assert_eq!(attention_on(&plan, GPU), LAYERS);
    assert!(!plan.expert_cache(GPU).slots.is_empty() && plan.expert_cache(GPU).ring_slots > 0);
}
