//! Expands the top-k logits that a GPU has sent into whole rows of logits.

use bytemuck::{Zeroable, cast_slice_mut};
use offload_kernels::gpu::{Shortlist, TokenLogit};
use offload_placement::{Plan, Transfer};

use super::{GpuDevice, Staging};
use crate::{BackendError, Batch, Frame};

/// Stands for each logit that was left out. It stays finite even when it is divided by a small temperature.
const UNLIKELY: f32 = -1e20;

const _: () = assert!(Batch::LIKELIEST <= Shortlist::KEPT, "a row's likeliest may all lie in one span");

/// The host's buffer for the top-k candidates of a batch.
pub(super) struct ShortlistReader(Vec<TokenLogit>);

impl ShortlistReader {
    pub fn new(plan: &Plan) -> ShortlistReader {
        let logits = plan.schedule().segments.iter().filter_map(|segment| plan.shortlisted(segment));
        let values = logits.map(|transfer| plan.program()[transfer.value]);
        let most = values.map(|value| plan.limits().max_rows(value.rows) * Shortlist::candidates(value.width)).max();
        ShortlistReader(vec![TokenLogit::zeroed(); most.unwrap_or(0)])
    }

    /// Fills the mailbox of `logits` from the shortlists in their staging.
    pub fn deliver(
        &mut self,
        (plan, frame): (&Plan, &Frame),
        logits: Transfer,
        (device, staging): (&mut dyn GpuDevice, Staging),
    ) -> Result<(), BackendError> {
        let value = plan.program()[logits.value];
        let (rows, listed) = (frame.batch.count(value.rows), Shortlist::candidates(value.width));
        let lists = &mut self.0[..rows * listed];
        device.read(staging, 0, cast_slice_mut(lists))?;
        let mut mailbox = frame.mailboxes.write(logits.mailbox);
        for (row, list) in mailbox.chunks_mut(value.width).zip(lists.chunks(listed)) {
            row.fill(UNLIKELY);
            for candidate in list {
                row[candidate.token as usize] = candidate.logit;
            }
        }
        Ok(())
    }
}
