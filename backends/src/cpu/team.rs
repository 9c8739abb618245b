//! The team of spinning threads that shares each CPU operation, with work stealing.
//!
//! A fork and join per operation would cost a small model a third of its speed. So helpers enter
//! the rayon pool once and stay. Each thread works through its own run of pieces, which keeps its
//! reads sequential, and then takes from the others'. An operation ends when its pieces have
//! ended, so a thread that the system has put aside holds up nobody unless it holds a piece.
//! A thread that waits fetches the start of its next weights, so that memory is not idle with it.

use std::{
    cell::UnsafeCell,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use bytemuck::Zeroable;
use crossbeam::utils::CachePadded;
use offload_kernels::cpu::prefetch;
use rayon::ThreadPool;

use super::prefetch::PrefetchRanges;

/// How long a waiting thread spins before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// The most pieces that a thread takes in one step.
const MAX_PIECES_AT_ONCE: usize = 16;

/// The bytes of each run that a waiting thread fetches before it looks at the others again.
const FETCH_STEP: usize = 512;

/// The first of `pieces` that is in a thread's own run.
pub(super) fn first_piece(pieces: usize, thread: usize, threads: usize) -> usize {
    (pieces * thread).div_ceil(threads)
}

/// A counter that threads wait on. They spin for a while, and then sleep.
#[derive(Default)]
struct WaitCounter {
    value: AtomicUsize,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl WaitCounter {
    fn add(&self, amount: usize) {
        self.value.fetch_add(amount, Ordering::SeqCst);
        if self.sleepers.load(Ordering::SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }

    /// Returns the first value seen that is at least `least`, and fetches the `upcoming` runs until then.
    fn wait_for(&self, least: usize, spin: Duration, mut upcoming: PrefetchRanges) -> usize {
        let reached = || Some(self.value.load(Ordering::SeqCst)).filter(|&value| value >= least);
        while upcoming.iter().any(|run| !run.is_empty()) && reached().is_none() {
            for run in &mut upcoming {
                let count = run.len().min(FETCH_STEP);
                prefetch(std::ptr::without_provenance(run.start), count);
                run.start += count;
            }
        }
        let mut start = None;
        loop {
            for _ in 0..32 {
                if let Some(value) = reached() {
                    return value;
                }
                std::hint::spin_loop();
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > spin {
                self.sleepers.fetch_add(1, Ordering::SeqCst);
                let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
                drop(self.changed.wait_while(guard, |()| reached().is_none()));
                self.sleepers.fetch_sub(1, Ordering::SeqCst);
            }
        }
    }
}

/// A function that does one piece of an operation, with its thread's scratch memory.
type PieceWork<'a, S> = dyn Fn(usize, &mut S) + Sync + 'a;

/// The state that a team's threads share.
struct TeamState<S: 'static> {
    /// For each thread, the end of its run of pieces in the upper half, and the next piece in the lower.
    runs: Box<[CachePadded<AtomicU64>]>,
    /// The current operation. Only a thread that holds one of its pieces reads this.
    work: UnsafeCell<&'static PieceWork<'static, S>>,
    /// For each thread and node, what it reads first after that node.
    prefetch_ranges: Vec<Vec<PrefetchRanges>>,
    /// The node that the current operation belongs to, or a number past them all.
    node: AtomicUsize,
    /// Operations so far.
    started: CachePadded<WaitCounter>,
    /// Pieces so far.
    ended: CachePadded<WaitCounter>,
    panicked: AtomicBool,
    /// One, once the team has been dropped.
    stopped: WaitCounter,
    spin: Duration,
}

// SAFETY: `work` is written only while no piece is open, and a piece is taken with acquire ordering.
unsafe impl<S> Sync for TeamState<S> {}

impl<S> TeamState<S> {
    /// Takes a share of what is left of a run: many pieces at first, to save atomic steps, and single ones at its end.
    fn take_pieces(run: &AtomicU64) -> Option<Range<usize>> {
        let open = |state: u64| Some(state as u32 as usize..(state >> 32) as usize).filter(|left| !left.is_empty());
        let wanted = (open(run.load(Ordering::Relaxed))?.len() / 2).clamp(1, MAX_PIECES_AT_ONCE);
        let left = open(run.fetch_add(wanted as u64, Ordering::Acquire))?;
        Some(left.start..left.end.min(left.start + wanted))
    }

    fn upcoming(&self, thread: usize) -> PrefetchRanges {
        let of_thread = self.prefetch_ranges.get(thread);
        of_thread.and_then(|reads| reads.get(self.node.load(Ordering::Relaxed))).cloned().unwrap_or_default()
    }

    fn work_as(&self, thread: usize, scratch: &mut S) {
        let (before, own) = self.runs.split_at(thread);
        for run in own.iter().chain(before) {
            let mut ended = 0;
            while let Some(pieces) = Self::take_pieces(run) {
                // SAFETY: the operation stays in place until these pieces are counted as ended.
                let work = unsafe { *self.work.get() };
                ended += pieces.len();
                let outcome = catch_unwind(AssertUnwindSafe(|| pieces.for_each(|piece| work(piece, scratch))));
                if outcome.is_err() {
                    self.panicked.store(true, Ordering::Relaxed);
                }
            }
            if ended > 0 {
                self.ended.add(ended);
            }
        }
    }
}

/// The calling thread and its helpers, each with a scratch `S` of its own.
pub(super) struct Team<S: 'static> {
    shared: Arc<TeamState<S>>,
    scratch: Box<S>,
    pieces_so_far: usize,
    /// The node that operations now belong to, if threads should fetch what follows it.
    pub node: Option<usize>,
    _pool: ThreadPool,
}

impl<S: Zeroable> Team<S> {
    /// Takes over `pool`. The caller of [`Team::run`] works in the place of its thread 0, which sleeps.
    ///
    /// Helpers stay awake for `expected_gap` longer than usual between operations.
    pub fn new(pool: ThreadPool, expected_gap: Duration, prefetch_ranges: Vec<Vec<PrefetchRanges>>) -> Self {
        let shared = Arc::new(TeamState {
            runs: (0..pool.current_num_threads()).map(|_| CachePadded::default()).collect(),
            work: UnsafeCell::new(&|_, _| {}),
            prefetch_ranges,
            node: AtomicUsize::new(usize::MAX),
            started: CachePadded::default(),
            ended: CachePadded::default(),
            panicked: AtomicBool::new(false),
            stopped: WaitCounter::default(),
            spin: SPIN + expected_gap,
        });
        let team = Arc::clone(&shared);
        let (ready, all_ready) = crossbeam::channel::unbounded();
        pool.spawn_broadcast(move |context| {
            let (mut scratch, mut seen) = (bytemuck::zeroed_box::<S>(), 0);
            // The receiver waits for every thread.
            let _ = ready.send(());
            if context.index() == 0 {
                team.stopped.wait_for(1, Duration::ZERO, PrefetchRanges::default());
            }
            while team.stopped.value.load(Ordering::SeqCst) == 0 {
                seen = team.started.wait_for(seen + 1, team.spin, team.upcoming(context.index()));
                team.work_as(context.index(), &mut *scratch);
            }
        });
        all_ready.iter().take(shared.runs.len()).for_each(drop);
        Team { shared, scratch: bytemuck::zeroed_box(), pieces_so_far: 0, node: None, _pool: pool }
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `work` once for each piece, and returns when all have ended.
    pub fn run(&mut self, pieces: usize, work: impl Fn(usize, &mut S) + Sync) {
        let (shared, threads) = (&*self.shared, self.shared.runs.len());
        if pieces <= 1 || threads == 1 {
            return (0..pieces).for_each(|piece| work(piece, &mut self.scratch));
        }
        // SAFETY: no piece is open, so no helper reads the cell. `work` outlives its pieces, because this
        // function catches their panics and waits for them all.
        unsafe { *shared.work.get() = std::mem::transmute::<&PieceWork<'_, S>, &'static PieceWork<'static, S>>(&work) };
        for (thread, run) in shared.runs.iter().enumerate() {
            let [first, end] = [thread, thread + 1].map(|share| first_piece(pieces, share, threads) as u64);
            run.store(end << 32 | first, Ordering::Release);
        }
        shared.node.store(self.node.unwrap_or(usize::MAX), Ordering::Relaxed);
        shared.started.add(1);
        shared.work_as(0, &mut self.scratch);
        self.pieces_so_far += pieces;
        shared.ended.wait_for(self.pieces_so_far, SPIN, shared.upcoming(0));
        assert!(!shared.panicked.load(Ordering::Relaxed), "a piece of a CPU operation panicked");
    }
}

impl<S> Drop for Team<S> {
    fn drop(&mut self) {
        self.shared.stopped.add(1);
        self.shared.started.add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn team(threads: usize) -> Team<u8> {
        Team::new(rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap(), Duration::ZERO, Vec::new())
    }

    #[test]
    fn every_piece_runs_once_before_run_returns() {
        let mut team = team(5);
        for pieces in (0..2000).map(|round| round % 37) {
            let counts: Vec<_> = (0..pieces).map(|_| AtomicUsize::new(0)).collect();
            team.run(pieces, |piece, _| _ = counts[piece].fetch_add(1, Ordering::Relaxed));
            assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 1));
        }
    }

    #[test]
    fn sleeping_helpers_join_in() {
        let (mut team, meeting) = (team(3), std::sync::Barrier::new(3));
        std::thread::sleep(20 * SPIN);
        let leaders = AtomicUsize::new(0);
        team.run(3, |_, _| _ = leaders.fetch_add(meeting.wait().is_leader().into(), Ordering::Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    #[should_panic = "a piece of a CPU operation panicked"]
    fn a_panic_reaches_the_caller() {
        team(3).run(9, |piece, _| assert_ne!(piece, 7));
    }
}
