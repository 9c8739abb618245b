//! Runs delta attention or Mamba-2. Threads share the recurrent states by sequence, head and columns.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use offload_kernels::{
    Delta, SequenceRun,
    cpu::{
        DeltaRow, DeltaScratch, Isa, MambaRow, MambaStrip, RecentInputs, STATE_COLUMNS, apply_sigmoid_gates,
        gate_and_norm, rms_norm,
    },
};

use super::{
    memory::{InputRows, SharedTable, block},
    workers::Workers,
};

/// Earlier rows that the convolution sees.
const EARLIER: usize = Delta::TAPS - 1;
/// Rows in a piece of the gated norm.
const NORM_ROWS: usize = 4;
static ZEROS: [f32; Delta::MAX_DIM] = [0.0; _];

/// The operands of a delta attention or Mamba-2 node.
pub(super) struct DeltaNode<'a> {
    pub isa: Isa,
    pub shape: Delta,
    pub convolutions: [&'a [f32]; 3],
    pub rates: &'a [f32],
    pub decay_bias: &'a [f32],
    /// The weights and the epsilon.
    pub norm: (&'a [f32], f32),
    /// Mamba-2's biases of the convolution, and its skips.
    pub mamba: Option<[&'a [f32]; 2]>,
    pub runs: &'a [SequenceRun],
    pub slots: StateSlots<'a>,
    /// Queries, keys and values.
    pub inputs: [InputRows<'a>; 3],
    pub decay: InputRows<'a>,
    pub beta: InputRows<'a>,
    pub gate: InputRows<'a>,
    pub out: SharedTable<'a, f32>,
}

/// A node's recurrent states, in numbered slots.
///
/// A slot holds the states as `[head][strip][key channel][column]`, then the earlier inputs of the queries, the keys
/// and the values, each as `[row][channel]`.
pub(super) struct StateSlots<'a> {
    shape: Delta,
    table: SharedTable<'a, f32>,
}

impl<'a> StateSlots<'a> {
    pub fn new(shape: Delta, memory: &'a mut [u8]) -> Self {
        let slots = memory.len() / shape.state_bytes();
        let floats = shape.state_bytes() / 4;
        StateSlots { shape, table: SharedTable::new(cast_slice_mut(memory), slots, floats) }
    }

    fn strip(&self, head: usize, strip: usize) -> Range<usize> {
        let size = self.shape.key_dim * STATE_COLUMNS;
        let start = head * self.shape.head_floats() + strip * size;
        start..start + size
    }

    fn earlier_input(&self, part: usize, row: usize, channels: Range<usize>) -> Range<usize> {
        let widths = self.shape.widths();
        let before = self.shape.heads * self.shape.head_floats() + EARLIER * widths[..part].iter().sum::<usize>();
        let start = before + row * widths[part];
        start + channels.start..start + channels.end
    }

    /// Copies cells of `run.from` to `run.to`.
    ///
    /// # Safety
    /// Meanwhile no other thread may write `from`, or touch `to`.
    unsafe fn copy_state(&self, run: SequenceRun, from: Range<usize>, to: Range<usize>) {
        // SAFETY: the caller keeps other threads away, and ranges of one slot are either equal or apart.
        unsafe {
            if run.from == SequenceRun::FRESH {
                self.table.cells(run.to as usize, to).fill(0.0);
            } else if (run.from, &from) != (run.to, &to) {
                self.table.cells(run.to as usize, to).copy_from_slice(self.table.read(run.from as usize, from));
            }
        }
    }
}

/// A few rows of a run, which are prepared together.
struct RowChunk {
    run: SequenceRun,
    rows: Range<usize>,
    /// The slot with the state before them.
    source: u32,
}

/// Cuts one sequence's rows into chunks. Each of its runs goes on from where the one before has ended.
fn row_chunks(runs: &[SequenceRun]) -> impl Iterator<Item = RowChunk> {
    let starts = [(0, runs[0].from)].into_iter().chain(runs.iter().map(|run| (run.rows as usize, run.to)));
    runs.iter().zip(starts).flat_map(|(&run, (done, slot))| {
        let end = run.rows as usize;
        (done..end).step_by(DeltaScratch::ROWS).map(move |first| {
            let source = if first == done { slot } else { run.to };
            RowChunk { run, rows: first..end.min(first + DeltaScratch::ROWS), source }
        })
    })
}

impl DeltaNode<'_> {
    /// Returns the bytes of state read.
    pub fn run(&self, workers: &mut Workers<'_>) -> u64 {
        let together = self.heads_together();
        let bundles = self.shape.heads / together;
        let strips = together * self.shape.value_dim.div_ceil(STATE_COLUMNS);
        let sequences = SequenceRun::by_sequence(self.runs);
        let sequence_count = sequences.clone().count();
        // Each part of a head prepares its queries and keys again, so heads are only cut to occupy every thread.
        let strips_per_part = strips.div_ceil((2 * workers.team.threads()).div_ceil(sequence_count * bundles));
        let parts = strips.div_ceil(strips_per_part);
        workers.team.run(sequence_count * bundles * parts, |piece, scratch| {
            let strips = block(piece % parts, strips_per_part, strips);
            let heads = block(piece / parts % bundles, together, usize::MAX);
            let runs = sequences.clone().nth(piece / parts / bundles).expect("each piece has a sequence");
            self.run_recurrence(runs, heads, strips, &mut scratch.delta);
        });

        let rows = self.gate.rows();
        let norm_pieces = rows.div_ceil(NORM_ROWS);
        workers.team.run(norm_pieces + self.runs.len(), |piece, _| match piece.checked_sub(norm_pieces) {
            None if self.shape.is_mamba => block(piece, NORM_ROWS, rows).for_each(|row| self.gate_and_norm_groups(row)),
            None => block(piece, NORM_ROWS, rows).for_each(|row| self.norm_and_gate(row)),
            Some(run) => self.keep_last_inputs(self.runs[run]),
        });
        (self.runs.len() * self.shape.state_bytes()) as u64
    }

    /// How many neighbours go as one wide head, so that Mamba-2 prepares their common query and key once.
    fn heads_together(&self) -> usize {
        let Delta { heads, key_heads, value_dim, is_mamba, .. } = self.shape;
        let most = if is_mamba && value_dim.is_multiple_of(STATE_COLUMNS) { Delta::MAX_DIM / value_dim } else { 1 };
        (1..=most).rfind(|&count| (heads / key_heads).is_multiple_of(count)).unwrap_or(1)
    }

    /// Some channels of an input. Rows count from the earliest that the run's first row sees.
    fn input(&self, run: SequenceRun, part: usize, row: usize, channels: Range<usize>) -> &[f32] {
        match row.checked_sub(EARLIER) {
            Some(row) => &self.inputs[part].row(run.first as usize + row)[channels],
            None if run.from == SequenceRun::FRESH => &ZEROS[..channels.len()],
            // SAFETY: earlier inputs are written only after every head has run.
            None => unsafe { self.slots.table.read(run.from as usize, self.slots.earlier_input(part, row, channels)) },
        }
    }

    /// Goes through the `runs` of one sequence. `strips` count on through all of the `heads`.
    fn run_recurrence(
        &self,
        runs: &[SequenceRun],
        heads: Range<usize>,
        strips: Range<usize>,
        scratch: &mut DeltaScratch,
    ) {
        let (Delta { key_dim, value_dim, .. }, head) = (self.shape, heads.start);
        let columns = |strips: Range<usize>| {
            let [start, end] =
                [strips.start, strips.end].map(|strip| (heads.len() * value_dim).min(strip * STATE_COLUMNS));
            head * value_dim + start..head * value_dim + end
        };
        let keys = block(self.shape.key_head(head), key_dim, usize::MAX);
        let channels = [keys.clone(), keys, columns(strips.clone())];
        scratch.start([0, 1, 2].map(|part| {
            &self.convolutions[part][Delta::TAPS * channels[part].start..Delta::TAPS * channels[part].end]
        }));

        for RowChunk { run, rows, source } in row_chunks(runs) {
            for (index, row) in rows.clone().enumerate() {
                let taps =
                    |part: usize| std::array::from_fn(|tap| self.input(run, part, row + tap, channels[part].clone()));
                let (inputs, row) = ([0, 1, 2].map(taps), run.first as usize + row);
                match self.mamba {
                    None => scratch.prepare(self.isa, &self.shape, index, &self.delta_row(inputs, row, head)),
                    Some([biases, _]) => {
                        let biases = self.biases_of(biases, &channels);
                        scratch.prepare_mamba(self.isa, index, &self.mamba_row(inputs, biases, row, heads.clone()));
                    }
                }
            }
            for (index, strip) in strips.clone().enumerate() {
                let cells = self.slots.strip(head, strip);
                let columns = columns(strip..strip + 1);
                let results = &mut [[0.0; STATE_COLUMNS]; DeltaScratch::ROWS][..rows.len()];
                // SAFETY: each sequence, head and strip is one piece's, and none writes a slot that another touches.
                unsafe {
                    self.slots.copy_state(SequenceRun { from: source, ..run }, cells.clone(), cells.clone());
                    let state = self.slots.table.cells(run.to as usize, cells).as_chunks_mut().0;
                    match self.mamba {
                        None => scratch.advance(self.isa, index, state, results),
                        Some([_, skips]) => {
                            let own = strip * STATE_COLUMNS / value_dim;
                            let strip = MambaStrip { index, head: own, skip: skips[head + own] };
                            scratch.advance_mamba(self.isa, strip, state, results);
                        }
                    }
                    for (row, result) in rows.clone().zip(results) {
                        let out = self.out.cells(run.first as usize + row, columns.clone());
                        out.copy_from_slice(&result[..columns.len()]);
                    }
                }
            }
        }
    }

    fn delta_row<'r>(&'r self, inputs: RecentInputs<'r>, row: usize, head: usize) -> DeltaRow<'r> {
        let decays = block(head, self.shape.decays(), usize::MAX);
        DeltaRow {
            inputs,
            decay: &self.decay.row(row)[decays.clone()],
            decay_bias: &self.decay_bias[decays],
            rate: self.rates[head],
            beta: self.beta.row(row)[head],
        }
    }

    /// The biases for some channels of the queries, the keys and the values, which are stored in the opposite order.
    fn biases_of<'b>(&self, biases: &'b [f32], channels: &[Range<usize>; 3]) -> [&'b [f32]; 3] {
        let [_, keys, values] = self.shape.widths();
        let starts = [values + keys, values, 0];
        [0, 1, 2].map(|part| &biases[starts[part]..][channels[part].clone()])
    }

    fn mamba_row<'r>(
        &'r self,
        inputs: RecentInputs<'r>,
        biases: [&'r [f32]; 3],
        row: usize,
        heads: Range<usize>,
    ) -> MambaRow<'r> {
        let [steps, step_biases, rates] =
            [self.decay.row(row), self.decay_bias, self.rates].map(|all| &all[heads.clone()]);
        MambaRow { inputs, biases, steps, step_biases, rates }
    }

    fn gate_and_norm_groups(&self, row: usize) {
        let (weights, eps) = self.norm;
        let width = self.out.width / self.shape.key_heads;
        // SAFETY: each row is one piece's.
        let groups = unsafe { self.out.row(row) }.chunks_mut(width);
        for ((out, gate), weights) in groups.zip(self.gate.row(row).chunks(width)).zip(weights.chunks(width)) {
            gate_and_norm(self.isa, out, gate, weights, eps);
        }
    }

    fn norm_and_gate(&self, row: usize) {
        let value_dim = self.shape.value_dim;
        let normed = &mut [0.0; Delta::MAX_DIM][..self.shape.value_dim];
        // SAFETY: each row is one piece's.
        let heads = unsafe { self.out.row(row) }.chunks_mut(value_dim);
        for (out, gate) in heads.zip(self.gate.row(row).chunks(value_dim)) {
            rms_norm(self.isa, out, Some(self.norm.0), self.norm.1, normed);
            if self.shape.silu_gate {
                normed.iter_mut().zip(gate).for_each(|(normed, gate)| *normed *= gate);
            }
            apply_sigmoid_gates(self.isa, normed, gate, out);
        }
    }

    fn keep_last_inputs(&self, run: SequenceRun) {
        for (part, input) in self.inputs.iter().enumerate() {
            let cells = |row| self.slots.earlier_input(part, row, 0..input.width);
            for row in 0..EARLIER {
                let source = row + run.rows as usize;
                // SAFETY: each run is one piece's, and no run writes a slot that another touches.
                unsafe {
                    match source.checked_sub(EARLIER) {
                        Some(own) => {
                            let kept = self.slots.table.cells(run.to as usize, cells(row));
                            kept.copy_from_slice(input.row(run.first as usize + own));
                        }
                        None => self.slots.copy_state(run, cells(source), cells(row)),
                    }
                }
            }
        }
    }
}
