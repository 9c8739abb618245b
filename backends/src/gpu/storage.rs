//! Allocates a GPU's buffers and staging, and places the plan's weights, caches and scratch in them.

use std::{collections::BTreeMap, ops::Index};

use bytesize::ByteSize;
use offload_kernels::gpu::{Matrix, SLICE_ALIGNMENT, Slice};
use offload_placement::{
    Arena, CachePool, DeviceId, GpuWorkspace, Node, NodeId, Op, Plan, Region, StagingBuffers, Tensor, TensorId,
    ValueId, gpu_regions, matrix_parts, table_stride,
};

use super::{Staging, counters::CountingDevice, uploads::Upload};
use crate::BackendError;

/// Regions share buffers of up to this size, since a driver rounds each allocation up by megabytes.
const BUFFER_BYTES: usize = 1 << 30;
/// A matrix is uploaded in runs of about this size, so that threads can share it.
const RUN_BYTES: usize = 16 << 20;

/// Where each region of a plan lies in one GPU's memory.
#[derive(Clone)]
pub(super) struct GpuStorage {
    /// Only a matrix has several parts.
    regions: BTreeMap<Region, Vec<Slice>>,
    /// The buffers of the [`CachePool`], if there is one.
    pub banks: Vec<Slice>,
    arena: Arena,
    /// The most rows that its scratch has room for.
    pub rows: usize,
    /// The staging of each region that the host fills.
    pub tables: BTreeMap<Region, Staging>,
    /// By frame.
    pub ports: Vec<StagingBuffers<Staging>>,
    /// The gate of each block of cached experts, in the order of the slot tables.
    pub cached: Vec<TensorId>,
    /// The distance between slot tables.
    pub table_stride: usize,
    pub device: DeviceId,
    /// Whether a router can choose a zero-computation expert, which has no weights.
    has_identities: bool,
}

impl Index<Region> for GpuStorage {
    type Output = Slice;

    fn index(&self, region: Region) -> &Slice {
        &self.regions[&region][0]
    }
}

/// A tensor's matrix, or its stack, at `data`.
pub(super) fn matrix_at(tensor: &Tensor, data: Slice) -> Matrix {
    let Tensor { format, rows, columns, scale_tile, .. } = *tensor;
    Matrix { data, format, rows, columns, scale_tile, is_scattered: false }
}

/// The largest buffer that both the plan and the device allow.
pub(super) fn buffer_limit(card: &CountingDevice, plan: &Plan, device: DeviceId) -> usize {
    plan.hardware().memory(device).max_buffer_bytes.min(card.device.max_buffer_bytes() as u64) as usize
}

impl GpuStorage {
    pub fn allocate(
        card: &mut CountingDevice,
        plan: &Plan,
        device: DeviceId,
        pool: Option<&CachePool>,
    ) -> Result<GpuStorage, BackendError> {
        let mut storage = GpuStorage {
            regions: BTreeMap::new(),
            banks: Vec::new(),
            arena: plan.schedule().arenas[device.0].clone(),
            rows: plan.limits().batch_rows,
            tables: BTreeMap::new(),
            ports: Vec::new(),
            cached: plan.expert_cache(device).slots.keys().copied().collect(),
            table_stride: table_stride(plan),
            device,
            has_identities: plan.program().nodes().iter().any(chooses_identities),
        };
        let free = card.device.free_bytes();
        storage.place_regions(card, plan, pool).map_err(|error| match error {
            BackendError::OutOfMemory(cause) => {
                let free = free.map_or("less".into(), |free| ByteSize(free).to_string());
                BackendError::OutOfMemory(format!(
                    "the plan needs {}, and {free} is free. If another program took the rest, start again for \
                     a new plan; otherwise lower --vram ({cause})",
                    ByteSize(plan.footprint(device).total_bytes())
                ))
            }
            other => other,
        })?;
        for (&region, parts) in storage.regions.iter().filter(|(region, _)| region.is_table()) {
            storage.tables.insert(region, card.device.allocate_inbound(parts[0].bytes)?);
        }
        let sizes = StagingBuffers::of(plan, device);
        storage.ports =
            (0..plan.schedule().batches_in_flight).map(|_| ports(card, &sizes)).collect::<Result<_, _>>()?;
        Ok(storage)
    }

    fn place_regions(
        &mut self,
        card: &mut CountingDevice,
        plan: &Plan,
        pool: Option<&CachePool>,
    ) -> Result<(), BackendError> {
        if let Some(pool) = pool {
            self.banks = pool.banks.iter().map(|&bytes| card.allocate(bytes)).collect::<Result<_, _>>()?;
            for (&region, span) in &pool.regions {
                self.regions.insert(region, vec![self.banks[span.bank].part(span.offset, span.bytes)]);
            }
        }
        let (device, mut parts) = (self.device, Vec::<(Region, usize)>::new());
        for (region, bytes) in gpu_regions(plan, device) {
            match region {
                Region::Matrix(tensor) => parts.extend(
                    matrix_parts(plan, device, tensor)
                        .map(|rows| (region, plan.program()[tensor].gpu_bytes(rows.len()))),
                ),
                _ if self.regions.contains_key(&region) => {}
                _ => parts.push((region, bytes)),
            }
        }
        let limit = buffer_limit(card, plan, device).min(BUFFER_BYTES);
        let mut rest = &parts[..];
        while !rest.is_empty() {
            let (together, later) = rest.split_at(parts_in_next_buffer(rest, limit));
            rest = later;
            let buffer = card.allocate(together.iter().map(|(_, bytes)| bytes).sum())?;
            let mut offset = 0;
            for &(region, bytes) in together {
                self.regions.entry(region).or_default().push(buffer.part(offset, bytes));
                offset += bytes;
            }
        }
        Ok(())
    }

