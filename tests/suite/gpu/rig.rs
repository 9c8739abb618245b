//! A test machine with GPUs, which plans and loads models that are split between them and the CPU.

use std::collections::BTreeMap;

use cuda_sim::{CardModel, SimulatedCard};
use offload::{
    DeviceOptions, Machine,
    engine::Engine,
    internals::{
        models::Network,
        placement::{
            DeviceId, ExpertShare, Hardware, Limits, NodeId, Op, Placement, Plan, Program, Residence, Tier, lower, plan,
        },
    },
};
use offload_backends::gpu::{Adapter, AdapterKind, Api};

use crate::{gpu::apis, support::fixtures};

pub const GPU: DeviceId = DeviceId(1);
/// A budget that holds any small model.
pub const ROOMY: u64 = 1 << 30;

/// How much of a model the GPU has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuFit {
    /// The whole model, except the lookups in a table of n-grams.
    Resident,
    /// All but the experts and an untied embedding. Each block caches as many as one token uses, and at most half.
    Cached,
    /// As `Cached`, with ring buffers through which most of a prompt's other experts are streamed one by one.
    Streamed,
    /// As `Streamed`, and the cache borrows the room of the KV cache, the scratch and the rings, as in any real plan.
    /// A small model's generated tokens then miss nothing, which is why the other splits do not borrow.
    Pooled,
    /// One block of attention.
    AlmostNone,
}

/// A machine with test GPUs. On drop, it fails the test if the simulator has seen the driver misused.
pub struct GpuRig {
    pub machine: Machine,
    /// For each GPU, its card if it is the simulator's.
    pub cards: Vec<Option<SimulatedCard>>,
}

/// The options that ask for an API by name.
pub fn asking_for(api: Api) -> DeviceOptions {
    DeviceOptions { gpu: api.to_string().parse().unwrap(), ..fixtures::cpu() }
}

/// Limits under which a reference's prompt takes many batches, two of them in flight at a time.
pub fn short_batches() -> Limits {
    Limits { batch_rows: 11, ..fixtures::limits() }
}

/// Whether the host has work whatever a GPU holds.
pub fn has_ngrams(program: &Program) -> bool {
    program.nodes().iter().any(|node| matches!(node.op, Op::NgramEmbed { .. }))
}

impl GpuRig {
    pub fn new(api: Api) -> Option<GpuRig> {
        GpuRig::several(&[api])
    }

    /// A GPU for each entry. Simulated cards are separate ones, each half the size of the one before.
    /// Any other test device is opened once for each time that its API is listed.
    pub fn several(apis: &[Api]) -> Option<GpuRig> {
        let adapters: Vec<Adapter> = apis.iter().map(|&api| apis::adapter(api)).collect::<Option<_>>()?;
        let (mut names, mut cards) = (Vec::new(), Vec::<Option<SimulatedCard>>::new());
        for adapter in adapters {
            if (adapter.api, adapter.kind) != (Api::Cuda, AdapterKind::Software) {
                names.push(adapter.id());
                cards.push(None);
                continue;
            }
            let ordinal = cards.iter().flatten().count();
            let model = CardModel { bytes: CardModel::default().bytes >> ordinal, ..CardModel::default() };
            let card = match cards.iter().flatten().next() {
                Some(first) => first.insert_another(model),
                None => apis::simulator(model)?,
            };
            names.push(format!("cuda:{ordinal}"));
            cards.push(Some(card));
        }
        Some(GpuRig::detect(names, cards))
    }

    pub fn simulated(model: CardModel) -> Option<GpuRig> {
        GpuRig::simulating(&[model])
    }

    pub fn simulating(models: &[CardModel]) -> Option<GpuRig> {
        let cards = apis::simulators(models)?.into_iter().map(Some).collect();
        Some(GpuRig::detect((0..models.len()).map(|ordinal| format!("cuda:{ordinal}")).collect(), cards))
    }

    fn detect(names: Vec<String>, cards: Vec<Option<SimulatedCard>>) -> GpuRig {
        let gpus = names.iter().map(|name| name.parse().unwrap()).collect();
        GpuRig { machine: Machine::detect(&DeviceOptions { gpus, ..fixtures::cpu() }).unwrap(), cards }
    }

    /// The first card of a rig that is known to have a simulated one.
    pub fn card(&self) -> &SimulatedCard {
        self.cards[0].as_ref().unwrap()
    }

    pub fn gpus(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.machine.hardware().of_tier(Tier::Gpu)
    }

    /// The machine's hardware with these budgets. The rates are fixed, so that plans are the same on every machine:
    /// the host multiplies so slowly that streaming pays, or so fast that it never does.
    pub fn hardware(&self, budgets: &[u64], slow_host: bool) -> Hardware {
        let mut hardware = self.machine.hardware().clone();
        let host = (DeviceId::HOST, if slow_host { 1e6 } else { 1e15 });
        for (id, ops_per_s) in self.gpus().map(|gpu| (gpu, 4e6)).chain([host]) {
            (hardware[id].float_ops_per_s, hardware[id].integer_ops_per_s) = (ops_per_s, ops_per_s);
        }
        for (gpu, &budget_bytes) in self.gpus().zip(budgets) {
            hardware.memory_mut(gpu).budget_bytes = budget_bytes;
        }
        hardware
    }

