//! Predicts the next block's experts for prefetching, by running its router on this block's input.
//!
//! A layer changes the hidden state little, so most guesses are right. They decide only what is read early.

use bytemuck::Zeroable;
use memmap2::MmapMut;
use offload_kernels::{
    ExpertChoice,
    cpu::{Activations, dequantize, route, route_to_named},
};
use offload_placement::{Op, Plan, RouterLookahead};

use crate::{
    BackendError, Batch,
    cpu::{
        linear::{LinearOutput, project},
        memory::{InputRows, SharedTable, reserve},
        workers::Workers,
    },
};

/// The most rows of a batch that are routed. So many choose more experts than can be prefetched.
const ROWS: usize = 32;
/// An expert that was guessed this often in a row and not needed is no longer read early. Most likely a GPU has it.
const MOST_WRONG_GUESSES: u8 = 2;

/// The predictions, with the scratch in which they are made.
pub(super) struct ExpertPredictor {
    inputs: Vec<f32>,
    encoded: MmapMut,
    logits: Vec<f32>,
    /// One token's experts, for a model that takes them from a table.
    table_row: Vec<f32>,
    choices: Vec<ExpertChoice>,
    /// For each block and expert, the guesses since it was last needed.
    wrong_guesses: Vec<Vec<u8>>,
    is_guessed: Vec<bool>,
    experts: Vec<usize>,
}

impl ExpertPredictor {
    pub fn new(plan: &Plan) -> Result<ExpertPredictor, BackendError> {
        let program = plan.program();
        let (mut width, mut row_bytes, mut experts) = (1, 1, 1);
        for lookahead in plan.disk().blocks.iter().filter_map(|block| block.lookahead) {
            let Op::Route { router, .. } = program[lookahead.route].op else { continue };
            let router = &program[router];
            (width, experts) = (router.columns.max(width), router.rows.max(experts));
            row_bytes = Activations::row_bytes(router.columns, [router.format]).max(row_bytes);
        }
        Ok(ExpertPredictor {
            inputs: vec![0.0; ROWS * width],
            encoded: reserve(ROWS * row_bytes)?,
            logits: vec![0.0; ROWS * experts],
            table_row: vec![0.0; experts],
            choices: vec![ExpertChoice::zeroed(); ROWS * experts],
            wrong_guesses: plan.disk().blocks.iter().map(|block| vec![0; block.items(program)]).collect(),
            is_guessed: vec![false; experts],
            experts: Vec::with_capacity(experts),
        })
    }

    /// The last guesses, the likeliest first.
    pub fn experts(&self) -> &[usize] {
        &self.experts
    }

    /// Guesses for the block after `block`, which has the input `x` and whose experts were chosen `choice_counts` times.
    pub fn predict(
        &mut self,
        plan: &Plan,
        block: usize,
        choice_counts: &[u32],
        workers: &mut Workers<'_>,
        x: InputRows<'_>,
        batch: &Batch,
    ) {
        for (wrong_guesses, &count) in self.wrong_guesses[block].iter_mut().zip(choice_counts) {
            if count > 0 {
                *wrong_guesses = 0;
            }
        }
        self.experts.clear();
        let Some(RouterLookahead { route: id, norms, table }) = plan.disk().blocks[block].lookahead else { return };
        let node = &plan.program()[id];
        let Op::Route { router, logit_scale, bias, selection_bias, routing, .. } = node.op else { return };
        let rows = batch.count(plan.program()[node.outputs[0]].rows).min(x.rows()).min(ROWS);

        // Two norms of one hidden state differ only in their weights.
        let [applied, expected] = norms.map(|norm| workers.vector(norm));
        let inputs = &mut self.inputs[..rows * x.width];
        for (row, input) in (x.rows() - rows..).zip(inputs.chunks_mut(x.width)) {
            for (input, (value, (applied, expected))) in
                input.iter_mut().zip(x.row(row).iter().zip(applied.iter().zip(expected)))
            {
                *input = if applied.is_normal() { value / applied * expected } else { 0.0 };
            }
        }
        let encoded =
            workers.encode(InputRows { values: inputs, width: x.width }, &mut self.encoded, [router].into_iter());
        let [bias, selection_bias] = [bias, selection_bias].map(|bias| bias.map(|bias| workers.vector(bias)));
        let out = SharedTable::new(&mut self.logits, rows, routing.experts);
        project(
            workers,
            &encoded,
            rows,
            [LinearOutput { weight: workers.matrix(router, 0), scale: logit_scale, bias, out, first: 0 }],
        );
        let choices = &mut self.choices[..rows * routing.used];
        let each_row = self.logits.chunks_mut(routing.experts).zip(choices.chunks_mut(routing.used));
        for ((logits, choices), row) in each_row.zip(&batch.rows[batch.rows.len() - rows..]) {
            // The scales of experts change their weights, and not which are chosen.
            if let Some(table) = table {
                let table_row = &mut self.table_row[..routing.used];
                dequantize(workers.matrix(table, 0), row.token as usize, table_row);
                route_to_named(workers.isa, routing, logits, table_row, None, choices);
            } else {
                route(workers.isa, routing, logits, selection_bias, None, choices);
            }
        }

        self.is_guessed.fill(false);
        let by_rank = (0..routing.used).flat_map(|rank| choices.iter().skip(rank).step_by(routing.used));
        for expert in
            by_rank.filter(|choice| choice.expert != ExpertChoice::ELSEWHERE).map(|choice| choice.expert as usize)
        {
            if self.is_guessed[expert] {
                continue;
            }
            self.is_guessed[expert] = true;
            let wrong_guesses = &mut self.wrong_guesses[block + 1][expert];
            if *wrong_guesses < MOST_WRONG_GUESSES {
                self.experts.push(expert);
            }
            *wrong_guesses = wrong_guesses.saturating_add(1);
        }
    }
}