    /// The same, with only the scratch of a workspace. The rest may hold experts, so no kernel is shown it.
    pub fn within(&self, workspace: &GpuWorkspace) -> GpuStorage {
        let mut storage = GpuStorage { arena: workspace.arena.clone(), rows: workspace.rows, ..self.clone() };
        for (&region, &bytes) in &workspace.sizes {
            storage.regions.insert(region, vec![self[region].part(0, bytes)]);
        }
        storage
    }

    /// The first `bytes` of a value of the batch in a frame.
    pub fn value(&self, frame: usize, value: ValueId, bytes: usize) -> Slice {
        self[Region::Arena(frame)].part(self.arena.offset(value), bytes)
    }

    /// The buffer in which the experts of the block with this gate are cached, unless they are resident.
    pub fn bank_of(&self, gate: TensorId) -> Option<Slice> {
        let own = self.get(Region::Slots(gate))?;
        self.banks.iter().copied().find(|bank| bank.buffer == own.buffer)
    }

    /// Where a node of resident experts sends its choices, so that the host can count the experts that were read.
    ///
    /// A single row needs none: it reads as many as it chooses, unless some have no weights.
    pub fn choices_staging(&self, frame: usize, node: NodeId, rows: usize) -> Option<Staging> {
        self.ports[frame].choices.get(&node).copied().filter(|_| rows > 1 || self.has_identities)
    }

    /// Whether the device keeps any recurrent state.
    pub fn is_recurrent(&self) -> bool {
        self.tables.contains_key(&Region::RunTable(0))
    }

    pub fn get(&self, region: Region) -> Option<Slice> {
        self.regions.get(&region).map(|parts| parts[0])
    }

    /// Each part of a matrix, with the number of its first row.
    pub fn matrix(&self, plan: &Plan, tensor: TensorId) -> impl Iterator<Item = (usize, Matrix)> {
        let parts = matrix_parts(plan, self.device, tensor).zip(&self.regions[&Region::Matrix(tensor)]);
        parts.map(move |(rows, &data)| {
            (rows.start, Matrix { rows: rows.len(), ..matrix_at(&plan.program()[tensor], data) })
        })
    }

    /// The uploads that fill every region of weights.
    pub fn uploads(&self, plan: &Plan) -> Vec<Upload> {
        let (program, mut uploads) = (plan.program(), Vec::new());
        for (&region, parts) in &self.regions {
            match region {
                Region::Vector(tensor) => uploads.push(Upload::Vector { tensor, to: parts[0] }),
                Region::Codebooks => uploads.push(Upload::Codebooks { to: parts[0] }),
                Region::Matrix(tensor) => {
                    for (first, part) in self.matrix(plan, tensor) {
                        // So many rows fill whole alignments, whatever their size.
                        let row_bytes = part.format.row_bytes(part.columns);
                        let step = (RUN_BYTES / row_bytes).max(1).next_multiple_of(SLICE_ALIGNMENT);
                        let runs = (0..part.rows).step_by(step).map(|start| start..part.rows.min(start + step));
                        uploads.extend(runs.map(|rows| Upload::Rows { tensor, index: 0, first, rows, to: part }));
                    }
                }
                Region::Stack(tensor) => {
                    let stack = matrix_at(&program[tensor], parts[0]);
                    uploads.extend(
                        (0..program[tensor].matrices).map(|index| Upload::whole(tensor, index, stack.slot(index))),
                    );
                }
                _ => {}
            }
        }
        uploads
    }
}

/// How many of `parts` share a buffer: at least one, and no more than fit `limit`. Weights share only with weights.
fn parts_in_next_buffer(parts: &[(Region, usize)], limit: usize) -> usize {
    let (first, mut total) = parts[0];
    for (count, &(region, bytes)) in parts.iter().enumerate().skip(1) {
        total += bytes;
        if total > limit || region.is_weights() != first.is_weights() {
            return count;
        }
    }
    parts.len()
}

fn chooses_identities(node: &Node) -> bool {
    matches!(node.op, Op::Route { routing, .. } if routing.identities > 0)
}

fn ports(card: &mut CountingDevice, sizes: &StagingBuffers<usize>) -> Result<StagingBuffers<Staging>, BackendError> {
    let device = &mut card.device;
    Ok(StagingBuffers {
        inbound: allocate_each(&sizes.inbound, |bytes| device.allocate_inbound(bytes))?,
        outbound: allocate_each(&sizes.outbound, |bytes| device.allocate_outbound(bytes))?,
        routing: sizes.routing.map(|bytes| device.allocate_outbound(bytes)).transpose()?,
        choices: allocate_each(&sizes.choices, |bytes| device.allocate_outbound(bytes))?,
    })
}

fn allocate_each<K: Copy + Ord>(
    sizes: &BTreeMap<K, usize>,
    mut allocate: impl FnMut(usize) -> Result<Staging, BackendError>,
) -> Result<BTreeMap<K, Staging>, BackendError> {
    sizes.iter().map(|(&key, &bytes)| Ok((key, allocate(bytes)?))).collect()
}
