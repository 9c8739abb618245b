//! Tests the planning and running of a synthetic mixture of experts on the NPU, against the CPU alone.

use std::{path::Path, sync::Arc};

use fastrand::Rng;
use offload::{
    DeviceOptions, GpuChoice, Machine, NpuChoice, Phase,
    engine::{Engine, Input, Logits},
};
use offload_backends::{Extent, MappedFile, Weights, gpu::Api};
use offload_kernels::{Activation, Attention, Format, Pairing, Rope, Routing};
use offload_placement::{
    Accelerator, Device, DeviceId, GatedFfn, Hardware, Limits, Memory, Norm, Op, Plan, PlanError, Port, Program,
    Projection, Role, Tensor, TensorId, Tier, Unit, UnitKind, ValueId, plan,
};
use rknn_sim::{NpuFault, SimulatedNpu};

use super::assert_left_clean;
use crate::{
    gpu::apis,
    support::{
        command::assert_mentions,
        fixtures,
        rig::{LogitBits, logits},
    },
};

const WIDTH: usize = 96;
const VOCABULARY: usize = 211;

/// A model with random weights in the formats that the NPU takes: three layers of attention, routed experts and a
/// shared expert, over a tied embedding.
pub struct SyntheticMoe {
    program: Program,
    /// Each tensor's matrices, back to back.
    stored: Vec<Vec<u8>>,
    rng: Rng,
}

impl SyntheticMoe {
    pub fn new(experts: usize) -> SyntheticMoe {
        SyntheticMoe::build(experts, 160, true)
    }

