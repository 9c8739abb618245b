//! The small inputs that the host writes for a GPU's kernels: tokens, positions, page tables and RoPE angles.

use bytemuck::cast_slice;
use offload_kernels::{Rope, gpu::RowEntry};
use offload_placement::{Plan, Region};

use super::{GpuCommand, GpuDevice, counters::CountingDevice, storage::GpuStorage};
use crate::{BackendError, Frame, Row};

/// Brings the tables that never change to the device.
pub(super) fn write_constants(card: &mut CountingDevice, storage: &GpuStorage) -> Result<(), BackendError> {
    for (&region, &from) in &storage.tables {
        let (to, words) = (storage[region], 0..storage[region].bytes as u32 / 4);
        let table: Vec<u32> = match region {
            Region::EverySlot => words.collect(),
            // Both words of a choice get its head, since its weight is never read.
            Region::EveryHead(heads) => words.map(|word| word / 2 % heads as u32).collect(),
            _ => continue,
        };
        card.device.write(from, 0, cast_slice(&table))?;
        card.run(&[GpuCommand::Receive { from, offset: 0, to }])?;
    }
    Ok(())
}

/// The host's scratch for a batch's row entries and RoPE angles.
pub(super) struct BatchTables {
    entries: Vec<RowEntry>,
    angles: Vec<f32>,
}

impl BatchTables {
    pub fn new(plan: &Plan) -> BatchTables {
        let rows = plan.limits().batch_rows;
        let rotary = plan.program().ropes().iter().map(Rope::width).max().unwrap_or(0);
        BatchTables { entries: Vec::with_capacity(rows), angles: vec![0.0; rows * rotary] }
    }

    /// Writes a batch's tables to its frame's staging, from which its first segment receives them.
    pub fn stage(
        &mut self,
        frame: &Frame,
        (plan, storage): (&Plan, &GpuStorage),
        device: &mut dyn GpuDevice,
    ) -> Result<(), BackendError> {
        let batch = &frame.batch;
        for (&region, &staging) in &storage.tables {
            let bytes: &[u8] = match region {
                Region::Wanted(own) if own == frame.index => cast_slice(&batch.wanted),
                Region::PageTable(own, pool) if own == frame.index => cast_slice(&batch[pool].table),
                Region::RunTable(own) if own == frame.index => cast_slice(&batch.runs),
                Region::RowTable(own) | Region::LookaheadTable(own) if own == frame.index => {
                    self.entries.clear();
                    for (index, &Row { token, position, pages }) in batch.rows.iter().enumerate() {
                        let ahead = if region == Region::RowTable(own) { 0 } else { batch.later_rows_of_image(index) };
                        self.entries.push(RowEntry { token, position, pages, ahead: ahead as u32 });
                    }
                    cast_slice(&self.entries)
                }
                Region::Angles(own, rope) if own == frame.index => {
                    // A GPU's sine loses accuracy at large positions, so these come from the host.
                    let rope = &plan.program()[rope];
                    let angles = &mut self.angles[..batch.rows.len() * rope.width()];
                    for (row, angles) in angles.chunks_mut(rope.width()).enumerate() {
                        rope.angles(batch.coordinates(row, rope), angles);
                    }
                    cast_slice(angles)
                }
                _ => &[],
            };
            if !bytes.is_empty() {
                device.write(staging, 0, bytes)?;
            }
        }
        Ok(())
    }
}
