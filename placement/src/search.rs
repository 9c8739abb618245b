//! Chooses a home for every node.

use crate::{DeviceId, Graph, Hardware, Limits, Plan, PlanError};

/// Places `graph` on `hardware`, within every device's budget.
pub fn plan(graph: &Graph, hardware: &Hardware, limits: &Limits) -> Result<Plan, PlanError> {
    let pinned = pinned_homes(graph, hardware, limits)?;
    let homes = pinned.iter().map(|home| home.unwrap_or(DeviceId::HOST)).collect();
    Plan::with_homes(graph.clone(), hardware.clone(), limits.clone(), homes)
}

/// The device that the user's pins give each node, if any.
fn pinned_homes(graph: &Graph, hardware: &Hardware, limits: &Limits) -> Result<Vec<Option<DeviceId>>, PlanError> {
    let mut tensor_homes = vec![None; graph.tensors.len()];
    for pin in &limits.pins {
        let pattern = pin.pattern.glob().to_string();
        let Some(device) = hardware.devices.iter().position(|device| device.tier == pin.tier) else {
            return Err(PlanError::AbsentTier { pattern, tier: pin.tier });
        };
        let named =
            graph.tensors.iter().zip(&mut tensor_homes).filter(|(tensor, _)| pin.pattern.is_match(&tensor.name));
        if named.map(|(_, home)| *home = Some(DeviceId(device))).count() == 0 {
            return Err(PlanError::UnmatchedPin(pattern));
        }
    }
    let node_homes = graph.nodes.iter().map(|node| {
        let tensors = node.op.tensors().into_iter();
        let mut pinned = tensors.filter_map(|tensor| Some((&graph[tensor].name, tensor_homes[tensor.0]?)));
        let Some((first, home)) = pinned.next() else { return Ok(None) };
        match pinned.find(|(_, other)| *other != home) {
            Some((second, _)) => Err(PlanError::SplitNode(first.clone(), second.clone())),
            None => Ok(Some(home)),
        }
    });
    node_homes.collect()
}
