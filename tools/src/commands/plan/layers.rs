//! Works out the plan's map of layers: which device has each layer's attention, FFN and experts.

use std::collections::{BTreeMap, BTreeSet};

use offload::internals::placement::{Label, Plan, Role, Tier};

use super::holders;
use crate::notes;

/// One cell of the map: where a layer's tensors of one role are.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LayerLocation {
    On(Label),
    /// On a slower tier, with some of the experts on this device.
    Partly(Label),
    Mixed,
    /// For the row that shows which machine has a layer.
    Rank(usize),
}

impl LayerLocation {
    fn among(role: Role, devices: &BTreeSet<Label>) -> LayerLocation {
        let faster = devices.iter().find(|device| matches!(device.tier, Tier::Gpu | Tier::Npu));
        match (devices.first(), faster) {
            (Some(&only), _) if devices.len() == 1 => LayerLocation::On(only),
            (_, Some(&faster)) if role == Role::Expert => LayerLocation::Partly(faster),
            _ => LayerLocation::Mixed,
        }
    }

    /// A tier's initial. Of several cards, each has its number, and a letter from `a` for what it holds partly.
    pub fn letter(self) -> char {
        let initial = |device: Label| char::from(device.tier.name().as_bytes()[0]);
        let of_card = |letters: &str, device: Label| letters.chars().nth(device.index?);
        match self {
            LayerLocation::On(device) => of_card("0123456789", device).unwrap_or(initial(device).to_ascii_uppercase()),
            LayerLocation::Partly(device) => of_card("abcdefhijk", device).unwrap_or(initial(device)),
            LayerLocation::Mixed => '*',
            LayerLocation::Rank(rank) => char::from_digit(rank as u32 % 10, 10).expect("it is a digit"),
        }
    }

    pub fn meaning(self) -> String {
        match self {
            LayerLocation::On(device) => device.to_string(),
            LayerLocation::Partly(device) => format!("partly {device}"),
            LayerLocation::Mixed => "several tiers".into(),
            LayerLocation::Rank(rank) => format!("rank {rank}"),
        }
    }
}

/// For each role, where its tensors are in each layer that has any.
pub fn locations(plan: &Plan) -> Vec<(&'static str, Vec<Option<LayerLocation>>)> {
    let program = plan.program();
    let mut layer_of = BTreeMap::new();
    for node in program.nodes() {
        let Some(layer) = node.unit.layer else { continue };
        layer_of.extend(node.op.tensors().into_iter().map(|tensor| (tensor, layer)));
    }
    let mut held: Vec<_> = holders(plan).map(|(tensor, device, _)| (tensor, device)).collect();
    for (plan, id) in plan.machines().into_iter().flat_map(|plan| plan.devices().map(move |id| (plan, id))) {
        held.extend(plan.expert_cache(id).slots.keys().map(|&gate| (gate, plan.hardware().label(id))));
    }

    let mut devices: BTreeMap<(Role, usize), BTreeSet<Label>> = BTreeMap::new();
    for (tensor, device) in held.into_iter().filter(|&(tensor, _)| program[tensor].rows > 1) {
        if let Some(&layer) = layer_of.get(&tensor) {
            devices.entry((program[tensor].role, layer)).or_default().insert(Label { rank: None, ..device });
        }
    }
    let count = devices.keys().map(|&(_, layer)| layer + 1).max().unwrap_or(0);
    let row = |role: Role| {
        let location = |layer| devices.get(&(role, layer)).map(|found| LayerLocation::among(role, found));
        (role.name(), (0..count).map(location).collect::<Vec<_>>())
    };
    let rows = [Role::Attention, Role::Ffn, Role::Expert].into_iter().map(row);
    let mut ranks = vec![None; count];
    for machine in plan.machines().into_iter().filter(|_| plan.stages() > 1) {
        let layers = notes::ranks::layers_of(machine).into_iter().filter(|&layer| layer < count);
        for layer in layers {
            ranks[layer] = Some(LayerLocation::Rank(machine.hardware().rank()));
        }
    }
    rows.chain([("rank", ranks)]).filter(|(_, locations)| locations.iter().any(Option::is_some)).collect()
}
