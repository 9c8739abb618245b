//! Decides how many of the experts that a GPU's cache lacks are copied to it, and how many the CPU runs.

use crate::{Device, DeviceId, GatedFfn, Op, Plan};

/// Streaming must save this share of the time.
const LEAST_GAIN: f64 = 0.05;
/// RAM is taken to serve the cores and the bus together this much faster than the cores alone.
const MEMORY_HEADROOM: f64 = 1.25;

/// Factors that correct the predicted times of experts: each is measured time over predicted time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeCorrections {
    /// Of the host's experts.
    pub host: f64,
    /// Of the copies.
    pub bus: f64,
    /// Of the GPU's experts.
    pub card: f64,
}

impl TimeCorrections {
    /// Before anything has been measured.
    pub const NONE: TimeCorrections = TimeCorrections { host: 1.0, bus: 1.0, card: 1.0 };
}

/// The seconds of work that a GPU and its bus already have, before any expert is streamed.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuBacklog {
    /// Copies. A head start is negative.
    pub bus_s: f64,
    /// Products.
    pub card_s: f64,
}

/// The seconds that one expert takes on the CPU, on the bus and on the GPU.
#[derive(Clone, Copy, Debug)]
pub struct ExpertTimes {
    /// For the host to read it.
    pub read_s: f64,
    /// For the host to multiply it by a row.
    pub host_row_s: f64,
    /// For the bus to carry it.
    pub bus_s: f64,
    /// For the GPU to multiply it by a row.
    pub card_row_s: f64,
    /// What it takes of the host to stage it, which is a read and a write. Nothing if its pages are locked.
    staging_s: f64,
    latency_s: f64,
}

impl ExpertTimes {
    /// An expert that is expected to get so many rows is sent before the routing is known.
    pub const SURE_ROWS: f64 = 3.0;

    /// The host's time for experts with these numbers of rows, while it stages so many others.
    pub fn host_seconds(&self, rows: &[f64], staged: usize) -> f64 {
        rows.len() as f64 * self.read_s + rows.iter().sum::<f64>() * self.host_row_s + staged as f64 * self.staging_s
    }

    /// How many experts the GPU should take while the host runs the rest, so that both end together.
    ///
    /// `missing` counts the rows of each expert that is chosen and not on the GPU, the busiest first.
    pub fn experts_to_stream(&self, missing: &[f64], GpuBacklog { mut bus_s, mut card_s }: GpuBacklog) -> usize {
        let mut host_s = self.host_seconds(missing, 0);
        let memory_s = missing.len() as f64 * self.read_s / MEMORY_HEADROOM;
        let (mut best, mut least) = (0, (1.0 - LEAST_GAIN) * host_s.max(bus_s).max(card_s));
        for (index, rows) in missing.iter().enumerate() {
            host_s += self.staging_s - self.read_s - rows * self.host_row_s;
            bus_s += self.bus_s;
            card_s += rows * self.card_row_s;
            let seconds = host_s.max(memory_s).max(self.latency_s + bus_s.max(card_s));
            if seconds < least {
                (best, least) = (index + 1, seconds);
            }
        }
        best
    }

    /// The share of the missing experts that is streamed, if `choices` spread evenly over a block's `experts`, of which
    /// a share is `cached`. The bus starts `lead_s` before the routing is known.
    pub(crate) fn streamed_share(&self, experts: f64, choices: f64, cached: f64, lead_s: f64) -> f64 {
        let active = (((1.0 - cached) * experts.min(choices)) as usize).max(1);
        let each = vec![(choices / experts).max(1.0); active];
        let backlog = GpuBacklog { bus_s: -lead_s, card_s: cached * choices * self.card_row_s };
        self.experts_to_stream(&each, backlog) as f64 / active as f64
    }
}

impl Plan {
    /// The times of one expert of a block that `gpu` caches.
    pub fn expert_times(&self, gated: GatedFfn, gpu: DeviceId, corrections: TimeCorrections) -> ExpertTimes {
        let (host, link) = (&self.hardware[DeviceId::HOST], self.hardware.link(gpu));
        let tensors = || gated.tensors().map(|tensor| &self.program[tensor]);
        let bytes: f64 = tensors().map(|tensor| tensor.matrix_bytes() as f64).sum();
        let row_seconds = |device: &Device| -> f64 {
            tensors().map(|tensor| 2.0 * tensor.matrix_parameters() as f64 / device.ops_per_s(tensor.format)).sum()
        };
        let read_s = corrections.host * bytes / host.read_bytes_per_s;
        ExpertTimes {
            read_s,
            host_row_s: corrections.host * row_seconds(host),
            bus_s: corrections.bus * bytes / link.bytes_per_s,
            card_row_s: corrections.card * row_seconds(&self.hardware[gpu]),
            staging_s: if self.locks_experts(gpu) { 0.0 } else { 2.0 * read_s },
            latency_s: link.latency_s,
        }
    }

    /// Whether a prompt's batch of `rows` would stream any experts of the first block that `gpu` caches.
    pub fn streams(&self, gpu: DeviceId, rows: usize, corrections: TimeCorrections) -> bool {
        let cache = self.expert_cache(gpu);
        let first = self.nodes_on(gpu).find_map(|(id, node)| match node.op {
            Op::Experts(gated) => Some((id, gated, cache.slots_of(gated)?)),
            _ => None,
        });
        let Some((id, gated, slots)) = first.filter(|_| cache.ring_slots > 0) else { return false };
        let (experts, times) = (self.program[gated.gate].matrices as f64, self.expert_times(gated, gpu, corrections));
        let choices = rows as f64 * self.program.experts_multiplied(id);
        times.streamed_share(experts, choices, slots as f64 / experts, 0.0) > 0.0
    }

    /// The share of a generated token's misses that should cross the bus while the host computes the rest.
    /// Staging an expert takes the host longer than multiplying it, so only locked ones do.
    pub fn fetched_share(&self, gated: GatedFfn, gpu: DeviceId) -> f64 {
        if !self.locks_experts(gpu) {
            return 0.0;
        }
        let (times, host) = (self.expert_times(gated, gpu, TimeCorrections::NONE), &self.hardware[DeviceId::HOST]);
        let measured = gated.tensors().map(|tensor| &self.program[tensor]).filter_map(|tensor| {
            Some(tensor.matrix_parameters() as f64 * host.rates.formats.get(&tensor.format)?.decode_s)
        });
        let host_s = times.read_s.max(times.host_row_s).max(measured.sum());
        let card_s = times.latency_s + times.bus_s + times.card_row_s;
        (host_s / (host_s + card_s)).min(1.0 - times.read_s / MEMORY_HEADROOM / host_s)
    }
}
