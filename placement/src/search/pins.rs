//! Resolves the user's `GLOB=TIER` pins to a tier for each node.

use std::ops::Range;

use super::{FixedPlacement, PlacementSearch};
use crate::{
    DeviceId, DiskLayout, Hardware, Label, Limits, Node, NodeId, Op, Placement, PlanError, Program, TensorId, Tier,
};

/// Where the user's pins send each node, if anywhere.
pub(super) fn of_nodes(
    program: &Program,
    hardware: &Hardware,
    limits: &Limits,
    fixed: &FixedPlacement,
) -> Result<Vec<Option<Label>>, PlanError> {
    let of_tensors = of_tensors(program, hardware, limits)?;
    let mut of_values = vec![None; program.values().len()];
    let mut pins = Vec::with_capacity(program.nodes().len());
    for (index, node) in program.nodes().iter().enumerate() {
        let runs = |pin: &Label| pin.tier.target().supports(program, node);
        let pin = match of_own_tensors(program, node, &of_tensors)? {
            _ if !fixed.is_free(program, NodeId(index)) => None,
            // Pins to the NPU pass over norms, routers and the like, so that a whole layer can be named.
            Some(pin) if pin.tier == Tier::Npu && node.op.matrices().is_empty() => None,
            // Likewise, pins to a GPU pass over a table of n-grams, and the like.
            Some(pin) if pin.tier == Tier::Gpu && is_always_on_host(node) => None,
            Some(pin) => runs(&pin).map(|()| Some(pin))?,
            // Users name tensors, so attention with its cache, and a sum, go where all their inputs were sent.
            None if !node.caches.is_empty() || node.op.tensors().is_empty() => {
                let of_inputs = node.inputs.iter().map(|input| of_values[input.0]);
                of_inputs.reduce(|a, b| a.filter(|_| a == b)).flatten().filter(|pin| runs(pin).is_ok())
            }
            None => None,
        };
        for output in &node.outputs {
            of_values[output.0] = pin.map(runs_on);
        }
        pins.push(pin);
    }
    spread_over_caches(program, &mut pins)?;
    Ok(pins)
}

fn is_always_on_host(node: &Node) -> bool {
    matches!(node.op, Op::NgramEmbed { .. } | Op::Standardize { .. })
}

/// The tier that computes with what is pinned: the CPU multiplies what is on disk.
fn runs_on(pin: Label) -> Label {
    if pin.tier == Tier::Disk { Tier::Cpu.into() } else { pin }
}

/// The pin that satisfies two, if one does: `gpu:1` is also a `gpu`.
fn meeting_both(a: Label, b: Label) -> Option<Label> {
    let agree = a.tier == b.tier && a.index.zip(b.index).is_none_or(|(a, b)| a == b);
    agree.then(|| a.max(b))
}

/// The pin of each tensor, if any. It refuses a pin that could have no effect.
fn of_tensors(program: &Program, hardware: &Hardware, limits: &Limits) -> Result<Vec<Option<Label>>, PlanError> {
    let mut pins = vec![None; program.tensors().len()];
    for pin in &limits.pins {
        let (pattern, device) = (pin.pattern.glob().to_string(), pin.device);
        let Some(found) = hardware.find(runs_on(device)) else { return Err(PlanError::AbsentTier { pattern, device }) };
        // With one card, `gpu:0` and `gpu` are the same.
        let device = if device.index.is_some() { hardware.label(found) } else { device };
        let is_named: Vec<bool> = program.tensors().iter().map(|tensor| pin.pattern.is_match(&tensor.name)).collect();
        let names_any = |tensors: Vec<TensorId>| tensors.iter().any(|tensor| is_named[tensor.0]);
        let mut nodes = program.nodes().iter();
        match device.tier {
            _ if !is_named.contains(&true) => return Err(PlanError::UnmatchedPin(pattern)),
            Tier::Npu if !nodes.any(|node| !node.op.matrices().is_empty() && names_any(node.op.tensors())) => {
                return Err(PlanError::NothingForNpu(pattern));
            }
            Tier::Gpu if !nodes.any(|node| !is_always_on_host(node) && names_any(node.op.tensors())) => {
                return Err(PlanError::NoKernel(Tier::Gpu));
            }
            Tier::Disk if !nodes.any(|node| names_any(DiskLayout::takes(program, node))) => {
                return Err(PlanError::NothingForDisk(pattern));
            }
            _ => {}
        }
        for tensor in (0..pins.len()).filter(|&tensor| is_named[tensor]) {
            pins[tensor] = Some(device);
        }
    }
    Ok(pins)
}

