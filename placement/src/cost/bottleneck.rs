//! Finds the device and the kind of work that take most of a batch's predicted time.

use std::collections::BTreeMap;

use crate::{BatchLoad, Label, Plan, Role};

/// The largest part of a batch's predicted time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bottleneck {
    /// Where it is spent.
    pub device: Label,
    /// On what, in words.
    pub work: &'static str,
    /// Its share of the time in which tiers are busy.
    pub share: f64,
}

impl Plan {
    /// The tier and the work that take the longest.
    pub fn bottleneck(&self, load: &BatchLoad) -> Bottleneck {
        let mut parts = BTreeMap::new();
        for plan in self.machines() {
            plan.add_busy_seconds(load, &mut parts);
        }
        let all: f64 = parts.values().sum();
        let ((device, work), seconds) = parts.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).expect("a plan has nodes");
        Bottleneck { device, work, share: seconds / all }
    }

    fn add_busy_seconds(&self, load: &BatchLoad, parts: &mut BTreeMap<(Label, &'static str), f64>) {
        for segment in self.program.text_graphs().flat_map(|graph| self.schedule.segments_of(graph)) {
            let device = self.hardware.label(segment.device);
            for &id in &segment.nodes {
                let op = &self.program[id].op;
                let work = match op.tensors().first().map(|&tensor| self.program[tensor].role) {
                    _ if !self.program[id].caches.is_empty() => "attention over the context",
                    Some(Role::Attention) => "attention's matrices",
                    Some(Role::Ffn) => "feed-forward blocks",
                    Some(Role::Expert) => "experts",
                    Some(Role::Output | Role::Embedding) if op.lookup().is_none() => "the output head",
                    _ => "small steps",
                };
                *parts.entry((device, work)).or_default() += self.node_seconds(id, segment.device, load);
            }
            *parts.entry((self.hardware.disk_label(), "reading weights")).or_default() +=
                self.disk_seconds(segment, load);
            *parts.entry((device, "handing values over")).or_default() += self.crossing_seconds(segment, load);
        }
    }
}
