//! The [`GpuDevice`] trait for wgpu: buffers, submissions and replays.

use std::{collections::VecDeque, sync::Arc};

use offload_kernels::gpu::{Buffer, SLICE_ALIGNMENT, Slice, wgsl::READ_AHEAD};

use super::{
    command_list::CommandList,
    context::{WgpuContext, unknown_handle},
    mapped::MappedBuffer,
    memory,
    pipelines::Pipelines,
    queue::{EncodedSubmission, Queue, RECEIPTS},
    time_slices::CommandPart,
    uploader::WgpuUploader,
};
use crate::{
    BackendError,
    gpu::{GpuCommand, GpuDevice, Recording, Speeds, Staging, Submission, Uploader},
};

/// Shaders count bytes in 32 bits, and some drivers count them with a sign.
const ADDRESSABLE_BYTES: u64 = i32::MAX as u64;
/// The API's command buffers that may wait for a replay. Metal's device is lost at 4,096 that are not submitted.
const NATIVE_BUFFERS_AHEAD: usize = 2048;
// Each of those that wait has at least three, so receipts are always left for the others.
const _: () = assert!(NATIVE_BUFFERS_AHEAD / 3 < RECEIPTS);

/// A recording's first submission, encoded before its replay. A command buffer runs only once.
struct EncodedAhead {
    recording: Recording,
    parts: Vec<CommandPart>,
    encoded: EncodedSubmission,
}

/// A GPU that wgpu drives.
pub(super) struct WgpuDevice {
    queue: Arc<Queue>,
    pipelines: Pipelines,
    staging: Vec<MappedBuffer>,
    recordings: Vec<CommandList>,
    /// Least recently used first.
    encoded_ahead: VecDeque<EncodedAhead>,
    speeds: Speeds,
    depth: usize,
}

impl WgpuDevice {
    pub fn new(context: WgpuContext) -> Result<Self, BackendError> {
        Ok(WgpuDevice {
            queue: Arc::new(Queue::new(context)?),
            pipelines: Pipelines::default(),
            staging: Vec::new(),
            recordings: Vec::new(),
            encoded_ahead: VecDeque::new(),
            speeds: Speeds::SLOW_GPU,
            depth: usize::MAX,
        })
    }

    fn keep(&mut self, mapped: MappedBuffer) -> Staging {
        self.staging.push(mapped);
        Staging(self.staging.len() - 1)
    }

    fn bind(&mut self, commands: &[GpuCommand]) -> Result<CommandList, BackendError> {
        CommandList::bind(&self.queue.context, &mut self.pipelines, &self.staging, commands)
    }

    /// Submits a whole list, and returns its last submission. The device runs each while the next is encoded.
    fn run(&self, list: &CommandList, mut ahead: Option<EncodedAhead>) -> Result<Submission, BackendError> {
        let mut last = None;
        for parts in list.submissions(&self.speeds, self.depth) {
            let encoded = match ahead.take() {
                Some(ahead) if ahead.parts == parts => ahead.encoded,
                _ => list.encode(&self.queue, &parts)?,
            };
            last = Some(self.queue.submit(encoded)?);
        }
        Ok(last.expect("a list has at least one submission"))
    }

    fn encode_ahead(&mut self, recording: Recording) -> Result<(), BackendError> {
        let list = &self.recordings[recording.0];
        let parts = list.submissions(&self.speeds, self.depth).swap_remove(0);
        let encoded = list.encode(&self.queue, &parts)?;
        self.encoded_ahead.push_back(EncodedAhead { recording, parts, encoded });
        while self.native_buffers_ahead() > NATIVE_BUFFERS_AHEAD {
            self.encoded_ahead.pop_front();
        }
        Ok(())
    }

    fn native_buffers_ahead(&self) -> usize {
        self.encoded_ahead.iter().map(|ahead| ahead.encoded.native_buffers()).sum()
    }
}

impl GpuDevice for WgpuDevice {
    fn max_buffer_bytes(&self) -> usize {
        let limits = self.queue.context.device.limits();
        let bytes = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(ADDRESSABLE_BYTES);
        (bytes as usize - READ_AHEAD) / SLICE_ALIGNMENT * SLICE_ALIGNMENT
    }

    fn free_bytes(&self) -> Option<u64> {
        memory::query(&self.queue.context.adapter)?.free_bytes
    }

    fn allocate(&mut self, bytes: usize) -> Result<Slice, BackendError> {
        let largest = self.max_buffer_bytes();
        if bytes > largest {
            return Err(BackendError::OutOfMemory(format!(
                "{bytes} bytes in one buffer, where the limit is {largest}"
            )));
        }
        let buffer = self.queue.context.create_storage(bytes)?;
        let mut buffers = self.queue.context.buffers();
        buffers.push(buffer);
        Ok(Slice { buffer: Buffer(buffers.len() as u64 - 1), offset: 0, bytes })
    }

