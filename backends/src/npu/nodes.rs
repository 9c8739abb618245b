//! Runs a linear, a feed-forward block or a block of experts. The NPU multiplies, and the CPU's kernels do the rest.

use std::{array, iter::zip, sync::Mutex};

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use offload_kernels::{
    ExpertChoice,
    cpu::{Isa, STRIP_ROWS, Strip, activate_in_place, apply_gate, quantize_row},
    rotation::rotate,
};
use offload_placement::{GatedFfn, Node, NpuShape, NpuWorkspace, Op, Program, Projection};

use super::{Npu, NpuError, W4RunTimings, load::LoadedStack, timings::timed, worker::lock};
use crate::{
    BackendError, SegmentStats,
    cpu::{
        arena::ArenaValues,
        groups::ChoicesByExpert,
        memory::{InputRows, SharedTable, block, reserve},
    },
};

/// Fewer rows than this are not worth handing to the cores' threads.
const ROWS_TO_SHARE: usize = 8;

/// Rows in eight bits, each with its scale.
struct QuantizedRows {
    codes: MmapMut,
    scales: Vec<f32>,
}

impl QuantizedRows {
    fn new(bytes: usize, rows: usize) -> Result<QuantizedRows, BackendError> {
        Ok(QuantizedRows { codes: reserve(bytes)?, scales: vec![0.0; rows] })
    }

    fn tables(&mut self, rows: usize, width: usize) -> (SharedTable<'_, i8>, SharedTable<'_, f32>) {
        (SharedTable::new(cast_slice_mut(&mut self.codes), rows, width), SharedTable::new(&mut self.scales, rows, 1))
    }

    /// Multiplies some of its first `rows` rows by one matrix of a stack.
    fn multiply(
        &self,
        rows: usize,
        indices: &[u32],
        (stack, runner, matrix): (&LoadedStack, usize, usize),
        out: &mut [f32],
    ) -> Result<W4RunTimings, NpuError> {
        let (runner, weights) = (&stack.runners[runner], &stack.matrices[matrix]);
        let table = cast_slice(&self.codes[..rows * runner.config().k]);
        runner.run_batch_quantized_rows(weights, table, &self.scales[..rows], indices, out)
    }
}

/// The hidden rows of a feed-forward block, before and after their activation.
struct HiddenBuffers {
    gate_and_up: MmapMut,
    activated: QuantizedRows,
}

/// The buffers that [`NpuWorkspace`] sizes.
pub(super) struct NpuBuffers {
    input: QuantizedRows,
    results: MmapMut,
    groups: ChoicesByExpert,
    /// One of each for each core.
    hidden: Vec<Mutex<HiddenBuffers>>,
    rows: [Mutex<Vec<f32>>; NpuShape::CORES],
}

impl NpuBuffers {
    pub fn new(sizes: NpuWorkspace, rows: usize, groups: ChoicesByExpert) -> Result<NpuBuffers, BackendError> {
        let hidden = (0..NpuShape::CORES).map(|_| {
            let activated = QuantizedRows::new(sizes.hidden_values, NpuShape::RUN_ROWS)?;
            Ok(Mutex::new(HiddenBuffers { gate_and_up: reserve(8 * sizes.hidden_values)?, activated }))
        });
        Ok(NpuBuffers {
            input: QuantizedRows::new(sizes.input_bytes, rows)?,
            results: reserve(sizes.result_bytes)?,
            groups,
            hidden: hidden.collect::<Result<_, BackendError>>()?,
            rows: array::from_fn(|_| Mutex::new(vec![0.0; sizes.row_values])),
        })
    }
}

/// The operands of one node, for one batch.
pub(super) struct NodeRun<'a> {
    pub npu: &'a Npu,
    pub isa: Isa,
    pub program: &'a Program,
    pub node: &'a Node,
    pub stacks: &'a [LoadedStack],
    /// Biases as floats, by tensor.
    pub vectors: &'a [Vec<f32>],
    /// `0, 1, 2, …`, for naming consecutive rows.
    pub row_indices: &'a [u32],
    pub rows: usize,
}

