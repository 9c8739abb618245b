//! Threads that read from files into memory, past the page cache, in the order asked.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use memmap2::MmapRaw;
use offload_placement::Disk;

use super::source::{READ_BYTES, Source, Sources, THREADS, room_to_read};
use crate::BackendError;

/// Some bytes of a source, and their place in memory: for a slot, that of the sector that they start in.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub source: usize,
    pub bytes: Range<usize>,
    pub to: usize,
}

impl Span {
    /// The size of the sectors that hold it.
    pub fn sector_bytes(&self) -> usize {
        (self.bytes.start % Disk::SECTOR + self.bytes.len()).next_multiple_of(Disk::SECTOR)
    }
}

struct Read {
    ticket: usize,
    span: Span,
    /// Whether it starts on a sector, and may fill its last. Otherwise only its own bytes are copied to their place.
    is_whole_sectors: bool,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Read>,
    /// For each ticket, its reads that are queued or in flight.
    unfinished: Vec<usize>,
    /// Tickets that have ended so far.
    endings: u64,
    in_flight: usize,
    /// When `busy` was last brought up to date.
    counted: Option<Instant>,
    busy: Duration,
    bytes: u64,
    failure: Option<BackendError>,
    is_stopped: bool,
}

impl State {
    fn count_time(&mut self) {
        let now = Instant::now();
        self.busy += self.counted.replace(now).filter(|_| self.in_flight > 0).map_or(Duration::ZERO, |then| now - then);
    }
}

struct Shared {
    memory: Arc<MmapRaw>,
    state: Mutex<State>,
    queued: Condvar,
    ended: Condvar,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the bytes that the disk was asked for.
    fn perform(
        &self,
        sources: &[Source],
        Read { span, is_whole_sectors, .. }: &Read,
        buffer: &mut [u8],
    ) -> Result<usize, BackendError> {
        let (source, bytes) = (&sources[span.source], span.bytes.clone());
        let sectors = span.sector_bytes();
        let length = if *is_whole_sectors { sectors } else { bytes.len() };
        // SAFETY: the bounds were checked when it was queued, and these bytes are left alone until its ticket has ended.
        let to = unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(span.to), length) };
        if *is_whole_sectors {
            source.read(bytes.start, to, bytes.len())?;
        } else {
            to.copy_from_slice(source.read_through(bytes, buffer)?);
        }
        Ok(sectors)
    }

    fn serve(&self, sources: &[Source], buffer: &mut [u8]) {
        let mut state = self.state();
        loop {
            let waited = self.queued.wait_while(state, |state| state.queue.is_empty() && !state.is_stopped);
            state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(read @ Read { ticket, .. }) = state.queue.pop_front() else { return };
            state.count_time();
            state.in_flight += 1;
            drop(state);

            let outcome = self.perform(sources, &read, buffer);

            state = self.state();
            state.count_time();
            state.in_flight -= 1;
            state.bytes += outcome.as_ref().map_or(0, |&bytes| bytes as u64);
            state.unfinished[ticket] -= 1;
            state.failure = state.failure.take().or(outcome.err());
            if state.unfinished[ticket] == 0 {
                state.endings += 1;
                self.ended.notify_one();
            }
        }
    }
}

/// A ticket stands for the reads that fill one slot, or that fetch the rows of one lookup.
pub(super) struct Readers {
    shared: Arc<Shared>,
    sources: Vec<Source>,
    threads: Vec<JoinHandle<()>>,
}

impl Readers {
    /// For [`Readers::start`]. There is room for `reads` queued at once, so that asking for them allocates nothing.
    pub fn of_slots(
        sources: Sources,
        memory: Arc<MmapRaw>,
        [tickets, reads]: [usize; 2],
    ) -> Result<Self, BackendError> {
        Readers::of_rows(sources, memory, [tickets, reads], THREADS, 0)
    }

