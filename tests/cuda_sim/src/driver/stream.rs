//! Streams, events and the rules of stream capture.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::CUstreamCaptureMode;

use super::memory::MemoryKind;
use super::module::KernelLaunch;
use super::{Handles, Result, require, violation};

/// One item in the queue of a stream, or in a CUDA graph.
#[derive(Clone)]
pub enum StreamWork {
    Kernel(KernelLaunch),
    Copy { to: (MemoryKind, usize), from: (MemoryKind, usize), bytes: usize },
    Mark(Timestamp),
    Graph(Graph),
}

/// When a stream reached a point.
pub type Timestamp = Arc<OnceLock<Instant>>;
pub type Graph = Arc<[StreamWork]>;

/// A CUDA stream, whose work runs only when something waits for it.
#[derive(Default)]
pub struct Stream {
    /// What has been asked for and has not run.
    pub queue: VecDeque<StreamWork>,
    capture: Option<Capture>,
}

/// A stream capture under way, which collects work for a CUDA graph.
struct Capture {
    thread: ThreadId,
    mode: CUstreamCaptureMode,
    work: Vec<StreamWork>,
    invalidated: bool,
}

impl Stream {
    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    pub fn push(&mut self, work: StreamWork) -> Result {
        match &mut self.capture {
            Some(Capture { invalidated: true, .. }) => return Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED.into()),
            Some(capture) => capture.work.push(work),
            None => self.queue.push_back(work),
        }
        Ok(())
    }

    pub fn begin_capture(&mut self, mode: CUstreamCaptureMode) -> Result {
        require(!self.is_capturing(), CUDA_ERROR_ILLEGAL_STATE, "the stream is being captured already")?;
        self.capture = Some(Capture { thread: thread::current().id(), mode, work: Vec::new(), invalidated: false });
        Ok(())
    }

    pub fn end_capture(&mut self) -> Result<Graph> {
        let capture = self.capture.take().ok_or_else(|| violation(CUDA_ERROR_ILLEGAL_STATE, "no capture has begun"))?;
        let may_end = capture.thread == thread::current().id()
            || capture.mode == CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        require(may_end, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "a capture ends on the thread that began it")?;
        if capture.invalidated { Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED.into()) } else { Ok(capture.work.into()) }
    }

    /// For a call that makes no sense on a stream that is being captured. It spoils the capture.
    pub fn forbid_capture(&mut self) -> Result {
        let Some(capture) = &mut self.capture else { return Ok(()) };
        capture.invalidated = true;
        Err(violation(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this call is not allowed during a capture"))
    }
}

impl Handles<Stream> {
    /// For a call that the documentation counts as potentially unsafe: one that allocates, frees or waits.
    pub fn forbid_captures(&mut self) -> Result {
        let forbids = |capture: &Capture| match capture.mode {
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL => true,
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL => capture.thread == thread::current().id(),
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED => false,
        };
        self.0
            .values_mut()
            .filter(|stream| stream.capture.as_ref().is_some_and(forbids))
            .try_for_each(Stream::forbid_capture)
    }
}

/// A CUDA event.
pub struct Event {
    pub timed: bool,
    pub latest: Option<EventRecord>,
}

/// What an event stands for since it was last recorded.
#[derive(Clone)]
pub struct EventRecord {
    pub stream: usize,
    pub mark: Timestamp,
    pub captured: bool,
    pub queried: bool,
}

impl Event {
    /// Its record, for the host to wait for or ask about.
    pub fn record(&mut self) -> Result<Option<&mut EventRecord>> {
        let captured = self.latest.as_ref().is_some_and(|record| record.captured);
        require(!captured, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture")?;
        Ok(self.latest.as_mut())
    }
}