impl NodeRun<'_> {
    pub fn run(&self, space: &mut NpuBuffers, values: &ArenaValues<'_>) -> Result<SegmentStats, NpuError> {
        let mut timings = W4RunTimings::default();
        let out = values.output(self.node.outputs[0]);
        timed(&mut timings.quantize_pack_ms, || self.quantize(values.input(self.node.inputs[0]), space))?;
        let (more, matrices) = match self.node.op {
            Op::Linear { ref projections, scale } => (self.linear(projections, scale, space, values)?, 1),
            Op::Ffn(gated) => (self.dense(gated, space, out)?, 1),
            Op::Experts(gated) => self.routed(gated, values.input(self.node.inputs[1]), space, out)?,
            _ => unreachable!("the planner gives the NPU no other node"),
        };
        timings += more;
        let bytes: usize = self.stacks.iter().map(|stack| stack.matrices[0].resident_weight_bytes()).sum();
        Ok(SegmentStats { bytes_read: (matrices * bytes) as u64, npu: timings, ..SegmentStats::default() })
    }

    /// Calls `work` once for each row, with the number of the thread that does.
    fn for_rows(&self, rows: usize, work: impl Fn(usize, usize) + Sync) -> Result<(), NpuError> {
        if rows < ROWS_TO_SHARE || self.npu.is_on_a_core() {
            (0..rows).for_each(|row| work(row, 0));
            return Ok(());
        }
        let shared = self.npu.on_threads([true; NpuShape::CORES], |thread| {
            block(thread, rows.div_ceil(NpuShape::CORES), rows).for_each(|row| work(row, thread));
            Ok(W4RunTimings::default())
        });
        shared.map(drop)
    }

    /// Quantizes a row for `stack`. It may overwrite `values`.
    ///
    /// # Safety
    /// The row of the tables must be this thread's alone.
    unsafe fn encode(
        &self,
        values: &mut [f32],
        stack: &LoadedStack,
        tables: &(SharedTable<'_, i8>, SharedTable<'_, f32>),
        row: usize,
    ) {
        if stack.rotated {
            rotate(values);
        }
        // SAFETY: the caller has the row alone.
        unsafe { tables.1.row(row)[0] = quantize_row(self.isa, values, tables.0.row(row)) };
    }

    fn quantize(&self, x: InputRows<'_>, space: &mut NpuBuffers) -> Result<(), NpuError> {
        let tables = space.input.tables(self.rows, x.width);
        self.for_rows(self.rows, |row, thread| {
            let values = &mut lock(&space.rows[thread])[..x.width];
            values.copy_from_slice(x.row(row));
            // SAFETY: each row goes to one thread.
            unsafe { self.encode(values, &self.stacks[0], &tables, row) };
        })
    }

    fn linear(
        &self,
        projections: &[Projection],
        scale: f32,
        space: &mut NpuBuffers,
        values: &ArenaValues<'_>,
    ) -> Result<W4RunTimings, NpuError> {
        let (rows, width) = (self.rows, self.stacks[0].runners[0].config().n);
        let results = cast_slice_mut(&mut space.results[..4 * rows * width]);
        let mut timings = space.input.multiply(rows, &self.row_indices[..rows], (&self.stacks[0], 0, 0), results)?;
        let (results, mut first) = (InputRows { values: results, width }, 0);
        for (projection, &output) in zip(projections, &self.node.outputs) {
            let out = values.output(output);
            let finish = |row, _| {
                // SAFETY: each row goes to one thread.
                let out = unsafe { out.row(row) };
                zip(&mut *out, &results.row(row)[first..]).for_each(|(out, product)| *out = scale * product);
                if let Some(bias) = projection.bias {
                    add(out, &self.vectors[bias.0]);
                }
            };
            timed(&mut timings.gather_ms, || self.for_rows(rows, finish))?;
            first += out.width;
        }
        Ok(timings)
    }

    fn dense(&self, gated: GatedFfn, space: &NpuBuffers, out: SharedTable<'_, f32>) -> Result<W4RunTimings, NpuError> {
        // SAFETY: nothing else refers to the node's output.
        let out = unsafe { out.rows(0..self.rows) };
        self.feed_forward(gated, [0, 0], &self.row_indices[..self.rows], (&space.input, &space.hidden), out)
    }

    /// Runs a block of experts. Also returns how many different experts were chosen.
    fn routed(
        &self,
        gated: GatedFfn,
        choices: InputRows<'_>,
        space: &mut NpuBuffers,
        out: SharedTable<'_, f32>,
    ) -> Result<(W4RunTimings, usize), NpuError> {
        let (choices, used): (&[ExpertChoice], _) = (cast_slice(choices.values), choices.width / 2);
        let active_experts = space.groups.sort(choices, used);
        let results = SharedTable::new(cast_slice_mut(&mut space.results), choices.len(), out.width);
        let (groups, space) = (&space.groups, (&space.input, &space.hidden[..]));
        let queue = Mutex::new(groups.groups.iter());
        let work = |runner: usize| {
            let mut timings = W4RunTimings::default();
            while let Some(group) = { lock(&queue).next() } {
                // SAFETY: each group goes to one thread.
                let (rows, out) = (&groups.rows[group.places.clone()], unsafe { results.rows(group.places.clone()) });
                timings += self.feed_forward(gated, [runner, group.expert], rows, space, out)?;
            }
            Ok(timings)
        };
        let mut timings = match self.stacks[0].runners.len() {
            1 => work(0)?,
            _ => self.npu.on_threads(array::from_fn(|core| core < groups.groups.len()), work)?,
        };

        let mix = |row, _| {
            // SAFETY: each row goes to one thread, and the results are no longer written.
            let sum = unsafe { out.row(row) };
            sum.fill(0.0);
            // In the router's order, so that a row's sum does not depend on its batch.
            let chosen = zip(&choices[row * used..][..used], &groups.places[row * used..]);
            for (choice, &place) in chosen.filter(|(choice, _)| choice.expert != ExpertChoice::ELSEWHERE) {
                // SAFETY: each place is one row's.
                let result = unsafe { results.row(place as usize) };
                zip(&mut *sum, &*result).for_each(|(sum, value)| *sum += choice.weight * value);
            }
        };
        timed(&mut timings.gather_ms, || self.for_rows(self.rows, mix))?;
        Ok((timings, active_experts))
    }

    /// Passes the node's input `rows` through one expert.
    fn feed_forward(
        &self,
        gated: GatedFfn,
        [runner, expert]: [usize; 2],
        rows: &[u32],
        (input, hidden): (&QuantizedRows, &[Mutex<HiddenBuffers>]),
        out: &mut [f32],
    ) -> Result<W4RunTimings, NpuError> {
        let (inner, width) = (self.program[gated.gate].rows, self.program[gated.down].rows);
        let bias = |matrix: usize, outputs: usize| {
            gated.biases.map_or(&[][..], |biases| &self.vectors[biases[matrix].0][expert * outputs..][..outputs])
        };
        let HiddenBuffers { gate_and_up, activated } = &mut *lock(&hidden[runner]);
        let outputs = gated.first_tensors().count() * inner;
        let mut timings = W4RunTimings::default();
        for (rows, out) in zip(rows.chunks(NpuShape::RUN_ROWS), out.chunks_mut(NpuShape::RUN_ROWS * width)) {
            let (count, both) = (rows.len(), &mut gate_and_up[..4 * rows.len() * outputs]);
            timings += input.multiply(self.rows, rows, (&self.stacks[0], runner, expert), cast_slice_mut(both))?;

            let both: SharedTable<'_, Strip> = SharedTable::new(cast_slice_mut(both), count, outputs / STRIP_ROWS);
            let tables = activated.tables(count, inner);
            let activate = |row, _| {
                // SAFETY: each row goes to one thread.
                let (gate, up) = unsafe { both.row(row) }.split_at_mut(inner / STRIP_ROWS);
                add(cast_slice_mut(gate), bias(0, inner));
                if gated.has_gate() {
                    add(cast_slice_mut(up), bias(1, inner));
                    apply_gate(self.isa, gated.activation, gate, up);
                } else {
                    activate_in_place(self.isa, gated.activation, gate);
                }
                // SAFETY: likewise.
                unsafe { self.encode(cast_slice_mut(gate), &self.stacks[1], &tables, row) };
            };
            timed(&mut timings.quantize_pack_ms, || self.for_rows(count, activate))?;

            timings += activated.multiply(count, &self.row_indices[..count], (&self.stacks[1], runner, expert), out)?;
            out.chunks_mut(width).for_each(|row| add(row, bias(2, width)));
        }
        Ok(timings)
    }
}

fn add(values: &mut [f32], bias: &[f32]) {
    zip(values, bias).for_each(|(value, bias)| *value += bias);
}
