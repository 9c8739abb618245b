//! Detects the host's CPU: its instruction set, its cores and its free memory.

use std::{collections::BTreeSet, num::NonZero, sync::Arc};

use offload_kernels::cpu::{Isa, IsaLevel, agrees_with_plain};
use offload_placement::{Device, Tier};
use rayon::{ThreadPool, ThreadPoolBuilder};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::{
    fast_cores, free_memory,
    topology::{Topology, interleave},
};
use crate::{BackendError, gpu::Counter};

/// Memory left to the rest of this program and to the system.
const MARGIN_BYTES: u64 = 256 << 20;

/// The host's processor, as the CPU tier will use it.
#[derive(Clone, Debug)]
pub struct Processor {
    /// Its maker's name for it.
    pub name: String,
    /// The fastest instruction set that is allowed, and that passed its check.
    pub isa: Isa,
    /// Faster ones that gave wrong results.
    pub rejected: Vec<Isa>,
    /// How many threads share each operation.
    pub threads: usize,
    /// The physical cores of every kind that may be used.
    pub physical_cores: usize,
    /// The cores that the threads keep to. Empty leaves that to the system.
    pub cores: Vec<usize>,
    /// The memory nodes that weights are spread over. Empty unless the cores belong to several.
    pub nodes: BTreeSet<usize>,
    /// Memory that is free or can be reclaimed, less a margin.
    pub free_bytes: u64,
    /// The weights that loads have brought into RAM so far.
    pub loaded_bytes: Arc<Counter>,
}

impl Processor {
    /// Looks at this machine. By default there is a thread for each physical core of the fast kind that may be used.
    pub fn detect(threads: Option<NonZero<usize>>, cap: Option<IsaLevel>, topology: &Topology) -> Processor {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let name = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|name| !name.is_empty());

        let mut allowed = Isa::available();
        allowed.retain(|isa| cap.is_none_or(|cap| isa.level() <= cap));
        let first_correct =
            allowed.iter().position(|&isa| agrees_with_plain(isa)).expect("plain Rust agrees with itself");

        // This heeds affinity masks and CPU quotas.
        let runnable = std::thread::available_parallelism().map_or(1, NonZero::get);
        let physical_cores = System::physical_core_count().map_or(runnable, |cores| cores.clamp(1, runnable));
        let usable = Processor::allowed_cores();
        let mut fast: Vec<usize> =
            usable.iter().copied().filter(|core| topology.fast_cores.contains_key(core)).collect();
        if threads.is_some_and(|threads| threads.get() > fast.len()) {
            fast.clear();
        }
        let fast_physical: BTreeSet<usize> = fast.iter().map(|core| topology.fast_cores[core]).collect();
        let fast_count = if fast.is_empty() { fast_cores::count() } else { Some(fast_physical.len()) };
        let default_threads = fast_count.map_or(physical_cores, |count| count.min(runnable));
        let nodes: BTreeSet<usize> = usable.iter().filter_map(|core| topology.nodes.get(core).copied()).collect();
        Processor {
            name: name.unwrap_or("CPU").to_owned(),
            isa: allowed[first_correct],
            rejected: allowed[..first_correct].to_vec(),
            threads: threads.map_or(default_threads, NonZero::get),
            physical_cores,
            cores: fast,
            nodes: if nodes.len() > 1 { nodes } else { BTreeSet::new() },
            free_bytes: free_memory::bytes().saturating_sub(MARGIN_BYTES),
            loaded_bytes: Arc::default(),
        }
    }

    /// The same processor with a thread for every physical core, if that is more than it has.
    pub fn with_all_cores(&self) -> Option<Processor> {
        let all = Processor { threads: self.physical_cores, cores: Vec::new(), ..self.clone() };
        (all.threads > self.threads).then_some(all)
    }

    /// The cores that the calling thread may run on. Only Linux tells.
    pub fn allowed_cores() -> Vec<usize> {
        #[cfg(target_os = "linux")]
        if let Ok(set) = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)) {
            return (0..nix::sched::CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)).collect();
        }
        Vec::new()
    }

    /// Starts its threads. The caller works among them, so it keeps to their cores from now on too.
    pub(crate) fn pool(&self) -> Result<ThreadPool, BackendError> {
        #[cfg(target_os = "linux")]
        if !self.cores.is_empty() {
            let mut set = nix::sched::CpuSet::new();
            let listed = self.cores.iter().try_for_each(|&core| set.set(core));
            // New threads inherit this. A refusal only leaves them to the system.
            let _ = listed.and_then(|()| nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &set));
        }
        let pool =
            ThreadPoolBuilder::new().num_threads(self.threads).thread_name(|index| format!("offload-cpu-{index}"));
        let nodes = self.nodes.clone();
        pool.start_handler(move |_| interleave(&nodes))
            .build()
            .map_err(|error| BackendError::Failed(format!("threads could not be started: {error}")))
    }

    /// The processor as the planner sees it. The rates are estimates from the instruction set and the threads.
    pub fn profile(&self) -> Device {
        let (integer_gops, float_gops, read_gb) = match self.isa.level() {
            IsaLevel::Avx512 => (400.0, 150.0, 20.0),
            IsaLevel::Avx2 => (160.0, 75.0, 14.0),
            IsaLevel::Neon => (70.0, 24.0, 7.0),
            IsaLevel::Scalar => (12.0, 12.0, 2.0),
        };
        let threads = self.threads as f64;
        Device {
            name: self.name.clone(),
            tier: Tier::Cpu,
            // Two memory channels fill up at about 60 GB/s; machines with many cores have more channels.
            read_bytes_per_s: 1e9 * (read_gb * threads).min(60f64.max(5.0 * threads)),
            integer_ops_per_s: 1e9 * integer_gops * threads,
            float_ops_per_s: 1e9 * float_gops * threads,
            launch_s: 2e-6,
            required: false,
            software: false,
            rates: Default::default(),
        }
    }
}
