//! A pool of threads that read from files into memory with direct I/O, in the order asked.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use memmap2::MmapRaw;
use offload_placement::DiskLayout;

use super::direct_file::{DirectFile, DirectFiles, READ_BYTES, THREADS, buffer_bytes_for};
use crate::BackendError;

/// Some bytes of a file, and where they go in memory. For a slot, `to` is where their first sector goes.
#[derive(Clone, Debug)]
pub(super) struct FileRange {
    /// An index into [`DirectFiles::opened`].
    pub file: usize,
    pub bytes: Range<usize>,
    pub to: usize,
}

impl FileRange {
    /// The size of the sectors that hold it.
    pub fn sector_bytes(&self) -> usize {
        (self.bytes.start % DiskLayout::SECTOR + self.bytes.len()).next_multiple_of(DiskLayout::SECTOR)
    }
}

/// One queued read.
struct ReadRequest {
    tag: usize,
    range: FileRange,
    /// Whether it starts on a sector, and may fill its last. Otherwise only its own bytes are copied to their place.
    is_whole_sectors: bool,
}

/// The reads that are queued or in flight, and the totals of those that have ended.
#[derive(Default)]
struct ReadQueue {
    queue: VecDeque<ReadRequest>,
    /// For each tag, its reads that are queued or in flight.
    unfinished: Vec<usize>,
    /// How many tags have had their last read end.
    ended_tags: u64,
    in_flight: usize,
    /// When `busy` was last brought up to date.
    counted: Option<Instant>,
    busy: Duration,
    bytes: u64,
    failure: Option<BackendError>,
    is_stopped: bool,
}

impl ReadQueue {
    fn count_time(&mut self) {
        let now = Instant::now();
        let before = self.counted.replace(now);
        if let Some(before) = before.filter(|_| self.in_flight > 0) {
            self.busy += now - before;
        }
    }
}

/// What the pool and its threads share.
struct ReaderShared {
    memory: Arc<MmapRaw>,
    state: Mutex<ReadQueue>,
    queued: Condvar,
    ended: Condvar,
}

impl ReaderShared {
    fn state(&self) -> MutexGuard<'_, ReadQueue> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the bytes that the disk was asked for.
    fn perform(
        &self,
        files: &[DirectFile],
        ReadRequest { range, is_whole_sectors, .. }: &ReadRequest,
        buffer: &mut [u8],
    ) -> Result<usize, BackendError> {
        let (file, bytes) = (&files[range.file], range.bytes.clone());
        let sectors = range.sector_bytes();
        let length = if *is_whole_sectors { sectors } else { bytes.len() };
        // SAFETY: the bounds were checked when it was queued, and these bytes are left alone until its tag has ended.
        let to = unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(range.to), length) };
        if *is_whole_sectors {
            file.read(bytes.start, to, bytes.len())?;
        } else {
            to.copy_from_slice(file.read_unaligned(bytes, buffer)?);
        }
        Ok(sectors)
    }

    fn serve(&self, files: &[DirectFile], buffer: &mut [u8]) {
        let mut state = self.state();
        loop {
            let waited = self.queued.wait_while(state, |state| state.queue.is_empty() && !state.is_stopped);
            state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(read @ ReadRequest { tag, .. }) = state.queue.pop_front() else { return };
            state.count_time();
            state.in_flight += 1;
            drop(state);

            let outcome = self.perform(files, &read, buffer);

            state = self.state();
            state.count_time();
            state.in_flight -= 1;
            state.bytes += outcome.as_ref().map_or(0, |&bytes| bytes as u64);
            state.unfinished[tag] -= 1;
            state.failure = state.failure.take().or(outcome.err());
            if state.unfinished[tag] == 0 {
                state.ended_tags += 1;
                self.ended.notify_one();
            }
        }
    }
}

/// The reader threads. A tag groups the reads that fill one slot, or that fetch the rows of one lookup.
pub(super) struct ReaderPool {
    shared: Arc<ReaderShared>,
    files: Vec<DirectFile>,
    threads: Vec<JoinHandle<()>>,
}

impl ReaderPool {
    /// For [`ReaderPool::start`]. There is room for `reads` queued at once, so that asking for them allocates nothing.
    pub fn for_slots(
        files: DirectFiles,
        memory: Arc<MmapRaw>,
        [tags, reads]: [usize; 2],
    ) -> Result<Self, BackendError> {
        ReaderPool::for_rows(files, memory, [tags, reads], THREADS, 0)
    }

