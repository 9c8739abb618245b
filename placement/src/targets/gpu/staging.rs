//! Sizes the pinned staging buffers through which values, tables and weights reach a GPU.
//!
//! They count against the host's budget.

use std::collections::BTreeMap;

use crate::{DeviceId, NodeId, Op, Plan, Segment, Transfer, gpu_regions};

/// The most staging of one thread that uploads weights.
pub const UPLOADER_BYTES: usize = 6 << 20;
/// Enough to stage what the fastest bus carries, at the 3 to 4 GB/s of a server's core.
pub const MAX_UPLOAD_THREADS: usize = 16;

/// The pinned staging buffers of one batch in flight. `T` is a buffer's size, or the buffer.
#[derive(Clone, Debug)]
pub struct StagingBuffers<T> {
    /// For the values that the GPU receives, by mailbox.
    pub inbound: BTreeMap<usize, T>,
    /// For those that it sends.
    pub outbound: BTreeMap<usize, T>,
    /// For the choices that the expert cache learns from.
    pub routing: Option<T>,
    /// For the choices of each node whose experts are all resident.
    pub choices: BTreeMap<NodeId, T>,
}

impl StagingBuffers<usize> {
    /// The size of each of `gpu`'s.
    pub fn of(plan: &Plan, gpu: DeviceId) -> Self {
        let mailboxes = |transfers: fn(&Segment) -> &[Transfer]| {
            let own = plan.schedule.segments.iter().filter(|segment| segment.device == gpu);
            own.flat_map(transfers).map(|it| (it.mailbox, plan.schedule.mailbox_bytes[it.mailbox])).collect()
        };
        let (mut routing, mut choices) = (None, BTreeMap::new());
        for (id, node) in plan.nodes_on(gpu) {
            let input_bytes = |index: usize| plan.limits.value_bytes(plan.program[node.inputs[index]]);
            match node.op {
                Op::Claim(_) => routing = routing.max(Some(input_bytes(0))),
                Op::Experts(gated) if plan.expert_cache(gpu).slots_of(gated).is_none() => {
                    choices.insert(id, input_bytes(1));
                }
                _ => {}
            }
        }
        StagingBuffers { inbound: mailboxes(|it| &it.receives), outbound: mailboxes(|it| &it.sends), routing, choices }
    }

    fn bytes(&self) -> usize {
        self.inbound.values().chain(self.outbound.values()).chain(&self.routing).chain(self.choices.values()).sum()
    }
}

impl Plan {
    /// The most RAM that a GPU keeps pinned once it is loaded, apart from any locked weights.
    pub fn staging_bytes(&self, gpu: DeviceId) -> usize {
        let tables = gpu_regions(self, gpu).into_iter().filter(|(region, _)| region.is_table());
        let table_bytes: usize = tables.map(|(_, bytes)| bytes).sum();
        let cache = self.expert_cache(gpu);
        let refilling = usize::from(!cache.slots.is_empty());
        let streaming = if cache.ring_slots > 0 { MAX_UPLOAD_THREADS } else { 0 };
        let port_bytes = self.schedule.batches_in_flight * StagingBuffers::of(self, gpu).bytes();
        port_bytes + table_bytes + (refilling + streaming) * UPLOADER_BYTES
    }
}