    /// `unusual` adds biases, a limited activation, GELU in the middle layer, and experts that compute nothing.
    fn build(experts: usize, inner: usize, unusual: bool) -> SyntheticMoe {
        let mut model = SyntheticMoe { program: Program::default(), stored: Vec::new(), rng: Rng::with_seed(1) };
        let rope = model.program.add_rope(Rope {
            pairing: Pairing::Halves,
            frequencies: vec![0.1; 16],
            magnitude: 1.0,
            lag: 0,
            axes: Vec::new(),
        });
        let table = model.tensor("token_embd", Role::Embedding, Format::W8, [1, VOCABULARY, WIDTH]);
        let mut hidden = model.push(Op::Embed { table, scale: 8.0 }, &[]);
        for layer in 0..3 {
            let name = |stem: &str| format!("blk.{layer}.{stem}");
            model.program.enter(Unit { layer: Some(layer), kind: UnitKind::Attention });
            let x = model.norm(&name("attn_norm"), hidden);
            let mut project = |stem: &str, rows: usize| {
                let weight = model.tensor(&name(stem), Role::Attention, Format::W8, [1, rows, WIDTH]);
                Projection {
                    weight,
                    bias: Some(model.tensor(
                        &name(&format!("{stem}_bias")),
                        Role::Attention,
                        Format::F32,
                        [1, 1, rows],
                    )),
                }
            };
            let (projections, output) = (
                vec![project("attn_q", 96), project("attn_k", 32), project("attn_v", 32)],
                project("attn_output", WIDTH),
            );
            let qkv: [_; 3] = model.program.push(Op::Linear { projections, scale: 1.0 }, &[x]);
            let shape = Attention {
                heads: 3,
                kv_heads: 1,
                head_dim: 32,
                value_dim: 32,
                scale: 0.2,
                window: None,
                is_causal: true,
            };
            let mut attended = model.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &qkv);
            if layer == 2 {
                [attended, hidden] = [attended, hidden].map(|value| model.push(Op::KeepWanted, &[value]));
            }
            let update = model.push(Op::Linear { projections: vec![output], scale: 0.7 }, &[attended]);
            hidden = model.push(Op::Add { scale: 1.0 }, &[hidden, update]);

            model.program.enter(Unit { layer: Some(layer), kind: UnitKind::FeedForward });
            let (x, identities) = (model.norm(&name("ffn_norm"), hidden), 2 * usize::from(unusual));
            let routing = Routing { identities, ..Routing::softmax(experts + identities, 4, true) };
            let router = model.tensor(&name("ffn_gate_inp"), Role::Router, Format::F32, [1, routing.experts, WIDTH]);
            let route =
                Op::Route { router, logit_scale: 1.0, bias: None, selection_bias: None, expert_scales: None, routing };
            let mut updates =
                if unusual { model.program.push::<2>(route, &[x]).to_vec() } else { vec![model.push(route, &[x])] };
            let routed = model.gated(&name("ffn_exps"), Role::Expert, [Format::W4; 2], [experts, inner], unusual);
            let has_gelu = unusual && layer == 1;
            let activated = |gated| if has_gelu { GatedFfn { activation: Activation::GELU, ..gated } } else { gated };
            updates[0] = model.push(Op::Experts(activated(routed)), &[x, updates[0]]);
            let shared = model.gated(&name("ffn_shexp"), Role::Ffn, [Format::W4Plain, Format::W8], [1, 64], unusual);
            updates.push(model.push(Op::Ffn(activated(shared)), &[x]));
            hidden =
                updates.iter().rev().fold(hidden, |sum, &update| model.push(Op::Add { scale: 1.0 }, &[sum, update]));
        }
        model.program.enter(Unit { layer: None, kind: UnitKind::Head });
        let x = model.norm("output_norm", hidden);
        let logits =
            model.push(Op::Linear { projections: vec![Projection { weight: table, bias: None }], scale: 1.0 }, &[x]);
        model.program.add_output(Port::Logits, logits);
        model
    }

    fn push(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        self.program.push::<1>(op, inputs)[0]
    }

    fn norm(&mut self, name: &str, x: ValueId) -> ValueId {
        let weight = self.tensor(name, Role::Norm, Format::F32, [1, 1, WIDTH]);
        self.push(Op::Norm(Norm { weight, eps: 1e-5 }), &[x])
    }

    fn gated(
        &mut self,
        name: &str,
        role: Role,
        formats: [Format; 2],
        [count, inner]: [usize; 2],
        unusual: bool,
    ) -> GatedFfn {
        let parts =
            [("gate", formats[0], inner, WIDTH), ("up", formats[0], inner, WIDTH), ("down", formats[1], WIDTH, inner)];
        let [gate, up, down] = parts.map(|(part, format, rows, columns)| {
            self.tensor(&format!("{name}.{part}"), role, format, [count, rows, columns])
        });
        if !unusual {
            return GatedFfn::plain(gate, up, down);
        }
        let biases = parts.map(|(part, _, rows, _)| {
            self.tensor(&format!("{name}.{part}_bias"), role, Format::F32, [1, 1, count * rows])
        });
        let activation =
            Activation { sharpness: 1.702, gate_limit: 0.9, limit: 0.9, up_offset: 1.0, ..Activation::SILU };
        GatedFfn { gate, up, down, biases: Some(biases), activation }
    }

    fn tensor(&mut self, name: &str, role: Role, format: Format, [matrices, rows, columns]: [usize; 3]) -> TensorId {
        let (rng, mut bytes) = (&mut self.rng, Vec::new());
        for _ in 0..matrices * rows {
            if format == Format::F32 {
                bytes.extend((0..columns).flat_map(|_| (2.0 * rng.f32() - 1.0).to_le_bytes()));
            } else {
                let spread = if format == Format::W8 { 74.0 } else { 4.6 };
                bytes.extend(((0.5 + rng.f32()) / spread / (columns as f32).sqrt()).to_le_bytes());
                let start = bytes.len();
                bytes.resize(start + format.row_bytes(columns) - 4, 0);
                rng.fill(&mut bytes[start..]);
            }
        }
        self.stored.push(bytes);
        self.program.add_tensor(Tensor { name: name.into(), role, format, matrices, rows, columns, scale_tile: None })
    }

    /// As if they had been converted at load.
    fn weights(&self) -> Weights {
        let tensors = self.stored.iter().zip(self.program.tensors()).map(|(bytes, tensor)| {
            let file = MappedFile::in_memory(Path::new(&tensor.name), bytes.len(), |out| out.copy_from_slice(bytes));
            let file = Arc::new(file.unwrap());
            (0..tensor.matrices).map(|index| Extent::new(&file, index * tensor.matrix_bytes() as usize)).collect()
        });
        Weights(tensors.collect())
    }

    pub fn engine(&self, devices: &DeviceOptions, pins: &[&str]) -> Engine {
        let machine = Machine::detect(devices).unwrap();
        machine.load_owned(self.plan(machine.hardware(), pins).unwrap(), self.weights()).unwrap()
    }

    fn plan(&self, hardware: &Hardware, pins: &[&str]) -> Result<Plan, PlanError> {
        let pins = pins.iter().map(|pin| pin.parse().unwrap()).collect();
        plan(&self.program, hardware, &Limits { pins, batch_rows: 150, logit_rows: 150, ..Limits::new(192) })
    }

    /// A budget with room for everything but about half of the experts.
    pub fn short_budget(&self, devices: &DeviceOptions, pins: &[&str]) -> DeviceOptions {
        let plan = self.plan(Machine::detect(devices).unwrap().hardware(), pins).unwrap();
        let experts = plan.npu().nodes().filter(|node| node.matrices > 1).map(|node| node.bytes() as u64).sum::<u64>();
        let npu_memory = Some(plan.footprint(plan.npu_device().unwrap()).total_bytes() - experts / 2);
        DeviceOptions { npu_memory, ..devices.clone() }
    }
}