    fn allocate_inbound(&mut self, bytes: usize) -> Result<Staging, BackendError> {
        MappedBuffer::inbound(&self.queue.context, bytes).map(|mapped| self.keep(mapped))
    }

    fn allocate_outbound(&mut self, bytes: usize) -> Result<Staging, BackendError> {
        MappedBuffer::outbound(&self.queue.context, bytes).map(|mapped| self.keep(mapped))
    }

    fn write(&mut self, to: Staging, offset: usize, bytes: &[u8]) -> Result<(), BackendError> {
        self.staging.get_mut(to.0).ok_or_else(|| unknown_handle(to))?.write(offset, bytes)
    }

    fn read(&mut self, from: Staging, offset: usize, bytes: &mut [u8]) -> Result<(), BackendError> {
        self.staging.get(from.0).ok_or_else(|| unknown_handle(from))?.read(offset, bytes)
    }

    fn set_speeds(&mut self, speeds: Speeds) {
        self.speeds = speeds;
    }

    fn set_depth(&mut self, positions: usize) {
        // In steps, so that a replay is mostly cut as it was when it was encoded ahead.
        self.depth = positions.next_multiple_of(1024);
    }

    fn submit(&mut self, commands: &[GpuCommand]) -> Result<Submission, BackendError> {
        let list = self.bind(commands)?;
        self.run(&list, None)
    }

    fn record(&mut self, commands: &[GpuCommand]) -> Result<Recording, BackendError> {
        let list = self.bind(commands)?;
        let recording = Recording(self.recordings.len());
        self.recordings.push(list);
        self.encode_ahead(recording)?;
        Ok(recording)
    }

    fn replay(&mut self, recording: Recording) -> Result<Submission, BackendError> {
        let list = self.recordings.get(recording.0).ok_or_else(|| unknown_handle(recording))?;
        let position = self.encoded_ahead.iter().position(|ahead| ahead.recording == recording);
        let ahead = position.and_then(|position| self.encoded_ahead.remove(position));
        let submission = self.run(list, ahead)?;
        self.encode_ahead(recording)?;
        Ok(submission)
    }

    fn wait(&mut self, submission: Submission) -> Result<(), BackendError> {
        self.queue.wait(Some(submission))
    }

    fn uploads_share_queue(&self) -> bool {
        true
    }

    fn uploader(&mut self) -> Result<Box<dyn Uploader>, BackendError> {
        Ok(Box::new(WgpuUploader::new(Arc::clone(&self.queue))?))
    }

    fn clear(&mut self) -> Result<(), BackendError> {
        let waited = self.queue.wait(None);
        self.encoded_ahead.clear();
        self.recordings.clear();
        self.staging.clear();
        self.queue.context.buffers().clear();
        waited
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::wgpu::adapters::software_context;

    #[test]
    fn thousands_of_recordings_keep_few_command_buffers_and_all_replay() {
        let Some(context) = software_context() else { return };
        let mut device = WgpuDevice::new(context).unwrap();
        let count = 1500;
        let word = device.allocate(4).unwrap();
        let (from, to) = (device.allocate_inbound(256 * count).unwrap(), device.allocate_outbound(4).unwrap());
        for index in 0..count {
            device.write(from, 256 * index, &(index as u32).to_le_bytes()).unwrap();
            let receive = GpuCommand::Receive { from, offset: 256 * index, to: word };
            device.record(&[receive, GpuCommand::Send { from: word, to, offset: 0 }]).unwrap();
        }
        assert!(device.native_buffers_ahead() <= 2048);
        for index in [0, count - 1, 0] {
            let submission = device.replay(Recording(index)).unwrap();
            device.wait(submission).unwrap();
            let mut found = [0; 4];
            device.read(to, 0, &mut found).unwrap();
            assert_eq!(u32::from_le_bytes(found), index as u32);
        }
    }

    /// Only here can a device be lost on purpose.
    #[test]
    fn a_lost_device_fails_every_call_and_never_panics() {
        let Some(context) = software_context() else { return };
        let mut device = WgpuDevice::new(context).unwrap();
        let (to, from) = (device.allocate(256).unwrap(), device.allocate_inbound(256).unwrap());
        let commands = [GpuCommand::Receive { from, offset: 0, to }];
        let (recording, mut uploader) = (device.record(&commands).unwrap(), device.uploader().unwrap());
        let submission = device.replay(recording).unwrap();

        device.queue.context.device.destroy();
        let results = [
            device.wait(submission),
            device.write(from, 0, &[0; 256]),
            device.replay(recording).map(drop),
            device.submit(&commands).map(drop),
            device.allocate(256).map(drop),
            device.allocate_inbound(256).map(drop),
            uploader.write(to, &[0; 256]).and_then(|()| uploader.flush()),
            device.clear(),
        ];
        for result in results {
            assert!(matches!(&result, Err(BackendError::Failed(why)) if why.contains("was lost")), "{result:?}");
        }
    }
}