    /// The planner's plan, with this budget for each GPU.
    pub fn plan_within(&self, network: &Network, limits: &Limits, budget_bytes: u64, slow_host: bool) -> Plan {
        plan(&network.program, &self.hardware(&vec![budget_bytes; self.cards.len()], slow_host), limits).unwrap()
    }

    /// A plan with an expert cache, placed by hand. The experts of most small models take less than a split's scratch,
    /// so no budget would give them a cache.
    fn plan_with_cache(&self, program: &Program, limits: &Limits, split: GpuFit) -> Plan {
        self.plan_with_cache_on(
            program,
            &self.hardware(&vec![ROOMY; self.cards.len()], split != GpuFit::Cached),
            limits,
            split,
        )
    }

    pub fn plan_with_cache_on(&self, program: &Program, hardware: &Hardware, limits: &Limits, split: GpuFit) -> Plan {
        let (budgets, streams) = (vec![ROOMY; self.cards.len()], split != GpuFit::Cached);
        let resident = plan(program, &self.hardware(&budgets, false), limits).unwrap();
        let units = resident.program().nodes().iter().map(|node| node.unit);
        let cards: BTreeMap<_, _> = units.zip(resident.homes().iter().copied()).collect();

        let head = program.nodes().last().unwrap().op.tensors();
        let mut placement = Placement {
            pipeline_depth: self.cards.len(),
            caches_borrow: split == GpuFit::Pooled,
            ..Placement::default()
        };
        for (index, node) in program.nodes().iter().enumerate() {
            let device = cards[&node.unit];
            let is_untied = matches!(node.op, Op::Embed { table, .. } if !head.contains(&table));
            placement.homes.push(if is_untied || matches!(node.op, Op::Experts(_)) { DeviceId::HOST } else { device });
            if let Op::Experts(gated) = node.op {
                let experts = program.experts_used(node).min(program[gated.gate].matrices / 2);
                placement.shares.insert(NodeId(index), ExpertShare { device, experts, residence: Residence::Cached });
                placement.ring_slots.insert(device, if streams { 3 } else { 0 });
            }
        }
        lower(program, hardware, limits, &placement).unwrap()
    }

    /// The plan for a split.
    pub fn plan(&self, network: &Network, limits: &Limits, split: GpuFit) -> Plan {
        let plan = match split {
            GpuFit::Resident => self.plan_within(network, limits, ROOMY, false),
            GpuFit::Cached | GpuFit::Streamed | GpuFit::Pooled => self.plan_with_cache(&network.program, limits, split),
            GpuFit::AlmostNone => {
                // From the top down, each budget is one byte short of the plan before.
                let smaller = |plan: &Plan| {
                    let budget = plan.footprint(GPU).total_bytes().checked_sub(1)?;
                    Some(self.plan_within(network, limits, budget, false))
                };
                let plans = std::iter::successors(Some(self.plan_within(network, limits, ROOMY, false)), smaller);
                plans.take_while(|plan| plan.nodes_on(GPU).count() > 0).last().unwrap()
            }
        };
        let has_ngrams = has_ngrams(plan.program());
        let is_resident = plan.nodes_on(DeviceId::HOST).all(|(_, node)| has_ngrams && node.op.lookup().is_some());
        assert_eq!(is_resident, split == GpuFit::Resident);
        plan
    }

    /// Loads a plan, and fails unless each GPU is asked for just the bytes that the plan counts, within its budget.
    pub fn load(&self, network: &Network, plan: Plan) -> Engine {
        let allocated = |gpu| self.machine.gpu_counters(gpu).allocated_bytes.get();
        let before: Vec<u64> = self.gpus().map(allocated).collect();
        let engine = self.machine.load(plan, network.weights.as_ref().unwrap()).unwrap();
        for ((gpu, card), before) in self.gpus().zip(&self.cards).zip(before) {
            let planned = engine.plan().footprint(gpu).total_bytes();
            assert!(planned <= engine.plan().hardware().memory(gpu).budget_bytes);
            assert_eq!(allocated(gpu) - before, planned);
            if let Some(counters) = card.as_ref().map(SimulatedCard::counters) {
                assert_eq!(counters.bytes as u64, planned);
                assert!(counters.pinned_bytes <= engine.plan().staging_bytes(gpu), "{counters:?}");
            }
        }
        engine
    }

    pub fn engine(&self, network: &Network, limits: &Limits, split: GpuFit) -> Engine {
        self.load(network, self.plan(network, limits, split))
    }

    /// Waits for the refills that are under way. The next step uses them.
    pub fn settle(&self) {
        let counters = self.machine.gpu_counters(GPU);
        while counters.refills_ended.get() < counters.refills_started.get() {
            std::thread::yield_now();
        }
    }
}

/// Engines go first, as they are declared later. So this sees how they were torn down too.
impl Drop for GpuRig {
    fn drop(&mut self) {
        for card in self.cards.iter().flatten().filter(|_| !std::thread::panicking()) {
            assert_eq!(card.counters().violations, 0, "the simulator has printed each");
        }
    }
}
