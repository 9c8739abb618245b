//! Measures the rate of uploads, from the time in which they kept the bus busy.

use std::{
    mem::take,
    ops::Range,
    time::{Duration, Instant},
};

/// Adds up the bytes of uploads, and the time in which at least one was under way.
pub(super) struct BusClock {
    /// The time in which any of the counted copies was under way.
    busy: Duration,
    bytes: u64,
    last_end: Instant,
    /// Copies that began earlier are not counted.
    since: Instant,
}

impl BusClock {
    pub fn new(now: Instant) -> BusClock {
        BusClock { busy: Duration::ZERO, bytes: 0, last_end: now, since: now }
    }

    /// Leaves out the copies that are under way, since they have waited for something other than the bus.
    pub fn discard_unfinished(&mut self, now: Instant) {
        self.since = now;
    }

    /// Counts a copy that has ended, after all those that ended before it.
    pub fn count(&mut self, span: Range<Instant>, bytes: u64) {
        if span.start >= self.since {
            self.busy += span.end.saturating_duration_since(span.start.max(self.last_end));
            self.last_end = self.last_end.max(span.end);
            self.bytes += bytes;
        }
    }

    /// The time and the bytes since the last reading, once there are enough of those.
    pub fn read(&mut self, least_bytes: u64) -> Option<(Duration, u64)> {
        (self.bytes >= least_bytes).then(|| (take(&mut self.busy), take(&mut self.bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_pauses_nor_overlaps_nor_copies_that_waited_behind_other_work_count() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut clock = BusClock::new(start);
        clock.count(at(1)..at(3), 10);
        clock.count(at(2)..at(4), 10);
        assert_eq!(clock.read(30), None);
        clock.discard_unfinished(at(50));
        clock.count(at(4)..at(51), 10);
        clock.count(at(51)..at(52), 10);
        assert_eq!([clock.read(30), clock.read(1)], [Some((Duration::from_secs(4), 30)), None]);
    }
}
