//! Retries of failed requests: backoff, `Retry-After` and `RateLimit`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::Body;
use ureq::http::Response;

use super::HubError;
use super::client::header;

/// The waits in seconds after each failure in a row, where the server names none. They are `huggingface_hub`'s.
const PAUSES: [u64; 5] = [1, 2, 4, 8, 8];
/// The hub counts requests over five minutes. A server that asks for much more than that is not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(900);

/// [`std::thread::sleep`], or a test's stand-in for it.
pub(super) type SleepFn = Arc<dyn Fn(Duration) + Send + Sync>;

/// How long a server that turns a request away for now asks its client to wait.
pub(super) fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let status = response.status().as_u16();
    let until_reset = header(response, "ratelimit").filter(|_| status == 429).and_then(seconds_until_reset);
    let seconds = until_reset.or_else(|| seconds_until(header(response, "retry-after")?));
    // The server has rounded its figure down.
    seconds.filter(|_| is_transient(status)).map(|seconds| Duration::from_secs(seconds.saturating_add(1)))
}

/// Each limit reads `"api";r=0;t=55`: no request is left for 55 seconds.
fn seconds_until_reset(limits: &str) -> Option<u64> {
    let reset = |limit: &str| {
        let number = |name| limit.split(';').find_map(|part| part.trim().strip_prefix(name)?.parse::<u64>().ok());
        number("t=").filter(|_| number("r=") == Some(0))
    };
    limits.split(',').filter_map(reset).max()
}

/// `Retry-After` is a number of seconds, or a date.
fn seconds_until(moment: &str) -> Option<u64> {
    moment.parse().ok().or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(moment).ok()?;
        Some(date.duration_since(Timestamp::now()).as_secs().try_into().unwrap_or(0))
    })
}

fn is_transient(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}

/// Sleeps between attempts. A client's threads share it, so that the user is told of each wait only once.
pub(super) struct Backoff {
    sleep: SleepFn,
    /// The end of the last wait that the user was told of.
    told_until: Mutex<Instant>,
}

impl Backoff {
    pub fn new(sleep: SleepFn) -> Self {
        Self { sleep, told_until: Mutex::new(Instant::now()) }
    }

    /// Waits for as long as the server asked in `error`, if it did and that is within reason. Returns whether it did.
    pub fn wait_as_asked(&self, error: &HubError) -> bool {
        let &HubError::Busy { wait, .. } = error else { return false };
        if wait > LONGEST_WAIT {
            return false;
        }
        let mut told_until = self.told_until.lock().unwrap_or_else(PoisonError::into_inner);
        if *told_until <= Instant::now() {
            *told_until = Instant::now() + wait;
            log::warn!("{error}");
        }
        drop(told_until);
        (self.sleep)(wait);
        true
    }
}

/// The attempts that are left for one request.
pub(super) struct Retries<'a> {
    backoff: &'a Backoff,
    pauses: std::slice::Iter<'static, u64>,
}

impl<'a> Retries<'a> {
    pub fn new(backoff: &'a Backoff) -> Self {
        Self { backoff, pauses: PAUSES.iter() }
    }

    /// Waits until another attempt is due, or gives `error` back if none is.
    pub fn wait_after(&mut self, error: HubError) -> Result<(), HubError> {
        let Some(&pause) = self.pauses.next() else { return Err(error) };
        match error {
            HubError::Busy { .. } => self.backoff.wait_as_asked(&error).then_some(()).ok_or(error),
            HubError::Status { status, .. } if !is_transient(status) => Err(error),
            HubError::Status { .. } | HubError::Unreachable { .. } => {
                (self.backoff.sleep)(Duration::from_secs(pause));
                Ok(())
            }
            _ => Err(error),
        }
    }
}
