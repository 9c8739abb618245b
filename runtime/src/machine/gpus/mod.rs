//! The GPUs that plans may use, each with its budget.

mod budgets;
mod listing;
mod search;
mod system;

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use offload_backends::{
    BackendError,
    gpu::{Adapter, Api, Card, Gpu, GpuCounters},
};

use self::search::GpuSearch;
use super::{DeviceOptions, GpuChoice, MachineError};

/// A GPU that plans may use. A card that is named twice gives two.
pub(super) struct SelectedGpu {
    pub card: Card,
    /// Unique among the GPUs in use, so that a plan's device is recognised by it.
    pub name: String,
    pub budget_bytes: u64,
    pub counters: Arc<GpuCounters>,
    /// Still open from its check, for the first plan to be loaded.
    open: Mutex<Option<Gpu>>,
}

impl SelectedGpu {
    fn take_open(&self) -> Option<Gpu> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub fn open(&self) -> Result<Gpu, BackendError> {
        self.take_open().map_or_else(|| self.card.open(), Ok)
    }

    /// Closes it if no plan has taken it. Even a bare context takes some hundreds of megabytes of the card's memory.
    pub fn close_if_unused(&self) {
        drop(self.take_open());
    }
}

/// The GPUs in use, and what is known of the others.
pub(super) struct Gpus {
    pub chosen: Vec<SelectedGpu>,
    /// Whether the user named them, so that they are used even where the CPU would be faster.
    pub are_named: bool,
    is_off: bool,
    asked: Vec<(Api, Result<Vec<Adapter>, String>)>,
    failed: Vec<(Adapter, String)>,
}

impl Gpus {
    /// `host_bytes` is the host's free memory, a part of which the GPUs without their own may use.
    pub fn detect(options: &DeviceOptions, host_bytes: u64, sysfs: &Path) -> Result<Gpus, MachineError> {
        let named = options.named_gpus()?;
        let mut search = GpuSearch::default();
        for &gpu in &named {
            search.pick_named(gpu).map_err(|why| MachineError::NoGpu(format!("{gpu}: {why}")))?;
        }
        if named.is_empty() && options.gpu == GpuChoice::Auto {
            search.pick_all(sysfs);
        }
        let GpuSearch { picked, asked, failed } = search;
        if (1..picked.len()).contains(&options.vram_each.len()) {
            return Err(MachineError::Budgets { budgets: options.vram_each.len(), gpus: picked.len() });
        }

        let cards: Vec<&Card> = picked.iter().map(|(card, _)| card).collect();
        let budgets = budgets::budgets(&cards, |position| options.vram_of(position), host_bytes);
        let mut chosen: Vec<SelectedGpu> = Vec::new();
        for ((card, open), budget_bytes) in picked.into_iter().zip(budgets) {
            let name = match chosen.iter().filter(|earlier| earlier.card.adapter == card.adapter).count() {
                0 => card.name(),
                earlier => format!("{} #{}", card.name(), earlier + 1),
            };
            chosen.push(SelectedGpu { card, name, budget_bytes, counters: Arc::default(), open: Mutex::new(open) });
        }
        let is_off = named.is_empty() && options.gpu == GpuChoice::Off;
        Ok(Gpus { chosen, are_named: !named.is_empty(), is_off, asked, failed })
    }
}
