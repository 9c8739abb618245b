//! Tests that the CUDA simulator refuses what a card or its driver would, so that a pass on it means something.

use std::ffi::{CString, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cuda_sim::{CardFault, CardModel, SimulatedCard};
use cudarc::driver::sys::{self, CUresult, CUresult::*, CUstreamCaptureMode};

use crate::gpu::apis;

const WORDS: usize = 64;

/// Each kernel gets a buffer of `WORDS` and a number.
const SOURCE: &str = r#"#include "hardware.cuh"
struct Args { u32* words; u64 number; };
KERNEL(store_at, 64, Args) { args.words[args.number] = 7; }
KERNEL(misaligned, 64, Args) { *(Quad<u32>*)(args.words + 1) = {}; }
KERNEL(past_shared, 64, Args) { SHARED u32 tile[8]; tile[thread_index()] = 0; args.words[0] = tile[1]; }
KERNEL(lonely_shuffle, 64, Args) { if (thread_index() % 2) shuffle(1, 0); }
KERNEL(lonely_barrier, 64, Args) { if (thread_index() < WARP) sync_block(); }
KERNEL(unasked_shared, 64, Args) { dynamic_shared<u32>() = 0; }
KERNEL(misaligned_copy, 64, Args) { SHARED Quad<u32> quad; copy_async<16>(&quad, args.words + 1); }
KERNEL(forgotten_copy, 64, Args) { SHARED u32 word; copy_async<4>(&word, args.words); wait_for_copies<0>(); }
KERNEL(copy_twice, 64, Args) {
    SHARED u32 tiles[2][64];
    for (u32 stage = 0; stage < 2; stage++) {
        tiles[stage][thread_index()] = 0;
        copy_async<4>(&tiles[stage][thread_index()], args.words + thread_index());
        commit_copies();
    }
    wait_for_copies<1>();
    const u32 seen = tiles[args.number][thread_index()];
    wait_for_copies<0>();
    args.words[thread_index()] = seen;
}
KERNEL(reverse, 64, Args) {
    SHARED float tile[64];
    tile[thread_index()] = thread_index();
    if (args.number) sync_block();
    args.words[thread_index()] = as_bits(tile[63 - thread_index()]);
}"#;

/// Calls the driver.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the simulator checks handles and device addresses, and the other pointers are to live locals.
        unsafe { sys::$function($($argument),*) }
    };
}

/// Calls a function of the driver that returns something through its first parameter.
macro_rules! made {
    ($function:ident($($argument:expr),*)) => {{
        let mut made = MaybeUninit::uninit();
        assert_eq!(cu!($function(made.as_mut_ptr() $(, $argument)*)), CUDA_SUCCESS);
        // SAFETY: the call succeeded.
        unsafe { made.assume_init() }
    }};
}

/// A simulated card with a context, a stream, the kernels above and two buffers, for direct calls to the driver.
struct RawDriver {
    card: SimulatedCard,
    context: sys::CUcontext,
    stream: sys::CUstream,
    module: sys::CUmodule,
    buffer: sys::CUdeviceptr,
    pinned: *mut c_void,
}

impl RawDriver {
    fn new() -> Option<RawDriver> {
        let card = apis::simulator(CardModel { bytes: 1 << 20, ..CardModel::default() })?;
        Some(RawDriver::on(card, 0))
    }

    /// Two cards of different sizes. The second's context is current.
    fn pair() -> Option<[RawDriver; 2]> {
        let first = RawDriver::new()?;
        let second = first.card.insert_another(CardModel { bytes: 2 << 20, ..CardModel::default() });
        Some([first, RawDriver::on(second, 1)])
    }

