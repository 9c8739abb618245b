//! The engine's part in a cluster: it copies mailboxes to and from bytes, and runs batches that rank 0 has filled.

use bytemuck::{cast_slice, cast_slice_mut};
use offload_backends::{Batch, Frame};
use offload_kernels::Phase;
use offload_placement::{GraphId, Plan, Transfer};

use super::{Engine, EngineError, Record};

fn words(plan: &Plan, frame: &Frame, transfer: &Transfer) -> usize {
    let value = plan.program()[transfer.value];
    value.width * frame.batch.count(value.rows)
}

/// Shows `reader` the batch's rows of each of these mailboxes.
pub(crate) fn read_values(plan: &Plan, frame: &Frame, transfers: &[Transfer], reader: impl FnOnce(&[&[u8]])) {
    let mailboxes: Vec<_> = transfers.iter().map(|transfer| frame.mailboxes.read(transfer.mailbox)).collect();
    let each =
        mailboxes.iter().zip(transfers).map(|(rows, transfer)| cast_slice(&rows[..words(plan, frame, transfer)]));
    reader(&Vec::from_iter(each));
}

/// Fills these mailboxes from `bytes`. Returns whether those are as many as the batch's rows take.
pub(crate) fn write_values(plan: &Plan, frame: &Frame, transfers: &[Transfer], mut bytes: &[u8]) -> bool {
    for transfer in transfers {
        let mut mailbox = frame.mailboxes.write(transfer.mailbox);
        let rows: &mut [u8] = cast_slice_mut(&mut mailbox[..words(plan, frame, transfer)]);
        let Some(own) = bytes.split_off(..rows.len()) else { return false };
        rows.copy_from_slice(own);
    }
    bytes.is_empty()
}

impl Engine {
    pub(crate) fn has_room_for(&self, graph: GraphId, phase: Phase) -> bool {
        self.executor.has_room_for(graph, phase)
    }

    /// Puts a batch in flight, whose pages and slots rank 0 has numbered. `fill` writes the graph's inputs.
    pub(crate) fn submit_batch(
        &mut self,
        graph: GraphId,
        batch: Batch,
        fill: impl FnOnce(&Plan, &Frame),
    ) -> Result<(), EngineError> {
        self.save_expert_rates_if_due();
        self.executor.submit(graph, batch.phase, |frame| {
            frame.batch = batch;
            fill(&self.plan, frame);
        })
    }

    /// Runs until the oldest batch has ended.
    pub(crate) fn collect_batch(&mut self) -> Result<(&Plan, &Frame, &[Record]), EngineError> {
        let (frame, records) = self.executor.collect()?;
        self.files.check()?;
        Ok((&self.plan, frame, records))
    }
}
