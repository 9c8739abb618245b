//! The CPU backend: loads the processor's part of a plan, and runs its segments node by node.

use std::{collections::HashMap, sync::Arc, time::Duration};

use memmap2::MmapMut;
use offload_kernels::{
    Format, Phase,
    cpu::{Isa, dequantize},
};
use offload_placement::{CacheId, CpuWorkspace, DeviceId, GraphId, KvPool, Node, Op, Plan, Program, TensorId};
use rayon::prelude::*;

use super::{
    Processor,
    angles::RopeAngles,
    arena::ArenaValues,
    attention::NodeCaches,
    groups::ChoicesByExpert,
    memory::reserve,
    nodes::SegmentRun,
    prefetch,
    team::Team,
    workers::{CpuWeights, SharedBuffers, ThreadScratch, Workers},
};
use crate::{
    Backend, BackendError, CacheItem, SegmentStats, Ticket, Weights,
    disk::{DiskTables, DiskTier, HostWeights},
    gpu::Counter,
};

/// The CPU, loaded with its part of a plan.
pub struct CpuBackend {
    plan: Arc<Plan>,
    device: DeviceId,
    isa: Isa,
    rounds_activations: bool,
    team: Team<ThreadScratch>,
    tensors: CpuWeights,
    disk: Option<DiskTier>,
    tables: Option<DiskTables>,
    /// One per frame.
    arenas: Vec<MmapMut>,
    caches: HashMap<CacheId, MmapMut>,
    space: SharedBuffers,
    row_indices: Vec<u32>,
}

impl CpuBackend {
    /// Reserves the memory of the nodes on `device`, and brings those of their weights that stay into RAM.
    pub fn load(
        processor: &Processor,
        plan: Arc<Plan>,
        device: DeviceId,
        weights: &Weights,
    ) -> Result<Self, BackendError> {
        let pool = processor.pool()?;
        let (disk, files) = if device == DeviceId::HOST && plan.disk().has_blocks() {
            let (disk, files) = pool.install(|| DiskTier::load(&plan, weights))?;
            (Some(disk), files)
        } else {
            pool.install(|| touch_weights(&plan, device, weights, &processor.loaded_bytes));
            (None, HostWeights::in_place(weights))
        };
        let has_tables = device == DeviceId::HOST && !plan.disk().tables.is_empty();
        let tables = has_tables.then(|| DiskTables::open(&plan, weights)).transpose()?;

        let (program, limits) = (plan.program(), plan.limits());
        let mut caches = HashMap::new();
        for cache in plan.caches_on(device) {
            caches.insert(cache, reserve(plan.cache_bytes(cache))?);
        }
        let (mut experts, mut used) = (1, 1);
        for (_, node) in plan.nodes_on(device) {
            if let Op::Experts(gated) = node.op {
                experts = experts.max(program[gated.gate].matrices);
                used = used.max(program.experts_used(node));
            }
        }
        let sizes = CpuWorkspace::of(&plan, device);
        let choices = limits.batch_rows * used;
        let space = SharedBuffers {
            input: reserve(sizes.input_bytes)?,
            hidden: reserve(sizes.hidden_bytes)?,
            partial: reserve(sizes.partial_bytes)?,
            angles: RopeAngles::new(reserve(sizes.angle_bytes)?, program, limits.batch_rows),
            groups: ChoicesByExpert::with_capacity(choices, experts),
        };
        let arenas = (0..plan.schedule().batches_in_flight).map(|_| reserve(plan.schedule().arenas[device.0].bytes));
        // Between two of our segments another device works, for too short a time to sleep through.
        let gap = if plan.schedule().segments.len() > 2 { Duration::from_micros(250) } else { Duration::ZERO };
        Ok(CpuBackend {
            isa: processor.isa,
            rounds_activations: rounds_activations(program.whole()),
            team: Team::new(pool, gap, prefetch::prefetch_ranges(&plan, device, &files, processor.threads)),
            tensors: CpuWeights { vectors: unpack_vectors(&plan, device, weights), files },
            disk,
            tables,
            arenas: arenas.collect::<Result<_, _>>()?,
            caches,
            space,
            row_indices: (0..choices as u32).collect(),
            device,
            plan,
        })
    }
}

fn caches_of<'a>(node: &Node, all: &'a mut HashMap<CacheId, MmapMut>) -> NodeCaches<'a> {
    match &node.caches[..] {
        [] => [None, None],
        [only] => [all.get_mut(only), None],
        [first, second, ..] => all.get_disjoint_mut([first, second]),
    }
}

/// Whether any matrix of the text model is quantized or in BF16. A drafter's do not count: it must not change answers.
fn rounds_activations(program: &Program) -> bool {
    let tensors = program.nodes_of(GraphId::TEXT).iter().flat_map(|node| node.op.tensors());
    let mut matrices = tensors.map(|tensor| &program[tensor]).filter(|tensor| tensor.rows > 1);
    matrices.any(|tensor| tensor.format.is_integer() || tensor.format == Format::BF16)
}

