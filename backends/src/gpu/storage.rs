//! The plan's regions, placed in a device's buffers, and the staging that serves them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Index,
};

use bytesize::ByteSize;
use offload_kernels::gpu::{Matrix, SLICE_ALIGNMENT, Slice};
use offload_placement::{DeviceId, Gated, Graph, Op, Plan, Region, Segment, TensorId, Transfer, gpu_regions};

use super::{Staging, counters::Counted, uploads::Upload};
use crate::BackendError;

/// Regions share buffers of up to this size, since a driver rounds each allocation up by megabytes.
const BUFFER_BYTES: usize = 1 << 30;
/// A matrix is uploaded in runs of about this size, so that threads can share it.
const RUN_BYTES: usize = 16 << 20;
/// This many rows of any matrix fill whole alignments, since a row's size is even.
const ALIGNED_ROWS: usize = SLICE_ALIGNMENT / 2;

/// One lane's staging for values, by mailbox.
#[derive(Default)]
pub(super) struct Ports {
    pub inbound: BTreeMap<usize, Staging>,
    pub outbound: BTreeMap<usize, Staging>,
    /// For the choices that the expert cache learns from.
    pub routing: Option<Staging>,
}

pub(super) struct Storage {
    /// Only a matrix has several parts.
    regions: BTreeMap<Region, Vec<Slice>>,
    /// The staging of each region that the host fills.
    pub tables: BTreeMap<Region, Staging>,
    pub ports: Vec<Ports>,
    max_buffer_bytes: usize,
}

impl Index<Region> for Storage {
    type Output = Slice;

    fn index(&self, region: Region) -> &Slice {
        &self.regions[&region][0]
    }
}

/// The most rows of a matrix in `bytes` that end on an alignment.
fn aligned_rows(graph: &Graph, tensor: TensorId, bytes: usize) -> usize {
    let row_bytes = graph[tensor].format.row_bytes(graph[tensor].columns);
    (bytes / row_bytes / ALIGNED_ROWS).max(1) * ALIGNED_ROWS
}

impl Storage {
    pub fn allocate(card: &mut Counted, plan: &Plan, device: DeviceId) -> Result<Storage, BackendError> {
        let planned = plan.hardware[device].link.map_or(u64::MAX, |link| link.max_buffer_bytes);
        let max_buffer_bytes = planned.min(card.device.max_buffer_bytes() as u64) as usize;
        let mut storage =
            Storage { regions: BTreeMap::new(), tables: BTreeMap::new(), ports: Vec::new(), max_buffer_bytes };
        let free = card.device.free_bytes();
        storage.place_regions(card, plan, device).map_err(|error| match error {
            BackendError::OutOfMemory(cause) => {
                let free = free.map_or("less".into(), |free| ByteSize(free).to_string());
                BackendError::OutOfMemory(format!(
                    "the plan needs {}, and {free} is free. If another program took the rest, start again for \
                     a new plan; otherwise lower --vram ({cause})",
                    ByteSize(plan.memory(device).total_bytes())
                ))
            }
            other => other,
        })?;
        for (&region, parts) in &storage.regions {
            use Region::{Angles, EverySlot, PageTable, RowTable, SlotTables, StreamTables, Wanted};
            if matches!(
                region,
                RowTable(_) | Wanted(_) | PageTable(_) | Angles(..) | EverySlot | SlotTables | StreamTables
            ) {
                storage.tables.insert(region, card.device.allocate_inbound(parts[0].bytes)?);
            }
        }
        storage.ports = (0..plan.schedule.lanes).map(|_| ports(card, plan, device)).collect::<Result<_, _>>()?;
        Ok(storage)
    }

    fn place_regions(&mut self, card: &mut Counted, plan: &Plan, device: DeviceId) -> Result<(), BackendError> {
        let mut parts: Vec<(Region, usize)> = Vec::new();
        for (region, bytes) in gpu_regions(plan, device) {
            let step = match region {
                Region::Matrix(tensor) => {
                    self.part_rows(&plan.graph, tensor)
                        * plan.graph[tensor].format.row_bytes(plan.graph[tensor].columns)
                }
                _ => bytes,
            };
            let step = step.next_multiple_of(SLICE_ALIGNMENT);
            parts.extend((0..bytes).step_by(step).map(|start| (region, step.min(bytes - start))));
        }
        let limit = self.max_buffer_bytes.min(BUFFER_BYTES);
        let mut rest = &parts[..];
        while let [(first, first_bytes), others @ ..] = rest {
            let mut total = *first_bytes;
            let sharing = others.iter().take_while(|(region, bytes)| {
                total += bytes;
                total <= limit && region.is_weights() == first.is_weights()
            });
            let together;
            (together, rest) = rest.split_at(1 + sharing.count());
            let (buffer, mut offset) = (card.allocate(together.iter().map(|(_, bytes)| bytes).sum())?, 0);
            for &(region, bytes) in together {
                self.regions.entry(region).or_default().push(buffer.part(offset, bytes));
                offset += bytes;
            }
        }
        Ok(())
    }

