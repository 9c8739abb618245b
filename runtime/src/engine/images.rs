//! Images in the engine: as spans of a sequence, and as the patches that a vision tower takes.

use std::{ops::Range, sync::Arc, time::Instant};

use offload_backends::{ImageSpan, PatchGrid, Row, StepDemand};
use offload_kernels::{PAGE_TOKENS, Phase};
use offload_placement::{GraphId, Op, Port, Rows};

use super::{Engine, EngineError, Input, Logits, SequenceId, ports::PortOutput};

/// The span that has positions on both sides of `length`.
pub(crate) fn span_cut_at(spans: &[ImageSpan], length: usize) -> Option<Range<usize>> {
    spans.iter().map(ImageSpan::positions).find(|span| span.start < length && length < span.end)
}

impl Engine {
    /// Says which positions of a sequence hold images, in order, whether it has reached them or not.
    #[doc(hidden)]
    pub fn set_images(&mut self, sequence: SequenceId, spans: &[ImageSpan]) -> Result<(), EngineError> {
        self.memories[GraphId::TEXT].set_images(sequence, spans)
    }

    /// Fails unless the images among an input's positions can run.
    pub(super) fn check_images(&self, input: &Input<'_>) -> Result<(), EngineError> {
        let (memory, limits) = (&self.memories[GraphId::TEXT], self.plan.limits());
        let first = memory.len(input.sequence)?;
        let Some(spans) = memory.images_of(input.sequence) else { return Ok(()) };
        let end = first + input.tokens.len();
        for span in spans.iter().filter(|span| span.start.max(first) < span.positions().end.min(end)) {
            let most_rows = limits.max_rows(if input.logits == Logits::All { Rows::Wanted } else { Rows::All });
            let is_whole = span.positions().end <= end && span.grid.cells() <= most_rows;
            let has_values = span.values.as_ref().is_some_and(|it| it.len() == span.grid.cells() * self.image_width());
            if input.phase != Phase::Prefill || !has_values {
                return Err(EngineError::Image("it must be part of a prompt, and have a row for each position"));
            } else if !is_whole && self.plan.program().sees_images_whole() {
                return Err(EngineError::Image("this model takes all of its rows in one batch"));
            }
        }
        Ok(())
    }

    /// The values that come with each row of an image.
    fn image_width(&self) -> usize {
        let ends = self.plan.program().nodes().iter().map(|node| match &node.op {
            Op::ImageRows(columns) => columns.end,
            _ => 0,
        });
        ends.max().unwrap_or(0)
    }

    /// Runs a vision tower on the values of a grid of patches. Returns a row for each of the grid's groups.
    pub(crate) fn encode_image(&mut self, grid: PatchGrid, values: Arc<[f32]>) -> Result<Arc<[f32]>, EngineError> {
        let sequence = self.create_sequence();
        self.set_images(sequence, &[ImageSpan { start: 0, grid, values: Some(values) }])?;
        let start = Instant::now();
        let rows = self.run_patches(sequence, grid);
        self.timings.add_step(start.elapsed().as_secs_f64(), Some(Phase::Prefill));
        let rows = self.remember_failure(rows);
        self.release(sequence).and(rows)
    }

    fn run_patches(&mut self, sequence: SequenceId, grid: PatchGrid) -> Result<Arc<[f32]>, EngineError> {
        self.check_not_failed()?;
        let (rows, group, limits) = (grid.cells(), grid.group.pow(2), self.plan.limits());
        assert!(
            rows <= limits.batch_rows && rows / group <= limits.logit_rows,
            "a tower is planned for its largest image"
        );
        let memory = &mut self.memories[GraphId::TEXT];
        self.executor.submit(GraphId::TEXT, Phase::Prefill, |frame| {
            let batch = &mut frame.batch;
            batch.outlook = StepDemand { pages: [rows.div_ceil(PAGE_TOKENS), 0], rows, prompt_rows: rows };
            memory.start_batch();
            let (positions, pages) = memory.grow(sequence, rows, false, batch).expect("the batch is empty");
            batch.rows.extend(positions.map(|position| Row { token: 0, position: position as u32, pages }));
            batch.wanted.extend((group as u32 - 1..rows as u32).step_by(group));
        })?;
        let output = self.plan.schedule().output(GraphId::TEXT, Port::Embeddings).expect("a tower gives embeddings");
        let mut encoded = Vec::new();
        self.collect(|plan, frame, _| {
            PortOutput::new(plan, output, frame).rows(rows).for_each(|(_, values)| encoded.extend_from_slice(values));
        })?;
        Ok(encoded.into())
    }
}