pub fn with_npu(simulator: &SimulatedNpu) -> DeviceOptions {
    DeviceOptions { npu: NpuChoice::Library(simulator.path()), ..fixtures::cpu() }
}

fn tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| index * 37 % VOCABULARY as u32).collect()
}

/// The logits of a prefill whose batches take one and two NPU runs, then of decode steps with one row and with three.
fn answers(engine: &mut Engine) -> LogitBits {
    let steps = [(Phase::Prefill, 170, 170), (Phase::Decode, 5, 1), (Phase::Decode, 6, 3)];
    steps.into_iter().flat_map(|(phase, count, chunk)| logits(engine, &tokens(count), phase, chunk)).collect()
}

/// Fails unless the logits are within `bar` of the CPU's. Another order of sums may flip an activation's rounding,
/// which attention spreads, so sequences are short and the median row is judged.
#[track_caller]
fn assert_near_the_cpu(model: &SyntheticMoe, engine: &mut Engine, bar: f32) {
    let length = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
    let mut host = model.engine(&fixtures::cpu(), &[]);
    for (phase, chunk) in [(Phase::Prefill, 3), (Phase::Decode, 1)] {
        let [ours, expected] = [&mut *engine, &mut host].map(|engine| {
            LogitBits::from_iter(tokens(15).chunks(3).flat_map(|tokens| logits(engine, tokens, phase, chunk)))
        });
        let errors = ours.iter().zip(&expected).map(|(ours, expected)| {
            let [ours, expected] = [ours, expected].map(|row| bytemuck::cast_slice::<u32, f32>(row));
            length(&mut ours.iter().zip(expected).map(|(a, b)| a - b)) / length(&mut expected.iter().copied())
        });
        let mut errors: Vec<f32> = errors.collect();
        errors.sort_by(f32::total_cmp);
        assert!(errors[errors.len() / 2] <= bar, "{phase:?}: {errors:?}");
    }
}

#[test]
fn the_logits_are_the_cpus_bit_for_bit_in_one_domain_or_several() {
    let (model, simulator) = (SyntheticMoe::new(24), SimulatedNpu::new());
    let expected = answers(&mut model.engine(&fixtures::cpu(), &[]));
    for (npu_domain, domains) in [(None, 1), (Some(2_900_000), 3)] {
        let mut engine = model.engine(&DeviceOptions { npu_domain, ..with_npu(&simulator) }, &[]);
        let plan = engine.plan().clone();
        assert_eq!((plan.npu().nodes().count(), plan.npu().domains.len()), (3 * 4 + 1, domains));
        let loaded = simulator.counters();
        assert!(loaded.domain_bytes.iter().all(|&bytes| bytes as u64 <= npu_domain.unwrap_or(u64::MAX)));
        assert!(loaded.domain_bytes.iter().sum::<usize>() as u64 <= plan.footprint(DeviceId(1)).total_bytes());

        assert!(answers(&mut engine) == expected);
        let after = simulator.counters();
        assert_eq!(
            [after.contexts, after.allocations, after.alive],
            [loaded.contexts, loaded.allocations, loaded.alive]
        );
        let totals = engine.timings().tiers()[1];
        assert!(
            totals.software && 0.0 < totals.stats.npu.npu_ms && totals.stats.npu.npu_ms < totals.stats.npu.total_ms
        );
    }
    assert_left_clean(&simulator);
}

