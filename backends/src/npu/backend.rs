//! The NPU backend: loads the NPU's part of a plan, and runs its segments node by node.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use memmap2::MmapMut;
use offload_kernels::cpu::Isa;
use offload_placement::{DeviceId, NodeId, Op, Plan};

use super::{
    Npu, NpuError,
    load::{LoadedStack, MatrixLoader},
    nodes::{NodeRun, NpuBuffers},
    timings::ms_since,
};
use crate::{
    Backend, BackendError, SegmentStats, Ticket, Weights,
    cpu::{Processor, arena::ArenaValues, groups::ChoicesByExpert, memory::reserve, unpack_vectors},
};

/// The NPU, loaded with its part of a plan.
pub struct NpuBackend {
    npu: Npu,
    plan: Arc<Plan>,
    device: DeviceId,
    isa: Isa,
    stacks: BTreeMap<NodeId, Vec<LoadedStack>>,
    vectors: Vec<Vec<f32>>,
    row_indices: Vec<u32>,
    space: NpuBuffers,
    /// One per frame.
    arenas: Vec<MmapMut>,
}

impl NpuBackend {
    /// Copies the matrices of the nodes on `device` to the NPU, and builds every context that they need.
    ///
    /// Their pages leave RAM. Weights that were converted in memory, and that only `weights` refers to, are then gone.
    pub fn load(
        npu: &Npu,
        processor: &Processor,
        (plan, device): (Arc<Plan>, DeviceId),
        weights: &mut Weights,
    ) -> Result<Self, BackendError> {
        let program = plan.program();
        let rows = plan.limits().batch_rows;
        let vectors = unpack_vectors(&plan, device, weights);
        let loader = MatrixLoader::new(npu, &plan, weights);
        let mut stacks = BTreeMap::new();
        let upload = || {
            for (domain, nodes) in plan.npu().domains.iter().enumerate() {
                for node in nodes {
                    stacks.insert(node.id, loader.node(node, domain)?);
                }
            }
            Ok(())
        };
        processor.pool()?.install(upload).map_err(NpuError::into_backend_error)?;

        let (mut experts, mut used) = (0, 0);
        for node in plan.npu().nodes().filter(|node| matches!(program[node.id].op, Op::Experts(_))) {
            experts = experts.max(node.matrices);
            used = used.max(program.experts_used(&program[node.id]));
        }
        let arenas = (0..plan.schedule().batches_in_flight).map(|_| reserve(plan.schedule().arenas[device.0].bytes));
        Ok(NpuBackend {
            npu: npu.clone(),
            plan: Arc::clone(&plan),
            device,
            isa: processor.isa,
            stacks,
            vectors,
            row_indices: (0..rows as u32).collect(),
            space: NpuBuffers::new(plan.npu().workspace, rows, ChoicesByExpert::with_capacity(rows * used, experts))?,
            arenas: arenas.collect::<Result<_, _>>()?,
        })
    }
}

/// The vendor's calls block, so the NPU has no queue.
impl Backend for NpuBackend {
    fn finish(&mut self, Ticket { job }: Ticket) -> Result<SegmentStats, BackendError> {
        let NpuBackend { npu, plan, device, isa, stacks, vectors, row_indices, space, arenas } = self;
        let (program, schedule) = (plan.program(), plan.schedule());
        let (segment, frame) = (&schedule.segments[job.segment], &*job.frame);
        let mut values = ArenaValues::new(&mut arenas[frame.index], &schedule.arenas[device.0], program, &frame.batch);
        for transfer in &segment.receives {
            values.receive(transfer.value, &frame.mailboxes.read(transfer.mailbox));
        }
        let (start, mut stats) = (Instant::now(), SegmentStats::default());
        for id in &segment.nodes {
            let (node, stacks) = (&program[*id], &stacks[id]);
            let rows = frame.batch.count(program[node.outputs[0]].rows);
            if rows > 0 {
                let run = NodeRun { npu, isa: *isa, program, node, stacks, vectors, row_indices, rows };
                stats += run.run(space, &values).map_err(NpuError::into_backend_error)?;
            }
        }
        stats.npu.total_ms = ms_since(start);
        for transfer in &segment.sends {
            values.send(transfer.value, &mut frame.mailboxes.write(transfer.mailbox));
        }
        Ok(stats)
    }
}
