//! Runs a kernel's blocks one after another, with a fiber for each thread.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, OnceLock};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use half::f16;
use nix::libc::siginfo_t;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::abi::{DriverServices, KernelCall, Lane, Stop};
use super::warp::{self, WARP};

const STACK_BYTES: usize = 256 << 10;

thread_local! {
    /// The lane whose kernel is running on this thread, if any.
    static RUNNING: Cell<*mut Lane> = const { Cell::new(null_mut()) };
    /// What the lane that stopped with [`Stop::Fault`] did.
    static FAULT: Cell<String> = const { Cell::new(String::new()) };
    /// Kept between launches, since stacks are slow to map.
    static WARPS: RefCell<Vec<Warp>> = const { RefCell::new(Vec::new()) };
}

pub static HOST: LazyLock<DriverServices> = LazyLock::new(|| {
    extern "C" fn lane() -> *mut Lane {
        RUNNING.get()
    }
    extern "C" fn float_to_half(value: f32) -> u16 {
        f16::from_f32(value).to_bits()
    }
    unsafe extern "C" fn fault(what: *const c_char, file: *const c_char, line: u32) {
        // SAFETY: the module passes string literals.
        let [what, file] = [what, file].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
        abandon(format!("{what} at {file}:{line}"));
    }
    catch_stray_accesses();
    let halves: Vec<f32> = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect();
    DriverServices { lane, stop, fault, float_to_half, halves: (&*halves.leak()).try_into().unwrap() }
});

/// # Safety
/// `lane` is the running one.
unsafe extern "C" fn stop(lane: *mut Lane, why: Stop) {
    // SAFETY: a running lane's yielder lies on its own fiber's stack.
    unsafe { (*(*lane).yielder).suspend(why) };
}

/// Leaves the running lane for good.
fn abandon(fault: String) {
    FAULT.set(fault);
    // SAFETY: only a kernel leads here.
    unsafe { stop(RUNNING.get(), Stop::Fault) };
}

/// Makes a kernel's access to a guard page a fault of that kernel, and not the end of the process.
fn catch_stray_accesses() {
    static PREVIOUS: OnceLock<SigAction> = OnceLock::new();
    extern "C" fn handle(_: c_int, details: *mut siginfo_t, _: *mut c_void) {
        if !RUNNING.get().is_null() {
            // SAFETY: SIGSEGV comes with an address. It interrupted a kernel, which holds no lock that this needs.
            abandon(format!("an access outside every allocation, at {:?}", unsafe { (*details).si_addr() }));
        } else if let Some(previous) = PREVIOUS.get() {
            // SAFETY: it was installed before. The access is now repeated, and goes to it.
            unsafe { sigaction(Signal::SIGSEGV, previous) }.ok();
        }
    }
    // The handler runs on the fiber's stack and never returns, so the signal must stay unblocked.
    let action = SigAction::new(SigHandler::SigAction(handle), SaFlags::SA_NODEFER, SigSet::empty());
    // SAFETY: see the handler.
    PREVIOUS.get_or_init(|| unsafe { sigaction(Signal::SIGSEGV, &action) }.unwrap());
}

/// The registers and the fibers of 32 threads.
struct Warp {
    lanes: Box<[Lane; WARP]>,
    fibers: [Coroutine<KernelCall, Stop, ()>; WARP],
}

impl Warp {
    fn new() -> Warp {
        let fibers = std::array::from_fn(|_| {
            Coroutine::with_stack(DefaultStack::new(STACK_BYTES).unwrap(), |yielder, mut job: KernelCall| {
                loop {
                    // SAFETY: `advance` has just named this fiber's lane, and `run`'s caller vouches for the job.
                    unsafe {
                        (*RUNNING.get()).yielder = yielder;
                        job.0(job.1);
                    }
                    job = yielder.suspend(Stop::Exit);
                }
            })
        });
        Warp { lanes: Box::default(), fibers }
    }

    /// Runs until all lanes have ended, or wait at the block's barrier.
    fn advance(&mut self, job: KernelCall, backwards: bool) -> Result<Stop, String> {
        loop {
            let mut common = None;
            RUNNING.with(|running| {
                let outcome = ordered(WARP, backwards).try_for_each(|index| {
                    running.set(&raw mut self.lanes[index]);
                    match self.fibers[index].resume(job) {
                        CoroutineResult::Yield(Stop::Fault) | CoroutineResult::Return(()) => Err(FAULT.take()),
                        CoroutineResult::Yield(stop) => agree(&mut common, stop, "lanes of a warp"),
                    }
                });
                running.set(null_mut());
                outcome
            })?;
            match common.expect("a warp has lanes") {
                stop @ (Stop::Exit | Stop::SyncBlock) => return Ok(stop),
                instruction => warp::execute(instruction, &mut self.lanes),
            }
        }
    }
}

impl Drop for Warp {
    fn drop(&mut self) {
        for fiber in &mut self.fibers {
            // SAFETY: nothing on a fiber's stack has a destructor that matters.
            unsafe { fiber.force_reset() };
        }
    }
}

fn ordered(count: usize, backwards: bool) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if backwards { count - 1 - index } else { index })
}

fn agree(common: &mut Option<Stop>, stop: Stop, who: &str) -> Result<(), String> {
    match common.replace(stop) {
        Some(other) if other != stop => Err(format!("{who} diverge: some reach {other:?} and some {stop:?}")),
        _ => Ok(()),
    }
}

fn run_block(warps: &mut [Warp], job: KernelCall, backwards: bool) -> Result<(), String> {
    loop {
        let mut common = None;
        for index in ordered(warps.len(), backwards) {
            agree(&mut common, warps[index].advance(job, backwards)?, "warps of a block")?;
        }
        if common == Some(Stop::Exit) {
            return Ok(());
        }
    }
}

/// Runs a grid of blocks of `threads`, with `shared_bytes` of dynamic shared memory. `backwards` turns round the order
/// of blocks, warps and lanes; the last two also turn from each block to the next. The error says what the kernel did wrong.
///
/// # Safety
/// `job` is a module's kernel with its arguments, and `shared` is that module's shared memory on this thread.
pub unsafe fn run(
    job: KernelCall,
    grid: [u32; 3],
    [threads, shared_bytes]: [u32; 2],
    shared: *mut [u8],
    backwards: bool,
) -> Result<(), String> {
    let [across, down, deep] = grid.map(|blocks| blocks as usize);
    let mut pool = WARPS.take();
    let used = threads as usize / WARP;
    pool.resize_with(pool.len().max(used), Warp::new);
    for index in ordered(across * down * deep, backwards) {
        let block = [index % across, index / across % down, index / across / down].map(|at| at as u32);
        for (lane, thread) in pool[..used].iter_mut().flat_map(|warp| warp.lanes.iter_mut()).zip(0..) {
            (lane.thread, lane.block, lane.blocks_x, lane.block_threads) = (thread, block, grid[0], threads);
            lane.shared_bytes = shared_bytes;
        }
        // SAFETY: no thread of the block has started.
        super::poison(unsafe { &mut *shared });
        // A fault leaves fibers in mid-kernel, so it drops the pool.
        run_block(&mut pool[..used], job, backwards ^ (index % 2 == 1))
            .map_err(|fault| format!("block {block:?} of {grid:?}: {fault}"))?;
    }
    WARPS.set(pool);
    Ok(())
}
