//! The timings of the stages of a matmul on the NPU.

use std::{ops::AddAssign, time::Instant};

/// The time of each stage of one run, or the sums of many. Of cores that work side by side, the slowest one's count.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct W4RunTimings {
    /// Quantizing the input, and packing it into the NPU's layout.
    pub quantize_pack_ms: f64,
    /// Copying it into the NPU's memory, and flushing the CPU's cache.
    pub input_sync_ms: f64,
    /// Binding the buffers, and the NPU's own work.
    pub npu_ms: f64,
    /// Reading the results back, and scaling them.
    pub gather_ms: f64,
    /// All of it, with the waits for threads.
    pub total_ms: f64,
    /// The scale of the first input row. In a sum, that of the last run.
    pub input_scale: f32,
}

impl W4RunTimings {
    pub(super) fn slower(self, other: Self) -> Self {
        if other.total_ms > self.total_ms { other } else { self }
    }
}

impl AddAssign for W4RunTimings {
    fn add_assign(&mut self, other: Self) {
        self.quantize_pack_ms += other.quantize_pack_ms;
        self.input_sync_ms += other.input_sync_ms;
        self.npu_ms += other.npu_ms;
        self.gather_ms += other.gather_ms;
        self.total_ms += other.total_ms;
        if other.npu_ms > 0.0 {
            self.input_scale = other.input_scale;
        }
    }
}

pub(super) fn ms_since(start: Instant) -> f64 {
    1e3 * start.elapsed().as_secs_f64()
}

/// Calls `work`, and adds its time to `ms`.
pub(super) fn timed<T>(ms: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *ms += ms_since(start);
    result
}
