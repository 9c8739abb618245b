//! Runs the gate and the convolution that bring an n-gram embedding into the residual streams.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use offload_kernels::{
    DilatedConvolution, SequenceRun,
    cpu::{NgramStream, add_convolved, gate_ngram},
};
use offload_placement::{Node, TensorId};

use super::{
    memory::{InputRows, SharedTable, block},
    nodes::SegmentRun,
};

/// Channels in a piece of the convolution. Their weights and all the rows that they see stay in the first-level cache.
const CHANNELS: usize = 512;

impl SegmentRun<'_> {
    /// Returns the bytes of weights read.
    pub(super) fn ngram_gate(&mut self, node: &Node, norms: [TensorId; 3], eps: f32) -> u64 {
        let Self { workers, values, .. } = self;
        let [x, keys, value] = [0, 1, 2].map(|input| values.input(node.inputs[input]));
        let [sum, normed] = [0, 1].map(|output| values.output(node.outputs[output]));
        let isa = workers.isa;
        let norms = norms.map(|weight| workers.vector(weight));
        let streams = x.width / value.width;
        workers.team.run(x.rows() * streams, |piece, _| {
            let row = piece / streams;
            let columns = block(piece % streams, value.width, x.width);
            let stream = NgramStream {
                x: &x.row(row)[columns.clone()],
                key: &keys.row(row)[columns.clone()],
                value: value.row(row),
                norms: norms.map(|weights| &weights[columns.clone()]),
                eps,
            };
            // SAFETY: each row and stream is one piece's.
            unsafe { gate_ngram(isa, &stream, sum.cells(row, columns.clone()), normed.cells(row, columns)) };
        });
        norms.into_iter().map(size_of_val).sum::<usize>() as u64
    }

    /// Returns the bytes of state read.
    pub(super) fn dilated_convolution(
        &mut self,
        node: &Node,
        shape: DilatedConvolution,
        weights: TensorId,
        states: &mut [u8],
    ) -> u64 {
        let Self { workers, values, batch, .. } = self;
        let [input, residual] = [0, 1].map(|input| values.input(node.inputs[input]));
        let (isa, out) = (workers.isa, values.output(node.outputs[0]));
        let weights = InputRows { values: workers.vector(weights), width: shape.channels };
        let count = states.len() / shape.state_bytes();
        let slots = SharedTable::new(cast_slice_mut(states), count, shape.state_bytes() / 4);
        let spans = shape.channels.div_ceil(CHANNELS);
        let sequences = SequenceRun::by_sequence(&batch.runs);
        workers.team.run(sequences.clone().count() * spans, |piece, _| {
            let runs = sequences.clone().nth(piece / spans).expect("each piece has a sequence");
            let run = runs[runs.len() - 1];
            let channels = block(piece % spans, CHANNELS, shape.channels);
            let history_of = |run| ConvolutionInputs { shape, run, channels: channels.clone(), input, slots };
            let history = history_of(run);
            for step in 0..run.rows as usize {
                let taps = (0..shape.taps).filter_map(|tap| {
                    Some([&weights.row(tap)[channels.clone()], history.at(step + tap * shape.dilation)?])
                });
                let row = run.first as usize + step;
                // SAFETY: each sequence and span of channels is one piece's.
                let out = unsafe { out.cells(row, channels.clone()) };
                add_convolved(isa, taps, &residual.row(row)[channels.clone()], out);
            }
            for &run in runs {
                history_of(run).keep_last_rows();
            }
        });
        (batch.runs.len() * shape.state_bytes()) as u64
    }
}

/// Some channels of a convolution's inputs for one run: the earlier rows in its slot, and then its own.
///
/// No other thread has the same channels of the run, and no run writes a slot that another touches.
struct ConvolutionInputs<'a> {
    shape: DilatedConvolution,
    run: SequenceRun,
    channels: Range<usize>,
    input: InputRows<'a>,
    slots: SharedTable<'a, f32>,
}

impl ConvolutionInputs<'_> {
    fn cells(&self, step: usize) -> Range<usize> {
        let start = step * self.shape.channels;
        start + self.channels.start..start + self.channels.end
    }

    /// Steps count from the earliest row that the run sees. `None` for one before the start of the sequence.
    fn at(&self, step: usize) -> Option<&[f32]> {
        match step.checked_sub(self.shape.earlier_rows()) {
            Some(row) => Some(&self.input.row(self.run.first as usize + row)[self.channels.clone()]),
            None if self.run.from == SequenceRun::FRESH => None,
            // SAFETY: only `keep_last_rows` writes these cells, and never those that it is reading.
            None => Some(unsafe { self.slots.read(self.run.from as usize, self.cells(step)) }),
        }
    }

    /// Oldest first, since a slot may be both read and written.
    fn keep_last_rows(self) {
        for step in 0..self.shape.earlier_rows() {
            // SAFETY: the cells are this thread's, and a run has rows, so it reads a later step than it writes.
            let kept = unsafe { self.slots.cells(self.run.to as usize, self.cells(step)) };
            match self.at(step + self.run.rows as usize) {
                Some(row) => kept.copy_from_slice(row),
                None => kept.fill(0.0),
            }
        }
    }
}
