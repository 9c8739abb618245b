//! Picks the GPUs to use, and checks each.

use std::{cmp::Reverse, path::Path};

use offload_backends::gpu::{Adapter, AdapterKind, Api, Card, Gpu, Speeds};

use super::system;
use crate::machine::NamedGpu;

/// The state of the search for GPUs: those picked, those listed and those that failed.
#[derive(Default)]
pub(super) struct GpuSearch {
    /// The cards to use, in order. Each is still open from its check, unless it is listed for the second time.
    pub picked: Vec<(Card, Option<Gpu>)>,
    /// Only the APIs that had to be asked, since starting one is slow.
    pub asked: Vec<(Api, Result<Vec<Adapter>, String>)>,
    /// The adapters that failed their check, and how.
    pub failed: Vec<(Adapter, String)>,
}

/// Why an adapter cannot be used at all, if that is known.
pub(super) fn why_unusable(adapter: &Adapter, failed: &[(Adapter, String)]) -> Option<String> {
    let failure = failed.iter().find(|(failed, _)| failed == adapter);
    adapter.unusable.clone().or(failure.map(|(_, why)| format!("it failed its check: {why}")))
}

/// Whether its prefill is as slow as without tensor cores. A GTX 1650 or 1660 has their instructions but not their speed.
///
/// By their specifications, cards that have them do at least 100 operations on bytes for each byte that they read.
fn lacks_tensor_cores(speeds: &Speeds) -> bool {
    speeds.ops_per_s < 30.0 * speeds.read_bytes_per_s
}

impl GpuSearch {
    fn ask(&mut self, api: Api) -> Result<Vec<Adapter>, String> {
        if let Some((_, known)) = self.asked.iter().find(|(asked, _)| *asked == api) {
            return known.clone();
        }
        let adapters = api.adapters();
        self.asked.push((api, adapters.clone()));
        adapters
    }

    /// Picks the adapter if it works, and says whether it does.
    fn pick(&mut self, adapter: &Adapter) -> bool {
        if why_unusable(adapter, &self.failed).is_some() {
            return false;
        }
        let outcome = match self.picked.iter().find(|(card, _)| card.adapter == *adapter) {
            Some((checked, _)) => Ok((checked.clone(), None)),
            None => Card::try_out(adapter).map(|(card, open)| (card, Some(open))),
        };
        let works = outcome.is_ok();
        match outcome {
            Ok(picked) => self.picked.push(picked),
            Err(error) => self.failed.push((adapter.clone(), error.to_string())),
        }
        works
    }

    /// Picks the first that works, by kind and then by memory, and says whether any does.
    fn pick_best(&mut self, mut adapters: Vec<Adapter>) -> bool {
        adapters.sort_by_key(|adapter| (adapter.kind, adapter.api, Reverse(adapter.total_bytes)));
        for adapter in &adapters {
            if self.pick(adapter) {
                return true;
            }
        }
        false
    }

    /// Picks every discrete card that works and has not been picked through another driver.
    fn pick_discrete(&mut self, adapters: &[Adapter]) {
        for adapter in adapters.iter().filter(|adapter| adapter.kind == AdapterKind::Discrete) {
            if !self.picked.iter().any(|(card, _)| card.adapter.is_same_card(adapter)) {
                self.pick(adapter);
            }
        }
    }

    /// Picks every discrete card, through CUDA where that works. If there is none, it picks an integrated GPU.
    pub fn pick_all(&mut self, sysfs: &Path) {
        let mut adapters = self.ask(Api::Cuda).unwrap_or_default();
        self.pick_discrete(&adapters);
        if !self.picked.is_empty() {
            self.prefer_faster_api();
            return self.pick_beside_cuda(&adapters, sysfs);
        }
        if system::may_have_a_gpu() {
            adapters.extend(self.ask(Api::Wgpu).unwrap_or_default());
            self.pick_discrete(&adapters);
        }
        if self.picked.is_empty() {
            adapters.retain(|adapter| adapter.kind == AdapterKind::Integrated);
            self.pick_best(adapters);
        }
    }

