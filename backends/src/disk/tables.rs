//! Lookup tables that stay in their files. A batch's tokens name all the rows that it needs, so they are asked for
//! together when the host first sees the batch, and arrive while the nodes before the lookup run.

use std::{sync::Arc, time::Instant};

use memmap2::MmapRaw;
use offload_placement::{DeviceId, DiskTable, Plan};

use super::{
    readers::{Readers, Span},
    source::Sources,
};
use crate::{
    BackendError, DiskStats, Job, Weights,
    cpu::{lookup::locate, memory::reserve},
};

/// Reads in flight at once. They are small, so only their number fills a drive.
const THREADS: usize = 16;

/// One of the plan's tables.
struct Table {
    /// The host's first segment in the graph that reads it.
    first_segment: usize,
    /// The source and the first byte of each of its matrices.
    starts: Vec<(usize, usize)>,
    /// Where its rows arrive, for the first frame.
    place: usize,
}

pub(crate) struct DiskTables {
    readers: Readers,
    memory: Arc<MmapRaw>,
    tables: Vec<Table>,
    stats: DiskStats,
}

impl DiskTables {
    /// Opens their files, and reads nothing.
    pub fn open(plan: &Plan, weights: &Weights) -> Result<DiskTables, BackendError> {
        let (schedule, frames) = (plan.schedule(), plan.schedule().batches_in_flight);
        let (mut sources, mut tables) = (Sources::default(), Vec::new());
        let (mut bytes, mut reads, mut longest_row) = (0, 0, 0);
        for table in &plan.disk().tables {
            let own = schedule.segments.iter().position(|segment| segment.nodes.contains(&table.node));
            let mut before = schedule.segments[..=own.expect("every node has a segment")].iter();
            let first_segment = before.rposition(|segment| segment.device == DeviceId::HOST && segment.is_first);
            let extents = weights.0[table.lookup.table.0].iter();
            let starts = extents.map(|extent| Ok((sources.number_of(&extent.file)?, extent.offset)));
            tables.push(Table {
                first_segment: first_segment.expect("the host runs the lookup"),
                starts: starts.collect::<Result<_, BackendError>>()?,
                place: bytes,
            });
            bytes += frames * table.batch_bytes;
            reads += frames * plan.limits().batch_rows * table.lookup.reads;
            longest_row = longest_row.max(plan.program()[table.lookup.table].row_bytes());
        }
        let memory = Arc::new(MmapRaw::from(reserve(bytes)?));
        let tickets = frames * tables.len();
        let readers = Readers::of_rows(sources, Arc::clone(&memory), [tickets, reads], THREADS, longest_row)?;
        Ok(DiskTables { readers, memory, tables, stats: DiskStats::default() })
    }

    /// The ticket and the place in memory of a job's rows of one table.
    fn slot(&self, index: usize, table: &DiskTable, job: &Job) -> [usize; 2] {
        let frame = job.frame.index;
        [frame * self.tables.len() + index, self.tables[index].place + frame * table.batch_bytes]
    }

    /// Asks for the rows of a job's batch, if the job is the batch's first on the host.
    pub fn read_ahead(&mut self, plan: &Plan, job: &Job) {
        let (program, batch) = (plan.program(), &job.frame.batch);
        for (index, table) in plan.disk().tables.iter().enumerate() {
            if self.tables[index].first_segment != job.segment {
                continue;
            }
            let (tensor, reads) = (&program[table.lookup.table], table.lookup.reads);
            let ([ticket, place], row_bytes) = (self.slot(index, table, job), tensor.row_bytes());
            let spans = (0..batch.rows.len() * reads).map(|read| {
                let [matrix, row] = locate(&program[table.node].op, tensor, batch, [read / reads, read % reads]);
                let (source, offset) = self.tables[index].starts[matrix];
                let start = offset + row * row_bytes;
                Span { source, bytes: start..start + row_bytes, to: place + read * row_bytes }
            });
            // SAFETY: only `rows` shows this memory. It waits for the ticket, and borrows `self` for as long as it shows it.
            unsafe { self.readers.start_rows(ticket, spans) };
        }
    }

    /// Waits for a job's rows of one of the plan's tables.
    pub fn rows(&mut self, plan: &Plan, index: usize, job: &Job) -> Result<&[u8], BackendError> {
        let table = &plan.disk().tables[index];
        let [ticket, place] = self.slot(index, table, job);
        let start = Instant::now();
        loop {
            let endings = self.readers.endings();
            if self.readers.has_ended(ticket)? {
                break;
            }
            self.readers.wait_past(endings);
        }
        self.stats.stalled += start.elapsed();
        let length = job.frame.batch.rows.len() * table.lookup.reads * plan.program()[table.lookup.table].row_bytes();
        self.stats.useful_bytes += length as u64;
        assert!(length <= table.batch_bytes && place + length <= self.memory.len(), "the batch is larger than planned");
        // SAFETY: the bytes are within the memory, their reads have ended, and no other starts while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(place), length) })
    }

    /// What has happened since the last call.
    pub fn take_stats(&mut self) -> DiskStats {
        let (bytes_read, busy) = self.readers.take_totals();
        DiskStats { bytes_read, busy, ..std::mem::take(&mut self.stats) }
    }
}
