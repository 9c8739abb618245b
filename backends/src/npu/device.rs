//! Opens the NPU, checks its results against the CPU's, and runs work on its cores' threads.

use std::{
    array,
    path::Path,
    sync::{Arc, Mutex},
};

use offload_kernels::cpu::{Isa, agrees_with_plain};
use offload_placement::{NpuBits, NpuShape};

use super::{
    DynamicW4Linear, NpuError, W4LinearConfig, W4RunTimings,
    core::Core,
    matrix::{NpuMatrix, StoredRows},
    memory::{Allocator, BufferRange, MatrixPool, NpuBuffer},
    process,
    rknn::RknnLibrary,
    worker::{NpuThread, lock},
};

/// For each core, whether it takes part.
pub(super) type CoreMask = [bool; NpuShape::CORES];

/// The versions of Rockchip's library and of the kernel's driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versions {
    /// That of `librknnrt.so`.
    pub library: String,
    /// That of the rknpu driver.
    pub driver: String,
}

/// The threads and the memory that all clones of an [`Npu`] share.
struct NpuState {
    workers: [NpuThread; NpuShape::CORES],
    /// Each is used only on its worker.
    cores: [Mutex<Core>; NpuShape::CORES],
    pools: [Mutex<MatrixPool>; NpuShape::DOMAINS],
    allocator: Arc<Allocator>,
    versions: Option<Versions>,
    /// Quantizes the rows that come as floats.
    isa: Isa,
}

impl NpuState {
    /// Frees the cores' contexts and buffers.
    fn forget_shapes(&self) {
        for (worker, core) in self.workers.iter().zip(&self.cores) {
            worker.run(|| lock(core).clear());
        }
    }
}

impl Drop for NpuState {
    fn drop(&mut self) {
        self.forget_shapes();
    }
}

/// The RK3588's NPU, with a thread for each of its cores. Clones share it.
///
/// Contexts belong to it and not to a matrix: all matrices of one shape and domain run in the same ones.
#[derive(Clone)]
pub struct Npu(Arc<NpuState>);

impl Npu {
    /// The name under which the system finds the vendor's library.
    pub const LIBRARY: &str = "librknnrt.so";

    /// Loads the vendor's library, and checks products of each width on every core against the CPU's.
    ///
    /// This raises the process's limit on file descriptors to 65,536, where it may.
    pub fn open(library: impl AsRef<Path>) -> Result<Npu, NpuError> {
        let library = RknnLibrary::open(library.as_ref())?;
        // Even asking for the versions makes a context.
        if !library.is_simulated {
            process::claim_hardware()?;
        }
        let allocator = Arc::new(Allocator::new(library)?);
        crate::raise_descriptor_limit();
        let isa =
            Isa::available().into_iter().find(|&isa| agrees_with_plain(isa)).expect("plain Rust agrees with itself");
        let npu = Npu(Arc::new(NpuState {
            versions: allocator.versions()?,
            workers: [NpuThread::new("0")?, NpuThread::new("1")?, NpuThread::new("2")?],
            cores: array::from_fn(|index| Mutex::new(Core::new(index, Arc::clone(&allocator)))),
            pools: Default::default(),
            isa,
            allocator,
        }));
        if let Some(versions) = npu.versions() {
            Npu::check_driver(&versions.driver)?;
        }
        for bits in [NpuBits::Four, NpuBits::Eight] {
            // This goes to another domain, and comes back to the same contexts with another number of rows.
            for (domain, rows) in [(0, 1), (1, 1), (0, 3)] {
                npu.check(bits, domain, rows)?;
            }
        }
        npu.0.forget_shapes();
        Ok(npu)
    }

    /// Refuses a version of the kernel's driver that is known to be too old.
    pub fn check_driver(version: &str) -> Result<(), NpuError> {
        let numbers = version.split(|letter: char| !letter.is_ascii_digit()).filter_map(|number| number.parse().ok());
        match numbers.collect::<Vec<u32>>()[..] {
            [major, minor, patch, ..] if [major, minor, patch] < [0, 9, 8] => Err(NpuError::OldDriver(version.into())),
            _ => Ok(()),
        }
    }