/// These experts are too large for one core, and their down projection must be split along K.
#[test]
fn large_experts_are_shared_between_the_cores() {
    let (model, simulator) = (SyntheticMoe::build(4, 24_000, false), SimulatedNpu::new());
    let [mut host, mut engine] =
        [fixtures::cpu(), with_npu(&simulator)].map(|devices| model.engine(&devices, &["blk.[01].*=cpu"]));
    assert!(engine.plan().npu().nodes().any(|node| node.matrices == 4 && !node.expert_per_core));
    assert!(logits(&mut engine, &tokens(9), Phase::Prefill, 9) == logits(&mut host, &tokens(9), Phase::Prefill, 9));
    drop(engine);
    assert_left_clean(&simulator);
}

#[test]
fn contexts_and_allocations_do_not_grow_with_the_experts() {
    let [few, many] = [6, 60].map(|experts| {
        let simulator = SimulatedNpu::new();
        logits(&mut SyntheticMoe::new(experts).engine(&with_npu(&simulator), &[]), &tokens(40), Phase::Prefill, 40);
        [simulator.counters().contexts, simulator.counters().allocations]
    });
    assert_eq!(few, many);
}

#[test]
fn a_small_budget_shares_the_experts_of_each_layer_with_the_cpu() {
    let (model, simulator) = (SyntheticMoe::new(24), SimulatedNpu::new());
    let devices = model.short_budget(&with_npu(&simulator), &[]);
    let mut engine = model.engine(&devices, &[]);
    let plan = engine.plan().clone();
    let held: Vec<usize> = plan.npu().nodes().map(|node| node.matrices).filter(|&held| held > 1).collect();
    assert!(held.len() == 3 && held[0] < 24 && held[0] - held[2] <= 1, "{held:?}");
    let spare = devices.npu_memory.unwrap().checked_sub(plan.footprint(DeviceId(1)).total_bytes()).unwrap();
    assert!(spare < 41_000, "{spare} bytes would hold another expert");

    // Neither half of a block waits for the other.
    let segments = &plan.schedule().segments;
    let halves =
        (0..segments.len()).filter(|&index| matches!(plan.program()[segments[index].nodes[0]].op, Op::Experts(_)));
    let halves: Vec<usize> = halves.collect();
    assert_eq!(halves.len(), 6);
    assert!(halves.chunks(2).all(|pair| !segments[pair[1]].after.contains(&pair[0])));

    assert_near_the_cpu(&model, &mut engine, 1e-5);
    drop(engine);
    assert_left_clean(&simulator);
}

#[test]
fn three_tiers_share_one_model() {
    if apis::adapter(Api::Wgpu).is_none() {
        return;
    }
    let (model, simulator) = (SyntheticMoe::build(24, 160, false), SimulatedNpu::new());
    let devices = model.short_budget(&DeviceOptions { gpu: GpuChoice::Wgpu, ..with_npu(&simulator) }, &[]);
    let mut engine = model.engine(&devices, &[]);
    let tiers_of = |wanted: fn(&Op) -> bool| {
        let homes =
            engine.plan().program().nodes().iter().zip(engine.plan().homes()).filter(|(node, _)| wanted(&node.op));
        homes.map(|(_, &home)| engine.plan().hardware()[home].tier).collect::<Vec<_>>()
    };
    assert_eq!(tiers_of(|op| matches!(op, Op::Attention { .. })), [Tier::Gpu; 3]);
    assert_eq!(tiers_of(|op| matches!(op, Op::Experts(_))), [Tier::Npu, Tier::Cpu].repeat(3));
    assert_near_the_cpu(&model, &mut engine, 3e-2);
    drop(engine);
    assert_left_clean(&simulator);
}

#[test]
fn weights_that_the_caller_keeps_can_be_loaded_again() {
    let (model, simulator) = (SyntheticMoe::new(24), SimulatedNpu::new());
    let (machine, weights) = (Machine::detect(&with_npu(&simulator)).unwrap(), model.weights());
    let [first, second] = [(); 2].map(|()| {
        let mut engine = machine.load(model.plan(machine.hardware(), &[]).unwrap(), &weights).unwrap();
        logits(&mut engine, &tokens(20), Phase::Prefill, 20)
    });
    assert!(first == second);
}

