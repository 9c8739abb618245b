//! Linux's native asynchronous I/O (`io_submit`), which starts a few small reads with one system call.
//!
//! Waking a thread for each would take the processor from a generated token's work. Containers allow this interface,
//! which they often do not for io_uring.

use std::{io, ops::Range};

use memmap2::MmapMut;
use offload_placement::DiskLayout;

use super::{
    direct_file::{DirectFile, buffer_bytes_for},
    readers::FileRange,
};
use crate::{BackendError, cpu::memory::reserve};

/// `struct iocb` of `linux/aio_abi.h`. Its fields of zero ask for a plain read.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Iocb {
    index: u64,
    key_and_flags: [u32; 2],
    opcode_and_priority: [u16; 2],
    descriptor: u32,
    buffer: u64,
    bytes: u64,
    offset: u64,
    unused: [u64; 2],
}

/// `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct IoEvent {
    index: u64,
    request: u64,
    bytes_or_error: i64,
    unused: i64,
}

/// An AIO context, with the buffers for one batch of reads at a time.
pub(super) struct AioBatch {
    context: usize,
    /// The reads that have been started.
    ranges: Vec<FileRange>,
    /// How many of them the kernel has yet to report.
    in_flight: usize,
    /// This and the next three have an element for each read.
    requests: Vec<Iocb>,
    addresses: Vec<usize>,
    events: Vec<IoEvent>,
    has_arrived: Vec<bool>,
    /// The sectors of each read, `stride` apart.
    sectors: MmapMut,
    stride: usize,
}

impl AioBatch {
    /// For so many `reads` of up to `length` bytes. `None` if the system lacks the interface, or refuses it.
    pub fn new(reads: usize, length: usize) -> Option<AioBatch> {
        let (stride, mut context) = (buffer_bytes_for(length), 0_usize);
        let sectors = reserve(reads * stride).ok()?;
        // SAFETY: the kernel writes one word to `context`.
        unsafe { call(AioCall::Setup, [reads, (&raw mut context).expose_provenance(), 0, 0]) }.ok()?;
        Some(AioBatch {
            context,
            ranges: Vec::with_capacity(reads),
            in_flight: 0,
            requests: vec![Iocb::default(); reads],
            addresses: vec![0; reads],
            events: vec![IoEvent::default(); reads],
            has_arrived: vec![false; reads],
            sectors,
            stride,
        })
    }

    /// Whether it is idle, and has room for so many reads.
    pub fn has_room_for(&self, reads: usize) -> bool {
        !self.is_started() && reads <= self.requests.len()
    }

    pub fn is_started(&self) -> bool {
        !self.ranges.is_empty()
    }

    fn buffer_of(&self, index: usize) -> Range<usize> {
        index * self.stride..(index + 1) * self.stride
    }

    /// Starts reads that it has room for. Any that the kernel turns down are left to [`AioBatch::finish`].
    pub fn start(&mut self, files: &[DirectFile], ranges: impl Iterator<Item = FileRange>) {
        assert!(!self.is_started(), "the reads before have not been finished");
        self.ranges.extend(ranges);
        let sectors = self.sectors.as_mut_ptr().expose_provenance();
        for (index, range) in self.ranges.iter().enumerate() {
            assert!(range.sector_bytes() <= self.stride);
            self.requests[index] = Iocb {
                index: index as u64,
                descriptor: files[range.file].descriptor(),
                buffer: (sectors + index * self.stride) as u64,
                bytes: range.sector_bytes() as u64,
                offset: (range.bytes.start - range.bytes.start % DiskLayout::SECTOR) as u64,
                ..Iocb::default()
            };
        }
        let requests = self.requests.as_mut_ptr().expose_provenance();
        for (index, address) in self.addresses[..self.ranges.len()].iter_mut().enumerate() {
            *address = requests + index * size_of::<Iocb>();
        }
        let addresses = self.addresses.as_ptr().expose_provenance();
        // SAFETY: each request has its own part of `sectors`, which is left alone until all have been reported.
        self.in_flight = unsafe { call(AioCall::Submit, [self.context, self.ranges.len(), addresses, 0]) }.unwrap_or(0);
    }

    /// Waits for the reads, and copies each to its place in `memory`. Returns the bytes that the disk was asked for.
    pub fn finish(&mut self, files: &[DirectFile], memory: &mut [u8]) -> Result<u64, BackendError> {
        self.wait().map_err(|cause| BackendError::Failed(format!("reads from disk could not be awaited: {cause}")))?;
        for (index, range) in self.ranges.iter().enumerate() {
            let buffer = self.buffer_of(index);
            let sectors = &mut self.sectors[buffer];
            let bytes = if self.has_arrived[index] {
                &sectors[range.bytes.start % DiskLayout::SECTOR..][..range.bytes.len()]
            } else {
                // An ordinary read either mends a failure or names its cause.
                files[range.file].read_unaligned(range.bytes.clone(), sectors)?
            };
            memory[range.to..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(self.ranges.drain(..).map(|range| range.sector_bytes() as u64).sum())
    }

    fn wait(&mut self) -> io::Result<()> {
        self.has_arrived.fill(false);
        while self.in_flight > 0 {
            let arguments =
                [self.context, self.in_flight, self.in_flight, self.events.as_mut_ptr().expose_provenance()];
            // SAFETY: `events` has a place for each read.
            let count = match unsafe { call(AioCall::GetEvents, arguments) } {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                outcome => outcome?,
            };
            for event in &self.events[..count] {
                let bytes = &self.ranges[event.index as usize].bytes;
                let needed = bytes.start % DiskLayout::SECTOR + bytes.len();
                self.has_arrived[event.index as usize] = event.bytes_or_error >= needed as i64;
            }
            self.in_flight -= count;
        }
        Ok(())
    }
}

impl Drop for AioBatch {
    fn drop(&mut self) {
        // SAFETY: the context is this one's. The call returns once no read is in flight, and `sectors` is freed after it.
        let _ = unsafe { call(AioCall::Destroy, [self.context, 0, 0, 0]) };
    }
}

/// A system call of the interface.
enum AioCall {
    Setup,
    Submit,
    GetEvents,
    Destroy,
}

/// # Safety
/// The arguments must be those of that `io_` system call. A fifth, which is a timeout, is null.
#[cfg(target_os = "linux")]
unsafe fn call(which: AioCall, [a, b, c, d]: [usize; 4]) -> io::Result<usize> {
    use nix::libc;
    let number = match which {
        AioCall::Setup => libc::SYS_io_setup,
        AioCall::Submit => libc::SYS_io_submit,
        AioCall::GetEvents => libc::SYS_io_getevents,
        AioCall::Destroy => libc::SYS_io_destroy,
    };
    // SAFETY: the caller vouches for the arguments.
    let outcome = unsafe { libc::syscall(number, a, b, c, d, 0_usize) };
    usize::try_from(outcome).map_err(|_| io::Error::last_os_error())
}

#[cfg(not(target_os = "linux"))]
unsafe fn call(_: AioCall, _: [usize; 4]) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}
