//! Which of a prompt's experts are worth a trip over the bus.

use crate::{Device, DeviceId, Gated, Op, Plan};

/// Streaming must save this share of the time, since the rates behind the decision are rough.
const LEAST_GAIN: f64 = 0.2;

impl Plan {
    /// How many experts of a block `gpu` should stream while the host runs the rest.
    ///
    /// `missing` counts the rows of each expert that is chosen but not cached, the busiest first.
    pub fn experts_to_stream(&self, gated: Gated, gpu: DeviceId, missing: &[f64]) -> usize {
        let (host, card) = (&self.hardware[DeviceId::HOST], &self.hardware[gpu]);
        if self.expert_cache(gpu).wave_slots(&self.program, gated) == 0 {
            return 0;
        }
        let link = self.hardware.link(gpu);
        let tensors: Vec<_> = gated.tensors().map(|tensor| &self.program[tensor]).collect();
        let bytes: f64 = tensors.iter().map(|tensor| tensor.matrix_bytes() as f64).sum();
        let row_seconds = |device: &Device| -> f64 {
            tensors.iter().map(|tensor| 2.0 * tensor.matrix_parameters() as f64 / device.ops_per_s(tensor.format)).sum()
        };
        let (host_row, card_row) = (row_seconds(host), row_seconds(card));

        // The host reads every expert either way. One that it stages it also writes, which takes as long again.
        let alone = missing.len() as f64 * bytes / host.read_bytes_per_s + missing.iter().sum::<f64>() * host_row;
        let (mut on_host, mut on_card) = (alone, link.latency_s);
        let (mut best, mut least) = (0, (1.0 - LEAST_GAIN) * alone);
        for (index, rows) in missing.iter().enumerate() {
            on_host += bytes / host.read_bytes_per_s - rows * host_row;
            on_card += (bytes / link.bytes_per_s).max(rows * card_row);
            if on_host.max(on_card) < least {
                (best, least) = (index + 1, on_host.max(on_card));
            }
        }
        best
    }

    /// The share of a block's missing experts that is streamed for `rows` rows that choose `used` each, evenly.
    pub(crate) fn streamed_share(&self, gated: Gated, gpu: DeviceId, rows: f64, used: f64) -> f64 {
        let experts = self.program[gated.gate].matrices;
        let missing = experts - self.expert_cache(gpu).slots_of(gated).unwrap_or(0);
        let woken = ((rows * used * missing as f64 / experts as f64) as usize).clamp(1, missing);
        let each = vec![(rows * used / experts as f64).max(1.0); woken];
        self.experts_to_stream(gated, gpu, &each) as f64 / woken as f64
    }

    /// Whether a full batch would stream any experts of the first block that `gpu` caches.
    pub(crate) fn streams(&self, gpu: DeviceId) -> bool {
        let first = self.nodes_on(gpu).find_map(|(id, node)| match node.op {
            Op::Experts(gated) if self.expert_cache(gpu).slots_of(gated).is_some() => Some((id, gated)),
            _ => None,
        });
        let rows = self.limits.batch_rows as f64;
        first
            .is_some_and(|(id, gated)| self.streamed_share(gated, gpu, rows, self.program.experts_multiplied(id)) > 0.0)
    }
}