#[test]
fn a_failure_names_the_tier() {
    let model = SyntheticMoe::new(24);
    for (phase, is_shared, runs) in [(Phase::Prefill, false, 9), (Phase::Decode, false, 2), (Phase::Decode, true, 5)] {
        let simulator = SimulatedNpu::new();
        let devices = if is_shared { model.short_budget(&with_npu(&simulator), &[]) } else { with_npu(&simulator) };
        let mut engine = model.engine(&devices, &[]);
        simulator.inject(NpuFault::RunsFail(runs));
        let input = Input { sequence: engine.create_sequence(), tokens: &tokens(3), phase, logits: Logits::Last };
        let error = engine.step(&[input], |_| {}).unwrap_err().to_string();
        assert_mentions(&error, &["the npu tier (RK3588 NPU) failed", "rknn_matmul_run", "timeout"]);
        drop(engine);
        assert_left_clean(&simulator);
    }

    let simulator = SimulatedNpu::new();
    let machine = Machine::detect(&with_npu(&simulator)).unwrap();
    simulator.inject(NpuFault::AllocationsFail(30));
    let error = machine.load_owned(model.plan(machine.hardware(), &[]).unwrap(), model.weights()).err().unwrap();
    assert_mentions(&error.to_string(), &["the npu tier", "out of memory", "--npu-memory"]);
    drop(machine);
    assert_left_clean(&simulator);
}

/// An NPU beside a processor that reads and multiplies at these rates.
fn hardware(ram: u64, npu: Accelerator, [read_bytes_per_s, integer_ops_per_s]: [f64; 2]) -> Hardware {
    let host = Device { tier: Tier::Cpu, read_bytes_per_s, integer_ops_per_s, ..npu.device.clone() };
    let mut hardware = Hardware::new(Device { float_ops_per_s: 1e11, launch_s: 1e-6, required: false, ..host }, ram);
    hardware.attach(npu);
    hardware
}

#[test]
fn the_planner_takes_the_npu_where_it_helps_and_within_ram() {
    let (model, npu) = (SyntheticMoe::new(24), Accelerator::rk3588_npu(1 << 30, u64::MAX));
    let nodes = |hardware: &Hardware| model.plan(hardware, &[]).unwrap().npu().nodes().count();
    assert_eq!([[1e11, 1e12], [1e7, 1e8]].map(|rates| nodes(&hardware(1 << 30, npu.clone(), rates))), [0, 13]);

    // A board's own GPU may beat its CPU, and still be no match for the NPU.
    let mut board = hardware(1 << 30, npu.clone(), [1e7, 1e8]);
    let gpu = Device { tier: Tier::Gpu, read_bytes_per_s: 2e7, integer_ops_per_s: 2e8, ..board.devices()[0].clone() };
    board.attach(Accelerator { device: gpu, memory: Memory { budget_bytes: 1 << 30, ..npu.memory }, link: npu.link });
    assert_eq!(nodes(&board), 13);

    let required = Accelerator { device: Device { required: true, ..npu.device }, ..npu };
    let total = |plan: &Plan| plan.devices().map(|device| plan.footprint(device).total_bytes()).sum::<u64>();
    let roomy = model.plan(&hardware(1 << 30, required.clone(), [1e11, 1e12]), &[]).unwrap();
    assert_eq!(roomy.npu().nodes().count(), 13);
    let tight = model.plan(&hardware(total(&roomy) - 1, required, [1e11, 1e12]), &[]).unwrap();
    assert!(total(&tight) < total(&roomy));
}

#[test]
fn pins_to_the_npu_take_what_it_can_run() {
    let (mut model, npu) = (SyntheticMoe::new(24), Accelerator::rk3588_npu(1 << 30, u64::MAX));
    let fast_host = |npu: Accelerator| hardware(1 << 30, npu, [1e11, 1e12]);
    assert_eq!(model.plan(&fast_host(npu.clone()), &["blk.1.*=npu"]).unwrap().npu().nodes().count(), 4);

    let refusal =
        |model: &SyntheticMoe, npu: Accelerator, pin| model.plan(&fast_host(npu), &[pin]).unwrap_err().to_string();
    assert_mentions(&refusal(&model, npu.clone(), "*_norm=npu"), &["`*_norm`", "no matrix"]);
    assert_mentions(&refusal(&model, Accelerator::rk3588_npu(1000, u64::MAX), "*exps*=npu"), &["the npu tier needs"]);
    assert_mentions(&refusal(&model, Accelerator::rk3588_npu(1 << 30, 1000), "*exps*=npu"), &["IOMMU domains"]);
    model.program.set_format(TensorId(0), Format::Q8_0, None);
    assert_mentions(&refusal(&model, npu, "token_embd=npu"), &["`token_embd` is Q8_0", "--quantize w4"]);
}