    /// Times each card that is slow at prefill under CUDA through wgpu too, and keeps the faster API.
    fn prefer_faster_api(&mut self) {
        for position in 0..self.picked.len() {
            let cuda = self.picked[position].0.clone();
            if !lacks_tensor_cores(&cuda.speeds) {
                continue;
            }
            let adapters = self.ask(Api::Wgpu).unwrap_or_default();
            let Some(twin) = self.unused_twin(&cuda.adapter, &adapters) else { continue };
            // CUDA drives the card, so a failure here is not worth a warning.
            let Ok((wgpu, open)) = Card::try_out(twin) else { continue };
            if wgpu.speeds.request_seconds() < cuda.speeds.request_seconds() {
                self.picked[position] = (wgpu, Some(open));
            }
        }
    }

    /// The same card among `adapters`. Without PCI addresses, cards of one model match each other's adapters too.
    fn unused_twin<'a>(&self, card: &Adapter, adapters: &'a [Adapter]) -> Option<&'a Adapter> {
        let is_picked = |adapter: &Adapter| self.picked.iter().any(|(picked, _)| picked.adapter == *adapter);
        let mut twins = adapters.iter().filter(|adapter| adapter.is_same_card(card) && adapter.unusable.is_none());
        twins.find(|twin| !is_picked(twin))
    }

    /// Starts wgpu only for a card that is known to be there and that CUDA cannot drive. So an ordinary machine does
    /// not wait for it, and a card that `CUDA_VISIBLE_DEVICES` hides stays hidden.
    fn pick_beside_cuda(&mut self, cuda_adapters: &[Adapter], sysfs: &Path) {
        let unusable = cuda_adapters.iter().filter(|adapter| why_unusable(adapter, &self.failed).is_some());
        let mut addresses = system::cards_without_cuda(sysfs);
        addresses.extend(unusable.filter_map(|adapter| adapter.pci_address.clone()));
        if !addresses.is_empty() {
            let mut adapters = self.ask(Api::Wgpu).unwrap_or_default();
            adapters.retain(|adapter| adapter.pci_address.as_ref().is_some_and(|address| addresses.contains(address)));
            self.pick_discrete(&adapters);
        }
    }

    /// Picks a device that was asked for by name, or says why not.
    pub fn pick_named(&mut self, named: NamedGpu) -> Result<(), String> {
        let mut adapters = self.ask(named.api)?;
        let count = adapters.len();
        if count == 0 {
            return Err("it finds no device".into());
        }
        if let Some(index) = named.index {
            adapters.retain(|adapter| adapter.index == index);
            if adapters.is_empty() {
                return Err(format!("it has {count} devices, counted from 0, and so no number {index}"));
            }
        } else if adapters.iter().any(|adapter| adapter.kind != AdapterKind::Software) {
            // A card that fails is reported, not quietly replaced by software.
            adapters.retain(|adapter| adapter.kind != AdapterKind::Software);
        }
        if self.pick_best(adapters.clone()) {
            return Ok(());
        }
        let explain = |adapter: &Adapter| Some(format!("{}: {}", adapter.name, why_unusable(adapter, &self.failed)?));
        Err(adapters.iter().filter_map(explain).collect::<Vec<_>>().join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapter(api: Api, index: usize) -> Adapter {
        let name = "GTX 1660".into();
        Adapter { api, index, name, kind: AdapterKind::Discrete, total_bytes: None, pci_address: None, unusable: None }
    }

    #[test]
    fn two_cards_of_one_model_get_an_adapter_each_and_never_an_unusable_one() {
        let unusable = Adapter { unusable: Some("too old".into()), ..adapter(Api::Wgpu, 0) };
        let adapters = [unusable, adapter(Api::Wgpu, 1), adapter(Api::Wgpu, 2)];
        let mut search = GpuSearch::default();
        for index in 0..2 {
            let twin = search.unused_twin(&adapter(Api::Cuda, index), &adapters).unwrap().clone();
            assert_eq!(twin, adapters[index + 1]);
            let card = Card { adapter: twin, free_bytes: None, speeds: Speeds::SLOW_GPU, locks_files: false };
            search.picked.push((card, None));
        }
    }
}
