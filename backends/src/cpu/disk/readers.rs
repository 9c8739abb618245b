//! Threads that read from files straight into slots, past the page cache, in the order asked.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use memmap2::MmapRaw;
use offload_placement::Disk;

use crate::{BackendError, Extent, MappedFile};

/// Reads in flight at once.
const THREADS: usize = 8;
/// The most that one read takes. A wrong guess can be called off only between reads.
pub(super) const READ_BYTES: usize = 512 << 10;

/// A model's file, opened for direct reads.
pub(super) struct Source {
    path: PathBuf,
    file: File,
}

fn failure(path: &Path, cause: impl std::fmt::Display) -> BackendError {
    BackendError::Failed(format!("{} could not be read from disk: {cause}", path.display()))
}

impl Source {
    pub fn open(mapped: &MappedFile) -> Result<Source, BackendError> {
        let path = mapped.path();
        if !mapped.is_on_disk() {
            return Err(failure(path, "it was converted at load, and is in no file"));
        }
        let file = open_direct(path).map_err(|cause| failure(path, cause))?;
        match file.metadata().map_err(|cause| failure(path, cause))?.len() {
            now if now == mapped.bytes().len() as u64 => Ok(Source { path: path.to_owned(), file }),
            now => {
                Err(failure(path, format_args!("its size has changed from {} to {now} bytes", mapped.bytes().len())))
            }
        }
    }

    /// Fills at least the first `needed` bytes of `to`: a file's last sector may be short.
    fn read(&self, offset: usize, to: &mut [u8], needed: usize) -> Result<(), BackendError> {
        let mut done = 0;
        while done < needed {
            let outcome = read_at(&self.file, &mut to[done..], (offset + done) as u64);
            done += outcome.as_ref().map_or(0, |count| *count);
            match outcome {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => return Err(failure(&self.path, cause)),
                Ok(count) if done < needed && (count == 0 || !count.is_multiple_of(Disk::SECTOR)) => {
                    let size = self.file.metadata().map_err(|cause| failure(&self.path, cause))?.len();
                    let cause = format!("the file has shrunk to {size} bytes, but needs at least {}", offset + needed);
                    return Err(failure(&self.path, cause));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The `length` bytes at `extent`, read now and past the page cache. `buffer` grows to hold them.
pub(crate) fn read_directly<'a>(
    extent: &Extent,
    length: usize,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], BackendError> {
    let lead = extent.offset % Disk::SECTOR;
    let room = (lead + length).next_multiple_of(Disk::SECTOR);
    buffer.resize(buffer.len().max(room + Disk::SECTOR), 0);
    let start = buffer.as_ptr().align_offset(Disk::SECTOR);
    let sectors = &mut buffer[start..][..room];
    Source::open(&extent.file)?.read(extent.offset - lead, sectors, lead + length)?;
    Ok(&sectors[lead..][..length])
}

/// How fast a file is read in the disk tier's way, from its start, for a few seconds at most.
pub fn disk_bytes_per_s(file: &MappedFile) -> Result<f64, BackendError> {
    let (source, start) = (&Source::open(file)?, Instant::now());
    let read = move |first: usize| {
        let mut buffer = vec![0; READ_BYTES + Disk::SECTOR];
        let aligned = buffer.as_ptr().align_offset(Disk::SECTOR);
        let pieces = (first..file.bytes().len() / READ_BYTES).step_by(THREADS);
        pieces.take_while(|_| start.elapsed() < Duration::from_secs(2)).try_fold(0, |bytes, piece| {
            source.read(piece * READ_BYTES, &mut buffer[aligned..][..READ_BYTES], READ_BYTES)?;
            Ok(bytes + READ_BYTES)
        })
    };
    let bytes: Result<usize, BackendError> = thread::scope(|scope| {
        let readers: Vec<_> = (0..THREADS).map(|first| scope.spawn(move || read(first))).collect();
        readers.into_iter().map(|reader| reader.join().expect("reading does not panic")).sum()
    });
    Ok(bytes? as f64 / start.elapsed().as_secs_f64())
}

#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(nix::fcntl::OFlag::O_DIRECT.bits()).open(path)
}

#[cfg(windows)]
fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;
    const FILE_FLAG_NO_BUFFERING: u32 = 0x2000_0000;
    File::options().read(true).custom_flags(FILE_FLAG_NO_BUFFERING).open(path)
}

#[cfg(not(any(target_os = "linux", windows)))]
fn open_direct(path: &Path) -> io::Result<File> {
    File::open(path)
}

fn read_at(file: &File, to: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, to, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, to, offset);
}

/// Some bytes of a source, and the place in memory of the sector that they start in.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub source: usize,
    pub bytes: Range<usize>,
    pub to: usize,
}

struct Read {
    ticket: usize,
    /// It starts on a sector.
    span: Span,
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
    sources: Vec<Source>,
    memory: Arc<MmapRaw>,
    state: Mutex<State>,
    queued: Condvar,
    ended: Condvar,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut state = self.state();
        loop {
            let waited = self.queued.wait_while(state, |state| state.queue.is_empty() && !state.is_stopped);
            state = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(Read { ticket, span }) = state.queue.pop_front() else { return };
            state.count_time();
            state.in_flight += 1;
            drop(state);

            let length = span.bytes.len().next_multiple_of(Disk::SECTOR);
            // SAFETY: `start` checked the bounds, and its caller leaves these bytes alone until the ticket has ended.
            let to = unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(span.to), length) };
            let outcome = self.sources[span.source].read(span.bytes.start, to, span.bytes.len());

            state = self.state();
            state.count_time();
            state.in_flight -= 1;
            state.bytes += length as u64;
            state.unfinished[ticket] -= 1;
            state.failure = state.failure.take().or(outcome.err());
            if state.unfinished[ticket] == 0 {
                state.endings += 1;
                self.ended.notify_one();
            }
        }
    }
}

/// A ticket stands for the reads that fill one slot.
pub(super) struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Readers {
    /// With room for `reads` queued at once, so that asking for them allocates nothing.
    pub fn new(sources: Vec<Source>, memory: Arc<MmapRaw>, tickets: usize, reads: usize) -> Result<Self, BackendError> {
        let state = State { queue: VecDeque::with_capacity(reads), unfinished: vec![0; tickets], ..State::default() };
        let shared =
            Shared { sources, memory, state: Mutex::new(state), queued: Condvar::new(), ended: Condvar::new() };
        let mut readers = Readers { shared: Arc::new(shared), threads: Vec::new() };
        let (ready, all_ready) = crossbeam::channel::unbounded();
        for index in 0..THREADS {
            let (shared, ready) = (Arc::clone(&readers.shared), ready.clone());
            let spawned = thread::Builder::new().name(format!("offload-disk-{index}")).spawn(move || {
                // A thread allocates as it starts, which must not fall into generation.
                let _ = ready.send(());
                shared.serve()
            });
            let failed = |error| BackendError::Failed(format!("a thread could not be started: {error}"));
            readers.threads.push(spawned.map_err(failed)?);
        }
        all_ready.iter().take(THREADS).for_each(drop);
        Ok(readers)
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
                state.queue.push_back(Read { ticket, span });
                state.unfinished[ticket] += 1;
                if state.in_flight + state.queue.len() <= THREADS {
                    self.shared.queued.notify_one();
                }
            }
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
