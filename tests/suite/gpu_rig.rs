//! Engines that are split between a test GPU and the CPU.

use cuda_sim::{Card, Model};
use offload::{
    DeviceOptions, Machine,
    engine::Engine,
    family::Network,
    placement::{DeviceId, Hardware, Limits, Op, Plan, plan, slot_bytes},
};
use offload_backends::gpu::{Api, Kind};

use crate::{gpus, support::fixtures};

pub const GPU: DeviceId = DeviceId(1);

/// How much of a model the GPU has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// All of it.
    Resident,
    /// Attention, and in each block a cache for as many experts as one token uses.
    Cached,
    /// That, and buffers through which most of a prompt's other experts are streamed one by one.
    Streamed,
    /// One block of attention.
    AlmostNone,
}

pub struct GpuRig {
    pub machine: Machine,
    /// If the GPU is the simulator's.
    pub card: Option<Card>,
}

/// The options that ask for an API by name.
pub fn asking_for(api: Api) -> DeviceOptions {
    DeviceOptions { gpu: api.to_string().parse().unwrap(), ..fixtures::cpu() }
}

/// With longer batches, a split's scratch takes more than these small models' experts, and no budget gives a cache.
pub fn short_batches() -> Limits {
    Limits { batch_rows: 11, ..fixtures::limits() }
}

impl GpuRig {
    pub fn new(api: Api) -> Option<GpuRig> {
        let adapter = gpus::adapter(api)?;
        if (api, adapter.kind) == (Api::Cuda, Kind::Software) {
            return GpuRig::simulated(Model::default());
        }
        let options = DeviceOptions { gpu_index: Some(adapter.index), ..asking_for(api) };
        Some(GpuRig { machine: Machine::detect(&options).unwrap(), card: None })
    }

    pub fn simulated(model: Model) -> Option<GpuRig> {
        let card = Some(gpus::simulator(model)?);
        Some(GpuRig { machine: Machine::detect(&asking_for(Api::Cuda)).unwrap(), card })
    }

    /// The simulated card of a rig that is known to have one.
    pub fn card(&self) -> &Card {
        self.card.as_ref().unwrap()
    }

    /// The plan for a budget. The rates are fixed, so that it is the same on every machine: the host multiplies
    /// so slowly that streaming pays, or so fast that it never does.
    pub fn plan_within(&self, network: &Network, limits: &Limits, budget_bytes: u64, slow_host: bool) -> Plan {
        let Hardware { mut devices } = self.machine.hardware().clone();
        for (device, ops_per_s) in devices.iter_mut().zip([if slow_host { 1e6 } else { 1e15 }, 4e6]) {
            (device.float_ops_per_s, device.integer_ops_per_s) = (ops_per_s, ops_per_s);
        }
        devices[GPU.0].budget_bytes = budget_bytes;
        plan(&network.graph, &Hardware { devices }, limits).unwrap()
    }

    /// The plan for the smallest budget that allows the split.
    pub fn plan(&self, network: &Network, limits: &Limits, split: Split) -> Plan {
        let graph = &network.graph;
        let mut blocks = Vec::new();
        for node in &graph.nodes {
            if let Op::Experts(gated) = node.op {
                blocks.push((gated, graph.experts_used(node)));
            }
        }
        let cached = |plan: &Plan| blocks.iter().all(|&(gated, used)| plan.cache.slots_of(gated) >= Some(used));
        let reached = |plan: &Plan| match split {
            Split::Resident => plan.nodes_on(DeviceId::HOST).count() == 0,
            Split::Cached | Split::Streamed => cached(plan),
            Split::AlmostNone => plan.nodes_on(GPU).count() > 0,
        };
        // From the top down, each budget is one byte short of the plan before.
        let smaller = |plan: &Plan| {
            let budget = plan.memory(GPU).total_bytes().checked_sub(1)?;
            Some(self.plan_within(network, limits, budget, false))
        };
        let plans = std::iter::successors(Some(self.plan_within(network, limits, 1 << 30, false)), smaller);
        let found = plans.skip_while(|plan| !reached(plan)).take_while(reached).last();
        let mut plan = found.unwrap_or_else(|| panic!("no budget gives {split:?}"));
        if split == Split::Streamed {
            // The planner streams only when many experts would fit, and most of these models have few.
            plan.hardware = self.plan_within(network, limits, 0, true).hardware;
            plan.cache.wave_bytes = slot_bytes(graph, blocks[0].0);
        }
        plan.hardware.devices[GPU.0].budget_bytes = plan.memory(GPU).total_bytes();
        plan
    }

    /// Loads a plan, and fails unless the GPU is asked for just the bytes that the plan counts, within its budget.
    pub fn load(&self, network: &Network, plan: Plan) -> Engine {
        let (planned, allocated) = (plan.memory(GPU).total_bytes(), &self.machine.gpu_counters().allocated_bytes);
        assert!(planned <= plan.hardware[GPU].budget_bytes);
        let before = allocated.get();
        let engine = self.machine.load(plan, network.weights.as_ref().unwrap()).unwrap();
        assert_eq!(allocated.get() - before, planned);
        self.card.iter().for_each(|card| assert_eq!(card.counters().bytes as u64, planned));
        engine
    }

    pub fn engine(&self, network: &Network, limits: &Limits, split: Split) -> Engine {
        self.load(network, self.plan(network, limits, split))
    }

    /// Waits for the refills that are under way. The next step uses them.
    pub fn settle(&self) {
        let counters = self.machine.gpu_counters();
        while counters.refills_ended.get() < counters.refills_started.get() {
            std::thread::yield_now();
        }
    }
}

/// Engines go first, as they are declared later. So this sees how they were torn down too.
impl Drop for GpuRig {
    fn drop(&mut self) {
        if let Some(card) = self.card.as_ref().filter(|_| !std::thread::panicking()) {
            assert_eq!(card.counters().violations, 0, "the simulator has printed each");
        }
    }
}
