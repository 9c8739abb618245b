//! A short benchmark of a GPU, whose results the planner uses.

use std::time::Instant;

use offload_kernels::{Phase, gpu::Matrix};
use offload_placement::Link;

use super::{
    GpuCommand, GpuDevice,
    self_check::{FORMAT, product_kernels},
};
use crate::BackendError;

/// A GPU's memory bandwidth, arithmetic rate and link speed, as our kernels reach them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speeds {
    /// Reading weights in a decode product.
    pub read_bytes_per_s: f64,
    /// Multiplications and additions in a prefill product.
    pub ops_per_s: f64,
    /// The bus to the host.
    pub link: Link,
    /// The largest buffer that its API can allocate and bind.
    pub max_buffer_bytes: u64,
}

impl Speeds {
    /// An old integrated GPU, which is assumed until a device has been timed.
    pub const SLOW_GPU: Speeds = Speeds {
        read_bytes_per_s: 1e10,
        ops_per_s: 2.5e11,
        link: Link { bytes_per_s: 1e9, latency_s: 1e-4 },
        max_buffer_bytes: u64::MAX,
    };

    /// The time that each Q4_K weight takes for a prompt of 512 tokens and an answer of 128.
    pub fn request_seconds(&self) -> f64 {
        let weight_bytes = FORMAT.block_bytes() as f64 / FORMAT.block_weights() as f64;
        512.0 * 2.0 / self.ops_per_s + 128.0 * weight_bytes / self.read_bytes_per_s
    }
}

/// Times a few large operations, which takes some tens of milliseconds.
pub fn measure(device: &mut dyn GpuDevice) -> Result<Speeds, BackendError> {
    // The weights outgrow a card's caches. What they hold does not matter.
    let (outputs, columns, rows, link_bytes) = (48 << 10, 4096, 256, 8 << 20);
    let data = device.allocate(outputs * FORMAT.row_bytes(columns))?;
    let [input, quantized, out] =
        [device.allocate(link_bytes)?, device.allocate(link_bytes)?, device.allocate(link_bytes)?];
    let (from, to) = (device.allocate_inbound(link_bytes)?, device.allocate_outbound(4)?);

    let word = input.part(0, 4);
    let round_trip =
        [GpuCommand::Receive { from, offset: 0, to: word }, GpuCommand::Send { from: word, to, offset: 0 }];
    let latency_s = best_seconds(device, &round_trip)?;
    let mut beyond_latency =
        |commands: &[GpuCommand]| best_seconds(device, commands).map(|all| (all - latency_s).max(all / 2.0));
    let product = |phase, rows, outputs| {
        let matrix = Matrix { data, format: FORMAT, rows: outputs, columns, scale_tile: None, is_scattered: false };
        product_kernels(phase, rows, matrix, [input, quantized, out]).map(GpuCommand::Run)
    };
    let decode_s = beyond_latency(&product(Phase::Decode, 1, outputs))?;
    let prefill_outputs = 2 * columns;
    let prefill_s = beyond_latency(&product(Phase::Prefill, rows, prefill_outputs))?;
    let copy_s = beyond_latency(&[GpuCommand::Receive { from, offset: 0, to: input }])?;

    device.clear()?;
    Ok(Speeds {
        read_bytes_per_s: data.bytes as f64 / decode_s,
        ops_per_s: 2.0 * (rows * prefill_outputs * columns) as f64 / prefill_s,
        link: Link { bytes_per_s: link_bytes as f64 / copy_s, latency_s },
        max_buffer_bytes: device.max_buffer_bytes() as u64,
    })
}

/// The best of three runs, since the first finds the card's clocks low.
fn best_seconds(device: &mut dyn GpuDevice, commands: &[GpuCommand]) -> Result<f64, BackendError> {
    let recording = device.record(commands)?;
    let mut best = f64::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        let submission = device.replay(recording)?;
        device.wait(submission)?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}
