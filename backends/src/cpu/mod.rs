//! The CPU tier: weights read in place from their files, by a team of threads.

#[allow(unsafe_code)]
mod angles;
#[allow(unsafe_code)]
pub(crate) mod arena;
#[allow(unsafe_code)]
mod attention;
mod cgroup;
mod deal;
#[allow(unsafe_code)]
mod delta;
#[allow(unsafe_code)]
mod fast_cores;
#[allow(unsafe_code)]
pub(crate) mod feed_forward;
pub(crate) mod free_memory;
pub(crate) mod groups;
#[allow(unsafe_code)]
mod head_linear;
#[allow(unsafe_code)]
pub(crate) mod linear;
#[allow(unsafe_code)]
pub(crate) mod lookup;
#[allow(unsafe_code)]
pub(crate) mod memory;
#[allow(unsafe_code)]
mod ngram;
#[allow(unsafe_code)]
pub(crate) mod nodes;
mod processor;
mod sharing;
#[allow(unsafe_code)]
mod team;
#[allow(unsafe_code)]
mod topology;
mod upcoming;
#[allow(unsafe_code)]
pub(crate) mod workers;

use std::{collections::HashMap, sync::Arc, time::Duration};

use memmap2::MmapMut;
use offload_kernels::{
    Format, Phase,
    cpu::{Isa, dequantize},
};
use offload_placement::{CacheId, CpuWorkspace, DeviceId, GraphId, Node, Op, Plan, Pool, Program, TensorId};
pub use processor::Processor;
use rayon::prelude::*;
pub use topology::Topology;

use self::{
    angles::Angles,
    arena::Values,
    attention::Caches,
    groups::Groups,
    memory::reserve,
    nodes::SegmentRun,
    team::Team,
    workers::{Scratch, Tensors, Workers},
};
use crate::{
    Backend, BackendError, CacheItem, SegmentStats, Ticket, Weights,
    disk::{DiskTables, DiskTier, HostWeights},
    gpu::Counter,
};

/// The buffers that [`CpuWorkspace`] sizes.
pub(crate) struct Workspace {
    input: MmapMut,
    hidden: MmapMut,
    partial: MmapMut,
    angles: Angles,
    groups: Groups,
}

/// A processor, loaded with its part of a plan.
pub struct CpuBackend {
    plan: Arc<Plan>,
    device: DeviceId,
    isa: Isa,
    rounds_activations: bool,
    team: Team<Scratch>,
    tensors: Tensors,
    disk: Option<DiskTier>,
    tables: Option<DiskTables>,
    /// One per frame.
    arenas: Vec<MmapMut>,
    caches: HashMap<CacheId, MmapMut>,
    space: Workspace,
    counting: Vec<u32>,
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
            pool.install(|| DiskTier::load(&plan, weights)).map(|(disk, files)| (Some(disk), files))?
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
        let (sizes, choices) = (CpuWorkspace::of(&plan, device), limits.batch_rows * used);
        let space = Workspace {
            input: reserve(sizes.input_bytes)?,
            hidden: reserve(sizes.hidden_bytes)?,
            partial: reserve(sizes.partial_bytes)?,
            angles: Angles::new(reserve(sizes.angle_bytes)?, program, limits.batch_rows),
            groups: Groups::with_capacity(choices, experts),
        };
        let arenas = (0..plan.schedule().batches_in_flight).map(|_| reserve(plan.schedule().arenas[device.0].bytes));
        // Between two of our segments another device has its turn, which is too short to sleep through.
        let gap = if plan.schedule().segments.len() > 2 { Duration::from_micros(250) } else { Duration::ZERO };
        Ok(CpuBackend {
            isa: processor.isa,
            rounds_activations: rounds_activations(program.whole()),
            team: Team::new(pool, gap, upcoming::first_reads(&plan, device, &files, processor.threads)),
            tensors: Tensors { vectors: unpack_vectors(&plan, device, weights), files },
            disk,
            tables,
            arenas: arenas.collect::<Result<_, _>>()?,
            caches,
            space,
            counting: (0..choices as u32).collect(),
            device,
            plan,
        })
    }
}

fn caches_of<'a>(node: &Node, all: &'a mut HashMap<CacheId, MmapMut>) -> Caches<'a> {
    match &node.caches[..] {
        [] => [None, None],
        [only] => [all.get_mut(only), None],
        [first, second, ..] => all.get_disjoint_mut([first, second]),
    }
}

/// Whether any matrix of the text model is quantized or in BF16. A drafter must not change its answers.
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
        items.iter().for_each(|item| bytes.extend_from_slice(&self.caches[&item.cache][item.range()]));
        Ok(())
    }

    fn write_caches(&mut self, items: &[CacheItem], mut bytes: &[u8], pages: [usize; 2]) -> Result<(), BackendError> {
        self.disk.iter_mut().try_for_each(|disk| disk.make_room(&self.plan, pages[Pool::Context as usize]))?;
        for item in items {
            let cache = self.caches.get_mut(&item.cache).expect("the cache is on this device");
            cache[item.range()].copy_from_slice(bytes.split_off(..item.bytes).expect("every item has its bytes"));
        }
        Ok(())
    }

    fn finish(&mut self, Ticket { job }: Ticket) -> Result<SegmentStats, BackendError> {
        let (plan, batch) = (&*self.plan, &job.frame.batch);
        let (program, segment) = (plan.program(), &plan.schedule().segments[job.segment]);
        let (tensors, counting) = (&self.tensors, &self.counting[..]);
        let mut run = SegmentRun {
            workers: Workers { team: &mut self.team, isa: self.isa, phase: batch.phase, program, tensors, counting },
            space: &mut self.space,
            values: Values::new(
                &mut self.arenas[job.frame.index],
                &plan.schedule().arenas[self.device.0],
                program,
                batch,
            ),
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
            disk.make_room(plan, batch[Pool::Context].table.iter().max().map_or(0, |&page| page as usize + 1))?;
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
