//! The device's queue, which checks that every submission really ran.
//!
//! wgpu never reads the error of a Metal command buffer, so one that the system has killed would leave old results in
//! place. So each submission starts by copying a sequence number to the device, each of its compute passes adds one,
//! and it ends by copying the sum back. A pass counts by itself, since on Metal it is a command buffer of its own.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crossbeam::channel::{Receiver, Sender, bounded};
use offload_kernels::gpu::{Buffer, Slice, wgsl};
use wgpu::BufferUsages;

use super::{
    context::WgpuContext,
    mapped::MappedBuffer,
    pipelines::{BoundShader, Pipelines},
};
use crate::{BackendError, gpu::Submission};

/// The most submissions that are encoded or unchecked at once.
pub(super) const RECEIPTS: usize = 1024;
const WORD: usize = size_of::<u32>();

/// Where a submission's sequence number lies in both staging buffers. The place is free again once this is dropped.
struct Receipt {
    offset: usize,
    free_offsets: Sender<usize>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // This fails only if the queue has gone first.
        let _ = self.free_offsets.send(self.offset);
    }
}

/// A command buffer that is ready to submit.
pub(super) struct EncodedSubmission {
    commands: wgpu::CommandBuffer,
    passes: u32,
    receipt: Receipt,
}

impl EncodedSubmission {
    /// How many of the API's command buffers it holds, at most: wgpu puts barriers and copies between the passes.
    pub fn native_buffers(&self) -> usize {
        3 * (self.passes as usize + 1)
    }
}

/// A submission whose receipt has not been read.
struct UncheckedSubmission {
    submission: Submission,
    expected: u32,
    receipt: Receipt,
}

/// The staging through which sequence numbers go to the device and come back, and the numbers still due.
struct Receipts {
    issued: MappedBuffer,
    returned: MappedBuffer,
    /// The last number that a submission is to return.
    last_number: u32,
    unchecked: VecDeque<UncheckedSubmission>,
}

/// An open device with its one queue, which the uploaders share.
pub(super) struct Queue {
    pub context: WgpuContext,
    counter: wgpu::Buffer,
    increment: BoundShader,
    receipts: Mutex<Receipts>,
    free_offsets: (Sender<usize>, Receiver<usize>),
}

/// Adds commands to one submission.
pub(super) struct SubmissionEncoder<'a> {
    encoder: &'a mut wgpu::CommandEncoder,
    increment: &'a BoundShader,
    passes: u32,
    /// The staging that is written, which the host will read.
    outbound: Vec<wgpu::Buffer>,
}

impl SubmissionEncoder<'_> {
    pub fn compute_pass(&mut self, dispatches: impl FnOnce(&mut wgpu::ComputePass<'_>)) {
        let mut pass = self.encoder.begin_compute_pass(&Default::default());
        dispatches(&mut pass);
        self.increment.dispatch(&mut pass, 0..1);
        self.passes += 1;
    }

    /// Copies from one buffer and offset to another.
    pub fn copy(&mut self, from: (&wgpu::Buffer, usize), to: (&wgpu::Buffer, usize), bytes: usize) {
        self.encoder.copy_buffer_to_buffer(from.0, from.1 as u64, to.0, to.1 as u64, bytes as u64);
        if to.0.usage().contains(BufferUsages::MAP_READ) {
            self.outbound.push(to.0.clone());
        }
    }

    /// Adds the barrier that shows the host what was sent, and returns the number of passes.
    fn finish(self) -> u32 {
        let sent =
            self.outbound.iter().map(|buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ });
        self.encoder.transition_resources(sent, std::iter::empty());
        self.passes
    }
}

impl Queue {
    pub fn new(context: WgpuContext) -> Result<Queue, BackendError> {
        let counter = context.create_storage(WORD)?;
        let launch = wgsl::increment(Slice { buffer: Buffer(0), offset: 0, bytes: WORD });
        let bind = || Pipelines::default().bind(&context, &launch, std::slice::from_ref(&counter));
        let increment = context.catching_errors("bind the queue's counter", bind)?;
        let issued = MappedBuffer::inbound(&context, RECEIPTS * WORD)?;
        let returned = MappedBuffer::outbound(&context, RECEIPTS * WORD)?;
        let receipts = Mutex::new(Receipts { issued, returned, last_number: 0, unchecked: VecDeque::new() });
        let free_offsets = bounded(RECEIPTS);
        for index in 0..RECEIPTS {
            free_offsets.0.send(index * WORD).expect("the channel has room for every receipt");
        }
        Ok(Queue { context, counter, increment, receipts, free_offsets })
    }

