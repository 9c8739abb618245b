//! A graph with a home for every node.

use std::collections::BTreeSet;

use crate::{DeviceId, Graph, Hardware, Limits, Memory, Node, NodeId, PlanError, Schedule, TensorId};

/// Where everything lives and runs. A plan moves tensors and never changes them.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The model's graph, with any nodes that the planner added. Tensors keep their ids.
    pub graph: Graph,
    /// The devices that it was made for.
    pub hardware: Hardware,
    /// The sizes that it provides for.
    pub limits: Limits,
    /// The device of each node.
    pub homes: Vec<DeviceId>,
    /// The segments, and the layout of their values.
    pub schedule: Schedule,
}

impl Plan {
    /// The plan that runs each node where `homes` says, if every budget holds.
    pub fn with_homes(
        graph: Graph,
        hardware: Hardware,
        limits: Limits,
        homes: Vec<DeviceId>,
    ) -> Result<Plan, PlanError> {
        assert_eq!(homes.len(), graph.nodes.len(), "every node needs a home");
        let schedule = Schedule::new(&graph, &homes, hardware.devices.len(), &limits);
        let plan = Plan { graph, hardware, limits, homes, schedule };
        for id in plan.devices() {
            let (device, needed) = (&plan.hardware[id], plan.memory(id));
            if needed.total_bytes() > device.budget_bytes {
                return Err(PlanError::OverBudget { tier: device.tier, needed, budget_bytes: device.budget_bytes });
            }
        }
        Ok(plan)
    }

    /// Every device, used or not.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> + use<> {
        (0..self.hardware.devices.len()).map(DeviceId)
    }

    /// The nodes that run on `device`, in order.
    pub fn nodes_on(&self, device: DeviceId) -> impl Iterator<Item = (NodeId, &Node)> {
        let nodes = self.graph.nodes.iter().enumerate();
        nodes.filter(move |(index, _)| self.homes[*index] == device).map(|(index, node)| (NodeId(index), node))
    }

    /// The tensors that `device` holds whole. A tied embedding is listed once.
    pub fn tensors_on(&self, device: DeviceId) -> BTreeSet<TensorId> {
        self.nodes_on(device).flat_map(|(_, node)| node.op.tensors()).collect()
    }

    /// What the plan takes of a device's memory.
    pub fn memory(&self, device: DeviceId) -> Memory {
        Memory::of(self, device)
    }
}
