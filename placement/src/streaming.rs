//! Which of a prompt's experts are worth a trip over the bus.

use crate::{Device, DeviceId, Gated, Op, Plan, Rows};

/// Streaming must save this share of the time, since the rates behind the decision are rough.
const LEAST_GAIN: f64 = 0.2;

impl Plan {
    /// How many experts of a block `gpu` should stream while the host runs the rest.
    ///
    /// `missing` counts the rows of each expert that is chosen but not cached, the busiest first.
    pub fn experts_to_stream(&self, gated: Gated, gpu: DeviceId, missing: &[f64]) -> usize {
        let (host, card) = (&self.hardware[DeviceId::HOST], &self.hardware[gpu]);
        let Some(link) = card.link.filter(|_| self.cache.wave_slots(&self.graph, gated) > 0) else { return 0 };
        let tensors = gated.tensors().map(|tensor| &self.graph[tensor]);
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
        let experts = self.graph[gated.gate].matrices;
        let missing = experts - self.cache.slots_of(gated).unwrap_or(0);
        let woken = ((rows * used * missing as f64 / experts as f64) as usize).clamp(1, missing);
        let each = vec![(rows * used / experts as f64).max(1.0); woken];
        self.experts_to_stream(gated, gpu, &each) as f64 / woken as f64
    }

    /// Whether a full batch would stream any experts of a block.
    pub(crate) fn streams(&self, gated: Gated, gpu: DeviceId) -> bool {
        self.nodes_on(gpu).any(|(id, node)| {
            let rows = self.limits.max_rows(Rows::All) as f64;
            node.op == Op::Experts(gated)
                && self.streamed_share(gated, gpu, rows, self.graph.experts_multiplied(id)) > 0.0
        })
    }
}
