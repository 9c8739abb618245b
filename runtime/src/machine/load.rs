//! Loads a plan onto the machine's devices.

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use bytesize::ByteSize;
use offload_backends::{
    Backend, BackendError, SegmentStats, Ticket, Weights,
    cpu::{CpuBackend, Processor},
    disk::evict_from_page_cache,
    gpu::{ExpertRates, GpuBackend},
    npu::NpuBackend,
};
use offload_placement::{DeviceId, Plan, Tier};

use super::{Machine, gpus::SelectedGpu, npu::NpuStatus};
use crate::{
    Task,
    cluster::WireBackend,
    engine::{Engine, EngineError},
    files::ExpertRatesFile,
};

/// From this many threads on, one is left to refill an expert cache. Memory limits so many threads anyway,
/// and a refill that displaced one of them would hold up the token.
const THREADS_TO_SPARE_ONE: usize = 8;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Stands for a card that the plan gives no work, and that therefore stays closed.
struct UnusedCard;

impl Backend for UnusedCard {
    fn finish(&mut self, _: Ticket) -> Result<SegmentStats, BackendError> {
        unreachable!("the plan has no segment for this card")
    }
}

fn caches_experts(plan: &Plan) -> bool {
    plan.devices().any(|id| !plan.expert_cache(id).slots.is_empty())
}

impl Machine {
    /// Loads a plan that was made for [`Machine::hardware`].
    pub fn load(&self, plan: Plan, weights: &Weights) -> Result<Engine, EngineError> {
        self.load_owned(plan, weights.clone())
    }

    /// Like [`Machine::load`]. Weights that were converted in memory leave RAM as the NPU copies them.
    pub fn load_owned(&self, plan: Plan, weights: Weights) -> Result<Engine, EngineError> {
        if !self.observer.is_listening() {
            return self.load_devices(plan, weights);
        }
        let cards = self.gpus.chosen.iter().map(|gpu| &gpu.counters.loaded_bytes);
        let counters = Vec::from_iter(cards.chain([&*self.processor.loaded_bytes]));
        let loaded_bytes = || counters.iter().map(|counter| counter.get()).sum::<u64>();
        let cached = plan.hardware().of_tier(Tier::Gpu).map(|card| plan.footprint(card).expert_cache_bytes);
        let total = plan.devices().map(|id| plan.footprint(id).weight_bytes).chain(cached).sum();
        let (before, meter) = (loaded_bytes(), self.observer.begin(Task::Loading));
        thread::scope(|scope| {
            let (_is_loading, ended) = mpsc::channel::<()>();
            let watch = move || {
                while ended.recv_timeout(REPORT_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    meter.report(loaded_bytes() - before, total);
                }
                meter.report(loaded_bytes() - before, total);
            };
            // Without a thread, the load only goes unreported.
            let _ = thread::Builder::new().spawn_scoped(scope, watch);
            self.load_devices(plan, weights)
        })
    }

    fn load_devices(&self, plan: Plan, mut weights: Weights) -> Result<Engine, EngineError> {
        weights.fit_to(plan.program());
        let (mut plan, files) = (Arc::new(plan), weights.files());
        let folder = self.profile.as_deref().and_then(Path::parent).filter(|_| caches_experts(&plan));
        let rates_file = folder.map(|folder| ExpertRatesFile::open(folder, &plan, &weights));
        let rates = rates_file.as_ref().map(|file| file.rates.clone()).unwrap_or_default();
        let mut backends = Vec::new();
        // The NPU is the last device but for the wire. It loads first, while no other refers to the weights.
        for id in plan.devices().rev() {
            let backend = self.load_device(&mut plan, id, &mut weights, &rates);
            backends.push(backend.map_err(|cause| EngineError::of_device(plan.hardware(), id, cause))?);
        }
        backends.reverse();
        self.gpus.chosen.iter().for_each(SelectedGpu::close_if_unused);
        if plan.disk().is_used() {
            // The disk tier has opened the files again, by name.
            files.check_paths()?;
        }
        if plan.disk().has_blocks() {
            evict_from_page_cache(&weights);
        }
        Ok(Engine::new(plan, backends)?.watching(files).keeping_expert_rates(rates_file))
    }

    /// A note on each card whose driver has refused to lock experts at a load.
    pub fn refused_locks(&self) -> Vec<String> {
        let refusals = self.gpus.chosen.iter().map(|gpu| (&gpu.name, gpu.counters.unlockable_bytes.get()));
        let note = |(name, bytes)| {
            format!(
                "the driver of {name} would not lock {} of experts in RAM, so they cross the bus more slowly than \
                 the plan predicts",
                ByteSize(bytes)
            )
        };
        refusals.filter(|&(_, bytes)| bytes > 0).map(note).collect()
    }

    /// A GPU corrects `plan` if its driver refuses to lock the experts.
    fn load_device(
        &self,
        plan: &mut Arc<Plan>,
        id: DeviceId,
        weights: &mut Weights,
        rates: &ExpertRates,
    ) -> Result<Box<dyn Backend>, BackendError> {
        let absent = || BackendError::Failed(format!("this machine uses no {}", plan.hardware().label(id)));
        let part = (Arc::clone(plan), id);
        Ok(match plan.hardware()[id].tier {
            Tier::Cpu => Box::new(CpuBackend::load(&self.compute_threads(plan), part.0, id, weights)?),
            Tier::Gpu if !plan.homes().contains(&id) => Box::new(UnusedCard),
            Tier::Gpu => {
                let gpu = self.gpu_for(plan, id).ok_or_else(absent)?;
                let counters = Arc::clone(&gpu.counters);
                let backend = GpuBackend::load(gpu.open()?, counters, part, (weights, rates), self.processor.threads)?;
                *plan = Arc::clone(backend.plan());
                Box::new(backend)
            }
            Tier::Npu => {
                let NpuStatus::InUse(npu, _) = &self.npu else { return Err(absent()) };
                Box::new(NpuBackend::load(npu, &self.compute_threads(plan), part, weights)?)
            }
            Tier::Wire => Box::new(WireBackend::new(self.cluster.as_ref().ok_or_else(absent)?, part.0)),
            Tier::Disk => return Err(absent()),
        })
    }

    /// The processor, less any thread that is left to refill an expert cache.
    fn compute_threads(&self, plan: &Plan) -> Processor {
        let spare_one = caches_experts(plan) && self.processor.threads >= THREADS_TO_SPARE_ONE;
        Processor { threads: self.processor.threads - usize::from(spare_one), ..self.processor.clone() }
    }

    /// The card with the name of the plan's, since a saved plan leaves out those that it does not use.
    /// For another machine's plan, it is the one in the same position.
    fn gpu_for(&self, plan: &Plan, id: DeviceId) -> Option<&SelectedGpu> {
        let hardware = plan.hardware();
        let by_name = self.gpus.chosen.iter().find(|gpu| gpu.name == hardware[id].name);
        by_name.or(self.gpus.chosen.get(hardware.label(id).index.unwrap_or(0)))
    }
}
