//! Threads that upload weights from their files to a GPU, beside its queue of kernels.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Instant,
};

use crossbeam::channel::{Receiver, Sender, bounded};
use offload_kernels::{
    cpu::dequantize,
    gpu::{Matrix, Slice, codebooks},
};
use offload_placement::{GatedFfn, Plan, TensorId};

use super::{GpuDevice, Uploader, pieces::expert_pieces};
use crate::{BackendError, Weights, disk::read_directly};

/// Some weights to upload, and where they go.
#[derive(Clone, Debug)]
pub(super) enum Upload {
    /// Some rows of `to`, which holds a tensor's matrix `index` from row `first` on. Its scales go with its first rows.
    Rows { tensor: TensorId, index: usize, first: usize, rows: Range<usize>, to: Matrix },
    /// A vector, as `f32`.
    Vector { tensor: TensorId, to: Slice },
    /// The table of codebooks.
    Codebooks { to: Slice },
    /// An expert, into a slot.
    Expert { gated: GatedFfn, expert: usize, to: Slice },
}

impl Upload {
    pub fn whole(tensor: TensorId, index: usize, to: Matrix) -> Upload {
        Upload::Rows { tensor, index, first: 0, rows: 0..to.rows, to }
    }

    fn write(
        &self,
        uploader: &mut dyn Uploader,
        plan: &Plan,
        weights: &Weights,
        buffer: &mut Vec<u8>,
    ) -> Result<(), BackendError> {
        let program = plan.program();
        let is_on_disk = |tensor: &TensorId| plan.disk().tensors().any(|on_disk| on_disk == *tensor);
        match *self {
            Upload::Rows { tensor, index, first, ref rows, to } => {
                let mut matrix = weights.matrix(program, tensor, index);
                if is_on_disk(&tensor) {
                    let bytes = read_directly(&weights.0[tensor.0][index], matrix.bytes().len(), buffer)?;
                    matrix = weights.matrix_in(program, tensor, index, bytes);
                }
                let part = matrix.slice(first..first + to.rows);
                let bytes = part.slice(rows.clone()).bytes();
                uploader.write(to.data.part(rows.start * part.row_bytes(), bytes.len()), bytes)?;
                if let Some(scales) = part.scale_bytes().filter(|_| rows.start == 0) {
                    uploader.write(to.data.part(to.scales_offset(), scales.len()), scales)?;
                }
            }
            Upload::Vector { tensor, to } => {
                let mut values = vec![0.0; program[tensor].columns];
                dequantize(weights.matrix(program, tensor, 0), 0, &mut values);
                uploader.write(to, bytemuck::cast_slice(&values))?;
            }
            Upload::Codebooks { to } => uploader.write(to, &codebooks())?,
            Upload::Expert { gated, expert, to } => {
                for piece in expert_pieces((program, weights), gated, expert) {
                    let bytes = match piece.tensor.filter(is_on_disk) {
                        Some(tensor) => read_directly(&weights.0[tensor.0][expert], piece.range.len(), buffer)?,
                        None => piece.bytes(),
                    };
                    uploader.write(to.part(piece.offset, bytes.len()), bytes)?;
                }
            }
        }
        Ok(())
    }
}

type TaggedUpload = (usize, Upload);
type UploadResult = Result<FinishedUpload, BackendError>;

/// A finished upload, with its timing.
pub(super) struct FinishedUpload {
    pub tag: usize,
    /// When a thread took it up, and when it was on the device.
    pub span: Range<Instant>,
}

/// A pool of upload threads. Each upload is reported with the tag that it was given, once it is on the device.
pub(super) struct Uploads {
    queue: Option<Sender<TaggedUpload>>,
    /// The far end of the queue, to empty it.
    waiting: Receiver<TaggedUpload>,
    ended: Receiver<UploadResult>,
    threads: Vec<JoinHandle<()>>,
    on_end: Box<dyn Fn() + Send>,
    unreported: usize,
    room: usize,
}

impl Uploads {
    /// `room` is the most uploads that may be started and not yet reported. `on_end` runs after each, and for
    /// each that is given up.
    pub fn new(
        device: &mut dyn GpuDevice,
        (plan, weights): (&Arc<Plan>, &Arc<Weights>),
        [threads, room]: [usize; 2],
        on_end: impl Fn() + Clone + Send + 'static,
    ) -> Result<Self, BackendError> {
        let ((queue, waiting), (report, ended)) = (bounded::<TaggedUpload>(room), bounded(room));
        let start = |index| {
            let (plan, weights, on_end) = (Arc::clone(plan), Arc::clone(weights), on_end.clone());
            let (mut uploader, waiting, report) = (device.uploader()?, waiting.clone(), report.clone());
            let serve = move || {
                let mut buffer = Vec::new();
                for (tag, upload) in waiting {
                    let start = Instant::now();
                    let run = AssertUnwindSafe(|| {
                        upload.write(uploader.as_mut(), &plan, &weights, &mut buffer).and_then(|()| uploader.flush())
                    });
                    let outcome =
                        catch_unwind(run).unwrap_or_else(|_| Err(BackendError::Failed("an upload panicked".into())));
                    // The channel has room, and outlives this thread.
                    let _ = report.send(outcome.map(|()| FinishedUpload { tag, span: start..Instant::now() }));
                    on_end();
                }
            };
            thread::Builder::new().name(format!("offload-upload-{index}")).spawn(serve).map_err(BackendError::no_thread)
        };
        let threads = (0..threads).map(start).collect::<Result<_, _>>()?;
        Ok(Uploads { queue: Some(queue), waiting, ended, threads, on_end: Box::new(on_end), unreported: 0, room })
    }

    pub fn unreported(&self) -> usize {
        self.unreported
    }

    pub fn room_left(&self) -> usize {
        self.room - self.unreported
    }

    fn accept(&mut self, report: UploadResult) -> UploadResult {
        self.unreported -= 1;
        report
    }

    pub fn start(&mut self, tag: usize, upload: Upload) {
        assert!(self.room_left() > 0, "too many uploads at once");
        self.unreported += 1;
        let queue = self.queue.as_ref().expect("the queue is closed only on drop");
        queue.send((tag, upload)).expect("`waiting` keeps it open");
    }

    /// An upload that has ended, if there is one.
    pub fn poll(&mut self) -> Result<Option<FinishedUpload>, BackendError> {
        self.ended.try_recv().ok().map(|report| self.accept(report)).transpose()
    }

    /// The next upload to end, unless all have been reported.
    pub fn wait(&mut self) -> Result<Option<FinishedUpload>, BackendError> {
        if self.unreported == 0 {
            return Ok(None);
        }
        let report = self.ended.recv().expect("the threads live until the queue is closed");
        self.accept(report).map(Some)
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        self.queue = None;
        self.waiting.try_iter().for_each(|_| (self.on_end)());
        for thread in self.threads.drain(..) {
            // Their panics were caught and reported.
            let _ = thread.join();
        }
    }
}