    fn on(card: SimulatedCard, ordinal: i32) -> RawDriver {
        assert_eq!(cu!(cuInit(0)), CUDA_SUCCESS);
        let device = made!(cuDeviceGet(ordinal));
        let context = made!(cuDevicePrimaryCtxRetain(device));
        assert_eq!(cu!(cuCtxSetCurrent(context)), CUDA_SUCCESS);
        let source = CString::new(SOURCE).unwrap();
        RawDriver {
            card,
            context,
            stream: made!(cuStreamCreate(1)),
            module: made!(cuModuleLoadData(source.as_ptr().cast())),
            buffer: made!(cuMemAlloc_v2(4 * WORDS)),
            pinned: made!(cuMemHostAlloc(4 * WORDS, 0)),
        }
    }

    fn enter(&self) {
        assert_eq!(cu!(cuCtxSetCurrent(self.context)), CUDA_SUCCESS);
    }

    fn launch_as(&self, kernel: &str, number: u64, grid_y: u32, threads: u32) -> CUresult {
        let name = CString::new(kernel).unwrap();
        let function = made!(cuModuleGetFunction(self.module, name.as_ptr()));
        let mut arguments = [self.buffer, number];
        let mut list = [arguments.as_mut_ptr().cast()];
        let config = sys::CUlaunchConfig {
            gridDimX: 1,
            gridDimY: grid_y,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.stream,
            attrs: null_mut(),
            numAttrs: 0,
        };
        cu!(cuLaunchKernelEx(&config, function, list.as_mut_ptr(), null_mut()))
    }

    fn launch(&self, kernel: &str, number: u64) {
        assert_eq!(self.launch_as(kernel, number, 1, 64), CUDA_SUCCESS);
    }

    fn copy_back(&self, bytes: usize) -> CUresult {
        cu!(cuMemcpyDtoHAsync_v2(self.pinned, self.buffer, bytes, self.stream))
    }

    fn wait(&self) -> CUresult {
        cu!(cuStreamSynchronize(self.stream))
    }

    fn pinned(&self) -> [f32; WORDS] {
        // SAFETY: it was allocated with this size.
        unsafe { *self.pinned.cast() }
    }

    fn read(&self) -> [f32; WORDS] {
        assert_eq!([self.copy_back(4 * WORDS), self.wait()], [CUDA_SUCCESS; 2]);
        self.pinned()
    }

    fn begin_capture(&self) {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        assert_eq!(cu!(cuStreamBeginCapture_v2(self.stream, mode)), CUDA_SUCCESS);
    }
}

fn reversed() -> [f32; WORDS] {
    std::array::from_fn(|index| (WORDS - 1 - index) as f32)
}

#[test]
fn work_runs_only_as_far_as_it_is_waited_for() {
    let Some(driver) = RawDriver::new() else { return };
    let (event, other_stream) = (made!(cuEventCreate(0)), made!(cuStreamCreate(1)));
    driver.launch("reverse", 1);
    assert_eq!(cu!(cuEventRecord(event, driver.stream)), CUDA_SUCCESS);
    assert_eq!(driver.copy_back(4 * WORDS), CUDA_SUCCESS);
    assert_eq!(cu!(cuStreamSynchronize(other_stream)), CUDA_SUCCESS);
    assert_eq!(cu!(cuEventQuery(event)), CUDA_ERROR_NOT_READY);
    assert_eq!(cu!(cuEventSynchronize(event)), CUDA_SUCCESS);
    assert!(driver.pinned().iter().all(|value| value.is_nan()));

    assert_eq!(driver.wait(), CUDA_SUCCESS);
    assert_eq!(driver.pinned(), reversed());
    let counters = driver.card.counters();
    assert_eq!((counters.kernel_launches, counters.bytes_out, counters.violations), (1, 4 * WORDS, 0));
}

#[test]
fn a_missing_barrier_reads_poison_even_after_a_good_run() {
    let Some(driver) = RawDriver::new() else { return };
    driver.launch("reverse", 1);
    driver.launch("reverse", 0);
    assert_eq!(driver.read().iter().filter(|value| value.is_nan()).count(), WORDS / 2);
}