    fn receipts(&self) -> MutexGuard<'_, Receipts> {
        self.receipts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new_receipt(&self) -> Result<Receipt, BackendError> {
        loop {
            if let Ok(offset) = self.free_offsets.1.try_recv() {
                return Ok(Receipt { offset, free_offsets: self.free_offsets.0.clone() });
            }
            self.wait(None)?;
        }
    }

    /// Encodes one submission.
    pub fn encode(&self, commands: impl FnOnce(&mut SubmissionEncoder<'_>)) -> Result<EncodedSubmission, BackendError> {
        let receipt = self.new_receipt()?;
        let [issued, returned] = {
            let receipts = self.receipts();
            [receipts.issued.buffer.clone(), receipts.returned.buffer.clone()]
        };
        self.context.catching_errors("encode commands", || {
            let mut encoder = self.context.device.create_command_encoder(&Default::default());
            let mut submission = SubmissionEncoder {
                encoder: &mut encoder,
                increment: &self.increment,
                passes: 0,
                outbound: Vec::new(),
            };
            submission.copy((&issued, receipt.offset), (&self.counter, 0), WORD);
            commands(&mut submission);
            submission.copy((&self.counter, 0), (&returned, receipt.offset), WORD);
            let passes = submission.finish();
            Ok(EncodedSubmission { commands: encoder.finish(), passes, receipt })
        })
    }

    pub fn submit(
        &self,
        EncodedSubmission { commands, passes, receipt }: EncodedSubmission,
    ) -> Result<Submission, BackendError> {
        let mut receipts = self.receipts();
        let number = receipts.last_number.wrapping_add(1);
        let expected = number.wrapping_add(passes);
        receipts.last_number = expected;
        receipts.issued.write(receipt.offset, &number.to_ne_bytes())?;
        let submission = self.context.submit(&commands)?;
        receipts.unchecked.push_back(UncheckedSubmission { submission, expected, receipt });
        Ok(submission)
    }

    /// Waits for one submission and those before it, or else for all. It fails if any of them did not run.
    pub fn wait(&self, submission: Option<Submission>) -> Result<(), BackendError> {
        let newest = self.receipts().unchecked.back().map(|unchecked| unchecked.submission);
        let last = submission.or(newest);
        self.context.wait(last)?;
        let mut receipts = self.receipts();
        while let Some(ended) = receipts.unchecked.pop_front_if(|unchecked| Some(unchecked.submission) <= last) {
            let mut returned = [0; WORD];
            receipts.returned.read(ended.receipt.offset, &mut returned)?;
            if u32::from_ne_bytes(returned) != ended.expected {
                self.context.mark_lost("the system dropped a submission, or ended it early");
            }
        }
        // Another thread may have read this submission's receipt.
        self.context.ensure_alive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::wgpu::adapters::software_context;

    fn is_dropped<T>(result: Result<T, BackendError>) -> bool {
        matches!(result, Err(BackendError::Failed(why)) if why.contains("dropped a submission"))
    }

    #[test]
    fn receipts_are_reused_however_many_submissions_are_queued() {
        let Some(context) = software_context() else { return };
        let queue = Queue::new(context).unwrap();
        for _ in 0..RECEIPTS + 10 {
            queue.submit(queue.encode(|encoder| encoder.compute_pass(|_| {})).unwrap()).unwrap();
        }
        queue.wait(None).unwrap();
        assert_eq!(queue.free_offsets.1.len(), RECEIPTS);
    }

    #[test]
    fn a_submission_that_did_not_run_fails_even_if_later_ones_did() {
        let Some(context) = software_context() else { return };
        let queue = Queue::new(context).unwrap();
        let nothing = queue.context.device.create_command_encoder(&Default::default()).finish();
        let killed = EncodedSubmission { commands: nothing, ..queue.encode(|_| {}).unwrap() };
        queue.submit(killed).unwrap();
        let later = queue.submit(queue.encode(|_| {}).unwrap()).unwrap();
        assert!(is_dropped(queue.wait(Some(later))));
        assert!(is_dropped(queue.encode(|_| {})));
    }

    #[test]
    fn a_submission_whose_copies_ran_without_one_of_its_passes_fails() {
        let Some(context) = software_context() else { return };
        let queue = Queue::new(context).unwrap();
        let one_of_two =
            EncodedSubmission { passes: 2, ..queue.encode(|encoder| encoder.compute_pass(|_| {})).unwrap() };
        let submission = queue.submit(one_of_two).unwrap();
        assert!(is_dropped(queue.wait(Some(submission))));
    }
}
