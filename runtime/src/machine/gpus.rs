//! Picks the GPU to use, and says why each other one is not.

use std::{
    cmp::Reverse,
    path::Path,
    sync::{Mutex, PoisonError},
};

use bytesize::ByteSize;
use offload_backends::{
    BackendError,
    gpu::{Adapter, Api, Card, Gpu, Kind},
};
use offload_placement::Tier;

use super::{DeviceListing, DeviceOptions, GpuChoice, MachineError};

/// The budget of a card whose API does not tell its memory.
const UNKNOWN_MEMORY_BYTES: u64 = 2 << 30;

/// The GPU that plans may use.
pub(super) struct Chosen {
    pub card: Card,
    pub budget_bytes: u64,
    /// Still open from its check, for the first plan to be loaded.
    open: Mutex<Option<Gpu>>,
}

impl Chosen {
    pub fn open(&self) -> Result<Gpu, BackendError> {
        let open = self.open.lock().unwrap_or_else(PoisonError::into_inner).take();
        open.map_or_else(|| self.card.adapter.open(), Ok)
    }
}

/// What was found.
pub(super) struct Gpus {
    pub chosen: Option<Chosen>,
    choice: GpuChoice,
    /// Only the APIs that had to be asked, since starting one is slow.
    asked: Vec<(Api, Result<Vec<Adapter>, String>)>,
    failed: Vec<(Adapter, String)>,
}

impl Gpus {
    /// `host_bytes` is the host's free memory, half of which a GPU without its own may use.
    pub fn detect(options: &DeviceOptions, host_bytes: u64) -> Result<Gpus, MachineError> {
        let mut gpus = Gpus { chosen: None, choice: options.gpu, asked: Vec::new(), failed: Vec::new() };
        let found = match options.gpu.api() {
            Some(api) => {
                Some(gpus.named(api, options.gpu_index).map_err(|why| MachineError::NoGpu(format!("{api}: {why}")))?)
            }
            None if options.gpu == GpuChoice::Auto => gpus.best(),
            None => None,
        };
        gpus.chosen = found.map(|(card, device)| {
            let (own, shared) = (card.free_bytes, host_bytes / 2);
            let usual = match card.adapter.kind {
                Kind::Discrete => {
                    own.or(card.adapter.total_bytes.map(|all| all / 4 * 3)).unwrap_or(UNKNOWN_MEMORY_BYTES)
                }
                Kind::Integrated | Kind::Software => own.map_or(shared, |own| own.min(shared)),
            };
            let most = own.or(card.adapter.total_bytes.filter(|_| card.adapter.kind == Kind::Discrete));
            let budget_bytes = options.vram.map_or(usual, |asked| asked.min(most.unwrap_or(asked)));
            Chosen { card, budget_bytes, open: Mutex::new(Some(device)) }
        });
        Ok(gpus)
    }

    fn ask(&mut self, api: Api) -> Result<Vec<Adapter>, String> {
        let adapters = api.adapters();
        self.asked.push((api, adapters.clone()));
        adapters
    }

    /// The first that passes its check, by kind and then by memory.
    fn try_out(&mut self, mut adapters: Vec<Adapter>) -> Option<(Card, Gpu)> {
        adapters.retain(|adapter| adapter.unusable.is_none());
        adapters.sort_by_key(|adapter| (adapter.kind, adapter.api, Reverse(adapter.total_bytes)));
        adapters.into_iter().find_map(|adapter| {
            Card::try_out(&adapter).map_err(|error| self.failed.push((adapter, error.to_string()))).ok()
        })
    }

    fn best(&mut self) -> Option<(Card, Gpu)> {
        let cuda = self.ask(Api::Cuda).unwrap_or_default().into_iter();
        let (cards, mut others): (Vec<_>, Vec<_>) = cuda.partition(|adapter| adapter.kind == Kind::Discrete);
        self.try_out(cards).or_else(|| {
            if may_have_a_gpu() {
                others.extend(self.ask(Api::Wgpu).unwrap_or_default());
            }
            others.retain(|adapter| adapter.kind != Kind::Software);
            self.try_out(others)
        })
    }

    fn named(&mut self, api: Api, index: Option<usize>) -> Result<(Card, Gpu), String> {
        let mut adapters = self.ask(api)?;
        let (count, any_real) = (adapters.len(), adapters.iter().any(|adapter| adapter.kind != Kind::Software));
        // A card that fails is reported, not quietly replaced by software.
        adapters.retain(|adapter| {
            index.map_or(!any_real || adapter.kind != Kind::Software, |index| adapter.index == index)
        });
        self.try_out(adapters.clone()).ok_or_else(|| match index {
            _ if count == 0 => "it finds no device".into(),
            Some(index) if adapters.is_empty() => {
                format!("it has {count} devices, counted from 0, and so no number {index}")
            }
            _ => {
                let each = adapters.iter().map(|adapter| format!("{}: {}", adapter.name, self.why_unused(adapter)));
                each.collect::<Vec<_>>().join("; ")
            }
        })
    }

