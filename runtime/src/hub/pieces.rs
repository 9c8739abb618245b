//! Downloads a file in ranges, over several connections at once, and hands its bytes over in order.
//!
//! Threads prefetch the later pieces into memory, and each stops at its first failure. What it left is fetched when
//! that piece is next in order, so only one connection at a time retries or gives up.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use super::HubError;
use super::client::CONNECTIONS;
use super::ranges::{RangeReader, RemoteFile};

/// Less is not worth a connection of its own.
const LEAST_PIECE_BYTES: u64 = 1 << 20;
/// This much for each connection may wait in memory.
const MOST_PIECE_BYTES: u64 = 16 << 20;

/// Takes a file's bytes in order.
type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), HubError>;

/// Passes the bytes of `file` from `start` on to `sink`.
pub(super) fn fetch_from(file: &Arc<RemoteFile>, start: u64, sink: Sink<'_>) -> Result<(), HubError> {
    let mut pieces = split_into_pieces(start..file.size);
    let Some(first) = pieces.next() else { return Ok(()) };
    // The first answer shows where the file is stored, and whether it comes in ranges.
    let mut reader = RangeReader::new(file, first);
    sink(&reader.read_with_retries()?.unwrap_or_default())?;
    if reader.gets_whole_file {
        reader.range.end = file.size;
        return drain(reader, sink);
    }
    let mut prefetches = pieces.map(|range| Prefetch::start(file, range));
    let mut ahead = VecDeque::from_iter(prefetches.by_ref().take(CONNECTIONS - 1));
    drain(reader, sink)?;
    loop {
        ahead.extend(prefetches.next());
        let Some(Prefetch { mut range, chunks }) = ahead.pop_front() else { return Ok(()) };
        for chunk in chunks {
            sink(&chunk)?;
            range.start += chunk.len() as u64;
        }
        drain(RangeReader::new(file, range), sink)?;
    }
}

/// Equal pieces, so many that every connection is busy until the end.
fn split_into_pieces(whole: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let share = whole.end.saturating_sub(whole.start).div_ceil(CONNECTIONS as u64);
    let rounds = share.div_ceil(MOST_PIECE_BYTES).max(1);
    let bytes = share.div_ceil(rounds).max(LEAST_PIECE_BYTES);
    let end = whole.end;
    whole.step_by(bytes as usize).map(move |start| start..end.min(start.saturating_add(bytes)))
}

fn drain(mut reader: RangeReader, sink: Sink<'_>) -> Result<(), HubError> {
    while let Some(chunk) = reader.read_with_retries()? {
        sink(&chunk)?;
    }
    Ok(())
}

/// A piece that a thread downloads ahead of time.
struct Prefetch {
    range: Range<u64>,
    chunks: Receiver<Vec<u8>>,
}

impl Prefetch {
    /// The thread is not joined, so that an error need not wait for a silent server. It ends at its next chunk.
    fn start(file: &Arc<RemoteFile>, range: Range<u64>) -> Prefetch {
        let (sender, chunks) = mpsc::channel();
        let (reader, client) = (RangeReader::new(file, range.clone()), Arc::clone(&file.client));
        let fetch = move || {
            if let Err(error) = forward(reader, &sender) {
                client.backoff.wait_as_asked(&error);
            }
        };
        // Without a thread, all of the piece is left for its turn.
        let _ = thread::Builder::new().name("offload-download".into()).spawn(fetch);
        Prefetch { range, chunks }
    }
}

fn forward(mut reader: RangeReader, sender: &Sender<Vec<u8>>) -> Result<(), HubError> {
    while let Some(chunk) = reader.read()? {
        if sender.send(chunk).is_err() {
            break;
        }
    }
    Ok(())
}
