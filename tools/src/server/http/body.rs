//! Receives request bodies, within limits on the size and time of each and on the memory of all.

use std::{sync::Arc, time::Duration};

use axum::{body::Body, http::StatusCode};
use bytesize::{ByteSize, MIB};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_stream::StreamExt;

use crate::server::Failure;

/// The limits on request bodies, and the memory that those in transit share.
pub struct BodyReceiver {
    most_bytes: ByteSize,
    timeout: Duration,
    /// A permit for each whole MiB that has arrived. So a client that stalls holds only as much as it has sent, and
    /// nobody can keep out a small request.
    mebibytes: Arc<Semaphore>,
}

impl BodyReceiver {
    /// With room for `count` of the largest size to arrive at once.
    pub fn new(most_bytes: ByteSize, count: usize, timeout: Duration) -> Self {
        let each = usize::try_from(most_bytes.0 / MIB).unwrap_or(usize::MAX);
        let mebibytes = Semaphore::new(each.saturating_mul(count).min(Semaphore::MAX_PERMITS));
        BodyReceiver { most_bytes, timeout, mebibytes: Arc::new(mebibytes) }
    }

    pub async fn receive(&self, body: Body) -> Result<Vec<u8>, Failure> {
        tokio::time::timeout(self.timeout, self.collect(body)).await.map_err(|_| {
            let cause = format!("the body did not arrive within {} s; see --client-timeout", self.timeout.as_secs());
            Failure::new(StatusCode::REQUEST_TIMEOUT, cause)
        })?
    }

    async fn collect(&self, body: Body) -> Result<Vec<u8>, Failure> {
        let (mut chunks, mut bytes, mut permits) = (body.into_data_stream(), Vec::new(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| Failure::invalid(format!("the body is incomplete: {error}")))?;
            let size = (bytes.len() + chunk.len()) as u64;
            if size > self.most_bytes.0 {
                let cause = format!("the request is larger than {}; see --max-request", self.most_bytes);
                return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, cause));
            }
            while (permits.len() as u64) < size / MIB {
                permits.push(self.reserve()?);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    fn reserve(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let full = |_| Failure::new(StatusCode::TOO_MANY_REQUESTS, "too many large bodies are arriving; see --queue");
        Arc::clone(&self.mebibytes).try_acquire_owned().map_err(full)
    }
}