/// Reads a byte of every page now, in order, since faults in mid-run would come one by one.
/// A token embedding is left out: few of its rows are ever read. So is any table on disk.
fn touch_weights(plan: &Plan, device: DeviceId, weights: &Weights, loaded_bytes: &Counter) {
    const PAGE: usize = 4096;
    let multiplying = plan.nodes_on(device).filter(|(_, node)| !matches!(node.op, Op::Embed { .. }));
    let mut tensors: Vec<TensorId> = multiplying.flat_map(|(_, node)| node.op.tensors()).collect();
    tensors.retain(|&tensor| plan.disk().tensors().all(|on_disk| on_disk != tensor));
    tensors.into_par_iter().for_each(|tensor| {
        for index in plan.matrices_on(device, tensor) {
            let bytes = weights.matrix(plan.program(), tensor, index).bytes();
            std::hint::black_box(bytes.iter().step_by(PAGE).fold(0, |all, byte| all | byte));
            loaded_bytes.add(bytes.len());
        }
    });
}

/// Dequantizes the norm weights and biases on `device`, by tensor. Other tensors get an empty vector.
pub(crate) fn unpack_vectors(plan: &Plan, device: DeviceId, weights: &Weights) -> Vec<Vec<f32>> {
    let mut vectors = vec![Vec::new(); plan.program().tensors().len()];
    for tensor in plan.tensors_on(device).into_iter().filter(|&tensor| plan.program()[tensor].rows == 1) {
        vectors[tensor.0] = vec![0.0; plan.program()[tensor].columns];
        dequantize(weights.matrix(plan.program(), tensor, 0), 0, &mut vectors[tensor.0]);
    }
    vectors
}

impl Backend for CpuBackend {
    fn read_caches(&mut self, items: &[CacheItem], bytes: &mut Vec<u8>) -> Result<(), BackendError> {
        for item in items {
            bytes.extend_from_slice(&self.caches[&item.cache][item.range()]);
        }
        Ok(())
    }

    fn write_caches(&mut self, items: &[CacheItem], mut bytes: &[u8], pages: [usize; 2]) -> Result<(), BackendError> {
        if let Some(disk) = &mut self.disk {
            disk.make_room(&self.plan, pages[KvPool::Context as usize])?;
        }
        for item in items {
            let cache = self.caches.get_mut(&item.cache).expect("the cache is on this device");
            let stored = bytes.split_off(..item.bytes).expect("every item has its bytes");
            cache[item.range()].copy_from_slice(stored);
        }
        Ok(())
    }

    fn finish(&mut self, Ticket { job }: Ticket) -> Result<SegmentStats, BackendError> {
        let (plan, batch) = (&*self.plan, &job.frame.batch);
        let program = plan.program();
        let segment = &plan.schedule().segments[job.segment];
        let (tensors, row_indices) = (&self.tensors, &self.row_indices[..]);
        let arena = &mut self.arenas[job.frame.index];
        let mut run = SegmentRun {
            workers: Workers { team: &mut self.team, isa: self.isa, phase: batch.phase, program, tensors, row_indices },
            space: &mut self.space,
            values: ArenaValues::new(arena, &plan.schedule().arenas[self.device.0], program, batch),
            batch,
            kv_format: plan.limits().kv_format,
            rounds_activations: self.rounds_activations,
            npu: plan.npu(),
        };
        if let Some(tables) = &mut self.tables {
            tables.read_ahead(plan, &job);
        }
        for transfer in &segment.receives {
            run.values.receive(transfer.value, &job.frame.mailboxes.read(transfer.mailbox));
        }
        let mut stats = SegmentStats::default();
        if let Some(disk) = &mut self.disk {
            let last_page = batch[KvPool::Context].table.iter().max();
            disk.make_room(plan, last_page.map_or(0, |&page| page as usize + 1))?;
        }
        for node in &segment.nodes {
            run.workers.team.node = (batch.phase == Phase::Decode).then_some(node.0);
            let table = plan.disk().tables.iter().position(|table| table.node == *node);
            if let Some((tables, table)) = self.tables.as_mut().zip(table) {
                stats.bytes_read += run.look_up(&program[*node], Some(tables.rows(plan, table, &job)?));
                continue;
            }
            stats.bytes_read += match self.disk.as_mut().zip(plan.disk().block_of.get(node)) {
                Some((disk, &block)) => disk.run(plan, block, *node, &mut run)?,
                None => {
                    let node = &program[*node];
                    run.run(node, caches_of(node, &mut self.caches))
                }
            };
        }
        stats.disk = self.disk.as_mut().map(DiskTier::take_stats).unwrap_or_default();
        stats.disk += self.tables.as_mut().map(DiskTables::take_stats).unwrap_or_default();
        for transfer in &segment.sends {
            run.values.send(transfer.value, &mut job.frame.mailboxes.write(transfer.mailbox));
        }
        Ok(stats)
    }
}
