//! Embedding tables that stay on disk, of which each batch reads only its own rows.
//!
//! A batch's tokens name all those rows, so the reads start when the host first sees it, and overlap earlier nodes.

use std::{sync::Arc, time::Instant};

use memmap2::MmapRaw;
use offload_kernels::Phase;
use offload_placement::{DeviceId, DiskTable, Plan};

use super::{
    aio::AioBatch,
    direct_file::DirectFiles,
    readers::{FileRange, ReaderPool},
};
use crate::{
    BackendError, DiskStats, Job, Weights,
    cpu::{lookup::locate, memory::reserve},
};

/// Reads in flight at once. They are small, so only their number fills a drive.
const THREADS: usize = 16;
/// Up to this many generated rows are read with AIO instead of those threads, where the system allows.
const AIO_ROWS: usize = 16;

/// Where one table is on disk, and where its rows arrive.
struct OpenTable {
    /// The host's first segment in the graph that reads it.
    first_segment: usize,
    /// The file and the first byte of each of its matrices.
    starts: Vec<(usize, usize)>,
    /// Where its rows arrive, for the first frame.
    to_offset: usize,
    aio: Option<AioBatch>,
    /// When the last AIO batch began.
    aio_start: Instant,
}

/// Reads the rows of the plan's tables on disk.
pub(crate) struct DiskTables {
    readers: ReaderPool,
    memory: Arc<MmapRaw>,
    tables: Vec<OpenTable>,
    stats: DiskStats,
}

impl DiskTables {
    /// Opens their files, and reads nothing.
    pub fn open(plan: &Plan, weights: &Weights) -> Result<DiskTables, BackendError> {
        let (schedule, frames) = (plan.schedule(), plan.schedule().batches_in_flight);
        let (mut files, mut tables) = (DirectFiles::default(), Vec::new());
        let (mut bytes, mut reads, mut longest_row) = (0, 0, 0);
        for table in &plan.disk().tables {
            let own = schedule.segments.iter().position(|segment| segment.nodes.contains(&table.node));
            let mut before = schedule.segments[..=own.expect("every node has a segment")].iter();
            let first_segment = before.rposition(|segment| segment.device == DeviceId::HOST && segment.is_first);
            let extents = weights.0[table.lookup.table.0].iter();
            let starts = extents.map(|extent| Ok((files.index_of(&extent.file)?, extent.offset)));
            let row_bytes = plan.program()[table.lookup.table].row_bytes();
            tables.push(OpenTable {
                first_segment: first_segment.expect("the host runs the lookup"),
                starts: starts.collect::<Result<_, BackendError>>()?,
                to_offset: bytes,
                aio: AioBatch::new(AIO_ROWS * table.lookup.reads, row_bytes),
                aio_start: Instant::now(),
            });
            bytes += frames * table.batch_bytes;
            reads += frames * plan.limits().batch_rows * table.lookup.reads;
            longest_row = longest_row.max(row_bytes);
        }
        let memory = Arc::new(MmapRaw::from(reserve(bytes)?));
        let tags = frames * tables.len();
        let readers = ReaderPool::for_rows(files, Arc::clone(&memory), [tags, reads], THREADS, longest_row)?;
        Ok(DiskTables { readers, memory, tables, stats: DiskStats::default() })
    }

    /// The tag and the place in memory of a job's rows of one table.
    fn tag_and_offset(&self, index: usize, table: &DiskTable, job: &Job) -> [usize; 2] {
        let frame = job.frame.index;
        [frame * self.tables.len() + index, self.tables[index].to_offset + frame * table.batch_bytes]
    }

    /// Asks for the rows of a job's batch, if the job is the batch's first on the host.
    pub fn read_ahead(&mut self, plan: &Plan, job: &Job) {
        let (program, batch) = (plan.program(), &job.frame.batch);
        for (index, table) in plan.disk().tables.iter().enumerate() {
            if self.tables[index].first_segment != job.segment {
                continue;
            }
            let (tensor, reads) = (&program[table.lookup.table], table.lookup.reads);
            let ([tag, to_offset], row_bytes) = (self.tag_and_offset(index, table, job), tensor.row_bytes());
            let OpenTable { starts, aio, aio_start, .. } = &mut self.tables[index];
            let ranges = |to_offset: usize| {
                let starts = &*starts;
                (0..batch.rows.len() * reads).map(move |read| {
                    let [matrix, row] = locate(&program[table.node].op, tensor, batch, [read / reads, read % reads]);
                    let (file, offset) = starts[matrix];
                    let start = offset + row * row_bytes;
                    FileRange { file, bytes: start..start + row_bytes, to: to_offset + read * row_bytes }
                })
            };
            // A batch of generated rows is in flight alone, so the next to wait for this table is this batch.
            match aio.as_mut().filter(|aio| batch.phase == Phase::Decode && aio.has_room_for(batch.rows.len() * reads))
            {
                Some(aio) => {
                    *aio_start = Instant::now();
                    aio.start(self.readers.files(), ranges(0));
                }
                // SAFETY: only `rows` shows this memory. It waits for the tag, and borrows `self` while it shows it.
                None => unsafe { self.readers.start_rows(tag, ranges(to_offset)) },
            }
        }
    }

    /// Waits for a job's rows of one of the plan's tables.
    pub fn rows(&mut self, plan: &Plan, index: usize, job: &Job) -> Result<&[u8], BackendError> {
        let table = &plan.disk().tables[index];
        let [tag, to_offset] = self.tag_and_offset(index, table, job);
        let length = job.frame.batch.rows.len() * table.lookup.reads * plan.program()[table.lookup.table].row_bytes();
        assert!(
            length <= table.batch_bytes && to_offset + length <= self.memory.len(),
            "the batch is larger than planned"
        );
        let start = Instant::now();
        self.readers.wait_for(tag)?;
        // SAFETY: the bytes are within the memory, their reads have ended, and no other starts while `self` is borrowed.
        let rows = unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(to_offset), length) };
        let OpenTable { aio, aio_start, .. } = &mut self.tables[index];
        if let Some(aio) = aio.as_mut().filter(|aio| aio.is_started()) {
            self.stats.bytes_read += aio.finish(self.readers.files(), rows)?;
            self.stats.busy += aio_start.elapsed();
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