    fn why_unused(&self, adapter: &Adapter) -> String {
        let failure = self.failed.iter().find(|(failed, _)| failed == adapter).map(|(_, why)| why);
        match (&adapter.unusable, failure, &self.chosen) {
            (Some(why), ..) => why.clone(),
            (_, Some(why), _) => format!("it failed its check: {why}"),
            _ if self.choice == GpuChoice::Off => "--gpu is off".into(),
            (.., Some(chosen)) if adapter.kind != Kind::Software => {
                format!("{} is used instead; `--gpu {}` picks this one", flag(&chosen.card.adapter), flag(adapter))
            }
            _ if adapter.kind != Kind::Software => {
                format!("it has no device file that is looked for; `--gpu {}` picks it", flag(adapter))
            }
            _ => format!("it is software that runs on the CPU; `--gpu {}` picks it anyway", flag(adapter)),
        }
    }

    fn describe(&self, adapter: &Adapter) -> DeviceListing {
        let kind = match adapter.kind {
            Kind::Discrete => "discrete",
            Kind::Integrated => "integrated, used only where it is faster",
            Kind::Software => "software",
        };
        let mut detail = format!("{}, {kind}", flag(adapter));
        detail.extend(adapter.total_bytes.map(|total| format!(", {} of memory", ByteSize(total))));
        let chosen = self.chosen.as_ref().filter(|chosen| chosen.card.adapter == *adapter);
        if let Some(Chosen { card, budget_bytes, .. }) = chosen {
            detail += &format!(", a budget of {}", ByteSize(*budget_bytes));
            if adapter.kind == Kind::Discrete && adapter.total_bytes.is_none() {
                detail += " (its API does not tell its memory; --vram sets this)";
            }
            if adapter.kind != Kind::Software {
                let (speeds, link) = (card.speeds, card.speeds.link);
                detail += &format!(
                    "\nmeasured: reads {:.0} GB/s, multiplies {:.1} Top/s, bus {:.1} GB/s, round trip {:.0} us",
                    speeds.read_bytes_per_s / 1e9,
                    speeds.ops_per_s / 1e12,
                    link.bytes_per_s / 1e9,
                    link.latency_s * 1e6
                );
            }
        }
        let unused_because = chosen.is_none().then(|| self.why_unused(adapter));
        DeviceListing { tier: Tier::Gpu, name: adapter.name.clone(), detail, unused_because }
    }

    /// The adapters that `auto` found and could not use.
    pub fn rejected(&self) -> Vec<DeviceListing> {
        let found = self.asked.iter().filter(|_| self.choice == GpuChoice::Auto).flat_map(|(_, found)| found).flatten();
        let has_failed = |adapter: &Adapter| self.failed.iter().any(|(failed, _)| failed == adapter);
        found
            .filter(|adapter| adapter.unusable.is_some() || has_failed(adapter))
            .map(|adapter| self.describe(adapter))
            .collect()
    }

    /// Every adapter of both APIs, and each API that has none.
    pub fn listing(&self) -> Vec<DeviceListing> {
        let of_api = |api: Api| {
            let asked = self.asked.iter().find(|(asked, _)| *asked == api);
            match asked.map_or_else(|| api.adapters(), |(_, adapters)| adapters.clone()) {
                Ok(adapters) if !adapters.is_empty() => adapters.iter().map(|adapter| self.describe(adapter)).collect(),
                none => {
                    let unused_because = Some(none.err().unwrap_or("it finds no device".into()));
                    vec![DeviceListing {
                        tier: Tier::Gpu,
                        name: api.to_string(),
                        detail: String::new(),
                        unused_because,
                    }]
                }
            }
        };
        [Api::Cuda, Api::Wgpu].into_iter().flat_map(of_api).collect()
    }
}

/// Asking Vulkan loads any software driver for good, which costs a machine with no GPU some 60 MB.
fn may_have_a_gpu() -> bool {
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0"];
    !cfg!(target_os = "linux") || nodes.iter().any(|node| Path::new(node).exists())
}

/// What `--gpu` takes to pick this adapter.
fn flag(adapter: &Adapter) -> String {
    format!("{}:{}", adapter.api, adapter.index)
}
