//! Describes every GPU, and says why any is unused.

use bytesize::ByteSize;
use offload_backends::gpu::{Adapter, AdapterKind, Api};
use offload_placement::Tier;

use super::{Gpus, search::why_unusable};
use crate::machine::DeviceListing;

impl Gpus {
    fn why_unused(&self, adapter: &Adapter) -> String {
        if let Some(why) = why_unusable(adapter, &self.failed) {
            return why;
        }
        if self.is_off {
            return "--gpu is off".into();
        }
        let id = adapter.id();
        if adapter.kind == AdapterKind::Software {
            return format!("it is software that runs on the CPU; `--gpu {id}` picks it anyway");
        }
        let in_use = self.chosen.iter().map(|chosen| &chosen.card.adapter);
        if let Some(twin) = in_use.clone().find(|other| other.is_same_card(adapter)) {
            return format!("this card is used as {}; `--gpu {id}` picks this driver", twin.id());
        }
        match in_use.map(Adapter::id).collect::<Vec<_>>().join(",") {
            none if none.is_empty() => format!("it has no device file that is looked for; `--gpu {id}` picks it"),
            others => format!("`--gpu {id}` picks it instead of {others}, and `--gpu {others},{id}` adds it"),
        }
    }

    fn describe(&self, adapter: &Adapter) -> DeviceListing {
        let kind = match adapter.kind {
            AdapterKind::Discrete => "discrete",
            AdapterKind::Integrated => "integrated, used only where it is faster",
            AdapterKind::Software => "software",
        };
        let mut detail = format!("{}, {kind}", adapter.id());
        detail.extend(adapter.total_bytes.map(|total| format!(", {} of memory", ByteSize(total))));
        let mut card = None;
        for (position, chosen) in self.chosen.iter().enumerate().filter(|(_, it)| it.card.adapter == *adapter) {
            let lead = if self.chosen.len() > 1 { format!("\nused as gpu:{position}, with") } else { ",".into() };
            detail += &format!("{lead} a budget of {}", ByteSize(chosen.budget_bytes));
            card = Some(&chosen.card);
        }
        if card.is_some() && adapter.kind == AdapterKind::Discrete && adapter.total_bytes.is_none() {
            detail += " (its API does not tell its memory; --vram sets this)";
        }
        if let Some(speeds) = card.filter(|_| adapter.kind != AdapterKind::Software).map(|card| card.speeds) {
            detail += &format!(
                "\nmeasured: reads {:.0} GB/s, multiplies {:.1} Top/s, bus {:.1} GB/s, round trip {:.0} us",
                speeds.read_bytes_per_s / 1e9,
                speeds.ops_per_s / 1e12,
                speeds.link.bytes_per_s / 1e9,
                speeds.link.latency_s * 1e6
            );
        }
        let unused_because = card.is_none().then(|| self.why_unused(adapter));
        DeviceListing { tier: Tier::Gpu, name: adapter.name.clone(), detail, unused_because }
    }

    /// The adapters that `auto` found and could not use.
    pub fn rejected(&self) -> Vec<DeviceListing> {
        if self.are_named {
            return Vec::new();
        }
        let found = self.asked.iter().flat_map(|(_, found)| found).flatten();
        let unusable = found.filter(|adapter| why_unusable(adapter, &self.failed).is_some());
        unusable.map(|adapter| self.describe(adapter)).collect()
    }

    fn listing_of(&self, api: Api) -> Vec<DeviceListing> {
        let asked = self.asked.iter().find(|(asked, _)| *asked == api);
        let why_none = match asked.map_or_else(|| api.adapters(), |(_, adapters)| adapters.clone()) {
            Ok(adapters) if adapters.is_empty() => "it finds no device".into(),
            Ok(adapters) => return adapters.iter().map(|adapter| self.describe(adapter)).collect(),
            Err(why) => why,
        };
        let name = api.to_string();
        vec![DeviceListing { tier: Tier::Gpu, name, detail: String::new(), unused_because: Some(why_none) }]
    }

    /// Every adapter of both APIs, and each API that has none.
    pub fn listing(&self) -> Vec<DeviceListing> {
        [Api::Cuda, Api::Wgpu].into_iter().flat_map(|api| self.listing_of(api)).collect()
    }
}