#[test]
fn an_asynchronous_copy_spoils_its_destination_until_it_is_waited_for() {
    let Some(driver) = RawDriver::new() else { return };
    driver.launch("reverse", 1);
    driver.launch("copy_twice", 0);
    assert_eq!(driver.read(), reversed());
    driver.launch("copy_twice", 1);
    assert!(driver.read().iter().all(|value| value.is_nan()));
}

#[test]
fn a_faulty_kernel_loses_the_card() {
    let faults = [
        ("store_at", WORDS as u64, CUDA_ERROR_LAUNCH_FAILED),
        ("store_at", u64::MAX, CUDA_ERROR_ILLEGAL_ADDRESS),
        ("misaligned", 0, CUDA_ERROR_LAUNCH_FAILED),
        ("past_shared", 0, CUDA_ERROR_LAUNCH_FAILED),
        ("lonely_shuffle", 0, CUDA_ERROR_LAUNCH_FAILED),
        ("lonely_barrier", 0, CUDA_ERROR_LAUNCH_FAILED),
        ("unasked_shared", 0, CUDA_ERROR_LAUNCH_FAILED),
        ("misaligned_copy", 0, CUDA_ERROR_LAUNCH_FAILED),
        ("forgotten_copy", 0, CUDA_ERROR_LAUNCH_FAILED),
    ];
    for (kernel, number, error) in faults {
        let Some(driver) = RawDriver::new() else { return };
        driver.launch("store_at", WORDS as u64 - 1);
        assert_eq!(driver.wait(), CUDA_SUCCESS);
        driver.launch(kernel, number);
        assert_eq!([driver.wait(), driver.copy_back(4)], [error; 2], "{kernel}");
    }
}

#[test]
fn memory_freed_under_queued_work_is_a_fault() {
    let Some(driver) = RawDriver::new() else { return };
    driver.launch("store_at", 0);
    assert_eq!(cu!(cuMemFree_v2(driver.buffer)), CUDA_SUCCESS);
    assert_eq!(driver.wait(), CUDA_ERROR_LAUNCH_FAILED);
}

#[test]
fn calls_outside_the_limits_are_refused() {
    let Some(driver) = RawDriver::new() else { return };
    for (grid_y, threads) in [(0, 64), (65536, 64), (1, 96)] {
        assert_eq!(driver.launch_as("store_at", 0, grid_y, threads), CUDA_ERROR_INVALID_VALUE);
    }
    assert_eq!(driver.copy_back(4 * WORDS + 1), CUDA_ERROR_INVALID_VALUE);
    assert_eq!(driver.card.counters().violations, 4);
    let without_context = std::thread::spawn(|| cu!(cuMemAlloc_v2(&mut 0, 4)));
    assert_eq!(without_context.join().unwrap(), CUDA_ERROR_INVALID_CONTEXT);
}

#[test]
fn captured_work_runs_only_when_its_graph_is_launched() {
    let Some(driver) = RawDriver::new() else { return };
    driver.begin_capture();
    driver.launch("reverse", 1);
    let mut graph = null_mut();
    assert_eq!(cu!(cuStreamEndCapture(driver.stream, &mut graph)), CUDA_SUCCESS);
    assert!(driver.read().iter().all(|value| value.is_nan()));

    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));
    assert_eq!(cu!(cuGraphLaunch(executable, driver.stream)), CUDA_SUCCESS);
    assert_eq!(driver.read(), reversed());
    let counters = driver.card.counters();
    assert_eq!((counters.captures, counters.graph_launches, counters.kernel_launches), (1, 1, 0));
}

