//! Reads one range of a file on the hub, through as many requests as that takes.
//!
//! Every request names both ends, since the hub's storage refuses to send a very large file whole.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ureq::http::Response;
use ureq::{Body, BodyReader};

use super::HubError;
use super::client::{HubClient, header};
use super::retry::Retries;

/// The most that one read takes.
const CHUNK_BYTES: usize = 128 << 10;

/// A file on the hub, shared by the readers of its ranges.
pub(super) struct RemoteFile {
    pub client: Arc<HubClient>,
    pub size: u64,
    name: String,
    address: String,
    /// Where the hub last redirected to. Going there directly does not count against the hub's rate limit.
    storage: Mutex<Option<String>>,
    received_bytes: AtomicU64,
}

impl RemoteFile {
    pub fn new(client: &Arc<HubClient>, commit: &str, name: &str, size: u64) -> Self {
        Self {
            client: Arc::clone(client),
            size,
            name: name.to_owned(),
            address: client.address_of(commit, name),
            storage: Mutex::default(),
            received_bytes: AtomicU64::new(0),
        }
    }

    /// What all of its readers have read so far.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes.load(Relaxed)
    }

    fn storage(&self) -> MutexGuard<'_, Option<String>> {
        self.storage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request(&self, range: &Range<u64>) -> Result<Response<Body>, HubError> {
        let known = self.storage().clone();
        match known.map(|storage| self.client.get(&storage, Some(range), &self.name)) {
            Some(Ok(answer)) => return Ok(answer.response),
            Some(Err(busy @ HubError::Busy { .. })) => return Err(busy),
            // A signed address expires, and may hold for only one range.
            Some(Err(_)) | None => {}
        }
        let answer = self.client.get(&self.address, Some(range), &self.name)?;
        *self.storage() = answer.elsewhere;
        Ok(answer.response)
    }
}

/// Reads one byte range of a [`RemoteFile`], and reconnects where it broke off.
pub(super) struct RangeReader {
    file: Arc<RemoteFile>,
    /// What is left to read.
    pub range: Range<u64>,
    /// Whether the server sent the whole file when it was asked for a range.
    pub gets_whole_file: bool,
    body: Option<BodyReader<'static>>,
    buffer: Vec<u8>,
}

impl RangeReader {
    pub fn new(file: &Arc<RemoteFile>, range: Range<u64>) -> Self {
        Self { file: Arc::clone(file), range, gets_whole_file: false, body: None, buffer: vec![0; CHUNK_BYTES] }
    }

    /// The next bytes, or None at the end. A broken connection is reopened, until too many attempts in a row fail.
    pub fn read_with_retries(&mut self) -> Result<Option<Vec<u8>>, HubError> {
        let file = Arc::clone(&self.file);
        let mut retries = Retries::new(&file.client.backoff);
        loop {
            let had_progress = self.body.is_some();
            match self.read() {
                Ok(chunk) => return Ok(chunk),
                Err(_) if had_progress => {}
                Err(error) => retries.wait_after(error).map_err(|error| self.interruption(error))?,
            }
        }
    }

    /// The same, with one attempt.
    pub fn read(&mut self) -> Result<Option<Vec<u8>>, HubError> {
        let left = self.range.end - self.range.start;
        if left == 0 {
            // A connection is used again only once its body is seen to have ended.
            let body = self.body.take();
            if let Some(mut body) = body.filter(|_| !self.gets_whole_file) {
                let _ = body.read(&mut [0]);
            }
            return Ok(None);
        }
        let mut body = self.body.take().map_or_else(|| self.connect(), Ok)?;
        let buffer = &mut self.buffer[..left.min(CHUNK_BYTES as u64) as usize];
        let count = body.read(buffer).map_err(|cause| self.file.client.unreachable(cause))?;
        if count == 0 {
            return Err(self.file.client.unreachable("the server sent no more"));
        }
        self.body = Some(body);
        self.range.start += count as u64;
        self.file.received_bytes.fetch_add(count as u64, Relaxed);
        Ok(Some(buffer[..count].to_vec()))
    }

    fn connect(&mut self) -> Result<BodyReader<'static>, HubError> {
        let (response, start) = (self.file.request(&self.range)?, self.range.start);
        self.gets_whole_file = response.status() != 206;
        let starts_there = |sent: &str| sent.starts_with(&format!("bytes {start}-"));
        if !self.gets_whole_file && !header(&response, "content-range").is_some_and(starts_there) {
            return Err(HubError::bad_answer(&self.file.name, "it is not the range that was asked for"));
        }
        let mut body = response.into_body().into_reader();
        let unwanted = if self.gets_whole_file { start } else { 0 };
        io::copy(&mut body.by_ref().take(unwanted), &mut io::sink())
            .map_err(|cause| self.file.client.unreachable(cause))?;
        Ok(body)
    }

    fn interruption(&self, error: HubError) -> HubError {
        let cause = match error {
            HubError::Unreachable { cause, .. } => cause,
            HubError::Busy { .. } | HubError::Status { status: 429 | 500.., .. } => error.to_string(),
            _ => return error,
        };
        HubError::Interrupted { file: self.file.name.clone(), done: self.range.start, size: self.file.size, cause }
    }
}
