//! A few small reads, handed to Linux in one call of its asynchronous interface.
//!
//! Waking a thread for each would take the processor from a generated token's work. Containers allow this interface,
//! which they often do not for io_uring.

use std::{io, ops::Range};

use memmap2::MmapMut;
use offload_placement::Disk;

use super::{
    readers::Span,
    source::{Source, room_to_read},
};
use crate::{BackendError, cpu::memory::reserve};

/// `struct iocb` of `linux/aio_abi.h`. Its fields of zero ask for a plain read.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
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
struct Event {
    index: u64,
    request: u64,
    bytes_or_error: i64,
    unused: i64,
}

pub(super) struct Burst {
    context: usize,
    /// The reads that have been started.
    spans: Vec<Span>,
    /// How many of them the kernel has yet to report.
    in_flight: usize,
    /// These have a place for each read.
    requests: Vec<Request>,
    addresses: Vec<usize>,
    events: Vec<Event>,
    has_arrived: Vec<bool>,
    /// The sectors of each read, `stride` apart.
    sectors: MmapMut,
    stride: usize,
}

impl Burst {
    /// For so many `reads` of up to `length` bytes. `None` if the system lacks the interface, or refuses it.
    pub fn new(reads: usize, length: usize) -> Option<Burst> {
        let (stride, mut context) = (room_to_read(length), 0_usize);
        let sectors = reserve(reads * stride).ok()?;
        // SAFETY: the kernel writes one word to `context`.
        unsafe { call(Call::Setup, [reads, (&raw mut context).expose_provenance(), 0, 0]) }.ok()?;
        Some(Burst {
            context,
            spans: Vec::with_capacity(reads),
            in_flight: 0,
            requests: vec![Request::default(); reads],
            addresses: vec![0; reads],
            events: vec![Event::default(); reads],
            has_arrived: vec![false; reads],
            sectors,
            stride,
        })
    }

    /// Whether it is idle, and has room for so many reads.
    pub fn takes(&self, reads: usize) -> bool {
        !self.is_started() && reads <= self.requests.len()
    }

    pub fn is_started(&self) -> bool {
        !self.spans.is_empty()
    }

    fn place(&self, index: usize) -> Range<usize> {
        index * self.stride..(index + 1) * self.stride
    }

    /// Starts reads that it [`takes`](Burst::takes). Any that the kernel turns down are left to [`Burst::finish`].
    pub fn start(&mut self, sources: &[Source], spans: impl Iterator<Item = Span>) {
        assert!(!self.is_started(), "the reads before have not been finished");
        self.spans.extend(spans);
        let sectors = self.sectors.as_mut_ptr().expose_provenance();
        for (index, span) in self.spans.iter().enumerate() {
            assert!(span.sector_bytes() <= self.stride);
            self.requests[index] = Request {
                index: index as u64,
                descriptor: sources[span.source].descriptor(),
                buffer: (sectors + index * self.stride) as u64,
                bytes: span.sector_bytes() as u64,
                offset: (span.bytes.start - span.bytes.start % Disk::SECTOR) as u64,
                ..Request::default()
            };
        }
        let requests = self.requests.as_mut_ptr().expose_provenance();
        for (index, address) in self.addresses[..self.spans.len()].iter_mut().enumerate() {
            *address = requests + index * size_of::<Request>();
        }
        let addresses = self.addresses.as_ptr().expose_provenance();
        // SAFETY: each request has its own part of `sectors`, which is left alone until all have been reported.
        self.in_flight = unsafe { call(Call::Submit, [self.context, self.spans.len(), addresses, 0]) }.unwrap_or(0);
    }

    /// Waits for the reads, and copies each to its place in `memory`. Returns the bytes that the disk was asked for.
    pub fn finish(&mut self, sources: &[Source], memory: &mut [u8]) -> Result<u64, BackendError> {
        self.wait().map_err(|cause| BackendError::Failed(format!("reads from disk could not be awaited: {cause}")))?;
        for (index, span) in self.spans.iter().enumerate() {
            let place = self.place(index);
            let sectors = &mut self.sectors[place];
            let bytes = if self.has_arrived[index] {
                &sectors[span.bytes.start % Disk::SECTOR..][..span.bytes.len()]
            } else {
                // An ordinary read either mends a failure or names its cause.
                sources[span.source].read_through(span.bytes.clone(), sectors)?
            };
            memory[span.to..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(self.spans.drain(..).map(|span| span.sector_bytes() as u64).sum())
    }

    fn wait(&mut self) -> io::Result<()> {
        self.has_arrived.fill(false);
        while self.in_flight > 0 {
            let arguments =
                [self.context, self.in_flight, self.in_flight, self.events.as_mut_ptr().expose_provenance()];
            // SAFETY: `events` has a place for each read.
            let count = match unsafe { call(Call::GetEvents, arguments) } {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                outcome => outcome?,
            };
            for event in &self.events[..count] {
                let bytes = &self.spans[event.index as usize].bytes;
                let needed = bytes.start % Disk::SECTOR + bytes.len();
                self.has_arrived[event.index as usize] = event.bytes_or_error >= needed as i64;
            }
            self.in_flight -= count;
        }
        Ok(())
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        // SAFETY: the context is this one's. The call returns once no read is in flight, and `sectors` is freed after it.
        let _ = unsafe { call(Call::Destroy, [self.context, 0, 0, 0]) };
    }
}

enum Call {
    Setup,
    Submit,
    GetEvents,
    Destroy,
}

/// # Safety
/// The arguments must be those of that `io_` system call. A fifth, which is a timeout, is null.
#[cfg(target_os = "linux")]
unsafe fn call(which: Call, [a, b, c, d]: [usize; 4]) -> io::Result<usize> {
    use nix::libc;
    let number = match which {
        Call::Setup => libc::SYS_io_setup,
        Call::Submit => libc::SYS_io_submit,
        Call::GetEvents => libc::SYS_io_getevents,
        Call::Destroy => libc::SYS_io_destroy,
    };
    // SAFETY: the caller vouches for the arguments.
    let outcome = unsafe { libc::syscall(number, a, b, c, d, 0_usize) };
    usize::try_from(outcome).map_err(|_| io::Error::last_os_error())
}

#[cfg(not(target_os = "linux"))]
unsafe fn call(_: Call, _: [usize; 4]) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}
