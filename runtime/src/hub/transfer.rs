//! Moves one file from the hub into a blob: resumed where it broke off, checked, then renamed.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::HubError;
use super::cache::Repository;
use super::client::Client;
use super::listing::Entry;

const CHUNK_BYTES: usize = 1 << 20;
/// The waits before attempts that follow one which got no further.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

/// The caller holds the blob's lock. `report` is told how many bytes are on disk.
pub(super) fn fetch_blob(
    client: &Client,
    repository: &Repository,
    commit: &str,
    name: &str,
    entry: &Entry,
    report: &mut dyn FnMut(u64),
) -> Result<(), HubError> {
    let mut partial = Partial::open(repository.partial_blob(entry), entry)?;
    let mut furthest = partial.len;
    let mut pauses = PAUSES.iter();
    while partial.len < entry.size {
        let cause = match client.open(commit, name, partial.len) {
            Ok((body, start)) => partial.receive(body.into_reader(), start, report)?,
            Err(HubError::Unreachable { cause, .. }) => cause,
            Err(error @ HubError::Status { status: 429 | 500.., .. }) => error.to_string(),
            Err(error) => return Err(error),
        };
        if partial.len > furthest {
            (furthest, pauses) = (partial.len, PAUSES.iter());
        } else if let Some(&pause) = pauses.next() {
            thread::sleep(pause);
        } else {
            return Err(HubError::Interrupted { file: name.to_owned(), done: partial.len, size: entry.size, cause });
        }
    }

    let Partial { path, file, checksum, .. } = partial;
    file.sync_all().map_err(HubError::at(&path))?;
    drop(file);
    let checksum: String = checksum.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if !checksum.eq_ignore_ascii_case(entry.checksum()) {
        fs::remove_file(&path).map_err(HubError::at(&path))?;
        return Err(HubError::Corrupt(name.to_owned()));
    }
    fs::rename(&path, repository.blob(entry)).map_err(HubError::at(&path))
}

/// A blob in the making, with the checksum of what it has so far.
struct Partial<'a> {
    entry: &'a Entry,
    path: PathBuf,
    file: File,
    len: u64,
    checksum: Context,
    buffer: Vec<u8>,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, entry: &'a Entry) -> Result<Self, HubError> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(HubError::at(&path))?;
        let mut partial =
            Self { entry, path, file, len: 0, checksum: new_checksum(entry), buffer: vec![0; CHUNK_BYTES] };
        loop {
            match partial.file.read(&mut partial.buffer).map_err(HubError::at(&partial.path))? {
                0 => return Ok(partial),
                count => partial.count(count),
            }
        }
    }

    fn count(&mut self, bytes: usize) {
        self.checksum.update(&self.buffer[..bytes]);
        self.len += bytes as u64;
    }

    /// Appends `body`, which begins at `start` in the file, and returns why it ended. Only the disk's errors are `Err`.
    fn receive(&mut self, body: impl Read, start: u64, report: &mut dyn FnMut(u64)) -> Result<String, HubError> {
        if start != self.len {
            self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(HubError::at(&self.path))?;
            (self.len, self.checksum) = (0, new_checksum(self.entry));
        }
        let mut body = body.take(self.entry.size - self.len);
        loop {
            let count = match body.read(&mut self.buffer) {
                Ok(0) => return Ok("the server sent no more".to_owned()),
                Ok(count) => count,
                Err(error) => return Ok(error.to_string()),
            };
            self.file.write_all(&self.buffer[..count]).map_err(HubError::at(&self.path))?;
            self.count(count);
            report(self.len);
        }
    }
}

/// Large files are named by their SHA-256, and the others as Git names its objects.
fn new_checksum(entry: &Entry) -> Context {
    if entry.lfs_sha256.is_some() {
        return Context::new(&SHA256);
    }
    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    checksum.update(format!("blob {}\0", entry.size).as_bytes());
    checksum
}