#[test]
fn waiting_or_allocating_spoils_a_capture() {
    let Some(driver) = RawDriver::new() else { return };
    for forbidden in [RawDriver::wait, |_: &RawDriver| cu!(cuMemAlloc_v2(&mut 0, 4))] {
        driver.begin_capture();
        assert_eq!(forbidden(&driver), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        assert_eq!(cu!(cuStreamEndCapture(driver.stream, &mut null_mut())), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    }
}

#[test]
fn memory_runs_out_and_cards_get_lost() {
    let Some(driver) = RawDriver::new() else { return };
    let allocate = |bytes| cu!(cuMemAlloc_v2(&mut 0, bytes));
    assert_eq!([allocate(1 << 20), allocate(1 << 19)], [CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS]);
    driver.card.inject(CardFault::MemoryTaken { leaving: 1000 });
    assert_eq!([allocate(1001), allocate(1000)], [CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS]);
    driver.card.inject(CardFault::Lost { after_calls: 1 });
    assert_eq!([driver.wait(), driver.wait(), driver.wait()], [CUDA_SUCCESS, CUDA_ERROR_UNKNOWN, CUDA_ERROR_UNKNOWN]);
}

#[test]
fn each_card_has_its_own_memory_and_is_lost_alone() {
    let Some([small, large]) = RawDriver::pair() else { return };
    assert_eq!(made!(cuDeviceGetCount()), 2);
    let allocate = || cu!(cuMemAlloc_v2(&mut 0, 1 << 20));
    assert_eq!(allocate(), CUDA_SUCCESS);
    small.enter();
    assert_eq!(allocate(), CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!([&small, &large].map(|driver| driver.card.counters().bytes), [4 * WORDS, 4 * WORDS + (1 << 20)]);

    small.card.inject(CardFault::Lost { after_calls: 0 });
    assert_eq!(small.wait(), CUDA_ERROR_UNKNOWN);
    large.enter();
    large.launch("reverse", 1);
    assert_eq!(large.read(), reversed());
}

#[test]
fn what_one_card_made_is_refused_in_the_context_of_another() {
    let Some([first, second]) = RawDriver::pair() else { return };
    first.enter();
    let event = made!(cuEventCreate(0));
    assert_eq!([cu!(cuEventRecord(event, first.stream)), first.wait()], [CUDA_SUCCESS; 2]);
    first.begin_capture();
    first.launch("reverse", 1);
    let mut graph = null_mut();
    assert_eq!(cu!(cuStreamEndCapture(first.stream, &mut graph)), CUDA_SUCCESS);
    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));

    second.enter();
    let handles = [
        first.wait(),
        cu!(cuEventRecord(event, second.stream)),
        cu!(cuEventElapsedTime(&mut 0.0, event, event)),
        cu!(cuModuleGetFunction(&mut null_mut(), first.module, c"reverse".as_ptr())),
        cu!(cuGraphLaunch(executable, second.stream)),
    ];
    assert_eq!(handles, [CUDA_ERROR_INVALID_HANDLE; 5]);
    let addresses = [
        cu!(cuMemcpyDtoHAsync_v2(second.pinned, first.buffer, 4, second.stream)),
        cu!(cuMemcpyDtoHAsync_v2(first.pinned, second.buffer, 4, second.stream)),
        cu!(cuMemFree_v2(first.buffer)),
    ];
    assert_eq!(addresses, [CUDA_ERROR_INVALID_VALUE; 3]);

    let stray = RawDriver { buffer: first.buffer, ..second };
    stray.launch("store_at", 0);
    assert_eq!(stray.wait(), CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_eq!([&first, &stray].map(|driver| driver.card.counters().violations), [0, 9]);
}

#[test]
fn a_context_lives_until_its_last_release() {
    let Some(driver) = RawDriver::new() else { return };
    let device = made!(cuDeviceGet(0));
    assert_eq!(made!(cuDevicePrimaryCtxRetain(device)), driver.context);
    assert_eq!([cu!(cuDevicePrimaryCtxRelease_v2(device)), driver.wait()], [CUDA_SUCCESS; 2]);
    assert_eq!(cu!(cuDevicePrimaryCtxRelease_v2(device)), CUDA_SUCCESS);
    assert_eq!(driver.wait(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    assert_eq!(cu!(cuCtxSetCurrent(driver.context)), CUDA_ERROR_INVALID_CONTEXT);
    assert_eq!((driver.card.counters().retained, driver.card.counters().bytes), (0, 0));
}
