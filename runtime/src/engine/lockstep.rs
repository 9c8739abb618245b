//! Runs a generated batch on the host and one queued device, from the calling thread alone.
//!
//! Such a batch crosses tiers twice per layer, and waking a thread takes as long as a GPU's share of a layer.
//! So this thread starts all that the device can already do, runs the host's next segment, and only waits
//! for the device when the host needs something of it.

use std::time::Instant;

use offload_backends::{Backend, BackendError, Job, SegmentStats};
use offload_placement::{DeviceId, Segment};

use super::error::caught;

/// A segment that has run.
pub(super) struct Ended {
    pub segment: usize,
    pub start: Instant,
    pub end: Instant,
    pub stats: SegmentStats,
}

/// Runs every segment of `job`'s batch. `starts` has a place for each. An error names its segment.
pub(super) fn run(
    segments: &[Segment],
    [host, device]: [&mut dyn Backend; 2],
    job: Job<'_>,
    starts: &mut [Instant],
    mut report: impl FnMut(Ended),
) -> Result<(), (usize, BackendError)> {
    let on_host = |segment: &usize| segments[*segment].device == DeviceId::HOST;
    let queued = (0..segments.len()).filter(|segment| !on_host(segment));
    let (mut unstarted, mut unfinished) = (queued.clone().peekable(), queued.peekable());
    let mut idle_since = None;
    // After the host's last segment, the device's are all due.
    for next in (0..segments.len()).filter(on_host).chain([segments.len()]) {
        let is_ready =
            |segment: &usize| segments[*segment].after.iter().all(|before| *before < next || !on_host(before));
        while let Some(segment) = unstarted.next_if(is_ready) {
            starts[segment] = Instant::now();
            let queue = device.queue().expect("only a device with a queue runs in lockstep");
            caught(|| queue.start(Job { segment, ..job })).map_err(|error| (segment, error))?;
        }
        let is_needed = |segment: &usize| {
            segments.get(next).is_none_or(|next| next.after.iter().any(|before| before >= segment && !on_host(before)))
        };
        while let Some(segment) = unfinished.next_if(is_needed) {
            let stats = caught(|| device.run(Job { segment, ..job })).map_err(|error| (segment, error))?;
            let (mut start, mut end) = (starts[segment], Instant::now());
            // It waited in the queue, and may have ended long before anyone looked.
            if let Some(before) = idle_since.filter(|&before| before > start) {
                start = before;
                let duration = device.queue().and_then(|queue| queue.last_duration());
                end = duration.map_or(end, |duration| end.min(start + duration));
            }
            idle_since = Some(end);
            report(Ended { segment, start, end, stats });
        }
        if next < segments.len() {
            let start = Instant::now();
            let stats = caught(|| host.run(Job { segment: next, ..job })).map_err(|error| (next, error))?;
            report(Ended { segment: next, start, end: Instant::now(), stats });
        }
    }
    Ok(())
}
