//! Uploads through a ring of staging buffers, which are small enough not to hold up wgpu's one queue.

use std::{collections::VecDeque, sync::Arc};

use offload_kernels::gpu::Slice;
use offload_placement::UPLOADER_BYTES;

use super::{mapped::MappedBuffer, queue::Queue};
use crate::{
    BackendError,
    gpu::{Submission, Uploader},
};

const STAGES: usize = 3;
const STAGE_BYTES: usize = UPLOADER_BYTES / STAGES;

/// Uploads weights through wgpu's one queue.
pub(super) struct WgpuUploader {
    queue: Arc<Queue>,
    /// Each stage, with the last submission that reads it. The first is being filled.
    stages: VecDeque<(MappedBuffer, Option<Submission>)>,
    /// Where the first stage's bytes go, in order: a buffer, an offset and a length.
    copies: Vec<(wgpu::Buffer, usize, usize)>,
    filled: usize,
}

impl WgpuUploader {
    pub fn new(queue: Arc<Queue>) -> Result<Self, BackendError> {
        let stage = |_| MappedBuffer::inbound(&queue.context, STAGE_BYTES).map(|mapped| (mapped, None));
        let stages = (0..STAGES).map(stage).collect::<Result<_, _>>()?;
        Ok(WgpuUploader { queue, stages, copies: Vec::new(), filled: 0 })
    }

    /// Submits the first stage, and turns to the next.
    fn send(&mut self) -> Result<(), BackendError> {
        self.filled = 0;
        let (stage, submission) = &mut self.stages[0];
        let commands = self.queue.encode(|encoder| {
            let mut start = 0;
            for (buffer, offset, bytes) in self.copies.drain(..) {
                encoder.copy((&stage.buffer, start), (&buffer, offset), bytes);
                start += bytes;
            }
        })?;
        *submission = Some(self.queue.submit(commands)?);
        self.stages.rotate_left(1);
        Ok(())
    }

    fn wait_for(&mut self, stage: usize) -> Result<(), BackendError> {
        self.stages[stage].1.take().map_or(Ok(()), |submission| self.queue.wait(Some(submission)))
    }
}

impl Uploader for WgpuUploader {
    fn write(&mut self, to: Slice, bytes: &[u8]) -> Result<(), BackendError> {
        if bytes.len() > to.bytes {
            return Err(BackendError::Failed(format!("{} bytes do not fit {to:?}", bytes.len())));
        }
        let buffer = self.queue.context.buffer(to)?;
        let mut done = 0;
        while done < bytes.len() {
            self.wait_for(0)?;
            let part = &bytes[done..bytes.len().min(done + STAGE_BYTES - self.filled)];
            self.stages[0].0.write(self.filled, part)?;
            let whole_words = part.len().next_multiple_of(4);
            self.copies.push((buffer.clone(), to.offset + done, whole_words));
            self.filled += whole_words;
            done += part.len();
            if self.filled == STAGE_BYTES {
                self.send()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), BackendError> {
        if self.filled > 0 {
            self.send()?;
        }
        self.wait_for(STAGES - 1)
    }
}
