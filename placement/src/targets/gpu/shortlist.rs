//! Decides where a GPU sends back only its highest logits, instead of the whole vocabulary's.

use offload_kernels::gpu::{Shortlist, TokenLogit};

use crate::{Plan, Port, Segment, Transfer, ValueId};

/// Fewer logits cross the bus sooner than they are sorted.
const LEAST_VOCABULARY: usize = 8 * Shortlist::SPAN;

impl Plan {
    /// The logits that a GPU's segment sends, if they are many and only the graph's caller reads them.
    pub fn shortlisted(&self, segment: &Segment) -> Option<Transfer> {
        let is_logits = |transfer: &Transfer| {
            let mut outputs = self.schedule.passes.iter().flat_map(|pass| &pass.outputs);
            outputs.any(|output| *output == (Port::Logits, *transfer))
        };
        let is_received = |transfer: &Transfer| {
            let mut received = self.schedule.segments.iter().flat_map(|segment| &segment.receives);
            received.any(|other| other.value == transfer.value)
        };
        let mut wide = segment.sends.iter().filter(|transfer| self.program[transfer.value].width >= LEAST_VOCABULARY);
        wide.find(|transfer| is_logits(transfer) && !is_received(transfer)).copied()
    }

    /// The size of the shortlists of so many rows of `logits`.
    pub fn shortlist_bytes(&self, logits: ValueId, rows: usize) -> usize {
        rows * Shortlist::candidates(self.program[logits].width) * size_of::<TokenLogit>()
    }
}
