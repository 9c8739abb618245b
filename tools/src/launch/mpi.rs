//! The cluster's transport over MPI, with non-blocking calls.

use std::{collections::VecDeque, mem::ManuallyDrop, ptr::NonNull};

use anyhow::{Result, anyhow, ensure};
use mpi::{
    Threading,
    environment::{Universe, processor_name},
    request::{Request, StaticScope},
    traits::{Communicator, Destination, Equivalence, Source},
};
use offload::internals::Transport;

/// MPI counts in 32 bits. A message of more than so many bytes goes in pieces, and a shorter piece ends it.
const PIECE_BYTES: usize = 1 << 30;

/// A send or a receive that is under way, with the buffer that MPI is using. One that is dropped leaks both.
struct PendingTransfer {
    request: ManuallyDrop<Request<'static, [u8]>>,
    buffer: NonNull<[u8]>,
}

impl PendingTransfer {
    fn start(bytes: Vec<u8>, begin: impl FnOnce(&'static mut [u8]) -> Request<'static, [u8]>) -> PendingTransfer {
        let mut buffer = NonNull::from(Box::leak(bytes.into_boxed_slice()));
        // SAFETY: the buffer stays leaked, and is not touched, until the request that borrows it has completed.
        PendingTransfer { request: ManuallyDrop::new(begin(unsafe { buffer.as_mut() })), buffer }
    }

    /// The buffer, if MPI has done with it.
    fn test(self) -> Result<Vec<u8>, PendingTransfer> {
        let PendingTransfer { request, buffer } = self;
        match ManuallyDrop::into_inner(request).test() {
            // SAFETY: it came from a box, and the request that borrowed it is gone.
            Ok(_) => Ok(unsafe { Box::from_raw(buffer.as_ptr()) }.into_vec()),
            Err(request) => Err(PendingTransfer { request: ManuallyDrop::new(request), buffer }),
        }
    }
}

/// The pieces that are arriving from one rank.
#[derive(Default)]
struct IncomingMessage {
    pieces: VecDeque<PendingTransfer>,
    so_far: Vec<u8>,
}

/// A [`Transport`] over `MPI_COMM_WORLD`. Dropping it finalizes MPI.
pub struct MpiTransport {
    sends: Vec<PendingTransfer>,
    /// By rank.
    incoming: Vec<IncomingMessage>,
    universe: Universe,
}

// SAFETY: MPI has agreed to calls from any thread, one at a time. Every call that sends or receives takes `&mut self`.
unsafe impl Send for MpiTransport {}

/// Starts MPI among so many `ranks`. Returns the host's name too.
pub fn start(ranks: usize) -> Result<(MpiTransport, String)> {
    let started = mpi::initialize_with_threading(Threading::Serialized);
    let (universe, threading) = started.ok_or_else(|| anyhow!("MPI has been started already"))?;
    ensure!(threading >= Threading::Serialized, "this MPI library takes calls from one thread only");
    let found = universe.world().size() as usize;
    ensure!(found == ranks, "the launcher has started {ranks} processes, but MPI finds {found}; is it another MPI's?");
    let incoming = (0..ranks).map(|_| IncomingMessage::default()).collect();
    Ok((MpiTransport { sends: Vec::new(), incoming, universe }, processor_name()?))
}

impl Transport for MpiTransport {
    fn rank(&self) -> usize {
        self.universe.world().rank() as usize
    }

    fn ranks(&self) -> usize {
        self.incoming.len()
    }

    fn send(&mut self, to: usize, mut message: Vec<u8>) {
        let world = self.universe.world();
        loop {
            let rest = message.split_off(message.len().min(PIECE_BYTES));
            let is_last = message.len() < PIECE_BYTES;
            let begin =
                |piece: &'static mut [u8]| world.process_at_rank(to as i32).immediate_send(StaticScope, &*piece);
            self.sends.push(PendingTransfer::start(message, begin));
            if is_last {
                return;
            }
            message = rest;
        }
    }

    fn poll(&mut self) -> Option<(usize, Vec<u8>)> {
        self.sends = std::mem::take(&mut self.sends).into_iter().filter_map(|send| send.test().err()).collect();
        while let Some((piece, status)) = self.universe.world().any_process().immediate_matched_probe() {
            let buffer = vec![0; status.count(u8::equivalent_datatype()) as usize];
            let transfer =
                PendingTransfer::start(buffer, |buffer| piece.immediate_matched_receive_into(StaticScope, buffer));
            self.incoming[status.source_rank() as usize].pieces.push_back(transfer);
        }
        self.incoming.iter_mut().enumerate().find_map(|(rank, incoming)| Some((rank, incoming.next_message()?)))
    }

    fn is_busy(&self) -> bool {
        !self.sends.is_empty() || self.incoming.iter().any(|incoming| !incoming.pieces.is_empty())
    }
}

impl IncomingMessage {
    fn next_message(&mut self) -> Option<Vec<u8>> {
        loop {
            let piece = match self.pieces.pop_front()?.test() {
                Ok(piece) => piece,
                Err(unfinished) => {
                    self.pieces.push_front(unfinished);
                    return None;
                }
            };
            let is_last = piece.len() < PIECE_BYTES;
            if self.so_far.is_empty() {
                self.so_far = piece
            } else {
                self.so_far.extend(piece)
            }
            if is_last {
                return Some(std::mem::take(&mut self.so_far));
            }
        }
    }
}