    /// The versions, if the library tells them.
    pub fn versions(&self) -> Option<&Versions> {
        self.0.versions.as_ref()
    }

    /// Whether the library says that it is a simulator.
    pub fn is_simulated(&self) -> bool {
        self.0.allocator.library.is_simulated
    }

    /// Compares a matmul with the CPU's. Each core gets several tiles both ways, since wrong layouts agree on one tile.
    fn check(&self, bits: NpuBits, domain: usize, rows: usize) -> Result<(), NpuError> {
        let (k, n) = (256, 384);
        let scrambled =
            |count: usize| (0..count as u32).map(|index| (index.wrapping_pow(2).wrapping_mul(0x9e37_79b9) >> 24) as u8);
        let bytes: Vec<u8> = scrambled(bits.bytes(n * k)).collect();
        let table: Vec<i8> = scrambled(rows * k).map(u8::cast_signed).collect();
        let weight = |index: usize| match bits {
            NpuBits::Four => (bytes[index / 2] << (4 - index % 2 * 4)) as i8 >> 4,
            NpuBits::Eight => bytes[index] as i8,
        };
        let codes = StoredRows::new(bits, k, 2, bytes.chunks(bits.bytes(k)).map(|row| (1.0, row)).collect());
        let linear = DynamicW4Linear::of(NpuMatrix::upload(self, &codes, 2, domain)?, W4LinearConfig::new(k, n));
        let mut out = vec![0.0; rows * n];
        let indices = Vec::from_iter(0..rows as u32);
        linear.run_batch_quantized_rows(&linear, &table, &vec![1.0; rows], &indices, &mut out)?;
        let expected = (0..rows * n).map(|cell| {
            (0..k).map(|index| i32::from(table[cell / n * k + index]) * i32::from(weight(cell % n * k + index))).sum()
        });
        if expected.map(|sum: i32| sum as f32).eq(out) { Ok(()) } else { Err(NpuError::WrongResult) }
    }

    /// Runs `work` on the threads of `cores`, side by side. Returns the first error, or the slowest core's timings.
    pub(super) fn on_threads(
        &self,
        cores: CoreMask,
        work: impl Fn(usize) -> Result<W4RunTimings, NpuError> + Sync,
    ) -> Result<W4RunTimings, NpuError> {
        let workers: [_; NpuShape::CORES] = array::from_fn(|core| cores[core].then_some(&self.0.workers[core]));
        let mut results = NpuThread::run_each(workers, work).into_iter().flatten();
        results.try_fold(W4RunTimings::default(), |slowest, timings| Ok(slowest.slower(timings?)))
    }

    /// Like [`Npu::on_threads`], with each core's state and its place among `cores`.
    pub(super) fn on_cores(
        &self,
        cores: CoreMask,
        work: impl Fn(&mut Core, usize) -> Result<W4RunTimings, NpuError> + Sync,
    ) -> Result<W4RunTimings, NpuError> {
        self.on_threads(cores, |core| work(&mut lock(&self.0.cores[core]), count(&cores[..core])))
    }

    pub(super) fn isa(&self) -> Isa {
        self.0.isa
    }

    pub(super) fn is_on_a_core(&self) -> bool {
        self.0.workers.iter().any(NpuThread::is_current)
    }

    pub(super) fn is(&self, other: &Npu) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// See [`MatrixPool::reserve`].
    pub(super) fn reserve(&self, domain: usize, bytes: usize) -> Result<Arc<NpuBuffer>, NpuError> {
        lock(&self.0.pools[domain]).reserve(&self.0.allocator, domain, bytes)
    }

    pub(super) fn take(&self, domain: usize, bytes: usize) -> Result<BufferRange, NpuError> {
        lock(&self.0.pools[domain]).take(&self.0.allocator, domain, bytes)
    }
}

/// How many cores take part.
pub(super) fn count(cores: &[bool]) -> usize {
    cores.iter().filter(|&&used| used).count()
}
