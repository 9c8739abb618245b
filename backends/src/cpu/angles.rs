//! RoPE's cosines and sines for a batch's positions, computed once for all the layers that share them.

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use offload_kernels::Rope;
use offload_placement::{Program, RopeId};

use super::{
    memory::{InputRows, SharedTable},
    workers::Workers,
};
use crate::Batch;

/// A cache of each RoPE's cosines and sines for the latest batch.
pub(super) struct RopeAngles {
    /// A table of `max_rows` rows for each rotation in turn.
    tables: MmapMut,
    max_rows: usize,
    /// For each rotation, the coordinates that its table holds.
    coordinates: Vec<Vec<[u32; 3]>>,
}

impl RopeAngles {
    pub fn new(tables: MmapMut, program: &Program, max_rows: usize) -> RopeAngles {
        let coordinates = program.ropes().iter().map(|_| Vec::with_capacity(max_rows)).collect();
        RopeAngles { tables, max_rows, coordinates }
    }

    /// One rotation's angles, for each row of `batch`.
    pub fn of(&mut self, id: RopeId, batch: &Batch, workers: &mut Workers<'_>) -> InputRows<'_> {
        let (rope, rows) = (&workers.program[id], batch.rows.len());
        let start = self.max_rows * workers.program.ropes()[..id.0].iter().map(Rope::width).sum::<usize>();
        let held = &mut self.coordinates[id.0];
        let wanted = (0..rows).map(|row| batch.coordinates(row, rope));
        if !wanted.clone().eq(held.iter().copied()) {
            held.clear();
            let table = SharedTable::new(&mut cast_slice_mut(&mut self.tables)[start..], rows, rope.width());
            // SAFETY: each row goes to one thread.
            workers.for_rows(rows, |row| rope.angles(batch.coordinates(row, rope), unsafe { table.row(row) }));
            held.extend(wanted);
        }
        InputRows { values: &cast_slice(&self.tables)[start..], width: rope.width() }
    }
}