    /// The same, for [`ReaderPool::start_rows`] with rows of up to `row_bytes`.
    pub fn for_rows(
        files: DirectFiles,
        memory: Arc<MmapRaw>,
        [tags, reads]: [usize; 2],
        threads: usize,
        row_bytes: usize,
    ) -> Result<Self, BackendError> {
        let state =
            ReadQueue { queue: VecDeque::with_capacity(reads), unfinished: vec![0; tags], ..ReadQueue::default() };
        let shared = ReaderShared { memory, state: Mutex::new(state), queued: Condvar::new(), ended: Condvar::new() };
        let mut readers = ReaderPool { shared: Arc::new(shared), files: files.opened, threads: Vec::new() };
        let (ready, all_ready) = crossbeam::channel::unbounded();
        for index in 0..threads {
            let (shared, ready) = (Arc::clone(&readers.shared), ready.clone());
            let files = readers.files.iter().map(DirectFile::for_another_thread).collect::<Result<Vec<_>, _>>()?;
            let mut buffer = vec![0; buffer_bytes_for(row_bytes)];
            let spawned = thread::Builder::new().name(format!("offload-disk-{index}")).spawn(move || {
                // A thread allocates as it starts, which must not fall into generation.
                let _ = ready.send(());
                shared.serve(&files, &mut buffer)
            });
            readers.threads.push(spawned.map_err(BackendError::no_thread)?);
        }
        all_ready.iter().take(threads).for_each(drop);
        Ok(readers)
    }

    pub fn files(&self) -> &[DirectFile] {
        &self.files
    }

    /// Queues the reads of the sectors that hold `ranges`.
    ///
    /// # Safety
    /// Nothing else may touch their memory until the tag has ended.
    pub unsafe fn start(&self, tag: usize, ranges: impl Iterator<Item = FileRange>) {
        let mut state = self.shared.state();
        for FileRange { file, bytes, to } in ranges {
            let first = bytes.start - bytes.start % DiskLayout::SECTOR;
            assert!(to + (bytes.end - first).next_multiple_of(DiskLayout::SECTOR) <= self.shared.memory.len());
            let sectors = (bytes.end - first).div_ceil(DiskLayout::SECTOR);
            // Equal parts, so that no matrix ends in a read of one sector.
            let step = sectors.div_ceil(bytes.len().div_ceil(READ_BYTES)) * DiskLayout::SECTOR;
            for start in (first..bytes.end).step_by(step) {
                let range = FileRange { file, bytes: start..bytes.end.min(start + step), to: to + start - first };
                self.queue(&mut state, ReadRequest { tag, range, is_whole_sectors: true });
            }
        }
    }

    /// Queues the reads of `ranges` alone, which may lie side by side in memory.
    ///
    /// # Safety
    /// As for [`ReaderPool::start`].
    pub unsafe fn start_rows(&self, tag: usize, ranges: impl Iterator<Item = FileRange>) {
        let mut state = self.shared.state();
        for range in ranges {
            assert!(range.to + range.bytes.len() <= self.shared.memory.len());
            self.queue(&mut state, ReadRequest { tag, range, is_whole_sectors: false });
        }
    }

    fn queue(&self, state: &mut ReadQueue, read: ReadRequest) {
        state.unfinished[read.tag] += 1;
        state.queue.push_back(read);
        if state.in_flight + state.queue.len() <= self.threads.len() {
            self.shared.queued.notify_one();
        }
    }

    /// Drops a tag's reads that have not begun. Returns whether there were any.
    pub fn cancel(&self, tag: usize) -> bool {
        let mut state = self.shared.state();
        let before = state.queue.len();
        state.queue.retain(|read| read.tag != tag);
        let dropped = before - state.queue.len();
        state.unfinished[tag] -= dropped;
        dropped > 0
    }

    pub fn has_ended(&self, tag: usize) -> Result<bool, BackendError> {
        let state = self.shared.state();
        state.failure.clone().map_or(Ok(state.unfinished[tag] == 0), Err)
    }

    /// Sleeps until this tag has ended.
    pub fn wait_for(&self, tag: usize) -> Result<(), BackendError> {
        drop(self.shared.ended.wait_while(self.shared.state(), |state| state.unfinished[tag] > 0));
        self.has_ended(tag).map(drop)
    }

    /// How many tags have ended so far, for [`ReaderPool::wait_for_more_than`].
    pub fn ended_tags(&self) -> u64 {
        self.shared.state().ended_tags
    }

    /// Sleeps until more than `ended_tags` have ended, or nothing is left to read.
    pub fn wait_for_more_than(&self, ended_tags: u64) {
        let is_pending =
            |state: &mut ReadQueue| state.ended_tags == ended_tags && state.in_flight + state.queue.len() > 0;
        drop(self.shared.ended.wait_while(self.shared.state(), is_pending));
    }

    /// The bytes read, and the time with a read in flight, since the last call.
    pub fn take_totals(&self) -> (u64, Duration) {
        let mut state = self.shared.state();
        state.count_time();
        (std::mem::take(&mut state.bytes), std::mem::take(&mut state.busy))
    }
}

impl Drop for ReaderPool {
    fn drop(&mut self) {
        let mut state = self.shared.state();
        state.queue.clear();
        state.is_stopped = true;
        drop(state);
        self.shared.queued.notify_all();
        for thread in self.threads.drain(..) {
            // They report errors, and do not panic.
            let _ = thread.join();
        }
    }
}