/// The pin that a node's tensors give it. They must agree on its device, and its matrices on whether they are on disk.
fn of_own_tensors(program: &Program, node: &Node, pins: &[Option<Label>]) -> Result<Option<Label>, PlanError> {
    let agreed = |tensors: Vec<TensorId>, view: fn(Label) -> Label| {
        let mut pinned = tensors.into_iter().filter_map(|id| Some((&program[id].name, view(pins[id.0]?))));
        let Some((mut first, mut pin)) = pinned.next() else { return Ok(None) };
        for (name, other) in pinned {
            let both = meeting_both(pin, other).ok_or_else(|| PlanError::SplitNode(first.clone(), name.clone()))?;
            if both != pin {
                (first, pin) = (name, both);
            }
        }
        Ok(Some(pin))
    };
    let device = agreed(node.op.tensors(), runs_on)?;
    if device.is_some() {
        return Ok(agreed(DiskLayout::takes(program, node), |pin| pin)?.or(device));
    }
    Ok(device)
}

/// A pin on one user of a cache holds for all of them.
fn spread_over_caches(program: &Program, pins: &mut [Option<Label>]) -> Result<(), PlanError> {
    let mut of_caches = vec![None; program.caches().len()];
    for (node, &pin) in program.nodes().iter().zip(&*pins) {
        let (Some(pin), layer) = (pin, node.unit.layer.unwrap_or(0)) else { continue };
        for cache in &node.caches {
            let (agreed, first_layer) = of_caches[cache.0].get_or_insert((pin, layer));
            *agreed = meeting_both(*agreed, pin).ok_or(PlanError::SplitCache(*first_layer, layer))?;
        }
    }
    for (node, pin) in program.nodes().iter().zip(pins) {
        *pin = node.caches.iter().find_map(|cache| Some(of_caches[cache.0]?.0)).or(*pin);
    }
    Ok(())
}

impl PlacementSearch<'_> {
    /// Everything on the host, but for what is pinned. A pin to `gpu` means the card that has the node's layer.
    pub(super) fn pinned(&self, cards: &[DeviceId], spans: &[Range<usize>]) -> Placement {
        let mut placement = self.all_on_host(cards.len());
        for group in self.groups {
            for (id, pin) in group.nodes.iter().filter_map(|&id| Some((id, self.pins[id.0]?))) {
                placement.homes[id.0] = match pin {
                    Label { tier: Tier::Gpu, index: None, .. } => {
                        cards[spans.partition_point(|it| it.end <= group.span)]
                    }
                    _ => self.hardware.find(runs_on(pin)).expect("pins name devices that exist"),
                };
                if pin.tier == Tier::Disk {
                    placement.on_disk.insert(id);
                }
            }
            // The sums of a group whose weights are all on one card go there too.
            let (weighted, others): (Vec<NodeId>, Vec<NodeId>) =
                group.nodes.iter().partition(|&&id| !self.program[id].op.tensors().is_empty());
            let Some(home) = weighted.first().map(|id| placement.homes[id.0]) else { continue };
            if cards.contains(&home) && weighted.iter().all(|id| placement.homes[id.0] == home) {
                for id in others {
                    if self.program[id].caches.is_empty() && self.may_move(id, home) {
                        placement.homes[id.0] = home;
                    }
                }
            }
        }
        placement
    }
}
