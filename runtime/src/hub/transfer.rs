//! Downloads one file into a blob of the cache: resumes it, verifies its checksum, and renames it.

use std::fs;
use std::io::{Read, Seek};
use std::sync::Arc;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::listing::ListedFile;
use super::ranges::RemoteFile;
use super::remote::RemoteCommit;
use super::{HubError, pieces};
use crate::Draft;

const READ_BYTES: usize = 1 << 20;

/// The caller holds the blob's lock. `report` is told how many bytes have arrived.
pub(super) fn fetch_blob(remote: &RemoteCommit, name: &str, report: &mut dyn FnMut(u64)) -> Result<(), HubError> {
    let entry = &remote.listing.files[name];
    let blob = remote.repository.blob(entry);
    let mut partial = PartialBlob::open(Draft::resume(&blob)?, entry)?;
    // What an earlier attempt left may be damaged, as after a power cut. That earns a second try, from the start.
    let attempts = if partial.len > 0 { 2 } else { 1 };
    for _ in 0..attempts {
        partial.complete(&remote.remote_file(name), report)?;
        if partial.checksum.in_hexadecimal().eq_ignore_ascii_case(entry.checksum()) && partial.len == entry.size {
            return Ok(partial.draft.finish()?);
        }
        partial.clear()?;
    }
    fs::remove_file(Draft::path_for(&blob)).map_err(HubError::at(&blob))?;
    Err(HubError::Corrupt(name.to_owned()))
}

/// An unfinished download, with the checksum of what it has so far.
struct PartialBlob<'a> {
    entry: &'a ListedFile,
    draft: Draft,
    len: u64,
    checksum: Checksum,
}

impl<'a> PartialBlob<'a> {
    fn open(draft: Draft, entry: &'a ListedFile) -> Result<Self, HubError> {
        let mut partial = Self { entry, draft, len: 0, checksum: Checksum::new(entry) };
        let mut buffer = vec![0; READ_BYTES];
        loop {
            match partial.draft.with_file(|file| file.read(&mut buffer))? {
                0 => return Ok(partial),
                count => partial.count(&buffer[..count]),
            }
        }
    }

    fn count(&mut self, bytes: &[u8]) {
        self.checksum.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn clear(&mut self) -> Result<(), HubError> {
        (self.len, self.checksum) = (0, Checksum::new(self.entry));
        Ok(self.draft.with_file(|file| file.set_len(0).and_then(|()| file.rewind()))?)
    }

    /// Fetches the rest. It is written in order, so the draft's length is always the place to resume from.
    fn complete(&mut self, file: &Arc<RemoteFile>, report: &mut dyn FnMut(u64)) -> Result<(), HubError> {
        let start = self.len;
        pieces::fetch_from(file, start, &mut |bytes| {
            self.draft.write(bytes)?;
            self.count(bytes);
            report(start + file.received_bytes());
            Ok(())
        })
    }
}

/// A running checksum: SHA-256 for an LFS file, and Git's SHA-1 of a blob for any other.
enum Checksum {
    Large(Sha256),
    Git(Sha1),
}

impl Checksum {
    fn new(entry: &ListedFile) -> Checksum {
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
        match self {
            Checksum::Large(sum) => hex::encode(sum.clone().finalize()),
            Checksum::Git(sum) => hex::encode(sum.clone().finalize()),
        }
    }
}
