//! Moves one file from the hub into a blob: resumed where it broke off, checked, then renamed.

use std::fs;
use std::io::{Read, Seek};
use std::thread;
use std::time::Duration;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::HubError;
use super::listing::Entry;
use super::source::Source;
use crate::Draft;

const CHUNK_BYTES: usize = 1 << 20;
/// The waits before attempts that follow one which got no further.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

/// The caller holds the blob's lock. `report` is told how many bytes are on disk.
pub(super) fn fetch_blob(source: &Source, name: &str, report: &mut dyn FnMut(u64)) -> Result<(), HubError> {
    let entry = &source.listing.files[name];
    let blob = source.repository.blob(entry);
    let mut partial = Partial::open(Draft::resume(&blob)?, entry)?;
    // What an earlier attempt left may be damaged, as after a power cut. That earns a second try, from the start.
    for _ in 0..=usize::from(partial.len > 0) {
        partial.complete(source, name, report)?;
        if partial.checksum.in_hexadecimal().eq_ignore_ascii_case(entry.checksum()) && partial.len == entry.size {
            return Ok(partial.draft.finish()?);
        }
        partial.clear()?;
    }
    fs::remove_file(Draft::path_for(&blob)).map_err(HubError::at(&blob))?;
    Err(HubError::Corrupt(name.to_owned()))
}

/// A blob in the making, with the checksum of what it has so far.
struct Partial<'a> {
    entry: &'a Entry,
    draft: Draft,
    len: u64,
    checksum: Checksum,
    buffer: Vec<u8>,
}

impl<'a> Partial<'a> {
    fn open(draft: Draft, entry: &'a Entry) -> Result<Self, HubError> {
        let mut partial = Self { entry, draft, len: 0, checksum: Checksum::new(entry), buffer: vec![0; CHUNK_BYTES] };
        loop {
            match partial.draft.with_file(|file| file.read(&mut partial.buffer))? {
                0 => return Ok(partial),
                count => partial.count(count),
            }
        }
    }

    fn count(&mut self, bytes: usize) {
        self.checksum.update(&self.buffer[..bytes]);
        self.len += bytes as u64;
    }

    fn clear(&mut self) -> Result<(), HubError> {
        (self.len, self.checksum) = (0, Checksum::new(self.entry));
        Ok(self.draft.with_file(|file| file.set_len(0).and_then(|()| file.rewind()))?)
    }

    /// Fetches the rest, for as long as attempts get further.
    fn complete(&mut self, source: &Source, name: &str, report: &mut dyn FnMut(u64)) -> Result<(), HubError> {
        let (size, mut furthest, mut pauses) = (self.entry.size, self.len, PAUSES.iter());
        while self.len < size {
            let cause = match source.client.open(&source.listing.commit, name, self.len) {
                Ok((body, start)) => self.receive(body.into_reader(), start, report)?,
                Err(HubError::Unreachable { cause, .. }) => cause,
                Err(error @ HubError::Status { status: 429 | 500.., .. }) => error.to_string(),
                Err(error) => return Err(error),
            };
            if self.len > furthest {
                (furthest, pauses) = (self.len, PAUSES.iter());
            } else if let Some(&pause) = pauses.next() {
                thread::sleep(pause);
            } else {
                return Err(HubError::Interrupted { file: name.to_owned(), done: self.len, size, cause });
            }
        }
        Ok(())
    }

    /// Appends `body`, which begins at `start` in the file, and returns why it ended. Only the disk's errors are `Err`.
    fn receive(&mut self, body: impl Read, start: u64, report: &mut dyn FnMut(u64)) -> Result<String, HubError> {
        if start != self.len {
            self.clear()?;
        }
        let mut body = body.take(self.entry.size - self.len);
        loop {
            let count = match body.read(&mut self.buffer) {
                Ok(0) => return Ok("the server sent no more".to_owned()),
                Ok(count) => count,
                Err(error) => return Ok(error.to_string()),
            };
            self.draft.write(&self.buffer[..count])?;
            self.count(count);
            report(self.len);
        }
    }
}

/// Large files are named by their SHA-256, and the others as Git names its objects.
enum Checksum {
    Large(Sha256),
    Git(Sha1),
}

impl Checksum {
    fn new(entry: &Entry) -> Checksum {
        match entry.lfs_sha256 {
            Some(_) => Checksum::Large(Sha256::new()),
            None => Checksum::Git(Sha1::new_with_prefix(format!("blob {}\0", entry.size))),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Checksum::Large(sum) => sum.update(bytes),
            Checksum::Git(sum) => sum.update(bytes),
        }
    }

    fn in_hexadecimal(&self) -> String {
        let bytes = match self {
            Checksum::Large(sum) => sum.clone().finalize().to_vec(),
            Checksum::Git(sum) => sum.clone().finalize().to_vec(),
        };
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
