//! Experts that stay on the host while a GPU caches some of them, and streams more for a prompt.

use std::collections::BTreeMap;

use crate::{
    DeviceId, Gated, Graph, Hardware, Limits, Node, Op, Plan, PlanError, TensorId, ValueId, gpu_order::overlapped,
};

/// What a GPU keeps for experts that it does not hold whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExpertCache {
    /// How many experts of each block it has room for, by the block's gate tensor.
    pub slots: BTreeMap<TensorId, usize>,
    /// The size of each buffer through which a prompt's experts are streamed. Zero if none are.
    pub wave_bytes: usize,
}

impl ExpertCache {
    /// Streaming buffers: one is multiplied, one finishes its upload, and one starts.
    pub const WAVES: usize = 3;

    /// The slots of a block, if it is cached.
    pub fn slots_of(&self, gated: Gated) -> Option<usize> {
        self.slots.get(&gated.gate).copied()
    }

    /// How many experts of a block a streaming buffer holds.
    pub fn wave_slots(&self, graph: &Graph, gated: Gated) -> usize {
        (self.wave_bytes / slot_bytes(graph, gated)).min(graph[gated.gate].matrices)
    }

    /// Splits each cached block between `gpu` and the host, which `homes` has given it to.
    pub(crate) fn lower(&self, graph: &Graph, homes: &[DeviceId], gpu: DeviceId) -> (Graph, Vec<DeviceId>) {
        let mut values = graph.values.clone();
        let mut like = |value: ValueId| {
            values.push(graph[value]);
            ValueId(values.len() - 1)
        };
        let mut placed = Vec::with_capacity(graph.nodes.len());
        for (node, &home) in graph.nodes.iter().zip(homes) {
            let (&Op::Experts(gated), &[x, choices]) = (&node.op, &node.inputs[..]) else {
                placed.push((node.clone(), home));
                continue;
            };
            if self.slots_of(gated).is_none() {
                placed.push((node.clone(), home));
                continue;
            }
            let [taken, left, hits, misses] = [choices, choices, x, x].map(&mut like);
            let new = |op, inputs: &[ValueId], outputs: &[ValueId]| Node {
                op,
                inputs: inputs.to_vec(),
                outputs: outputs.to_vec(),
            };
            placed.push((new(Op::Claim(gated), &[choices], &[taken, left]), gpu));
            // The host's node ends the GPU's segment, so that what follows runs beside it.
            placed.push((new(Op::Experts(gated), &[x, left], &[misses]), DeviceId::HOST));
            placed.push((new(Op::Experts(gated), &[x, taken], &[hits]), gpu));
            placed.push((new(Op::Add { scale: 1.0 }, &[hits, misses], &node.outputs), gpu));
        }
        let (nodes, homes) = overlapped(placed, &values, gpu).into_iter().unzip();
        (Graph { tensors: graph.tensors.clone(), values, nodes, ropes: graph.ropes.clone() }, homes)
    }
}

impl Plan {
    /// As [`Plan::with_homes`], while `gpu` keeps `cache` for experts whose home is the host.
    pub fn with_cache(
        graph: &Graph,
        hardware: Hardware,
        limits: Limits,
        homes: &[DeviceId],
        (gpu, cache): (DeviceId, ExpertCache),
    ) -> Result<Plan, PlanError> {
        let (graph, homes) = cache.lower(graph, homes, gpu);
        Plan::unchecked(graph, hardware, limits, homes, cache).checked()
    }
}

/// What one expert takes of a GPU's memory.
pub fn slot_bytes(graph: &Graph, gated: Gated) -> usize {
    gated.tensors().iter().map(|&tensor| graph[tensor].gpu_bytes(graph[tensor].rows)).sum()
}