    /// The same, for [`Readers::start_rows`] with rows of up to `row_bytes`.
    pub fn of_rows(
        sources: Sources,
        memory: Arc<MmapRaw>,
        [tickets, reads]: [usize; 2],
        threads: usize,
        row_bytes: usize,
    ) -> Result<Self, BackendError> {
        let state = State { queue: VecDeque::with_capacity(reads), unfinished: vec![0; tickets], ..State::default() };
        let shared = Shared { memory, state: Mutex::new(state), queued: Condvar::new(), ended: Condvar::new() };
        let mut readers = Readers { shared: Arc::new(shared), sources: sources.opened, threads: Vec::new() };
        let (ready, all_ready) = crossbeam::channel::unbounded();
        for index in 0..threads {
            let (shared, ready) = (Arc::clone(&readers.shared), ready.clone());
            let sources = readers.sources.iter().map(Source::for_another_thread).collect::<Result<Vec<_>, _>>()?;
            let mut buffer = vec![0; room_to_read(row_bytes)];
            let spawned = thread::Builder::new().name(format!("offload-disk-{index}")).spawn(move || {
                // A thread allocates as it starts, which must not fall into generation.
                let _ = ready.send(());
                shared.serve(&sources, &mut buffer)
            });
            readers.threads.push(spawned.map_err(BackendError::no_thread)?);
        }
        all_ready.iter().take(threads).for_each(drop);
        Ok(readers)
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Queues the reads of the sectors that hold `spans`.
    ///
    /// # Safety
    /// Nothing else may touch their memory until the ticket has ended.
    pub unsafe fn start(&self, ticket: usize, spans: impl Iterator<Item = Span>) {
        let mut state = self.shared.state();
        for Span { source, bytes, to } in spans {
            let first = bytes.start - bytes.start % Disk::SECTOR;
            assert!(to + (bytes.end - first).next_multiple_of(Disk::SECTOR) <= self.shared.memory.len());
            let sectors = (bytes.end - first).div_ceil(Disk::SECTOR);
            // Equal parts, so that no matrix ends in a read of one sector.
            let step = sectors.div_ceil(bytes.len().div_ceil(READ_BYTES)) * Disk::SECTOR;
            for start in (first..bytes.end).step_by(step) {
                let span = Span { source, bytes: start..bytes.end.min(start + step), to: to + start - first };
                self.queue(&mut state, Read { ticket, span, is_whole_sectors: true });
            }
        }
    }

    /// Queues the reads of `spans` alone, which may lie side by side in memory.
    ///
    /// # Safety
    /// As for [`Readers::start`].
    pub unsafe fn start_rows(&self, ticket: usize, spans: impl Iterator<Item = Span>) {
        let mut state = self.shared.state();
        for span in spans {
            assert!(span.to + span.bytes.len() <= self.shared.memory.len());
            self.queue(&mut state, Read { ticket, span, is_whole_sectors: false });
        }
    }

    fn queue(&self, state: &mut State, read: Read) {
        state.unfinished[read.ticket] += 1;
        state.queue.push_back(read);
        if state.in_flight + state.queue.len() <= self.threads.len() {
            self.shared.queued.notify_one();
        }
    }

    /// Drops a ticket's reads that have not begun. Returns whether there were any.
    pub fn cancel(&self, ticket: usize) -> bool {
        let mut state = self.shared.state();
        let before = state.queue.len();
        state.queue.retain(|read| read.ticket != ticket);
        let dropped = before - state.queue.len();
        state.unfinished[ticket] -= dropped;
        dropped > 0
    }

    pub fn has_ended(&self, ticket: usize) -> Result<bool, BackendError> {
        let state = self.shared.state();
        state.failure.clone().map_or(Ok(state.unfinished[ticket] == 0), Err)
    }

    /// Sleeps until this ticket has ended.
    pub fn wait_for(&self, ticket: usize) -> Result<(), BackendError> {
        drop(self.shared.ended.wait_while(self.shared.state(), |state| state.unfinished[ticket] > 0));
        self.has_ended(ticket).map(drop)
    }

    /// A mark for [`Readers::wait_past`].
    pub fn endings(&self) -> u64 {
        self.shared.state().endings
    }

    /// Sleeps until a ticket has ended since `endings` were counted, or nothing is left to read.
    pub fn wait_past(&self, endings: u64) {
        let is_pending = |state: &mut State| state.endings == endings && state.in_flight + state.queue.len() > 0;
        drop(self.shared.ended.wait_while(self.shared.state(), is_pending));
    }

    /// The bytes read, and the time with a read in flight, since the last call.
    pub fn take_totals(&self) -> (u64, Duration) {
        let mut state = self.shared.state();
        state.count_time();
        (std::mem::take(&mut state.bytes), std::mem::take(&mut state.busy))
    }
}

impl Drop for Readers {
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