    /// The rows in each part of a matrix but the last.
    fn part_rows(&self, graph: &Graph, tensor: TensorId) -> usize {
        let whole = (graph[tensor].bytes() as usize).next_multiple_of(SLICE_ALIGNMENT) <= self.max_buffer_bytes;
        if whole { graph[tensor].rows } else { aligned_rows(graph, tensor, self.max_buffer_bytes) }
    }

    pub fn get(&self, region: Region) -> Option<Slice> {
        self.regions.get(&region).map(|parts| parts[0])
    }

    /// Each part of a matrix, with the number of its first row.
    pub fn matrix(&self, graph: &Graph, tensor: TensorId) -> impl Iterator<Item = (usize, Matrix)> {
        let (shape, step) = (&graph[tensor], self.part_rows(graph, tensor));
        let parts = (0..).step_by(step).zip(&self.regions[&Region::Matrix(tensor)]);
        let (format, rows, columns) = (shape.format, shape.rows, shape.columns);
        parts.map(move |(first, &data)| (first, Matrix { data, format, rows: step.min(rows - first), columns }))
    }

    /// The stacks of gate, up and down in which a block's experts are resident or cached.
    pub fn stacks(&self, gated: Gated) -> [Slice; 3] {
        gated.tensors().map(|tensor| self.get(Region::Slots(tensor)).unwrap_or_else(|| self[Region::Experts(tensor)]))
    }

    /// What fills every region of weights. Each cache starts with its block's first experts.
    pub fn uploads(&self, plan: &Plan, device: DeviceId) -> Vec<Upload> {
        let (graph, mut uploads) = (&plan.graph, Vec::new());
        for (&region, parts) in &self.regions {
            match region {
                Region::Vector(tensor) => uploads.push(Upload::Vector { tensor, to: parts[0] }),
                Region::Matrix(tensor) => {
                    let step = aligned_rows(graph, tensor, RUN_BYTES);
                    for (first, part) in self.matrix(graph, tensor) {
                        let row_bytes = part.format.row_bytes(part.columns);
                        uploads.extend((0..part.rows).step_by(step).map(|start| {
                            let rows = step.min(part.rows - start);
                            let to = part.data.part(start * row_bytes, rows * row_bytes);
                            Upload::Rows { tensor, rows: first + start..first + start + rows, to }
                        }));
                    }
                }
                _ => {}
            }
        }
        for (_, node) in plan.nodes_on(device) {
            if let Op::Experts(gated) = node.op {
                let (stacks, slots) = (self.stacks(gated), plan.cache.slots_of(gated));
                let slots = 0..slots.unwrap_or(graph[gated.gate].matrices);
                uploads.extend(slots.map(|slot| Upload::Expert { gated, expert: slot, stacks, slot }));
            }
        }
        uploads
    }
}

fn ports(card: &mut Counted, plan: &Plan, device: DeviceId) -> Result<Ports, BackendError> {
    let (mut ports, sizes) = (Ports::default(), &plan.schedule.mailbox_bytes);
    let mailboxes = |transfers: fn(&Segment) -> &[Transfer]| -> BTreeSet<usize> {
        let own = plan.schedule.segments.iter().filter(|segment| segment.device == device);
        own.flat_map(transfers).map(|transfer| transfer.mailbox).collect()
    };
    for mailbox in mailboxes(|segment| &segment.receives) {
        ports.inbound.insert(mailbox, card.device.allocate_inbound(sizes[mailbox])?);
    }
    for mailbox in mailboxes(|segment| &segment.sends) {
        ports.outbound.insert(mailbox, card.device.allocate_outbound(sizes[mailbox])?);
    }
    let claims = plan.nodes_on(device).filter(|(_, node)| matches!(node.op, Op::Claim(_)));
    let longest = claims.map(|(_, node)| plan.limits.value_bytes(plan.graph[node.inputs[0]])).max();
    ports.routing = longest.map(|bytes| card.device.allocate_outbound(bytes)).transpose()?;
    Ok(ports)
}
