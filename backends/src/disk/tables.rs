//! Lookup tables that stay in their files. A batch's tokens name all the rows that it needs, so they are asked for
//! together when the host first sees the batch, and arrive while the nodes before the lookup run.

use std::{sync::Arc, time::Instant};

use memmap2::MmapRaw;
use offload_kernels::Phase;
use offload_placement::{DeviceId, DiskTable, Plan};

use super::{
    burst::Burst,
    readers::{Readers, Span},
    source::Sources,
};
use crate::{
    BackendError, DiskStats, Job, Weights,
    cpu::{lookup::locate, memory::reserve},
};

/// Reads in flight at once. They are small, so only their number fills a drive.
const THREADS: usize = 16;
/// Up to this many generated rows are read without those threads, where the system allows.
const BURST_ROWS: usize = 16;

/// One of the plan's tables.
struct Table {
    /// The host's first segment in the graph that reads it.
    first_segment: usize,
    /// The source and the first byte of each of its matrices.
    starts: Vec<(usize, usize)>,
    /// Where its rows arrive, for the first frame.
    place: usize,
    burst: Option<Burst>,
    /// When the last burst began.
    burst_start: Instant,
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
            let row_bytes = plan.program()[table.lookup.table].row_bytes();
            tables.push(Table {
                first_segment: first_segment.expect("the host runs the lookup"),
                starts: starts.collect::<Result<_, BackendError>>()?,
                place: bytes,
                burst: Burst::new(BURST_ROWS * table.lookup.reads, row_bytes),
                burst_start: Instant::now(),
            });
            bytes += frames * table.batch_bytes;
            reads += frames * plan.limits().batch_rows * table.lookup.reads;
            longest_row = longest_row.max(row_bytes);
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
            let Table { starts, burst, burst_start, .. } = &mut self.tables[index];
            let spans = |place: usize| {
                let starts = &*starts;
                (0..batch.rows.len() * reads).map(move |read| {
                    let [matrix, row] = locate(&program[table.node].op, tensor, batch, [read / reads, read % reads]);
                    let (source, offset) = starts[matrix];
                    let start = offset + row * row_bytes;
                    Span { source, bytes: start..start + row_bytes, to: place + read * row_bytes }
                })
            };
            // A batch of generated rows is in flight alone, so the next to wait for this table is this batch.
            match burst.as_mut().filter(|burst| batch.phase == Phase::Decode && burst.takes(batch.rows.len() * reads)) {
                Some(burst) => {
                    *burst_start = Instant::now();
                    burst.start(self.readers.sources(), spans(0));
                }
                // SAFETY: only `rows` shows this memory. It waits for the ticket, and borrows `self` while it shows it.
                None => unsafe { self.readers.start_rows(ticket, spans(place)) },
            }
        }
    }

    /// Waits for a job's rows of one of the plan's tables.
    pub fn rows(&mut self, plan: &Plan, index: usize, job: &Job) -> Result<&[u8], BackendError> {
        let table = &plan.disk().tables[index];
        let [ticket, place] = self.slot(index, table, job);
        let length = job.frame.batch.rows.len() * table.lookup.reads * plan.program()[table.lookup.table].row_bytes();
        assert!(length <= table.batch_bytes && place + length <= self.memory.len(), "the batch is larger than planned");
        let start = Instant::now();
        self.readers.wait_for(ticket)?;
        // SAFETY: the bytes are within the memory, their reads have ended, and no other starts while `self` is borrowed.
        let rows = unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(place), length) };
        let Table { burst, burst_start, .. } = &mut self.tables[index];
        if let Some(burst) = burst.as_mut().filter(|burst| burst.is_started()) {
            self.stats.bytes_read += burst.finish(self.readers.sources(), rows)?;
            self.stats.busy += burst_start.elapsed();
        }
        self.stats.stalled += start.elapsed();
        self.stats.useful_bytes += length as u64;
        Ok(rows)
    }

    /// What has happened since the last call.
    pub fn take_stats(&mut self) -> DiskStats {
        let (bytes_read, busy) = self.readers.take_totals();
        self.stats += DiskStats { bytes_read, busy, ..DiskStats::default() };
        std::mem::take(&mut self.stats)
    }
}
